"""Reads every record of a recipe's sources, and finds each one that fails."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxdata._dataset import Dataset
from jaxdata._inspect import coordinates, provenance
from jaxdata._iterator import streams
from jaxdata._storage import faults
from jaxdata._threads import progress
from jaxdata._verbs import recipes
from jaxdata._verbs.blocks import Place
from jaxdata._verbs.ignore_errors import IgnoreErrors
from jaxdata._verbs.read import Read
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Reorder, Stage


class Problem(NamedTuple):
    where: str
    reason: str
    skipped: bool = False
    """Whether the recipe leaves it out by itself."""


class Checker:
    """What several datasets share is read once."""

    def __init__(self) -> None:
        self.records = 0
        self.problems: dict[str, Problem] = {}
        self._done: set[tuple[Stage, ...]] = set()

    def add(self, problem: Problem) -> None:
        self.problems.setdefault(problem.where, problem)

    def dataset(self, name: str, ds: Dataset) -> None:
        clean, covered = True, set()
        for root, *below in _paths(ds._stage):
            steps = _host_work(below)
            covered.update(steps)
            forgiven = any(isinstance(step, IgnoreErrors) for step in below)
            for problem in self._source(root, steps):
                self.add(problem._replace(skipped=forgiven))
                clean &= forgiven
        if clean:
            rest = (step for step in ds._stage.lineage() if step.parents and step not in covered)
            self._rest(name, ds, any(s.width or (s.transforms and s.needs_values) for s in rest))

    def _source(self, root: Stage, steps: list[Stage]) -> list[Problem]:
        if (root, *steps) in self._done:
            return []
        self._done.add((root, *steps))
        stage = root
        for step in steps:
            stage = step.with_parents((stage,))
        count, problems = _read(stage, root.describe(), root)
        self.records += count
        return problems

    def _rest(self, name: str, ds: Dataset, has_host_work: bool) -> None:
        """Tries the rest of the recipe on one batch, or on all if it has host work of its own."""
        try:
            with ds.iterator() as batches:
                next(batches, None)
            for step in recipes.maps(ds._stage, host=False):
                coordinates.check(step)
        except Exception as error:
            if not has_host_work:
                self.add(Problem(name, _reason(error)))
        if has_host_work:
            once = recipes.rebuilt(ds._stage, _once)
            for problem in _read(Slice(once, "take", stop=1) if once.endless else once, name)[1]:
                self.add(problem)


def _read(stage: Stage, name: str, root: Stage | None = None) -> tuple[int, list[Problem]]:
    """How many elements a stage has, and those that fail: by their record, if `root` has any."""
    count = 0
    failures: list[tuple[str | None, Exception]] = []

    def report(error: Exception) -> None:
        if not faults.is_damage(error):
            raise error
        failures.append((None, error))

    def locate(place: Place) -> None:
        if isinstance(root, Read):
            failures[-1] = root.source.locate(place.mark), failures[-1][1]

    bar = progress.Bar(total=root and root.length, desc="Checking", unit=" records", disable=None)
    with bar, streams.context(report=report, on_left_out=locate) as context:
        try:
            for block in context.blocks(stage, None):
                count += block.size
                bar.update(block.size)
        except Exception as error:
            report(error)
    problems = []
    for number, (where, failure) in enumerate(failures, 1):
        notes = [] if where else getattr(failure, "__notes__", [])  # They say where it was.
        reason = " ".join([_reason(failure), *notes])
        problems.append(Problem(where or f"{name}, failure {number}", reason))
    return count + len(problems), problems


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


def _host_work(steps: list[Stage]) -> list[Stage]:
    """The work on single examples, up to the last that the host does, and with no reordering."""
    work = (step for step in steps if not isinstance(step, Reorder))
    found = list(itertools.takewhile(provenance.is_one_to_one, work))
    while found and not found[-1].on_host:
        found.pop()
    return found
