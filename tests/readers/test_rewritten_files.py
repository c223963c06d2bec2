"""No reader mixes records from before and after a rewrite, or refuses a file that is the same."""

import os
import pickle
import threading

import numpy as np
import pytest
import sample_files as samples
from reader_files import save, source

import jaxdata as jd
from jaxdata._storage import faults, files
from jaxdata._storage.files import open_stream

D = jd.Dataset


def _in_place(path, data):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(0, before.st_mtime_ns + 10**7))  # The clock may be coarser than this test.


def _with_its_time_kept(path, data):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        _in_place(path, data)
    os.utime(path, ns=(0, before.st_mtime_ns))


def _by_renaming(path, data):
    save(path.with_name("new"), data).replace(path)


def _one_version(ds, rewrite, count):
    """Reads a batch, rewrites, and reads on. Only an error that says so may end that early."""
    seen = []
    with iter(jd.as_numpy(ds.repeat(2).batch(8).unbatch())) as elements:
        seen.append(samples.letter(next(elements)))
        rewrite()
        try:
            seen.extend(map(samples.letter, elements))
            assert len(seen) == 2 * count
        except faults.Changed:
            pass
    assert set(seen) == {"a"}


@pytest.mark.parametrize("rewrite", [_in_place, _with_its_time_kept, _by_renaming])
@pytest.mark.parametrize("name", samples.FORMATS)
def test_a_rewrite_at_the_same_size_before_reading(tmp_path, name, rewrite):
    path = save(tmp_path / name, samples.content(name))
    ds = samples.lenient(name, path)
    rewrite(path, samples.content(name, "b"))
    if "csv" in name or name in ("a.tfrecord.gz", "a.raw.gz"):  # These were read at the start.
        assert samples.letters(ds) == "a" * 16
    else:
        with pytest.raises(ValueError, match=f"{name} has changed"):
            samples.letters(ds)
    assert samples.letters(samples.reader(name)(path)) == "b" * 16


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("name", samples.FORMATS)
def test_a_rewrite_within_an_epoch(tmp_path, name):
    count = 1000 if "tar" in name else 6000
    path = save(tmp_path / name, samples.content(name, "a", count))
    new = samples.content(name, "b", count)
    _one_version(samples.reader(name)(path).ignore_errors(), lambda: _in_place(path, new), count)


@pytest.mark.parametrize("name", ["a.tfrecord", "a.raw", "a.txt", "a.tar"])
def test_a_rewrite_that_races_with_reads(tmp_path, name):
    for attempt in range(5):
        path = save(tmp_path / str(attempt) / name, samples.content(name, "a", 500))
        os.utime(path, (1, 1))
        records, seen = source(samples.reader(name)(path)), set()
        writer = threading.Thread(target=_in_place, args=[path, samples.content(name, "b", 500)])
        writer.start()
        with pytest.raises(faults.Changed):  # noqa: PT012
            for _ in range(100_000):
                rows = records.read(np.arange(0, 500, 7))
                seen |= set(map(samples.letter, rows["txt"] if name == "a.tar" else rows))
        writer.join()
        assert seen <= {"a"}


@pytest.mark.parametrize("name", samples.FORMATS)
def test_a_remote_rewrite(store, name):
    store.files[name] = samples.content(name)
    assert samples.letters(samples.reader(name)(store.url + name)) == "a" * 16
    requests, refused = store.requests, 0
    for at in range(2, requests + 1, 2):

        def rewrite(number, _, at=at):
            store.files[name] = samples.content(name, "ab"[number >= at])

        store.requests, store.fault = 0, rewrite
        try:
            assert samples.letters(samples.lenient(name, store.url + name)) in ("a" * 16, "b" * 16)
        except faults.Changed:
            refused += 1
    assert refused


@pytest.mark.parametrize("name", samples.FORMATS)
def test_a_server_may_mark_each_answer_anew(store, name):
    store.files[name], store.dynamic = samples.content(name), True
    assert samples.letters(samples.reader(name)(store.url + name)) == "a" * 16


def test_a_broken_download_does_not_go_on_in_a_new_file(store):
    store.files["a"] = b"a" * 100_000

    def cut_and_rewrite(_, request):
        if request.command == "GET":
            store.fault = lambda *_: store.files.update(a=b"b" * 100_000)
            return "cut"

    store.fault = cut_and_rewrite
    with pytest.raises(faults.Changed), open_stream(store.url + "a") as file:
        file.read()


@pytest.mark.parametrize("name", samples.FORMATS)
def test_what_leaves_the_content_alone_is_no_rewrite(tmp_path, name):
    small = save(tmp_path / "small" / name, samples.content(name))
    large = save(tmp_path / "large" / name, samples.content(name, "a", 2700))
    ds = samples.reader(name)([small, large])
    large.chmod(0o400)
    os.link(large, tmp_path / "backup")
    os.utime(small, (1, 1))
    assert samples.letters(ds.batch(500).unbatch()) == "a" * 2716


def test_a_worker_on_another_machine_may_have_its_own_copy(tmp_path, monkeypatch):
    path = save(tmp_path / "a", samples.content("a.tfrecord", "a", 3000))
    sent = pickle.dumps(source(samples.reader("a.tfrecord")(path)))
    os.utime(path, (1, 1))
    with pytest.raises(faults.Changed):
        pickle.loads(sent).read(np.arange(2))
    monkeypatch.setattr(files, "_HOST", "another")
    assert samples.letter(pickle.loads(sent).read(np.arange(2))) == "a"
    _in_place(path, samples.content("a.tfrecord", "b", 3000))
    with pytest.raises(faults.Changed):
        pickle.loads(sent).read(np.arange(2))


MAPPED = {
    "slices": D.from_tensor_slices,
    "a view": lambda array: D.from_tensor_slices(array[::2]),
    "windows": lambda array: D.from_windows(array, 4, 2),
    "pack": lambda array: D.from_tensor_slices(array).pack(7)["tokens"],
    "source": D.from_source,
}


def _mapped(tmp_path, mode="r"):
    path = save(tmp_path / "tokens", b"a" * 400_000)
    return path, np.memmap(path, np.uint8, mode, shape=(4000, 100))


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("route", MAPPED)
def test_a_memmap_that_is_written_again(tmp_path, route, mode):
    path, array = _mapped(tmp_path, mode)
    ds = MAPPED[route](array)
    assert samples.letter(ds[0]) == "a"
    _in_place(path, b"b" * 400_000)
    with pytest.raises(ValueError, match="tokens has changed"):
        ds[1]
    path.write_bytes(b"")  # Reading that would kill the process.
    with pytest.raises(ValueError, match="tokens has changed"):
        ds[1000]


@pytest.mark.parametrize("resident", [None, True, False])
def test_a_memmap_that_is_held_stays_as_it_was(tmp_path, resident):
    path, array = _mapped(tmp_path)
    ds = D.from_tensor_slices(array).repeat().batch(1000).prefetch_to_device(resident=resident)
    with ds.iterator() as batches:
        next(batches)
        _in_place(path, b"b" * 400_000)
        assert all((np.asarray(next(batches)) == ord("a")).all() for _ in range(300))


def test_a_growing_memmap_is_read_on_when_another_thread_sees_it_longer(tmp_path, monkeypatch):
    path, array = _mapped(tmp_path)
    ds, fstat = D.from_windows(array, 4, 2), os.fstat

    def append():
        with path.open("ab") as file:
            file.write(b"b")

    def overtaken(descriptor):
        status = fstat(descriptor)
        monkeypatch.undo()
        append()
        source(ds).read(np.array([0]))
        return status

    append()
    monkeypatch.setattr(os, "fstat", overtaken)
    assert samples.letter(source(ds).read(np.array([0]))) == "a"


@pytest.mark.parametrize("change", ["renamed over", "deleted", "appended to"])
def test_a_memmap_whose_rows_stay_is_read_on(tmp_path, change):
    path, array = _mapped(tmp_path)
    ds = D.from_windows(array, 4, 2)
    if change == "appended to":
        with path.open("ab") as file:
            file.write(b"b")
    elif change == "deleted":
        path.unlink()
    else:
        _by_renaming(path, b"b" * 400_000)
    assert samples.letter(ds[-1]) == "a"
