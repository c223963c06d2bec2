"""Makes a `Decoder` of the arguments that the functions, the verbs and the readers share."""

import math
import operator
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from jaxdata.io._decoder import Decoder
from jaxdata.io._layout import Fit, RandomCrop, ScaleJitter, View
from jaxdata.io._picture import MOST_PIXELS, Size
from jaxdata.io._resize import METHODS

Method = Literal["bilinear", "bicubic", "lanczos"]

_FITS = ("stretch", "crop", "pad")
_DTYPES = (np.dtype(np.uint8), np.dtype(np.uint16))
_NUMBERS = (int, float, np.integer, np.floating)


def fitting(
    size: Any,
    *,
    channels: Any,
    fit: Any,
    crop_fraction: Any,
    short_side: Any = None,
    method: Any = "bilinear",
    fill: Any = 0,
    mask_fill: Any = 0,
    dtype: Any = np.uint8,
    upright: Any = True,
) -> Decoder:
    """Takes the arguments of `decode_image`."""
    channels = _channels(channels)
    view = _fit(None if size is None else _size(size, channels), fit, crop_fraction, short_side)
    decoder = _decoder((view,), channels, method, dtype, upright)
    if method != "bilinear" and not (view.size or view.short_side):
        raise ValueError(f"method={method!r} has no effect without a size or a short_side.")
    if view.size and view.short_side:
        decoder = decoder._replace(may_shrink=False)
    if type(fill) is type(mask_fill) is int and fill == mask_fill == 0:
        return decoder
    if not isinstance(mask_fill, _NUMBERS):
        raise TypeError(f"mask_fill must be one number. Got {mask_fill!r}.")
    decoder = decoder._replace(fill=_fill(fill, decoder), mask_fill=np.array(mask_fill).item())
    if fit != "pad" and (any(decoder.fill) or mask_fill):
        raise ValueError(f"fill and mask_fill have no effect with fit={fit!r}. Pass fit='pad'.")
    return decoder


def cropping(
    sizes: list[Any],
    scale: Any,
    ratio: Any,
    *,
    channels: Any,
    method: Any,
    dtype: Any,
    upright: Any,
) -> Decoder:
    """Takes the arguments of `decode_random_resized_crop`, with a size or a dict for each view."""
    channels, crops = _channels(channels), []
    for size in sizes:
        view = {"size": size, "scale": scale, "ratio": ratio}
        if not isinstance(size, tuple) and isinstance(size, Mapping):
            if "size" not in size or not view.keys() >= size.keys():
                raise ValueError(
                    f"A view has a 'size', and may have a 'scale' and a 'ratio'. Got {size!r}."
                )
            view |= size
        spans = _span(view["scale"], "scale", 1), _span(view["ratio"], "ratio")
        crops.append(RandomCrop(_size(view["size"], channels), *spans))
    return _decoder(tuple(crops), channels, method, dtype, upright)


def jittering(size: Any, scale: Any, **options: Any) -> Decoder:
    """Takes the arguments of `decode_scale_jitter`."""
    decoder = fitting(size, fit="pad", crop_fraction=1, **options)
    view = ScaleJitter(_size(size, decoder.channels), _span(scale, "scale", 64))
    return decoder._replace(views=(view,))


def views(size: Any) -> list[Any]:
    """The views that `size` lists. There are none if it is a single size."""
    is_list = isinstance(size, (list, tuple))
    return (
        list(size) if is_list and any(isinstance(v, (Mapping, list, tuple)) for v in size) else []
    )


def jpeg_quality(value: Any, decoder: Decoder) -> int | None:
    if value is None:
        return None
    if not (_is_integer(value) and 1 <= value <= 100):
        raise ValueError(f"jpeg_quality must be an integer from 1 to 100. Got {value!r}.")
    if decoder.channels not in (1, 3) or decoder.dtype != np.uint8:
        raise ValueError("A JPEG holds uint8, with channels=1 or 3. Leave jpeg_quality out.")
    return int(value)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False. Got {value!r}.")
    return bool(value)


def count(value: Any, name: str, least: float = 1, most: float = math.inf) -> int:
    if not _is_integer(value):
        raise TypeError(f"{name} must be an integer. Got {value!r}.")
    if not least <= value <= most:
        limit = f"at least {least}" if value < least else f"at most {most:,}"
        raise ValueError(f"{name} must be {limit}. Got {value}.")
    return int(value)


def generator(rng: Any, call: str) -> None:
    if not isinstance(rng, np.random.Generator):
        raise TypeError(
            f"The first argument must be a numpy.random.Generator. Got {type(rng).__name__}. Write "
            f"ds.random_map(lambda rng, x: {call}, host=True)."
        )


def _decoder(
    views: tuple[View, ...], channels: int | None, method: Any, dtype: Any, upright: Any
) -> Decoder:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be 'bilinear', 'bicubic' or 'lanczos'. Got {method!r}.")
    try:
        depth = _DTYPES[_DTYPES.index(dtype)]
    except (TypeError, ValueError):
        raise ValueError(
            f"dtype must be uint8 or uint16. Got {dtype!r}. For floats, add a map of "
            "augment.to_float, which runs on the device."
        ) from None
    upright = flag(upright, "upright")
    return Decoder(views, channels, upright, depth, method, may_shrink=method == "bilinear")


def _fit(size: Size | None, fit: Any, crop_fraction: Any, short_side: Any) -> Fit:
    if not isinstance(fit, str) or fit not in _FITS:
        raise ValueError(f"fit must be 'stretch', 'crop' or 'pad'. Got {fit!r}.")
    if fit != "stretch" and size is None:
        raise ValueError(f"fit={fit!r} needs a size to fit into, such as size=(224, 224).")
    if not isinstance(crop_fraction, _NUMBERS) or not 0 < crop_fraction <= 1:
        raise ValueError(
            f"crop_fraction must be above 0 and at most 1, as 224 / 256 is. Got {crop_fraction!r}."
        )
    if crop_fraction != 1 and fit != "crop":
        raise ValueError(f"crop_fraction has no effect with fit={fit!r}. Pass fit='crop'.")
    if short_side is None:
        return Fit(size, fit, float(crop_fraction))
    if not _is_integer(short_side) or not max(size or [1]) <= short_side <= MOST_PIXELS**0.5:
        raise ValueError(
            f"short_side must be an integer from {max(size or [1])} to 16,384, such as 256 for a "
            f"size of (224, 224). Got {short_side!r}."
        )
    if size and (fit != "crop" or crop_fraction != 1):
        raise ValueError(
            "With short_side, size is a central crop's. Pass fit='crop', and no crop_fraction."
        )
    return Fit(size, fit, short_side=int(short_side))


def _fill(value: Any, decoder: Decoder) -> tuple[float, ...]:
    given = np.asarray(value)
    if given.dtype.kind not in "iuf" or given.shape not in ((), (1,), (decoder.channels,)):
        raise ValueError(
            f"fill must be one number, or one for each of the channels, {decoder.channels}. "
            f"Got {value!r}."
        )
    if not ((given >= 0) & (given <= 1)).all():
        raise ValueError(
            f"fill is a fraction of full scale, from 0 to 1, as 114 / 255 is. Got {value!r}."
        )
    return tuple(given.astype(float).ravel().tolist())


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def _channels(value: Any) -> int | None:
    if value is None:
        return None
    if _is_integer(value) and 1 <= value <= 4:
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


def _span(value: Any, name: str, most: float = math.inf) -> tuple[float, float]:
    try:
        lower, upper = map(float, value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a range (lower, upper). Got {value!r}.") from None
    if not 0 < lower <= upper <= most or upper == math.inf:
        limit = f" <= {most:g}" if most < math.inf else ""
        raise ValueError(f"{name} must have 0 < lower <= upper{limit}. Got {value!r}.")
    return lower, upper
