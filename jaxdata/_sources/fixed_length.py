"""`read_fixed_length_records`."""

import contextlib
from typing import Any

import numpy as np

from jaxdata._adapters.stream import FileStream, LaneTurn
from jaxdata._dataset import Dataset
from jaxdata._elements.trees import Spec
from jaxdata._sources.base import FileSource, dataset
from jaxdata._sources.formats.file_stream import RecordStream
from jaxdata._sources.formats.fixed import FixedFile, read_rows
from jaxdata._sources.formats.record_file import RUN_BYTES, RUN_RECORDS, Mark, RecordRun, Runs
from jaxdata._sources.formats.shards import Shards
from jaxdata._storage import compression, file_sets, limits, paths
from jaxdata._storage.content import Content, Spool, read_spans
from jaxdata._storage.files import open_stream, read_at
from jaxdata._storage.paths import Paths
from jaxdata._verbs import checks

_COPIED_BYTES = 1 << 28  # To copy a remote set as small is quicker than a request for each record.


def read_fixed_length_records(
    pattern: Paths,
    record_bytes: int,
    *,
    skip_bad: bool = False,
    storage_options: paths.Options = None,
) -> Dataset:
    """One uint8 row of shape (record_bytes,) for each record. Files named `.gz` are decompressed.

    A file that ends inside a record is an error. `skip_bad` leaves that record out instead.
    `storage_options` go to the store's fsspec file system.
    """
    pattern = paths.items(pattern, storage_options)
    width = checks.integer(record_bytes, "record_bytes", 1)
    limits.check_record("record_bytes says that the file", width)
    return dataset(FixedLength(pattern, width, checks.flag(skip_bad, "skip_bad")))


class FixedLength(FileSource):
    def __init__(self, pattern: Paths, width: int, skip_bad: bool) -> None:
        names = file_sets.find(pattern, "")
        super().__init__("read_fixed_length_records", names, (width, skip_bad), skip_bad)
        spool, files = Spool(), []
        for name in names:
            # The records have no checksums, so no part of a damaged stream can be trusted.
            with self.opening(name):
                # A record may begin with any bytes, so the name must agree with the content.
                head = compression.head(name, 16) if compression.is_named(name) else b""
                files.append(_StreamedFile(Content(name, compression.codec_of(head), spool), width))
        for rest in filter(None, map(FixedFile.remainder, files)):
            self.report(rest, "Check record_bytes. ")
        self._shards, self._width, self._fixed = Shards.of(files), width, files
        self._is_far = sum(f.path.size or 0 for f in files if f.path.remote) > _COPIED_BYTES

    def __len__(self) -> int:
        return len(self._shards)

    def read(self, indices: np.ndarray) -> np.ndarray:
        if not self._is_far:
            return read_rows(self._shards, indices)
        width, places = self._width, map(self._shards.find, indices.tolist())
        rows = read_spans([(file.content, at * width, (at + 1) * width) for file, at in places])
        return np.frombuffer(bytearray().join(rows), np.uint8).reshape(len(indices), width)

    def by_file(self) -> list[FileStream]:
        return [RecordStream(file, np.asarray, self.spec(), self._options) for file in self._fixed]

    def spec(self) -> Spec:
        return Spec((self._width,), np.dtype(np.uint8))

    def locate(self, index: int) -> str:
        return self._shards.locate(index)


class _StreamedFile(FixedFile):
    def __init__(self, content: Content, width: int) -> None:
        super().__init__(content, width)
        self.content = content

    def stream(self, mark: Mark | None, turn: LaneTurn) -> Runs:
        step = min(max(RUN_BYTES // self.width, 1), RUN_RECORDS)
        # What was unpacked is mapped for each run, as a mapping holds a descriptor for each lane.
        with contextlib.nullcontext() if self.content.codec else open_stream(self.path) as file:
            for first in range(mark[0] if mark else 0, len(self), step):
                numbers, own = np.arange(first, min(first + step, len(self))), turn.among(first)
                if file:
                    data = read_at(file, first * self.width, len(numbers) * self.width)
                    rows: Any = np.frombuffer(data, np.uint8).reshape(-1, self.width)[own].copy()
                else:
                    rows = self.read(numbers[own])
                yield RecordRun(list(zip(numbers[own].tolist())), rows, rows.nbytes)

    def where(self, mark: Mark, record: Any) -> str:
        return self.locate(mark[0])
