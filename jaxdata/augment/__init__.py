"""Image augmentation as pure JAX functions: `f(x, ...)` and `random_f(key, x, ...)`.

`x` is one image, of shape (H, W, C) or (H, W), or a dict that holds one under "image". A dict may
instead hold a clip (T, H, W, C) under "video", whose frames all get the same draw. `key` is one JAX
key, and a `size` is (height, width). Ops that mix channels, and the policies, need RGB or grey.

- Geometry moves "mask", "masks", "depth", "boxes", "keypoints" and tfds' annotations with "image".
  Any other field that seems to describe the image must be named in `with_fields`. Colour touches
  "image" alone, and `x` itself is never changed.
- Masks are sampled nearest. Boxes are (ymin, xmin, ymax, xmax) and keypoints (y, x), from 0 to 1.
  A box becomes the upright box around what is still in the frame. Whatever leaves the frame becomes
  False in `<name>_valid`, which is added if absent.
- Ops keep the image's dtype. `to_float`, `normalize`, `per_image_standardization` and the `cifar_`,
  `imagenet_` and `simclr_` functions give float32, or float64 for float64.
- Integer images round and saturate, and their amounts (`delta`, `fill`, `threshold`, `stddev`,
  `mean` and `std`) are fractions of full scale. Float images are never clipped or rescaled: amounts
  are in their own units, and they are white at `max_value`.
- Warps take `method="bilinear"` or `"nearest"`. Beyond the edge, `mode` is "constant", "reflect" or
  "edge", as in `numpy.pad`, and reflected objects get no boxes. The constant is `fill`, one number
  or one for each channel. For a mask it is `mask_fill`, such as a label that the loss ignores.
- Every op works under `jit`, `vmap` and, for floats, `grad`. Amounts that set no shape may be
  tracers.
"""

from jaxdata.augment._collage import copy_paste as copy_paste
from jaxdata.augment._collage import mosaic as mosaic
from jaxdata.augment._colour.adjust import adjust_brightness as adjust_brightness
from jaxdata.augment._colour.adjust import adjust_contrast as adjust_contrast
from jaxdata.augment._colour.adjust import adjust_hue as adjust_hue
from jaxdata.augment._colour.adjust import adjust_saturation as adjust_saturation
from jaxdata.augment._colour.adjust import color_jitter as color_jitter
from jaxdata.augment._colour.adjust import grayscale_to_rgb as grayscale_to_rgb
from jaxdata.augment._colour.adjust import hsv_to_rgb as hsv_to_rgb
from jaxdata.augment._colour.adjust import random_brightness as random_brightness
from jaxdata.augment._colour.adjust import random_color_jitter as random_color_jitter
from jaxdata.augment._colour.adjust import random_contrast as random_contrast
from jaxdata.augment._colour.adjust import random_grayscale as random_grayscale
from jaxdata.augment._colour.adjust import random_hue as random_hue
from jaxdata.augment._colour.adjust import random_saturation as random_saturation
from jaxdata.augment._colour.adjust import rgb_to_grayscale as rgb_to_grayscale
from jaxdata.augment._colour.adjust import rgb_to_hsv as rgb_to_hsv
from jaxdata.augment._colour.filters import adjust_sharpness as adjust_sharpness
from jaxdata.augment._colour.filters import cutout as cutout
from jaxdata.augment._colour.filters import gaussian_blur as gaussian_blur
from jaxdata.augment._colour.filters import random_cutout as random_cutout
from jaxdata.augment._colour.filters import random_erasing as random_erasing
from jaxdata.augment._colour.filters import random_gaussian_blur as random_gaussian_blur
from jaxdata.augment._colour.filters import random_gaussian_noise as random_gaussian_noise
from jaxdata.augment._colour.filters import random_sharpness as random_sharpness
from jaxdata.augment._colour.normalize import normalize as normalize
from jaxdata.augment._colour.normalize import per_image_standardization as per_image_standardization
from jaxdata.augment._colour.normalize import to_float as to_float
from jaxdata.augment._colour.tone import adjust_gamma as adjust_gamma
from jaxdata.augment._colour.tone import autocontrast as autocontrast
from jaxdata.augment._colour.tone import equalize as equalize
from jaxdata.augment._colour.tone import invert as invert
from jaxdata.augment._colour.tone import posterize as posterize
from jaxdata.augment._colour.tone import random_autocontrast as random_autocontrast
from jaxdata.augment._colour.tone import random_equalize as random_equalize
from jaxdata.augment._colour.tone import random_gamma as random_gamma
from jaxdata.augment._colour.tone import random_invert as random_invert
from jaxdata.augment._colour.tone import random_posterize as random_posterize
from jaxdata.augment._colour.tone import random_solarize as random_solarize
from jaxdata.augment._colour.tone import solarize as solarize
from jaxdata.augment._combinators import chain as chain
from jaxdata.augment._combinators import one_of as one_of
from jaxdata.augment._combinators import per_example as per_example
from jaxdata.augment._combinators import views as views
from jaxdata.augment._combinators import with_fields as with_fields
from jaxdata.augment._combinators import with_probability as with_probability
from jaxdata.augment._geometry.affine import affine as affine
from jaxdata.augment._geometry.affine import random_affine as random_affine
from jaxdata.augment._geometry.affine import random_rotate as random_rotate
from jaxdata.augment._geometry.affine import random_shear as random_shear
from jaxdata.augment._geometry.affine import random_translate as random_translate
from jaxdata.augment._geometry.affine import rotate as rotate
from jaxdata.augment._geometry.affine import shear as shear
from jaxdata.augment._geometry.affine import translate as translate
from jaxdata.augment._geometry.boxes import boxes_from_coco as boxes_from_coco
from jaxdata.augment._geometry.boxes import boxes_from_voc as boxes_from_voc
from jaxdata.augment._geometry.boxes import boxes_from_yolo as boxes_from_yolo
from jaxdata.augment._geometry.boxes import boxes_to_coco as boxes_to_coco
from jaxdata.augment._geometry.boxes import boxes_to_voc as boxes_to_voc
from jaxdata.augment._geometry.boxes import boxes_to_yolo as boxes_to_yolo
from jaxdata.augment._geometry.boxes import clear_boxes as clear_boxes
from jaxdata.augment._geometry.boxes import random_iou_crop as random_iou_crop
from jaxdata.augment._geometry.boxes import undo_letterbox as undo_letterbox
from jaxdata.augment._geometry.crop import central_crop as central_crop
from jaxdata.augment._geometry.crop import crop_to_bounding_box as crop_to_bounding_box
from jaxdata.augment._geometry.crop import flip_left_right as flip_left_right
from jaxdata.augment._geometry.crop import flip_up_down as flip_up_down
from jaxdata.augment._geometry.crop import pad as pad
from jaxdata.augment._geometry.crop import pad_to_bounding_box as pad_to_bounding_box
from jaxdata.augment._geometry.crop import random_crop as random_crop
from jaxdata.augment._geometry.crop import random_flip_left_right as random_flip_left_right
from jaxdata.augment._geometry.crop import random_flip_up_down as random_flip_up_down
from jaxdata.augment._geometry.crop import random_rot90 as random_rot90
from jaxdata.augment._geometry.crop import random_transpose as random_transpose
from jaxdata.augment._geometry.crop import resize_with_crop_or_pad as resize_with_crop_or_pad
from jaxdata.augment._geometry.crop import rot90 as rot90
from jaxdata.augment._geometry.crop import transpose as transpose
from jaxdata.augment._geometry.resize import random_resized_crop as random_resized_crop
from jaxdata.augment._geometry.resize import resize as resize
from jaxdata.augment._geometry.resize import resize_with_pad as resize_with_pad
from jaxdata.augment._geometry.resize import resized_crop as resized_crop
from jaxdata.augment._geometry.warp import elastic as elastic
from jaxdata.augment._geometry.warp import perspective as perspective
from jaxdata.augment._geometry.warp import random_elastic as random_elastic
from jaxdata.augment._geometry.warp import random_perspective as random_perspective
from jaxdata.augment._mixing import cutmix as cutmix
from jaxdata.augment._mixing import mixup as mixup
from jaxdata.augment._mixing import smooth_labels as smooth_labels
from jaxdata.augment._policies.automatic import aug_mix as aug_mix
from jaxdata.augment._policies.automatic import auto_augment as auto_augment
from jaxdata.augment._policies.automatic import rand_augment as rand_augment
from jaxdata.augment._policies.automatic import timm_rand_augment as timm_rand_augment
from jaxdata.augment._policies.automatic import trivial_augment as trivial_augment
from jaxdata.augment._policies.recipes import cifar_eval as cifar_eval
from jaxdata.augment._policies.recipes import cifar_train as cifar_train
from jaxdata.augment._policies.recipes import imagenet_eval as imagenet_eval
from jaxdata.augment._policies.recipes import imagenet_train as imagenet_train
from jaxdata.augment._policies.recipes import simclr_views as simclr_views

__all__ = [name for name in dir() if not name.startswith("_")]
