"""Rounding, saturation and precision."""

import functools
import itertools

import augment_models as models
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from augment_cases import CASES, make_images, seeds
from augment_models import contrast, standardize
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxdata import augment

INTEGERS = [np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32]


@pytest.mark.slow(keep=2)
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


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("levels", "expected"), [(0.4, 100), (0.6, 101), (-0.4, 100), (-0.6, 99)])
def test_integers_round_to_nearest(levels, expected):
    assert augment.adjust_brightness(np.uint8([[100]]), levels / 255).item() == expected


def test_floats_are_neither_clipped_nor_rescaled():
    image = np.float32([[-3, 250]])
    assert augment.adjust_brightness(image, 63).tolist() == [[60, 313]]
    assert augment.adjust_contrast(image, 2).tolist() == [[-129.5, 376.5]]
    assert augment.to_float(image).tolist() == [[-3, 250]]
    assert augment.normalize(image, 122, 2).tolist() == [[-62.5, 64]]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_sums_of_16_bit_floats_neither_overflow_nor_drift(dtype):
    image = make_images((300, 400, 3), np.uint8).astype(dtype)
    values = image.astype(np.float64)
    result = np.float64(augment.adjust_contrast(image, 0.5))
    np.testing.assert_allclose(result, contrast(values, 0.5), rtol=2**-8)
    result = augment.per_image_standardization(image)
    np.testing.assert_allclose(result, standardize(values), atol=1e-5)


@pytest.mark.slow(keep=1)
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_every_op_keeps_its_dtype_in_64_bit_mode():
    with jax.enable_x64():
        for case, dtype in itertools.product(CASES, (np.uint8, np.float64)):
            example = {
                "image": np.zeros((*case.shape, 3), dtype),
                "boxes": np.zeros((1, 4), np.float32),
            }
            result = jax.eval_shape(case, jax.random.key(0), example)
            wanted = np.float32 if case.makes_float and dtype == np.uint8 else dtype
            assert (result["image"].dtype, result["boxes"].dtype) == (wanted, np.float32), case.name


def test_gradients_reach_the_amounts():
    image, key = np.float32([[1, 3]]), jax.random.key(0)
    assert jax.grad(lambda delta: augment.adjust_brightness(image, delta).sum())(0.0) == 2
    slopes = jax.grad(lambda ends: augment.random_contrast(key, image, *ends)[0, 1])((1.0, 1.0))
    assert min(slopes) > 0
    assert float(sum(slopes)) == pytest.approx(1)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("scale", [1e15, 1e19, 1e30, 3e38])
def test_huge_floats_standardize_like_any_others(scale):
    image = make_images((6, 7, 3), np.float32) * 2 - 1
    batch = np.stack([image * np.float32(scale), np.full_like(image, scale)])
    expected = [standardize(np.float64(image)), 0 * image]
    np.testing.assert_allclose(
        list(map(augment.per_image_standardization, batch)), expected, atol=1e-5
    )
    np.testing.assert_allclose(
        jax.vmap(augment.per_image_standardization)(batch), expected, atol=1e-5
    )


@pytest.mark.slow
def test_a_batch_of_large_images_standardizes_without_drift():
    batch = make_images((2, 600, 700, 3), np.uint8)
    result = jax.vmap(augment.per_image_standardization)(batch)
    np.testing.assert_allclose(result[1], standardize(np.float64(batch[1])), atol=1e-4)


@pytest.mark.slow
def test_shrinking_averages_stripes():
    stripes = np.tile(np.uint8([0, 255]), (3, 18))
    assert set(augment.resize(stripes, (1, 12))[0, 1:-1].tolist()) == {113, 142}
    assert set(augment.resize(stripes, (1, 12), antialias=False)[0].tolist()) == {0, 255}


@pytest.mark.slow
def test_bicubic_overshoot_saturates_in_integers_alone():
    edge = np.uint8([[0, 0, 0, 255, 255, 255]])
    result = np.asarray(augment.resize(edge, (1, 24), "bicubic"))[0]
    assert (result[0], result[-1]) == (0, 255)
    assert (np.diff(np.int32(result)) >= 0).all()
    assert augment.resize(np.float32(edge), (1, 24), "bicubic").max() > 260


@pytest.mark.slow
@pytest.mark.parametrize("method", ["BILINEAR", "BICUBIC"])
def test_shrinking_a_hundredfold_agrees_with_pillow(method):
    image = make_images((3, 400), np.float32)
    expected = models.resize(image, (2, 4), Image.Resampling[method])
    np.testing.assert_allclose(augment.resize(image, (2, 4), method.lower()), expected, atol=1e-5)


@pytest.mark.slow
def test_a_wide_blur_agrees_with_scipy():
    image = make_images((6, 7), np.float32)
    np.testing.assert_allclose(
        augment.gaussian_blur(image, 9), models.blur(image, 9, 27), atol=1e-5
    )


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_greys_pass_through_hue_and_saturation(dtype):
    greys = np.repeat([[[0], [0.5], [1]]], 3, axis=2).astype(dtype)
    np.testing.assert_array_equal(augment.adjust_hue(greys, 0.3), greys)
    np.testing.assert_array_equal(augment.adjust_saturation(greys, 5), greys)
    np.testing.assert_array_equal(augment.color_jitter(greys, saturation=5, hue=0.3), greys)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "fn",
    [
        augment.invert,
        augment.autocontrast,
        augment.equalize,
        functools.partial(augment.posterize, bits=3),
    ],
)
def test_other_ranges_give_the_same_picture(fn):
    levels = make_images((20, 27), np.uint8)
    expected = np.float64(fn(levels))
    np.testing.assert_allclose(fn(np.float32(levels), max_value=255), expected, atol=0.501)
    np.testing.assert_allclose(fn(np.uint16(levels) * 257) / 257, expected, atol=0.501)


def test_gamma_is_the_same_through_its_table():
    ramp = np.arange(512).astype(np.uint8).reshape(2, 256)
    np.testing.assert_allclose(
        augment.adjust_gamma(ramp, 2.2), (ramp / 255) ** 2.2 * 255, atol=0.501
    )
    assert augment.adjust_gamma(np.float32([[-4, 0, 4]]), 0.5).tolist() == [[-2, 0, 2]]


def test_solarize_at_each_level_of_uint8():
    ramp = np.arange(256, dtype=np.uint8)[None]
    results = jax.vmap(augment.solarize, (None, 0))(ramp, np.arange(257) / 255)
    expected = [np.where(np.int32(ramp) >= level, 255 - ramp, ramp) for level in range(257)]
    np.testing.assert_array_equal(results, expected)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32 - 1), st.integers(1, 256), st.floats(0.1, 8))
def test_equalize_is_pillows_on_any_histogram(seed, levels, skew):
    rng = np.random.default_rng(seed)
    palette = rng.permutation(256)[:levels].astype(np.uint8)
    image = palette[(rng.random((20, 27, 3)) ** skew * levels).astype(int)]
    np.testing.assert_allclose(augment.equalize(image), models.equalize(image, 255), atol=1e-9)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32 - 1), st.floats(-1, 1))
def test_hue_turns_back_and_hsv_converts_back(seed, delta):
    image = np.float32(np.random.default_rng(seed).integers(0, 4, (6, 7, 3)) / 3)
    turned = augment.adjust_hue(augment.adjust_hue(image, delta), -delta)
    np.testing.assert_allclose(turned, image, atol=1e-5)
    np.testing.assert_allclose(augment.hsv_to_rgb(augment.rgb_to_hsv(image)), image, atol=1e-5)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("height", [7, 8, 9, 31, 63, 64, 77])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_means_count_every_row_at_any_height(height, dtype):
    image = np.random.default_rng(height).integers(0, 100, (height, 13, 3)).astype(dtype)
    image[-1] += 150
    exact = image.astype(np.float64)
    flat = augment.adjust_contrast(image, 0.0)
    slack = 1e-3 if dtype == np.float32 else 0.501
    assert np.abs(np.asarray(flat) - exact.mean((0, 1))).max() <= slack
    standard = augment.per_image_standardization(image)
    np.testing.assert_allclose(standard, (exact - exact.mean()) / exact.std(), atol=1e-5)
