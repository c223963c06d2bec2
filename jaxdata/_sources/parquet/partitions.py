"""Which Parquet files a path stands for, and the columns that their folders add."""

import functools
import os
import re
import urllib.parse
from collections.abc import Iterator

import pyarrow as pa

from jaxdata._storage import file_sets, paths

_USUAL = r"\.(parquet|parq|pq)$"
Keys = dict[str, str | None]


def find(path: paths.Paths) -> tuple[list[str], dict[str, list[str | None]], bool]:
    """The files; each one's value for each partition key; and whether they are of Delta tables,
    whose older files lack the columns that were added later."""
    files: list[str] = []
    pairs, delta = [], []
    is_delta, current = functools.cache(_is_delta), functools.cache(_delta_files)
    for typed in paths.items(path):
        before = len(files)
        for name in file_sets.find(typed, _USUAL):
            folder, base, archive = _split(name)
            root = next((f for f in _upwards(folder) if is_delta(f, archive)), None)
            if root is None:
                keys: Keys | None = _hive_keys(name, typed)
            else:
                keys = current(root + archive).get(f"{folder}/{base}")
            if keys is not None:
                files.append(name)
                pairs.append(keys)
                delta.append(root is not None)
        if len(files) == before:
            raise ValueError(
                f"{typed} lies in a Delta table, and holds none of its current rows. "
                "Pass the table's folder."
            )
    shared = [key for key in pairs[0] if all(key in each for each in pairs)]
    return files, {key: [each[key] for each in pairs] for key in shared}, all(delta)


def key_column(values: list[str | None], as_text: bool) -> pa.Array:
    """A key's values. `month=01` is a number, and `zip=02134` is text."""
    whole = all(v is None or re.fullmatch(r"\d\d?|-?[1-9]\d{0,17}", v) for v in values)
    array = pa.array(values, pa.large_string())
    return array.cast(pa.int64()) if whole and not as_text else array


def _hive_keys(name: str, typed: str) -> Keys:
    """Those of the folders below the one that was typed."""
    above = re.split(r"[/\\]", typed if paths.is_url(typed) else os.path.join(os.getcwd(), typed))
    parts = [p.split("=", 1) for p in re.split(r"[/\\]", name)[:-1] if "=" in p and p not in above]
    null = "__HIVE_DEFAULT_PARTITION__"
    return {key: None if value == null else urllib.parse.unquote(value) for key, value in parts}


def _split(name: str) -> tuple[str, str, str]:
    """A name's folder with links followed, its last part, and the archive that it is in."""
    if not paths.is_url(name):
        return os.path.realpath(os.path.dirname(name)), os.path.basename(name), ""
    inner, archive = paths.split_archive(name)
    folder, _, base = inner.rpartition("/")
    return folder, base, archive


def _upwards(folder: str) -> Iterator[str]:
    while folder and not folder.endswith(":"):
        yield folder
        folder = folder.rpartition("/")[0]


def _is_delta(folder: str, archive: str) -> bool:
    if folder.endswith(":/") and not archive:  # This would be the name of a bucket.
        return False
    try:
        return paths.is_folder(f"{folder}/_delta_log{archive}")
    except PermissionError:  # What lies above the data need not be open to its reader.
        return False


def _delta_files(root: str) -> dict[str, Keys]:
    """The current files of a Delta table, whose folder also holds deleted rows."""
    try:
        import deltalake
    except ImportError:
        raise ImportError(
            f"{root} is a Delta table, whose folder also holds deleted rows. To read the current "
            "ones, run: pip install 'jaxdata[delta]'"
        ) from None
    try:
        table = deltalake.DeltaTable(root)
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
    current = {}
    for row, name in enumerate(actions["path"].to_pylist()):
        name = f"{root}/{urllib.parse.unquote(name)}"
        if not (paths.is_url(name) or os.path.isfile(name)):
            raise ValueError(f"The Delta table {root} has lost its file {name}.")
        current[name] = {key: values[row].as_py() for key, values in keys.items()}
    return current
