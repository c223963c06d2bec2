"""Files and paths that would give wrong records without a word."""

import datetime
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reader_files as files
from reader_files import example, gz, lists, save, tfrecords, whole

import jaxdata as jd
from jaxdata._storage import limits


def _records(*numbers):
    return tfrecords(example(n=n) for n in numbers)


def _parquet(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"n": values}), path, **options)
    return path


@pytest.mark.parametrize("pattern", ["**", "**/*", "**/*.csv", "**/a*"])
def test_a_deep_glob_reads_each_file_once(tmp_path, pattern):
    save(tmp_path / "a.csv" / "a" / "a1.csv", "n\n1\n")
    save(tmp_path / "a.csv" / "b.csv", "n\n2\n")
    assert whole(jd.read_csv(tmp_path / pattern))["n"].tolist() == [1, 2]


def test_a_deep_glob_lists_no_folders(tmp_path):
    path = save(tmp_path / "a" / "b" / "c", b"")
    (tmp_path / "empty").mkdir()
    assert lists(jd.Dataset.list_files(tmp_path / "**" / "*")) == [str(path)]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("read", [jd.read_csv, jd.read_parquet, jd.read_tfrecords, jd.read_cifar])
def test_a_pipe_is_refused(tmp_path, read):
    os.mkfifo(tmp_path / "piped")
    with pytest.raises(OSError, match="piped is a pipe"):
        read(tmp_path / "piped")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a-00000-of-00003", "a-00002-of-00003"], "2 of the 3 shards .* number 1"),
        (["a-2-of-3.tfrecord", "a-3-of-3.tfrecord"], "2 of the 3 shards .* number 1"),
        (["a.tfrecord", "a.tfrecord.gz"], "read twice"),
        (["x-train.tfrecord", "x-test.tfrecord"], "several splits"),
        (["train/a.tfrecord", "val/a.tfrecord"], "several splits"),
    ],
)
def test_a_doubtful_folder_is_refused_and_a_list_is_not(tmp_path_factory, names, cause):
    folder = tmp_path_factory.mktemp("records")
    saved = [save(folder / name, _records(0)) for name in names]
    with pytest.raises(ValueError, match=cause):
        jd.read_tfrecords(folder)
    assert len(jd.read_tfrecords(saved)) == 2


def test_whole_and_chosen_shards_are_read(tmp_path):
    for n in range(3):
        save(tmp_path / f"a.tfrecord-0{n}-of-03", _records(n))
    save(tmp_path / "b.tfrecord-7", _records(3))
    assert len(jd.read_tfrecords(tmp_path)) == 4
    assert len(jd.read_tfrecords(tmp_path / "*-0[01]-of-03")) == 2


def test_leftovers_of_spark_and_delta(tmp_path):
    _parquet(tmp_path / "part.parquet", [1])
    _parquet(tmp_path / "_temporary" / "0" / "part.parquet", [1])
    assert len(jd.read_parquet(tmp_path)) == 1
    save(tmp_path / "_delta_log" / "0.json", "{}")
    with pytest.raises(ValueError, match="Delta table"):
        jd.read_parquet(tmp_path)


def test_far_dates_as_spark_writes_them(tmp_path):
    days = [datetime.datetime(9999, 12, 31), datetime.datetime(1600, 1, 1)]
    path = _parquet(tmp_path / "a", days, use_deprecated_int96_timestamps=True)
    assert whole(jd.read_parquet(path))["n"].tolist() == days


def test_a_file_that_is_written_again(tmp_path):
    path = _parquet(tmp_path / "a", [1, 2, 3])
    touched, replaced = jd.read_parquet(path), jd.read_parquet(path)
    os.utime(path, (1, 1))
    assert whole(touched)["n"].tolist() == [1, 2, 3]
    _parquet(path, [1.5, 2.5, 3.5])
    with pytest.raises(ValueError, match="a has changed"):
        whole(replaced)
    ds = jd.read_tfrecords(save(path, _records(1, 2)))
    save(path, _records(3, 4, 5))
    with pytest.raises(ValueError, match="Make the Dataset again"):
        whole(ds)


@pytest.mark.parametrize(
    ("read", "data", "fix"),
    [
        (jd.read_csv, _records(1), "Use read_tfrecords"),
        (jd.read_parquet, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (jd.read_tfrecords, b"<!DOCTYPE html>\n<html>", "a web page"),
        (jd.read_array_records, _records(1), "Use read_tfrecords"),
        (jd.read_array_records, gz(b"x"), "Decompress it"),
        (jd.read_cifar, gz(files.idx(np.zeros((20, 28, 28), np.uint8))), "Use read_idx"),
    ],
    ids=range(6),
)
def test_the_wrong_reader_names_the_right_one(tmp_path, read, data, fix):
    with pytest.raises(ValueError, match=f"suspect is .*{fix}"):
        read(save(tmp_path / "suspect", data))


def test_a_list_of_both_cifar_splits(tmp_path):
    for name in ("data_batch_1.bin", "test_batch.bin"):
        save(tmp_path / name, files.cifar(2)[2])
    with pytest.raises(ValueError, match="both training and test"):
        jd.read_cifar(tmp_path.glob("*.bin"))


@pytest.mark.parametrize("codec", ["uncompressed", "zstd", "brotli", "snappy"])
def test_limits_of_array_records(tmp_path, monkeypatch, codec):
    pytest.importorskip("array_record")
    # These put chunk headers at many places in a block, and across its end.
    noise = np.random.default_rng(0).bytes
    payloads = [noise(n % 7) for n in range(4000)] + [noise(70_000), bytes(100_000)]
    path = files.array_records(tmp_path / "a", payloads, f"group_size:1,{codec}")
    monkeypatch.setattr(limits, "RECORD_BYTES", 100_000)
    assert len(jd.read_array_records(path, parse=False)) == len(payloads)
    monkeypatch.setattr(limits, "RECORD_BYTES", 99_999)
    with pytest.raises(ValueError, match=r"a, at offset \d+, has a record of 100,000 bytes"):
        jd.read_array_records(path, parse=False, skip_bad=True)


def test_a_group_of_array_records_that_grows_too_much(tmp_path, monkeypatch):
    pytest.importorskip("array_record")
    path = files.array_records(tmp_path / "a", [bytes(10**5)] * 10, "group_size:10")
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 10**5)
    with pytest.raises(ValueError, match=r"to 1,000,000 bytes.*group_size"):
        jd.read_array_records(path, parse=False)


def test_a_damaged_size_is_no_large_record(tmp_path):
    pytest.importorskip("array_record")
    data = files.array_records(tmp_path / "a", [b"a", b"b"]).read_bytes()
    path = save(tmp_path / "b", files.flip(data, 64 + 38))  # In the first chunk's decoded size.
    with pytest.raises(ValueError, match="b is damaged at record 0"):
        whole(jd.read_array_records(path, parse=False))
    with pytest.warns(UserWarning, match="skipped 1 "):
        assert lists(jd.read_array_records(path, parse=False, skip_bad=True)) == [b"b"]
