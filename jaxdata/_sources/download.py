"""Downloads that fail within seconds where there is no network, and never hold up Ctrl-C."""

import contextlib
import email.message
import ftplib
import functools
import hashlib
import pathlib
import posixpath
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import fsspec
import requests
from requests.adapters import HTTPAdapter, Retry

from jaxdata._threads import progress

ANSWER_SECONDS = 10.0
_SLOW_ANSWER_SECONDS = 240.0
_STALL_SECONDS = 60.0
_BLOCK_BYTES = 1 << 15
_RETRY = Retry(total=3, backoff_factor=0.2, status_forcelist=[500, 502, 503, 504])

Confirm = Callable[[str], str]


def download(
    url: str,
    folder: pathlib.Path,
    stop: threading.Event | None = None,
    confirm: Confirm | None = None,
    online: threading.Event | None = None,
) -> tuple[pathlib.Path, str]:
    """Saves a file in `folder`, under the name that its server gives. Returns path and SHA-256.

    Raises ConnectionError with the cause alone, also when another thread sets `stop`.
    `confirm` is for a server that may answer with a page to click on: it gives that page's link.
    Downloads that share `online` wait longer for a slow server once any has had an answer.
    """
    digest = hashlib.sha256()
    try:
        with (
            _open(url, confirm, online or threading.Event()) as (name, size, blocks),
            (folder / name).open("wb") as file,
            progress.Bar(total=size, desc=name, unit="B", unit_scale=True) as bar,
        ):
            for block in blocks:
                if stop and stop.is_set():
                    raise ConnectionAbortedError("it was stopped")
                digest.update(block)
                bar.update(file.write(block))
    except ftplib.all_errors as error:  # OSError is among them.
        cause: BaseException = error
        while inner := cause.__cause__ or cause.__context__:  # The innermost says it plainly.
            cause = inner
        raise ConnectionError(str(cause).rstrip(".")) from error
    return folder / name, digest.hexdigest()


def file_name(url: str) -> str:
    return posixpath.basename(urllib.parse.urlparse(url).path) or "download"


def in_background(fn: Callable[[], Any]) -> Future:
    """Runs `fn` on a daemon thread. An executor's threads would keep the process from exiting."""
    future: Future = Future()

    def run() -> None:
        try:
            future.set_result(fn())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="jaxdata-download", daemon=True).start()
    return future


@contextlib.contextmanager
def _open(
    url: str, confirm: Confirm | None, online: threading.Event
) -> Iterator[tuple[str, int | None, Iterator[bytes]]]:
    """A file's name, its size if that is known, and its content."""
    if not url.startswith(("http://", "https://")):
        # fsspec would list an FTP folder first, which not every server allows.
        by_ftp = functools.partial(urllib.request.urlopen, url, timeout=_STALL_SECONDS)
        with _answer(by_ftp if url.startswith("ftp:") else fsspec.open(url).open, online) as file:
            yield file_name(url), None, iter(lambda: file.read(_BLOCK_BYTES), b"")
        return
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
        get = functools.partial(session.get, stream=True, timeout=_STALL_SECONDS)
        response = _answer(lambda: get(url), online)
        if confirm and "Content-Disposition" not in response.headers:
            link = confirm(response.text)
            response = _answer(lambda: get(link), online)
        with response:
            response.raise_for_status()
            headers = email.message.Message()
            headers["Content-Disposition"] = response.headers.get("Content-Disposition", "")
            name = pathlib.PurePath(headers.get_filename("")).name or file_name(response.url)
            yield name, response.raw.length_remaining, response.iter_content(_BLOCK_BYTES)


def _answer(request: Callable[[], Any], online: threading.Event) -> Any:
    """A socket's timeout does not bound a name look-up, and a short one breaks long downloads."""
    answer, waited = in_background(request), ANSWER_SECONDS
    if wait([answer], waited).not_done and online.is_set():
        wait([answer], _SLOW_ANSWER_SECONDS - waited)
        waited = _SLOW_ANSWER_SECONDS
    if not answer.done():
        raise TimeoutError(f"no answer in {waited:g} seconds")
    result = answer.result()
    online.set()
    return result
