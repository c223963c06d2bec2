"""A user's `jd.Source`: what it is promised, and what is checked."""

import pickle
import threading

import jax
import numpy as np
import pyarrow as pa
import pytest
from jax import ShapeDtypeStruct as Of

import jaxdata as jd


class Own(jd.Source):
    def __init__(self, read=np.copy, spec=None, length=12):
        self._read, self._spec, self.length, self.asked = read, spec, length, []

    def __len__(self):
        return self.length

    def read(self, indices):
        self.asked.append(indices.tolist())
        return self._read(indices)

    def spec(self):
        return self._spec


def own(*args, **kwargs):
    return jd.Dataset.from_source(Own(*args, **kwargs))


def lists(ds):
    return [jax.tree.map(lambda x: np.asarray(x).tolist(), e) for e in jd.as_numpy(ds)]


def squares(indices):
    return {"n": indices, "square": indices**2}


def test_it_gives_the_batches_of_the_same_arrays():
    def recipe(ds):
        ds = ds.shuffle(seed=0).repeat(2).random_map(lambda k, e: (e, jax.random.bits(k)), seed=1)
        return ds.batch(5, pad_remainder=False)

    arrays = jd.Dataset.from_tensor_slices(squares(np.arange(12)))
    assert lists(recipe(own(squares))) == lists(recipe(arrays))
    assert own(squares).element_spec == arrays.element_spec


def test_indices_rise_and_come_once_and_may_be_written_to():
    def read(indices):
        made = np.sort(indices)
        indices[:] = 0
        return made

    source = Own(read)
    ds = jd.Dataset.from_source(source).select([7, 2, 7, 0]).batch(4)
    assert lists(ds) == [[7, 2, 7, 0]]
    assert all(asked == sorted(set(asked)) for asked in source.asked)


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        lambda rows: list(rows),
        lambda rows: [row[: 1 + int(row[0]) % 2] for row in rows],
    ],
    ids=["array", "rows", "ragged"],
)
def test_a_buffer_may_be_used_again(form):
    buffer = np.zeros((12, 2))

    def read(indices):
        buffer[: len(indices)] = indices[:, None]
        return form(buffer[: len(indices)])

    batches = list(jd.as_numpy(own(read).padded_batch(3).prefetch(4)))
    assert np.concatenate([batch[:, 0] for batch in batches]).tolist() == list(range(12))


def test_lists_are_columns():
    def read(indices):
        return {"text": [f"n{i}" for i in indices], "ids": [[*range(i)] for i in indices]}

    assert lists(own(read, length=3)) == [
        {"text": "n0", "ids": []},
        {"text": "n1", "ids": [0]},
        {"text": "n2", "ids": [0, 1]},
    ]


def test_tuples_within_a_column_are_rows():
    assert lists(own(lambda i: {"at": [(n, 7) for n in i]}, length=2)["at"]) == [[0, 7], [1, 7]]


def test_a_table_is_columns():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({"a": [1, 2, 3], "b": ["x", "y", "z"]}, index=[2, 1, 0])
    ds = own(lambda indices: table.iloc[indices], length=3).select([2, 0]).batch(2)
    assert lists(ds) == [{"a": [3, 1], "b": ["z", "x"]}]


def test_an_arrow_table_keeps_its_names_and_dtypes():
    table = pa.table({"id": [2**60 + 1, 2], "x": [0.5, 1.5], "city": ["a", "b"]})
    assert lists(own(table.take, length=2)) == table.to_pylist()


@pytest.mark.parametrize("given", [Own(), list(range(12))], ids=["source", "items"])
def test_one_object_is_one_source_however_often_it_is_wrapped(given):
    first, again, other = map(jd.Dataset.from_source, [given, given, Own()])
    assert len(first.concatenate(other).split(0.5, 0.5, seed=0)[0]) == 12
    with pytest.raises(ValueError, match="reads one source twice"):
        first.concatenate(again).split(0.5, 0.5, seed=0)


def test_pythons_numbers_take_the_dtype_of_the_spec():
    spec = {"x": Of((), np.float32), "boxes": jd.Spec((None, 2), "i2"), "name": jd.Spec((), str)}

    def read(indices):
        numbers = indices.tolist()
        return {
            "x": numbers,
            "boxes": [[[n, n]] * n for n in numbers],
            "name": ["a"] * len(numbers),
        }

    ds = own(read, spec, length=3)
    for element in [*jd.as_numpy(ds), *jd.as_numpy(ds.padded_batch(3))]:
        assert (element["x"].dtype, element["boxes"].dtype) == (np.float32, np.int16)
        assert element["boxes"].shape[-1] == 2
    assert lists(ds["boxes"]) == [[], [[1, 1]], [[2, 2], [2, 2]]]


def test_a_spec_spares_the_first_read():
    source = Own(spec=Of((), np.int64))
    assert jd.Dataset.from_source(source).map(lambda n: n / 2).element_spec.dtype == np.float32
    assert source.asked == []


@pytest.mark.parametrize(
    ("read", "spec", "cause"),
    [
        (lambda i: {"a": i, "b": i[:-1]}, None, r"rows in field 'b' of from_source\(Own\)"),
        (lambda i: np.zeros((20, 3)), None, "Got 20 rows"),
        (lambda i: [{"a": n} for n in i], None, "a list of records"),
        (lambda i: [(n, n) for n in i], None, "a list of records"),
        (lambda i: None, None, "read None"),
        (lambda i: {"a": i, "b": 7}, None, "'b' .* has none"),
        (lambda i: {"a" if i[0] < 4 else "b": i}, None, "an earlier read gave"),
        (lambda i: np.ma.masked_all(len(i)), None, "masked"),
        (lambda i: {"a": i}, {"b": Of((), np.int64)}, "its spec says"),
        (np.copy, Of((), np.float32), r"int64\[\], which does not fit its spec, float32"),
        (np.copy, Of((1,), np.int64), "does not fit its spec"),
        (lambda i: [np.zeros(n + 1) for n in i], Of((1,), float), "does not fit its spec"),
        (lambda i: [0.5] * len(i), Of((), np.int32), "does not fit its spec"),
        (lambda i: [300] * len(i), Of((), np.uint8), "does not fit its spec"),
        (lambda i: ["7"] * len(i), Of((), np.int32), "does not fit its spec"),
        (lambda i: [[]] * len(i), Of((2,), np.int32), "does not fit its spec"),
        (lambda i: [2**24 + 1, 0.5] * 2, Of((), np.float32), "does not fit its spec"),
        (lambda i: [2**24 + 1] * len(i), Of((), np.float32), "would round"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_read_is_refused(read, spec, cause):
    with pytest.raises(ValueError, match=cause):
        lists(own(read, spec).batch(4))


def test_a_list_of_two_columns_does_not_pass_for_two_rows():
    with pytest.raises(ValueError, match="a dict or a tuple of columns"):
        lists(own(lambda i: [i, i + 10]).batch(2))
    assert lists(own(lambda i: (i, i + 10), length=2).batch(2)) == [([0, 1], [10, 11])]


def test_a_wrong_declaration_is_refused():
    with pytest.raises(TypeError, match="needs a shape and a dtype for field 'a'"):
        own(spec={"a": np.float32})
    source = Own()
    source.max_readers = 0
    with pytest.raises(ValueError, match="max_readers"):
        jd.Dataset.from_source(source)
    with pytest.raises(TypeError, match=r"subclass of jd\.Source"):
        jd.Dataset.from_source(type("Reads", (), {"__len__": None, "read": None})())


def test_a_length_that_changes_is_refused():
    source = Own()
    ds = jd.Dataset.from_source(source)
    assert ds[11] == 11
    source.length = 13
    with pytest.raises(RuntimeError, match="had 12 items and now has 13"):
        ds[11]


def test_its_errors_say_where_and_can_be_left_out():
    def read(indices):
        if 5 in indices:
            raise KeyError("five")
        return indices

    with pytest.raises(KeyError) as caught:
        own(read)[5]
    assert "Raised by from_source(Own) at record 5." in caught.value.__notes__
    with pytest.raises(KeyError) as caught:
        lists(own(read).shuffle(seed=0).batch(12))
    assert "Raised by from_source(Own) at record 5." in caught.value.__notes__
    with pytest.warns(UserWarning, match="five"):
        assert lists(own(read).ignore_errors()) == [n for n in range(12) if n != 5]
    with pytest.raises(RuntimeError, match="would cut the epoch short"):
        lists(own(lambda _: next(iter(()))))


class Meeting(Own):
    """Its first read waits a little for another to begin."""

    def __init__(self, seconds):
        super().__init__(length=64)
        self.running, self.met, self.seconds = 0, threading.Event(), [seconds]

    def read(self, indices):
        self.running += 1
        if self.running > 1:
            self.met.set()
        self.met.wait(self.seconds.pop() if self.seconds else 0)
        self.running -= 1
        return indices


@pytest.mark.slow
def test_no_two_reads_run_at_once_even_from_two_datasets():
    source = Meeting(1.5)  # Longer than a blocked call keeps the lock of all users' code.
    parts = [jd.Dataset.from_source(source) for _ in range(2)]
    assert len(lists(jd.Dataset.zip(*parts).batch(4).prefetch(4))) == 16
    assert not source.met.is_set()


@pytest.mark.parametrize(("readers", "calls"), [(2, 1), (1, 2)])
def test_more_readers_on_request(readers, calls):
    source = Meeting(30)
    source.max_readers = readers
    ds = jd.Dataset.from_source(source, num_parallel_calls=calls).batch(4).prefetch(4)
    assert np.ravel(lists(ds)).tolist() == list(range(64))
    assert source.met.is_set()


def test_it_is_held_only_on_request():
    source = Own(squares)
    ds = jd.Dataset.from_source(source).map(lambda e: e["square"]).batch(4)
    assert "read in batches" in ds.explain()
    held = ds.prefetch_to_device(resident=True)
    first = [batch.tolist() for batch in held]
    source.asked.clear()
    assert [batch.tolist() for batch in held] == first == lists(ds)[:3]
    assert sorted(sum(source.asked, [])) == list(range(12))  # noqa: RUF017


class Fields(jd.Source):
    name, class_names = "fields", ["even", "odd"]

    def __init__(self, log, names=("image", "label"), version=0):
        self.log, self.names, self.version = log, names, version

    def __len__(self):
        return 6

    def read(self, indices):
        self.log += self.names
        return dict.fromkeys(self.names, indices % 2 + self.version)

    def only(self, field):
        return Fields(self.log, (field,), self.version) if field in self.names else self

    def fingerprint(self):
        return self.version


def test_one_field_is_read_alone():
    ds = jd.Dataset.from_source(Fields(log := []))
    assert lists(ds.select([3, 0, 5]).batch(3)["label"]) == [[1, 0, 1]]
    assert set(log) == {"label"}
    assert ds.class_names == ["even", "odd"]


def test_only_must_keep_the_records():
    source = Own(squares)
    source.only = lambda field: Own(squares, length=3)
    with pytest.raises(TypeError, match="of 12 records"):
        jd.Dataset.from_source(source)["n"]


def test_its_fingerprint_decides_whether_a_cache_is_stale(tmp_path, caplog):
    def cached(version):
        return lists(jd.Dataset.from_source(Fields([], version=version)).cache(tmp_path))

    assert [cached(version)[0]["label"] for version in (0, 0, 5)] == [0, 0, 5]
    assert len(caplog.records) == 1


def test_it_resumes_and_pickles():
    ds = own(squares).shuffle(seed=3).batch(2)
    first = iter(ds)
    next(first)
    second = iter(pickle.loads(pickle.dumps(ds)))
    second.set_state(first.get_state())
    rest = [batch["n"].tolist() for batch in second]
    assert rest == [batch["n"].tolist() for batch in first] != []
