"""Prepared data that changes under its reader, or is not what it seems."""

import os
from typing import ClassVar

import fsspec
import pytest
import tfds_builders as toys

import jaxdata as jd
from jaxdata._sources.tfds import tensorflow_shim
from jaxdata._sources.tfds.tensorflow_shim import gfile


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record", "parquet"])
def test_a_shard_that_is_written_again_is_not_damage(copy_toy, file_format):
    one, other, *_ = sorted(copy_toy(file_format).glob("*-train.*"), reverse=True)
    ds = jd.load("toy", "train")
    ds[0]
    one.write_bytes(other.read_bytes())
    os.utime(one, (1, 1))
    with pytest.raises(ValueError, match=r"has changed .* Make the Dataset again\.\n"):
        list(jd.as_numpy(ds.ignore_errors()))


class ToyBenchmark(toys.Toy):
    SPLITS: ClassVar = {"train": range(6), "validation": range(6, 9), "test": range(100, 104)}

    def example(self, index):
        return super().example(index) | ({"label": -1} if index >= 100 else {})


def test_load_arrays_passes_over_a_test_split_whose_labels_are_secret():
    _, (_, labels) = jd.load_arrays("toy_benchmark")
    assert sorted(labels) == [0, 1, 2]
    _, (_, labels) = jd.load_arrays("toy_benchmark", ("train", "test"))
    assert labels.tolist() == [-1] * 4


def test_a_builder_is_not_shown_fewer_files_than_there_are(tmp_path, monkeypatch):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"/{tmp_path.name}/a.txt", b"")
    assert gfile.glob(f"memory://{tmp_path.name}/*.txt") == [f"memory://{tmp_path.name}/a.txt"]
    assert gfile.glob(f"memory://{tmp_path.name}/*.png") == []
    assert list(gfile.walk(url := f"memory://{tmp_path.name}")) == [(url, [], ["a.txt"])]
    memory.rm(tmp_path.name, recursive=True)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "a").touch()
    assert list(gfile.walk(tmp_path)) == list(os.walk(tmp_path))
    assert not list(gfile.walk(tmp_path / "absent"))

    def refuse(path):
        raise PermissionError(path)

    monkeypatch.setattr(tensorflow_shim, "_listdir", refuse)
    with pytest.raises(PermissionError):
        list(gfile.walk(tmp_path))
