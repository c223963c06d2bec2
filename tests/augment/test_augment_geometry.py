"""Masks, boxes and keypoints follow their image."""

import collections
import functools

import jax
import numpy as np
import pytest
from augment_cases import CASES, seeds

from jaxdata import augment

HEIGHT, WIDTH = 6, 7
RECTANGLES = np.array([[0, 0, 1, 2], [1, 2, 5, 4], [5, 5, 6, 7]])
SPOTS = np.array([[0, 0], [3, 2], [5, 6]])


def drawn_example():
    """Rectangle `i` is drawn as `i + 1` in the mask and channel 0, and spot `i` in channel 1."""
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for i, ((top, left, bottom, right), (y, x)) in enumerate(zip(RECTANGLES, SPOTS, strict=True)):
        image[top:bottom, left:right, 0] = image[y, x, 1] = i + 1
    boxes = np.float32(RECTANGLES / [HEIGHT, WIDTH, HEIGHT, WIDTH])
    return {
        "image": image,
        "mask": image[..., 0].astype(np.int32),
        "boxes": boxes,
        "boxes_valid": np.ones(3, bool),
        "keypoints": np.float32((SPOTS + 0.5) / [HEIGHT, WIDTH]),
        "keypoints_valid": np.ones(3, bool),
        "objects": {"bbox": boxes, "bbox_valid": np.ones(3, bool), "label": np.arange(3)},
    }


def check_alignment(example):
    example = jax.tree.map(np.asarray, example)
    image, objects = example["image"], example["objects"]
    frame = np.array(image.shape[:2])
    np.testing.assert_array_equal(example["mask"], image[..., 0])
    np.testing.assert_array_equal(objects["bbox"], example["boxes"])
    np.testing.assert_array_equal(objects["bbox_valid"], example["boxes_valid"])
    assert 0 <= example["boxes"].min() <= example["boxes"].max() <= 1
    for i in range(3):
        covered, spot = np.argwhere(image[..., 0] == i + 1), np.argwhere(image[..., 1] == i + 1)
        assert example["boxes_valid"][i] == bool(len(covered))
        assert example["keypoints_valid"][i] == bool(len(spot))
        if len(covered):
            hull = np.concatenate([covered.min(0) / frame, (covered.max(0) + 1) / frame])
            np.testing.assert_allclose(example["boxes"][i], hull, atol=1e-6)
        if len(spot):
            np.testing.assert_allclose(example["keypoints"][i], (spot[0] + 0.5) / frame, atol=1e-6)


@pytest.mark.parametrize("case", [c for c in CASES if c.geometric], ids=lambda case: case.name)
def test_annotations_fit_the_pixels(case):
    keys = seeds(40)
    batch = jax.device_get(jax.jit(jax.vmap(case, (0, None)))(keys, drawn_example()))
    for i in range(len(keys)):
        check_alignment(jax.tree.map(lambda rows, i=i: rows[i], batch))


def test_annotations_fit_after_several_ops_though_lost_keypoints_lie_far_outside():
    crops = [functools.partial(augment.random_crop, size=size) for size in ((2, 2), (1, 1))]
    distort = augment.chain(crops[0], augment.random_flip_left_right, crops[1])
    for key in seeds(10):
        check_alignment(distort(key, drawn_example()))


def test_a_crop_adds_missing_flags_and_never_revives_a_row():
    key, image, whole = jax.random.key(0), np.zeros((6, 7, 3), np.uint8), [0.0, 0.0, 1.0, 1.0]
    example = {"image": image, "boxes": [whole, whole], "objects": {"bbox": [whole]}}
    assert augment.flip_up_down(example).keys() == example.keys()
    result = augment.random_crop(key, example, (4, 5))
    assert result["boxes_valid"].tolist() == [True, True]
    assert result["objects"]["bbox_valid"].tolist() == [True]
    assert example["objects"].keys() == {"bbox"}
    result = augment.random_crop(key, example | {"boxes_valid": np.uint8([0, 1])}, (4, 5))
    assert (result["boxes_valid"].dtype, result["boxes_valid"].tolist()) == (np.uint8, [0, 1])


@pytest.mark.parametrize("boxes", [[], np.zeros((0, 4), np.float32), np.zeros((0, 4), np.int32)])
def test_an_example_may_have_no_boxes(boxes):
    example = {"image": np.zeros((6, 7, 3), np.uint8), "boxes": boxes, "keypoints": None}
    result = jax.jit(augment.random_crop, static_argnums=2)(jax.random.key(0), example, (4, 5))
    assert result["boxes"].shape == np.shape(boxes)
    assert result["boxes_valid"].shape == (0,)
    assert result["keypoints"] is None


def test_annotations_and_containers_keep_their_types():
    example = collections.OrderedDict(
        image=np.zeros((6, 7, 3), np.uint8),
        mask=np.ones((6, 7, 1), bool),
        boxes=np.float16([[0, 0.25, 1, 0.5]]),
        objects="not tfds' objects",
    )
    result = augment.flip_left_right(augment.random_crop(jax.random.key(0), example, (4, 7, 3)))
    assert type(result) is collections.OrderedDict
    assert (result["mask"].dtype, result["mask"].shape) == (bool, (4, 7, 1))
    assert (result["boxes"].dtype, result["boxes"].tolist()) == (np.float16, [[0, 0.5, 1, 0.75]])


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_a_flip_may_be_mapped_over_either_argument_and_twice(axes):
    keys, images = seeds(6), np.arange(36, dtype=np.float32).reshape(6, 2, 3)
    flip = augment.random_flip_left_right
    args = [arg if axis == 0 else arg[0] for arg, axis in zip((keys, images), axes, strict=True)]
    rows = [[i if axis == 0 else 0 for axis in axes] for i in range(6)]
    expected = np.stack([flip(keys[k], images[i]) for k, i in rows])
    np.testing.assert_array_equal(jax.vmap(flip, axes)(*args), expected)
    twice = jax.vmap(jax.vmap(flip, axes), (None, 0))(args[0], np.stack([args[1], -args[1]]))
    np.testing.assert_array_equal(twice, [expected, -expected])


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_geometry_runs_on_a_mesh(kind):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (kind,))
    count = 8 * jax.device_count()
    batch = seeds(count), jax.tree.map(lambda x: np.stack([x] * count), drawn_example())
    crop = functools.partial(augment.random_crop, size=(4, 5))
    distort = jax.jit(jax.vmap(augment.chain(crop, augment.random_flip_left_right)))
    result = jax.device_get(distort(*jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))))
    for i in range(count):
        check_alignment(jax.tree.map(lambda rows, i=i: rows[i], result))
