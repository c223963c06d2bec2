"""MixUp and CutMix, which take a batch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment import _draws
from jaxdata.augment._annotations import annotations
from jaxdata.augment._arguments import NOT_NEGATIVE, amount, as_numbers, known
from jaxdata.augment._erase import paste
from jaxdata.augment._image import get_pixels, layout_problem, replaced
from jaxdata.augment._op import BadType, BadValue, describe, op
from jaxdata.augment._pixels import as_rows, blend, work_dtype
from jaxdata.augment._static import whole_number

# A dict or a tuple; an op returns the same kind.
Batch = Any
_AFTER_BATCH = "Put the map after batch()."


class _Rows(NamedTuple):
    image: jax.Array
    label: jax.Array
    mask: jax.Array | None


@op
def mixup(key: jax.Array, batch: Batch, num_classes: int, alpha: ArrayLike = 0.2) -> Batch:
    """Blends each image and its label with those of the row before, by a share of its own.

    The images keep their dtype, and the labels become float32 of shape (N, num_classes). Rows that
    are not `valid` are not mixed, and are never mixed in. A mask, boxes or keypoints are refused.

    Args:
        key: One JAX key, for the whole batch.
        batch: A dict with "image" (N, ...), "label" and perhaps "valid" (N,); or a tuple of those.
            Labels are class numbers (N,), or already one-hot or soft (N, num_classes).
        num_classes: The width of the new labels.
        alpha: A row keeps a share drawn from Beta(alpha, alpha). 0 mixes nothing.

    >>> batch = {"image": jnp.array([[0.0], [1.0]]), "label": jnp.array([0, 1])}
    >>> mixed = mixup(jax.random.key(0), batch, 2)
    >>> bool(jnp.allclose(mixed["image"][:, 0], mixed["label"][:, 1]))
    True
    """
    return _apply(_mixup, key, batch, num_classes, alpha)


@op
def cutmix(key: jax.Array, batch: Batch, num_classes: int, alpha: ArrayLike = 1.0) -> Batch:
    """Pastes into each image a window of its own from the row before, and mixes the labels.

    The labels' shares are those of the pixels really pasted, after the window is clipped to the
    frame. A "mask" is pasted too; boxes and keypoints are refused. Otherwise as `mixup`.

    Args:
        key: One JAX key, for the whole batch.
        batch: As in `mixup`, with images of shape (N, H, W, C) or (N, H, W).
        num_classes: The width of the new labels.
        alpha: The window's area before clipping is drawn from Beta(alpha, alpha). 0 mixes nothing.

    >>> images = jnp.stack([jnp.zeros((8, 8)), jnp.ones((8, 8))])
    >>> images, labels = cutmix(jax.random.key(0), (images, jnp.array([0, 1])), 2)
    >>> images.mean((1, 2)).tolist() == labels[:, 1].tolist()
    True
    """
    return _apply(_cutmix, key, batch, num_classes, alpha)


def _apply(
    mix: Callable[..., _Rows], key: jax.Array, batch: Batch, num_classes: int, alpha: ArrayLike
) -> Batch:
    _draws.check_key(key)
    fields = _as_fields(batch)
    image, valid = _get_images(fields, pastes=mix is _cutmix), fields.get("valid")
    if valid is not None:
        valid = as_numbers("'valid'", valid) != 0
        if valid.shape != image.shape[:1]:
            raise BadValue(
                f"'valid' must have one flag for each of the {len(image)} rows, but has shape "
                f"{valid.shape}."
            )
    label = _soft_labels(
        fields["label"], len(image), whole_number("num_classes", num_classes, 1), valid
    )
    mask = None if fields.get("mask") is None else jnp.asarray(as_numbers("'mask'", fields["mask"]))
    if mask is not None and (mask.shape[:3] != image.shape[:3] or mask.ndim > 4):
        raise BadValue(f"'mask' must have shape {image.shape[:3]}, but has shape {mask.shape}.")
    strength = amount("alpha", alpha, within=NOT_NEGATIVE)
    rows = _mix_rows(mix, key, _Rows(image, label, mask), valid, strength)
    if isinstance(batch, Mapping):
        return replaced(batch, {k: v for k, v in rows._asdict().items() if v is not None})
    items = rows.image, rows.label, *batch[2:]
    return type(batch)(*items) if hasattr(batch, "_fields") else items


def _as_fields(batch: Batch) -> Mapping[str, Any]:
    if isinstance(batch, tuple) and len(batch) in (2, 3):
        return dict(zip(("image", "label", "valid"), batch, strict=False))
    if not isinstance(batch, Mapping):
        raise BadType(
            "batch must be a dict with 'image' and 'label', or a tuple (image, label) or "
            f"(image, label, valid), but is {describe(batch)}."
        )
    if "label" not in batch:
        raise BadValue(f"the dict has no field 'label', only {list(batch)}. Rename the labels.")
    return batch


def _get_images(fields: Mapping[str, Any], pastes: bool) -> jax.Array:
    image, shape = get_pixels(fields), as_numbers("'label'", fields["label"]).shape
    if image.ndim == 0 or shape[:1] != image.shape[:1]:
        raise BadValue(
            f"expected a batch with one label for each image, but the images have shape "
            f"{image.shape} and the labels {shape}. {_AFTER_BATCH}"
        )
    if pastes and (problem := layout_problem(image.shape[1:])):
        raise BadValue(
            "expected images of shape (N, height, width, channels), but each row has shape "
            f"{image.shape[1:]}{problem}"
        )
    if stuck := [name for name in annotations(fields) if not (pastes and name == "mask")]:
        raise BadValue(
            f"cannot mix {stuck[0]!r}, which would no longer describe the image. Drop that field, "
            "or rename it to leave it as it is."
        )
    if image.dtype == bool and not pastes:
        raise BadType(
            "the images must hold integers or floats, but are bool. Apply to_float first."
        )
    return image


def _soft_labels(given: Any, count: int, num_classes: int, valid: Any) -> jax.Array:
    labels = as_numbers("'label'", given)
    if labels.shape == (count, num_classes):
        return jnp.asarray(labels, jnp.float32)
    if labels.shape not in ((count,), (count, 1)) or jnp.issubdtype(labels.dtype, jnp.floating):
        raise BadValue(
            f"'label' must be integers of shape ({count},), or one-hot or soft labels of shape "
            f"{(count, num_classes)}, but is {describe(labels)}. Check num_classes, or cast class "
            "numbers with astype(int)."
        )
    labels = labels.reshape(count)
    values, flags = known(labels), np.ones(count) if valid is None else known(valid)
    if values is not None and flags is not None:
        wrong = values[((values < 0) | (values >= num_classes)) & (flags != 0)]
        if wrong.size:
            raise BadValue(
                f"'label' holds {wrong[0]:g}, but {num_classes} classes run from 0 to "
                f"{num_classes - 1}. Check num_classes, or leave out unlabelled rows."
            )
    # A traced label cannot raise, and all zeros would pass for a label.
    classes = labels.astype(np.int32)
    outside = ((classes < 0) | (classes >= num_classes)) & (True if valid is None else valid)
    one_hot = jax.nn.one_hot(classes, num_classes, dtype=jnp.float32)
    return jnp.where(outside[:, None], jnp.nan, one_hot)


@functools.partial(jax.jit, static_argnames="mix")
def _mix_rows(
    mix: Callable[..., _Rows],
    key: jax.Array,
    rows: _Rows,
    valid: jax.Array | None,
    alpha: jax.Array,
) -> _Rows:
    def mixed(key: jax.Array, rows: _Rows, valid: jax.Array | None, alpha: jax.Array) -> _Rows:
        count = len(rows.image)
        shares = _draws.dirichlet(key, "mix share", alpha, (count, 2))[:, 0]
        shares = jnp.where(alpha > 0 if valid is None else (alpha > 0) & valid, shares, 1)
        others = jax.tree.map(functools.partial(_partners, valid=valid), rows)
        return jax.vmap(mix)(rows, others, shares, _draws.fractions(key, "mix place", (count, 2)))

    mesh = jax.typeof(rows.image).sharding.mesh
    if not mesh.explicit_axes:
        return mixed(key, rows, valid, alpha)
    # JAX refuses to roll an axis that is sharded explicitly.
    placed = jax.tree.map(
        lambda array: jax.NamedSharding(mesh, jax.typeof(array).sharding.spec), rows
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(mixed, out_sharding=placed)(key, rows, valid, alpha)


def _partners(array: jax.Array, valid: jax.Array | None) -> jax.Array:
    """The row before each, or if that is not valid, the last row that is.

    Only two rows pass between devices. A random permutation would send the whole batch to each.
    """
    before = jnp.roll(array, 1, 0)
    if valid is None:
        return before
    numbers = jnp.arange(len(valid))
    is_last = numbers == jnp.where(valid, numbers, 0).max(initial=0)
    is_last, follows_valid = (
        flags.reshape(-1, *[1] * (array.ndim - 1)) for flags in (is_last, jnp.roll(valid, 1))
    )
    last = jnp.where(is_last, array, 0).sum(0, keepdims=True).astype(array.dtype)
    return jnp.where(follows_valid, before, last)


def _mixup(own: _Rows, other: _Rows, share: jax.Array, _: jax.Array) -> _Rows:
    dtype = work_dtype(own.image)
    image = blend(own.image, other.image.astype(dtype), share.astype(dtype))
    return _Rows(image, blend(own.label, other.label, share), None)


def _cutmix(own: _Rows, other: _Rows, share: jax.Array, place: jax.Array) -> _Rows:
    sides = np.array(own.image.shape[:2], np.float32)
    extent = jnp.round(jnp.sqrt(jax.lax.stop_gradient(1 - share)) * sides)
    start = jnp.floor(place * sides) - jnp.floor(extent / 2)
    start, end = jnp.maximum(start, 0), jnp.minimum(start + extent, sides)
    kept = 1 - (end - start).prod() / sides.prod()
    image = paste(own.image, as_rows(other.image), start, end)
    mask = jax.tree.map(lambda a, b: paste(a, as_rows(b), start, end), own.mask, other.mask)
    return _Rows(image, blend(own.label, other.label, kept), mask)
