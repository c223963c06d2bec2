"""Passes over a recipe's sources: to find each bad record, take statistics, or prepare a job."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._cache.cached import Cached
from jaxdata._dataset import Dataset
from jaxdata._elements import columns, trees
from jaxdata._inspect import fields
from jaxdata._iterator import streams
from jaxdata._sources.formats import indexing
from jaxdata._storage import faults
from jaxdata._threads import progress
from jaxdata._verbs import recipes
from jaxdata._verbs.concatenate import Concatenate, Union
from jaxdata._verbs.deal import ByFile
from jaxdata._verbs.ignore_errors import IgnoreErrors
from jaxdata._verbs.map import Map
from jaxdata._verbs.read import Read
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.sample import Sample
from jaxdata._verbs.stage import Join, Reorder, Stage

_MOST_CHANNELS = 16


def sources(stage: Stage) -> list[dict[str, Any]]:
    return [{"name": s.name, "records": len(s)} for s in recipes.sources(stage, cached=True)]


def index(stage: Stage, beside: bool) -> Iterator[str]:
    """Indexes all record files, and yields what it writes `beside` them."""
    for source in recipes.sources(stage, cached=True):
        while hasattr(source, "inner"):
            source = source.inner
        files = source.record_files() if hasattr(source, "record_files") else []
        indexing.index_all(files)
        yield from indexing.write_beside(files) if beside else ()


def build_caches(stage: Stage) -> Iterator[dict[str, Any]]:
    """Those that have a folder. One in memory would not outlive the command."""
    source = getattr(stage, "source", None)
    if isinstance(source, Cached) and source._path:
        yield {"path": str(source._path), "elements": len(source.build())}
    else:
        for above in stage.made_from:
            yield from build_caches(above)


class Problem(NamedTuple):
    where: str
    reason: str
    skipped: bool
    """Whether the recipe leaves it out by itself."""


class Checker:
    """What several datasets share is read once."""

    def __init__(self) -> None:
        self.records = 0
        self.problems: dict[str, Problem] = {}
        self._done: set[tuple[Stage, ...]] = set()

    def add(self, where: str, reason: str, skipped: bool = False) -> None:
        self.problems.setdefault(where, Problem(where, reason, skipped))

    def dataset(self, name: str, ds: Dataset, skips_bad: bool) -> None:
        for where, reason in ds.skipped:
            self.add(where, reason, skips_bad)
        clean, covered = True, set()
        for root, *below in _paths(ds._stage):
            # The work on single examples, up to the last that the host does, with no reordering.
            work = (step for step in below if not isinstance(step, Reorder))
            steps = list(itertools.takewhile(fields.is_one_to_one, work))
            while steps and not steps[-1].on_host:
                steps.pop()
            covered.update(steps)
            if (root, *steps) not in self._done:
                self._done.add((root, *steps))
                stage, forgiven = root, any(isinstance(step, IgnoreErrors) for step in below)
                for step in steps:
                    stage = step.with_parents((stage,))
                good, bad = self._read(stage, root.describe(), root, forgiven)
                self.records += good + bad
                clean &= forgiven or not bad
        if clean:
            rest = (step for step in ds._stage.lineage() if step.parents and step not in covered)
            self._rest(name, ds, any(s.width or (s.transforms and s.needs_values) for s in rest))

    def _rest(self, name: str, ds: Dataset, has_host_work: bool) -> None:
        """Tries the rest of the recipe on one batch, or on all if it has host work of its own."""
        try:
            with ds.iterator() as batches:
                next(batches, None)
            fields.check_coordinates(*recipes.maps(ds._stage, host=False))
        except Exception as error:
            if not has_host_work:
                self.add(name, _reason(error))
        if has_host_work:
            once = recipes.rebuilt(ds._stage, _once)
            self._read(recipes.between(once, 0, 1) if once.endless else once, name, None, False)

    def _read(self, stage: Stage, name: str, root: Stage | None, skipped: bool) -> tuple[int, int]:
        """How many elements are good and bad. The bad go by their record, if `root` has any."""
        failures: list[Exception] = []
        places: dict[int, str] = {}

        def report(error: Exception) -> None:
            if not faults.is_damage(error):
                raise error
            failures.append(error)

        def locate(place: Any) -> None:
            if isinstance(root, Read):
                places[len(failures)] = root.source.locate(place.mark)

        good = 0
        bar = progress.Bar(total=root and root.length, desc="Checking", disable=None)
        with bar, streams.context(report=report, on_left_out=locate) as context:
            try:
                for block in context.blocks(stage, None):
                    good += block.size
                    bar.update(block.size)
            except Exception as error:
                report(error)
        for number, failure in enumerate(failures, 1):
            notes = [] if number in places else getattr(failure, "__notes__", [])  # They say where.
            where = places.get(number, f"{name}, failure {number}")
            self.add(where, " ".join([_reason(failure), *notes]), skipped)
        return good, len(failures)


def _reason(error: Exception) -> str:
    known = isinstance(error, ValueError | OSError)
    return str(error) if known else f"{type(error).__name__}: {error}"


def _once(stage: Stage) -> dict[str, Any]:
    return {"count": 1} if isinstance(stage, Repeat) and stage.count != 0 else {}


def _paths(stage: Stage) -> Iterator[list[Stage]]:
    """Each source, and the stages that follow it. A cache stands for what it was made from."""
    if not stage.made_from:
        yield [stage]
    for above in stage.made_from:
        yield from ([*path, stage] if stage.parents else path for path in _paths(above))


class _Moments:
    """Merged piece by piece, as by Chan and others, so that large values lose no precision."""

    def __init__(self, name: str, first: np.ndarray) -> None:
        self.count, self.mean, self.squares = np.zeros((3, _by_channel(first).shape[1]))
        self.missing = 0
        self.scale = 255 if first.dtype == np.uint8 and first.ndim > 2 and "mask" not in name else 1

    def add(self, values: np.ndarray) -> None:
        values = _by_channel(values).astype(np.float64)
        values = np.broadcast_to(values, (len(values), len(self.mean)))
        finite = np.isfinite(values)
        count = finite.sum(0)
        mean = values.sum(0, where=finite) / np.maximum(count, 1)
        squares = np.square(values - mean).sum(0, where=finite)
        shift, total = mean - self.mean, np.maximum(self.count + count, 1)
        self.squares = self.squares + squares + shift**2 * self.count * count / total
        self.mean, self.count = self.mean + shift * count / total, self.count + count
        self.missing += int(values.size - count.sum())

    def result(self) -> dict[str, Any]:
        def listed(values: np.ndarray) -> list[float | None]:
            return [x / self.scale if n else None for x, n in zip(values, self.count, strict=True)]

        deviation = np.sqrt(self.squares / np.maximum(self.count, 1))
        return {"mean": listed(self.mean), "std": listed(deviation), "not_finite": self.missing}


def _stored(stage: Stage) -> Stage:
    """The examples as they are stored: the recipe up to its first map, repeat or batch."""
    if isinstance(stage, ByFile) and isinstance(stage.stream.reader, BuiltinSource):
        return Read(stage.stream.reader)
    parts = tuple(map(_stored, stage.made_from))
    if len(parts) != 1 or isinstance(stage, Join):
        if parts == stage.parents:
            return stage
        return Concatenate(parts) if isinstance(stage, Union) else parts[0]
    prepares = isinstance(stage, Map | Repeat | Sample) or stage.axes > 0 or stage.lane_count
    if prepares or (stage.on_host and not stage.is_stream):
        return parts[0]
    # A split below a map still counts, if each example has the place that it has in the source.
    regrouped = any(step.axes or isinstance(step, Repeat) for step in stage.lineage())
    picks = stage.selects and not (stage.is_stream or regrouped)
    in_place = picks and parts[0].length == stage.parents[0].length
    return stage.with_parents(parts) if in_place or parts == stage.parents else parts[0]


def statistics(ds: Dataset, limit: int | None = None) -> dict[str, Any]:
    """Of the stored examples. Images of uint8 are scaled from 0 to 1, as `normalize` takes them."""
    data = Dataset(_stored(ds._stage))
    if limit is not None:
        data = (data if data._stage.is_stream else data.shuffle(seed=0)).take(limit)
    classes: collections.Counter[Any] = collections.Counter()
    moments: dict[str, _Moments] = {}
    examples, names = 0, ds.class_names
    bar = progress.Bar(total=data._stage.length, unit=" examples", disable=None)
    with bar, streams.blocks(data._stage) as blocks:
        for block in blocks:
            leaves = fields.named(block.columns)
            label = next((name for name in ("label", "1") if name in leaves), "objects/label")
            for name, column in leaves.items():
                for values in _pieces(name, column):
                    if name == label and values.dtype.kind in "iubO":
                        classes.update(values.ravel().tolist())
                    elif trees.is_numeric(values.dtype) and values.dtype.kind != "c":
                        moments.setdefault(name, _Moments(name, values)).add(values)
            examples += block.size
            bar.update(block.size)
    counts: collections.Counter[str] = collections.Counter(dict.fromkeys(names or (), 0))
    for value in sorted(classes):
        counts[fields.label_text(value, names)] += classes[value]
    return {
        "examples": examples,
        "class_counts": dict(counts) if classes else None,
        "fields": {name: each.result() for name, each in moments.items()},
    }


def _pieces(name: str, column: Any) -> list[np.ndarray]:
    """Arrays with a first axis of examples. Encoded images are decoded."""
    if isinstance(column, columns.Ragged):
        return [row[None] for row in column.rows]
    if name == "image" and column.dtype == object and column.ndim == 1:
        return [scene.image[None] for x in column for scene in fields.scenes({name: x}, None)]
    return [column]


def _by_channel(values: np.ndarray) -> np.ndarray:
    channels = values.shape[-1] if values.ndim == 4 and values.shape[-1] <= _MOST_CHANNELS else 1
    return values.reshape(math.prod(values.shape) // max(channels, 1), channels)
