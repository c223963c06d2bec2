"""Users' functions take turns, decoders use every core, and nothing that blocks hangs the rest."""

import concurrent.futures
import contextlib
import queue
import sys
import threading
import time

import numpy as np
import pytest
from recipes import values

import jaxdata as jd
from jaxdata._adapters import arrays
from jaxdata._iterator.fetch import Fetcher
from jaxdata._threads import concurrency, machine, pool, user_lock
from jaxdata._verbs.route import Rows
from jaxdata.io import _open

D = jd.Dataset
FILE = b"P5 2 2 255 " + bytes(4)


class Overlap:
    """Counts the threads that are inside it. With `until`, each waits for that many."""

    def __init__(self, until=0, seconds=0.001):
        self.now = self.most = 0
        self._until, self._seconds, self._change = until, seconds, threading.Condition()

    def __call__(self, x=None):
        with self._change:
            self.now += 1
            self.most = max(self.most, self.now)
            self._change.notify_all()
            self._change.wait_for(lambda: self.most >= self._until, 0.3)
        time.sleep(self._seconds)
        with self._change:
            self.now -= 1
        return x

    def __len__(self):
        return 40

    __getitem__ = __call__


def within(seconds, fn):
    """Fails where `fn` would hang."""
    future = concurrent.futures.Future()
    threading.Thread(target=lambda: future.set_result(fn()), daemon=True).start()
    return future.result(seconds)


USES = {
    "map": lambda f: D.range(40).map(f, host=True).batch(8).unbatch(),
    "loop": lambda f: D.range(40).map(f, 1, host=True),
    "two maps": lambda f: D.range(40).map(f, host=True).map(f, host=True),
    "random_map": lambda f: D.range(40).random_map(lambda _, x: f(x), host=True, seed=0),
    "filter": lambda f: D.range(40).filter(lambda x: f(True), host=True),
    "generator": lambda f: D.from_generator(lambda: map(f, range(40))),
    "source": lambda f: D.from_source(f),
    "interleave": lambda f: D.range(40).interleave(lambda x: D.from_tensors(f(x)), 4),
    "inner map": lambda f: D.range(4).interleave(
        lambda x: D.range(10 * x, 10 * x + 10).map(f, host=True), 4, 10
    ),
    "decoding": lambda f: D.range(40).map(
        lambda x: f(x) + f(int(jd.io.decode_image(FILE).sum())), host=True
    ),
}


@pytest.mark.parametrize("use", USES)
def test_no_two_calls_overlap_within_or_between_pipelines(use):
    shared = Overlap()
    one, other = jd.as_numpy(USES[use](shared)), jd.as_numpy(USES["map"](shared))
    assert list(zip(one, other, strict=True)) == [(n, n) for n in range(40)]
    assert shared.most == 1


@pytest.mark.parametrize("calls", [None, 1])
def test_a_function_that_decodes_nothing_is_called_in_order(calls):
    seen = []
    pause = Overlap(seconds=1e-4)
    values(D.range(500).map(lambda x: seen.append(int(pause(x))) or x, calls, host=True).batch(50))
    assert seen == list(range(500))


@pytest.mark.parametrize(("calls", "least"), [(4, 4), (jd.AUTOTUNE, 2)])
def test_threads_come_when_asked_for(calls, least):
    overlap = Overlap(least)
    assert values(D.range(16).map(overlap, calls, host=True).batch(16)) == [list(range(16))]
    assert least <= overlap.most <= (calls if calls > 0 else 16)


@pytest.fixture
def photos(tmp_path):
    for n in range(64):
        (tmp_path / "ab"[n % 2]).mkdir(exist_ok=True)
        (tmp_path / "ab"[n % 2] / f"{n}.ppm").write_bytes(b"P5 2 2 255 " + bytes([n] * 4))
    return tmp_path


def decoding(photos, route):
    if route == "reader":
        return jd.read_image_folder(photos, size=(2, 2)).repeat()
    paths = D.list_files(str(photos / "*/*"), shuffle=False).repeat()
    paths = paths.filter(lambda _: True, host=True) if route == "stream" else paths
    return paths.map(lambda path: {"image": jd.io.decode_image(path, (2, 2))}, host=True)


def watch_decoder(monkeypatch, overlap):
    open_image = _open.open_image
    monkeypatch.setattr(_open, "open_image", lambda *x: overlap(open_image(*x)))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("route", ["reader", "map", "stream"])
@pytest.mark.parametrize("size", [32, 256, 1024])
def test_a_large_host_decodes_on_most_of_its_cores(photos, monkeypatch, route, size):
    ds = decoding(photos, route).batch(size).take(max(1024 // size, 2))
    expected = values(ds)
    monkeypatch.setattr(machine, "cores", lambda: 96)
    watch_decoder(monkeypatch, overlap := Overlap(64, 0.005))
    assert values(ds) == expected
    assert overlap.most >= 64


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("route", ["reader", "map"])
@pytest.mark.parametrize("size", [None, 4, 64])
def test_slow_storage_gets_many_reads_on_a_small_host(photos, monkeypatch, route, size):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    watch_decoder(monkeypatch, overlap := Overlap(32))
    ds = decoding(photos, route).take(512)
    values(ds.batch(size) if size else ds)
    assert overlap.most >= 32


def test_an_array_mapped_from_slow_storage_gets_many_reads(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(machine, "host_budget", lambda: 0)
    overlap, read = Overlap(32), arrays.Arrays.read
    monkeypatch.setattr(arrays.Arrays, "read", lambda *x: overlap(read(*x)))
    ds = D.from_tensor_slices(np.arange(2048)).map(int, host=True).batch(64)
    assert sum(map(sum, values(ds))) == sum(range(2048))
    assert overlap.most >= 32


@pytest.mark.parametrize(("wait", "least", "most"), [(0, 1, 1), (0.1, 32, 97)])
def test_threads_that_queue_for_the_gil_are_told_from_ones_that_wait(
    monkeypatch, wait, least, most
):
    """A model of a read that holds the GIL for 400 microseconds, and 10 more for each record."""
    monkeypatch.setattr(machine, "cores", lambda: 96)
    width = concurrency.Width(1, 97)
    for _ in range(100):
        records = 64 // width.pieces(64)
        own = 400e-6 + 10e-6 * records
        wall = max(own + wait * records, own * width())
        monkeypatch.setattr(concurrency, "clocks", lambda spent=(wall, own, wall): spent)
        width.saw((0, 0, 0), records)
    assert least <= width() <= most
    assert width.requests(64) * width.pieces(64) >= width()


def test_a_pause_is_not_taken_for_slow_storage(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(concurrency, "clocks", lambda: (0.0, 0.0, 0.0))
    width = concurrency.Width(1, 32)
    waiting, decoding = (-1.0, -0.01, -0.03), (-0.03, -0.02, -0.06)
    for start in [*[waiting] * 3, decoding, *[waiting] * 3]:
        width.saw(start, 8)
        assert width() == 3
    width.saw(waiting, 8)
    assert width() == 32
    for _ in range(30):
        width.saw(decoding, 8)
    assert width() == 3


def test_a_plain_loop_decodes_one_at_a_time(monkeypatch):
    watch_decoder(monkeypatch, overlap := Overlap())
    values(D.range(40).map(lambda _: jd.io.decode_image(FILE), 1, host=True).batch(20))
    assert overlap.most == 1


def test_the_first_error_of_a_batch_is_the_one_raised(photos):
    for name in ("a/10.ppm", "b/9.ppm"):
        (photos / name).write_bytes(b"P5 2 2 255 ")
    with pytest.raises(ValueError, match=r"a/10\.ppm"):
        values(jd.read_image_folder(photos, size=(2, 2)).batch(64))


@pytest.mark.parametrize("dropped", [False, True])
@pytest.mark.parametrize("use", ["map", "generator", "source", "interleave"])
def test_a_function_that_blocks_hangs_no_other_pipeline(monkeypatch, use, dropped):
    monkeypatch.setattr(user_lock, "_PATIENCE_SECONDS", 0.1)
    stuck, free = threading.Event(), threading.Event()

    class Blocking(Overlap):
        def __call__(self, x):
            if x == 20:
                stuck.set()
                free.wait()
            return x

        __getitem__ = __call__

    iterator = iter(jd.as_numpy(USES[use](Blocking())))

    def consume():
        with contextlib.suppress(ValueError):  # It is closed.
            list(iterator)

    threading.Thread(target=consume, daemon=True).start()
    try:
        assert stuck.wait(30)
        if dropped:
            iterator.close()
        assert within(30, lambda: values(USES["map"](int))) == list(range(40))
    finally:
        free.set()


def test_a_long_call_that_computes_is_not_passed_by(monkeypatch):
    monkeypatch.setattr(user_lock, "_PATIENCE_SECONDS", 0.6)
    monkeypatch.setattr(user_lock, "_BUSY_SHARE", 0)  # A busy machine gives it little CPU.
    inside = threading.Event()

    def compute(x):
        inside.set()
        end = time.monotonic() + 1
        while time.monotonic() < end:
            pass
        inside.clear()
        return x

    threading.Thread(target=values, args=[D.range(1).map(compute, host=True)]).start()
    assert inside.wait(30)
    assert values(D.range(1).map(lambda _: inside.is_set(), host=True)) == [False]


def test_a_slow_function_leaves_other_pipelines_their_share(monkeypatch):
    monkeypatch.setattr(user_lock, "_PATIENCE_SECONDS", 1000)
    monkeypatch.setattr(user_lock, "_QUIET_SHARE", 1)  # A busy machine leaves long gaps.
    calls = []

    def slow():
        while True:
            calls.append(time.sleep(0.1))
            yield 0

    with iter(jd.as_numpy(D.from_generator(slow))) as beside:
        next(beside)
        seen = values(D.range(100).map(lambda _: len(calls), host=True))
    assert len(set(seen)) < 50  # Strict turns would put a slow call between any two of these.


def test_a_generator_may_wait_for_the_consumer():
    requests = queue.Queue()
    requests.put(0)
    ds = D.from_generator(lambda: iter(requests.get, None)).map(lambda x: x + 1, host=True)

    def consume():
        for x in jd.as_numpy(ds):
            requests.put(int(x) if x < 100 else None)
        return x

    assert within(60, consume) == 100


@pytest.mark.parametrize(
    "total",
    [
        lambda inner: sum(values(inner)),
        lambda inner: sum(int(inner[i]) for i in range(5)),
        lambda inner: sum(values(inner.cache())),
        lambda inner: 2 * len(inner.filter(lambda _: True, host=True).cache()),
    ],
)
def test_waiting_on_an_inner_dataset_lets_its_functions_run(monkeypatch, total):
    monkeypatch.setattr(user_lock, "_PATIENCE_SECONDS", 1000)
    outer = D.range(3).map(lambda x: x + total(D.range(5).map(int, host=True)), host=True)
    assert within(60, lambda: values(outer)) == [10, 11, 12]


def test_a_map_that_draws_from_an_iterator_gets_its_elements_in_order():
    inner = iter(jd.as_numpy(D.range(200).map(Overlap(), host=True)))
    outer = D.range(200).map(lambda x: next(inner) - x, host=True).batch(20)
    assert within(60, lambda: values(outer)) == [[0] * 20] * 10


@pytest.mark.parametrize("guard", [threading.Lock, lambda: threading.Semaphore(3)])
def test_a_function_may_decode_under_a_lock_of_its_own(monkeypatch, guard):
    monkeypatch.setattr(user_lock, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(user_lock, "_OWN_PATIENCE_SECONDS", 0.05)
    watch_decoder(monkeypatch, Overlap(seconds=0.005))
    lock = guard()

    def decode(x):
        with lock:
            return x + int(jd.io.decode_image(FILE).sum())

    ds = D.range(64).map(decode, host=True).batch(64)
    assert within(60, lambda: values(ds)) == [list(range(64))]


def test_an_error_leaves_the_lock_free(monkeypatch):
    monkeypatch.setattr(user_lock, "_PATIENCE_SECONDS", 1000)
    for fails in (lambda x: 1 // 0, lambda x: jd.io.decode_image(np.bytes_(b"none").item())):
        with pytest.raises((ZeroDivisionError, ValueError)):
            values(D.range(3).map(fails, host=True))
        assert within(30, lambda: values(D.range(2).map(int, host=True))) == [0, 1]


def test_a_host_map_that_is_stopped_halfway_gives_no_rows():
    fetcher = Fetcher.inline()

    def closing(x):
        fetcher.pool.closed = True  # As `close` does before it cancels the futures.
        return np.full(1024, x)

    stage = D.range(4).map(closing, host=True)._stage
    with pytest.raises(concurrent.futures.CancelledError):
        fetcher.submit(stage, Rows.at(np.arange(4)), 0).result()


def test_pools_are_closed_at_exit_while_threads_make_more(monkeypatch):
    monkeypatch.setattr(pool, "_POOLS", type(pool._POOLS)())
    pools = [pool.Pool(0, pool.Settings.current()) for _ in range(3)]
    first, profile = list(pools), sys.getprofile()
    sys.setprofile(lambda *_: pools.append(pool.Pool(0, pool.Settings.current())))
    try:
        pool._shut_down_all()
    finally:
        sys.setprofile(profile)
    assert all(each.closed for each in first)
