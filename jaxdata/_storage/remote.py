"""Every request to a store. A passing fault is retried, and a lasting one raised."""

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
    return retried(url, lambda: request(*connect(url)))


def retried(url: str, attempt: Callable[[], T]) -> T:
    """Raises PermissionError or `Unreachable` if the store's fault lasts."""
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
