"""`pytest -m gpu` compares a GPU's batches with the CPU's.

Without a GPU the same comparison runs on a mesh of two CPU devices, which, like a GPU, is given
the vmapped programs and not a single CPU's loops.
"""

import io
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata import augment

COUNT, BATCH = 40, 8
COARSE = np.random.default_rng(0).integers(0, 224, (COUNT, 8, 8, 3), np.uint8)
IMAGES = COARSE.repeat(4, 1).repeat(4, 2) + np.arange(32, dtype=np.uint8)[:, None]


def examples(images=IMAGES):
    columns = {"image": images, "label": np.arange(COUNT) % 10, "row": np.arange(COUNT)}
    return jd.Dataset.from_tensor_slices(columns).shuffle(seed=0).repeat(2)


def plain():
    return examples().map(augment.to_float).batch(BATCH)


def cifar():
    distort = augment.chain(
        partial(augment.random_crop, size=(24, 24)),
        augment.random_flip_left_right,
        augment.to_float,
        partial(augment.random_brightness, max_delta=0.25),
        partial(augment.random_contrast, lower=0.2, upper=1.8),
        augment.per_image_standardization,
    )
    return examples().random_map(distort, seed=1).batch(BATCH)


def rand_augment():
    # One op, since a second can turn one level of rounding into many.
    return examples().random_map(partial(augment.rand_augment, num_ops=1), seed=1).batch(BATCH)


def imagenet():
    def encode(image):
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    def decode(rng, example):
        return jd.io.decode_random_resized_crop(rng, example, (16, 16))

    ds = examples([encode(image) for image in IMAGES]).random_map(decode, seed=1, host=True)
    return ds.random_map(augment.random_flip_left_right, seed=2).map(augment.to_float).batch(BATCH)


def mixup():
    return plain().random_map(partial(augment.mixup, num_classes=10, alpha=1.0), seed=1)


def iterated(ds, devices):
    batches = list(ds)
    assert all(leaf.devices() == set(devices) for leaf in jax.tree.leaves(batches))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *batches)


def scanned(ds, devices):
    def step(total, batch):
        total += jnp.square(batch["image"]).mean()
        return total, batch | {"total": total}

    total, batches = jd.scan(step, jnp.float32(0), ds)
    assert total.devices() == set(devices)
    return jax.device_get(batches)


def run(recipe, resident, read, devices):
    where = devices[0] if len(devices) == 1 else jax.sharding.Mesh(devices, "data")
    with jax.default_device(devices[0]):
        return read(recipe().prefetch_to_device(where, resident=resident), devices)


def assert_agree(found, expected):
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype), name
        if wanted.dtype == np.uint8:
            # Rounding moves a pixel by one level, or rarely makes a warp pick its neighbour.
            far = np.abs(found[name].astype(int) - wanted) > 1
            assert far.mean((2, 3, 4)).max() < 0.02, name
        else:
            np.testing.assert_allclose(found[name], wanted, 1e-4, 1e-4, err_msg=name)


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "two CPU devices"])
def devices(request):
    if request.param != "gpu":
        return jax.devices("cpu")[1:3]
    try:
        return jax.devices("gpu")[:1]
    except RuntimeError:
        pytest.skip("needs a GPU that JAX can use, and to be run as `pytest -m gpu`")


@pytest.mark.parametrize(
    ("recipe", "resident", "read"),
    [
        (plain, True, iterated),
        (plain, False, iterated),
        (cifar, True, iterated),
        (rand_augment, True, iterated),
        (imagenet, None, iterated),
        (mixup, False, iterated),
        (cifar, True, scanned),
        (plain, False, scanned),
    ],
)
def test_batches_agree_with_one_cpu(devices, recipe, resident, read):
    expected = run(recipe, resident, read, jax.devices("cpu")[:1])
    assert expected["row"].shape == (2 * COUNT // BATCH, BATCH)
    assert_agree(run(recipe, resident, read, devices), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_one_image_flipped_is_a_disagreement(dtype):
    images = IMAGES.reshape(-1, BATCH, 32, 32, 3).astype(dtype)
    other = images.copy()
    other[1, 2] = images[1, 2, :, ::-1]
    with pytest.raises(AssertionError, match="image"):
        assert_agree({"image": other}, {"image": images})
