"""Reads every record of a recipe's sources, and finds each one that fails."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._inspect import coordinates
from jaxdata._iterator import fetch, streams
from jaxdata._storage import faults
from jaxdata._threads import machine, progress
from jaxdata._threads.stats import Stats
from jaxdata._verbs import checks, recipes
from jaxdata._verbs.enumerate import Enumerate
from jaxdata._verbs.field import Field
from jaxdata._verbs.ignore_errors import IgnoreErrors
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.map import Map
from jaxdata._verbs.pad_to import PadTo
from jaxdata._verbs.prefetch import Prefetch
from jaxdata._verbs.read import Read
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.route import Rows
from jaxdata._verbs.sample import Sample
from jaxdata._verbs.select import Select
from jaxdata._verbs.shuffle import Shuffle
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Stage

_CHUNK = 128
_CHUNKS_AHEAD = 64
_PER_EXAMPLE = Map | Field | Enumerate | PadTo
_ORDER = Shuffle | Repeat | Slice | Select | Sample


class Problem(NamedTuple):
    where: str
    reason: str
    skipped: bool = False
    """Whether the recipe leaves it out by itself."""


class Scan:
    """What several datasets share is read once."""

    def __init__(self) -> None:
        self.records = 0
        self.problems: dict[str, Problem] = {}
        self._done: set[tuple[Any, ...]] = set()

    def add(self, problem: Problem) -> None:
        self.problems.setdefault(problem.where, problem)

    def dataset(self, name: str, ds: Dataset) -> None:
        lines = list(_lines(ds._stage, ()))
        covered = {step.function for root, steps in lines for step in _maps(_usable(steps))}
        clean = True
        for root, steps in lines:
            forgiven = any(isinstance(step, IgnoreErrors) for step in steps)
            for problem in self._source(root, _usable(steps)):
                self.add(problem._replace(skipped=forgiven))
                clean &= forgiven
        # The rest of the recipe is tried on one batch, or on all if it has host work of its own.
        more = any(
            s.on_host and s.function not in covered for s in _maps(list(ds._stage.lineage()))
        )
        more |= any(isinstance(step, Interleave) for step in ds._stage.lineage())
        if clean:
            try:
                with ds.iterator() as batches:
                    next(batches, None)
                for step in recipes.maps(ds._stage, host=False):
                    coordinates.check(step)
            except Exception as error:
                if not more:
                    self.add(Problem(name, reason(error)))
            once = recipes.rebuilt(ds._stage, _once)
            whole = once if not once.endless else Slice(once, "take", stop=1)
            records = self.records
            for problem in self._stream(name, whole) if more else ():
                self.add(problem)
            self.records = records

    def _source(self, root: Stage, steps: list[Stage]) -> Iterator[Problem]:
        key = (root, *steps)
        if key in self._done:
            return
        self._done.add(key)
        stage = root
        for step in steps:
            stage = dataclasses.replace(step, parent=stage)  # type: ignore[call-arg]
        if not isinstance(root, Read):
            yield from self._stream(root.describe(), stage)
            return
        source = root.source

        def failures(indices: np.ndarray) -> list[Problem]:
            try:
                fetch.Fetcher.inline().submit(stage, Rows.at(indices), 0).result()
            except Exception as error:
                if not faults.is_damage(error):
                    raise
                if len(indices) == 1:
                    return [Problem(source.locate(int(indices[0])), reason(error))]
                return [bad for half in np.array_split(indices, 2) for bad in failures(half)]
            return []

        limits = [source.max_readers, *(step.threads for step in _maps(steps)), machine.cores()]
        limits = [limit for limit in limits if limit != checks.AUTOTUNE]
        pool = concurrent.futures.ThreadPoolExecutor(min(filter(None, limits)))
        bar = progress.Bar(total=len(source), desc="Checking", unit=" records", disable=None)
        try:
            for start in range(0, len(source), _CHUNK * _CHUNKS_AHEAD):
                indices = np.arange(start, min(start + _CHUNK * _CHUNKS_AHEAD, len(source)))
                chunks = np.split(indices, range(_CHUNK, len(indices), _CHUNK))
                for chunk, found in zip(chunks, pool.map(failures, chunks), strict=True):
                    self.records += len(chunk)
                    bar.update(len(chunk))
                    yield from found
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            bar.close()

    def _stream(self, name: str, stage: Stage) -> Iterator[Problem]:
        """A stream has no indices, so its errors must say where they are."""
        errors: list[Exception] = []
        context = dataclasses.replace(streams.start(0, Stats()), report=errors.append)
        bar = progress.Bar(desc="Checking", unit=" records", disable=None)
        try:
            with contextlib.closing(context.pool), bar:
                for block in context.blocks(stage, None):
                    self.records += block.size
                    bar.update(block.size)
        except Exception as error:
            errors.append(error)
        for outside in itertools.filterfalse(faults.is_damage, errors):
            raise outside
        self.records += len(errors)
        for number, failure in enumerate(errors, 1):
            notes = getattr(failure, "__notes__", [])
            yield Problem(f"{name}, failure {number}", " ".join([reason(failure), *notes]))


def _once(stage: Stage) -> dict[str, Any]:
    return {"count": 1} if isinstance(stage, Repeat) and stage.count != 0 else {}


def reason(error: BaseException) -> str:
    known = isinstance(error, ValueError | OSError)
    return str(error) if known else f"{type(error).__name__}: {error}"


def _lines(stage: Stage, below: tuple[Stage, ...]) -> Iterator[tuple[Stage, tuple[Stage, ...]]]:
    """Each source, with the stages that follow it. A cache stands for what it was made from."""
    if isinstance(stage, Read) and stage.origin:
        yield from _lines(stage.origin, below)
    elif not stage.parents:
        yield stage, below
    for parent in stage.parents:
        yield from _lines(parent, (stage, *below))


def _usable(steps: tuple[Stage, ...]) -> list[Stage]:
    """The work on single examples, up to the last that the host does, and with no reordering."""
    kept: list[Stage] = []
    for step in steps:
        if not isinstance(step, _PER_EXAMPLE | _ORDER | Prefetch):
            break
        kept += [step] * isinstance(step, _PER_EXAMPLE)
    while kept and not kept[-1].on_host:
        kept.pop()
    return kept


def _maps(steps: list[Stage]) -> list[Map]:
    return [step for step in steps if isinstance(step, Map)]
