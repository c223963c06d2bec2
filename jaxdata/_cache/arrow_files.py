"""Writes elements as one Arrow file, and says where in it each field's buffers lie.

A field of rank 0 is a plain column. Any other is a list of each row's items, and from rank 2 on
has a second column of shapes. So the schema does not depend on whether rows happen to be alike.
"""

import collections
import hashlib
import io
import time
from typing import Any

import jax
import numpy as np

from jaxdata._cache import checksums
from jaxdata._cache.folder import Json
from jaxdata._elements import columns, sequences, trees
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._storage import limits

FILE_BYTES = 1 << 26
FILE_SECONDS = 60.0
"""The most work that a kill loses."""
INDEX = np.dtype("<i4")
STRIDE = 4096
"""An entry has the bounds of every so many rows, so that a search reads only one stretch."""


class Pending:
    """The rows of the next file. They are flat, since an array for each takes far more memory."""

    def __init__(self, origin: str) -> None:
        self.rows, self.nbytes, self.since = 0, 0, time.monotonic()
        self.element: Any = None
        self._origin = origin
        # By number too, since two fields may have one name, as `a/b` and the `b` of `a` do.
        self._fields: dict[tuple[int, str], list[Any]] = collections.defaultdict(list)

    def add(self, block: Columns) -> None:
        self.element = self.element if self.rows else jax.tree.map(lambda _: 0, block)
        _, fields = columns.by_field([self.element, block], self._origin)
        for number, (name, (_, column)) in enumerate(fields):
            items, shapes = _flat(column, name)
            self._fields[number, name].append((items, shapes))
            self.nbytes += columns.nbytes(items) + shapes.nbytes
        self.rows += len(shapes)

    def is_due(self) -> bool:
        is_late = time.monotonic() > self.since + FILE_SECONDS
        return self.rows > 0 and (is_late or self.nbytes >= FILE_BYTES)

    def encode(self) -> tuple[bytes, Json]:
        """The file, and its entry in a manifest. It can be called only once."""
        import pyarrow as pa

        limits.check_record(self._origin, self.nbytes)
        names, arrays, fields = [], [], []
        paths = [path for path, _ in jax.tree.leaves_with_path(self.element)]
        for path, key in zip(paths, list(self._fields), strict=True):
            entry, own = _columns(self._fields.pop(key), key[1])
            title = jax.tree_util.keystr(path, simple=True, separator="/") or "value"
            names += [title, f"{title}.shape"][: len(own)]
            arrays += own
            fields.append(entry)
        sink, batch = io.BytesIO(), pa.record_batch(arrays, names=names)
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        del arrays, own, batch
        _note_places(data := sink.getvalue(), fields)
        # Arrow's readers go from the footer straight to the batch, and so pass over the checksums.
        summed = len(data) - 10 - int.from_bytes(data[-10:-6], "little")
        sums, footer = checksums.sums_of(np.frombuffer(data, np.uint8, summed)), data[summed:]
        del data  # The sink would copy what is shared.
        sink.seek(summed)
        sink.write(sums + bytes(-len(sums) % 8) + footer)
        entry = {"bytes": sink.tell(), "summed": summed, "rows": self.rows, "fields": fields}
        return sink.getvalue(), entry


def _note_places(data: bytes, fields: list[Json]) -> None:
    import pyarrow as pa

    written = iter(pa.ipc.open_file(whole := pa.py_buffer(data)).get_batch(0).columns)
    for entry in fields:
        values, found = next(written), {}
        if entry["shape"]:
            found["bounds"], values = values.buffers()[1], values.values
        if len(entry["shape"]) > 1:
            found["shapes"] = next(written).values.buffers()[1]
        found["valid"], *ends, found["values"] = values.buffers()
        found["ends"] = ends[0].slice(INDEX.itemsize) if ends else None
        entry["at"] = {name: each.address - whole.address for name, each in found.items() if each}


def check_ranks(ranks: set[int], name: str) -> None:
    if len(ranks) > 1:
        raise ValueError(f"The rows of {name} differ in rank. Reshape them in a map.")


def _flat(column: Column, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The items of all rows, and the shape of each."""
    if not isinstance(column, Ragged):
        items, shapes = column.ravel(), np.tile(np.array(column.shape[1:], INDEX), (len(column), 1))
    elif isinstance(column, columns.Runs):
        items, shapes = column.values, np.diff(column.bounds).astype(INDEX)[:, None]
    else:
        rows = column.rows.tolist()
        check_ranks({row.ndim for row in rows}, name)
        if rows[0].ndim == 1:
            items, shapes = np.concatenate(rows), np.fromiter(map(len, rows), INDEX)[:, None]
        else:
            items, shapes = np.concatenate(rows, None), np.array([r.shape for r in rows], INDEX)
        items = items.view(columns.WHOLE) if columns.is_whole(rows[0].dtype) else items
    is_opaque = items.dtype == object or items.dtype.type is np.void
    for kind in set(map(type, items)) if is_opaque else ():
        if not issubclass(kind, str | bytes | None):
            raise TypeError(
                f"Files hold numbers, text and bytes, but {name} has a {kind.__name__}. "
                "Convert or drop it in a map, or use cache() in memory."
            )
    return items, shapes


def _columns(pieces: list[tuple[np.ndarray, np.ndarray]], name: str) -> tuple[Json, list[Any]]:
    """A field's entry, and its one or two columns."""
    import pyarrow as pa

    check_ranks({shapes.shape[1] for _, shapes in pieces}, name)
    shapes = np.concatenate([shapes for _, shapes in pieces])
    filled = columns.unify([items for items, _ in pieces], name)
    items, extremes = np.concatenate(filled), (shapes.min(0).tolist(), shapes.max(0).tolist())
    entry: Json = {"items": len(items), "shape": list(trees.common_shape(map(tuple, extremes)))}
    if items.dtype == object:
        entry["dtype"], values = _texts(items)
        entry["text_bytes"] = values.nbytes
    else:
        entry["dtype"] = "whole" if columns.is_whole(filled[0].dtype) else items.dtype.name
        values = _numbers(items)
    if items.dtype == np.int64 and len(items):  # Another file may have floats in this field.
        entry["range"] = [int(items.min()), int(items.max())]
    if not (rank := shapes.shape[1]):
        return entry, [values]
    bounds = sequences.running(shapes.prod(axis=1)).astype(INDEX)
    entry["strides"] = bounds[:-1:STRIDE].tolist()
    entry["lengths"] = hashlib.sha256(shapes[:, 0].tobytes()).hexdigest()[:24]
    sizes = [pa.FixedSizeListArray.from_arrays(_numbers(shapes.ravel()), rank)] * (rank > 1)
    return entry, [pa.ListArray.from_arrays(_numbers(bounds), values), *sizes]


def _numbers(items: np.ndarray) -> Any:
    """Arrow's own booleans are bits, and it has no type for some dtypes."""
    import pyarrow as pa

    dtype = items.dtype
    if dtype.kind in "iuf" and dtype.itemsize <= 8 and dtype.isbuiltin != 2:
        kind = pa.from_numpy_dtype(dtype)
    else:
        kind = {"b": pa.uint8(), "m": pa.int64(), "M": pa.int64()}.get(dtype.kind)
    data = [None, pa.py_buffer(items.view(np.uint8))]
    return pa.Array.from_buffers(kind or pa.binary(dtype.itemsize), len(items), data)


def _texts(items: np.ndarray) -> tuple[str, Any]:
    """What is neither all UTF-8 nor all bytes has a tag before each item."""
    import pyarrow as pa

    kinds = set(map(type, items)) - {type(None)}
    encode: Any
    name, encode = "text", _tagged
    if all(issubclass(kind, str) for kind in kinds):
        name, encode = "string", str.encode
    elif all(issubclass(kind, bytes) for kind in kinds):
        name, encode = "binary", bytes
    try:
        encoded = [b"" if item is None else encode(item) for item in items]
    except UnicodeEncodeError:
        name, encoded = "text", [b"" if item is None else _tagged(item) for item in items]
    # `pa.array` would import pandas, which takes longer than a small build.
    valid = np.packbits(np.array([item is not None for item in items], bool), bitorder="little")
    parts = valid, np.cumsum([0, *map(len, encoded)], dtype=INDEX), b"".join(encoded)
    kind = pa.string() if name == "string" else pa.binary()
    return name, pa.Array.from_buffers(kind, len(items), list(map(pa.py_buffer, parts)))


def _tagged(item: str | bytes) -> bytes:
    return b"s" + item.encode("utf-8", "surrogatepass") if isinstance(item, str) else b"b" + item
