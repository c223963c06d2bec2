"""Reads one field of a saved set, across all its files."""

import copy
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdata._cache import arrow_files, checksums
from jaxdata._cache.checksums import CheckedFiles
from jaxdata._cache.folder import Json
from jaxdata._elements import buffers, columns, pages, trees
from jaxdata._elements.columns import Column, LazyGather
from jaxdata._elements.sequences import Even, Sequences, ranges, running
from jaxdata._elements.trees import Spec
from jaxdata._threads.memo import cached_property

# A touch of a map may add 2 MB to the process, so a larger set's sequences are read instead.
_MOST_MAPPED_BYTES = 1 << 29
_ROWS_FOR_EACH_LOOK = 4096


def _untagged(data: bytes) -> str | bytes | None:
    if data[:1] == b"s":
        return data[1:].decode("utf-8", "surrogatepass")
    return data[1:] if data[:1] == b"b" else None


_DECODERS: dict[str, Any] = {"string": bytes.decode, "binary": bytes, "text": _untagged}


def _dtype(name: str) -> np.dtype:
    return columns.WHOLE if name == "whole" else jnp.dtype(object if name in _DECODERS else name)


def _common_spec(entries: list[Json], name: str) -> Spec:
    """Python's ints are int64 in a file that has no float, and are widened as they are read."""
    arrow_files.check_ranks({len(entry["shape"]) for entry in entries}, name)
    filled = [entry for entry in entries if entry["items"]] or entries[:1]
    samples = [np.zeros(1, _dtype(entry["dtype"])) for entry in filled]
    samples += [np.array(entry["range"]) for entry in filled if "range" in entry]
    shape = trees.common_shape(tuple(entry["shape"]) for entry in entries)
    return Spec(shape, columns.unify(samples, name)[0].dtype)


class Field:
    """
    Args:
        starts: The first row of each file, and then the number of rows.
        entries: For each file, with the places of its buffers.
        index: The dtype of bounds, shapes and ends.
    """

    def __init__(
        self, files: CheckedFiles, starts: np.ndarray, entries: list[Json], index: Any, name: str
    ) -> None:
        self.spec, self.files, self.starts = _common_spec(entries, name), files, starts
        self.entries, self._index, self._name = entries, index, name
        self._at = {
            buffer: files.bases[: len(entries)] + [entry["at"].get(buffer, 0) for entry in entries]
            for buffer in ("values", "bounds", "shapes", "ends", "valid")
        }
        self.items = running(np.array([entry["items"] for entry in entries]))
        dtype = self.spec.dtype
        self._dtypes = [_dtype(entry["dtype"]) if entry["items"] else dtype for entry in entries]
        self._widths = np.array([each.itemsize for each in self._dtypes])
        self._is_plain = set(self._dtypes) == {dtype} and not dtype.hasobject
        self._is_dense = self._is_plain and None not in self.spec.shape
        self._width = self.spec.nbytes
        self._table: tuple[Any, ...] | None = None
        self._rows_since_look = 0
        self.nbytes = int(self.items[-1]) * dtype.itemsize
        self.nbytes += sum(entry.get("text_bytes", 0) for entry in entries)
        self.is_large = len(entries) > 1 and self.nbytes > arrow_files.FILE_BYTES
        # Narrow rows are gathered sooner from one array, and 64 bits are narrowed in one.
        is_wide = self._width >= checksums.WIDE_BYTES and dtype.itemsize <= 4
        self.stays_put = self._is_dense and is_wide
        """Whether holding it takes no copy."""

    def read(self, indices: np.ndarray) -> Column:
        if self._is_dense:
            found = self._gather(indices.astype(np.int64, copy=False))
            return found.view(self.spec.dtype).reshape(len(indices), *self.spec.shape)
        if self.spec.dtype.hasobject and not self.spec.shape:
            return self._texts(*_locate(self.starts, indices))
        return columns.stack_rows([row.copy() for row in self.views(indices)])

    def _gather(self, indices: np.ndarray) -> np.ndarray:
        """Checks cost more than narrow rows do, so they end once every block has been verified."""
        files, starts, width = self.files, self._at["values"], self._width
        if self._table:
            table, row_zero, cuts = self._table
            return table[row_zero.take(cuts.searchsorted(indices, "right")) + indices * width]
        self._rows_since_look += len(indices)
        is_due = self._rows_since_look > _ROWS_FOR_EACH_LOOK + self.nbytes // checksums.BLOCK_BYTES
        if is_due and files.maps and 0 < width < checksums.WIDE_BYTES:
            self._rows_since_look, sizes = 0, np.diff(self.starts) * width
            if files.has_verified(starts, sizes):
                table, places = files.table(starts, sizes, width)
                self._table = table, places - self.starts[:-1] * width, self.starts[1:-1]
        owners, rows = _locate(self.starts, indices)
        return files.rows(starts.take(owners) + rows * width, width)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table": None}

    def read_lazily(self, indices: np.ndarray) -> Column | LazyGather:
        if pages.is_image(self.spec):
            return pages.lazily(self.views(indices), self.spec)
        return self.read(indices)

    def held(self) -> Any:
        return _AllRows(self) if self.is_large and self.stays_put else self.whole()

    def whole(self) -> Column:
        if not self._is_dense:
            return columns.stack_rows(self.views(np.arange(self.starts[-1])))
        runs = self.files.runs(self._at["values"], np.diff(self.items) * self._widths)
        if len(runs) > 1:
            runs = [np.concatenate(runs, out=buffers.empty((self.nbytes,), np.uint8))]
        return runs[0].view(self.spec.dtype).reshape(self.starts[-1], *self.spec.shape)

    def views(self, indices: np.ndarray) -> list[np.ndarray]:
        owners, rows = _locate(self.starts, indices)
        shape: Any = self.spec.shape
        if None not in shape:
            sizes = np.full(len(rows), math.prod(shape))
            return [run.reshape(shape) for run in self.runs(owners, rows * sizes, sizes)]
        firsts, stops = self.integers("bounds", owners, rows, 2).T
        runs = self.runs(owners, firsts, stops - firsts)
        if len(shape) == 1:
            return runs
        shapes = self.integers("shapes", owners, rows * len(shape), len(shape)).tolist()
        return [run.reshape(each) for run, each in zip(runs, shapes, strict=True)]

    def runs(self, owners: np.ndarray, firsts: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        """Of items, which are counted within each file."""
        widths, dtype = self._widths[owners], self.spec.dtype
        if dtype.hasobject:
            texts = self._texts(np.repeat(owners, sizes), ranges(firsts, sizes))
            return np.split(texts, sizes.cumsum()[:-1])
        runs = self.files.runs(self._at["values"][owners] + firsts * widths, sizes * widths)
        if self._is_plain:
            return [run.view(dtype) for run in runs]
        stored = (run.view(self._dtypes[owner]) for run, owner in zip(runs, owners, strict=True))
        return [columns.promote(run, dtype, self._name).view(dtype) for run in stored]

    def integers(self, buffer: str, owners: Any, places: Any, count: int = 1) -> np.ndarray:
        """(N, count): those from each place on."""
        width = self._index.itemsize
        found = self.files.rows(self._at[buffer][owners] + places * width, count * width)
        return found.view(self._index).reshape(-1, count).astype(np.int64)

    def bounds(self, owners: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        """For some runs of rows, where their items begin within their files."""
        width = self._index.itemsize
        runs = self.files.runs(self._at["bounds"][owners] + rows * width, counts * width)
        return [run.view(self._index) for run in runs]

    def _texts(self, owners: np.ndarray, items: np.ndarray) -> np.ndarray:
        places = np.concatenate([np.maximum(items - 1, 0), items])
        begins, ends = self.integers("ends", np.tile(owners, 2), places).reshape(2, -1)
        begins[items == 0] = 0
        runs = self.files.runs(self._at["values"][owners] + begins, ends - begins)
        decoders = (_DECODERS[self.entries[owner]["dtype"]] for owner in owners.tolist())
        texts = columns.objects([f(run.tobytes()) for f, run in zip(decoders, runs, strict=True)])
        # Only a file in which some text is None has a bit for each.
        some = np.flatnonzero((valid := self._at["valid"][owners]) != self.files.bases[owners])
        bits = self.files.rows(valid[some] + items[some] // 8, 1)
        texts[some[bits >> items[some] % 8 & 1 == 0]] = None
        return texts

    def sequences(self, shared: dict[Any, "_Bounds"]) -> Sequences | None:
        """Fields whose rows have the same lengths get the same bounds, from `shared`."""
        shape: Any = self.spec.shape
        if not trees.is_numeric(self.spec.dtype) or None in shape[1:] or 0 in shape[1:]:
            return None
        field = copy.copy(self)
        if self.files.sizes.sum() > _MOST_MAPPED_BYTES:
            field.files = self.files.unmapped
        if not shape:
            return Sequences(_AllRows(field), None)
        if shape[0] is not None:
            return Sequences(_Values(field), Even(int(self.starts[-1]), shape[0]))
        lengths = tuple(entry.get("lengths", self._name) for entry in self.entries)
        return Sequences(_Values(field), shared.setdefault(lengths, _Bounds(field)))


def _locate(starts: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The file of each row or item, and its number there."""
    owners = starts[1:-1].searchsorted(numbers, "right")
    return owners, numbers - starts[owners]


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


class _Values:
    """The rows of a field, joined on their first axis."""

    def __init__(self, field: Field) -> None:
        inner: Any = field.spec.shape[1:]
        self._field, self._unit, self.dtype = field, math.prod(inner), field.spec.dtype
        self.shape = (int(field.items[-1]) // self._unit, *inner)
        self.instant = bool(field.files.maps)

    def runs(self, starts: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        field, inner = self._field, self.shape[1:]
        runs = field.runs(*_locate(field.items, starts * self._unit), sizes * self._unit)
        return [run.reshape(-1, *inner) for run in runs] if inner else runs


class _Bounds:
    """Like the array of `Sequences`, but only what is asked for is read."""

    def __init__(self, field: Field) -> None:
        inner: Any = field.spec.shape[1:]
        self._field, self._unit = field, math.prod(inner)
        strides = [entry.get("strides", [0]) for entry in field.entries]
        counts = np.array(list(map(len, strides)))
        rows = field.starts[:-1].repeat(counts) + ranges(0, counts) * arrow_files.STRIDE
        self._rows = np.append(rows, field.starts[-1])
        self._strides = field.items[:-1].repeat(counts) + np.concatenate(strides)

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
            end = np.full(int(start < stop == len(self)), field.items[-1])
            return np.concatenate([*(run + field.items[o] for run, o in runs), end]) // self._unit
        owners, rows = _locate(field.starts, np.ravel(key))
        found = field.items[owners] + field.integers("bounds", owners, rows)[:, 0]
        return found.reshape(np.shape(key)) // self._unit

    def searchsorted(self, values: np.ndarray, side: Any = "left") -> np.ndarray:
        field, wanted = self._field, values * self._unit
        found = field.items[-1:].searchsorted(wanted, side)
        each = self._strides[1:].searchsorted(wanted, side)
        strides, counts = np.unique(each, return_counts=True)
        places = np.split(each.argsort(), counts.cumsum()[:-1])
        owners, rows = _locate(field.starts, firsts := self._rows[strides])
        runs = field.bounds(owners, rows, self._rows[strides + 1] - firsts)
        for own, first, run, items in zip(places, firsts, runs, field.items[owners], strict=True):
            found[own] += first + run.searchsorted(wanted[own] - items, side)
        return found
