"""`map(..., host=True, batched=True)`."""

import collections
import pickle

import jax
import numpy as np
import pytest

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._elements import columns

TEXTS = [" ".join(["w" * (1 + i % 7)] * (i % 5)) + f" {i}" for i in range(3000)]
SOURCES = {
    "indexed": lambda: Dataset.from_tensor_slices(TEXTS),
    "filtered": lambda: SOURCES["indexed"]().filter(lambda t: len(t) % 9 > 0, host=True),
    "generated": lambda: Dataset.from_generator(lambda: iter(TEXTS)),
}
ENDINGS = {
    "small batches": lambda ds: ds.padded_batch(24),
    "shuffled": lambda ds: ds.shuffle(100, seed=0).padded_batch(50),
    "packed": lambda ds: ds.pack(64).batch(8),
    "cached": lambda ds: ds.cache().padded_batch(500),
}


def tokens(text):
    return [len(word) for word in text.split()]


def listed(ds):
    return [jax.tree.map(lambda x: x.tolist(), element) for element in ds.as_numpy_iterator()]


def batched(ds, fn):
    return ds.map(fn, host=True, batched=True)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_thousand_texts_come_at_once_and_give_what_a_plain_map_does(source, ending):
    sizes = []

    def tokenize(texts):
        assert type(texts) is list
        assert {type(text) for text in texts} == {str}
        sizes.append(len(texts))
        return list(map(tokens, texts))

    ds, end = SOURCES[source](), ENDINGS[ending]
    assert listed(end(batched(ds, tokenize))) == listed(end(ds.map(tokens, host=True)))
    assert max(sizes) <= 1536
    assert sum(size for size in sizes if size >= 700) >= 2000
    assert sum(sizes) <= 3100


@pytest.mark.parametrize("source", ["indexed", "filtered"])
def test_a_state_resumes_within_a_call(source):
    ds = batched(SOURCES[source](), lambda texts: list(map(tokens, texts))).padded_batch(100)
    first, second = ds.as_numpy_iterator(), ds.as_numpy_iterator()
    next(first)
    second.set_state(first.get_state())
    assert [batch.tolist() for batch in second] == listed(ds)[1:]


def test_large_rows_come_in_smaller_numbers(monkeypatch):
    monkeypatch.setattr("jaxdata._verbs.host_map._CALL_BYTES", 100 * 8)
    given = listed(batched(Dataset.range(1000), lambda x: [len(x)] * len(x)).batch(1000))
    assert given == [[100] * 1000]
    monkeypatch.undo()
    monkeypatch.setattr("jaxdata._verbs.executor._GATHERED_BYTES", 128 * 8)
    given = listed(batched(Dataset.range(9000), lambda x: [len(x)] * len(x)).batch(64))
    assert given[-4] == [128] * 64


def test_a_row_may_be_a_tuple_but_not_none():
    ds = Dataset.from_tensor_slices(["a", "", "bc"])
    pairs = batched(ds, lambda texts: [(len(text), 0.5) for text in texts])
    assert repr(listed(pairs.batch(3))) == "[([1, 0, 2], [0.5, 0.5, 0.5])]"
    with pytest.raises(TypeError, match="returned None for a row") as caught:
        listed(batched(ds, lambda texts: [text or None for text in texts]).batch(3))
    assert "at position 1" in caught.value.__notes__[0]


def test_columns_come_as_lists_and_arrays():
    seen = {}
    ds = Dataset.from_tensor_slices({"n": [1, 2], "ids": [[1], [2, 3]], "words": [["a"], []]})
    listed(batched(ds, lambda given: seen.update(given) or given["n"]).batch(2))
    assert seen["n"].tolist() == [1, 2]
    assert [row.tolist() for row in seen["ids"]] == [[1], [2, 3]]
    assert seen["words"] == [["a"], []]


@pytest.mark.parametrize(
    "rows",
    [
        [[1, 2], [], [3]],
        [[1, 2], [3, 4], [5, 6]],
        [[1, 2.5], [3], [4]],
        [[True], [False, True], []],
        [[2**63], [2**63 + 1], [2**63]],
        [np.uint16([1]), np.uint16([2, 3]), np.uint16([])],
        [[(0, 1)], [(1, 2), (2, 3)], [(4, 5)]],
        ["a", "bc", ""],
        [{"a": [1]}, {"a": [2, 3]}, {"a": [4]}],
        np.float32([[1], [2], [3]]),
    ],
    ids=str,
)
def test_rows_keep_the_values_and_dtypes_that_a_plain_map_gives(rows):
    def told(ds):
        return repr(list(ds.padded_batch(3).as_numpy_iterator()))

    def mapping(indices):
        return collections.UserDict(x=[rows[i] for i in indices])

    ds = Dataset.range(3)
    assert told(batched(ds, mapping)) == told(ds.map(lambda i: {"x": rows[i]}, host=True))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x[x != 5], "given 8 rows, and returned 7 in the element"),
        (lambda x: {"a": x, "b": [*x, 0]}, "returned 9 in field 'b'"),
        (lambda x: {"a": "eight..."}, "returned one str in field 'a'"),
        (lambda x: x.sum(), "returned one int64"),
    ],
)
def test_a_wrong_number_of_rows_is_an_error_that_is_never_ignored(fn, message):
    ds = batched(Dataset.range(8), fn)
    with pytest.raises(ValueError, match=message):
        listed(ds.batch(8))
    with pytest.raises(ValueError, match="one row for each"):
        listed(ds.ignore_errors())


@pytest.mark.parametrize("source", ["indexed", "generated"])
def test_a_bad_row_is_named_comes_in_its_place_and_alone_is_left_out(source):
    def numbers(texts):
        return [{1234: "x", 1300: "y"}.get(n := int(text.split()[-1]), n) + 0 for text in texts]

    ds, given = batched(SOURCES[source](), numbers), []
    with pytest.raises(TypeError) as caught:
        given.extend(n for batch in ds.batch(100).as_numpy_iterator() for n in batch)
    assert given == list(range(1200))
    assert caught.value.__notes__ == [
        "Raised by map(numbers, host=True, batched=True) at position 1234."
    ]
    with pytest.warns(UserWarning, match="left out an element"):
        (kept,) = listed(ds.ignore_errors().batch(3000))
    assert kept == [n for n in range(3000) if n not in (1234, 1300)]


def test_a_streams_own_error_comes_after_the_rows_before_it():
    def broken():
        yield from range(50)
        raise OSError("gone")

    given = []
    with pytest.raises(OSError, match="gone"):
        given.extend(jd.as_numpy(batched(Dataset.from_generator(broken), lambda x: -x)))
    assert given == [-n for n in range(50)]


def test_a_function_may_change_its_columns_in_place():
    def doubled(x):
        x *= 2
        return x

    ds = batched(Dataset.from_tensor_slices(np.arange(4)), doubled).batch(4)
    assert listed(ds) == listed(ds) == [[0, 2, 4, 6]]


@pytest.mark.parametrize("seed", range(20))
def test_rows_held_end_to_end_act_as_ragged_ones(seed):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(9, size=size, dtype=np.int16) for size in rng.integers(3, size=6)]
    start, stop = sorted(rng.choice(8, 2, replace=False))

    def facts(column):
        column = pickle.loads(pickle.dumps(columns.part(column, min(start, 5), stop)))
        values = [row.tolist() for row in columns.rows_of(column)]
        return values, columns.spec_of(column), columns.spec_of(column, 1), column.nbytes

    assert facts(columns.Runs.of(rows)) == facts(columns.Ragged(columns.objects(rows)))


def test_it_needs_the_host():
    with pytest.raises(ValueError, match="needs host=True"):
        Dataset.range(3).map(abs, batched=True)
