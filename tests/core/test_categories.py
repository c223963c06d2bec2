import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxdata as jd

D = jd.Dataset
CITIES = ["Rome", "Oslo", "", "Lima", "Oslo", "Bern", "Rome", "Oslo"]
KNOWN = ["Lima", "Oslo", "Rome"]
IDS = [2, 1, 3, 0, 1, 3, 2, 1]


def ids(ds, field="city"):
    return [np.asarray(row[field]).tolist() for row in jd.as_numpy(ds)]


@pytest.fixture(params=["arrays", "parquet", "stream", "objects"])
def table(request, tmp_path):
    rows = [{"city": city or None, "n": n} for n, city in enumerate(CITIES)]
    if request.param == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a", row_group_size=3)
        return jd.read_parquet(tmp_path / "a")
    if request.param == "stream":
        (tmp_path / "a").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
        return jd.read_json_lines(tmp_path / "a")
    if request.param == "objects":
        return D.from_source([{**row, "city": row["city"] or ""} for row in rows])
    return D.from_tensor_slices({"city": CITIES, "n": np.arange(8)})


def test_a_vocabulary_holds_only_its_own_rows(table):
    assert table.vocabulary("city") == ["Bern", *KNOWN]
    assert table.take(5).vocabulary("city") == table.take(5).batch(2).vocabulary("city") == KNOWN
    assert table.vocabulary("city", max_size=3) == ["Bern", "Oslo", "Rome"]
    assert table.skip(6).vocabulary("n") == [6, 7]
    assert table.take(0).vocabulary("n") == []
    with pytest.raises(ValueError, match="before repeat"):
        table.repeat().vocabulary("city")
    with pytest.raises(ValueError, match=r"no field 'town'.*'city'"):
        table.vocabulary("town")


def test_a_vocabulary_starts_no_epoch(table):
    ds = table.shuffle(8, seed=0)
    ds.vocabulary("city")
    assert ids(ds, "n") == ids(table.shuffle(8, seed=0), "n")


@pytest.mark.slow(keep=8)
@pytest.mark.parametrize(
    "before",
    [
        lambda ds: ds.shuffle(8, seed=0).repeat(2).skip(1, allow_overlap=True),
        lambda ds: ds.batch(3, pad_remainder=True),
        lambda ds: ds.map(lambda row: {**row, "n": row["n"] * 1}),
        lambda ds: ds.map(dict, host=True).batch(3),
        lambda ds: ds.filter(lambda row: row["n"] % 2 == 0),
        lambda ds: ds.cache(),
    ],
)
def test_encode_anywhere_keeps_the_order_and_resumes(table, before):
    ds = before(table).encode({"city": KNOWN})
    assert ds.element_spec["city"].dtype == np.int32
    expected = [np.take(IDS, n).tolist() for n in ids(before(table), "n")]
    iterator = iter(ds)
    first = next(iterator)["city"].tolist()
    resumed = iter(before(table).encode({"city": KNOWN}))
    resumed.set_state(iterator.get_state())
    assert [first, *(row["city"].tolist() for row in resumed)] == expected


def test_a_cache_notices_another_vocabulary(table, tmp_path):
    # The first and last rows get the same ids from all three.
    for words, expected in [(KNOWN, IDS), (["Bern", *KNOWN[1:]], [2, 1, 3, 3, 1, 0, 2, 1])] * 2:
        assert ids(table.encode({"city": words}).cache(tmp_path / "kept")) == expected


def test_buckets_never_change():
    ds = D.from_tensor_slices({"text": ["a", "é", "7", ""], "number": [7, -1, 0.5, np.nan]})
    encoded = ds.encode({"text": 1000, "number": 1000})
    assert ids(encoded, "text") == [928, 963, 255, 1000]
    assert ids(encoded, "number") == [255, 159, 235, 1000]


def test_lists_nested_fields_numbers_and_dates():
    days = np.array(["2024-01-31", "NaT"], "M8[ns]")
    ds = D.from_tensor_slices(({"tags": [["b", "a"], ["c"]]}, {"day": days, "zip": [7, np.nan]}))
    words = {name: ds.vocabulary(name) for name in ("0/tags", "1/day", "1/zip")}
    assert json.dumps(list(words.values())) == '[["a", "b", "c"], ["2024-01-31"], [7]]'
    [(first, second)] = ds.encode(words).padded_batch(2)
    assert first["tags"].tolist() == [[1, 0], [2, 0]]
    assert second["day"].tolist() == second["zip"].tolist() == [0, 1]


def test_an_encoded_table_stays_on_the_device(tmp_path):
    pq.write_table(pa.table({"city": CITIES}), tmp_path / "a")
    train, _ = jd.read_parquet(tmp_path / "a").split(0.75, 0.25, seed=0)
    assert "resident on the device" in train.encode({"city": 4}).shuffle(seed=0).batch(2).explain()


def test_encoding_hides_no_overlap_from_split():
    ds = D.from_tensor_slices({"city": CITIES})
    with pytest.raises(ValueError, match="overlap"):
        ds.encode({"city": 4}).concatenate(ds.encode({"city": 4})).split(0.5, 0.5)


def test_from_a_config(tmp_path):
    pq.write_table(pa.table({"city": CITIES, "n": [None, *range(7)]}), tmp_path / "a.parquet")
    (tmp_path / "a.yaml").write_text("""
        datasets:
          train:
            - read_parquet: {path: a.parquet, fill: {n: -1}, dtypes: {n: int8}}
            - encode: {fields: {city: [Lima, Oslo, Rome]}}
    """)
    ds = jd.from_config(tmp_path / "a.yaml")["train"]
    assert (ids(ds), ids(ds, "n")) == (IDS, list(range(-1, 7)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("city", "takes a dict"),
        ({"city": 0}, "from 1 to"),
        ({"city": {"a", "b"}}, "Got a set"),
        ({"city": [1, "1"]}, "'1' twice"),
        ({"town": 3}, "no field 'town'"),
    ],
)
def test_bad_arguments(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        D.from_tensor_slices({"city": CITIES}).encode(fields)
