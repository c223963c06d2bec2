"""Random access to a file's bytes, even where it is compressed or remote."""

import contextlib
import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from jaxdata._storage import compression, faults, files
from jaxdata._storage.files import Blocks

_BLOCK = 1 << 20


class Spool:
    """One temporary file for all that a source unpacks.

    It has no name, so not even a killed process leaves it behind. A pickled copy is empty.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._end = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, ()

    def append(self, name: str, blocks: Iterable[Any]) -> tuple[int, int]:
        """Stores what was unpacked from `name`, and returns its start and size."""
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start = self._file.seek(self._end + -self._end % 64)  # As Arrow aligns its buffers.
            for block in blocks:
                view = memoryview(block)
                try:
                    while len(view):
                        view = view[self._file.write(view) :]
                except OSError as error:
                    raise OSError(
                        error.errno,
                        f"Cannot unpack {name} into {tempfile.gettempdir()}: {error.strerror}. "
                        "Set TMPDIR to a folder with more room.",
                    ) from None
            self._end = self._file.tell()
            return start, self._end - start

    def view(self, start: int, size: int) -> memoryview:
        """Mapped anew for each use, so that the pages stay the system's and not the process's."""
        assert self._file is not None
        return _map(self._file, start, size)


class Content:
    """A plain file is read in place. One that can only be read in order goes to `spool`.

    With `salvage`, what precedes damage in a compressed file is kept, and `damage` says why.
    All of it is from the version that `path` is pinned to, or has now.
    """

    def __init__(
        self, path: str, codec: str | None = None, spool: Spool | None = None, salvage: bool = False
    ) -> None:
        self.path, self.codec = files.pin(path), codec
        self.damage: str | None = None
        self._salvage = salvage
        self._spool, self._is_spooled = spool or Spool(), bool(codec)
        self._span: tuple[int, int] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Content, (self.path, self.codec, self._spool, self._salvage)

    @property
    def is_in_place(self) -> bool:
        return not self._is_spooled and files.is_ranged(self.path)

    def copied(self) -> "Content":
        """From now on a remote file is fetched only once, for a reader that goes over it often."""
        self._is_spooled = bool(self.codec or self.path.remote)
        return self

    def size(self) -> int:
        return self._unpacked()[1] if self.codec or self.path.size is None else self.path.size

    def where(self, offset: int) -> str:
        return f"offset {offset}{f' of its {self.codec} content' if self.codec else ''}"

    def view(self) -> memoryview:
        """All the bytes, mapped into memory until the view is dropped. `check` after using it.

        All of a remote file is fetched for this.
        """
        if self.codec or self.path.remote:
            return self._spool.view(*self._unpacked())
        with open(self.path, "rb", buffering=0) as file:
            self.path.check(file.fileno())  # To touch a page past the end would kill the process.
            return _map(file, 0, self.size())

    def check(self) -> None:
        """Raises if what a view showed so far may have been from another version."""
        if not self.codec:
            self.path.check()

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """For a pass from front to back. Trust what was read only after the `with`."""
        if self._is_spooled:
            view = self.view()
            with files.as_file(self.path, lambda at, size: view[at : at + size], 1 << 16) as file:
                yield file
        elif self.path.remote:
            with files.open_stream(self.path) as file:
                yield file
        else:
            with open(self.path, "rb") as file, self.path.checked(file.fileno()):
                yield file

    def blocks(self) -> Blocks:
        """All the bytes, in order."""
        if not self._is_spooled:
            yield from compression.blocks(self.path, None)
            return
        view = self.view()
        for offset in range(0, len(view), _BLOCK):
            yield bytes(view[offset : offset + _BLOCK])

    def _unpacked(self) -> tuple[int, int]:
        with self._lock:
            if self._span is None:
                with contextlib.closing(self.unpack()) as blocks:
                    self._span = self._spool.append(self.path, blocks)
            return self._span

    def unpack(self) -> Blocks:
        with faults.salvaging(self._salvage) as met:
            yield from compression.blocks(self.path, self.codec)
        self.damage = str(met[0]) if met else None


def read_spans(requests: Sequence[tuple[Content, int, int]]) -> list[bytes]:
    """As `files.read_ranges`, for each (content, start, stop)."""
    direct = iter(files.read_ranges([(c.path, a, b) for c, a, b in requests if c.is_in_place]))
    views = {c: c.view() for c in {c for c, _, _ in requests} if not c.is_in_place}
    return [
        bytes(views[c][start:stop]) if c in views else next(direct) for c, start, stop in requests
    ]


def _map(file: IO[bytes], start: int, size: int) -> memoryview:
    if not size:
        return memoryview(b"")
    lead = start % mmap.ALLOCATIONGRANULARITY
    mapped = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_READ, offset=start - lead)
    return memoryview(mapped)[lead:]
