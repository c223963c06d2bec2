"""Image augmentation as pure JAX functions: `f(x, ...)` and `random_f(key, x, ...)`.

`x` is one image, of shape (H, W, C) or (H, W), or a dict that holds one under "image".

- Geometry moves "mask", "masks", "depth", "boxes", "keypoints" and tfds' annotations with "image".
  Boxes are (ymin, xmin, ymax, xmax) and keypoints (y, x), from 0 to 1. Any other field that seems
  to describe the image must be named in `with_fields`. Colour touches "image" alone, and `x` itself
  is never changed.
- Ops keep the image's dtype, except `to_float`, `normalize` and `per_image_standardization`, and
  the recipes, which end in one of them.
- Integer images round and saturate, and their amounts are fractions of full scale. Float images
  are never clipped or rescaled.
- Every op works under `jit`, `vmap` and, for floats, `grad`. Amounts that set no shape may be
  tracers.
"""

from jaxdata.augment._colour.brightness import (
    adjust_brightness,
    adjust_contrast,
    random_brightness,
    random_contrast,
)
from jaxdata.augment._colour.erase import cutout, random_cutout, random_erasing
from jaxdata.augment._colour.filters import (
    adjust_sharpness,
    gaussian_blur,
    random_gaussian_blur,
    random_gaussian_noise,
    random_sharpness,
)
from jaxdata.augment._colour.grayscale import (
    grayscale_to_rgb,
    random_grayscale,
    rgb_to_grayscale,
)
from jaxdata.augment._colour.histogram import (
    autocontrast,
    equalize,
    random_autocontrast,
    random_equalize,
)
from jaxdata.augment._colour.hue import (
    adjust_hue,
    adjust_saturation,
    hsv_to_rgb,
    random_hue,
    random_saturation,
    rgb_to_hsv,
)
from jaxdata.augment._colour.jitter import color_jitter, random_color_jitter
from jaxdata.augment._colour.normalize import (
    normalize,
    per_image_standardization,
    to_float,
)
from jaxdata.augment._colour.tone import (
    adjust_gamma,
    invert,
    posterize,
    random_gamma,
    random_invert,
    random_posterize,
    random_solarize,
    solarize,
)
from jaxdata.augment._combinators import chain, one_of, views, with_probability
from jaxdata.augment._geometry.affine import (
    affine,
    random_affine,
    random_rotate,
    random_shear,
    random_translate,
    rotate,
    shear,
    translate,
)
from jaxdata.augment._geometry.box_formats import (
    boxes_from_coco,
    boxes_from_voc,
    boxes_from_yolo,
    boxes_to_coco,
    boxes_to_voc,
    boxes_to_yolo,
)
from jaxdata.augment._geometry.crop import (
    central_crop,
    crop_to_bounding_box,
    pad,
    pad_to_bounding_box,
    random_crop,
    resize_with_crop_or_pad,
)
from jaxdata.augment._geometry.elastic import elastic, random_elastic
from jaxdata.augment._geometry.flip import (
    flip_left_right,
    flip_up_down,
    random_flip_left_right,
    random_flip_up_down,
    random_rot90,
    random_transpose,
    rot90,
    transpose,
)
from jaxdata.augment._geometry.perspective import perspective, random_perspective
from jaxdata.augment._geometry.resize import (
    random_resized_crop,
    resize,
    resize_with_pad,
    resized_crop,
)
from jaxdata.augment._mixing import cutmix, mixup
from jaxdata.augment._policies.automatic import (
    aug_mix,
    auto_augment,
    rand_augment,
    trivial_augment,
)
from jaxdata.augment._policies.recipes import (
    cifar_eval,
    cifar_train,
    imagenet_eval,
    imagenet_train,
    simclr_views,
)
from jaxdata.augment._with_fields import with_fields

__all__ = [
    "adjust_brightness",
    "adjust_contrast",
    "adjust_gamma",
    "adjust_hue",
    "adjust_saturation",
    "adjust_sharpness",
    "affine",
    "aug_mix",
    "auto_augment",
    "autocontrast",
    "boxes_from_coco",
    "boxes_from_voc",
    "boxes_from_yolo",
    "boxes_to_coco",
    "boxes_to_voc",
    "boxes_to_yolo",
    "central_crop",
    "chain",
    "cifar_eval",
    "cifar_train",
    "color_jitter",
    "crop_to_bounding_box",
    "cutmix",
    "cutout",
    "elastic",
    "equalize",
    "flip_left_right",
    "flip_up_down",
    "gaussian_blur",
    "grayscale_to_rgb",
    "hsv_to_rgb",
    "imagenet_eval",
    "imagenet_train",
    "invert",
    "mixup",
    "normalize",
    "one_of",
    "pad",
    "pad_to_bounding_box",
    "per_image_standardization",
    "perspective",
    "posterize",
    "rand_augment",
    "random_affine",
    "random_autocontrast",
    "random_brightness",
    "random_color_jitter",
    "random_contrast",
    "random_crop",
    "random_cutout",
    "random_elastic",
    "random_equalize",
    "random_erasing",
    "random_flip_left_right",
    "random_flip_up_down",
    "random_gamma",
    "random_gaussian_blur",
    "random_gaussian_noise",
    "random_grayscale",
    "random_hue",
    "random_invert",
    "random_perspective",
    "random_posterize",
    "random_resized_crop",
    "random_rot90",
    "random_rotate",
    "random_saturation",
    "random_sharpness",
    "random_shear",
    "random_solarize",
    "random_translate",
    "random_transpose",
    "resize",
    "resize_with_crop_or_pad",
    "resize_with_pad",
    "resized_crop",
    "rgb_to_grayscale",
    "rgb_to_hsv",
    "rot90",
    "rotate",
    "shear",
    "simclr_views",
    "solarize",
    "to_float",
    "translate",
    "transpose",
    "trivial_augment",
    "views",
    "with_fields",
    "with_probability",
]
