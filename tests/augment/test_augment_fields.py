"""Whatever describes the image moves with it, is declared, or is refused."""

import io
import warnings
from functools import partial

import jax
import numpy as np
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata import augment
from jaxdata.augment import with_fields

KEY = jax.random.key(0)
IDS = np.arange(1, 49, dtype=np.uint8).reshape(6, 8)
IMAGE = np.stack([IDS] * 3, -1)
BOXES = np.float32([[0.1, 0.1, 0.5, 0.4]])
NEAREST = {"method": "nearest"}
GEOMETRY = {
    "flip": augment.flip_left_right,
    "rot90": augment.rot90,
    "crop": partial(augment.random_crop, KEY, size=(5, 5), padding=2),
    "resize": partial(augment.resize_with_pad, target_height=9, target_width=5, **NEAREST),
    "zoom": partial(augment.random_resized_crop, KEY, size=(4, 3), **NEAREST),
    "rotate": partial(augment.rotate, degrees=30, **NEAREST),
    "decode": partial(jd.io.decode_image, size=(6, 4), fit="crop"),
}
each_geometry = pytest.mark.parametrize("move", GEOMETRY.values(), ids=list(GEOMETRY))


def png(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


@pytest.mark.slow(keep=1)
@each_geometry
def test_usual_and_declared_fields_move_with_the_image(move):
    example = {
        "image": IMAGE,
        "masks": np.stack([IDS, IDS * 2]),
        "depth": np.float32(IDS),
        "segmentation_mask": IDS[..., None],
        "target": IMAGE,
        "truth": {"parts": np.stack([IDS] * 3)[..., None], "rects": BOXES, "points": BOXES[:, :2]},
        "boxes": BOXES,
        "keypoints": BOXES[:, :2],
        "original": IMAGE,
    }
    declared = {"images": "target", "masks": ["truth/parts"], "boxes": ["truth/rects"]}
    declared |= {"keypoints": ["truth/points"], "flip_pairs": [], "keep": ["original"]}
    result = jax.device_get(with_fields(move, **declared)(example))
    ids, truth = result["image"][..., 0], result["truth"]
    assert not np.array_equal(ids, IDS)
    np.testing.assert_array_equal(result["masks"], [ids, ids * 2])
    np.testing.assert_array_equal(result["depth"], ids)
    np.testing.assert_array_equal(result["segmentation_mask"], ids[..., None])
    np.testing.assert_array_equal(result["target"], result["image"])
    np.testing.assert_array_equal(truth["parts"][..., 0], [ids] * 3)
    np.testing.assert_array_equal(truth["rects"], result["boxes"])
    np.testing.assert_array_equal(truth["points"], result["keypoints"])
    np.testing.assert_array_equal(truth.get("rects_valid"), result.get("boxes_valid"))
    np.testing.assert_array_equal(result["original"], IMAGE)


@pytest.mark.slow(keep=2)
@each_geometry
def test_an_example_may_have_no_masks(move):
    result = move({"image": IMAGE, "masks": np.zeros((0, 6, 8), bool)})
    assert result["masks"].shape == (0, *result["image"].shape[:2])


@pytest.mark.slow
def test_a_declared_image_is_blended_and_follows_the_geometry_of_a_policy_alone():
    example = {"image": IMAGE, "target": IMAGE, "mask": IDS}
    resized = with_fields(augment.resize, images=["target"])(example, (5, 5))
    np.testing.assert_array_equal(resized["target"], resized["image"])
    policy = with_fields(partial(augment.rand_augment, num_ops=1), images=["target"])
    batch = jax.vmap(policy, (0, None))(jax.random.split(KEY, 16), example)
    np.testing.assert_array_equal(batch["target"][..., 0], batch["mask"])
    assert (batch["mask"] != IDS[None]).any()


def test_only_masks_of_labels_take_mask_fill():
    example = {"image": IMAGE, "mask": IDS, "depth": IDS, "masks": IDS[None] > 0}
    result = augment.pad(example, 1, mask_fill=255)
    assert [int(result[name].ravel()[0]) for name in ("mask", "depth", "masks")] == [255, 0, 0]


def test_a_cube_of_masks_is_a_stack_by_its_name_and_else_is_refused():
    cube = np.arange(64).reshape(4, 4, 4)
    example = {"image": np.zeros((4, 4, 3)), "masks": cube, "mask": cube}
    result = augment.flip_up_down(example)
    np.testing.assert_array_equal(result["masks"], cube[:, ::-1])
    np.testing.assert_array_equal(result["mask"], cube[::-1])
    with pytest.raises(ValueError, match=r"'parts'.*may be"):
        with_fields(augment.flip_up_down, masks=["parts"])(example | {"parts": cube})


@pytest.mark.parametrize("move", [augment.flip_up_down, GEOMETRY["decode"]])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("label", IDS),
        ("flow", np.zeros((2, 6, 8))),
        ("weights", IDS.tolist()),
        ("target", {"masks": IDS[None]}),
        ("pair", (IMAGE, IMAGE)),
        ("bbox", BOXES[0]),
        ("gtBoxes", BOXES),
        ("boxes_xyxy", BOXES),
        ("faces", {"bbox": BOXES}),
        ("annotations", [{"bbox": [0, 0, 1, 1]}]),
        ("landmarks", np.zeros((5, 2))),
    ],
)
def test_an_undeclared_field_is_refused_unless_it_is_kept(move, name, value):
    example = {"image": IMAGE, name: value}
    with pytest.raises(ValueError, match=rf"'{name}.*with_fields"):
        move(example)
    assert with_fields(move, keep=[name])(example)[name] is value
    assert augment.invert(example)[name] is value
    assert jd.io.decode_image(example)[name] is value


@pytest.mark.parametrize("move", [augment.flip_up_down, GEOMETRY["decode"]])
def test_fields_that_only_sound_like_annotations_pass(move):
    others = {"num_boxes": 4, "box_labels": np.arange(4), "depth": "shallow", "masks": np.ones(9)}
    others |= {"segmentation": [[1.0, 2.0, 3.0]], "inbox": np.ones(4), "thumbnail": IMAGE[:2]}
    result = move({"image": IMAGE, **others})
    assert all(result[name] is value for name, value in others.items())


def test_ragged_fields_in_a_pipeline():
    data = {"image": np.stack([IMAGE] * 2), "words": [[1], [2, 3]]}
    masks = [IDS[None], np.stack([IDS] * 2)]
    ds = jd.Dataset.from_tensor_slices(data | {"masks": masks}).map(augment.flip_up_down)
    np.testing.assert_array_equal(ds[1]["masks"], masks[1][:, ::-1])
    with pytest.raises(ValueError, match="'parts'"):
        jd.Dataset.from_tensor_slices(data | {"parts": masks}).map(augment.flip_up_down)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"boxes": ["rcts"]}, "names 'rcts', but the fields are"),
        ({"masks": ["a"], "keep": ["a"]}, "both masks and keep"),
        ({"keep": ["image"]}, "always moved"),
        ({"flip_pairs": [0, 1]}, "pairs of joints"),
        ({"flip_pairs": [(0, 1), (1, 2)]}, "joint 1 in two pairs"),
        ({"flip_pairs": [(0, 3)]}, "run from 0 to 2"),
        ({}, "flip_pairs=\\[\\] if none do"),
    ],
)
def test_bad_declarations(arguments, message):
    with pytest.raises(ValueError, match=message):
        with_fields(augment.flip_left_right, **arguments)(
            {"image": IMAGE, "keypoints": np.zeros((3, 2))}
        )


@pytest.mark.slow
def test_declarations_nest_and_reach_through_jit_and_choices():
    example, flip = {"image": IMAGE, "a": IDS, "rects": BOXES}, jax.jit(augment.flip_up_down)
    np.testing.assert_array_equal(with_fields(flip, keep=["a"])(example)["a"], IDS)
    np.testing.assert_array_equal(with_fields(flip, masks=["a"])(example)["a"], IDS[::-1])
    shift = with_fields(partial(augment.translate, offset=(0.9, 0)), boxes=["rects"])
    step = with_fields(augment.chain(augment.with_probability(shift, 0.5)), keep=["a"])
    batch = jd.Dataset.from_tensors(example).repeat(16).random_map(step, seed=0).batch(16)[0]
    lost = ~np.asarray(batch["rects_valid"][:, 0])
    assert lost.tolist() == (batch["image"][:, 0, 0, 0] == 0).tolist()
    assert 0 < lost.sum() < 16
    with pytest.raises(ValueError, match="'a'"):
        flip(example)


def test_declared_boxes_in_pixels_are_refused_in_a_pipeline():
    ds = jd.Dataset.from_tensors({"image": IMAGE, "rects": BOXES * 100})
    with pytest.raises(ValueError, match=r"'rects'.*pixels"):
        ds.map(with_fields(augment.flip_up_down, boxes=["rects"]))[0]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "step",
    [
        augment.random_flip_left_right,
        augment.random_flip_up_down,
        augment.random_transpose,
        augment.random_rot90,
        partial(augment.perspective, corners=[[0, 1], [0, 0], [1, 0], [1, 1]]),
        partial(augment.perspective, corners=[[0, 0], [0, 1], [1, 1], [1, 0]]),
    ],
)
def test_a_face_keeps_its_left_eye_on_its_left(step):
    """The eyes and the nose go round the same way in any picture of a face."""
    face = np.float32([[[0.3, 0.7], [0.3, 0.2], [0.6, 0.5]]])
    example = {"image": np.zeros((8, 8)), "keypoints": face}
    declared = with_fields(augment.chain(step), flip_pairs=[(0, 1)])
    batch = jax.device_get(jax.vmap(declared, (0, None))(jax.random.split(KEY, 16), example))
    sides = batch["keypoints"][:, 0, 1:] - batch["keypoints"][:, 0, :1]
    np.testing.assert_allclose(np.linalg.det(sides), np.linalg.det(face[0, 1:] - face[0, 0]), 1e-4)


def test_what_is_known_of_each_joint_is_swapped_with_it():
    example = {"image": IMAGE, "keypoints": np.zeros((2, 2)), "hand": np.zeros((2, 2))}
    example |= {"keypoints_valid": [True, False], "keypoints_score": [1, 2], "hand_valid": [1, 0]}
    pairs = {"keypoints": [(0, 1)], "hand": []}
    result = with_fields(augment.flip_left_right, keypoints=["hand"], flip_pairs=pairs)(example)
    assert result["keypoints_valid"].tolist() == [False, True]
    assert (result["keypoints_score"].tolist(), result["hand_valid"]) == ([2, 1], [1, 0])


def test_the_decoders_read_fields_that_are_files():
    deep = IDS.astype(np.uint16) * 1000
    example = {"image": png(IMAGE), "depth": png(deep), "masks": [png(IDS)] * 2, "gt": png(IMAGE)}
    colours = IMAGE * np.uint8([1, 2, 3])
    example |= {"panoptic_image": png(colours), "annotation": b"<xml/>"}
    result = with_fields(GEOMETRY["decode"], images=["gt"])(example)
    np.testing.assert_array_equal(result["panoptic_image"], colours[:, 2:6])
    assert result["annotation"] == b"<xml/>"
    np.testing.assert_array_equal(result["depth"], deep[:, 2:6])
    np.testing.assert_array_equal(result["masks"], [IDS[:, 2:6]] * 2)
    np.testing.assert_array_equal(result["gt"], result["image"])


def test_the_masks_of_tfds_turn_with_a_photograph():
    exif = Image.Exif()
    exif[0x0112] = 6
    example = {"image": png(IMAGE, exif=exif), "segmentation_mask": IDS[..., None]}
    result = jd.io.decode_image(example)
    assert result["image"].shape == (8, 6, 3)
    np.testing.assert_array_equal(result["segmentation_mask"], result["image"][..., :1])


def test_a_config_declares_fields_on_the_host_and_on_the_device(tmp_path):
    (tmp_path / "data.py").write_text(
        "import numpy as np, jaxdata as jd\n"
        "ids = np.arange(48, dtype=np.uint8).reshape(6, 8)\n"
        "ds = jd.Dataset.from_tensors({'image': ids, 'gt': ids, 'keypoints': np.eye(2)})\n"
    )
    (tmp_path / "config.yaml").write_text("""
datasets:
  train:
    - data.py:ds
    - map:
        host: true
        fn:
          with_fields: {masks: gt, fn: [decode_image: {size: [6, 4], fit: crop}]}
    - map:
        fn:
          with_fields: {masks: [gt], flip_pairs: [[0, 1]], fn: [flip_up_down, transpose]}
    - random_map:
        seed: 0
        fn:
          - with_fields: {masks: [gt], fn: [random_crop: {size: [3, 3]}]}
""")
    example = jd.from_config(tmp_path / "config.yaml")["train"][0]
    assert example["gt"].shape == (3, 3)
    np.testing.assert_array_equal(example["gt"], example["image"][..., 0])


@pytest.mark.parametrize(
    "fields",
    [
        {"boxes": np.zeros((3, 4))},
        {"keypoints": np.zeros((3, 17, 2))},
        {"masks": np.zeros((3, 6, 8))},
        {"gt_bboxes": np.zeros((3, 4))},
        {"objects": {"bbox": np.zeros((3, 4)), "label": np.arange(3)}},
        {"labels": np.arange(3), "boxes": np.zeros((3, 4))},
    ],
)
def test_pad_to_cuts_annotations_only_when_asked(fields):
    name = next(iter(fields))
    short = jax.tree.map(lambda rows: rows[:1], fields)
    ds = jd.Dataset.from_source([short, fields])
    with pytest.raises(ValueError, match=rf"3 rows in '{name}.*cut=True"):
        list(ds.pad_to({name: 2}))
    for length, cut in ((2, True), (3, False)):
        assert len(jax.tree.leaves(ds.pad_to({name: length}, cut=cut)[1][name])[0]) == length


@pytest.mark.parametrize("name", ["mask", "depth", "image"])
def test_pad_to_never_cuts_rows_of_pixels(name):
    ds = jd.Dataset.from_tensors({"image": IMAGE, "mask": IDS, "depth": IDS})
    with pytest.raises(ValueError, match="rows of pixels"):
        ds.pad_to({name: 2}, cut=True)[0]


def test_pad_to_cuts_the_mask_of_a_time_series():
    series = jd.Dataset.from_tensors({"values": np.ones((5, 2)), "mask": np.ones((5, 2), bool)})
    assert series.pad_to({"values": 3, "mask": 3})[0]["mask"].shape == (3, 2)


@pytest.mark.parametrize(("name", "shape"), [("bbox_xyxy", (4,)), ("landmarks_xy", (5, 2))])
def test_a_name_that_ends_in_its_order_must_be_declared(name, shape):
    with pytest.raises(ValueError, match=f"{name}.*left behind"):
        augment.flip_left_right({"image": IMAGE, name: np.zeros(shape)})


def test_pad_to_does_not_pad_an_image_away_from_its_boxes():
    with pytest.raises(ValueError, match="rows of pixels"):
        jd.Dataset.from_tensors({"image": IMAGE, "boxes": BOXES}).pad_to({"image": 9})[0]


def test_a_cache_is_built_again_for_other_declarations(tmp_path):
    ds = jd.Dataset.from_tensors({"image": IMAGE, "a": IDS})
    for kind, expected in (("keep", IDS), ("masks", IDS[::-1])):
        cached = ds.map(with_fields(augment.flip_up_down, **{kind: ["a"]})).cache(tmp_path)
        with warnings.catch_warnings(action="ignore"):
            np.testing.assert_array_equal(cached[0]["a"], expected)


def test_pad_to_still_cuts_sequences():
    tokens = {"ids": np.arange(5), "mask": np.ones(5), "labels": np.arange(5)}
    padded = jd.Dataset.from_tensors(tokens).pad_to(dict.fromkeys(tokens, 2))[0]
    assert [len(padded[name]) for name in tokens] == [2, 2, 2]
