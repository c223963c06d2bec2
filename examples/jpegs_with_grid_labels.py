"""Feeds JPEG files with a detector's grid of labels, one pass for each epoch.

python examples/jpegs_with_grid_labels.py PHOTOS [--labels labels.npy] [--epochs 2]

The labels have shape (N, 7, 7, 6), in the order of the sorted file names. Without a file, each
photograph is labelled with its own number.
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxdata as jd

GRID = (7, 7, 6)


def decode(path: str, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return jd.io.decode_image(path, (224, 224)), label


def scale(image: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
    return image.astype(jnp.float32) / 127.5 - 1, label


def make_dataset(paths: np.ndarray, labels: np.ndarray) -> jd.Dataset:
    """Batches of float32 (32, 224, 224, 3) in [-1, 1], with their labels. The last may be short."""
    ds = jd.Dataset.from_tensor_slices((paths, labels))
    # Scaling comes second, on the device, so that only a quarter of the bytes are sent there.
    return ds.map(decode, host=True).map(scale).batch(32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=pathlib.Path)
    parser.add_argument("--labels", type=pathlib.Path)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    files = [p for p in args.photos.rglob("[!.]*") if p.suffix.lower() in (".jpg", ".jpeg")]
    if not files:
        parser.error(f"{args.photos} holds no JPEG files")
    paths = np.array(sorted(map(str, files)))
    if args.labels:
        labels = np.load(args.labels)
    else:
        labels = np.multiply.outer(np.arange(len(paths)), np.ones(GRID)).astype(np.float32)

    ds = make_dataset(paths, labels)
    for epoch in range(args.epochs):
        count, lowest, highest = 0, 1.0, -1.0
        for images, grids in ds:
            count += len(grids)
            lowest, highest = min(lowest, float(images.min())), max(highest, float(images.max()))
        print(f"Epoch {epoch}: {count} images in {len(ds)} batches, {lowest:.2f} to {highest:.2f}")


if __name__ == "__main__":
    main()
