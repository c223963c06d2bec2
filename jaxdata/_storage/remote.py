"""Every request to a store. A passing fault is retried, and a lasting one raised."""

import contextlib
import io
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from jaxdata._storage import faults

T = TypeVar("T")

PAUSES = (0.1, 0.3, 1.0, 3.0)
"""Seconds before each further attempt."""

SILENT_SECONDS = 60.0
"""How long a web server may send nothing."""

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
_WEB = ("http://", "https://")
_ARCHIVES = ("zip://", "tar://", "libarchive://")
_SKIPPED_AT_ONCE = 1 << 20


def is_url(name: str) -> bool:
    return "://" in name and _URL.match(name) is not None


def is_web(name: str) -> bool:
    return name.startswith(_WEB)


def connect(url: str) -> tuple[Any, str]:
    """The file system of a URL, and the path on it."""
    import fsspec  # Slow to import, and local files do not need it.

    try:
        return fsspec.url_to_fs(str(url), **(_web_options() if is_web(url) else {}))
    except ValueError as error:
        raise ValueError(f"Cannot read {url}: {error}.") from error


def _web_options() -> dict[str, Any]:
    """By default aiohttp allows five minutes for a whole body, which a stream may well outlast."""
    import fsspec

    fsspec.get_filesystem_class("http")  # Says what to install.
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
    own = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})
    return {"client_kwargs": {"timeout": timeout, **own.get("client_kwargs", {})}}


def ask(url: str, request: Callable[[Any, str], T]) -> T:
    """The answer to `request(system, path)`."""
    return _retried(url, lambda: request(*connect(url)))


def read_bytes(url: str) -> bytes:
    return ask(url, lambda system, path: system.cat_file(path))


def _retried(url: str, attempt: Callable[[], T]) -> T:
    start, failures = time.monotonic(), 0
    while True:
        try:
            return attempt()
        except Exception as error:
            if not _is_of_the_store(url, error):
                raise
            cause = error.__cause__ if isinstance(error, faults.ABSENT) else None
            told = f"{type(cause or error).__name__}: {cause or error}".rstrip(". :")
            if failures and faults.is_denial(error):  # One more attempt may renew a token.
                raise PermissionError(
                    f"No permission to read {url} ({told}). Check the credentials."
                ) from error
            # A client that takes this long has made attempts of its own.
            slow = failures and time.monotonic() - start > SILENT_SECONDS
            if slow or failures == len(PAUSES):
                raise faults.Unreachable(
                    f"Cannot read {url} after {failures + 1} attempts ({told}). Check the network "
                    "and the credentials."
                ) from error
        time.sleep(PAUSES[failures])
        failures += 1


def _is_of_the_store(url: str, error: Exception) -> bool:
    """A store only passes bytes on, so it cannot meet damage. An archive's file system can."""
    if isinstance(error, faults.Changed | faults.Unreachable | MemoryError | ImportError):
        return False
    of_the_call = (*faults.ABSENT, ValueError, TypeError, NotImplementedError)
    return not faults.is_damage(error) or not (
        isinstance(error, of_the_call) or url.startswith(_ARCHIVES)
    )


class File(io.RawIOBase):
    """After a fault it opens the file again, and goes on where it was.

    With `forward`, a web server need not serve parts of files. `check` is called after each fault,
    to raise if the file has changed.
    """

    def __init__(
        self, url: str, size: int | None, forward: bool, check: Callable[[], None]
    ) -> None:
        self._url, self._size, self._check = url, size, check
        self._forward = forward and is_web(url)
        self._file: Any = None
        self._position = 0
        self._failed = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return not self._forward

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._use(lambda file: file.seek(offset, whence))
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer), 0
        while filled < len(view) and (data := self._read(len(view) - filled)):
            view[filled : filled + len(data)] = data
            filled += len(data)
            self._position += len(data)
        return filled

    def close(self) -> None:
        self._drop()
        super().close()

    def _read(self, size: int) -> bytes:
        def read(file: Any) -> bytes:
            data = file.read(size)
            if not data and self._position < (self._size or 0):
                raise ConnectionError(f"it ended after {self._position} of {self._size} bytes")
            return data

        return self._use(read)

    def _use(self, request: Callable[[Any], T]) -> T:
        def attempt() -> T:
            try:
                if self._file is None:
                    if self._failed:
                        self._check()
                    self._open()
                return request(self._file)
            except Exception:
                self._drop()
                self._failed = True
                raise

        return _retried(self._url, attempt)

    def _open(self) -> None:
        # An archive's file system closes its files when it is collected, so it is kept.
        self._system, path = connect(self._url)
        if self._system.protocol == "memory":  # It would hand every thread the same open file.
            self._file = io.BytesIO(self._system.cat_file(path))
        elif self._forward:
            self._file = self._system.open(path, "rb", block_size=0, size=self._size)
        else:
            self._file = self._system.open(path, "rb")
        if not self._forward:
            self._file.seek(self._position)
            return
        left = self._position
        while left and (data := self._file.read(min(left, _SKIPPED_AT_ONCE))):
            left -= len(data)

    def _drop(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(Exception):  # A broken connection may fail to close, too.
                file.close()
