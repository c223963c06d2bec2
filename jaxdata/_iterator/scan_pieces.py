"""Cuts a pass into pieces, each of which is one compiled loop of `scan`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from jaxdata._device import assemble, kernel, resident
from jaxdata._device.assemble import Assembly
from jaxdata._elements import trees
from jaxdata._elements.trees import Tree
from jaxdata._iterator import fetch, pacing, prefetch
from jaxdata._threads.pool import Pool
from jaxdata._threads.settings import Settings
from jaxdata._verbs import recipes
from jaxdata._verbs.route import Route

# One loop covers this many records' indices and keys, of resident data.
_ROWS_AT_ONCE = 1 << 22
# Of other data in memory, it covers this many of the chunks that iteration makes.
_CHUNKS_AT_ONCE = 4
# Delivered elements are stacked on the device, so few go into one loop.
_STACKED_BYTES = 1 << 26
_MOST_STACKED = 16
# On a CPU, copying an element of this size costs more than calling the step for it.
_LEAST_UNSTACKED_BYTES = 1 << 16
# A longer map runs several times faster as a CPU kernel, which cannot be part of another program.
_MOST_FUSED_EQUATIONS = 32


class Piece(NamedTuple):
    assembly: Assembly | None
    """How the loop makes an element from `tables` and a row of `xs`. None if `xs` are elements."""
    tables: Any
    xs: Any
    size: int
    kind: Any
    """It differs between pieces whose elements differ in shape."""

    def singly(self) -> Iterator["Piece"]:
        for i in range(self.size):
            row = [x[i : i + 1] for x in self.xs] if self.assembly else [self.xs[i]]
            yield self._replace(xs=row, size=1)


def fused(run: prefetch.Run) -> Iterator[Piece] | None:
    """The rest of a pass as loops that make their own batches, if no read can block."""
    stage, target = run.stage, run.target
    if stage.is_stream or recipes.maps(stage, host=True):
        return None
    if len({frozenset(s.device_set) for s in target.shardings if s is not None}) > 1:
        return None
    held = run.hold()
    pace = pacing.choose(stage, target, held)
    if resident.is_all(stage, held):
        most = max(_ROWS_AT_ONCE // pace.rows, 1)
    elif pace.chunk > 1 and not run.hosts:
        most = pace.chunk * _CHUNKS_AT_ONCE
    else:
        return None
    fetcher = fetch.Fetcher(Pool(0, Settings.current()), run.stats, held)

    def find(found: Route) -> tuple[Any, list[Any]]:
        with jax.set_mesh(None):  # As on the threads of iteration, whose tables these are too.
            leaves, treedef = jax.tree.flatten(tuple(f.result() for f in fetcher.inputs(found, 0)))
            return assemble.find(found.expr, leaves, treedef, target, None), leaves

    def piece(assembly: Any, leaves: list[Any]) -> Piece:
        size = leaves[0].shape[0]
        with jax.set_mesh(None):
            (call,) = run.stats.timed("transfer_seconds", assembly.program.send, leaves, size, size)
        return Piece(assembly, call[0], call[1], size, assembly)

    epoch, position = run.progress.epoch, run.progress.position
    if position == stage.length:
        return None
    if not _suits_a_loop(find(next(prefetch.routes(stage, epoch, position, 1, 1, 1))[1])[0]):
        return None
    routes = prefetch.routes(stage, epoch, position, 1, most, most)
    pieces = (piece(*find(found)) for _, found in routes)
    # The first puts the tables on the device, so data that does not fit is noticed before a step.
    return itertools.chain([next(pieces)], pieces)


def _suits_a_loop(assembly: Assembly | None) -> bool:
    if assembly is None or assembly.program is None:
        return False
    jaxprs = (step.traced.jaxpr.jaxpr for step in assembly.wiring.steps)
    equations = sum(1 for jaxpr in jaxprs for _ in kernel.equations(jaxpr))
    return not assembly.program.is_kernel or equations <= _MOST_FUSED_EQUATIONS


def stacked(elements: Iterable[Tree], on_cpu: bool) -> Iterator[Piece]:
    """Runs of elements of one shape. What does not fill a run goes one by one, so that each
    shape compiles twice at most."""
    for kind, alike in itertools.groupby(map(_arrays, elements), _kind):
        group, size = [], 0
        for element in alike:
            group.append(element)
            size = size or _run_length(element, on_cpu)
            if len(group) == size:
                yield Piece(None, (), group, size, kind)
                group = []
        yield from (Piece(None, (), [element], 1, kind) for element in group)


def _arrays(element: Tree) -> Tree:
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(element)):
        return element
    return trees.prune(element, lambda leaf: isinstance(leaf, jax.Array))


def _kind(element: Tree) -> Any:
    leaves, treedef = jax.tree.flatten(element)
    return tuple((leaf.shape, leaf.dtype) for leaf in leaves), treedef


def _run_length(element: Tree, on_cpu: bool) -> int:
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(element))
    if on_cpu and nbytes >= _LEAST_UNSTACKED_BYTES:
        return 1
    return min(max(_STACKED_BYTES // max(nbytes, 1), 1), _MOST_STACKED)
