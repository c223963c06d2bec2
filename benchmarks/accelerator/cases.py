"""The pipelines whose batches are compared with a CPU's: one for each op, and some longer ones."""

import dataclasses
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import augment_ops
from benchmarks.compare.sides import ours, policies
from benchmarks.compare.workloads import CACHED
from jaxdata import Dataset, audio, augment

SIDE, COUNT, BATCH = 32, 48, 16
_COARSE = np.random.default_rng(0).integers(0, 224, (COUNT, 8, 8, 3), np.uint8)
IMAGES = _COARSE.repeat(4, 1).repeat(4, 2) + np.arange(SIDE, dtype=np.uint8)[:, None]
_BOXES = np.sort(np.random.default_rng(1).random((COUNT, 3, 2, 2), np.float32), 2).reshape(-1, 3, 4)
_DRAW_ROUGHLY = ("random_gaussian_noise", "aug_mix", "mixup", "cutmix")

Example = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Case:
    build: Callable[[], Dataset]
    scanned: bool = False
    can_be_resident: bool = True
    rough: bool = False
    """Whether the manual lets rounding tip its pixels: they are floats, or its draws are."""
    on_host: Callable[[], Dataset] | None = None
    """If it has `host=False`: the same with `host=True`, from which pixels may be a few levels."""


def _examples(epochs: int = 2, **fields: Any) -> Dataset:
    columns = {"image": IMAGES, "label": np.arange(COUNT) % 10, "row": np.arange(COUNT)}
    return Dataset.from_tensor_slices(columns | fields).shuffle(seed=0).repeat(epochs)


def _mapped(step: Callable[..., Any], epochs: int = 2, **fields: Any) -> Dataset:
    return _examples(epochs, **fields).random_map(augment.chain(step), seed=1).batch(BATCH)


def _mixed(step: Callable[..., Any], **fields: Any) -> Dataset:
    return _examples(**fields).batch(BATCH).random_map(step, seed=1)


def _ops(images: np.ndarray, **annotations: np.ndarray) -> dict[str, Case]:
    cases, floats = {}, images.dtype != np.uint8
    for name, (arguments, _) in augment_ops.cases(SIDE).items():
        step = partial(getattr(augment, name), **arguments)
        if name in ("mixup", "cutmix"):
            build = partial(_mixed, step, image=images)
        else:
            image = images[..., :1] if name == "grayscale_to_rgb" else images
            build = partial(_mapped, step, image=image, **annotations)
        cases[name] = Case(build, rough=floats or name in _DRAW_ROUGHLY)
    flip, invert = augment.random_flip_up_down, augment.invert
    for step in (
        augment.chain(flip, invert),
        augment.one_of(flip, invert),
        augment.views(flip, flip),
        augment.with_probability(invert, 0.5),
        augment.with_fields(flip, flip_pairs=[]),
    ):
        name = step.__name__.partition("(")[0]
        cases[name] = Case(partial(_mapped, step, image=images, **annotations))
    cases["per_example"] = Case(partial(_mixed, augment.per_example(flip), image=images))
    return cases


def _convert_boxes(name: str, example: Example) -> Example:
    size = [] if "yolo" in name else [(SIDE, SIDE)]
    return example | {"boxes": getattr(augment, name)(example["boxes"], *size)}


def _jpegs(size: tuple[int, int] = (SIDE, SIDE)) -> Dataset:
    def encode(image: np.ndarray) -> bytes:
        Image.fromarray(image).resize(size[::-1]).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    return Dataset.from_tensor_slices({"image": [*map(encode, IMAGES)], "row": np.arange(COUNT)})


def _from_files() -> Dataset:
    ds = _jpegs().shuffle(seed=0).repeat(2).decode_random_crops((16, 16), seed=1)
    return ds.random_map(augment.random_flip_left_right, seed=2).map(augment.to_float).batch(BATCH)


def _from_a_cache() -> Dataset:
    """At the sizes that are measured, since some ops take another way for large images."""
    ds = _jpegs().decode_images((CACHED, CACHED)).cache()
    step = policies.BY_RECIPE["imagenet_policy"]
    return ds.shuffle(seed=0).repeat(2).random_map(step, seed=1).batch(BATCH)


def _crops(cached: bool) -> Case:
    def build(host: bool) -> Dataset:
        ds = _jpegs((150, 200))
        ds = (ds.decode_images(short_side=128).cache() if cached else ds).shuffle(seed=0).repeat(2)
        return ds.decode_random_crops((112, 112), seed=1, host=host).batch(BATCH)

    return Case(partial(build, False), can_be_resident=cached, on_host=partial(build, True))


# In so long a pass, one call of the program makes several batches.
_cifar = partial(_mapped, ours.distort, epochs=24)

PIPELINES = {
    "cifar": Case(_cifar),
    "cifar, under scan": Case(_cifar, scanned=True),
    "imagenet, from files": Case(_from_files, can_be_resident=False),
    "imagenet, from a cache": Case(_from_a_cache),
    "crops of files, host=False": _crops(cached=False),
    "crops of a cache, host=False": _crops(cached=True),
    "randaugment": Case(partial(_mapped, policies.BY_RECIPE["randaugment"])),
    "no map": Case(lambda: _examples().batch(BATCH)),
}
OPS = _ops(IMAGES) | {
    name: Case(partial(_mapped, partial(_convert_boxes, name), boxes=_BOXES))
    for name in augment.__all__
    if name.startswith("boxes_")
}
_objects = {"boxes": _BOXES, "masks": np.moveaxis(IMAGES > 150, 3, 1)}
_objects["boxes_share"] = np.ones(_BOXES.shape[:2], np.float32)
OPS |= {
    "clear_boxes": Case(partial(_mapped, augment.clear_boxes, **_objects)),
    "random_iou_crop": Case(
        partial(_mapped, partial(augment.random_iou_crop, size=(24, 24)), **_objects)
    ),
    "mosaic": Case(partial(_mixed, augment.mosaic, **_objects)),
    "copy_paste": Case(partial(_mixed, augment.copy_paste, **_objects)),
    "smooth_labels": Case(partial(_mixed, lambda _, batch: augment.smooth_labels(batch, 10))),
    "timm_rand_augment": Case(partial(_mapped, augment.timm_rand_augment), rough=True),
    "undo_letterbox": Case(
        partial(
            _mapped, lambda x: augment.undo_letterbox(x["boxes"], (30, 50), (64, 64)), **_objects
        )
    ),
}
_SOUNDS = np.random.default_rng(2).uniform(-1, 1, (COUNT, 2000)).astype(np.float32)
_speech = augment.chain(
    *(audio.random_gain, audio.random_noise, audio.random_speed, audio.log_mel, audio.spec_augment)
)
PIPELINES["speech"] = Case(
    partial(_mapped, _speech, audio=_SOUNDS, audio_length=np.arange(COUNT) * 40)
)
CASES = {
    "pipelines": PIPELINES,
    "ops on bytes": OPS,
    "ops on floats, with masks and boxes": _ops(
        IMAGES / np.float32(255), mask=(IMAGES[..., 0] // 32).astype(np.int32), boxes=_BOXES
    ),
}
