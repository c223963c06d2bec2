"""From a batch of `tf.Example`s to columns, and then from images' bytes to their pixels."""

import contextlib
import math
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.images import decode_column
from jaxdata._adapters.transformed import Transform
from jaxdata._elements.columns import Column, Columns, Ragged, objects, rows_of, stack_rows
from jaxdata._elements.trees import Tree
from jaxdata._sources.formats.example import Examples, Values
from jaxdata._sources.tfds import features
from jaxdata._sources.tfds.features import Leaf, Shape
from jaxdata.io._decoder import Decoder


def parse(leaves: Tree, records: list[bytes]) -> Columns:
    """The column of each leaf, with images as bytes. What does not fit raises ValueError."""
    examples = Examples(records)

    def column(leaf: Leaf) -> Column:
        with _in_field(leaf):
            return _column(leaf.undecoded(), examples)

    return jax.tree.map(column, leaves)


class DecodeImageFeatures(Transform):
    """Decodes the images among the columns that `parse` gave for `leaves`."""

    advice = "decode=False gives the image's bytes."

    def __init__(self, leaves: Tree) -> None:
        self._leaves = leaves

    def __call__(self, rows: Columns) -> Columns:
        def decode(leaf: Leaf, column: Column) -> Column:
            with _in_field(leaf):
                return _decode(leaf, column) if leaf.encoding == "image" else column

        return jax.tree.map(decode, self._among(rows), rows)

    def spec(self, element: Tree) -> Tree:
        return jax.tree.map(Leaf.spec, self._among(element))

    def inputs(self, field: str) -> Collection[str]:
        leaves = jax.tree.leaves(features.only(self._leaves, field) or self._leaves)
        return [field] if any(leaf.encoding == "image" for leaf in leaves) else []

    def fingerprint(self) -> Any:
        return self._leaves

    def _among(self, tree: Tree) -> Tree:
        """The leaves of the fields that `only` has left in `tree`."""
        return {key: self._leaves[key] for key in tree} if isinstance(tree, dict) else self._leaves


@contextlib.contextmanager
def _in_field(leaf: Leaf) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in field {leaf.key!r}, {error}") from None


def _decode(leaf: Leaf, column: Column) -> Column:
    if not leaf.lengths:
        return _pixels(leaf, column)
    if None not in leaf.lengths + leaf.shape:
        return _decode_sequence(leaf, column, 0)
    return _stacked([_decode_sequence(leaf, row, leaf.ragged_axes) for row in rows_of(column)])


def _decode_sequence(leaf: Leaf, files: Any, ragged_axes: int) -> np.ndarray:
    """An array of files as an array of images, or an object array of those whose shapes differ."""
    if ragged_axes:
        return objects([_decode_sequence(leaf, inner, ragged_axes - 1) for inner in files])
    if not files.size:
        return np.zeros([*files.shape, *(size or 0 for size in leaf.shape)], leaf.dtype)
    images = _pixels(leaf, files.ravel())
    if isinstance(images, Ragged):
        return images.rows.reshape(files.shape)
    return images.reshape(files.shape + images.shape[1:])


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
    key = f"{leaf.key}/value" if _has_stored_shape(leaf) else leaf.key
    if leaf.encoding == "none":
        rows = _plain(leaf, _stored(leaf, examples, key, leaf.dtype))
    else:
        rows = _encoded(leaf, _stored(leaf, examples, key, np.dtype(object)), examples)
    if len(leaf.lengths) > 1:
        levels = [
            _split(examples.values(f"{key}/ragged_row_lengths_{level}"))
            for level in range(len(leaf.lengths) - 1)
        ]
        rows = [_nest(leaf, items, sizes) for items, *sizes in zip(rows, *levels, strict=True)]
    return rows if isinstance(rows, np.ndarray) else _stacked(rows)


def _has_stored_shape(leaf: Leaf) -> bool:
    return leaf.encoding != "none" and leaf.shape.count(None) > 1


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


def _encoded(leaf: Leaf, values: Values, examples: Examples) -> list[np.ndarray]:
    """Tensors of which each is stored as one string."""
    strings = values.flat.tolist()
    shapes = [leaf.shape] * len(strings)
    if _has_stored_shape(leaf):
        sizes = _stored(leaf, examples, f"{leaf.key}/shape", np.dtype(np.int64)).flat
        shapes = list(map(tuple, sizes.reshape(len(strings), len(leaf.shape)).tolist()))
    try:
        raw = map(zlib.decompress, strings) if leaf.encoding == "zlib" else strings
        flat = [np.frombuffer(data, leaf.dtype).copy() for data in raw]
    except zlib.error as error:
        raise ValueError(f"it cannot be decompressed ({error})") from None
    outer = _outer_shape(leaf)
    expected = outer[0] if outer else 1

    def row(items: np.ndarray) -> np.ndarray:
        if not len(items) and (leaf.optional or not expected):
            return _absent(leaf, outer + leaf.shape)
        if expected not in (None, len(items)):
            raise ValueError(f"it holds {len(items)} values, not {expected}")
        if not outer:
            return items[0]
        return np.stack(list(items)) if len({item.shape for item in items}) == 1 else items

    tensors = objects(list(map(_reshape, flat, shapes)))
    return list(map(row, _split(Values(tensors, values.counts))))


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
