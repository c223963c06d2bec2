import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reader_files import flip, lists, save, source, whole

import jaxdata as jd
from jaxdata._sources.parquet import rows as row_groups
from jaxdata._sources.parquet.file import ParquetFile
from jaxdata._storage import limits

NAN = float("nan")
DAY = datetime.date(2024, 1, 31)
NOON = datetime.datetime(2024, 1, 31, 12)


def _write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([1, 2, 3], pa.uint8()), np.uint8([1, 2, 3])),
        (pa.array([1, 2, 2**62 + 1]), np.array([1, 2, 2**62 + 1])),
        (pa.array([1, 2, None]), np.array([1, 2, NAN])),
        (pa.array([True, False, None]), np.array([1, 0, NAN])),
        (pa.array([True, False, True]), np.array([True, False, True])),
        (pa.array([1, 2, None], pa.float32()), np.float32([1, 2, NAN])),
        (pa.array([None] * 3), np.full(3, NAN)),
        (pa.array([decimal.Decimal("1.25"), None, None]), np.array([1.25, NAN, NAN])),
        (pa.array(["é", None, "b"]), np.array(["é", "", "b"], object)),
        (pa.array(["a", "b", None]).dictionary_encode(), np.array(["a", "b", ""], object)),
        (pa.array([b"a\0", None, b"b\0"], pa.binary(2)), np.array([b"a\0", b"", b"b\0"], object)),
        (pa.array([DAY, None, DAY]), np.array([DAY, None, DAY], "M8[D]")),
        (pa.array([1, None, 3], pa.timestamp("ns", "UTC")), np.array([1, "NaT", 3], "M8[ns]")),
        (pa.array([1, None, 3], pa.time32("ms")), np.array([1, "NaT", 3], "m8[ms]")),
        (pa.array([[1, 2], [3, 4], [5, 6]]), np.array([[1, 2], [3, 4], [5, 6]])),
        (pa.array([[1], [2], [None]]), np.array([[1], [2], [NAN]])),
        (
            pa.array([[[1.5]]] * 3, pa.list_(pa.list_(pa.float32(), 1), 1)),
            np.full((3, 1, 1), 1.5, "f4"),
        ),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(18).reshape(3, 2, 3)),
            np.arange(18).reshape(3, 2, 3),
        ),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_types(tmp_path, array, expected, statistics):
    path = _write(tmp_path / "t", {"x": array}, row_group_size=1, write_statistics=statistics)
    ds = jd.read_parquet(path)
    np.testing.assert_array_equal(whole(ds)["x"], expected, strict=True)
    for indices in ([0], [2, 1, 0, 2, 1, 0, 2, 0]):
        rows = source(jd.read_parquet(path)).read(np.array(indices))["x"]
        np.testing.assert_array_equal(rows, expected[indices], strict=True)
        assert rows.flags.writeable


def test_nested_columns(tmp_path):
    table = {
        "image": [{"bytes": b"a", "path": None}, {"bytes": b"b", "path": "p"}, None],
        "tokens": [[1, 2], None, [3]],
        "objects": [[{"box": [1.0, 2.0], "id": 1}] * 2, [], [{"box": [3.0, 4.0], "id": 2}]],
        "image.bytes": [1, 2, 3],
        "map": pa.array([{"k": 1}, {}, None], pa.map_(pa.string(), pa.int8())),
    }
    path = _write(tmp_path / "t", table, row_group_size=2)
    rows = lists(jd.read_parquet(path))
    assert rows[0] == {
        "image": {"bytes": b"a", "path": ""},
        "tokens": [1, 2],
        "objects": {"box": [[1, 2], [1, 2]], "id": [1, 1]},
        "image.bytes": 1,
        "map": {"key": ["k"], "value": [1]},
    }
    assert [row["tokens"] for row in rows] == [[1, 2], [], [3]]
    assert [row["objects"]["box"] for row in rows[1:]] == [[], [[3, 4]]]
    assert lists(jd.read_parquet(path, columns=["Image.Bytes"]))[1] == {"Image.Bytes": 2}


def test_folders_partitions_and_differing_files(tmp_path):
    root = tmp_path / "run=1"
    _write(
        root / "year=2023" / "city=A%20B" / "0.parquet",
        {"x": np.int8([1]), "__index_level_0__": [5]},
    )
    _write(root / "year=2024" / "city=C" / "0.parquet", {"X": [2.5]})
    _write(root / "year=2024" / "city=C" / "1.parquet", {"x": pa.array([], pa.int8())})
    save(root / "_SUCCESS", "")
    save(root / "_metadata", "")
    expected = [{"x": 1, "year": 2023, "city": "A B"}, {"x": 2.5, "year": 2024, "city": "C"}]
    assert lists(jd.read_parquet(root)) == lists(jd.read_parquet(root / "**/*.parquet")) == expected
    assert lists(jd.read_parquet(root, columns=["year"])) == [{"year": 2023}, {"year": 2024}]
    _write(root / "z.parquet", {"x": ["a"]})
    with pytest.raises(ValueError, match=r"z.parquet: column 'x' is string, but double"):
        jd.read_parquet(root)
    _write(root / "z.parquet", {"x": [1], "y": [1]})
    with pytest.raises(ValueError, match=r"z.parquet has a column 'y'"):
        jd.read_parquet(root)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_row_group_is_not_decoded_for_each_row(tmp_path, monkeypatch, shuffle):
    path = _write(tmp_path / "t", {"x": np.arange(2000)}, row_group_size=100)
    monkeypatch.setattr(row_groups, "_RECENT_BYTES", 0)
    table, decoded, read = source(jd.read_parquet(path)), [], ParquetFile.read
    monkeypatch.setattr(ParquetFile, "read", lambda *args: decoded.append(args[1]) or read(*args))
    order = np.random.default_rng(0).permutation(2000) if shuffle else np.arange(2000)
    for indices in np.split(order, 1000):
        assert table.read(indices)["x"].tolist() == indices.tolist()
    assert len(decoded) <= (30 if shuffle else 20)
    assert bool(table._rows._spooled) == shuffle


def test_a_cast_that_fails_while_the_nulls_are_sought_names_the_file(tmp_path):
    _write(tmp_path / "0.parquet", {"x": [NOON]}, write_statistics=False)
    _write(tmp_path / "1.parquet", {"x": [0.5]})
    with pytest.raises(ValueError, match=r"0\.parquet: column 'x' does not fit in double"):
        jd.read_parquet(tmp_path, dtypes={"x": float})


def test_errors(tmp_path, monkeypatch):
    path = _write(tmp_path / "t", {"big": [2**53 + 1, None], "deep": [[[1]], [[1], [2, 3]]]})
    with pytest.raises(ValueError, match=r"row 0 of .*'big' .*lose digits"):
        lists(jd.read_parquet(path, columns=["big"]))
    with pytest.raises(ValueError, match=r"row 1 of .*'deep' .*different lengths"):
        lists(jd.read_parquet(path, columns=["deep"]))
    with pytest.raises(ValueError, match="Did you mean 'deep'"):
        jd.read_parquet(path, columns=["depe"])
    for data in [b"", b"a,b\n1,2\n" * 9, path.read_bytes()[:-1]]:
        with pytest.raises(ValueError, match="bad is not Parquet"):
            jd.read_parquet(save(tmp_path / "bad", data))
    options = {"write_page_checksum": True, "compression": "none", "row_group_size": 1}
    data = _write(path, {"x": ["a", "needle"]}, write_statistics=False, **options).read_bytes()
    with pytest.raises(ValueError, match=r"bad .* row group 1: .*CRC"):
        lists(jd.read_parquet(save(tmp_path / "bad", flip(data, data.index(b"needle")))))
    monkeypatch.setattr(limits, "ROW_GROUP_BYTES", 10**6)
    with pytest.raises(ValueError, match=r"Row group 0 .* limit is 1,000,000"):
        jd.read_parquet(_write(path, {"x": np.zeros(10**6)}))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("bit", range(8))
def test_no_flipped_bit_in_a_footer_ends_the_process(tmp_path, bit):
    table = {"n": [1, None], "d": [decimal.Decimal(1)] * 2}
    data = _write(tmp_path / "t", table, store_schema=False).read_bytes()
    footer, refused = range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data)), 0
    for at in footer:
        path = save(tmp_path / "bad", data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
        try:
            source(jd.read_parquet(path)).read(np.arange(2))
        except ValueError:
            refused += 1
    assert 0 < refused < len(footer)


def _shards(folder, *arrays, **options):
    for number, array in enumerate(arrays):
        _write(folder / f"{number}.parquet", {"x": array})
    return jd.read_parquet(folder, **options)


@pytest.mark.parametrize(
    ("arrays", "options", "expected"),
    [
        ([pa.array([None], pa.float64()), ["a"]], {}, ["", "a"]),
        ([pa.array([None], pa.int32()), [["a"]]], {}, [[], ["a"]]),
        ([pa.array([[]], pa.list_(pa.float64())), [["a"]]], {}, [[], ["a"]]),
        ([pa.array([None], pa.string()), [7]], {"fill": {"X": 0}}, [0, 7]),
        (
            [[{"a": 1, "b": "c"}], [{"b": "d", "a": 2}]],
            {},
            [{"a": 1, "b": "c"}, {"a": 2, "b": "d"}],
        ),
        ([[7], ["007"]], {"dtypes": {"x": str}}, ["7", "007"]),
        ([[{"a": 1}], [{"a": "b"}]], {"dtypes": {"x": str}}, ['{"a": 1}', '{"a": "b"}']),
        ([[DAY], [NOON]], {}, [NOON.replace(hour=0), NOON]),
        ([[7], ["8"]], {"dtypes": {"x": np.uint8}}, [7, 8]),
        ([np.uint8([7]), [None]], {"fill": {"x": -1}}, [7, -1]),
        ([[decimal.Decimal("0.3")]], {}, [0.3]),
        ([[decimal.Decimal(10**20 + 1)]], {"dtypes": {"x": str}}, [str(10**20 + 1)]),
        ([[DAY, None]], {"fill": {"x": "2000-01-01"}}, [DAY, datetime.date(2000, 1, 1)]),
    ],
)
def test_shards_dtypes_and_fill(tmp_path, arrays, options, expected):
    assert lists(_shards(tmp_path, *arrays, **options)["x"].map(lambda x: x, host=True)) == expected


@pytest.mark.parametrize(
    ("arrays", "dtype"),
    [
        ([[300]], np.uint8),
        ([[1.5]], int),
        ([[2]], bool),
        ([[1e300]], np.float32),
        ([[decimal.Decimal(2**53 + 1)]], None),
        ([[2**53 + 1], [0.5]], None),
        ([[20000001], [2.0, NAN]], None),
    ],
)
def test_no_cast_changes_a_value(tmp_path, arrays, dtype):
    with pytest.raises(ValueError, match=r"'x'.*dtypes"):
        list(_shards(tmp_path, *arrays, dtypes=dtype and {"x": dtype}))


@pytest.mark.parametrize("time", ["2024-01-31T00:00:00.000000001", "9999-12-31T00:00:00.000001"])
def test_times_of_the_old_kind_stay_as_written(tmp_path, time):
    times = np.array([time], "M8")
    path = _write(tmp_path / "t", {"x": times}, use_deprecated_int96_timestamps=True)
    np.testing.assert_array_equal(whole(jd.read_parquet(path))["x"], times, strict=True)


def test_partitions_do_not_depend_on_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(_write(tmp_path / "year=2024" / "0.parquet", {"x": [1]}).parent)
    assert lists(jd.read_parquet(tmp_path)) == [{"x": 1, "year": 2024}]


def test_partitions_keep_their_zeros(tmp_path):
    _write(tmp_path / "zip=02134" / "month=01" / "0.parquet", {"x": [1]})
    assert lists(jd.read_parquet(tmp_path)) == [{"x": 1, "zip": "02134", "month": 1}]
    assert lists(jd.read_parquet(tmp_path, dtypes={"month": str})["month"]) == ["01"]


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("x" * 1000, {}),
        ([{"text": "x" * 1000}], {}),
        ("x" * 1000, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
    ids=["dictionary", "nested", "prefixes"],
)
def test_text_that_repeats_counts_at_its_full_size(tmp_path, monkeypatch, cell, options):
    monkeypatch.setattr(limits, "ROW_GROUP_BYTES", 10**6)
    assert (
        len(lists(jd.read_parquet(_write(tmp_path / "a", {"x": [cell] * 900}, **options)))) == 900
    )
    with pytest.raises(ValueError, match="limit is 1,000,000"):
        jd.read_parquet(_write(tmp_path / "b", {"x": [cell] * 1100}, **options))[0]
