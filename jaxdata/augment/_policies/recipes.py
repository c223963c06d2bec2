"""Whole recipes. Each is a few public ops, to copy and change."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxdata.augment import _check
from jaxdata.augment._colour.adjust import grayscale_to_rgb, random_color_jitter, random_grayscale
from jaxdata.augment._colour.filters import random_gaussian_blur
from jaxdata.augment._colour.normalize import normalize, to_float
from jaxdata.augment._combinators import chain, views, with_probability
from jaxdata.augment._geometry.crop import (
    random_crop,
    random_flip_left_right,
    resize_with_crop_or_pad,
)
from jaxdata.augment._geometry.resize import random_resized_crop, resize
from jaxdata.augment._op import Example, get_colours, op

Policy = Callable[..., Any] | None

_normalize_cifar = partial(normalize, mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
_normalize_imagenet = partial(normalize, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@op
def cifar_train(key: jax.Array, x: Example, policy: Policy = None) -> Example:
    """Pads by 4 and crops, flips, and normalizes by CIFAR-10's statistics. Gives float32 RGB.

    Floats must be from 0 to 1. `policy` is a step before normalizing, such as `rand_augment`.

    >>> cifar_train(jax.random.key(0), jax.numpy.zeros((32, 32, 3), "uint8")).dtype.name
    'float32'
    """
    crop = partial(random_crop, size=get_colours(x).shape[:2], padding=4)
    x = chain(crop, random_flip_left_right, *_optional(policy))(key, x)
    return _normalize_cifar(grayscale_to_rgb(x))


@op
def cifar_eval(x: Example) -> Example:
    """Normalizes as `cifar_train` does, and nothing more.

    >>> cifar_eval(jax.numpy.zeros((32, 32, 3), "uint8")).dtype.name
    'float32'
    """
    get_colours(x)
    return _normalize_cifar(grayscale_to_rgb(x))


@op
def imagenet_train(
    key: jax.Array, x: Example, size: Sequence[int] = (224, 224), policy: Policy = None
) -> Example:
    """As `cifar_train`, with a random resized crop to `size`, and ImageNet's statistics.

    >>> imagenet_train(jax.random.key(0), jax.numpy.zeros((30, 40), "uint8"), (16, 16)).shape
    (16, 16, 3)
    """
    crop = partial(random_resized_crop, size=_check.size(size, get_colours(x)))
    x = chain(crop, random_flip_left_right, *_optional(policy))(key, x)
    return _normalize_imagenet(grayscale_to_rgb(x))


@op
def imagenet_eval(x: Example, size: Sequence[int] = (224, 224)) -> Example:
    """Resizes the short side to 256 and keeps the central 224, or in proportion, then normalizes.

    >>> imagenet_eval(jax.numpy.zeros((30, 40, 3), "uint8"), (14, 14)).shape
    (14, 14, 3)
    """
    height, width = _check.size(size, image := get_colours(x))
    zoom = max(height / image.shape[0], width / image.shape[1]) * 256 / 224
    x = resize(x, [int(side * zoom + 1e-6) for side in image.shape[:2]])
    return _normalize_imagenet(grayscale_to_rgb(resize_with_crop_or_pad(x, height, width)))


@op
def simclr_views(
    key: jax.Array,
    x: Example,
    size: Sequence[int] = (224, 224),
    strength: ArrayLike = 1.0,
    blur: bool = True,
) -> tuple[Example, Example]:
    """Two independent views, as in SimCLR: crop, flip, colour jitter, grey, blur and `to_float`.

    The jitter's `strength` is from 0 to 2.5, and `blur` blurs half the views. For CIFAR-10, the
    paper has a strength of 0.5 and no blur.

    >>> [view.shape for view in simclr_views(jax.random.key(0), jax.numpy.ones((9, 9)), (4, 4))]
    [(4, 4), (4, 4)]
    """
    # The paper's kernel is a tenth of the side, but past 3 sigma its weights are next to nothing.
    taps = min(_check.size(size, get_colours(x))[0] // 20 * 2 + 1, 13)
    blurring = with_probability(partial(random_gaussian_blur, kernel_size=max(taps, 3)), 0.5)
    s = _check.amount("strength", strength, within=_check.Limits(0, 2.5, "from 0 to 2.5"))
    factors = dict.fromkeys(["brightness", "contrast", "saturation"], 0.8 * s)
    view = chain(
        partial(random_resized_crop, size=size),
        random_flip_left_right,
        with_probability(partial(random_color_jitter, **factors, hue=0.2 * s), 0.8),
        partial(random_grayscale, p=0.2),
        *_optional(blurring if _check.flag("blur", blur) else None),
    )
    first, second = views(view, view)(key, x)
    return to_float(first), to_float(second)


def _optional(step: Policy) -> list[Callable[..., Any]]:
    return [] if step is None else [step]
