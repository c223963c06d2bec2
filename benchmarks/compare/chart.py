"""The results as a picture: one panel of bars for each main workload."""

import pathlib
import statistics
from typing import Any

from matplotlib.figure import Figure

from benchmarks.compare import tables, targets
from benchmarks.compare.targets import measured, median

_MAIN = ("mnist", "cifar", "randaugment", "jpeg", "imagenet", "jpeg_cached")
_COLOURS = {"ours": "#2563eb", "peer": "#a3adbb", "reference": "#d9dee5"}
_INK, _FAINT = "#111827", "#667085"
_NAMES = {"by hand": "JAX loop by hand"}


def draw(results: dict[str, Any], path: pathlib.Path) -> None:
    found = {name: result for name, result in results["workloads"].items() if _bars(result)}
    names = [name for name in _MAIN if name in found] or list(found)
    if not names:
        return
    across = min(3, len(names))
    grid = [names[start : start + across] for start in range(0, len(names), across)]
    slots = [max(len(_bars(found[name])) for name in line) for line in grid]

    # In inches, so that bars are as thick whatever is drawn.
    panel, labels, bar, heading, top = 4.1, 1.4, 0.29, 0.85, 0.75
    width = max(panel * across + 0.2, 8.4)
    height = top + sum(heading + bar * count for count in slots) + 0.2
    figure = Figure((width, height), dpi=150, facecolor="white")

    def write(x: float, y: float, text: str, **style: Any) -> None:
        figure.text(x / width, 1 - y / height, text.replace("`", ""), va="baseline", **style)

    write(0.25, 0.42, "How fast batches arrive", size=16, weight="bold", color=_INK)
    pale = any(row["role"] == "reference" for name in names for row in _bars(found[name]).values())
    caption = tables.headline(results) + "." + " Pale bars are only for scale." * pale
    write(0.25, 0.68, caption, size=9.5, color=_FAINT)
    y = top
    for line, count in zip(grid, slots, strict=True):
        y += heading
        for column, name in enumerate(line):
            x, result = 0.25 + panel * column, found[name]
            write(x, y - 0.34, name + _verdict(result), size=11, weight="bold", color=_INK)
            write(x, y - 0.14, result["about"], size=9, color=_FAINT)
            box = (x + labels, height - y - bar * count, panel - labels - 0.3, bar * count)
            sizes = (width, height, width, height)
            axes = figure.add_axes(tuple(a / b for a, b in zip(box, sizes, strict=True)))
            _panel(axes, result, count)
        y += bar * count
    figure.savefig(path)


def _bars(result: dict[str, Any]) -> dict[str, Any]:
    """The first JAX's jaxdata and its rivals, fastest first."""
    if result["consumer"] == "epochs":
        return {}
    rows = dict(list(measured(result, "ours").items())[:1]) | measured(result, "peer", "reference")
    rows.pop("limit", None)
    return dict(sorted(rows.items(), key=lambda item: -median(item[1])))


def _verdict(result: dict[str, Any]) -> str:
    rows, peer = measured(result), targets.fastest_peer(result)
    if not peer or "jaxdata" not in rows:
        return ""
    ratio = statistics.median(targets.ratios(rows["jaxdata"], rows[peer]))
    return f": {ratio:.{1 if ratio >= 2 else 2}f}\N{MULTIPLICATION SIGN} the fastest peer"


def _panel(axes: Any, result: dict[str, Any], slots: int) -> None:
    rows = _bars(result)
    longest = max(max(row["turns"]["rate"]) for row in rows.values())
    for y, (name, row) in enumerate(rows.items()):
        low, high = min(row["turns"]["rate"]), max(row["turns"]["rate"])
        axes.barh(y, median(row), 0.7, color=_COLOURS[row["role"]])
        axes.plot([low, high], [y, y], color=_INK, linewidth=0.8, alpha=0.55)
        weight = "bold" if row["role"] == "ours" else "normal"
        style = {"va": "center", "size": 9.5, "weight": weight, "color": _INK}
        axes.text(-0.04 * longest, y, _NAMES.get(name, name), ha="right", **style)
        axes.text(high + 0.03 * longest, y, f"{tables.number(median(row))}/s", **style)
    axes.set(xlim=(0, 1.45 * longest), ylim=(slots - 0.5, -0.5))
    axes.set_axis_off()
