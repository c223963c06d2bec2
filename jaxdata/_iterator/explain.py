"""Shows a recipe to people: what runs where and why, and a table for notebooks."""

import html
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxdata._adapters.base import BuiltinSource
from jaxdata._device import program, residency
from jaxdata._device.sharding import Target
from jaxdata._elements import trees
from jaxdata._elements.trees import Tree
from jaxdata._iterator import lanes, prefetch, specs, streams
from jaxdata._iterator.fetch import Fetcher
from jaxdata._threads.stats import Stats
from jaxdata._verbs import recipes
from jaxdata._verbs.map import DeviceMap
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Route, Rows
from jaxdata._verbs.stage import Join, Stage

_MOST_NAMES = 20


class Text(str):
    """A string that a prompt or a notebook shows with its line breaks."""

    def __repr__(self) -> str:
        return str(self)


def explain(stage: Stage) -> Text:
    target = Target.of(stage, numpy=False)
    advice, stage = lanes.advice(stage, target), lanes.assigned(stage, target)
    decided = residency.decide(stage, target)
    rows = _rows(stage, decided, 0, False)
    if recipes.remotes(stage):
        rows = [(name, _beside_workers(role)) for name, role in rows]
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:{width}}  {role}" for name, role in rows]
    if stage.length == 0:
        return Text("\n".join([*lines, "", "There are no elements."]))
    held = residency.hold(decided)
    pace = prefetch.choose_pace(stage, target, held)
    element = specs.element(stage)
    count = "endless" if stage.endless else "a stream" if stage.is_stream else f"{stage.length:,}"
    replays = [f"{step.describe()} {step.replay()}" for step in stage.walk() if step.replay()]
    lines += [
        "",
        f"Elements: {count}, of {element}",
        f"Program: {_program(stage, target, held, pace)}",
        f"Delivery: to {_destination(target)}, {pace.chunk} at a time, "
        f"at most {pace.chunk * (pace.depth + 1)} ahead",
        f"Resume: {'; '.join(replays) or 'in constant time'}",
    ]
    lines += [f"Hosts: {advice}"] if advice else []
    leaves, treedef = jax.tree.flatten(element)
    for spec, name in zip(leaves, trees.field_names(treedef), strict=True):
        if not trees.is_numeric(spec.dtype):
            where = "iterator.host_fields" if target.arrays_only else "the element"
            lines.append(f"Host only: {name} is not numeric, and comes in {where}")
        elif None in spec.shape[bool(recipes.batches(stage)) :] and not _is_bucketed(stage):
            lines.append(
                f"Warning: the shape of {name} keeps changing, and a jitted step compiles for each "
                "one. Fix it with pad_to, padded_shapes, pack or pad_to_bucket_boundary=True."
            )
    may_be_short = any(specs.may_be_short(b) and not b.endless for b in recipes.batches(stage))
    if len(specs.variants(stage)) > 1 or may_be_short:
        lines.append(
            f"Note: the last batch {'may be' if may_be_short else 'is'} short, so a jitted step "
            "compiles again for it. pad_remainder=True or drop_remainder=True avoids that."
        )
    return Text("\n".join(lines))


def _is_bucketed(stage: Stage) -> bool:
    return any(getattr(step, "to_boundary", False) for step in stage.walk())


def _rows(
    stage: Stage, decided: dict[BuiltinSource, residency.Residency], indent: int, returns: bool
) -> list[tuple[str, str]]:
    """A name and a role for each stage. `returns` says that host work follows."""
    returning = returns or stage.on_host or (stage.is_stream and not stage.in_order)
    inner = indent + 2 * isinstance(stage, Join)
    above = [row for parent in stage.parents for row in _rows(parent, decided, inner, returning)]
    if stage.remote_requests is not None:
        last = slice(-getattr(stage, "steps", 0), None)
        above[last] = [(name, _on_workers(role)) for name, role in above[last]]
    role = stage.role()
    if isinstance(stage, Read):
        role = f"{len(stage.source):,} records, {decided[stage.source].reason}"
    elif isinstance(stage, DeviceMap) and stage.function.beside:
        role = "on the device, and its answers choose the rows"
    elif returns and stage.transforms and role and role.startswith("on the device"):
        role = "on the device, then copied back for the host work below (slow)"
    return [*above, (" " * indent + stage.describe(), role)] if role else above


def _on_workers(role: str) -> str:
    return role if role.startswith(("chooses", "changes", "sets")) else f"on workers: {role}"


def _beside_workers(role: str) -> str:
    if "host" not in role or role.startswith(("on workers", "on the device")):
        return role
    return f"{role}; not on workers"


def _program(stage: Stage, target: Target, held: residency.Held, pace: prefetch.Pace) -> str:
    """Compiles for the first chunk, as iteration would."""
    across_hosts = lanes.dividing(stage, target)
    if stage.is_stream:
        with streams.context(held=held) as context:
            job = next(streams.pulled_jobs(context, stage, None, lambda: 1), None)
        if job is None:
            return "none, as the stream is empty"
        stage = job.stage
    found = Route.to(stage, Rows.at(np.zeros(1, np.int64)))
    found = found.pick(np.zeros(1 if found.short else pace.chunk, np.int64))
    inputs = Fetcher.inline(held).inputs(found, 0, across_hosts)
    leaves, treedef = jax.tree.flatten(tuple(future.result() for future in inputs))
    compiled = program.find(found.expr, leaves, treedef, target, Stats())
    if compiled is None:
        return "rows differ in shape, so maps run one row at a time and compile for each (slow)"
    return compiled.describe()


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


def printable(text: str) -> str:
    """Control characters, which a terminal would obey, are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_html(stage: Stage, size: str, element: Tree) -> str:
    specs, treedef = jax.tree.flatten(element)
    names = [name.removeprefix("field ") for name in trees.field_names(treedef)]
    rows: list[Sequence[str]] = [(n, repr(spec)) for n, spec in zip(names, specs, strict=True)]
    if classes := recipes.class_names(stage):
        more = ", ..." * (len(classes) > _MOST_NAMES)
        rows.append((f"{len(classes):,} classes", ", ".join(classes[:_MOST_NAMES]) + more))
    rows.append(("recipe", " \N{RIGHTWARDS ARROW} ".join(s.describe() for s in stage.walk())))
    cell = '<td style="text-align: left">{}</td>'
    body = "".join(
        f"<tr>{''.join(cell.format(html.escape(printable(text))) for text in row)}</tr>"
        for row in rows
    )
    # These classes keep Jupyter from reading `$` in a name as mathematics.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>Dataset: {size}</caption>'
        f"{body}</table>"
    )
