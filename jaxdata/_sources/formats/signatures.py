"""What its first bytes tell of a file, such as that it was given to the wrong reader."""

import io
import re

import google_crc32c
import numpy as np

HEAD = 32
_KINDS = {
    "parquet": (rb"PAR1(\x15|\Z)", "a Parquet file. Use read_parquet"),
    "array_record": (rb"\x83\xafp\xd1\r\x88J\?", "an ArrayRecord file. Use read_array_records"),
    "idx": (rb"\0\0\x08[\x01\x03]\0[\0-\x0f]..(\0\0\0|[\0-\x09]{8})", "an IDX file. Use read_idx"),
    "arrow": (rb"ARROW1\0", "an Arrow or Feather file. Save it as Parquet"),
    "npy": (rb"\x93NUMPY", "a NumPy file. Pass np.load(...) to Dataset.from_tensor_slices"),
    "xls": (rb"\xd0\xcf\x11\xe0", "a spreadsheet. Save it as CSV"),
    "lfs": (rb"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull`"),
    "html": (rb"(?i)\s*<(!doctype )?html[ >]", "a web page. Download the raw file"),
}


def masked_crc(data: bytes) -> bytes:
    """A CRC-32C, as TFRecord stores it."""
    crc = google_crc32c.value(data)
    return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def begins_tfrecord(data: bytes) -> bool:
    return masked_crc(data[:8]) == data[8:12]


def npy_header(data: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """The shape, whether the order is Fortran's, the dtype, and the offset of the values."""
    file, npy = io.BytesIO(data), np.lib.format
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        return *read(file), file.tell()
    except Exception as error:  # The header is Python source, so its errors are of many types.
        raise ValueError(f"its header is damaged ({error})") from None


def refuse_others(name: str, head: bytes, expected: str) -> None:
    """Raises if `head` is the start of a known format other than the `expected` one."""
    if begins_tfrecord(head):
        if expected != "tfrecord":
            raise ValueError(f"{name} is a TFRecord file. Use read_tfrecords.")
        return
    for kind, (pattern, what) in _KINDS.items():
        if kind != expected and re.match(pattern, head, re.DOTALL):
            raise ValueError(f"{name} is {what}.")
