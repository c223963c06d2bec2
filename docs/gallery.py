"""Draws gallery.jpg, beside this file: pip install scikit-image && python docs/gallery.py

The photographs ship with scikit-image. Eileen Collins is by NASA, in the public domain; the cat
is by Stefan van der Walt, under CC0.
"""

import pathlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from skimage import data

from jaxdata import augment

SIDE, COLUMNS, GAP, CAPTION = 160, 8, 6, 18
STEPS: list[tuple[str, dict[str, Any]]] = [
    ("flip_left_right", {}),
    ("rot90", {}),
    ("transpose", {}),
    ("central_crop", {"central_fraction": 0.7}),
    ("random_crop", {"size": (SIDE, SIDE), "padding": 40}),
    ("pad", {"padding": 40, "mode": "reflect"}),
    ("resize", {"size": (100, SIDE)}),
    ("resize_with_pad", {"target_height": 110, "target_width": SIDE}),
    ("random_resized_crop", {"size": (SIDE, SIDE), "scale": (0.3, 0.6)}),
    ("rotate", {"degrees": 30}),
    ("translate", {"offset": (-0.15, 0.25)}),
    ("shear", {"degrees": (0, 20)}),
    ("affine", {"degrees": -20, "scale": 0.7, "mode": "edge"}),
    ("random_perspective", {}),
    ("random_elastic", {"alpha": 250, "sigma": 8}),
    ("adjust_brightness", {"delta": 0.25}),
    ("adjust_contrast", {"contrast_factor": 0.4}),
    ("adjust_saturation", {"saturation_factor": 2.5}),
    ("adjust_hue", {"delta": 0.3}),
    ("adjust_gamma", {"gamma": 2.2}),
    ("random_color_jitter", {"brightness": 0.6, "contrast": 0.6, "saturation": 0.6, "hue": 0.2}),
    ("rgb_to_grayscale", {}),
    ("invert", {}),
    ("posterize", {"bits": 2}),
    ("solarize", {"threshold": 0.6}),
    ("equalize", {}),
    ("adjust_sharpness", {"sharpness_factor": 5}),
    ("gaussian_blur", {"sigma": 2}),
    ("random_gaussian_noise", {"stddev": 0.15}),
    ("random_cutout", {"size": (60, 60), "fill": 0.5}),
    ("random_erasing", {"p": 1, "fill": "noise"}),
    *[("rand_augment", {"magnitude": 15})] * 3,
    *[("trivial_augment", {})] * 2,
    *[("auto_augment", {})] * 2,
    *[("aug_mix", {"severity": 7})] * 2,
]


def annotated() -> dict[str, Any]:
    """A box and a mask round the head, a box round the helmet, and a keypoint on each eye."""
    y, x = (np.indices((SIDE, SIDE)) + 0.5) / SIDE
    return {
        "image": augment.resize(data.astronaut(), (SIDE, SIDE)),
        "mask": ((y - 0.2) / 0.17) ** 2 + ((x - 0.44) / 0.14) ** 2 < 1,
        "boxes": np.float32([[0.03, 0.3, 0.37, 0.58], [0.67, 0.54, 1, 0.99]]),
        "keypoints": np.float32([[0.197, 0.398], [0.203, 0.482]]),
    }


def tiles() -> Iterator[tuple[str, dict[str, Any]]]:
    example = annotated()
    plain = {"image": example["image"]}
    yield "input", example
    for seed, (name, arguments) in enumerate(STEPS):
        step = augment.chain(partial(getattr(augment, name), **arguments))
        step = augment.with_fields(step, flip_pairs=[(0, 1)])
        # Annotations would keep `aug_mix` to its colour ops.
        result = step(jax.random.key(seed), plain if name == "aug_mix" else example)
        yield (
            name,
            result
            if "boxes" in result and result["boxes"] is not example["boxes"]
            else {"image": result["image"]},
        )
    cat = augment.resize(data.chelsea()[:, 75:375], (SIDE, SIDE))
    batch = {"image": np.stack([example["image"], cat]), "label": np.arange(2)}
    for mix in (augment.mixup, augment.cutmix):
        mixed = mix(jax.random.key(0), batch, 2, alpha=8)
        for image, label in zip(mixed["image"], mixed["label"], strict=True):
            yield f"{mix.__name__}: {label[1]:.0%} cat", {"image": image}
    for view in augment.simclr_views(jax.random.key(3), plain, (SIDE, SIDE)):
        yield "simclr_views", {"image": np.uint8(np.round(view["image"] * 255))}


def draw(example: dict[str, Any]) -> Image.Image:
    example = jax.device_get(augment.grayscale_to_rgb(example))
    pixels, frame = example["image"].copy(), example["image"].shape
    if "mask" in example:
        pixels[example["mask"]] = pixels[example["mask"]] * 0.7 + [0, 50, 76]
    tile = Image.fromarray(pixels)
    pen = ImageDraw.Draw(tile)
    if "boxes" in example:
        boxes = example["boxes"][example.get("boxes_valid", slice(None))]
        for box in augment.boxes_to_voc(boxes, np.subtract(frame[:2], 1)):
            pen.rectangle(box.tolist(), outline="#00ff50")
        for y, x in example["keypoints"][example.get("keypoints_valid", slice(None))] * frame[:2]:
            pen.circle((x, y), 1.5, fill="yellow")
    tile.thumbnail((SIDE, SIDE))
    return tile


def main() -> None:
    drawn, font = list(tiles()), ImageFont.load_default(13)
    across, down, rows = SIDE + GAP, SIDE + CAPTION + GAP, -(-len(drawn) // COLUMNS)
    sheet = Image.new("RGB", (COLUMNS * across + GAP, rows * down + GAP), "white")
    for i, (name, example) in enumerate(drawn):
        tile, left, top = draw(example), GAP + i % COLUMNS * across, GAP + i // COLUMNS * down
        sheet.paste(tile, (left + (SIDE - tile.width) // 2, top + (SIDE - tile.height) // 2))
        ImageDraw.Draw(sheet).text((left, top + SIDE + 1), name, "black", font)
    sheet.save(pathlib.Path(__file__).with_name("gallery.jpg"), quality=80, optimize=True)


if __name__ == "__main__":
    main()
