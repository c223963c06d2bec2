"""The layout of `read_json_lines`. JSON states no types, so each field's is learned."""

import collections
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._plan import columns
from jaxdata._plan.columns import Column, Columns
from jaxdata._plan.trees import Spec, Tree
from jaxdata._sources import wording
from jaxdata._sources.corpora import text
from jaxdata._sources.formats.limits import Refused

Path = tuple[str, ...]
_DTYPES: dict[type, Any] = {bool: bool, int: np.int64, float: np.float64, str: object}
_WORDS = {bool: "true or false", int: "an integer", float: "a float", str: "text"}
_NULL = type(None)
_EXACT_IN_FLOAT = 2**53


@dataclasses.dataclass
class _Field:
    kind: type | None = None
    rank: int = 0
    inner: tuple[int, ...] = ()
    """The sizes after the first in the first value, which empty lists get too."""
    present: int = 0
    holes: bool = False
    forced: np.dtype | None = None
    votes: collections.Counter[tuple[type, int]] = dataclasses.field(
        default_factory=collections.Counter
    )
    """How many values had each kind and rank. The usual one wins over stray lines."""
    has_floats: bool = False

    @property
    def dtype(self) -> np.dtype:
        if self.forced is not None:
            return self.forced
        return np.dtype(
            _DTYPES[float if self.holes and self.kind is not str else self.kind or float]
        )


class JsonLines(text.TextLines):
    reader = "read_json_lines"
    keep_blank = False
    surveyed = 100_000

    def __init__(
        self, chosen: Sequence[str] | None, dtypes: Mapping[str, Any], encoding: str | None
    ) -> None:
        super().__init__(encoding)
        self._chosen = chosen
        self._forced = {name: _dtype(name, wanted) for name, wanted in dtypes.items()}
        self.options = (encoding, chosen, {name: d.str for name, d in self._forced.items()})
        self._fields: dict[Path, _Field] = {}
        self._count = 0
        self._keys: dict[str, None] = {}

    def _leaves(self, record: bytes, learning: bool = False) -> dict[Path, Any]:
        try:
            value = json.loads(text.decoded(record))
            if isinstance(value, dict) and self._chosen is not None:
                self._keys |= dict.fromkeys(value) if learning else {}
                value = {key: value[key] for key in self._chosen if key in value}
            return dict(_flat(value, ()))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}. "
                "Each line must hold one whole value, with no comma after it. For a file that is "
                "one JSON list, use Dataset.from_source(json.load(file))."
            ) from None
        except RecursionError:
            raise ValueError("it is nested too deeply.") from None

    def learn(self, record: bytes) -> None:
        leaves = self._leaves(record, learning=True)
        self._count += 1
        for path, value in leaves.items():
            field = self._fields.setdefault(path, _Field())
            shape, kinds = _inspect(value)
            field.present += value is not None
            field.holes |= bool(shape) and _NULL in kinds
            field.has_floats |= float in kinds
            if not field.votes:
                field.rank, field.inner = max(field.rank, len(shape)), shape[1:]
            if kind := next((kind for kind in (str, float, int, bool) if kind in kinds), None):
                field.votes[int if kind is float else kind, len(shape)] += 1

    def survey(self, records: Any, name: str) -> None:
        super().survey(records, name)
        # A null, an empty list or a stray value may stand where other lines have objects.
        kept: dict[Path, _Field] = {}
        above: set[Path] = set()
        for path, field in sorted(
            self._fields.items(), key=lambda item: (-item[1].votes.total(), -len(item[0]))
        ):
            own = {path[:end] for end in range(len(path))}
            if path not in above and own.isdisjoint(kept):
                kept[path], above = field, above | own
        self._fields = kept
        known = {"/".join(path): path for path in self._fields}
        for key, dtype in self._forced.items():
            if key not in known and key not in (self._chosen or ()):
                raise ValueError(f"dtypes: {wording.unknown('field', key, name, known)}")
            self._fields.setdefault(known.get(key, (key,)), _Field()).forced = dtype
        for key in self._chosen or ():
            if not any(path[:1] == (key,) for path in self._fields):
                raise ValueError(f"columns: {wording.unknown('field', key, name, self._keys)}")
        if not self._fields:
            raise ValueError(f"The lines of {name} hold no fields.")
        for field in self._fields.values():
            for (kind, rank), _ in field.votes.most_common(1):
                field.kind, field.rank = float if kind is int and field.has_floats else kind, rank
                field.inner = (*field.inner, *[0] * rank)[: max(rank - 1, 0)]
            field.holes |= not field.rank and field.present < self._count

    def spec(self) -> Tree:
        return _nested({p: Spec((None,) * f.rank, f.dtype) for p, f in self._fields.items()})

    def columns(self, records: list[bytes]) -> Columns:
        rows = [self._leaves(record) for record in records]
        for row in rows:
            for path in row.keys() - self._fields.keys():
                if not path or _inspect(row[path])[1] - {_NULL}:
                    raise self._unexpected(path)
        return _nested(
            {
                path: _column([row.get(path) for row in rows], field, "/".join(path))
                for path, field in self._fields.items()
            }
        )

    def _unexpected(self, path: Path) -> ValueError:
        if not path or () in self._fields or any(own[: len(path)] == path for own in self._fields):
            what = f"its {'/'.join(path)!r}" if path else "it"
            return ValueError(f"{what} is an object in some lines and not in others.")
        return Refused(
            f"it has a field {'/'.join(path)!r} that the lines looked at beforehand lack. Name "
            "the fields that you want in columns, and give this one's dtype in dtypes."
        )


def _dtype(name: str, wanted: Any) -> np.dtype:
    dtype = np.dtype(wanted)
    if dtype.kind not in "biufUOT":
        raise ValueError(f"dtypes[{name!r}] must be a number's dtype, bool or str. Got {wanted!r}.")
    return dtype if dtype.kind in "biuf" else np.dtype(object)


def _flat(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """As in tfds, a list of objects becomes an object of lists."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if isinstance(inner, dict | list):
                yield from _flat(inner, (*path, key))
            else:
                yield (*path, key), inner
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        items = [dict(_flat(item, path)) for item in value]
        for inner in dict.fromkeys(inner for item in items for inner in item):
            yield inner, [item.get(inner) for item in items]
    else:
        yield path, value


def _inspect(value: Any) -> tuple[tuple[int, ...], set[type]]:
    """The shape by the first items, and the types of all."""
    if not isinstance(value, list):
        return (), {type(value)}
    kinds = set(map(type, value))
    if list not in kinds:
        return (len(value),), kinds
    shapes, each = zip(*map(_inspect, value), strict=True)
    return (len(value), *max(shapes, key=len)), set().union(*each)


def _column(values: list[Any], field: _Field, name: str) -> Column:
    if not field.rank:
        return _array(values, field, 1, name)
    empty = np.empty((0, *field.inner), field.dtype)
    rows = [empty if v in (None, []) else _array(v, field, field.rank, name) for v in values]
    return columns.stack_rows(rows)


def _array(value: Any, field: _Field, rank: int, name: str) -> np.ndarray:
    what, dtype = f"its {name!r}" if name else "it", field.dtype
    (shape, kinds), advice = _inspect(value), f"Pass dtypes={{{name!r}: "
    uneven = "Leave it out with columns, or parse the lines of read_text_lines in a host map."
    if len(shape) != rank or dict in kinds:
        raise ValueError(f"{what} is nested otherwise than in earlier lines. {uneven}")
    items = np.array(value, object)
    if items.ndim != rank:
        raise Refused(f"{what} holds lists of unequal length, which no array can. {uneven}")
    if dtype.hasobject and (kinds <= {str, _NULL} or field.forced is not None):
        return items if kinds <= {str} else np.frompyfunc(_as_text, 1, 1)(items)
    alike = {bool} if field.kind is bool else {int, float}
    odd = kinds - {_NULL} - ({str} if dtype.hasobject else alike)
    if odd - ({bool, int, float} if field.forced is not None else set()):
        was = _WORDS[field.kind or float]
        raise ValueError(f"{what} holds {_WORDS[odd.pop()]}, and earlier {was}. {advice}str}}.")
    if _NULL in kinds:
        items[np.equal(items, None)] = math.nan  # type: ignore[call-overload]
    try:
        with np.errstate(over="raise"):
            array = items.astype(dtype)
        fits = dtype.kind == "f" or kinds == {int if dtype.kind == "i" else bool}
        fits = fits or bool((array == items).all())
    except (ValueError, OverflowError, FloatingPointError):
        fits = False
    if not fits:
        fix = "float" if kinds & {float, _NULL} else "str"
        raise Refused(f"{what} is missing or does not fit in {dtype}. {advice}{fix}}}.")
    rounded = field.forced is None and dtype.kind == "f" and int in kinds
    if rounded and any(type(x) is int and abs(x) > _EXACT_IN_FLOAT for x in items.flat):
        raise Refused(f"{what} is an integer that a float field would round. {advice}str}}.")
    return array


def _as_text(item: Any) -> str:
    return item if isinstance(item, str) else "" if item is None else json.dumps(item)


def _nested(leaves: dict[Path, Any]) -> Tree:
    if () in leaves:
        return leaves[()]
    tree: dict[str, Any] = {}
    for (*above, key), leaf in leaves.items():
        node = tree
        for part in above:
            node = node.setdefault(part, {})
        node[key] = leaf
    return tree
