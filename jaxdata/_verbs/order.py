"""What decides a recipe's order, in words. Saved states hold these, so they must never change."""

import hashlib
import json
import weakref
from collections.abc import Iterator

import numpy as np

from jaxdata._verbs import mixture, packing, stages, streams
from jaxdata._verbs.stages import Randomness, Rows, Stage

_DIGESTS: "weakref.WeakKeyDictionary[Stage, str]" = weakref.WeakKeyDictionary()


def randomness(stage: Stage) -> list[Randomness]:
    return [step.randomness for step in stage.lineage() if step.randomness]


def signature(stage: Stage, *, with_count: bool) -> list[str]:
    """One line for each stage that decides the order. Seeds are left to `randomness`."""
    loose = None if with_count else outermost_repeat(stage)
    return [line for line in _lines(stage, loose, marked=True) if line]


def _lines(stage: Stage, loose: Stage | None, marked: bool) -> Iterator[str | None]:
    """In the order of `lineage`. A stage that is used twice may have other neighbours each time."""
    if isinstance(stage, stages.Read) and stage.origin is not None:
        yield from _lines(stage.origin, loose, marked=False)
    for parent in stage.parents:
        yield from _lines(parent, loose, marked)
        # A mark has a level for each run of maps and batches between two other stream stages.
        ends_run = streams.in_segment(parent) and not streams.in_segment(stage)
        if marked and parent.is_stream and ends_run:
            yield "maps or batches"
    yield "repeat" if stage is loose else _line(stage)


def _line(stage: Stage) -> str | None:
    match stage:
        case stages.Read(origin=None):
            return f"a source of {stage.length} records"
        case stages.Read(origin=Stage() as origin) if origin.is_stream or randomness(origin):
            return f"a cache of {stage.length} elements"
        case stages.Map() if stage.random:
            return "random_map"
        case stages.Shuffle():
            return f"shuffle(reshuffle_each_iteration={stage.reshuffle}, use {stage.tag})"
        case stages.Repeat():
            return f"repeat({stage.count})"
        case stages.Slice():
            return f"{stage.verb}[{stage.start}:{stage.stop}:{stage.step}]"
        case stages.Select():
            return f"select(indices {_digest(stage, stage.indices, '<i8')})"
        case stages.Sample():
            return f"sample(weights {_digest(stage, stage.shares, '<f8')})"
        case stages.Batch():
            return f"batch({stage.size}, drop_remainder={stage.drop}, pad_remainder={stage.pad})"
        case stages.Zip():
            return f"zip({len(stage.parts)})"
        case stages.Concatenate():
            return f"concatenate({len(stage.parts)})"
        case mixture.Mixture():
            return f"sample_from_datasets({list(stage.weights)}, stops={stage.stops})"
        case packing.Pack():
            return f"pack({stage.size}) of {stage.tokens} tokens"
        case streams.PackStream():
            return f"pack({stage.size}) of a stream"
        case streams.Generate():
            return f"a stream of {json.dumps(stage.stream.identity())}"
        case streams.Buffer():
            return f"shuffle({stage.size}, reshuffle_each_iteration={stage.reshuffle})"
        case streams.Interleave():
            return f"interleave({stage.cycle}, {stage.block})"
        case streams.Buckets():
            return f"buckets({stage.boundaries}, {stage.sizes}, drop_remainder={stage.drop})"
        case streams.Filter():
            return "take_while" if stage.stops else "filter"
        case streams.Unbatch():
            return "unbatch"
        case streams.IgnoreErrors():
            return "ignore_errors"
    return None


def _digest(stage: Stage, array: np.ndarray, dtype: str) -> str:
    """Kept, since a state may be taken at every step."""
    if stage not in _DIGESTS:
        _DIGESTS[stage] = hashlib.sha256(array.astype(dtype).tobytes()).hexdigest()[:12]
    return _DIGESTS[stage]


def outermost_repeat(stage: Stage) -> stages.Repeat | None:
    """The last `repeat`, if a different count leaves the elements before the end as they are."""
    # Whether a later stage would hide or move a last batch that the count cuts short.
    hidden = False
    while isinstance(stage, stages.Unary) and not isinstance(stage, stages.Repeat):
        if _looks_ahead(stage) or (hidden and isinstance(stage, stages.Batch | packing.Pack)):
            return None
        hidden |= isinstance(stage, stages.Shuffle | stages.Select | streams.Sequential)
        stage = stage.parent
    return stage if isinstance(stage, stages.Repeat) else None


def _looks_ahead(stage: Stage) -> bool:
    """Whether early elements can depend on where the parent ends."""
    if isinstance(stage, streams.Interleave):
        return stage.cycle > 1
    one_by_one = streams.Filter | streams.IgnoreErrors | streams.Unbatch
    return isinstance(stage, stages.Sample | streams.Sequential) and not isinstance(
        stage, one_by_one
    )


def is_cut(stage: Stage, position: int) -> bool:
    """Whether this element is short or padded because the outermost repeat ends in it."""
    repeat = outermost_repeat(stage)
    rows = Rows.at(np.array([position]))
    while repeat is not None and isinstance(stage, stages.Unary) and stage is not repeat:
        last = stage.length is not None and (rows.positions == stage.length - 1).any()
        if isinstance(stage, packing.Pack):
            documents = stage.parent.length or 0
            return bool(last and documents // stage.period * stage.tokens % stage.size)
        if isinstance(stage, stages.Batch) and last and not stage.drop:
            assert stage.parent.length is not None
            if stage.parent.length % stage.size:
                return True
        rows = stage.locate(rows)
        stage = stage.parent
    return False
