"""Policies: each step against Pillow, what is drawn, and the same result in every program."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from augment_cases import make_images, quick_jit, seeds
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats

import jaxdata as jd
from jaxdata import augment
from jaxdata.augment import _random
from jaxdata.augment._geometry import sampling
from jaxdata.augment._policies import automatic, steps
from jaxdata.augment._policies.steps import Op

UNLIKELY = 1e-5
FRAME = (20, 27)


def moved(*coefficients):
    return lambda image: image.transform(image.size, Image.Transform.AFFINE, coefficients)


IN_PILLOW = {
    Op.IDENTITY: (0.4, lambda image: image),
    Op.SHEAR_X: (0.27, moved(1, 0.27, 0, 0, 1, 0)),
    Op.SHEAR_Y: (-0.27, moved(1, 0, 0, -0.27, 1, 0)),
    Op.TRANSLATE_X: (4.7, moved(1, 0, -4, 0, 1, 0)),
    Op.TRANSLATE_Y: (-4.7, moved(1, 0, 0, 0, 1, 4)),
    Op.ROTATE: (19, lambda image: image.rotate(19)),
    Op.BRIGHTNESS: (0.4, lambda image: ImageEnhance.Brightness(image).enhance(1.4)),
    Op.COLOR: (-0.4, lambda image: ImageEnhance.Color(image).enhance(0.6)),
    Op.CONTRAST: (0.4, lambda image: ImageEnhance.Contrast(image).enhance(1.4)),
    Op.SHARPNESS: (0.4, lambda image: ImageEnhance.Sharpness(image).enhance(1.4)),
    Op.POSTERIZE: (5, lambda image: ImageOps.posterize(image, 5)),
    Op.SOLARIZE: (0.6, lambda image: ImageOps.solarize(image, 153)),
    Op.AUTOCONTRAST: (0, ImageOps.autocontrast),
    Op.EQUALIZE: (0, ImageOps.equalize),
    Op.INVERT: (0, ImageOps.invert),
}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("op", Op, ids=lambda op: op.name)
@pytest.mark.parametrize("shape", [(*FRAME, 3), FRAME], ids=["RGB", "grey"])
def test_each_step_is_pillows(op, shape):
    image, (size, in_pillow) = make_images(shape, np.uint8), IN_PILLOW[op]
    source = sampling.canvas(image, "nearest", "constant", 0, 0)
    result = steps.apply(
        source, jnp.int32(op), steps.rounded(op, jnp.float32(size)), jnp.float32(255)
    ).image
    np.testing.assert_allclose(
        np.int32(result), np.int32(in_pillow(Image.fromarray(image))), atol=1
    )


def drawn(policy, count=28_000):
    """The ops and the amounts, each of shape (steps, count)."""
    return map(np.stack, zip(*jax.vmap(policy)(seeds(count)), strict=True))


def test_rand_augment_draws_each_pair_of_ops_and_each_sign_evenly():
    ops, sizes = drawn(lambda key: automatic.rand_steps(key, 2, jnp.float32(9), (331, 662)))
    assert stats.chisquare(np.bincount(ops[0] * 14 + ops[1], minlength=196)).pvalue > UNLIKELY
    assert ops.max() == Op.EQUALIZE
    signed = {
        Op.SHEAR_X: 0.09,
        Op.TRANSLATE_X: 90,
        Op.TRANSLATE_Y: 45,
        Op.ROTATE: 9,
        Op.COLOR: 0.27,
    }
    for op, size in signed.items():
        np.testing.assert_allclose(np.unique(sizes[ops == op]), [-size, size], rtol=1e-5)
        assert (sizes[ops == op] > 0).mean() == pytest.approx(0.5, abs=0.03)
    np.testing.assert_allclose(sizes[ops == Op.POSTERIZE], 7)
    np.testing.assert_allclose(sizes[ops == Op.SOLARIZE], 0.7, rtol=1e-6)


def test_trivial_augment_draws_each_op_and_magnitude_evenly():
    ops, sizes = drawn(automatic.trivial_steps)
    assert stats.chisquare(np.bincount(ops[0], minlength=14)).pvalue > UNLIKELY
    angles, counts = np.unique(np.abs(sizes[ops == Op.ROTATE]), return_counts=True)
    np.testing.assert_allclose(angles, np.linspace(0, 135, 31), rtol=1e-5)
    assert stats.chisquare(counts).pvalue > UNLIKELY


def test_auto_augment_applies_each_step_with_its_own_probability():
    ops, sizes = drawn(lambda key: automatic.auto_steps(key, "imagenet", FRAME))
    # Only one sub-policy has these: sharpness at 0.4 and magnitude 7, then invert at 0.6.
    sharpened = ops[0] == Op.SHARPNESS
    assert sharpened.mean() == pytest.approx(0.4 / 25, rel=0.15)
    assert (ops[1][sharpened] == Op.INVERT).mean() == pytest.approx(0.6, abs=0.08)
    np.testing.assert_allclose(np.abs(sizes[0][sharpened]), 0.7, rtol=1e-5)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("alpha", [0.2, 1.0, 8.0])
def test_shares_follow_a_dirichlet_distribution(alpha):
    shares = np.asarray(_random.dirichlet(jax.random.key(0), "", jnp.float32(alpha), (50_000, 3)))
    np.testing.assert_allclose(shares.sum(1), 1, atol=1e-6)
    # float32 rounds shares near 1 together, so this compares counts between quantiles.
    edges = stats.beta(alpha, 2 * alpha).ppf(np.linspace(0, 1, 21)[1:-1])
    for column in shares.T:
        assert stats.chisquare(np.bincount(np.searchsorted(edges, column))).pvalue > UNLIKELY


@pytest.mark.slow
def test_aug_mix_blends_warps_unless_there_are_annotations():
    grey = np.full((6, 7), 0.25, np.float32)
    mix = quick_jit(partial(augment.aug_mix, severity=10, width=1, depth=1))
    plain = np.stack([mix(key, grey) for key in seeds(200)])
    assert 0.2 < (np.ptp(plain, axis=(1, 2)) > 1e-3).mean() < 5 / 13 + 0.1
    # Where a warp brought in black, what is left is the image's own share, which is even.
    assert 0.3 < np.median(plain.min((1, 2))[np.ptp(plain, axis=(1, 2)) > 1e-3]) / 0.25 < 0.8
    boxed = np.stack(
        [mix(key, {"image": grey, "boxes": np.zeros((1, 4))})["image"] for key in seeds(50)]
    )
    assert np.ptp(boxed, axis=(1, 2)).max() < 1e-6
    assert np.ptp(boxed) > 0.05


@pytest.mark.slow
def test_a_loader_gives_the_same_pixels_on_one_device_and_on_a_mesh():
    """One device loops over the examples with real branches; a mesh computes all of them."""
    distort = augment.chain(
        partial(augment.random_resized_crop, size=FRAME, method="bicubic"),
        partial(augment.rand_augment, num_ops=1, magnitude=13, method="bilinear"),
        partial(augment.random_color_jitter, brightness=0.3, contrast=0.3, saturation=0.3, hue=0.2),
        partial(augment.random_gaussian_blur, kernel_size=3),
    )
    ds = jd.Dataset.from_tensor_slices(make_images((256, 24, 30, 3), np.uint8))
    ds = ds.random_map(distort, seed=0).batch(256)
    assert "one CPU kernel" in ds.explain()
    (looped,) = ds.iterator(epoch=0)
    (split,) = ds.prefetch_to_device(jax.make_mesh((8,), ("data",))).iterator(epoch=0)
    np.testing.assert_array_equal(looped, split)


@pytest.mark.slow
def test_a_policy_on_a_mesh_needs_no_collective():
    mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Auto,))
    batch = seeds(16), make_images((16, *FRAME), np.uint8)
    policy = quick_jit(jax.vmap(augment.trivial_augment))
    program = policy.lower(*jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))).compile()
    assert not [word for word in ("all-gather", "all-reduce") if word in program.as_text()]


@pytest.mark.slow
def test_simclr_gives_two_different_views_of_the_same_example():
    example = {"image": make_images((6, 7, 3), np.uint8), "label": 3}
    first, second = augment.simclr_views(jax.random.key(0), example, (5, 4))
    assert first["label"] == second["label"] == 3
    assert (first["image"] != second["image"]).any()
    assert 0 <= first["image"].min() <= first["image"].max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", [augment.cifar_train, partial(augment.imagenet_train, size=(5, 4))]
)
def test_a_recipe_applies_its_policy_before_it_normalizes(recipe):
    image = make_images((6, 7, 3), np.uint8)
    white = recipe(jax.random.key(0), image, policy=partial(augment.adjust_brightness, delta=1))
    assert np.ptp(np.asarray(white), axis=(0, 1)).max() == 0
    assert 1.9 < white.min() < white.max() < 2.7
