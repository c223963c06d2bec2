"""Asking for one field reads that field alone, and what is held is held once."""

import io
import json
import pickle

import numpy as np
import pytest
import reader_files as files
from PIL import Image
from reader_files import lists, save, source

import jaxdata as jd
from jaxdata._sources.formats import example, fixed


def spy(monkeypatch, owner, name, note):
    """Lists what `note` makes of each call's result and arguments."""
    calls, real = [], getattr(owner, name)

    def noted(*args, **kwargs):
        calls.append(note(result := real(*args, **kwargs), *args))
        return result

    monkeypatch.setattr(owner, name, noted)
    return calls


def png(grey):
    Image.new("L", (2, 2), grey).save(stream := io.BytesIO(), "png")
    return stream.getvalue()


def cifar(folder):
    return jd.read_cifar(save(folder / "data_batch_1.bin", files.cifar(6)[2]))


def idx(folder):
    images, labels = np.arange(24, dtype="u1").reshape(6, 2, 2), np.arange(6, dtype="u1")
    return jd.read_idx([save(folder / n, files.idx(a)) for n, a in [("i", images), ("l", labels)]])


def tfrecords(folder, skip_bad=False):
    records = [files.example(image=png(n), label=n) for n in range(6)] + [b"junk"] * skip_bad
    return jd.read_tfrecords(save(folder / "a", files.tfrecords(records)), skip_bad=skip_bad)


def skipping(folder):
    with pytest.warns(UserWarning, match="skipped 1 "):
        return tfrecords(folder, skip_bad=True)


def csv(folder):
    return jd.read_csv(save(folder / "a.csv", "image,label\n" + "cat,1\ndog,2\n" * 3))


def parquet(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"image": list("abcdef"), "label": range(6)}), folder / "a.parquet")
    return jd.read_parquet(folder / "a.parquet")


def json_lines(folder):
    lines = "".join(json.dumps({"image": "x", "label": n}) + "\n" for n in range(6))
    return jd.read_json_lines(save(folder / "a.jsonl", lines))


def image_folder(folder):
    for n in range(6):
        save(folder / "ab"[n % 2] / f"{n}.png", png(n))
    return jd.read_image_folder(folder)


def arrays(_):
    return jd.Dataset.from_tensor_slices({"image": np.ones((6, 2)), "label": np.arange(6)})


def hugging_face(_):
    datasets = pytest.importorskip("datasets")
    table = {"image": [{"bytes": png(n), "path": None} for n in range(6)], "label": range(6)}
    table = datasets.Dataset.from_dict(table).cast_column("image", datasets.Image())
    return jd.Dataset.from_source(table)


def encoded(folder):
    return csv(folder).encode({"image": ["dog"], "label": [2, 1]})


def sample(_):
    return jd.load("fashion_mnist_sample", "test[:6]")


READERS = [cifar, idx, tfrecords, skipping, csv, parquet, json_lines, image_folder]
READERS += [arrays, hugging_face, encoded, sample]


@pytest.mark.slow(keep=12)
@pytest.mark.parametrize("field", ["image", "label"])
@pytest.mark.parametrize("reader", READERS)
def test_every_reader_gives_one_field_alone(reader, field, tmp_path):
    ds = reader(tmp_path)
    assert lists(ds.shuffle(seed=0)[field]) == [e[field] for e in lists(ds.shuffle(seed=0))]
    for narrow in (source(ds).only(field), pickle.loads(pickle.dumps(source(ds).only(field)))):
        assert list(narrow.read(np.array([4, 1]))) == [field]
        assert list(narrow.spec() or [field]) == [field]
    with pytest.raises((KeyError, ValueError), match="labl"):
        ds["labl"][0]


@pytest.mark.parametrize("reader", READERS)
def test_one_field_is_still_the_same_examples(reader, tmp_path):
    ds = reader(tmp_path)
    with pytest.raises(ValueError, match="reads one source twice"):
        ds["label"].concatenate(ds["label"]).split(0.5, 0.5, seed=0)
    assert len(jd.Dataset.zip(ds["image"], ds["label"]).split(0.5, 0.5, seed=0)[0]) == 3


@pytest.mark.parametrize("reader", [cifar, idx])
def test_labels_cost_no_pixels_even_when_resident(reader, tmp_path, monkeypatch):
    ds = reader(tmp_path)
    sizes = spy(monkeypatch, fixed.FixedFile, "read", lambda rows, *_: rows.shape[1])
    labels = ds["label"].batch(3).prefetch_to_device()
    assert len(list(labels)) == 2
    assert "resident on the device (48 bytes" in labels.explain()
    assert set(sizes) == {1}


def test_other_features_are_not_parsed(tmp_path, monkeypatch):
    ds = tfrecords(tmp_path)
    keys = spy(monkeypatch, example.Examples, "values", lambda _, __, key: key)
    assert lists(ds["label"]) == list(range(6))
    assert set(keys) == {"label"}


@pytest.mark.parametrize("reader", [image_folder, hugging_face])
def test_labels_cost_no_decoding(reader, tmp_path, monkeypatch):
    ds = reader(tmp_path)
    opened = spy(monkeypatch, Image.Image, "__init__", lambda *_: None)
    assert len(lists(ds["label"])) == 6
    assert not opened
    assert len(lists(ds["image"])) == 6
    assert opened


def test_a_field_is_loaded_once_however_often_it_is_asked_for(tmp_path, monkeypatch):
    ds = cifar(tmp_path)
    counts = spy(monkeypatch, fixed.FixedFile, "read", lambda rows, *_: len(rows))
    for _ in range(2):
        assert len(list(ds["image"].batch(3).prefetch_to_device())) == 2
    assert counts == [6]


@pytest.mark.parametrize("first", ["all", "one"])
def test_a_field_is_held_once(first, tmp_path):
    wide = source(cifar(tmp_path))
    sources = [wide, wide.only("image")][:: 1 if first == "all" else -1]
    assert sources[0].columns()["image"] is sources[1].columns()["image"]
    assert wide.columns()["label"].tolist() == files.cifar(6)[1].tolist()
