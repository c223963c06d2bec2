"""`on_workers` against local threads, on a service that this script starts on loopback.

    python benchmarks/service.py FOLDER_OF_JPEGS [--parts slow jpeg sharing stall]

slow     Each read waits 50 ms, as on slow storage: 8 workers against 1.
jpeg     The `jpeg` workload through workers on this machine, against local threads.
sharing  Two trainer processes with one recipe: how often each photograph is decoded.
stall    The memory of the trainer and of the service while the consumer does nothing.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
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


def family(service: psutil.Process) -> list[psutil.Process]:
    return service.children(recursive=True)


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def rate(ds: jd.Dataset, warm: float, seconds: float, watched: Any = ()) -> tuple[float, float]:
    """Examples a second, and the CPU seconds that the watched processes spend on each."""
    with iter(ds) as batches:
        next(batches)
        for duration in (warm, seconds):
            processes = family(watched) if watched else []
            count, start, busy = 0, time.perf_counter(), cpu_seconds(processes)
            while (elapsed := time.perf_counter() - start) < duration:
                count += len(jax.block_until_ready(next(batches)))
        return count / elapsed, (cpu_seconds(processes) - busy) / count


def wait_for_storage(index: int) -> np.ndarray:
    time.sleep(0.05)
    return np.full((32, 32, 3), index % 256, np.uint8)


def slow(address: str, *_: Any) -> None:
    ds = jd.Dataset.range(10**9).shuffle().map(wait_for_storage, host=True).batch(BATCH)
    one, _ = rate(ds.on_workers(address, workers=1), 1, 6)
    eight, _ = rate(ds.on_workers(address, workers=8), 15, 8)
    print(
        f"slow: 1 worker {one:.0f}/s, 8 workers {eight:.0f}/s: {eight / one:.1f} times (target 6)"
    )


def local_against_workers(address: str, paths: list[str], service: psutil.Process) -> None:
    # Every pass starts a new epoch, so the service's cache never has the rows.
    ds = jpeg(paths).repeat().batch(BATCH)
    remote = ds.on_workers(address)
    rate(remote, 4, 1)
    rounds = [(rate(remote, 1, 3, service), rate(ds, 0.5, 3)[0]) for _ in range(4)]
    ratio = statistics.median(ours / local for (ours, _), local in rounds)
    ours, cost = map(statistics.median, zip(*(measured for measured, _ in rounds), strict=True))
    print(
        f"jpeg: {ours:,.0f}/s through workers, {ratio:.2f} times local threads (target 0.7); "
        f"the service spends {cost * 1e3:.2f} ms of CPU on each photograph"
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

    trainer, seen = psutil.Process(), []
    with iter(jpeg(paths).repeat().batch(BATCH).on_workers(address)) as batches:
        for _ in range(20):
            next(batches)
        for pause in (3, 15):
            time.sleep(pause)
            theirs = family(service)
            own = set(trainer.children(recursive=True)).difference(theirs, [service])
            seen.append((megabytes([trainer, *own]), megabytes(theirs)))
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
    parts = {"jpeg": local_against_workers, "stall": stall, "sharing": sharing, "slow": slow}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    found = args.folder.resolve().rglob("*")
    paths = sorted(str(path) for path in found if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        parser.error(f"{args.folder} holds no JPEG files")
    with served() as (address, service):
        for part in args.parts:
            parts[part](address, paths, service)


if __name__ == "__main__":
    main()
