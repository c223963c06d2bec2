"""tfds' downloads, made to fail within seconds and to say which files are wanted."""

import contextlib
import math
import pathlib
import platform
import posixpath
import queue
import threading
import time
import types
import urllib.parse
import uuid
import zlib
from collections.abc import Iterator
from typing import Any

import promise
from tensorflow_datasets.core.download import download_manager, downloader

from jaxdata._sources.tfds.borrow import replaced

ANSWER_SECONDS = 10.0
_STALL_SECONDS = 60.0
_RETRIES = 3
_BLOCKS_AHEAD = 256
_MOST_LISTED = 10
PARTIAL_MARK = f"jaxdata{zlib.crc32(platform.node().encode()):08x}"
"""In the name of all unfinished work, to tell ours from that of a running tfds, and from that of
other hosts, which a mount with no shared locks lets in."""


class Downloads:
    """The downloads of one preparation."""

    def __init__(self, manual_dir: pathlib.Path | None) -> None:
        self._manual_dir = manual_dir
        self._wanted: dict[str, str] = {}  # From each unfinished URL to its file's name.
        self._claimed: dict[str, str] = {}  # From a file's name to the URL that it stands for.
        self._stop = threading.Event()
        self._open_url = downloader._open_url
        self.failure: tuple[str, Exception] | None = None

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        start = download_manager.DownloadManager._download
        fetchers = []

        def new_fetcher(**options: Any) -> Any:
            fetcher = downloader._Downloader(**options)
            fetch = fetcher._sync_download
            fetcher._sync_download = lambda *arguments: self._fetch(fetch, *arguments)
            fetchers.append(fetcher)
            return fetcher

        def download(manager: Any, resource: Any) -> Any:
            found = self._find_manually(manager._url_infos.get(resource.url), resource.url)
            if found:
                return promise.Promise.resolve(type(manager.download_dir)(found))
            return start(manager, resource)

        marked = types.SimpleNamespace(
            uuid4=lambda: types.SimpleNamespace(hex=PARTIAL_MARK + uuid.uuid4().hex[:16])
        )
        with (
            replaced(download_manager.DownloadManager, "_download", download),
            replaced(download_manager, "get_downloader", new_fetcher),
            replaced(download_manager, "uuid", marked),
            replaced(downloader, "_open_url", self._open),
            replaced(downloader, "MAX_RETRIES", _RETRIES),
        ):
            try:
                yield
            finally:
                self._stop.set()
                for fetcher in fetchers:
                    fetcher._executor.shutdown()

    def explain_failure(self, dataset: str) -> str:
        assert self.failure is not None
        url, error = self.failure
        while cause := error.__cause__ or error.__context__:  # The innermost says it plainly.
            error = cause  # type: ignore[assignment]
        lines = [f"  {file}  from {url}" for url, file in self._wanted.items()]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
        where = f"manual_dir ({self._manual_dir})" if self._manual_dir else "a folder"
        then = "" if self._manual_dir else " and pass it as manual_dir"
        return (
            f"Cannot download {dataset} from {url}: {str(error).rstrip('.')}. Check the network, "
            f"or put these files in {where}{then}:\n" + "\n".join(lines)
        )

    def _find_manually(self, listed: Any, url: str) -> pathlib.Path | None:
        """tfds looks in `manual_dir` only for files whose checksum it knows. This finds others."""
        known = listed is not None and listed.filename
        file = listed.filename if known else posixpath.basename(urllib.parse.urlparse(url).path)
        if not known and self._manual_dir and (self._manual_dir / file).is_file():
            if self._claimed.setdefault(file, url) != url:
                raise ValueError(
                    f"{self._manual_dir / file} could be {url} or {self._claimed[file]}. "
                    "Take it out of manual_dir, so that both are downloaded."
                )
            return self._manual_dir / file
        self._wanted[url] = file
        return None

    def _fetch(self, fetch: Any, url: str, *arguments: Any) -> Any:
        try:
            self._raise_if_stopped()
            result = fetch(url, *arguments)
        except Exception as error:
            if not self._stop.is_set():
                self.failure = url, error
                self._stop.set()
            # tfds raises the error of whichever download it waits for first.
            raise ConnectionError(f"The download of {url} did not finish.") from error
        del self._wanted[url]
        return result

    def _raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise ConnectionAbortedError("stopped")

    @contextlib.contextmanager
    def _open(self, url: str, **options: Any) -> Iterator[tuple[Any, Iterator[bytes]]]:
        """Leaves the socket to a daemon thread, so that Ctrl-C and a deadline never wait for it.

        A socket's timeout does not bound a name look-up, and one that is short enough for the
        first answer would break long downloads.
        """
        arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
        room = threading.Semaphore(_BLOCKS_AHEAD)
        abandoned = threading.Event()

        def pump() -> None:
            try:
                with self._open_url(url, timeout=_STALL_SECONDS, **options) as (response, blocks):
                    arrivals.put(response)
                    for block in blocks:
                        room.acquire()
                        if abandoned.is_set():
                            return
                        arrivals.put(block)
                arrivals.put(None)
            except Exception as error:
                arrivals.put(error)

        def receive(seconds: float = math.inf) -> Any:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                self._raise_if_stopped()
                with contextlib.suppress(queue.Empty):
                    item = arrivals.get(timeout=0.1)
                    if isinstance(item, Exception):
                        raise item
                    room.release()
                    return item
            raise TimeoutError(f"no answer in {seconds:g} seconds")

        threading.Thread(target=pump, name="jaxdata-download", daemon=True).start()
        try:
            yield receive(ANSWER_SECONDS), iter(receive, None)
        finally:
            abandoned.set()
            room.release()
