"""Common tf.data programs, ported line for line."""

import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdata as jd

SAMPLE = "fashion_mnist_sample"


def test_load_by_name():
    train, test = jd.load(SAMPLE, split=["train", "test"])
    ds = train.shuffle(1024).batch(128).repeat(5).prefetch(10)
    labels = np.concatenate([example["label"] for example in jd.as_numpy(ds)])
    whole = jd.as_numpy(jd.load(SAMPLE, split="train", batch_size=-1))
    assert whole["image"].shape == (5000, 28, 28, 1)
    assert (np.bincount(labels) == 5 * np.bincount(whole["label"])).all()
    assert (next(iter(train["image"])) == whole["image"][0]).all()

    def cast_and_crop(example):
        return {**example, "image": example["image"].astype(jnp.float32)[2:26, 2:26]}

    assert "'image': uint8[28, 28, 1]" in str(test)
    assert "'image': float32[24, 24, 1]" in str(test.map(cast_and_crop))


@pytest.mark.parametrize("map_first", [True, False])
def test_arrays_in_keras_style(map_first):
    def preprocess(x, y):
        return x.astype(jnp.float32) / 255, jax.nn.one_hot(y, 10)

    (x, y), (x_test, y_test) = jd.load_arrays(SAMPLE)
    ds = jd.Dataset.from_tensor_slices((x, y)).shuffle(1000)
    ds = ds.map(preprocess).batch(128) if map_first else ds.batch(128).map(preprocess)
    images, labels = map(np.concatenate, zip(*ds, strict=True))
    assert (images.shape, labels.shape) == ((5000, 28, 28), (5000, 10))
    for label in range(10):
        mean = images[labels[:, label] == 1].mean(dtype=np.float64)
        assert mean == pytest.approx(x[y == label].mean() / 255)
    assert len(x_test) == len(y_test)


def test_slices():
    ds = jd.Dataset.from_tensor_slices(np.arange(10))
    assert [int(element) for element in ds.take(5)] == [0, 1, 2, 3, 4]
    features, label = next(iter(jd.Dataset.from_tensor_slices((np.eye(3), np.arange(3)))))
    assert (features.tolist(), int(label)) == ([1, 0, 0], 0)
    ds = jd.Dataset.from_tensor_slices({"a": [1, 2], "b": ["x", "y"]})
    assert list(ds) == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]


@pytest.mark.slow
def test_the_training_example_learns_and_counts_each_test_example_once(tmp_path):
    script = pathlib.Path(__file__).parents[2] / "examples" / "train_cnn.py"
    command = [sys.executable, script, "--epochs", "2"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    accuracy, seen = re.findall(r"accuracy ([\d.]+)% on ([\d,]+)", result.stdout)[-1]
    assert float(accuracy) > 65
    assert seen == f"{len(jd.load(SAMPLE, 'test')):,}"
