"""`read_cifar`.

A binary record is a label byte (for CIFAR-100, a coarse and a fine one), then three planes of
32x32 bytes. Pickles are brought into that form.
"""

import contextlib
import functools
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.damage import SKIP_HINT, SkipBad, located
from jaxdata._dataset import Dataset
from jaxdata._elements import buffers
from jaxdata._elements.trees import Spec
from jaxdata._sources import messages
from jaxdata._sources.base import Fields, FileSource, check_split, dataset
from jaxdata._sources.formats import pickles, signatures, tar
from jaxdata._sources.formats.fixed import FixedFile, read_rows
from jaxdata._sources.formats.shards import Shards
from jaxdata._storage import compression, faults, file_sets, files, limits, paths
from jaxdata._storage.content import Content, Spool
from jaxdata._verbs import checks

_PIXELS = 3 * 32 * 32
# For each number of label bytes: their fields, keys in a pickle, and numbers of classes.
_LABELS = {
    1: [("label", "labels", 10)],
    2: [("coarse_label", "coarse_labels", 20), ("label", "fine_labels", 100)],
}
_CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
_HEAD = 64 * (_PIXELS + 2)
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(dp\d|\}q")  # A binary record begins with a byte below 20.
_ARCHIVE = re.compile(r"cifar.*\.(t?gz|tar|zip)$", re.I)
_BATCH = rf"(\.bin)?{compression.SUFFIX}"
_SPLITS = {"train": rf"(data_batch_\d+|train){_BATCH}", "test": rf"(test_batch|test){_BATCH}"}
_NAME_FILES = ("batches.meta.txt", "fine_label_names.txt", "batches.meta", "meta")


def read_cifar(
    path: paths.Paths,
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
        skip_bad: Leaves out truncated records, impossible labels and unreadable files.
        storage_options: Arguments for the store's fsspec file system, such as its credentials.
    """
    names = _find(paths.items(path, storage_options), check_split(split))
    source = Cifar(names, split, checks.flag(skip_bad, "skip_bad"))
    return dataset(SkipBad(source, source.only("label").read) if skip_bad else source)


class Cifar(Fields, FileSource):
    def __init__(self, names: list[str], split: str, skip_bad: bool) -> None:
        super().__init__("read_cifar", names, (split, skip_bad), skip_bad)
        batches: list[FixedFile] = []
        spool, lists = Spool(), list[bytes]()
        for name in self.files():
            with self.opening(name):
                batches += _batches(name, split, spool, lists)
        kinds = {batch.width - _PIXELS: batch.path for batch in reversed(batches)}
        if len(kinds) > 1:
            raise ValueError(f"{kinds[1]} is CIFAR-10, but {kinds[2]} is CIFAR-100.")
        for rest in filter(None, map(FixedFile.remainder, batches)):
            self.report(rest)
        self._shards, self._labels = Shards.of(batches), _LABELS[next(iter(kinds), 1)]
        self._spec = {"image": Spec((32, 32, 3), np.dtype(np.uint8))}
        self._spec |= {field: Spec((), np.dtype(np.int64)) for field, _, _ in self._labels}
        for base in _NAME_FILES:
            # A bucket that cannot be listed answers "forbidden" for a name that it lacks.
            with contextlib.suppress(*faults.ABSENT, *[PermissionError] * paths.is_url(names[0])):
                lists.append(files.read_bytes(paths.like(names[0], _renamed(names[0], base))))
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

    def locate(self, index: int) -> str:
        return self._shards.locate(index)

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


def _find(typed_paths: list[str], split: str) -> list[str]:
    """Batch files and archives."""
    found = []
    for typed in typed_paths:
        matches = paths.expand(typed)
        if len(matches) > 1 or paths.is_folder(matches[0]):
            matches = _choose(paths.files(matches), split, typed)
        elif split == "test" and _split_of(matches[0]) == "train":
            raise ValueError(f"{typed} is training data, but split='test'. Pass its folder.")
        found += matches
    if {"train", "test"} <= set(map(_split_of, found)):
        raise ValueError(
            f"The list has both training and test files: {messages.listing(map(paths.base, found))}"
            ". Pass their folder and a split. For both, concatenate the two Datasets."
        )
    return found


def _choose(names: list[str], split: str, origin: str) -> list[str]:
    """Among all that a folder or an archive holds, one copy of the split."""
    bases = {name: paths.base(name).lower() for name in names}
    binary = [name for name in names if re.search(rf"\.bin{_BATCH}$", bases[name])]
    if any(map(_split_of, names)):
        chosen = [name for name in names if _split_of(name) == split]
    elif binary:
        chosen = [name for name in binary if ("test" in bases[name]) == (split == "test")]
        file_sets.check_splits(origin, chosen)
    elif chosen := [name for name in names if _ARCHIVE.search(bases[name])]:
        return [_one_dataset(chosen, origin)]
    if not chosen:
        usual = "data_batch_1" if split == "train" else "test_batch"
        raise FileNotFoundError(
            f"{origin} holds no CIFAR {split} files, such as {usual} or {split}, with or without "
            f".bin. It has {messages.listing(map(paths.base, names)) or 'nothing'}. "
            "For class folders of images, use read_image_folder."
        )
    folder = _one_dataset(sorted({_renamed(name, "") for name in chosen}), origin)
    by_stem: dict[str, str] = {}
    # A batch may be there in several forms. The plain binary one is the cheapest to read.
    for name in sorted(chosen, key=lambda name: not name.lower().endswith(".bin")):
        if _renamed(name, "") == folder:
            by_stem.setdefault(re.sub(_BATCH + "$", "", bases[name]), name)
    numbers = {int(stem[11:]) for stem in by_stem if re.fullmatch(r"data_batch_\d+", stem)}
    gaps = sorted(set(range(1, min(max(numbers | {0}), 6))) - numbers)
    if gaps and not re.search(r"[?[]", paths.base(origin)):  # Such a glob picks some on purpose.
        raise faults.Refused(f"{origin} lacks data_batch_{gaps[0]}. If so meant, list the files.")
    return [by_stem[stem] for stem in sorted(by_stem)]


def _split_of(name: str) -> str | None:
    base = paths.base(name).lower()
    return next((split for split, usual in _SPLITS.items() if re.fullmatch(usual, base)), None)


def _renamed(name: str, base: str) -> str:
    return base.join(name.rsplit(paths.base(name), 1))


def _one_dataset(places: list[str], origin: str) -> str:
    """The first of some folders or archives, if they are forms of the same set."""
    marks = [re.findall(r"cifar-(100?)-(?:batches-|binary|python)", place) for place in places]
    if len(places) > 1 and not (all(marks) and len({mark[-1] for mark in marks}) == 1):
        raise ValueError(f"{origin} holds several datasets: {messages.listing(places)}. Pass one.")
    return places[0]


def _batches(name: str, split: str, spool: Spool, lists: list[bytes]) -> list[FixedFile]:
    """A file's, or an archive's of the split. What may list its classes is added to `lists`."""
    codec = compression.codec_of(compression.head(name, 16))
    if codec != "zip" and (head := compression.head(name, _HEAD, codec))[257:262] != b"ustar":
        signatures.refuse_others(name, head, "cifar")
        if _PICKLE.match(head):
            return [_parse(name, compression.read(name))]
        content = Content(name, codec, spool)
        return [FixedFile(content, _width(name, head, content.size()))]
    inside, kept, total = [], {}, 0
    members = _zipped(name) if codec == "zip" else tar.regular_files(name, codec)
    try:
        for member, size, read in members:
            if paths.is_litter(base := posixpath.basename(member)) or _ARCHIVE.search(base):
                continue
            inside.append(member)
            own = _split_of(member)
            if own == split or base in _NAME_FILES or (not own and ".bin" in base.lower()):
                if (total := total + size) > limits.FREE_EXPANSION_BYTES:
                    raise faults.Refused(
                        f"The CIFAR files in {name} take over {limits.FREE_EXPANSION_BYTES:,} "
                        "bytes, the limit for an archive. Extract it, and pass the folder."
                    )
                kept[member] = read()
    except compression.ZIP_ERRORS as error:
        raise ValueError(f"{name} is damaged: {error}.") from None
    lists += [kept[member] for member in kept if posixpath.basename(member) in _NAME_FILES]
    return [_parse(f"{each} in {name}", kept.pop(each)) for each in _choose(inside, split, name)]


def _zipped(name: str) -> Iterator[tuple[str, int, Any]]:
    with files.open_stream(name) as file:
        archive, members = compression.open_zip(name, file)
        for info in members:
            yield info.filename, info.file_size, functools.partial(archive.read, info)


def _parse(name: str, data: bytes) -> FixedFile:
    if not _PICKLE.match(data):
        return FixedFile(_Unpacked(name, data, True), _width(name, data[:_HEAD], len(data)))
    try:
        batch = _fields(data)
        pixels = pickles.array(batch.get("data"))
        if not isinstance(pixels, np.ndarray) or pixels.shape[1:] != (_PIXELS,):
            raise ValueError(f"it lacks 'data', an array of shape (N, {_PIXELS})")
        if pixels.dtype != np.uint8:
            raise ValueError(f"its 'data' is {pixels.dtype}, not uint8")
        layout = _LABELS[2 if "fine_labels" in batch else 1]
        labels = [_label_bytes(batch, key, len(pixels)) for _, key, _ in layout]
    except ValueError as error:
        raise ValueError(f"Cannot read {name} as a CIFAR pickle: {error}.") from None
    rows = np.column_stack([*labels, pixels])
    return FixedFile(_Unpacked(name, rows.ravel(), False), rows.shape[1])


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


def _label_bytes(batch: dict[Any, Any], key: str, count: int) -> np.ndarray:
    labels = pickles.array(batch.get(key))
    labels = labels.ravel().tolist() if isinstance(labels, np.ndarray) else labels
    if not isinstance(labels, list) or len(labels) != count:
        raise ValueError(f"it lacks {key!r}, one for each of its {count} images")
    if not all(type(label) is int and 0 <= label < 256 for label in labels):
        raise ValueError(f"its {key!r} are not all numbers of classes")
    return np.array(labels, np.uint8)


def _class_names(lists: Iterable[bytes], classes: int) -> tuple[str, ...]:
    for data in lists:
        with contextlib.suppress(ValueError, TypeError):
            if _PICKLE.match(data):
                meta = _fields(data)
                found = meta.get("label_names") or meta.get("fine_label_names") or []
                names = [name.decode() if isinstance(name, bytes) else name for name in found]
            else:
                names = [line.strip() for line in data.decode("utf-8-sig").splitlines()]
            if len(names := [name for name in names if name and isinstance(name, str)]) == classes:
                return tuple(names)
    return tuple(_CIFAR10.split() if classes == 10 else map(str, range(classes)))
