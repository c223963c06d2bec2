"""Rebuilds the embedded sample from Fashion-MNIST's four gzipped IDX files.

python tests/sources/rebuild_sample.py RAW_DIR jaxdata/_sources/sample/fashion_mnist_sample.npz
"""

import argparse
import gzip
import pathlib

import numpy as np

PER_CLASS = {"train": 500, "test": 100}
_PREFIXES = {"train": "train", "test": "t10k"}


def read_idx(folder: pathlib.Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Images as uint8 (N, 28, 28, 1), and labels as uint8 (N,)."""

    def body(name: str, header: int) -> np.ndarray:
        packed = (folder / f"{_PREFIXES[split]}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    return body("images-idx3", 16).reshape(-1, 28, 28, 1), body("labels-idx1", 8)


def sample(folder: pathlib.Path) -> dict[str, np.ndarray]:
    """The first examples of each class, mixed so that a slice of a split holds every class."""
    arrays = {}
    for split, count in PER_CLASS.items():
        images, labels = read_idx(folder, split)
        rows = np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(10)])
        rows = np.random.RandomState(0).permutation(rows)  # RandomState's stream never changes.
        arrays |= {f"{split}_image": images[rows], f"{split}_label": labels[rows]}
    return arrays


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw_dir", type=pathlib.Path)
    parser.add_argument("output", type=pathlib.Path)
    arguments = parser.parse_args()
    np.savez_compressed(arguments.output, **sample(arguments.raw_dir))
