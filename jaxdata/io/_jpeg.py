"""JPEG through libjpeg-turbo, decoding no more than the result needs."""

import google_crc32c
import numpy as np
import simplejpeg

from jaxdata.io import _exif
from jaxdata.io import _jpeg_segments as segments
from jaxdata.io._picture import Picture, Unreadable, check_frame, to_channels

# Colour is interpolated between rows, so the last ones depend on what lies below them.
_SPARE_ROWS = 2
# Stopping early costs a checksum and a copy of the file.
_WORTH_STOPPING = 0.92
_SLOT_BITS = 22

# The checksums of files that have been decoded to their end without a warning. Damage often shows
# only there, so no other file is left unfinished. It takes 16 MiB at most, and no result depends
# on what it holds.
_sound = np.zeros(1 << _SLOT_BITS, np.uint32)


class Jpeg(Picture):
    """With `strict`, flaws that libjpeg could paint over are errors, unless they are harmless."""

    # libjpeg has other eighths too, but without SIMD they cost as much as the full size.
    shrinks: tuple[int, ...] = (8, 4, 2, 1)

    def __init__(self, data: bytes, channels: int | None, strict: bool) -> None:
        self._data, self._strict = data, strict
        exif = b""
        for frame in segments.head(data):
            if frame.marker in segments.FRAMES:
                break
            if frame.marker == segments.EXIF and data.startswith(_exif.PREFIX, frame.start):
                exif = exif or data[frame.start : frame.stop]
        if frame.marker not in segments.FRAMES or frame.stop - frame.start < 9:
            raise Unreadable("the JPEG does not state its size")
        if exif:
            self.orientation = _exif.orientation(exif)
        self._frame = frame
        fields = data[frame.start : frame.stop]
        self.frame = int.from_bytes(fields[1:3]), int.from_bytes(fields[3:5])
        check_frame(*self.frame)
        if fields[0] != 8:
            raise Unreadable(f"it is a JPEG of {fields[0]} bits, and only 8 are supported")
        self._channels = channels or (1 if fields[5] == 1 else 3)
        self._colours = "GRAY" if self._channels < 3 else "RGB"
        # libjpeg keeps the detail of 4:2:0's colour as it shrinks, but not that of 4:2:2's.
        across, down = divmod(fields[7], 16)
        if across != down and self._colours == "RGB":
            self.coarseness = 2
        if frame.marker & 3 == 3:  # Lossless.
            self.shrinks = (1,)

    def pixels(self, shrink: int = 1, rows: int | None = None) -> np.ndarray:
        height = self.frame[0]
        needed = height if rows is None else -(-(rows + _SPARE_ROWS) * shrink // 8) * 8
        if needed > height * _WORTH_STOPPING or self._frame.marker not in segments.SEQUENTIAL:
            pixels, _ = self._whole(shrink)
            return to_channels(pixels, self._channels)
        checksum = google_crc32c.value(self._data)
        slot = checksum % len(_sound)
        mark = (len(self._data) << 32 - _SLOT_BITS | checksum >> _SLOT_BITS) % (2**32 - 1) + 1
        if _sound[slot] == mark:
            return to_channels(self._top(shrink, needed), self._channels)
        pixels, flawless = self._whole(shrink)
        if flawless:
            _sound[slot] = mark
        return to_channels(pixels, self._channels)

    def _top(self, shrink: int, height: int) -> np.ndarray:
        """Told of a lesser height, libjpeg passes over the rest of the data."""
        data, at = memoryview(self._data), self._frame.start + 1
        shorter = b"".join([data[:at], height.to_bytes(2), data[at + 2 :]])
        return self._decode(shorter, shrink, height, strict=False)

    def _whole(self, shrink: int) -> tuple[np.ndarray, bool]:
        """The pixels, and whether the file has no flaw at all."""
        try:
            return self._decode(self._data, shrink, self.frame[0], strict=True), True
        except ValueError:
            return self._flawed(shrink), False

    def _flawed(self, shrink: int) -> np.ndarray:
        head = list(segments.head(self._data))
        data = segments.tidy(self._data, head, self._frame)
        try:
            return self._decode(data, shrink, self.frame[0], strict=True)
        except ValueError as error:
            warning = str(error)
        if "subsampling" in warning:
            from jaxdata.io import _pillow  # It knows layouts for which TurboJPEG has no name.

            return _pillow.decode_jpeg(self._data, self._channels, shrink)
        scan = head[-1]
        if self._data.find(segments.END, scan.stop) < 0:
            raise Unreadable(f"the JPEG is cut short at {len(self._data):,} bytes")
        if not self._strict or segments.is_padding(warning, self._data, scan):
            try:
                return self._decode(data, shrink, self.frame[0], strict=False)
            except ValueError as error:
                warning = str(error)
        raise Unreadable(f"the JPEG is damaged ({warning})")

    def _decode(self, data: bytes, shrink: int, height: int, strict: bool) -> np.ndarray:
        least_height, least_width = -(-height // shrink), -(-self.frame[1] // shrink)
        return simplejpeg.decode_jpeg(
            data, self._colours, min_height=least_height, min_width=least_width, strict=strict
        )
