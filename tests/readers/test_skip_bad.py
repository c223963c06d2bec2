"""Any set of damaged records is found and left out, and the others keep their order."""

import numpy as np
import pytest
import reader_files as files
from hypothesis import given, settings
from hypothesis import strategies as st
from reader_files import lists, save, source

import jaxdata as jd

pytestmark = pytest.mark.filterwarnings("ignore:.*as damaged")


@settings(max_examples=25, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=40).filter(any))
def test_exactly_the_damaged_records_go(tmp_path_factory, is_sound):
    records = [files.example(n=n) if sound else b"junk" for n, sound in enumerate(is_sound)]
    path = save(tmp_path_factory.mktemp("records") / "a", files.tfrecords(records))
    sound, bad = np.flatnonzero(is_sound).tolist(), np.flatnonzero(np.logical_not(is_sound))
    ds = jd.read_tfrecords(path, skip_bad=True)
    assert lists(ds["n"]) == sound
    assert [each.where.split()[1] for each in ds.skipped] == list(map(str, bad))
    assert source(ds).locate(len(sound) - 1).startswith(f"record {sound[-1]} of")
    if len(bad):
        with pytest.raises(ValueError, match=f"Cannot read record {bad[0]} of"):
            jd.read_tfrecords(path)
