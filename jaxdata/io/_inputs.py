"""Turns what a user passes, a path, bytes or pixels, into a picture."""

import os
from typing import Any

import numpy as np

from jaxdata._storage import remote
from jaxdata.io import _formats
from jaxdata.io._picture import Decoded, Picture, Unreadable, check_frame, to_channels

# An uncompressed image at the limit on pixels, with four channels of 16 bits.
MOST_BYTES = 1 << 31
# Without O_NONBLOCK, opening a named pipe would wait for ever.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)

Input = str | bytes | np.ndarray


def normalize(value: Any, name: str) -> Input:
    """A path, a file's contents, or an array of two or more axes."""
    if isinstance(value, np.ndarray) and value.shape == ():
        value = value.item()
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.ndarray):
        if value.ndim == 1 and value.dtype == np.uint8:
            return value.tobytes()
        if value.ndim in (2, 3) and value.dtype.kind in "biuf":
            return value
        raise TypeError(
            f"{name} must be one path, one file's bytes or one image, but is an array of "
            f"{value.dtype} and shape {value.shape}. If that is a batch, decode before batch()."
        )
    raise TypeError(
        f"{name} must be a path, a file's bytes, a NumPy image, or a dict with one under 'image'. "
        f"Got {type(value).__name__}. In a Dataset, decode one example at a time and on the host: "
        "ds.map(fn, host=True)."
    )


def open_image(value: Input, channels: int | None) -> Picture:
    if not isinstance(value, np.ndarray):
        return _formats.open_image(_contents(value), channels)
    pixels = _with_channels(value)
    if pixels.dtype not in (np.uint8, np.uint16) or not 1 <= pixels.shape[2] <= 4:
        raise TypeError(
            "An image that is already decoded must be uint8 or uint16 with 1 to 4 channels, but "
            f"is {value.dtype} of shape {value.shape}. Use jaxdata.augment for other arrays."
        )
    return Decoded(to_channels(pixels, channels))


def open_mask(value: Input) -> Picture:
    if isinstance(value, np.ndarray):
        return Decoded(_with_channels(value))
    return _formats.open_mask(_contents(value))


def failure(value: Input, error: Unreadable) -> ValueError:
    """The error for the user, which says whose bytes they were."""
    if isinstance(value, str):
        fix = "Replace the file, or leave it out with ds.ignore_errors()."
        return ValueError(f"Cannot decode {value}: {error}. {fix}")
    what = f"these {len(value):,} bytes" if isinstance(value, bytes) else "this array"
    return ValueError(f"Cannot decode {what} as an image: {error}.")


def _with_channels(array: np.ndarray) -> np.ndarray:
    check_frame(*array.shape[:2])
    return array[..., None] if array.ndim == 2 else array


def _contents(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else read(value)


def read(path: str) -> bytes:
    """The contents of a local file, or of an fsspec URL."""
    if "://" in path:
        return remote.read_bytes(path)
    # Each system call hands the GIL over, and `open().read()` makes twice as many.
    descriptor = os.open(os.path.expanduser(path), _READ_FLAGS)
    try:
        size = os.fstat(descriptor).st_size
        if size > MOST_BYTES:
            raise Unreadable(f"it has {size:,} bytes, above the limit of {MOST_BYTES:,}")
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)
