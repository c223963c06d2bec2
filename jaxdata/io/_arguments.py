"""Makes a `Decoder` of the arguments that the functions, the verbs and the readers share."""

import math
import operator
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

import numpy as np

from jaxdata.io._decoder import Decoder
from jaxdata.io._layout import Fit, RandomCrop, ScaleJitter
from jaxdata.io._picture import MOST_PIXELS, Size
from jaxdata.io._resize import METHODS

Method = Literal["bilinear", "bicubic", "lanczos"]

_DTYPES = [np.dtype(np.uint8), np.dtype(np.uint16)]
_NUMBERS = (int, float, np.integer, np.floating)


def fitting(
    size: Any,
    channels: Any,
    fit: Any = "stretch",
    crop_fraction: Any = 1,
    short_side: Any = None,
    method: Any = "bilinear",
    fill: Any = 0,
    mask_fill: Any = 0,
    dtype: Any = np.uint8,
    upright: Any = True,
) -> Decoder:
    """Takes the arguments of `decode_image`."""
    channels, upright, dtype, method = options = _options(channels, method, dtype, upright)
    view = _fit(None if size is None else _size(size, channels), fit, crop_fraction, short_side)
    if method != "bilinear" and not (view.size or view.short_side):
        raise ValueError(f"method={method!r} has no effect without a size or a short_side.")
    if not isinstance(mask_fill, _NUMBERS):
        _refuse("mask_fill", "one number", mask_fill, TypeError)
    fill = (0.0,) if type(fill) is int and fill == 0 else _fill(fill, channels)
    if fit != "pad" and (any(fill) or mask_fill):
        raise ValueError(f"fill and mask_fill have no effect with fit={fit!r}. Pass fit='pad'.")
    may_shrink = method == "bilinear" and not (view.size and view.short_side)
    return Decoder((view,), *options, fill, np.array(mask_fill).item(), may_shrink)


def cropping(
    sizes: list[Any], scale: Any, ratio: Any, channels: Any, method: Any, dtype: Any, upright: Any
) -> Decoder:
    """Takes the arguments of `decode_random_resized_crop`, with a size or a dict for each view."""
    options, crops = _options(channels, method, dtype, upright), []
    for size in sizes:
        own = size if isinstance(size, Mapping) else {"size": size}
        if "size" not in own or not own.keys() <= {"size", "scale", "ratio"}:
            _refuse("A view", "a dict that has a 'size', and may have a 'scale' and a 'ratio'", own)
        spans = _span(own.get("scale", scale), "scale", 1), _span(own.get("ratio", ratio), "ratio")
        crops.append(RandomCrop(_size(own["size"], channels), *spans))
    return Decoder(tuple(crops), *options, may_shrink=method == "bilinear")


def jittering(size: Any, scale: Any, channels: Any, method: Any, *fills: Any) -> Decoder:
    """Takes the arguments of `decode_scale_jitter`."""
    decoder = fitting(size, channels, "pad", 1, None, method, *fills)
    return decoder._replace(views=(ScaleJitter(_size(size, channels), _span(scale, "scale", 64)),))


def views(size: Any) -> list[Any]:
    """The views that `size` lists. There are none if it is a single size."""
    items = list(size) if isinstance(size, list | tuple) else []
    return items if any(isinstance(item, Mapping | list | tuple) for item in items) else []


def jpeg_quality(value: Any, decoder: Decoder) -> int | None:
    if value is None:
        return None
    if not _is_integer(value, 1, 100):
        _refuse("jpeg_quality", "an integer from 1 to 100", value)
    if decoder.channels not in (1, 3) or decoder.dtype != np.uint8:
        raise ValueError("A JPEG holds uint8, with channels=1 or 3. Leave jpeg_quality out.")
    return int(value)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        _refuse(name, "True or False", value, TypeError)
    return bool(value)


def count(value: Any, name: str, least: float = 1, most: float = math.inf) -> int:
    if not _is_integer(value, -math.inf, math.inf):
        _refuse(name, "an integer", value, TypeError)
    if not least <= value <= most:
        _refuse(name, f"at least {least}" if value < least else f"at most {most:,}", int(value))
    return int(value)


def generator(rng: Any, call: str) -> None:
    if not isinstance(rng, np.random.Generator):
        raise TypeError(
            f"The first argument must be a numpy.random.Generator. Got {type(rng).__name__}. Write "
            f"ds.random_map(lambda rng, x: {call}, host=True)."
        )


def _refuse(name: str, expected: str, value: Any, kind: type[Exception] = ValueError) -> NoReturn:
    raise kind(f"{name} must be {expected}. Got {value!r}.") from None


def _is_integer(value: Any, least: float, most: float) -> bool:
    is_whole = isinstance(value, (int, np.integer)) and not isinstance(value, bool)
    return is_whole and least <= value <= most


def _options(channels: Any, method: Any, dtype: Any, upright: Any) -> tuple[Any, bool, Any, str]:
    """The fields of a `Decoder` that follow its views."""
    if channels is not None and not _is_integer(channels, 1, 4):
        kinds = "1 (grey), 2 (grey and alpha), 3 (RGB), 4 (RGBA), or None for those of each file"
        _refuse("channels", kinds, channels)
    if not isinstance(method, str) or method not in METHODS:
        _refuse("method", "'bilinear', 'bicubic' or 'lanczos'", method)
    try:
        depth = _DTYPES[_DTYPES.index(dtype)]
    except (TypeError, ValueError):
        _refuse("dtype", "uint8 or uint16 (for floats, add a map of augment.to_float)", dtype)
    return channels and int(channels), flag(upright, "upright"), depth, method


def _fit(size: Size | None, fit: Any, crop_fraction: Any, short_side: Any) -> Fit:
    if not isinstance(fit, str) or fit not in ("stretch", "crop", "pad"):
        _refuse("fit", "'stretch', 'crop' or 'pad'", fit)
    if fit != "stretch" and size is None:
        raise ValueError(f"fit={fit!r} needs a size to fit into, such as size=(224, 224).")
    if not isinstance(crop_fraction, _NUMBERS) or not 0 < crop_fraction <= 1:
        _refuse("crop_fraction", "above 0 and at most 1, as 224 / 256 is", crop_fraction)
    if crop_fraction != 1 and (fit != "crop" or short_side is not None):
        raise ValueError("crop_fraction needs fit='crop', and no short_side.")
    if short_side is not None:
        if not _is_integer(short_side, least := max(size or [1]), MOST_PIXELS**0.5):
            _refuse("short_side", f"an integer from {least} to 16,384", short_side)
        if size and fit != "crop":
            raise ValueError("With short_side, size is a central crop's. Pass fit='crop'.")
    return Fit(size, fit, float(crop_fraction), short_side and int(short_side))


def _fill(value: Any, channels: int | None) -> tuple[float, ...]:
    given = np.asarray(value)
    if given.dtype.kind not in "iuf" or given.shape not in ((), (1,), (channels,)):
        _refuse("fill", f"one number, or one for each of the channels, {channels}", value)
    if not ((given >= 0) & (given <= 1)).all():
        _refuse("fill", "a fraction of full scale, from 0 to 1, as 114 / 255 is", value)
    return tuple(given.astype(float).ravel().tolist())


def _size(value: Any, channels: int | None) -> Size:
    try:
        height, width, *rest = map(operator.index, value)
    except (TypeError, ValueError):
        _refuse("size", "integers (height, width), such as (224, 224)", value, TypeError)
    if rest and rest != [channels]:
        _refuse("size", f"(height, width), with no third number but {channels}", value)
    if height < 1 or width < 1 or height * width > MOST_PIXELS:
        _refuse("size", f"at least (1, 1), and at most {MOST_PIXELS:,} pixels", value)
    return height, width


def _span(value: Any, name: str, most: float = math.inf) -> tuple[float, float]:
    try:
        lower, upper = map(float, value)
    except (TypeError, ValueError):
        _refuse(name, "a range (lower, upper)", value, TypeError)
    if not 0 < lower <= upper <= most or upper == math.inf:
        _refuse(name, f"a finite range with 0 < lower <= upper <= {most:g}", value)
    return lower, upper
