"""ArrayRecord files, through the `array_record` package, which checks their checksums."""

import collections
import contextlib
import errno
import functools
import os
import pathlib
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._adapters.damage import find_bad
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
        return ArrayRecordFile, (self.path,)

    def __len__(self) -> int:
        if self._length is None:
            self._length = self._call(lambda reader: reader.num_records())
        return self._length

    def read(self, indices: np.ndarray) -> list[bytes]:
        def read(some: list[int]) -> list[bytes]:
            # The library does not say which record is damaged.
            place = f" at record {some[0]}" if len(some) == 1 else ""
            return self._call(lambda reader: reader.read(some), place)

        records = []
        for _, outcome in find_bad(read, indices.tolist()):
            if isinstance(outcome, Exception):
                raise outcome
            records += outcome
        return records

    @functools.cached_property
    def local_path(self) -> str:
        """The package opens only local paths, so a URL's is that of a temporary copy."""
        if not paths.is_url(self.path):
            return self.path
        descriptor, copy = tempfile.mkstemp(prefix="jaxdata-")
        weakref.finalize(self, pathlib.Path(copy).unlink, missing_ok=True)
        with open(descriptor, "wb") as target, open_stream(self.path) as file:
            shutil.copyfileobj(file, target)
        return copy

    def _call(self, fn: Callable[[Any], Any], place: str = "") -> Any:
        # A copy was checked as it was made.
        checked = contextlib.nullcontext() if paths.is_url(self.path) else self.path.checked()
        with self._lock, checked:
            try:
                reader = _idle.pop(id(self), None) or self._open()
                result = fn(reader)
            except RuntimeError as error:
                cause = str(error).rstrip(".")
                if re.search(r"\b(p?read|open|fstat|lseek)\(\) failed", cause):
                    raise OSError(errno.EIO, f"Cannot read {self.path}: {cause}.") from None
                raise ValueError(f"{self.path} is damaged{place}: {cause}.") from None
            # A reader closes when its last reference goes. One that failed is never put back.
            _idle[id(self)] = reader
        while len(_idle) > _MOST_IDLE:
            with contextlib.suppress(KeyError):  # Other threads took them meanwhile.
                _idle.popitem(last=False)
        return result

    def _open(self) -> Any:
        try:
            from array_record.python import array_record_module
        except ImportError as error:
            raise ImportError(
                f"Reading {self.path} needs the array_record package: pip install array-record."
            ) from error
        # The package reports a missing or forbidden file as it does a damaged one.
        open(self.local_path, "rb").close()
        reader = array_record_module.ArrayRecordReader(
            self.local_path,
            options="readahead_buffer_size:0,max_parallelism:0",
            file_reader_buffer_size=32768,
        )
        if not reader.ok():
            reader.close()  # Raises with the cause.
            raise RuntimeError("its index cannot be read")
        return reader
