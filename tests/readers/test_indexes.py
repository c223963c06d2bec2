"""Indexes last, are never trusted when stale or damaged, and are not made until needed."""

import collections
import gzip
import importlib.util
import io
import json
import os
import pathlib
import pickle
import random
import shutil
import tarfile

import numpy as np
import pytest
import reader_files as files
from click.testing import CliRunner
from reader_files import lists, save, source

import jaxdata as jd
from jaxdata._adapters.stream import LaneTurn
from jaxdata._cli.main import main
from jaxdata._sources import record_format
from jaxdata._sources.formats import index, indexing
from jaxdata._sources.formats.record_file import RecordFile
from jaxdata._storage.files import Pinned

FROZEN = pathlib.Path(__file__).parents[1] / "formats" / "index_v1"


def _tar(rows, suffixes=("id", "txt")):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as tar:
        for n, text in rows:
            for suffix in suffixes:
                data = b"%d" % n if suffix == "id" else text.encode()
                info = tarfile.TarInfo(f"{n}.{suffix}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def _examples(rows):
    return [files.example(id=n, txt=text.encode()) for n, text in rows]


def _array_record(options):
    def make(rows, folder):
        pytest.importorskip("array_record")
        return files.array_records(folder / ".made", _examples(rows), options).read_bytes()

    return make


def _json(rows, end="\n"):
    return "".join(json.dumps({"id": n, "txt": t}) + end * (1 + (n % 7 == 0)) for n, t in rows)


KINDS = {
    "tfrecord": (jd.read_tfrecords, lambda rows, _: files.tfrecords(_examples(rows))),
    "tfrecord.gz": (jd.read_tfrecords, lambda r, _: files.gz(files.tfrecords(_examples(r)))),
    "array_record": (jd.read_array_records, _array_record("group_size:1")),
    "7.array_record": (jd.read_array_records, _array_record("group_size:7,brotli")),
    "tar": (jd.read_webdataset, lambda rows, _: _tar(rows)),
    "jsonl": (jd.read_json_lines, lambda rows, _: _json(rows).encode()),
    "16.jsonl": (jd.read_json_lines, lambda rows, _: _json(rows, "\r\n").encode("utf-16")),
    "tar.gz": (jd.read_webdataset, lambda rows, _: files.gz(_tar(rows))),
    "jsonl.gz": (jd.read_json_lines, lambda rows, _: files.gz(_json(rows).encode())),
}
INDEXED = list(KINDS)[:-2]
PLAIN = ["tfrecord", "array_record", "tar", "jsonl"]


def write(folder, kind, counts=(30, 0, 600), seed=0, width=40):
    """Returns the reader, and the id and text of each record."""
    rng, rows = random.Random(seed), []
    folder.mkdir(exist_ok=True)
    for shard, count in enumerate(counts):
        own = [(len(rows) + n, rng.randbytes(rng.randrange(width)).hex()) for n in range(count)]
        save(folder / f"{shard:04}.{kind}", KINDS[kind][1](own, folder))
        rows += own
    return KINDS[kind][0], rows


def pairs(columns):
    texts = (text.decode() if isinstance(text, bytes) else text for text in columns["txt"])
    return list(zip(columns["id"].tolist(), texts, strict=True))


def check(ds, rows, count=None):
    order = np.random.default_rng(0).permutation(len(rows))[:count]
    assert len(ds) == len(rows)
    assert pairs(source(ds).read(order)) == [rows[at] for at in order]


def streams(ds):
    stage = ds._stage
    return (stage.stream if stage.is_stream else stage.source).by_file()


def streamed(file, mark=None, turn=LaneTurn(), report=None):  # noqa: B008
    def refuse(error):
        raise error

    pieces = list(file.pieces(mark, report or refuse, turn))
    return [x for p in pieces for x in pairs(p.rows)], [m for p in pieces for m in p.marks]


def prepare(reader, pattern, tmp_path):
    config = f"datasets:\n  train:\n    - {reader.__name__}: {json.dumps(str(pattern))}\n"
    result = CliRunner().invoke(
        main, ["prepare", str(save(tmp_path / "c.yaml", config)), "--indexes"]
    )
    assert result.exit_code == 0, result.output
    assert index.BESIDE in result.output


@pytest.fixture
def scans(monkeypatch):
    """The base names of the files that are scanned. None counts as tiny."""
    monkeypatch.setattr(index, "TINY_BYTES", -1)
    names, scan = [], RecordFile.scan
    monkeypatch.setattr(
        RecordFile, "scan", lambda file: names.append(os.path.basename(file.path)) or scan(file)
    )
    return names


@pytest.fixture
def large(monkeypatch):
    """Every set counts as too large to be indexed at once."""
    monkeypatch.setattr(record_format, "SMALL_BYTES", 0)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("kind", KINDS)
def test_lanes_get_each_record_once_and_resume_anywhere(tmp_path, kind, large, scans):
    read, rows = write(tmp_path, kind, (9, 0, 300), width=3000)
    first, empty, last = streams(read(tmp_path))
    assert (streamed(first)[0], streamed(empty)[0]) == (rows[:9], [])
    for turn in LaneTurn(0, 1), LaneTurn(1, 2), LaneTurn(2, 5):
        found, marks = streamed(last, turn=turn)
        assert found == rows[9:][turn.first :: turn.of]
        for at in 1, 41, len(found) - 1:
            assert streamed(last, json.loads(json.dumps(marks[at])), turn) == (
                found[at:],
                marks[at:],
            )
    assert not scans or "array_record" in kind  # Its footer is an index.


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", ["tfrecord", "tar", "jsonl"])
def test_a_resume_reads_nothing_before_its_mark(tmp_path, kind, large, monkeypatch):
    read, rows = write(tmp_path, kind, [200], width=3000)
    [file] = streams(read(tmp_path))
    mark = streamed(file)[1][190]
    monkeypatch.setattr(Pinned, "check", lambda *_: None)
    with open(file.name, "r+b") as data:
        data.write(b"\xff" * 200_000)
    assert streamed(file, mark)[0] == rows[190:]


def test_a_stream_of_tfrecords_reports_damage_and_goes_on(tmp_path, large):
    frames = [files.tfrecords([each]) for each in _examples((n, "ab") for n in range(6))]
    frames[1], frames[4] = files.flip(frames[1], 14), files.flip(frames[4], 2)
    path, errors = save(tmp_path / "a", b"".join(frames)), []
    with pytest.raises(ValueError, match=f"damaged at offset {len(frames[0])}: the record there"):
        jd.read_tfrecords(path)
    [file] = streams(jd.read_tfrecords(path, parse=False))
    assert [m[0] for p in file.pieces(None, errors.append) for m in p.marks] == [0, 2, 3]
    assert ["the rest of the file" in str(error) for error in errors] == [False, True]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", PLAIN)
def test_damage_past_the_sample_is_met_by_the_first_length(tmp_path, kind, large):
    read, _ = write(tmp_path, kind, [2] * 40)
    path = tmp_path / f"0002.{kind}"
    save(path, path.read_bytes()[:50])
    ds = read(tmp_path)
    for attempt in lambda: list(map(streamed, streams(ds))), lambda: files.whole(ds):
        with pytest.raises(ValueError, match=path.name):
            attempt()


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("kind", INDEXED)
def test_a_second_start_scans_and_learns_nothing(tmp_path, kind, scans, monkeypatch):
    read, rows = write(tmp_path, kind)
    spec = read(tmp_path).element_spec
    assert len(scans) == 3
    monkeypatch.setattr(record_format.RecordFormat, "_learn", None)
    check(ds := read(tmp_path), rows)
    check(pickle.loads(pickle.dumps(ds)), rows)
    assert (len(scans), ds.element_spec) == (3, spec)


@pytest.mark.parametrize("kind", PLAIN)
def test_only_a_changed_file_is_indexed_again(tmp_path, kind, scans):
    read, rows = write(tmp_path / "a", kind, [5, 5])
    read(tmp_path / "a")
    path, status = tmp_path / "a" / f"0001.{kind}", (tmp_path / "a" / f"0001.{kind}").stat()
    rows[5:] = rows[:4:-1]
    path.write_bytes(KINDS[kind][1](rows[5:], tmp_path))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    check(read(tmp_path / "a"), rows)
    assert scans[2:] == [path.name]


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("seed", range(16))
def test_a_damaged_index_is_made_again(tmp_path, cache_folder, seed, scans):
    rng = random.Random(seed)
    read, rows = write(tmp_path / "a", PLAIN[seed % 4])
    prepare(read, tmp_path / "a", tmp_path)
    stored = [*cache_folder.glob("*/kept/*/*"), tmp_path / "a" / index.BESIDE]
    contents = [path.read_bytes() for path in stored]
    for _ in range(4):
        for path, data in zip(stored, contents, strict=True):
            at, other = rng.randrange(len(data)), rng.choice(contents)
            forms = [
                data,
                data[:at],
                files.flip(data, at),
                data[:at] + other[at:],
                bytes(len(data)),
            ]
            path.write_bytes(rng.choice(forms))
        check(read(tmp_path / "a"), rows)


@pytest.mark.parametrize("room", ["0", "1e9"])
def test_pages_are_not_all_held_and_the_cache_may_go(
    tmp_path, cache_folder, monkeypatch, room, scans
):
    monkeypatch.setenv("JAXDATA_CACHE_BYTES", room)
    monkeypatch.setattr(index, "HELD_PAGES", 0)
    read, rows = write(tmp_path, "tar", [300, 300])
    check(ds := read(tmp_path), rows)
    for _ in range(2):
        shutil.rmtree(cache_folder, ignore_errors=True)
        check(ds, rows)
    assert len(scans) == (2 if room == "0" else 4)
    assert not any(file._held for file in source(ds).record_files())


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("kind", INDEXED)
def test_prepare_serves_other_machines(tmp_path, cache_folder, kind, scans):
    read, rows = write(tmp_path / "a", kind)
    prepare(read, tmp_path / "a" / "0000*", tmp_path)
    prepare(read, tmp_path / "a" / "000[12]*", tmp_path)
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    for pattern in "a", "a/*", "copy/**":
        shutil.rmtree(cache_folder)
        check(read(tmp_path / pattern), rows)
    assert len(scans) == 3


@pytest.mark.parametrize("in_place", [True, False])
def test_a_prepared_index_is_not_used_for_other_content(tmp_path, in_place):
    path = save(tmp_path / "a" / "x.txt", "a\nbcd\n")
    prepare(jd.read_text_lines, path, tmp_path)
    status, other = path.stat(), path if in_place else tmp_path / "other"
    os.utime(save(other, "a\nb\nc\n"), ns=(status.st_atime_ns, status.st_mtime_ns))
    other.replace(path)
    assert lists(jd.read_text_lines(path)) == ["a", "b", "c"]


@pytest.mark.parametrize("order", [[], [2999], [9]])
def test_a_copy_that_differs_between_its_samples_is_refused(tmp_path, order):
    data = (b"x" * 99 + b"\n") * 30_000
    prepare(jd.read_text_lines, path := save(tmp_path / "a" / "x.txt", data), tmp_path)
    status = path.stat()
    other = save(tmp_path / "b", data[:300_050] + b"\n" + b"y" * 120 + data[300_171:])
    os.utime(other, ns=(status.st_atime_ns, status.st_mtime_ns))
    other.replace(path)
    with pytest.raises(ValueError, match=r"x\.txt differs from its index"):
        source(jd.read_text_lines(path)).read(np.array([*order, 3000]))
    path.touch()
    assert jd.read_text_lines(path)[3000] == "x" * 50


def test_tiny_files_share_one_note(tmp_path, cache_folder, monkeypatch):
    read, rows = write(tmp_path / "a", "jsonl", [3] * 20)
    read(tmp_path / "a")
    assert len([*cache_folder.glob("*/kept/*/*")]) == 2  # Their counts, and their fields.
    with monkeypatch.context() as patch:
        patch.setattr(RecordFile, "scan", None)
        ds = read(tmp_path / "a")
        assert len(ds) == 60
    check(pickle.loads(pickle.dumps(ds)), rows)
    check(ds, rows)


def test_the_frozen_index(store, scans):
    store.files = {path.name: path.read_bytes() for path in FROZEN.iterdir()}
    store.files[index.BESIDE] = store.files.pop("index")
    rows = [(n, "ab" * n) for n in range(9)]
    store.files |= {f"a.{kind}": gzip.decompress(store.files[f"a.{kind}.gz"]) for kind in PLAIN}
    for kind in "tfrecord", "tar", "jsonl":
        check(ds := KINDS[kind][0](f"{store.url}a.{kind}"), rows)
    assert source(ds).locate(8).startswith("line 11 ")
    if importlib.util.find_spec("array_record"):
        ds = jd.read_array_records(f"{store.url}a.array_record", parse=False)
        assert lists(ds) == _examples(rows)
    assert not scans


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", PLAIN)
def test_a_store_is_asked_only_for_a_sample_and_the_rows(tmp_path, store, monkeypatch, kind, scans):
    read, rows = write(tmp_path, kind, [40] * 24, width=4000)
    store.files = {path.name: path.read_bytes() for path in tmp_path.glob("0*")}
    asked = collections.Counter()

    def note(_, request):
        if request.command == "GET" and (data := store.files.get(request.path[1:])):
            start, _, last = request.headers.get("Range", "bytes=0-")[6:].partition("-")
            asked[request.path] += len(data[int(start) : int(last or len(data)) + 1])

    store.fault, pattern = note, f"{store.url}{{0000..0023}}.{kind}"
    ds = read(pattern)
    assert len(asked) == 2
    assert not scans or kind == "array_record"
    indexing.index_all(own := source(ds).record_files())
    monkeypatch.setattr(
        indexing.writing, "put", lambda _, x: store.files.update({index.BESIDE: x.read_bytes()})
    )
    indexing.write_beside(own)
    monkeypatch.setattr(index, "_WHOLE_BYTES", 0)
    ds = read(pattern)
    scans.clear(), asked.clear()
    check(ds, rows, 48)
    del asked[f"/{index.BESIDE}"]
    assert not scans
    assert 0 < asked.total() < 0.08 * sum(map(len, store.files.values()))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", ["tfrecord", "tar", "jsonl"])
def test_a_sound_record_that_a_stores_sample_missed_is_never_left_out(tmp_path, store, kind):
    read, rows = write(tmp_path, kind, [2] * 9)
    store.files = {path.name: path.read_bytes() for path in tmp_path.glob("0*")}
    store.files[f"0004.{kind}"], fix = {
        "tfrecord": (files.tfrecords([files.example(id=[8, 9], txt=b"")]), {"skip_bad": True}),
        "tar": (_tar([(8, "")], ["id", "txt", "json"]), {"columns": ["id", "txt"]}),
        "jsonl": (b'{"id": "eight", "txt": ""}', {"dtypes": {"id": str}}),
    }[kind]
    pattern = f"{store.url}{{0000..0008}}.{kind}"
    ds = read(pattern).ignore_errors()
    for way in ds, ds.batch(2, pad_remainder=True, lanes=2):
        with pytest.raises(ValueError, match=f"0004.*{min(fix)}="):
            list(jd.as_numpy(way))
    assert len(lists(read(pattern, **fix))) == len(rows) - 1


def test_a_few_compressed_files_in_a_store_are_not_all_looked_at(tmp_path, store):
    read, _ = write(tmp_path, "jsonl.gz", [100] * 8, width=4000)
    store.files, asked = {path.name: path.read_bytes() for path in tmp_path.glob("0*")}, set()
    store.fault = lambda _, request: asked.add(request.path) if request.command == "GET" else None
    read(f"{store.url}{{0000..0007}}.jsonl.gz")
    assert asked == {"/0000.jsonl.gz", "/0007.jsonl.gz"}


def test_what_a_probe_finds_deep_in_a_large_file_counts(tmp_path, large, monkeypatch):
    monkeypatch.setattr(record_format, "_PROBED_RECORDS", 64)
    numbers = [*range(500), *[0.5] * 500]
    path = save(tmp_path / "a", "".join(f'{{"x": {x}}}\n' for x in numbers))
    assert files.whole(jd.read_json_lines(path))["x"].tolist() == numbers
    path = save(
        tmp_path / "b", files.tfrecords(files.example(x=[1] * (1 + n // 500)) for n in range(999))
    )
    assert jd.read_tfrecords(path).element_spec["x"].shape == (None,)


def test_a_compressed_file_that_no_probe_met_is_still_read(tmp_path, large):
    read, rows = write(tmp_path, "jsonl", [2] * 40)
    save(tmp_path / "0002.jsonl", files.gz((tmp_path / "0002.jsonl").read_bytes()))
    check(ds := read(tmp_path), rows)
    assert streamed(streams(ds)[2])[0] == rows[4:6]


def test_a_large_tar_whose_files_lie_apart(tmp_path, large, monkeypatch):
    monkeypatch.setattr(record_format, "_PROBED_RECORDS", 2)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for suffix, n in ((suffix, n) for suffix in ("txt", "id") for n in range(5)):
            tar.add(save(tmp_path / "f", str(n)), f"{n}.{suffix}")
    check(ds := jd.read_webdataset(tmp_path / "a.tar"), [(n, str(n)) for n in range(5)])
    with pytest.raises(ValueError, match="sort=name"):
        streamed(streams(ds)[0])


@pytest.mark.slow
def test_array_records_hold_no_descriptors(tmp_path):
    read, rows = write(tmp_path, "array_record", [2] * 200)
    before = len(os.listdir("/dev/fd"))
    check(ds := read(tmp_path), rows)
    assert len(os.listdir("/dev/fd")) <= before + 2, ds


def test_array_records_that_stay_open_are_checked_like_the_others(tmp_path):
    pytest.importorskip("array_record")
    payloads = [b"<%d>" % n for n in range(3000)]
    files.array_records(tmp_path / "a", payloads[:9], "group_size:1")
    path = files.array_records(tmp_path / "b", payloads[9:], "group_size:1,uncompressed")
    save(path, files.flip(data := path.read_bytes(), data.index(b"<2009>")))
    records = source(jd.read_array_records([tmp_path / "a", path], parse=False))
    for _ in range(2):
        assert records.read(np.array([2999, 3, 9])).tolist() == [b"<2999>", b"<3>", b"<9>"]
        with pytest.raises(ValueError, match="b is damaged at record 2000"):
            records.read(np.arange(2000, 2020))
    records = source(jd.read_array_records(path, parse=False))
    records.read(np.array([0]))
    save(path, data)
    with pytest.raises(ValueError, match="b has changed"):
        records.read(np.array([0]))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("seed", range(12))
def test_array_records_of_any_layout(tmp_path, seed):
    pytest.importorskip("array_record")
    rng = random.Random(seed)
    sizes = rng.choice([[0], [0, 9], [1, 70_000, 65_400], range(3000)])
    count = rng.randrange(1, 40 if 70_000 in sizes else 3000)
    payloads = [rng.randbytes(rng.choice(sizes)) for _ in range(count)]
    options = [
        f"group_size:{rng.choice([1, 3, 1000, 65536])}",
        rng.choice(["uncompressed", "zstd", "snappy"]),
    ]
    options += rng.sample(["transpose", "pad_to_block_boundary"], rng.randrange(3))
    path = files.array_records(tmp_path / "a", payloads, ",".join(options))
    ds, order = jd.read_array_records(path, parse=False), rng.choices(range(count), k=500)
    assert source(ds).read(np.array(order)).tolist() == [payloads[at] for at in order]
    assert [x for piece in streams(ds)[0].pieces(None, print) for x in piece.rows] == payloads
