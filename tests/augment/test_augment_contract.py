"""What every op promises."""

import doctest
import functools
import inspect
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from augment_cases import CASES, make_images, seeds

from jaxdata import augment


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def check(case, image, result):
    values, got = image.astype(np.float64), np.asarray(result).astype(np.float64)
    expected = case.reference(values, 255 if image.dtype == np.uint8 else 1, got)
    assert isinstance(result, jax.Array)
    assert result.dtype == (np.float32 if case.makes_float else image.dtype)
    assert result.shape == expected.shape
    if case.geometric:
        tolerance = 0
    elif result.dtype == np.uint8:
        expected, tolerance = expected.clip(0, 255), 0.6 if case.is_random else 0.501
    else:
        tolerance = 4e-3 if result.dtype == jnp.bfloat16 else 1e-4 if case.is_random else 1e-5
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)


@each(CASES)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, jnp.bfloat16])
def test_matches_numpy_eagerly_under_jit_and_under_vmap(case, dtype):
    images, keys = make_images((4, 6, 7, 3), dtype), seeds(4)
    jitted = jax.jit(lambda key, x: case(key, x))
    batch = jax.vmap(case)(keys, jnp.asarray(images))
    for key, image, mapped in zip(keys, images, batch, strict=True):
        eager = case(key, image)
        for result in (eager, jitted(key, image), mapped):
            check(case, image, result)
            tolerance = 4e-3 if result.dtype == jnp.bfloat16 else 1e-6
            np.testing.assert_allclose(np.float32(result), np.float32(eager), atol=tolerance)


@each(CASES)
def test_grey_images_need_no_channel_axis(case):
    image, key = make_images((6, 7), np.uint8), jax.random.key(1)
    result = case(key, image)
    check(case, image, result)
    np.testing.assert_array_equal(case(key, image[..., None]), result[..., None])


@each([case for case in CASES if case.name != "random_crop"])
def test_one_pixel_is_an_image(case):
    image = make_images((1, 1, 3), np.float32)
    check(case, image, case(jax.random.key(0), image))


@each(CASES)
def test_other_fields_pass_through_and_the_input_is_not_changed(case):
    others = {"id": b"7", "label": 3, "anything": object(), "nested": {"image": "path"}}
    moved = {"mask": np.ones((6, 7), np.int32), "boxes": np.float32([[0, 0, 1, 1]])}
    example = {"image": make_images((6, 7, 3), np.uint8), **others, **moved}
    before, key = dict(example), jax.random.key(0)
    result = case(key, example)
    np.testing.assert_array_equal(result["image"], case(key, example["image"]))
    assert example.keys() == before.keys()
    assert all(example[name] is before[name] for name in before)
    assert all(result[name] is example[name] for name in others)
    assert all((result[name] is example[name]) != case.geometric for name in moved)


@each([case for case in CASES if case.neutral])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_strength_zero_changes_nothing(case, dtype):
    image = make_images((6, 7, 3), dtype)
    np.testing.assert_array_equal(case(jax.random.key(0), image, **case.neutral), image)


@each([case for case in CASES if case.arguments and not case.geometric])
def test_each_amount_may_be_traced_and_has_an_effect(case):
    image, key = make_images((6, 7, 3), np.uint8), jax.random.key(0)
    traced = jax.jit(lambda amounts: case(key, image, **amounts))
    result = traced(case.arguments)
    np.testing.assert_allclose(result, case(key, image), atol=1e-6)
    for name, value in case.arguments.items():
        assert (traced(case.arguments | {name: value * 0.5}) != result).any(), name


@each(CASES)
def test_gradients_match_differences_and_are_finite_on_flat_images(case):
    images, keys = make_images((4, 6, 7, 3), np.float32), seeds(4)
    direction = np.random.default_rng(1).normal(size=images.shape).astype(np.float32)
    loss = jax.jit(jax.value_and_grad(lambda x: jnp.sin(jax.vmap(case)(keys, x)).sum()))
    slope = (loss(images + 1e-2 * direction)[0] - loss(images - 1e-2 * direction)[0]) / 2e-2
    assert np.vdot(loss(images)[1], direction) == pytest.approx(float(slope), rel=0.02, abs=0.05)
    for level in (0, 0.3, 255):
        assert all(np.isfinite(part).all() for part in loss(np.full_like(images, level)))


@each([case for case in CASES if case.is_random])
def test_a_legacy_key_draws_what_its_typed_key_does(case):
    image = make_images((6, 7, 3), np.uint8)
    for seed in range(8):
        legacy = np.asarray(jax.random.PRNGKey(seed))
        np.testing.assert_array_equal(case(legacy, image), case(jax.random.key(seed), image))


@each(CASES)
def test_names_its_scope_and_avoids_what_one_cpu_kernel_cannot_hold(case):
    example = {"image": np.zeros((6, 7, 3), np.uint8), "boxes": np.zeros((2, 4), np.float32)}
    lowered = jax.jit(lambda key, x: case(key, x)).lower(jax.random.key(0), example)
    assert f"/{case.name}/" in lowered.as_text(debug_info=True)
    assert not re.search(r"stablehlo\.(scatter|sort|fft|optimization_barrier)", lowered.as_text())


def test_every_public_name_has_a_case():
    public = {name for name in vars(augment) if not name.startswith("_")}
    assert public == set(augment.__all__) == {case.name for case in CASES} | {"chain"}


@each(CASES)
def test_signature(case):
    expected = ["key", "x"] if case.name.startswith("random_") else ["x"]
    parameters = inspect.signature(getattr(augment, case.name)).parameters
    assert list(parameters) == [*expected, *case.arguments]


@pytest.mark.parametrize("name", augment.__all__)
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp, "functools": functools} | vars(augment)
    test = doctest.DocTestParser().get_doctest(getattr(augment, name).__doc__, names, name, "", 0)
    outcome = doctest.DocTestRunner().run(test)
    assert outcome.attempted
    assert not outcome.failed


def test_manual_lists_every_op_and_its_examples_run():
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "augment.md").read_text("utf-8")
    assert [name for name in augment.__all__ if f"`{name}(" not in manual] == []
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_import_starts_no_backend():
    # Setting the number of devices raises once a backend has started.
    code = "import jax, jaxdata.augment; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", code], check=True)
