"""What every reader does with paths, URLs, pickling and fingerprints."""

import io
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import zipfile

import fsspec
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reader_files as files
from reader_files import lists, save, source

import jaxdata as jd


def _parquet(_):
    sink = io.BytesIO()
    pq.write_table(pa.table({"n": [0, 1, 2]}), sink, row_group_size=1)
    return sink.getvalue()


def _array_record(folder):
    pytest.importorskip("array_record")
    return files.array_records(folder / "made", [files.example(n=n) for n in range(3)]).read_bytes()


_RECORDS = files.tfrecords(files.example(n=n) for n in range(3))
# Each file holds three records.
READERS = {
    "a.tfrecord": (jd.read_tfrecords, lambda _: _RECORDS),
    "a.tfrecord.gz": (jd.read_tfrecords, lambda _: files.gz(_RECORDS)),
    "a.array_record": (jd.read_array_records, _array_record),
    "a.raw": (lambda path: jd.read_fixed_length_records(path, 2), lambda _: b"abcdef"),
    "data_batch_1.bin": (jd.read_cifar, lambda _: files.cifar(3)[2]),
    "data_batch_1": (jd.read_cifar, lambda _: files.cifar(3)[3]),
    "train-images-idx3-ubyte": (
        jd.read_idx,
        lambda _: files.idx(np.arange(12, dtype=np.uint8).reshape(3, 2, 2)),
    ),
    "a.csv": (jd.read_csv, lambda _: b"n\n0\n1\n2\n"),
    "a.csv.gz": (jd.read_csv, lambda _: files.gz(b"n\n0\n1\n2\n")),
    "a.parquet": (jd.read_parquet, _parquet),
}


@pytest.fixture(params=READERS)
def case(request, tmp_path):
    read, make = READERS[request.param]
    path = save(tmp_path / "my data [1] é" / request.param, make(tmp_path))
    if read is jd.read_idx:
        save(path.with_name("train-labels-idx1-ubyte"), files.idx(np.arange(3, dtype=np.uint8)))
    return read, path, lists(read(path))


def test_every_spelling_of_a_path(case, monkeypatch):
    read, path, expected = case
    assert len(expected) == 3
    save(path.with_name(".DS_Store"), b"litter")
    save(path.with_name("._" + path.name), b"litter")
    save(path.with_name("Thumbs.db"), b"litter")
    monkeypatch.setenv("HOME", str(path.parent))
    for typed in [str(path), [path], path.parent, path.parent / "*", f"file://{path}", "~/*"]:
        assert lists(read(typed)) == expected, typed
    monkeypatch.chdir(path.parent)
    relative = read(path.name)
    monkeypatch.chdir(path.parent.parent)
    assert lists(relative) == expected


def test_fsspec_urls(case, tmp_path):
    read, path, expected = case
    memory = fsspec.filesystem("memory")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for file in path.parent.iterdir():
            memory.pipe(f"/{tmp_path.name}/{file.name}", file.read_bytes())
            archive.write(file, f"in/{file.name}")
    folder = f"memory://{tmp_path.name}"
    for url in [folder, f"{folder}/**", f"{folder}/{path.name}", f"zip://in/*::{tmp_path}/all.zip"]:
        assert lists(read(url).select([2, 0, 1])) == [expected[i] for i in (2, 0, 1)], url
    memory.rm(folder, recursive=True)


def test_a_web_server_without_ranges(case, server):
    pytest.importorskip("aiohttp")
    read, path, expected = case
    for file in path.parent.iterdir():
        save(server.folder / file.name, file.read_bytes())
    assert lists(read(server.url + path.name)) == expected
    with pytest.raises(FileNotFoundError, match="absent"):
        read(server.url + "absent")


def test_a_pickled_source_reads_the_same(case):
    read, path, _ = case
    original, indices = source(read(path)), np.array([2, 0, 2])
    original.columns()
    copy = pickle.loads(pickle.dumps(original))
    jax.tree.map(np.testing.assert_array_equal, copy.read(indices), original.read(indices))
    assert copy.fingerprint() == original.fingerprint()
    assert str(path) in copy.locate(2) != copy.locate(1)


def test_fingerprint_follows_the_files(case):
    read, path, _ = case
    old = source(read(path))
    before = old.fingerprint()
    assert source(read(path)).fingerprint() == before
    os.utime(path, (1, 1))
    assert before != old.fingerprint() != source(read(path)).fingerprint() != before


@pytest.mark.parametrize("resident", [None, True, False])
def test_shuffles_and_resumes_on_a_device(case, resident):
    read, path, expected = case
    ds = read(path).shuffle(seed=0).repeat(2).batch(2).prefetch_to_device(resident=resident)
    order = [int(i) for i in jd.Dataset.range(3).shuffle(seed=0).repeat(2)]
    with ds.iterator(start=1) as resumed:
        batch = jax.tree.map(lambda x: x[0].tolist(), next(resumed))
    assert batch == expected[order[2]]


def test_missing_and_wrong_paths(case, tmp_path):
    read = case[0]
    (tmp_path / "empty").mkdir()
    for typed in ["absent", "*.absent", "empty"]:
        with pytest.raises(FileNotFoundError, match=typed[-5:]):
            read(tmp_path / typed)
    for typed in [None, 3, [None], io.BytesIO()]:
        with pytest.raises(TypeError, match="Expected a path"):
            read(typed)
    for typed in ["", []]:
        with pytest.raises(ValueError, match="at least one path"):
            read(typed)


def test_a_list_keeps_its_order_and_a_glob_is_sorted(tmp_path):
    b, a = save(tmp_path / "b", b"b"), save(tmp_path / "a", b"a")
    assert lists(jd.read_fixed_length_records([b, a], 1)) == [[98], [97]]
    assert lists(jd.read_fixed_length_records(tmp_path / "[ab]", 1)) == [[97], [98]]
    assert lists(jd.read_fixed_length_records(save(tmp_path / "[ab]", b"c"), 1)) == [[99]]


@pytest.mark.parametrize("where", ["{}/d/{}", "zip://d/{1}::{0}/all.zip", "memory:/{}/d/{}"])
def test_a_glob_means_the_same_everywhere(tmp_path, where):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ["a/1", "a/b/2", "a/.hidden/3", "c[1]/4", "c1/5", "6"]:
            archive.write(save(tmp_path / "d" / name, name[-1]), f"d/{name}")
            fsspec.filesystem("memory").pipe(f"{tmp_path}/d/{name}", name[-1].encode())
    expected = {"**": "61254", "*/": "1254", "**/[ab]": "12", "c[1]/*": "4", "a/.*/*": "3"}
    for pattern, digits in expected.items():
        assert "".join(jd.read_text_lines(where.format(tmp_path, pattern))) == digits, pattern
    for pattern in ["absent/**", "c[1]/absent/"]:
        with pytest.raises(FileNotFoundError, match="No file matches"):
            jd.read_text_lines(where.format(tmp_path, pattern))
    fsspec.filesystem("memory").rm(f"{tmp_path}/d", recursive=True)


def test_list_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [f"d/{i:02}.txt" for i in range(20)]
    for name in [*names, "d/._00.txt", "d/deep/er/x.txt", "d/__MACOSX/y.txt"]:
        save(tmp_path / name, b"")
    assert lists(jd.Dataset.list_files(["d/*.txt", "d/00.txt"], shuffle=False)) == names
    assert lists(jd.Dataset.list_files("d/**/*.txt", False)) == [*names, "d/deep/er/x.txt"]
    shuffled = jd.Dataset.list_files("d/*.txt", seed=0)
    first, second = lists(shuffled), lists(shuffled)
    assert sorted(first) == names != first != second
    assert lists(jd.Dataset.list_files("d/*.txt", seed=0)) == first
    with pytest.raises(FileNotFoundError, match=r"No file matches d/\*.jpg"):
        jd.Dataset.list_files("d/*.jpg")


def test_fingerprints_of_named_datasets():
    def of(split, **options):
        return source(jd.load("fashion_mnist_sample", split, **options)).fingerprint()

    assert of("test[:2]") == of("test[:2]") != of("test[1:3]") != of("test[1:3]", decode=False)


def test_fingerprint_of_prepared_data(tmp_path):
    shutil.copytree(pathlib.Path(__file__).parents[1] / "formats/prepared_v1", tmp_path / "copy")
    loaded = source(jd.load("kept:1.0.0", "train[1:]", data_dir=tmp_path / "copy"))
    before, (shard,) = loaded.fingerprint(), tmp_path.rglob("*-train.tfrecord*")
    os.utime(shard, (1, 1))
    assert loaded.fingerprint() != before
    assert loaded.locate(0) == f"record 1 of {shard}"


def test_import_leaves_the_readers_libraries_alone():
    heavy = ["pyarrow", "fsspec", "google_crc32c", "chardet", "array_record"]
    code = f"import sys, jaxdata; sys.exit(str(set({heavy}) & set(sys.modules) or '') or None)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_store_without_its_client_names_the_extra(monkeypatch):
    def absent(protocol):
        raise ImportError(f"Install a client for {protocol}")

    monkeypatch.setattr("fsspec.get_filesystem_class", absent)
    with pytest.raises(ImportError, match=r"jaxdata\[gcs\]"):
        jd.read_text_lines("gs://bucket/a.txt")
