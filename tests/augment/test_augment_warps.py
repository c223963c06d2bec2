"""Annotations follow geometry that resamples, and its draws have the distributions promised."""

from functools import partial

import jax
import numpy as np
import pytest
from augment_cases import quick_jit, seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

from jaxdata import augment

FRAME = np.array([60, 80])
RECTANGLES = np.array([[2, 3, 20, 30], [24, 34, 40, 50], [44, 56, 58, 79]])
UNLIKELY = 1e-5
GEOMETRY = {
    "letterbox": partial(augment.resize_with_pad, target_height=90, target_width=70),
    "resized crop": partial(augment.random_resized_crop, size=(40, 30), scale=(0.3, 1)),
    "affine": partial(
        augment.random_affine, max_degrees=180, max_offset=0.3, scale=(0.7, 1.3), max_shear=15
    ),
    "perspective": partial(augment.random_perspective, distortion=0.6),
    "elastic": partial(augment.random_elastic, alpha=90, sigma=5),
    "policy": partial(augment.rand_augment, num_ops=1, magnitude=25),
}


def drawn_example():
    mask = np.zeros(FRAME, np.uint8)
    for i, (top, left, bottom, right) in enumerate(RECTANGLES):
        mask[top:bottom, left:right] = i + 1
    boxes = np.float32(RECTANGLES / np.tile(FRAME, 2))
    return {
        "image": mask * 80,
        "mask": mask,
        "boxes": boxes,
        "keypoints": (boxes[:, :2] + boxes[:, 2:]) / 2,
    }


def each_draw(step, example, count):
    batch = jax.device_get(
        quick_jit(jax.vmap(augment.chain(step), (0, None)))(seeds(count), example)
    )
    return [jax.tree.map(lambda rows, i=i: rows[i], batch) for i in range(count)]


def hull(covered):
    places = np.argwhere(covered)
    return np.concatenate([places.min(0), places.max(0) + 1])


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", GEOMETRY)
def test_boxes_and_keypoints_fit_drawn_rectangles(name):
    gaps = []
    for result in each_draw(GEOMETRY[name], drawn_example(), 60):
        mask, frame = result["mask"], np.array(result["mask"].shape)
        assert set(np.unique(mask)) <= {0, 1, 2, 3}
        if name != "policy":
            assert (np.abs(result["image"] - 80.0 * mask) > 40).mean() < 0.06
        for i, box in enumerate(result["boxes"] * np.tile(frame, 2)):
            valid = result.get("boxes_valid", [True] * 3)[i]
            if (mask == i + 1).any():
                assert valid
                gaps.append((box - hull(mask == i + 1)) * [-1, -1, 1, 1])
            elif valid:
                assert (box[2:] - box[:2]).min() < 2
            if result.get("keypoints_valid", [True] * 3)[i]:
                assert mask[tuple(np.int32(result["keypoints"][i] * (frame - 1e-3)))] == i + 1
    # A box holds all its pixels. It is longer only by the tip of a corner too thin to be sampled.
    assert np.min(gaps) > -1
    assert np.quantile(gaps, 0.98) < 1.5
    assert abs(np.mean(gaps)) < 0.3


@pytest.mark.slow
def test_policies_move_the_mask_as_they_move_the_image():
    example = drawn_example() | {
        "image": np.full(FRAME, 100, np.uint8),
        "mask": np.ones(FRAME, int),
    }
    step = partial(augment.rand_augment, num_ops=1, fill=0.2, mask_fill=7)
    results = each_draw(step, example, 40)
    assert all(((r["image"] == 51) == (r["mask"] == 7)).all() for r in results)
    assert sum((r["mask"] == 7).any() for r in results) > 5


def test_a_tilted_box_past_a_corner_is_cleared_and_one_over_the_frame_fills_it():
    example = {"image": np.zeros((8, 8)), "boxes": np.float32([[0.3, 0.3, 0.7, 0.7], [0, 0, 1, 1]])}
    result = augment.affine(example, 45, offset=(0.68, 0.68))
    assert result["boxes_valid"].tolist() == [False, True]
    result = augment.affine(example, 30, scale=5)
    assert result["boxes"].tolist() == [[0, 0, 1, 1]] * 2
    assert result["boxes_valid"].all()


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32 - 1), st.floats(-180, 180), st.floats(0.3, 3))
def test_a_box_is_the_hull_of_its_points_that_stay_in_the_frame(seed, degrees, scale):
    rng = np.random.default_rng(seed)
    box = np.sort(rng.random((2, 2)), axis=0)
    inner = np.stack(np.meshgrid(*np.linspace(*box, 200).T), axis=-1)
    example = {"image": np.zeros((6, 7), np.uint8), "boxes": box.reshape(1, 4), "keypoints": inner}
    result = jax.device_get(augment.affine(example, degrees, rng.uniform(-0.6, 0.6, 2), scale))
    points = result["keypoints"][result["keypoints_valid"]]
    if len(points) > 20:
        assert result["boxes_valid"].all()
        np.testing.assert_allclose(result["boxes"][0], [*points.min(0), *points.max(0)], atol=0.05)
    elif not len(points) and result["boxes_valid"].all():
        assert (result["boxes"][0, 2:] - result["boxes"][0, :2]).min() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", ["affine", "perspective", "elastic"])
def test_gradients_of_boxes_are_finite_even_for_padding(name):
    def total(boxes):
        example = {"image": np.zeros(FRAME, np.uint8), "boxes": boxes}
        return GEOMETRY[name](jax.random.key(0), example)["boxes"].sum()

    boxes = np.float32([[0, 0, 0, 0], [0, 0, 1, 1], [0.4, 0.2, 0.4, 0.9], [0.4, 0.4, 0.6, 0.6]])
    slopes = quick_jit(jax.grad(total))(boxes)
    assert np.isfinite(slopes).all()
    assert slopes[3].any()


@pytest.mark.slow
def test_boxes_fit_the_masks_of_coco(shared):
    """Each class's pixels that begin inside its boxes stay inside them."""
    distort = quick_jit(
        augment.chain(
            GEOMETRY["affine"],
            GEOMETRY["perspective"],
            partial(augment.random_resized_crop, size=(128, 128), scale=(0.5, 1)),
        )
    )
    checked = 0
    for key, path in zip(seeds(40), sorted((shared / "coco" / "boxes").iterdir()), strict=True):
        rows = np.loadtxt(path, ndmin=2)[:30]
        mask = Image.open(shared / "coco" / "masks" / f"{path.stem}.png")
        mask = np.asarray(mask.resize((128, 128), Image.Resampling.NEAREST))
        boxes = np.pad(augment.boxes_from_yolo(rows[:, 1:]), ((0, 30 - len(rows)), (0, 0)))
        centres = (np.indices(mask.shape).transpose(1, 2, 0) + 0.5) / 128
        objects = np.zeros(mask.shape, np.uint8)
        for i, box in enumerate(boxes[: len(rows)]):
            inside = ((centres >= box[:2]) & (centres <= box[2:])).all(-1)
            if inside.any():
                objects[inside & (mask == np.bincount(mask[inside]).argmax())] = i + 1
        result = jax.device_get(distort(key, {"image": mask, "mask": objects, "boxes": boxes}))
        for i in np.unique(result["mask"][result["mask"] > 0]) - 1:
            gaps = (result["boxes"][i] * 128 - hull(result["mask"] == i + 1)) * [-1, -1, 1, 1]
            assert result["boxes_valid"][i]
            assert gaps.min() > -3, path.name
            checked += 1
    assert checked > 100


def moved_points(step, points, frame=(8, 8)):
    example = {"image": np.zeros(frame, np.uint8), "keypoints": np.float32(points)}
    mapped = quick_jit(jax.vmap(lambda key: step(key, example)["keypoints"]))
    return np.float64(mapped(seeds(4000)))


def assert_uniform(values, lower, upper):
    assert stats.kstest(values, stats.uniform(lower, upper - lower).cdf).pvalue > UNLIKELY


def test_affine_draws_are_even_and_independent():
    step = partial(
        augment.random_affine,
        max_degrees=40,
        max_offset=(0.1, 0.3),
        scale=(0.5, 2),
        max_shear=(0, 20),
    )
    centre, right, below = moved_points(step, [[0.5, 0.5], [0.5, 1.5], [1.5, 0.5]]).swapaxes(0, 1)
    right, below = right - centre, below - centre
    scale = np.hypot(*right.T)
    draws = [
        (centre[:, 0] - 0.5, -0.1, 0.1),
        (centre[:, 1] - 0.5, -0.3, 0.3),
        (np.degrees(np.arctan2(-right[:, 0], right[:, 1])), -40, 40),
        (scale, 0.5, 2),
        (np.degrees(np.arctan((right * below).sum(1) / scale**2)), -20, 20),
    ]
    for draw in draws:
        assert_uniform(*draw)
    assert np.abs(np.corrcoef([draw[0] for draw in draws]) - np.eye(5)).max() < 0.07


@pytest.mark.slow
def test_each_simple_warp_draws_its_own_amount_alone():
    points = [[0.5, 1]]
    y, x = moved_points(partial(augment.random_rotate, max_degrees=70), points)[:, 0].T - 0.5
    assert_uniform(np.degrees(np.arctan2(y, x)), -70, 70)
    y, x = moved_points(partial(augment.random_translate, max_offset=(0.2, 0)), points)[:, 0].T
    assert_uniform(y, 0.3, 0.7)
    assert (x == 1).all()
    y, x = moved_points(partial(augment.random_shear, max_degrees=(25, 0)), points)[:, 0].T - 0.5
    assert_uniform(np.degrees(np.arctan2(y, x)), -25, 25)


def test_perspective_pulls_each_corner_in_and_never_folds():
    corners = np.array([[0, 0], [0, 1], [1, 1], [1, 0]])
    moved = moved_points(partial(augment.random_perspective, distortion=0.4), corners)
    for pull in np.abs(moved - corners).reshape(-1, 8).T:
        assert_uniform(pull, 0, 0.2)
    moved = moved_points(partial(augment.random_perspective, distortion=1), corners)
    dy, dx = (np.roll(moved, -1, 1) - moved).T
    assert (dx * np.roll(dy, -1, 0) - dy * np.roll(dx, -1, 0) > 0).all()


@pytest.mark.slow
def test_resized_crops_have_an_even_area_and_ratio_and_fall_back_on_the_centre():
    step = partial(augment.random_resized_crop, size=(1, 1), scale=(0.1, 0.5), ratio=(0.5, 2))
    origin, far = moved_points(step, [[0, 0], [1, 1]], (900, 900)).swapaxes(0, 1)
    extent = 1 / (far - origin)
    assert_uniform(extent.prod(1), 0.1, 0.5)
    assert_uniform(np.log2(extent[:, 1] / extent[:, 0]), -1, 1)
    assert_uniform((-origin * extent / (1 - extent))[:, 0], 0, 1)
    strip = np.arange(100, dtype=np.uint8)[None]
    window = augment.random_resized_crop(jax.random.key(0), strip, (1, 2), (0.9, 1), (1, 2))
    assert window.tolist() == [[49, 50]]
