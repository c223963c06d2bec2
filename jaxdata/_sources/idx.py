"""`read_idx`.

A file is two zero bytes, a code for the dtype, the rank, each size in four bytes, and then the
values. All is big-endian.
"""

import contextlib
import math
import re

import numpy as np

from jaxdata._adapters.damage import SkippedPart
from jaxdata._dataset import Dataset
from jaxdata._elements.trees import Spec
from jaxdata._sources import messages
from jaxdata._sources.base import Fields, FileSource, check_split, dataset
from jaxdata._sources.formats.fixed import FixedFile
from jaxdata._storage import compression, files, limits, paths
from jaxdata._storage.content import Content, Spool
from jaxdata._verbs import checks

_DTYPES = {8: ">u1", 9: ">i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NAME = re.compile(rf"(.*?)[-_.]?(images|labels)[-_.]idx\d?([-_.]\w+?)?{compression.SUFFIX}")
_SPLITS = {"train": r"train", "test": r"t10k|test"}
_MOST_CLASSES = 100_000


def read_idx(
    path: paths.Paths,
    split: str = "train",
    *,
    skip_bad: bool = False,
    storage_options: paths.Options = None,
) -> Dataset:
    """MNIST and its relatives, as `{"image": (H, W, 1) in the file's dtype, "label": int64}`.

    Args:
        path: A folder of IDX files, gzipped or not; a file of images; or a list of two files.
        split: `"train"` or `"test"`. It chooses among the files of a folder or glob.
        skip_bad: Leaves out the records that a truncated file lacks.
        storage_options: Arguments for the store's fsspec file system, such as its credentials.
    """
    path = paths.items(path, storage_options)
    return dataset(Idx(_find(path, check_split(split)), checks.flag(skip_bad, "skip_bad")))


class Idx(Fields, FileSource):
    def __init__(self, names: list[str], skip_bad: bool) -> None:
        super().__init__("read_idx", names, skip_bad, skip_bad)
        spool = Spool()
        both = [_IdxFile(name, spool) for name in self.files()]
        self._images, self._labels = images, labels = sorted(both, key=lambda a: -len(a.shape))
        # QMNIST has a row of numbers for each image, of which the first is the class.
        if not images.shape or len(labels.shape) > 1 or labels.dtype.kind == "f":
            raise ValueError(
                f"Expected a file of images and one of integer labels. {images.path} has records "
                f"of shape {images.shape}, and {labels.path} of shape {labels.shape} and dtype "
                f"{labels.dtype.name}."
            )
        if images.count != labels.count:
            raise ValueError(
                f"{images.path} has {images.count} images, but {labels.path} has {labels.count} "
                "labels. Pass files of the same split."
            )
        if lacking := images.count - len(self):
            reason = f"the file ends there, and lacks {lacking} of its records"
            self.report(SkippedPart(min(images, labels, key=len).locate(len(self)), reason))
        shape = (*images.shape, 1) if len(images.shape) == 2 else images.shape
        self._spec = {"image": Spec(shape, np.dtype(images.dtype.name))}
        self._spec["label"] = Spec((), np.dtype(np.int64))
        classes = int(self._column("label", np.arange(len(self))).max(initial=-1)) + 1
        if len(self) and classes <= _MOST_CLASSES:
            self.class_names = tuple(map(str, range(classes)))

    def __len__(self) -> int:
        return min(len(self._images), len(self._labels))

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {field: self._column(field, indices) for field in self._spec}

    def locate(self, index: int) -> str:
        return self._images.locate(index)

    def nbytes(self) -> int | None:
        return self.fixed_bytes()

    def _column(self, field: str, indices: np.ndarray) -> np.ndarray:
        file, spec = self._images if field == "image" else self._labels, self._spec[field]
        values = file.read(indices).view(file.dtype)
        values = values.reshape(len(indices), *spec.shape) if spec.shape else values[:, 0]
        return values.astype(spec.dtype, order="C", copy=False)


class _IdxFile(FixedFile):
    """`count` is the number of records that the header promises."""

    def __init__(self, name: str, spool: Spool) -> None:
        codec = compression.codec_of(compression.head(name, 16))
        head = compression.head(name, 20, codec)
        if len(head) < 8 or head[:2] != b"\0\0" or head[2] not in _DTYPES or not 0 < head[3] < 5:
            raise ValueError(f"{name} is not an IDX file of 1 to 4 axes. It begins {head[:8]!r}.")
        if len(head) < (start := 4 + 4 * head[3]):
            raise ValueError(f"{name} ends at offset {len(head)}, inside its header.")
        self.count, *shape = np.frombuffer(head[4:start], ">u4").tolist()
        self.shape, self.dtype = tuple(shape), np.dtype(_DTYPES[head[2]])
        width = math.prod(shape) * self.dtype.itemsize
        if not width:
            raise ValueError(f"{name} is damaged at offset 8: its records have shape {self.shape}.")
        limits.check_record(name, width)
        expected = start + self.count * width
        if codec:
            limits.check_expansion(name, files.size_of(name), expected)
        content = Content(name, codec, spool)
        if content.size() > expected:
            raise ValueError(
                f"{name} should end at {content.where(expected)}, after its {self.count} records "
                f"of shape {self.shape}, but has {content.size():,} bytes."
            )
        super().__init__(content, width, start)


def _find(typed: list[str], split: str) -> list[str]:
    """A file of images and a file of labels."""
    matches = paths.expand(typed)
    if not any(map(paths.is_folder, matches)):
        if len(typed) == len(matches) == 2:
            return matches
        if len(matches) == 1:
            if split == "test" and "train" in paths.base(matches[0]).lower():
                raise ValueError(f"{matches[0]} is training data, but split='test'.")
            return [matches[0], _partner(matches[0])]
    names = paths.files(matches)
    return [_choose(names, role, split, messages.listing(typed)) for role in ("images", "labels")]


def _choose(names: list[str], role: str, split: str, origin: str) -> str:
    found: dict[tuple[str, str], str] = {}
    for name in sorted(names, key=len):  # The plain file comes before its compressed twin.
        match = _NAME.fullmatch(paths.base(name).lower())
        if match and match[2] == role and re.search(_SPLITS[split], match[1]):
            # Some archives wrap a second copy of each file in a folder of its own name.
            folder = re.sub(r"[^/\\]*idx[^/\\]*ubyte[^/\\]*/?", "", name)
            found.setdefault((folder.replace(paths.base(name), ""), match[1]), name)
    if len(found) > 1:
        raise ValueError(
            f"{origin} holds several files of {split} {role}: {messages.listing(found.values())}. "
            "Pass one file of images."
        )
    if not found:
        usual = f"{_SPLITS[split].partition('|')[0]}-{role}-idx{3 if role == 'images' else 1}"
        raise FileNotFoundError(
            f"{origin} holds no file of {split} {role}, such as {usual}-ubyte. It has "
            f"{messages.listing(map(paths.base, names))}. Check split, or for other names, pass "
            "[images, labels]."
        )
    return next(iter(found.values()))


def _partner(images: str) -> str:
    base = paths.base(images)
    before, _, after = images.rpartition(base)
    match = _NAME.fullmatch(base.lower())
    if match and match[2] == "images":
        if paths.is_url(images):  # A web server may not list its folders.
            usual = [f"labels{gap}idx1-ubyte{end}" for end in ("", ".gz") for gap in "-."]
            start = before + base[: match.start(2)]
            beside = [paths.like(images, start + name + after) for name in usual]
        else:
            beside = sorted((name for name, inner in paths.children(before) if not inner), key=len)
        for name in beside:
            other = _NAME.fullmatch(paths.base(name).lower())
            if other and (other[1], other[2]) == (match[1], "labels"):
                with contextlib.suppress(FileNotFoundError):
                    return paths.expand(name)[0]
    raise FileNotFoundError(
        f"Found no labels to go with {images}. Pass its folder, or the list [images, labels]."
    )
