"""`skip`, `select`, `shard` and `split`, which refuse to make parts that could share an example.

The parts are used apart: each at its own epoch, and often in a process of its own. So the order
above them may depend on neither the epoch nor a seed that was drawn. A stage that makes it do so
*drifts*. A split must also keep together the elements that hold one example between them.
"""

import collections
import contextlib
import functools
import itertools
import math
import numbers
import warnings
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.base import BuiltinSource, Span
from jaxdata._adapters.stream import Stream
from jaxdata._elements import columns
from jaxdata._iterator import specs, streams
from jaxdata._verbs import checks, hashing, recipes
from jaxdata._verbs.concatenate import Union
from jaxdata._verbs.function import Function
from jaxdata._verbs.generate import is_generated
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.map import DeviceMap, Map
from jaxdata._verbs.mixture import Mixture
from jaxdata._verbs.read import Read
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.route import Rows
from jaxdata._verbs.sample import Sample
from jaxdata._verbs.select import Select
from jaxdata._verbs.shuffle import BufferedShuffle, Shuffle
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Join, Stage
from jaxdata._verbs.windows import StoredWindows
from jaxdata._verbs.zip import Zip

Bounds = tuple[int, int]
_MOST_COMPARED = 1 << 24
_FIRST_INNER = weakref.WeakKeyDictionary[Function, tuple[Stage, ...]]()


def skip(stage: Stage, count: int | None, allow_overlap: bool) -> Stage:
    if count is None:
        return Slice(stage, "take", stop=0)
    checked = count and not allow_overlap
    return Slice(_steady(stage, "skip", str(count)) if checked else stage, "skip", count)


def select(stage: Stage, indices: Any, allow_overlap: bool) -> Stage:
    chosen = checks.indices(indices, checks.indexed(stage, "select").length)
    return Select(stage if allow_overlap else _steady(stage, "select", "indices"), chosen)


def shard(stage: Stage, shards: int, index: int, allow_overlap: bool) -> Stage:
    if index >= shards:
        raise ValueError(f"index must be below num_shards, which is {shards}. Got {index}.")
    if shards > 1 and not allow_overlap:
        stage = _steady(stage, "shard", f"{shards}, {index}")
    return Slice(stage, "shard", start=index, step=shards)


def split(stage: Stage, fractions: Sequence[Any], seed: Any, allow_overlap: bool) -> list[Stage]:
    length = checks.finite(stage, "split")
    usable = all(isinstance(f, numbers.Real) and float(f) >= 0 for f in fractions)
    if not (usable and math.isclose(math.fsum(fractions), 1, abs_tol=1e-6)):
        raise ValueError(
            f"split takes fractions that sum to 1, as in split(0.8, 0.2). Got {tuple(fractions)}."
        )
    shuffles, whole = list(_reshuffles(stage)), stage
    if shuffles:  # Each is held at one order. Random maps still draw afresh.
        held = {"reshuffle": False}
        whole = recipes.rebuilt(stage, lambda step: held if hasattr(step, "reshuffle") else {})
    if seed is not None:
        whole = Shuffle(whole, checks.randomness(seed), False, hashing.SPLIT)
    ends = [min(round(total * length), length) for total in itertools.accumulate(fractions)]
    bounds = list(itertools.pairwise([0, *ends[:-1], length]))
    if not allow_overlap and sum(start < stop for start, stop in bounds) > 1:
        bounds = _kept_apart(whole, bounds, ", ".join(map(str, fractions)))
    parts = _parts(whole, bounds)
    for fraction, part in zip(fractions, parts, strict=True):
        if fraction and not part.length:
            warnings.warn(f"{fraction} of {length} elements is an empty part.", stacklevel=3)
    # The members are fixed, but a shuffled dataset's parts still change their order.
    return [Shuffle(part, shuffles[-1].random, True) for part in parts] if shuffles else parts


def _reshuffles(stage: Stage) -> Iterator[Shuffle]:
    """The shuffles that change which example a position holds, looking up as far as a repeat."""
    if isinstance(stage, Shuffle) and stage.reshuffle and stage.rounds is None:
        yield stage
    for parent in () if isinstance(stage, Repeat) else stage.parents:
        yield from _reshuffles(parent)


def _parts(whole: Stage, bounds: Sequence[Bounds]) -> list[Stage]:
    return [Slice(whole, "split", start, stop) for start, stop in bounds]


def _kept_apart(whole: Stage, bounds: list[Bounds], fractions: str) -> list[Bounds]:
    """The bounds of parts that share nothing, with gaps where neighbouring windows would."""
    gap = _reach(whole)
    # Only a split in order, and so with no seed, keeps windows apart.
    arguments = fractions if gap else f"{fractions}, seed=0"
    _steady(whole, "split", arguments)
    if _in_class_order(whole):
        raise ValueError(
            "The examples are in class order, so split with no seed gives each part other classes. "
            f"Write ds.split({fractions}, seed=0). To hold out whole classes, use take and skip."
        )
    if 0 < gap < math.inf:
        bounds = _with_gaps(whole, bounds, int(gap))
    if (why := _cause(whole)) and _may_share(_parts(whole, bounds)):
        raise ValueError(
            f"After {why}, the parts of a split could overlap, and share examples. Split first"
            f"{', with no seed' * bool(gap)}: parts = ds.split({arguments}), and then shuffle, "
            "repeat or oversample one part. To keep the chain as it is, pass allow_overlap=True."
        )
    return bounds


def _with_gaps(whole: Stage, bounds: list[Bounds], gap: int) -> list[Bounds]:
    kept = []
    for start, stop in bounds:
        edge = _parts(whole, [(max(start - gap, 0), start), (start, min(start + gap, stop))])
        if 0 < start < stop and _may_share(edge):
            if stop - start <= gap:
                raise ValueError(
                    f"A part of the split has {stop - start} elements, and the windows of its "
                    f"first {gap} overlap the part before. Give it a larger fraction, or use "
                    "shorter windows. To let the parts share rows, pass allow_overlap=True."
                )
            start += gap
        kept.append((start, stop))
    return kept


def _in_class_order(stage: Stage) -> bool:
    mixing = Shuffle | Select | Sample | Mixture | BufferedShuffle
    reordered = any(isinstance(s, mixing) for s in stage.lineage())
    return not reordered and any(s.in_class_order for s in recipes.sources(stage, cached=True))


# Orders that drift.


def _steady(stage: Stage, verb: str, arguments: str) -> Stage:
    """The stage for a verb to divide. Inner datasets after the first are checked as they come."""
    nested = set()
    for step, drifts in _steps(stage, resumes=verb == "skip"):
        if drifts:
            raise _drift_error(step, verb, arguments)
        if isinstance(step, Interleave):
            nested.add(step)

    def guarded(step: Any) -> dict[str, Any]:
        inner = functools.partial(_steady, verb=verb, arguments=arguments)
        return {"filters": (*step.filters, inner)} if step in nested else {}

    return recipes.rebuilt(stage, guarded) if nested else stage


def _drift_error(step: Any, verb: str, arguments: str) -> ValueError:
    call, name = f"{verb}({arguments})", step.describe().partition("(")[0]
    again = f"{name}(...)"
    if isinstance(step, Shuffle | BufferedShuffle):
        size = [str(step.size)] if isinstance(step, BufferedShuffle) else []
        seed = [str(step.random)] if step.random.given else []
        name, again = "a shuffle", f"shuffle({', '.join(size + seed)})"
    elif step.transforms:
        name = f"a choice of elements after {step.describe()}"
    if isinstance(step, Shuffle) and step.parent.describe() == "list_files":
        name = "the shuffle of list_files"
        fix = f"list_files(pattern, shuffle=False).{call}.{again}"
    elif isinstance(step, Union) and verb in ("skip", "split"):
        fix = "train, held_out = part.split(0.8, 0.2, seed=0) for each part, and then mix"
    elif isinstance(step, Union):
        fix = f"sample_from_datasets([part.{call} for part in parts])"
    elif verb == "skip":
        fix = (
            f"train, held_out = ds.split(0.8, 0.2, seed=0), and then train.{again}. "
            f"To resume, use iterator(epoch, start={arguments}) or set_state"
        )
    else:
        fix = (
            f"parts = ds.{call}, and then parts[0].{again}"
            if verb == "split"
            else f"ds.{call}.{again}"
        )
    when = "epoch" if step.random.given else "run, as it has no seed"
    return ValueError(
        f"{call} follows {name}, whose order changes in every {when}. So the parts would overlap, "
        f"and share examples. Divide first: {fix}. To keep the chain as it is, pass "
        "allow_overlap=True."
    )


def _steps(
    stage: Stage, resumes: bool = False, cached: bool = False, chosen: bool = False
) -> Iterator[tuple[Stage, bool]]:
    """Each stage that decides the order, last first, and whether it drifts.

    Args:
        resumes: Leaves out what is repeated. Skipping into that holds nothing out.
        cached: A cache lies below, so that only epoch 0 counts.
        chosen: A stage below keeps or groups elements by values that may come from here.
    """
    if resumes and _is_repeated(stage):
        return
    random = None if isinstance(stage, Interleave) else stage.randomness
    drifts = False
    if random and (chosen or not stage.transforms):
        drifts = not random.given or (not cached and stage.redraws)
    yield stage, drifts and not (isinstance(stage, Shuffle) and stage.length in (0, 1))
    cached |= isinstance(stage, Read)
    if isinstance(stage, Map) and stage.function.beside:
        chosen = chosen or _may_be_drawn(stage, {-1})  # The function's answer is last.
    for above in _inputs(stage):
        yield from _steps(above, resumes, cached, chosen)


def _may_be_drawn(stage: Stage, leaves: set[int]) -> bool:
    """False if these leaves of an element are certain not to depend on a `random_map`'s key."""
    if not any(step.transforms and step.randomness for step in _upstream(stage)):
        return False
    if isinstance(stage, DeviceMap) and not is_generated(stage):
        with contextlib.suppress(Exception):  # Iteration reports it, when it gets there.
            traced = specs.trace(stage, specs.of(stage.parent))
            results = [traced.results[leaf] for leaf in leaves]
            needed = {result for result in results if isinstance(result, int)}
            if not all(isinstance(result, int) for result in results):
                needed.update(traced.reads)
                if stage.random and traced.takes[-1] in needed:
                    return True
            return _may_be_drawn(stage.parent, needed)
    return not stage.selects or _may_be_drawn(stage.parents[0], leaves)


def _is_repeated(stage: Stage) -> bool:
    if isinstance(stage, Repeat) and stage.count != 1:
        return True
    enough = any if isinstance(stage, Union) else all
    return bool(stage.parents) and enough(map(_is_repeated, stage.parents))


# Copies. The recipe says whether there can be any. If so, each part's records are worked out.


def _cause(stage: Stage) -> str | None:
    """What may put one example into elements that lie anywhere, in words."""
    for step in _upstream(stage):
        if found := step.copies():
            return found
        if isinstance(step, Read) and step.origin is None and _clash(step.source.spans):
            return f"{step.describe()}, which names examples twice"
        if isinstance(step, Read) and step.source.overlap == math.inf:
            return f"{step.describe()}, which was saved with copies or with reordered windows"
        if isinstance(step, Join) and _reads_twice(step):
            return f"a {step.describe().partition('(')[0]} that reads one source twice"
    return "a reordering of windows that overlap" if _reach(stage) == math.inf else None


def _reach(stage: Stage) -> float:
    """With how many of the next elements a window may share rows. It is inf once they are mixed."""
    if isinstance(stage, Read) and stage.origin is None:
        return stage.source.overlap
    above = max(map(_reach, _inputs(stage)), default=0)
    if isinstance(stage, StoredWindows):
        return math.inf if above else stage.overlap
    in_turn = isinstance(stage, Interleave) and stage.cycle == 1 and not _reach(stage.parent)
    return above if above in (0, math.inf) or in_turn else stage.reach(above)


def saved_overlap(stage: Stage, inner: Stage | None) -> float:
    """The reach of a saved set, which is inf if it may hold copies. `inner` is the build's first.

    It builds no index, and calls an interleave's function again only if there are windows.
    """
    for step in (*stage.lineage(), *(inner.lineage() if inner else ())):
        if step.copies() or (isinstance(step, Join) and not step.is_stream and _reads_twice(step)):
            return math.inf
    above = next((step.parents[0] for step in stage.lineage() if step.nests), None)
    return _reach(stage) if not above or _reach(above) or (inner and _reach(inner)) else 0


def _clash(spans: Iterable[Span]) -> bool:
    ends: dict[Hashable, int] = collections.defaultdict(int)
    for span in sorted(spans, key=lambda span: span.start):
        if span.start < ends[span.of]:
            return True
        ends[span.of] = span.stop
    return False


def _sources(stage: Stage) -> list[BuiltinSource | Stream]:
    roots: list[Any] = [step for step in _upstream(stage) if not _inputs(step)]
    return [root.source if isinstance(root, Read) else root.stream for root in roots]


def _reads_twice(join: Join) -> bool:
    parts: Any = join.parts
    viewed: Any = list(map(_viewed, parts))
    if isinstance(join, Zip):  # Views of one dataset stay side by side.
        parts = dict(zip(viewed, parts, strict=True)).values()
    elif _are_folds(viewed):
        return False
    read = ({span for source in _sources(part) for span in source.spans} for part in parts)
    return _clash(itertools.chain(*read))


def _are_folds(parts: Sequence[Any]) -> bool:
    """Whether these are separate runs of one dataset, which needs no look at the records."""
    if not all(isinstance(part, Slice) and part.parent is parts[0].parent for part in parts):
        return False
    runs = (Span(None, part.start, part.stop or checks.MOST_ELEMENTS) for part in parts)
    return not (_reach(parts[0].parent) or _clash(runs))


def _viewed(stage: Any) -> Hashable:
    while stage.in_order and not (stage.batch_size or isinstance(stage, Slice)):
        stage = stage.parent
    plain = isinstance(stage, Read) and stage.origin is None
    return stage.source.spans if plain else stage


class _Records(NamedTuple):
    of: Hashable
    through: object
    """What `indices` count: a stage such as a cached stream, or with None what is stored."""
    indices: np.ndarray
    overlap: int = 0


def _may_share(parts: Sequence[Stage]) -> bool:
    """False only if it is certain that no two of these indexed stages have a record in common."""
    if sum(count for part in parts for count in recipes.demand(part).values()) > _MOST_COMPARED:
        return True
    read = [list(_records(p, Rows.at(np.arange(p.length)))) for p in parts if p.length]
    pairs = (pair for two in itertools.combinations(read, 2) for pair in itertools.product(*two))
    return any(itertools.starmap(_meet, pairs))


def _records(stage: Stage, rows: Rows) -> Iterator[_Records]:
    match stage:
        case Read(origin=None):
            left = np.sort(rows.positions)
            for of, start, stop in stage.source.spans:
                own = left < stop - start
                yield _Records(of, None, left[own] + start, stage.source.overlap)
                left = left[~own] - (stop - start)
        case Read(origin=Stage(is_stream=False) as origin):
            yield from _records(origin, Rows.at(rows.positions))
        case _ if not stage.fetched_from:
            through = object() if _cause(stage) or _reach(stage) else stage
            names = {span.of for source in _sources(stage) for span in source.spans}
            yield from (_Records(of, through, np.sort(rows.positions)) for of in names)
        case _:
            for parent, own_rows in stage.above(rows):
                yield from _records(parent, own_rows.flat())


def _meet(first: _Records, second: _Records) -> bool:
    if first.of != second.of:
        return False
    if first.through is not second.through:
        return True
    low = np.searchsorted(first.indices, second.indices - first.overlap, side="left")
    high = np.searchsorted(first.indices, second.indices + first.overlap, side="right")
    return bool((low < high).any())


# The recipes that elements come from, behind caches and inner datasets too.


def _inputs(stage: Stage) -> tuple[Stage, ...]:
    """The first inner dataset of `flat_map` or `interleave` is made, and stands for all."""
    if isinstance(stage, Read) and stage.origin is not None:
        nested = (step for step in stage.origin.walk() if isinstance(step, Interleave))
        if any(map(is_generated, nested)):
            len(stage.source)  # Building the cache notes the first inner dataset.
        return (stage.origin,)
    if not isinstance(stage, Interleave):
        return stage.parents
    if stage.function not in _FIRST_INNER and not is_generated(stage):
        _FIRST_INNER[stage.function] = _first_inner(stage)
    return (stage.parent, *_FIRST_INNER.get(stage.function, ()))


def _upstream(stage: Stage) -> Iterator[Stage]:
    """The stage, and then everything that it is made from."""
    yield stage
    for above in _inputs(stage):
        yield from _upstream(above)


def noted(function: Function, inner: Stage) -> Stage:
    _FIRST_INNER.setdefault(function, (inner,))
    return inner


def _first_inner(stage: Interleave) -> tuple[Stage, ...]:
    first = Slice(stage.parent, "take", stop=1)
    # Iteration reports an error, when it gets there.
    with contextlib.suppress(Exception), streams.blocks(first) as blocks:
        element = columns.row(next(blocks).columns, 0)
        return (stage.recipe_of(stage.function((), element)),)
    return ()
