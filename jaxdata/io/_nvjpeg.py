"""Decodes regions of JPEGs with nvImageCodec, into memory that the caller owns.

The library paints over damage, and never reads what lies below a region. So it must be given only
files that `Picture.plain_jpeg` has passed. Its CPU back end runs the same calls without a card.
"""

import collections
import dataclasses
import functools
import importlib.metadata
import os
import re
import tempfile
import threading
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.io import _open
from jaxdata.io._picture import Size

PLATFORMS = {"gpu"}
"""Of JAX's devices, where it is used. Tests add "cpu"."""

# Colour is interpolated as on the host. Before version 13.2, nvJPEG does that wrongly in a region's
# outermost pixels, and leaves regions to the CPU unless told otherwise. Ours have a margin.
_OPTIONS = ":fancy_upsampling=1 :enable_roi_fancy_upsampling=1"
_THREADS = 4
_OTHER_FORMATS = re.compile(rb".*(nvjpeg2|nvtiff).*\n", re.IGNORECASE)

_importing = threading.Lock()
# By card. A decoder serves one thread at a time, and holds memory there, so few are made.
_idle: dict[int | None, list[Any]] = collections.defaultdict(list)


class Region(NamedTuple):
    """The rows and columns of a file, as stored, from `start` up to `stop`."""

    data: bytes
    start: Size
    stop: Size

    @property
    def size(self) -> Size:
        return self.stop[0] - self.start[0], self.stop[1] - self.start[1]

    def pixels(self) -> np.ndarray:
        """As the host decodes them."""
        (top, left), (bottom, right) = self.start, self.stop
        return _open.open_image(self.data, 3).pixels(rows=bottom)[top:bottom, left:right]


@dataclasses.dataclass(frozen=True, eq=False)
class JpegCanvases:
    """A column of (N, H, W, 3) uint8. A row with a region is to get that in its top left corner.

    The other rows are in `drawn`. Indexing decodes on the host.
    """

    drawn: np.ndarray
    regions: Sequence[Region | None]
    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.drawn.shape

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        out = np.take(self.drawn, rows, axis=0)
        for index, row in np.ndenumerate(rows):
            if region := self.regions[row]:
                out[index][: region.size[0], : region.size[1]] = region.pixels()
        return out


def serves(platform: str) -> bool:
    return platform in PLATFORMS and is_installed()


@functools.cache
def is_installed() -> bool:
    """Other packages bring older versions, which cannot decode into a caller's memory."""
    for cuda in (12, 13):
        for found in importlib.metadata.distributions(name=f"nvidia-nvimgcodec-cu{cuda}"):
            return [int(part) for part in found.version.split(".")[:2]] >= [0, 9]
    return False


def decode(
    regions: Sequence[Region], addresses: Sequence[int], row_bytes: int, card: int | None
) -> list[bool]:
    """Writes each region as RGB at its address, and says which it could. All writes end before it.

    `card` is the CUDA device that has the addresses, or None for the host.
    """
    with _importing:
        library = _library()

    def image(address: int, size: Size) -> Any:
        layout = {"shape": (*size, 3), "strides": (row_bytes, 3, 1), "typestr": "|u1"}
        protocol = "__array_interface__" if card is None else "__cuda_array_interface__"
        memory = {protocol: layout | {"data": (address, False), "version": 3}}
        return library.as_image(types.SimpleNamespace(**memory))

    def stream(data: bytes, start: Size, stop: Size) -> Any:
        try:
            return library.CodeStream(data).get_sub_code_stream(0, library.Region(*start, *stop))
        except RuntimeError:
            return None  # Its parser is not libjpeg's.

    streams = [stream(*region) for region in regions]
    images = [image(at, region.size) for at, region in zip(addresses, regions, strict=True)]
    how = library.DecodeParams(apply_exif_orientation=False)
    try:
        decoder = _idle[card].pop()
    except IndexError:
        place, kinds = card, [library.HW_GPU_ONLY, library.GPU_ONLY, library.HYBRID_CPU_GPU]
        if card is None:
            place, kinds = library.NVIMGCODEC_DEVICE_CPU_ONLY, [library.CPU_ONLY]
        decoder = library.Decoder(place, _THREADS, [*map(library.Backend, kinds)], _OPTIONS)
    try:
        made = decoder.decode(streams, images=images, params=how)
    finally:
        # The work is only queued, on the card's default stream, which JAX's streams do not wait
        # for. Fetching a pixel does.
        image(addresses[0], (1, 1)).cpu()
    _idle[card].append(decoder)
    return [each is not None for each in made]


@functools.cache
def _library() -> Any:
    """As it loads, it tells standard error to install decoders for other formats."""
    os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")
    with tempfile.TemporaryFile() as said, open(os.dup(2), "wb") as terminal:
        os.dup2(said.fileno(), 2)
        try:
            return importlib.import_module("nvidia.nvimgcodec")
        finally:
            os.dup2(terminal.fileno(), 2)
            said.seek(0)
            terminal.write(_OTHER_FORMATS.sub(b"", said.read()))
