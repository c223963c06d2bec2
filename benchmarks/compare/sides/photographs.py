"""Decoding with Pillow, for the sides that have no decoder of their own."""

import concurrent.futures
import math

import numpy as np
from PIL import Image

from benchmarks.compare.job import CORES, Job
from benchmarks.compare.workloads import CACHED, PHOTO

PIECE = 8
"""Photographs for one thread at a time. Whole batches would arrive in bursts, one for each core."""


def images_in_memory(job: Job) -> np.ndarray:
    """The job's images, decoded now if its recipe has a cache."""
    images = job.columns["image"]
    if job.workload.data != "photos":
        return images
    side = CACHED if job.recipe == "imagenet_policy" else PHOTO
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        decoded = {path: pool.submit(decode, path, side=side) for path in set(images)}
    return np.stack([decoded[path].result() for path in images])


def decode(path: str, rng: np.random.Generator | None = None, side: int = PHOTO) -> np.ndarray:
    """uint8 (side, side, 3): the whole, or with `rng` a random window that may be flipped."""
    with Image.open(path) as file:
        width, height = file.size
        left, top, across, down = _window(rng, width, height) if rng else (0, 0, width, height)
        # This makes libjpeg decode at the smallest scale that is enough.
        file.draft("RGB", (math.ceil(side * width / across), math.ceil(side * height / down)))
        image = file if file.mode == "RGB" else file.convert("RGB")
        x, y = image.width / width, image.height / height
        right, bottom = min((left + across) * x, image.width), min((top + down) * y, image.height)
        box = (left * x, top * y, right, bottom)
        image = image.resize((side, side), Image.Resampling.BILINEAR, box)
    if rng and rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.array(image)


def _window(rng: np.random.Generator, width: int, height: int) -> tuple[int, int, int, int]:
    for _ in range(10):
        area = width * height * rng.uniform(0.08, 1)
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = rng.integers(0, (width - across + 1, height - down + 1)).tolist()
            return left, top, across, down
    return 0, 0, width, height
