import jax
import numpy as np
import pytest

import jaxdata as jd


def test_examples_have_the_real_form_and_nothing_is_written(tmp_path):
    with jd.testing.mock_data(10):
        splits, info = jd.load("cifar10", with_info=True)
        head, tail, held = jd.load("cifar10", ["train[:80%]", "train[80%:]", "validation"])
        (x, y), _ = jd.load_arrays("mnist")
        with pytest.raises(ValueError, match="Did you mean 'mnist'"):
            jd.load("mnits")
    assert (len(head), len(tail), len(held), info.splits["test"].num_examples) == (8, 2, 10, 10)
    assert (x.shape, x.dtype, y.shape) == ((10, 28, 28), np.uint8, (10,))
    assert len(head.class_names) == 10
    np.testing.assert_array_equal(tail[1]["image"], splits["train"][9]["image"])
    assert (splits["train"][0]["image"] != splits["test"][0]["image"]).any()
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError, match="not prepared"):
        jd.load("cifar10", download=False)


@jd.testing.mock_data({"train": 12, "dev": 3})
def test_fields_agree_with_each_other():
    assert {name: len(ds) for name, ds in jd.load("voc").items()} == {"train": 12, "dev": 3}
    with pytest.raises(ValueError, match="no split 'test'"):
        jd.load("voc", "test")
    decoded, encoded = (jd.as_numpy(jd.load("voc", "train", decode=d)) for d in (True, False))
    shapes = set()
    for example, stored in zip(decoded, encoded, strict=True):
        boxes, labels = example["objects"]["bbox"], example["objects"]["label"]
        assert len(boxes) == len(labels) > 0
        assert (boxes[:, :2] <= boxes[:, 2:]).all()
        assert labels.max() < 20
        np.testing.assert_array_equal(jd.io.decode_image(stored["image"]), example["image"])
        shapes.add(example["image"].shape)
    assert len(shapes) > 1


@pytest.mark.parametrize("name", ["oxford_iiit_pet", "imdb_reviews", "squad", "iris", "coco/2017"])
def test_examples_fit_their_spec(name):
    with jd.testing.mock_data(2):
        ds = jd.load(name, "train")
    pairs = zip(*map(jax.tree.leaves, (ds.element_spec, next(ds.as_numpy_iterator()))), strict=True)
    for spec, leaf in pairs:
        assert all(a in (None, b) for a, b in zip(spec.shape, np.shape(leaf), strict=True))
