"""Checks of the options that the decoders and `read_image_folder` share."""

import math
import operator
from typing import Any

import numpy as np

from jaxdata.io._layout import Fit, RandomCrop
from jaxdata.io._picture import MOST_PIXELS, Size

_FITS = ("stretch", "crop", "pad")


def channels(value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool) and 1 <= value <= 4:
        return int(value)
    raise ValueError(
        "channels must be 1 (grey), 2 (grey and alpha), 3 (RGB), 4 (RGBA), or None for those of "
        f"each file. Got {value!r}."
    )


def _size(value: Any, channel_count: int | None) -> Size:
    try:
        height, width, *rest = map(operator.index, value)
    except (TypeError, ValueError):
        raise TypeError(
            f"size must be integers (height, width), such as (224, 224). Got {value!r}."
        ) from None
    if rest and rest != [channel_count]:
        raise ValueError(
            f"size must be (height, width), and a third number must equal the channels, "
            f"{channel_count}. Got {value!r}."
        )
    if height < 1 or width < 1 or height * width > MOST_PIXELS:
        raise ValueError(
            f"size must be at least (1, 1), and at most {MOST_PIXELS:,} pixels. Got {value!r}."
        )
    return height, width


def fit(size: Any, channel_count: int | None, value: Any, crop_fraction: Any) -> Fit:
    target = None if size is None else _size(size, channel_count)
    if not isinstance(value, str) or value not in _FITS:
        raise ValueError(f"fit must be 'stretch', 'crop' or 'pad'. Got {value!r}.")
    if value != "stretch" and target is None:
        raise ValueError(f"fit={value!r} needs a size to fit into, such as size=(224, 224).")
    if not isinstance(crop_fraction, (int, float, np.floating)) or not 0 < crop_fraction <= 1:
        raise ValueError(
            f"crop_fraction must be above 0 and at most 1, as 224 / 256 is. Got {crop_fraction!r}."
        )
    if crop_fraction != 1 and value != "crop":
        raise ValueError(f"crop_fraction has no effect with fit={value!r}. Pass fit='crop'.")
    return Fit(target, value, float(crop_fraction))


def random_crop(size: Any, channel_count: int | None, scale: Any, ratio: Any) -> RandomCrop:
    return RandomCrop(_size(size, channel_count), _span(scale, "scale", 1), _span(ratio, "ratio"))


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False. Got {value!r}.")
    return bool(value)


def _span(value: Any, name: str, most: float = math.inf) -> tuple[float, float]:
    try:
        lower, upper = map(float, value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a range (lower, upper). Got {value!r}.") from None
    if not 0 < lower <= upper <= most or upper == math.inf:
        limit = f" <= {most:g}" if most < math.inf else ""
        raise ValueError(f"{name} must have 0 < lower <= upper{limit}. Got {value!r}.")
    return lower, upper
