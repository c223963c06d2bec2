"""ArrayRecord files, through the `array_record` package, which checks their checksums."""

import collections
import contextlib
import errno
import os
import pathlib
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._sources.formats import riegeli
from jaxdata._storage import paths
from jaxdata._storage.files import open_stream, pin

# Opening a file parses its whole index, so readers are kept. Each holds a file descriptor.
_MOST_IDLE = 128
_idle: collections.OrderedDict[int, Any] = collections.OrderedDict()


class ArrayRecordFile:
    """Random access to one file, from any thread."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = pin(path)
        self._length: int | None = None
        self._lock = threading.Lock()
        weakref.finalize(self, _idle.pop, id(self), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __len__(self) -> int:
        if self._length is None:
            with self._reader() as reader:
                length = reader.num_records()
            self._length = length  # Only now is it known to be of the right version.
        return self._length

    def read(self, indices: np.ndarray) -> list[bytes]:
        """The records at `indices`."""
        try:
            with self._reader(f" at record {indices[0]}" if len(indices) == 1 else "") as reader:
                return reader.read(indices.tolist())
        except ValueError:
            if len(indices) > 1:  # The library does not say where.
                for half in np.array_split(indices, 2):
                    self.read(half)
            raise

    def check_sizes(self) -> None:
        riegeli.check_sizes(self.path, self._local_path())

    @contextlib.contextmanager
    def _reader(self, place: str = "") -> Iterator[Any]:
        # A reader closes when its last reference goes. One that failed is never put back.
        with self._lock, self._checked():
            try:
                reader = _idle.pop(id(self), None) or self._open()
                yield reader
            except RuntimeError as error:
                cause = str(error).rstrip(".")
                if re.search(r"\b(p?read|open|fstat|lseek)\(\) failed", cause):
                    raise OSError(errno.EIO, f"Cannot read {self.path}: {cause}.") from None
                raise ValueError(f"{self.path} is damaged{place}: {cause}.") from None
            _idle[id(self)] = reader
        while len(_idle) > _MOST_IDLE:
            with contextlib.suppress(KeyError):  # Other threads took them meanwhile.
                _idle.popitem(last=False)

    def _checked(self) -> contextlib.AbstractContextManager[None]:
        # A copy was checked as it was made.
        return contextlib.nullcontext() if paths.is_url(self.path) else self.path.checked()

    def _open(self) -> Any:
        try:
            from array_record.python import array_record_module
        except ImportError as error:
            raise ImportError(
                f"Reading {self.path} needs the array_record package: pip install array-record."
            ) from error
        # The package reports a missing or forbidden file as it does a damaged one.
        local = self._local_path()
        open(local, "rb").close()
        reader = array_record_module.ArrayRecordReader(
            local,
            options="readahead_buffer_size:0,max_parallelism:0",
            file_reader_buffer_size=32768,
        )
        if not reader.ok():
            reader.close()  # Raises with the cause.
            raise RuntimeError("its index cannot be read")
        return reader

    def _local_path(self) -> str:
        return self.path


class RemoteArrayRecordFile(ArrayRecordFile):
    """The package opens only local paths, so this reads a temporary copy."""

    _copy: str | None = None

    def _local_path(self) -> str:
        if self._copy is None:
            descriptor, copy = tempfile.mkstemp(prefix="jaxdata-")
            weakref.finalize(self, pathlib.Path(copy).unlink, missing_ok=True)
            with open(descriptor, "wb") as target, open_stream(self.path) as file:
                shutil.copyfileobj(file, target)
            self._copy = copy
        return self._copy
