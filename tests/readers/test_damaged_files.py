"""Properties of the parsers: sound files come back whole, and damage never goes unnamed."""

import csv
import functools
import io
import pathlib
import tempfile
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reader_files as files
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reader_files import save, source

import jaxdata as jd

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def damaged(draw, data, within=None):
    """`data` after one to three flips, cuts, insertions, deletions or zeroed runs."""
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, max(min(len(data), within or len(data)) - 1, 0)))
        size = draw(st.integers(1, 24))
        kind = draw(st.sampled_from(["flip", "flip", "cut", "insert", "delete", "zero"]))
        if kind == "flip" and data:
            data = files.flip(data, at, draw(st.integers(1, 255)))
        elif kind == "cut":
            data = data[:at]
        elif kind == "insert":
            data = data[:at] + draw(st.binary(min_size=1, max_size=24)) + data[at:]
        else:
            data = data[:at] + bytes(size if kind == "zero" else 0) + data[at + size :]
    return data


def _rows(ds):
    """Read straight from the source, which is quicker than a pipeline for each example."""
    if not len(ds):
        return []
    found = source(ds).read(np.arange(len(ds)))

    def cell(column, i):
        return np.asarray(column[i], object).tolist()

    if isinstance(found, dict):
        return [{name: cell(column, i) for name, column in found.items()} for i in range(len(ds))]
    return [cell(found, i) for i in range(len(ds))]


def _outcome(read, data, name="suspect"):
    """The rows, or None after an error that names the file."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* as damaged")
        path, message = save(pathlib.Path(folder, name), data), None
        try:
            return _rows(read(path))
        except (ValueError, FileNotFoundError) as error:
            message = str(error)
    assert name in message
    return None


_VALUES = {
    "i": st.integers(-(2**63), 2**63 - 1),
    "f": st.floats(width=32, allow_nan=False),
    "b": st.binary(max_size=4),
}
_EXAMPLES = st.fixed_dictionaries(
    {}, optional={k: st.lists(v, max_size=3) for k, v in _VALUES.items()}
)


@seeded
@given(st.lists(_EXAMPLES, min_size=1, max_size=6))
def test_examples_come_back(examples):
    data = files.tfrecords(files.example(n=0, **example) for example in examples)
    for row, example in zip(_outcome(jd.read_tfrecords, data), examples, strict=True):
        for key in _VALUES:
            values = row.get(key, [])
            assert (values if isinstance(values, list) else [values]) == example.get(key, [])


_RECORDS = [{"n": n, "text": b"ab" * n} for n in range(8)]
_PAYLOADS = [files.example(**record) for record in _RECORDS]
_TFRECORDS = files.tfrecords(_PAYLOADS)


@seeded
@given(damaged(_TFRECORDS) | damaged(files.gz(_TFRECORDS)))
def test_tfrecords_are_never_wrong(data):
    assert _outcome(jd.read_tfrecords, _TFRECORDS) == _RECORDS
    strict = _outcome(jd.read_tfrecords, data)
    kept = _outcome(lambda path: jd.read_tfrecords(path, skip_bad=True), data) or []
    assert kept == [record for record in _RECORDS if record in kept]
    assert strict in (None, kept)
    if len(data) == len(_TFRECORDS):  # Nothing has moved, so all that is intact must be found.
        for record, payload in zip(_RECORDS, _PAYLOADS, strict=True):
            assert record in kept or files.tfrecords([payload]) not in data


@seeded
@given(damaged(_PAYLOADS[3]))
def test_a_bad_payload_never_changes_its_neighbours(payload):
    data = files.tfrecords([_PAYLOADS[1], payload, _PAYLOADS[2]])
    if rows := _outcome(lambda path: jd.read_tfrecords(path, skip_bad=True), data):
        for row, record in [(rows[0], _RECORDS[1]), (rows[-1], _RECORDS[2])]:
            assert all(row[key] in (value, [value]) for key, value in record.items())


@pytest.mark.parametrize("classes", [10, 100])
@seeded
@given(data=st.data())
def test_cifar(classes, data):
    _, labels, binary, pickled = files.cifar(2, classes)
    for sound in (binary, pickled):
        assert [row["label"] for row in _outcome(jd.read_cifar, sound)] == labels.tolist()
    ends = data.draw(damaged(pickled, 200)), pickled[:-100] + data.draw(damaged(pickled[-100:]))
    for suspect in [*ends, data.draw(damaged(binary))]:
        rows = _outcome(jd.read_cifar, suspect) or []
        assert all(
            0 <= row["label"] < 100 and np.shape(row["image"]) == (32, 32, 3) for row in rows
        )
    rows = _outcome(jd.read_cifar, data.draw(damaged(files.gz(binary))))
    assert rows is None or [row["label"] for row in rows] == labels.tolist()


_IMAGES = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


@seeded
@given(damaged(files.idx(_IMAGES)), damaged(files.gz(files.idx(_IMAGES))))
def test_idx(plain, packed):
    def read(path):
        return jd.read_idx([path, save(path.with_name("l"), files.idx(np.uint8([0, 1])))])

    assert len(_outcome(read, files.gz(files.idx(_IMAGES)))) == 2
    rows = _outcome(read, plain)
    assert rows is None or len(rows) == 2
    rows = _outcome(read, packed)
    assert rows is None or [row["image"] for row in rows] == _IMAGES[..., None].tolist()


_WORDS = st.text('ab é,;|\t"\n#', max_size=6).map(lambda text: f"x{text}x")
_CELLS = {
    "whole": st.integers(-(2**63), 2**63 - 1),
    "real": st.integers(-(10**7), 10**7).map(lambda n: n / 4),
    "words": _WORDS,
    "flag": st.booleans(),
    "day": st.dates(),
}


@seeded
@given(
    st.lists(st.fixed_dictionaries(_CELLS), min_size=1, max_size=5),
    st.permutations(list(_CELLS)),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "Title\r\n", "Made by,me\n\n"]),
)
def test_tables_come_back(rows, names, delimiter, quoting, encoding, title):
    out = io.StringIO()
    writer = csv.DictWriter(out, names, delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    # One accent is too few to tell a code page by.
    read = functools.partial(jd.read_csv, encoding=encoding if encoding == "cp1252" else None)
    assert _outcome(read, (title + out.getvalue()).encode(encoding)) == rows


_TABLE = b'Title\n\na;b;c;d\n1;"x;y";0,5;31.01.2024\n2;z;1.234,5;01.02.2024\n3;;;\n'


@seeded
@given(damaged(_TABLE) | st.text('1a,;."\n\t -/:#', max_size=30).map(str.encode))
def test_any_text_is_a_table_or_a_named_error(data):
    assert len(_outcome(jd.read_csv, _TABLE)) == 3
    _outcome(jd.read_csv, data)


@seeded
@given(damaged(files.gz(_TABLE)).filter(lambda data: data.startswith(b"\x1f\x8b\x08")))
def test_a_compressed_table_is_never_wrong(data):
    sound = _outcome(jd.read_csv, files.gz(_TABLE))
    assert [row["a"] for row in sound] == [1, 2, 3]
    assert str(_outcome(jd.read_csv, data)) in ("None", str(sound))


def _parquet():
    sink = io.BytesIO()
    table = pa.table({"n": [1, None, 3], "t": ["a", "b", "c"], "l": [[1], [], [2, 3]]})
    pq.write_table(table, sink, row_group_size=2, write_page_checksum=True, store_schema=False)
    return sink.getvalue()


@seeded
@given(damaged(_parquet()))
def test_parquet_gives_rows_or_a_named_error(data):
    assert [row["t"] for row in _outcome(jd.read_parquet, _parquet())] == ["a", "b", "c"]
    _outcome(jd.read_parquet, data)


@pytest.fixture(scope="module")
def array_record(tmp_path_factory):
    pytest.importorskip("array_record")
    return files.array_records(tmp_path_factory.mktemp("sound") / "a", _PAYLOADS).read_bytes()


@seeded
@given(st.data())
def test_array_records_are_never_wrong(array_record, data):
    assert _outcome(jd.read_array_records, array_record) == _RECORDS
    # Nearly all of the file is padding. The records and index come first, and a postscript last.
    start = data.draw(st.sampled_from([0, 0, len(array_record) - 2**16]))
    suspect = array_record[:start] + data.draw(damaged(array_record[start:], 900))
    if data.draw(st.booleans()):
        suspect = suspect.ljust(len(array_record), b"\0")[: len(array_record)]
    assert _outcome(jd.read_array_records, suspect) in (None, _RECORDS)
    kept = _outcome(lambda path: jd.read_array_records(path, skip_bad=True), suspect) or []
    assert kept == [record for record in _RECORDS if record in kept]
