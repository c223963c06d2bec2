"""The command line. It makes the data, and starts each side's processes."""

import argparse
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

import av
import numpy as np
from PIL import Image

from benchmarks import media
from benchmarks.compare.job import CORES
from benchmarks.media import sides

_TURNS = 3


def _write_video(photo: pathlib.Path, path: pathlib.Path) -> None:
    """A pan across a photograph, with x264's own spacing of key frames."""
    pixels = np.array(Image.open(photo).convert("RGB").resize((640, 406)))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "fast"}, width=340, height=256)
        for n in range(300):
            window = np.ascontiguousarray(pixels[n // 2 :, n:][:256, :340])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(window, "rgb24")))
        container.mux(stream.encode())


class _Side:
    """Its processes wait between turns, so that each starts and compiles once."""

    def __init__(self, python: str, count: int, *arguments: str) -> None:
        threads = {} if count == 1 else {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment = os.environ | threads | {"NO_ALBUMENTATIONS_UPDATE": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [python, "-m", sides.__name__, *arguments]
        self.processes = [subprocess.Popen(command, env=environment, **pipes) for _ in range(count)]
        self.turn()

    def turn(self) -> float:
        for process in self.processes:
            print(file=process.stdin, flush=True)
        return sum(float(process.stdout.readline()) for process in self.processes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=media.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--coco", nargs=2, metavar=("JSON", "FOLDER"), required=True)
    parser.add_argument("--peers", metavar="PYTHON", help="without it, jaxdata runs alone")
    parser.add_argument("--workloads", nargs="+", choices=sides.SIDES, default=sides.SIDES)
    args = parser.parse_args()
    print("| Workload | Side | Examples a second | jaxdata over it |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for n, photo in enumerate(sorted(pathlib.Path(args.coco[1]).iterdir())[:4]):
            _write_video(photo, pathlib.Path(folder, f"{n}.mp4"))
        for workload in args.workloads:
            ours, *peers = sides.SIDES[workload]
            hosts = {ours: (sys.executable, 1)}
            hosts |= dict.fromkeys(peers if args.peers else (), (args.peers, CORES))
            running = {n: _Side(*hosts[n], workload, n, *args.coco, folder) for n in hosts}
            turns = [{name: side.turn() for name, side in running.items()} for _ in range(_TURNS)]
            rates = {name: statistics.median(turn[name] for turn in turns) for name in running}
            for name, rate in rates.items():
                print(
                    f"| {workload} | {name} | {rate:,.0f} | {rates[ours] / rate:.2f} |", flush=True
                )
                for process in running[name].processes:
                    process.communicate()


if __name__ == "__main__":
    main()
