"""An expression as a flat list of steps between numbered slots.

Wiring shows which fields a device really needs. One that is dropped is never gathered, narrowed
or sent, and one that passes through can stay on the host with its 64 bits.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import jax

from jaxdata._device import mixed_numbers, tracing
from jaxdata._device.value_checks import Checks
from jaxdata._elements import trees
from jaxdata._elements.trees import Spec, Tree, TreeDef
from jaxdata._threads.memo import cached_property
from jaxdata._verbs import route


@dataclasses.dataclass(frozen=True)
class Step:
    """A traced function, to be mapped over the axes `lead` of its slots."""

    traced: tracing.Traced
    lead: tuple[int, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Wiring:
    """The first `inputs` slots are the leaves of the inputs; steps write the others."""

    inputs: int
    specs: list[Spec]
    names: dict[int, str]
    steps: list[Step]
    treedef: TreeDef
    outputs: list[int]
    keys: set[int]
    """The slots that hold the data of keys."""

    @cached_property
    def checks(self) -> list[tuple[Checks, tuple[int, ...]]]:
        """The checks of each step that has any, with the slots of their outcome."""
        found = ((step.traced.checks, step.writes) for step in self.steps)
        return [(checks, writes[-len(checks.specs) :]) for checks, writes in found if checks]

    def sources_of(self, slots: Sequence[int]) -> list[int]:
        """The input slots that a program reads to produce `slots`."""
        read = {slot for step in self.steps for slot in step.reads}
        return sorted(slot for slot in read.union(slots) if slot < self.inputs)


def wire(expr: route.Expr, treedef: TreeDef, leaves: Sequence[Spec]) -> Wiring:
    """`treedef` and `leaves` describe the list of inputs, with their leading axes."""
    specs = list(leaves)
    names: dict[int, str] = {}
    steps: list[Step] = []
    keys: set[int] = set()

    def flatten(element: Tree) -> tuple[list[int], TreeDef]:
        slots, structure = jax.tree.flatten(element)
        for slot, name in zip(slots, trees.field_names(structure), strict=True):
            names.setdefault(slot, name)
        return slots, structure

    def apply(node: route.Apply, element: Tree, key: Any) -> Tree:
        slots, structure = flatten(element)
        lead = cast(tuple[int, ...], specs[slots[0]].shape[: node.depth])
        single = [Spec(specs[slot].shape[node.depth :], specs[slot].dtype) for slot in slots]
        keyed = key is not None
        traced = tracing.trace(node.function, structure, single, keyed, node.follows_padding)
        mixed_numbers.check(node.function, traced)
        if keyed:
            slots.append(key)
            keys.add(key)
            names[key] = "the keys"
        first, results = len(specs), []
        for result in traced.results:
            if isinstance(result, Spec):
                results.append(len(specs))
                specs.append(Spec(lead + result.shape, result.dtype))
            else:
                results.append(slots[result])
        if traced.checks:
            specs.extend(Spec(lead + spec.shape, spec.dtype) for spec in traced.checks.specs)
        reads = tuple(slots[leaf] for leaf in traced.reads)
        steps.append(Step(traced, lead, reads, tuple(range(first, len(specs)))))
        return traced.treedef.unflatten(results)

    inputs = treedef.unflatten(range(len(leaves)))
    outputs, structure = flatten(route.evaluate(expr, inputs, apply, lambda _, rows: rows))
    return Wiring(len(leaves), specs, names, _live(steps, outputs), structure, outputs, keys)


def _live(steps: list[Step], outputs: list[int]) -> list[Step]:
    """The steps that an output depends on, and those with an effect such as `jax.debug.print`."""
    needed, live = set(outputs), []
    for step in reversed(steps):
        if needed.intersection(step.writes) or step.traced.jaxpr.effects or step.traced.checks:
            needed.update(step.reads)
            live.append(step)
    return live[::-1]
