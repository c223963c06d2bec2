"""What the engine asks of a source, beyond the public interface."""

from collections.abc import Collection, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxdata._adapters.memory import Memory
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata.source import Skipped as Skipped
from jaxdata.source import Source
from jaxdata.source import Span as Span


class BuiltinSource(Source):
    """A source that the engine trusts: it is thread-safe, and its reads agree with its spec.

    A read gives NumPy columns that the caller owns, and the spec is a tree of `Spec`.
    """

    can_be_held = True

    def spec(self) -> Tree | None:
        return self.memory.spec

    def columns(self) -> Columns:
        """Every record, in memory. All calls return the same arrays, and nobody writes to them."""
        return self.memory.whole(self)

    def fixed_bytes(self) -> int | None:
        """What the spec says that all records take, or None if a shape varies."""
        specs = jax.tree.leaves(self.spec())
        if not specs or any(None in spec.shape for spec in specs):
            return None
        return len(self) * sum(spec.nbytes for spec in specs)

    def narrowed(self, **attributes: Any) -> Self:
        """For `only`: a shallow copy with other attributes. The two hold each field once."""
        narrow = object.__new__(type(self))
        vars(narrow).update(vars(self), **attributes, _memory=self.memory.sharing())
        return narrow

    @property
    def memory(self) -> Memory:
        # Made on demand, so that no subclass has to call `__init__`.
        return vars(self).get("_memory") or vars(self).setdefault("_memory", Memory())


def top_field(field: str, names: Collection[Any]) -> str | None:
    """Which of `names` is `field`, or contains it if it is a path such as `"user/city"`."""
    if field in names:
        return field
    return next((name for name in names if field.startswith(f"{name}/")), None)


class Wrapper(BuiltinSource):
    """Gives the records of `inner`. A subclass overrides what it changes."""

    def __init__(self, inner: BuiltinSource) -> None:
        self.inner, self.name = inner, inner.name
        self.class_names, self.in_class_order = inner.class_names, inner.in_class_order
        self.spans, self.skipped = inner.spans, inner.skipped
        self.max_readers, self.columnar = inner.max_readers, inner.columnar
        self.can_be_held, self.is_mapped = inner.can_be_held, inner.is_mapped

    def __len__(self) -> int:
        return len(self.inner)

    def read(self, indices: np.ndarray) -> Columns:
        return self.inner.read(indices)

    def spec(self) -> Tree | None:
        return self.inner.spec() or super().spec()

    def locate(self, index: int) -> str:
        return self.inner.locate(index)

    def fingerprint(self) -> Any:
        return self.inner.fingerprint()

    def files(self) -> Sequence[str]:
        return self.inner.files()

    def sample(self, indices: np.ndarray) -> Columns:
        return self.inner.sample(indices)

    def only(self, field: str) -> Any:
        narrow = self.inner.only(field)
        return self if narrow is self.inner else self.narrowed(inner=narrow)
