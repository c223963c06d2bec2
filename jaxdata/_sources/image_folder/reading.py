"""`read_image_folder`."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._sources import file_source
from jaxdata._sources.image_folder import classes
from jaxdata._sources.image_folder.source import ImageFolder, Options
from jaxdata._storage import paths
from jaxdata.io import _arguments

_AS_BYTES = Options(decode=False, size=None, channels=3, fit="stretch", crop_fraction=1.0)


def read_image_folder(
    path: paths.Paths,
    *,
    size: Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    channels: int | None = 3,
    fit: str = "stretch",
    crop_fraction: float = 1.0,
    decode: bool = True,
    skip_bad: bool = False,
) -> Dataset:
    """The images in a folder that has one folder for each class, as `{"image", "label"}`.

    An image is uint8 (H, W, C) and upright, and a label is an int64 index into `ds.class_names`.
    Classes are sorted by name, or by value if all names are integers, and elements by class.
    Hidden entries and files without an image's suffix are ignored, and links are followed.

    Args:
        path: A folder or an fsspec URL. Several, as a list or a glob, are joined by class name. A
            glob or list of image files labels each by the folder that it is in.
        size, channels, fit, crop_fraction: As in `jaxdata.io.decode_image`. `batch` needs a `size`
            unless all images have the same.
        class_names: The classes in the order of their labels. A folder of images that is not listed
            is an error. By default a split such as `val` takes those of the `train` beside it.
        decode: With False, "image" is the file's bytes, for the decoders of `jaxdata.io`.
        skip_bad: Decode everything once now, and leave out what is damaged. A warning gives the
            count, and `ds.skipped` the files.
    """
    channels = _arguments.channels(channels)
    target = None if size is None else _arguments.size(size, channels)
    fit = _arguments.fit(fit, target, crop_fraction)
    options = Options(
        _arguments.flag(decode, "decode"), target, channels, fit, float(crop_fraction)
    )
    skip_bad = _arguments.flag(skip_bad, "skip_bad")
    if not decode and options != _AS_BYTES:
        raise ValueError(
            "With decode=False, size, channels and fit have no effect. Pass them to the function "
            "of jaxdata.io that decodes the bytes."
        )
    typed = paths.items(path)
    names, groups = classes.find(typed, class_names)
    labels = np.repeat(np.arange(len(groups), dtype=np.int64), list(map(len, groups)))
    more = f" and {len(typed) - 1} more" if len(typed) > 1 else ""
    name = f"read_image_folder({typed[0]!r}{more})"
    source = ImageFolder(name, names, list(itertools.chain(*groups)), labels, options)
    if skip_bad:
        source.leave_out_damaged()
    return file_source.dataset(source)
