"""`read_tfrecords`."""

from jaxdata._dataset import Dataset
from jaxdata._sources import record_files
from jaxdata._sources.base import dataset
from jaxdata._sources.formats import signatures, tfrecord
from jaxdata._storage import compression, file_sets
from jaxdata._storage.content import Content, Spool
from jaxdata._storage.paths import Paths

_USUAL_NAME = rf"(tfrec(ords?)?|\.records?){record_files.SHARD}{compression.SUFFIX}$"


def read_tfrecords(pattern: Paths, *, parse: bool = True, skip_bad: bool = False) -> Dataset:
    """The records of TFRecord files, plain or compressed, each checked against its checksum.

    An element is a dict of the `tf.Example`'s features: int64, float32 or bytes. A feature with
    one value in every record is a scalar. Any other is a vector, empty where a record lacks it.

    Args:
        pattern: A file, a folder, a glob, an fsspec URL, or a list of them.
        parse: With False, an element is the record's bytes.
        skip_bad: Checks every record now, and leaves out the damaged ones. See `ds.skipped`.
    """
    names, spool = file_sets.find(pattern, _USUAL_NAME), Spool()

    def open_file(name: str) -> tuple[tfrecord.TFRecordFile, int, str | None]:
        content = Content(name, _codec(name, skip_bad), spool, salvage=skip_bad)
        return tfrecord.TFRecordFile(content, salvage=skip_bad), content.size(), content.damage

    return dataset(record_files.source("read_tfrecords", names, open_file, parse, skip_bad))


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
