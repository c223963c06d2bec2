import collections
import functools
import os
import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._threads import machine

Pair = collections.namedtuple("Pair", "x y")
SCALE = 2


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


def rows(ds):
    return list(jd.as_numpy(ds))


def numbers(ds):
    return [int(x) for x in jd.as_numpy(ds)]


class Noting:
    def __init__(self):
        self.seen = []

    def __call__(self, x):
        self.seen.append(int(x))
        return x * 2


def test_upstream_runs_once_and_the_result_is_indexed(path):
    fn = Noting()
    ds = Dataset.range(50).map(fn, host=True).cache(path)
    assert len(ds) == 50
    assert fn.seen == []
    passes = [numbers(ds.shuffle(seed=seed)) for seed in (0, 1)]
    assert passes[0] != passes[1]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(0, 100, 2))
    assert sorted(fn.seen[:50]) == list(range(50))
    assert fn.seen[50:] == (list(range(8)) if path else [])


def test_a_cached_stream_has_a_length(path):
    ds = Dataset.range(30).filter(lambda x: x % 3 == 0).cache(path)
    assert (len(ds), int(ds[-1])) == (10, 27)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: {"a": np.full((2, 3), i, np.uint8), "b": (i / 2, None, {"c": i > 3})},
        lambda i: Pair(np.arange(i), "é\0\udcff" * i),
        lambda i: (b"\0" * i, [str(i)] * i, None),
        lambda i: list(range(max(i - 20, 0))),
        lambda i: np.ones((2, 1 + (i == 37)), jnp.bfloat16),
        lambda i: {1: np.datetime64(i, "s"), 2: np.zeros((0, 3))},
        lambda i: 2**62 + i,
    ],
)
def test_elements_come_back_as_they_were(make, path):
    ds = Dataset.range(40).map(lambda i: make(int(i)), host=True)
    cached = rows(ds.cache(path))
    np.testing.assert_equal(cached, rows(ds))
    assert isinstance(cached[0], Pair) == isinstance(make(0), Pair)


def test_ints_before_a_float_are_widened(path):
    ds = Dataset.range(40).map(lambda i: 0.5 if i == 30 else int(i), host=True)
    assert rows(ds.cache(path)) == [*range(30), 0.5, *range(31, 40)]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text(), st.lists(st.integers(-(2**63), 2**63 - 1))), min_size=1))
def test_any_text_and_lengths_survive_the_disk(tmp_path_factory, items):
    ds = Dataset.from_source(items).cache(tmp_path_factory.mktemp("cache"))
    assert [(text, ids.tolist()) for text, ids in rows(ds)] == items


def test_batches_are_the_same_on_the_device_in_memory_and_on_disk(tmp_path, monkeypatch):
    def batches(path, resident=None):
        ds = Dataset.range(40).map(lambda i: np.full((8, 8), i, np.uint8), host=True).cache(path)
        ds = ds.shuffle(seed=0).random_map(jd.augment.random_flip_up_down, seed=1).batch(16)
        ds = ds.prefetch_to_device(resident=resident)
        return np.concatenate(list(ds)).tolist(), ds.explain()

    expected, how = batches(None)
    assert "resident on the device" in how
    assert "resident on the device" in batches(tmp_path)[1]
    assert batches(tmp_path)[0] == batches(tmp_path, resident=False)[0] == expected
    monkeypatch.setattr(machine, "host_budget", lambda: 1)
    found, how = batches(tmp_path)
    assert found == expected
    assert "read in batches" in how


def test_a_cache_changes_no_key_and_keeps_class_names(path):
    ds = jd.load("fashion_mnist_sample", "test[:20]").shard(2, 1)
    keys = [rows(each.random_map(lambda key, _: key, seed=0)) for each in (ds, ds.cache(path))]
    np.testing.assert_equal(*keys)
    assert ds.cache(path).class_names == ds.class_names


@pytest.mark.parametrize(
    "ds", [Dataset.range(3).random_map(lambda key, x: x), Dataset.range(3).shuffle(seed=0)]
)
def test_frozen_draws_warn(ds):
    with pytest.warns(UserWarning, match="frozen"):
        ds.cache()


def test_a_folder_is_reused_though_the_function_counts_its_calls(tmp_path, caplog):
    fn = Noting()
    for _ in range(3):
        assert numbers(Dataset.range(30).map(fn, host=True).cache(tmp_path))[:3] == [0, 2, 4]
    assert fn.seen.count(29) == 1
    assert "again" not in caplog.text


def by_global(x):
    return x * SCALE


def by_helper(x):
    return by_global(x)


class Scaler:
    def __init__(self, scale):
        self.options = {"scale": np.array([scale])}

    def method(self, x):
        return x * self.options["scale"][0]


@pytest.mark.parametrize("host", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: (lambda x: x * 2) if n == 2 else (lambda x: x * 3),
        lambda n: lambda x: x * n,
        lambda n: lambda x, scale=n: x * scale,
        lambda n: functools.partial(lambda scale, x: x * scale, n),
        lambda n: Scaler(n).method,
        lambda n: by_helper,
    ],
)
def test_a_changed_function_is_noticed(make, host, tmp_path, monkeypatch):
    for scale in (2, 3):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert numbers(Dataset.range(2).map(make(scale), host=host).cache(tmp_path)) == [0, scale]
    assert len([entry for entry in tmp_path.iterdir() if entry.is_dir()]) == 1


def test_changed_arrays_and_files_are_noticed(tmp_path, caplog):
    file = tmp_path / "number.txt"
    for value in (1, 2):
        array = np.array([0, value, 0])
        assert numbers(Dataset.from_tensor_slices(array).cache(tmp_path / "a")) == array.tolist()
        assert numbers(Dataset.from_source(array.tolist()).cache(tmp_path / "b")) == array.tolist()
        file.write_text(str(value))
        os.utime(file, (value, value))
        ds = Dataset.from_tensor_slices([file])
        ds = ds.map(lambda name: int(pathlib.Path(name).read_text()), host=True)
        assert numbers(ds.cache(tmp_path / "c")) == [value]
    assert "the source" in caplog.text


def test_version_covers_what_cannot_be_noticed(tmp_path, monkeypatch):
    def read(version):
        ds = Dataset.range(30).map(lambda i: i // 29 * int(os.environ["JAXDATA_TEST"]), host=True)
        return numbers(ds.cache(tmp_path, version=version))[-1:]

    monkeypatch.setenv("JAXDATA_TEST", "1")
    assert read(1) == [1]
    monkeypatch.setenv("JAXDATA_TEST", "2")
    assert (read(1), read(2)) == ([1], [2])


def test_parts_of_a_split_share_one_path(tmp_path):
    fn = Noting()
    for _ in range(2):
        parts = Dataset.range(40).map(fn, host=True).split(0.5, 0.5)
        assert [numbers(part.cache(tmp_path))[-1] for part in parts] == [38, 78]
    assert (fn.seen.count(19), fn.seen.count(39)) == (1, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda at: Dataset.range(3).repeat().cache(), "before repeat"),
        (lambda at: Dataset.range(3).cache("s3://bucket/x"), "local folder"),
        (lambda at: Dataset.range(3).cache(3), "path of a folder"),
        (lambda at: Dataset.range(3).cache(__file__), "is a file"),
        (lambda at: Dataset.from_tensors(object()).cache(at), "in memory"),
        (lambda at: Dataset.range(3).filter(lambda x: x > 5).cache(at), "no element"),
        (lambda at: Dataset.range(2**50).cache(), r"cache\(path\)"),
    ],
)
def test_bad_uses(make, message, tmp_path):
    with pytest.raises((TypeError, ValueError, OSError, MemoryError), match=message):
        rows(make(tmp_path).take(1))


class Lazy:
    def __init__(self, scale):
        self._scale = scale

    @functools.cached_property
    def table(self):
        return [0, self._scale]

    def __call__(self, x):
        return self.table[x]


def by_pattern(scale):
    pattern = re.compile("a" * scale)
    return lambda x: x * pattern.match("aaaa").end()


def by_vocabulary(scale):
    known = collections.defaultdict(int, {"1": scale})
    return lambda x: known[str(x)]


def by_model(scale):
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.constant(scale), rngs=nnx.Rngs(0))
    embed = nnx.jit(lambda model, x: model(x)[0])
    return lambda x: embed(model, np.float32([x]))


def by_chain(scale):
    return functools.partial(jd.augment.chain(lambda x: x * scale), jax.random.key(0))


@pytest.mark.parametrize("make", [Lazy, by_pattern, by_vocabulary, by_model, by_chain])
def test_a_changed_value_deep_in_an_object_is_noticed(make, tmp_path, caplog):
    for scale in (2, 2, 3):
        fn = make(scale)
        assert numbers(Dataset.range(2).map(fn, host=True).cache(tmp_path)) == [0, scale]
        assert ("again" in caplog.text) == (scale == 3)


def test_an_edited_module_that_the_function_imports_is_noticed(tmp_path, monkeypatch):
    def fn(x):
        import edited_helpers

        return x * edited_helpers.SCALE

    monkeypatch.syspath_prepend(tmp_path)
    for scale in (2, 30):
        (tmp_path / "edited_helpers.py").write_text(f"SCALE = {scale}")
        assert numbers(Dataset.range(2).map(fn).cache(tmp_path / "cache")) == [0, scale]
        del sys.modules["edited_helpers"]


def test_a_trace_from_before_a_change_is_not_stored_under_the_new_value(tmp_path):
    options = {"scale": 2}

    def recipe():
        return Dataset.range(2).map(lambda x: x * options["scale"]).cache(tmp_path)

    looked_at = recipe()
    repr(looked_at)
    options["scale"] = 3
    assert numbers(looked_at) == numbers(recipe()) == [0, 3]


def test_a_renamed_zip_field_is_noticed(tmp_path):
    for name in ("image", "picture"):
        assert rows(Dataset.zip({name: Dataset.range(1)}).cache(tmp_path)) == [{name: 0}]


def test_two_caches_of_one_chain_may_share_a_path(tmp_path):
    assert numbers(Dataset.range(2).cache(tmp_path).map(jnp.negative).cache(tmp_path)) == [0, -1]


def test_a_sharding_above_a_cache_still_holds():
    ds = Dataset.range(4).batch(2).prefetch_to_device(jax.devices()[3]).cache()
    assert ds[0].devices() == {jax.devices()[3]}
