"""Reads one field of a saved set, across all its files."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdata._cache import arrow_files, checksums
from jaxdata._cache.checksums import CheckedFiles, Json
from jaxdata._elements import buffers, columns, pages, trees
from jaxdata._elements.columns import Column, LazyGather
from jaxdata._elements.sequences import Even, Sequences
from jaxdata._elements.trees import Spec
from jaxdata._threads.memo import cached_property

# A touch of a map may add 2 MB to the process, so a larger set's sequences are read instead.
_MOST_MAPPED_BYTES = 1 << 29
BUFFERS = ("values", "bounds", "shapes", "ends", "valid")


def _untagged(data: bytes) -> str | bytes | None:
    if data[:1] == b"s":
        return data[1:].decode("utf-8", "surrogatepass")
    return data[1:] if data[:1] == b"b" else None


_TEXTS: dict[str, Callable[[bytes], Any]] = {"string": bytes.decode, "binary": bytes}
_TEXTS["text"] = _untagged


def _dtype(name: str) -> np.dtype:
    return (
        np.dtype(object)
        if name in _TEXTS
        else columns.WHOLE
        if name == "whole"
        else jnp.dtype(name)
    )


def common_spec(entries: list[Json], name: str) -> Spec:
    """Python's ints are int64 in a file that has no float, and are widened as they are read."""
    if len({len(entry["shape"]) for entry in entries}) > 1:
        raise arrow_files.rank_error(name)
    filled = [entry for entry in entries if entry["items"]] or entries[:1]
    dtypes = [_dtype(entry["dtype"]) for entry in filled]
    dtype = columns.common_dtype(set(dtypes), name)
    extremes = np.array([n for entry in filled for n in entry.get("range", ())], np.int64)
    if dtype == columns.WHOLE:
        dtypes.append(columns.promote(extremes, np.dtype(np.float64), name).dtype)
        dtype = columns.WHOLE if any(map(columns.is_whole, dtypes)) else np.dtype(np.float64)
    return Spec(trees.common_shape(tuple(entry["shape"]) for entry in entries), dtype)


class Field:
    """
    Args:
        starts: The first row of each file, and then the number of rows.
        entries: For each file, with the addresses of its buffers in `files`.
        index: The dtype of bounds, shapes and ends.
    """

    def __init__(
        self,
        files: CheckedFiles,
        starts: np.ndarray,
        entries: list[Json],
        index: np.dtype,
        name: str,
    ) -> None:
        self.spec, self.files, self.starts = common_spec(entries, name), files, starts
        self._index, self._name = index, name
        self.at = {key: np.array([e["at"].get(key, 0) for e in entries]) for key in BUFFERS}
        self.items = np.cumsum([0, *(entry["items"] for entry in entries)])
        self._decoders = [_TEXTS.get(entry["dtype"], bytes) for entry in entries]
        self._is_text = self.spec.dtype == object
        self._dtypes = [_dtype(e["dtype"]) if e["items"] else self.spec.dtype for e in entries]
        self._is_plain = set(self._dtypes) == {self.spec.dtype} and not self._is_text
        self._is_dense = self._is_plain and None not in self.spec.shape
        self._widths = np.array([dtype.itemsize for dtype in self._dtypes])
        self._lengths = tuple(entry.get("lengths", name) for entry in entries)
        self.nbytes = int(self.items[-1]) * self.spec.dtype.itemsize
        self.nbytes += sum(entry.get("text_bytes", 0) for entry in entries)
        self.is_large = len(entries) > 1 and self.nbytes > arrow_files.FILE_BYTES
        # Narrow rows are gathered sooner from one array, and 64 bits are narrowed in one.
        is_wide = self.spec.nbytes >= checksums.WIDE_BYTES and self.spec.dtype.itemsize <= 4
        self.stays_put = self._is_dense and is_wide
        """Whether holding it takes no copy."""
        self.strides = [entry.get("strides", [0]) for entry in entries]

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The file of each row, and its number there."""
        owners = self.starts[1:-1].searchsorted(indices, "right")
        return owners, indices - self.starts[owners]

    def integers(self, buffer: str, owners: Any, places: Any, count: int = 1) -> np.ndarray:
        """(N, count): those from each place on."""
        width = self._index.itemsize
        starts = (self.at[buffer][owners] + places * width)[:, None] + np.arange(count) * width
        found = self.files.rows(starts.ravel(), width).view(self._index)
        return found.reshape(-1, count).astype(np.int64)

    def read(self, indices: np.ndarray) -> Column:
        if self._is_dense:
            owners, rows = self.locate(indices)
            found = self.files.rows(
                self.at["values"][owners] + rows * self.spec.nbytes, self.spec.nbytes
            )
            return found.view(self.spec.dtype).reshape(len(indices), *self.spec.shape)
        if self._is_text and not self.spec.shape:
            return self._texts(*self.locate(indices))
        return columns.stack_rows([row.copy() for row in self.views(indices)])

    def read_lazily(self, indices: np.ndarray) -> Column | LazyGather:
        if pages.is_image(self.spec):
            return pages.lazily(self.views(indices), self.spec)
        return self.read(indices)

    def held(self) -> Any:
        return _AllRows(self) if self.is_large and self.stays_put else self.whole()

    def whole(self) -> Column:
        if not self._is_dense:
            return columns.stack_rows(self.views(np.arange(self.starts[-1])))
        runs = self.files.runs(self.at["values"], np.diff(self.items) * self._widths)
        if len(runs) > 1:
            runs = [np.concatenate(runs, out=buffers.empty((self.nbytes,), np.uint8))]
        return runs[0].view(self.spec.dtype).reshape(self.starts[-1], *self.spec.shape)

    def views(self, indices: np.ndarray) -> list[np.ndarray]:
        (owners, rows), shape = self.locate(indices), self.spec.shape
        if None in shape:
            firsts, stops = self.integers("bounds", owners, rows, 2).T
            sizes = stops - firsts
        else:
            sizes = np.full(len(rows), math.prod(shape))  # type: ignore[arg-type]
            firsts = rows * sizes
        runs = self.runs(owners, firsts, sizes)
        if len(shape) == 1:
            return runs
        if None not in shape:
            return [run.reshape(shape) for run in runs]  # type: ignore[arg-type]
        shapes = self.integers("shapes", owners, rows * len(shape), len(shape)).tolist()
        return [run.reshape(each) for run, each in zip(runs, shapes, strict=True)]

    def runs(self, owners: np.ndarray, firsts: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        """Of items, which are counted within each file."""
        if self._is_text:
            stops = sizes.cumsum()
            items = np.repeat(firsts + sizes - stops, sizes) + np.arange(stops[-1])
            return np.split(self._texts(np.repeat(owners, sizes), items), stops[:-1])
        widths, dtype = self._widths[owners], self.spec.dtype
        runs = self.files.runs(self.at["values"][owners] + firsts * widths, sizes * widths)
        if self._is_plain:
            return [run.view(dtype) for run in runs]
        stored = (run.view(self._dtypes[owner]) for run, owner in zip(runs, owners, strict=True))
        return [columns.promote(run, dtype, self._name).view(dtype) for run in stored]

    def _texts(self, owners: np.ndarray, items: np.ndarray) -> np.ndarray:
        places = np.concatenate([np.maximum(items - 1, 0), items])
        begins, ends = self.integers("ends", np.tile(owners, 2), places).reshape(2, -1)
        begins[items == 0] = 0
        runs = self.files.runs(self.at["values"][owners] + begins, ends - begins)
        pairs = zip(owners.tolist(), runs, strict=True)
        texts = columns.objects([self._decoders[owner](run.tobytes()) for owner, run in pairs])
        if (some := np.flatnonzero(self.at["valid"][owners])).size:
            bits = self.files.rows(self.at["valid"][owners[some]] + items[some] // 8, 1)[:, 0]
            texts[some[bits >> items[some] % 8 & 1 == 0]] = None
        return texts

    def sequences(self, shared: dict[Any, "_Bounds"]) -> Sequences | None:
        """Fields whose rows have the same lengths get the same bounds, from `shared`."""
        shape: Any = self.spec.shape
        if not trees.is_numeric(self.spec.dtype) or None in shape[1:] or 0 in shape[1:]:
            return None
        field, unit = copy.copy(self), math.prod(shape[1:])
        if self.files.bases[-1] > _MOST_MAPPED_BYTES:
            field.files = self.files.unmapped
        if not shape:
            return Sequences(_AllRows(field), None)
        values = _Values(field, (int(self.items[-1]) // unit, *shape[1:]), self.spec.dtype)
        if shape[0] is not None:
            return Sequences(values, Even(int(self.starts[-1]), shape[0]))
        return Sequences(values, shared.setdefault(self._lengths, _Bounds(field, unit)))

    def bounds(self, owners: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> Any:
        """For some runs of rows, where their items begin within their files."""
        width = self._index.itemsize
        runs = self.files.runs(self.at["bounds"][owners] + rows * width, counts * width)
        return [run.view(self._index) for run in runs]


class _AllRows(pages.ImageRows):
    """Like an array of rows that are alike, but they stay in their files."""

    def __init__(self, field: Field) -> None:
        self._field, self.dtype, self.size = field, field.spec.dtype, int(field.items[-1])
        self.shape = (int(field.starts[-1]), *field.spec.shape)

    @cached_property
    def rows(self) -> np.ndarray:  # type: ignore[override]
        return columns.objects(self._field.views(np.arange(self._field.starts[-1])))

    def __getitem__(self, indices: np.ndarray) -> Column:
        return columns.fold(self._field.read(indices.ravel()), indices.shape)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self._field.whole()


@dataclasses.dataclass(frozen=True, eq=False)
class _Values:
    """The rows of a field, joined on their first axis."""

    field: Field
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def instant(self) -> bool:
        return bool(self.field.files.maps)

    def runs(self, starts: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        inner, items = self.shape[1:], self.field.items
        firsts = starts * (unit := math.prod(inner))
        owners = items[1:-1].searchsorted(firsts, "right")
        runs = self.field.runs(owners, firsts - items[owners], sizes * unit)
        return [run.reshape(-1, *inner) for run in runs] if inner else runs


class _Bounds:
    """Like the array of `Sequences`, but only what is asked for is read."""

    def __init__(self, field: Field, unit: int) -> None:
        self._field, self._unit, self._total = field, unit, field.items[-1]
        files = [*zip(field.starts, field.items, field.strides, strict=False)]
        rows = [start + np.arange(len(own)) * arrow_files.STRIDE for start, _, own in files]
        self._rows = np.concatenate([*rows, field.starts[-1:]])
        self._strides = np.concatenate([items + own for _, items, own in files])

    def __len__(self) -> int:
        return int(self._rows[-1]) + 1

    def __getitem__(self, key: np.ndarray | slice) -> np.ndarray:
        field = self._field
        if isinstance(key, slice):
            start, stop, _ = key.indices(len(self))
            cuts = np.clip(field.starts, start, stop)
            owners = np.flatnonzero(counts := np.diff(cuts))
            rows = cuts[owners] - field.starts[owners]
            runs = zip(field.bounds(owners, rows, counts[owners]), owners, strict=True)
            end = np.full(int(start < stop == len(self)), self._total)
            return np.concatenate([*(run + field.items[o] for run, o in runs), end]) // self._unit
        owners, rows = field.locate(np.ravel(key))
        found = field.items[owners] + field.integers("bounds", owners, rows)[:, 0]
        return found.reshape(np.shape(key)) // self._unit

    def searchsorted(self, values: np.ndarray, side: Any = "left") -> np.ndarray:
        field, wanted = self._field, values * self._unit
        found = np.array([self._total]).searchsorted(wanted, side)
        each = self._strides[1:].searchsorted(wanted, side)
        strides, counts = np.unique(each, return_counts=True)
        places = np.split(each.argsort(), counts.cumsum()[:-1])
        owners, rows = field.locate(firsts := self._rows[strides])
        runs = field.bounds(owners, rows, self._rows[strides + 1] - firsts)
        for own, first, run, items in zip(places, firsts, runs, field.items[owners], strict=True):
            found[own] += first + run.searchsorted(wanted[own] - items, side)
        return found
