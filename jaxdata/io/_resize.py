"""Antialiased resizing with SIMD, through `cykooz.resizer`."""

import threading

import numpy as np

from jaxdata.io._window import Size, Window


class _Resizer:
    """Keeps its buffers from one image to the next, so it serves one thread."""

    def __init__(self) -> None:
        import cykooz_resizer as library

        kind = library.PixelType
        self._library = library
        self._kinds = {1: kind.U8, 2: kind.U8x2, 3: kind.U8x3, 4: kind.U8x4}
        self._engine = library.Resizer()
        self._options = library.ResizeOptions(
            library.ResizeAlg.convolution(library.FilterType.bilinear)
        )
        self._shape = (0, 0, 0)

    def __call__(self, pixels: np.ndarray, window: Window, size: Size) -> np.ndarray:
        library = self._library
        rows, columns, channels = pixels.shape
        if self._shape != (*size, channels):
            self._target = library.ImageData(size[1], size[0], self._kinds[channels])
            self._shape = (*size, channels)
        # A memoryview copies a window by rows, and does not hand the GIL over as NumPy would.
        data = pixels.reshape(rows, -1).data.tobytes()
        source = library.ImageData(columns, rows, self._kinds[channels], data)
        self._options.crop_box = library.CropBox(
            window.left, window.top, window.width, window.height
        )
        self._engine.resize(source, self._target, self._options)
        return np.ndarray(self._shape, np.uint8, bytearray(self._target.get_buffer()))


_threads = threading.local()


def bilinear(pixels: np.ndarray, window: Window, size: Size) -> np.ndarray:
    """A window of a uint8 (H, W, C) image at `size`. Alpha weighs the colours."""
    if not hasattr(_threads, "resizer"):
        _threads.resizer = _Resizer()
    return _threads.resizer(pixels, window, size)
