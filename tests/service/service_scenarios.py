"""Trainers, each run as a process of its own. A scenario prints what each of its checks saw."""

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from unittest import mock

import jax
import numpy as np
import psutil
from click.testing import CliRunner
from PIL import Image
from service_functions import Pair, draw, note, span

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._cli.main import main

RAY_SETTINGS = ("RAY_AUTH_MODE", "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")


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


def command(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


@contextlib.contextmanager
def served(*arguments):
    line = [sys.executable, "-m", "jaxdata", "serve", "--cores", "1", *arguments]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.terminate()


def write_pictures(folder):
    (folder / "pictures/cat").mkdir(parents=True)
    for index in range(6):
        Image.new("RGB", (16, 16), (index, 0, 0)).save(folder / f"pictures/cat/{index}.png")


def alone(address, folder):
    """The first `on_workers` joins the service, and the others use the Ray that was joined."""
    seen, variables = {}, set(os.environ)
    iterator = recipe(address=address, workers=1).iterator(epoch=3)
    seen["the local bytes"] = as_bytes(iterator) == as_bytes(recipe().iterator(epoch=3))
    added = [name for name in os.environ.keys() - variables if name in RAY_SETTINGS]
    seen["variables of Ray's in the environment"] = added
    seen["requests"] = iterator.stats()["worker_requests"]

    def about(_):
        return "ray" in sys.modules, os.environ["CUDA_VISIBLE_DEVICES"], os.path.expanduser("~")

    def on_workers(ds, fn):
        return list(jd.as_numpy(ds.map(fn, host=True).on_workers()))

    on_ray, gpus, home = on_workers(Dataset.range(1), about)[0]
    worker = bool(on_ray), gpus, home == os.path.expanduser("~")
    seen["a worker is Ray's, sees no GPU and has our home"] = worker

    os.chdir(folder)
    np.save("big.npy", np.arange(12_000).reshape(4, -1))
    mapped = Dataset.from_tensor_slices(np.load("big.npy", mmap_mode="r")[1:, 7::2])
    seen["memmap"] = [int(x) for x in on_workers(mapped, lambda row: row[1])]

    pairs = Dataset.from_generator(lambda: (Pair(n, [n] * n) for n in (1, 2, 3)))
    swapped = on_workers(pairs, lambda pair: Pair(pair.second, pair.first))
    seen["a stream of the user's class"] = [(type(p) is Pair, p.first.tolist()) for p in swapped]

    ray = sys.modules["ray"]
    place = ray.get(ray.remote(lambda: os.getcwd()).remote())
    seen["other tasks do not get our workers' folder"] = os.getcwd() != place

    rows = [1, 2, 3]
    changing = Dataset.from_source(rows).batch(3).on_workers()
    passes = [next(changing.as_numpy_iterator()).tolist()]
    rows[1] = 9
    passes += [next(changing.as_numpy_iterator()).tolist()]
    seen["a source that is changed in place"] = passes

    def overlaps(threads):
        spans = Dataset.range(4).map(span, host=True, num_parallel_calls=threads)
        starts, ends = next(spans.batch(4).on_workers().as_numpy_iterator())
        return bool(np.any(np.sort(starts)[1:] < np.sort(ends)[:-1]))

    seen["calls overlap with 4 threads, and then not with 1"] = [overlaps(4), overlaps(1)]

    seen["path"] = failure(lambda: on_workers(Dataset.range(1), lambda _: open("/no/such")))  # noqa: SIM115
    seen["elsewhere"] = failure(lambda: list(recipe(address="127.0.0.1:1")))
    with mock.patch("jaxdata.__version__", "0.0.0"):
        seen["version"] = failure(lambda: on_workers(Dataset.range(1), lambda x: -x))

    deadly = Dataset.range(8).map(lambda x: os._exit(1) if x == 6 else x, host=True)
    with mock.patch("jaxdata._workers.service._RETRIES", 1):  # Each new worker imports JAX.
        seen["deadly"] = failure(lambda: list(deadly.batch(4).on_workers(workers=1)))
    return seen


def host(address, folder, port, index):
    """One of two processes: first the hosts of one program, and then two trainers of a sweep."""
    folder, index, seen = pathlib.Path(folder), int(index), {}
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        index,
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
    )

    def noted(name):
        calls = str(folder / name)
        return Dataset.range(60).map(lambda x: note(calls, x), host=True).batch(6)

    def numbers(batches):
        return [int(x) for batch in batches for x in np.asarray(batch)]

    def meet(name):
        (folder / f"{name}-{index}").touch()
        while not (folder / f"{name}-{1 - index}").exists():
            time.sleep(0.05)

    mesh = jax.sharding.Mesh(jax.devices(), "data")
    batches = noted("hosts").on_workers(address).prefetch_to_device(mesh)
    seen["own rows"] = numbers(batch.addressable_data(0) for batch in batches)

    shared = jd.as_numpy(noted("sweep").on_workers(address))
    meet("start")
    stalled = iter(shared)
    first = next(stalled)
    if index:
        meet("stall")
    seen["shared"] = numbers([first, *stalled])
    if not index:
        meet("stall")

    other = Dataset.range(6).map(lambda x: x + index, host=True).batch(6)
    seen["other recipe"] = numbers(jd.as_numpy(other.on_workers(address)))

    os.chdir(tempfile.mkdtemp(dir=folder))
    pathlib.Path("own").write_text(str(index))
    relative = Dataset.range(1).map(lambda _: int(pathlib.Path("own").read_text()), host=True)
    seen["own folder"] = numbers(jd.as_numpy(relative.batch(1).on_workers(address)))
    pictures = jd.read_image_folder(folder / "pictures").batch(6).on_workers(address)
    list(iterator := pictures.as_numpy_iterator())
    seen["shared pictures"] = iterator.stats()["shared_requests"]
    meet("end")
    return seen


def survivor(address, service, kills):
    """A node joins. Then workers are killed, then that whole node, and then the service."""
    service, seen, same = psutil.Process(int(service)), {}, []
    iterator, local = iter(recipe(address=address).repeat()), iter(recipe().repeat())

    def check(count):
        same.extend(as_bytes([next(iterator)]) == as_bytes([next(local)]) for _ in range(count))

    def kill(node):
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)

    def busy(node):
        while not (workers := _busy_workers(node)):
            check(1)
        return workers[0]

    clock = Dataset.range(1).map(lambda _: time.time_ns(), host=True).on_workers(address)
    seen["passes differ"] = len({int(x) for _ in range(2) for x in jd.as_numpy(clock)}) == 2

    check(3)
    with served("--join", address) as (joined, _):
        member = psutil.Process(joined.pid)
        busy(member)
        seen["nodes"] = json.loads(command("status", address, "--json"))["nodes"]
        for turn in range(int(kills)):
            kill(busy((service, member)[turn % 2]))
            check(12)
        kill(member)
    check(20)

    ray = sys.modules["ray"]
    (coordinator,) = ray.util.list_named_actors(all_namespaces=True)
    ray.kill(ray.get_actor(**coordinator))  # A new one takes over.
    check(12)

    limit = json.loads(command("status", address, "--json"))["cache_limit"]
    large = Dataset.range(20).map(lambda _: np.zeros(limit // 16, np.uint8), host=True)
    sum(map(len, jd.as_numpy(large.on_workers(address))))
    seen["cache"] = json.loads(command("status", address, "--json"))["cache_bytes"] / limit

    kill(service)
    start = time.monotonic()
    seen["lost"] = failure(lambda: check(1000))
    seen["waited"] = time.monotonic() - start
    resumed = iter(recipe().repeat())
    resumed.set_state(iterator.get_state())
    twin = iter(recipe().repeat())
    twin.set_state(local.get_state())
    same.append(as_bytes([next(resumed)]) == as_bytes([next(twin)]))
    seen["still lost"] = failure(lambda: check(1))
    if int(kills) > 2:
        with served("--port", address.rpartition(":")[2]):
            check(12)
    return seen | {"same": same}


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
