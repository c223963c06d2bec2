"""`vocabulary` and `encode`, which turn categories into integers."""

import collections
import hashlib
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxdata._adapters.transformed import Transform, transformed
from jaxdata._elements import columns
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata._verbs import recipes
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Columnwise, Specs, Stage

ID = np.dtype(np.int32)
ROWS_AT_ONCE = 8192
_BLAKE = hashlib.blake2b(digest_size=8)
Rule = dict[str, int] | int
"""The id of each category's `key`, or a count of buckets."""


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


def _buckets(texts: list[str], count: int) -> np.ndarray:
    """Trained models depend on this, so it must never change."""
    digests = bytearray()
    for text in texts:
        hasher = _BLAKE.copy()  # That takes half as long as making one.
        hasher.update(text.encode("utf-8", "surrogatepass"))
        digests += hasher.digest()
    present = np.fromiter(map(bool, texts), bool, len(texts))
    return np.where(present, np.frombuffer(digests, "<u8") % count, count).astype(ID)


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


def _ids(column: Column, rule: Rule) -> Column:
    if isinstance(column, Ragged):
        rows = columns.objects([_ids(row, rule) for row in column.rows.flat])
        return Ragged(rows.reshape(column.shape))
    values = cells(column)
    if isinstance(rule, dict) and set(map(type, values)) == {str}:
        found = map(rule.get, values, itertools.repeat(len(rule)))
        return np.fromiter(found, ID, len(values)).reshape(column.shape)
    firsts: dict[Any, int] = {}  # Each distinct value is worked on once, at its first place.
    places = np.fromiter(map(firsts.setdefault, values, itertools.count()), np.intp)
    texts = list(firsts if set(map(type, firsts)) == {str} else map(key, firsts))
    ids = np.empty(len(places), ID)
    ids[places == np.arange(len(places))] = (
        _buckets(texts, rule) if isinstance(rule, int) else [rule.get(t, len(rule)) for t in texts]
    )
    return ids[places].reshape(column.shape)


class Encoder(Transform):
    instant = True

    def __init__(self, rules: dict[str, Rule], needs_all: bool = True) -> None:
        self.rules, self._needs_all = rules, needs_all
        self.__name__ = ", ".join(rules)
        self.suffix = f".encode({self.__name__})"

    def __call__(self, rows: Columns) -> Columns:
        return self._each(rows, lambda name, column: _ids(column, self.rules[name]))

    def spec(self, element: Tree) -> Tree:
        return self._each(element, lambda _, spec: Spec(spec.shape, ID))

    def inputs(self, field: str) -> list[str]:
        return [field] * any(f"{name}/".startswith(f"{field}/") for name in self.rules)

    def fingerprint(self) -> Any:
        return self.rules

    def narrowed(self) -> "Encoder":
        return Encoder(self.rules, needs_all=False)

    def _each(self, tree: Tree, change: Callable[[Any, Any], Any]) -> Tree:
        fields = by_path(tree, self.rules if self._needs_all else ()).items()
        leaves = [change(name, x) if name in self.rules else x for name, x in fields]
        return jax.tree.structure(tree).unflatten(leaves)


class Encode(Columnwise):
    encoder: Encoder

    keeps_all = transforms = True
    instant = False

    def describe(self) -> str:
        return f"encode({self.encoder.__name__})"

    def spec(self, specs: Specs) -> Tree:
        return self.encoder.spec(specs.of(self.parent))

    def apply(self, rows: Columns) -> Columns:
        return self.encoder(rows)


def encode(stage: Stage, fields: Mapping[str, Sequence[Any] | int]) -> Stage:
    """Where it can, it encodes the source itself, which may then stay on the device."""
    if not (isinstance(fields, Mapping) and fields):
        raise TypeError(
            "encode takes a dict, as in {'city': ds.vocabulary('city'), 'user': 1000}. "
            f"Got {fields!r}."
        )
    encoder = Encoder({str(name): _rule(name, v) for name, v in fields.items()})
    if (read := _table_of(stage)) is None:
        return Encode(stage, encoder)
    encoded = {"source": transformed(read.source, encoder)}
    return recipes.rebuilt(stage, lambda step: encoded if step is read else {})


def _rule(field: str, given: Any) -> Rule:
    if isinstance(given, numbers.Integral) and not isinstance(given, bool):
        if not 0 < int(given) <= np.iinfo(ID).max:
            raise ValueError(f"{field!r} needs from 1 to 2**31 - 1 buckets. Got {given}.")
        return int(given)
    # A set has another order in each process, and a dict's ids would be ignored.
    if isinstance(given, str | bytes) or not isinstance(given, Sequence | np.ndarray):
        raise TypeError(
            f"encode needs a list of categories or a count of hash buckets for {field!r}. "
            f"Got a {type(given).__name__}."
        )
    ids: dict[str, int] = {}
    for number, value in enumerate(given):
        plain = value.item() if isinstance(value, np.number | np.bool_) else value
        if ids.setdefault(key(plain), number) != number:
            raise ValueError(f"The vocabulary of {field!r} has {value!r} twice.")
    return ids


def _table_of(stage: Stage) -> Read | None:
    """The source, if it knows its fields and the elements are its records, or batches of them."""
    while not (stage.is_stream or stage.on_host) and (stage.selects or stage.batch_size):
        stage = stage.parents[0]
    plain = isinstance(stage, Read) and not stage.origin and stage.source.spec() is not None
    return cast(Read, stage) if plain else None


def vocabulary(
    stage: Stage, field: str, most: int | None, run: Callable[[Stage], Any]
) -> list[Any]:
    """`run(stage)` is a context that gives the blocks of epoch 0."""
    if stage.endless:
        raise ValueError("This Dataset never ends. Take its vocabulary before repeat.")
    counts: collections.Counter[Any] = collections.Counter()
    for rows in _all_rows(stage, field, run):
        values = cells(by_path(rows, [field])[field])
        # No NaN equals another, so each would be counted apart.
        counts.update([value for value in values if value == value])
    found = sorted(value for value in counts if key(value))
    if most is not None:
        found = sorted(sorted(found, key=counts.__getitem__, reverse=True)[:most])
    if all(isinstance(value, float) and value.is_integer() for value in found):
        return list(map(int, found))
    return [key(v) if isinstance(v, np.generic) else v for v in found]


def _all_rows(stage: Any, field: str, run: Callable[[Stage], Any]) -> Iterator[Columns]:
    """Columns with the field of epoch 0's elements, in whatever order is quickest."""
    read = _table_of(stage)
    if read is None or recipes.batches(stage):
        with run(stage.only(field)) as blocks:
            yield from (block.columns for block in blocks)
        return
    by_path(read.source.spec(), [field])
    source = read.source.only(field)
    indices = np.sort(recipes.records(stage, np.arange(stage.length)))
    for start in range(0, len(indices), ROWS_AT_ONCE):
        yield source.read(indices[start : start + ROWS_AT_ONCE])
