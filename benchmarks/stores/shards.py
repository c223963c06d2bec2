"""Made-up shards in each format. Every record has a number, so that an epoch can be checked."""

import gzip
import io
import json
import struct
import tarfile
import tempfile

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def _noise(numbers, size):
    rng = np.random.default_rng(numbers[0])
    return [rng.bytes(size) for _ in numbers]


def tar(numbers, size, contents=None, kind="bin"):
    parts = []
    for number, content in zip(numbers, contents or _noise(numbers, size), strict=True):
        for name, data in ((kind, content), ("cls", b"%d" % number)):
            member = tarfile.TarInfo(f"{number:08}.{name}")
            member.size = len(data)
            parts += [member.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % 512)]
    return b"".join([*parts, bytes(1024)])


def json_lines(numbers, size):
    """Words of five letters with Zipf's frequencies, which compress about as prose does."""
    words = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (20_000, 6), np.uint8)
    words[:, -1] = ord(" ")
    drawn = np.random.default_rng(numbers[0]).zipf(1.2, (len(numbers), size // 6)) % len(words)
    texts = (row.tobytes().decode() for row in words[drawn])
    records = ({"cls": n, "text": text} for n, text in zip(numbers, texts, strict=True))
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def compressed_json_lines(numbers, size):
    return gzip.compress(json_lines(numbers, size), compresslevel=1, mtime=0)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)


def _nested(data, *fields):
    for field in reversed(fields):
        data = bytes([field << 3 | 2]) + _varint(len(data)) + data
    return data


def _examples(numbers, size):
    for number, content in zip(numbers, _noise(numbers, size), strict=True):
        label = _nested(b"cls", 1) + _nested(_varint(number), 2, 3, 1)
        data = _nested(b"bin", 1) + _nested(content, 2, 1, 1)
        yield _nested(_nested(label, 1) + _nested(data, 1), 1)


def _checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecords(numbers, size):
    examples = _examples(numbers, size)
    return b"".join(_checked(struct.pack("<Q", len(each))) + _checked(each) for each in examples)


def array_records(numbers, size):
    from array_record.python.array_record_module import ArrayRecordWriter

    with tempfile.NamedTemporaryFile() as file:
        writer = ArrayRecordWriter(file.name, "group_size:1")
        for example in _examples(numbers, size):
            writer.write(example)
        writer.close()
        return file.read()


def _table(columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=-(-len(columns["cls"]) // 4))
    return file.getvalue()


def parquet(numbers, size):
    return _table({"cls": numbers, "bin": _noise(numbers, size)})


def wide_parquet(numbers, columns):
    others = np.random.default_rng(numbers[0]).random((columns - 1, len(numbers)), np.float32)
    return _table({"cls": numbers} | {f"c{n}": column for n, column in enumerate(others)})


def column_bytes(content, number):
    file = pq.read_metadata(io.BytesIO(content))
    groups = map(file.row_group, range(file.num_row_groups))
    return sum(group.column(number).total_compressed_size for group in groups)


FORMATS = {
    "tar": (tar, "read_webdataset"),
    "jsonl": (json_lines, "read_json_lines"),
    "jsonl.gz": (compressed_json_lines, "read_json_lines"),
    "tfrecord": (tfrecords, "read_tfrecords"),
    "array_record": (array_records, "read_array_records"),
    "parquet": (parquet, "read_parquet"),
}


def make(suffix, files, records, size, write=None):
    """From names to contents: `files` shards, each of `records` records of `size` bytes."""
    write = write or FORMATS[suffix][0]
    return {
        f"part-{n:04}.{suffix}": write(range(n * records, (n + 1) * records), size)
        for n in range(files)
    }


def copies(suffix, files, records, size):
    """As `make`, but quicker, since all the shards are alike."""
    (content,) = make(suffix, 1, records, size).values()
    return {f"part-{n:04}.{suffix}": content for n in range(files)}
