"""A folder that tfds prepared: the small files that describe it, and its shards as sources."""

import contextlib
import functools
import json
import os
import pathlib
import re
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from google.protobuf import json_format

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.damage import parse_or_locate
from jaxdata._adapters.in_memory import InMemory
from jaxdata._adapters.stream import FileStream
from jaxdata._adapters.transformed import Transformed
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import splits
from jaxdata._sources.formats.array_record import ArrayRecordFile
from jaxdata._sources.formats.file_stream import RecordStream
from jaxdata._sources.formats.shards import FileRange, Shards
from jaxdata._sources.formats.tfrecord import TFRecordFile
from jaxdata._sources.splits import Part
from jaxdata._sources.store import Store
from jaxdata._sources.tfds import catalogue, decoding, features
from jaxdata._sources.tfds.features import Leaf
from jaxdata._storage import faults, paths, urls
from jaxdata._storage.content import Spool
from jaxdata._storage.files import read_bytes, size_of
from jaxdata._threads.memo import cached_property

INFO_FILE, FEATURES_FILE = "dataset_info.json", "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class DataPath(NamedTuple):
    """A file or folder of a data directory, which may be local or remote."""

    path: str

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str | None) -> "DataPath":
        return DataPath(paths.join(self.path, name)) if name else self

    @property
    def name(self) -> str:
        return paths.base(self.path)

    @property
    def is_remote(self) -> bool:
        return paths.is_url(self.path)

    @property
    def remedy(self) -> str:
        again = "" if self.is_remote else f", or delete {self} to have the dataset prepared again"
        return f"Restore it from a copy{again}."

    def is_file(self) -> bool:
        if not self.is_remote:
            return os.path.isfile(self.path)
        found = urls.of(paths.looked_up([self.path])[0]).found
        return bool(found and not found.is_folder)

    def children(self) -> list["DataPath"]:
        """None for what is no folder, or for a web server that shows no listing."""
        silent = (PermissionError,) if urls.is_web(self.path) else ()
        try:
            return [DataPath(name) for name, _ in paths.children(self.path)]
        except (*faults.ABSENT, *silent):
            return []

    def parsed(self, name: str, parse: Callable[[Any], Any], optional: bool = False) -> Any:
        """Of a file's JSON or bytes. It is blamed for whatever they make go wrong."""
        try:
            content = read_bytes((self / name).path)
        except faults.ABSENT:
            if optional:
                return None
            raise FileNotFoundError(f"{self / name} is missing. {self.remedy}") from None
        try:
            return parse(json.loads(content) if name.endswith(".json") else content)
        except faults.Refused:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{self / name} is damaged: {cause}. {self.remedy}") from None


class PreparedStore(Store):
    """One version of a dataset. Its metadata has the shards' lengths, so none is opened for that.

    `declared` is the `DatasetInfo` of its builder's code, where that is known. It stands in for
    the files that old releases of tfds did not write.
    """

    def __init__(self, name: str, folder: DataPath, declared: Any = None) -> None:
        self.name, self._folder, self._declared = name, folder, declared
        self.identity = str(folder) if folder.is_remote else pathlib.Path(folder.path).resolve()
        self._opened, self._spool = dict[str, Any](), Spool()  # Splits share indexes.
        folder.parsed(INFO_FILE, self._take_in)
        if self._format not in ("tfrecord", "array_record", "parquet"):
            raise ValueError(
                f"{folder} holds {self._format!r} files, and jaxdata reads only tfrecord, "
                "array_record and parquet. Pass another data_dir to prepare it again."
            )
        described = folder.parsed(FEATURES_FILE, _leaves, optional=declared is not None)
        self._leaves = described or catalogue.declared_features(declared)

    def _take_in(self, info: dict[str, Any]) -> None:
        self._format = info.get("fileFormat") or "tfrecord"
        entries = {entry["name"]: entry for entry in info["splits"]}
        self.splits = {name: _shard_lengths(entry) for name, entry in entries.items()}
        if not any(self.splits.values()):
            raise ValueError("it lists no shards")
        self._shards = {n: _shard_names(e, info["name"], self._format) for n, e in entries.items()}
        self._sizes = {name: int(entry.get("numBytes", 0)) for name, entry in entries.items()}
        self._keys = _supervised_keys(keys) if (keys := info.get("supervisedKeys")) else None

    def select(self, spec: Any) -> list[Part]:
        parts = super().select(spec)
        self._joined(parts)  # A missing shard is an error now.
        return parts

    def source(self, name: str, parts: list[Part], supervised: bool, decode: bool) -> BuiltinSource:
        leaves = features.chosen(self.name, self._leaves, self._keys, supervised)
        source: BuiltinSource = _PreparedRecords(self, parts, leaves, decode)
        source.name, source.spans = name, self.spans(parts)
        source.class_names = features.class_names(self._leaves, self._keys, self._names)
        if decode and decoding.has_images(leaves):
            source = _Decoded(source, decoding.DecodeImageFeatures(leaves))
        return InMemory(source, sum(map(self._stored_bytes, parts)), features.is_nested(leaves))

    def info(self) -> Any:
        folder, local = self._folder, self._folder.path
        with catalogue.patched(self.name) as tfds, contextlib.ExitStack() as undo:
            if folder.is_remote:  # tfds would open a URL with other credentials, if at all.
                local = undo.enter_context(tempfile.TemporaryDirectory())
                labels = [_labels_file(x) for x in jax.tree.leaves(self._leaves) if x.num_classes]
                for name in (INFO_FILE, FEATURES_FILE, "metadata.json", *labels):
                    with contextlib.suppress(FileNotFoundError):
                        pathlib.Path(local, name).write_bytes(read_bytes((folder / name).path))
            try:
                info = self._declared or tfds.builder_from_directory(local).info
                if self._declared:
                    info.read_from_directory(local)
            except (ValueError, AssertionError, json_format.ParseError) as error:
                raise ValueError(
                    f"with_info=True has tfds read the metadata in {folder}, and it cannot: "
                    f"{error} {folder.remedy}"
                ) from error
            with contextlib.suppress(KeyError):  # tfds has no paths for some kinds of URL.
                info.update_data_dir(str(folder))
            return info

    def _names(self, label: Leaf) -> tuple[str, ...] | None:
        def names(text: bytes) -> tuple[str, ...]:
            lines = re.split(r"[\r\n]", text.decode("utf-8-sig"))
            if len(found := tuple(filter(None, map(str.strip, lines)))) != label.num_classes:
                raise ValueError(f"it names {len(found)} classes, not {label.num_classes}")
            return found

        saved = self._folder.parsed(_labels_file(label), names, optional=True)
        return saved or catalogue.declared_names(self._declared, label)

    def _joined(self, parts: Sequence[Part]) -> Any:
        """`Shards`, or what stands for them in Parquet."""
        opener: Any = TFRecordFile if self._format == "tfrecord" else ArrayRecordFile
        join: Any = Shards
        if self._format == "parquet":
            from jaxdata._sources.parquet import file, rows  # pyarrow is slow to import.

            opener, kind = file.ParquetFile, rows.ParquetRecords
            join = functools.partial(kind, self.name, decode=kind.decode)
        runs = [
            ((self._folder / self._shards[part.split][number]).path, rest)
            for part in parts
            for number, *rest in splits.shards(part, self.splits)
        ]
        for name in paths.looked_up([name for name, _ in runs if name not in self._opened]):
            if not (urls.of(name).found if self._folder.is_remote else os.path.isfile(name)):
                raise FileNotFoundError(f"The shard {name} is missing. {self._folder.remedy}")
            self._opened[name] = opener(name, spool=self._spool)
        return join([FileRange(self._opened[name], *rest) for name, rest in runs])

    def _stored_bytes(self, part: Part) -> int:
        files = (self._folder / name for name in self._shards[part.split])
        size = self._sizes[part.split] or sum(size_of(f.path) for f in files if f.is_file())
        return size * part.size // sum(self.splits[part.split])


def _shard_lengths(split: dict[str, Any]) -> tuple[int, ...]:
    listed = split.get("shardLengths", [])
    if not isinstance(listed, list) or not all(str(length).isdigit() for length in listed):
        raise ValueError(f"the shardLengths of {split['name']!r} are not a list of counts")
    return tuple(map(int, listed))


def _shard_names(split: dict[str, Any], dataset: str, file_format: str) -> list[str]:
    template, count = split.get("filepathTemplate") or _TEMPLATE, len(split.get("shardLengths", []))
    total = f"{count:05}"
    parts = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": file_format}
    return [
        template.format(**parts, SHARD_INDEX=at, NUM_SHARDS=total, SHARD_X_OF_Y=f"{at}-of-{total}")
        for at in (f"{index:0{len(total)}}" for index in range(count))
    ]


def _supervised_keys(nest: dict[str, Any]) -> Tree:
    """Tuples and dicts of the names of features."""
    if "input" in nest:
        return nest["input"], nest["output"]
    if "tuple" in nest:
        return tuple(map(_supervised_keys, nest["tuple"]["items"]))
    if "dict" in nest:
        return {name: _supervised_keys(item) for name, item in nest["dict"]["dict"].items()}
    return nest["featureKey"]


def _leaves(content: dict[str, Any]) -> Tree:
    if not (leaves := features.parse(content)):
        raise ValueError("it lists no features")
    return leaves


def _labels_file(leaf: Leaf) -> str:
    return "-".join(name.replace("/", ".") for name in leaf.path) + ".labels.txt"


class _PreparedRecords(features.LeafSource):
    def __init__(self, store: PreparedStore, parts: list[Part], leaves: Tree, decode: bool) -> None:
        self.leaves, self._remedy, self._missing = leaves, store._folder.remedy, ""
        self._length = sum(part.size for part in parts)
        # Caches of version 1 know it by all that `load` gives, even if they hold one field.
        self._delivered = repr(jax.tree.map(Leaf.spec, leaves) if decode else self.spec())
        try:
            self._shards = store._joined(parts)
        except FileNotFoundError as error:
            self._missing = str(error)

    @cached_property
    def _shards(self) -> Any:
        """If one is missing, only a read fails, so that loading every split spares the others."""
        raise FileNotFoundError(self._missing)

    def __len__(self) -> int:
        return self._length

    def locate(self, index: int) -> str:
        file, inner = self._shards.find(index)  # Its offset would need the file to be read.
        return f"record {inner} of {file.path}"

    def fingerprint(self) -> Any:
        return self._shards.fingerprint(), self._delivered

    def read(self, indices: np.ndarray) -> Columns:
        try:
            records = self._shards.read(indices)
        except FileNotFoundError as error:
            if (name := error.filename) is None:
                raise
            raise FileNotFoundError(f"The shard {name} is missing. {self._remedy}") from None
        except faults.Changed:
            raise
        except ValueError as error:
            raise ValueError(f"{error} {self._remedy}") from None
        parse = functools.partial(decoding.parse, self.leaves)
        return parse_or_locate(parse, records, lambda row: self.locate(int(indices[row])))

    def record_files(self) -> list[Any]:
        """Those that are read through an index."""
        indexed = not self._missing and isinstance(self._shards, Shards)
        return self._shards.record_files() if indexed else []

    def by_file(self) -> Sequence[FileStream] | None:
        if self._missing:
            return None
        parse, spec = functools.partial(decoding.parse, self.leaves), self.spec()
        options = "load", repr(self.leaves)
        if not isinstance(self._shards, Shards):
            return self._shards.streams(parse, spec, options)
        return [RecordStream(run.file, parse, spec, options, *run[1:]) for run in self._shards.runs]


class _Decoded(Transformed):
    def sample(self, indices: np.ndarray) -> Columns:
        """Pixels, since two machines that prepare one dataset may compress them differently."""
        return self.read(indices)

    def fingerprint(self) -> Any:
        return self.inner.fingerprint()
