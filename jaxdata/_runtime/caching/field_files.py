"""One field of a cache on disk: written a block at a time, and read through memory maps.

`N.values` holds the items of all rows, end to end: little-endian numbers, or text as a tag byte
and its bytes. Text also has `N.ends`, where each item ends. Rows that differ in shape have
`N.shapes` and `N.bounds`, which counts items. These three hold little-endian int64.
"""

import math
import os
import pathlib
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jaxdata._plan import columns, trees
from jaxdata._plan.columns import Column, Ragged
from jaxdata._plan.source import Sequences
from jaxdata._plan.trees import Spec

_INDEX = np.dtype("<i8")
_WIDENED_AT_ONCE = 1 << 20


class Writer:
    def __init__(self, stem: pathlib.Path, name: str) -> None:
        self._stem, self._name = stem, name
        self._files: dict[str, IO[bytes]] = {}
        self._dtype: Any = None
        self._shape: Any = None
        self._rows = self._items = self._text_bytes = 0

    def _write(self, suffix: str, data: Any) -> None:
        if suffix not in self._files:
            self._files[suffix] = self._stem.with_suffix(suffix).open("ab")
        if isinstance(data, np.ndarray):
            flat = np.ascontiguousarray(data, data.dtype.newbyteorder("<")).reshape(-1)
            data = flat.view(np.uint8).data
        self._files[suffix].write(data)

    def append(self, column: Column) -> None:
        if isinstance(column, Ragged):
            shapes = [row.shape for row in column.rows]
            items = np.concatenate([row.ravel() for row in column.rows])
        else:
            shapes, items = [column.shape[1:]] * len(column), column.ravel()
        self._append_shapes(shapes)
        if not self._items:
            self._dtype = items.dtype
        if items.size:
            self._widen(columns.common_dtype({self._dtype, items.dtype}, self._name))
        if self._dtype == np.dtype(object):
            encoded = [_encode(item, self._name) for item in items]
            ends = self._text_bytes + np.cumsum([0, *map(len, encoded)], dtype=_INDEX)
            self._write(".values", b"".join(encoded))
            self._write(".ends", ends[1:])
            self._text_bytes = int(ends[-1])
        else:
            self._write(".values", items.astype(self._dtype, copy=False))
        self._rows, self._items = self._rows + len(shapes), self._items + items.size

    def _append_shapes(self, shapes: list[tuple[int, ...]]) -> None:
        before = self._shape if self._rows else shapes[0]
        if len({len(before), *map(len, shapes)}) > 1:
            raise ValueError(f"The rows of {self._name} differ in rank. Reshape them before cache.")
        self._shape = trees.common_shape([before, *shapes])
        if None not in self._shape:
            return
        if None not in before:  # Until now all rows were alike, and needed no index.
            self._write(".shapes", np.tile(np.array(before, _INDEX), self._rows))
            self._write(".bounds", np.arange(self._rows + 1, dtype=_INDEX) * math.prod(before))
        sizes = np.array(shapes, _INDEX)
        self._write(".shapes", sizes)
        self._write(".bounds", self._items + np.cumsum(sizes.prod(axis=1)))

    def _widen(self, dtype: np.dtype) -> None:
        """Python's ints come as int64, until the first float."""
        if dtype != self._dtype:
            self._files.pop(".values").close()
            narrow = self._stem.with_suffix(".values").rename(self._stem.with_suffix(".narrow"))
            with narrow.open("rb") as file:
                while (items := np.fromfile(file, self._dtype, _WIDENED_AT_ONCE)).size:
                    self._write(".values", items.astype(dtype))
            narrow.unlink()
            self._dtype = dtype

    def finish(self) -> dict[str, Any]:
        """Flushes to the disk, and returns this field's entry of the manifest."""
        sizes = {}
        for suffix, file in self._files.items():
            file.flush()
            os.fsync(file.fileno())
            sizes[suffix] = file.tell()
        dtype = "text" if self._dtype == np.dtype(object) else self._dtype.name
        return {"dtype": dtype, "shape": list(self._shape), "bytes": sizes}

    def close(self) -> None:
        for file in self._files.values():
            file.raw.close()  # type: ignore[attr-defined]  # After an error, nothing is flushed.


def _encode(item: Any, name: str) -> bytes:
    if isinstance(item, str):
        return b"s" + item.encode("utf-8", "surrogatepass")
    if isinstance(item, bytes):
        return b"b" + item
    if item is None:
        return b"n"
    raise TypeError(
        f"A cache on disk holds numbers, text and bytes, but {name} has a {type(item).__name__}. "
        "Convert or drop it in a map before cache, or use cache() in memory."
    )


def _decode(data: bytes) -> str | bytes | None:
    if data[:1] == b"s":
        return data[1:].decode("utf-8", "surrogatepass")
    return data[1:] if data[:1] == b"b" else None


class Reader:
    """Raises OSError or ValueError if a file is missing or has the wrong size."""

    def __init__(self, stem: pathlib.Path, entry: dict[str, Any], length: int) -> None:
        self._text = entry["dtype"] == "text"
        dtype = np.dtype(object) if self._text else jnp.dtype(entry["dtype"])
        self.spec = Spec(tuple(entry["shape"]), dtype)
        self.nbytes = sum(entry["bytes"].values())
        maps = {
            suffix: _mapped(stem.with_suffix(suffix), size)
            for suffix, size in entry["bytes"].items()
        }
        self._values = maps[".values"] if self._text else maps[".values"].view(dtype)
        self._ends = maps[".ends"].view(_INDEX) if self._text else np.empty(0, _INDEX)
        self._ragged = None in self.spec.shape
        self.dense: np.ndarray | None = None
        if self._ragged:
            self._shapes = maps[".shapes"].view(_INDEX).reshape(length, len(self.spec.shape))
            self._bounds = maps[".bounds"].view(_INDEX).reshape(length + 1)
        elif not self._text:
            self.dense = self._values.reshape(length, *entry["shape"])

    def read(self, indices: np.ndarray) -> Column:
        if self.dense is not None:
            return columns.take(self.dense, indices)
        if self._ragged:
            starts, shapes = self._bounds[indices].tolist(), self._shapes[indices].tolist()
        else:
            shape: Any = self.spec.shape
            starts, shapes = (indices * math.prod(shape)).tolist(), [shape] * len(indices)
        pairs = zip(starts, shapes, strict=True)
        rows = [self._items(start, math.prod(shape)).reshape(shape) for start, shape in pairs]
        return columns.stack_rows(rows)

    def _items(self, start: int, count: int) -> np.ndarray:
        if not self._text:
            return self._values[start : start + count].copy()
        ends = [self._ends[start - 1] if start else 0, *self._ends[start : start + count].tolist()]
        pieces = (self._values[ends[i] : ends[i + 1]].tobytes() for i in range(count))
        return columns.objects(list(map(_decode, pieces)))

    def sequences(self, length: int) -> Sequences | None:
        inner: Any = self.spec.shape[1:]
        if self._text or not self.spec.shape or None in inner or 0 in inner:
            return None
        values = self._values.reshape(-1, *inner)
        if not self._ragged:
            return Sequences(values, np.arange(length + 1) * (self.spec.shape[0] or 0))
        return Sequences(values, self._bounds // math.prod(inner) if inner else self._bounds)


def _mapped(path: pathlib.Path, size: int) -> np.ndarray:
    if (found := path.stat().st_size) != size:
        raise ValueError(f"{path.name} has {found} bytes in place of {size}")
    return np.asarray(np.memmap(path, np.uint8, "r")) if size else np.empty(0, np.uint8)
