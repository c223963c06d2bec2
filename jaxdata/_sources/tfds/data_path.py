"""A file or folder of a data directory, which may be local or remote."""

import os
from typing import NamedTuple

from jaxdata._storage import faults, files, paths, urls


class DataPath(NamedTuple):
    path: str

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str | None) -> "DataPath":
        return DataPath(paths.join(self.path, name)) if name else self

    @property
    def name(self) -> str:
        return paths.base(self.path)

    @property
    def is_remote(self) -> bool:
        return paths.is_url(self.path)

    def is_file(self) -> bool:
        if not self.is_remote:
            return os.path.isfile(self.path)
        found = urls.of(paths.looked_up([self.path])[0]).found
        return bool(found and not found.is_folder)

    def children(self) -> list["DataPath"]:
        """None for what is no folder, or for a web server that shows no listing."""
        silent = (PermissionError,) if urls.is_web(self.path) else ()
        try:
            return [DataPath(name) for name, _ in paths.children(self.path)]
        except (*faults.ABSENT, *silent):
            return []

    def read(self) -> bytes:
        return files.read_bytes(self.path)
