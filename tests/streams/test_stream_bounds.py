import threading
import time

import numpy as np
import pytest

import jaxdata as jd
from jaxdata import Dataset


@pytest.mark.filterwarnings("ignore:ignore_errors")
def test_an_endless_stream_that_stops_working_is_an_error():
    ds = Dataset.range(3).repeat().enumerate().map(lambda i, x: [x][i], host=True).ignore_errors()
    with pytest.raises(RuntimeError, match="in a row"):
        list(jd.as_numpy(ds))


@pytest.mark.filterwarnings("ignore:ignore_errors")
def test_errors_between_elements_that_are_read_ahead_are_not_in_a_row():
    far_ahead = threading.Event()

    def two_in_three_bad():
        try:
            for i in range(1800):
                yield "bad" if i % 3 else i
        finally:
            far_ahead.set()

    def held_up(x):
        assert far_ahead.wait(30)
        return x

    ds = Dataset.from_generator(two_in_three_bad, output_signature=np.zeros((), np.int64))
    ds = ds.repeat().map(held_up, 2, host=True).ignore_errors().take(600)
    assert list(ds.as_numpy_iterator()) == list(range(0, 1800, 3))


@pytest.mark.filterwarnings("ignore:ignore_errors")
def test_sound_elements_read_ahead_do_not_hide_a_later_map_that_always_fails():
    ds = Dataset.from_generator(lambda: [0, "bad"] * 50).repeat()
    with pytest.raises(RuntimeError, match="All 1000 elements"):
        next(ds.map(lambda x: [][x], host=True).ignore_errors().as_numpy_iterator())


def _odd_ones_fail(x):
    return [x][x % 2]


@pytest.mark.filterwarnings("ignore:ignore_errors")
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.slow
def test_errors_while_a_buffer_fills_are_not_in_a_row(inner):
    def shuffled(_=None):
        ds = Dataset.from_tensors(np.arange(2400)).unbatch().repeat()
        return ds.map(_odd_ones_fail, host=True).shuffle(1100, seed=0)

    ds = Dataset.range(1).repeat().flat_map(shuffled) if inner else shuffled()
    assert next(ds.ignore_errors().as_numpy_iterator()) % 2 == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:ignore_errors")
def test_errors_in_a_row_are_counted_across_inner_datasets():
    def failing(_):
        return Dataset.from_tensors(np.ones(10, int)).unbatch().map(_odd_ones_fail, host=True)

    ds = Dataset.range(10**9).repeat().flat_map(failing).ignore_errors()
    with pytest.raises(RuntimeError, match="All 1000 elements"):
        next(ds.as_numpy_iterator())


@pytest.mark.parametrize("shuffled", [False, True])
def test_large_results_are_not_made_far_ahead(shuffled):
    made = []
    ds = Dataset.from_tensors(np.arange(20_000)).unbatch()
    ds = ds.map(lambda x: made.append(x) or np.zeros(1 << 19, np.uint8), host=True)
    with (ds.shuffle(4).batch(2) if shuffled else ds).as_numpy_iterator() as iterator:
        for _ in range(20):
            next(iterator)
        time.sleep(0.3)
    assert len(made) < 300


def test_a_stray_json_line_is_no_example(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1}\nnull\n{"a": 2}\n')
    with pytest.raises(ValueError, match="line 2"):
        list(jd.read_json_lines(tmp_path / "a.jsonl"))
