"""Categories to integers, a column at a time."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns, trees
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata._threads.memo import Memo
from jaxdata.source import Source

ID = np.dtype(np.int32)
ROWS_AT_ONCE = 8192
_MOST_KNOWN = 1 << 20


def key(value: Any) -> str:
    """A category as text, which is empty if it is missing. 7, 7.0 and "7" are one category."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if value is None or value != value:
        return ""
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return str(int(value) if whole else value)


def bucket(text: str, buckets: int) -> int:
    """Trained models depend on this, so it must never change."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") % buckets if text else buckets


def cells(column: Column) -> list[Any]:
    """All the values of a column, at any depth."""
    if isinstance(column, Ragged):
        return [cell for row in column.rows.flat for cell in cells(row)]
    return list(column.flat) if column.dtype.kind in "mM" else column.ravel().tolist()


def by_path(element: Tree, wanted: Any) -> dict[str, Any]:
    """The fields by paths such as `"user/city"`, of which all `wanted` must be there."""
    leaves = jax.tree.leaves_with_path(element)
    found = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}
    for name in wanted:
        if name not in found:
            raise ValueError(f"There is no field {name!r}. The fields are {list(found)}.")
    return found


class _Ids(dict[Any, int]):
    """Works out the id of each distinct value once."""

    def __init__(self, rule: Mapping[str, int] | int) -> None:
        self._rule = rule

    def __missing__(self, value: Any) -> int:
        rule, text = self._rule, key(value)
        self[value] = id_ = (
            bucket(text, rule) if isinstance(rule, int) else rule.get(text, len(rule))
        )
        return id_

    def of(self, column: Any) -> Any:
        if isinstance(column, Ragged):
            rows = columns.objects([self.of(row) for row in column.rows.flat])
            return Ragged(rows.reshape(column.shape))
        ids = np.fromiter(map(self.__getitem__, cells(column)), ID, column.size)
        return ids.reshape(column.shape)


class Encoder:
    """For each field, the id of each category's `key`, or a count of buckets."""

    def __init__(self, rules: dict[str, dict[str, int] | int]) -> None:
        self.rules, self.__name__ = rules, ", ".join(rules)

    def __call__(self, rows: Columns, known: dict[str, _Ids] | None = None) -> Columns:
        """`known` keeps the ids that were worked out, for a later call."""
        ids = {} if known is None else known
        for name, rule in self.rules.items():
            if name not in ids or len(ids[name]) > _MOST_KNOWN:
                ids[name] = _Ids(rule)
        return self._each(rows, lambda name, column: ids[name].of(column))

    def spec(self, element: Tree) -> Tree:
        return self._each(element, lambda _, spec: Spec(spec.shape, ID))

    def _each(self, tree: Tree, change: Callable[[Any, Any], Any]) -> Tree:
        fields = by_path(tree, self.rules).items()
        leaves = [change(name, x) if name in self.rules else x for name, x in fields]
        return jax.tree.structure(tree).unflatten(leaves)


class Encoded(Source):
    """A source with some fields encoded. Once they are numbers, it can be held and resident."""

    def __init__(self, source: Source, encoder: Encoder) -> None:
        self.inner, self._encoder, self._spec = source, encoder, encoder.spec(source.spec())
        self.name = f"{source.name}.encode({encoder.__name__})"
        self.class_names, self.in_class_order = source.class_names, source.in_class_order
        self.skipped, self.max_readers = source.skipped, source.max_readers
        self.instant, self.columnar, self._whole = source.instant, source.columnar, Memo()
        self.is_mapped = source.is_mapped

    def __len__(self) -> int:
        return len(self.inner)

    def read(self, indices: np.ndarray) -> Columns:
        return self._encoder(self.inner.read(indices))

    def spec(self) -> Tree:
        return self._spec

    def locate(self, index: int) -> str:
        return self.inner.locate(index)

    def files(self) -> Sequence[str]:
        return self.inner.files()

    def sample(self, indices: np.ndarray) -> Columns:
        return self.inner.sample(indices)

    def fingerprint(self) -> Any:
        inner = self.inner.fingerprint()
        if inner is None and len(self):
            inner = self.inner.read(np.array([0, len(self) - 1]))
        return inner, self._encoder.rules

    @property
    def can_be_held(self) -> bool:
        return self.inner.can_be_held

    def nbytes(self) -> int | None:
        specs = jax.tree.leaves(self._spec)
        if self.can_be_held and all(
            trees.is_numeric(s.dtype) and None not in s.shape for s in specs
        ):
            return len(self) * sum(spec.nbytes for spec in specs)
        return self.inner.nbytes()

    def columns(self) -> Columns:
        def read_all() -> Columns:
            if self.instant:
                return self._encoder(self.inner.columns())
            pieces = np.split(np.arange(len(self)), range(ROWS_AT_ONCE, len(self), ROWS_AT_ONCE))
            known: dict[str, _Ids] = {}
            parts = [self._encoder(self.inner.read(piece), known) for piece in pieces]
            return columns.merge(parts, None, self.name)

        return self._whole.get(None, read_all)
