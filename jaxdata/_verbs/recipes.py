"""Questions about a whole recipe, and copies of one, worked out from its stages alone."""

import collections
import functools
import itertools
import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np

from jaxdata._adapters.base import BuiltinSource, Skipped
from jaxdata._threads.concurrency import Width
from jaxdata._threads.memo import Memo
from jaxdata._verbs import hashing
from jaxdata._verbs.map import Map
from jaxdata._verbs.read import Read
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.route import Rows
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Elementwise, Randomness, Reorder, Stage, Unary

T = TypeVar("T")
_EPOCH_LOCK = threading.Lock()
_SURVEYED_ELEMENTS = 1 << 16


def next_epoch(stage: Stage) -> int:
    """Takes the largest counter of the recipe's random stages, and sets them all to one more."""
    counters = [s.randomness for s in stage.walk() if s.randomness]
    with _EPOCH_LOCK:
        epoch = max((counter.next_epoch for counter in counters), default=0)
        for counter in counters:
            counter.next_epoch = epoch + 1
    return epoch


def randomness(stage: Stage) -> list[Randomness]:
    return [step.randomness for step in stage.lineage() if step.randomness]


def recent(stage: Stage, key: Hashable, make: Callable[[], T], most: int) -> T:
    """What was made for one of the stage's last few orders. A restore may change its seeds."""
    memos = stage.memo.get(recent, lambda: functools.lru_cache(most)(lambda *_: Memo()))
    return memos(key, *(random.seed for random in randomness(stage))).get(None, make)


def signature(stage: Stage, loose: Stage | None = None, marked: bool = True) -> list[str]:
    """A line for each stage that decides the order, apart from seeds. Saved states hold these.

    `loose` is a `repeat` whose count is left out.
    """
    lines = []
    for above in stage.made_from:
        # What lies behind a cache has no marks.
        lines += signature(above, loose, marked and bool(stage.parents))
        # A mark has a level for each run of maps and batches between two other stream stages.
        if marked and stage.parents and above.is_stream and above.in_order and not stage.in_order:
            lines.append("maps or batches")
    own = "repeat" if stage is loose else stage.signature()
    return [*lines, own] if own else lines


def outermost_repeat(stage: Stage) -> Any:
    """The last `repeat`, if a different count leaves the elements before the end as they are."""
    # Whether a later stage would hide or move a last batch that the count cuts short.
    hidden = False
    while isinstance(stage, Unary) and not isinstance(stage, Repeat):
        if stage.looks_ahead or (hidden and stage.regroups):
            return None
        hidden |= not stage.in_order
        stage = stage.parent
    return stage if isinstance(stage, Repeat) else None


def is_cut(stage: Stage, position: int) -> bool:
    """Whether this indexed element is short or padded because the outermost repeat ends in it."""
    last, rows = outermost_repeat(stage), Rows.at(np.array([position]))
    while last is not None and isinstance(stage, Unary) and stage is not last:
        if (cut := stage.is_cut(rows)) or not stage.fetched_from:
            return cut
        rows, stage = stage.locate(rows), stage.parent
    return False


def between(stage: Stage, start: int, stop: int) -> Stage:
    """The recipe of some neighbouring elements."""
    return Slice(stage, "take", start, stop)


def head(stage: Stage, count: int) -> Stage:
    """The recipe of a few elements to look at. With lanes they are not those that a pass gives."""
    return between(rebuilt(stage, lambda step: step.in_one_lane()), 0, count)


def maps(stage: Stage, *, host: bool) -> list[Map]:
    return [step for step in stage.walk() if isinstance(step, Map) and step.on_host == host]


def batches(stage: Stage) -> list[Stage]:
    return [step for step in stage.walk() if step.batch_size]


def remotes(stage: Stage) -> list[Stage]:
    return [step for step in stage.walk() if step.remote_requests is not None]


def widths(stage: Stage, held: Collection[BuiltinSource] = ()) -> list[Width]:
    """Those of all the reads and host maps that are not served from memory."""
    busy = (step for step in stage.walk() if not (isinstance(step, Read) and step.source in held))
    return [step.width for step in busy if step.width]


def is_instant(stage: Stage, in_memory: Collection[BuiltinSource] = ()) -> bool:
    """Whether elements can be made together, since none can block and all are alike."""
    own = stage.instant or (isinstance(stage, Read) and stage.source in in_memory)
    return own and all(is_instant(above, in_memory) for above in stage.fetched_from)


def sources(stage: Stage, *, cached: bool = False) -> list[BuiltinSource]:
    """With `cached`, what caches were made from stands in their place."""
    if cached:
        return [s.source for s in stage.lineage() if isinstance(s, Read) and not s.origin]
    return [s.source for s in stage.walk() if isinstance(s, Read)]


def direct_sources(
    stage: Stage, passes: Callable[[Stage], bool] = lambda _: True
) -> list[BuiltinSource]:
    """The sources that reach the last program by stages that `passes`, with no host work."""
    if isinstance(stage, Read):
        return [stage.source]
    parents = () if stage.needs_values or not passes(stage) else stage.parents
    return [source for parent in parents for source in direct_sources(parent, passes)]


def class_names(stage: Stage, name: str = "class_names") -> Any:
    """Or with `name`, another thing that sources say of their labels. None unless they agree."""
    readers = (getattr(step, "source", step) for step in stage.lineage())  # A lane's is a stage.
    told = {getattr(reader, name, None) for reader in readers} - {None}
    return told.pop() if len(told) == 1 else None


def skipped(stage: Stage) -> list[Skipped]:
    return [bad for source in dict.fromkeys(sources(stage)) for bad in source.skipped]


def demand(stage: Stage, elements: float = math.inf) -> dict[BuiltinSource, float]:
    """At most how many records each source gives for this many elements."""
    elements = min(elements, math.inf if stage.length is None else stage.length)
    if isinstance(stage, Read):
        return {stage.source: elements}
    total: dict[BuiltinSource, float] = collections.defaultdict(float)
    for parent in stage.parents:
        for source, records in demand(parent, elements * (stage.batch_size or 1)).items():
            total[source] += records
    return total


def copies(inner: Stage, stage: Stage) -> int:
    """How many elements of `inner` go into one of `stage`."""
    if stage is inner:
        return 1
    each = stage.short if stage.short and stage.length == 1 else stage.batch_size or 1
    return each * sum(copies(inner, parent) for parent in stage.parents)


def delivers_short_batch(stage: Stage, epoch: int, start: int) -> bool:
    """Whether a pass meets a short batch. A long pass is judged by its two ends."""
    stop = start + 2 * _SURVEYED_ELEMENTS if stage.length is None else stage.length
    head = np.arange(start, min(stop, start + _SURVEYED_ELEMENTS))
    tail = np.arange(max(start, stop - _SURVEYED_ELEMENTS), stop)
    return start < stop and _meets_short(stage, Rows.at(np.concatenate([head, tail]), epoch))


def _meets_short(stage: Stage, rows: Rows) -> bool:
    if stage.batch_size:
        return bool(stage.short) and stage.is_cut(rows)
    return any(itertools.starmap(_meets_short, stage.above(rows)))


def records(stage: Stage, positions: np.ndarray, epoch: int = 0) -> np.ndarray:
    """Which elements of the nearest stage that makes any, such as a source, these ones are."""
    rows = Rows.at(positions, epoch)
    while isinstance(stage, Reorder | Elementwise) and len(positions):
        rows, stage = stage.locate(rows), stage.parent
    return rows.positions


def unlike(stage: Stage) -> list[int]:
    """Where indexed data has a batch of each group in epoch 0, a full one, and a short one."""
    rows = Rows.at(np.arange(min(stage.length or _SURVEYED_ELEMENTS, 1 << 22)))
    while isinstance(stage, Reorder | Elementwise):
        rows, stage = stage.locate(rows), stage.parent
    groups, lacking = np.divmod(stage.kinds(rows), stage.batch_size or 1)
    return [n for each in (groups, lacking > 0) for n in np.unique(each, return_index=True)[1]]


def whereabouts(stage: Stage, row: Rows) -> str:
    """Where the records of one element are, or nothing if that cannot be traced."""
    records = dict.fromkeys(_records(stage, row))
    return "" if None in records else " or ".join(map(str, records))


def _records(stage: Stage, row: Rows) -> Iterator[str | None]:
    above = [] if stage.is_stream or row.shape != (1,) else list(stage.above(row))
    if isinstance(stage, Read) and row.shape == (1,):
        if not stage.origin:
            yield stage.source.locate(int(row.positions[0]))
            return
        # Without its seeds, the order in which a cache was built is not known.
        if all(random.given for random in randomness(stage.origin)):
            above = [(stage.origin, Rows.at(row.positions))]
    if not above:
        yield None
    for parent, own in above:
        yield from _records(parent, own)


def rebuilt(stage: Stage, changes: Callable[[Stage], dict[str, Any]]) -> Stage:
    """The recipe with other values in some stages' fields. What stays the same is shared."""
    fields = changes(stage)
    return stage.with_parents(tuple(rebuilt(parent, changes) for parent in stage.parents), **fields)


def pinned(stage: Stage) -> Stage:
    """The recipe with its drawn seeds as they are now, safe from another iterator's restore."""
    return reseeded(stage, lambda random: random.seed)


def seeded(stage: Stage, seed: int) -> Stage:
    """The recipe with seeds made from `seed` in place of those that were drawn."""
    numbers = itertools.count()
    return reseeded(stage, lambda _: int(hashing.fold(hashing.INNER, seed, next(numbers))[0]))


def reseeded(stage: Stage, seed_for: Callable[[Randomness], int]) -> Stage:
    """The recipe with `seed_for(random)` in place of each seed that was drawn."""
    seed_for = functools.cache(seed_for)  # Stages that share a draw keep doing so.

    def changes(step: Stage) -> dict[str, Any]:
        if isinstance(step, Read) and step.origin is not None:
            origin = rebuilt(step.origin, changes)
            same = origin is step.origin
            cache: Any = step.source
            return {} if same else {"source": cache.reseeded(origin), "origin": origin}
        random = step.randomness
        if random is None or random.given:
            return {}
        return {"random": Randomness(seed_for(random), given=False)}

    return rebuilt(stage, changes)
