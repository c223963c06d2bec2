"""Sizes past which a file is refused, before memory is set aside for it."""

from jaxdata._storage.faults import Refused as Refused

RECORD_BYTES = 2**31 - 1
"""One record. Protobuf cannot hold more."""

CSV_ROW_BYTES = 1 << 26
LINE_BYTES = 1 << 28
BLANK_BYTES = 1 << 26
ROW_GROUP_BYTES = 1 << 34

# Deflate reaches 1,000 on a run of zeros, and real data rarely passes 50.
EXPANSION = 250
FREE_EXPANSION_BYTES = 1 << 30


def check_expansion(name: str, stored: int, unpacked: int) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, EXPANSION * stored):
        raise Refused(
            f"{name} would grow from {stored:,} to at least {unpacked:,} bytes. The limit is "
            f"{EXPANSION} times its size, or {FREE_EXPANSION_BYTES:,} bytes if that is more. "
            "If you trust the file, decompress it yourself and read the result."
        )


def check_blank(name: str, size: int) -> None:
    """Such a stretch gives a reader nothing, and is the slowest kind to decompress."""
    if size > BLANK_BYTES:
        raise Refused(
            f"{name} unpacks to over {BLANK_BYTES:,} bytes of blank lines in a row, which is the "
            "limit. If you trust the file, decompress it yourself and read the result."
        )


def check_record(where: str, size: int) -> None:
    if size > RECORD_BYTES:
        raise Refused(
            f"{where} has a record of {size:,} bytes, and the limit is {RECORD_BYTES:,}. "
            "Store the data in smaller records."
        )
