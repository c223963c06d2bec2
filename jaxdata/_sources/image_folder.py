"""`read_image_folder` and `read_audio_folder`: files' bytes, with a decoder after them."""

import hashlib
import itertools
import marshal
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.damage import SKIP_HINT, SkipBad, located
from jaxdata._adapters.images import DecodeImages
from jaxdata._adapters.transformed import Transform, Transformed
from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources import base, image_classes
from jaxdata._storage import paths, urls
from jaxdata._storage.files import read_all, stamp
from jaxdata._threads import concurrency
from jaxdata._threads.memo import Memo
from jaxdata.io import _arguments, _audio, _open
from jaxdata.io._decoder import Decoder
from jaxdata.io._picture import Unreadable

# A guess, which decides only how many files `skip_bad` gives to a thread at once.
_FILE_BYTES = 1 << 15
_MOST_COMPARED = 32
_SIZES = ("audio_length", "audio_rate")


def read_image_folder(
    path: paths.Paths,
    *,
    size: Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    channels: int | None = 3,
    fit: str = "stretch",
    crop_fraction: float = 1.0,
    decode: bool = True,
    skip_bad: bool = False,
    storage_options: paths.Options = None,
) -> Dataset:
    """The images in a folder that has one folder for each class, as `{"image", "label"}`.

    An image is uint8 (H, W, C) and upright, and a label is an int64 index into `ds.class_names`.
    Classes are sorted by name, or by value if all names are integers, and elements by class.
    Hidden entries and files without an image's suffix are ignored, and links are followed.

    Args:
        path: A folder or an fsspec URL. Several, as a list or a glob, are joined by class name. A
            glob or list of image files labels each by the folder that it is in.
        size, channels, fit, crop_fraction: As in `jaxdata.io.decode_image`. `batch` needs a `size`
            unless all images have the same.
        class_names: The classes in the order of their labels. A folder of images that is not listed
            is an error. By default a split such as `val` takes those of the `train` beside it.
        decode: With False, "image" is the file's bytes, for the decoders of `jaxdata.io`.
        skip_bad: Decode everything once now, and leave out what is damaged. A warning gives the
            count, and `ds.skipped` the files.
        storage_options: Arguments for the store's fsspec file system, such as its credentials.
    """
    decoder = _arguments.fitting(size, channels, fit, crop_fraction)
    if not _arguments.flag(decode, "decode") and decoder != Decoder():
        raise ValueError(
            "With decode=False, size, channels and fit have no effect. Pass them to the function "
            "of jaxdata.io that decodes the bytes."
        )
    folder = ClassFolder(image_classes.IMAGES, paths.items(path, storage_options), class_names)
    source = folder.sound(skip_bad, _check_image)
    return base.dataset(Transformed(source, DecodeImages(decoder)) if decode else source)


def read_audio_folder(
    path: paths.Paths,
    *,
    rate: int | None = None,
    class_names: Sequence[str] | None = None,
    skip_bad: bool = False,
    storage_options: paths.Options = None,
) -> Dataset:
    """The recordings in a folder that has one folder for each class. It needs the extra `audio`.

    An element has mono "audio", "audio_length" and "audio_rate", as `jaxdata.io.decode_audio` gives
    them for `rate`, and a "label". The other arguments are as in `read_image_folder`.
    """
    rate = _audio.checked_rate(rate)
    folder = ClassFolder(image_classes.RECORDINGS, paths.items(path, storage_options), class_names)
    source = folder.sound(skip_bad, lambda data: _audio.decoded(data, None))
    return base.dataset(Transformed(source, _DecodeAudio(rate)))


class WholeFiles(base.Fields):
    """Records that each have a file's bytes. Only the files' names stay in memory."""

    can_be_held = False

    def __init__(self, names: Sequence[str]) -> None:
        self._files, self._is_far = _Names(names), any(map(urls.is_url, names))
        self._memo = Memo()

    @property
    def _sizes(self) -> np.ndarray:
        """Of the files that this process has read."""
        return self._memo.get("sizes", lambda: np.full(len(self._files), -1))

    def locate(self, index: int) -> str:
        return self._files[index]

    def files(self) -> Sequence[str]:
        return self._files

    def file_with(self, data: bytes) -> str:
        """For an error below a stream: the file that these bytes were read from, if any."""
        names = map(self.locate, np.flatnonzero(self._sizes == len(data))[:_MOST_COMPARED])
        return " or ".join(name for name in names if _open.read(name) == data)

    def _contents(self, indices: np.ndarray) -> np.ndarray:
        contents = []
        for file in self._stored(indices):
            try:
                contents.append(_open.read(file))
            except Unreadable as error:
                raise located(error, str(file), SKIP_HINT) from None
        self._sizes[indices] = list(map(len, contents))
        return columns.objects(contents)

    def _stored(self, indices: np.ndarray) -> Sequence[str | bytes]:
        """Local files' names, or the bytes of remote ones, which are asked for all at once."""
        names = [self._files[index] for index in indices.tolist()]
        return read_all(names) if self._is_far else names

    def _digest(self, *parts: bytes) -> str:
        digest = hashlib.sha256()
        for part in itertools.chain(parts, (ascii(stamp(file)).encode() for file in self._files)):
            digest.update(part)
        return digest.hexdigest()


class ClassFolder(WholeFiles):
    def __init__(self, media: image_classes.Media, typed: list[str], class_names: Any) -> None:
        names, groups = image_classes.find(media, typed, class_names)
        super().__init__(list(itertools.chain(*groups)))
        more = f" and {len(typed) - 1} more" if len(typed) > 1 else ""
        self._reader = f"read_{media.field}_folder"
        self.name, self.class_names = f"{self._reader}({typed[0]!r}{more})", tuple(names)
        self.in_class_order = sum(map(bool, groups)) > 1
        self._labels = np.repeat(np.arange(len(groups), dtype=np.int64), list(map(len, groups)))
        self._spec = {media.field: Spec((), np.dtype(object)), "label": Spec((), np.dtype("i8"))}

    def __len__(self) -> int:
        return len(self._labels)

    def read(self, indices: np.ndarray) -> Columns:
        labels = self._labels[indices]
        return {key: labels if key == "label" else self._contents(indices) for key in self._spec}

    def sample(self, indices: np.ndarray) -> Columns:
        return {"file": self._contents(indices), "label": self._labels[indices]}

    def fingerprint(self) -> tuple[object, ...]:
        return self._reader, self.class_names, self._digest(self._labels.tobytes())

    def sound(self, skip_bad: bool, decode: Callable[[bytes], Any]) -> BuiltinSource:
        """With `skip_bad`, it lacks the files for which `decode` raises ValueError."""

        def check(indices: np.ndarray) -> None:
            try:
                for file in self._stored(indices):
                    decode(_open.read(file))
            except FileNotFoundError as error:  # A lost permission or connection is no damage.
                raise Unreadable("it does not exist, or is a broken link") from error

        if not _arguments.flag(skip_bad, "skip_bad"):
            return self
        return SkipBad(self, check, len(self) * _FILE_BYTES, concurrency.most_threads())


class _Names(Sequence[str]):
    """Many names in one buffer, which takes a third of the memory of a list.

    A URL keeps its credentials, and the size and version that its listing told.
    """

    def __init__(self, names: Sequence[str]) -> None:
        def packed(name: str) -> bytes:
            found = getattr(name, "found", None)
            told = found and (found.size, found.marks, found.ranged, found.nonce)
            return marshal.dumps((name[len(self._prefix) :], told), 2)

        self._prefix = os.path.commonprefix(names)  # noqa: RUF071 (any prefix will do)
        self._accesses = [getattr(name, "access", None) for name in names]
        rests = list(map(packed, names))
        self._text, self._bounds = b"".join(rests), np.cumsum([0, *map(len, rests)])

    def __len__(self) -> int:
        return len(self._accesses)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        rest, told = marshal.loads(self._text[self._bounds[index] : self._bounds[index + 1]])
        name, access = self._prefix + rest, self._accesses[index]
        return urls.Url(name, access, told and urls.Found(False, *told)) if access else name


def _check_image(data: bytes) -> None:
    picture = _open.open_image(data, None)
    picture.pixels(picture.most_shrink)


class _DecodeAudio(Transform):
    advice = SKIP_HINT

    def __init__(self, rate: int | None) -> None:
        self.rate = rate

    def __call__(self, rows: Columns) -> Columns:
        made = [_audio.decoded(data, self.rate) for data in rows["audio"]]
        sizes = np.array([(len(samples), rate) for samples, rate in made], np.int32)
        audio = columns.stack_rows([samples for samples, _ in made])
        return rows | {"audio": audio} | dict(zip(_SIZES, sizes.T.copy(), strict=True))

    def spec(self, element: Tree) -> Tree:
        sizes = dict.fromkeys(_SIZES, Spec((), np.dtype(np.int32)))
        return element | {"audio": Spec((None,), np.dtype(np.float32))} | sizes

    def inputs(self, field: str) -> Collection[str]:
        return ["audio"] if field.startswith("audio") else []

    def fingerprint(self) -> Any:
        return "decode_audio", self.rate
