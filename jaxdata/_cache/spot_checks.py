"""Makes a few elements of a cache again, to notice a change whatever its cause."""

import contextlib
import functools
import math
import random
import time

import jax
import numpy as np

from jaxdata._cache.fingerprint import is_step
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import field_names
from jaxdata._iterator import addresses, streams
from jaxdata._storage import faults
from jaxdata._threads.pool import Pool, Settings
from jaxdata._verbs import recipes
from jaxdata._verbs.blocks import Block, Mark
from jaxdata._verbs.on_workers import OnWorkers
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Stage

_ELEMENTS = 8
_EXAMPLES = 32
_SECONDS = 3.0
_LONGEST_SECONDS = 10.0
# A function that seldom draws can agree with itself by chance, but hardly this often.
_CONFIRMATIONS = 4
_LEAST_RETRY_SECONDS = 2.0
_SHARE_OF_BUILD = 0.1
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-5}
_PIXEL_TOLERANCE = 2
_MOST_MASK_VALUES = 16


class Head:
    """Has the first elements made one at a time, since a function may learn from their order."""

    def __init__(self, most: int) -> None:
        self.count, self.most = 0, most
        self._deadline = time.monotonic() + _SECONDS

    @staticmethod
    def of(origin: Stage) -> "Head":
        examples = math.prod(batch.batch_size or 1 for batch in recipes.batches(origin))
        return Head(min(max(_EXAMPLES // examples, 1), _ELEMENTS))

    def __call__(self) -> bool:
        return self.count < self.most and time.monotonic() < self._deadline

    def saw(self, block: Block) -> None:
        if not self.count:  # The first may have waited for a model to load or compile.
            self._deadline = time.monotonic() + _SECONDS
        if self():
            self.count = min(self.count + block.size, self.most)

    def saw_end(self) -> None:
        """To ask for one more than there was shows whether a short stream has grown."""
        self.count += self()


class FirstRows:
    """What was `stored` of the `count` elements of a stage from a mark on."""

    def __init__(self, stage: Stage, mark: Mark, count: int, stored: Columns) -> None:
        self._stage, self._mark, self._count, self.stored = stage, mark, count, stored
        self.fields = _fields(stored)

    def repeated_fields(self, took: float) -> set[str]:
        """Those that come out the same again. `took` is the build's time."""
        # Some generators can be read only once, and then fail or block. And after a large shuffle
        # buffer, each start would be like a build.
        pool = Pool(1, Settings.current())
        with contextlib.closing(pool), contextlib.suppress(Exception):
            again = pool.submit(0, self._made, may_block=True)
            made = again.result(max(_LONGEST_SECONDS, _SHARE_OF_BUILD * took))
            return _equal_fields(self.stored, made)
        return set()

    def difference(self, fields: set[str], did_repeat: bool) -> str | None:
        """What the recipe now makes otherwise, among some fields."""
        if not fields:
            return None
        try:
            if (made := self._made()) is None:
                return "the recipe now gives no element"
            is_alike = jax.tree.structure(made) == jax.tree.structure(self.stored)
            fields = fields - _equal_fields(self.stored, made) if is_alike else _fields(made)
            for _ in range(_CONFIRMATIONS):
                fields = fields and fields & _equal_fields(made, self._made())
        except Exception as error:
            # A cache may well be made to be used where its data cannot be reached.
            is_fault = did_repeat and faults.is_damage(error)
            return f"its first elements now raise {error!r}" if is_fault else None
        return f"its first elements now differ in {min(fields)}" if fields else None

    def _made(self) -> Columns:
        head, parts, left = Head(self._count), [], self._count
        with streams.context(one_by_one=lambda: head() or head.count == head.most) as context:
            for block in context.blocks(_here(self._stage, uncached=True), self._mark):
                head.saw(block)
                parts.append(columns.part(block.columns, 0, left))
                if (left := left - block.size) <= 0:
                    break
        return columns.merge(parts, None, "cache") if parts else None


def _here(stage: Stage, uncached: bool) -> Stage:
    """The recipe without what is slow to start: workers, and perhaps caches further up."""
    if isinstance(stage, OnWorkers):
        return _here(stage.parent, uncached)
    above = stage.origin if uncached and isinstance(stage, Read) else None
    if above and not (above.is_stream or above.rounds or recipes.randomness(above)):
        return _here(above, uncached)
    return stage.with_parents(tuple(_here(parent, uncached) for parent in stage.parents))


def _fields(rows: Columns) -> set[str]:
    return set(field_names(jax.tree.structure(rows)))


def _equal_fields(stored: Columns, made: Columns) -> set[str]:
    (first, treedef), (second, other) = jax.tree.flatten(stored), jax.tree.flatten(made)
    if treedef != other:
        return set()
    return {
        name
        for name, a, b in zip(field_names(treedef), first, second, strict=True)
        if len(a) == len(b) and all(map(_is_close, columns.rows_of(a), columns.rows_of(b)))
    }


def _is_close(stored: np.ndarray, made: np.ndarray) -> bool:
    """Machines round differently, and versions of a decoder differ by a level or two."""
    if not (stored.size and made.size and stored.shape == made.shape):
        return stored.shape == made.shape
    if stored.dtype != made.dtype and (stored.dtype, made.dtype) != (np.float64, np.int64):
        return False  # That pair is Python's ints, in a field where a later one was a float.
    if jax.dtypes.issubdtype(stored.dtype, np.inexact):
        tolerance = _TOLERANCES.get(stored.real.dtype.itemsize, 0)
        a, b = stored.astype(np.complex128), made.astype(np.complex128)
        finite = a[np.isfinite(a)]
        if (finite == finite.round()).all() and (b == b.round())[np.isfinite(b)].all():
            tolerance = 0  # Whole numbers are ids or times, and were not rounded.
        typical = float(np.median(np.abs(finite))) if finite.size else 0.0
        return np.allclose(b, a, tolerance, tolerance * typical, equal_nan=True)
    if stored.dtype == np.uint8 and stored.ndim > 1 and len(np.unique(stored)) > _MOST_MASK_VALUES:
        return bool(np.abs(stored.astype(np.int16) - made).max() <= _PIXEL_TOLERANCE)
    return np.array_equal(stored, made, equal_nan=stored.dtype.kind in "mM")


def any_succeeds(left_out: list[tuple[Stage, addresses.Address]], took: float) -> bool:
    """Tries them in random order, so that each gets its turn if time is short."""
    deadline = time.monotonic() + max(_LEAST_RETRY_SECONDS, _SHARE_OF_BUILD * took)
    with streams.context(one_by_one=lambda: True) as context:
        finder = functools.cache(lambda s: addresses.Finder(context, _here(s, False), is_step))
        for stage, address in random.Random().sample(left_out, len(left_out)):
            with contextlib.suppress(Exception):
                if finder(stage).succeeds(address):
                    return True
            if time.monotonic() > deadline:
                break
    return False
