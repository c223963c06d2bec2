"""Categories to integers, a column at a time."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.transformed import Transform
from jaxdata._elements import columns
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec, Tree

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


class Encoder(Transform):
    """`rules` has, for each field, the id of each category's `key`, or a count of buckets."""

    instant = True

    def __init__(
        self,
        rules: dict[str, dict[str, int] | int],
        needs_all: bool = True,
        known: dict[str, _Ids] | None = None,
    ) -> None:
        self.rules, self._needs_all, self._known = rules, needs_all, known
        self.__name__ = ", ".join(rules)
        self.suffix = f".encode({self.__name__})"

    def __call__(self, rows: Columns) -> Columns:
        ids = {} if self._known is None else self._known
        for name, rule in self.rules.items():
            if name not in ids or len(ids[name]) > _MOST_KNOWN:
                ids[name] = _Ids(rule)
        return self._each(rows, lambda name, column: ids[name].of(column))

    def spec(self, element: Tree) -> Tree:
        return self._each(element, lambda _, spec: Spec(spec.shape, ID))

    def inputs(self, field: str) -> list[str]:
        return [field] * any(f"{name}/".startswith(f"{field}/") for name in self.rules)

    def fingerprint(self) -> Any:
        return self.rules

    def narrowed(self) -> "Encoder":
        return Encoder(self.rules, needs_all=False)

    def for_loading(self) -> "Encoder":
        return Encoder(self.rules, self._needs_all, known={})

    def _each(self, tree: Tree, change: Callable[[Any, Any], Any]) -> Tree:
        fields = by_path(tree, self.rules if self._needs_all else ()).items()
        leaves = [change(name, x) if name in self.rules else x for name, x in fields]
        return jax.tree.structure(tree).unflatten(leaves)
