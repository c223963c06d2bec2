"""The source behind `read_image_folder`. It keeps the files' names, and no pixels."""

import concurrent.futures
import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Column, Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._storage.files import read_bytes, stamp
from jaxdata._threads import concurrency, progress
from jaxdata.io import _decode, _inputs, _window
from jaxdata.io._picture import Unreadable
from jaxdata.source import Skipped, Source

_CHECKED_AT_ONCE = 64


class Options(NamedTuple):
    decode: bool
    size: tuple[int, int] | None
    channels: int | None
    fit: str
    crop_fraction: float


class Names(Sequence[str]):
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


class ImageFolder(Source):
    def __init__(
        self,
        name: str,
        class_names: Sequence[str],
        files: Sequence[str],
        labels: np.ndarray,
        options: Options,
    ) -> None:
        self.name, self.class_names = name, tuple(class_names)
        self._files, self._labels, self._options = Names(files), labels, options
        steps = np.diff(labels)
        self.in_class_order = bool(steps.any() and (steps >= 0).all())

    def __len__(self) -> int:
        return len(self._labels)

    def spec(self) -> Tree:
        decode, size, channels, *_ = self._options
        image = Spec((*(size or (None, None)), channels), np.dtype(np.uint8))
        return {
            "image": image if decode else Spec((), np.dtype(object)),
            "label": Spec((), self._labels.dtype),
        }

    def locate(self, index: int) -> str:
        return self._files[index]

    def fingerprint(self) -> tuple[object, ...]:
        digest = hashlib.sha256(self._labels.tobytes())
        for file in self._files:
            digest.update(ascii(stamp(file)).encode())
        return "read_image_folder", tuple(self._options), self.class_names, digest.hexdigest()

    def read(self, indices: np.ndarray) -> Columns:
        files = [self._files[index] for index in indices.tolist()]
        return {"image": self._images(files), "label": self._labels[indices]}

    def sample(self, indices: np.ndarray) -> Columns:
        """Not pixels, which change with `size` and with the decoder's version."""
        files = [read_bytes(self._files[index]) for index in indices.tolist()]
        return {"file": columns.objects(files), "label": self._labels[indices]}

    def _images(self, files: list[str]) -> Column:
        decode, size, channels, *_ = self._options
        if not decode:
            return columns.objects([self._image(file) for file in files])
        if not (size and channels):
            return columns.stack_rows([np.array(self._image(file), order="C") for file in files])
        out = columns.aligned_empty((len(files), *size, channels), np.uint8)
        for row, file in zip(out, files, strict=True):
            row[...] = self._image(file)
        return out

    def _image(self, file: str) -> np.ndarray | bytes:
        try:
            if not self._options.decode:
                return _inputs.read(file)
            return _decode.render(file, self._layout, self._options.channels, upright=True)[0]
        except Unreadable as error:
            raise ValueError(
                f"Cannot decode {file}: {error}. Replace the file, or pass skip_bad=True to leave "
                "out all that are damaged."
            ) from None

    def _layout(self, frame: tuple[int, int]) -> _window.Layout:
        _, size, _, fit, crop_fraction = self._options
        return _window.fitted(frame, size, fit, crop_fraction)

    def leave_out_damaged(self) -> None:
        """Decodes every file once, on all cores."""
        files = list(self._files)
        chunks = [files[i : i + _CHECKED_AT_ONCE] for i in range(0, len(files), _CHECKED_AT_ONCE)]
        reasons: list[str | None] = []
        pool = concurrent.futures.ThreadPoolExecutor(concurrency.most_threads())
        bar = progress.Bar(total=len(files), desc=f"Checking {self.name}", unit=" images")
        try:
            for found in pool.map(lambda chunk: list(map(_damage, chunk)), chunks):
                reasons += found
                bar.update(len(found))
        finally:
            pool.shutdown(cancel_futures=True)
            bar.close()
        checked = list(zip(files, reasons, strict=True))
        self.skipped = tuple(Skipped(file, reason) for file, reason in checked if reason)
        self._files = Names([file for file, reason in checked if not reason])
        self._labels = self._labels[[not reason for reason in reasons]]


def _damage(file: str) -> str | None:
    """A lost permission or connection is not the file's fault, and is raised."""
    try:
        picture = _inputs.open_image(file, None)
        picture.pixels(picture.shrinks[0])
    except Unreadable as error:
        return str(error)
    except FileNotFoundError:
        return "it does not exist, or is a broken link"
    return None
