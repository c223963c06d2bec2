"""Opens a file for reading, local or remote.

What comes of a pinned name is from the pinned version. Use each file in a `with`: parsers turn the
errors of a read into errors of their own, and leaving the block raises the true one.
"""

import io
from typing import IO, Any

from jaxdata._storage import faults, remote
from jaxdata._storage.versions import Pinned, pin

# A check costs a request, so a remote stream is read in blocks that grow.
_FIRST_BLOCK, _GROWTH = 1 << 16, 16
_LOCAL_BLOCK, _REMOTE_BLOCK = 1 << 18, 1 << 24
# The Hub allows few calls a minute, so only the first block and the end are checked.
_RATIONED = "hf://"


def open_file(name: str) -> IO[bytes]:
    """For reading and seeking. Trust what was read only after the `with`, whose end checks it."""
    return _Buffered(_Watched(pin(name), stream=False))


def open_stream(name: str) -> IO[bytes]:
    """For reading in order, which even the simplest web server allows. Each read is checked."""
    block = _REMOTE_BLOCK if remote.is_url(name) else _LOCAL_BLOCK
    return _Buffered(_Watched(pin(name), stream=True), block)


def read_bytes(name: str) -> bytes:
    if remote.is_url(name) and not isinstance(name, Pinned):
        return remote.read_bytes(name)
    with open_stream(name) as file:
        return file.read()


class _Watched(io.RawIOBase):
    def __init__(self, name: Pinned, stream: bool) -> None:
        self.name, self.stream = name, stream
        self.fault: Exception | None = None
        self._most = _FIRST_BLOCK
        self._descriptor: int | None = None
        self._file: io.RawIOBase
        if remote.is_url(name):
            self._file = remote.File(name, name.size, stream, name.check)
        else:
            self._file = io.FileIO(str(name))
            self._descriptor = self._file.fileno()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.seekable()

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._noting_faults(self._file.seek, offset, whence)

    def readinto(self, buffer: Any) -> int:
        return self._noting_faults(self._checked if self.stream else self._file.readinto, buffer)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_REMOTE_BLOCK), b""))

    def check(self) -> None:
        self.name.check(self._descriptor)

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

    def _checked(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self._most]
        count = self._file.readinto(view) or 0
        rationed = self.name.startswith(_RATIONED) and _FIRST_BLOCK < count == len(view)
        # The end shows nothing that the check of the last bytes did not.
        if not rationed and (count or self.tell() != self.name.size):
            self.check()
        self._most = min(self._most * _GROWTH, _REMOTE_BLOCK)
        return count

    def _noting_faults(self, call: Any, *arguments: Any) -> int:
        try:
            return call(*arguments)
        except Exception as error:
            if not faults.is_damage(error):
                self.fault = error
            raise


class _Buffered(io.BufferedReader):
    raw: _Watched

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
