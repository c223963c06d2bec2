"""Resizes a window of an image into a given array, with SIMD, through `cykooz.resizer`."""

import math
import threading
from typing import Any

import numpy as np

from jaxdata.io._layout import Layout, Window
from jaxdata.io._picture import Size

# Each filter's name in the library, and how many pixels it reaches. They are Pillow's filters.
METHODS = {"bilinear": ("bilinear", 1), "bicubic": ("catmull_rom", 2), "lanczos": ("lanczos3", 3)}
# The resizer reads a Pillow image through its C structure, so a new version may crash it.
_TESTED_PILLOWS = ("11.", "12.", "13.")
_MOST_BUFFER_PIXELS = 1 << 21
_MOST_WRAPPERS = 512


class Resizer:
    """Antialiased resizing. It keeps its buffers from one image to the next, so serves one thread.

    The library copies an array in and out while it holds the GIL, but reads and writes a Pillow
    image where it lies. So RGB goes into `buffer`, which it is shown as such an image.
    Its Python wrappers cost a twentieth of a decode, and are left out.
    """

    def __init__(self, method: str) -> None:
        import cykooz_resizer as library
        from PIL import Image

        self._library, self._pillow = library, Image
        self._engine = library.rust_lib.RustResizer()
        name, self._radius = METHODS[method]
        algorithm = library.ResizeAlg.convolution(library.FilterType[name])
        self._options = library.ResizeOptions(algorithm).rust_options
        self._without_alpha = self._options.set_use_alpha(False)
        self._source, self._target = np.empty(0, np.uint32), np.empty(0, np.uint32)
        self._wrappers: dict[tuple[bool, Size], Any] = {}
        self._in_place = Image.__version__.startswith(_TESTED_PILLOWS) and _packs_in_order()

    def buffer(self, frame: Size, result_pixels: int) -> np.ndarray | None:
        """Room for an RGBX image of size `frame`, unless it or its largest result is too large."""
        pixels = frame[0] * frame[1]
        if pixels > len(self._source) or result_pixels > len(self._target):
            if not self._in_place or max(pixels, result_pixels) > _MOST_BUFFER_PIXELS:
                return None
            self._wrappers.clear()
            self._source = np.empty(max(pixels, len(self._source)), np.uint32)
            self._source_bytes = self._source.view(np.uint8)
            self._target = np.empty(max(result_pixels, len(self._target)), np.uint32)
        return self._source_bytes

    def rows(self, window: Window, size: Size) -> int:
        """How many rows of the image are needed."""
        return self._reach(window[0], window[2], size[0])[1]

    def resize(self, pixels: np.ndarray, frame: Size, window: Window, out: np.ndarray) -> None:
        """Fills `out` from an (H, W, C) image of size `frame`, which may lack its last rows.

        Alpha weighs the colours. With more channels than `out`, `pixels` is RGBX in `buffer`.
        """
        if not out.flags.c_contiguous:
            self.resize(pixels, frame, window, whole := np.empty(out.shape, out.dtype))
            out[...] = whole
        elif pixels.shape[2] > out.shape[2] or self._took(pixels, frame, window, out):
            options = self._without_alpha.set_crop_box(*_box(window, frame))
            source, target = self._wrapper(False, frame), self._wrapper(True, out.shape[:2])
            self._engine.resize_pil(source, target, options)
            _pack(self._target, out)
        else:
            self._resize_copy(pixels, window, out)

    def _took(self, pixels: np.ndarray, frame: Size, window: Window, out: np.ndarray) -> bool:
        """Puts the rows that are needed into `buffer`, if they are plain RGB and it has room."""
        is_plain = pixels.shape[2] == 3 and pixels.itemsize == 1 and pixels.flags.c_contiguous
        if not is_plain or self.buffer(frame, out.size // 3) is None:
            return False
        first, stop = self._reach(window[0], window[2], len(out))
        _unpack(pixels[first:stop], self._source[first * frame[1] :])
        return True

    def _wrapper(self, is_target: bool, size: Any) -> Any:
        if (found := self._wrappers.get((is_target, size))) is None:
            if len(self._wrappers) > _MOST_WRAPPERS:
                self._wrappers.clear()
            memory: Any = self._target if is_target else self._source
            image = self._pillow.frombuffer("RGBA", size[::-1], memory, "raw", "RGBA", 0, 1)
            found = self._wrappers[is_target, size] = self._library.rust_lib.PilImageWrapper(image)
        return found

    def _resize_copy(self, pixels: np.ndarray, window: Window, out: np.ndarray) -> None:
        (top, left, height, width), channels = window, out.shape[2]
        rows = self._reach(top, height, out.shape[0])
        columns = self._reach(left, width, out.shape[1])
        pixels = pixels[slice(*rows), slice(*columns)]
        box = _box((top - rows[0], left - columns[0], height, width), pixels.shape)
        image = self._library.rust_lib.Image
        kind = self._library.PixelType[f"U{8 * out.itemsize}x{channels}".removesuffix("x1")].value
        # A memoryview copies a window by rows, and does not hand the GIL over as NumPy would.
        data = pixels.reshape(len(pixels), -1).data.tobytes()
        source = image(pixels.shape[1], pixels.shape[0], kind, data)
        target = image(out.shape[1], out.shape[0], kind, None)
        self._engine.resize(source, target, self._options.set_crop_box(*box))
        out.data.cast("B")[:] = target.buffer()

    def _reach(self, start: float, extent: float, count: int) -> tuple[int, int]:
        """The pixels along one axis that the filter touches."""
        margin = max(extent / count, 1) * (self._radius - 0.5) + 1
        return max(math.floor(start - margin), 0), math.ceil(start + extent + margin)


_threads = threading.local()


def resizer(method: str) -> Resizer:
    """This thread's."""
    own = vars(_threads)
    return own.get(method) or own.setdefault(method, Resizer(method))


def nearest(values: np.ndarray, layout: Layout, fill: float) -> np.ndarray:
    """An upright (H, W, C) mask, laid out with each pixel taken from under its centre."""
    rows, columns = (
        np.minimum(start + (np.arange(count) + 0.5) * extent / count, side - 1).astype(np.intp)
        for start, extent, count, side in zip(
            layout.window[:2], layout.window[2:], layout.inner, values.shape, strict=False
        )
    )
    result = np.full((*layout.size, values.shape[2]), fill, values.dtype)
    layout.inside(result)[...] = values[rows][:, columns]
    return result


def _box(window: Window, frame: tuple[int, ...]) -> Window:
    """The library's (left, top, width, height). It refuses one that rounds over the edge."""
    top, left, height, width = window
    if top + height >= frame[0]:
        height = math.nextafter(frame[0] - top, 0) if top % 1 else frame[0] - top
    if left + width >= frame[1]:
        width = math.nextafter(frame[1] - left, 0) if left % 1 else frame[1] - left
    return left, top, width, height


def _pack(rgbx: np.ndarray, out: np.ndarray) -> None:
    """RGB from one uint32 for each pixel. Each is written over the last byte of the one before.

    That is ten times as fast as copying three channels of four.
    """
    last = out.size // 3 - 1
    np.ndarray(last, np.uint32, out, 0, (3,))[:] = rgbx[:last]
    out[-1, -1] = np.ndarray(3, np.uint8, rgbx, 4 * last)


def _unpack(rgb: np.ndarray, rgbx: np.ndarray) -> None:
    """The reverse of `_pack`. Each pixel takes the first byte of the next one with it."""
    last = rgb.size // 3 - 1
    rgbx[:last] = np.ndarray(last, np.uint32, rgb, 0, (3,))
    np.ndarray(3, np.uint8, rgbx, 4 * last)[:] = rgb[-1, -1]


def _packs_in_order() -> bool:
    """NumPy copies from front to back, but does not promise to."""
    rgbx, out = np.arange(4096).astype(np.uint8), np.empty((1, 1024, 3), np.uint8)
    _pack(rgbx.view(np.uint32), out)
    return np.array_equal(out[0], rgbx.reshape(-1, 4)[:, :3])
