"""Turns the lists of a batch of `tf.Example`s into the column of one field."""

import dataclasses
import math
import zlib

import jax
import numpy as np

from jaxdata._adapters.images import decode_column
from jaxdata._elements.columns import Column, Ragged, objects, stack_rows
from jaxdata._sources.formats.example import Examples, Values
from jaxdata._sources.tfds.features import Leaf, Shape
from jaxdata.io._decoder import Decoder


def decode(leaf: Leaf, examples: Examples) -> Column:
    """The column of `leaf`. Values that do not fit its description raise ValueError."""
    if leaf.encoding == "none":
        rows = _plain(leaf, _stored(leaf, examples, leaf.key, leaf.dtype))
    else:
        rows = _encoded(leaf, examples)
    if len(leaf.lengths) > 1:
        key = f"{leaf.key}/value" if _has_stored_shape(leaf) else leaf.key
        levels = [
            _split(examples.values(f"{key}/ragged_row_lengths_{level}"))
            for level in range(len(leaf.lengths) - 1)
        ]
        rows = [_nest(leaf, items, sizes) for items, *sizes in zip(rows, *levels, strict=True)]
    if isinstance(rows, np.ndarray):
        return rows
    if len({row.dtype for row in rows}) > 1:
        return Ragged(objects(rows))
    return stack_rows(rows)


def _has_stored_shape(leaf: Leaf) -> bool:
    return leaf.encoding in ("bytes", "zlib") and leaf.shape.count(None) > 1


def _stored(leaf: Leaf, examples: Examples, key: str, dtype: np.dtype) -> Values:
    """The values under `key`, cast to `dtype`."""
    flat, counts = examples.values(f"{key}/ragged_flat_values" if len(leaf.lengths) > 1 else key)
    kind = "O" if dtype.hasobject else "i" if dtype.kind in "biu" else "f"
    if flat.size and flat.dtype.kind != kind:
        raise ValueError(f"it holds {flat.dtype} values, not {dtype}")
    # The cast wraps, which undoes how uint64 is stored.
    return Values(flat.astype(dtype, copy=False), counts)


def _split(values: Values) -> list[np.ndarray]:
    stops = np.cumsum(values.counts).tolist()
    return [values.flat[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def _outer_shape(leaf: Leaf) -> Shape:
    """The axes before an item's own. Nested sequences are stored as one."""
    return (None,) if len(leaf.lengths) > 1 else leaf.lengths


def _plain(leaf: Leaf, values: Values) -> np.ndarray | list[np.ndarray]:
    shape = _outer_shape(leaf) + leaf.shape
    sizes = [size for size in shape if size is not None]
    if len(sizes) == len(shape) and (values.counts == math.prod(sizes)).all():
        return values.flat.reshape(len(values.counts), *sizes)
    return [
        _absent(leaf, shape) if leaf.optional and not row.size else _reshape(row, shape)
        for row in _split(values)
    ]


def _reshape(flat: np.ndarray, shape: Shape) -> np.ndarray:
    unknown = -1 if flat.size else 0
    try:
        return flat.reshape([unknown if size is None else size for size in shape])
    except ValueError:
        raise ValueError(f"its {flat.size} values do not make the shape {shape}") from None


def _absent(leaf: Leaf, shape: Shape) -> np.ndarray:
    """What `tfds.load` gives for an optional field that has no value."""
    filled = np.zeros([size or 0 for size in shape], leaf.dtype)
    if leaf.dtype.hasobject:
        filled.fill(b"")
    elif leaf.dtype.kind != "b":
        limits = np.iinfo if leaf.dtype.kind in "iu" else jax.dtypes.finfo
        filled.fill(limits(leaf.dtype).min)
    return filled


def _encoded(leaf: Leaf, examples: Examples) -> np.ndarray | list[np.ndarray]:
    """Fields in which each item is one string."""
    key = f"{leaf.key}/value" if _has_stored_shape(leaf) else leaf.key
    strings, counts = _stored(leaf, examples, key, np.dtype(object))
    outer = _outer_shape(leaf)
    expected = outer[0] if outer else 1
    if expected is not None:
        wrong = counts[(counts != expected) & ~(leaf.optional & (counts == 0))]
        if wrong.size:
            raise ValueError(f"it holds {wrong[0]} values, not {expected}")
    if leaf.encoding == "image":
        items = _images(leaf, strings.tolist())
    else:
        items = _tensors(leaf, strings.tolist(), examples)
    if not outer and len(items) == len(counts):
        return items
    rows = []
    for stop, count in zip(np.cumsum(counts).tolist(), counts.tolist(), strict=True):
        if count:
            rows.append(_sequence(items[stop - count : stop]) if outer else items[stop - 1])
        else:
            rows.append(_absent(leaf, outer + leaf.shape))
    return rows


def _images(leaf: Leaf, files: list[bytes]) -> np.ndarray | list[np.ndarray]:
    height, width, _ = leaf.shape
    if leaf.dtype == np.float32:  # Its four bytes are stored as the channels of an RGBA pixel.
        packed = dataclasses.replace(leaf, shape=(height, width, 4), dtype=np.dtype(np.uint8))
        found = _images(packed, files)
        if isinstance(found, np.ndarray):
            return found.view(np.float32)
        return [image.view(np.float32) for image in found]
    found = decode_column(Decoder.as_stored(leaf.shape, leaf.dtype), files)
    return list(found.rows) if isinstance(found, Ragged) else found


def _tensors(leaf: Leaf, strings: list[bytes], examples: Examples) -> list[np.ndarray]:
    shapes = [leaf.shape] * len(strings)
    if _has_stored_shape(leaf):
        sizes = _stored(leaf, examples, f"{leaf.key}/shape", np.dtype(np.int64)).flat
        shapes = list(map(tuple, sizes.reshape(len(strings), len(leaf.shape)).tolist()))
    try:
        raw = list(map(zlib.decompress, strings)) if leaf.encoding == "zlib" else strings
    except zlib.error as error:
        raise ValueError(f"it cannot be decompressed ({error})") from None
    return [
        _reshape(np.frombuffer(data, leaf.dtype).copy(), shape)
        for data, shape in zip(raw, shapes, strict=True)
    ]


def _sequence(items: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """One array of the items, or an object array of them where their shapes differ."""
    if isinstance(items, np.ndarray):
        return items
    return np.stack(items) if len({item.shape for item in items}) == 1 else objects(items)


def _nest(leaf: Leaf, items: np.ndarray, levels: list[np.ndarray]) -> np.ndarray:
    """Rebuilds one example's nested sequences, from the innermost outwards."""
    for axis in range(len(levels), 0, -1):
        sizes = levels[axis - 1]
        if sizes.sum() != len(items):
            raise ValueError(f"its row lengths add up to {sizes.sum()}, not {len(items)}")
        if axis > leaf.ragged_axes:
            items = items.reshape(len(sizes), leaf.lengths[axis] or 0, *items.shape[1:])
        else:
            items = objects(_split(Values(items, sizes)))
    return items
