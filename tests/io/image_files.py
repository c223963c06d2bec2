"""Small image files, made in memory."""

import io

import numpy as np
import png
from PIL import Image


def scene(height=48, width=64, seed=0, noise=0):
    """Smooth colours with no symmetry, so that any flip or shift shows."""
    y, x = np.mgrid[:height, :width] / np.array([height, width])[:, None, None]
    pixels = np.dstack([220 * y, 220 * x, 110 + 100 * np.sin(5 * x + 3 * y + seed)]) + 10
    pixels += np.random.default_rng(seed).normal(0, noise, pixels.shape)
    return pixels.clip(0, 255).astype(np.uint8)


def encode(image, kind="PNG", orientation=None, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def raw_png(rows, **options):
    """A PNG of exactly these (H, W) or (H, W, C) samples, written without Pillow."""
    rows = np.asarray(rows)
    file = io.BytesIO()
    png.Writer(rows.shape[1], len(rows), **options).write(
        file, rows.reshape(len(rows), -1).tolist()
    )
    return file.getvalue()


def by_pillow(data, mode="RGB"):
    with Image.open(io.BytesIO(data)) as image:
        return np.array(image.convert(mode))


def resized(pixels, size, box=None):
    return np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR, box))


def by_torchvision(pixels, side, size, method="bilinear"):
    """Its Resize(side) and CenterCrop(size) of a Pillow image."""
    rows, columns = (int(side * n / min(pixels.shape[:2])) for n in pixels.shape[:2])
    image = Image.fromarray(pixels).resize((columns, rows), Image.Resampling[method.upper()])
    top, left = round((rows - size[0]) / 2), round((columns - size[1]) / 2)
    return np.array(image)[top : top + size[0], left : left + size[1]]


def difference(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, int) - b)
