"""What `read_parquet` asks of a store, and what a sample of the files may not hide."""

import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reader_files import flip, save, source

import jaxdata as jd
from jaxdata._sources.formats import indexing
from jaxdata._sources.parquet import rows as row_groups
from jaxdata._sources.parquet import schema
from jaxdata._sources.parquet.file import ParquetFile


def parquet(columns, **options):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), **options)
    return sink.getvalue()


def shards(sizes, width=0, **options):
    rng, stops = np.random.default_rng(0), np.cumsum(sizes)
    return {
        f"d/{n:03}.parquet": parquet(
            {
                "id": np.arange(stop - size, stop),
                **{f"x{i}": rng.random(size) for i in range(width)},
            },
            **options,
        )
        for n, (size, stop) in enumerate(zip(sizes, stops, strict=True))
    }


def in_lanes(ds, rows=64, lanes=4):
    batches = jd.as_numpy(ds.batch(rows, pad_remainder=True, lanes=lanes))
    return [value for values, valid in batches for value in values[valid].tolist()]


def touched(cloud):
    return {request.path for request in cloud.log if request.sent}


@pytest.fixture
def read(cloud, forgetful, monkeypatch):
    monkeypatch.setattr(schema, "SAMPLED_FILES", 2)
    root, options = cloud.place("hf")
    return lambda **more: jd.read_parquet(root + "d", storage_options=options, **more)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", ["gs", "hf", "web", "plain web"])
def test_each_store_gives_the_rows(cloud, kind, request):
    if kind == "gs":
        request.getfixturevalue("gcsfs")
    cloud.files, cloud.ranges = shards([50, 0, 7, 300], row_group_size=40), kind != "plain web"
    root, options = cloud.place(kind.split()[-1])
    ds = jd.read_parquet(root + "d/*.parquet", storage_options=options)
    order = np.random.default_rng(0).permutation(357)
    assert source(pickle.loads(pickle.dumps(ds))).read(order)["id"].tolist() == order.tolist()
    assert sorted(in_lanes(ds["id"])) == list(range(357))


@pytest.mark.slow
def test_a_first_batch_in_lanes_touches_few_files(cloud, read):
    cloud.files = shards([5000] * 40)
    ds = read()
    assert len(cloud.log) < 20
    next(iter(ds.shuffle(10, seed=0).repeat().batch(8, lanes=2)))
    assert len(touched(cloud)) < 15


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("how", ["lanes", "shared files", "in order", "shuffled"])
@pytest.mark.parametrize("columns", [None, ["x3"]])
def test_an_epoch_fetches_its_columns_once(cloud, read, how, columns, monkeypatch):
    monkeypatch.setattr(row_groups, "_RECENT_BYTES", 0)
    groups = 1 if how == "shared files" else 2
    cloud.files = shards([8000] * 4, 12, row_group_size=8000 // groups, use_dictionary=False)
    wanted = 8 * 32_000 if columns else sum(map(len, cloud.files.values()))
    ds = read(columns=columns).map(lambda row: row["x3"])
    if how in ("lanes", "shared files"):
        values = in_lanes(ds, 4096, 4 if how == "lanes" else 8)
    else:
        rows = np.random.default_rng(0).permutation(32_000) if how == "shuffled" else range(32_000)
        table = source(read(columns=columns))
        values = [x for some in np.split(np.array(rows), 40) for x in table.read(some)["x3"]]
    assert len(values) == 32_000
    assert cloud.sent() < (1.2 if columns else 1.05) * wanted


@pytest.mark.slow
def test_counts_last_in_the_cache_and_beside_the_data(cloud, tmp_path, monkeypatch):
    cloud.files, (root, options) = shards([10] * 30), cloud.place("hf")
    for _ in range(2):
        cloud.log.clear()
        assert len(jd.read_parquet(root + "d", storage_options=options)) == 300
    assert not touched(cloud)
    for name, data in cloud.files.items():
        save(tmp_path / name, data)
    indexing.index_all(files := source(jd.read_parquet(tmp_path / "d")).record_files())
    assert indexing.write_beside(files)
    monkeypatch.setenv("JAXDATA_CACHE_DIR", str(tmp_path / "another"))
    monkeypatch.setattr(ParquetFile, "_scan", None)
    assert len(jd.read_parquet(tmp_path / "d")) == 300


def test_a_second_start_reads_no_footer_until_a_file_changes(tmp_path, monkeypatch):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 3)))
    for n, x in enumerate([[1, 2], [0.5, 1.5], [3, 4]]):
        row = {"x": x, "n": [1, n or None], "t": tensors, "boxes": [[[1, 2]], []]}
        save(tmp_path / f"d/k={n}/a.parquet", parquet(row))
    first = jd.read_parquet(tmp_path / "d")
    rows = list(jd.as_numpy(first))
    with monkeypatch.context() as patch:
        patch.setattr(ParquetFile, "_read_footer", None)
        again = jd.read_parquet(tmp_path / "d")
        assert (len(again), repr(source(again).spec())) == (6, repr(source(first).spec()))
    np.testing.assert_equal(list(jd.as_numpy(again)), rows)
    save(tmp_path / "d/k=1/a.parquet", parquet(row | {"x": ["a", "b"]}))
    with pytest.raises(ValueError, match=r"column 'x' is .*string"):
        jd.read_parquet(tmp_path / "d")


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("lanes", [None, 3])
@pytest.mark.parametrize(
    ("usual", "odd", "message", "fix", "expected"),
    [
        ([1], {"x": [0.5]}, "is double, but int64.*float", {"dtypes": {"x": float}}, 0.5),
        ([0.5], {"x": [2**30 + 1]}, "is int64, but double", {"dtypes": {"x": str}}, "1073741825"),
        (np.int8([1]), {"x": [300]}, "is int64, but int8", {"dtypes": {"x": np.int16}}, 300),
        ([1], {"x": ["007"]}, "is string, but int64.*str", {"dtypes": {"x": str}}, "007"),
        (["a"], {"x": [7]}, "is int64, but large_string", {"dtypes": {"x": str}}, "7"),
        ([1], {"x": [None]}, "lacks a value.*fill", {"fill": {"x": -1}}, -1),
        ([1], {"x": [2], "y": [3]}, "has a column 'y'", {"columns": ["x"]}, 2),
        ([1], {"y": [2]}, "has no column 'x'", None, None),
        ([{"a": 1}], {"x": [{"a": 1, "b": 2}]}, "str", {"dtypes": {"x": str}}, '{"a": 1, "b": 2}'),
        ([[1]], {"x": [[0.5]]}, "list.*float", {"dtypes": {"x": float}}, 0.5),
        ([1], {"X": np.int8([2])}, None, {}, 2),
    ],
)
def test_a_file_unlike_the_sample_is_refused_and_the_fix_works(
    cloud, read, usual, odd, message, fix, expected, lanes
):
    cloud.files = {f"d/{n}.parquet": parquet(odd if n == 1 else {"x": usual}) for n in range(3)}

    def values(**options):
        [batch] = jd.as_numpy(read(**options).batch(3, pad_remainder=True, lanes=lanes))
        return batch["x"]

    if message:
        with pytest.raises(ValueError, match=rf"1\.parquet.*{message}"):
            values()
    if fix is not None:
        assert values(**fix)[1] == expected


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", range(4))
def test_lanes_give_each_row_once_and_resume(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes, lanes = [*rng.integers(60, size=rng.integers(5)), 33], int(rng.choice([1, 3, 8]))
    for name, data in shards(sizes, row_group_size=int(rng.integers(1, 20))).items():
        save(tmp_path / name, data)
    ds = jd.read_parquet(tmp_path / "d")["id"]
    assert sorted(in_lanes(ds, 24, lanes)) == list(range(sum(sizes)))
    batches = ds.shuffle(5, seed=0).repeat().batch(24, lanes=lanes).take(9)
    iterator, resumed = batches.as_numpy_iterator(), batches.as_numpy_iterator()
    for _ in range(4):
        next(iterator)
    resumed.set_state(json.loads(json.dumps(iterator.get_state())))
    np.testing.assert_equal(list(resumed), list(iterator))


def test_a_lane_names_a_row_that_does_not_fit(cloud, read):
    cloud.files = {
        f"d/{n}.parquet": parquet({"x": [1, 2, None if n == 1 else 3]}) for n in range(3)
    }
    with pytest.raises(ValueError, match=r"row 2 of .*1\.parquet.*lacks a value"):
        in_lanes(read()["x"], 9, 1)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("lanes", [None, 1])
@pytest.mark.parametrize("odd", [None, 0.5])
def test_ignore_errors_does_not_hide_a_row_that_the_sample_missed(cloud, read, odd, lanes):
    cloud.files = {f"d/{n}.parquet": parquet({"x": [odd if n == 1 else 3]}) for n in range(3)}
    with pytest.raises(ValueError, match=r"1\.parquet.*dtypes"):
        in_lanes(read()["x"].ignore_errors(), 3, lanes)


def test_damage_in_a_lane_is_named_and_can_be_left_out(tmp_path):
    options = {"write_page_checksum": True, "compression": "none", "row_group_size": 1}
    data = parquet({"x": ["a", "needle"]}, write_statistics=False, **options)
    save(tmp_path / "d/0.parquet", flip(data, data.index(b"needle")))
    save(tmp_path / "d/1.parquet", parquet({"x": ["b"]}))
    ds = jd.read_parquet(tmp_path / "d")["x"]
    with pytest.raises(ValueError, match=r"0\.parquet .* row group 1.*ignore_errors"):
        in_lanes(ds, 2, 1)
    with pytest.warns(UserWarning, match="0.parquet"):
        assert in_lanes(ds.ignore_errors(), 2, 1) == ["a", "b"]
