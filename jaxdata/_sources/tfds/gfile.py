"""As much of `tf.io.gfile` as tfds and its catalogue use. Paths may be remote."""

import errno
import glob as globbing
import os
import shutil
from collections.abc import Callable, Iterator
from typing import Any, Self

from etils import epath
from tensorflow_datasets.core import shuffle

from jaxdata._storage import paths

Path = str | bytes | os.PathLike[str]


class GFile:
    """A file with the habits of TensorFlow's, on which the prepared examples depend.

    Text is UTF-8. Lines lose every carriage return, though `read` keeps them. Either mode writes
    both text and bytes.
    """

    _file: Any = None

    def __init__(self, name: Path, mode: str = "r") -> None:
        self.name, self.mode = os.fsdecode(name), mode
        try:
            self._open()
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            shuffle._increase_open_files_limit()  # A shuffle on disk holds a thousand files open.
            self._open()

    def _open(self) -> None:
        mode = self.mode.replace("b", "").replace("t", "") + "b"
        remote = "://" in self.name
        self._file = _path(self.name).open(mode) if remote else open(self.name, mode)  # noqa: SIM115

    def __getattr__(self, name: str) -> Any:
        if name not in ("seek", "tell", "seekable", "close"):
            raise AttributeError(name)
        return getattr(self._file, name)

    def _typed(self, data: bytes) -> Any:
        return data if "b" in self.mode else data.decode()

    def read(self, n: int = -1) -> Any:
        return self._typed(self._file.read(n))

    def readline(self) -> Any:
        return self._typed(self._file.readline().replace(b"\r", b""))

    def readlines(self) -> list[Any]:
        return list(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    def write(self, content: str | bytes) -> None:
        self._file.write(content.encode() if isinstance(content, str) else content)

    def size(self) -> int:
        return _path(self.name).stat().length

    def flush(self) -> None:
        if not self._file.closed:
            self._file.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file is not None:
            self._file.close()

    __del__ = __exit__  # Many builders never close their files.


def _path(path: Path) -> epath.Path:
    return epath.Path(os.fsdecode(path))


def _method(name: str, **options: Any) -> Callable[[Path], Any]:
    return lambda path: getattr(_path(path), name)(**options)


exists, remove = _method("exists"), _method("unlink")
makedirs = _method("mkdir", parents=True, exist_ok=True)


def isdir(path: Path) -> bool:
    return paths.is_folder(os.fsdecode(path))


def listdir(path: Path) -> list[str]:
    if paths.is_url(path := os.fsdecode(path)):
        return [paths.base(name) for name, _ in paths.children(path)]
    return sorted(os.listdir(path))


def glob(pattern: Path | list[Path]) -> list[str]:
    if isinstance(pattern, list):
        return [path for one in pattern for path in glob(one)]
    pattern = os.fsdecode(pattern)
    if not paths.is_url(pattern):
        return sorted(globbing.glob(pattern, include_hidden=True))
    try:
        return paths.expand(pattern)
    except FileNotFoundError:
        return []


def walk(top: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Unlike `os.walk`, it raises for a folder that it cannot list, or examples would be lost."""
    if isdir(top := os.fsdecode(top)):
        kinds = {name: isdir(os.path.join(top, name)) for name in listdir(top)}
        folders = [name for name, inner in kinds.items() if inner]
        yield top, folders, [name for name, inner in kinds.items() if not inner]
        for name in folders:
            yield from walk(os.path.join(top, name))


def copy(src: Path, dst: Path, overwrite: bool = False) -> None:
    if not overwrite and exists(dst):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fsdecode(dst))
    with GFile(src, "rb") as source, GFile(dst, "wb") as target:
        shutil.copyfileobj(source, target)
