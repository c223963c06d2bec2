"""Masks, boxes and keypoints follow their image."""

import collections
import functools
import re

import augment_models as models
import jax
import numpy as np
import pytest
from augment_cases import CASES, GRID, make_images, quick_jit, seeds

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


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("case", GRID, ids=lambda case: case.name)
def test_annotations_fit_the_pixels(case):
    keys, example = seeds(40), augment.resize_with_crop_or_pad(drawn_example(), *case.shape)
    batch = jax.device_get(quick_jit(jax.vmap(case, (0, None)))(keys, example))
    for i in range(len(keys)):
        check_alignment(jax.tree.map(lambda rows, i=i: rows[i], batch))


@pytest.mark.slow
def test_annotations_fit_after_several_ops_though_lost_keypoints_lie_far_outside():
    crops = [functools.partial(augment.random_crop, size=size) for size in ((2, 2), (1, 1))]
    flip = augment.with_fields(augment.random_flip_left_right, flip_pairs=[])
    distort = augment.chain(crops[0], flip, crops[1])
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


@pytest.mark.slow(keep=1)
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


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_geometry_runs_on_a_mesh(kind):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (kind,))
    count = 8 * jax.device_count()
    batch = seeds(count), jax.tree.map(lambda x: np.stack([x] * count), drawn_example())
    distort = augment.chain(
        functools.partial(augment.random_crop, size=(6, 6), padding=1),
        augment.with_probability(augment.flip_up_down, 0.5),
        functools.partial(augment.translate, offset=(1 / 6, 0), method="nearest"),
    )
    distort = augment.with_fields(distort, flip_pairs=[])
    batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
    program = jax.jit(jax.vmap(distort)).lower(*batch).compile()
    assert not re.search("all-gather|all-reduce|collective-permute", program.as_text())
    result = jax.device_get(program(*batch))
    for i in range(count):
        check_alignment(jax.tree.map(lambda rows, i=i: rows[i], result))


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_op_keeps_a_batch_split_over_explicit_axes_and_under_shard_map(case):
    mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Explicit,))
    images = np.zeros((8, *case.shape, 3), np.uint8)
    batch = seeds(8), {"image": images, "boxes": np.zeros((8, 1, 4), np.float32)}
    batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
    by_hand = jax.shard_map(jax.vmap(case), mesh=mesh, out_specs=jax.P("data"))
    for mapped in (jax.vmap(case), by_hand):
        assert jax.eval_shape(mapped, *batch)["image"].sharding.spec[0] == "data"


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("mode", ["reflect", "edge"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3)])
def test_borders_may_be_wider_than_the_image(mode, shape):
    image = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    result = augment.pad({"image": image, "mask": image}, 7, mode=mode)
    np.testing.assert_array_equal(result["image"], np.pad(image, 7, mode))
    np.testing.assert_array_equal(result["mask"], result["image"])


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("mode", "in_scipy"), [("reflect", "mirror"), ("edge", "nearest")])
def test_warps_take_the_same_borders(mode, in_scipy):
    image = make_images((6, 7, 3), np.float32)
    expected = models.affine(np.float64(image), 30, scale=0.3, mode=in_scipy)
    np.testing.assert_allclose(augment.affine(image, 30, scale=0.3, mode=mode), expected, atol=1e-4)


def test_the_image_and_the_mask_have_fills_of_their_own():
    example = {"image": np.zeros((1, 2, 3), np.uint8), "mask": np.ones((1, 2), np.int8)}
    fills = {"fill": (1, 0.2, 0), "mask_fill": -1}
    for result in (
        augment.pad(example, (0, 1), **fills),
        augment.translate(example, (0, 0.5), **fills),
    ):
        assert result["image"][0, 0].tolist() == [255, 51, 0]
        assert result["mask"][0, :2].tolist() == [-1, 1]


def test_traced_offsets_are_moved_until_they_fit_and_take_their_boxes_along():
    crop = jax.jit(lambda top, left: augment.crop_to_bounding_box(drawn_example(), top, left, 4, 5))
    np.testing.assert_array_equal(crop(9, -3)["image"], drawn_example()["image"][2:, :5])
    check_alignment(crop(9, -3))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("k", range(-1, 5))
def test_quarter_turns_may_be_traced(k):
    image = np.arange(9).reshape(3, 3)
    np.testing.assert_array_equal(jax.jit(augment.rot90)(image, k), np.rot90(image, k))


@pytest.mark.slow
def test_large_images_are_padded_as_small_ones_are():
    image = make_images((150, 160, 3), np.uint8)
    example, sides = {"image": image, "mask": image[..., 0]}, ((1, 3), (2, 0))
    padded = augment.pad(example, sides, fill=0.2, mask_fill=51)
    np.testing.assert_array_equal(padded["image"], models.pad(image, sides, constant_values=51))
    np.testing.assert_array_equal(padded["mask"], padded["image"][..., 0])
    for key in seeds(8):
        direct = augment.random_crop(key, image, (150, 160), padding=sides, fill=0.2)
        np.testing.assert_array_equal(direct, augment.random_crop(key, padded["image"], (150, 160)))
    expected = models.pad(image[25:125], ((0, 0), (2, 3)))
    np.testing.assert_array_equal(augment.resize_with_crop_or_pad(image, 100, 165), expected)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("size", "padding"), [((11, 3), ((5, 0), (0, 2))), ((2, 13), ((0, 3), (6, 1)))]
)
def test_a_crop_with_uneven_padding_is_a_crop_of_the_padded_image(size, padding):
    image, fill = make_images((6, 7, 3), np.uint8), (0.1, 0.2, 0.3)
    padded = augment.pad(image, padding, fill=fill)
    for key in seeds(8):
        found = augment.random_crop(key, image, size, padding=padding, fill=fill)
        np.testing.assert_array_equal(found, augment.random_crop(key, padded, size))
