"""One compiled program: the gather from resident data, then every device map."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxdata._device import forms, kernel, placement, recycling, resident
from jaxdata._device.forms import Gather, Op
from jaxdata._device.kernel import Arrays
from jaxdata._device.site import Site
from jaxdata._device.wiring import Step, Wiring
from jaxdata._elements import narrowing, trees
from jaxdata._elements.trees import Spec
from jaxdata.augment._backends import SHARDED

_LOG = logging.getLogger("jaxdata")
# Below this size, an element costs less to compute than a kernel of its own costs to call.
_LEAST_KERNEL_BYTES = 1 << 14
# Each element of a call is a copy of the code, so this bounds the time to compile.
_UNROLLED_EQUATIONS = 256
_MOST_UNROLLED = 8
# Smaller arguments go in with the call, which saves a dispatch.
_LEAST_SENT_BYTES = 1 << 16

Call = tuple[list[jax.Array], list[Any]]


class Inputs(NamedTuple):
    """How some input slots arrive, other than as whole arrays."""

    gathers: dict[int, tuple[int, int]]
    """For each resident slot: the first slot with the same indices, and their number of axes."""
    local: dict[int, Sharding]
    """The layout of each slot of which this process has only its share."""


class Program:
    """Computes the slots `outputs` for a chunk of elements.

    With `shardings`, the result is a list of elements; with None, whole columns.
    """

    def __init__(
        self,
        wiring: Wiring,
        inputs: Inputs,
        outputs: list[int],
        shardings: Sequence[Sharding | None] | None,
        across_hosts: NamedSharding | None,
    ) -> None:
        self._wiring, self._outputs, self._split = wiring, outputs, shardings is not None
        self.wanted = list(shardings or [None] * len(outputs))
        specs, gathers, self._local = wiring.specs, inputs.gathers, inputs.local
        written = [Spec(specs[slot].shape[1:], specs[slot].dtype) for slot in outputs]
        self._across_hosts = across_hosts
        self.site = Site(written, self.wanted, across_hosts)
        needed = wiring.sources_of(outputs)
        self._tables = [slot for slot in needed if slot in gathers]
        self.gathers = bool(self._tables)
        # The indices of resident slot `s` are the argument in slot `~s`.
        indices = {~gathers[slot][0]: gathers[slot][1] for slot in self._tables}
        self._arguments = {slot: specs[slot] for slot in needed if slot not in gathers}
        for slot, axes in indices.items():
            self._arguments[slot] = Spec(specs[~slot].shape[:axes], np.dtype(np.uint32))
        self._layouts = [self._layout(slot, spec) for slot, spec in self._arguments.items()]
        self._ops = self._order(gathers)
        self._chunk: int = specs[0].shape[0] or 0
        large = {index: spec for index, spec in enumerate(written) if recycling.pays(spec)}
        self.form, self._unrolled, self._looped = self._choose(recycles=bool(large))
        self._width = self._unrolled or self._chunk
        self._compiled: Any = None
        spares = recycling.most_spares(large.values())
        self._recyclers = {
            index: recycling.Recycler(spec, self.site.everywhere, self.wanted[index], spares)
            for index, spec in large.items()
            if self._unrolled == 1
        }

    @property
    def is_kernel(self) -> bool:
        return self._looped

    def _layout(self, slot: int, spec: Spec) -> Sharding | None:
        if slot in self._local:
            return self._local[slot]
        own = self.wanted[self._outputs.index(slot)] if slot in self._outputs else None
        shape = spec.shape[1:-1] if slot in self._wiring.keys else spec.shape[1:]
        return self.site.rows(shape, own)

    def _order(self, gathers: dict[int, tuple[int, int]]) -> list[Op]:
        """The steps, with each gather beside the steps of its lead so that they can fuse."""
        pending = {}
        for table, slot in enumerate(self._tables):
            first, axes = gathers[slot]
            shape: Any = self._wiring.specs[slot].shape
            pending[slot] = Gather(table, shape[axes:], shape[:axes], (~first,), (slot,))
        ops: list[Op] = []
        for step in self._wiring.steps:
            ops += [pending.pop(slot) for slot in step.reads if slot in pending]
            ops.append(step)
        return [*pending.values(), *ops]

    def _choose(self, recycles: bool) -> tuple[str, int, bool]:
        """The form in words, how many elements a call unrolls (or 0), and whether it loops."""
        if not self.site.is_one_cpu:
            return "vmapped", 0, False
        steps = [op for op in self._ops if isinstance(op, Step)]
        touched = [*self._outputs, *(slot for step in steps for slot in step.reads)]
        largest = max((self._wiring.specs[slot].nbytes for slot in touched), default=0)
        if largest < _LEAST_KERNEL_BYTES * (self._chunk if self._split else 1):
            return "vmapped", 0, False
        jaxprs = [step.traced.jaxpr.jaxpr for step in steps]
        unrolled = 0
        if self._split:
            equations = sum(1 for jaxpr in jaxprs for _ in kernel.equations(jaxpr))
            most = min(max(_UNROLLED_EQUATIONS // max(equations, 1), 1), _MOST_UNROLLED)
            unrolled = 1 if recycles else min(1 << most.bit_length() - 1, self._chunk)
        if not any(forms.loops(step, self._ops, int(self._split)) for step in steps):
            return "vmapped", unrolled, False
        if obstacle := next(filter(None, map(kernel.obstacle, jaxprs)), None):
            return f"vmapped, not one CPU kernel, because {obstacle}", unrolled, False
        return "one CPU kernel that loops over the examples", unrolled, True

    def compile(self, leaves: Sequence[Any]) -> None:
        tables = self._tables_of(leaves)
        arguments = [
            jax.ShapeDtypeStruct(
                (self._width, *spec.shape[1:]), narrowing.device_dtype(spec.dtype), sharding=layout
            )
            for spec, layout in zip(self._arguments.values(), self._layouts, strict=True)
        ]
        if self._looped:
            try:
                self._compiled = self._lower(tables, arguments).compile(kernel.COMPILER_OPTIONS)
                return
            except Exception as error:  # The kernel leans on XLA's internals, which may change.
                _LOG.info("No CPU kernel, so falling back on vmap: %s", error)
                self.form, self._looped = "vmapped, because the CPU kernel did not compile", False
        self._compiled = self._lower(tables, arguments).compile()

    def _lower(self, tables: Arrays, arguments: Sequence[Any]) -> Any:
        def jaxdata_batches(tables: Arrays, arrays: Arrays, blanks: dict[int, jax.Array]) -> Any:
            run = functools.partial(
                forms.run, self._ops, tables, outputs=self._outputs, looped=self._looped
            )
            slots = dict(zip(self._arguments, arrays, strict=True))
            if self._unrolled:
                rows = ({s: array[i] for s, array in slots.items()} for i in range(self._width))
                by_slot = {self._outputs[index]: blank for index, blank in blanks.items()}
                return [run(row, skip=1, blanks=by_slot) for row in rows]
            whole = run(slots, skip=0)
            if self._split:
                return [[column[i] for column in whole] for i in range(self._width)]
            return [jax.random.key_data(x) if trees.is_key(x.dtype) else x for x in whole]

        blanks = {index: recycler.spec for index, recycler in self._recyclers.items()}
        options: dict[str, Any] = {"donate_argnums": 2, "keep_unused": True} if blanks else {}
        if self.site.everywhere is not None:
            written = [
                wanted if self.site.reaches(wanted) and i not in blanks else self.site.everywhere
                for i, wanted in enumerate(self.wanted)
            ]
            options["out_shardings"] = [written] * self._width
        alike = placement.alike_on_hosts(self._across_hosts)
        with jax.set_mesh(None), jax.disable_jit(False), alike, self._sharded():
            return jax.jit(jaxdata_batches, **options).lower(tables, arguments, blanks)

    def element(self, tables: Arrays, row: Arrays) -> list[jax.Array]:
        """One element, from one row of each argument. For use within another program."""
        slots = dict(zip(self._arguments, row, strict=True))
        with self._sharded():
            return forms.run(self._ops, tables, slots, self._outputs, skip=1, looped=False)

    def _sharded(self) -> Any:
        return SHARDED(len(self.site.devices) > 1)

    def _tables_of(self, leaves: Sequence[Any]) -> list[jax.Array]:
        return [leaves[slot].table.on(self.site.everywhere) for slot in self._tables]

    def send(self, leaves: Sequence[Any], count: int, width: int | None = None) -> list[Call]:
        """The arguments of the calls that make the first `count` elements."""
        width, tables = width or self._width, self._tables_of(leaves)
        arrays = [self._argument(leaves, slot) for slot in self._arguments]
        calls = []
        for start in range(0, count, width):
            part = arrays if width == self._chunk else [x[start : start + width] for x in arrays]
            if len(self.site.devices) > 1 or sum(x.nbytes for x in part) >= _LEAST_SENT_BYTES:
                pairs = zip(part, self._layouts, strict=True)
                part = [x if isinstance(x, jax.Array) else placement.put(x, to) for x, to in pairs]
            calls.append((tables, part))
        return calls

    def _argument(self, leaves: Sequence[Any], slot: int) -> Any:
        if slot < 0:
            return leaves[~slot].indices.astype(np.uint32)
        leaf, name = leaves[slot], self._wiring.names[slot]
        if slot in self._local:
            return leaf.put(narrowing.narrow(leaf.column, name))
        return narrowing.narrow(resident.on_host(leaf), name)

    def launch(self, calls: Sequence[Call]) -> list[Any]:
        made = []
        with jax.disable_jit(False):
            for call in calls:
                blanks = {index: recycler.take() for index, recycler in self._recyclers.items()}
                made.append(self._compiled(*call, blanks))
        if self.site.devices[0].platform == "cpu":
            # This bounds the work in flight, even if the consumer never waits for its steps. The
            # last call is waited for first, so that this thread is seldom woken twice.
            jax.block_until_ready([part[-1:] for part in reversed(made)])
        results = [result for part in made for result in part]
        for index, recycler in self._recyclers.items():
            lent = recycler.lend([element[index] for element in results])
            for element, array in zip(results, lent, strict=True):
                element[index] = array
        for index, wanted in enumerate(self.wanted):
            if wanted is not None and not self.site.reaches(wanted):
                for element in results:
                    element[index] = jax.device_put(element[index], wanted)
        return results

    def text(self) -> str:
        """The compiled program, as HLO."""
        return self._compiled.as_text()
