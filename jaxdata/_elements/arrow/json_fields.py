"""JSON states no types, so each field's is learned from values, and others are held to it."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._elements.arrow import arrow_columns
from jaxdata._elements.arrow.arrow_types import FieldStats, below, replaced
from jaxdata._storage.faults import Refused

_WORDS = {
    bool: "true or false",
    int: "an integer",
    float: "a float",
    str: "text",
    list: "a list",
    dict: "an object",
}
_TYPES: dict[Any, pa.DataType] = {
    None: pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
}
_FORCED = {"b": bool, "i": int, "u": int, "f": float, "V": float}
_NULL = type(None)
_MOST_KEYS = 10_000
_MOST_SPARSITY = 100
_MOST_DEPTH = 30
EXACT_IN_FLOAT = 2**53


class WrittenFloat(float):
    """A number that remembers its digits, since as text 1.10 is not 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text


class JsonRules:
    """What the user asked for, and what has been seen."""

    def __init__(
        self, chosen: Sequence[str] | None, dtypes: Mapping[str, np.dtype], fill: Mapping[str, Any]
    ) -> None:
        self.chosen, self.dtypes, self.fill, self.stats = chosen, dtypes, fill, FieldStats()

    def keeps(self, path: str) -> bool:
        return self.chosen is None or any(
            f"{path}/".startswith(f"{name}/") or name.startswith(f"{path}/") for name in self.chosen
        )


class JsonField:
    """One place in the records. The usual kind of value there wins over stray ones."""

    def __init__(self, rules: JsonRules, path: str = "", depth: int = 0, rank: int = 0) -> None:
        self._rules, self.path, self._depth, self._rank = rules, path, depth, rank
        self.votes: collections.Counter[type] = collections.Counter()
        self.keys: dict[str, JsonField] = {}
        self.item: JsonField | None = None
        self.seen = self._nans = 0
        self.kind: type | None = None
        self._as_json = False

    def child(self, key: str) -> "JsonField":
        if key not in self.keys:
            self.keys[key] = JsonField(
                self._rules, below(self.path, key), self._depth + 1, self._rank
            )
        return self.keys[key]

    def see(self, values: list[Any], siblings: int = 0) -> None:
        """Values of several rows, or of those among `siblings` items of one list that have one."""
        kinds = collections.Counter(map(type, values))
        self.seen += len(values)
        for kind in {dict, list}.intersection(kinds) if self._depth < _MOST_DEPTH else ():
            # An empty one may stand where other lines have anything.
            full = [value for value in values if type(value) is kind and value]
            kinds[kind] = len(full)
            (self._see_objects if kind is dict else self._see_lists)(full, siblings)
        if float in kinds:
            self._nans += sum(value != value for value in values)
        del kinds[_NULL]
        self.votes.update(kinds)

    def _see_objects(self, objects: list[dict[str, Any]], siblings: int) -> None:
        if self._rules.dtypes.get(self.path) is arrow_columns.TEXT:
            return
        by_key = collections.defaultdict(list)
        for each in objects:
            for key, value in each.items():
                by_key[key].append(value)
        for key, values in by_key.items():
            if key in self.keys or self._rules.keeps(below(self.path, key)):
                self.child(key).see(values, siblings)

    def _see_lists(self, lists: list[list[Any]], siblings: int) -> None:
        self.item = self.item or JsonField(self._rules, self.path, self._depth + 1, self._rank + 1)
        if not lists:
            return
        self._rules.stats.sizes.setdefault((self.path, self._rank), len(lists[0]))
        if siblings and (len(lists) < siblings or len(set(map(len, lists))) > 1):
            self._rules.stats.uneven.add(self.path)
        items = list(itertools.chain.from_iterable(lists))
        if siblings or {dict, list}.isdisjoint(map(type, items)):
            self.item.see(items, len(items))
        else:
            for each in lists:
                self.item.see(each, len(each))

    def walk(self) -> Iterator["JsonField"]:
        yield self
        for inner in filter(None, [*self.keys.values(), self.item]):
            yield from inner.walk()

    def add(self, keys: list[str]) -> None:
        """Makes room for a field that no line has shown."""
        if self.item is not None and self.votes[list]:
            self.item.add(keys)
        elif keys:
            self.votes[dict] += 0
            self.child(keys[0]).add(keys[1:])

    def settle(self, slots: int, more: bool, named: bool = True) -> pa.DataType:
        """Its type, if it could have had `slots` values. With `more`, unseen lines may follow."""
        rules, votes, rank = self._rules, self.votes.copy(), self._rank
        if 0 < self._nans < votes.total():  # Python writes NaN for a missing value of any kind.
            votes -= collections.Counter({float: self._nans})
        if float in votes:
            votes[float] += votes.pop(int, 0)
        dtype, fill = rules.dtypes.get(self.path), rules.fill.get(self.path)
        asked = dtype is arrow_columns.TEXT
        self.kind = max(votes, key=votes.__getitem__, default=None)
        unknown = more and not votes.total() and dtype is None and fill is None
        mixed = unknown or bool(votes[str] and (votes[list] or votes[dict]))
        kind: pa.DataType
        if self.kind is dict:
            slots -= votes.total() - votes[dict]
            usual = sum(field.seen for field in self.keys.values()) / max(slots, 1)
            if len(self.keys) > _MOST_KEYS + _MOST_SPARSITY * usual:
                raise Refused(
                    f"The objects at {self.path!r} have {len(self.keys):,} keys that few of them "
                    f"share, and the limit is {_MOST_KEYS:,}. Choose some in columns, or keep "
                    f"them as JSON text with dtypes={{{self.path!r}: str}}."
                )
            kind = pa.struct({key: f.settle(slots, more) for key, f in self.keys.items()})
        elif self.kind is list and self.item is not None:
            kind = pa.list_(self.item.settle(self.item.seen, more, named=False))
        else:
            if dtype is not None:
                self.kind = _FORCED.get(dtype.kind, str)
            elif self.kind is None and more:
                self.kind = str if isinstance(fill, str | None) else float
            if slots > votes.total():
                rules.stats.holes.add(self.path)
            unsigned = dtype == np.uint64
            kind = pa.uint64() if unsigned else _TYPES.get(self.kind, pa.large_string())
        self._as_json = (
            (asked and (self.kind is not list or len(+votes) > 1))
            or (named and bool(rank) and mixed)
            or (named and rules.stats.is_text(kind, self.path, rank, asked))
            or self._depth >= _MOST_DEPTH
        )
        return pa.large_string() if self._as_json else kind

    def conformed(self, value: Any) -> Any:
        """A value that Arrow takes as this field's type with no change, or an error that says why
        there is none. Text is UTF-8, which may hold half of a surrogate pair."""
        kind, own = float if type(value) is WrittenFloat else type(value), self.kind
        if self._as_json and value is not None:
            value, kind, own = (
                getattr(value, "text", None) or arrow_columns.as_json(value),
                str,
                str,
            )
        if kind is own is str:
            return value.encode(errors="surrogatepass")
        if kind is own is dict:
            for key in value.keys() - self.keys.keys():
                if not _is_blank(value[key]) and self._rules.keeps(name := below(self.path, key)):
                    raise Refused(
                        f"it has a field {name!r} that the lines looked at beforehand lack. Name "
                        f"the fields that you want in columns, or add dtypes={{{name!r}: str}} or "
                        "float. For plain files, skip_bad=True looks at every line."
                    )
            return {k: self.keys[k].conformed(v) for k, v in value.items() if k in self.keys}
        if kind is own is list and self.item is not None:
            return list(map(self.item.conformed, value))
        if (self.path or own is not dict) and (value in (None, [], {}) or value != value):
            return None
        what = f"its {self.path!r}" if self.path else "it"
        advice = f"Pass dtypes={{{self.path!r}: "
        forced = self.path in self._rules.dtypes
        numbers = (bool, int, float) if forced or own is bool is kind else (int, float)
        if own is None or kind not in numbers or own not in numbers:
            usual = _WORDS[own] if own and self.votes else "nothing"
            fix = "float" if kind in (int, float) and not self.votes else "str"
            found = _WORDS.get(kind, "null")
            fix = f" {advice}{fix}}}." if self.path else ""
            raise ValueError(f"{what} holds {found}, and other lines {usual}.{fix}")
        least = 0 if forced and self._rules.dtypes[self.path].kind == "u" else -(2**63)
        if own is float:
            fits = kind is float or abs(value) <= (1e308 if forced else EXACT_IN_FLOAT)
        else:
            fits = least <= value < least + 2**64 and own(value) == value
        if not fits:
            fix = "float" if kind is float else "str"
            raise Refused(f"{what} does not fit in {_TYPES[own]}. {advice}{fix}}}.")
        return own(value)


def _is_blank(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value
    return all(map(_is_blank, inner)) if isinstance(value, dict | list) else value is None


def array(root: JsonField, kind: pa.DataType, values: list[Any]) -> pa.Array:
    raw = replaced(kind, pa.types.is_large_string, pa.large_binary())
    return pa.array(map(root.conformed, values), raw).cast(kind, safe=False)
