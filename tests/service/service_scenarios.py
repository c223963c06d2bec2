"""Trainers, each run as a process of its own. A scenario prints what each of its checks saw."""

import json
import os
import pathlib
import signal
import sys
import threading
import time
import traceback

import numpy as np
import psutil
from service_functions import draw, note

import jaxdata as jd
from jaxdata import Dataset


def recipe(length=96, **options):
    ds = Dataset.range(length).shuffle(seed=0).random_map(draw, seed=1, host=True)
    ds = ds.random_map(jd.augment.random_flip_left_right, seed=2).batch(10)
    return ds.on_workers(**options) if options else ds


def as_bytes(batches):
    return [np.asarray(batch).tobytes() for batch in batches]


def failure(fn):
    try:
        fn()
    except Exception as error:
        return "".join(traceback.format_exception(error))
    return None


def private(folder):
    seen = {"looked": (repr(recipe(workers=1)), len(psutil.Process().children()))}
    for workers in (1, 2, 4):
        iterator = recipe(workers=workers).iterator(epoch=3)
        seen[f"same {workers}"] = as_bytes(iterator) == as_bytes(recipe().iterator(epoch=3))
    seen["stats"] = iterator.stats()

    iterator = iter(recipe(workers=2))
    next(iterator)
    local = iter(recipe())
    local.set_state(iterator.get_state())
    seen["resumed"] = as_bytes(local) == as_bytes(iterator)

    def about(_):
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], os.path.expanduser("~")

    def on_workers(ds, fn):
        return list(jd.as_numpy(ds.map(fn, host=True).on_workers()))

    pid, gpus, home = on_workers(Dataset.range(1), about)[0]
    seen["worker"] = (bool(pid != os.getpid()), gpus, home == os.path.expanduser("~"))
    seen["closures"] = [int(on_workers(Dataset.range(1), lambda x, n=n: n)[0]) for n in (5, 6)]

    os.chdir(folder)
    np.save("big.npy", np.arange(12_000).reshape(4, -1))
    mapped = Dataset.from_tensor_slices(np.load("big.npy", mmap_mode="r")[1:, 7::2])
    seen["memmap"] = [int(x) for x in on_workers(mapped, lambda row: row[1])]

    pids = Dataset.range(6).map(lambda _: os.getpid(), host=True)
    seen["cache"] = [
        os.getpid() not in list(jd.as_numpy(ds))
        for ds in (pids.on_workers().cache("a"), pids.cache("b").on_workers())
    ]
    stream = Dataset.range(20).filter(lambda x: x % 7 == 0, host=True).map(int, host=True)
    seen["stream"] = ([int(x) for x in stream.on_workers()], stream.on_workers().explain())

    iterator = iter(Dataset.range(9).map(lambda x: {3: 0}[int(x) + 3], host=True).on_workers())
    seen["raises"] = (int(next(iterator)), failure(lambda: next(iterator)))
    seen["path"] = failure(lambda: on_workers(Dataset.range(1), lambda _: open("/no/such")))  # noqa: SIM115
    lock = threading.Lock()
    seen["lock"] = failure(lambda: on_workers(Dataset.range(1), lambda x: lock and x))
    seen["elsewhere"] = failure(lambda: list(recipe(address="127.0.0.1:1")))

    deadly = Dataset.range(8).map(lambda x: os._exit(1) if x == 6 else x, host=True)
    seen["deadly"] = failure(lambda: list(deadly.batch(4).on_workers(workers=1)))
    seen["processes"] = [p.pid for p in psutil.Process().children(recursive=True)]
    return seen


def sharer(address, folder):
    ds = Dataset.range(60).map(lambda x: note(folder, x), host=True).batch(6).on_workers(address)
    return [int(x) for batch in jd.as_numpy(ds) for x in batch]


def survivor(address, service, member, kills):
    """Kills the service's workers, then a whole node, and then the service."""
    service, member = psutil.Process(int(service)), psutil.Process(int(member))
    ds, local = recipe(address=address).repeat(), iter(recipe().repeat())
    iterator, same = iter(ds), []

    def check(count):
        same.extend(as_bytes([next(iterator)]) == as_bytes([next(local)]) for _ in range(count))

    def kill(processes):
        for process in processes:
            process.send_signal(signal.SIGKILL)

    check(3)
    for _ in range(int(kills)):
        while not (busy := [p for n in (service, member) for p in _busy_workers(n)]):
            check(1)
        kill(busy[:1])
        check(12)
    kill([member, *member.children(recursive=True)])
    check(20)
    kill([service, *service.children(recursive=True)])
    start = time.monotonic()
    lost = failure(lambda: check(1000))
    waited = time.monotonic() - start
    resumed = iter(recipe().repeat())
    resumed.set_state(iterator.get_state())
    same.append(as_bytes([next(resumed)]) == as_bytes([next(local)]))
    return {"same": same, "lost": lost, "waited": waited}


def _busy_workers(node):
    try:
        return [p for p in node.children(recursive=True) if p.name().startswith("ray::run")]
    except psutil.NoSuchProcess:
        return []


def refused(address):
    return failure(lambda: list(recipe(address=address)))


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    pathlib.Path(os.environ["RESULT"]).write_text(json.dumps(globals()[name](*arguments)))
