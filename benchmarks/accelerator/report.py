"""The results as Markdown. Each step is a dict of its question, its arguments and its reply."""

import collections
from collections.abc import Iterator
from typing import Any

from benchmarks.accelerator.plan import LIMIT, MEASURED, ON_DEVICE, OURS, SCALES
from benchmarks.compare.loaders import LOADERS
from benchmarks.compare.tables import bullets, number, table

Results = dict[str, Any]
Line = dict[str, str]

_RATES = [("cifar", 1024, 5e6), ("scan", 1024, 20e6), ("imagenet_policy", 1024, 200e3)]
_SHARE_OF_DECODING = 0.85
_NVJPEG_RATE, _NVJPEG_CORES = 20e3, 4
_MOST_WAITING = 0.01


def markdown(results: Results) -> str:
    """The most telling sections are last, where the end of a log shows them."""
    sections = {
        "Failed, or stopped for time": bullets(_failures(results)),
        "Not run": bullets(_not_run(results)),
        "Rates": _rates(results),
        "Agreement with one CPU device": _agreement(results),
        "Training": _training(results),
        "Targets for one H100": table(targets(results)),
    }
    parts = [f"## {heading}\n\n{text}" for heading, text in sections.items() if text]
    return "\n\n".join(["# jaxdata on this machine's devices", headline(results), *parts]) + "\n"


def headline(results: Results) -> str:
    machine = results["machine"]
    text = f"{machine['cores']} cores of {machine['cpu']}."
    if "backend" in machine:
        text += f" JAX {machine['jax']} on {machine['devices']} x {machine['device']}."
        text += " None of this is an accelerator's figure." * (machine["backend"] == "cpu")
        text += f" The data is made from {results['data']}."
        if machine["backend"] == "gpu" and not results["nvjpeg"]:
            text += " The extra `nvjpeg` is not installed, so the host decodes every JPEG."
    if results.get("scale") == "quick":
        text += " With `--quick`, the turns are too short to trust, and few ops are checked."
    if results.get("missing"):
        text += f" **jaxdata cannot decode images without {', '.join(results['missing'])}.**"
    return f"{text} This is after {results['seconds']:.0f} s."


def is_sound(results: Results) -> bool:
    """Whether jaxdata ran, with no failure and no disagreement. Running out of time is neither."""
    ours = [step for step in results["steps"] if step.get("loader", OURS) in (OURS, ON_DEVICE)]
    failed = any("error" in step and not step["out_of_time"] for step in ours)
    wrong = any(_verdict(case) in ("failed", "different") for _, _, case in _cases(results))
    return "scale" in results and not failed and not wrong


def targets(results: Results) -> Iterator[Line]:
    if results["machine"].get("backend") != "gpu":
        return

    def line(what: str, target: str, found: str | None = None, met: bool = False) -> Line:
        verdict = "" if found is None else "yes" if met else "**no**"
        return {"What": what, ">Target": target, ">Here": found or "not measured", "Met": verdict}

    rates = {(s["workload"], s["batch"], s["loader"]): s["rate"] for s in _done(results, "rate")}
    for workload, batch, target in _RATES:
        rate = rates.get((workload, batch, OURS))
        found = (number(rate), rate >= target) if rate else ()
        yield line(f"`{workload}` at {batch:,}, a second", number(target), *found)
    ours, bare = (rates.get(("imagenet", 256, name)) for name in (OURS, LIMIT))
    found = (f"{ours / bare:.0%}", ours / bare >= _SHARE_OF_DECODING) if ours and bare else ()
    yield line("`imagenet` at 256, of bare decoding", f"{_SHARE_OF_DECODING:.0%}", *found)
    # More cores than the target allows do not count.
    paces = [
        min(step["rate"], _NVJPEG_CORES * 1e6 / step["cpu_us"])
        for step in _done(results, "rate")
        if results.get("nvjpeg") and (step["workload"], step["loader"]) == ("imagenet", ON_DEVICE)
    ]
    found = (number(paces[0]), paces[0] >= _NVJPEG_RATE) if paces else ()
    what = f"`imagenet` at 256 with `nvjpeg`, a second on {_NVJPEG_CORES} cores"
    yield line(what, number(_NVJPEG_RATE), *found)
    waits = {s["workload"]: s["waiting"] for s in _done(results, "train") if s["loader"] == OURS}
    for workload in ("imagenet_policy", "imagenet"):
        share = waits.get(workload)
        found = () if share is None else (f"{share:.2%}", share < _MOST_WAITING)
        yield line(f"ResNet-50 waiting for `{workload}`", f"under {_MOST_WAITING:.0%}", *found)


def label(step: dict[str, Any]) -> str:
    match step["question"]:
        case "rate":
            return f"{step['loader']} on `{step['workload']}` at {step['batch']:,}"
        case "train":
            return f"training with {step['loader']} on `{step['workload']}`"
        case "agree":
            return f"agreement of {step['group']}, `{step['names'][0]}` to `{step['names'][-1]}`"
    return "starting JAX and making the data"


def _done(results: Results, question: str) -> list[dict[str, Any]]:
    steps = (step for step in results["steps"] if step["question"] == question)
    return [step for step in steps if "seconds" in step and "error" not in step]


def _rates(results: Results) -> str:
    parts, remarks = [], {loader.name: loader.remarks for loader in LOADERS}
    for name, workload in MEASURED.items():
        steps = [step for step in _done(results, "rate") if step["workload"] == name]
        steps.sort(key=lambda step: step["batch"])
        ours = {step["batch"]: step["rate"] for step in steps if step["loader"] == OURS}
        lines = [
            {
                ">Batch": f"{step['batch']:,}",
                "Loader": ": ".join(filter(None, [step["loader"], step["settings"]])),
                f">{workload.unit.capitalize()} a second": number(step["rate"]),
                ">Spread": f"{(max(r) - min(r)) / step['rate']:.0%}"
                if len(r := step["rates"]) > 1
                else "",
                ">jaxdata's ratio": f"{ours[step['batch']] / step['rate']:.2f}"
                if step["batch"] in ours
                else "",
                ">First, s": f"{step['first_batch_s']:.1f}",
                ">CPU, µs": number(step["cpu_us"]),
                ">Device, MB": f"{step['device_mb']:,.0f}" if "device_mb" in step else "",
            }
            for step in steps
        ]
        loaders = dict.fromkeys(step["loader"] for step in steps)
        notes = [f"{x}: {text}." for x in loaders if (text := remarks[x].get(workload.recipe))]
        if lines:
            parts += [f"`{name}`: {workload.about}.", table(lines), bullets(notes)]
    return "\n\n".join(filter(None, parts))


def _training(results: Results) -> str:
    if not (steps := _done(results, "train")):
        return ""
    scale = SCALES[results["scale"]]
    alone = next((step["rate"] for step in steps if step["loader"] == LIMIT), None)
    lines = (
        {
            "Fed by": "a fixed batch" if step["loader"] == LIMIT else f"`{step['workload']}`",
            ">Examples a second": number(step["rate"]),
            ">Waiting": f"{step['waiting']:.2%}",
            ">Slower": f"{alone / step['rate'] - 1:.1%}" if alone else "",
            ">Device, MB": f"{step['device_mb']:,.0f}",
        }
        for step in steps
    )
    network = "A small residual network" if scale.sample else "ResNet-50"
    return f"{network}, in batches of {scale.resnet_batch}.\n\n{table(lines)}"


def _cases(results: Results) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for step in results["steps"]:
        yield from ((step["group"], name, case) for name, case in step.get("cases", {}).items())


def _verdict(case: dict[str, Any]) -> str:
    """The worst of a case's forms."""
    found = {"failed"} if "error" in case else {form["verdict"] for form in case.values()}
    return next(word for word in ("failed", "different", "close", "same") if word in found)


def _agreement(results: Results) -> str:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    notes = []
    for group, name, case in _cases(results):
        counts[group][verdict := _verdict(case)] += 1
        if verdict == "failed":
            notes.append(f"**{name} failed**, in {group}: {case['error']}")
        elif verdict == "different":
            forms = [form for form, found in case.items() if found["verdict"] == "different"]
            where = f"in {group} ({', '.join(forms)})"
            notes.append(f"**{name} is different**, {where}: {case[forms[0]]['why']}.")
    lines = (
        {"Of": group, ">Checked": f"{found.total()} of {len(results['cases'][group])}"}
        | {f">{k.capitalize()}": str(found[k]) for k in ("same", "close", "different", "failed")}
        for group, found in counts.items()
    )
    about = "Each is checked resident, not resident and resumed, and counts as its worst."
    return "\n\n".join(filter(None, [about, table(lines), bullets(notes)])) if counts else ""


def _failures(results: Results) -> Iterator[str]:
    for step in results["steps"]:
        if "error" in step:
            yield f"{label(step)}: {step['error']}"
        for settings, error in step.get("failed_settings", {}).items():
            yield f"{label(step)}, with {settings}: {error}"


def _not_run(results: Results) -> Iterator[str]:
    yield from (f"{name}: {why}." for name, why in results["not_installed"].items())
    if left := [label(step) for step in results["steps"] if "seconds" not in step]:
        yield f"The run did not get to: {'; '.join(left)}."
