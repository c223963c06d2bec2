"""`read_cifar`.

A binary record is a label byte (for CIFAR-100, a coarse and a fine one), then three planes of
32x32 bytes. Pickles are brought into that form.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.damage import SKIP_HINT, SkipBad, located
from jaxdata._dataset import Dataset
from jaxdata._elements import buffers
from jaxdata._elements.trees import Spec
from jaxdata._sources import cifar_files
from jaxdata._sources.base import FileSource, check_split, dataset
from jaxdata._sources.formats import pickles, signatures
from jaxdata._sources.formats.fixed import FixedFile, read_rows
from jaxdata._sources.formats.shards import Shards
from jaxdata._storage import compression, paths
from jaxdata._storage.content import Content, Spool
from jaxdata._storage.paths import Paths
from jaxdata._verbs import checks

_PIXELS = 3 * 32 * 32
# For each number of label bytes: their fields, keys in a pickle, and numbers of classes.
_LABELS = {
    1: [("label", "labels", 10)],
    2: [("coarse_label", "coarse_labels", 20), ("label", "fine_labels", 100)],
}
_CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
_HEAD = 64 * (_PIXELS + 2)


def read_cifar(
    path: Paths,
    split: str = "train",
    *,
    skip_bad: bool = False,
    storage_options: paths.Options = None,
) -> Dataset:
    """CIFAR-10 or CIFAR-100, as `{"image": uint8 (32, 32, 3), "label": int64}`.

    As in tfds, CIFAR-100 also has `"coarse_label"`.

    Args:
        path: Binary files or Python pickles, a folder of them, or the archive as downloaded.
        split: `"train"` or `"test"`. It chooses among the files of a folder, glob or archive.
        skip_bad: Leaves out cut records, impossible labels and unreadable files.
        storage_options: Arguments for the store's fsspec file system, such as its credentials.
    """
    path = paths.items(path, storage_options)
    source = Cifar(path, check_split(split), checks.flag(skip_bad, "skip_bad"))
    return dataset(SkipBad(source, source.only("label").read) if skip_bad else source)


class Cifar(FileSource):
    def __init__(self, path: Paths, split: str, skip_bad: bool) -> None:
        names = cifar_files.find(path, split)
        super().__init__("read_cifar", names, (split, skip_bad), skip_bad)
        batches: list[FixedFile] = []
        spool, lists = Spool(), []
        for name in self.files():
            with self.opening(name):
                codec = compression.codec_of(compression.head(name, 16))
                if cifar_files.is_archive(name, codec):
                    members, inside = cifar_files.unpack(name, codec, split)
                    batches += [_parse(f"{m} in {name}", members.pop(m)) for m in list(members)]
                    lists += inside
                else:
                    batches.append(_open(name, codec, spool))
        kinds = {batch.width - _PIXELS: batch.path for batch in reversed(batches)}
        if len(kinds) > 1:
            raise ValueError(f"{kinds[1]} is CIFAR-10, but {kinds[2]} is CIFAR-100.")
        for rest in filter(None, map(FixedFile.remainder, batches)):
            self.report(rest)
        self._shards, self._labels = Shards.of(batches), _LABELS[next(iter(kinds), 1)]
        self._spec = {"image": Spec((32, 32, 3), np.dtype(np.uint8))}
        self._spec |= {field: Spec((), np.dtype(np.int64)) for field, _, _ in self._labels}
        lists += cifar_files.class_name_files(names[0])
        self.class_names = _class_names(lists, self._labels[-1][2])

    def __len__(self) -> int:
        return len(self._shards)

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        has_image, made = "image" in self._spec, {}
        rows = read_rows(self._shards, indices, slice(None if has_image else len(self._labels)))
        for at, (field, _, classes) in enumerate(self._labels):
            made[field] = rows[:, at].astype(np.int64)
            for row in np.flatnonzero(made[field] >= classes):
                error = ValueError(f"its {field} is {rows[row, at]}, but {classes} classes exist")
                raise located(error, self.locate(int(indices[row])), SKIP_HINT)
        if has_image:
            planes = rows[:, -_PIXELS:].reshape(-1, 3, 32, 32)
            made["image"] = image = buffers.empty((len(rows), 32, 32, 3), np.uint8)
            for channel in range(3):  # Several times faster than one transposed copy.
                image[..., channel] = planes[:, channel]
        return {field: made[field] for field in self._spec}

    def spec(self) -> dict[str, Spec]:
        return self._spec

    def locate(self, index: int) -> str:
        return self._shards.locate(index)

    def only(self, field: str) -> "Cifar":
        return self.narrowed(_spec={field: self._spec[field]}) if field in self._spec else self

    def nbytes(self) -> int | None:
        return self.fixed_bytes()


class _Unpacked(NamedTuple):
    """Records in memory, in place of a `Content`."""

    path: str
    data: Any
    has_offsets: bool

    def size(self) -> int:
        return len(self.data)

    def view(self) -> memoryview:
        return memoryview(self.data)

    def where(self, offset: int) -> str:
        return f"offset {offset}" if self.has_offsets else ""

    def check(self) -> None:
        """They cannot change."""


def _open(name: str, codec: str | None, spool: Spool) -> FixedFile:
    head = compression.head(name, _HEAD, codec)
    signatures.refuse_others(name, head, "cifar")
    if _is_pickle(head):
        return _parse(name, compression.read(name))
    content = Content(name, codec, spool)
    return FixedFile(content, _width(name, head, content.size()))


def _parse(name: str, data: bytes) -> FixedFile:
    if not _is_pickle(data):
        return FixedFile(_Unpacked(name, data, True), _width(name, data[:_HEAD], len(data)))
    rows = _from_pickle(name, data)
    return FixedFile(_Unpacked(name, rows.ravel(), False), rows.shape[1])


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
    return tuple(_CIFAR10.split() if classes == 10 else map(str, range(classes)))
