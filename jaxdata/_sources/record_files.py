"""`read_tfrecords` and `read_array_records`: files of bytes, or of `tf.Example`s."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jaxdata._adapters.base import BuiltinSource, top_field
from jaxdata._adapters.chunks import chunks
from jaxdata._adapters.damage import SKIP_HINT, SkipBad, SkippedPart, parse_or_locate
from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources.base import FileSource, dataset
from jaxdata._sources.formats import riegeli, signatures, tfrecord
from jaxdata._sources.formats.array_record import ArrayRecordFile
from jaxdata._sources.formats.example_schema import Schema
from jaxdata._sources.formats.shards import RecordFile, Shards
from jaxdata._storage import compression, faults, file_sets
from jaxdata._storage.content import Content, Spool
from jaxdata._storage.files import size_of
from jaxdata._storage.paths import Paths
from jaxdata._threads import progress
from jaxdata._verbs import checks

T = TypeVar("T")
Opener = Callable[[str], tuple[RecordFile, int, str | None]]
"""From a name to the file, its unpacked size, and why the rest of it is lost, if it is."""

_SHARD = r"([-_.]\d+(-of-\d+)?)?"
_TFRECORD_NAME = rf"(tfrec(ords?)?|\.records?){_SHARD}{compression.SUFFIX}$"
# Features are learned from every record up to these sizes, and else from a sample.
SURVEY_RECORDS = 100_000
SURVEY_BYTES = 1 << 28
_SAMPLE_RECORDS = 4096


def read_tfrecords(pattern: Paths, *, parse: bool = True, skip_bad: bool = False) -> Dataset:
    """The records of TFRecord files, plain or compressed, each checked against its checksum.

    An element is a dict of the `tf.Example`'s features: int64, float32 or bytes. A feature with
    one value in every record is a scalar. Any other is a vector, empty where a record lacks it.

    Args:
        pattern: A file, a folder, a glob, an fsspec URL, or a list of them.
        parse: With False, an element is the record's bytes.
        skip_bad: Checks every record now, and leaves out the damaged ones. See `ds.skipped`.
    """
    names, spool = file_sets.find(pattern, _TFRECORD_NAME), Spool()

    def open_file(name: str) -> tuple[tfrecord.TFRecordFile, int, str | None]:
        content = Content(name, _codec(name, skip_bad), spool, salvage=skip_bad)
        return tfrecord.TFRecordFile(content, salvage=skip_bad), content.size(), content.damage

    return dataset(_source("read_tfrecords", names, open_file, parse, skip_bad))


def read_array_records(pattern: Paths, *, parse: bool = True, skip_bad: bool = False) -> Dataset:
    """The records of ArrayRecord files. Arguments and elements are as in `read_tfrecords`."""
    names = file_sets.find(pattern, rf"array_?record{_SHARD}$")
    return dataset(_source("read_array_records", names, _open_array_record, parse, skip_bad))


def _codec(name: str, skip_bad: bool) -> str | None:
    head = compression.head(name, signatures.HEAD)
    signatures.refuse_others(name, head, "tfrecord")
    if tfrecord.begins_record(head):
        return None
    # zlib's levels 2 to 5 begin as text may, so only here is that taken for compression.
    codec = "zlib" if head.startswith(b"x^") else compression.codec_of(head)
    if codec and not skip_bad:  # Spares unpacking all of a file that is something else.
        inner = compression.head(name, 16, codec)
        if inner and not tfrecord.begins_record(inner):
            raise ValueError(
                f"{name} is no TFRecord file, or is damaged at offset 0 of its {codec} content."
            )
    return codec


def _open_array_record(name: str) -> tuple[ArrayRecordFile, int, None]:
    head = compression.head(name, signatures.HEAD)
    signatures.refuse_others(name, head, "array_record")
    if codec := compression.codec_of(head):
        raise ValueError(f"{name} is compressed as a whole, with {codec}. Decompress it first.")
    file = ArrayRecordFile(name)
    riegeli.check_sizes(name, file.local_path)
    return file, size_of(name), None


def _source(
    reader: str, names: list[str], open_file: Opener, parse: bool, skip_bad: bool
) -> BuiltinSource:
    parse, skip_bad = checks.flag(parse, "parse"), checks.flag(skip_bad, "skip_bad")
    records = RecordFiles(reader, names, open_file, parse, skip_bad)
    sound = SkipBad(records, records.learn, records.stored_bytes) if skip_bad else records
    if parse and not skip_bad:
        records.learn_from_sample()
    if not (records.spec() or sound.skipped):
        what = "only records without features" if len(records) else "no records"
        raise ValueError(f"{records.name} holds {what}. With parse=False, that is no error.")
    return sound


class RecordFiles(FileSource):
    def __init__(
        self, reader: str, names: list[str], open_file: Opener, parse: bool, skip_bad: bool
    ) -> None:
        super().__init__(reader, names, (parse, skip_bad), skip_bad)
        self.stored_bytes, files = 0, []
        with progress.Bar(names, desc=f"Indexing {self.name}", unit=" files") as bar:
            for name in bar:
                with self.opening(name):
                    file, size, damage = open_file(name)
                    len(file)  # Builds its index, which may fail too.
                    files.append(file)
                    self.stored_bytes += size
                    if damage:
                        self.report(SkippedPart(f"the rest of {name}", damage))
        self._shards, self._schema = Shards.of(files), Schema() if parse else None

    def __len__(self) -> int:
        return len(self._shards)

    def read(self, indices: np.ndarray) -> Columns:
        return self._apply(self._schema.columns if self._schema else columns.objects, indices)

    def spec(self) -> Tree:
        return self._schema.spec() if self._schema else Spec((), np.dtype(object))

    def locate(self, index: int) -> str:
        return self._shards.locate(index)

    def only(self, field: str) -> "RecordFiles":
        """A record is stored and checked whole, so this spares the parsing of other features."""
        name = top_field(field, self._schema.spec()) if self._schema else None
        return self.narrowed(_schema=self._schema.only(name)) if self._schema and name else self

    def learn(self, indices: np.ndarray) -> None:
        self._apply(self._schema.learn if self._schema else len, indices)

    def learn_from_sample(self) -> None:
        count, size = len(self), max(self.stored_bytes // max(len(self), 1), 1)
        if count > SURVEY_RECORDS or self.stored_bytes > SURVEY_BYTES:
            count = min(max(SURVEY_BYTES // 4 // size, 2), _SAMPLE_RECORDS, count)
        sample = np.linspace(0, len(self) - 1, count).round().astype(np.int64)
        for chunk in chunks(count, count * size):
            self.learn(sample[chunk])

    def _apply(self, fn: Callable[[list[bytes]], T], indices: np.ndarray) -> T:
        try:
            records = self._shards.read(indices)
        except ValueError as error:
            if not isinstance(error, faults.Refused):
                error.args = (f"{error} {SKIP_HINT}",)
            raise
        advice = f"For the bytes, pass parse=False. {SKIP_HINT}"
        return parse_or_locate(fn, records, lambda row: self.locate(int(indices[row])), advice)
