"""A folder that tfds prepared, as sources."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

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
from jaxdata._sources import messages, splits
from jaxdata._sources.formats.array_record import ArrayRecordFile
from jaxdata._sources.formats.file_stream import RecordStream
from jaxdata._sources.formats.shards import FileRange, Shards
from jaxdata._sources.formats.tfrecord import TFRecordFile
from jaxdata._sources.splits import Part
from jaxdata._sources.store import Store
from jaxdata._sources.tfds import catalogue, decoding, features, metadata, tfds_import
from jaxdata._sources.tfds.data_path import DataPath
from jaxdata._sources.tfds.features import Leaf
from jaxdata._storage import faults, paths, urls
from jaxdata._storage.content import Spool
from jaxdata._storage.files import size_of

_FORMATS = ("tfrecord", "array_record", "parquet")


class PreparedStore(Store):
    """One version of a dataset. Its metadata has the shards' lengths, so none is opened for that.

    `declared` is the `DatasetInfo` of its builder's code, where that is known. It stands in for
    the files that old releases of tfds did not write.
    """

    def __init__(self, name: str, folder: DataPath, declared: Any = None) -> None:
        self.name, self._folder, self._declared = name, folder, declared
        self._info = metadata.read_info(folder)
        self.identity = str(folder) if folder.is_remote else pathlib.Path(folder.path).resolve()
        self.splits = {name: split.lengths for name, split in self._info.splits.items()}
        if self._info.file_format not in _FORMATS:
            raise ValueError(
                f"{folder} holds {self._info.file_format!r} files, and jaxdata reads only "
                f"{messages.listing(_FORMATS)}. Pass another data_dir to prepare it again."
            )
        self._opener, self._join = _container(self._info.file_format)
        self._files: dict[str, Any] = {}  # Splits share indexes.
        self._spool = Spool()
        if declared is None or (folder / metadata.FEATURES_FILE).is_file():
            self._leaves = metadata.read_features(folder)
        else:
            self._leaves = catalogue.declared_features(declared)

    def select(self, spec: Any) -> list[Part]:
        parts = super().select(spec)
        self._runs(parts)  # A missing shard is an error now.
        return parts

    def source(
        self, name: str, parts: Sequence[Part], supervised: bool, decode: bool
    ) -> BuiltinSource:
        keys = self._info.supervised_keys
        leaves = features.supervised(self.name, self._leaves, keys) if supervised else self._leaves
        try:
            shards = self._join(name, self._runs(parts))
        except FileNotFoundError as error:
            size = sum(part.size for part in parts)
            shards = Shards(
                [FileRange(_MissingShard(str(self._folder), str(error)), 0, size, size)]
            )
        records = _PreparedRecords(shards, leaves, decode, self._folder)
        records.name, records.spans = name, self.spans(parts)
        records.class_names = features.class_names(self._leaves, keys, self._names)
        source: BuiltinSource = records
        if decode and any(leaf.encoding == "image" for leaf in jax.tree.leaves(leaves)):
            source = _Decoded(records, decoding.DecodeImageFeatures(leaves))
        return InMemory(source, sum(map(self._stored_bytes, parts)), features.is_nested(leaves))

    def info(self) -> Any:
        with tfds_import.patched(self.name) as tfds, self._local_metadata() as folder:
            try:
                info = self._declared or tfds.builder_from_directory(folder).info
                if self._declared:
                    info.read_from_directory(folder)
            except (ValueError, AssertionError, json_format.ParseError) as error:
                raise ValueError(
                    f"with_info=True has tfds read the metadata in {self._folder}, and it cannot: "
                    f"{error} {metadata.remedy(self._folder)}"
                ) from error
            with contextlib.suppress(KeyError):  # tfds has no paths for some kinds of URL.
                info.update_data_dir(str(self._folder))
            return info

    @contextlib.contextmanager
    def _local_metadata(self) -> Iterator[str]:
        """tfds would open a URL with other credentials, if at all."""
        if not self._folder.is_remote:
            yield self._folder.path
            return
        labels = [metadata.labels_file(x) for x in jax.tree.leaves(self._leaves) if x.num_classes]
        with tempfile.TemporaryDirectory() as copy:
            for name in (metadata.INFO_FILE, metadata.FEATURES_FILE, "metadata.json", *labels):
                with contextlib.suppress(FileNotFoundError):
                    pathlib.Path(copy, name).write_bytes((self._folder / name).read())
            yield copy

    def _names(self, label: Leaf) -> tuple[str, ...] | None:
        saved = metadata.read_class_names(self._folder, label)
        return saved or catalogue.declared_names(self._declared, label)

    def _runs(self, parts: Sequence[Part]) -> list[FileRange]:
        runs: list[Any] = [
            ((self._folder / self._info.splits[part.split].files[number]).path, *rest)
            for part in parts
            for number, *rest in splits.shards(part, self.splits)
        ]
        for name in paths.looked_up([name for name, *_ in runs if name not in self._files]):
            if not (urls.of(name).found if self._folder.is_remote else os.path.isfile(name)):
                raise _missing(name, self._folder)
            self._files[name] = self._opener(name, spool=self._spool)
        return [FileRange(self._files[name], *rest) for name, *rest in runs]

    def _stored_bytes(self, part: Part) -> int:
        split = self._info.splits[part.split]
        files = (self._folder / file for file in split.files)
        size = split.num_bytes or sum(size_of(file.path) for file in files if file.is_file())
        return size * part.size // sum(split.lengths)


def _container(file_format: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """What opens one shard, and what joins runs of them under a name."""
    if file_format != "parquet":
        opener = TFRecordFile if file_format == "tfrecord" else ArrayRecordFile
        return opener, lambda _, runs: Shards(runs)
    from jaxdata._sources.parquet import file, records  # pyarrow is slow to import.

    return file.ParquetFile, records.ParquetRecords


def _missing(shard: Any, folder: DataPath) -> FileNotFoundError:
    return FileNotFoundError(f"The shard {shard} is missing. {metadata.remedy(folder)}")


@dataclasses.dataclass
class _MissingShard:
    """It fails only when it is read, so that loading every split spares those that are whole."""

    path: str
    error: str

    def __len__(self) -> NoReturn:
        raise FileNotFoundError(self.error)


class _PreparedRecords(BuiltinSource):
    """The fields `leaves` of each record, with images as bytes."""

    def __init__(self, shards: Any, leaves: Tree, decoded: bool, folder: DataPath) -> None:
        self._shards, self._leaves, self._folder = shards, leaves, folder
        # Caches of version 1 know it by all that `load` gives, even if they hold one field.
        self._delivered = repr(jax.tree.map(Leaf.spec, leaves) if decoded else self.spec())

    def __len__(self) -> int:
        return len(self._shards)

    def spec(self) -> Tree:
        return jax.tree.map(lambda leaf: leaf.undecoded().spec(), self._leaves)

    def locate(self, index: int) -> str:
        file, inner = self._shards.find(index)  # Its offset would need the file to be read.
        return f"record {inner} of {file.path}"

    def fingerprint(self) -> Any:
        return self._shards.fingerprint(), self._delivered

    def only(self, field: str) -> BuiltinSource:
        leaves = features.only(self._leaves, field)
        return self.narrowed(_leaves=leaves) if leaves else self

    def read(self, indices: np.ndarray) -> Columns:
        try:
            records = self._shards.read(indices)
        except FileNotFoundError as error:
            if error.filename is None:
                raise
            raise _missing(error.filename, self._folder) from None
        except faults.Changed:
            raise
        except ValueError as error:
            raise ValueError(f"{error} {metadata.remedy(self._folder)}") from None
        parse = functools.partial(decoding.parse, self._leaves)
        return parse_or_locate(parse, records, lambda row: self.locate(int(indices[row])))

    def record_files(self) -> list[Any]:
        """Those that are read through an index."""
        return self._shards.record_files() if isinstance(self._shards, Shards) else []

    def by_file(self) -> Sequence[FileStream] | None:
        parse, spec = functools.partial(decoding.parse, self._leaves), self.spec()
        options = "load", repr(self._leaves)
        if not isinstance(self._shards, Shards):
            return self._shards.streams(parse, spec, options)
        if isinstance(self._shards.runs[0].file, _MissingShard):
            return None
        return [RecordStream(file, parse, spec, options, *own) for file, *own in self._shards.runs]


class _Decoded(Transformed):
    def sample(self, indices: np.ndarray) -> Columns:
        """Pixels, since two machines that prepare one dataset may compress them differently."""
        return self.read(indices)

    def fingerprint(self) -> Any:
        return self.inner.fingerprint()
