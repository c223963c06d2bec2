"""Makes every workload's data from photographs, in the form that `Job` reads."""

import concurrent.futures
import json
import pathlib

import numpy as np
from PIL import Image

from benchmarks.compare import staging
from benchmarks.compare.job import CORES
from benchmarks.compare.sides import photographs
from benchmarks.compare.workloads import CLASSES, PHOTO

_MOST_MADE = 128
_CIFAR_COUNT = 50_000


def stage(photos: str | None, count: int, folder: pathlib.Path) -> str:
    """An epoch has `count` photographs, or all that were found. Returns a description."""
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        if photos:
            paths, kind = staging.find_photos(pathlib.Path(photos))[:count], "photographs"
            if not paths:
                raise FileNotFoundError(f"{photos} has no .jpg or .jpeg file, at any depth.")
        else:
            paths = [str(folder / f"{seed}.jpg") for seed in range(min(count, _MOST_MADE))]
            list(pool.map(_make_jpeg, paths, range(len(paths))))
            kind = "synthetic JPEGs of 500x375"
        images = np.stack([*pool.map(photographs.decode, paths[:_MOST_MADE])])
    (folder / "photos.json").write_text(json.dumps([paths[i % len(paths)] for i in range(count)]))
    # Not noise, since the speed of a histogram depends on its pixels.
    tiles = images.reshape(-1, PHOTO // 32, 32, PHOTO // 32, 32, 3).swapaxes(2, 3)
    _save(folder / "cifar.npz", tiles.reshape(-1, 32, 32, 3), _CIFAR_COUNT)
    _save(folder / "pixels.npz", images, min(count, 1024))
    size = np.mean([pathlib.Path(path).stat().st_size for path in paths])
    return f"{len(paths):,} {kind}, of {size / 1e3:,.0f} kB on average"


def _save(path: pathlib.Path, images: np.ndarray, count: int) -> None:
    rows = np.arange(count, dtype=np.int32)
    np.savez(path, image=images[rows % len(images)], label=rows % CLASSES)


def _make_jpeg(path: str, seed: int) -> None:
    """With detail at every scale, it is about as large as one of ImageNet's."""
    rng, pixels = np.random.default_rng(seed), np.zeros((375, 500, 3), np.float32)
    for width, weight in ((4, 0.5), (20, 0.27), (100, 0.13), (500, 0.1)):
        noise = Image.fromarray(rng.integers(0, 256, (width * 3 // 4, width, 3), np.uint8))
        pixels += weight * np.asarray(noise.resize((500, 375), Image.Resampling.BILINEAR))
    Image.fromarray(pixels.astype(np.uint8)).save(path, quality=91, subsampling=0)
