"""The small files that describe a prepared dataset."""

import contextlib
import json
import pathlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxdata._elements.trees import Tree
from jaxdata._sources.tfds import features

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


def remedy(folder: pathlib.Path) -> str:
    return f"Restore it from a copy, or delete {folder} to have the dataset prepared again."


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[None]:
    """Blames the file for whatever its contents make go wrong."""
    try:
        yield
    except features.UnknownFeatureError:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} is missing. {remedy(path.parent)}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged: {cause}. {remedy(path.parent)}") from None


def _read_json(path: pathlib.Path) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    return content


def read_info(folder: pathlib.Path) -> FolderInfo:
    path = folder / INFO_FILE
    with _reading(path):
        content = _read_json(path)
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


def read_features(folder: pathlib.Path) -> Tree:
    path = folder / FEATURES_FILE
    with _reading(path):
        leaves = features.parse(_read_json(path))
        if not leaves:
            raise ValueError("it lists no features")
        return leaves


def read_class_names(folder: pathlib.Path, leaf: features.Leaf) -> tuple[str, ...] | None:
    """The names that were saved for a label, if any were."""
    path = folder / ("-".join(name.replace("/", ".") for name in leaf.path) + ".labels.txt")
    if not path.exists():
        return None
    with _reading(path):
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        names = tuple(name for line in lines if (name := line.strip()))
        if len(names) != leaf.num_classes:
            raise ValueError(f"it names {len(names)} classes, but there are {leaf.num_classes}")
        return names


def read_default_config(dataset_folder: pathlib.Path) -> str | None:
    path = dataset_folder / ".config" / "metadata.json"
    if not path.exists():
        return None
    with _reading(path):
        return str(_read_json(path)["default_config_name"])
