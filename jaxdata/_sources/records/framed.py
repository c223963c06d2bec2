"""The sources of `read_tfrecords` and `read_array_records`."""

import abc
import contextlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources import file_source
from jaxdata._sources.file_source import SKIP_HINT, FileSource, Stretch
from jaxdata._sources.formats import signatures, tfrecord
from jaxdata._sources.formats.array_record import ArrayRecordFile, RemoteArrayRecordFile
from jaxdata._sources.formats.shards import RecordFile, Run, Shards
from jaxdata._sources.records.schema import Mismatch, Schema
from jaxdata._storage import compression, file_sets, limits, paths
from jaxdata._storage.content import Content, Spool
from jaxdata._storage.files import size_of
from jaxdata._threads import progress

T = TypeVar("T")

# Features are learned from every record up to these sizes, and else from a sample.
SURVEY_RECORDS = 100_000
SURVEY_BYTES = 1 << 28
_SAMPLE_RECORDS = 4096
_SHARD = r"([-_.]\d+(-of-\d+)?)?"


class _Framed(FileSource):
    reader: str
    usual_name: str

    def __init__(self, pattern: paths.Paths, parse: bool, skip_bad: bool) -> None:
        names = file_sets.find(pattern, self.usual_name)
        super().__init__(self.reader, names, (parse, skip_bad))
        self._spool, self._stored_bytes, runs = Spool(), 0, []
        with progress.Bar(names, desc=f"Indexing {self.name}", unit=" files") as bar:
            for name in bar:
                with self.opening(name, skip_bad):
                    file = self._open(name, skip_bad)
                    runs.append(Run(file, 0, len(file), len(file)))
        self._shards = Shards(runs)
        self.stored = len(self._shards)
        self._schema = Schema() if parse else None
        if skip_bad:
            self.leave_out_damaged(self._learn, self._stored_bytes)
        elif parse:
            self._survey()
        if self._schema and not self._schema.spec() and not self.skipped:
            what = "only records without features" if self.stored else "no records"
            raise ValueError(f"{self.name} holds {what}. With parse=False, that is no error.")

    @abc.abstractmethod
    def _open(self, name: str, skip_bad: bool) -> RecordFile:
        """Also adds the file's size to `_stored_bytes`."""

    def spec(self) -> Tree:
        return self._schema.spec() if self._schema else Spec((), np.dtype(object))

    def locate_stored(self, index: int) -> str:
        file, inner = self._shards.find(index)
        offset = f", at {file.where(inner)}" if isinstance(file, tfrecord.TFRecordFile) else ""
        return f"record {inner} of {file.path}{offset}"

    def is_stretch(self, index: int) -> bool:
        file, inner = self._shards.find(index)
        return isinstance(file, tfrecord.TFRecordFile) and file.is_stretch(inner)

    def read_stored(self, indices: np.ndarray) -> Columns:
        return self._apply(self._schema.columns if self._schema else columns.objects, indices)

    def _learn(self, indices: np.ndarray) -> None:
        self._apply(self._schema.learn if self._schema else len, indices)

    def _survey(self) -> None:
        size = max(self._stored_bytes // max(self.stored, 1), 1)
        count = self.stored
        if count > SURVEY_RECORDS or self._stored_bytes > SURVEY_BYTES:
            count = min(max(SURVEY_BYTES // 4 // size, 2), _SAMPLE_RECORDS, count)
        sample = np.linspace(0, self.stored - 1, count).round().astype(np.int64)
        for chunk in file_source.chunks(count, count * size):
            self._learn(sample[chunk])

    def _apply(self, fn: Callable[[list[bytes]], T], indices: np.ndarray) -> T:
        """`fn` of the records at `indices`, with errors that say which record is at fault."""
        try:
            records = self._shards.read(indices)
        except limits.Refused:
            raise
        except ValueError as error:
            raise ValueError(f"{error} {SKIP_HINT}") from None
        try:
            return fn(records)
        except Mismatch as error:
            where = self.locate_stored(int(indices[error.row]))
            raise limits.Refused(f"Cannot read {where}: {error}") from None
        except ValueError:
            for index, record in zip(indices.tolist(), records, strict=True):
                try:
                    with contextlib.suppress(Mismatch):
                        Schema().learn([record])
                except ValueError as error:
                    raise ValueError(
                        f"Cannot read {self.locate_stored(index)}: {error}. For the bytes, pass "
                        f"parse=False. {SKIP_HINT}"
                    ) from None
            raise


class TFRecords(_Framed):
    reader = "read_tfrecords"
    usual_name = rf"(tfrec(ords?)?|\.records?){_SHARD}{compression.SUFFIX}$"

    def _open(self, name: str, skip_bad: bool) -> RecordFile:
        head = compression.head(name, signatures.HEAD)
        signatures.refuse_others(name, head, "tfrecord")
        # zlib's levels 2 to 5 begin as text may, so only here is that taken for compression.
        packed = "zlib" if head.startswith(b"x^") else compression.codec_of(head)
        codec = None if tfrecord.begins_record(head) else packed
        if codec and not skip_bad:  # Spares unpacking all of a file that is something else.
            inner = compression.head(name, 16, codec)
            if inner and not tfrecord.begins_record(inner):
                raise ValueError(
                    f"{name} is no TFRecord file, or is damaged at offset 0 of its {codec} content."
                )
        content = Content(name, codec, self._spool, salvage=skip_bad)
        self._stored_bytes += content.size()
        if content.damage:
            self.skipped += (Stretch(f"the rest of {name}", content.damage),)
        return tfrecord.TFRecordFile(content, salvage=skip_bad)


class ArrayRecords(_Framed):
    reader = "read_array_records"
    usual_name = rf"array_?record{_SHARD}$"

    def _open(self, name: str, skip_bad: bool) -> RecordFile:
        self._stored_bytes += size_of(name)
        head = compression.head(name, signatures.HEAD)
        signatures.refuse_others(name, head, "array_record")
        if codec := compression.codec_of(head):
            raise ValueError(f"{name} is compressed as a whole, with {codec}. Decompress it first.")
        file = RemoteArrayRecordFile(name) if paths.is_url(name) else ArrayRecordFile(name)
        file.check_sizes()
        return file
