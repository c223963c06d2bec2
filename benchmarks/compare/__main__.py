"""The command line."""

import argparse
import contextlib
import dataclasses
import datetime
import json
import pathlib
import shutil
import sys
import tempfile
import time
from typing import Any

import jax

from benchmarks import compare
from benchmarks.compare import environments, machine, staging, tables, targets
from benchmarks.compare.environments import Unavailable
from benchmarks.compare.loaders import FAMILIES, LOADERS, Loader
from benchmarks.compare.rounds import Bench
from benchmarks.compare.workloads import BASELINE, WORKLOADS, Workload

FORMAT = 1
_BUILD = pathlib.Path(__file__).parents[2] / "build" / "compare"


def main() -> None:
    args = _parse()
    if args.redraw:
        results = args.redraw
    else:
        jax.config.update("jax_platforms", "cpu")  # The card is for the loaders.
        args.cache.mkdir(parents=True, exist_ok=True)
        if not any(args.cache.iterdir()):
            (args.cache / ".gitignore").write_text("*\n")
        with tempfile.TemporaryDirectory() as folder:
            results = _measure(args, pathlib.Path(folder))
    _save(results, args.out)
    text = tables.markdown(results)
    (args.out / "results.md").write_text(text, encoding="utf-8")
    try:
        from benchmarks.compare import chart
    except ImportError:
        _say("The chart needs matplotlib. Install it, then use --redraw.")
    else:
        chart.draw(results, args.out / "chart.png")
    print(text)
    _say(f"The results are in {args.out}")
    rows = [row for result in results["workloads"].values() for row in result["loaders"].values()]
    if not rows or any("error" in row and row["role"] in ("ours", "baseline") for row in rows):
        sys.exit("jaxdata failed on a workload." if rows else "Nothing could be measured.")


def _measure(args: argparse.Namespace, folder: pathlib.Path) -> dict[str, Any]:
    described = machine.describe() | machine.jax_of(sys.executable)
    gpu = described["backend"] == "gpu"
    results: dict[str, Any] = {
        "format": FORMAT,
        "date": datetime.date.today().isoformat(),
        "machine": described,
        "rounds": args.rounds,
        "not_run": {},
        "workloads": {},
    }
    data: dict[str, str] = {}
    workloads = []
    for workload in map(WORKLOADS.__getitem__, dict.fromkeys(args.workloads)):
        try:
            if workload.data not in data:
                data[workload.data] = staging.stage(workload.data, args.data, folder, args.cache)
            workloads.append(workload)
        except staging.Missing as error:
            results["not_run"][workload.name] = f"it needs a --data folder with {error}"

    loaders, pythons = _loaders(args, workloads, results["not_run"])
    bench = Bench(folder, pythons, args.rounds, args.seconds, gpu)
    with contextlib.closing(bench):
        for workload in workloads:
            if not (entrants := [loader for loader in loaders if loader.runs(workload)]):
                results["not_run"][workload.name] = "none of these loaders runs it"
                continue
            start = time.perf_counter()
            results["workloads"][workload.name] = {
                **{k: getattr(workload, k) for k in ("about", "batch", "unit", "consumer")},
                "data": data[workload.data],
                "seconds": args.seconds or workload.seconds,
                "loaders": bench.measure(workload, entrants),
            }
            _save(results, args.out)  # An interrupted run keeps what it has.
            _say(f"{workload.name} took {time.perf_counter() - start:.0f} s")
    return results


def _loaders(
    args: argparse.Namespace, workloads: list[Workload], not_run: dict[str, str]
) -> tuple[list[Loader], dict[str, str]]:
    """Those that can run, and each family's interpreter. The others go in `not_run`."""
    loaders = [x for x in LOADERS if x.family in args.loaders and any(map(x.runs, workloads))]
    pythons = dict(args.python)
    for family in dict.fromkeys(x.family for x in loaders if x.family not in pythons):
        try:
            pythons[family] = environments.interpreter(family, args.cache, not args.no_install)
        except Unavailable as error:
            not_run[family] = str(error)
    loaders = [loader for loader in loaders if loader.family in pythons]
    for python in args.also_python if "jaxdata" in pythons else []:
        try:
            name = f"jaxdata on JAX {machine.jax_of(python)['jax']}"
        except Unavailable as error:
            not_run[python] = str(error)
            continue
        name += " again" * sum(loader.name.startswith(name) for loader in loaders)
        loaders.insert(1, dataclasses.replace(LOADERS[0], name=name, python=python))
    for ours in [x for x in LOADERS if args.baseline and x.family == "jaxdata" and x in loaders]:
        if "host" in ours.options:  # 0.1.0 has no such path.
            continue
        name = ours.name.replace("jaxdata", BASELINE)
        old = dataclasses.replace(ours, name=name, role="baseline", python=args.baseline)
        loaders.insert(loaders.index(ours) + 1, old)
    return loaders, pythons


def _save(results: dict[str, Any], folder: pathlib.Path) -> None:
    results["targets"] = list(targets.verdicts(results["workloads"]))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare",
        description=compare.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--data", type=_path, metavar="FOLDER")
    for flag, names in (("--workloads", WORKLOADS), ("--loaders", FAMILIES)):
        add(flag, nargs="+", choices=names, metavar="NAME", help=f"of: {' '.join(names)}")
    add("--rounds", type=int, default=5, help="default: 5, and for tfds at most 2")
    add("--seconds", type=float, help="of a turn; default: 0.5, or 1 where JPEGs are decoded")
    add("--out", type=_path, default=_BUILD / "results", help="default: build/compare/results")
    add("--cache", type=_path, default=_BUILD, help="for the environments; default: build/compare")
    add(
        "--no-install", action="store_true", help="use only the peers that are cached or importable"
    )
    several: dict[str, Any] = {"action": "append", "default": []}
    add(
        "--python", type=_pair, metavar="LOADER=PATH", **several, help="use this interpreter for it"
    )
    add("--also-python", type=_python, metavar="PATH", **several, help="run jaxdata there too")
    add("--baseline", type=_python, metavar="PATH", help="run the jaxdata installed there too")
    add("--redraw", type=_results, metavar="JSON", help="only write the table and the chart")
    parser.set_defaults(loaders=FAMILIES, workloads=WORKLOADS)
    args = parser.parse_args()
    if args.rounds < 1 or (args.seconds is not None and not 0 < args.seconds <= 100):
        parser.error("--rounds must be 1 or more, and --seconds above 0 and at most 100")
    if args.data and not args.data.is_dir():
        parser.error(f"--data must be a folder, and {args.data} is not")
    return args


def _path(text: str) -> pathlib.Path:
    return pathlib.Path(text).expanduser().absolute()


def _python(text: str) -> str:
    if not (found := shutil.which(pathlib.Path(text).expanduser())):
        raise argparse.ArgumentTypeError(f"expected a Python interpreter, and {text} is not one")
    return str(_path(found))


def _pair(text: str) -> tuple[str, str]:
    family, _, python = text.partition("=")
    if family not in FAMILIES or not python:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(FAMILIES)}, then =PATH")
    return family, _python(python)


def _results(text: str) -> dict[str, Any]:
    try:
        results = json.loads(_path(text).read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text} cannot be read: {error}") from None
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise argparse.ArgumentTypeError(f"{text} is not a results.json of format {FORMAT}")
    return results


if __name__ == "__main__":
    main()
