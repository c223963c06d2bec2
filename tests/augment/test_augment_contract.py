"""What every op promises."""

import doctest
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from augment_cases import CASES, RECIPES, make_images, quick_jit, seeds

from benchmarks import augment_ops
from jaxdata import augment
from jaxdata._device import cpu, tracing

# These are slow to compile, and are made of ops that have cases of their own.
SAME_ARITHMETIC = {case.name for case in RECIPES} | {"trivial_augment", "auto_augment"}
# These are `affine` with some of its amounts at 0.
SAME_ARITHMETIC |= {f"{a}{b}" for a in ("", "random_") for b in ("rotate", "translate", "shear")}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def check(case, image, result):
    assert isinstance(result, jax.Array)
    assert result.dtype == (np.float32 if case.makes_float else image.dtype)
    got = np.asarray(result).astype(np.float64)
    assert np.isfinite(got).all()
    if case.candidates is None:
        return
    white = 255 if image.dtype == np.uint8 else 1
    expected = np.stack(case.candidates(image.astype(np.float64), white))
    assert result.shape == expected.shape[1:]
    tolerance = case.slack / 255 * (4.5 if case.makes_float else white)
    if result.dtype == np.uint8:
        expected, tolerance = expected.clip(0, 255), tolerance + 0.5
    elif image.dtype == jnp.bfloat16 and case.name != "to_float":
        tolerance += 2**-8 * (4.5 if case.makes_float else 1)
    errors = np.abs(expected - got).reshape(len(expected), -1).max(1)
    assert errors.min() <= tolerance


@pytest.mark.slow(keep=6)
@each(CASES)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, jnp.bfloat16])
def test_matches_its_model_eagerly_under_jit_and_under_vmap(case, dtype):
    keys, images = seeds(3), make_images((3, *case.shape, 3), dtype)

    def traced(keys, images):
        return case(keys[0], images[0]), jax.vmap(case)(keys, images)

    # Integers must be exact whatever the compiler does, so they get all its optimizations.
    jitted, mapped = (jax.jit if dtype == np.uint8 else quick_jit)(traced)(keys, images)
    eager = [case(key, image) for key, image in zip(keys, images, strict=True)]
    for image, result in zip(images, eager, strict=True):
        check(case, image, result)
    assert jitted.dtype == mapped.dtype == eager[0].dtype
    tolerance = 0 if mapped.dtype == np.uint8 else 2**-5 if images.itemsize == 2 else 1e-5
    np.testing.assert_allclose(np.float32(jitted), np.float32(eager[0]), atol=tolerance)
    np.testing.assert_allclose(np.float32(mapped), np.float32(eager), atol=tolerance)


@pytest.mark.slow(keep=4)
@each([case for case in CASES if case.name != "hsv_to_rgb"])
def test_grey_images_need_no_channel_axis(case):
    image, key = make_images(case.shape, np.uint8), jax.random.key(1)
    result = case(key, image)
    check(case, image, result)
    with_axis = jax.eval_shape(case, key, image[..., None])
    assert with_axis.shape == np.atleast_3d(result).shape


@pytest.mark.slow(keep=3)
@each([case for case in CASES if case.name not in SAME_ARITHMETIC])
def test_one_pixel_is_an_image(case):
    fitting = {"size": (1, 1), "offset_height": 0, "offset_width": 0, "displacement": [[[0.1, 0]]]}
    if case.name == "crop_to_bounding_box":
        fitting |= {"target_height": 1, "target_width": 1}
    arguments = {name: value for name, value in fitting.items() if name in case.arguments}
    result = case(jax.random.key(0), make_images((1, 1, 3), np.float32), **arguments)
    assert result.size
    assert np.isfinite(result).all()


@pytest.mark.slow(keep=25)
@each(CASES)
def test_other_fields_pass_through_and_the_input_is_not_changed(case):
    others = {"id": b"7", "label": 3, "anything": object(), "nested": {"image": "path"}}
    moved = {"mask": np.ones(case.shape, np.int32), "boxes": np.zeros((0, 4), np.float32)}
    example = {"image": make_images((*case.shape, 3), np.uint8), **others, **moved}
    before = dict(example)

    def traced(key):
        result = case(key, example)
        assert all(result[name] == example[name] for name in others)
        assert all((result[name] is example[name]) != case.geometric for name in moved)
        assert result["boxes"].shape == (0, 4)
        assert result["mask"].shape == result["image"].shape[:2]

    jax.eval_shape(traced, jax.random.key(0))
    assert example.keys() == before.keys()
    assert all(example[name] is before[name] for name in before)


@pytest.mark.slow(keep=5)
@each([case for case in CASES if case.neutral])
def test_strength_zero_changes_nothing(case):
    for dtype in (np.uint8, np.float32):
        image = make_images((*case.shape, 3), dtype)
        np.testing.assert_array_equal(case(jax.random.key(0), image, **case.neutral), image)


@pytest.mark.slow(keep=4)
@each([case for case in CASES if set(case.arguments) - set(case.static)])
def test_each_amount_may_be_traced_and_has_an_effect(case):
    image, keys = make_images((*case.shape, 3), np.uint8), seeds(8)
    amounts = {name: np.array(case.arguments[name]) for name in case.arguments.keys() - case.static}
    jax.eval_shape(lambda amounts: case(keys[0], image, **amounts), amounts)
    results = [case(key, image) for key in keys]
    for name, value in amounts.items():
        changed = {name: value - 1 if value.dtype.kind == "i" else value * 0.6}
        if name == "upper":
            changed = {name: value + 1 if value.dtype.kind == "i" else value * 1.2}
        pairs = zip(keys, results, strict=True)
        assert any((case(key, image, **changed) != result).any() for key, result in pairs), name


@pytest.mark.slow(keep=2)
@each([case for case in CASES if case.name not in SAME_ARITHMETIC])
def test_gradients_match_differences_and_nothing_finite_makes_nan(case):
    image, key = make_images((*case.shape, 3), np.float32), jax.random.key(0)
    amounts = {name: np.array(case.arguments[name]) for name in case.arguments.keys() - case.static}
    amounts = {name: value for name, value in amounts.items() if value.dtype.kind == "f"}

    @quick_jit
    def pull_back(key, image, amounts):
        result, backward = jax.vjp(lambda x, a: case(key, x, **a), image, amounts)
        weights = np.random.default_rng(1).normal(size=result.shape).astype(np.float32)
        return (result * weights).sum(), result, backward(jnp.asarray(weights))

    # Off the levels, so that no pixel is on the edge of a step or tied with another.
    image += np.random.default_rng(2).uniform(0.1, 0.4, image.shape).astype(np.float32) / 255
    step = np.random.default_rng(3).choice([-1e-4, 1e-4], image.shape).astype(np.float32)
    rise = pull_back(key, image + step, amounts)[0] - pull_back(key, image - step, amounts)[0]
    slope = np.vdot(pull_back(key, image, amounts)[2][0], 2 * step)
    assert slope == pytest.approx(float(rise), rel=0.03, abs=3e-4)

    signed = np.sign(image - 0.5)
    # The slope of hsv_to_rgb is a product of two channels, which float32 must be able to hold.
    large, huge = (1e9, 1e18) if case.name == "hsv_to_rgb" else (1e20, 3e38)
    for key in seeds(12 if case.name in ("rand_augment", "aug_mix") else 2):
        for scale in (0, 1e-38, 1e-25, 0.3, 255, large):
            for hard in (scale * np.ones_like(image), scale * image, scale * signed):
                _, *outputs = pull_back(key, hard, amounts)
                assert not any(np.isnan(part).any() for part in jax.tree.leaves(outputs)), scale
        for hard in (huge * image, huge * signed):
            _, result, (by_pixel, _) = pull_back(key, hard, amounts)
            assert not np.isnan(result).any()
            assert not np.isnan(by_pixel).any()


@pytest.mark.slow(keep=2)
@each([case for case in CASES if case.is_random])
def test_draws_follow_the_key_whether_typed_or_legacy(case):
    image = make_images((*case.shape, 3), np.uint8)
    arguments = {"p": 0.5} if "p" in case.arguments else {}
    results = [np.asarray(case(key, image, **arguments)) for key in seeds(8)]
    assert any((result != results[0]).any() for result in results)
    jax.eval_shape(case, jax.random.PRNGKey(0), image)


@pytest.mark.slow(keep=40)
@each(CASES)
def test_names_its_scope_and_fits_in_one_cpu_kernel(case):
    example = {"image": np.zeros((*case.shape, 3), np.uint8), "boxes": np.zeros((2, 4), np.float32)}
    jaxpr = jax.make_jaxpr(lambda key, x: case(key, x))(jax.random.key(0), example).jaxpr
    assert any(str(eqn.source_info.name_stack).startswith(case.name) for eqn in jaxpr.eqns)
    found = list(tracing.equations(jaxpr))
    assert cpu.obstacle(found, found) is None


def test_every_public_name_has_a_case_or_a_file_of_its_own():
    public = {name for name in vars(augment) if not name.startswith("_")}
    combining = {"chain", "with_probability", "one_of", "views", "with_fields", "per_example"}
    converters = {
        f"boxes_{way}_{form}" for way in ("from", "to") for form in ("coco", "voc", "yolo")
    }
    tested = {case.name for case in CASES} | combining | converters | {"mixup", "cutmix"}
    tested |= {"smooth_labels", "timm_rand_augment", "clear_boxes", "random_iou_crop"}
    tested |= {"mosaic", "copy_paste", "undo_letterbox"}
    assert public == set(augment.__all__) == tested


@each(CASES)
def test_signature(case):
    parameters = list(inspect.signature(getattr(augment, case.name)).parameters)
    assert parameters[: 1 + case.is_random] == (["key", "x"] if case.is_random else ["x"])
    assert case.is_random or not case.name.startswith("random_")


def test_every_op_has_an_example_and_a_benchmark():
    for name in augment.__all__:
        assert doctest.DocTestParser().get_examples(getattr(augment, name).__doc__), name
    assert {case.name for case in CASES} <= augment_ops.cases(32).keys()


@pytest.mark.slow
def test_import_starts_no_backend():
    # Setting the number of devices raises once a backend has started.
    code = "import jax, jaxdata.augment; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", code], check=True)
