"""Resizes a window of an image into a given array, with SIMD, through `cykooz.resizer`."""

import functools
import math
import mmap
import threading
from typing import Any

import numpy as np

from jaxdata.io._picture import Size, Window

# Each filter's name in the library, and how many pixels it reaches. They are Pillow's filters.
METHODS = {"bilinear": ("bilinear", 1), "bicubic": ("catmull_rom", 2), "lanczos": ("lanczos3", 3)}
# The resizer reads a Pillow image through its C structure, so a new version may crash it.
_TESTED_PILLOWS = ("11.", "12.", "13.")
_BUFFER_PIXELS = 1 << 21
_threads = threading.local()


class Resizer:
    """Antialiased resizing. It keeps its buffers from one image to the next, so serves one thread.

    The library copies an array in and out while it holds the GIL, but reads and writes a Pillow
    image where it lies. So RGB goes through two buffers of RGBX, which it is shown as such images.
    Its Python wrappers cost a twentieth of a decode, and are left out.
    """

    def __init__(self, method: str) -> None:
        import cykooz_resizer as library
        from PIL import Image

        def rgbx() -> tuple[np.ndarray, Any]:
            """Its pages take no memory until they are used."""

            def as_image(size: Size) -> Any:
                image = Image.frombuffer("RGBA", size[::-1], words, "raw", "RGBA", 0, 1)
                return library.rust_lib.PilImageWrapper(image)

            words = np.frombuffer(mmap.mmap(-1, 4 * _BUFFER_PIXELS, access=mmap.ACCESS_COPY), "u4")
            return words, functools.lru_cache(512)(as_image)

        self._library, self._engine, self._method = library, library.rust_lib.RustResizer(), method
        algorithm = library.ResizeAlg.convolution(library.FilterType[METHODS[method][0]])
        self._options = library.ResizeOptions(algorithm).rust_options
        self._without_alpha = self._options.set_use_alpha(False)
        (self._source, self._as_source), (self._target, self._as_target) = rgbx(), rgbx()
        is_safe = Image.__version__.startswith(_TESTED_PILLOWS) and _packs_in_order()
        self._bytes = self._source.view(np.uint8) if is_safe else None

    def buffer(self, frame: Size) -> np.ndarray | None:
        """Room for an RGBX image of size `frame`, unless that is too large."""
        return self._bytes if frame[0] * frame[1] <= _BUFFER_PIXELS else None

    def resize(self, pixels: np.ndarray, frame: Size, window: Window, out: np.ndarray) -> None:
        """Fills `out` from an (H, W, C) image of size `frame`, which may lack its last rows.

        Alpha weighs the colours. With more channels than `out`, `pixels` is RGBX in `buffer`.
        """
        if not out.flags.c_contiguous:
            self.resize(pixels, frame, window, whole := np.empty(out.shape, out.dtype))
            out[...] = whole
            return
        (top, left, height, width), (down, across, channels) = window, out.shape
        is_rgb = channels == 3 and out.itemsize == 1 and pixels.flags.c_contiguous
        in_place = is_rgb and down * across <= _BUFFER_PIXELS and self.buffer(frame) is not None
        if not in_place or pixels.shape[2] == 3:
            rows = slice(*reach(self._method, top, height, down))
            columns = slice(*reach(self._method, left, width, across))
            if not in_place:
                window = top - rows.start, left - columns.start, height, width
                return self._resize_copy(pixels[rows, columns, :channels], window, out)
            _unpack(pixels[rows], columns, self._source[rows.start * frame[1] :])
        options = self._without_alpha.set_crop_box(*_box(window, frame))
        self._engine.resize_pil(self._as_source(frame), self._as_target((down, across)), options)
        _pack(self._target, out)

    def _resize_copy(self, pixels: np.ndarray, window: Window, out: np.ndarray) -> None:
        image, name = self._library.rust_lib.Image, f"U{8 * out.itemsize}x{out.shape[2]}"
        kind = self._library.PixelType[name.removesuffix("x1")].value
        # A memoryview copies a window by rows, and does not hand the GIL over as NumPy would.
        data = pixels.reshape(len(pixels), -1).data.tobytes()
        source = image(pixels.shape[1], pixels.shape[0], kind, data)
        target = image(out.shape[1], out.shape[0], kind, None)
        self._engine.resize(source, target, self._options.set_crop_box(*_box(window, pixels.shape)))
        out.data.cast("B")[:] = target.buffer()


def resizer(method: str) -> Resizer:
    """This thread's."""
    own = vars(_threads)
    return own.get(method) or own.setdefault(method, Resizer(method))


def reach(method: str, start: float, extent: float, count: int) -> tuple[int, int]:
    """The pixels along one axis that a filter touches, as it makes `count` of them."""
    margin = max(extent / count, 1) * (METHODS[method][1] - 0.5) + 1
    return max(math.floor(start - margin), 0), math.ceil(start + extent + margin)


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


def _unpack(rgb: np.ndarray, columns: slice, rgbx: np.ndarray) -> None:
    """The reverse, for some columns. Above the last row, a pixel takes the next byte with it."""
    shape = len(rgb) - 1, rgb.shape[1]
    words = np.ndarray(shape, np.uint32, rgb, 0, (3 * shape[1], 3))
    np.ndarray(shape, np.uint32, rgbx)[:, columns] = words[:, columns]
    np.ndarray((shape[1], 3), np.uint8, rgbx, words.nbytes, (4, 1))[columns] = rgb[-1, columns]


def _packs_in_order() -> bool:
    """NumPy copies from front to back, but does not promise to."""
    rgbx, out = np.arange(4096).astype(np.uint8), np.empty((1, 1024, 3), np.uint8)
    _pack(rgbx.view(np.uint32), out)
    return np.array_equal(out[0], rgbx.reshape(-1, 4)[:, :3])
