"""Augments photographs with their boxes and masks, and draws one batch.

python examples/detection.py instances.json FOLDER   # COCO's JSON, and the folder of its images
python examples/detection.py FOLDER                  # YOLO's layout: images/ beside labels/
"""

import argparse
from functools import partial

import jaxdata as jd
from jaxdata import augment

SIZE = (192, 192)
MOST_OBJECTS = 100  # A picture with more is an error, unless `pad_to` has `cut=True`.


def pipeline(ds: jd.Dataset, batch_size: int = 12) -> jd.Dataset:
    """The host gives every example one shape, and the device does the rest."""
    jitter = partial(jd.io.decode_scale_jitter, size=SIZE, scale=(0.8, 2), fill=0.45)
    distort = augment.chain(
        augment.with_fields(augment.random_flip_left_right, flip_pairs=ds.flip_pairs),
        partial(augment.random_color_jitter, brightness=0.3, contrast=0.3, saturation=0.3),
    )
    # `boxes_valid` ends up false for padding and for what was cut away. Mask a loss with it.
    clear = augment.per_example(partial(augment.clear_boxes, min_share=0.2))
    ds = ds.shuffle(seed=0).random_map(jitter, seed=1, host=True).pad_to(MOST_OBJECTS)
    ds = ds.random_map(distort, seed=2).batch(batch_size)
    return ds.random_map(augment.chain(partial(augment.mosaic, p=0.5), clear), seed=3)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("images", nargs="?")
    parser.add_argument("--labels", default="labels", help="YOLO's folder of text files")
    parser.add_argument("--out", default="detection.png")
    args = parser.parse_args(argv)
    if args.images:
        ds = pipeline(jd.read_coco(args.path, args.images))
    else:
        ds = pipeline(jd.read_yolo(args.path, labels=args.labels))
    valid = ds[0]["boxes_valid"]
    jd.show_examples(ds, len(valid), columns=6, out=args.out)
    print(f"Drew {valid.sum()} boxes on {len(valid)} images in {args.out}")


if __name__ == "__main__":
    main()
