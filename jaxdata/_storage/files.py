"""Opens every file, local or remote, and notices one that was written again.

What comes of a `Pinned` name is from the pinned version, so no reader mixes old records with new
ones. Use each file in a `with`: parsers turn the errors of a read into errors of their own, and
leaving the block raises the true one.
"""

import collections
import contextlib
import errno
import hashlib
import io
import os
import platform
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from jaxdata._storage import faults, paths, ranges, urls
from jaxdata._threads import pool

Stamp = tuple[str, int, Any]

_HOST = platform.node()
_WHOLE_BYTES = 1 << 18
_SAMPLES, _SAMPLE_BYTES = 4, 4096
_FIRST_BLOCK, _BLOCK = 1 << 16, 1 << 18
_ALL_BYTES = 1 << 24


def open_file(name: str) -> IO[bytes]:
    """For reading here and there. A store is asked for just what is read.

    Trust what was read only after the `with`, whose end checks it.
    """
    name = pin(name)
    if name.remote:  # A buffer would only round the ranges up.
        return _CheckedFile(_RemoteFile(name, stream=not is_ranged(name)), 1)
    return _CheckedFile(_LocalFile(name, stream=False))


def open_stream(name: str, glance: bool = False) -> IO[bytes]:
    """For reading onward from any offset. Each read is checked.

    A store is read ahead, unless this is only a `glance` at the first bytes.
    """
    name = pin(name)
    raw = _RemoteFile(name, True, glance) if name.remote else _LocalFile(name, stream=True)
    return _CheckedFile(raw, _FIRST_BLOCK if glance else _BLOCK // pool.crowd())


def read_ranges(requests: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """The bytes of each (name, start, stop), which are fewer only at the end of a file.

    Those of remote files are all asked for at once, and neighbours in one request.
    """
    found: list[Any] = [None] * len(requests)
    far, near = {}, collections.defaultdict(list)
    for number, (name, start, stop) in enumerate(requests):
        if (name := pin(name)).remote:
            far[number] = name.remote, int(start), int(stop)
        else:
            near[name, name.stamp].append((number, start, stop))
    for (name, _), spans in near.items():
        with open(name, "rb", buffering=0) as file, name.checked(file.fileno()):
            for number, start, stop in spans:
                found[number] = read_at(file, start, stop - start)
    for number, data in zip(far, ranges.read([*far.values()]) if far else (), strict=True):
        found[number] = data
    return found


def read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    data = file.read(size)
    while len(data) < size and (more := file.read(size - len(data))):
        data += more
    return data


def read_bytes(name: str) -> bytes:
    return read_all([name])[0]


def read_all(names: Sequence[str]) -> list[bytes]:
    """Whole files, remote ones all at once. A URL that was not listed or pinned is read anew."""
    new = {n: urls.of(name) for n, name in enumerate(names) if urls.is_url(name)}
    new = {n: url for n, url in new.items() if not url.found}
    found = dict(zip(new, ranges.whole([*new.values()]), strict=True))
    pinned = {n: pin(name) for n, name in enumerate(names) if n not in new}
    far = {n: (name, 0, name.size) for n, name in pinned.items() if name.remote and name.size}
    found |= zip(far, read_ranges([*far.values()]), strict=True)
    for number in pinned.keys() - far:
        with open_stream(pinned[number]) as file:
            found[number] = file.read()
    return [found[number] for number in range(len(names))]


def is_ranged(name: "Pinned") -> bool:
    """Whether a part can be read without all before it. Not every web server allows that."""
    if not name.remote:
        return True
    assert name.url.found is not None
    if name.url.found.ranged is None:
        ranges.probe(name.url)
    return bool(name.url.found.ranged)


def size_of(name: str) -> int:
    found = pin(name).size
    if found is None:
        raise OSError(f"The server does not tell the size of {name}. Download the file first.")
    return found


def stamp(name: str) -> Stamp:
    """A file's name, size and version as they are now, or as its store listed them."""
    return Pinned(name).stamp


def pin(name: str | os.PathLike[str]) -> "Pinned":
    return name if isinstance(name, Pinned) else Pinned(os.fspath(name))


def pin_known(name: str, size: int, version: str) -> "Pinned":
    """Asks no store. For a file that never changes under its name, and whose reader checks it."""
    return pin(
        urls.like(name, name, urls.Found(False, size, (), not urls.is_web(name) or None, version))
    )


def pin_all(names: Iterable[str]) -> list["Pinned"]:
    """A store is asked about all at once, and not at all about those that it listed."""
    return list(map(pin, paths.looked_up(list(names))))


class Pinned(str):
    """A file's name, tied to what the file held when the name was pinned.

    Whatever opens such a name checks it *after* reading: a write shows in the file's status before
    it shows in its bytes, so what was read before a check that passes is sound.
    """

    size: int | None
    url: urls.Url
    remote: ranges.File | None = None
    _mark: Any
    _digest: bytes | None
    _host: str
    _status: tuple[Any, ...]

    def __new__(cls, name: str, *known: Any) -> "Pinned":
        if urls.is_url(name):
            url = urls.of(paths.looked_up([name])[0])
            if url.found is None:
                raise FileNotFoundError(f"{url} does not exist.")
            self = super().__new__(cls, url)
            self.url, self.remote = url, ranges.File(url)
            self.size, self._mark = url.found.size, list(url.found.marks)
            return self
        self = super().__new__(cls, name)
        self.size, self._mark, self._digest, self._host = known or (*_look(name), None, _HOST)
        self._status = self.size, self._mark
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.remote:
            return Pinned, (self.url,)
        return Pinned, (str(self), self.size, self._mark, self._digest, self._host)

    @property
    def stamp(self) -> Stamp:
        return str(self), self.size or 0, self._mark

    def check(self, descriptor: int | None = None, *, may_grow: bool = False) -> None:
        """Raises `Changed`. An open file is judged as it is, even if its name now means another."""
        if not self.remote:  # Each answer of a store is checked as it comes.
            status = _essence(os.stat(self if descriptor is None else descriptor))
            if status != self._status and not self._judge(descriptor, may_grow):
                raise faults.changed(self, self.size, status[0])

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
    status = os.stat(str(name))
    if stat.S_ISFIFO(status.st_mode):  # A second open would wait for ever.
        raise OSError(f"{name} is a pipe, which can be read only once. Save it as a file.")
    return status.st_size, status.st_mtime_ns


class _RawFile(io.RawIOBase):
    """It notes a fault that is no damage, which a parser may hide."""

    def __init__(self, name: Pinned, stream: bool) -> None:
        self.name, self.stream = name, stream
        self.fault: Exception | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += size_of(self.name) if whence == io.SEEK_END else self._position * whence
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        with self._noting_faults():
            count = self._fill(memoryview(buffer))
        self._position += count
        return count

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_ALL_BYTES), b""))

    def check(self) -> None:
        """Raises if what was read may be of another version."""

    def _fill(self, view: memoryview) -> int:
        raise NotImplementedError

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not faults.is_damage(error):
                self.fault = error
            raise


class _LocalFile(_RawFile):
    _file: Any = None

    def __init__(self, name: Pinned, stream: bool) -> None:
        super().__init__(name, stream)
        self._file, self._most = io.FileIO(str(name)), _FIRST_BLOCK if stream else None
        # A process may have only about a thousand files open, and more lanes than that.
        self._closes = stream and pool.crowd() > 2

    def check(self) -> None:
        self.name.check(None if self._file.closed else self._file.fileno())

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()

    def _fill(self, view: memoryview) -> int:
        if self._file.closed:
            self._file = io.FileIO(str(self.name))
        self._file.seek(self._position)
        count, self._most = self._file.readinto(view[: self._most]), None
        # The end shows nothing that the check of the last bytes did not.
        if self.stream and (count or self._position != self.name.size):
            self.check()
        if self._closes:
            self._file.close()
        return count


class _RemoteFile(_RawFile):
    _stream: ranges.Cursor | None = None
    _block = b""  # It ends where the stream is.

    def __init__(self, name: Pinned, stream: bool, glance: bool = False) -> None:
        super().__init__(name, stream)
        self._glance = glance

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        super().close()

    def _fill(self, view: memoryview) -> int:
        at, data = self._position, memoryview(b"")
        if not self.stream:
            data = memoryview(read_ranges([(self.name, at, at + len(view))])[0])
        elif (stream := self._stream_past(at, len(view))).at > at:
            data = memoryview(self._block)[at - stream.at :][: len(view)]
        view[: len(data)] = data
        return len(data)

    def _stream_past(self, at: int, wanted: int) -> ranges.Cursor:
        stream = self._stream
        if not stream or not (0 < stream.at - at <= len(self._block) or stream.reaches(at)):
            if stream:
                stream.close()
            assert self.name.remote is not None
            stream = self._stream = ranges.Cursor(self.name.remote, at, self._glance)
            self._block = b""
        while stream.at <= at and (block := stream.next(wanted)):
            self._block = block
        return stream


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
