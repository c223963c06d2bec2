"""The command line. This process never imports JAX, so nothing can keep it past its limit."""

import argparse
import contextlib
import datetime
import json
import pathlib
import signal
import sys
import tempfile
import time
from typing import Any

from benchmarks import accelerator
from benchmarks.accelerator import plan, report, schedule
from benchmarks.accelerator.plan import Step
from benchmarks.compare import environments, machine
from benchmarks.compare.loaders import LOADERS
from benchmarks.compare.tables import number

FORMAT = 1
_OUT = pathlib.Path(__file__).parents[2] / "build" / "accelerator"
# For starting Python, and at the end for stopping the child and deleting the data.
_RESERVED_SECONDS = 15


class Log:
    """The results, which are on disk again after every change."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder, self._start = folder, time.monotonic()
        self._entries: dict[int, dict[str, Any]] = {}
        self.results: dict[str, Any] = {
            "format": FORMAT,
            "date": datetime.date.today().isoformat(),
            "machine": machine.describe(),
            "not_installed": {},
            "steps": [],
        }

    def expect(self, step: Step) -> dict[str, Any]:
        self.results["steps"].append(entry := {"question": step.question} | step.arguments)
        self._entries[id(step)] = entry
        return entry

    def record(self, step: Step, reply: dict[str, Any], seconds: float) -> None:
        entry = self._entries[id(step)]
        entry |= reply | {"seconds": seconds}
        self.save()
        outcome = f"{number(reply['rate'])} a second" if "rate" in reply else "done"
        outcome = reply.get("error", outcome)
        _say(f"{self.results['seconds']:3.0f} s  {report.label(entry)}: {outcome}")

    def save(self) -> None:
        self.results["seconds"] = time.monotonic() - self._start
        texts = {"json": json.dumps(self.results, indent=1), "md": report.markdown(self.results)}
        for suffix, text in texts.items():
            (draft := self._folder / "results.part").write_text(text, encoding="utf-8")
            draft.replace(self._folder / f"results.{suffix}")


def main() -> None:
    args = _parse()
    end = time.monotonic() + args.limit - _RESERVED_SECONDS
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit("The run was stopped."))
    log = Log(args.out)
    log.save()
    with tempfile.TemporaryDirectory() as folder:
        runner = schedule.Runner(args.quick, {"folder": folder})
        try:
            with contextlib.closing(runner):
                _run(args, runner, log, end)
        finally:
            print(report.markdown(log.results), flush=True)
            _say(f"The results are in {args.out}")
    if not report.is_sound(log.results):
        sys.exit("jaxdata failed, or disagreed with the CPU.")


def _run(args: argparse.Namespace, runner: schedule.Runner, log: Log, end: float) -> None:
    def run(step: Step, deadline: float) -> None:
        start = time.monotonic()
        log.record(step, runner(step, deadline), time.monotonic() - start)

    first = Step("prepare", {"quick": args.quick, "photos": args.photos})
    if "error" in (found := runner(first, end)):
        log.expect(first)
        log.record(first, found, 0)
        return
    log.results |= found | {"machine": log.results["machine"] | found["machine"]}
    runner.context |= {"scale": found["scale"], "gpu": found["machine"]["backend"] != "cpu"}

    peers = []
    for loader in LOADERS:
        if loader.role == "peer" and any(map(loader.runs, plan.MEASURED.values())):
            if module := environments.missing(loader.family):
                log.results["not_installed"][loader.family] = f"`{module}` is not installed"
            else:
                peers.append(loader)
    parts = plan.parts(plan.SCALES[found["scale"]], found["cases"], peers)
    for part in parts:
        for step in part.steps:
            log.expect(step)
    log.save()
    _say(report.headline(log.results))
    schedule.run_parts(parts, end, run)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accelerator",
        description=accelerator.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--photos", type=_path, metavar="FOLDER", help="of JPEGs; default: it makes its own")
    add("--out", type=_path, default=_OUT, metavar="FOLDER", help="default: build/accelerator")
    add("--quick", action="store_true", help="a little of each part, on eight CPU devices")
    add("--limit", type=float, metavar="SECONDS", help="default: 480, or 120 with --quick")
    args = parser.parse_args()
    if args.limit is None:
        args.limit = 120 if args.quick else 480
    if not _RESERVED_SECONDS < args.limit <= 86_400:
        parser.error(f"--limit must be above {_RESERVED_SECONDS} seconds, and at most a day")
    if args.photos and not args.photos.is_dir():
        parser.error(f"--photos must be a folder, and {args.photos} is not")
    args.photos = args.photos and str(args.photos)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be made: {error}")
    return args


def _path(text: str) -> pathlib.Path:
    return pathlib.Path(text).expanduser().absolute()


if __name__ == "__main__":
    main()
