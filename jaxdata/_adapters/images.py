"""Decoding of images, for whole columns."""

from collections.abc import Collection, Sequence
from typing import Any

from jaxdata._adapters.damage import SKIP_HINT
from jaxdata._adapters.transformed import Transform
from jaxdata._elements import buffers, columns
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata.io._decoder import Decoder
from jaxdata.io._open import DecodeError


def decode_column(decoder: Decoder, files: Sequence[bytes]) -> Column:
    """The images of some files. The error for a bad one leaves it to the caller to say where."""
    (images,) = batch = decoder.allocate(len(files), buffers.empty)
    try:
        decoder.decode(files, batch)
    except DecodeError as error:
        raise ValueError(f"the image cannot be decoded, as {error.reason}") from None
    if isinstance(images, list):
        return columns.stack_rows(images) if images else Ragged(columns.objects([]))
    return images


class DecodeImages(Transform):
    """Turns the bytes in a source's "image" into pixels."""

    advice = SKIP_HINT

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder

    def __call__(self, rows: Columns) -> Columns:
        return rows | {"image": decode_column(self.decoder, rows["image"])}

    def spec(self, element: Tree) -> Tree:
        return element | {"image": Spec(self.decoder.shapes[0], self.decoder.dtype)}

    def inputs(self, field: str) -> Collection[str]:
        return ["image"] if field == "image" else []

    def fingerprint(self) -> Any:
        return self.decoder.settings()
