"""`on_workers` against local threads, on a service that this script starts on loopback.

    python benchmarks/service.py FOLDER_OF_JPEGS [--parts jpeg costs stall sharing slow]

jpeg     The `jpeg` workload through workers on this machine, against local threads.
costs    CPU time and bytes for each random crop of a photograph: the inputs of the sizing table.
stall    The memory of the trainer and of the service while the consumer does nothing.
sharing  Two trainer processes with one recipe: how often each photograph is decoded.
slow     Each read waits 50 ms, as on slow storage: 8 workers against 1.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import jaxdata as jd

BATCH = 32
SIZE = (224, 224)


def jpeg(paths: list[str], decode: Any = None) -> jd.Dataset:
    decode = decode or functools.partial(jd.io.decode_image, size=SIZE)
    ds = jd.Dataset.from_tensor_slices(paths).shuffle(seed=0).map(decode, host=True)
    return ds.map(lambda image: image.astype(jnp.float32) / 127.5 - 1)


def sides(service: psutil.Process) -> tuple[list[psutil.Process], list[psutil.Process]]:
    """The processes of the trainer, with its own Ray node, and those of the service."""
    trainer, theirs = psutil.Process(), [service, *service.children(recursive=True)]
    return [trainer, *set(trainer.children(recursive=True)).difference(theirs)], theirs


def start_workers(address: str, count: int) -> None:
    """Waits until so many have each made a batch, since a worker takes seconds to start."""
    pids = jd.Dataset.range(10**9).map(lambda _: time.sleep(0.1) or os.getpid(), host=True)
    seen = set()
    with pids.on_workers(address, workers=count).as_numpy_iterator() as made:
        while len(seen) < count:
            seen.add(int(next(made)))


def rate(ds: jd.Dataset, warm: float, seconds: float) -> float:
    """Examples a second, on a new iterator."""
    with iter(ds) as batches:
        next(batches)
        for duration in (warm, seconds):
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < duration:
                count += len(jax.block_until_ready(next(batches)))
        return count / elapsed


def wait_for_storage(index: int) -> np.ndarray:
    time.sleep(0.05)
    return np.full((32, 32, 3), index % 256, np.uint8)


def slow(address: str, *_: Any) -> None:
    ds = jd.Dataset.range(10**9).shuffle().map(wait_for_storage, host=True).batch(BATCH)
    start_workers(address, 8)
    one, eight = (rate(ds.on_workers(address, workers=count), 2, 8) for count in (1, 8))
    print(
        f"slow: 1 worker {one:.0f}/s, 8 workers {eight:.0f}/s: {eight / one:.1f} times (target 6)"
    )


def local_against_workers(address: str, paths: list[str], _: Any) -> None:
    ds = jpeg(paths).repeat().batch(BATCH)
    remote = ds.on_workers(address)
    rate(remote, 8, 1)  # The first use of each page of Ray's store costs more.
    rounds = [(rate(remote, 1, 3), rate(ds, 1, 3)) for _ in range(4)]
    ratio = statistics.median(ours / local for ours, local in rounds)
    ours = statistics.median(ours for ours, _ in rounds)
    print(f"jpeg: {ours:,.0f}/s through workers, {ratio:.2f} times local threads (target 0.7)")


def costs(address: str, paths: list[str], service: psutil.Process) -> None:
    """It is read as NumPy, so that the trainer's share is the receiving alone."""
    size, requests = 256, 16
    crop = functools.partial(jd.io.decode_random_resized_crop, size=SIZE)
    ds = jd.Dataset.from_tensor_slices(paths).shuffle(seed=0).random_map(crop, seed=1, host=True)

    def spent() -> np.ndarray:
        ours, theirs = sides(service)
        head = [process for process in theirs if "Coordinator" in "".join(process.cmdline())]
        groups = (set(theirs).difference(head), ours, head)
        return np.array([sum(sum(p.cpu_times()[:2]) for p in group) for group in groups])

    def settled() -> np.ndarray:
        """Once nothing is being made, so that only whole batches are counted."""
        while (stats := batches.stats())["ready"] < stats["queued"]:
            time.sleep(0.05)
        return spent()

    with ds.repeat().batch(size).on_workers(address).as_numpy_iterator() as batches:
        nbytes = max(batch[0].nbytes for batch in itertools.islice(batches, requests))
        before = settled()
        for _ in range(requests):
            next(batches)
        workers, trainer, head = (settled() - before) * 1e3 / requests
    print(
        f"costs: each example takes {workers / size:.2f} ms of CPU on the workers' node, "
        f"{trainer / size:.2f} ms on the trainer's, and {nbytes:,} bytes; "
        f"each request of {size} takes at most {head:.1f} ms on the coordinator"
    )


def counted_decode(calls: str, path: str) -> np.ndarray:
    with open(calls, "a") as file:
        file.write(".")
    return jd.io.decode_image(path, SIZE)


def trainer(address: str, paths: list[str], calls: str, barrier: Any) -> int:
    ds = jpeg(paths, functools.partial(counted_decode, calls)).repeat(8).batch(BATCH)
    count = 0
    for batch in ds.on_workers(address):
        barrier.wait()
        count += len(batch)
    return count


def sharing(address: str, paths: list[str], _: Any) -> None:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        spawn.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(2, spawn) as pool,
    ):
        calls, barrier = pathlib.Path(folder, "calls"), manager.Barrier(2)
        runs = [pool.submit(trainer, address, paths, str(calls), barrier) for _ in range(2)]
        each = statistics.mean(run.result() for run in runs)
        print(f"sharing: {calls.stat().st_size / each:.2f} decodes for each photograph")


def stall(address: str, paths: list[str], service: psutil.Process) -> None:
    def megabytes(processes: list[psutil.Process]) -> float:
        return sum(process.memory_full_info().pss for process in processes) / 1e6

    seen = []
    with iter(jpeg(paths).repeat().batch(BATCH).on_workers(address)) as batches:
        for _ in range(20):
            next(batches)
        for pause in (3, 15):
            time.sleep(pause)
            seen.append([*map(megabytes, sides(service))])
    (trainer_then, service_then), (trainer_now, service_now) = seen
    print(
        f"stall: over 15 s, the trainer {trainer_then:,.0f} to {trainer_now:,.0f} MB, "
        f"the service {service_then:,.0f} to {service_now:,.0f} MB"
    )


@contextlib.contextmanager
def served() -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "jaxdata", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().strip(), psutil.Process(process.pid)
        finally:
            process.terminate()


def main() -> None:
    parts = {"jpeg": local_against_workers} | {f.__name__: f for f in (costs, stall, sharing, slow)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    found = args.folder.resolve().rglob("*")
    paths = sorted(str(path) for path in found if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        parser.error(f"{args.folder} holds no JPEG files")
    with served() as (address, service):
        start_workers(address, len(os.sched_getaffinity(0)))
        for part in args.parts:
            parts[part](address, paths, service)


if __name__ == "__main__":
    main()
