"""`read_fixed_length_records`."""

import re

import numpy as np

from jaxdata._adapters.stream import FileStream
from jaxdata._dataset import Dataset
from jaxdata._elements.trees import Spec
from jaxdata._sources.base import FileSource, dataset
from jaxdata._sources.formats.file_stream import RecordStream
from jaxdata._sources.formats.fixed import FixedFile, read_rows
from jaxdata._sources.formats.shards import Shards
from jaxdata._storage import compression, file_sets, limits, paths
from jaxdata._storage.content import Content, Spool, read_spans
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
                files.append(FixedFile(Content(name, _codec(name), spool), width))
        for rest in filter(None, map(FixedFile.remainder, files)):
            self.report(rest, "Check record_bytes. ")
        self._shards, self._width, self._fixed = Shards.of(files), width, files
        self._is_far = sum(f.path.size or 0 for f in files if f.path.remote) > _COPIED_BYTES

    def __len__(self) -> int:
        return len(self._shards)

    def read(self, indices: np.ndarray) -> np.ndarray:
        if self._is_far:
            return _fetched([self._shards.find(index) for index in indices.tolist()], self._width)
        return read_rows(self._shards, indices)

    def by_file(self) -> list[FileStream]:
        lanes = (_LaneFile(file) for file in self._fixed)
        return [RecordStream(file, np.asarray, self.spec(), self._options) for file in lanes]

    def spec(self) -> Spec:
        return Spec((self._width,), np.dtype(np.uint8))

    def locate(self, index: int) -> str:
        return self._shards.locate(index)


class _LaneFile:
    """No remote file is copied whole for a lane, which may share it with other hosts' lanes."""

    def __init__(self, file: FixedFile) -> None:
        self.path, self._file = file.path, file

    def __len__(self) -> int:
        return len(self._file)

    def read(self, indices: np.ndarray) -> np.ndarray:
        if not self.path.remote:
            return self._file.read(indices)
        return _fetched([(self._file, index) for index in indices.tolist()], self._file.width)


def _fetched(records: list[tuple[FixedFile, int]], width: int) -> np.ndarray:
    rows = read_spans([(file._content, at * width, (at + 1) * width) for file, at in records])
    return np.frombuffer(bytearray().join(rows), np.uint8).reshape(len(records), width)


def _codec(name: str) -> str | None:
    """A record may begin with any bytes, so the name must agree with the content."""
    suffix = re.search(compression.SUFFIX + "$", paths.base(name), re.I)
    return compression.codec_of(compression.head(name, 16)) if suffix and suffix[0] else None
