"""The `dl_manager` that a builder gets.

tfds' own waits for ever on a silent server, cannot say which files it lacks, and deadlocks when
it extracts many archives at once. This one keeps its cache and its checksums.
"""

import concurrent.futures
import contextlib
import functools
import pathlib
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import promise
import tensorflow_datasets as tfds
import tree
from tensorflow_datasets.core.download import checksums, downloader, extractor

from jaxdata._sources import download

_MOST_AT_ONCE = 16
_DRIVE = "https://drive.google.com/"


class DownloadManager(tfds.download.DownloadManager):
    """Works for one builder. Partial downloads and extracted files go to the folder `work`."""

    def __init__(self, builder: Any, manual_dir: pathlib.Path, work: pathlib.Path) -> None:
        super().__init__(
            download_dir=builder.data_dir_root / "downloads",
            extract_dir=work,
            manual_dir=manual_dir,
            manual_dir_instructions=builder.MANUAL_DOWNLOAD_INSTRUCTIONS,
            url_infos=builder.url_infos,
            dataset_name=builder.name,
        )
        self.downloader = Downloader(work, builder.MAX_SIMULTANEOUS_DOWNLOADS or _MOST_AT_ONCE)
        self._serial_extractor = extractor._Extractor()
        self._serial_extractor._executor = _InlineExecutor()
        self._claimed: dict[str, str] = {}  # The URL that each file in `manual_dir` stands for.

    def __reduce__(self) -> Any:
        """Beam's workers get tfds' own class, since threads cannot be sent."""
        state: Any = self.__getstate__()
        del state["downloader"], state["_serial_extractor"]
        return object.__new__, (tfds.download.DownloadManager,), state

    def download_and_extract(self, url_or_urls: Any) -> Any:
        """Downloads first, so that extraction runs on this thread, where Ctrl-C stops it."""
        resources = tree.map_structure(
            lambda url: tfds.download.Resource(url=url) if isinstance(url, str) else url,
            url_or_urls,
        )
        self.download(resources)
        return super().download_and_extract(resources)

    @property
    def _downloader(self) -> "Downloader":
        return self.downloader

    @property
    def _extractor(self) -> Any:
        return self._serial_extractor

    def _download(self, resource: Any) -> Any:
        """Called for a file that is not cached. tfds has looked in `manual_dir` if it lists it."""
        url, listed = resource.url, getattr(self._url_infos.get(resource.url), "filename", None)
        name = listed or download.file_name(url)
        if not listed and (path := self._manual_dir / name).is_file():
            if self._claimed.setdefault(name, url) != url:
                raise ValueError(
                    f"{path} could be {url} or {self._claimed[name]}. "
                    "Take it out of manual_dir, so that both are downloaded."
                )
            return promise.Promise.resolve(path)
        self.downloader.wanted[url] = name
        return super()._download(resource)


class Downloader:
    """Runs a manager's downloads, some at once. The first failure stops the others."""

    def __init__(self, work: pathlib.Path, most_at_once: int) -> None:
        self.wanted: dict[str, str] = {}  # From each unfinished URL to its file's name.
        self.failure: str | None = None
        self.stop, self._online = threading.Event(), threading.Event()
        self._work, self._room = work, threading.Semaphore(most_at_once)

    def download(self, url: str, folder: pathlib.Path, verify: bool) -> Any:
        folder.rmdir()  # What a killed process leaves there cannot be told from another's work.
        self._room.acquire()
        return promise.Promise.resolve(download.in_background(lambda: self._fetch(url)))

    def _fetch(self, url: str) -> Any:
        link = functools.partial(downloader._process_gdrive_confirmation, url)
        confirm = link if url.startswith(_DRIVE) else None
        try:
            if self.stop.is_set():
                raise ConnectionAbortedError("it was stopped")
            folder = pathlib.Path(tempfile.mkdtemp(dir=self._work))
            path, sha256 = download.download(url, folder, self.stop, confirm, self._online)
        except ConnectionError as error:
            if not self.stop.is_set():
                self.failure = f"{url}: {error}"
                self.stop.set()
            raise
        finally:
            self._room.release()
        del self.wanted[url]
        info = checksums.UrlInfo(tfds.core.utils.Size(path.stat().st_size), sha256, path.name)
        return downloader.DownloadResult(tfds.core.Path(path), info)

    def missing_files(self) -> str:
        return "\n".join(f"  {name}  from {url}" for url, name in self.wanted.copy().items())

    # tfds calls these two for its bars. Each download draws its own.
    tqdm = contextlib.nullcontext

    def increase_tqdm(self, url_info: Any) -> None: ...


class _InlineExecutor(concurrent.futures.Executor):
    """In tfds' pool, extractions wait for writes that queue behind other extractions."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_result(fn(*args, **kwargs))
        return future
