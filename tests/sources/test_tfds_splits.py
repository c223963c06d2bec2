import json

import numpy as np
import pytest
import tensorflow_datasets as tfds
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata as jd


@pytest.fixture(scope="module")
def indices(toy_dirs):
    def load(split):
        data = jd.load("toy:1.0.0", split, data_dir=toy_dirs["tfrecord"], batch_size=-1)
        return data["index"].tolist()

    return load


@pytest.fixture(scope="module")
def reference(toy_dirs, indices):
    """The examples that tfds selects, by its own plan of which files to read."""
    folder = toy_dirs["tfrecord"] / "toy" / "1.0.0"
    splits = tfds.builder_from_directory(folder).info.splits
    stored = {}
    for entry in json.loads((folder / "dataset_info.json").read_text())["splits"]:
        name, stops = entry["name"], np.cumsum(list(map(int, entry["shardLengths"])))
        stored |= zip(splits[name].filenames, np.split(indices(name), stops[:-1]), strict=True)

    def select(split):
        # tfds gives a reversed slice a negative length, and then reads to the end of the file.
        for part in tfds.core.splits.AbstractSplit.from_spec(split).to_absolute(splits):
            if part.to is not None and part.to < (part.from_ or 0):
                return []
        plan = splits[split].file_instructions
        rows = [stored[step.basename()][step.skip :] for step in plan]
        taken = [row[: step.take] if step.take >= 0 else row for row, step in zip(rows, plan)]  # noqa: B905
        return [int(index) for row in taken for index in row]

    return select


def slices(bounds, unit):
    bound = st.one_of(st.just(""), bounds.map(lambda number: f"{number}{unit}"))
    return st.builds("[{}:{}]".format, bound, bound).filter("[:]".__ne__)  # tfds refuses it.


SELECTORS = st.one_of(
    st.just(""),
    slices(st.integers(-25, 110), ""),
    slices(st.integers(-102, 102) | st.integers(-1000, 1000).map(lambda n: n / 10), "%"),
    # tfds reads a stop of 0 shards as "to the end", and wraps twice around below -4.
    slices(st.integers(-3, 6).filter(bool), "shard"),
    st.integers(-4, 3).map("[{}shard]".format),
    st.just("[10:50%]"),
)
TERMS = st.just("all") | st.builds("{}{}".format, st.sampled_from(["train", "test"]), SELECTORS)
SUMS = st.builds(str.join, st.sampled_from(["+", " + "]), st.lists(TERMS, min_size=1, max_size=3))


@pytest.mark.slow
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(SUMS)
def test_a_string_selects_what_tfds_selects(indices, reference, split):
    try:
        terms = [reference(term.strip()) for term in split.split("+")]
    except (ValueError, AssertionError):
        terms = []
    try:
        found = indices(split)
    except ValueError:
        assert not terms or not all(terms)  # tfds refuses it too, or a term selects nothing.
    else:
        assert found == reference(split)


@pytest.mark.parametrize(
    "split",
    [
        tfds.Split.TEST,
        tfds.Split.ALL,
        tfds.core.ReadInstruction("train", from_=5, to=-5),
        tfds.core.ReadInstruction("train", to=50, unit="%", rounding="pct1_dropremainder"),
        tfds.core.ReadInstruction("train", from_=1, to=3, unit="shard") + "test[:3]",
        tfds.even_splits("train[3:]+test", 7, drop_remainder=True)[6],
        tfds.split_for_jax_process("all", process_index=1, process_count=2),
    ],
    ids=str,
)
def test_split_objects_select_what_tfds_selects(indices, reference, split):
    assert indices(split) == reference(split) != []


def test_even_splits_cover_a_split_once(toy_dirs, indices):
    parts = jd.load("toy", tfds.even_splits("train", 4), data_dir=toy_dirs["tfrecord"])
    assert [len(part) for part in parts] == [26, 26, 26, 25]
    assert [row["index"] for part in parts for row in jd.as_numpy(part)] == indices("train")


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("Test", "no split 'Test'. Did you mean 'test'"),
        ("validation", "It has 'train', 'test'"),
        ("train[:104]", "outside the 103 examples"),
        ("train[:101%]", "within 100%"),
        ("train[80%:20%]", "reversed"),
        ("train[5:5]", "selects no examples"),
        ("train[:0shard]", "selects no examples"),
        ("train[:0.8]", "Write it like"),
        ("train[5]", "Write it like"),
        ("train[::2]", "Write it like"),
        ("train[10%:2shard]", "Write it like"),
        ("train+", "Write it like"),
        ("all[:10%]", r"train\[:10%\]\+test\[:10%\]"),
        (tfds.core.ReadInstruction("trian"), "does not fit toy"),
        (tfds.even_splits("test", 30)[29], "selects no examples"),
    ],
    ids=str,
)
def test_a_bad_split_is_refused_in_one_line(indices, split, message):
    with pytest.raises(ValueError, match=message) as caught:
        indices(split)
    assert "\n" not in str(caught.value)
