"""Writes files in each format, without the code that reads them."""

import gzip
import pickle
import struct

import google_crc32c
import jax
import numpy as np

import jaxdata as jd


def whole(ds):
    """All elements as one NumPy batch."""
    return next(iter(jd.as_numpy(ds.batch(len(ds)))))


def lists(ds):
    """Each element as plain Python values."""
    return [jax.tree.map(lambda x: np.asarray(x, object).tolist(), e) for e in jd.as_numpy(ds)]


def source(ds):
    return ds._stage.source


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def flip(data, offset, bits=0x10):
    return data[:offset] + bytes([data[offset] ^ bits]) + data[offset + 1 :]


def gz(data):
    return gzip.compress(data, mtime=0)


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)


def _field(number, data):
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _feature(values):
    values = values if isinstance(values, list) else [values]
    if values and isinstance(values[0], bytes):
        return _field(1, b"".join(_field(1, value) for value in values))
    if values and isinstance(values[0], float):
        return _field(2, _field(1, np.array(values, "<f4").tobytes()))
    return _field(3, _field(1, b"".join(map(_varint, values))) if values else b"")


def example(**features):
    entries = [_field(1, k.encode()) + _field(2, _feature(v)) for k, v in features.items()]
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecords(payloads):
    parts = [part for payload in payloads for part in (struct.pack("<Q", len(payload)), payload)]
    return b"".join(part + masked_crc(part) for part in parts)


def array_records(path, payloads, options="group_size:1"):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), options)
    for payload in payloads:
        writer.write(payload)
    writer.close()
    return path


def cifar(count, classes=10, seed=0):
    """Images (N, 32, 32, 3), labels, and the same as a binary file and as a pickle."""
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 256, (count, 32, 32, 3), np.uint8)
    labels = rng.integers(0, classes, count)
    data = images.transpose(0, 3, 1, 2).reshape(count, -1)
    named = {b"labels": labels}
    if classes == 100:
        named = {b"coarse_labels": labels // 5, b"fine_labels": labels}
    binary = np.column_stack([*named.values(), data]).astype(np.uint8).tobytes()
    batch = {b"data": data} | {key: values.tolist() for key, values in named.items()}
    return images, labels, binary, pickle.dumps(batch, 2)


def idx(array):
    code = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
    header = struct.pack(f">xxBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()
