"""`read_image_folder`: a source of files' bytes, with the decoder after it."""

import hashlib
import itertools
import json
import os
from collections.abc import Sequence

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.damage import SkipBad, located
from jaxdata._adapters.images import DecodeImages
from jaxdata._adapters.transformed import Transformed
from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources import base, image_classes
from jaxdata._storage import paths, urls
from jaxdata._storage.files import read_all, stamp
from jaxdata._threads import concurrency
from jaxdata.io import _arguments, _open
from jaxdata.io._decoder import Decoder
from jaxdata.io._picture import Unreadable

# A guess, which decides only how many files `skip_bad` gives to a thread at once.
_FILE_BYTES = 1 << 15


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
    decoder = _arguments.fitting(size, channels=channels, fit=fit, crop_fraction=crop_fraction)
    decode, skip_bad = _arguments.flag(decode, "decode"), _arguments.flag(skip_bad, "skip_bad")
    if not decode and decoder != Decoder():
        raise ValueError(
            "With decode=False, size, channels and fit have no effect. Pass them to the function "
            "of jaxdata.io that decodes the bytes."
        )
    folder = ClassFolder(image_classes.IMAGES, paths.items(path, storage_options), class_names)
    source: BuiltinSource = folder
    if skip_bad:
        source = SkipBad(folder, folder.check, *folder.checking)
    return base.dataset(Transformed(source, DecodeImages(decoder)) if decode else source)


class ClassFolder(BuiltinSource):
    """Each file's bytes and label. Only the files' names stay in memory."""

    can_be_held = False

    def __init__(
        self, media: image_classes.Media, typed: list[str], class_names: Sequence[str] | None
    ) -> None:
        names, groups = image_classes.find(media, typed, class_names)
        more = f" and {len(typed) - 1} more" if len(typed) > 1 else ""
        self._reader = f"read_{media.field}_folder"
        self.name, self.class_names = f"{self._reader}({typed[0]!r}{more})", tuple(names)
        self.in_class_order = sum(map(bool, groups)) > 1
        found = list(itertools.chain(*groups))
        self._files = _Urls(found) if any(map(paths.is_url, typed)) else _Paths(found)
        self._labels = np.repeat(np.arange(len(groups), dtype=np.int64), list(map(len, groups)))
        self._fields = {
            media.field: Spec((), np.dtype(object)),
            "label": Spec((), self._labels.dtype),
        }

    def __len__(self) -> int:
        return len(self._labels)

    def spec(self) -> Tree:
        return dict(self._fields)

    def read(self, indices: np.ndarray) -> Columns:
        return {
            field: self._labels[indices] if field == "label" else self._contents(indices)
            for field in self._fields
        }

    def only(self, field: str) -> BuiltinSource:
        known = field in self._fields
        return self.narrowed(_fields={field: self._fields[field]}) if known else self

    def sample(self, indices: np.ndarray) -> Columns:
        return {"file": self._contents(indices), "label": self._labels[indices]}

    def locate(self, index: int) -> str:
        return self._files[index]

    def files(self) -> Sequence[str]:
        return self._files

    def fingerprint(self) -> tuple[object, ...]:
        digest = hashlib.sha256(self._labels.tobytes())
        for file in self._files:
            digest.update(ascii(stamp(file)).encode())
        return self._reader, self.class_names, digest.hexdigest()

    @property
    def checking(self) -> tuple[int, int]:
        """For `SkipBad`: about how many bytes it holds, and how many threads may check them."""
        return len(self) * _FILE_BYTES, concurrency.most_threads()

    def check(self, indices: np.ndarray) -> None:
        """Raises ValueError for a damaged image, which a lost permission or connection is not."""
        try:
            for content in self._stored(indices):
                picture = _open.open_image(content, None)
                picture.pixels(picture.most_shrink)
        except FileNotFoundError as error:
            raise Unreadable("it does not exist, or is a broken link") from error

    def _contents(self, indices: np.ndarray) -> np.ndarray:
        contents = []
        for file in self._stored(indices):
            try:
                contents.append(file if isinstance(file, bytes) else _open.read(file))
            except Unreadable as error:
                raise located(error, str(file), DecodeImages.advice) from None
        return columns.objects(contents)

    def _stored(self, indices: np.ndarray) -> Sequence[str | bytes]:
        """Local files' names, or the bytes of remote ones, which are asked for all at once."""
        names = [self._files[index] for index in indices.tolist()]
        return read_all(names) if isinstance(self._files, _Urls) else names


class _Paths(Sequence[str]):
    """Many paths in one buffer, which takes a third of the memory of a list."""

    def __init__(self, names: Sequence[str]) -> None:
        self._prefix = os.path.commonprefix(names)  # noqa: RUF071 (any prefix will do)
        rests = [os.fsencode(name[len(self._prefix) :]) for name in names]
        self._text = b"".join(rests)
        self._bounds = np.cumsum([0, *map(len, rests)])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        return self._prefix + os.fsdecode(self._text[self._bounds[index] : self._bounds[index + 1]])


class _Urls(_Paths):
    """With the credentials of each, and the size and version that its listing told."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._accesses = [getattr(name, "access", None) for name in names]
        found = (getattr(name, "found", None) for name in names)
        self._found = _Paths(
            [json.dumps(f and (f.size, f.ranged, f.nonce, *f.marks)) for f in found]
        )

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        name, access = super().__getitem__(index), self._accesses[index]
        told = json.loads(self._found[index])
        found = told and urls.Found(False, told[0], tuple(told[3:]), told[1], told[2])
        return urls.Url(name, access, found) if access else name
