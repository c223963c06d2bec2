"""A dataset on the Hub, as sources. Only a length or a slice has its files counted."""

import functools
import operator
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.in_memory import InMemory
from jaxdata._adapters.stream import Span
from jaxdata._adapters.transformed import Transform, Transformed
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import info, splits
from jaxdata._sources.formats import indexing
from jaxdata._sources.hub import features as hub_features
from jaxdata._sources.hub.repository import Repository
from jaxdata._sources.parquet import partitions
from jaxdata._sources.parquet.file import ParquetFile
from jaxdata._sources.parquet.rows import RowRange
from jaxdata._sources.parquet.source import ParquetSource
from jaxdata._sources.parquet.survey import Choices
from jaxdata._sources.splits import Part
from jaxdata._sources.store import Store
from jaxdata._sources.tfds import decoding, features
from jaxdata._sources.tfds.features import Leaf
from jaxdata._storage import paths
from jaxdata._storage.files import size_of
from jaxdata._threads.memo import cached_property

_END = sys.maxsize


class _Splits(Mapping[str, Sequence[int]]):
    """The lengths of a split's files, which are counted when it is looked up."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._files: dict[str, list[ParquetFile]] = {}

    def files(self, split: str) -> list[ParquetFile]:
        if split not in self._files:
            self._files[split] = list(map(ParquetFile, self._repository.files(split)))
        return self._files[split]

    def __getitem__(self, split: str) -> Sequence[int]:
        indexing.index_all(self.files(split))
        return list(map(len, self.files(split)))

    def __contains__(self, split: object) -> bool:
        return split in self._repository.splits

    def __iter__(self) -> Iterator[str]:
        return iter(self._repository.splits)

    def __len__(self) -> int:
        return len(self._repository.splits)


class HubStore(Store):
    splits: _Splits

    def __init__(self, name: str, options: paths.Options) -> None:
        self.name, self._repository = name, Repository(name, options)
        self.identity = self._repository.url.removesuffix("@main"), self._repository.config
        self.splits = _Splits(self._repository)

    def every_split(self) -> dict[str, list[Part]]:
        return {split: [Part(split, 0, _END)] for split in self.splits}

    def select(self, spec: Any) -> list[Part]:
        names = [term.strip() for term in spec.split("+")] if isinstance(spec, str) else [None]
        names = list(self.splits) if names == ["all"] else names
        if all(name in self.splits for name in names):
            return [Part(str(name), 0, _END) for name in names]
        return super().select(spec)

    def spans(self, parts: Sequence[Part]) -> tuple[Span, ...]:
        ends = [sum(self.splits[part.split]) for part in parts]
        return super().spans(
            [p._replace(stop=min(p.stop, end)) for p, end in zip(parts, ends, strict=True)]
        )

    def source(
        self, name: str, parts: Sequence[Part], supervised: bool, decode: bool
    ) -> BuiltinSource:
        records = _HubRecords(self, name, parts)
        fields, names = self._fields(records, parts[0].split)
        keys = hub_features.supervised_keys(fields)
        records.class_names = features.class_names(fields, keys, lambda leaf: names[leaf.path])
        leaves = features.supervised(self.name, fields, keys) if supervised else fields
        source = Transformed(records, _ImagesAsBytes(leaves))
        flat = jax.tree.leaves(leaves)
        if decode and any(leaf.encoding == "image" for leaf in flat):
            source = Transformed(source, decoding.DecodeImageFeatures(leaves))
            source.max_readers = None
        return InMemory(source, sum(map(size_of, records.files())), features.is_nested(leaves))

    def runs(self, part: Part) -> list[RowRange]:
        files = self.splits.files(part.split)
        if part.stop == _END:
            return list(map(RowRange, files))
        return [RowRange(files[at], *rest) for at, *rest in splits.shards(part, self.splits)]

    def _fields(
        self, records: "_HubRecords", split: str
    ) -> tuple[Tree, dict[Any, tuple[str, ...]]]:
        footer = self.splits.files(split)[0].schema.metadata
        declared = hub_features.declared(self._repository.features, footer)
        names = {path: tuple(feature.get("names", ())) for path, feature in declared.items()}
        return hub_features.leaves(records.spec(), declared), names

    def info(self) -> Any:
        split, parts = next(iter(self.every_split().items()))
        fields, names = self._fields(_HubRecords(self, self.name, parts), split)
        return info.describe(
            self,
            features=jax.tree.map(lambda x: info.feature(x.spec(), names.get(x.path)), fields),
            supervised_keys=hub_features.supervised_keys(fields),
            config_name=self._repository.config,
        )


class _HubRecords(ParquetSource):
    def __init__(self, store: HubStore, name: str, parts: Sequence[Part]) -> None:
        # All slices of a split get the same dtypes.
        files = [file for part in parts for file in store.splits.files(part.split)]
        runs = [run for part in parts for run in store.runs(part)]
        super().__init__(partitions.ParquetTable(files, {}), Choices(None, {}, {}), runs)
        self.name, self._store, self._parts = name, store, parts

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        return self._store.spans(self._parts)

    def fingerprint(self) -> Any:
        return super().fingerprint(), [(run.start, run.stop) for run in self._rows.runs]


class _ImagesAsBytes(Transform):
    """Gives the fields `leaves`, with an image as its bytes alone."""

    instant = True

    def __init__(self, leaves: Tree) -> None:
        self._leaves = leaves

    def __call__(self, rows: Columns) -> Columns:
        def column(leaf: Leaf) -> Any:
            found = functools.reduce(operator.getitem, leaf.path, rows)
            return found["bytes"] if leaf.encoding == "image" else found

        kept = {key: self._leaves[key] for key in rows} if isinstance(self._leaves, dict) else None
        return jax.tree.map(column, kept or self._leaves)

    def spec(self, element: Tree) -> Tree:
        return self(element)

    def inputs(self, field: str) -> Collection[str]:
        leaves = features.only(self._leaves, field) or self._leaves
        return {leaf.path[0] for leaf in jax.tree.leaves(leaves)}

    def fingerprint(self) -> Any:
        return self._leaves
