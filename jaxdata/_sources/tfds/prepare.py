"""Runs a tfds builder: once among threads and processes, and leaving no litter."""

import concurrent.futures
import contextlib
import inspect
import pathlib
import re
import shutil
import types
from collections.abc import Callable, Iterator
from typing import Any

import filelock
from tensorflow_datasets.core.download import download_manager, extractor
from tensorflow_datasets.core.utils import file_utils, tqdm_utils

from jaxdata._sources.tfds import borrow, catalogue
from jaxdata._sources.tfds.borrow import replaced
from jaxdata._sources.tfds.downloads import PARTIAL_MARK, Downloads
from jaxdata._sources.tfds.names import Name
from jaxdata._threads import progress


def prepare(draft: Any, name: Name, root: pathlib.Path, manual_dir: pathlib.Path | None) -> None:
    """Prepares the config and version of the builder `draft` in the data directory `root`."""
    folder = root / draft.info.full_name
    if manual_dir and not manual_dir.is_dir():
        raise FileNotFoundError(f"The manual_dir {manual_dir} does not exist. Check its spelling.")
    with _exclusive(root, draft.name), borrow.tfds(draft.name) as tfds:
        if folder.exists() and any(folder.iterdir()):
            return  # Someone else has prepared it meanwhile. If it is damaged, reading says so.
        with contextlib.suppress(FileNotFoundError):
            folder.rmdir()  # tfds takes an empty folder for a prepared one.
        builder = catalogue.construct(
            type(draft), name, root, config=draft.builder_config, version=str(draft.version)
        )
        # tfds names an extraction after its archive alone, so in a shared folder MNIST's files
        # would be served for Fashion-MNIST's, which have the same names.
        extracted = root / "downloads" / "extracted" / f"{PARTIAL_MARK}.{draft.name}"
        unfinished = folder.with_name(f"incomplete.{PARTIAL_MARK}_{folder.name}")
        config = tfds.download.DownloadConfig(
            extract_dir=extracted, manual_dir=manual_dir, try_download_gcs=False
        )
        downloads = Downloads(manual_dir)
        with (
            _explained(builder, downloads, manual_dir or root / "downloads" / "manual"),
            _swept(extracted, unfinished, root / "downloads" / draft.name),
            replaced(file_utils, "_get_incomplete_dir", lambda _: str(unfinished)),
            replaced(extractor, "get_extractor", _serial_extractor),
            _quiet(builder),
            downloads.in_force(),
        ):
            # tfds.load cannot read the other formats.
            builder.download_and_prepare(download_config=config, file_format="tfrecord")


@contextlib.contextmanager
def _exclusive(root: pathlib.Path, dataset: str) -> Iterator[None]:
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
def _swept(
    extracted: pathlib.Path, unfinished: pathlib.Path, cache: pathlib.Path
) -> Iterator[None]:
    """Removes our working folders: first those of a preparation that was killed, then its own."""

    def sweep() -> None:
        for path in [extracted, unfinished, *cache.rglob(f"*.tmp.{PARTIAL_MARK}*")]:
            shutil.rmtree(path, ignore_errors=True)
        file_utils.makedirs_cached.cache_clear()

    sweep()
    try:
        yield
    finally:
        sweep()


@contextlib.contextmanager
def _quiet(builder: Any) -> Iterator[None]:
    with (
        replaced(builder, "_log_download_bytes", lambda: None),
        replaced(builder, "_log_download_done", lambda: None),
        replaced(tqdm_utils, "tqdm_lib", types.SimpleNamespace(tqdm=progress.Bar)),
        # tfds leaves the bars of a failed download here, and would draw them ever after.
        replaced(tqdm_utils._TqdmPbarAsync, "_tqdm_bars", []),
    ):
        yield


class _Inline(concurrent.futures.Executor):
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_result(fn(*args, **kwargs))
        return future


def _serial_extractor() -> Any:
    """In tfds' own pool, extractions wait for writes that queue behind them, and can deadlock."""
    serial = extractor._Extractor()
    serial._executor = _Inline()
    return serial


@contextlib.contextmanager
def _explained(builder: Any, downloads: Downloads, manual_dir: pathlib.Path) -> Iterator[None]:
    """Rewords the failures that a user can mend. A builder's own errors pass as they are."""
    try:
        yield
    except download_manager.NonMatchingChecksumError as error:
        raise ValueError(_wrong_file(builder, str(error), manual_dir)) from None
    except extractor.ExtractError as error:
        if not isinstance(error.__cause__, Exception | None):
            raise error.__cause__ from None  # It wraps Ctrl-C too.
        raise OSError(f"{error}. Check the free space, and that the archive is whole.") from None
    except Exception as error:
        if downloads.failure is not None:
            raise ConnectionError(downloads.explain_failure(builder.name)) from None
        instructions = builder.MANUAL_DOWNLOAD_INSTRUCTIONS
        if instructions and isinstance(error, AssertionError | FileNotFoundError):
            cause = str(error).partition(" Create it")[0].rstrip(".")
            raise FileNotFoundError(
                f"{builder.name} needs files that you fetch yourself and put in manual_dir (now "
                f"{manual_dir}): {cause}.\n{inspect.cleandoc(instructions)}"
            ) from error
        raise


def _wrong_file(builder: Any, report: str, manual_dir: pathlib.Path) -> str:
    found = re.match(r"Artifact (\S+), downloaded to (.+), has wrong checksum", report)
    if found is None:
        return report
    url, path = found[1], pathlib.Path(found[2])
    if path.parent == manual_dir:
        return (
            f"{path} in manual_dir is not the file that {builder.name} needs: its checksum "
            f"differs. Replace it with {url}, byte for byte; do not unpack or recompress it."
        )
    return (
        f"What {url} served is not the file that {builder.name} needs: its checksum differs. "
        "Try again, upgrade tensorflow-datasets, or put the right file in a folder and pass that "
        "as manual_dir."
    )
