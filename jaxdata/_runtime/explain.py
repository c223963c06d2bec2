"""Says in words what runs where, and why."""

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxdata._plan import route, stages, trees
from jaxdata._plan.source import Source
from jaxdata._plan.stages import Rows, Stage
from jaxdata._runtime import assemble, feed, fetch, pacing, resident, specs
from jaxdata._runtime.placement import Target
from jaxdata._runtime.stats import Stats
from jaxdata._runtime.threads import Pool, Settings


class Text(str):
    """A string that a prompt or a notebook shows with its line breaks."""

    def __repr__(self) -> str:
        return str(self)


def explain(stage: Stage) -> Text:
    target = Target.of(stage, numpy=False)
    verdicts = feed.verdicts(stage, target)
    rows = _rows(stage, verdicts, 0, False)
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:{width}}  {role}" for name, role in rows]
    if stage.length == 0:
        return Text("\n".join([*lines, "", "There are no elements."]))
    held = {s: resident.Held(s, v.resident) for s, v in verdicts.items() if v.held}
    pace = pacing.choose(stage, target, {s for s, whole in held.items() if whole.dense})
    element = specs.element(stage)
    lines += [
        "",
        f"Elements: {'endless' if stage.length is None else f'{stage.length:,}'}, of {element}",
        f"Program: {_program(stage, target, held, pace)}",
        f"Delivery: to {_destination(target)}, {pace.chunk} at a time, "
        f"at most {pace.chunk * (pace.depth + 1)} ahead",
    ]
    leaves, treedef = jax.tree.flatten(element)
    for spec, name in zip(leaves, trees.field_names(treedef), strict=True):
        if not trees.is_numeric(spec.dtype):
            where = "iterator.host_fields" if target.arrays_only else "the element"
            lines.append(f"Host only: {name} is not numeric, and comes in {where}")
    if len(specs.variants(stage)) > 1:
        lines.append(
            "Note: the last batch is short, so a jitted step compiles again for it. "
            "pad_remainder=True or drop_remainder=True avoids that."
        )
    return Text("\n".join(lines))


def _rows(
    stage: Stage, verdicts: dict[Source, resident.Verdict], indent: int, returns: bool
) -> list[tuple[str, str]]:
    """A name and a role for each stage. `returns` says that host work follows."""
    on_host = isinstance(stage, stages.Concatenate) or (
        isinstance(stage, stages.Map) and stage.host
    )
    inner = indent + 2 * isinstance(stage, stages.Join)
    above = [row for p in stage.parents for row in _rows(p, verdicts, inner, returns or on_host)]
    return [*above, (" " * indent + stage.describe(), _role(stage, verdicts, returns))]


def _role(stage: Stage, verdicts: dict[Source, resident.Verdict], returns: bool) -> str:
    match stage:
        case stages.Read():
            return f"{len(stage.source):,} records, {verdicts[stage.source].reason}"
        case stages.Map(host=True):
            return f"on {fetch.threads_of(stage)} host threads, in order"
        case stages.Map() if returns:
            return "on the device, then copied back for the host work below (slow)"
        case stages.Map():
            return "on the device, in the program"
        case stages.Concatenate():
            return "the parts above are joined on the host"
        case stages.Prefetch():
            return "sets the delivery"
        case stages.Zip() | stages.Field() | stages.Enumerate():
            return "changes the structure, and moves no data"
    return "chooses indices, and moves no data"


def _program(
    stage: Stage, target: Target, held: dict[Source, resident.Held], pace: pacing.Pace
) -> str:
    """Compiles for the first chunk, as iteration would."""
    found = route.route(stage, Rows.at(np.zeros(1, np.int64)))
    found = found.pick(np.zeros(1 if found.short else pace.chunk, np.int64))
    stats = Stats()
    fetcher = fetch.Fetcher(Pool(0, Settings.current()), stats, held)
    leaves, treedef = jax.tree.flatten(tuple(f.result() for f in fetcher.inputs(found, 0)))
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
