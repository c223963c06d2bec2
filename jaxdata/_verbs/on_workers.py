"""`on_workers`: which stages of a recipe are made by another `Executor`."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from jaxdata._elements.trees import Tree
from jaxdata._verbs import recipes
from jaxdata._verbs.executor import Executor, Request, Threads
from jaxdata._verbs.stage import Elementwise, HostWork, Specs, Stage


class Workers(Protocol):
    """Where the workers are, and how many a pass may use."""

    def connect(self, stage: Stage, threads: Threads) -> Executor:
        """The executor that makes `stage` for one pass. It waits on the pass's threads."""

    def requests(self) -> int:
        """How many requests in flight keep them busy now."""


class OnWorkers(HostWork, Elementwise):
    """Its parent, a host stage of indexed data, is made by workers."""

    workers: Workers

    instant = False

    def describe(self) -> str:
        return "on_workers()"

    def spec(self, specs: Specs) -> Tree:
        return specs.of(self.parent)

    def fetch(self, request: Request) -> Future:
        executor: Executor = request.threads
        if not request.threads.pool.is_inline:  # One look at an element does not start a cluster.
            connect = functools.partial(self.workers.connect, self.parent, request.threads)
            executor = request.threads.once(self, connect)
        made = executor.submit(self.parent, request.rows, request.priority)
        return request.finish(lambda given: given, [made], self)

    @property
    def remote_requests(self) -> int:
        return self.workers.requests()

    def role(self) -> None:
        return None


def spread(stage: Stage, wrap: Callable[[Stage], Stage]) -> Stage:
    """Wraps the host stages nearest to the end. Device maps below them stay with the trainer."""
    if isinstance(stage, OnWorkers):
        return stage
    if stage.on_host and not stage.is_stream and not recipes.remotes(stage):
        return wrap(stage)
    return stage.with_parents(tuple(spread(parent, wrap) for parent in stage.parents))
