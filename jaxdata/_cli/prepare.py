"""`jaxdata prepare`."""

import time

import click

from jaxdata._cli import opening, output
from jaxdata._verbs import recipes


@click.command("prepare")
@opening.takes_config
@output.json_option
def command(target: opening.Target, as_json: bool) -> None:
    """Download, prepare and build caches ahead of a job.

    It needs none of the job's devices.
    """
    from jaxdata._cache.cached import Cached

    builder, facts, lines = target.open(sharded=False), {}, []
    for name in target.names(builder.config.names):
        start, stage = time.perf_counter(), builder.dataset(name)._stage
        caches = []
        pending = recipes.sources(stage)
        while pending:
            source = pending.pop(0)
            if isinstance(source, Cached) and source._path:
                caches.append({"path": str(source._path), "elements": len(source.build())})
            elif isinstance(source, Cached):  # One in memory would not outlive this command.
                pending += recipes.sources(source._origin)
        sources = [{"name": s.name, "records": len(s)} for s in recipes.sources(stage, cached=True)]
        facts[name] = {"sources": sources, "caches": caches, "seconds": time.perf_counter() - start}
        lines.append(f"{name}: ready, after {facts[name]['seconds']:.1f} s")
        lines += [f"  {s['name']}: {s['records']:,} records" for s in sources]
        lines += [f"  cache in {c['path']}: {c['elements']:,} elements" for c in caches]
    output.report({"datasets": facts}, lines, as_json)
