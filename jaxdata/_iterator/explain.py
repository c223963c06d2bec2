"""Says in words what runs where, and why."""

import contextlib

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxdata._device import assemble, resident
from jaxdata._device.placement import Target
from jaxdata._elements import trees
from jaxdata._iterator import feed, fetch, pacing, specs
from jaxdata._iterator.streaming import running, segments
from jaxdata._threads import concurrency
from jaxdata._threads.pool import Pool
from jaxdata._threads.settings import Settings
from jaxdata._threads.stats import Stats
from jaxdata._verbs import remote, route, stages, streams, survey
from jaxdata._verbs.stages import Rows, Stage
from jaxdata.source import Source


class Text(str):
    """A string that a prompt or a notebook shows with its line breaks."""

    def __repr__(self) -> str:
        return str(self)


def explain(stage: Stage) -> Text:
    target = Target.of(stage, numpy=False)
    verdicts = feed.verdicts(stage, target)
    rows = _rows(stage, verdicts, 0, False)
    if remote.remotes(stage):
        rows = [(name, _beside_workers(role, stage)) for name, role in rows]
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:{width}}  {role}" for name, role in rows]
    if stage.length == 0:
        return Text("\n".join([*lines, "", "There are no elements."]))
    held = resident.hold(verdicts)
    pace = pacing.choose(stage, target, held)
    element = specs.element(stage)
    count = "endless" if stage.endless else "a stream" if stage.is_stream else f"{stage.length:,}"
    lines += [
        "",
        f"Elements: {count}, of {element}",
        f"Program: {_program(stage, target, held, pace)}",
        f"Delivery: to {_destination(target)}, {pace.chunk} at a time, "
        f"at most {pace.chunk * (pace.depth + 1)} ahead",
        f"Resume: {'; '.join(_replays(stage)) or 'in constant time'}",
    ]
    leaves, treedef = jax.tree.flatten(element)
    for spec, name in zip(leaves, trees.field_names(treedef), strict=True):
        if not trees.is_numeric(spec.dtype):
            where = "iterator.host_fields" if target.arrays_only else "the element"
            lines.append(f"Host only: {name} is not numeric, and comes in {where}")
        elif None in spec.shape[bool(survey.batches(stage)) :] and not _is_bucketed(stage):
            lines.append(
                f"Warning: the shape of {name} keeps changing, and a jitted step compiles for each "
                "one. Fix it with pad_to, padded_shapes, pack or pad_to_bucket_boundary=True."
            )
    may_be_short = any(
        b.is_stream and not (b.drop or b.pad or b.endless) for b in survey.batches(stage)
    )
    if len(specs.variants(stage)) > 1 or may_be_short:
        lines.append(
            f"Note: the last batch {'may be' if may_be_short else 'is'} short, so a jitted step "
            "compiles again for it. pad_remainder=True or drop_remainder=True avoids that."
        )
    return Text("\n".join(lines))


def _is_bucketed(stage: Stage) -> bool:
    return any(isinstance(s, streams.Buckets) and s.to_boundary for s in stage.walk())


def _replays(stage: Stage) -> list[str]:
    """What a restore has to read again."""
    found = []
    for step in stage.walk():
        if isinstance(step, streams.Generate) and step.stream.replay:
            found.append(f"{step.describe()} replays {step.stream.replay}")
        elif isinstance(step, streams.Buffer | streams.Buckets):
            found.append(f"{step.describe()} replays from the oldest element that it held")
        elif isinstance(step, streams.Interleave):
            found.append(f"{step.describe()} opens its inner datasets again")
    return found


def _rows(
    stage: Stage, verdicts: dict[Source, resident.Verdict], indent: int, returns: bool
) -> list[tuple[str, str]]:
    """A name and a role for each stage. `returns` says that host work follows."""
    on_host = stage.on_host or (stage.is_stream and not streams.in_segment(stage))
    inner = indent + 2 * isinstance(stage, stages.Join)
    above = [row for p in stage.parents for row in _rows(p, verdicts, inner, returns or on_host)]
    if isinstance(stage, remote.Remote):
        return [(name, _on_workers(role)) for name, role in above]
    if isinstance(stage, streams.Filter):
        return above  # Its predicate is the stage above.
    return [*above, (" " * indent + stage.describe(), _role(stage, verdicts, returns))]


def _on_workers(role: str) -> str:
    return role if role.startswith(("chooses", "changes", "sets")) else f"on workers: {role}"


def _beside_workers(role: str, stage: Stage) -> str:
    if "host" not in role or role.startswith(("on workers", "on the device")):
        return role
    why = "a stream goes in order, so it cannot be spread" if stage.is_stream else "not on workers"
    return f"{role}; {why}"


def _role(stage: Stage, verdicts: dict[Source, resident.Verdict], returns: bool) -> str:
    match stage:
        case stages.Read():
            return f"{len(stage.source):,} records, {verdicts[stage.source].reason}"
        case stages.Map(host=True):
            most = concurrency.of_map(stage).most
            if stage.threads is None:
                return f"on the host, one call at a time, but on up to {most} threads within jd.io"
            return f"on {'' if stage.threads > 0 else 'up to '}{most} host threads, in order"
        case stages.Map() if returns:
            return "on the device, then copied back for the host work below (slow)"
        case stages.Map():
            return "on the device, in the program"
        case stages.Union():
            return "the parts above are joined on the host"
        case streams.Generate() | streams.Sequential():
            return "a stream: on the host, in order"
        case _ if stage.on_host:
            return "on the host, a batch at a time"
        case stages.Prefetch():
            return "sets the delivery"
        case stages.Zip() | stages.Field() | stages.Enumerate():
            return "changes the structure, and moves no data"
    return "chooses indices, and moves no data"


def _program(
    stage: Stage, target: Target, held: dict[Source, resident.Held], pace: pacing.Pace
) -> str:
    """Compiles for the first chunk, as iteration would."""
    if stage.is_stream:
        context = running.start(0, Stats())
        with contextlib.closing(context.pool):
            job = next(segments.pulled_jobs(context, stage, None, lambda: 1), None)
        if job is None:
            return "none, as the stream is empty"
        stage = job.stage
    found = route.route(stage, Rows.at(np.zeros(1, np.int64)))
    found = found.pick(np.zeros(1 if found.short else pace.chunk, np.int64))
    stats = Stats()
    fetcher = fetch.Fetcher(Pool(0, Settings.current()), stats, held)
    leaves, treedef = jax.tree.flatten(
        tuple(f.result() for f in fetcher.inputs(found, 0, target.across_hosts))
    )
    assembly = assemble.find(found.expr, leaves, treedef, target, stats)
    if assembly is None:
        return "rows differ in shape, so maps run one row at a time and compile for each (slow)"
    if assembly.program is None:
        return "none; arrays are sent as they are"
    names = [function.name for function in route.functions(found.expr)]
    steps = ["gather"] * assembly.program.gathers + names
    return f"{' + '.join(steps)}; {assembly.program.form}"


def _destination(target: Target) -> str:
    described = []
    for sharding in target.shardings:
        if isinstance(sharding, NamedSharding):
            described.append(f"{sharding.spec} on the mesh {dict(sharding.mesh.shape)}")
        elif sharding is None:
            described.append("the default device")
        else:
            described.append(", ".join(sorted(map(str, sharding.device_set))))
    return " and ".join(dict.fromkeys(described))
