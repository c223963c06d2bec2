"""Which Parquet files a path stands for, and the columns that their folders add."""

import functools
import json
import os
import pathlib
import re
import tempfile
import urllib.parse
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from jaxdata._sources.formats import indexing
from jaxdata._sources.parquet.file import MOST_AT_ONCE, ParquetFile
from jaxdata._storage import file_sets, paths, urls
from jaxdata._storage.content import Spool
from jaxdata._storage.files import read_all, read_bytes

_USUAL = r"\.(parquet|parq|pq)$"
_LOG, _LAST = "_delta_log", "_last_checkpoint"
# What comes before the name of a bucket, or of a repository.
_NO_FOLDER = re.compile(r".*://|hf://((datasets|spaces|buckets)/)?[^/]+/")
Keys = dict[str, str | None]


class ParquetTable(NamedTuple):
    files: list[ParquetFile]
    keys: dict[str, list[str | None]]
    """Each file's value for each partition key."""

    evolves: bool = False
    """They are of Delta tables, whose older files lack the columns that were added later."""

    def key_column(self, key: str, as_text: bool) -> pa.Array:
        """`month=01` is a number, and `zip=02134` is text."""
        whole = all(v is None or re.fullmatch(r"\d\d?|-?[1-9]\d{0,17}", v) for v in self.keys[key])
        array = pa.array(self.keys[key], pa.large_string())
        return array.cast(pa.int64()) if whole and not as_text else array


def find(path: paths.Paths) -> ParquetTable:
    patterns = paths.looked_up(paths.items(path), patterns=True)
    found = [(typed, name) for typed in patterns for name in file_sets.find(typed, _USUAL)]
    real = functools.cache(lambda at: at if paths.is_url(at) else os.path.realpath(at) + "/")
    folders = [real(_parent(name)) for _, name in found]
    roots, current, kept = _delta_roots(folders), functools.cache(_delta_files), []
    for (typed, name), folder in zip(found, folders, strict=True):
        if (root := roots[folder]) is None:
            kept.append((typed, name, _hive_keys(name, typed)))
        elif (keys := current(root).get(paths.join(folder, paths.base(name)))) is not None:
            kept.append((typed, name, keys))
    if stale := set(patterns) - {typed for typed, _, _ in kept}:
        raise ValueError(
            f"{min(stale)} lies in a Delta table, and holds none of its current rows. "
            "Pass the table's folder."
        )
    (_, names, pairs), spool = zip(*kept, strict=True), Spool()
    shared = [key for key in pairs[0] if all(key in each for each in pairs)]
    values = {key: [each[key] for each in pairs] for key in shared}
    files = [ParquetFile(name, spool=spool) for name in names]
    return ParquetTable(files, values, None not in roots.values())


def _hive_keys(name: str, typed: str) -> Keys:
    """Those of the folders below the one that was typed."""
    above = re.split(r"[/\\]", typed if paths.is_url(typed) else os.path.join(os.getcwd(), typed))
    parts = [p.split("=", 1) for p in re.split(r"[/\\]", name)[:-1] if "=" in p and p not in above]
    null = "__HIVE_DEFAULT_PARTITION__"
    return {key: None if value == null else urllib.parse.unquote(value) for key, value in parts}


def _parent(name: str) -> str:
    """The folder of a file or a folder, with a slash at its end. It is empty at the top."""
    inner, archive = paths.split_archive(name)
    if not paths.is_url(name):
        parent = os.path.dirname(inner.rstrip("/"))
        return os.path.join(parent, "") if inner.rstrip("/") not in ("", parent) else ""
    parent = inner.partition("?")[0] if urls.is_web(name) else inner
    parent = parent.removesuffix("/").rpartition("/")[0] + "/"
    is_folder = "://" in parent and (archive or not _NO_FOLDER.fullmatch(parent))
    return paths.like(name, parent + archive) if is_folder else ""


def _delta_roots(folders: Iterable[str]) -> dict[str, str | None]:
    """The Delta table that each folder lies in, if any."""
    chains = {folder: [folder] for folder in folders}
    for chain in chains.values():
        while parent := _parent(chain[-1]):
            chain.append(parent)
    above = list({folder for chain in chains.values() for folder in chain})
    threads = MOST_AT_ONCE if any(map(paths.is_url, above)) else 1
    is_delta = dict(zip(above, indexing.in_parallel(_is_delta, above, threads), strict=True))
    return {folder: next(filter(is_delta.get, chain), None) for folder, chain in chains.items()}


def _is_delta(folder: str) -> bool:
    try:
        return paths.is_folder(paths.join(folder, _LOG))
    except PermissionError:  # What lies above the data need not be open to its reader.
        return False


def _local_log(root: str, copy: str) -> str:
    """A folder with the table's log. deltalake would open a URL with credentials of its own."""
    if not paths.is_url(root):
        return root
    log = {paths.base(n): n for n, inner in paths.children(paths.join(root, _LOG)) if not inner}
    last = json.loads(read_bytes(log[_LAST]))["version"] if _LAST in log else 0
    needed = [name for base, name in log.items() if base >= f"{last:020}"]
    os.mkdir(os.path.join(copy, _LOG))
    for name, content in zip(needed, read_all(needed), strict=True):
        pathlib.Path(copy, _LOG, paths.base(name)).write_bytes(content)
    return copy


def _delta_files(root: str) -> dict[str, Keys]:
    """The current files of a Delta table, whose folder also holds deleted rows."""
    try:
        import deltalake
    except ImportError:
        raise ImportError(
            f"{root} is a Delta table, whose folder also holds deleted rows. To read the current "
            "ones, run: pip install 'jaxdata[delta]'"
        ) from None
    with tempfile.TemporaryDirectory() as copy:
        folder = _local_log(root, copy)
        try:
            table = deltalake.DeltaTable(folder)
            features = table.protocol().reader_features or ()
            marked = "deletionVectors" in features and len(pa.table(table.deletion_vectors()))
            actions = pa.table({} if marked else table.get_add_actions(flatten=True))
        except Exception as error:
            raise ValueError(f"{root} is a Delta table that cannot be read: {error}") from error
    renamed = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
    if marked or renamed:
        what = "deletion vectors" if marked else "column mapping"
        raise ValueError(
            f"{root} is a Delta table with {what}, so its files alone do not give its rows. "
            "Export it as plain Parquet."
        )
    keys = {k: actions[f"partition.{k}"].cast("string") for k in table.metadata().partition_columns}
    names = [paths.join(root, urllib.parse.unquote(name)) for name in actions["path"].to_pylist()]
    for name in paths.looked_up(names):
        if not (urls.of(name).found if paths.is_url(name) else os.path.isfile(name)):
            raise ValueError(f"The Delta table {root} has lost its file {name}.")
    return {
        name: {key: values[row].as_py() for key, values in keys.items()}
        for row, name in enumerate(names)
    }
