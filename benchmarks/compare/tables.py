"""The results as Markdown."""

import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.compare import targets
from benchmarks.compare.targets import measured, median


def markdown(results: dict[str, Any]) -> str:
    parts = ["# jaxdata beside other loaders", headline(results) + "."]
    parts += _targets(list(targets.verdicts(results["workloads"])))
    for name, result in results["workloads"].items():
        about = f"{result['about']}. Batches of {result['batch']:,}, from {result['data']}."
        parts += [f"## `{name}`", about[0].upper() + about[1:]]
        draw = {"training": _training, "epochs": _epochs}
        parts += [table(draw.get(result["consumer"], _rates)(result)), bullets(_notes(result))]
    if results["not_run"]:
        parts += ["## Not run", bullets(f"`{k}`: {why}" for k, why in results["not_run"].items())]
    versions: dict[str, dict[str, str]] = {}
    for result in results["workloads"].values():
        for name, row in measured(result, "ours", "baseline", "peer", "reference").items():
            versions.setdefault(name.partition(",")[0], {}).update(row["versions"])
    lines = (f"{k}: {', '.join(map(' '.join, found.items()))}" for k, found in versions.items())
    return "\n\n".join(filter(None, [*parts, "## Versions", bullets(lines)])) + "\n"


def headline(results: dict[str, Any]) -> str:
    machine = results["machine"]
    device = "" if machine["backend"] == "cpu" else f" and {machine['device']}"
    return (
        f"{machine['cores']} cores of {machine['cpu']}{device}, JAX {machine['jax']}. "
        f"Medians and ranges of {results['rounds']} round{'s' * (results['rounds'] > 1)}, in turns"
    )


def number(value: float) -> str:
    """To three figures."""
    rounded = float(f"{value:.3g}")
    for size, name in ((1e9, "G"), (1e6, "M")):
        if rounded >= size:
            return f"{rounded / size:g} {name}"
    return f"{rounded:,g}"


def _targets(verdicts: list[dict[str, Any]]) -> list[str]:
    rates, memory = [], []
    for found in verdicts:
        line = {"Workload": f"`{found['workload']}`", "Loader": found["loader"]}
        line |= {"Against": found["against"], ">Ratio": f"{found['ratio']:.2f}"}
        met = {"Met": "yes" if found["met"] else "**no**"}
        if found["measure"] == "memory":
            memory.append(line | met)
        else:
            line[">Range"] = f"{found['lowest']:.2f} to {found['highest']:.2f}"
            line |= {">Target": f"{found['target']:g}", ">Beyond": f"{found['beyond'] or ''}"}
            rates.append(line | met)
    parts = ["## Targets", table(rates)] if rates else []
    return parts + (["Peak memory, which should be below tf.data's:", table(memory)] * bool(memory))


def _rates(result: dict[str, Any]) -> Iterator[dict[str, str]]:
    rows = measured(result)
    ours = next(iter(measured(result, "ours").values()), None)
    for name, row in rows.items():
        rates = row["turns"]["rate"]
        first = row["first_batch_s"] if "first_batch_s" in row else median(row, "first_batch_s")
        yield {
            "Loader": name,
            f">{result['unit'].capitalize()} a second": number(median(row)),
            ">Range": f"{number(min(rates))} to {number(max(rates))}",
            ">jaxdata's ratio": f"{statistics.median(targets.ratios(ours, row)):.2f}"
            if ours
            else "",
            ">First batch, s": f"{first:.2f}",
            ">CPU an example, µs": number(median(row, "cpu_us")),
            ">Peak memory, MB": f"{row['peak_mb']:,.0f}",
            "Settings": row["settings"],
        }


def _training(result: dict[str, Any]) -> Iterator[dict[str, str]]:
    rows = measured(result)
    # The rounds are equal parts of one epoch.
    epochs = {name: statistics.mean(row["turns"]["epoch_s"]) for name, row in rows.items()}
    for name, row in rows.items():
        turns = row["turns"]
        yield {
            "Loader": "the step alone" if name == "limit" else name,
            ">Epoch, s": f"{epochs[name]:.2f}",
            ">Range": f"{min(turns['epoch_s']):.2f} to {max(turns['epoch_s']):.2f}",
            ">Times the step alone": f"{epochs[name] / epochs['limit']:.2f}"
            if "limit" in rows
            else "",
            ">Waiting for data": f"{median(row, 'waiting'):.1%}" if "waiting" in turns else "",
            ">Last loss": "" if name == "limit" else f"{turns['loss'][-1]:.2f}",
            ">Peak memory, MB": f"{row['peak_mb']:,.0f}",
            "Settings": row["settings"],
        }


def _epochs(result: dict[str, Any]) -> Iterator[dict[str, str]]:
    for name, row in measured(result).items():
        yield {
            "Loader": name,
            ">Peak over bare JAX, MB": f"{row['peak_mb'] - row['bare_mb']:,.0f}",
            ">Target: twice the data and 400": f"{2 * row['data_mb'] + 400:,.0f}",
            ">In the first ten epochs": f"{row['early_mb']:,.0f}",
            ">In the last ten": f"{row['late_mb']:,.0f}",
        }


def _notes(result: dict[str, Any]) -> Iterator[str]:
    alike = []
    for name, row in result["loaders"].items():
        if failed := [choice for choice, rate in row.get("trials", {}).items() if not rate]:
            yield f"**{name} could not be tried** with: {'; '.join(failed)}."
        if "error" in row:
            yield f"**{name} failed**: {row['error']}"
        elif "sample" in row or (name == "limit" and result["consumer"] == "idle"):
            notes = [row["remark"]] if "remark" in row else []
            if found := row.get("sample", {}).get("differences"):
                notes += found
            elif "sample" in row:
                alike.append(name)
            if notes:
                yield f"{name}: {'; '.join(notes)}."
    if len(alike) > 1:
        yield f"No difference was found in the output of: {'; '.join(alike)}."


def table(lines: Iterable[dict[str, str]]) -> str:
    """A heading that starts with ">" is aligned right. An empty column is left out."""
    lines = list(lines)
    if not lines:
        return ""
    columns = [column for column in lines[0] if any(line[column] for line in lines)]
    cells = [[c.lstrip(">") for c in columns], ["--:" if c[0] == ">" else "---" for c in columns]]
    cells += [[line[column] for column in columns] for line in lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)
