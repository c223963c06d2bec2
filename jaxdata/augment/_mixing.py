"""MixUp and CutMix, which take a batch."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata import _image_fields
from jaxdata._image_fields import Kind
from jaxdata.augment import _random
from jaxdata.augment._arguments import NOT_NEGATIVE, UNIT, amount, as_numbers, whole_number
from jaxdata.augment._colour.erase import paste
from jaxdata.augment._image import get_pixels, layout_problem
from jaxdata.augment._op import BadType, BadValue, describe, op, refuse
from jaxdata.augment._pixels import as_rows, blend, work_dtype

# A dict or a tuple; an op returns the same kind.
Batch = Any
_AFTER_BATCH = "Put the map after batch()."
# Rows are mixed this far apart at most, since as many pass from each device to the next.
_FARTHEST = 31


class _Rows(NamedTuple):
    image: jax.Array
    label: jax.Array
    others: dict[str, jax.Array]
    """The further fields that are mixed as the image is."""


@op
def mixup(key: jax.Array, batch: Batch, num_classes: int, alpha: ArrayLike = 0.2) -> Batch:
    """Blends each image and its label with those of another row, by a share of its own.

    The images keep their dtype, and the labels become float32 of shape (N, num_classes). Rows that
    are not `valid` are not mixed, and are never mixed in. Masks, boxes and keypoints are refused.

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
    """Pastes into each image a window of its own from another row, and mixes the labels.

    The labels' shares are those of the pixels really pasted, after the window is clipped to the
    frame. Masks of the whole image are pasted too. Otherwise as `mixup`.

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


@op
def smooth_labels(batch: Batch, num_classes: int, smoothing: ArrayLike = 0.1) -> Batch:
    """Moves a share of each label evenly to all classes. Before or after `mixup`, it is the same.

    Args:
        batch: As in `mixup`. The labels become float32 of shape (N, num_classes).
        num_classes: The width of the new labels.
        smoothing: The share, from 0 to 1.

    >>> smooth_labels({"label": jnp.array([1])}, 2, 0.5)["label"].tolist()
    [[0.25, 0.75]]
    """
    fields, classes = _as_fields(batch), whole_number("num_classes", num_classes, 1)
    if not (shape := as_numbers("'label'", fields["label"]).shape):
        raise BadValue(f"expected a batch of labels, but got one. {_AFTER_BATCH}")
    valid = jnp.asarray(fields["valid"]) != 0 if "valid" in fields else None
    label, share = (
        _soft_labels(fields["label"], shape[0], classes, valid),
        amount("smoothing", smoothing, within=UNIT),
    )
    return _with(batch, {"label": label * (1 - share) + share / classes})


def _apply(
    mix: Callable[..., _Rows], key: jax.Array, batch: Batch, num_classes: int, alpha: ArrayLike
) -> Batch:
    _random.check_key(key)
    fields = _as_fields(batch)
    image, valid = _get_images(fields, pastes=mix is _cutmix), fields.get("valid")
    others = _get_others(fields, image, pastes=mix is _cutmix)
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
    strength = amount("alpha", alpha, within=NOT_NEGATIVE)
    rows = _mix_rows(mix, key, _Rows(image, label, others), valid, strength)
    return _with(batch, {"image": rows.image, "label": rows.label, **rows.others})


def _with(batch: Batch, changes: dict[str, jax.Array]) -> Batch:
    if isinstance(batch, Mapping):
        return _image_fields.replaced(batch, changes)
    items = tuple((dict(_as_fields(batch)) | changes).values())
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
    if image.dtype == bool and not pastes:
        raise BadType(
            "the images must hold integers or floats, but are bool. Apply to_float first."
        )
    return image


def _get_others(fields: Mapping[str, Any], image: jax.Array, pastes: bool) -> dict[str, jax.Array]:
    others = {}
    for field in _image_fields.find(fields, image.shape[1:3], lead=1):
        mixes = field.kind is Kind.IMAGE or (pastes and field.kind is Kind.MASK)
        if field.stacked or not mixes:
            raise BadValue(
                f"cannot mix {field.name!r}, which would no longer describe the image. Drop it, or "
                f"leave it as it is with augment.with_fields(fn, keep=[{field.name!r}])."
            )
        array = others[field.name] = jnp.asarray(as_numbers(repr(field.name), field.value))
        if array.shape[:3] != image.shape[:3]:
            raise BadValue(
                f"{field.name!r} must have shape {image.shape[:3]}, but has shape {array.shape}."
            )
    return others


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
    if labels.dtype.itemsize < 4:  # It may not hold `num_classes`.
        labels = labels.astype(np.int32)
    outside = ((labels < 0) | (labels >= num_classes)) & (True if valid is None else valid)
    refuse(
        outside,
        labels,
        f"'label' holds {{}}, but {num_classes} classes run from 0 to {num_classes - 1}. Check "
        "num_classes, or leave out unlabelled rows.",
    )
    # Under the user's own `jit` nothing can raise, and all zeros would pass for a label.
    one_hot = jax.nn.one_hot(labels.astype(np.int32), num_classes, dtype=jnp.float32)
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
        shares = _random.dirichlet(key, "mix share", alpha, (count, 2))[:, 0]
        shares = jnp.where(alpha > 0 if valid is None else (alpha > 0) & valid, shares, 1)
        places = _random.fractions(key, "mix place", (count, 2))
        return jax.vmap(mix)(rows, partners(rows, valid), shares, places)

    mesh = jax.typeof(rows.image).sharding.mesh
    if not mesh.explicit_axes:
        return mixed(key, rows, valid, alpha)
    # JAX refuses to roll an axis that is sharded explicitly.
    placed = jax.tree.map(
        lambda array: jax.NamedSharding(mesh, jax.typeof(array).sharding.spec), rows
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(mixed, out_sharding=placed)(key, rows, valid, alpha)


def partners(rows: Any, valid: jax.Array | None) -> Any:
    """For each row, the valid one some way before it. The first rows take the last.

    Neighbours may be copies of one example, and a random permutation would send the whole batch to
    each device. A distance that shares no factor with the count also parts copies that alternate.
    """
    count = len(jax.tree.leaves(rows)[0])
    nearer = range(min(count // 2, _FARTHEST), 0, -1)
    distance = next((each for each in nearer if math.gcd(each, count) == 1), 1)
    if valid is None:
        return jax.tree.map(lambda array: jnp.roll(array, distance, 0), rows)
    real = jnp.maximum(valid.sum(), 1)
    ranks = (jnp.arange(distance) - jnp.where(real > distance, distance, real // 2)) % real
    last = (jnp.cumsum(valid)[None] <= ranks[:, None]).sum(1)

    def earlier(array: jax.Array) -> jax.Array:
        spares = jnp.take(array, last, 0, mode="clip")[np.arange(count) % distance]
        usable = jnp.roll(valid, distance).reshape(-1, *[1] * (array.ndim - 1))
        return jnp.where(usable, jnp.roll(array, distance, 0), spares)

    return jax.tree.map(earlier, rows)


def _mixup(own: _Rows, other: _Rows, share: jax.Array, _: jax.Array) -> _Rows:
    def blended(own: jax.Array, other: jax.Array) -> jax.Array:
        return blend(own, other.astype(work_dtype(own)), share.astype(work_dtype(own)))

    return jax.tree.map(blended, own, other)


def _cutmix(own: _Rows, other: _Rows, share: jax.Array, place: jax.Array) -> _Rows:
    sides = np.array(own.image.shape[:2], np.float32)
    extent = jnp.round(jnp.sqrt(jax.lax.stop_gradient(1 - share)) * sides)
    start = jnp.floor(place * sides) - jnp.floor(extent / 2)
    start, end = jnp.maximum(start, 0), jnp.minimum(start + extent, sides)
    kept = 1 - (end - start).prod() / sides.prod()
    image = paste(own.image, as_rows(other.image), start, end)
    others = jax.tree.map(lambda a, b: paste(a, as_rows(b), start, end), own.others, other.others)
    return _Rows(image, blend(own.label, other.label, kept), others)
