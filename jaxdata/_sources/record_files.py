"""`read_tfrecords` and `read_array_records`: files of bytes, or of `tf.Example`s."""

import copy
from typing import Any

import numpy as np

from jaxdata._adapters.damage import SKIP_HINT
from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec
from jaxdata._sources import record_sets
from jaxdata._sources.formats.array_record import ArrayRecordFile
from jaxdata._sources.formats.example import Schema
from jaxdata._sources.formats.record_file import RecordFile
from jaxdata._sources.formats.tfrecord import TFRecordFile
from jaxdata._sources.record_format import RecordFormat
from jaxdata._storage import compression
from jaxdata._storage.content import Spool
from jaxdata._storage.paths import Options, Paths
from jaxdata._verbs import checks

_SHARD = r"([-_.]\d+(-of-\d+)?)?"
_TFRECORD_NAME = rf"(tfrec(ords?)?|\.records?){_SHARD}{compression.SUFFIX}$"
SURVEY_RECORDS = 100_000
SURVEY_BYTES = 1 << 28


def read_tfrecords(
    pattern: Paths, *, parse: bool = True, skip_bad: bool = False, storage_options: Options = None
) -> Dataset:
    """The records of TFRecord files, plain or compressed, each checked against its checksum.

    An element is a dict of the `tf.Example`'s features: int64, float32 or bytes. A feature with
    one value in every record is a scalar. Any other is a vector, empty where a record lacks it.
    A `tf.SequenceExample`'s feature lists have one more axis, of steps.

    Args:
        pattern: A file, a folder, a glob, an fsspec URL, or a list of them. It may hold braces, as
            in `"train-{000..127}"`.
        parse: With False, an element is the record's bytes.
        skip_bad: Checks every record now, and leaves out the damaged ones. See `ds.skipped`.
        storage_options: Arguments for the store's fsspec file system, such as its credentials.
    """
    form = ExampleRecords("read_tfrecords", TFRecordFile, _TFRECORD_NAME, parse)
    return record_sets.read(form, pattern, skip_bad, storage_options)


def read_array_records(
    pattern: Paths, *, parse: bool = True, skip_bad: bool = False, storage_options: Options = None
) -> Dataset:
    """The records of ArrayRecord files. Arguments and elements are as in `read_tfrecords`."""
    form = ExampleRecords("read_array_records", ArrayRecordFile, rf"array_?record{_SHARD}$", parse)
    return record_sets.read(form, pattern, skip_bad, storage_options)


class ExampleRecords(RecordFormat):
    streams = False
    advice = f"For the bytes, pass parse=False. {SKIP_HINT}"

    def __init__(self, reader: str, kind: type[RecordFile], usual: str, parse: bool) -> None:
        self.reader, self._kind, self.usual = reader, kind, usual
        self.options = self.is_strict = checks.flag(parse, "parse")
        self.spec = Spec((), np.dtype(object))
        if parse:
            self.learned = Schema()
            self.sample_size, self.survey_bytes = SURVEY_RECORDS, SURVEY_BYTES

    def file(self, name: str, salvage: bool, spool: Spool) -> RecordFile:
        return self._kind(name, salvage, spool)

    def parse(self, records: list[bytes]) -> Columns:
        return self.learned.columns(records) if self.learned else columns.objects(records)

    def learn(self, records: list[bytes]) -> None:
        self.learned.learn(records)

    def settle(self, name: str, more: bool) -> None:
        self.spec = self.learned.spec()
        if not self.spec:
            what = "only records without features" if self.learned.has_learned else "no records"
            raise ValueError(f"{name} holds {what}. With parse=False, that is no error.")

    def only(self, field: str, files: list[Any]) -> tuple["ExampleRecords", list[Any]]:
        """A record is stored and checked whole, so this spares the parsing of other features."""
        narrow = copy.copy(self)
        narrow.learned = self.learned.only(field)
        narrow.spec = narrow.learned.spec()
        return narrow, files
