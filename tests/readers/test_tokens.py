"""`read_tokens`, and windows over its arrays."""

import os
import pickle
import struct

import fsspec
import numpy as np
import psutil
import pytest

import jaxdata as jd

D = jd.Dataset
SENTENCES = [[[1, 2], [3]], [], [[4, 5, 6, 60_000]], [[7]]]
DOCUMENTS = [[1, 2, 3], [], [4, 5, 6, 60_000], [7]]


def lists(ds):
    return [array.tolist() for array in ds.as_numpy_iterator()]


def megatron(stem, documents=SENTENCES, dtype="<u2"):
    sentences = [sentence for document in documents for sentence in document]
    lengths = np.array([len(sentence) for sentence in sentences], "<i4")
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)]).astype("<i8")
    head = struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(firsts))
    stem.with_suffix(".idx").write_bytes(
        b"".join([b"MMIDIDX\0\0", head, lengths, pointers, firsts])
    )
    np.concatenate(sentences).astype(dtype).tofile(stem.with_suffix(".bin"))


@pytest.mark.parametrize("pattern", ["", "*", "*.bin", "*.idx"])
def test_megatron_gives_each_document(tmp_path, pattern):
    megatron(tmp_path / "a")
    megatron(tmp_path / "b", [[[8, 9]]])
    ds = jd.read_tokens(tmp_path / pattern)
    assert lists(ds) == lists(pickle.loads(pickle.dumps(ds))) == [*DOCUMENTS, [8, 9]]
    assert ds.element_spec.dtype == np.uint16
    assert len(ds.pack(4)) == 3
    assert lists(ds.pack(4)["tokens"]) == [[1, 2, 3, 4], [5, 6, 60_000, 7], [8, 9, 0, 0]]
    assert sorted(lists(ds.pack(4, whole=True)["tokens"]))[0] == [1, 2, 3, 7]


def test_other_files_give_one_array_each(tmp_path):
    np.save(tmp_path / "a.npy", np.array([1, 2], "<u2"))
    np.array([3, 4, 5], "<u2").tofile(tmp_path / "b.bin")
    np.array([6], "<u2").tofile(tmp_path / "c.npy")  # OLMo's have no header.
    head = np.array([20240520, 1, 2, *[0] * 253], "<i4")
    (tmp_path / "d.bin").write_bytes(b"".join([head, np.array([7, 8], "<u2")]))
    (tmp_path / "e.bin").touch()
    assert lists(jd.read_tokens(tmp_path, "uint16")) == [[1, 2], [3, 4, 5], [6], [7, 8], []]
    np.save(tmp_path / "big.npy", np.array([1, 258], ">i4"))
    assert lists(jd.read_tokens(tmp_path / "big.npy")) == [[1, 258]]


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


FAULTS = {
    "not a pair": lambda folder: cut(folder / "a.bin", -2),
    "cut short or damaged": lambda folder: cut(folder / "a.idx", -1),
    "not Megatron's index": lambda folder: cut(folder / "a.idx", 5),
    "dtype is not known": lambda folder: (folder / "a.idx").unlink(),
    "holds int32, but": lambda folder: megatron(folder / "b", dtype="<i4"),
    "one axis": lambda folder: np.save(folder / "b.npy", np.ones((2, 2), "<u2")),
    "not 9 tokens": lambda folder: (
        np.save(folder / "b", np.ones(9, "<u2")),
        cut(folder / "b.npy", -2),
    ),
    "is compressed": lambda folder: (folder / "b.bin.gz").write_bytes(b"\x1f\x8b"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_files_that_cannot_be_right_are_refused(tmp_path, message):
    megatron(tmp_path / "a")
    FAULTS[message](tmp_path)
    with pytest.raises(ValueError, match=message):
        lists(jd.read_tokens(tmp_path / "*"))


@pytest.mark.parametrize("write", ["truncate", "in place", "mapped"])
@pytest.mark.parametrize(("count", "link"), [(1, os.symlink), (20, os.symlink), (20, os.link)])
def test_a_file_that_is_written_again_is_an_error(tmp_path, monkeypatch, count, link, write):
    monkeypatch.setattr("jaxdata._storage.mapped._TRUSTED_SECONDS", 60)
    np.arange(10_000, dtype="<u2").tofile(file := tmp_path / "tokens")
    os.utime(file, (0, 0))
    (folder := tmp_path / "set").mkdir()
    link(file, folder / "0.bin")
    for number in range(1, count):
        np.ones(4, "<u2").tofile(folder / f"{number}.bin")
    ds = D.from_windows(jd.read_tokens(folder, "uint16"), 4)
    assert ds[1].tolist() == ds[1].tolist() == [1, 2, 3, 4]
    if write == "truncate":
        os.truncate(file, 0)  # Reading that would kill the process.
    elif write == "mapped":
        (mapped := np.memmap(file, "<u2", "r+"))[:] = 7
        mapped.flush()
    else:
        with file.open("r+b") as opened:
            opened.write(bytes(20_000))
    with pytest.raises(ValueError, match="has changed"):
        ds[9000]


def test_tokens_are_read_from_a_store(tmp_path):
    megatron(tmp_path / "a")
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}", recursive=True)
    ds = jd.read_tokens(f"memory://{tmp_path.name}/*.bin", storage_options={})
    assert lists(ds) == DOCUMENTS
    assert lists(D.from_windows(ds.select([0, 2]), 3)) == [[1, 2, 3], [4, 5, 6], [5, 6, 60_000]]


@pytest.mark.slow
def test_windows_fetch_only_their_own_bytes(s3):
    s3.put({f"{n}.bin": np.arange(n, n + 10**6, dtype="<u4").tobytes() for n in range(3)})
    ds = D.from_windows(jd.read_tokens(s3.url, "uint32", storage_options=s3.options), 100, 100)
    assert ds[25_000].tolist() == list(range(500_002, 500_102))
    assert s3.proxy.counts().bytes < 100_000


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (4, 3), (5, 5), (3, 7)])
def test_windows_are_those_of_each_array_in_turn(tmp_path, size, stride):
    lengths = np.random.default_rng(size).integers(size, 30, 12)
    arrays = [np.arange(100 * n, 100 * n + length) for n, length in enumerate(lengths)]
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number:02}", array)
    expected = [w for array in arrays[2:] for w in lists(D.from_windows(array, size, stride))]
    for ds in (jd.read_tokens(tmp_path), D.from_tensor_slices(arrays)):
        assert lists(D.from_windows(ds.skip(2), size, stride)) == expected


@pytest.mark.slow
def test_windows_over_many_files_keep_none_open(tmp_path):
    for number in range(1500):
        np.full(4, number, "<u2").tofile(tmp_path / f"{number:04}.bin")
    before = psutil.Process().num_fds()
    ds = D.from_windows(jd.read_tokens(tmp_path, "uint16"), 2, 2).batch(3000)
    assert ds[0][:, 0].tolist() == np.repeat(range(1500), 2).tolist()
    assert psutil.Process().num_fds() < before + 10


def test_windows_say_what_they_leave_out_and_what_they_cannot_take():
    series = D.from_tensor_slices({"x": [[1, 2, 3], [4], [5, 6]], "label": [7, 8, 9]})
    with pytest.warns(UserWarning, match="1 of 3 arrays are shorter"):
        batch = D.from_windows(series, 2).batch(3)[0]
    assert (batch["x"].tolist(), batch["label"].tolist()) == ([[1, 2], [2, 3], [5, 6]], [7, 7, 9])
    with pytest.raises(ValueError, match="fits in none"):
        D.from_windows(series, 4)
    with pytest.raises(ValueError, match="Shuffle the windows"):
        D.from_windows(series.shuffle(), 1)
    with pytest.raises(TypeError, match="cache"):
        D.from_windows(series.map(dict, host=True), 1)


def test_a_split_of_windows_shares_no_token():
    windows = D.from_windows(D.from_tensor_slices([np.arange(30), np.arange(30, 50)]), 5, 2)
    train, test = (set(np.ravel(lists(part))) for part in windows.split(0.5, 0.5))
    assert test
    assert not train & test
    with pytest.raises(ValueError, match="overlap"):
        windows.split(0.5, 0.5, seed=0)
