"""From a batch of `tf.Example`s to columns, and then from images' bytes to their pixels."""

import math
import zlib
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.images import decode_column
from jaxdata._adapters.transformed import Transform
from jaxdata._elements.columns import Column, Columns, Ragged, objects, rows_of, stack_rows
from jaxdata._elements.trees import Tree
from jaxdata._sources.formats.example import Examples
from jaxdata._sources.tfds import features
from jaxdata._sources.tfds.features import Leaf, Shape
from jaxdata.io._decoder import Decoder


def parse(leaves: Tree, records: list[bytes]) -> Columns:
    """The column of each leaf, with images as bytes. What does not fit raises ValueError."""
    examples = Examples(records)
    return jax.tree.map(lambda leaf: _in_field(_column, leaf.undecoded(), examples), leaves)


def has_images(leaves: Tree) -> bool:
    return any(leaf.encoding == "image" for leaf in jax.tree.leaves(leaves))


class DecodeImageFeatures(Transform):
    """Decodes the images among the columns of `leaves`."""

    advice = "decode=False gives the image's bytes."

    def __init__(self, leaves: Tree) -> None:
        self._leaves = leaves

    def __call__(self, rows: Columns) -> Columns:
        return jax.tree.map(lambda *pair: _in_field(_decoded, *pair), self._among(rows), rows)

    def spec(self, element: Tree) -> Tree:
        return jax.tree.map(Leaf.spec, self._among(element))

    def inputs(self, field: str) -> Collection[str]:
        return [field] if has_images(features.only(self._leaves, field) or self._leaves) else []

    def fingerprint(self) -> Any:
        return self._leaves

    def _among(self, tree: Tree) -> Tree:
        """The leaves of the fields that `only` has left in `tree`."""
        return {key: self._leaves[key] for key in tree} if isinstance(tree, dict) else self._leaves


def _in_field(make: Callable[[Leaf, Any], Column], leaf: Leaf, given: Any) -> Column:
    try:
        return make(leaf, given)
    except ValueError as error:
        raise ValueError(f"in field {leaf.key!r}, {error}") from None


def _decoded(leaf: Leaf, column: Column) -> Column:
    def sequence(files: Any, ragged_axes: int) -> np.ndarray:
        if ragged_axes:
            return objects([sequence(inner, ragged_axes - 1) for inner in files])
        if not files.size:
            return np.zeros([*files.shape, *(size or 0 for size in leaf.shape)], leaf.dtype)
        if isinstance(images := _pixels(leaf, files.ravel()), Ragged):
            return images.rows.reshape(files.shape)
        return images.reshape(files.shape + images.shape[1:])

    if leaf.encoding != "image":
        return column
    if not leaf.lengths:
        return _pixels(leaf, column)
    if None not in leaf.lengths + leaf.shape:
        return sequence(column, 0)
    return _stacked([sequence(row, leaf.ragged_axes) for row in rows_of(column)])


def _pixels(leaf: Leaf, files: Any) -> Column:
    if leaf.dtype != np.float32:
        decoder = Decoder.as_stored(leaf.shape, leaf.dtype)._replace(upright=leaf.upright)
        return decode_column(decoder, files.tolist())
    # The four bytes of a float are stored as the channels of an RGBA pixel.
    packed = decode_column(Decoder.as_stored((*leaf.shape[:2], 4)), files.tolist())
    return stack_rows([image.view(np.float32) for image in rows_of(packed)])


def _stacked(rows: list[np.ndarray]) -> Column:
    """Rows that are ragged within are object arrays, and cannot be stacked with the others."""
    return Ragged(objects(rows)) if len({row.dtype for row in rows}) > 1 else stack_rows(rows)


def _column(leaf: Leaf, examples: Examples) -> Column:
    nested = len(leaf.lengths) > 1  # Nested sequences are stored as one, with their lengths.
    outer, key = (None,) if nested else leaf.lengths, leaf.key

    def stored(key: str, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        flat, counts = examples.values(f"{key}/ragged_flat_values" if nested else key)
        kind = "O" if dtype.hasobject else "i" if dtype.kind in "biu" else "f"
        if flat.size and flat.dtype.kind != kind:
            raise ValueError(f"it holds {flat.dtype} values, not {dtype}")
        return flat.astype(dtype, copy=False), counts  # It wraps, which undoes how uint64 is kept.

    if leaf.encoding == "none":
        (flat, counts), shape = stored(key, leaf.dtype), outer + leaf.shape
        sizes = [size for size in shape if size is not None]
        if len(sizes) == len(shape) and (counts == math.prod(sizes)).all():
            return flat.reshape(len(counts), *sizes)
        rows = [
            _absent(leaf, shape) if leaf.optional and not row.size else _reshape(row, shape)
            for row in _split(flat, counts)
        ]
    else:
        shapes = None
        if leaf.shape.count(None) > 1:
            shapes, key = stored(f"{key}/shape", np.dtype(np.int64))[0], f"{key}/value"
        strings, counts = stored(key, np.dtype(object))
        rows = [_row(leaf, outer, own) for own in _split(_tensors(leaf, strings, shapes), counts)]
    for axis in range(len(leaf.lengths) - 1, 0, -1):
        level = _split(*examples.values(f"{key}/ragged_row_lengths_{axis - 1}"))
        rows = [_nest(leaf, axis, *pair) for pair in zip(rows, level, strict=True)]
    return _stacked(rows)


def _split(flat: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    stops = np.cumsum(counts).tolist()
    return [flat[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def _reshape(flat: np.ndarray, shape: Shape) -> np.ndarray:
    unknown = -1 if flat.size else 0
    try:
        return flat.reshape([unknown if size is None else size for size in shape])
    except ValueError:
        raise ValueError(f"its {flat.size} values do not make the shape {shape}") from None


def _absent(leaf: Leaf, shape: Shape) -> np.ndarray:
    """What `tfds.load` gives for an optional field that has no value."""
    limits = np.iinfo if leaf.dtype.kind in "iu" else jax.dtypes.finfo
    value = b"" if leaf.dtype.hasobject else leaf.dtype.kind != "b" and limits(leaf.dtype).min
    return np.full([size or 0 for size in shape], value, leaf.dtype)


def _tensors(leaf: Leaf, strings: Any, stored_shapes: np.ndarray | None) -> np.ndarray:
    """An object array of the tensors, each of which is stored as one string."""
    shapes = [leaf.shape] * len(strings)
    if stored_shapes is not None:
        shapes = list(map(tuple, stored_shapes.reshape(len(strings), len(leaf.shape)).tolist()))
    try:
        raw = map(zlib.decompress, strings) if leaf.encoding == "zlib" else strings
        flat = [np.frombuffer(data, leaf.dtype).copy() for data in raw]
    except zlib.error as error:
        raise ValueError(f"it cannot be decompressed ({error})") from None
    return objects(list(map(_reshape, flat, shapes)))


def _row(leaf: Leaf, outer: Shape, tensors: np.ndarray) -> np.ndarray:
    expected = outer[0] if outer else 1
    if not len(tensors) and (leaf.optional or not expected):
        return _absent(leaf, outer + leaf.shape)
    if expected not in (None, len(tensors)):
        raise ValueError(f"it holds {len(tensors)} values, not {expected}")
    if not outer:
        return tensors[0]
    return np.stack(list(tensors)) if len({each.shape for each in tensors}) == 1 else tensors


def _nest(leaf: Leaf, axis: int, items: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Rebuilds one level of an example's nested sequences."""
    if sizes.sum() != len(items):
        raise ValueError(f"its row lengths add up to {sizes.sum()}, not {len(items)}")
    if axis > leaf.ragged_axes:
        return items.reshape(len(sizes), leaf.lengths[axis] or 0, *items.shape[1:])
    return objects(_split(items, sizes))
