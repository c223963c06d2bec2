"""For each reader, a file whose records all carry one letter. Its size is that of any other's."""

import gzip
import io
import tarfile
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reader_files as files

import jaxdata as jd


def _texts(letter, count):
    return [f"{letter * 90}{n:010}".encode() for n in range(count)]


def _lines(texts):
    return b"".join(text + b"\n" for text in texts)


def _json(texts):
    return _lines(b'{"t": "%s"}' % text for text in texts)


def _tar(texts):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as tar:
        for n, text in enumerate(texts):
            info = tarfile.TarInfo(f"{n}.txt")
            info.size = len(text)
            tar.addfile(info, io.BytesIO(text))
    return sink.getvalue()


def _parquet(texts):
    sink, plain = io.BytesIO(), {"use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({"t": texts}), sink, len(texts) // 8, compression="none", **plain)
    return sink.getvalue()


def _array_record(texts):
    pytest.importorskip("array_record")
    with tempfile.NamedTemporaryFile() as file:
        files.array_records(file.name, texts, "group_size:64,uncompressed")
        return file.read()


def _stored(make):
    return lambda texts: gzip.compress(make(texts), 0, mtime=0)


def _raw(read):
    return lambda path, **options: read(path, parse=False, **options)


def _fixed(path, **options):
    return jd.read_fixed_length_records(path, 100, **options)


FORMATS = {
    "a.tfrecord": (_raw(jd.read_tfrecords), files.tfrecords),
    "a.tfrecord.gz": (_raw(jd.read_tfrecords), _stored(files.tfrecords)),
    "a.array_record": (_raw(jd.read_array_records), _array_record),
    "a.raw": (_fixed, b"".join),
    "a.raw.gz": (_fixed, _stored(b"".join)),
    "a.txt": (jd.read_text_lines, _lines),
    "a.txt.gz": (jd.read_text_lines, _stored(_lines)),
    "a.jsonl": (jd.read_json_lines, _json),
    "a.jsonl.gz": (jd.read_json_lines, _stored(_json)),
    "a.tar": (jd.read_webdataset, _tar),
    "a.tar.gz": (jd.read_webdataset, _stored(_tar)),
    "a.csv": (jd.read_csv, lambda texts: _lines([b"t", *texts])),
    "a.csv.gz": (jd.read_csv, _stored(lambda texts: _lines([b"t", *texts]))),
    "a.parquet": (jd.read_parquet, _parquet),
}


def reader(name):
    return FORMATS[name][0]


def content(name, letter="a", count=16):
    return FORMATS[name][1](_texts(letter, count))


def lenient(name, path):
    """The reader with every means of leaving out damage."""
    streams = name in ("a.txt.gz", "a.jsonl.gz", "a.tar.gz")
    options = {} if streams or "csv" in name or "parquet" in name else {"skip_bad": True}
    return reader(name)(path, **options).ignore_errors()


def letter(element):
    if isinstance(element, dict):
        element = element.get("t", element.get("txt"))
    first = np.asarray(element, object).ravel()[0]
    first = first[0] if isinstance(first, str | bytes) else first
    return first if isinstance(first, str) else chr(first)


def letters(ds):
    return "".join(map(letter, jd.as_numpy(ds)))
