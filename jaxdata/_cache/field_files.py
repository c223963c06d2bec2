"""One field of a cache on disk: written a block at a time, and read through memory maps.

`N.values` holds the items of all rows, end to end: little-endian numbers, or text as a tag byte
and its bytes. Text also has `N.ends`, where each item ends. Rows that differ in shape have
`N.shapes` and `N.bounds`, which counts items. These three hold little-endian int64.
"""

import math
import pathlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdata._cache import checksums
from jaxdata._elements import columns, pages, trees
from jaxdata._elements.columns import Column, LazyGather, Ragged
from jaxdata._elements.sequences import Sequences
from jaxdata._elements.trees import Spec

_INDEX = np.dtype("<i8")
_DTYPES = {"text": np.dtype(object), "whole": columns.WHOLE}
_WIDENED_AT_ONCE = 1 << 20


class FieldWriter:
    def __init__(self, stem: pathlib.Path, name: str) -> None:
        self._stem, self._name = stem, name
        self._files: dict[str, checksums.SummingFile] = {}
        self._dtype: Any = None
        self._shape: Any = None
        self._is_whole = False
        self._rows = self._items = self._text_bytes = 0

    def _write(self, suffix: str, data: np.ndarray) -> None:
        if suffix not in self._files:
            self._files[suffix] = checksums.SummingFile(self._stem.with_suffix(suffix))
        flat = np.ascontiguousarray(data, data.dtype.newbyteorder("<")).reshape(-1)
        self._files[suffix].write(flat.view(np.uint8))

    def _write_as(self, dtype: np.dtype, items: np.ndarray) -> None:
        items = columns.promote(items, dtype, self._name)
        self._is_whole |= columns.is_whole(items.dtype)
        self._write(".values", items)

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
            self._write(".values", np.frombuffer(b"".join(encoded), np.uint8))
            self._write(".ends", ends[1:])
            self._text_bytes = int(ends[-1])
        else:
            self._write_as(self._dtype, items)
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
            del self._files[".values"]
            narrow = self._stem.with_suffix(".values").rename(self._stem.with_suffix(".narrow"))
            with narrow.open("rb") as file:
                while (items := np.fromfile(file, self._dtype, _WIDENED_AT_ONCE)).size:
                    self._write_as(dtype, items)
            narrow.unlink()
            self._dtype = dtype

    def finish(self) -> dict[str, Any]:
        """Flushes to the disk, and returns this field's entry of the manifest."""
        sizes = {suffix: file.finish() for suffix, file in self._files.items()}
        dtype = "text" if self._dtype == np.dtype(object) else self._dtype.name
        dtype = "whole" if self._is_whole and dtype == "float64" else dtype
        return {"dtype": dtype, "shape": list(self._shape), "bytes": sizes}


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


class FieldReader:
    """Raises OSError or ValueError if a file is missing or has the wrong size."""

    def __init__(
        self,
        stem: pathlib.Path,
        entry: dict[str, Any],
        length: int,
        open_: Callable[[pathlib.Path, int], checksums.CheckedArray],
    ) -> None:
        self._text, self._length = entry["dtype"] == "text", length
        dtype = _DTYPES[entry["dtype"]] if entry["dtype"] in _DTYPES else jnp.dtype(entry["dtype"])
        self.spec = Spec(tuple(entry["shape"]), dtype)
        self.nbytes = sum(entry["bytes"].values())
        files = {end: open_(stem.with_suffix(end), size) for end, size in entry["bytes"].items()}
        self._values = files[".values"].view(np.uint8 if self._text else dtype)
        self._ragged = None in self.spec.shape
        self._dense: checksums.CheckedArray | None = None
        if self._text:
            self._ends = files[".ends"].view(_INDEX)
        if self._ragged:
            self._shapes = files[".shapes"].view(_INDEX, length, len(self.spec.shape))
            self._bounds = files[".bounds"].view(_INDEX, length + 1)
        elif not self._text:
            self._dense = self._values.view(dtype, length, *entry["shape"])

    def read(self, indices: np.ndarray) -> Column:
        if self._dense is not None:
            return self._dense[indices]
        return columns.stack_rows([row.copy() for row in self._views(indices)])

    def read_lazily(self, indices: np.ndarray) -> Column | LazyGather:
        if not pages.is_image(self.spec):
            return self.read(indices)
        if self._dense is None:
            return pages.lazily(self._views(indices), self.spec)
        return self._dense.lazily(indices)

    def _views(self, indices: np.ndarray) -> list[np.ndarray]:
        if self._ragged:
            starts, shapes = self._bounds[indices], self._shapes[indices]
        else:
            shape: Any = self.spec.shape
            starts = indices * math.prod(shape)
            shapes = np.tile(np.array(shape, np.int64), (len(indices), 1))
        sizes = shapes.prod(axis=1)
        runs = self._texts(starts, sizes) if self._text else self._values.runs(starts, sizes)
        pairs = zip(runs, shapes.tolist(), strict=True)
        return [run.reshape(shape) for run, shape in pairs]

    def _texts(self, starts: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        stops = sizes.cumsum()
        items = np.repeat(starts + sizes - stops, sizes) + np.arange(stops[-1])
        begins = np.where(items, self._ends[np.maximum(items - 1, 0)], 0)
        pieces = self._values.runs(begins, self._ends[items] - begins)
        texts = columns.objects([_decode(piece.tobytes()) for piece in pieces])
        return [texts[a:b] for a, b in zip((stops - sizes).tolist(), stops.tolist(), strict=True)]

    def whole(self) -> Column:
        if self._dense is not None:
            return self._dense.whole()
        return columns.stack_rows(self._views(np.arange(self._length)))

    def sequences(self) -> Sequences | None:
        inner: Any = self.spec.shape[1:]
        if self._text or not self.spec.shape or None in inner or 0 in inner:
            return None
        values = self._values.view(self.spec.dtype, -1, *inner)
        if not self._ragged:
            return Sequences(values, np.arange(self._length + 1) * (self.spec.shape[0] or 0))
        bounds = self._bounds.whole()
        return Sequences(values, bounds // math.prod(inner) if inner else bounds)
