"""Mosaic and copy-paste: ops of a batch that put the objects of several rows on one image."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata import _image_fields
from jaxdata._image_fields import Kind, shape_of
from jaxdata.augment import _check, _random
from jaxdata.augment._backends import fastest, settled
from jaxdata.augment._combinators import is_numeric
from jaxdata.augment._exact import divide
from jaxdata.augment._geometry.annotations import Points, move
from jaxdata.augment._geometry.boxes import boxes_of, flagged
from jaxdata.augment._mixing import Batch, Fields, partners
from jaxdata.augment._op import get_pixels, op
from jaxdata.augment._pixels import as_rows, channel_count, take


@op
def mosaic(
    key: jax.Array, batch: Batch, p: ArrayLike = 1.0, centre: _check.Numbers = (0.25, 0.75)
) -> Batch:
    """Joins each image with three others at a random point, and keeps the frame around that.

    The others are rows of the same batch, so nothing more is decoded. No object is dropped for want
    of room: each field with a row for each of N objects gets 4 N. Rows that are not `valid` are
    never mixed in.

    Args:
        batch: A dict with "image" (B, H, W, C) and "boxes" (B, N, 4), and any other annotations.
        p: The chance for each row. The others keep their image.
        centre: The range of the point where the four meet, in fractions of each side.

    >>> batch = {"image": jnp.zeros((4, 8, 8, 3)), "boxes": jnp.zeros((4, 5, 4))}
    >>> mosaic(jax.random.key(0), batch)["boxes"].shape
    (4, 20, 4)
    """
    ends = _check.span("centre", centre, get_pixels(batch), _check.UNIT)

    def joined(
        key: jax.Array, real: jax.Array, pixels: Fields, picks: Any, *rows: Fields
    ) -> Fields:
        frame = np.array(rows[0]["image"].shape[:2])
        point = _random.between(_random.fractions(key, "mosaic", (2,)), *ends) * frame
        point = jnp.where(real & _random.chance(key, "mosaic", p), point, frame)
        point = jnp.round(point).astype(jnp.int32)
        parts = [_quarter(row, point, *divmod(n, 2)) for n, row in enumerate(rows)]
        listed = [name for name in parts[0] if name not in pixels]
        made = {name: jnp.concatenate([part[name] for part in parts]) for name in listed}
        return made | {n: _tiled(point, [row[n] for row in rows], pixels[n], picks) for n in pixels}

    return _collage(key, batch, 4, joined)


@op
def copy_paste(key: jax.Array, batch: Batch, p: ArrayLike = 0.5) -> Batch:
    """Pastes onto each image some objects of another row, where they are (Ghiasi et al., 2021).

    The batch is as in `mosaic`, with "masks" (B, N, H, W), and `p` is the chance for each object.
    What they cover leaves the image's own masks, boxes and keypoints, and an object that is wholly
    covered is cleared. Each field with a row for each of N objects gets 2 N. Crowds are not pasted,
    nor is an object whose mask is empty.

    >>> batch = {"image": jnp.zeros((2, 8, 8, 3)), "boxes": jnp.zeros((2, 5, 4))}
    >>> copy_paste(jax.random.key(0), batch | {"masks": jnp.ones((2, 5, 8, 8))})["masks"].shape
    (2, 10, 8, 8)
    """
    chance, shape = _check.amount("p", p, within=_check.UNIT), boxes_of(batch, 3)[1].shape
    if shape_of(batch.get("masks")) != (wanted := (*shape, *get_pixels(batch).shape[1:3])):
        raise _check.BadValue(f"expected 'masks' of shape {wanted}, with one for each box.")

    def pasted(key: Any, real: Any, pixels: Fields, _: Any, own: Fields, other: Fields) -> Fields:
        chosen = real & other["boxes_valid"] & (_random.fractions(key, "paste", shape[1:]) < chance)
        chosen &= other.get("is_crowd", other.get("iscrowd", 0)) == 0
        chosen &= (other["masks"] != 0).any((1, 2))
        masks = jnp.where(chosen[:, None, None], other["masks"], jnp.zeros((), own["masks"].dtype))
        cover = (masks != 0).any(0)
        own, other = own | _covered(own, cover), other | {"masks": masks}
        for name in (name for name in other if name.endswith("_valid")):
            other[name] = (other[name] != 0) & jnp.expand_dims(chosen, range(1, other[name].ndim))
        made = {name: jnp.concatenate([own[name], other[name]]) for name in own}
        covers = {name: jnp.expand_dims(cover, range(2, own[name].ndim)) for name in pixels}
        return made | {name: jnp.where(covers[name], other[name], own[name]) for name in pixels}

    return _collage(key, batch, 2, pasted)


def _collage(key: jax.Array, batch: Batch, count: int, make: Callable[..., Fields]) -> Batch:
    """Calls `make` with the batch's fields of whole pixels, and `count` rows and their numbers."""
    (boxes, valid), image = boxes_of(batch, 3), get_pixels(batch)
    found = _image_fields.find(batch, image.shape[1:3], lead=1)
    pixels = [x.name for x in found if x.kind in (Kind.IMAGE, Kind.MASK) and not x.stacked]
    pixels.append("image")
    whole = {name for name, kind in _image_fields.DECLARED.get().kinds if kind is Kind.KEEP}
    whole |= {"image_size", "label", "captions"}
    flags = {f"{x.name}_valid": valid for x in found if x.kind in (Kind.BOXES, Kind.KEYPOINTS)}
    given = flagged(flags | {**batch, "boxes": boxes}, valid)
    listed = [each.name for each in found] + ["image"]
    for name, value, _ in _image_fields.entries(given, "", dict.fromkeys(whole, Kind.KEEP)):
        shape = shape_of(value)
        if shape[:2] == valid.shape or (shape[1:] and _image_fields.OF_OBJECTS.fullmatch(name)):
            listed.append(name)
    for name in listed:
        value = given.get(name)
        if not (is_numeric(value) and (name in pixels or shape_of(value)[:2] == valid.shape)):
            raise _check.BadValue(
                f"{name!r} must be numbers with a row for each box, and lie beside 'boxes'. If it "
                f"is of the whole image, leave it with augment.with_fields(fn, keep=[{name!r}])."
            )
    fields = {name: jnp.asarray(given[name]) for name in listed}
    real = None if "valid" not in batch else jnp.asarray(batch["valid"]) != 0
    rows, picks = [fields], [jnp.arange(len(image))]
    while len(rows) < count:
        rows.append(partners(rows[-1], real))
        picks.append(partners(picks[-1], real))
    real = jnp.ones(len(image), bool) if real is None else real
    each = jax.vmap(lambda key, real, *rest: make(key, real, {n: fields[n] for n in pixels}, *rest))
    made = each(jax.random.split(key, len(image)), real, picks, *rows)
    return flagged(_image_fields.replaced(batch, made), made["boxes_valid"])


def _tiled(point: jax.Array, four: list[jax.Array], batch: jax.Array, picks: Any) -> jax.Array:
    """The frame around the `point` where `four` images meet. They are the `picks` of `batch`."""
    (height, length), step = as_rows(four[0]).shape, channel_count(four[0])

    def join(point: jax.Array, four: list[jax.Array], *_: Any) -> jax.Array:
        y = jnp.arange(height)
        parts = [take(as_rows(each), (y - point[0]) % height, 0) for each in four]
        sides = [settled(jnp.where((y < point[0])[:, None], *parts[i::2])) for i in range(2)]
        both = settled(jnp.hstack(sides))
        return jax.lax.dynamic_slice_in_dim(both, length - point[1] * step, length, 1)

    def in_place(point: jax.Array, _: Any, batch: jax.Array, picks: Any) -> jax.Array:
        # A CPU would take three times as long if it copied the batch for each quarter.
        return join(point, [batch.reshape(-1, height, length)[pick] for pick in picks])

    joined = fastest(point, four, batch, picks, single=in_place, cpu=None, default=join)
    return joined.reshape(four[0].shape)


def _quarter(row: Fields, point: jax.Array, below: int, after: int) -> Fields:
    """The row with one corner moved to `point`, and 0 where it does not reach."""
    height, width = row["image"].shape[:2]
    shift = point - np.array([height * (1 - below), width * (1 - after)])

    def moved(pixels: jax.Array, _: Any) -> jax.Array:
        rows, length = as_rows(pixels), width * channel_count(pixels)
        edges = (height * below, height * (1 - below)), (length * after, length * (1 - after))
        start = height - point[0], length - point[1] * channel_count(pixels)
        return jax.lax.dynamic_slice(jnp.pad(rows, edges), start, rows.shape).reshape(pixels.shape)

    def points(y: jax.Array, x: jax.Array) -> Points:
        down, across = divide(shift, jnp.array([height, width], y.dtype))
        return y + down, x + across

    return move(row, row["image"], moved, points, moved=row["image"])


def _covered(row: Fields, cover: jax.Array) -> Fields:
    """The annotations that change when the pixels in `cover` are pasted over."""
    masks = jnp.where(cover[None], jnp.zeros((), row["masks"].dtype), row["masks"])
    before, after = ((each != 0).sum((1, 2)) for each in (row["masks"], masks))
    firsts, lasts = [], []
    for axis, length in zip((2, 1), cover.shape, strict=True):
        used = (masks != 0).any(axis)
        firsts.append(jnp.argmax(used, 1) * (1 / length))
        lasts.append((length - jnp.argmax(used[:, ::-1], 1)) * (1 / length))
    touched = after < before
    changes = {
        "masks": masks,
        "boxes": jnp.where(touched[:, None], jnp.stack(firsts + lasts, 1), row["boxes"]),
        "boxes_valid": row["boxes_valid"] & ~(touched & (after == 0)),
    }
    if "boxes_share" in row:
        left = jnp.where(touched, after / jnp.maximum(before, 1), 1)
        changes["boxes_share"] = row["boxes_share"] * left
    if "keypoints" in row:
        y, x = (row["keypoints"][..., i] * length for i, length in enumerate(cover.shape))
        hidden = cover.at[y.astype(jnp.int32), x.astype(jnp.int32)].get(mode="clip")
        for name in row.keys() & {"keypoints_valid", "keypoints_seen"}:
            changes[name] = jnp.where(hidden, jnp.zeros_like(row[name]), row[name])
    return changes
