"""A pipeline knows which maps follow `batch`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdata as jd
from jaxdata import Dataset, augment

GREY = np.random.default_rng(0).integers(0, 255, (16, 16, 16), np.uint8)


@pytest.mark.parametrize(
    "make",
    [
        lambda ds: ds.batch(16).map(augment.flip_up_down),
        lambda ds: ds.batch(20).map(augment.flip_up_down, host=True),
        lambda ds: ds.batch(16).map(augment.to_float).random_map(augment.random_flip_up_down),
        lambda ds: ds.batch(16).cache().map(augment.per_image_standardization),
        lambda ds: ds.filter(lambda _: True).batch(16).map(augment.transpose),
        lambda ds: ds.map(jnp.ravel).batch(16).map(augment.flip_up_down),
        lambda ds: ds.map(jnp.ravel).batch(16).map(lambda b: augment.rot90(b.reshape(-1, 16, 16))),
        lambda ds: ds.map(lambda x: x[:, :3]).batch(16).map(jd.io.decode_image, host=True),
    ],
)
def test_a_batch_is_not_taken_for_one_image(make):
    with pytest.raises(ValueError, match="is a batch"):
        list(make(Dataset.from_tensor_slices(GREY)))


@pytest.mark.parametrize("images", [GREY, GREY[..., None].repeat(3, -1), GREY[None].repeat(16, 0)])
def test_the_images_of_a_batch_are_taken_one_by_one(images):
    flip, batches = augment.flip_up_down, Dataset.from_tensor_slices(images).batch(16)
    for ds in (
        batches.map(jax.vmap(flip)),
        batches.map(lambda batch: jax.lax.map(flip, batch)),
        batches.unbatch().map(flip).batch(16),
    ):
        np.testing.assert_array_equal(next(iter(ds)), images[:, ::-1])
    np.testing.assert_array_equal(batches.map(lambda b: flip(b[3]))[0], images[3, ::-1])
    if images.shape[-1] == 3 or images.ndim == 3:
        np.testing.assert_array_equal(batches.map(lambda b: b[3]).map(flip)[0], images[3, ::-1])
