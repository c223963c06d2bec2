"""The source of `read_cifar`.

A binary record is a label byte (for CIFAR-100, a coarse and a fine one), then three planes of
32x32 bytes. Pickles are brought into that form.
"""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.trees import Spec
from jaxdata._sources.file_source import SKIP_HINT, FileSource, Stretch
from jaxdata._sources.formats import pickles, signatures
from jaxdata._sources.formats.fixed import FixedFile, Rows, Table
from jaxdata._sources.records import cifar_files
from jaxdata._storage import compression, limits, paths
from jaxdata._storage.content import Content, Spool
from jaxdata.source import Skipped

_PIXELS = 3 * 32 * 32
# For each number of label bytes: their fields, keys in a pickle, and numbers of classes.
_LABELS = {
    1: [("label", "labels", 10)],
    2: [("coarse_label", "coarse_labels", 20), ("label", "fine_labels", 100)],
}
_CIFAR10 = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
_HEAD = 64 * (_PIXELS + 2)


@dataclasses.dataclass
class _InMemory:
    name: str
    rows: np.ndarray
    binary: bool

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return columns.take(self.rows, indices)  # type: ignore[return-value]

    def locate(self, index: int) -> str:
        offset = f", at offset {index * self.rows.shape[1]}" if self.binary else ""
        return f"record {index} of {self.name}{offset}"


class Cifar(FileSource):
    def __init__(self, path: paths.Paths, split: str, skip_bad: bool) -> None:
        names = cifar_files.find(path, split)
        super().__init__("read_cifar", names, (split, skip_bad))
        self._parts: list[Rows] = []
        self._kinds: dict[int, str] = {}  # From a number of label bytes to a file that has it.
        self._tails: list[Skipped] = []
        lists: list[bytes] = []
        spool = Spool()
        for name in self._files:
            try:
                lists += self._add_file(name, split, spool)
            except limits.Refused:
                raise
            except ValueError as error:
                if not skip_bad:
                    raise
                self.skipped += (Stretch(name, str(error)),)
        if len(self._kinds) > 1:
            raise ValueError(f"{self._kinds[1]} is CIFAR-10, but {self._kinds[2]} is CIFAR-100.")
        for tail in self._tails:
            self.report(tail, skip_bad)
        self._labels = _LABELS[next(iter(self._kinds), 1)]
        self._table = Table(self._parts, len(self._labels) + _PIXELS)
        self.stored = len(self._table)
        lists += cifar_files.class_name_files(names[0])
        self.class_names = _class_names(lists, self._labels[-1][2])
        if skip_bad:
            self.leave_out_damaged(self._rows, self.stored * _PIXELS)

    def _add_file(self, name: str, split: str, spool: Spool) -> list[bytes]:
        codec = compression.codec_of(compression.head(name, 16))
        if cifar_files.is_archive(name, codec):
            batches, lists = cifar_files.unpack(name, codec, split)
            for member in list(batches):
                self._add_bytes(f"{member} in {name}", batches.pop(member))
            return lists
        head = compression.head(name, _HEAD, codec)
        signatures.refuse_others(name, head, "cifar")
        if _is_pickle(head):
            self._add_bytes(name, compression.read(name))
            return []
        content = Content(name, codec, spool)
        width = _width(name, head, content.size())
        file = FixedFile(content, width)
        self._add(name, file, width, file.remainder())
        return []

    def _add_bytes(self, name: str, data: bytes) -> None:
        if _is_pickle(data):
            rows = _from_pickle(name, data)
            self._add(name, _InMemory(name, rows, False), rows.shape[1], None)
            return
        width = _width(name, data[:_HEAD], len(data))
        count, rest = divmod(len(data), width)
        part = _InMemory(
            name, np.frombuffer(data, np.uint8, count * width).reshape(-1, width), True
        )
        tail = Skipped(part.locate(count), "the file ends inside that record") if rest else None
        self._add(name, part, width, tail)

    def _add(self, name: str, part: Rows, width: int, tail: Skipped | None) -> None:
        self._kinds.setdefault(width - _PIXELS, name)
        self._parts.append(part)
        self._tails += [tail] if tail else []

    def spec(self) -> dict[str, Spec]:
        labels = {field: Spec((), np.dtype(np.int64)) for field, _, _ in self._labels}
        return {"image": Spec((32, 32, 3), np.dtype(np.uint8))} | labels

    def nbytes(self) -> int:
        return self.fixed_bytes()

    def locate_stored(self, index: int) -> str:
        return self._table.locate(index)

    def read_stored(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        rows = self._rows(indices)
        planes = rows[:, -_PIXELS:].reshape(-1, 3, 32, 32)
        image = columns.aligned_empty((len(rows), 32, 32, 3), np.uint8)
        for channel in range(3):  # Several times faster than one transposed copy.
            image[..., channel] = planes[:, channel]
        labels = {
            field: rows[:, i].astype(np.int64) for i, (field, _, _) in enumerate(self._labels)
        }
        return {"image": image} | labels

    def _rows(self, indices: np.ndarray) -> np.ndarray:
        rows = self._table.read(indices)
        for at, (field, _, classes) in enumerate(self._labels):
            for row in np.flatnonzero(rows[:, at] >= classes):
                raise ValueError(
                    f"Cannot read {self.locate_stored(int(indices[row]))}: its {field} is "
                    f"{rows[row, at]}, and there are {classes} classes. {SKIP_HINT}"
                )
        return rows


def _is_pickle(head: bytes) -> bool:
    """No binary record begins so: its first byte is a label below 20."""
    return re.match(rb"\x80[\x02-\x05]|\(dp\d|\}q", head) is not None


def _width(name: str, head: bytes, size: int) -> int:
    """The size of a record, told by where the labels lie, the file's size and last its name."""

    def fit(width: int) -> tuple[bool, float, bool]:
        starts = np.arange(0, len(head) - 1, width)
        data = np.frombuffer(head, np.uint8)
        valid = [data[starts + i] < n for i, (_, _, n) in enumerate(_LABELS[width - _PIXELS])]
        share = float(np.all(valid, axis=0).mean()) if len(starts) else 0.0
        named = re.search(r"(^|[/\\])(train|test)\.bin", name) is not None
        return share >= 0.5 and size % width == 0, share, named == (width == _PIXELS + 2)

    width = max((_PIXELS + 1, _PIXELS + 2), key=fit)
    if size < _PIXELS or fit(width)[1] < 0.5:
        raise ValueError(
            f"{name} ({size:,} bytes) is not a CIFAR file. Expected a pickle, an archive, or "
            "records of 3,073 or 3,074 bytes that begin with a label."
        )
    return width


def _fields(data: bytes) -> dict[Any, Any]:
    batch = pickles.load(data)
    if not isinstance(batch, dict):
        raise ValueError(f"it holds a {type(batch).__name__}, not a dict")
    return {k.decode("latin-1") if isinstance(k, bytes) else k: v for k, v in batch.items()}


def _from_pickle(name: str, data: bytes) -> np.ndarray:
    try:
        batch = _fields(data)
        layout = _LABELS[2 if "fine_labels" in batch else 1]
        pixels = pickles.array(batch.get("data"))
        if not isinstance(pixels, np.ndarray) or pixels.shape[1:] != (_PIXELS,):
            raise ValueError(f"it lacks 'data', an array of shape (N, {_PIXELS})")
        if pixels.dtype != np.uint8:
            raise ValueError(f"its 'data' is {pixels.dtype}, not uint8")
        rows = np.empty((len(pixels), len(layout) + _PIXELS), np.uint8)
        rows[:, len(layout) :] = pixels
        for at, (_, key, _) in enumerate(layout):
            rows[:, at] = _label_bytes(pickles.array(batch.get(key)), key, len(rows))
        return rows
    except ValueError as error:
        raise ValueError(f"Cannot read {name} as a CIFAR pickle: {error}.") from None


def _label_bytes(labels: Any, key: str, count: int) -> list[int]:
    labels = labels.ravel().tolist() if isinstance(labels, np.ndarray) else labels
    if not isinstance(labels, list) or len(labels) != count:
        raise ValueError(f"it lacks {key!r}, one for each of its {count} images")
    if not all(type(label) is int and 0 <= label < 256 for label in labels):
        raise ValueError(f"its {key!r} are not all numbers of classes")
    return labels


def _class_names(lists: Iterable[bytes], classes: int) -> tuple[str, ...]:
    for data in lists:
        try:
            if _is_pickle(data):
                meta = _fields(data)
                found = meta.get("label_names") or meta.get("fine_label_names") or []
                names = [name.decode() if isinstance(name, bytes) else name for name in found]
            else:
                names = [line.strip() for line in data.decode("utf-8-sig").splitlines()]
        except (ValueError, TypeError):
            continue
        names = [name for name in names if name and isinstance(name, str)]
        if len(names) == classes:
            return tuple(names)
    return _CIFAR10 if classes == 10 else tuple(map(str, range(classes)))
