"""Opens every file, local or remote, and notices one that was written again.

What comes of a `Pinned` name is from the pinned version, so no reader mixes old records with new
ones. Use each file in a `with`: parsers turn the errors of a read into errors of their own, and
leaving the block raises the true one.
"""

import contextlib
import hashlib
import io
import os
import platform
import stat
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from jaxdata._storage import faults, remote

Stamp = tuple[str, int, Any]

DATE_SECONDS = 1.0
"""The step of a web server's dates."""

_MARKS = ("etag", "blob_id", "mtime", "lastmodified", "last-modified", "updated", "created", "crc")
_HOST = platform.node()
_WHOLE_BYTES = 1 << 18
_SAMPLES, _SAMPLE_BYTES = 4, 4096
# A check costs a request, so a remote stream is read in blocks that grow.
_FIRST_BLOCK, _GROWTH = 1 << 16, 16
_LOCAL_BLOCK, _REMOTE_BLOCK = 1 << 18, 1 << 24
# The Hub allows few calls a minute, so only the first block and the end are checked.
_RATIONED = "hf://"


def open_file(name: str) -> IO[bytes]:
    """For reading and seeking. Trust what was read only after the `with`, whose end checks it."""
    return _CheckedFile(_RawFile(pin(name), stream=False))


def open_stream(name: str) -> IO[bytes]:
    """For reading in order, which even the simplest web server allows. Each read is checked."""
    block = _REMOTE_BLOCK if remote.is_url(name) else _LOCAL_BLOCK
    return _CheckedFile(_RawFile(pin(name), stream=True), block)


def read_bytes(name: str) -> bytes:
    if remote.is_url(name) and not isinstance(name, Pinned):
        return remote.ask(name, lambda system, path: system.cat_file(path))
    with open_stream(name) as file:
        return file.read()


def size_of(name: str) -> int:
    found = pin(name).size
    if found is None:
        raise OSError(f"The server does not tell the size of {name}. Download the file first.")
    return found


def stamp(name: str) -> Stamp:
    """A file's name, size and time of change as they are now, for `Source.fingerprint`."""
    return Pinned(name).stamp


def pin(name: str | os.PathLike[str]) -> "Pinned":
    return name if isinstance(name, Pinned) else Pinned(os.fspath(name))


class Pinned(str):
    """A file's name, tied to what the file held when the name was pinned.

    Whatever opens such a name checks it *after* reading: a write shows in the file's status before
    it shows in its bytes, so what was read before a check that passes is sound.
    """

    size: int | None
    _mark: Any
    _digest: bytes | None
    _host: str
    _status: tuple[Any, ...]
    _unmarked = False

    def __new__(cls, name: str, *known: Any) -> "Pinned":
        self = super().__new__(cls, name)
        self.size, self._mark, self._digest, self._host = known or (*_look(name), None, _HOST)
        self._status = self.size, self._mark
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Pinned, (str(self), self.size, self._mark, self._digest, self._host)

    @property
    def stamp(self) -> Stamp:
        return str(self), self.size or 0, self._mark

    def check(self, descriptor: int | None = None, *, may_grow: bool = False) -> None:
        """Raises `Changed`. An open file is judged as it is, even if its name now means another."""
        if remote.is_url(self):
            size, marks = _look(self)
            same = size == self.size and self._has_mark(marks)
        else:
            status = _essence(os.stat(self if descriptor is None else descriptor))
            size = status[0]
            same = status == self._status or self._judge(descriptor, may_grow)
        if not same:
            sizes = f": it had {self.size} bytes then, and now has {size}" * (size != self.size)
            raise faults.Changed(
                f"{self} has changed since it was opened{sizes}. Make the Dataset again."
            )

    @contextlib.contextmanager
    def checked(self, descriptor: int | None = None) -> Iterator[None]:
        """Checks after the block, also if that fails: new bytes may have looked like damage."""
        try:
            yield
        except Exception as error:
            if faults.is_damage(error):
                self.check(descriptor)
            raise
        self.check(descriptor)

    def _has_mark(self, marks: list[str]) -> bool:
        """A web server that makes a file for each request may date it anew, which tells nothing."""
        if self._unmarked or marks[:1] == self._mark[:1]:
            return True
        if remote.is_web(self):
            time.sleep(DATE_SECONDS)
            self._unmarked = _look(self)[1][:1] != marks[:1]
        return self._unmarked

    def _judge(self, descriptor: int | None, may_grow: bool) -> bool:
        """Whether the content is the same, as after a chmod, a new link or a touch."""
        if descriptor is None:
            with open(self, "rb", buffering=0) as file:
                return self._judge(file.fileno(), may_grow)
        before, host = self._status, self._host  # Another thread may note a later status meanwhile.
        digest = _digest(descriptor, self.stamp[1])
        status = _essence(os.fstat(descriptor))
        grown = may_grow and status[0] > before[0]
        # A worker on another machine may have a copy of its own, with another time.
        written = status[1] != before[1] and host == _HOST and not grown
        proven = self._digest is not None and status[0] <= _WHOLE_BYTES
        resized = status[0] != before[0] and not grown
        if resized or self._digest not in (None, digest) or (written and not proven):
            return False
        self._status, self._digest, self._host = status, digest, _HOST
        return True


def _essence(status: os.stat_result) -> tuple[int, ...]:
    """`cp -p` and `rsync` put the time of change back, but none can put back `st_ctime`."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _digest(descriptor: int, size: int) -> bytes:
    """Of all of a small file, and of a few pieces of a large one.

    A CRC would not do: all gzip files of one size may have the same, as each ends in its own.
    """
    piece, count = (size, 1) if size <= _WHOLE_BYTES else (_SAMPLE_BYTES, _SAMPLES)
    digest, before = hashlib.sha256(), os.lseek(descriptor, 0, os.SEEK_CUR)
    for number in range(count):
        os.lseek(descriptor, (size - piece) * number // (_SAMPLES - 1), os.SEEK_SET)
        digest.update(os.read(descriptor, piece))
    os.lseek(descriptor, before, os.SEEK_SET)
    return digest.digest()[:8]


def _look(name: str) -> tuple[int | None, Any]:
    """The size, and what else changes with the content."""
    if remote.is_url(name):
        return remote.ask(name, _ask_store)
    status = os.stat(str(name))
    if stat.S_ISFIFO(status.st_mode):  # A second open would wait for ever.
        raise OSError(f"{name} is a pipe, which can be read only once. Save it as a file.")
    return status.st_size, status.st_mtime_ns


def _ask_store(system: Any, path: str) -> tuple[int | None, list[str]]:
    system.invalidate_cache(path)
    info = {key.lower(): value for key, value in system.info(path).items()}
    return info.get("size"), [str(info[key]) for key in _MARKS if key in info]


class _RawFile(io.RawIOBase):
    """After a fault of a store it opens the file again, and goes on where it was."""

    def __init__(self, name: Pinned, stream: bool) -> None:
        self.name, self.stream = name, stream
        self.fault: Exception | None = None
        self._position, self._most, self._failed = 0, _FIRST_BLOCK, False
        self._is_local = not remote.is_url(name)
        self._forward = stream and remote.is_web(name)  # The server need not serve parts of files.
        self._file: Any = None
        if self._is_local:
            self._file = io.FileIO(str(name))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return not self._forward

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._noting_faults():
            self._position = self._use(lambda: self._file.seek(offset, whence))
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer)[: self._most if self.stream else None], 0
        with self._noting_faults():
            while filled < len(view) and (count := self._use(self._read, view[filled:])):
                filled, self._position = filled + count, self._position + count
            rationed = self.name.startswith(_RATIONED) and _FIRST_BLOCK < filled == len(view)
            # The end shows nothing that the check of the last bytes did not.
            if self.stream and not rationed and (filled or self._position != self.name.size):
                self.check()
        self._most = min(self._most * _GROWTH, _REMOTE_BLOCK)
        return filled

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_REMOTE_BLOCK), b""))

    def check(self) -> None:
        self.name.check(self._file.fileno() if self._is_local else None)

    def close(self) -> None:
        self._drop()
        super().close()

    def _read(self, view: memoryview) -> int:
        if self._is_local:
            return self._file.readinto(view)
        data = self._file.read(len(view))
        if not data and self._position < (self.name.size or 0):
            raise ConnectionError(f"it ended after {self._position} of {self.name.size} bytes")
        view[: len(data)] = data
        return len(data)

    def _use(self, request: Callable[..., int], *arguments: Any) -> int:
        def attempt() -> int:
            try:
                if self._file is None:
                    self._open_remote()
                return request(*arguments)
            except Exception:
                self._drop()
                self._failed = True
                raise

        return request(*arguments) if self._is_local else remote.retried(self.name, attempt)

    def _open_remote(self) -> None:
        if self._failed:
            self.check()
        # An archive's file system closes its files when it is collected, so it is kept.
        self._system, path = remote.connect(self.name)
        if self._forward:
            self._file = self._system.open(path, "rb", block_size=0, size=self.name.size)
            left = self._position
            while left and (data := self._file.read(min(left, _REMOTE_BLOCK))):
                left -= len(data)
            return
        if self._system.protocol == "memory":  # It would hand every thread the same open file.
            self._file = io.BytesIO(self._system.cat_file(path))
        else:
            self._file = self._system.open(path, "rb")
        self._file.seek(self._position)

    def _drop(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(Exception):  # A broken connection may fail to close, too.
                file.close()

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not faults.is_damage(error):
                self.fault = error
            raise


class _CheckedFile(io.BufferedReader):
    raw: _RawFile

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        fault, self.raw.fault = self.raw.fault, None
        with_result = error is None or (isinstance(error, Exception) and faults.is_damage(error))
        try:
            if fault is not None and fault is not error:
                raise fault
            if with_result and not self.raw.stream and not self.closed:
                self.raw.check()
        finally:
            self.close()
