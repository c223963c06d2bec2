"""The public readers of binary records.

Each imports its source when called, which keeps protobuf and the rest out of `import jaxdata`.
"""

from jaxdata._dataset import Dataset
from jaxdata._storage.paths import Paths
from jaxdata._verbs import checks


def read_tfrecords(pattern: Paths, *, parse: bool = True, skip_bad: bool = False) -> Dataset:
    """The records of TFRecord files, plain or compressed, each checked against its checksum.

    An element is a dict of the `tf.Example`'s features: int64, float32 or bytes. A feature with
    one value in every record is a scalar. Any other is a vector, empty where a record lacks it.

    Args:
        pattern: A file, a folder, a glob, an fsspec URL, or a list of them.
        parse: With False, an element is the record's bytes.
        skip_bad: Checks every record now, and leaves out the damaged ones. See `ds.skipped`.
    """
    from jaxdata._sources import file_source
    from jaxdata._sources.records import framed

    parse, skip_bad = checks.flag(parse, "parse"), checks.flag(skip_bad, "skip_bad")
    return file_source.dataset(framed.TFRecords(pattern, parse, skip_bad))


def read_array_records(pattern: Paths, *, parse: bool = True, skip_bad: bool = False) -> Dataset:
    """The records of ArrayRecord files. Arguments and elements are as in `read_tfrecords`."""
    from jaxdata._sources import file_source
    from jaxdata._sources.records import framed

    parse, skip_bad = checks.flag(parse, "parse"), checks.flag(skip_bad, "skip_bad")
    return file_source.dataset(framed.ArrayRecords(pattern, parse, skip_bad))


def read_fixed_length_records(
    pattern: Paths, record_bytes: int, *, skip_bad: bool = False
) -> Dataset:
    """One uint8 row of shape (record_bytes,) for each record. Files named `.gz` are decompressed.

    A file that ends inside a record is an error. `skip_bad` leaves that record out instead.
    """
    from jaxdata._sources import file_source
    from jaxdata._sources.records import fixed_length

    width = checks.integer(record_bytes, "record_bytes", 1)
    source = fixed_length.FixedLength(pattern, width, checks.flag(skip_bad, "skip_bad"))
    return file_source.dataset(source)


def read_cifar(path: Paths, split: str = "train", *, skip_bad: bool = False) -> Dataset:
    """CIFAR-10 or CIFAR-100, as `{"image": uint8 (32, 32, 3), "label": int64}`.

    As in tfds, CIFAR-100 also has `"coarse_label"`.

    Args:
        path: Binary files or Python pickles, a folder of them, or the archive as downloaded.
        split: `"train"` or `"test"`. It chooses among the files of a folder, glob or archive.
        skip_bad: Leaves out cut records, impossible labels and unreadable files.
    """
    from jaxdata._sources import file_source
    from jaxdata._sources.records import cifar

    return file_source.dataset(cifar.Cifar(path, _split(split), checks.flag(skip_bad, "skip_bad")))


def read_idx(path: Paths, split: str = "train", *, skip_bad: bool = False) -> Dataset:
    """MNIST and its relatives, as `{"image": (H, W, 1) in the file's dtype, "label": int64}`.

    Args:
        path: A folder of IDX files, gzipped or not; a file of images; or a list of two files.
        split: `"train"` or `"test"`. It chooses among the files of a folder or glob.
        skip_bad: Leaves out the records that a cut file lacks.
    """
    from jaxdata._sources import file_source
    from jaxdata._sources.records import idx

    return file_source.dataset(idx.Idx(path, _split(split), checks.flag(skip_bad, "skip_bad")))


def _split(split: str) -> str:
    if split not in ("train", "test"):
        raise ValueError(
            f"split must be 'train' or 'test'. Got {split!r}. For a part of one, use "
            "ds.split(0.8, 0.2) or ds.take(n)."
        )
    return split
