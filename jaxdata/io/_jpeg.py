"""JPEG through libjpeg-turbo, decoding no more than the result needs."""

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
import simplejpeg

from jaxdata.io import _picture
from jaxdata.io._picture import Picture, Unreadable

_START, _END = b"\xff\xd8", b"\xff\xd9"
_JFIF, _EXIF, _ADOBE, _SCAN = 0xE0, 0xE1, 0xEE, 0xDA
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL = (0xC0, 0xC1)
# A marker that a length follows. libjpeg too passes over anything else.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]..", re.DOTALL)
_SURPLUS = re.compile(r"(\d+) extraneous bytes before marker 0x(d[0-79])")
_ALIGNMENT_BYTES = 4
# Colour is interpolated between rows, so the last ones depend on what lies below them.
_SPARE_ROWS = 2
# Stopping early costs a checksum and a copy of the file.
_WORTH_STOPPING = 0.92
_SLOT_BITS, _PROBES = 22, 8
_PLAIN_COLOURS = {("YCbCr", "444"), ("YCbCr", "422"), ("YCbCr", "420"), ("Gray", "Gray")}

# The checksums of files that have been decoded to their end without a warning. Damage often shows
# only there, so no other file is left unfinished. This saves a random crop a tenth of its time
# from the second epoch on. It takes 16 MiB at most, and no result depends on what it holds.
_sound = np.zeros(1 << _SLOT_BITS, np.uint32).data


class Jpeg(Picture):
    """With `strict`, flaws that libjpeg could paint over are errors, unless they are harmless."""

    def __init__(self, data: bytes, channels: int | None, strict: bool) -> None:
        self._data, self._strict, self.nbytes = data, strict, len(data)
        exif = b""
        for marker, start, stop in _segments(data):
            if marker in _FRAMES:
                break
            if marker == _EXIF and not exif and data.startswith(_picture.EXIF_PREFIX, start):
                exif = data[start:stop]
                self.orientation = _picture.ORIENTATIONS[_picture.exif_orientation(exif)]
        if marker not in _FRAMES or stop - start < 9:
            raise Unreadable("the JPEG does not state its size")
        bits, height, width, self._components, sampling = struct.unpack_from(">BHHBxB", data, start)
        _picture.check_frame(height, width)
        if bits != 8:
            raise Unreadable(f"it is a JPEG of {bits} bits, and only 8 are supported")
        self.frame = height, width
        self.channels = channels or (1 if self._components == 1 else 3)
        self._height_at, self._sequential = start + 1, marker in _SEQUENTIAL
        # libjpeg keeps the detail of 4:2:0's colour as it shrinks, but not that of 4:2:2's.
        if sampling >> 4 != sampling & 15 and self.channels > 2:
            self.coarseness = 2
        # Lossless files cannot shrink, and on a tiny image several factors would give one size.
        # libjpeg has other eighths too, but without SIMD they cost as much as the full size.
        if marker & 3 != 3:
            self.most_shrink = 1 << min(max(min(height, width).bit_length() - 4, 0), 3)

    def pixels(self, shrink: int = 1, rows: int | None = None, rgbx: Any = None) -> np.ndarray:
        is_rgb = self.channels == 3 and self._components != 4
        pixels = self._down_to(shrink, rows or self.frame[0], rgbx if is_rgb else None)
        return pixels if self.channels == 3 else _picture.to_channels(pixels, self.channels)

    def plain_jpeg(self) -> bytes | None:
        """Only decoding shows damage, so the first call for a file costs most of a decode."""
        with contextlib.suppress(ValueError, KeyError):  # It has no name for some subsamplings.
            if self._sequential and simplejpeg.decode_jpeg_header(self._data)[2:] in _PLAIN_COLOURS:
                slot, mark = _slot(self._data)
                if _sound[slot] != mark:
                    simplejpeg.decode_jpeg(self._data, "GRAY", min_height=1, min_width=1)
                    _sound[slot] = mark
                return self._data
        return None

    def _down_to(self, shrink: int, rows: int, rgbx: Any) -> np.ndarray:
        data, height, slot = self._data, self.frame[0], None
        needed = -(-(rows + _SPARE_ROWS) * shrink // 8) * 8
        if needed <= height * _WORTH_STOPPING and self._sequential:
            slot, mark = _slot(data)
            if _sound[slot] == mark:
                # Told of a lesser height, libjpeg passes over the rest of the data.
                view, at = memoryview(data), self._height_at
                shorter = b"".join([view[:at], needed.to_bytes(2), view[at + 2 :]])
                return self._decode(shorter, shrink, needed, rgbx, strict=False)
        try:
            pixels = self._decode(data, shrink, height, rgbx)
        except ValueError:
            return self._flawed(shrink)
        if slot is not None:
            _sound[slot] = mark
        return pixels

    def _decode(
        self, data: bytes, shrink: int, height: int, rgbx: Any = None, strict: bool = True
    ) -> np.ndarray:
        return simplejpeg.decode_jpeg(
            data,
            "GRAY" if self.channels < 3 else "RGB" if rgbx is None else "RGBX",
            min_height=-(-height // shrink),
            min_width=-(-self.frame[1] // shrink),
            buffer=rgbx,
            strict=strict,
        )

    def _flawed(self, shrink: int) -> np.ndarray:
        """The pixels of a file that libjpeg warns about, if none of them is lost."""
        data, scan = self._tidied()
        try:
            return self._decode(data, shrink, self.frame[0])
        except ValueError as error:
            warning = str(error)
        if "subsampling" in warning:
            from jaxdata.io import _pillow  # It knows layouts for which TurboJPEG has no name.

            return _pillow.decode_jpeg(self._data, self.channels, shrink)
        end = self._data.find(_END, scan)
        if end < 0:
            raise Unreadable(f"the JPEG is cut short at {len(self._data):,} bytes")
        if not self._strict or _is_padding(warning, self._data[:end]):
            try:
                return self._decode(data, shrink, self.frame[0], strict=False)
            except ValueError as error:
                warning = str(error)
        raise Unreadable(f"the JPEG is damaged ({warning})")

    def _tidied(self) -> tuple[bytes, int]:
        """The file with a head that libjpeg has no warning about, and where its first scan began.

        libjpeg reports only its first warning, so a harmless one would hide damage further on.
        """
        parts = [_START]
        for marker, start, stop in _segments(self._data):
            body = self._data[start:stop]
            if marker == _JFIF and body.startswith(b"JFIF\0"):
                body = body[:5] + b"\x01" + body[6:]
            elif marker == _ADOBE and len(body) >= 12 and body[11]:
                body = body[:11] + (b"\x02" if self._components == 4 else b"\x01")
            elif marker == _SCAN and self._sequential:
                body = body[:-3] + b"\x00\x3f\x00"  # Some phones leave these constants at zero.
            elif marker >= _JFIF and marker != _ADOBE:
                continue
            parts += [bytes([0xFF, marker]), (len(body) + 2).to_bytes(2), body]
        parts.append(self._data[stop:])
        # A single scan that is cut short is noticed by its missing blocks, with or without an end.
        if self._sequential and self._data[start : start + 1] == bytes([self._components]):
            parts.append(_END)
        return b"".join(parts), stop


def _slot(data: bytes) -> tuple[int, int]:
    """Where a file is or would be in `_sound`, and what stands for it there."""
    high, first = divmod(google_crc32c.value(data), len(_sound))
    mark = (len(data) << 32 - _SLOT_BITS | high) % (2**32 - 1) + 1
    for slot in range(first, first - _PROBES, -1):
        if _sound[slot] in (0, mark):
            break
    return slot, mark


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker, and where its body starts and stops, up to the first scan's header."""
    stop = 2
    while found := _MARKER.search(data, stop):
        _, marker, high, low = found[0]
        start = found.end()
        stop = start + max((high << 8 | low) - 2, 0)
        if stop > len(data) or marker == _END[1]:
            break
        yield marker, start, stop
        if marker == _SCAN:
            return
    raise Unreadable("the JPEG ends before its pixels begin")


def _is_padding(warning: str, before_end: bytes) -> bool:
    """Whether libjpeg's warning is of bytes that a writer added after whole blocks.

    Damaged data leaves bytes over too, but they are seldom few and never all alike.
    """
    if not (surplus := _SURPLUS.search(warning)):
        return False
    count = int(surplus[1])
    return count <= _ALIGNMENT_BYTES or (surplus[2] == "d9" and len(set(before_end[-count:])) == 1)
