"""The compiled loops of `scan`. Each takes some elements of one shape through the user's step."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxdata._device import compiling, cpu
from jaxdata._device.program import Program
from jaxdata._device.sharding import Target
from jaxdata._elements import trees
from jaxdata._elements.trees import Tree
from jaxdata._verbs import function

Step = Callable[[Any, Any], tuple[Any, Any]]
EVEN = "For batches of one size, pass drop_remainder=True or pad_remainder=True to batch."
_LOOPS_IN_FLIGHT = 4
# Delivered elements are stacked on the device, so few go into one loop.
_STACKED_BYTES = 1 << 26
_MOST_STACKED = 16


class LoopInputs(NamedTuple):
    """What one compiled call scans over."""

    program: Program | None
    """Makes each element from `tables` and a row of `xs`. With None, `xs` lists the elements."""
    tables: Any
    xs: Any
    size: int
    kind: Any
    """It differs between loops whose elements differ in shape."""
    unrolled: bool = False
    """Whether listed elements go through the step one after another, and are not stacked."""

    def singly(self) -> Iterator["LoopInputs"]:
        for i in range(self.size):
            row = [x[i : i + 1] for x in self.xs] if self.program else [self.xs[i]]
            yield self._replace(xs=row, size=1)


def fused(program: Program, leaves: list[Any]) -> LoopInputs:
    """A loop that makes its own elements, of a chunk's inputs."""
    size = leaves[0].shape[0]
    with jax.set_mesh(None):  # As on the threads of iteration, whose tables these are too.
        ((tables, xs),) = program.send(leaves, size, size)
    return LoopInputs(program, tables, xs, size, program)


def stacked(elements: Iterable[Tree], target: Target) -> Iterator[LoopInputs]:
    """Loops over delivered elements. What does not fill one goes alone, so that each shape
    compiles twice at most."""
    for kind, alike in itertools.groupby(map(_arrays, elements), _kind):
        group, size, unrolled = [], 0, False
        for element in alike:
            group.append(element)
            if not size:
                size, unrolled = _grouping(element, target)
            if len(group) == size:
                yield LoopInputs(None, (), group, size, kind, unrolled)
                group = []
        yield from (LoopInputs(None, (), [element], 1, kind, unrolled) for element in group)


def _arrays(element: Tree) -> Tree:
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(element)):
        return element
    return trees.prune(element, lambda leaf: isinstance(leaf, jax.Array))


def _kind(element: Tree) -> Any:
    leaves, treedef = jax.tree.flatten(element)
    return tuple((leaf.shape, leaf.dtype) for leaf in leaves), treedef


def _grouping(element: Tree, target: Target) -> tuple[int, bool]:
    """How many such elements go into one loop, and whether it is unrolled."""
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(element))
    unrolled = target.is_cpu and nbytes >= cpu.LEAST_UNSTACKED_BYTES
    most = cpu.MOST_UNROLLED if unrolled else _MOST_STACKED
    return min(max(_STACKED_BYTES // max(nbytes, 1), 1), most), unrolled


def run(
    step: Step, init: Any, loops: Iterator[LoopInputs], target: Target
) -> tuple[Any, list[Any]]:
    """The last carry, and the stacked outputs of each loop. `step` is hashable."""
    carry = jax.tree.map(functools.partial(_placed, target), init)
    first = next(loops, None)
    if first is None:
        return carry, []
    carry, singly = _tried(step, carry, first, target)
    loops = itertools.chain([first], loops)
    del first  # Its data need not stay for the whole pass.
    if singly:
        loops = (single for loop in loops for single in loop.singly())
    carry = jax.tree.map(jnp.copy, carry)  # It is donated, and the caller keeps `init`.
    call = _Caller(step, carry, target)
    outputs: list[Any] = []
    running: collections.deque[Any] = collections.deque()
    for loop in loops:
        try:
            carry, output, finished = call(carry, loop)
        except (TypeError, ValueError) as error:
            if outputs:
                error.add_note(f"The step worked on earlier batches. {EVEN}")
            raise
        outputs.append(output)
        if call.was_new:
            check_stackable(*(jax.tree.map(lambda y: y.shape[1:], y) for y in (outputs[0], output)))
        # Dispatch does not wait, so the data of every loop could pile up on the device.
        running.append((loop.program, *finished))
        if len(running) > _LOOPS_IN_FLIGHT:
            _finish(*running.popleft())
    for program, ended, outcomes in running:
        if outcomes:
            _finish(program, ended, outcomes)
    return carry, outputs


def check_stackable(first: Any, other: Any) -> None:
    """Takes the shapes of what the step returns for two batches."""
    if jax.tree.flatten(first) != jax.tree.flatten(other):
        raise ValueError(
            f"scan cannot stack what the step returns: its shape is {first} for one batch and "
            f"{other} for another. {EVEN} Or reduce over the batch in the step."
        )


def joined(outputs: list[Tree]) -> Tree:
    if len(outputs) == 1:
        return outputs[0]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs)


def named(step: Step) -> str:
    return f"scan's step {function.name_of(step)}"


def _placed(target: Target, leaf: Any) -> jax.Array:
    """What is on no device yet goes, replicated, to those of the batches."""
    sharding = next(filter(None, target.shardings), None)
    if sharding is None or getattr(leaf, "committed", False):
        return jnp.asarray(leaf)
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    return jax.device_put(leaf, sharding)


def _tried(step: Step, carry: Any, loop: LoopInputs, target: Target) -> tuple[Any, bool]:
    """Traces a loop. Returns the carry with the types that it gives Python's numbers, and whether
    the step is better kept out of loops."""
    if not (target.is_cpu or any(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(carry))):
        return carry, False

    def settle(leaf: jax.Array, after: Any) -> jax.Array:
        same = after.weak_type or not jax.typeof(leaf).weak_type
        return leaf if same else jax.lax.convert_element_type(leaf, after.dtype)

    with compiling.notice(named(step)):
        jitted = _jitted(step, loop.program, loop.unrolled)
        traced = jitted.trace(carry, loop.tables, loop.xs, loop.size)
    settled = jax.tree.map(settle, carry, traced.out_info[0])
    return settled, target.is_cpu and cpu.is_better_singly(traced.jaxpr.jaxpr, loop.unrolled)


class _Caller:
    """Calls loops. The carry leaves as it came, so that the next epoch finds their programs."""

    def __init__(self, step: Step, carry: Any, target: Target) -> None:
        leaves, treedef = jax.tree.flatten(carry)
        self._layout = treedef, tuple(leaf.sharding if leaf.committed else None for leaf in leaves)
        self._step, self._across_hosts = step, target.across_hosts
        self._calls: dict[tuple[Any, int], Callable[..., Any]] = {}
        self.was_new = False
        """Whether the last loop was the first of its shapes."""

    def __call__(self, carry: Any, loop: LoopInputs) -> Any:
        call = self._calls.get((loop.kind, loop.size))
        self.was_new = call is None
        if call is not None:
            return call(carry, loop.tables, loop.xs)
        kinds = {kind for kind, _ in self._calls}
        if loop.kind not in kinds and len(kinds) + 1 == compiling.MANY_SHAPES:
            compiling.warn_of_many_shapes(named(self._step), str(loop.kind))
        jitted = _jitted(self._step, loop.program, loop.unrolled, *self._layout)
        with compiling.notice(named(self._step)):
            if self._across_hosts:
                lowered = jitted.lower(carry, loop.tables, loop.xs, size=loop.size)
                call = compiling.without_call_stacks(lowered).compile()
            else:
                call = functools.partial(jitted, size=loop.size)
            self._calls[loop.kind, loop.size] = call
            return call(carry, loop.tables, loop.xs)


@functools.lru_cache(maxsize=32)
def _jitted(
    step: Step, program: Program | None, unrolled: bool, treedef: Any = None, shardings: Any = ()
) -> Any:
    def jaxdata_scan(carry: Any, tables: Any, xs: Any, size: int) -> Any:
        """The last result is there to be waited for, as the next call takes the carry away. It has
        the outcomes of the maps' checks."""
        length = 1 if unrolled else size
        # An `unroll` beyond a length of one leaves no loop.
        scan = functools.partial(jax.lax.scan, length=length, unroll=2 if length == 1 else 1)
        ended = jnp.zeros((), bool)
        if program is None:
            outputs = []
            for start in range(0, size, length):
                rows = jax.tree.map(lambda *rows: jnp.stack(rows), *xs[start : start + length])
                carry, output = scan(step, carry, rows)
                outputs.append(output)
            return carry, joined(outputs), (ended, [])

        def body(carry: Any, row: Any) -> Any:
            with program.layout.tracing():
                row = row if size > 1 else [x[0] for x in xs]
            element, outcomes = program.element(tables, row)
            result = step(carry, element)
            if not (isinstance(result, tuple | list) and len(result) == 2):
                return result  # For JAX to refuse in its own words.
            return result[0], (result[1], outcomes)

        carry, (output, outcomes) = scan(body, carry, xs if size > 1 else None)
        return carry, output, (ended, outcomes)

    options: Any = {"static_argnames": "size", "donate_argnums": 0}
    if any(shardings):
        options["out_shardings"] = treedef.unflatten(shardings), None, None
    return jax.jit(jaxdata_scan, **options)


def _finish(program: Program | None, ended: jax.Array, outcomes: list[jax.Array]) -> None:
    jax.block_until_ready(ended)
    if program:
        program.check(outcomes)
