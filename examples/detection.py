"""Loads pictures with any number of boxes, augments both together, and draws one batch.

python examples/detection.py                 # made-up shapes
python examples/detection.py FOLDER          # YOLO's layout: images/NAME.jpg, labels/NAME.txt
"""

import argparse
import pathlib
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import jaxdata as jd
from jaxdata import augment

Example = dict[str, Any]
MOST_BOXES = 100  # A picture with more is an error, unless `pad_to` has `cut=True`.
COLOURS = ["#ff3b30", "#34c759", "#ffcc00", "#00c7ff", "#ff7ae0"]

distort = augment.chain(
    partial(augment.random_resized_crop, size=(192, 192), scale=(0.4, 1.0)),
    augment.random_flip_left_right,
    augment.with_probability(partial(augment.random_rotate, max_degrees=10, fill=0.45), 0.5),
    partial(augment.random_color_jitter, brightness=0.3, contrast=0.3, saturation=0.3, hue=0.02),
)


def shapes(count: int = 64) -> jd.Dataset:
    """Up to four rectangles on each picture, with boxes as COCO writes them."""

    def draw(number: int) -> Example:
        rng = np.random.default_rng(number)
        image = np.full((240, 320, 3), 70, np.uint8)
        rows = rng.integers([0, 0, 20, 20], [240, 160, 80, 80], (rng.integers(5), 4))
        for left, top, width, height in rows:
            image[top : top + height, left : left + width] = rng.integers(150, 256, 3)
        boxes = augment.boxes_from_coco(rows, image.shape)
        return {"image": image, "boxes": boxes, "classes": rng.integers(3, size=len(rows))}

    return jd.Dataset.range(count).map(draw, host=True)


def yolo(folder: pathlib.Path, labels: str) -> jd.Dataset:
    def read(path: str) -> Example:
        notes = folder / labels / f"{pathlib.Path(path).stem}.txt"
        # In this layout, a picture with no objects needs no file.
        lines = notes.read_text("utf-8-sig").splitlines() if notes.exists() else []
        rows = np.array([line.split() for line in lines if line.strip()] or np.empty((0, 5)), float)
        boxes = augment.boxes_from_yolo(rows[:, 1:].astype(np.float32))
        return {"image": path, "boxes": boxes, "classes": rows[:, 0].astype(int)}

    if not (folder / labels).is_dir():
        raise SystemExit(f"{folder / labels} is not a folder. Name the right one with --labels.")
    return jd.Dataset.list_files(str(folder / "images" / "*"), shuffle=False).map(read, host=True)


def pipeline(ds: jd.Dataset) -> jd.Dataset:
    """The host gives every example one shape; the device does the rest."""
    ds = ds.shuffle(seed=0).map(partial(jd.io.decode_image, size=(256, 256), fit="pad"), host=True)
    ds = ds.pad_to({"boxes": MOST_BOXES, "classes": MOST_BOXES})
    return ds.random_map(distort, seed=1).batch(12)


def picture(batch: Example, columns: int = 4) -> Image.Image:
    count, height, width, _ = batch["image"].shape
    sheet = Image.new("RGB", (columns * width, -(-count // columns) * height))
    for i, pixels in enumerate(batch["image"]):
        tile = Image.fromarray(pixels)
        # `boxes_valid` is false for padding and for what a crop removed. Mask a loss with it too.
        valid = batch["boxes_valid"][i]
        corners = augment.boxes_to_voc(batch["boxes"][i][valid], pixels.shape)
        for box, number in zip(corners, batch["classes"][i][valid], strict=True):
            ImageDraw.Draw(tile).rectangle(box.tolist(), outline=COLOURS[number % len(COLOURS)])
        sheet.paste(tile, (i % columns * width, i // columns * height))
    return sheet


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=pathlib.Path)
    parser.add_argument("--labels", default="labels", help="the subfolder of text files")
    parser.add_argument("--out", default="detection.png")
    args = parser.parse_args(argv)
    ds = pipeline(yolo(args.folder, args.labels) if args.folder else shapes())
    batch = next(iter(jd.as_numpy(ds)))
    picture(batch).save(args.out)
    print(f"Drew {batch['boxes_valid'].sum()} boxes on {len(batch['image'])} images in {args.out}")


if __name__ == "__main__":
    main()
