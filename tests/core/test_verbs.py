import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recipes import Counting, numbers, plain, values

import jaxdata as jd
from jaxdata import Dataset

Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("ds", "expected"),
    [
        (Dataset.range(2, 9, 3), [2, 5, 8]),
        (Dataset.range(3, 0, -1), [3, 2, 1]),
        (Dataset.range(0), []),
        (Dataset.from_tensors(([1, 2], 3)), [([1, 2], 3)]),
        (Dataset.from_tensor_slices([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (Dataset.from_tensor_slices([[1], [2, 3], []]), [[1], [2, 3], []]),
        (Dataset.from_tensor_slices(Point([1, 2], ["a", "b"])), [Point(1, "a"), Point(2, "b")]),
        (Dataset.from_source([{"a": 1}, {"a": 2}]).batch(2), [{"a": [1, 2]}]),
        (Dataset.zip(numbers(2), Dataset.range(5, 9)), [(0, 5), (1, 6)]),
        (Dataset.zip({"a": numbers(1), "b": numbers(1).repeat()}), [{"a": 0, "b": 0}]),
        (numbers(5).take(9), [0, 1, 2, 3, 4]),
        (numbers(5).take(-1).skip(3), [3, 4]),
        (numbers(5).skip(-1), []),
        (numbers(7).shard(3, 1), [1, 4]),
        (numbers(2).repeat(2), [0, 1, 0, 1]),
        (numbers(2).repeat(0), []),
        (numbers(3).repeat().batch(2).take(3), [[0, 1], [2, 0], [1, 2]]),
        (numbers(3).batch(2).repeat(2), [[0, 1], [2], [0, 1], [2]]),
        (numbers(5).batch(2, True).batch(2), [[[0, 1], [2, 3]]]),
        (numbers(2).enumerate(7), [(7, 0), (8, 1)]),
        (numbers(3).batch(2).enumerate(), [(0, [0, 1]), (1, [2])]),
        (numbers(2).concatenate(Dataset.range(7, 9)).batch(3), [[0, 1, 7], [8]]),
        (numbers(4).select([3, -1, 0]), [3, 3, 0]),
        (numbers(3).select([True, False, True]), [0, 2]),
        (numbers(3).apply(lambda ds: ds.skip(2)).prefetch(jd.AUTOTUNE), [2]),
        (numbers(4).batch(2).map(lambda batch: batch - batch.min()), [[0, 1], [0, 1]]),
        (Dataset.zip(numbers(2), numbers(2)).map(lambda a, b: a + b, jd.AUTOTUNE), [0, 2]),
        (Dataset.from_tensors(Point(1, 2)).map(lambda point: point.y), [2]),
        (numbers(2).map(lambda x: [x, x + 1]), [[0, 1], [1, 2]]),
        (numbers(2).map(lambda x: 7).batch(2), [[7, 7]]),
        (numbers(2).map(lambda x: x + 1).map(str, host=True), ["1", "2"]),
        (numbers(3).map(np.arange, host=True).map(jnp.sum).batch(3), [[0, 0, 1]]),
        (Dataset.from_tensor_slices({"a": [1], "b": [2]})["b"], [2]),
    ],
)
def test_elements(ds, expected):
    assert values(ds) == values(jd.as_numpy(ds)) == expected
    assert len(ds) == ds.cardinality() == len(expected)
    assert [plain(ds[k]) for k in range(-len(ds), 0)] == expected
    assert ds.explain()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: numbers(3).batch(0), ValueError, "batch_size must be at least 1"),
        (lambda: numbers(3).batch(2.5), TypeError, "batch_size must be an integer"),
        (lambda: numbers(3).batch(2, True, pad_remainder=True), ValueError, "not both"),
        (lambda: numbers(3).batch(2, "no"), TypeError, "True or False"),
        (lambda: numbers(3).shuffle(0), ValueError, "seed=0"),
        (lambda: numbers(3).shuffle(seed=1.5), TypeError, "seed"),
        (lambda: numbers(3).shard(2, 2), ValueError, "below num_shards"),
        (lambda: numbers(3).repeat(-2), ValueError, "count"),
        (lambda: numbers(3).split(0.5, 0.6), ValueError, "sum to 1"),
        (lambda: numbers(3).split(float("nan")), ValueError, "sum to 1"),
        (lambda: numbers(3).repeat(2).split(0.5, 0.5), ValueError, "Split first"),
        (lambda: numbers(3).select([3]), IndexError, "3 elements"),
        (lambda: numbers(3).select([True]), ValueError, "mask has 1"),
        (lambda: numbers(3).map(3), TypeError, "takes a function"),
        (lambda: numbers(3)[3], IndexError, "out of range"),
        (lambda: numbers(3)[:2], TypeError, "take, skip"),
        (lambda: numbers(3)["x"], KeyError, "no named fields"),
        (lambda: Dataset.from_tensors({"image": 1})["img"], KeyError, "image"),
        (lambda: len(numbers(3).repeat()), TypeError, "never ends"),
        (lambda: np.asarray(numbers(3).repeat()), TypeError, "not an array"),
        (lambda: numbers(3).repeat().concatenate(numbers(3)), ValueError, "never be reached"),
        (lambda: numbers(3).concatenate(Dataset.from_tensors((1, 2))), ValueError, "structure"),
        (lambda: numbers(1).concatenate(Dataset.from_tensors(np.uint8(1))), TypeError, "uint8"),
        (lambda: Dataset.zip(numbers(3), np.ones(3)), TypeError, "from_tensor_slices"),
        (lambda: Dataset.from_tensor_slices(3), ValueError, "from_tensors"),
        (lambda: Dataset.from_tensor_slices({}), ValueError, "at least one"),
        (lambda: Dataset.from_tensor_slices([{"a": 1}]), TypeError, "dict of lists"),
        (lambda: Dataset.from_tensor_slices([1, "a"]), TypeError, "int64 and text"),
        (lambda: Dataset.from_source(iter([1])), TypeError, "__len__"),
        (lambda: Dataset.from_source({"a": [1]}), TypeError, "from_tensor_slices"),
        (lambda: Dataset.range(300, output_type=np.uint8), ValueError, "does not fit"),
        (lambda: Dataset([1, 2]), TypeError, "from_tensor_slices"),
        (lambda: numbers(3).iterator(start=4), ValueError, "only 3"),
        (lambda: list(Dataset.from_tensor_slices([[1], [2, 3]]).batch(2)), ValueError, "pad_to"),
        (lambda: list(numbers(3).batch(2).batch(2)), ValueError, "drop_remainder"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_fields_of_unequal_length_are_named():
    with pytest.raises(ValueError, match="field 'x' has 3 rows and field 'y' has 2"):
        Dataset.from_tensor_slices({"x": np.zeros(3), "y": [1, 2]})


def test_a_host_map_that_asks_for_an_absent_field_is_told_the_fields():
    ds = Dataset.from_tensor_slices({"cls": [1], "jpeg": [b"a"]})
    with pytest.raises(KeyError, match=r"has the fields \['cls', 'jpeg'\]"):
        ds.map(lambda x: x["jpg"], host=True)[0]


def test_a_ragged_field_that_is_dropped_does_not_stop_a_batch():
    ds = Dataset.from_tensor_slices({"a": [[1], [2, 3]], "b": [4, 5]}).batch(2)
    assert values(ds.map(lambda batch: batch["b"] + 1)) == [[5, 6]]


def test_element_spec_and_repr():
    ds = Dataset.from_tensor_slices({"x": np.zeros((5, 3)), "name": list("abcde")})
    assert ds.element_spec["x"] == jax.ShapeDtypeStruct((3,), jnp.float32)
    assert ds.batch(2).element_spec["x"].shape == (None, 3)
    assert ds.batch(2).take(2).element_spec["x"].shape == (2, 3)
    assert ds.batch(9).element_spec["x"].shape == (5, 3)
    assert repr(ds.batch(2, pad_remainder=True)) == (
        "<Dataset: 3 elements of {'name': text[2], 'valid': bool[2], 'x': float32[2, 3]}>"
    )
    assert set(ds.prefetch_to_device().element_spec) == {"x"}
    assert numbers(4).map(np.ones, host=True).element_spec.shape == (None,)
    assert "TypeError" in repr(numbers(2).map(int))
    assert ds.repeat().cardinality() == jd.INFINITE_CARDINALITY


def test_skipped_elements_are_not_read():
    source = Counting(1000)
    assert values(Dataset.from_source(source).skip(990).shard(5, 0).batch(2)) == [[990, 995]]
    assert source.read == [990, 995]


def test_getitems_is_used_for_a_whole_batch():
    class Batched(Counting):
        def __getitems__(self, indices):
            self.read.append(indices)
            return indices

    source = Batched(5)
    assert values(Dataset.from_source(source).batch(3)) == [[0, 1, 2], [3, 4]]
    assert source.read == [[0, 1, 2], [3, 4]]


def test_as_numpy_takes_trees_and_can_be_iterated_again():
    tree = jd.as_numpy({"train": numbers(2), "pair": (jnp.ones(2), "text")})
    assert list(tree) == ["train", "pair"]
    assert type(tree["pair"][0]) is np.ndarray
    assert list(tree["train"]) == list(tree["train"]) == [0, 1]


@pytest.mark.parametrize(
    "fn",
    [lambda x: int(x), lambda x: np.sin(x), lambda x: x if x > 0 else -x, lambda x: x.decode()],
)
def test_an_untraceable_function_is_named_with_the_fix(fn):
    with pytest.raises(TypeError, match=r"(?s)test_verbs\.py.*host=True"):
        next(iter(numbers(3).map(fn)))


def test_a_device_map_cannot_compute_with_text():
    ds = Dataset.from_tensor_slices({"x": [1], "kind": ["cat"]})
    with pytest.raises(TypeError, match=r"field 'kind'.*host=True"):
        list(ds.map(lambda e: e["x"] * (e["kind"] == "cat")))


def test_a_function_of_a_key_is_sent_to_random_map():
    with pytest.raises(TypeError, match="random_map"):
        list(numbers(3).map(lambda key, x: x))
