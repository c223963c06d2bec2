"""Each object is painted in a colour of its own, so the pixels say where its box must be."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxdata as jd
from jaxdata import augment

HEIGHT, WIDTH, KEY = 24, 32, jax.random.key(0)


def scenes(count=6):
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        masks, boxes = np.zeros((3, HEIGHT, WIDTH), bool), np.zeros((3, 4), np.float32)
        for i in range(2):
            top, left = rng.integers(8), 16 * i + rng.integers(6)
            bottom, right = top + rng.integers(4, 16), left + rng.integers(4, 10)
            masks[i, top:bottom, left:right] = True
            boxes[i] = top / HEIGHT, left / WIDTH, bottom / HEIGHT, right / WIDTH
        labels = np.int32([1, 2, 0]) + 10 * number
        colours = np.uint8(np.tensordot(labels, masks, 1))
        rows.append(
            {"image": np.dstack([colours] * 3), "mask": colours, "masks": masks, "labels": labels}
            | {"boxes": boxes, "boxes_valid": np.arange(3) < 2, "boxes_share": np.ones(3, "f")}
            | {"keypoints": boxes[:, None, :2] + np.float32(0.01), "image_id": number}
        )
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def assert_true_to_the_pixels(batch, given):
    areas = dict(zip(given["labels"].ravel(), given["masks"].sum((2, 3)).ravel(), strict=True))
    for row in range(len(batch["image"])):
        x = jax.tree.map(lambda leaf, row=row: np.asarray(leaf[row]), batch)
        colours, valid = x["image"][..., 0], x["boxes_valid"]
        np.testing.assert_array_equal(x["mask"], colours)
        assert sorted(x["labels"][valid]) == sorted(set(colours.ravel()) - {0})
        for i in np.flatnonzero(valid):
            np.testing.assert_array_equal(x["masks"][i], colours == x["labels"][i])
            y, across = np.nonzero(x["masks"][i])
            corners = [y.min(), across.min(), y.max() + 1, across.max() + 1]
            np.testing.assert_allclose(x["boxes"][i] * ([HEIGHT, WIDTH] * 2), corners, atol=1e-4)
            assert x["boxes_share"][i] == pytest.approx(len(y) / areas[x["labels"][i]], abs=1e-4)
        for i in np.flatnonzero(x["keypoints_valid"][:, 0]):
            assert colours[*np.int32(x["keypoints"][i, 0] * (HEIGHT, WIDTH))] == x["labels"][i]


@pytest.mark.slow
@pytest.mark.parametrize(("op", "rows"), [(augment.mosaic, 12), (augment.copy_paste, 6)])
def test_a_collage_keeps_every_annotation_true(op, rows):
    given, step = scenes(), jax.jit(op)
    given["keypoints_seen"] = np.ones((6, 3, 1), bool)
    results = [jax.device_get(step(jax.random.key(n), given, 0.5 + n % 2 / 2)) for n in range(8)]
    for batch in results:
        assert batch["labels"].shape == (6, rows)
        assert batch["image_id"].tolist() == list(range(6))
        assert_true_to_the_pixels(batch, given)
        assert not (batch["keypoints_valid"][..., 0] & ~batch["boxes_valid"]).any()
        if op is augment.copy_paste:
            seen, valid = (batch[f"keypoints_{x}"][batch["boxes_valid"]] for x in ("seen", "valid"))
            np.testing.assert_array_equal(seen, valid)
    assert min(x["boxes_share"][x["boxes_valid"]].min() for x in results) < 0.5
    others = [((x["labels"] // 10 - x["image_id"][:, None]) % 6)[x["boxes_valid"]] for x in results]
    assert len(np.unique(np.concatenate(others))) == rows // 3
    given["keypoints"][:] = 0  # On the edge, where the next image of a mosaic would begin.
    same = jax.device_get(step(KEY, given, 0.0))
    np.testing.assert_array_equal(same["image"], given["image"])
    assert same["boxes_valid"].sum() == same["keypoints_valid"].sum() == 12


@pytest.mark.parametrize("crowd", ["is_crowd", "iscrowd"])
@pytest.mark.slow(keep=1)
def test_crowds_and_boxes_with_no_mask_are_not_pasted(crowd):
    given = {name: scenes(2)[name] for name in ("image", "boxes", "masks")}
    given[crowd] = np.int32([[1, 0, 0]] * 2)
    given |= {"faces": given["boxes"], "keypoints": given["boxes"][..., :2]}
    found = jax.jit(augment.with_fields(augment.copy_paste, boxes=["faces"]))(KEY, given, 1.0)
    for name in ("boxes_valid", "faces_valid", "keypoints_valid"):
        assert np.asarray(found[name])[:, 3:].tolist() == [[False, True, False]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("op", [augment.mosaic, augment.copy_paste])
def test_padding_is_never_mixed_in_and_a_mesh_gives_the_same(op):
    given = {name: scenes(6)[name] for name in ("image", "boxes", "masks", "labels")}
    ds = jd.Dataset.from_tensor_slices(given).shuffle(seed=0)
    ds = ds.batch(8, pad_remainder=True).map(
        lambda x: x | {"labels": x["labels"] + 999 * ~x["valid"][:, None]}
    )
    ds = ds.random_map(partial(op, p=1.0), seed=0)
    batch = jax.device_get(ds[0])
    assert batch["labels"][:6].max() < 999
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    (spread,) = ds.prefetch_to_device(mesh).iterator(epoch=0)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), spread, batch)


@pytest.mark.slow
def test_shares_follow_crops_on_the_host_and_the_device():
    x = {"image": np.zeros((40, 80, 3), np.uint8), "boxes_share": np.float32([1, 1, 0.5])}
    x["boxes"] = np.float32([[0, 0, 1, 0.5], [0, 0.4, 0.04, 0.6], [0.5, 0.7, 1, 0.9]])
    x["keypoints"] = np.full((3, 2, 2), 0.5, np.float32)
    for cropped in (
        jd.io.decode_image(x, (40, 40), fit="crop"),
        jax.jit(lambda x: augment.crop_to_bounding_box(x, 0, 20, 40, 40))(x),
        jax.jit(lambda x: augment.resized_crop(x, (0, 0.25, 1, 0.75), (40, 40)))(x),
    ):
        np.testing.assert_allclose(cropped["boxes_share"], [0.5, 1, 0.125], atol=1e-5)
    clear = jax.jit(augment.clear_boxes)
    assert clear(cropped)["boxes_valid"].tolist() == [True, False, True]
    cleared = jax.device_get(clear(cropped, 0, 0.2))
    assert cleared["boxes_valid"].tolist() == [True, True, False]
    assert cleared["keypoints_valid"].sum(1).tolist() == [2, 2, 0]
    with pytest.raises(ValueError, match="needs 'boxes_share'"):
        augment.clear_boxes({"image": x["image"], "boxes": x["boxes"]}, min_share=0.2)


@pytest.mark.slow
def test_an_iou_crop_has_the_overlap_that_was_drawn():
    x = {"image": np.zeros((50, 60), np.uint8), "keypoints": np.float32([[0, 0], [1, 1]])}
    x["boxes"] = np.float32([[0.2, 0.2, 0.7, 0.8], [0.8, 0.8, 1, 1], [0, 0, 0.1, 0.1]])
    x["boxes_valid"] = np.array([True, True, False])

    @jax.jit
    def crops(x, overlap):
        step = partial(augment.random_iou_crop, size=(4, 4), overlaps=[overlap])
        found = jax.vmap(step, (0, None))(jax.random.split(KEY, 200), x)
        extent = 1 / (found["keypoints"][:, 1] - found["keypoints"][:, 0])
        return -found["keypoints"][:, 0] * extent, extent, found["boxes_valid"]

    start, extent, valid = jax.device_get(crops(x, 0.5))
    shared = (np.minimum(start + extent, [0.7, 0.8]) - np.maximum(start, 0.2)).prod(1)
    assert (shared / (0.3 + extent.prod(1) - shared)).min() == pytest.approx(0.505, abs=0.006)
    start, extent, valid = jax.device_get(crops(x, 0.0))
    ratios = extent[:, 1] * 60 / (extent[:, 0] * 50)
    assert 0.499 < ratios.min() < 0.6 < 1.8 < ratios.max() < 2.001
    np.testing.assert_array_equal(valid[:, 1], (start + extent > 0.9001).all(1))
    assert valid.any(1).all()
    assert not valid[:, 2].any()
    for whole in (crops(x, 1.0), crops(x | {"boxes_valid": np.zeros(3, bool)}, 0.0)):
        np.testing.assert_allclose(whole[1], 1, atol=1e-5)


@pytest.mark.slow
def test_an_iou_crop_clears_the_joints_of_what_it_clears():
    x = {"image": np.zeros((8, 8), np.uint8), "keypoints": np.full((2, 1, 2), 0.5, np.float32)}
    x |= {"boxes": np.float32([[0, 0, 1, 1]] * 2), "boxes_valid": np.array([True, False])}
    found = jax.jit(partial(augment.random_iou_crop, size=(4, 4), overlaps=[0.5]))(KEY, x)
    assert found["keypoints_valid"].tolist() == [[True], [False]]


def test_a_letterbox_is_undone_for_a_batch_of_any_sizes():
    rng = np.random.default_rng(0)
    sizes, boxes = rng.integers(5, 300, (20, 2)), np.sort(rng.random((20, 3, 2, 2)), 2)
    boxes = boxes.reshape(20, 3, 4).astype(np.float32)
    given = [
        {"image": np.zeros(size, np.uint8), "boxes": b}
        for size, b in zip(sizes, boxes, strict=True)
    ]
    boxed = np.stack([jd.io.decode_image(x, (64, 96), fit="pad")["boxes"] for x in given])
    for undo in (augment.undo_letterbox, jax.jit(augment.undo_letterbox, static_argnums=2)):
        np.testing.assert_allclose(undo(boxed, sizes, (64, 96)), boxes, atol=1e-4)
        np.testing.assert_allclose(undo(boxed[..., :2], sizes, (64, 96)), boxes[..., :2], atol=1e-4)


def test_scale_jitter_is_antialiased_and_moves_annotations():
    image = np.zeros((300, 400, 3), np.uint8)
    image[:, ::2, 0], image[90:210, 100:300, 1], image[..., 2] = 255, 255, 255
    x = {"image": image, "boxes": np.float32([[0.3, 0.25, 0.7, 0.75]])}
    x |= {"masks": image[None, ..., 1] > 0, "boxes_share": np.ones(1, np.float32)}
    widths = []
    for seed in range(40):
        found = jd.io.decode_scale_jitter(np.random.default_rng(seed), x, (64, 64))
        inside = found["image"][..., 2] > 0
        assert np.abs(found["image"][inside, 0] - 127.5).mean() < 12
        for shown in (found["image"][..., 1] > 127, found["masks"][0]):
            y, across = np.nonzero(shown)
            corners = [y.min(), across.min(), y.max() + 1, across.max() + 1]
            np.testing.assert_allclose(found["boxes"][0] * 64, corners, atol=1)
        widths.append(np.sqrt(found["masks"].sum() / found["boxes_share"][0] / 0.15) / 64)
    assert min(widths) < 0.2 < 1.85 < max(widths) < 2.05


@pytest.mark.slow
def test_smoothing_commutes_with_mixing():
    batch = np.eye(4, dtype=np.float32), np.arange(4)
    before = jax.jit(lambda x: augment.mixup(KEY, augment.smooth_labels(x, 4), 4))(batch)
    after = jax.jit(lambda x: augment.smooth_labels(augment.mixup(KEY, x, 4), 4))(batch)
    np.testing.assert_allclose(before[1], after[1], atol=1e-6)
    np.testing.assert_allclose(after[1], after[0] * 0.9 + 0.025, atol=1e-6)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        (augment.mosaic, lambda x: jax.tree.map(lambda leaf: leaf[0], x), r"\(batch, N, 4\)"),
        (augment.mosaic, lambda x: x | {"landmarks": x["keypoints"]}, "with_fields"),
        (augment.mosaic, lambda x: x | {"labels": x["labels"][:, :2]}, "'labels' must"),
        (augment.mosaic, lambda x: x | {"names": x["labels"].astype(str)}, "'names' must"),
        (augment.mosaic, lambda x: x | {"more": {"ids": x["labels"]}}, "'more/ids' must"),
        (
            augment.mosaic,
            lambda x: {"video": x["image"][:, None], "boxes": x["boxes"][:, None]},
            r"\(batch, N, 4\)",
        ),
        (augment.copy_paste, lambda x: x | {"masks": None}, "expected 'masks'"),
    ],
)
def test_errors(op, change, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: op(KEY, change(scenes())))


def test_a_collage_leaves_what_is_of_the_whole_image_though_its_length_is_that_of_the_objects():
    given = {name: scenes(2)[name][:, :2] for name in ("boxes", "labels")}
    whole = {name: np.zeros((2, 2), np.float32) for name in ("image_size", "label", "embedding")}
    given |= whole | {"image": np.zeros((2, 2, 2, 3), np.uint8), "captions": np.full((2, 2), "é")}
    step = augment.with_fields(augment.mosaic, keep=["embedding"])

    def check():
        found = step(KEY, given)
        assert {name for name in given if found[name] is given[name]} == {*whole, "captions"}
        assert found["labels"].shape == (2, 8)

    jax.eval_shape(check)
