"""Whole recipes. Each is a few public ops, to copy and change."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxdata.augment._arguments import Limits, amount, flag, height_and_width
from jaxdata.augment._colour.filters import random_gaussian_blur
from jaxdata.augment._colour.grayscale import grayscale_to_rgb, random_grayscale
from jaxdata.augment._colour.jitter import random_color_jitter
from jaxdata.augment._colour.normalize import normalize, to_float
from jaxdata.augment._combinators import chain, views, with_probability
from jaxdata.augment._geometry.crop import random_crop, resize_with_crop_or_pad
from jaxdata.augment._geometry.flip import random_flip_left_right
from jaxdata.augment._geometry.resize import random_resized_crop, resize
from jaxdata.augment._image import Example, get_colours
from jaxdata.augment._op import op
from jaxdata.augment._random import check_key

_normalize_cifar = partial(normalize, mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
_normalize_imagenet = partial(normalize, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@op
def cifar_train(key: jax.Array, x: Example, policy: Callable[..., Any] | None = None) -> Example:
    """Pads by 4 and crops, flips, and normalizes by CIFAR-10's statistics. Gives float32 RGB.

    Args:
        key: One JAX key.
        x: An RGB or grey image, of integers or from 0 to 1; or a dict with one under "image".
        policy: A step to apply before normalizing, such as `rand_augment`.

    >>> import jax.numpy as jnp
    >>> cifar_train(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8)).dtype.name
    'float32'
    """
    check_key(key)
    crop = partial(random_crop, size=get_colours(x).shape[:2], padding=4)
    x = chain(crop, random_flip_left_right, *_optional(policy))(key, x)
    return _normalize_cifar(grayscale_to_rgb(x))


@op
def cifar_eval(x: Example) -> Example:
    """Normalizes as `cifar_train` does, and nothing more.

    >>> import jax.numpy as jnp
    >>> cifar_eval(jnp.zeros((32, 32, 3), jnp.uint8)).dtype.name
    'float32'
    """
    get_colours(x)
    return _normalize_cifar(grayscale_to_rgb(x))


@op
def imagenet_train(
    key: jax.Array,
    x: Example,
    size: Sequence[int] = (224, 224),
    policy: Callable[..., Any] | None = None,
) -> Example:
    """Takes a random resized crop, flips, and normalizes by ImageNet's statistics: float32 RGB.

    Args:
        key: One JAX key.
        x: An RGB or grey image, of integers or from 0 to 1; or a dict with one under "image".
        size: The result's (height, width).
        policy: A step to apply before normalizing, such as `rand_augment`.

    >>> import jax.numpy as jnp
    >>> imagenet_train(jax.random.key(0), jnp.zeros((30, 40), jnp.uint8), (16, 16)).shape
    (16, 16, 3)
    """
    check_key(key)
    crop = partial(random_resized_crop, size=height_and_width(size, get_colours(x)))
    x = chain(crop, random_flip_left_right, *_optional(policy))(key, x)
    return _normalize_imagenet(grayscale_to_rgb(x))


@op
def imagenet_eval(x: Example, size: Sequence[int] = (224, 224)) -> Example:
    """Resizes the short side to 256 and keeps the central 224, then normalizes: float32 RGB.

    Args:
        x: An RGB or grey image, of integers or from 0 to 1; or a dict with one under "image".
        size: The result's (height, width). The margin stays in proportion.

    >>> import jax.numpy as jnp
    >>> imagenet_eval(jnp.zeros((30, 40, 3), jnp.uint8), (14, 14)).shape
    (14, 14, 3)
    """
    image = get_colours(x)
    height, width = height_and_width(size, image)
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
    """Two independent views, as in SimCLR: crop, flip, colour jitter, grey and blur, in float32.

    Args:
        key: One JAX key.
        x: An RGB or grey image, or a dict with one under "image". Integers come out from 0 to 1.
        size: Each view's (height, width).
        strength: Of the colour jitter, from 0 to 2.5. The paper has 0.5 for CIFAR-10.
        blur: Whether half the views are blurred. The paper has no blur for CIFAR-10.

    >>> import jax.numpy as jnp
    >>> first, second = simclr_views(jax.random.key(0), jnp.zeros((9, 9, 3), jnp.uint8), (4, 4))
    >>> first.shape, second.shape
    ((4, 4, 3), (4, 4, 3))
    """
    check_key(key)
    image = get_colours(x)
    s = amount("strength", strength, within=Limits(0, 2.5, "from 0 to 2.5"))
    jitter = partial(
        random_color_jitter, brightness=0.8 * s, contrast=0.8 * s, saturation=0.8 * s, hue=0.2 * s
    )
    # The paper's kernel is a tenth of the side, but past 3 sigma its weights are next to nothing.
    taps = min(height_and_width(size, image)[0] // 20 * 2 + 1, 13)
    blurring = with_probability(partial(random_gaussian_blur, kernel_size=max(taps, 3)), 0.5)
    view = chain(
        partial(random_resized_crop, size=size),
        random_flip_left_right,
        with_probability(jitter, 0.8),
        partial(random_grayscale, p=0.2),
        *_optional(blurring if flag("blur", blur) else None),
    )
    first, second = views(view, view)(key, x)
    return to_float(first), to_float(second)


def _optional(step: Callable[..., Any] | None) -> list[Callable[..., Any]]:
    return [] if step is None else [step]
