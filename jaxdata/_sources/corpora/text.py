"""The layout of `read_text_lines`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources.corpora.sources import Layout
from jaxdata._sources.formats import decoding, lines
from jaxdata._storage.content import Spool


class TextLines(Layout):
    reader = "read_text_lines"
    keep_blank = True

    def __init__(self, encoding: str | None) -> None:
        decoding.check(encoding)
        self._encoding = self.options = encoding

    def index(self, name: str, spool: Spool) -> lines.LineFile:
        return lines.LineFile(lines.Text(name, None, self._encoding), self.keep_blank, spool)

    def stream(self, name: str, codec: str | None) -> Iterator[tuple[Sequence[int], list[Any]]]:
        return lines.stream(lines.Text(name, codec, self._encoding), self.keep_blank)

    def where(self, name: str, number: int, record: Any) -> str:
        return lines.where(name, number)

    def columns(self, records: list[bytes]) -> Columns:
        return columns.objects([decoded(record) for record in records])

    def spec(self) -> Tree:
        return Spec((), np.dtype(object))


def decoded(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"its byte {error.start + 1}, {line[error.start]:#04x}, is not UTF-8. If the file has "
            "another encoding, pass it, as in encoding='cp1252'."
        ) from None
