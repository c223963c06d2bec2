"""`read_text_lines`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources.base import dataset
from jaxdata._sources.formats import encodings, lines
from jaxdata._sources.record_format import RecordFormat, open_files
from jaxdata._storage.content import Spool
from jaxdata._storage.paths import Paths


def read_text_lines(
    pattern: Paths, *, encoding: str | None = None, skip_bad: bool = False
) -> Dataset:
    """Each line of text files as a `str`, without its line end. Empty lines are kept.

    Plain files are indexed. If any file is compressed, the Dataset is a stream.

    Args:
        pattern: A file, a folder, a glob, an fsspec URL, or a list of them.
        encoding: For files with no byte order mark. None is UTF-8.
        skip_bad: Checks every line now, and leaves out those that are not UTF-8.
    """
    found = open_files(TextLines(encoding), pattern, skip_bad)
    return found if isinstance(found, Dataset) else dataset(found)


class TextLines(RecordFormat):
    reader = "read_text_lines"
    spec: Tree = Spec((), np.dtype(object))
    keep_blank = True

    def __init__(self, encoding: str | None) -> None:
        encodings.check(encoding)
        self._encoding = self.options = encoding

    def index(self, name: str, spool: Spool) -> lines.LineIndex:
        return lines.LineIndex(lines.TextFile(name, None, self._encoding), self.keep_blank, spool)

    def stream(self, name: str, codec: str | None) -> Iterator[tuple[Sequence[int], list[Any]]]:
        return lines.stream(lines.TextFile(name, codec, self._encoding), self.keep_blank)

    def where(self, name: str, number: int, record: Any) -> str:
        return lines.where(name, number)

    def parse(self, records: list[bytes]) -> Columns:
        return columns.objects([decoded(record) for record in records])


def decoded(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"its byte {error.start + 1}, {line[error.start]:#04x}, is not UTF-8. If the file has "
            "another encoding, pass it, as in encoding='cp1252'."
        ) from None
