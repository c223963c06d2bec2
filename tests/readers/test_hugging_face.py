"""Hugging Face datasets in every format, and iterable ones. `test_record_forms.py` has more."""

import numpy as np
import pytest
from PIL import Image

from jaxdata import Dataset

pytestmark = pytest.mark.slow

datasets = pytest.importorskip("datasets")
ROWS = {
    "id": [1, None, 2**40 + 1],
    "flag": [True, None, False],
    "text": ["a", None, "c"],
    "ids": [[1, 2], None, [3]],
    "meta": [{"x": 1}, None, {"x": None}],
}
FORMS = {
    "plain": lambda table: table,
    **{name: lambda table, name=name: table.with_format(name) for name in ("numpy", "jax")},
    **{name: lambda table, name=name: table.with_format(name) for name in ("arrow", "pandas")},
    "iterable": lambda table: table.to_iterable_dataset(),
    "iterable in numpy": lambda table: table.to_iterable_dataset().with_format("numpy"),
    "iterable, mapped": lambda table: table.to_iterable_dataset().map(lambda row: row),
}


def whole(ds):
    (batch,) = ds.padded_batch(10_000).as_numpy_iterator()
    return batch


def counting(count, shards=1):
    return datasets.Dataset.from_dict({"n": range(count)}).to_iterable_dataset(shards)


@pytest.mark.parametrize("form", FORMS)
def test_a_null_never_passes_for_a_value(form):
    table = FORMS[form](datasets.Dataset.from_dict(ROWS))
    batch = whole(Dataset.from_source(table))
    np.testing.assert_array_equal(batch["id"], np.array([1, np.nan, 2**40 + 1]), strict=True)
    np.testing.assert_array_equal(batch["flag"], [1, np.nan, 0])
    np.testing.assert_array_equal(batch["meta"]["x"], [1, np.nan, np.nan])
    assert batch["text"].tolist() == ["a", "", "c"]
    assert batch["ids"].tolist() == [[1, 2], [0, 0], [3, 0]]
    filled = whole(Dataset.from_source(table, fill={"id": -1, "text": "?"}))
    np.testing.assert_array_equal(filled["id"], np.array([1, -1, 2**40 + 1]), strict=True)
    assert filled["text"].tolist() == ["a", "?", "c"]


def test_a_format_of_tensors_gives_its_own_dtypes():
    table = datasets.Dataset.from_dict({"small": np.int8([1]), "real": [0.1]}).with_format("numpy")
    batch = whole(Dataset.from_source(table))
    assert {name: x.dtype for name, x in batch.items()} == {
        name: x.dtype for name, x in table[:].items()
    }


@pytest.mark.parametrize("form", ["plain", "numpy", "arrow", "iterable", "iterable, mapped"])
def test_a_missing_image_is_named_and_can_be_left_out(form):
    images = [Image.new("RGB", (2, 1), (n, 0, 0)) if n != 1 else None for n in range(3)]
    features = datasets.Features(image=datasets.Image(), n=datasets.Value("int64"))
    table = datasets.Dataset.from_dict({"image": images, "n": range(3)}, features)
    ds = Dataset.from_source(FORMS[form](table))
    with pytest.raises(ValueError, match=r"(item|position) 1 of .* its 'image' is missing"):
        list(ds)
    with pytest.warns(UserWarning, match="left out an element"):
        batch = whole(ds.ignore_errors())
    assert batch["image"][:, 0, 0, 0].tolist() == batch["n"].tolist() == [0, 2]


@pytest.mark.parametrize("form", ["iterable", "iterable, mapped"])
def test_a_late_null_among_integers_is_an_error_with_its_fix(form):
    table = FORMS[form](datasets.Dataset.from_dict({"n": [*range(1500), None]}))
    with pytest.raises(ValueError, match=r"position 1500 .*fill="):
        whole(Dataset.from_source(table))
    assert whole(Dataset.from_source(table, fill={"n": -1}))["n"].tolist() == [*range(1500), -1]


@pytest.mark.parametrize("late", [{"m": 1}, {"n": 0.5}, {"o": {"a": 1, "b": 2}}])
def test_what_a_map_makes_late_is_never_lost_or_rounded(late):
    table = counting(1100).map(lambda row: {"o": {"a": 1}} | (late if row["n"] == 1099 else {}))
    with pytest.raises(ValueError, match=r"position 10\d\d"):
        whole(Dataset.from_source(table))


def test_passes_over_an_iterable_are_independent_and_resume():
    table = counting(5000, shards=5).shuffle(seed=0, buffer_size=10)
    order = [row["n"] for row in table]
    ds = Dataset.from_source(table)["n"].batch(500)
    first, second, third = (ds.as_numpy_iterator() for _ in range(3))
    pairs = [(next(first).tolist(), next(second).tolist()) for _ in range(3)]
    third.set_state(first.get_state())
    for side, rest in (0, first), (1, second), (0, third):
        assert [n for pair in pairs for n in pair[side]] + np.hstack(list(rest)).tolist() == order


def test_a_cache_of_an_iterable_is_kept_until_it_changes(tmp_path, caplog):
    def cached(add):
        table = counting(3).map(lambda row: {"n": row["n"] + add})
        return whole(Dataset.from_source(table).cache(tmp_path))["n"].tolist()

    assert cached(1) == cached(1) == [1, 2, 3]
    assert "again" not in caplog.text
    assert cached(2) == [2, 3, 4]


def test_a_transform_is_applied_and_its_nulls_are_errors():
    table = datasets.Dataset.from_dict({"n": [1, None]})
    ds = Dataset.from_source(table.with_transform(lambda b: {"m": [n and -n for n in b["n"]]}))
    assert ds[0] == {"m": -1}
    with pytest.raises(ValueError, match="no value, at item 1"):
        ds[1]


def test_class_names_and_splits():
    table = datasets.Dataset.from_dict({"label": ["no", "yes"]}).class_encode_column("label")
    assert Dataset.from_source(table).class_names == ["no", "yes"]
    with pytest.raises(TypeError, match=r"splits \['train'\]"):
        Dataset.from_source(datasets.DatasetDict(train=table))
