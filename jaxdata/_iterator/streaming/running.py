"""Finds the generator for each stage."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jaxdata._iterator.streaming import buffered, joining, rowwise, segments
from jaxdata._iterator.streaming.blocks import Block, Context, Mark
from jaxdata._threads import user_lock
from jaxdata._threads.pool import Pool
from jaxdata._threads.settings import Settings
from jaxdata._threads.stats import Stats
from jaxdata._verbs import mixture, stages, streams
from jaxdata._verbs.stages import Stage

# Threads start on demand, and each source and host map limits its own. This only has to be enough.
_MOST_THREADS = 4096
_GENERATORS: dict[type, Callable[[Context, Any, Mark], Iterator[Block]]] = {
    mixture.Mixture: joining.mix,
    stages.Concatenate: joining.concatenate,
    stages.Repeat: rowwise.repeat,
    stages.Zip: joining.zip_,
    streams.Buckets: buffered.buckets,
    streams.Buffer: buffered.shuffle,
    streams.Filter: rowwise.filter_,
    streams.Generate: rowwise.generate,
    streams.IgnoreErrors: rowwise.ignore_errors,
    streams.Interleave: joining.interleave,
    streams.PackStream: buffered.pack,
    streams.Unbatch: rowwise.unbatch,
}


def _run(context: Context, stage: Stage, mark: Mark) -> Iterator[Block]:
    if not stage.is_stream:
        return segments.indexed(context, stage, mark)
    if streams.in_segment(stage):
        return segments.segment(context, stage, mark)
    return _GENERATORS[type(stage)](context.without_holes(), stage, mark)


def start(epoch: int, stats: Stats, settings: Settings | None = None) -> Context:
    """The caller closes its pool."""
    return Context(Pool(_MOST_THREADS, settings or Settings.current()), stats, epoch, _run)


@contextlib.contextmanager
def context(settings: Settings | None = None, **fields: Any) -> Iterator[Context]:
    """For a pass of epoch 0 that the caller waits for."""
    started = start(0, Stats(), settings)
    try:
        with user_lock.released():
            yield dataclasses.replace(started, **fields)
    finally:
        started.pool.close()


@contextlib.contextmanager
def blocks(stage: Stage) -> Iterator[Iterator[Block]]:
    """Epoch 0 of any recipe on the host, made on all cores."""
    with context() as started:
        yield started.blocks(stage, None)
