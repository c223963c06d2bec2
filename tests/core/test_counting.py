"""No example is dropped or counted twice."""

import jax.numpy as jnp
import numpy as np
import pytest
from recipes import Counting, mesh, numbers, values

from jaxdata import Dataset


def test_padded_batches_on_eight_devices_have_one_shape_and_one_compile(programs):
    ds = Dataset.from_tensor_slices({"x": np.arange(10_000)}).map(lambda e: {"x": e["x"] + 1})
    iterator = iter(ds.batch(128, pad_remainder=True).prefetch_to_device(mesh()))
    batches = values(iterator)
    assert [len(batch["x"]) for batch in batches] == [128] * 79
    assert sum(batches[-1]["valid"]) == 16
    kept = [x for batch in batches for x, ok in zip(batch["x"], batch["valid"], strict=True) if ok]
    assert kept == list(range(1, 10_001))
    assert iterator.stats()["compiles"] == 1


def test_valid_joins_a_tuple_or_an_array():
    pairs = Dataset.zip(numbers(1), numbers(1))
    assert values(pairs.batch(2, pad_remainder=True)) == [([0, 0], [0, 0], [True, False])]
    assert values(numbers(1).batch(2, pad_remainder=True)) == [([0, 0], [True, False])]


def test_padded_batches_of_padded_batches_count_each_example_once():
    ds = Dataset.from_tensor_slices({"x": np.arange(5)})
    batches = values(ds.batch(2, pad_remainder=True).batch(2, pad_remainder=True))
    assert [np.sum(batch["valid"]) for batch in batches] == [4, 1]


@pytest.mark.parametrize("host", [False, True])
def test_a_map_that_loses_valid_is_refused(host):
    ds = Dataset.from_tensor_slices({"x": [1, 2, 3]}).batch(2, pad_remainder=True)
    with pytest.raises(ValueError, match="drops the field 'valid'"):
        list(ds.map(lambda batch: {"x": batch["x"]}, host=host))


def test_a_field_named_valid_is_not_overwritten():
    with pytest.raises(ValueError, match="already have one"):
        list(Dataset.from_tensor_slices({"valid": [1]}).batch(2, pad_remainder=True))


def test_padding_is_neither_read_nor_mapped_again():
    source, seen = Counting(3), []
    ds = Dataset.from_source(source).map(lambda x: seen.append(x) or x, host=True)
    list(ds.batch(8, pad_remainder=True))
    assert source.read == sorted(seen) == [0, 1, 2]


@pytest.mark.parametrize("threads", [1, 3, 32])
def test_batch_sizes_do_not_depend_on_threads(threads):
    ds = numbers(34).map(lambda x: x, threads, host=True).batch(16)
    assert values(ds) == [list(range(16)), list(range(16, 32)), [32, 33]]


def test_repeating_nothing_is_an_error_with_both_sizes():
    with pytest.raises(ValueError, match=r"Batches of 8 .* 5 elements"):
        numbers(5).batch(8, drop_remainder=True).repeat()


class Failing(Counting):
    def __init__(self, error):
        super().__init__(10)
        self.error = error

    def __getitem__(self, index):
        if index == 3 and self.error:
            raise self.error("bad item")
        return index


@pytest.mark.parametrize("in_source", [False, True])
@pytest.mark.parametrize("error", [IndexError, StopIteration, KeyError])
def test_an_error_comes_in_its_place_and_skips_nothing(error, in_source):
    items = Failing(error)
    ds = Dataset.from_source(items) if in_source else numbers(10).map(items.__getitem__, host=True)
    iterator = iter(ds.map(jnp.negative).prefetch(8))
    assert [int(next(iterator)) for _ in range(3)] == [0, -1, -2]
    for _ in range(2):
        expected = RuntimeError if error is StopIteration else error
        with pytest.raises(expected, match=r"(position|item) 3"):
            next(iterator)
    items.error = None
    assert values(iterator) == [-3, -4, -5, -6, -7, -8, -9]


def test_a_source_that_changes_length_is_noticed():
    items = [1, 2, 3]
    ds = Dataset.from_source(items)
    items.append(4)
    with pytest.raises(RuntimeError, match="had 3 items and now has 4"):
        list(ds)


def test_valid_is_guarded_inside_a_tuple_too():
    ds = Dataset.from_tensor_slices({"x": [1, 2, 3]}).batch(2, pad_remainder=True).enumerate()
    with pytest.raises(ValueError, match="drops the field 'valid'"):
        list(ds.map(lambda step, batch: batch["x"]))
