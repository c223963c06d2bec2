"""A record has one form, whether it comes from Parquet, JSON Lines or a Hugging Face dataset."""

import gzip
import json
import pickle
import random
import warnings

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reader_files import lists, save, source

import jaxdata as jd

CHATS = [
    {"messages": [{"role": "user", "content": "hi"}]},
    {
        "messages": [
            {"role": "user", "content": "1 + 1?"},
            {"role": "bot", "calls": [{"name": "add", "args": {"a": 1}}, {"name": "é"}]},
            {"role": "bot", "content": "", "calls": [{"name": "say", "args": {"q": "2"}}]},
        ]
    },
]


def hugging_face():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("datasets")


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture(params=["parquet", "jsonl", "gzip", "hugging face", "hugging face's json"])
def read(request, tmp_path_factory):
    """Writes each list of rows as a shard that knows only its own types, and reads them all."""

    def read(*shards, **options):
        folder, rows = tmp_path_factory.mktemp("shards"), [row for s in shards for row in s]
        if request.param == "hugging face":
            table = hugging_face().Dataset(pa.Table.from_struct_array(pa.array(rows)))
            return jd.Dataset.from_source(table, **options)
        if request.param == "hugging face's json":
            datasets = hugging_face()
            names = {name: datasets.Json() for row in rows for name in row}
            cells = {n: [json.dumps(row.get(n)) for row in rows] for n in names}
            table = datasets.Dataset(pa.table(cells)).cast(datasets.Features(names))
            return jd.Dataset.from_source(table, **options)
        for number, shard in enumerate(shards):
            if request.param == "parquet":
                table = pa.Table.from_struct_array(pa.array(shard))
                pq.write_table(table, folder / f"{number}", row_group_size=3)
            else:
                save(
                    folder / f"{number}",
                    (gzip.compress if "gz" in request.param else bytes)(jsonl(shard)),
                )
        return (jd.read_parquet if request.param == "parquet" else jd.read_json_lines)(
            folder, **options
        )

    return read


def column(*values):
    return [{"x": value} for value in values]


def test_chats_with_tool_calls(read):
    first, second = lists(read(CHATS[:1], CHATS[1:]))
    assert first == {"messages": {"role": ["user"], "content": ["hi"], "calls": [""]}}
    assert second["messages"] == {
        "role": ["user", "bot", "bot"],
        "content": ["1 + 1?", "", ""],
        "calls": [
            "",
            '[{"name": "add", "args": {"a": 1}}, {"name": "é"}]',
            '[{"name": "say", "args": {"q": "2"}}]',
        ],
    }


def test_even_lists_in_a_list_of_objects_stay_arrays(read):
    person = {"box": [1, 2], "joints": [{"u": 3}, {"u": 4}]}
    [row] = lists(read(column([person, person])))
    assert row == {"x": {"box": [[1, 2]] * 2, "joints": {"u": [[3, 4]] * 2}}}


def test_an_empty_list_keeps_the_inner_sizes(read):
    box = [0.5, 1, 2, 3]
    ds = read([{"x": [], "o": []}], [{"x": [box], "o": [{"box": box}]}])
    for part in (ds, ds.take(1)):
        first = next(part.as_numpy_iterator())
        assert first["x"].shape == first["o"]["box"].shape == (0, 4)


def test_the_fields_of_a_list_of_objects_stay_in_step(read):
    ds = read(column([{"a": 1, "b": 0.5}, {"a": 2}]), column([{"a": 3}, None], []))
    np.testing.assert_equal(
        [row["x"] for row in lists(ds)],
        [
            {"a": [1, 2], "b": [0.5, np.nan]},
            {"a": [3, np.nan], "b": [np.nan] * 2},
            {"a": [], "b": []},
        ],
    )


@pytest.mark.parametrize(
    ("void", "value", "expected"),
    [
        (None, "a", ["", "a"]),
        (None, [1], [[], [1]]),
        ([], ["a"], [[], ["a"]]),
        ([], [{"k": "a"}], [{"k": []}, {"k": ["a"]}]),
        ({"k": None}, {"k": "a"}, [{"k": ""}, {"k": "a"}]),
        (None, {"k": 1}, [{"k": np.nan}, {"k": 1}]),
        (None, 1, [np.nan, 1]),
        ({"j": "a"}, {"k": 1}, [{"j": "a", "k": np.nan}, {"j": "", "k": 1}]),
    ],
    ids=str,
)
def test_a_shard_that_is_all_null_or_empty_joins(read, void, value, expected):
    np.testing.assert_equal(lists(read(column(void), column(value))["x"]), expected)


def test_what_fits_no_array_is_kept_as_text_when_asked(read):
    rows = [{"x": [[1], [2, 3]], "meta": {"a": "b"}}]
    with pytest.raises(ValueError, match=r"dtypes=\{'x': str\}"):
        lists(read(rows))
    kept = lists(read(rows, dtypes={"x": str, "meta": str}))
    assert kept == [{"x": "[[1], [2, 3]]", "meta": '{"a": "b"}'}]


def test_a_missing_cell_rounds_no_integer(read):
    rows = column(20000001, None, 7)
    ds = read(rows)
    np.testing.assert_equal(lists(ds["x"]), [20000001, np.nan, 7])
    with pytest.raises(ValueError, match=r"20000001.*fill=\{'x': -1\}"):
        list(ds.batch(3))
    np.testing.assert_equal(next(iter(ds.skip(1).batch(2)))["x"].tolist(), [np.nan, 7])
    assert next(iter(read(rows, fill={"x": -1}).batch(3)))["x"].tolist() == [20000001, -1, 7]
    assert next(iter(read(rows, dtypes={"x": float}).batch(3)))["x"][0] == 20000000
    huge = column(2**53 + 1, None)
    with pytest.raises(ValueError, match=r"'x' would lose digits.*fill="):
        lists(read(huge))
    assert lists(read(huge, fill={"x": 0})["x"]) == [2**53 + 1, 0]


@pytest.mark.parametrize(
    "steps",
    [
        lambda ds: ds.map(lambda row: row["x"] + 0),
        lambda ds: ds.map(lambda row: {"y": row["x"]}, host=True),
        lambda ds: ds.filter(lambda row: True, host=True).shuffle(5, seed=0),
        lambda ds: ds.concatenate(ds),
        lambda ds: ds.cache(),
        lambda ds: ds.cache("kept"),
        lambda ds: ds.encode({"city": 4}),
        lambda ds: pickle.loads(pickle.dumps(ds)),
    ],
)
def test_no_step_lets_such_an_integer_round(tmp_path, monkeypatch, steps):
    monkeypatch.chdir(tmp_path)
    path = save(tmp_path / "a", jsonl([{"x": 20000001, "city": "a"}, {"city": "b"}]))
    with pytest.raises(ValueError, match="integer 20000001"):
        list(steps(jd.read_json_lines(path)).batch(2))
    batch = next(iter(steps(jd.read_json_lines(path, fill={"x": 0})).batch(2)))
    assert 20000001 in jax.tree.leaves(batch)[-1].tolist()


def test_fill_and_dtypes(read):
    rows = [{"n": 1, "ok": True, "s": "a", "f": 0.5, "m": {"k": [1, None]}}, {"n": None}]
    fill = {"n": 0.5, "ok": False, "s": "?", "f": 0, "m/k": -1}
    ds = read(rows, fill=fill, dtypes={"m/k": np.int8})
    assert lists(ds) == [
        {**rows[0], "m": {"k": [1, -1]}},
        {"n": 0.5, "ok": False, "s": "?", "f": 0, "m": {"k": []}},
    ]
    assert (ds.element_spec["ok"].dtype, ds.element_spec["m"]["k"].dtype) == (bool, np.int8)
    for options, message in [
        ({"fill": {"n": "a"}}, "fill gives 'a' for column 'n'"),
        ({"fill": {"s": 0}}, "fill gives 0 for column 's'"),
        ({"fill": {"nn": 0}}, "'nn'"),
        ({"dtypes": {"n": int}}, r"fill=\{'n'"),
        ({"dtypes": {"f": int}, "fill": {"f": 0}}, "'f' .*not fit in int64"),
    ]:
        with pytest.raises(ValueError, match=message):
            lists(read(rows, **options))


def _schema(rng, depth=0, listed=False):
    choices = ["int", "float", "text", "bool"] + ["object", "list"][: 2 - listed] * 2 * (depth < 3)
    kind = rng.choice(choices)
    if kind == "object":
        return {key: _schema(rng, depth + 1, listed) for key in rng.sample("abcd", 2)}
    return [_schema(rng, depth + 1, True)] if kind == "list" else kind


def _value(rng, schema, holes):
    if rng.random() < holes:
        return None
    if isinstance(schema, dict):
        return {k: _value(rng, s, holes) for k, s in schema.items() if rng.random() >= holes}
    if isinstance(schema, list):
        return [_value(rng, schema[0], holes) for _ in range(rng.randrange(3) if holes else 2)]
    numbers = {
        "int": rng.randrange(-(2**53), 2**53),
        "float": rng.random(),
        "bool": rng.random() < 0.5,
    }
    return numbers.get(schema, rng.choice(["007", "2024-01-31", " é\n", "null"]))


def _expected(schema, value):
    if isinstance(schema, dict):
        return {key: _expected(s, (value or {}).get(key)) for key, s in schema.items()}
    if isinstance(schema, list):
        items = [_expected(schema[0], item) for item in value or []]
        return jax.tree.map(lambda _, *cells: list(cells), schema[0], *items)
    return value if value is not None else "" if schema == "text" else np.nan


@pytest.mark.slow(keep=10)
@pytest.mark.parametrize("seed", range(8))
def test_random_tables_read_back(read, seed):
    rng = random.Random(seed)
    schema = {name: _schema(rng) for name in "uvwxyz"}
    shards = [
        [{k: _value(rng, s, holes) for k, s in schema.items()} for _ in range(rng.randrange(1, 6))]
        for holes in rng.sample([0, 0.3, 1], 3)
    ]
    # Parquet has no way to store an object with no keys.
    shards = json.loads(json.dumps(shards), object_hook=lambda keys: keys or None)
    expected = [_expected(schema, row) for shard in shards for row in shard]
    ds = read(*shards)
    np.testing.assert_equal(lists(ds), expected)
    if ds.cardinality() > 0:
        order = rng.choices(range(len(ds)), k=20)
        np.testing.assert_equal(lists(ds.select(order)), [expected[i] for i in order])


def test_nan_in_json_is_a_missing_value_of_any_kind(tmp_path):
    nan = {"n": np.nan, "t": np.nan, "x": np.nan}
    path = save(tmp_path / "t.jsonl", jsonl([{"n": 20000001, "t": "a"}, nan, nan]))
    with pytest.raises(ValueError, match="fill="):
        next(iter(jd.read_json_lines(path).batch(3)))
    batch = next(iter(jd.read_json_lines(path, fill={"n": -1, "x": 0.5}).batch(3)))
    assert (batch["n"].tolist(), batch["t"].tolist()) == ([20000001, -1, -1], ["a", "", ""])
    assert batch["x"].tolist() == [0.5] * 3


def test_two_fields_with_one_path_are_refused(read):
    with pytest.raises(ValueError, match="Two fields have the path 'a/b'"):
        read([{"a/b": 1, "a": {"b": "text"}}])


def test_json_lines_are_parsed_in_one_piece_until_they_prove_slow(tmp_path, monkeypatch):
    ds = jd.read_json_lines(save(tmp_path / "t.jsonl", jsonl([{"n": n} for n in range(64)])))
    sizes, read = [], source(ds).read
    monkeypatch.setattr(source(ds), "read", lambda rows: sizes.append(len(rows)) or read(rows))
    assert len(list(jd.as_numpy(ds.shuffle(seed=0).batch(64)))) == 1
    assert sizes == [64]
