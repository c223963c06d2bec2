"""Sources for users' objects. Few are thread-safe and any may change, so all is checked."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdata._adapters import conversion
from jaxdata._adapters.arrays import stamps
from jaxdata._adapters.base import BuiltinSource, Span
from jaxdata._adapters.damage import first_bad
from jaxdata._elements import columns, libraries, trees
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata._storage.mapped import MappedFiles
from jaxdata._threads import user_lock
from jaxdata._threads.memo import cached_property
from jaxdata.source import Source

_SAMPLED = 1024
_FLOAT = np.dtype(np.float64)
_COLUMNS = "Return a dict or a tuple of columns: arrays or lists, not tuples, with a row per index."


class _Turns:
    """Admits so many threads at once. One alone also takes the lock of all users' code."""

    def __init__(self, readers: int | None) -> None:
        self._readers = readers
        self.limit = threading.Semaphore(readers or sys.maxsize)
        self.step = user_lock.Step() if readers == 1 else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Turns, (self._readers,)


# By the id of an object, so that all the Datasets that are made from it take turns.
_TURNS: "weakref.WeakValueDictionary[tuple[int, int | None], _Turns]" = (
    weakref.WeakValueDictionary()
)


class _UserObject(BuiltinSource):
    def __init__(self, given: Any, name: str, readers: int | None) -> None:
        self.name, self.max_readers = name, readers
        self._given, self._length = given, len(given)
        self._turns = _TURNS.setdefault((id(given), readers), _Turns(readers))
        self._mapped = MappedFiles([given])
        self.spans = (Span(self._turns, 0, self._length),)

    def __len__(self) -> int:
        return self._length

    @contextlib.contextmanager
    def _turn(self) -> Iterator[user_lock.Turn]:
        """Every call into the object is made within one, and so is the copy of its result."""
        self._mapped.check()
        with self._turns.limit, user_lock.Turn(self._turns.step) as turn:
            if (length := len(self._given)) != self._length:
                raise RuntimeError(
                    f"{self.name} had {self._length} items and now has {length}. "
                    "Build the Dataset again after you change the object."
                )
            yield turn
        self._mapped.check()

    def _placed(self, error: Exception, where: str) -> Exception:
        """What to raise for an error of the object's own."""
        if isinstance(error, StopIteration):
            message = f"{self.name} raised StopIteration, which would cut the epoch short."
            error, error.__cause__ = RuntimeError(message), error
        error.add_note(f"Raised by {self.name} at {where}.")
        return error


class Items(_UserObject):
    """Any object with a length and items: a list, or another library's dataset."""

    def __init__(self, items: Any, readers: int | None) -> None:
        kind = type(items).__name__
        if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
            raise TypeError(
                f"from_source needs __len__ and __getitem__, or a subclass of jd.Source. A {kind} "
                "is neither."
            )
        if isinstance(items, str | bytes) or (isinstance(items, Mapping) and 0 not in items):
            raise TypeError(
                f"from_source reads items 0, 1, 2 and so on, which a {kind} does not suit. "
                "For a dict of columns, use from_tensor_slices."
            )
        # A Series looks its items up by label.
        by_position = items.array if libraries.is_instance(items, "pandas", "Series") else items
        super().__init__(by_position, f"from_source({kind})", readers)

    def read(self, indices: np.ndarray) -> Columns:
        # Padding repeats a record, which need not be read again.
        new = np.concatenate(([True], indices[1:] != indices[:-1]))
        with self._turn() as turn:
            records = self._records(indices[new].tolist(), turn)
        for index, record in zip(indices[new], records, strict=True):
            if record is None:
                raise ValueError(
                    f"{self.name} gave None at item {index}, as a filtered Grain dataset does. "
                    "Filter after from_source instead."
                )
            if not jax.tree.leaves(record):
                raise ValueError(f"{self.name} gave {record!r}, with no value, at item {index}.")
        made = columns.stack([records[i] for i in (new.cumsum() - 1).tolist()], self.name)
        if not self._floats:
            return made
        fields, treedef = jax.tree.flatten(made)
        for field, name in enumerate(trees.field_names(treedef)):
            column = fields[field]
            if columns.spec_of(column).dtype == np.int64 and name in self._floats:
                rows = [columns.promote(row, _FLOAT, name) for row in columns.rows_of(column)]
                fields[field] = columns.stack_field(rows, name)
        return treedef.unflatten(fields)

    def fingerprint(self) -> Any:
        listed = self._given if isinstance(self._given, list | tuple) else ()
        return self.ends(), self._given, stamps(jax.tree.leaves(listed))

    @cached_property
    def _floats(self) -> set[str]:
        """The fields in which a list has floats, so that a batch of its ints is float too."""
        listed = self._given if type(self._given) in (list, tuple) else ()
        sample = map(trees.flatten, listed[:: len(listed) // _SAMPLED + 1])
        return {
            name
            for leaves, treedef in sample
            for name, leaf in zip(trees.field_names(treedef), leaves, strict=True)
            if any(isinstance(number, float) for number in jax.tree.leaves(leaf))
        }

    def _records(self, indices: list[int], turn: user_lock.Turn) -> list[Any]:
        where, records = f"one of the items {indices[0]}, ..., {indices[-1]}", []
        try:
            if getattr(self._given, "__getitems__", None):
                return self._batch(indices)
            for index in indices:
                where = f"item {index}"
                turn.next_call()
                records.append(columns.capture(self._given[index]))
        except Exception as error:
            raise self._placed(error, where)  # noqa: B904
        return records

    def _batch(self, indices: list[int]) -> list[Any]:
        records = self._given.__getitems__(indices)
        if isinstance(records, Mapping) or len(records) != len(indices):
            raise ValueError(
                f"__getitems__ must return a list of {len(indices)} elements, one for each index. "
                f"Got a {type(records).__name__} of {len(records)}."
            )
        return [columns.capture(record) for record in records]


class UserSource(_UserObject):
    """A user's `Source`."""

    def __init__(self, source: Source, readers: int) -> None:
        """`readers` other than 1 takes the place of the source's own limit."""
        name, most = source.name or f"from_source({type(source).__name__})", source.max_readers
        if most is not None and (type(most) is not int or most < 1):
            raise ValueError(f"max_readers of {name} must be 1 or more, or None. Got {most!r}.")
        super().__init__(source, str(name), most if readers == 1 else readers)
        if source.class_names is not None:
            self.class_names = tuple(map(str, source.class_names))
        self._whole_source, self._spec = source, self._spec_of(source)
        self._structure: Any = None
        self._lists_are_rows = False

    def read(self, indices: np.ndarray) -> Columns:
        # Many stores can only be asked in rising order, or would answer in that order anyway.
        wanted, order = np.unique(indices.astype(np.int64), return_inverse=True)
        with self._turn():
            try:
                given = self._given.read(wanted.copy())
            except Exception as error:
                raise self._located(error, wanted)  # noqa: B904
            leaves, treedef = self._fields(given)
            specs = trees.flatten(self._spec)[0] or [None] * len(leaves)
            made = []
            for leaf, name, spec in zip(leaves, trees.field_names(treedef), specs, strict=True):
                rows = _column(leaf, f"{name} of {self.name}", len(wanted), spec)
                made.append(columns.take(rows, order))
        if isinstance(given, list) and len(wanted) > 1 and not self._lists_are_rows:
            self.read(wanted[:1])  # `[images, labels]` has as many items as two records have.
            self._lists_are_rows = True
        return treedef.unflatten(made)

    def spec(self) -> Tree | None:
        return super().spec() if self._spec is None else self._spec

    def locate(self, index: int) -> str:
        if type(self._given).locate is Source.locate:
            return super().locate(index)
        with self._turn():
            return str(self._given.locate(index))

    def fingerprint(self) -> Any:
        with self._turn():
            own = self._whole_source.fingerprint()
        # The class is there for its code, which decides the records too.
        return (self.ends(), self._whole_source) if own is None else (type(self._whole_source), own)

    def only(self, field: str) -> "UserSource":
        with self._turn():
            narrow = self._given.only(field)
            if narrow is self._given:
                return self
            if not isinstance(narrow, Source) or len(narrow) != len(self):
                raise TypeError(
                    f"only({field!r}) of {self.name} must return a jd.Source of {len(self)} "
                    f"records, or self. Got {narrow!r}."
                )
            return self.narrowed(_given=narrow, _spec=self._spec_of(narrow), _structure=None)

    def _located(self, error: Exception, wanted: np.ndarray) -> Exception:
        """Reads parts of a batch that failed again, to say which record is bad."""
        if len(wanted) > 1:
            found = first_bad(lambda some: self._given.read(some.copy()), wanted, error)
            if found is None:
                span = f"one of {len(wanted)} records from {wanted[0]} to {wanted[-1]}"
                return self._placed(error, span)
            wanted, error = wanted[found[0] :], found[1]
        return self._placed(error, f"record {wanted[0]}")

    def _spec_of(self, source: Source) -> Tree | None:
        spec = source.spec()
        return None if spec is None else conversion.specs(spec, f"The spec of {self.name}")

    def _fields(self, given: Any) -> tuple[list[Any], Any]:
        if hasattr(given, "columns"):  # A table of pandas, Polars or Arrow.
            given = {name: given[name] for name in getattr(given, "column_names", given.columns)}
        leaves, treedef = trees.flatten(given)
        first = given[0] if isinstance(given, list) and given else None
        if not leaves or isinstance(first, dict | tuple):
            what = "a list of records" if leaves else repr(given)
            raise ValueError(f"{self.name} read {what}. {_COLUMNS}")
        if self._structure is None:
            self._structure = treedef if self._spec is None else trees.flatten(self._spec)[1]
        if treedef != self._structure:
            before = "an earlier read gave" if self._spec is None else "its spec says"
            raise ValueError(
                f"{self.name} read the fields {trees.outline(treedef)}, but {before} "
                f"{trees.outline(self._structure)}."
            )
        return leaves, treedef


def _column(value: Any, name: str, count: int, spec: Spec | None) -> Column:
    """It may still share memory with `value`."""
    value = libraries.unmasked(value, name)
    rows = value if conversion.is_numbers(value) else conversion.column(value, name, _COLUMNS)
    if len(rows) != count:
        raise ValueError(f"Got {len(rows)} rows in {name} for {count} indices. {_COLUMNS}")
    if spec is None:
        return rows
    if not isinstance(rows, Ragged):
        return _conformed(rows, value, name, spec)
    pairs = zip(rows.rows, value, strict=True)
    return columns.stack_rows([_conformed(r[None], [given], name, spec)[0] for r, given in pairs])


def _conformed(rows: np.ndarray, given: Any, name: str, spec: Spec) -> np.ndarray:
    """Python's numbers have no dtype of their own, and an empty list has no shape either."""
    made: np.ndarray | None = rows
    if isinstance(given, list) and not any(hasattr(x, "dtype") for x in jax.tree.leaves(given)):
        if rows.shape[1:] == (0,) and spec.shape:
            made = np.empty((len(rows), 0, *(size or 0 for size in spec.shape[1:])), spec.dtype)
        elif rows.dtype.kind in "iu" and spec.dtype.kind == "f":
            made = columns.promote(rows, spec.dtype, name)
        elif not columns.is_whole(rows.dtype):  # Among its floats is an integer that would round.
            made = conversion.cast(rows, spec.dtype)
    if made is None or made.dtype != spec.dtype or not conversion.has_shape(made.shape[1:], spec):
        raise ValueError(
            f"A row in {name} is {Spec(rows.shape[1:], rows.dtype)}, which does not fit its spec, "
            f"{spec}. Correct read() or spec()."
        )
    return made
