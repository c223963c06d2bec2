"""Choosing between steps, several views, and the draws of colour ops."""

from functools import partial

import jax
import numpy as np
import pytest
from augment_cases import quick_jit, seeds
from scipy import stats

from jaxdata import augment

UNLIKELY = 1e-5
COUNT = 10_000
PIXEL = np.zeros((1, 1), np.float32)


def results(step, x, count=COUNT):
    return np.asarray(quick_jit(jax.vmap(step, (0, None)))(seeds(count), x))


def plus(n):
    return lambda x: x + n


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_with_probability_applies_that_often(p):
    share = results(augment.with_probability(plus(1), p), PIXEL).mean()
    assert share == pytest.approx(p, abs=0.02 * (0 < p < 1))


def test_one_of_follows_its_weights_and_nested_choices_are_independent():
    inner = augment.one_of(plus(0), plus(1), plus(9), plus(2), weights=(1, 2, 0, 5))
    step = augment.one_of(
        inner, augment.with_probability(augment.with_probability(plus(3), 0.5), 0.5)
    )
    counts = np.bincount(results(step, PIXEL).ravel().astype(int))
    assert stats.chisquare(counts, np.array([1 + 6, 2, 5, 2]) / 16 * COUNT).pvalue > UNLIKELY


def test_probabilities_and_weights_may_be_traced():
    def step(p):
        both = (
            augment.with_probability(plus(1), p),
            augment.one_of(plus(0), plus(2), weights=(1 - p, p)),
        )
        return augment.chain(*both)(jax.random.key(0), PIXEL)

    assert [jax.jit(step)(p).item() for p in (0.0, 1.0)] == [0, 3]


@pytest.mark.slow
def test_a_choice_passes_text_through_and_gives_flags_whichever_is_chosen():
    boxes = np.float32([[0, 0, 1, 0.25]])
    example = {
        "image": np.ones((2, 4), np.uint8),
        "boxes": boxes,
        "objects": {"bbox": boxes},
        "id": "a",
    }
    step = augment.with_probability(partial(augment.translate, offset=(0, -0.5)), 0.5)

    def checked(key):
        result = step(key, example)
        assert result.pop("id") == "a"
        return result

    batch = jax.vmap(checked)(seeds(8))
    moved = np.asarray(batch["image"][:, 0, -1] == 0)
    assert 0 < moved.sum() < 8
    np.testing.assert_array_equal(batch["boxes_valid"][:, 0], ~moved)
    np.testing.assert_array_equal(batch["objects"]["bbox_valid"][:, 0], ~moved)
    assert [bool(checked(key)["boxes_valid"][0]) for key in seeds(8)] == (~moved).tolist()


def test_a_choice_leaves_a_traced_field_that_no_step_touches_as_it_is():
    def traced(key, example):
        assert (
            augment.one_of(augment.invert, augment.transpose)(key, example)["label"]
            is example["label"]
        )

    with jax.checking_leaks():
        jax.eval_shape(traced, jax.random.key(0), {"image": PIXEL, "label": 3})


def test_views_draw_independently_and_may_differ_in_shape():
    noisy = partial(augment.random_brightness, max_delta=1)
    first, second = results(augment.views(noisy, noisy), PIXEL).reshape(2, -1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04
    padded, same = augment.views(partial(augment.pad, padding=1), plus(0))(jax.random.key(0), PIXEL)
    assert (padded.shape, same.shape) == ((3, 3), (1, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: augment.with_probability(augment.to_float, 0.5), "uint8.*to_float gives.*float32"),
        (
            lambda: augment.one_of(augment.invert, augment.transpose),
            r"\(2, 3\) in \['image'\].*\(3, 2\)",
        ),
        (lambda: augment.one_of(augment.invert, lambda x: x["image"]), "same fields"),
        (lambda: augment.with_probability(augment.invert, 50), "from 0 to 1"),
        (lambda: augment.one_of(augment.invert, weights=(1, 1)), "one number for each step"),
        (lambda: augment.one_of(augment.invert, weights=(0,)), "all 0"),
        (augment.views, "no steps"),
    ],
)
def test_bad_combinations(make, message):
    with pytest.raises(ValueError, match=message):
        make()(jax.random.key(0), {"image": np.zeros((2, 3), np.uint8)})


ORANGE = np.float32([[[0.8, 0.6, 0.4]]])
SPOT = np.float32(np.pad([[13.0]], 1))
# For each op: an input, how to read the amount back from results, and the range that it must have.
AMOUNTS = {
    "saturation": (
        partial(augment.random_saturation, lower=0.2, upper=1.5),
        ORANGE,
        lambda r: 2 - r[:, 0, 0, 2] / 0.4,
        (0.2, 1.5),
    ),
    "hue": (
        partial(augment.random_hue, max_delta=0.05),
        ORANGE,
        lambda r: (r[:, 0, 0, 1] - 0.6) / 2.4,
        (-0.05, 0.05),
    ),
    "gamma": (partial(augment.random_gamma, lower=0.5, upper=3), PIXEL + 2, np.log2, (0.5, 3)),
    "sharpness": (
        partial(augment.random_sharpness, lower=0, upper=2),
        SPOT,
        lambda r: (r[:, 1, 1] - 5) / 8,
        (0, 2),
    ),
    "blur": (
        partial(augment.random_gaussian_blur, lower=0.5, upper=2),
        np.float32(np.pad([[1]], ((0, 0), (9, 9)))),
        lambda r: (2 * np.log(r[:, 0, 9] / r[:, 0, 8])) ** -0.5,
        (0.5, 2),
    ),
    "solarize": (
        partial(augment.random_solarize, lower=0.6, upper=0.9),
        np.linspace(0, 1, 1000, dtype=np.float32)[None],
        lambda r: r.max(2),
        (0.6, 0.9),
    ),
    "jitter brightness": (
        partial(augment.random_color_jitter, brightness=1.5),
        PIXEL + 1,
        np.ravel,
        (0, 2.5),
    ),
    "jitter contrast": (
        partial(augment.random_color_jitter, contrast=0.4),
        np.float32([[-1, 1]]),
        lambda r: r[:, 0, 1],
        (0.6, 1.4),
    ),
}


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", AMOUNTS)
def test_amounts_are_drawn_evenly(name):
    step, image, read, (lower, upper) = AMOUNTS[name]
    amounts = read(results(step, image)).ravel()
    assert stats.kstest(amounts, stats.uniform(lower, upper - lower).cdf).pvalue > UNLIKELY


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", ["grayscale", "invert", "autocontrast", "equalize", "erasing"])
def test_ops_with_a_probability_apply_that_often(name):
    image = np.random.default_rng(0).integers(9, 99, (20, 27, 3), np.uint8)
    changed = results(partial(getattr(augment, f"random_{name}"), p=0.3), image, 3000) != image
    assert changed.any((1, 2, 3)).mean() == pytest.approx(0.3, abs=0.035)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("step", "image", "outcomes"),
    [
        (augment.random_rot90, np.arange(4).reshape(2, 2), 4),
        (augment.random_transpose, np.arange(4).reshape(2, 2), 2),
        (partial(augment.random_crop, size=(3, 3), padding=1), np.arange(1, 10).reshape(3, 3), 9),
        (partial(augment.random_posterize, lower=3, upper=8), np.uint8([[255]]), 6),
        (partial(augment.random_cutout, size=(2, 2)), np.ones((3, 4)), 12),
    ],
)
def test_each_outcome_is_as_likely_as_any_other(step, image, outcomes):
    _, counts = np.unique(results(step, image), axis=0, return_counts=True)
    assert len(counts) == outcomes
    assert stats.chisquare(counts).pvalue > UNLIKELY


def test_noise_is_normal_and_independent_across_pixels_and_keys():
    noise = results(
        partial(augment.random_gaussian_noise, stddev=2), np.zeros((16, 16, 3), np.float32), 400
    )
    assert stats.kstest(noise.ravel(), stats.norm(0, 2).cdf).pvalue > UNLIKELY
    for axis in range(4):
        for values in (noise, np.abs(noise)):
            assert abs(np.corrcoef(values.ravel(), np.roll(values, 1, axis).ravel())[0, 1]) < 0.01
    levels = augment.random_gaussian_noise(
        jax.random.key(0), np.full((99, 99), 128, np.uint8), 10 / 255
    )
    assert np.std(np.float64(levels)) == pytest.approx(10, rel=0.03)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("dtype", "mean", "deviation"), [(np.uint8, 127.5, 73.9), (np.float32, 0, 1)]
)
def test_erasing_may_fill_with_noise(dtype, mean, deviation):
    image = np.full((99, 99), 7, dtype)
    result = augment.random_erasing(jax.random.key(0), image, 1, (0.5, 0.5), (1, 1), fill="noise")
    noise = np.float64(result)[np.asarray(result != 7)]
    assert noise.size / image.size == pytest.approx(0.5, abs=0.01)
    assert (noise.mean(), noise.std()) == pytest.approx((mean, deviation), abs=deviation / 15)


@pytest.mark.slow
@pytest.mark.parametrize("p", [0.0, 1.0])
@pytest.mark.parametrize("traced", [False, True])
def test_a_choice_takes_lists_wherever_its_steps_do(p, traced):
    box = [[0.0, 0.0, 1.0, 0.25]]
    arrays = {"image": [[1.0, 2.0]], "mask": [[0, 1]], "boxes": box, "keypoints": [[0.5, 0.1]]}
    arrays |= {"boxes_valid": [True]}
    shift = partial(augment.translate, offset=(0, -0.5))

    def result(convert):
        example = {name: convert(value) for name, value in arrays.items()}
        example |= {"objects": {"bbox": convert(box)}, "tags": ["a", "b"]}

        def chosen(p):
            found = augment.with_probability(shift, p)(jax.random.key(0), example)
            assert found.pop("tags") == ["a", "b"]
            return found

        return (jax.jit(chosen) if traced else chosen)(p)

    jax.tree.map(np.testing.assert_array_equal, result(list), result(np.asarray))


def zoom(size, scale=(0.3, 1.0)):
    return partial(augment.random_resized_crop, size=size, scale=scale)


@pytest.mark.slow
@pytest.mark.parametrize(
    "written", [lambda *args: zoom(*args), lambda *args: lambda key, x: zoom(*args)(key, x)]
)
def test_views_that_do_the_same_work_are_traced_into_one_loop(written):
    arguments = [((4, 4),), ((3, 3),)] * 3 + [((3, 3), (0.1, 0.2)), ((3, 3),)]
    step = augment.views(*(written(*each) for each in arguments))
    example = {"image": np.arange(192, dtype=np.uint8).reshape(8, 8, 3), "boxes": np.eye(1, 4, 2)}
    key, found = jax.random.key(0), []

    def arrays(key):
        views = step(key, example | {"name": "a"})
        found.extend(view.pop("name") for view in views)
        return views

    equations = jax.make_jaxpr(arrays)(key).eqns
    assert [e.params["length"] for e in equations if e.primitive.name == "scan"] == [3, 4]
    assert found == ["a"] * 8
    for traced, eager in zip(jax.jit(arrays)(key), step(key, example), strict=True):
        np.testing.assert_array_equal(traced["image"], eager["image"])
        np.testing.assert_allclose(traced["boxes"], eager["boxes"], atol=1e-6)


@pytest.mark.slow
def test_views_that_differ_only_in_a_constant_or_in_what_they_return_stay_apart():
    def adding(table, name):
        return lambda key, x: {name: zoom((2, 2))(key, x) + table}

    tables = [np.full((2, 2), n, np.float32) for n in (1, 2, 1, 1)]
    step = augment.views(*map(adding, tables, "abcd"))
    views = jax.jit(step)(jax.random.key(0), np.zeros((4, 4), np.float32))
    assert [{name: int(x[0, 0]) for name, x in view.items()} for view in views] == [
        {"a": 1},
        {"b": 2},
        {"c": 1},
        {"d": 1},
    ]


def test_a_view_that_assigns_to_a_field_changes_no_other():
    def inverted(x):
        x["image"] = 1 - x["image"]
        return x

    for run in (lambda step: step, jax.jit):
        views = run(augment.views(inverted, inverted))(jax.random.key(0), {"image": np.zeros(1)})
        assert [view["image"].tolist() for view in views] == [[1], [1]]
