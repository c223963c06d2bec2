"""`read_array_records`."""

from jaxdata._dataset import Dataset
from jaxdata._sources import record_files
from jaxdata._sources.base import dataset
from jaxdata._sources.formats import riegeli, signatures
from jaxdata._sources.formats.array_record import ArrayRecordFile
from jaxdata._storage import compression, file_sets, files
from jaxdata._storage.paths import Paths


def read_array_records(pattern: Paths, *, parse: bool = True, skip_bad: bool = False) -> Dataset:
    """The records of ArrayRecord files. Arguments and elements are as in `read_tfrecords`."""
    names = file_sets.find(pattern, rf"array_?record{record_files.SHARD}$")
    return dataset(record_files.source("read_array_records", names, _open, parse, skip_bad))


def _open(name: str) -> tuple[ArrayRecordFile, int, None]:
    head = compression.head(name, signatures.HEAD)
    signatures.refuse_others(name, head, "array_record")
    if codec := compression.codec_of(head):
        raise ValueError(f"{name} is compressed as a whole, with {codec}. Decompress it first.")
    file = ArrayRecordFile(name)
    riegeli.check_sizes(name, file.local_path)
    return file, files.size_of(name), None
