"""Runs a tfds builder: once among threads and processes, and leaving no litter."""

import contextlib
import inspect
import pathlib
import platform
import shutil
import zlib
from collections.abc import Iterator
from typing import Any

import filelock
from tensorflow_datasets.core.download import download_manager, extractor
from tensorflow_datasets.core.utils import file_utils

from jaxdata._sources.tfds import catalogue, metadata, tfds_import
from jaxdata._sources.tfds.download_manager import DownloadManager
from jaxdata._threads import progress

# In the name of all unfinished work, to tell ours from that of a running tfds, and from that of
# other hosts, which a mount with no shared locks lets in.
_MARK = f"jaxdata{zlib.crc32(platform.node().encode()):08x}"


def prepare(described: Any, root: pathlib.Path, manual_dir: pathlib.Path | None) -> None:
    """Prepares the config and version of the builder `described` in the data directory `root`."""
    dataset, folder = described.name, root / described.info.full_name
    if manual_dir and not manual_dir.is_dir():
        raise FileNotFoundError(f"The manual_dir {manual_dir} does not exist. Check its spelling.")
    manual_dir = manual_dir or root / "downloads" / "manual"
    # tfds names an extraction after its archive alone, so in a shared folder MNIST's files would
    # be served for Fashion-MNIST's, which have the same names.
    work = root / "downloads" / f"{_MARK}.{dataset}"
    unfinished = folder.with_name(f"incomplete.{_MARK}_{folder.name}")
    with _locked(root, dataset), _cleared(work, unfinished):
        if folder.exists() and any(folder.iterdir()):
            return  # Someone else has prepared it meanwhile. If it is damaged, reading says so.
        with contextlib.suppress(FileNotFoundError):
            folder.rmdir()  # tfds takes an empty folder for a prepared one.
        config, version = described.builder_config, str(described.version)
        builder = catalogue.new_builder(type(described), config, version, root)
        with tfds_import.patched(dataset):
            manager = DownloadManager(builder, manual_dir, work)
        try:
            tfds_import.download_and_prepare(builder, manager, unfinished)
        except Exception as error:
            if (folder / metadata.INFO_FILE).exists():
                return  # A host that does not share the lock has finished first.
            _explain(error, builder, manager, manual_dir)
            raise
        finally:
            manager.downloader.stop.set()


@contextlib.contextmanager
def _locked(root: pathlib.Path, dataset: str) -> Iterator[None]:
    """Holds the dataset's lock, which the system releases if this process dies."""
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
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _cleared(*folders: pathlib.Path) -> Iterator[None]:
    """Removes working folders: first those of a preparation that was killed, then its own."""

    def clear() -> None:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        file_utils.makedirs_cached.cache_clear()

    clear()
    try:
        yield
    finally:
        clear()


def _explain(
    error: Exception, builder: Any, manager: DownloadManager, manual_dir: pathlib.Path
) -> None:
    """Raises, in other words, the failures that a user can mend."""
    if isinstance(error, download_manager.NonMatchingChecksumError):
        raise ValueError(
            f"{str(error).splitlines()[0].rstrip(':')}. It is not the file that {builder.name} "
            f"needs. Try again, upgrade tensorflow-datasets, or put the right file in manual_dir "
            f"(now {manual_dir}), byte for byte: do not unpack or recompress it."
        ) from None
    if isinstance(error, extractor.ExtractError):
        if isinstance(error.__cause__, KeyboardInterrupt | SystemExit):  # It wraps these too.
            raise error.__cause__ from None
        raise OSError(f"{error}. Check the free space, and that the archive is whole.") from None
    if manager.downloader.failure:
        raise ConnectionError(
            f"Cannot download {builder.name} from {manager.downloader.failure}. Check the network, "
            f"or put these files in a folder and pass it as manual_dir (now {manual_dir}):\n"
            + manager.downloader.missing_files()
        ) from None
    instructions = builder.MANUAL_DOWNLOAD_INSTRUCTIONS
    if instructions and isinstance(error, AssertionError | FileNotFoundError):
        cause = str(error).partition(" Create it")[0].rstrip(".")
        raise FileNotFoundError(
            f"{builder.name} needs files that you fetch yourself and put in manual_dir (now "
            f"{manual_dir}): {cause}.\n{inspect.cleandoc(instructions)}"
        ) from error
