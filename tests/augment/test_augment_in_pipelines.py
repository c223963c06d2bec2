import functools

import numpy as np
import pytest

from jaxdata import Dataset, augment


def test_a_shift_of_half_a_pixel_keeps_every_column_of_a_mask():
    example = {"image": np.zeros((8, 8, 3), np.uint8), "mask": np.tile(np.arange(1, 9), (8, 1))}
    assert len(set(augment.translate(example, (0, 1 / 16))["mask"][0].tolist())) == 8


def test_a_traced_label_outside_the_classes_is_nan():
    ds = Dataset.from_tensor_slices({"image": np.zeros((2, 8, 8, 3)), "label": [1, 50]}).batch(2)
    batch = ds.random_map(functools.partial(augment.mixup, num_classes=10), seed=0)[0]
    assert np.isnan(batch["label"][1]).all()


def test_the_keypoints_of_several_people_can_be_padded():
    example = {"image": np.zeros((8, 8, 3), np.uint8), "keypoints": np.full((2, 17, 2), 0.25)}
    flipped = Dataset.from_tensors(example).pad_to({"keypoints": 3}).map(augment.flip_left_right)[0]
    assert flipped["keypoints_valid"].tolist() == [True, True, False]
    assert flipped["keypoints"][0, 0].tolist() == [0.25, 0.75]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_flags_for_each_joint_survive_padding_and_cropping(batch_size):
    joints, seen = [[0.25, 0.25], [0.25, 0.25], [0.9, 0.9]], [True, False, True]
    people = [1, 0, 3]
    ds = Dataset.from_tensor_slices(
        {
            "image": np.zeros((3, 8, 8, 3), np.uint8),
            "keypoints": [[joints] * n for n in people],
            "keypoints_valid": [[seen] * n for n in people],
        }
    ).pad_to({"keypoints": 2})
    assert ds.element_spec["keypoints_valid"].shape == (2, 3)
    ds = ds.map(lambda x: augment.crop_to_bounding_box(x, 0, 0, 4, 4)).batch(batch_size)
    kept, none = [True, False, False], [False] * 3
    flags = np.concatenate([batch["keypoints_valid"] for batch in ds])
    assert flags.tolist() == [[kept, none], [none, none], [kept, kept]]


def test_converters_refuse_a_size_with_its_channels_first():
    with pytest.raises(ValueError, match="channels first"):
        augment.boxes_from_coco([[10, 20, 30, 40]], (3, 480, 640))
