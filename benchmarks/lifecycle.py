"""The cost of restoring early and late in a run, and what dropped iterators leave behind.

    python benchmarks/lifecycle.py [--rounds 31] [--iterators 1000]

A restore is timed from `iter()` through `set_state` to the first batch, with the two steps taking
turns. Each dropped iterator has delivered one batch, and is never closed.
"""

import argparse
import gc
import json
import pathlib
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import psutil

import jaxdata as jd
from jaxdata import augment

STEPS = (10, 10_000_000)
RECORD_BYTES = 32 * 32 * 3


def datasets(folder: pathlib.Path) -> Iterator[tuple[str, jd.Dataset]]:
    images = np.random.default_rng(0).integers(0, 256, (5000, 32, 32, 3), np.uint8)
    images.tofile(folder / "records")
    records = jd.read_fixed_length_records(folder / "records", RECORD_BYTES)
    sources = {
        "resident": jd.Dataset.from_tensor_slices(images),
        "file and host map": records.map(lambda row: row.reshape(32, 32, 3), host=True),
        "stream": jd.Dataset.from_generator(lambda: iter(images)),
    }
    for name, source in sources.items():
        ds = source.shuffle(64, seed=0).repeat().random_map(augment.random_flip_left_right, seed=1)
        yield name, ds.batch(32)


def restore_seconds(ds: jd.Dataset, saved: str) -> float:
    start = time.perf_counter()
    with iter(ds) as batches:
        batches.set_state(json.loads(saved))
        jax.block_until_ready(next(batches))
        return time.perf_counter() - start


def restoring(name: str, ds: jd.Dataset, rounds: int) -> str:
    states = [json.dumps(ds.iterator(start=step).get_state()) for step in STEPS]
    times = [[restore_seconds(ds, saved) for saved in states] for _ in range(rounds + 1)][1:]
    early, late = map(statistics.median, zip(*times, strict=True))
    return (
        f"{name}: {early * 1e3:.1f} ms at step {STEPS[0]}, {late * 1e3:.1f} ms at step "
        f"{STEPS[1]:,}: {late / early:.2f} times (target about 1)"
    )


def usage() -> dict[str, Any]:
    gc.collect()
    deadline = time.monotonic() + 5
    while threading.active_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.05)
    process = psutil.Process()
    return {
        "threads": process.num_threads(),
        "open files": process.num_fds(),
        "device arrays": len(jax.live_arrays()),
        "MB": round(process.memory_info().rss / 1e6),
    }


def dropping(name: str, ds: jd.Dataset, count: int) -> str:
    found = []
    for iterators in (count // 10, count):  # The first few compile, and fill malloc's arenas.
        for _ in range(iterators):
            next(iter(ds))
        found.append(usage())
    before, after = found
    return f"{name}: " + ", ".join(f"{key} {before[key]} to {after[key]}" for key in before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--iterators", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        named = dict(datasets(pathlib.Path(folder)))
        print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Restoring:")
        for name, ds in named.items():
            if name != "stream":
                print(restoring(name, ds, args.rounds), flush=True)
        print(f"Before and after {args.iterators:,} dropped iterators:")
        for name, ds in named.items():
            print(dropping(name, ds, args.iterators), flush=True)


if __name__ == "__main__":
    main()
