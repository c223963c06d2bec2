"""`tf.io.gfile`, for tfds' builders to use where TensorFlow is absent."""

import errno
import glob as globbing
import os
import shutil
from collections.abc import Iterator
from typing import Any

from etils import epath
from tensorflow_datasets.core import shuffle

from jaxdata._storage import paths

Path = str | bytes | os.PathLike[str]


def _path(path: Path) -> epath.Path:
    return epath.Path(os.fsdecode(path))


class GFile:
    """A file with the habits of TensorFlow's, on which the prepared examples depend.

    Text is UTF-8. Lines lose every carriage return, though `read` keeps them. Either mode writes
    both text and bytes.
    """

    def __init__(self, name: Path, mode: str = "r") -> None:
        self.name, self.mode = os.fsdecode(name), mode
        raw_mode = mode.replace("b", "").replace("t", "") + "b"
        try:
            self._file = self._open(raw_mode)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            # A shuffle that spills to disk holds a thousand files open.
            shuffle._increase_open_files_limit()
            self._file = self._open(raw_mode)

    def _open(self, mode: str) -> Any:
        return _path(self.name).open(mode) if "://" in self.name else open(self.name, mode)

    def _typed(self, data: bytes) -> Any:
        return data if "b" in self.mode else data.decode()

    def read(self, n: int = -1) -> Any:
        return self._typed(self._file.read(n))

    def readline(self) -> Any:
        return self._typed(self._file.readline().replace(b"\r", b""))

    def readlines(self) -> list[Any]:
        return list(self)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    def write(self, content: str | bytes) -> None:
        self._file.write(content.encode() if isinstance(content, str) else content)

    def size(self) -> int:
        return _path(self.name).stat().length

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def seekable(self) -> bool:
        return True

    def flush(self) -> None:
        if not self._file.closed:
            self._file.flush()

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    __del__ = close  # Many builders never close their files.

    def __enter__(self) -> "GFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def exists(path: Path) -> bool:
    return _path(path).exists()


def isdir(path: Path) -> bool:
    return _path(path).is_dir()


def listdir(path: Path) -> list[str]:
    return sorted(child.name for child in _path(path).iterdir())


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


def walk(top: Path, topdown: bool = True, onerror: Any = None) -> Iterator[Any]:
    """Unlike `os.walk`, it raises for a folder that it cannot list, or examples would be lost."""
    top = os.fsdecode(top)
    try:
        names = listdir(top)
    except (FileNotFoundError, NotADirectoryError) as error:
        if onerror:
            onerror(error)
        return
    inner = {name for name in names if isdir(join(top, name))}
    folders = sorted(inner)
    here = top, folders, [name for name in names if name not in inner]
    if topdown:
        yield here
    for name in folders:
        yield from walk(join(top, name), topdown, onerror)
    if not topdown:
        yield here


def makedirs(path: Path) -> None:
    _path(path).mkdir(parents=True, exist_ok=True)


def copy(src: Path, dst: Path, overwrite: bool = False) -> None:
    if not overwrite and exists(dst):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fsdecode(dst))
    with (
        GFile(os.fsdecode(src).removeprefix("file://"), "rb") as source,
        GFile(dst, "wb") as target,
    ):
        shutil.copyfileobj(source, target)


def rename(src: Path, dst: Path, overwrite: bool = False) -> None:
    (_path(src).replace if overwrite else _path(src).rename)(_path(dst))


def remove(path: Path) -> None:
    _path(path).unlink()


def rmtree(path: Path) -> None:
    _path(path).rmtree()


def stat(path: Path) -> Any:
    return _path(path).stat()


join = os.path.join
mkdir = makedirs
