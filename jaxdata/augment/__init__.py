"""Image augmentation as pure JAX functions: `f(x, ...)` and `random_f(key, x, ...)`.

`x` is one image, of shape (H, W, C) or (H, W), or a dict that holds one under "image".

- Geometry moves "image", "mask", "boxes", "keypoints" and `["objects"]["bbox"]` together. Boxes
  are (ymin, xmin, ymax, xmax) and keypoints (y, x), from 0 to 1. Colour touches "image" alone.
  Any other field passes through, and `x` itself is never changed.
- Ops keep the image's dtype, except `to_float`, `normalize` and `per_image_standardization`.
- Integer images round and saturate, and their amounts are fractions of full scale. Float images
  are never clipped or rescaled.
- Every op works under `jit`, `vmap` and, for floats, `grad`. Amounts that set no shape may be
  tracers.
"""

from jaxdata.augment._colour import (
    adjust_brightness,
    adjust_contrast,
    random_brightness,
    random_contrast,
)
from jaxdata.augment._combine import chain
from jaxdata.augment._crop import random_crop
from jaxdata.augment._flip import (
    flip_left_right,
    flip_up_down,
    random_flip_left_right,
    random_flip_up_down,
)
from jaxdata.augment._scale import normalize, per_image_standardization, to_float

__all__ = [
    "adjust_brightness",
    "adjust_contrast",
    "chain",
    "flip_left_right",
    "flip_up_down",
    "normalize",
    "per_image_standardization",
    "random_brightness",
    "random_contrast",
    "random_crop",
    "random_flip_left_right",
    "random_flip_up_down",
    "to_float",
]
