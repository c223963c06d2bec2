"""MixUp and CutMix, which take a batch."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata._image_fields import Kind, find, replaced
from jaxdata.augment import _check, _random
from jaxdata.augment._check import BadType, BadValue, describe
from jaxdata.augment._colour.filters import paste
from jaxdata.augment._op import field, get_pixels, layout_problem, op, refuse
from jaxdata.augment._pixels import as_rows, blend, work_dtype

# A dict or a tuple; an op returns the same kind.
Batch = Any
Fields = dict[str, jax.Array]

_AFTER_BATCH = "Put the map after batch()."
# Rows are mixed this far apart at most, since as many pass from each device to the next.
_FARTHEST = 31


@op
def mixup(key: jax.Array, batch: Batch, num_classes: int, alpha: ArrayLike = 0.2) -> Batch:
    """Blends each image and its label with those of another row, by a share of its own.

    The images keep their dtype, and the labels become float32 of shape (N, num_classes). Rows that
    are not `valid` are not mixed, and are never mixed in. Masks, boxes and keypoints are refused.

    Args:
        key: One JAX key, for the whole batch.
        batch: A dict with "image" (N, ...), "label" and perhaps "valid" (N,); or a tuple of those.
            Labels are class numbers (N,), or already one-hot or soft (N, num_classes).
        alpha: A row keeps a share drawn from Beta(alpha, alpha). 0 mixes nothing.

    >>> mixed = mixup(jax.random.key(0), {"image": jnp.eye(2), "label": jnp.array([0, 1])}, 2)
    >>> bool(jnp.allclose(mixed["image"], mixed["label"]))
    True
    """
    return _apply(key, batch, num_classes, alpha, pastes=False)


@op
def cutmix(key: jax.Array, batch: Batch, num_classes: int, alpha: ArrayLike = 1.0) -> Batch:
    """As `mixup`, but pastes into each image, and its masks, a window of its own from another row.

    The images are (N, H, W, C) or (N, H, W). The window's area is drawn from Beta(alpha, alpha).
    The labels' shares are those of the pixels really pasted, after it is clipped to the frame.

    >>> images = jnp.stack([jnp.zeros((8, 8)), jnp.ones((8, 8))])
    >>> images, labels = cutmix(jax.random.key(0), (images, jnp.array([0, 1])), 2)
    >>> images.mean((1, 2)).tolist() == labels[:, 1].tolist()
    True
    """
    return _apply(key, batch, num_classes, alpha, pastes=True)


@op
def smooth_labels(batch: Batch, num_classes: int, smoothing: ArrayLike = 0.1) -> Batch:
    """Moves a share of each label, from 0 to 1, evenly to all classes. It takes `mixup`'s batches.

    >>> smooth_labels({"label": jnp.array([1])}, 2, 0.5)["label"].tolist()
    [[0.25, 0.75]]
    """
    label, _ = _labels(_as_fields(batch), num_classes)
    share = _check.amount("smoothing", smoothing, within=_check.UNIT)
    return _with(batch, {"label": label * (1 - share) + share / label.shape[1]})


def _apply(key: jax.Array, batch: Batch, num_classes: int, alpha: Any, pastes: bool) -> Batch:
    fields = _as_fields(batch)
    image, (label, valid) = get_pixels(fields), _labels(fields, num_classes)
    if image.shape[:1] != label.shape[:1]:
        raise BadValue(
            f"{len(label)} labels do not fit images of shape {image.shape}. {_AFTER_BATCH}"
        )
    if pastes and (problem := layout_problem(image.shape[1:])):
        raise BadValue(f"each row must be an image, but has shape {image.shape[1:]}{problem}")
    if image.dtype == bool and not pastes:
        raise BadType("bool images cannot be blended. Apply to_float first.")
    rows = {"image": image, "label": label}
    for name, kind, value, _, stacked in find(fields, image.shape[1:3], lead=1):
        if stacked or not (kind is Kind.IMAGE or (pastes and kind is Kind.MASK)):
            raise BadValue(
                f"cannot mix {name!r}, which would no longer describe the image. Drop it, or "
                f"leave it as it is with augment.with_fields(fn, keep=[{name!r}])."
            )
        rows[name] = jnp.asarray(_check.numbers(repr(name), value))
        if (shape := rows[name].shape)[:3] != image.shape[:3]:
            raise BadValue(f"{name!r} must have shape {image.shape[:3]}, but has shape {shape}.")
    strength = _check.amount("alpha", alpha, within=_check.NOT_NEGATIVE)
    return _with(batch, _mix_rows(key, rows, valid, strength, pastes))


def _as_fields(batch: Batch) -> Mapping[str, Any]:
    if isinstance(batch, tuple) and len(batch) in (2, 3):
        return dict(zip(("image", "label", "valid"), batch, strict=False))
    if not isinstance(batch, Mapping):
        forms = "a dict with 'image' and 'label', or (image, label) or (image, label, valid)"
        raise BadType(f"batch must be {forms}, but is {describe(batch)}.")
    return batch


def _with(batch: Batch, changes: Fields) -> Batch:
    if isinstance(batch, Mapping):
        return replaced(batch, changes)
    items = tuple((dict(_as_fields(batch)) | changes).values())
    return type(batch)(*items) if hasattr(batch, "_fields") else items


def _labels(fields: Mapping[str, Any], num_classes: int) -> tuple[jax.Array, Any]:
    """The labels as float32 (N, num_classes), and any flags of the rows."""
    labels, valid = _check.numbers("'label'", field(fields, "label")), fields.get("valid")
    if not labels.shape:
        raise BadValue(f"expected a batch of labels, but got one. {_AFTER_BATCH}")
    count, classes = len(labels), _check.whole("num_classes", num_classes, 1)
    if valid is not None and (valid := _check.numbers("'valid'", valid) != 0).shape != (count,):
        raise BadValue(
            f"'valid' must have one flag for each of {count} rows, but is {valid.shape}."
        )
    if labels.shape == (count, classes):
        return jnp.asarray(labels, jnp.float32), valid
    if labels.shape not in ((count,), (count, 1)) or jnp.issubdtype(labels.dtype, jnp.floating):
        raise BadValue(
            f"'label' must be integers of shape ({count},), or one-hot or soft labels of shape "
            f"{(count, classes)}, but is {describe(labels)}. Check num_classes, or cast class "
            f"numbers with astype(int). {_AFTER_BATCH}"
        )
    labels = labels.reshape(count)
    if labels.dtype.itemsize < 4:  # It may not hold `num_classes`.
        labels = labels.astype(np.int32)
    outside = ((labels < 0) | (labels >= classes)) & (True if valid is None else valid)
    problem = f"'label' holds {{}}, but {classes} classes run from 0 to {classes - 1}"
    refuse(outside, labels, f"{problem}. Check num_classes, or leave out unlabelled rows.")
    # Under the user's own `jit` nothing can raise, and all zeros would pass for a label.
    one_hot = jax.nn.one_hot(labels.astype(np.int32), classes, dtype=jnp.float32)
    return jnp.where(outside[:, None], jnp.nan, one_hot), valid


@functools.partial(jax.jit, static_argnames="pastes")
def _mix_rows(key: jax.Array, rows: Fields, valid: Any, alpha: jax.Array, pastes: bool) -> Fields:
    def mixed(key: jax.Array, rows: Fields, valid: jax.Array | None, alpha: jax.Array) -> Fields:
        count = len(rows["image"])
        shares = _random.dirichlet(key, "mix share", alpha, (count, 2))[:, 0]
        shares = jnp.where(alpha > 0 if valid is None else (alpha > 0) & valid, shares, 1)
        places = _random.fractions(key, "mix place", (count, 2))
        return jax.vmap(_cutmix if pastes else _mixup)(rows, partners(rows, valid), shares, places)

    mesh = jax.typeof(rows["image"]).sharding.mesh
    if not mesh.explicit_axes:
        return mixed(key, rows, valid, alpha)
    # JAX refuses to roll an axis that is sharded explicitly.
    placed = {n: jax.NamedSharding(mesh, jax.typeof(rows[n]).sharding.spec) for n in rows}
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


def _mixup(own: Fields, other: Fields, share: jax.Array, _: jax.Array) -> Fields:
    def blended(own: jax.Array, other: jax.Array) -> jax.Array:
        return blend(own, other.astype(work_dtype(own)), share.astype(work_dtype(own)))

    return jax.tree.map(blended, own, other)


def _cutmix(own: Fields, other: Fields, share: jax.Array, place: jax.Array) -> Fields:
    sides = np.array(own["image"].shape[:2], np.float32)
    extent = jnp.round(jnp.sqrt(jax.lax.stop_gradient(1 - share)) * sides)
    start = jnp.floor(place * sides) - jnp.floor(extent / 2)
    start, end = jnp.maximum(start, 0), jnp.minimum(start + extent, sides)
    kept = 1 - (end - start).prod() / sides.prod()
    pasted = {n: paste(own[n], as_rows(other[n]), start, end) for n in own if n != "label"}
    return pasted | {"label": blend(own["label"], other["label"], kept)}
