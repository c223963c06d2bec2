"""Turns wired steps into a JAX function: vmapped, or as loops over the examples."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxdata._device import kernel
from jaxdata._device.kernel import Arrays
from jaxdata._device.wiring import Step

_FEWEST_LOOPED = 4


@dataclasses.dataclass(frozen=True)
class Gather:
    """Reads rows of the shape `shape` from a table, at the indices in its one slot."""

    table: int
    shape: tuple[Any, ...]
    lead: tuple[int, ...]
    reads: tuple[int]
    writes: tuple[int]


Op = Step | Gather


def run(
    ops: Sequence[Op],
    tables: Arrays,
    slots: dict[int, jax.Array],
    outputs: Sequence[int],
    *,
    skip: int,
    looped: bool,
    blanks: dict[int, jax.Array] | None = None,
) -> list[jax.Array]:
    """Evaluates `outputs` from `slots`, which lack the first `skip` axes of each op's lead.

    `blanks` are arrays that may be overwritten with the slots that they are for.
    """
    slots, blanks = dict(slots), blanks or {}
    groups = [list(group) for _, group in itertools.groupby(ops, lambda op: op.lead)]
    for number, group in enumerate(groups):
        later = {slot for rest in groups[number + 1 :] for op in rest for slot in op.reads}
        written = [slot for op in group for slot in op.writes]
        reads = sorted({slot for op in group for slot in op.reads}.difference(written))
        writes = [slot for slot in written if slot in later or slot in outputs]
        fn = _one_row(group, reads, writes)
        lead, arrays = group[0].lead[skip:], [slots[slot] for slot in reads]
        if looped and any(loops(op, ops, skip) for op in group):
            into = {i: blanks[slot] for i, slot in enumerate(writes) if slot in blanks}
            results = kernel.loop(fn, lead, into, tables, arrays)
        else:
            for size in reversed(lead):
                fn = jax.vmap(fn, in_axes=(None, 0), axis_size=size)
            results = fn(tables, arrays)
        slots.update(zip(writes, results, strict=True))
    return [slots[slot] for slot in outputs]


def loops(op: Op, ops: Sequence[Op], skip: int) -> bool:
    """Whether `op` is a function of one example, with enough examples to repay a loop."""
    innermost = len(op.lead) == max(len(other.lead) for other in ops)
    return isinstance(op, Step) and innermost and math.prod(op.lead[skip:]) >= _FEWEST_LOOPED


def _one_row(ops: Sequence[Op], reads: Sequence[int], writes: Sequence[int]) -> kernel.OneRow:
    def evaluate(tables: Arrays, row: Arrays) -> list[jax.Array]:
        slots = dict(zip(reads, row, strict=True))
        for op in ops:
            arguments = [slots[slot] for slot in op.reads]
            if isinstance(op, Gather):
                (index,) = arguments
                flat = jax.lax.dynamic_index_in_dim(tables[op.table], index, keepdims=False)
                results = [flat.reshape(op.shape)]
            else:
                results = op.traced(*arguments)
            slots.update(zip(op.writes, results, strict=True))
        return [slots[slot] for slot in writes]

    return evaluate
