"""`on_workers`: which stages of a recipe are made by another `Executor`."""

import copy
import dataclasses
import functools
import math
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Protocol

from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._threads import pool
from jaxdata._threads.memo import cached_property
from jaxdata._verbs import gathering
from jaxdata._verbs.executor import Executor, Request, Threads
from jaxdata._verbs.host_map import HostMap
from jaxdata._verbs.stage import Elementwise, HostWork, Specs, Stage


class Workers(Hashable, Protocol):
    """Where the workers are, and how many a pass may use."""

    def spread(self, stage: Stage) -> Stage:
        """The recipe with its host work on these workers."""

    def connect(self, shared: tuple[object, ...], threads: Threads) -> Executor:
        """The executor for one pass, whose workers get `shared` once, and not with each request."""

    def requests(self) -> int:
        """How many requests in flight keep them busy now."""


class OnWorkers(HostWork, Elementwise):
    """Its parent is made by workers."""

    workers: Workers
    fed: bool = False
    """Whether they run only the last host maps, on rows that this process sends them."""

    instant = False

    def describe(self) -> str:
        return "on_workers()"

    def spec(self, specs: Specs) -> Tree:
        return specs.of(self.parent)

    def with_parents(self, parents: tuple[Stage, ...], /, **fields: object) -> Stage:
        # Lanes read indexed data as a stream, and move steps past each other.
        if parents != self.parents and parents[0].is_stream:
            return self.workers.spread(parents[0])
        return super().with_parents(parents, **fields)

    def fetch(self, request: Request) -> Future:
        threads, maps = request.threads, last_maps(self.parent) if self.fed else []
        # One look at an element starts no process.
        if threads.pool.is_inline or (self.fed and not maps):
            return request.finish(lambda rows: rows, [request.ask(self.parent, request.rows)])
        shared = tuple(step.function for step in maps) or (self.parent,)
        given = request.ask(maps[0].parent, request.rows) if maps else pool.done(None)
        owner = shared, tuple(step.random and step.random.seed for step in maps)
        executor = threads.once(
            (self.workers, shared), lambda: self.workers.connect(shared, threads)
        )
        submit = functools.partial(executor.submit, self._sent, priority=request.priority)
        if each := self._weight(request, executor.least_rows):
            made = request.gathered(owner, submit, given, self.remote_requests, each)
        else:
            made = submit(request.rows, given)
        return request.finish(lambda rows: rows, [made], owner)

    def _weight(self, request: Request, least: int) -> int:
        """What a row counts for in joining small requests, or 0 to send this one at once."""
        if gathering.is_wanted(self._sent):
            return gathering.records(self._sent)
        joins = request.threads.gathering.steady and 2 * len(request.rows.positions) <= least
        return math.ceil(gathering.ROWS / least) if joins else 0

    @cached_property
    def _sent(self) -> Stage:
        return fed(self.parent, None) if self.fed else self.parent

    @property
    def steps(self) -> int:
        """How many stages the workers run, or 0 for all."""
        return len(last_maps(self.parent)) if self.fed else 0

    @property
    def remote_requests(self) -> int:
        return self.workers.requests()

    def role(self) -> None:
        return None


class Supplied(HostWork):
    """Stands for what is above a run of host maps. It holds the rows of one request."""

    rows: Columns = dataclasses.field(compare=False)
    is_padded: bool = False

    def describe(self) -> str:
        return "the trainer's rows"

    def signature(self) -> None:
        return None

    def count_elements(self) -> None:
        return None

    def spec(self, specs: Specs) -> Tree:
        return specs.probe(self)

    def fetch(self, request: Request) -> Future:
        return pool.done(self.rows)


def last_maps(stage: Stage) -> list[HostMap]:
    """The host maps that a recipe ends with, in order."""
    return [*last_maps(stage.parent), stage] if isinstance(stage, HostMap) else []


def fed(stage: Stage, rows: Columns) -> Stage:
    """The last host maps alone, over `rows`. They draw as they do in the whole recipe."""
    if not isinstance(stage, HostMap):
        return Supplied(rows, stage.is_padded)
    alone = copy.copy(stage)
    vars(alone).update(parent=fed(stage.parent, rows), _salt=stage._salt)
    return alone
