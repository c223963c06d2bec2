"""A dict with a "video" gets what each of its frames would get from the same key."""

from functools import partial

import jax
import numpy as np
import pytest
from augment_cases import CASES, HEIGHT, WIDTH

import jaxdata as jd
from jaxdata import augment

KEY = jax.random.key(3)
VIDEOS = np.random.default_rng(0).integers(0, 256, (4, 3, HEIGHT, WIDTH, 3), np.uint8)
BOXES = np.float32([[[0.1, 0.2, 0.6, 0.5 + n / 9], [0, 0, 0.1, 0.1]] for n in range(3)])


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_op_makes_one_draw_for_all_frames(case):
    video = VIDEOS[0, :, :, : HEIGHT if case.name in ("random_rot90", "random_transpose") else None]
    video = video[..., :1] if case.name == "grayscale_to_rgb" else video
    frames = {"image": video, "mask": video[..., 0] // 64, "boxes": BOXES}
    clip = {"video": video, "mask": frames["mask"], "boxes": BOXES, "label": 7}

    def both(clip, frames):
        found, expected = case(KEY, clip), jax.vmap(partial(case, KEY))(frames)
        expected["video"] = expected.pop("image")
        return found, expected | {"label": clip["label"]}

    # One mechanism serves them all, and compiling them all takes minutes.
    if case.name in ("random_crop", "random_rotate", "random_erasing", "random_contrast"):
        same = partial(np.testing.assert_allclose, atol=1e-5, strict=True)
        jax.tree.map(same, *jax.jit(both)(clip, frames))
    else:
        found, expected = jax.eval_shape(both, clip, frames)
        assert found == expected


def test_what_has_no_frames_gets_none():
    clip = {"video": VIDEOS[0], "mask": VIDEOS[1, 0, ..., 0], "boxes": BOXES[0]}

    def cropped():
        found = augment.crop_to_bounding_box(clip | {"poster": {"image": "é.png"}}, 1, 1, 4, 5)
        assert found.pop("poster") == {"image": "é.png"}
        return found

    shapes = {"video": (3, 4, 5, 3), "mask": (4, 5), "boxes": (2, 4), "boxes_valid": (2,)}
    assert jax.tree.map(np.shape, jax.eval_shape(cropped)) == shapes


@pytest.mark.slow
def test_combined_steps_and_declared_fields_go_frame_by_frame():
    crop = partial(augment.random_crop, size=(3, 4))
    either = augment.one_of(augment.flip_left_right, augment.flip_up_down)
    step = augment.with_fields(augment.views(crop, either), images=["flow"], keep=["target"])
    clip = dict.fromkeys(["video", "flow", "target"], VIDEOS[0])
    for view in jax.jit(step)(KEY, clip):
        np.testing.assert_array_equal(view["flow"], view["video"], strict=True)
        np.testing.assert_array_equal(view["target"], VIDEOS[0], strict=True)
        assert not np.array_equal(view["video"], VIDEOS[0])


@pytest.mark.slow
def test_a_pipeline_of_clips_with_cutmix():
    even = np.broadcast_to(np.uint8([0, 80, 160, 240]).reshape(4, 1, 1, 1, 1), VIDEOS.shape)
    step = augment.chain(augment.with_probability(augment.flip_up_down, 0.5), augment.to_float)
    ds = jd.Dataset.from_tensor_slices({"video": even, "label": np.arange(4)})
    ds = ds.random_map(step, seed=0).batch(4)
    (batch,) = ds.random_map(partial(augment.cutmix, num_classes=4), seed=0).as_numpy_iterator()
    assert (batch["video"].shape, batch["label"].shape) == (VIDEOS.shape, (4, 4))
    assert (batch["video"] == batch["video"][:, :1]).all()
    assert batch["label"].max(1).min() < 1
    levels = batch["video"].mean((1, 2, 3, 4)) * 255
    np.testing.assert_allclose(levels, batch["label"] @ np.float32([0, 80, 160, 240]), atol=1e-3)


def test_a_video_that_is_not_decoded_is_refused():
    with pytest.raises(ValueError, match=r"flip_up_down: 'video' must be pixels.*decode_video"):
        augment.flip_up_down({"video": "a.mp4"})
