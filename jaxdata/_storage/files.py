"""Opens every file, local or remote, and notices one that was written again.

What comes of a `Pinned` name is from the pinned version, so no reader mixes old records with new
ones. Parsers turn the errors of a read into errors of their own, so leaving a file's `with` raises
the true one.
"""

import collections
import contextlib
import errno
import functools
import hashlib
import io
import os
import platform
import stat
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import IO, Any

from jaxdata._storage import faults, paths, ranges, urls
from jaxdata._threads import pool

Stamp = tuple[str, int, Any]
Blocks = Generator[bytes, None, None]
"""It holds a file open. Close it: an error's traceback keeps it alive, through a local name."""

_HOST = platform.node()
_WHOLE_BYTES, _SAMPLES, _SAMPLE_BYTES = 1 << 18, 4, 4096
_FIRST_BLOCK, _BLOCK = 1 << 16, 1 << 18
_FAR_BYTES = 1 << 22  # A stream reads on over so much, as to begin anew would take longer.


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
        if not known:
            if stat.S_ISFIFO((status := os.stat(str(name))).st_mode):  # A second open would hang.
                raise OSError(f"{name} is a pipe, which can be read only once. Save it as a file.")
            known = status.st_size, status.st_mtime_ns, None, _HOST
        self.size, self._mark, self._digest, self._host = known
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


def pin(name: str | os.PathLike[str]) -> Pinned:
    return name if isinstance(name, Pinned) else Pinned(os.fspath(name))


def pin_all(names: Iterable[str]) -> list[Pinned]:
    """A store is asked about all at once, and not at all about those that it listed."""
    return list(map(pin, paths.looked_up(list(names))))


def pin_known(name: str, size: int, version: str) -> Pinned:
    """Asks no store. For a file that never changes under its name, and whose reader checks it."""
    found = urls.Found(False, size, (), not urls.is_web(name) or None, version)
    return pin(urls.like(name, name, found))


def stamp(name: str) -> Stamp:
    """A file's name, size and version as they are now, or as its store listed them."""
    return Pinned(name).stamp


def size_of(name: str) -> int:
    if (size := pin(name).size) is None:
        raise OSError(f"The server does not tell the size of {name}. Download the file first.")
    return size


def is_ranged(name: Pinned) -> bool:
    """Whether a part can be read without all before it. Not every web server allows that."""
    if not (name.remote and (found := name.url.found)):
        return True
    if found.ranged is None and found.size:
        ranges.fetch({name.remote: [(0, 1)]})  # The answer tells.
    return bool(found.ranged)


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
    for (name, (_, size, _)), spans in near.items():
        with open(name, "rb", buffering=0) as file, name.checked(file.fileno()):
            for number, start, stop in spans:
                found[number] = read_at(file, start, min(stop - start, size))
    for number, data in zip(far, ranges.read([*far.values()]) if far else (), strict=True):
        found[number] = data
    return found


def read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    data = file.read(size)
    while len(data) < size and (more := file.read(size - len(data))):
        data += more
    return data


def read_all(names: Sequence[str]) -> list[bytes]:
    """Whole files, remote ones all at once. A URL that was not listed or pinned is read anew."""
    new = {n for n, name in enumerate(names) if urls.is_url(name) and not urls.of(name).found}
    files = [(ranges.File(urls.of(names[n])), 0, sys.maxsize) for n in sorted(new)]
    fresh = iter(ranges.read(files) if files else ())
    known = iter(read_ranges([(x, 0, sys.maxsize) for n, x in enumerate(names) if n not in new]))
    return [next(fresh if n in new else known) for n in range(len(names))]


def read_bytes(name: str) -> bytes:
    return read_all([name])[0]


def blocks(name: Pinned, start: int = 0, size: int = _BLOCK, glance: bool = False) -> Blocks:
    """The bytes from `start` on, at most `size` at a time and fewer at first. Each is checked.

    A store is read ahead, unless this is only a `glance` at the first bytes.
    """
    if name.remote:
        with contextlib.closing(ranges.blocks(name.remote, start, glance)) as fetched:
            for block in fetched:
                yield from (block[at : at + size] for at in range(0, len(block), size))
        return
    most, crowd = min(size, _FIRST_BLOCK), pool.crowd()
    with contextlib.closing(file := io.FileIO(name)):
        # The end shows nothing that the check of the last bytes did not.
        while start != name.size or not start:
            if file.closed:
                [block] = read_ranges([(name, start, start + most)])
            else:
                with name.checked(file.fileno()):
                    block = read_at(file, start, most)
            if crowd > 2:  # A process may have about a thousand files open, and more lanes.
                file.close()
            if not block:
                return
            yield block
            start, most = start + len(block), size


@contextlib.contextmanager
def open_file(name: str) -> Iterator[IO[bytes]]:
    """For reading here and there. A store is asked for just what is read.

    Trust what was read only after the `with`, whose end checks it.
    """
    if not (name := pin(name)).remote:
        with (
            open(name, "rb", buffering=0) as disk,
            name.checked(disk.fileno()),
            as_file(name, functools.partial(read_at, disk)) as file,
        ):
            yield file
    elif is_ranged(name):  # A buffer would only round the ranges up.
        with as_file(name, lambda at, size: read_ranges([(name, at, at + size)])[0], 1) as file:
            yield file
    else:
        with open_stream(name) as file:
            yield file


@contextlib.contextmanager
def open_stream(name: str, glance: bool = False, unpacked: Blocks | None = None) -> Iterator[IO]:
    """For reading onward from any offset. If it gives the `unpacked` blocks, it cannot go back."""
    pinned, block, start = pin(name), memoryview(b""), 0
    begin = functools.partial(blocks, pinned, size=_BLOCK // pool.crowd(), glance=glance)
    stream = unpacked or begin()

    def read(offset: int, size: int) -> memoryview:
        nonlocal stream, block, start
        is_far = offset > start + (len(block) and len(block) + _FAR_BYTES)
        if offset < start or (is_far and not unpacked and is_ranged(pinned)):
            assert not unpacked
            stream.close()
            stream, block, start = begin(offset), memoryview(b""), offset
        while offset >= start + len(block) and (more := next(stream, None)):
            block, start = memoryview(more), start + len(block)
        return block[offset - start : offset - start + size]

    try:
        with as_file(pinned, read, _FIRST_BLOCK // pool.crowd()) as file:
            yield file
    finally:
        stream.close()


@contextlib.contextmanager
def as_file(name: str, read: Callable[[int, int], Any], buffer: int = 4096) -> Iterator[IO[bytes]]:
    """`read` takes an offset and a size, and gives at least one of those bytes if there is any."""
    raw = _RawFile(name, read)
    try:
        with io.BufferedReader(raw, buffer) as file:
            yield file
    finally:
        if raw.fault:
            raise raw.fault


class _RawFile(io.RawIOBase):
    def __init__(self, name: str, read: Callable[[int, int], Any]) -> None:
        self.name, self._read, self._position = name, read, 0
        self.fault: Exception | None = None
        """One that is no damage, which a parser may hide."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += size_of(self.name) if whence == io.SEEK_END else self._position * whence
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._read(self._position, len(buffer))
        except Exception as error:
            self.fault = self.fault if faults.is_damage(error) else error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
