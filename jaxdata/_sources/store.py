"""What `load` needs from a named dataset."""

import abc
import types
from collections.abc import Hashable, Sequence
from typing import Any

from jaxdata._adapters.base import BuiltinSource, Span
from jaxdata._elements.trees import Spec
from jaxdata._sources import splits
from jaxdata._sources.splits import Part, ShardLengths


class Store(abc.ABC):
    """A dataset that is ready to read: the sample, a prepared folder, the Hub, or a mock."""

    name: str
    splits: ShardLengths
    identity: Hashable
    """Equal for the same examples, however their name and folder were spelled."""

    def every_split(self) -> dict[str, list[Part]]:
        """Unlike `select`, it is no error if one lacks a file, so that the others can be read."""
        return {name: [Part(name, 0, sum(own))] for name, own in self.splits.items() if sum(own)}

    def select(self, spec: Any) -> list[Part]:
        return splits.resolve(spec, self.splits, self.name)

    @abc.abstractmethod
    def source(self, name: str, parts: list[Part], supervised: bool, decode: bool) -> BuiltinSource:
        """The examples of `parts`, end to end, with this name and their `spans`."""

    @abc.abstractmethod
    def info(self) -> Any:
        """What `with_info=True` returns."""

    def spans(self, parts: Sequence[Part]) -> tuple[Span, ...]:
        return tuple(Span((self.identity, split), start, stop) for split, start, stop in parts)


class _SplitDict(dict[str, Any]):
    """The stored splits. It can also be indexed by a slice, such as `train[:10%]`."""

    def __init__(self, store: Store) -> None:
        self._name, self._lengths = store.name, dict(store.splits)
        self.total_num_examples = sum(map(sum, self._lengths.values()))
        for name, lengths in self._lengths.items():
            self[name] = types.SimpleNamespace(name=name, num_examples=sum(lengths))

    def __missing__(self, spec: Any) -> Any:
        size = sum(part.size for part in splits.resolve(spec, self._lengths, self._name))
        return types.SimpleNamespace(name=str(spec), num_examples=size)


def describe(store: Store, **attributes: Any) -> Any:
    """For data that tfds did not prepare: what programs use of its `DatasetInfo`."""
    return types.SimpleNamespace(**{"name": store.name, "splits": _SplitDict(store), **attributes})


def feature(spec: Spec, class_names: Sequence[str] | None = None) -> Any:
    made = types.SimpleNamespace(shape=spec.shape, dtype=spec.dtype.type, np_dtype=spec.dtype.type)
    if class_names:
        made.names, made.num_classes = list(class_names), len(class_names)
        made.int2str, made.str2int = class_names.__getitem__, class_names.index
    return made
