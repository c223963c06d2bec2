import functools

import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jaxdata as jd
from jaxdata import Dataset, augment
from jaxdata._device import loops, program
from jaxdata._iterator import prefetch


def test_a_shift_of_half_a_pixel_keeps_every_column_of_a_mask():
    example = {"image": np.zeros((8, 8, 3), np.uint8), "mask": np.tile(np.arange(1, 9), (8, 1))}
    assert len(set(augment.translate(example, (0, 1 / 16))["mask"][0].tolist())) == 8


def labelled(labels):
    return Dataset.from_tensor_slices({"image": np.zeros((len(labels), 8, 8, 3)), "label": labels})


MIXUP, CUTMIX = (functools.partial(mix, num_classes=10) for mix in (augment.mixup, augment.cutmix))
ROUTES = {
    "one device": list,
    "a mesh": lambda ds: list(ds.prefetch_to_device(jax.sharding.Mesh(jax.devices()[:2], "data"))),
    "numpy": lambda ds: list(jd.as_numpy(ds)),
    "scan": lambda ds: jd.scan(lambda total, batch: (total, batch["label"]), 0, ds)[1],
    "a stream": lambda ds: list(ds.unbatch().batch(4)),
}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("route", ROUTES.values(), ids=list(ROUTES))
def test_a_label_outside_the_classes_is_an_error_by_every_route(route):
    assert len(route(labelled([0, 9] * 6).batch(4).random_map(MIXUP, seed=0))) == 3
    with pytest.raises(ValueError, match="mixup: 'label' holds -1, but 10 classes"):
        route(labelled([0] * 11 + [-1]).batch(4).random_map(MIXUP, seed=0))


@pytest.mark.slow
def test_the_error_comes_at_its_own_batch_and_through_a_choice():
    ds = labelled([1] * 9 + [50]).batch(2).random_map(augment.one_of(MIXUP, CUTMIX), seed=0)
    batches = iter(ds)
    assert [next(batches)["label"].argmax(1).tolist() for _ in range(4)] == [[1, 1]] * 4
    with pytest.raises(ValueError, match="holds 50"):
        next(batches)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_scan_fuses_a_map_that_checks_and_still_raises(devices, monkeypatch):
    monkeypatch.setattr(loops, "stacked", lambda *_: None)

    def total(labels):
        ds = labelled(labels).batch(4).random_map(MIXUP, seed=0)
        ds = ds.prefetch_to_device(jax.sharding.Mesh(jax.devices()[:devices], "data"))
        return jd.scan(lambda total, batch: (total + batch["label"].sum(), None), 0.0, ds)[0]

    assert total([3] * 40) == pytest.approx(40)
    for labels in ([10] + [3] * 39, [3] * 39 + [10]):
        with pytest.raises(ValueError, match="holds 10"):
            total(labels)


def test_a_chunk_that_is_launched_early_is_not_waited_for_until_its_turn():
    events = []

    def dispatch():
        events.append("dispatched")
        return lambda: events.append("checked")

    early = prefetch.dispatch_early(program.Launch(dispatch, "")).result()
    assert events == ["dispatched"]
    early.run()
    assert events == ["dispatched", "checked"]


def test_a_map_may_check_values_of_its_own():
    def root(x):
        checkify.check(x >= 0, "{} has no root", x)
        return x**0.5

    ds = Dataset.from_tensor_slices([4.0, 9.0, 1.0, -2.0]).map(root).batch(2)
    assert ds[0].tolist() == [2, 3]
    with pytest.raises(ValueError, match=r"root: -2\.0 has no root"):
        ds[1]


@pytest.mark.slow
def test_a_mesh_does_not_gather_the_batch_for_a_policy(programs):
    ds = labelled([0] * 8).random_map(functools.partial(augment.random_color_jitter, hue=0.1))
    ds = ds.batch(8)
    assert len(list(ds.prefetch_to_device(jax.sharding.Mesh(jax.devices()[:2], "data")))) == 1
    (text,) = programs
    assert "all-gather" not in text


def test_the_keypoints_of_several_people_can_be_padded():
    example = {"image": np.zeros((8, 8, 3), np.uint8), "keypoints": np.full((2, 17, 2), 0.25)}
    flip = augment.with_fields(augment.flip_left_right, flip_pairs=[(1, 2)])
    flipped = Dataset.from_tensors(example).pad_to({"keypoints": 3}).map(flip)[0]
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
    ).pad_to({"keypoints": 2}, cut=True)
    assert ds.element_spec["keypoints_valid"].shape == (2, 3)
    ds = ds.map(lambda x: augment.crop_to_bounding_box(x, 0, 0, 4, 4)).batch(batch_size)
    kept, none = [True, False, False], [False] * 3
    flags = np.concatenate([batch["keypoints_valid"] for batch in ds])
    assert flags.tolist() == [[kept, none], [none, none], [kept, kept]]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "choice",
    [
        lambda step: augment.with_probability(step, 0.5),
        lambda step: augment.one_of(step, augment.with_fields(augment.flip_up_down, flip_pairs=[])),
        lambda step: augment.one_of(
            lambda x: x | {"keypoints_valid": x["keypoints_valid"] & True}, step
        ),
    ],
)
def test_a_choice_turns_flags_for_each_person_into_flags_for_each_joint(choice):
    person = [[0.5, 0.25], [0.5, 0.75]]
    example = {"image": np.ones((2, 4), np.uint8), "keypoints": np.float32([person])}
    ds = Dataset.from_tensors(example).pad_to({"keypoints": 3}).repeat(16)
    step = choice(functools.partial(augment.translate, offset=(0, 0.5)))
    batch = ds.random_map(step, seed=0).batch(16)[0]
    moved = np.asarray(batch["image"][:, 0, 0] == 0)
    assert 0 < moved.sum() < 16
    padding = [[False, False]] * 2
    assert batch["keypoints_valid"].tolist() == [[[True, not m], *padding] for m in moved]


def test_converters_refuse_a_size_with_its_channels_first():
    with pytest.raises(ValueError, match="channels first"):
        augment.boxes_from_coco([[10, 20, 30, 40]], (3, 480, 640))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "before",
    [
        lambda ds: ds,
        lambda ds: ds.map(lambda x: x, host=True),
        lambda ds: ds.cache().map(lambda x: x | {"image": x["image"] + 1, "weight": 1.0}),
        lambda ds: ds.map(lambda x: x | {"boxes": jax.numpy.maximum(x["boxes"], 0)}),
        lambda ds: ds.filter(lambda _: True, host=True),
    ],
)
def test_float_boxes_in_pixels_are_refused_unless_a_map_converts_them(before):
    boxes = np.array([[[0, 0, 0, 0]], [[2, 2, 6, 6]]], np.float32)
    ds = before(Dataset.from_tensor_slices({"image": np.zeros((2, 8, 8, 3)), "boxes": boxes}))
    with pytest.raises(ValueError, match="pixels"):
        list(ds.random_map(augment.random_flip_left_right).batch(2))
    with pytest.raises(ValueError, match="pixels"):
        list(ds.batch(2).map(jax.vmap(augment.flip_left_right)))
    scaled = ds.map(lambda x: x | {"boxes": x["boxes"] / 8}).map(augment.flip_left_right)
    assert scaled.batch(2)[0]["boxes"][1].tolist() == [[0.25, 0.25, 0.75, 0.75]]
    assert scaled.batch(2).map(jax.vmap(augment.flip_up_down))[0]["boxes"][1].max() == 0.75
    assert ds.map(augment.to_float).batch(2)[0]["boxes"].max() == 6


def test_boxes_in_pixels_are_refused_after_batches_that_have_none():
    def example(i):
        return {"image": np.zeros((8, 8)), "boxes": np.float32([[0, 0, 6, 6]]) * (i == 199)}

    ds = Dataset.range(200).map(example, host=True).map(augment.flip_left_right).batch(2)
    with pytest.raises(ValueError, match="pixels"):
        list(ds)
