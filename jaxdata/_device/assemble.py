"""Makes a chunk of elements out of fetched inputs, on the host or on devices."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._device import coordinates, notices, placement, ragged, resident, wiring
from jaxdata._device.local_rows import Local
from jaxdata._device.placement import Target
from jaxdata._device.program import Inputs, Program
from jaxdata._elements import columns, narrowing, trees
from jaxdata._elements.columns import Columns, LazyGather, Ragged
from jaxdata._elements.trees import Spec, Tree, TreeDef
from jaxdata._threads.memo import Memo
from jaxdata._threads.settings import Settings
from jaxdata._threads.stats import Stats
from jaxdata._verbs import route

Item = tuple[Tree, Tree]
"""An element, and the text that was kept out of it."""


class Launch(NamedTuple):
    """A program for several devices, with its arguments sent. Only the consumer's thread may run
    it, since collectives from two threads can pair up wrongly."""

    dispatch: Callable[[], Callable[[], list[Item]]]
    """Returns at once. What it gives waits for the devices only if a map checks values."""
    local_rows: str
    """The shapes of the rows that only this process has seen."""

    def run(self) -> list[Item]:
        return self.dispatch()()

    def dispatched(self) -> "Launch":
        collect = self.dispatch()
        return Launch(lambda: collect, "")


Chunk = list[Item] | Launch


class Assembly:
    """What to do with inputs of one structure, shape and dtype."""

    def __init__(
        self, wired: wiring.Wiring, inputs: Inputs, target: Target, embedded: bool
    ) -> None:
        self.wiring, self._target = wired, target
        self.may_get_pixels = True
        """Whether its inputs still have to be searched for coordinates that are in pixels."""
        outputs = wired.outputs
        specs = [Spec(wired.specs[s].shape[1:], wired.specs[s].dtype) for s in outputs]
        numeric = [i for i, spec in enumerate(specs) if trees.is_numeric(spec.dtype)]
        self._shardings = target.resolve(wired.treedef.unflatten(specs))
        # Positions in `outputs`: what the program writes, and what is sent as it is.
        self._computed = [i for i in numeric if outputs[i] >= wired.inputs or not target.numpy]
        self._sent: list[int] = []
        self.program = None
        computed = [outputs[i] for i in self._computed]
        special = any(slot in inputs.gathers or slot in inputs.local for slot in computed)
        if wired.steps or special or embedded:
            shardings = None if target.numpy else [self._shardings[i] for i in self._computed]
            outcomes = [slot for _, slots in wired.checks for slot in slots]
            if shardings is not None:
                shardings += [None] * len(outcomes)
            slots = computed + outcomes
            self.program = Program(wired, inputs, slots, shardings, target.across_hosts)
        else:
            self._computed, self._sent = [], self._computed
        self._kept = [i for i in range(len(outputs)) if i not in self._computed + self._sent]
        self._item = _item_maker(wired.treedef, numeric, target.arrays_only)
        self._local = [slot for slot in wired.sources_of(computed) if slot in inputs.local]

    def arrays_only(self, computed: Sequence[jax.Array]) -> Tree:
        """The element that the program's outputs make, without any text."""
        found = dict(zip(self._computed, computed, strict=False))
        positions = self.wiring.treedef.unflatten(range(len(self.wiring.outputs)))
        return jax.tree.map(found.get, trees.prune(positions, found.__contains__))

    def columns(
        self, leaves: Sequence[Any], count: int, stats: Stats, lazy: bool = False
    ) -> list[Any]:
        """The output columns, on the host."""
        kept = {i: leaves[self.wiring.outputs[i]] for i in self._kept}
        found = kept if lazy else self._on_host(leaves)
        if self.program:
            calls = stats.timed("transfer_seconds", self.program.send, leaves, count)
            made = stats.timed("device_seconds", self.program.launch, calls)
            found.update(zip(self._computed, map(np.array, self._checked(made)), strict=True))
        return [found[i] for i in range(len(found))]

    def _checked(self, made: list[Any]) -> list[Any]:
        """The program's outputs, less the outcomes of the maps' checks, once those have passed."""
        self.check(self.outcomes(made))
        return made[: len(self._computed)]

    def outcomes(self, made: list[Any]) -> list[Any]:
        """Those of the program's outputs that say how the maps' checks came out."""
        return made[len(self._computed) :]

    def check(self, outcomes: list[Any]) -> None:
        """Waits for them, and raises the first failure."""
        found = iter(outcomes)
        for checks, slots in self.wiring.checks:
            checks.raise_failure([next(found) for _ in slots])

    def _on_host(self, leaves: Sequence[Any]) -> dict[int, Any]:
        return {i: resident.on_host(leaves[self.wiring.outputs[i]]) for i in self._kept}

    def elements(self, leaves: Sequence[Any], count: int, stats: Stats) -> Chunk:
        if self._target.numpy:
            whole = self.columns(leaves, count, stats)
            whole = list(map(narrowing.unmarked, whole))
            return [self._item([column[row] for column in whole]) for row in range(count)]
        kept = self._on_host(leaves)

        def items(rows: Sequence[list[Any]]) -> list[Item]:
            for row, arrays in enumerate(rows[:count]):
                for position, column in kept.items():
                    arrays.insert(position, column[row])
            return [self._item(arrays) for arrays in rows[:count]]

        program = self.program
        if program is None:
            return items(stats.timed("transfer_seconds", self._send, leaves, count))
        calls = stats.timed("transfer_seconds", program.send, leaves, count)

        def dispatch() -> Callable[[], list[Item]]:
            rows = stats.timed("device_seconds", program.launch, calls)
            if self.wiring.checks:
                return lambda: items([self._checked(row) for row in rows[:count]])
            return lambda: items(rows)

        if len(program.site.devices) == 1:
            return dispatch()()
        shapes = (f"{self.wiring.names[s]} as {leaves[s].row_spec}" for s in self._local)
        return Launch(dispatch, ", ".join(shapes))

    def _send(self, leaves: Sequence[Any], count: int) -> list[list[jax.Array]]:
        slots = [self.wiring.outputs[i] for i in self._sent]
        whole = [narrowing.narrow(resident.on_host(leaves[s]), self.wiring.names[s]) for s in slots]
        rows = [[column[row, ...] for column in whole] for row in range(count)]
        shardings = [self._shardings[i] for i in self._sent]
        if self._target.across_hosts:
            return [list(map(placement.put, row, shardings)) for row in rows]
        return jax.device_put(rows, [shardings] * count)


def _item_maker(
    treedef: TreeDef, numeric: Sequence[int], arrays_only: bool
) -> Callable[[list[Any]], Item]:
    if not arrays_only or len(numeric) == treedef.num_leaves:
        return lambda leaves: (treedef.unflatten(leaves), {})
    if not numeric:
        raise TypeError(
            "prefetch_to_device delivers arrays only, and these elements hold nothing but text. "
            "Turn it into numbers in map(..., host=True) first."
        )
    positions = treedef.unflatten(range(treedef.num_leaves))
    parts = [
        jax.tree.flatten(trees.prune(positions, numeric.__contains__)),
        jax.tree.flatten(trees.prune(positions, lambda i: i not in numeric)),
    ]

    def item(leaves: list[Any]) -> Item:
        arrays, text = (part.unflatten([leaves[i] for i in chosen]) for chosen, part in parts)
        return arrays, text

    return item


def to_columns(
    expr: route.Expr, count: int, stats: Stats, *inputs: Tree, lazy: bool = False
) -> Columns:
    """The elements as host columns. The inputs have `count` elements.

    With `lazy`, a `LazyGather` that only passes through comes out as it went in.
    """
    leaves, treedef = jax.tree.flatten(inputs)
    if assembly := find(expr, leaves, treedef, placement.HOST, stats):
        return assembly.wiring.treedef.unflatten(assembly.columns(leaves, count, stats, lazy))
    on_host = treedef.unflatten(map(resident.on_host, leaves))
    return ragged.evaluate(expr, on_host, lambda node, *row: to_columns(node, 1, stats, *row))


def to_chunk(expr: route.Expr, count: int, target: Target, stats: Stats, *inputs: Tree) -> Chunk:
    """The first `count` elements, as they are delivered."""
    leaves, treedef = jax.tree.flatten(inputs)
    if assembly := find(expr, leaves, treedef, target, stats):
        return assembly.elements(leaves, count, stats)
    if any(isinstance(leaf, Local) for leaf in leaves):
        raise ValueError(
            "Examples differ in shape, so no process can know the shape of the global batch. "
            "Give them one shape on the host, with a resize or pad_to, or use padded_batch."
        )
    whole = to_columns(expr, count, stats, *inputs)
    items: list[Item] = []
    for index in range(count):
        chunk = to_chunk(route.Input(0), 1, target, stats, ragged.single(whole, (index,)))
        assert isinstance(chunk, list)
        items += chunk
    return items


def find(
    expr: route.Expr, leaves: Sequence[Any], treedef: TreeDef, target: Target, stats: Stats | None
) -> Assembly | None:
    """The assembly for these inputs, or None if they must be taken row by row.

    With no `stats` it is not compiled, and serves only as part of another program.
    """
    firsts: dict[int, int] = {}
    gathers = {
        slot: (firsts.setdefault(id(leaf.indices), slot), leaf.indices.ndim)
        for slot, leaf in enumerate(leaves)
        if isinstance(leaf, LazyGather) and leaf.table is not None
    }
    specs = tuple(
        columns.spec_of(x) if isinstance(x, Ragged) else (x.shape, x.dtype) for x in leaves
    )
    # A table's length is part of the program.
    lengths = tuple(len(leaves[slot].column) for slot in gathers)
    local: Any = {slot: x.share.layout for slot, x in enumerate(leaves) if isinstance(x, Local)}
    arrival = (*gathers.items(), lengths, *local.items())
    key = (expr, treedef, specs, arrival, target, Settings.current(), stats is None)
    functions = route.functions(expr)

    def build() -> Assembly | None:
        described = [spec if isinstance(spec, Spec) else Spec(*spec) for spec in specs]
        wired = ragged.wire(expr, treedef, described, target.numpy)
        if wired is None:
            return None
        assembly = Assembly(wired, Inputs(gathers, local), target, embedded=stats is None)
        if assembly.program and stats:
            names = ", ".join(function.name for function in functions) or "the gather"
            with notices.compiling(f"one program for {names}"):
                stats.timed("compile_seconds", assembly.program.compile, leaves)
            stats.add("compiles", 1)
        return assembly

    # A program lives as long as the Dataset whose map it runs.
    assembly = (functions[-1].programs if functions else _memo_for(key)).get(key, build)
    if assembly and assembly.may_get_pixels:
        assembly.may_get_pixels = coordinates.check_inputs(expr, treedef.unflatten(leaves))
    return assembly


@functools.lru_cache(maxsize=256)
def _memo_for(key: Hashable) -> Memo:
    return Memo()
