"""Rounding, saturation and precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from augment_cases import contrast, make_images, seeds, standardize

from jaxdata import augment

INTEGERS = [np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_saturate_at_both_ends(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    image = np.array([[low + 5, high - 5]], dtype)
    assert augment.adjust_brightness(image, 10 / high).tolist()[0][1] == high
    assert augment.adjust_brightness(image, -10 / high).tolist()[0][0] == low
    assert augment.adjust_brightness(image, 0).tolist() == image.tolist()
    assert augment.adjust_contrast(image, 3).tolist() == [[low, high]]
    assert augment.adjust_contrast(image, 1).tolist() == image.tolist()
    assert augment.to_float(np.array([0, high], dtype)).tolist() == [0, 1]


@pytest.mark.parametrize(("levels", "expected"), [(0.4, 100), (0.6, 101), (-0.4, 100), (-0.6, 99)])
def test_integers_round_to_nearest(levels, expected):
    assert augment.adjust_brightness(np.uint8([[100]]), levels / 255).item() == expected


def test_floats_are_neither_clipped_nor_rescaled():
    image = np.float32([[-3, 250]])
    assert augment.adjust_brightness(image, 63).tolist() == [[60, 313]]
    assert augment.adjust_contrast(image, 2).tolist() == [[-129.5, 376.5]]
    assert augment.to_float(image).tolist() == [[-3, 250]]
    assert augment.normalize(image, 122, 2).tolist() == [[-62.5, 64]]


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_sums_of_16_bit_floats_neither_overflow_nor_drift(dtype):
    image = make_images((300, 400, 3), np.uint8).astype(dtype)
    values = image.astype(np.float64)
    result = np.float64(augment.adjust_contrast(image, 0.5))
    np.testing.assert_allclose(result, contrast(values, 0.5), rtol=2**-8)
    result = augment.per_image_standardization(image)
    np.testing.assert_allclose(result, standardize(values), atol=1e-5)


@pytest.mark.parametrize(("dtype", "side"), [(np.uint8, 3000), (np.uint16, 300), (np.int16, 300)])
def test_integer_means_survive_sums_past_int32(dtype, side):
    high = np.iinfo(dtype).max
    image = np.full((side, side, 1), high, dtype)
    image[::2] -= 6
    assert np.unique(augment.adjust_contrast(image, 0)).tolist() == [high - 3]


def test_a_flat_image_standardizes_to_zero_and_a_faint_one_is_not_magnified():
    image = np.full((224, 224, 3), 200.3, np.float32)
    assert not augment.per_image_standardization(image).any()
    image[0, 0, 0] += 0.01
    result = augment.per_image_standardization(image)
    np.testing.assert_allclose(result, standardize(np.float64(image)), atol=1e-4)


def test_integer_results_do_not_depend_on_the_program():
    # 16-bit levels are fine enough to show a difference in the last bit of a float32.
    images = np.random.default_rng(0).integers(0, 2**16, (64, 33, 35, 3), np.uint16)
    keys = seeds(64)

    def distort(key, image):
        image = augment.random_flip_left_right(key, augment.random_crop(key, image, (29, 31)))
        return augment.random_contrast(key, augment.random_brightness(key, image, 0.3), 0.3, 1.9)

    eager = np.stack([distort(key, image) for key, image in zip(keys, images, strict=True)])
    looped = jax.jit(lambda *batch: jax.lax.map(lambda row: distort(*row), batch))
    np.testing.assert_array_equal(jax.jit(jax.vmap(distort))(keys, images), eager)
    np.testing.assert_array_equal(looped(keys, images), eager)


def test_normalize_and_to_float_take_batches():
    batch = make_images((2, 4, 5, 3), np.uint8)
    mean, std = (0.485, 0.456, 0.406), np.array([0.229, 0.224, 0.225])
    np.testing.assert_allclose(augment.to_float(batch), batch / 255, atol=1e-6)
    result = augment.normalize({"image": batch}, mean, std)["image"]
    np.testing.assert_allclose(result, (batch / 255 - mean) / std, atol=1e-5)
    result = jax.jit(lambda red: augment.normalize(batch, [red, *mean[1:]], std))(mean[0])
    np.testing.assert_allclose(result, (batch / 255 - mean) / std, atol=1e-5)


def test_64_bit_mode_keeps_each_dtype():
    with jax.enable_x64():
        key = jax.random.key(0)
        for dtype in (np.uint8, np.int64, np.float32, np.float64):
            image = augment.random_crop(key, np.ones((4, 4, 3), dtype), (3, 3))
            image = augment.random_contrast(key, augment.random_brightness(key, image, 0.1), 0, 2)
            assert image.dtype == dtype
            wide = np.float64 if dtype == np.float64 else np.float32
            assert augment.normalize(image, np.zeros(3), 1.0).dtype == wide
        assert augment.adjust_brightness(np.ones((1, 1)), 1e-12).item() == 1 + 1e-12


def test_gradients_reach_the_amounts():
    image, key = np.float32([[1, 3]]), jax.random.key(0)
    assert jax.grad(lambda delta: augment.adjust_brightness(image, delta).sum())(0.0) == 2
    slopes = jax.grad(lambda ends: augment.random_contrast(key, image, *ends)[0, 1])((1.0, 1.0))
    assert min(slopes) > 0
    assert float(sum(slopes)) == pytest.approx(1)
