"""Reads CIFAR-10's binary records, distorts them, and plots one batch.

python examples/cifar_records.py cifar-10-batches-bin/data_batch_*.bin [--by-hand] [--plot FILE]

A record is a label byte, then 3x32x32 bytes. Both ways of reading give the same batches.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxdata as jd
from jaxdata import augment

Example = dict[str, jax.Array]


def parse(record: jax.Array) -> Example:
    image = record[1:].reshape(3, 32, 32).transpose(1, 2, 0)
    return {"image": image, "label": record[0].astype(jnp.int32)}


def distort(key: jax.Array, example: Example) -> Example:
    crop, flip, light, contrast = jax.random.split(key, 4)
    image = augment.random_crop(crop, example["image"], (24, 24))
    image = augment.random_flip_left_right(flip, image).astype(jnp.float32)
    image = augment.random_brightness(light, image, 63)
    image = augment.random_contrast(contrast, image, 0.2, 1.8)
    return {"image": augment.per_image_standardization(image), "label": example["label"]}


def make_dataset(files: list[str], by_hand: bool = False) -> jd.Dataset:
    """Endless batches of float32 (128, 24, 24, 3) images, with their labels."""
    if by_hand:
        ds = jd.read_fixed_length_records(files, 1 + 3 * 32 * 32).map(parse)
    else:
        ds = jd.read_cifar(files)
    return ds.shuffle(seed=0).repeat().random_map(distort, seed=1).batch(128)


def plot(batch: Example, class_names: list[str] | None, path: str) -> None:
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    images, labels = np.asarray(batch["image"]), batch["label"].tolist()
    for axes, image, label in zip(figure.subplots(4, 8).flat, images, labels, strict=False):
        axes.imshow(np.clip(image / 5 + 0.5, 0, 1))  # Shows 2.5 deviations either way.
        axes.set_title(class_names[label] if class_names else str(label), fontsize=9)
        axes.axis("off")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+")
    parser.add_argument("--by-hand", action="store_true")
    parser.add_argument("--plot", default="batch.png")
    args = parser.parse_args()

    ds = make_dataset(args.files, args.by_hand)
    for batch in ds:
        plot(batch, ds.class_names, args.plot)
        print(f"Plotted {args.plot}. The labels begin {batch['label'][:8].tolist()}.")
        break  # The iterator's threads stop by themselves.


if __name__ == "__main__":
    main()
