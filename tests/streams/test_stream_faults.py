"""What must not go wrong in streams: lost rows, shared buffers, hangs, leaks and bad resumes."""

import gc
import itertools
import json
import pathlib
import subprocess
import sys
import threading
import time
import tracemalloc

import jax
import numpy as np
import pytest

import jaxdata as jd

D = jd.Dataset


def counted(count):
    return D.from_generator(lambda: range(count))


def values(elements):
    return [jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), e) for e in elements]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def fails_at_three(x):
    if x == 3:
        raise IndexError("no such item")
    return x


def test_a_padded_stream_has_one_shape_and_one_compile_on_eight_devices(programs):
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    ds = counted(10_000).map(lambda x: x + 1).batch(128, pad_remainder=True)
    iterator = iter(ds.prefetch_to_device(mesh))
    batches = list(iterator)
    assert [x.shape for x, _ in batches] == [(128,)] * 79
    assert (int(batches[-1][1].sum()), iterator.stats()["compiles"]) == (16, 1)
    assert batches[0][0].addressable_shards[0].data.shape == (16,)
    assert np.concatenate([np.asarray(x)[np.asarray(v)] for x, v in batches]).tolist() == [
        *range(1, 10_001)
    ]


def test_a_last_batch_that_devices_cannot_divide_names_the_fix():
    ds = counted(9).batch(8).prefetch_to_device(jax.sharding.Mesh(jax.devices(), "data"))
    with pytest.raises(ValueError, match=r"(?s)drop_remainder.*pad_remainder"):
        list(ds)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_batches_do_not_depend_on_threads(threads):
    ds = counted(34).map(lambda x: x, threads, host=True).batch(16)
    assert values(ds) == [[*range(16)], [*range(16, 32)], [32, 33]]


def test_random_maps_draw_the_same_keys_as_for_indexed_data():
    def keys(ds):
        return values(ds.repeat(2).random_map(lambda k, _: jax.random.key_data(k), seed=0).batch(8))

    assert keys(counted(12)) == keys(D.range(12))


@pytest.mark.parametrize(
    ("ds", "message"),
    [
        (counted(5).batch(8, drop_remainder=True).repeat(), r"batch\(8.*5 elements"),
        (counted(0).repeat(), "never give an element"),
        (D.range(5).filter(lambda x: x < 0).repeat(), "never give an element"),
        (D.range(5).repeat().filter(lambda x: x < 0), "keeps nothing"),
        (counted(0).repeat().pack(3), "never give an element"),
        (D.from_tensor_slices([[], []]).repeat().pack(3), "keeps nothing"),
        (D.from_tensor_slices([[], []]).repeat().unbatch(), "keeps nothing"),
        (D.range(2).repeat().flat_map(lambda _: D.range(0)), "keeps nothing"),
    ],
    ids=range(8),
)
def test_an_endless_nothing_is_an_error(ds, message):
    with pytest.raises(ValueError, match=message):
        next(iter(ds))


def test_an_endless_stream_of_which_nothing_is_kept_warns(monkeypatch):
    monkeypatch.setattr("jaxdata._verbs.blocks._SUSPICIOUS_ROWS", 5)
    with pytest.raises(UserWarning, match="has kept nothing"):
        next(iter(counted(2).repeat().filter(lambda _: False, host=True)))


def test_a_repetition_that_is_empty_by_chance_is_no_error():
    ds = D.range(1).random_map(lambda rng, _: rng.random(), seed=0, host=True)
    assert len(list(ds.filter(lambda x: x < 0.5, host=True).repeat().take(20))) == 20


@pytest.mark.parametrize("source", [counted(9), D.range(9).filter(lambda x: x >= 0)], ids=range(2))
@pytest.mark.parametrize("numpy", [False, True])
def test_the_elements_before_an_error_arrive(source, numpy):
    ds = source.map(fails_at_three, host=True).filter(lambda x: True, host=True).prefetch(8)
    iterator = ds.as_numpy_iterator() if numpy else iter(ds)
    assert values(itertools.islice(iterator, 3)) == [0, 1, 2]
    for _ in range(2):
        with pytest.raises(IndexError, match="position 3"):
            next(iterator)


def test_stop_iteration_in_a_function_does_not_end_the_epoch():
    def stop(_):
        raise StopIteration

    for ds in (
        counted(3).map(stop, host=True),
        D.range(3).filter(stop, host=True),
        D.range(3).flat_map(stop),
    ):
        with pytest.raises(RuntimeError):
            list(ds)


def test_ignore_errors_warns_and_counts():
    iterator = iter(counted(6).map(fails_at_three, host=True).ignore_errors().batch(9))
    with pytest.warns(UserWarning, match="no such item.*position 3"):
        assert values(iterator) == [[0, 1, 2, 4, 5]]
    assert iterator.stats()["ignored_errors"] == 1


@pytest.mark.filterwarnings("ignore:ignore_errors")
def test_ignore_errors_keeps_zipped_parts_in_step_or_refuses():
    failing = counted(6).map(fails_at_three, host=True)
    pairs = [(i, i) for i in (0, 1, 2, 4, 5)]
    assert values(D.zip(failing, D.range(6)).ignore_errors()) == pairs
    assert (
        values(D.zip(counted(6), D.range(6).map(fails_at_three, host=True)).ignore_errors())
        == pairs
    )
    with pytest.raises(IndexError, match="out of step"):
        list(D.zip(failing.repeat(1), D.range(6)).ignore_errors())


@pytest.mark.filterwarnings("ignore:ignore_errors")
def test_ignore_errors_does_not_hide_a_function_that_always_fails():
    with pytest.raises(RuntimeError, match=r"All 4 elements.*nothing"):
        list(D.range(4).map(lambda x: x.nothing, host=True).ignore_errors())


def test_a_generator_may_reuse_its_buffer():
    def generate():
        buffer = np.zeros(4096, np.float32)
        for number in range(20):
            buffer[:] = number
            yield buffer

    kept = list(D.from_generator(generate))
    assert [(float(x.min()), float(x.max())) for x in kept] == [(i, i) for i in range(20)]


def test_timestamps_are_intact_or_an_error():
    ds = D.from_generator(lambda: [{"time": 1_700_000_000_000, "x": 1}] * 2)
    ds = ds.filter(lambda row: row["x"] > 0).shuffle(2).batch(2)
    assert values(ds.as_numpy_iterator())[0]["time"] == [1_700_000_000_000] * 2
    with pytest.raises((OverflowError, ValueError), match="'time'"):
        list(ds)


@pytest.mark.parametrize(
    "middle",
    [
        lambda ds: ds,
        lambda ds: ds.map(lambda x: x, host=True).filter(lambda x: x >= 0),
        lambda ds: D.range(1).flat_map(lambda _: ds),
        lambda ds: D.sample_from_datasets([ds, ds], [1, 0]),
    ],
    ids=range(4),
)
def test_a_ready_batch_does_not_wait_for_a_blocked_generator(middle):
    release = threading.Event()

    def generate():
        yield from (0, 1)
        assert release.wait(30)

    try:
        assert values([next(iter(middle(D.from_generator(generate)).batch(2)))]) == [[0, 1]]
    finally:
        release.set()


def test_dropped_iterators_leave_no_thread_and_no_open_generator():
    opened = []

    def generate():
        opened.append(None)
        try:
            yield from itertools.count()
        finally:
            opened.pop()

    before = set(threading.enumerate())
    inner = D.from_generator(generate)
    ds = D.range(2).interleave(lambda _: inner).filter(lambda x: True, host=True).batch(2)
    for _ in range(20):
        next(ds.as_numpy_iterator())
    gc.collect()
    eventually(lambda: not opened and set(threading.enumerate()) <= before)


@pytest.mark.slow
def test_an_error_in_the_loop_ends_the_process_while_a_generator_blocks():
    program = """
import threading, jaxdata as jd
def generate():
    yield 1
    threading.Event().wait()
for x in jd.Dataset.from_generator(generate).map(lambda x: x + 1):
    raise KeyboardInterrupt
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=90
    )
    assert done.stderr.count("Traceback") == 1
    assert done.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.slow
def test_a_longer_stream_needs_no_more_memory():
    ds = D.from_generator(lambda: itertools.repeat(np.zeros(1 << 15, np.int32)))
    tracemalloc.start()
    try:
        for _ in ds.take(4000).shuffle(20).pack(1 << 16).as_numpy_iterator():
            pass
        assert tracemalloc.get_traced_memory()[1] < 4000 * (1 << 17) / 4
    finally:
        tracemalloc.stop()


def test_a_state_counts_what_was_delivered():
    ds = counted(100).batch(4).prefetch(8)
    iterator = iter(ds)
    list(itertools.islice(iterator, 3))
    eventually(lambda: iterator.stats()["ready"] >= 8)
    resumed = iter(ds)
    resumed.set_state(iterator.get_state())
    assert next(resumed).tolist() == [12, 13, 14, 15]


def test_a_restart_finishes_its_epoch_and_begins_the_next():
    ds = counted(12).shuffle(1000, seed=0)
    epochs = [values(ds.iterator(epoch)) for epoch in range(5)]
    assert len(set(map(tuple, epochs))) == 5
    stopped = ds.iterator(3)
    list(itertools.islice(stopped, 3))
    resumed = iter(ds)
    resumed.set_state(stopped.get_state())
    assert (values(resumed), values(ds)) == (epochs[3][3:], epochs[4])


def test_a_state_stays_small_and_a_restore_reads_little():
    read = []
    ds = D.range(10**9).map(lambda x: read.append(x) or np.full(x % 9, x), host=True)
    ds = ds.filter(lambda x: len(x) != 2, host=True).shuffle(200, seed=0).pack(50).batch(10)
    with ds.as_numpy_iterator() as iterator:
        list(itertools.islice(iterator, 100))
        state, expected = iterator.get_state(), values(itertools.islice(iterator, 3))
    read.clear()
    with ds.as_numpy_iterator() as resumed:
        resumed.set_state(state)
        assert values(itertools.islice(resumed, 3)) == expected
    assert len(json.dumps(state["stream"])) < 100
    assert min(read) > 8000


def test_a_state_does_not_fit_another_stream():
    iterator = iter(counted(12).shuffle(4, seed=0))
    list(itertools.islice(iterator, 11))
    with pytest.raises(ValueError, match=r"shuffle\(4.*shuffle\(5"):
        iter(counted(12).shuffle(5, seed=0)).set_state(iterator.get_state())
    shorter = iter(counted(6).shuffle(4, seed=0))
    shorter.set_state(iterator.get_state())
    with pytest.raises(ValueError, match="ends before"):
        next(shorter)


def every_kind_of_mark():
    numbers = D.range(1, 40).interleave(lambda n: D.range(n % 5).shuffle(), 3, 2)
    ds = D.sample_from_datasets(
        [numbers.repeat(), counted(9).shuffle(4).concatenate(D.range(4)).repeat()], [2, 1]
    )
    ds = D.zip(ds, D.range(10**6)).map(lambda n, i: np.arange(n) + i, host=True)
    ds = ds.filter(lambda x: len(x) != 3, host=True).ignore_errors()
    return ds.bucket_by_sequence_length(len, [3], [2, 3]).unbatch().pack(5)["tokens"]


def test_a_stored_state_still_resumes():
    stored = json.loads((pathlib.Path(__file__).parent / "stream_state_v1.json").read_text())
    iterator = iter(every_kind_of_mark())
    iterator.set_state(stored["state"])
    assert values(itertools.islice(iterator, len(stored["next"]))) == stored["next"]
