"""Other libraries' values as NumPy arrays, where `np.asarray` alone would lose some meaning.

A value can only be of a library that is already imported, so none is imported here.
"""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

# Their numbers would pass for grey levels, or for RGBA.
_AMBIGUOUS_MODES = {"P": "palette indices", "PA": "palette indices", "CMYK": "CMYK values"}


def is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def to_numpy(value: Any) -> np.ndarray:
    if is_instance(value, "torch", "Tensor"):
        value = value.detach().cpu()
        if value.dtype == sys.modules["torch"].bfloat16:  # NumPy has no such dtype of its own.
            return value.float().numpy().astype(jax.dtypes.bfloat16)
    elif is_instance(value, "PIL.Image", "Image"):
        return _pixels(value)
    elif is_instance(value, "pandas", "DataFrame"):
        each = [np.asarray(column) for _, column in value.items()]
        if each and all(column.dtype.kind in "biuf" for column in each):
            return np.stack(each, axis=1)  # pandas would make objects of nullable columns.
    return np.asarray(unmasked(value))


def unmasked(value: Any, name: str = "An array") -> Any:
    """The data of a masked array that masks nothing. Any other value stays as it is."""
    if not is_instance(value, "numpy.ma", "MaskedArray"):
        return value
    if np.ascontiguousarray(np.ma.getmask(value)).view(np.uint8).any():
        raise ValueError(
            f"{name} has masked values, which would pass for real ones. Say what stands for "
            "them, as in array.filled(np.nan), or keep array.mask as a field of its own."
        )
    return value.data


def integers(value: Any) -> Iterator[np.ndarray]:
    """The integer columns of a pandas object, which missing cells or neighbours make float."""
    if is_instance(value, "pandas", "DataFrame"):
        for _, column in value.items():
            yield from integers(column)
    elif is_instance(value, "pandas", "Series"):
        present = np.asarray(value.dropna())
        if present.dtype.kind in "iu":
            yield present


def _pixels(image: Any) -> np.ndarray:
    from jaxdata.io import _picture

    pixels = np.asarray(image)  # This loads the image, and so its EXIF block.
    if held := _AMBIGUOUS_MODES.get(image.mode):
        raise ValueError(
            f"A Pillow image of mode {image.mode} holds {held}. For its colours, give "
            'image.convert("RGB"). For those numbers, as of a mask, give np.asarray(image).'
        )
    # The tag outlives a resize or a turn, and boxes or masks may be for either frame.
    if (orientation := _picture.exif_orientation(image.info.get("exif") or b"")) != 1:
        raise ValueError(
            f"A Pillow image has the EXIF orientation {orientation}, so its pixels are not "
            "upright. Give ImageOps.exif_transpose(image) to turn them, or np.asarray(image) to "
            "keep them as they are."
        )
    # Pillow stores True as 255, which is no valid bool.
    return pixels.view(np.uint8) != 0 if pixels.dtype == bool else pixels
