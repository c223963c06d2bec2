"""What a cache's checks cost: opening it over many files, reading it, saving shards, and states.

    python benchmarks/cache.py --files 1000000

Run it with an older release's Python too, to compare. Each figure is wall time, and CPU time.
"""

import argparse
import pathlib
import tempfile
import time
from collections.abc import Callable

import numpy as np

import jaxdata as jd

ROWS = 100_000
SHARDS = 100
STATES = 1000


def timed(what: str, run: Callable[[], object]) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    run()
    print(f"{what}: {time.perf_counter() - wall:.3f} s, {time.process_time() - cpu:.3f} s of CPU")


def size_of(name: str) -> int:
    return len(pathlib.Path(name).read_bytes())


def opening(folder: pathlib.Path, files: int) -> None:
    def name_of(number: int) -> str:
        return f"{folder}/{number // 1000}/{number}.bin"

    names = list(map(name_of, range(files)))
    for path in map(pathlib.Path, names):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"x")
    recipes = {
        "listed": jd.Dataset.from_tensor_slices(names),
        "named by a function": jd.Dataset.range(files).map(name_of, host=True),
    }
    for kind, ds in recipes.items():
        for verb in ("Build", "Open"):
            cached = ds.map(size_of, host=True).cache(folder / "cache")
            timed(f"{verb} over {files:,} files that are {kind}", lambda cached=cached: cached[0])


def reading(folder: pathlib.Path) -> None:
    fields = {
        "rows of 3 kB": lambda i: np.full(3072, i % 251, np.uint8),
        "tokens": lambda i: np.arange(i % 200),
        "texts": lambda i: f"{i:100}",
    }
    for kind, make in fields.items():
        ds = jd.Dataset.range(ROWS).map(make, host=True)
        ds.cache(folder / kind)[0]
        shuffled = ds.cache(folder / kind).shuffle(seed=0)
        batches = jd.as_numpy(
            shuffled.padded_batch(256) if kind == "tokens" else shuffled.batch(256)
        )
        for epoch in range(2):
            timed(f"Epoch {epoch} of {ROWS:,} {kind}", lambda b=batches: sum(1 for _ in b))


def saving(folder: pathlib.Path) -> None:
    def save() -> None:
        ds = jd.read_text_lines(folder / "part-*.txt")
        ds.map(lambda text: np.frombuffer(text.encode(), np.uint8), host=True).save(folder / "set")

    def add(shard: int) -> None:
        lines = "".join(f"{shard} {line:100}\n" for line in range(ROWS // SHARDS))
        (folder / f"part-{shard}.txt").write_text(lines)

    for shard in range(SHARDS):
        add(shard)
    timed(f"Save {SHARDS} shards", save)
    timed("Save them again", save)
    add(SHARDS)
    timed("Save them with one more", save)
    timed("Load them", lambda: jd.Dataset.load(folder / "set")[0])


def states() -> None:
    recipes = {
        "indexed data": jd.Dataset.range(10**6).shuffle(seed=0),
        "an interleave": jd.Dataset.range(999).interleave(lambda _: jd.Dataset.range(999), 8),
    }
    for kind, ds in recipes.items():
        batches = ds.batch(32).as_numpy_iterator()

        def run(batches=batches) -> None:
            for _ in range(STATES):
                next(batches)
                batches.get_state()

        timed(f"{STATES:,} steps with a state of {kind}", run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    files = parser.parse_args().files
    with tempfile.TemporaryDirectory() as folder:
        opening(pathlib.Path(folder), files)
        reading(pathlib.Path(folder))
        if hasattr(jd.Dataset, "save"):
            saving(pathlib.Path(folder))
    states()


if __name__ == "__main__":
    main()
