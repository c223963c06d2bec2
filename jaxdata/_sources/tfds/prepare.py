"""Runs a tfds builder: once among threads and processes, and leaving no litter."""

import concurrent.futures
import contextlib
import functools
import inspect
import pathlib
import platform
import shutil
import tempfile
import threading
import types
import zlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import filelock
import promise
import tensorflow_datasets as tfds
import tree
from tensorflow_datasets.core.download import checksums, download_manager, downloader, extractor
from tensorflow_datasets.core.utils import file_utils

from jaxdata._sources import download
from jaxdata._sources.tfds import catalogue
from jaxdata._sources.tfds.prepared import INFO_FILE
from jaxdata._threads import progress

# In the name of all unfinished work, to tell ours from that of a running tfds, and from that of
# other hosts, which a mount with no shared locks lets in.
_MARK = f"jaxdata{zlib.crc32(platform.node().encode()):08x}"
_MOST_AT_ONCE = 16
_DRIVE = "https://drive.google.com/"


def prepare(described: Any, root: pathlib.Path, manual_dir: pathlib.Path | None) -> None:
    """Prepares the config and version of the builder `described` in the data directory `root`."""
    dataset, folder = described.name, root / described.info.full_name
    if manual_dir and not manual_dir.is_dir():
        raise FileNotFoundError(f"The manual_dir {manual_dir} does not exist. Check its spelling.")
    # tfds names an extraction after its archive alone, so in a shared folder MNIST's files would
    # be served for Fashion-MNIST's, which have the same names.
    work = root / "downloads" / f"{_MARK}.{dataset}"
    unfinished = folder.with_name(f"incomplete.{_MARK}_{folder.name}")

    def clear() -> None:
        for each in (work, unfinished):
            shutil.rmtree(each, ignore_errors=True)
        file_utils.makedirs_cached.cache_clear()

    with contextlib.ExitStack() as undo:
        undo.callback(_locked(root, dataset).release)
        undo.callback(clear)
        clear()  # A preparation may have been killed.
        if folder.exists() and any(folder.iterdir()):
            return  # Someone else has prepared it meanwhile. If it is damaged, reading says so.
        with contextlib.suppress(FileNotFoundError):
            folder.rmdir()  # tfds takes an empty folder for a prepared one.
        config, version = described.builder_config, str(described.version)
        builder = catalogue.new_builder(type(described), config, version, str(root))
        with catalogue.patched(dataset):
            manager = _Manager(builder, manual_dir or root / "downloads" / "manual", work)
        undo.callback(manager.stop.set)
        builder._make_download_manager = lambda **_: manager  # No argument takes one.
        # tfds draws the folder's name from the user's `random`. A seeded program would give other
        # results on its first run, and hosts that share a seed would write into one folder.
        named = mock.patch.object(file_utils, "_get_incomplete_dir", return_value=str(unfinished))
        try:
            with catalogue.patched(dataset), named:
                config = tfds.download.DownloadConfig(try_download_gcs=False)
                # `tfds.load` cannot read the other formats.
                builder.download_and_prepare(download_config=config, file_format="tfrecord")
        except Exception as error:
            if not (folder / INFO_FILE).exists():  # A host without the lock may have been first.
                _explain(error, builder, manager)
                raise


def _locked(root: pathlib.Path, dataset: str) -> Any:
    """The dataset's lock, which the system releases if this process dies."""
    lock = filelock.FileLock(root / "downloads" / f"{dataset}.lock")
    try:
        (root / "downloads").mkdir(parents=True, exist_ok=True)
        waiting = f"Waiting for another process to prepare {dataset}"
        with progress.Bar(desc=waiting, bar_format="{desc}: {elapsed}") as bar:
            while not lock.is_locked:
                with contextlib.suppress(filelock.Timeout):
                    lock.acquire(timeout=1)
                bar.update()
    except OSError as error:
        raise type(error)(
            f"Cannot prepare {dataset} in {root}: {error}. Pass a data_dir that you can write to."
        ) from None
    return lock


def _explain(error: Exception, builder: Any, manager: "_Manager") -> None:
    """Raises, in other words, the failures that a user can mend."""
    manual_dir = f"manual_dir (now {manager._manual_dir})"
    if isinstance(error, download_manager.NonMatchingChecksumError):
        raise ValueError(
            f"{str(error).splitlines()[0].rstrip(':')}. It is not the file that {builder.name} "
            "needs. Try again, upgrade tensorflow-datasets, or put the right file in "
            f"{manual_dir}, byte for byte: do not unpack or recompress it."
        ) from None
    if isinstance(error, extractor.ExtractError):
        if isinstance(error.__cause__, KeyboardInterrupt | SystemExit):  # It wraps these too.
            raise error.__cause__ from None
        raise OSError(f"{error}. Check the free space, and that the archive is whole.") from None
    if manager.failure:
        files = "".join(f"\n  {name}  from {url}" for url, name in manager.wanted.copy().items())
        raise ConnectionError(
            f"Cannot download {builder.name} from {manager.failure}. Check the network, or put "
            f"these files in a folder and pass it as {manual_dir}:{files}"
        ) from None
    instructions = builder.MANUAL_DOWNLOAD_INSTRUCTIONS
    if instructions and isinstance(error, AssertionError | FileNotFoundError):
        raise FileNotFoundError(
            f"{builder.name} needs files that you fetch yourself and put in {manual_dir}: "
            f"{str(error).partition(' Create it')[0].rstrip('.')}.\n"
            + inspect.cleandoc(instructions)
        ) from error


class _Manager(tfds.download.DownloadManager):
    """A builder's `dl_manager`, with tfds' cache and checksums. Unfinished files go to `work`.

    tfds' own waits for ever on a silent server, cannot say which files it lacks, and deadlocks
    when it extracts many archives at once. Here the first failure stops the other downloads.
    """

    _downloader: Any = None
    _extractor: Any = None

    def __init__(self, builder: Any, manual_dir: pathlib.Path, work: pathlib.Path) -> None:
        super().__init__(
            download_dir=builder.data_dir_root / "downloads",
            extract_dir=work,
            manual_dir=manual_dir,
            manual_dir_instructions=builder.MANUAL_DOWNLOAD_INSTRUCTIONS,
            url_infos=builder.url_infos,
            dataset_name=builder.name,
        )
        self._inherited, self._work = list(vars(self)), work
        self.wanted: dict[str, str] = {}  # From each unfinished URL to its file's name.
        self._claimed: dict[str, str] = {}  # The URL that each file in `manual_dir` stands for.
        self.failure, self.stop, self._online = "", threading.Event(), threading.Event()
        self._room = threading.Semaphore(builder.MAX_SIMULTANEOUS_DOWNLOADS or _MOST_AT_ONCE)
        self._downloader = types.SimpleNamespace(  # Each download draws a bar of its own.
            download=self._start, tqdm=contextlib.nullcontext, increase_tqdm=lambda _: None
        )
        self._extractor = extractor._Extractor()
        self._extractor._executor = types.SimpleNamespace(submit=_run_now)

    def __reduce__(self) -> Any:
        """Beam's workers get tfds' own class, since threads cannot be sent."""
        state: Any = self.__getstate__()
        theirs = {name: state[name] for name in self._inherited}
        return object.__new__, (tfds.download.DownloadManager,), theirs

    def download_and_extract(self, url_or_urls: Any) -> Any:
        """Downloads first, so that extraction runs on this thread, where Ctrl-C stops it."""
        resources = tree.map_structure(
            lambda url: tfds.download.Resource(url=url) if isinstance(url, str) else url,
            url_or_urls,
        )
        self.download(resources)
        return super().download_and_extract(resources)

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
        self.wanted[url] = name
        return super()._download(resource)

    def _start(self, url: str, folder: pathlib.Path, verify: bool) -> Any:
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


def _run_now(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
    """In tfds' pool, extractions wait for writes that queue behind other extractions."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_result(fn(*args, **kwargs))
    return future
