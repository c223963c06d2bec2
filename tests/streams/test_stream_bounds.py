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
