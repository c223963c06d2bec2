"""A folder that tfds prepared, as sources."""

import contextlib
import dataclasses
import errno
import functools
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import splits, wording
from jaxdata._sources.decode_once import DecodeOnce
from jaxdata._sources.formats.array_record import ArrayRecordFile
from jaxdata._sources.formats.example import Examples
from jaxdata._sources.formats.parquet import ParquetRecordFile
from jaxdata._sources.formats.shards import RecordFile, Run, Shards
from jaxdata._sources.formats.tfrecord import TFRecordFile
from jaxdata._sources.splits import Part
from jaxdata._sources.tfds import catalogue, decoding, features, fields, metadata
from jaxdata._sources.tfds.features import Leaf
from jaxdata._storage import faults
from jaxdata.source import Source

_CONTAINERS: dict[str, Callable[[pathlib.Path], RecordFile]] = {
    "tfrecord": TFRecordFile,
    "array_record": ArrayRecordFile,
    "parquet": ParquetRecordFile,
}


class Prepared:
    """The `Store` of one version of a dataset.

    `declared` is the `DatasetInfo` of its builder's code, where that is known. It stands in for
    the files that old releases of tfds did not write.
    """

    def __init__(self, name: str, folder: pathlib.Path, declared: Any = None) -> None:
        self._name, self._folder, self._declared = name, folder, declared
        self._info = metadata.read_info(folder)
        self.splits = {name: split.lengths for name, split in self._info.splits.items()}
        if self._info.file_format not in _CONTAINERS:
            raise ValueError(
                f"{folder} holds {self._info.file_format!r} files, and jaxdata reads only "
                f"{wording.listing(_CONTAINERS)}. Pass another data_dir to prepare it again."
            )
        # Sources of one store share each file's index.
        self._file = functools.cache(_CONTAINERS[self._info.file_format])
        if declared is None or (folder / metadata.FEATURES_FILE).exists():
            self._leaves = metadata.read_features(folder)
        else:
            self._leaves = features.parse(catalogue.describe_features(declared))

    def select(self, spec: Any) -> list[Part]:
        parts = splits.resolve(spec, self.splits, self._name)
        paths = dict.fromkeys(path for part in parts for path, *_ in self._spans(part))
        missing = [path for path in paths if not path.is_file()]
        if missing:
            more = f", as are {len(missing) - 1} more shards" if len(missing) > 1 else ""
            raise FileNotFoundError(
                f"The shard {missing[0]} is missing{more}. {metadata.remedy(self._folder)}"
            )
        return parts

    def source(self, name: str, parts: Sequence[Part], *, supervised: bool, decode: bool) -> Source:
        keys = self._info.supervised_keys
        leaves = fields.choose(self._name, self._leaves, keys, supervised=supervised, decode=decode)
        spans = [span for part in parts for span in self._spans(part)]
        shards = Shards([Run(self._open(path), *rest) for path, *rest in spans])
        source = _Records(shards, leaves, sum(map(self._stored_bytes, parts)), self._folder)
        source.name, source.class_names = name, self._class_names
        return source

    def info(self) -> Any:
        return catalogue.read_info(self._folder, self._declared)

    def _open(self, path: pathlib.Path) -> RecordFile:
        try:
            return self._file(path)
        except FileNotFoundError:  # Loading every split spares those that are whole.
            return _Missing(str(path))

    def _spans(self, part: Part) -> Iterator[tuple[pathlib.Path, int, int, int]]:
        split, first = self._info.splits[part.split], 0
        for file, length in zip(split.files, split.lengths, strict=True):
            start, stop = max(part.start - first, 0), min(part.stop - first, length)
            if start < stop:
                yield self._folder / file, start, stop, length
            first += length

    def _stored_bytes(self, part: Part) -> int:
        split = self._info.splits[part.split]
        size = split.num_bytes
        if not size:
            with contextlib.suppress(OSError):  # A read reports it, in context.
                size = sum((self._folder / file).stat().st_size for file in split.files)
        return size * (part.stop - part.start) // sum(split.lengths)

    @functools.cached_property
    def _class_names(self) -> tuple[str, ...] | None:
        leaf = fields.main_label(self._leaves, self._info.supervised_keys)
        if leaf is None:
            return None
        names = metadata.read_class_names(self._folder, leaf)
        if names is None and self._declared is not None:
            names = catalogue.declared_names(self._declared, leaf)
        return fields.class_names(leaf, names)


@dataclasses.dataclass
class _Missing:
    path: str

    def __len__(self) -> NoReturn:
        raise FileNotFoundError(errno.ENOENT, "No such file", self.path)

    def read(self, indices: np.ndarray) -> NoReturn:
        self.__len__()


class _Records(DecodeOnce):
    def __init__(self, shards: Shards, leaves: Tree, stored: int, folder: pathlib.Path) -> None:
        nested = any(
            leaf.ragged_axes or (leaf.lengths and None in leaf.shape)
            for leaf in jax.tree.leaves(leaves)
        )
        super().__init__(len(shards), jax.tree.map(Leaf.spec, leaves), stored, nested=nested)
        self._shards, self._leaves, self._folder = shards, leaves, folder

    def locate(self, index: int) -> str:
        return self._shards.describe(index)

    def fingerprint(self) -> Any:
        # The spec tells `decode` and `as_supervised` apart.
        return self._shards.fingerprint(), repr(self.spec())

    def decode(self, indices: np.ndarray) -> Columns:
        try:
            records = self._shards.read(indices)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"The shard {error.filename} is missing. {metadata.remedy(self._folder)}"
            ) from None
        except faults.Changed:
            raise
        except ValueError as error:
            raise ValueError(f"{error} {metadata.remedy(self._folder)}") from None
        try:
            return self._parse(records)
        except ValueError:
            self._blame(indices, records)
            raise

    def _parse(self, records: list[bytes]) -> Columns:
        examples = Examples(records)

        def column(leaf: Leaf) -> Any:
            try:
                return decoding.decode(leaf, examples)
            except ValueError as error:
                hint = ". decode=False gives the image's bytes" if leaf.encoding == "image" else ""
                raise ValueError(f"in field {leaf.key!r}, {error}{hint}") from None

        return jax.tree.map(column, self._leaves)

    def _blame(self, indices: np.ndarray, records: list[bytes]) -> None:
        """Finds the record that spoiled a batch, and raises an error that says where it lies."""
        for index, record in zip(indices.tolist(), records, strict=True):
            try:
                self._parse([record])
            except ValueError as error:
                raise ValueError(f"Cannot read {self._shards.describe(index)}: {error}.") from None
