"""What is asked of a store, with the real clients: little, once, and with no secret shown."""

import gzip
import hashlib
import io
import json
import pickle
import random
import shutil
import socket
import ssl
import subprocess
import threading
import time
import traceback

import fsspec
import numpy as np
import pytest
from mock_clouds import TOKEN
from PIL import Image

import jaxdata as jd
from jaxdata._sources import fixed_length
from jaxdata._storage import (
    clients,
    compression,
    faults,
    files,
    paths,
    ranges,
    remote,
    urls,
    writing,
)
from jaxdata._storage.content import Content, read_spans

DATA = np.random.default_rng(0).bytes(1 << 20)
EXPIRED = b"<Error><Code>ExpiredToken</Code><Message>The token has expired.</Message></Error>"


def _png(shade):
    sink = io.BytesIO()
    Image.fromarray(np.full((4, 4), shade, np.uint8)).save(sink, "PNG")
    return sink.getvalue()


def _pinned(url, options):
    return files.pin_all(paths.files(paths.items(url, options)))


def _streamed(name, start=0):
    return b"".join(compression.blocks(name, None, start=start))


def _lists_once(cloud, root, options):
    cloud.files = {f"d/part-{n:02}.raw": DATA[n : n + 200 * (n + 1)] for n in range(40)}
    for pattern in ["d/part-*.raw", list(cloud.files)]:
        cloud.log.clear()
        typed = root + pattern if isinstance(pattern, str) else [root + n for n in pattern]
        ds = jd.read_fixed_length_records(typed, 200, storage_options=options)
        assert len(cloud.log) <= 2
        assert next(iter(jd.as_numpy(ds.batch(820)))).tobytes() == b"".join(cloud.files.values())
    assert len(cloud.log) <= 2  # The second reader found all in the lasting folder.


def _reads_only_what_is_asked_for(cloud, root, options):
    cloud.files = {"d/a b": DATA, "d/c": DATA[::-1], "d/empty": b""}
    a, c, empty = _pinned(root + "d/", options)
    spans = [(at, at + 1000) for at in range(0, len(DATA), 50_000)]
    wanted = [DATA[i:j] for i, j in spans] + [DATA[::-1][-10:], b""]
    asked = [(a, *span) for span in spans] + [(c, len(DATA) - 10, len(DATA) + 10), (empty, 0, 5)]
    assert files.read_ranges(asked) == wanted
    assert cloud.sent() == sum(map(len, wanted))
    assert _streamed(a) == DATA
    assert cloud.sent() < 1.03 * len(DATA)
    cloud.log.clear()
    assert _streamed(pickle.loads(pickle.dumps(a)), 5) == DATA[5:]
    assert not cloud.log


def _outlasts_faults(cloud, root, options):
    cloud.files, chance = {"d/a": DATA}, random.Random(0)
    [name] = _pinned(root + "d/", options)
    cloud.fault = lambda _: chance.choice([None, None, 503, 429, "cut"])
    spans = [(at, at + 9000) for at in range(0, len(DATA), 30_000)]
    assert files.read_ranges([(name, *s) for s in spans]) == [DATA[i:j] for i, j in spans]
    cloud.fault = lambda request: 403 if "Range" in request.headers else None
    with pytest.raises(PermissionError, match="d/a"):
        _streamed(name)


def _mixes_no_versions(cloud, root, options):
    for size in (4000, len(DATA)):
        cloud.files = {"d/a": DATA[:size]}
        [old] = _pinned(root + "d/a", options)
        assert files.read_ranges([(old, 0, 100)]) == [DATA[:100]]
        cloud.files = {"d/a": DATA[::-1][:size]}
        [new] = _pinned(root + "d/a", options)
        assert new.stamp != old.stamp
        assert _streamed(new) == cloud.files["d/a"]
        if root.startswith("hf") and size > 4096:  # The old bytes are still where they were.
            assert _streamed(old) == DATA
        else:
            with pytest.raises(faults.Changed):
                _streamed(old)


def _reads_images_on_demand(cloud, root, options):
    cloud.files = {f"d/{'abc'[n % 3]}/{n:02}.png": _png(n) for n in range(30)}
    ds = jd.read_image_folder(root + "d/", channels=1, storage_options=options)
    assert (ds.class_names, cloud.sent()) == (["a", "b", "c"], 0)
    [batch] = jd.as_numpy(ds.shuffle(seed=0).batch(30))
    assert sorted(batch["image"][:, 0, 0, 0]) == list(range(30))
    assert (batch["image"][:, 0, 0, 0] % 3 == batch["label"]).all()
    names = jd.Dataset.list_files(root + "d/b/*.png", shuffle=False, storage_options=options)
    images = jd.as_numpy(names.map(jd.io.decode_image, host=True))
    assert [image[0, 0, 0] for image in images] == list(range(1, 30, 3))
    if options:
        assert cloud.sent() == sum(map(len, cloud.files.values()))


def _tells_of_a_wrong_name(cloud, root, options):
    cloud.files = {"d/a.csv": b"a\n1\n"}
    assert len(jd.read_csv(root, storage_options=options)) == 1
    for wrong in ["d/b.csv", "e/*.csv", "d/*.tsv"]:
        with pytest.raises(FileNotFoundError, match=wrong[-4:]):
            jd.read_csv(root + wrong, storage_options=options)


CHECKS = [
    _reads_only_what_is_asked_for,
    _outlasts_faults,
    _mixes_no_versions,
    _reads_images_on_demand,
    _tells_of_a_wrong_name,
]


@pytest.mark.parametrize("check", CHECKS)
def test_the_web(cloud, check):
    check(cloud, *cloud.place("web"))


@pytest.mark.slow
@pytest.mark.parametrize("check", [*CHECKS, _lists_once])
def test_gcs(cloud, gcsfs, check):
    check(cloud, *cloud.place("gs"))


@pytest.mark.slow
def test_a_long_listing_goes_on_after_a_fault(cloud, gcsfs):
    cloud.files, (root, options) = {f"d/{n}": b"" for n in range(1000)}, cloud.place("gs")
    cloud.fault = lambda _: None if len(cloud.log) % 3 else 503
    assert len(_pinned(root + "d/*", options)) == 1000
    assert len(cloud.log) <= 15


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("check", [*CHECKS, _lists_once])
def test_the_hub(cloud, check):
    pytest.importorskip("huggingface_hub")
    check(cloud, *cloud.place("hf"))
    assert not any("Authorization" in r.headers for r in cloud.log if "/blobs/" in r.path)


@pytest.mark.slow
def test_the_hub_is_asked_once_where_a_file_is_until_that_expires(cloud):
    pytest.importorskip("huggingface_hub")
    cloud.files, (root, options) = {"a": DATA}, cloud.place("hf")
    [name] = _pinned(root + "a", options)
    files.read_ranges([(name, at, at + 9) for at in range(100, 90_000, 1000)])
    expired = iter([403])
    cloud.fault = lambda _: next(expired, None)
    assert files.read_ranges([(name, 0, 9)]) == [DATA[:9]]
    assert sum("/resolve/" in request.path for request in cloud.log) == 2
    with pytest.raises(PermissionError) as caught:
        files.read_bytes(paths.items(root + "a", options | {"token": "a-wrong-token"})[0])
    assert "a-wrong-token" not in _told(caught)


def test_a_server_without_ranges_sends_a_file_once(cloud, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE_BYTES", "0")
    cloud.files, cloud.ranges = {"a": DATA}, False
    [name] = _pinned(cloud.url + "/web/a", None)
    assert _streamed(name, 7) == DATA[7:]
    content = Content(name)
    for at in range(0, len(DATA), 100_000):
        assert read_spans([(content, at, at + 5)]) == [DATA[at : at + 5]]
    assert sum(request.method == "GET" for request in cloud.log) <= 3


def test_a_broken_read_goes_on_where_it_stopped(cloud):
    cloud.files, cuts = {"a": DATA}, iter([None, "cut", "cut", "cut"])
    cloud.fault = lambda _: next(cuts, None)
    assert files.read_ranges([(cloud.url + "/web/a", 0, len(DATA))]) == [DATA]
    assert not list(cuts)
    assert cloud.sent() < 1.5 * len(DATA)  # To start again would take 2.5 times.


def test_many_requests_are_in_flight_and_neighbours_share_one(cloud):
    cloud.files = {f"d/{n}": DATA[n:] for n in range(20)}
    names, meeting = _pinned(cloud.url + "/web/d/", None), threading.Barrier(20, timeout=30)
    cloud.log.clear()
    cloud.fault = lambda _: None if meeting.wait() >= 0 else 500
    asked = [(name, at, at + 990) for name in names for at in range(0, 9000, 1000)]
    assert files.read_ranges(asked) == [DATA[int(paths.base(n)) :][i:j] for n, i, j in asked]
    assert len(cloud.log) == 20


def test_streams_share_one_bound_on_what_they_read_ahead(cloud, monkeypatch):
    monkeypatch.setattr(ranges, "AHEAD_BYTES", 4 << 19)
    cloud.files = {f"d/{n}": DATA * 8 for n in range(4)}
    streams = [compression.blocks(name, None) for name in _pinned(cloud.url + "/web/d/", None)]
    given = sum(len(next(stream)) for stream in streams)
    assert cloud.sent() == given == 4 << 16
    given += sum(len(next(stream)) for _ in range(12) for stream in streams)
    deadline = time.monotonic() + 30
    while cloud.sent() == given and time.monotonic() < deadline:
        time.sleep(0.01)
    assert given < cloud.sent() <= given + ranges.AHEAD_BYTES
    for stream in streams:
        stream.close()


def test_a_large_set_of_fixed_records_is_read_on_demand(cloud, monkeypatch):
    monkeypatch.setattr(fixed_length, "_COPIED_BYTES", 0)
    cloud.files = {"d/a": DATA, "d/b": DATA[::-1]}
    ds = jd.read_fixed_length_records(cloud.url + "/web/d/", 1024)
    [rows] = jd.as_numpy(ds.shard(64, 3).batch(32))
    whole = np.frombuffer(DATA + DATA[::-1], np.uint8).reshape(-1, 1024)
    np.testing.assert_array_equal(rows, whole[3::64])
    assert cloud.sent() == rows.nbytes


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_lanes_take_whole_files_of_fixed_records(cloud, suffix):
    contents = [DATA[n : n + 6000] for n in range(2)]
    stored = map(gzip.compress if suffix else bytes, contents)
    cloud.files = {f"d/{n}{suffix}": data for n, data in enumerate(stored)}
    ds = jd.read_fixed_length_records(cloud.url + "/web/d/", 4).repeat()
    assert sorted(
        map(bytes, next(iter(jd.as_numpy(ds.batch(3000, lanes=2)))).reshape(2, -1))
    ) == sorted(contents)
    shared = ds.batch(1000, lanes=4)
    first, second = iter(jd.as_numpy(shared)), iter(jd.as_numpy(shared))
    rows = [next(first), next(first)]
    second.set_state(first.get_state())
    rows.append(next(second))
    every = np.frombuffer(b"".join(contents), "<u4")
    assert sorted(np.concatenate(rows).view("<u4").ravel()) == sorted(every)


def test_once_a_file_was_read_through_the_next_is_asked_for_all_at_once(cloud):
    cloud.files = {f"d/{n}": DATA for n in range(2)}
    one, other = _pinned(cloud.url + "/web/d/", None)
    _streamed(one)
    cloud.log.clear()
    assert (_streamed(other), len(cloud.log)) == (DATA, 1)


def test_a_file_with_no_version_is_judged_by_its_size(cloud):
    cloud.files = {"a": DATA}
    [name] = _pinned(cloud.url + "/web/a", None)
    name.url.found.marks = ()
    for size in (10, len(DATA) - 1):
        cloud.files = {"a": DATA[:size]}
        with pytest.raises(faults.Changed, match=f"now has {size}"):
            files.read_ranges([(name, 100, 200)])


def test_listed_names_keep_their_options_and_fingerprint(cloud, tmp_path):
    cloud.files = {f"d/{n}.txt": b"%d\n" % n for n in range(3)}

    def lines(key):
        cloud.fault = lambda request: None if request.headers["X-Key"] == key else 403
        pattern, options = cloud.url + "/web/d/*", {"headers": {"X-Key": key}}
        names = jd.Dataset.list_files(pattern, shuffle=False, storage_options=options)
        return list(jd.as_numpy(names.flat_map(jd.read_text_lines).cache(tmp_path / "cache")))

    assert lines("HUSH1") == ["0", "1", "2"]
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/**/*.arrow")}
    assert lines("HUSH2") == ["0", "1", "2"]
    assert {path: path.stat().st_mtime_ns for path in written} == written != {}
    assert not any(b"HUSH" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_a_chain_of_file_systems(cloud, tmp_path):
    cloud.files, options = {"a.csv": b"x\n1\n"}, {"simplecache": {"cache_storage": str(tmp_path)}}
    assert len(jd.read_csv(f"simplecache::{cloud.url}/web/a.csv", storage_options=options)) == 1


def test_a_table_is_fetched_once_though_nothing_can_be_kept(cloud, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE_BYTES", "0")
    cloud.files = {"a.csv": b"x\n" + b"".join(b"%d\n" % n for n in range(50_000))}
    assert len(jd.read_csv(cloud.url + "/web/a.csv")) == 50_000
    assert cloud.sent() == len(cloud.files["a.csv"])


def _told(caught):
    return "".join(traceback.format_exception(caught.value, limit=0))


def test_a_signed_url_shows_no_secret(cloud):
    cloud.files = {"a.txt.gz": gzip.compress(b"a\nb\n"), "bad.png": b"<html>", "a.csv": b"x\n1\n"}
    root = cloud.url.replace("//", "//me:HUSH1@") + "/web/"
    signed = lambda name: f"{root}{name}?X-Amz-Signature=HUSH2%2F&key=HUSH3"  # noqa: E731

    def guard(request):
        is_whole = request.query == {"X-Amz-Signature": "HUSH2/", "key": "HUSH3"}
        allowed = is_whole and "Authorization" in request.headers and request.method == "GET"
        return None if allowed else 403

    cloud.fault = guard
    for ds in [jd.read_text_lines(signed("a.txt.gz")), jd.read_csv(signed("a.csv"))]:
        elements = iter(jd.as_numpy(ds))
        assert next(elements) in ("a", {"x": 1})
        assert "HUSH" not in f"{ds!r} {ds.explain()} {json.dumps(elements.get_state())}"
    for name, fault in [("bad.png", guard), ("absent", guard), ("a", 403), ("a", 500)]:
        cloud.fault = fault if callable(fault) else lambda _, status=fault: status
        for read in (jd.io.decode_image, jd.read_tfrecords):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(remote, "PATIENCE_SECONDS", 0)
                with pytest.raises((OSError, ValueError), match=name) as caught:
                    len(read(signed(name)))
            assert "HUSH" not in _told(caught)


def test_signed_urls_as_elements_show_no_secret(cloud, recwarn):
    cloud.files = {"a": b"a\nb\n", "b": gzip.compress(b"%d\n" * 999 % (*range(999),))[:999]}
    signed = [f"{cloud.url}/web/{name}?sig=HUSH" for name in "ab"]
    names = jd.Dataset.list_files(signed, shuffle=False)
    assert list(jd.as_numpy(names)) == signed
    lines = names.flat_map(jd.read_text_lines)
    elements = iter(jd.as_numpy(lines.ignore_errors()))
    assert next(elements) == "a"
    shown = [json.dumps(elements.get_state()), lines.explain(), *elements]
    with pytest.raises(ValueError, match="web/b") as caught:
        list(jd.as_numpy(lines))
    assert recwarn
    assert "HUSH" not in f"{shown} {_told(caught)} {[str(w.message) for w in recwarn]}"


@pytest.mark.slow
def test_a_client_that_cannot_be_made_shows_no_secret(cloud, gcsfs, tmp_path):
    (keys := tmp_path / "HUSH").mkdir()
    root, options = cloud.place("gs")
    with pytest.raises(ValueError, match="Check storage_options") as caught:
        jd.read_csv(root + "a.csv", storage_options=options | {"token": str(keys)})
    assert "HUSH" not in _told(caught)


def test_a_name_keeps_what_chooses_the_file_and_forgets_its_signature():
    one, other, again = paths.items([f"https://h/a?id={n}&sig={s}" for n, s in ("1x", "2x", "1y")])
    assert one == again != other
    assert urls.revealed(paths.like(again, "https://h/b")) == "https://h/b?id=1&sig=y"
    assert urls.revealed(paths.like(one, "https://other/b")) == "https://other/b"
    for plain in ["hf://datasets/a/b@main/c", "abfs://box@account/a", "s3://b/a:1@2", "s3://b/a?"]:
        assert paths.items(plain) == [plain] == [urls.revealed(plain)]
    for typed in ["zip://a.csv::https://me:pw@h/b.zip?sig=pw", "ftp://me:pw@h/a::b"]:
        [name] = paths.items(typed)
        assert "pw" not in name
        assert urls.revealed(name) == typed


def test_two_readers_of_one_place_keep_their_own_credentials(cloud, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE_BYTES", "0")
    cloud.files, url = {"a": DATA}, cloud.url + "/web/a"
    [one], [other] = (_pinned(url, {"headers": {"X-Key": key}}) for key in (TOKEN, "other"))
    for at, (name, key) in enumerate([(one, TOKEN), (other, "other")] * 2, 1):
        files.read_ranges([(pickle.loads(pickle.dumps(name)), at, at + 1)])
        assert cloud.log[-1].headers["X-Key"] == key
    assert TOKEN not in f"{one!r} {one.stamp} {one.url.access!r}"
    with pytest.raises(TypeError, match="storage_options must be a dict"):
        jd.read_csv(url, storage_options="anon")


@pytest.mark.parametrize("query", ["", "?sig=HUSH"])
def test_a_file_that_changes_or_vanishes_is_not_left_out(cloud, forgetful, query):
    for later, kind in [({"a": b"c\nd\n"}, faults.Changed), ({}, FileNotFoundError)]:
        cloud.files = {"a": b"a\nb\n"}
        ds = jd.read_text_lines(f"{cloud.url}/web/a{query}").ignore_errors()
        cloud.files = later
        with pytest.raises(kind, match="since it was opened") as caught:
            list(jd.as_numpy(ds))
        assert "HUSH" not in _told(caught)


def test_a_wrong_option_is_no_damage(cloud):
    [name] = paths.items(cloud.url + "/web/a?sig=HUSH", {"heders": {}})
    with pytest.raises(ValueError, match="heders") as caught:
        files.read_bytes(name)
    assert not faults.is_damage(caught.value)


def test_answers_with_one_tag_for_other_askers_stay_apart(cloud):
    def answer(request):
        asker = f"{request.query}{request.headers['X-Key']}{request.headers['Authorization']}"
        return 200, hashlib.sha256(asker.encode()).digest(), {"ETag": '"its time and size"'}

    cloud.fault, url = answer, cloud.url + "/web/a"
    asked = [(f"{url}?{key}={n}", None) for key in ("token", "sr") for n in "12"]
    asked += [(url, {key: {"X-Key": n}}) for key in ("headers", "params") for n in "12"]
    asked += [(url.replace("//", f"//me:{n}@"), None) for n in "12"]
    assert len({files.read_bytes(_pinned(*each)[0]) for each in asked}) == len(asked)
    first, again = (files.read_bytes(files.pin(f"{url}?se={n}&sig={n}")) for n in "12")
    assert first == again


@pytest.mark.parametrize("in_session", [False, True])
def test_no_header_with_a_key_follows_a_redirect_to_another_server(cloud, in_session):
    elsewhere = f"http://localhost:{cloud.server_port}/web/d/"
    moves = {"/here/": "/away/", "/away/": elsewhere, "/here/a": elsewhere + "a"}
    cloud.files = {"d/a": b"a"}
    cloud.fault = lambda r: (302, b"", {"Location": moves[r.path]}) if r.path in moves else None
    options = {"headers": {"Private-Token": "HUSH", "Authorization": "HUSH", "User-Agent": "me"}}
    [name] = _pinned(cloud.url + "/here/", {"client_kwargs": options} if in_session else options)
    assert files.read_bytes(name) == b"a"
    for request in cloud.log:
        assert str(request.headers).count("HUSH") == 2 * (request.path in moves)
        assert request.headers["User-Agent"] == "me"
    assert not paths.like(name, elsewhere).access.options


@pytest.mark.slow
def test_gcs_gets_its_token_and_payer_and_not_the_webs_keys(cloud, gcsfs, monkeypatch):
    from google.oauth2.credentials import Credentials

    monkeypatch.setitem(fsspec.config.conf, "https", {"headers": {"X-Key": "HUSH"}})
    cloud.files, (root, options) = {"a": b"a"}, cloud.place("gs")
    options |= {"token": Credentials(TOKEN), "requester_pays": "payer"}
    assert files.read_bytes(paths.items(root + "a", options)[0]) == b"a"
    [request] = cloud.log
    assert request.headers["Authorization"] == f"Bearer {TOKEN}"
    assert (request.query["userProject"], request.headers["X-Key"]) == ("payer", None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_s3_reads_a_file_of_keys_again_when_they_expire(cloud, s3fs, tmp_path, monkeypatch):
    def allow(key):
        keys.write_text(f"[lab]\naws_access_key_id = {key}\naws_secret_access_key = made-up\n")
        cloud.fault = lambda r: (200, b"a") if key in r.headers["Authorization"] else (400, EXPIRED)

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys := tmp_path / "keys"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    [name] = paths.items("s3://bucket/a", {"endpoint_url": cloud.url, "profile": "lab"})
    for key in ("FIRST", "SECOND"):
        allow(key)
        assert files.read_bytes(name) == b"a"


def _is_signed(request):
    return "X-Amz-Signature" in request.query


def _s3_bytes(cloud, monkeypatch, refuse=lambda _: None, **options):
    """Reads one byte for each step. All steps but the first may use a signed address."""

    def answer(request):
        at = int(request.headers["Range"][6:].partition("-")[0])
        return refuse(request) or (206, DATA[at : at + 1], {"ETag": '"tag"'})

    monkeypatch.setattr(clients, "_UNSIGNED_READS", 1)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "FIRST")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "HUSH")
    cloud.fault, options = answer, {"endpoint_url": cloud.url, **options}
    [name] = paths.items("s3://bucket/a", options)
    name = files.pin(paths.like(name, name, urls.Found(False, len(DATA), ("tag",))))
    return (files.read_ranges([(name, n, n + 1)])[0] for n in range(5))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
class TestSignedAddresses:
    @pytest.mark.parametrize("refusal", [None, 403, 301, (302, b"", {"Location": "/login"})])
    def test_serve_unless_they_fail(self, cloud, s3fs, monkeypatch, refusal):
        reads = _s3_bytes(cloud, monkeypatch, lambda request: _is_signed(request) and refusal)
        assert b"".join(reads) == DATA[:5]
        assert sum(map(_is_signed, cloud.log)) == (1 if refusal else 4)
        assert {request.path for request in cloud.log} == {"/bucket/a"}

    def test_have_the_stores_keys_until_those_expire(self, cloud, s3fs, monkeypatch):
        def refuse(request):
            is_old = "FIRST" in f"{request.query}{request.headers}"
            return len(cloud.log) > 2 and is_old and (400, EXPIRED)

        next(reads := _s3_bytes(cloud, monkeypatch, refuse))
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "SECOND")
        assert b"".join(reads) == DATA[1:5]
        keys = [r.query["X-Amz-Credential"].split("/")[0] for r in cloud.log if _is_signed(r)]
        assert (keys[0], keys[-1]) == ("FIRST", "SECOND")

    def test_are_not_used_past_a_proxy(self, cloud, s3fs, monkeypatch):
        monkeypatch.setenv("http_proxy", cloud.url)
        assert b"".join(_s3_bytes(cloud, monkeypatch)) == DATA[:5]
        assert not any(map(_is_signed, cloud.log))

    def test_are_signed_again_before_they_expire(self, cloud, s3fs, monkeypatch):
        reads = _s3_bytes(cloud, monkeypatch)
        for seconds in 0, 0, 900:
            monkeypatch.setattr(clients, "_SIGNED_SECONDS", seconds)
            next(reads)
        assert cloud.log[-1].query["X-Amz-Expires"] == "900"

    @pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
    def test_trust_what_botocore_was_told_to(self, cloud, s3fs, monkeypatch, tmp_path):
        make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
        names = "subjectAltName=IP:127.0.0.1"
        subprocess.run([*make.split(), "-addext", names], cwd=tmp_path, check=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
        cloud.socket = context.wrap_socket(cloud.socket, server_side=True)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "cert"))
        reads = _s3_bytes(cloud, monkeypatch, endpoint_url=cloud.url.replace("http", "https"))
        assert b"".join(reads) == DATA[:5]
        assert sum(map(_is_signed, cloud.log)) == 4

    @pytest.mark.parametrize(
        "options",
        [
            {"requester_pays": True},
            {"config_kwargs": {"read_timeout": 300}},
            {"client_kwargs": {"verify": False}},
        ],
    )
    def test_are_not_used_where_an_option_would_be_lost(self, cloud, s3fs, monkeypatch, options):
        assert b"".join(_s3_bytes(cloud, monkeypatch, **options)) == DATA[:5]
        assert not any(map(_is_signed, cloud.log))

    @pytest.mark.parametrize(
        ("refusal", "kind", "words"),
        [
            ((403, b"<Error><Code>AccessDenied</Code></Error>"), PermissionError, "No permission"),
            ((416, b"<Error><Code>InvalidRange</Code></Error>"), faults.Changed, r"opened\. Make"),
        ],
    )
    def test_show_in_no_error(self, cloud, s3fs, monkeypatch, refusal, kind, words):
        reads = _s3_bytes(cloud, monkeypatch, lambda _: len(cloud.log) > 2 and refusal)
        with pytest.raises(kind, match=words) as raised:
            list(reads)
        shown = "".join(traceback.format_exception(raised.value))
        assert "HUSH" not in shown
        assert "X-Amz" not in shown


def test_a_redirect_to_nowhere_is_not_taken_for_the_file(cloud, forgetful):
    cloud.fault = lambda _: (301, b"moved")
    for read in files.read_bytes, files.pin:
        with pytest.raises(faults.Unreachable, match="301"):
            read(cloud.url + "/web/a")


def test_a_query_does_not_spoil_a_name_with_a_space(cloud):
    cloud.files = {"a b é": b"a"}
    assert files.read_bytes(cloud.url + "/web/a b é?sig=a%2Bb") == b"a"
    assert cloud.log[0].query == {"sig": "a+b"}


def test_only_the_options_that_place_a_store_may_be_shown():
    options = {"endpoint_url": "there", "headers": {"X-Endpoint-Key": "HUSH", "Passport": "HUSH"}}
    assert urls.Access(options).place() == ["there"]
    with pytest.raises(TypeError, match="Expected a path") as caught:
        paths.items([["https://me:HUSH@h/a?sig=HUSH"]])
    assert "HUSH" not in str(caught.value)


def test_a_store_that_limits_the_rate_is_waited_for_from_the_start(cloud):
    cloud.files, limited = {"a": b"a"}, iter([429] * 20)
    cloud.fault = lambda _: next(limited, None)
    assert files.read_bytes(cloud.url + "/web/a") == b"a"


def test_only_a_store_that_has_answered_is_waited_for(cloud):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(faults.Unreachable, match="after 6 attempts"):
            jd.read_csv(f"http://127.0.0.1:{unheard.getsockname()[1]}/a.csv")
    cloud.files, away = {"a": DATA}, iter([None] + [503] * 40)
    cloud.fault = lambda _: next(away, None)
    assert _streamed(files.pin(cloud.url + "/web/a")) == DATA


def test_closing_an_iterator_ends_its_retries(cloud, monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 60)
    earlier = set(threading.enumerate())
    cloud.files, asked = {"d/a/0.png": _png(0), "d/b/1.png": _png(1)}, threading.Event()
    elements = iter(jd.read_image_folder(cloud.url + "/web/d/", decode=False).repeat().batch(2))
    next(elements)
    cloud.fault = lambda _: asked.set() or 503

    def drain():
        with pytest.raises(BaseException):  # noqa: B017, PT011
            sum(1 for _ in elements)

    (consumer := threading.Thread(target=drain)).start()
    assert asked.wait(30)
    own = [thread for thread in set(threading.enumerate()) - earlier if thread.name == "jaxdata"]
    elements.close()
    assert own
    for thread in (consumer, *own):
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.slow
def test_s3(s3, monkeypatch):
    s3.put({f"d/{n:02}": DATA[n : n + 300_000] for n in range(40)})
    names = _pinned(s3.url + "/d/*", s3.options)
    assert s3.proxy.counts(reset=True).requests == 1
    s3.proxy.set(fail=0.05, cut=0.05)
    s3.proxy.go_away(4)
    asked = [(name, at, at + 1000) for name in names for at in (0, 100_000, 200_000)]
    assert files.read_ranges(asked) == [DATA[int(n[-2:]) :][i:j] for n, i, j in asked]
    assert [_streamed(name) for name in names[:20]] == [DATA[n : n + 300_000] for n in range(20)]
    assert s3.proxy.counts().bytes < 1.1 * 20 * 300_000
    s3.proxy.set()
    writing.put(names[30], DATA[:300_000])
    with pytest.raises(faults.Changed):
        _streamed(names[30])
    assert files.read_bytes(paths.like(names[30], str(names[30]))) == DATA[:300_000]
    writing.delete(names[30])
    assert len(_pinned(s3.url + "/d", s3.options)) == 39
    with pytest.raises(PermissionError) as caught:
        _pinned(s3.url + "/d/*", s3.options | {"secret": "a-wrong-secret"})
    assert "a-wrong-secret" not in _told(caught)


@pytest.mark.slow
def test_s3_with_odd_names_and_a_file_that_shrinks(s3):
    odd = {f"d/{name}": DATA[n : n + 9999] for n, name in enumerate(["a", "b c+é", "c%20=~&#"])}
    s3.put(odd)
    names = _pinned(s3.url + "/d", s3.options)
    [again] = _pinned(s3.url + "/d/a", s3.options)
    s3.proxy.counts(reset=True)
    assert [files.read_ranges([(n, 5, 9)])[0] for n in names] == [v[5:9] for v in odd.values()]
    assert s3.proxy.counts().requests == 3
    s3.put({"d/a": b"short"})
    for name in (names[0], again):
        with pytest.raises(faults.Changed):
            files.read_ranges([(name, 100, 200)])
