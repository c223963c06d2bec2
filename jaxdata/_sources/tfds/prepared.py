"""A folder that tfds prepared, as sources."""

import dataclasses
import errno
import functools
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from google.protobuf import json_format

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.damage import parse_or_locate
from jaxdata._adapters.in_memory import InMemory
from jaxdata._adapters.transformed import Transformed
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import messages
from jaxdata._sources.formats.array_record import ArrayRecordFile
from jaxdata._sources.formats.parquet import ParquetRecordFile
from jaxdata._sources.formats.shards import FileRange, RecordFile, Shards
from jaxdata._sources.formats.tfrecord import TFRecordFile
from jaxdata._sources.splits import Part
from jaxdata._sources.store import Store
from jaxdata._sources.tfds import catalogue, decoding, features, metadata, tfds_import
from jaxdata._sources.tfds.features import Leaf
from jaxdata._storage import faults

_CONTAINERS: dict[str, Callable[[pathlib.Path], RecordFile]] = {
    "tfrecord": TFRecordFile,
    "array_record": ArrayRecordFile,
    "parquet": ParquetRecordFile,
}


class PreparedStore(Store):
    """One version of a dataset.

    `declared` is the `DatasetInfo` of its builder's code, where that is known. It stands in for
    the files that old releases of tfds did not write.
    """

    def __init__(self, name: str, folder: pathlib.Path, declared: Any = None) -> None:
        self.name, self._folder, self._declared = name, folder, declared
        self._info, self.identity = metadata.read_info(folder), folder.resolve()
        self.splits = {name: split.lengths for name, split in self._info.splits.items()}
        if self._info.file_format not in _CONTAINERS:
            raise ValueError(
                f"{folder} holds {self._info.file_format!r} files, and jaxdata reads only "
                f"{messages.listing(_CONTAINERS)}. Pass another data_dir to prepare it again."
            )
        self._open = functools.cache(_CONTAINERS[self._info.file_format])  # Splits share indexes.
        if declared is None or (folder / metadata.FEATURES_FILE).exists():
            self._leaves = metadata.read_features(folder)
        else:
            self._leaves = catalogue.declared_features(declared)

    def select(self, spec: Any) -> list[Part]:
        parts = super().select(spec)
        for path, *_ in self._runs(parts):
            if not path.is_file():
                raise _missing(path, self._folder)
        return parts

    def source(
        self, name: str, parts: Sequence[Part], supervised: bool, decode: bool
    ) -> BuiltinSource:
        keys = self._info.supervised_keys
        leaves = features.supervised(self.name, self._leaves, keys) if supervised else self._leaves
        runs = [
            FileRange(self._open(path) if path.is_file() else _MissingShard(str(path)), *rest)
            for path, *rest in self._runs(parts)
        ]
        records = _PreparedRecords(Shards(runs), leaves, decode, self._folder)
        records.name, records.spans = name, self.spans(parts)
        records.class_names = features.class_names(self._leaves, keys, self._names)
        source: BuiltinSource = records
        flat = jax.tree.leaves(leaves)
        if decode and any(leaf.encoding == "image" for leaf in flat):
            source = _Decoded(records, decoding.DecodeImageFeatures(leaves))
        nested = any(leaf.ragged_axes or (leaf.lengths and None in leaf.shape) for leaf in flat)
        return InMemory(source, sum(map(self._stored_bytes, parts)), nested)

    def info(self) -> Any:
        with tfds_import.patched(self.name) as tfds:
            try:
                if self._declared is None:
                    return tfds.builder_from_directory(self._folder).info
                self._declared.read_from_directory(self._folder)
            except (ValueError, AssertionError, json_format.ParseError) as error:
                raise ValueError(
                    f"with_info=True has tfds read the metadata in {self._folder}, and it cannot: "
                    f"{error} {metadata.remedy(self._folder)}"
                ) from error
            self._declared.update_data_dir(str(self._folder))
            return self._declared

    def _names(self, label: Leaf) -> tuple[str, ...] | None:
        saved = metadata.read_class_names(self._folder, label)
        return saved or catalogue.declared_names(self._declared, label)

    def _runs(self, parts: Sequence[Part]) -> Iterator[tuple[pathlib.Path, int, int, int]]:
        """Each file that the parts reach, with their start and stop in it, and its length."""
        for part in parts:
            split, first = self._info.splits[part.split], 0
            for file, length in zip(split.files, split.lengths, strict=True):
                start, stop = max(part.start - first, 0), min(part.stop - first, length)
                if start < stop:
                    yield self._folder / file, start, stop, length
                first += length

    def _stored_bytes(self, part: Part) -> int:
        split = self._info.splits[part.split]
        files = (self._folder / file for file in split.files)
        size = split.num_bytes or sum(file.stat().st_size for file in files if file.is_file())
        return size * part.size // sum(split.lengths)


def _missing(shard: Any, folder: pathlib.Path) -> FileNotFoundError:
    return FileNotFoundError(f"The shard {shard} is missing. {metadata.remedy(folder)}")


@dataclasses.dataclass
class _MissingShard:
    """It fails only when it is read, so that loading every split spares those that are whole."""

    path: str

    def __len__(self) -> NoReturn:
        raise FileNotFoundError(errno.ENOENT, "No such file", self.path)

    def read(self, indices: np.ndarray) -> NoReturn:
        self.__len__()


class _PreparedRecords(BuiltinSource):
    """The fields `leaves` of each record, with images as bytes."""

    def __init__(self, shards: Shards, leaves: Tree, decoded: bool, folder: pathlib.Path) -> None:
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
            raise _missing(error.filename, self._folder) from None
        except faults.Changed:
            raise
        except ValueError as error:
            raise ValueError(f"{error} {metadata.remedy(self._folder)}") from None
        parse = functools.partial(decoding.parse, self._leaves)
        return parse_or_locate(parse, records, lambda row: self.locate(int(indices[row])))


class _Decoded(Transformed):
    def sample(self, indices: np.ndarray) -> Columns:
        """Pixels, since two machines that prepare one dataset may compress them differently."""
        return self.read(indices)

    def fingerprint(self) -> Any:
        return self.inner.fingerprint()
