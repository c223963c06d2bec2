import numpy as np
import pytest
import tensorflow_datasets as tfds

import jaxdata as jd


def test_any_split_holds_the_examples_that_tfds_makes_up(data_dir):
    with tfds.testing.mock_data(num_examples=6):
        (train, held), info = jd.load("cifar10", ["train[:90%]", "validation"], with_info=True)
        wanted = list(tfds.data_source("cifar10", split="train"))
        assert list(jd.load("cifar10")) == ["train", "test"]
    assert (len(train), len(held), len(train.class_names)) == (6, 6, 10)
    assert info.features["image"].shape == (32, 32, 3)
    batch = next(iter(train.batch(6)))
    np.testing.assert_array_equal(batch["image"], [example["image"] for example in wanted])
    assert batch["id"].tolist() == [example["id"].encode() for example in wanted]
    assert not data_dir.exists()
    with pytest.raises(FileNotFoundError, match="not prepared"):
        jd.load("cifar10", download=False)


def test_options_hold_under_the_mock():
    with tfds.testing.mock_data(num_examples=4):
        (x, y), _ = jd.load_arrays("mnist")
        files = jd.load("imagenet2012", "train", decode=False, batch_size=-1)["image"]
        voc = jd.load("voc/2012", "train")
        with pytest.raises(ValueError, match="Did you mean 'mnist'"):
            jd.load("mnits")
    assert (x.shape, y.shape) == ((4, 28, 28), (4,))
    assert [file[:4] for file in files] == [b"\x89PNG"] * 4
    assert [row["objects"]["bbox"].shape[1] for row in jd.as_numpy(voc)] == [4] * 4
    assert voc.class_names[0] == "aeroplane"


def test_it_hides_real_data_and_takes_examples_of_your_own(copy_toy):
    copy_toy()
    mine = [{"index": 7, "image": np.ones((6, 5, 3)), "label": 2}]
    with tfds.testing.mock_data(as_data_source_fn=lambda *args, **kwargs: mine):
        assert jd.load("toy:1.0.0", "train", batch_size=-1)["index"].tolist() == [7]


def test_our_mock_gives_the_same_example_in_any_slice_and_field(data_dir):
    with jd.testing.mock_data({"train": 6}):
        whole, tail = jd.load("voc", ["train", "train[4:]"])
        files = jd.load("voc", "train", decode=False)["image"]
    example = next(iter(jd.as_numpy(tail)))
    np.testing.assert_equal(example, list(jd.as_numpy(whole))[4])
    np.testing.assert_equal(example["objects"], list(jd.as_numpy(whole["objects"]))[4])
    np.testing.assert_array_equal(jd.io.decode_image(files[4]), example["image"])
    assert len(example["objects"]["bbox"]) == len(example["objects"]["label"])
    assert not data_dir.exists()
