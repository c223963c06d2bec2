import gc
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import psutil
import pytest

import jaxdata as jd
from jaxdata._device import sharding

D = jd.Dataset


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def new_threads(before):
    return set(threading.enumerate()) - before


class Blocking:
    """Item 2 never comes, until it is released."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 2:
            self.reached.set()
            self.released.wait()
        return index


KINDS = {
    "resident": lambda _: D.from_tensor_slices(np.arange(999)).map(abs).batch(8),
    "file": lambda file: jd.read_fixed_length_records(file, 4).map(abs, host=True).batch(8),
    "stream": lambda _: D.from_generator(lambda: range(999)).shuffle(9, seed=0).batch(8),
    "mesh": lambda _: (
        D.range(999)
        .map(abs)
        .repeat()
        .batch(8)
        .prefetch_to_device(jax.sharding.Mesh(jax.devices(), "data"))
    ),
}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", KINDS)
def test_dropped_iterators_leave_nothing_behind(kind, tmp_path):
    (tmp_path / "records").write_bytes(bytes(4000))
    ds, threads = KINDS[kind](tmp_path / "records"), set(threading.enumerate())
    with iter(ds) as it:
        next(it)
    gc.collect()
    files, arrays = psutil.Process().num_fds(), len(jax.live_arrays())
    gc.disable()  # Threads must stop at once, and not at some later collection.
    try:
        for _ in range(50):
            next(iter(ds))
        until(lambda: not new_threads(threads))
    finally:
        gc.enable()
    gc.collect()
    assert psutil.Process().num_fds() <= files
    assert len(jax.live_arrays()) <= arrays


def test_work_starts_at_the_first_next_and_ends_with_close():
    threads = set(threading.enumerate())
    with iter(D.from_source(list(range(99))).batch(2)) as it:
        assert not new_threads(threads)
        next(it)
        assert new_threads(threads)
    assert not new_threads(threads)
    it.close()
    assert it.get_state()["position"] == it.stats()["delivered"] == 1
    for use in (next, lambda it: it.set_state(it.get_state())):
        with pytest.raises(ValueError, match="closed"):
            use(it)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_ready_batch_does_not_wait_and_close_frees_a_blocked_consumer(streamed):
    source, errors = Blocking(), []
    ds = D.from_generator(lambda: map(source.__getitem__, range(8))) if streamed else None
    it = iter((ds or D.from_source(source)).batch(2))

    def consume():
        with pytest.raises(ValueError, match="closed") as raised:
            next(it)
        errors.append(raised.value)

    try:
        assert next(it).tolist() == [0, 1]
        consumer = threading.Thread(target=consume)
        consumer.start()
        source.reached.wait()
        it.close()
        consumer.join(60)
        assert errors
    finally:
        source.released.set()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["error", "interrupt"])
def test_a_program_exits_with_one_traceback_while_a_source_blocks(ending):
    program = f"""
import signal, threading, jaxdata as jd
signal.signal(signal.SIGINT, signal.default_int_handler)
def slow(x):
    return x if x < 2 else threading.Event().wait()
full = iter(jd.Dataset.range(99).map(lambda x: x * 2).repeat().batch(4))
next(full)
for batch in jd.Dataset.range(9).map(slow, host=True).batch(2):
    print("ready", flush=True)
    assert {ending!r} != "error"
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            if ending == "interrupt":
                process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == (1 if ending == "error" else -signal.SIGINT)
    assert errors.count("Traceback") == 1


def test_stats_say_where_the_time_went(programs):
    def slow(x):
        time.sleep(0.01)
        return x

    ds = D.from_source(list(range(8))).map(slow, host=True).map(lambda x: -x).batch(2)
    it = iter(ds)
    assert not any(it.stats().values())
    list(it)
    stats = it.stats()
    assert (stats["delivered"], stats["queued"], stats["ready"], stats["compiles"]) == (4, 0, 0, 1)
    assert stats["host_map_seconds"] >= 0.08
    assert all(
        stats[f"{name}_seconds"] for name in ["wait", "read", "transfer", "device", "compile"]
    )
    list(it := iter(ds))
    assert it.stats()["compiles"] == 0


def large(index):
    return np.zeros(1000, np.uint8)


@pytest.mark.parametrize(
    "ds",
    [
        D.range(999).map(large, host=True),
        D.range(999).map(large, host=True).map(lambda x: x.sum()),
        D.from_source([large(0)] * 999).map(len, host=True),
        D.range(999).filter(lambda x: True, host=True).map(large, host=True),
    ],
)
def test_read_ahead_is_bounded_in_bytes(ds, monkeypatch):
    monkeypatch.setattr("jaxdata._threads.concurrency._MOST_BYTES_AHEAD", 10 * 4000)
    with iter(ds.batch(4).prefetch(100)) as it:
        next(it)
        until(lambda: it.stats()["ready"] >= 9)
        assert it.stats()["queued"] <= 11


@pytest.fixture
def _cramped(monkeypatch):
    put = sharding.put

    def cramped(array, where):
        if len(array) == 101:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return put(array, where)

    monkeypatch.setattr(sharding, "put", cramped)


def summed(ds):
    return int(sum(batch.sum() for batch in ds))


def scanned(ds):
    return int(jd.scan(lambda total, batch: (total + batch.sum(), None), 0, ds)[0])


@pytest.mark.usefixtures("_cramped")
@pytest.mark.parametrize("total", [summed, scanned])
def test_data_that_does_not_fit_falls_back_with_one_warning_unless_forced(total):
    ds = D.from_tensor_slices(np.arange(101)).shuffle(seed=0).batch(10)
    with pytest.raises(MemoryError, match="Leave out resident=True"):
        total(ds.prefetch_to_device(resident=True))
    with pytest.warns(UserWarning, match="does not fit") as warned:
        assert total(ds) == 5050
    assert len(warned) == 1
    assert total(ds) == 5050


@pytest.mark.slow
def test_a_program_waits_for_threads_that_are_freeing_their_locals():
    """Python aborts if it ends while one of them is within a decoder's native code."""
    program = """
import threading, time, jaxdata as jd
local, freeing = threading.local(), threading.Event()
class Decoder:
    def __del__(self):
        freeing.set()
        time.sleep(0.3)
        print("freed", flush=True)
def decode(x):
    local.decoder = Decoder()
    return x
list(jd.Dataset.range(1).map(decode, host=True).as_numpy_iterator())
freeing.wait(30)
time.sleep(0.05)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "freed\n")
