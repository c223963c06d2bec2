"""`read_text_lines`."""

import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources import record_sets
from jaxdata._sources.formats import encodings, lines
from jaxdata._sources.record_format import RecordFormat
from jaxdata._storage.content import Spool
from jaxdata._storage.paths import Options, Paths


def read_text_lines(
    pattern: Paths,
    *,
    encoding: str | None = None,
    skip_bad: bool = False,
    storage_options: Options = None,
) -> Dataset:
    """Each line of text files as a `str`, without its line end. Empty lines are kept.

    Plain files are indexed. If any file is compressed, the Dataset is a stream.

    Args:
        pattern: A file, a folder, a glob, an fsspec URL, or a list of them.
        encoding: For files with no byte order mark. None is UTF-8.
        skip_bad: Checks every line now, and leaves out those that are not UTF-8.
        storage_options: Arguments for the store's fsspec file system, such as its credentials.
    """
    return record_sets.read(TextLines(encoding), pattern, skip_bad, storage_options)


class TextLines(RecordFormat):
    reader = "read_text_lines"
    spec: Tree = Spec((), np.dtype(object))
    keep_blank = True

    def __init__(self, encoding: str | None) -> None:
        encodings.check(encoding)
        self._encoding = self.options = encoding

    def file(self, name: str, salvage: bool, spool: Spool) -> lines.LineFile:
        return lines.LineFile(name, salvage, spool, self._encoding, self.keep_blank)

    def parse(self, records: list[bytes]) -> Columns:
        try:
            return columns.objects(list(map(bytes.decode, records)))
        except UnicodeDecodeError:
            return columns.objects(list(map(decoded, records)))


def decoded(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"its byte {error.start + 1}, {line[error.start]:#04x}, is not UTF-8. If the file has "
            "another encoding, pass it, as in encoding='cp1252'."
        ) from None
