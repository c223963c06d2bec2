"""The source of `read_fixed_length_records`."""

import re

import numpy as np

from jaxdata._elements.trees import Spec
from jaxdata._sources.file_source import FileSource
from jaxdata._sources.formats.fixed import FixedFile, Table
from jaxdata._storage import compression, file_sets, limits, paths
from jaxdata._storage.content import Content, Spool


class FixedLength(FileSource):
    def __init__(self, pattern: paths.Paths, width: int, skip_bad: bool) -> None:
        limits.check_record("record_bytes says that the file", width)
        names = file_sets.find(pattern, "")
        super().__init__("read_fixed_length_records", names, (width, skip_bad))
        spool, files = Spool(), []
        for name in names:
            file = None
            # The records have no checksums, so no part of a damaged stream can be trusted.
            with self.opening(name, skip_bad):
                file = FixedFile(Content(name, _codec(name), spool), width)
            if file is not None:
                if rest := file.remainder():
                    self.report(rest, skip_bad, "Check record_bytes. ")
                files.append(file)
        self._table, self._width = Table(files, width), width
        self.stored = len(self._table)

    def spec(self) -> Spec:
        return Spec((self._width,), np.dtype(np.uint8))

    def read_stored(self, indices: np.ndarray) -> np.ndarray:
        return self._table.read(indices)

    def locate_stored(self, index: int) -> str:
        return self._table.locate(index)


def _codec(name: str) -> str | None:
    """A record may begin with any bytes, so the name must agree with the content."""
    suffix = re.search(compression.SUFFIX + "$", paths.base(name), re.I)
    if suffix and suffix[0]:
        return compression.codec_of(compression.head(name, 16))
    return None
