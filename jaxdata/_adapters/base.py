"""What the engine asks of a source, beyond the public interface."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxdata._adapters.memory import Memory
from jaxdata._adapters.stream import FileStream, Span
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._threads.memo import cached_property
from jaxdata.source import Source

LABELLING = ("class_names", "category_ids", "flip_pairs")
"""What a source knows of its labels. Wrappers and saved sets keep it."""


class Skipped(NamedTuple):
    """A file or record that `skip_bad=True` left out."""

    where: str
    reason: str


class BuiltinSource(Source):
    """A source that the engine trusts: it is thread-safe, and its reads agree with its spec.

    A read takes indices in any order, and gives NumPy columns that the caller owns. The spec is a
    tree of `Spec`. Everything here has a default that is safe.
    """

    max_readers: int | None = None
    class_names: tuple[str, ...] | None = None
    category_ids: tuple[Any, ...] | None = None
    flip_pairs: tuple[tuple[int, int], ...] | None = None
    skipped: tuple[Skipped, ...] = ()

    # What a split must know.

    in_class_order = False

    overlap = 0
    """With how many of the next records each one shares rows, as windows do."""

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        """What it joins end to end. By default its name says that, as a reader's does."""
        return (Span((self.name, len(self)), 0, len(self)),)

    # What a saved state and a cache know it by.

    def files(self) -> Sequence[str]:
        """The files whose sizes and times of change are in the fingerprint."""
        return ()

    def sample(self, indices: np.ndarray) -> Columns:
        """What stands for a few records in a saved state: the same at any path, on any machine."""
        return self.read(indices)

    def ends(self) -> Columns:
        """The first and last records, for a fingerprint that has nothing better."""
        return self.read(np.array([0, len(self) - 1])) if len(self) else None

    # How it is best read.

    instant = False
    """Reads never block or fail, so many batches may be read in one go."""

    columnar = False
    """A read of a few records costs nearly as much as one of many, so only a slow one is cut."""

    def read_lazily(self, indices: np.ndarray) -> Columns:
        """Like `read`, but images may come as a `LazyGather`, which spares a crop their copy."""
        return self.read(indices)

    def by_file(self) -> Sequence[FileStream] | None:
        """The same records, file by file, for lanes. None has them dealt by position.

        Neither this nor `spec`, `name` or `files` may need the length, which may take an index.
        """
        return None

    def sequences(self) -> Tree | None:
        """Each field as `Sequences`, if every record's length is known without reading it."""
        return None

    def only(self, field: str) -> "BuiltinSource":
        """`field` may also be a path such as `"user/city"`. The result's spec fits its reads."""
        return self

    # How it is held.

    can_be_held = True
    """Whether `resident=True` loads all of it."""

    is_mapped = False
    """It reads a user's memmap, so holding it takes a copy."""

    def nbytes(self) -> int | None:
        """The size of `columns()`, if it is worth holding unasked wherever it fits."""
        return None

    def keeps_records(self) -> bool:
        """Whether what it reads in batches stays in memory."""
        return False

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
        vars(narrow).update(vars(self), **attributes, memory=Memory(self.memory.slots))
        return narrow

    @cached_property
    def memory(self) -> Memory:
        return Memory()


def top_field(field: str, names: Any) -> str | None:
    """Which of some names, or of a spec's keys, is `field`, or contains it if it is a path."""
    if not isinstance(names, Collection):
        return None
    if field in names:
        return field
    return next((name for name in names if field.startswith(f"{name}/")), None)


class Wrapper(BuiltinSource):
    """Gives the records of `inner`. A subclass overrides what it changes."""

    def __init__(self, inner: BuiltinSource) -> None:
        self.inner = inner
        facts = "name", "in_class_order", "overlap", "skipped", "max_readers", "columnar"
        for fact in (*LABELLING, *facts, "is_mapped"):
            setattr(self, fact, getattr(inner, fact))

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        return self.inner.spans

    @cached_property
    def can_be_held(self) -> bool:  # type: ignore[override]
        return self.inner.can_be_held

    def __len__(self) -> int:
        return len(self.inner)

    def read(self, indices: np.ndarray) -> Columns:
        return self.inner.read(indices)

    def spec(self) -> Tree | None:
        spec = self.inner.spec()
        return super().spec() if spec is None else spec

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
