"""A passing fault is retried, a lasting one is raised, and neither is taken for damage."""

import collections
import errno
import gzip
import io
import pickle
import subprocess
import sys
import urllib.request

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sample_files as samples
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from PIL import Image
from reader_files import save

import jaxdata as jd
from jaxdata._storage import clients, faults, urls

ALL = "a" * 16


def _png():
    sink = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 32), np.uint8)).save(sink, "PNG")
    return sink.getvalue()


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("name", samples.FORMATS)
def test_whichever_request_fails_once_every_record_arrives(store, name):
    store.files[name] = samples.content(name)
    assert samples.letters(samples.lenient(name, store.url + name)) == ALL
    for failing in range(1, store.requests + 1):
        fault = (500, "cut", 429, "unsized cut", 401)[failing % 5]
        store.requests, store.fault = 0, lambda n, _, at=failing, f=fault: f if n == at else None
        assert samples.letters(samples.lenient(name, store.url + name)) == ALL, (failing, fault)


@pytest.mark.slow(keep=8)
@pytest.mark.parametrize("fault", [503, 403, "cut", "unsized cut"])
@pytest.mark.parametrize("name", ["a.tfrecord.gz", "a.jsonl.gz", "a.tar", "a.parquet", "a.csv"])
def test_a_lasting_fault_is_raised_wherever_it_begins(store, name, fault):
    store.files[name] = samples.content(name)

    def read():
        urls = jd.Dataset.from_tensor_slices([store.url + name])
        return samples.letters(urls.flat_map(lambda u: samples.lenient(name, u)).ignore_errors())

    assert read() == ALL
    gets, raised = store.requests, 0
    kind = PermissionError if fault == 403 else faults.Unreachable
    for first in range(1, gets + 1, 2):
        store.requests, store.fault = 0, lambda n, _, at=first: fault if n >= at else None
        try:
            assert read() == ALL
        except kind:
            raised += 1
    assert raised


def test_a_body_that_stalls_is_asked_for_again(store, monkeypatch):
    monkeypatch.setattr(clients, "SILENT_SECONDS", 0.2)
    store.files["a.txt.gz"] = samples.content("a.txt.gz")
    ds, stalls = jd.read_text_lines(store.url + "a.txt.gz"), iter(["stall"])
    store.fault = lambda _, request: next(stalls, None) if request.command == "GET" else None
    assert samples.letters(ds) == ALL
    assert not list(stalls)
    assert clients.of(urls.of(store.url)).system.client_kwargs["timeout"].total is None


def test_a_long_stream_goes_on_where_it_was_cut(store):
    lines = [f"{n:0100}" for n in range(20_000)]
    store.files["a.gz"] = gzip.compress("\n".join(lines).encode(), 0)
    ds, cuts = jd.read_text_lines(store.url + "a.gz"), iter([None, None, "cut", "unsized cut"] * 3)
    store.fault = lambda _, request: next(cuts, None) if request.command == "GET" else None
    assert [line for batch in jd.as_numpy(ds.batch(5000)) for line in batch] == lines


def test_a_failing_server_does_not_pass_for_a_missing_file_or_an_empty_folder(store):
    store.files = {f"d/{folder}/a.txt": b"a\n" for folder in "xy"}
    assert samples.letters(jd.read_text_lines(store.url + "d/*/a.txt")) == "aa"
    assert samples.letters(jd.read_text_lines(store.url + "d/**/*.txt")) == "aa"
    store.fault = lambda _, request: 500 if "/y" in request.path else None
    for pattern in ["d/y/a.txt", "d/*/a.txt", "d/"]:
        with pytest.raises(faults.Unreachable, match="500"):
            jd.read_text_lines(store.url + pattern)


def test_images_that_are_absent_or_damaged_are_left_out_and_no_others(store):
    store.files = {"d/cat/a.png": _png(), "d/cat/b.png": _png()[:100]}
    urls = jd.Dataset.from_tensor_slices([f"{store.url}d/cat/{name}.png" for name in "abc"])
    decoded = urls.map(jd.io.decode_image, host=True).ignore_errors()
    store.fault = lambda n, _: 500 if n % 4 == 1 and n < 4 else None
    with pytest.warns(UserWarning, match="left out an element"):
        assert len(list(jd.as_numpy(decoded))) == 1
    with pytest.warns(UserWarning, match="skipped 1 as damaged"):
        assert len(jd.read_image_folder(store.url + "d/", skip_bad=True)) == 1
    store.fault = lambda _, request: 500 if request.path.endswith("a.png") else None
    with pytest.raises(faults.Unreachable, match=r"a\.png"):
        list(jd.as_numpy(decoded))
    with pytest.raises(faults.Unreachable, match=r"a\.png"):
        jd.read_image_folder(store.url + "d/", skip_bad=True)


class _Bucket(AbstractFileSystem):
    """It fails as gcsfs does, with no errno."""

    protocol, cachable = "bucket", False
    data, fetches = b"", collections.Counter()

    def info(self, path, **_):
        return {"name": path, "size": len(self.data), "type": "file"}

    def _open(self, path, **_):
        return _BucketFile(self, path, block_size=512, cache_type="none")


class _BucketFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        """A path begins with how many fetches succeed. Other reads may still be in flight."""
        _Bucket.fetches[self.path] += 1
        if _Bucket.fetches[self.path] > int(self.path.partition("/")[0]):
            raise OSError("no")
        return _Bucket.data[start:end]


@pytest.mark.parametrize("name", samples.FORMATS)
def test_an_error_with_no_errno_is_no_damage(name, monkeypatch, forgetful):
    fsspec.register_implementation("bucket", _Bucket, clobber=True)
    monkeypatch.setattr(_Bucket, "data", samples.content(name))
    monkeypatch.setattr(_Bucket, "fetches", collections.Counter())
    assert samples.letters(samples.lenient(name, f"bucket://999/{name}")) == ALL
    assert _Bucket.fetches[f"999/{name}"]
    for good in range(_Bucket.fetches[f"999/{name}"]):
        with pytest.raises(faults.Unreachable, match="OSError: no"):
            samples.letters(samples.lenient(name, f"bucket://{good}/{name}"))


def test_a_refusal_with_no_errno_is_a_permission_error(monkeypatch):
    fsspec.register_implementation("bucket", _Bucket, clobber=True)
    monkeypatch.setattr(_Bucket, "info", lambda *_: _raise(OSError("Forbidden: b/a")))
    with pytest.raises(PermissionError, match="bucket://b/a"):
        jd.read_text_lines("bucket://b/a")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_s3(store, name, monkeypatch, s3fs):
    options = {"endpoint_url": store.url, "key": "made", "secret": "up"}
    options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, "region_name": "none"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    store.files["bucket/" + name] = samples.content(name)
    store.fault = lambda n, _: 400 if n % 7 == 0 else None
    assert samples.letters(samples.lenient(name, "s3://bucket/" + name)) == ALL
    for status, kind in [(400, faults.Unreachable), (403, PermissionError)]:
        store.fault = lambda *_: None
        ds = samples.lenient(name, "s3://bucket/" + name)
        store.fault = lambda _, request, s=status: s if request.command == "GET" else None
        with pytest.raises(kind, match=f"s3://bucket/({name}|.jaxdata-index)"):
            samples.letters(ds)


def _by_urllib(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return response.read()
    except urllib.error.HTTPError as error:
        error.close()
        raise


def _by_requests(url):
    with pytest.importorskip("requests").Session() as session:
        session.trust_env = False
        response = session.get(url)
        response.raise_for_status()
        return response.content


def _by_fsspec(url):
    with fsspec.open(url, block_size=0) as file:
        return file.read()


def _wrapped(url):
    try:
        return _by_urllib(url)
    except Exception:
        raise ValueError("bad example")  # noqa: B904


@pytest.mark.parametrize("fetch", [_by_urllib, _by_requests, _by_fsspec, _wrapped])
def test_a_users_own_client(store, fetch):
    store.files = {"0": b"abcd", "2": b"abcd"}
    ds = jd.Dataset.range(3).map(lambda n: len(fetch(f"{store.url}{n}")), host=True).ignore_errors()
    with pytest.warns(UserWarning, match="left out an element"):
        assert list(jd.as_numpy(ds)) == [4, 4]
    store.files["1"] = b"abcd"
    for fault in [500, 403, "cut"]:
        store.fault = lambda _, request, fault=fault: fault if request.path == "/1" else None
        with pytest.raises(Exception, match="no damage in the data"):
            list(jd.as_numpy(ds))


def _raise(error):
    raise error


def _forbidden_by_gcsfs():
    pytest.importorskip("gcsfs.retry").validate_response(400, b"invalid grant", "bucket/a")


def _given_up_on_purpose():
    try:
        raise ConnectionError
    except ConnectionError:
        raise ValueError("a dead link") from None


def _failing(fail):
    return jd.Dataset.range(3).map(lambda n: fail() if n == 1 else n, host=True).ignore_errors()


@pytest.mark.parametrize(
    "fail",
    [
        lambda: _raise(PermissionError()),
        lambda: _raise(TimeoutError()),
        lambda: __import__("a_decoder_that_is_not_installed"),
        lambda: _raise(OSError(errno.ESTALE, "Stale file handle")),
        lambda: _raise(OSError("AWS Error NETWORK_CONNECTION during GetObject operation")),
        lambda: _raise(ExceptionGroup("both", [ValueError(), ConnectionResetError()])),
        _forbidden_by_gcsfs,
    ],
)
def test_a_map_is_not_forgiven_for(fail):
    with pytest.raises(Exception, match="no damage in the data") as caught:
        list(jd.as_numpy(_failing(fail)))
    assert not faults.is_damage(pickle.loads(pickle.dumps(caught.value)))


@pytest.mark.parametrize(
    "fail",
    [
        lambda: Image.open(io.BytesIO(_png()[:200])).load(),
        lambda: gzip.decompress(b"plain"),
        lambda: open("absent/forbidden.png"),  # noqa: SIM115
        lambda: _raise(OSError("bad")),
        _given_up_on_purpose,
    ],
)
def test_a_map_is_forgiven_for(fail):
    with pytest.warns(UserWarning, match="left out an element"):
        assert list(jd.as_numpy(_failing(fail))) == [0, 2]


def test_a_fallback_from_the_network_may_still_skip_damage(tmp_path):
    path = save(tmp_path / "a.gz", samples.content("a.tfrecord.gz")[:-8] + bytes(8))
    try:
        raise ConnectionError
    except ConnectionError:
        with pytest.warns(UserWarning, match="Of those, 1 may hold many records"):
            assert len(jd.read_tfrecords(path, parse=False, skip_bad=True)) == 16


def test_the_rest_of_a_file_is_not_counted_as_one_element(tmp_path):
    whole = gzip.compress(b"{bad\n" * 6 + b'{"t": "a"}\n' * 100, 0)
    paths = [str(save(tmp_path / n, data)) for n, data in [("a", whole[:600]), ("b", whole[:20])]]
    ds = jd.Dataset.from_tensor_slices(paths).flat_map(jd.read_json_lines).ignore_errors()
    with pytest.warns(UserWarning, match="ignore_errors left out") as caught:  # noqa: PT031
        elements = iter(jd.as_numpy(ds))
        assert 0 < len(list(elements)) < 100
    told = [str(warning.message) for warning in caught]
    assert sum("left out all or the rest of a file" in message for message in told) == 2
    assert "6 elements in this pass, and 2 times all or the rest of a file" in told[-1]
    assert (elements.stats()["ignored_errors"], elements.stats()["ignored_rests"]) == (8, 2)


_LEFT_WAITING = """
import io, sys, threading, time, fsspec, jaxdata as jd
from fsspec.implementations.local import LocalFileSystem

class Stalling(io.FileIO):
    def read(self, size=-1):
        while opened.is_set() and self.tell() + size > 1 << 17:
            waiting.set()
            time.sleep(0.001)
        return super().read(size)

class Store(LocalFileSystem):
    protocol = "slow"
    _strip_protocol = classmethod(lambda cls, path: path.removeprefix("slow://"))
    def _open(self, path, *args, **options):
        return Stalling(path)

fsspec.register_implementation("slow", Store)
opened, waiting = threading.Event(), threading.Event()
ds = getattr(jd, sys.argv[1])("slow://" + sys.argv[2])
opened.set()
threading.Thread(target=lambda: list(jd.as_numpy(ds)), daemon=True).start()
sys.exit(not waiting.wait(60))
"""


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["read_parquet", "read_text_lines"])
def test_python_may_exit_while_a_thread_waits_for_a_store(tmp_path, reader):
    path, text = tmp_path / "a", np.random.default_rng(0).bytes(1 << 20).hex()
    if reader == "read_parquet":
        pq.write_table(pa.table({"x": [text]}), path)
    else:
        path.write_bytes(pa.compress(text.encode(), "zstd", asbytes=True))
    subprocess.run([sys.executable, "-c", _LEFT_WAITING, reader, path], check=True)
