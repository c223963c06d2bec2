"""The small files that describe a prepared dataset."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxdata._elements.trees import Tree
from jaxdata._sources.tfds import features
from jaxdata._sources.tfds.data_path import DataPath
from jaxdata._storage import faults

INFO_FILE = "dataset_info.json"
FEATURES_FILE = "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class SplitFiles(NamedTuple):
    lengths: tuple[int, ...]
    """The number of examples in each file."""

    files: tuple[str, ...]
    num_bytes: int


class FolderInfo(NamedTuple):
    file_format: str
    splits: dict[str, SplitFiles]
    supervised_keys: Tree | None
    """Tuples and dicts of the names of features."""


def remedy(folder: DataPath) -> str:
    if folder.is_remote:
        return "Restore it from a copy."
    return f"Restore it from a copy, or delete {folder} to have the dataset prepared again."


@contextlib.contextmanager
def _reading(folder: DataPath, name: str) -> Iterator[bytes]:
    """Blames the file for whatever its contents make go wrong."""
    try:
        content = (folder / name).read()
    except faults.ABSENT:
        raise FileNotFoundError(f"{folder / name} is missing. {remedy(folder)}") from None
    try:
        yield content
    except features.UnknownFeatureError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{folder / name} is damaged: {cause}. {remedy(folder)}") from None


def _object(text: bytes) -> dict[str, Any]:
    if not isinstance(content := json.loads(text), dict):
        raise ValueError("it is not a JSON object")
    return content


def read_info(folder: DataPath) -> FolderInfo:
    with _reading(folder, INFO_FILE) as text:
        content = _object(text)
        file_format = content.get("fileFormat") or "tfrecord"
        splits = {
            entry["name"]: _split(entry, content["name"], file_format)
            for entry in content["splits"]
        }
        if not any(split.lengths for split in splits.values()):
            raise ValueError("it lists no shards")
        keys = content.get("supervisedKeys")
        return FolderInfo(file_format, splits, _supervised_keys(keys) if keys else None)


def _split(entry: dict[str, Any], dataset: str, file_format: str) -> SplitFiles:
    listed = entry.get("shardLengths", [])
    if not isinstance(listed, list) or not all(str(length).isdigit() for length in listed):
        raise ValueError(f"the shardLengths of {entry['name']!r} are not a list of counts")
    template = entry.get("filepathTemplate") or _TEMPLATE
    total = f"{len(listed):05}"
    numbers = [f"{index:0{len(total)}}" for index in range(len(listed))]
    files = tuple(
        template.format(
            DATASET=dataset,
            SPLIT=entry["name"],
            FILEFORMAT=file_format,
            SHARD_INDEX=number,
            NUM_SHARDS=total,
            SHARD_X_OF_Y=f"{number}-of-{total}",
        )
        for number in numbers
    )
    return SplitFiles(tuple(map(int, listed)), files, int(entry.get("numBytes", 0)))


def _supervised_keys(nest: dict[str, Any]) -> Tree:
    if "input" in nest:
        return nest["input"], nest["output"]
    if "tuple" in nest:
        return tuple(map(_supervised_keys, nest["tuple"]["items"]))
    if "dict" in nest:
        return {name: _supervised_keys(item) for name, item in nest["dict"]["dict"].items()}
    return nest["featureKey"]


def read_features(folder: DataPath) -> Tree:
    with _reading(folder, FEATURES_FILE) as text:
        leaves = features.parse(_object(text))
        if not leaves:
            raise ValueError("it lists no features")
        return leaves


def labels_file(leaf: features.Leaf) -> str:
    return "-".join(name.replace("/", ".") for name in leaf.path) + ".labels.txt"


def read_class_names(folder: DataPath, leaf: features.Leaf) -> tuple[str, ...] | None:
    """The names that were saved for a label, if any were."""
    with contextlib.suppress(FileNotFoundError), _reading(folder, labels_file(leaf)) as text:
        lines = re.split(r"[\r\n]", text.decode("utf-8-sig"))
        names = tuple(name for line in lines if (name := line.strip()))
        if len(names) != leaf.num_classes:
            raise ValueError(f"it names {len(names)} classes, but there are {leaf.num_classes}")
        return names
    return None


def read_default_config(dataset: DataPath) -> str | None:
    with (
        contextlib.suppress(FileNotFoundError),
        _reading(dataset / ".config", "metadata.json") as text,
    ):
        return str(_object(text)["default_config_name"])
    return None
