import pickle

import numpy as np
import pytest
import tensorflow_datasets as tfds
import tfds_builders as toys

import jaxdata as jd
from jaxdata._threads import machine, progress
from jaxdata.io._decoder import Decoder

FORMATS = ["tfrecord", "array_record", "parquet"]


def indices(ds):
    """The `index` of each example, once its other fields are seen to belong to it."""
    found = []
    for batch in jd.as_numpy(ds.batch(16)):
        found += batch["index"].tolist()
        wanted = [toys.pixels(index, (6, 5, 3)) for index in batch["index"].tolist()]
        np.testing.assert_array_equal(batch["image"], wanted)
        np.testing.assert_array_equal(batch["label"], batch["index"] % 3)
    return found


@pytest.fixture(scope="module")
def stored_order(toy_dirs):
    source = tfds.builder("toy", data_dir=toy_dirs["array_record"]).as_data_source("train")
    return [source[position]["index"] for position in range(len(source))]


@pytest.fixture
def decoded(monkeypatch):
    """Gains an item for each image that is decoded."""
    seen, decode = [], Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda *a, **k: (seen.extend(a[1]), decode(*a, **k))[1])
    return seen


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("file_format", FORMATS)
def test_random_access_across_shards(toy_dirs, stored_order, file_format, fits, monkeypatch):
    if not fits:
        monkeypatch.setattr(machine, "host_budget", lambda: 0)
    train, tail = jd.load("toy", ["train", "train[80%:]"], data_dir=toy_dirs[file_format])
    chosen = np.random.default_rng(0).integers(0, 103, 150)
    assert indices(train.select(chosen)) == [stored_order[position] for position in chosen]
    assert indices(tail) == stored_order[82:]
    assert sorted(indices(train.shuffle(seed=0))) == list(range(103))
    assert train.class_names == toys.SHAPES


def test_a_split_that_fits_is_decoded_once(toy_dirs, decoded):
    ds = jd.load("toy", "train", data_dir=toy_dirs["tfrecord"]).shuffle(seed=0).batch(10)
    for _ in range(3):
        assert sum(len(batch["label"]) for batch in ds) == 103
    assert len(decoded) == 103


def test_a_split_that_does_not_fit_is_not_kept(toy_dirs, decoded, monkeypatch):
    monkeypatch.setattr(machine, "host_budget", lambda: 1000)
    ds = jd.load("toy", "train", data_dir=toy_dirs["tfrecord"])
    assert indices(ds) == indices(ds)
    assert len(decoded) >= 2 * 103


@pytest.mark.parametrize("room", [1000, 10**8])
def test_explain_says_whether_records_stay(toy_dirs, decoded, monkeypatch, room):
    monkeypatch.setattr(machine, "host_budget", lambda: room)
    ds = jd.load("toy", "train", data_dir=toy_dirs["tfrecord"]).map(lambda e: e, host=True)
    said = "stays in host memory" in ds.explain()
    indices(ds)
    decoded.clear()
    indices(ds)
    assert said == (not decoded) == (room > 1000)


def test_loading_and_looking_decode_next_to_nothing(toy_dirs, decoded):
    ds = jd.load("toy", "train", data_dir=toy_dirs["tfrecord"])
    assert (len(ds), ds.element_spec["image"].shape, decoded) == (103, (6, 5, 3), [])
    assert ds[5]["image"].shape == (6, 5, 3)
    assert len(decoded) == 1


def test_writing_to_a_batch_leaves_the_next_epoch_alone(toy_dirs):
    ds = jd.load("toy", "test", data_dir=toy_dirs["tfrecord"])
    for batch in jd.as_numpy(ds.batch(20)):
        batch["image"][:] = 0
    assert len(indices(ds)) == 20


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_source_can_be_sent_to_another_process(toy_dirs, stored_order, file_format):
    ds = jd.load("toy", "train", data_dir=toy_dirs[file_format])
    assert indices(ds) == stored_order
    sent = pickle.dumps(ds)
    assert len(sent) < 103 * 6 * 5 * 3  # What it has decoded stays behind.
    assert indices(pickle.loads(sent)) == stored_order


def test_one_field_is_read_without_decoding_any_image(toy_dirs, stored_order, decoded):
    ds = jd.load("toy", "train", data_dir=toy_dirs["tfrecord"])
    labels = np.concatenate(list(jd.as_numpy(ds.batch(50)["label"])))
    assert labels.tolist() == list(jd.as_numpy(ds["label"])) == [i % 3 for i in stored_order]
    assert not decoded
    assert indices(ds) == stored_order
    assert len(decoded) == 103


def test_only_long_reading_shows_a_bar(toy_dirs, capsys, monkeypatch):
    jd.load("toy", "train", batch_size=-1, data_dir=toy_dirs["tfrecord"])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    jd.load("toy", "train", batch_size=-1, data_dir=toy_dirs["tfrecord"])
    out, err = capsys.readouterr()
    assert not out
    assert "load('toy', 'train')" in err


@pytest.mark.parametrize("file_format", FORMATS)
def test_lanes_deal_a_split_and_decode_below_the_shuffle(toy_dirs, file_format):
    ds = jd.load("toy", "train", data_dir=toy_dirs[file_format]).shuffle(8, seed=0)
    ds = ds.batch(12, pad_remainder=True, lanes=6)
    seen = {
        int(batch["index"][row]): batch["image"][row]
        for batch in ds.as_numpy_iterator()
        for row in np.flatnonzero(batch["valid"])
    }
    np.testing.assert_equal(seen, {n: toys.pixels(n, (6, 5, 3)) for n in range(103)})
    assert ds.class_names == list(toys.SHAPES)
