"""What `with_info=True` gives for data that tfds did not prepare.

It has the attributes of tfds' `DatasetInfo` that programs use.
"""

import dataclasses
import types
from collections.abc import Sequence
from typing import Any

from jaxdata._elements.trees import Spec
from jaxdata._sources import splits
from jaxdata._sources.store import Store


@dataclasses.dataclass(frozen=True)
class SplitInfo:
    name: str
    num_examples: int


class SplitDict(dict[str, SplitInfo]):
    """The stored splits. It can also be indexed by a slice, such as `train[:10%]`."""

    def __init__(self, store: Store) -> None:
        self._name, self._lengths = store.name, dict(store.splits)
        super().__init__({name: SplitInfo(name, sum(own)) for name, own in self._lengths.items()})

    def __missing__(self, spec: Any) -> SplitInfo:
        parts = splits.resolve(spec, self._lengths, self._name)
        return SplitInfo(str(spec), sum(part.size for part in parts))

    @property
    def total_num_examples(self) -> int:
        return sum(split.num_examples for split in self.values())


def feature(spec: Spec, class_names: Sequence[str] | None = None) -> Any:
    made = types.SimpleNamespace(shape=spec.shape, dtype=spec.dtype.type, np_dtype=spec.dtype.type)
    if class_names:
        made.names, made.num_classes = list(class_names), len(class_names)
        made.int2str, made.str2int = class_names.__getitem__, class_names.index
    return made


def describe(store: Store, **attributes: Any) -> Any:
    return types.SimpleNamespace(**{"name": store.name, "splits": SplitDict(store), **attributes})
