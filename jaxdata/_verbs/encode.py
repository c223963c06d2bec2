"""`vocabulary` and `encode`, which turn categories into integers."""

import collections
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, cast

import numpy as np

from jaxdata._adapters.transformed import transformed
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._verbs import categories, recipes
from jaxdata._verbs.executor import Request
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import HostWork, Specs, Stage, Unary


@dataclasses.dataclass(frozen=True, eq=False)
class Encode(HostWork, Unary):
    encoder: categories.Encoder

    in_order = keeps_all = transforms = True

    def describe(self) -> str:
        return f"encode({self.encoder.__name__})"

    def signature(self) -> None:
        return None

    def count_elements(self) -> int | None:
        return self.parent.length

    def spec(self, specs: Specs) -> Tree:
        return self.encoder.spec(specs.of(self.parent))

    def fetch(self, request: Request) -> Future:
        above = request.ask(self.parent, request.rows)
        return request.finish(
            request.timed("host_map_seconds", self.encoder), [above], self.encoder
        )

    @property
    def instant(self) -> bool:
        return False


def encode(stage: Stage, fields: Mapping[str, Sequence[Any] | int]) -> Stage:
    """Where it can, it encodes the source itself, which may then stay on the device."""
    if not (isinstance(fields, Mapping) and fields):
        raise TypeError(
            "encode takes a dict, as in {'city': ds.vocabulary('city'), 'user': 1000}. "
            f"Got {fields!r}."
        )
    encoder = categories.Encoder({str(name): _rule(name, v) for name, v in fields.items()})
    if (read := _table_of(stage)) is None:
        return Encode(stage, encoder)
    encoded = {"source": transformed(read.source, encoder)}
    return recipes.rebuilt(stage, lambda step: encoded if step is read else {})


def _rule(field: str, given: Any) -> dict[str, int] | int:
    if isinstance(given, numbers.Integral) and not isinstance(given, bool):
        if not 0 < int(given) <= np.iinfo(categories.ID).max:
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
        if ids.setdefault(categories.key(plain), number) != number:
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
        cells = categories.cells(categories.by_path(rows, [field])[field])
        # No NaN equals another, so each would be counted apart.
        counts.update([cell for cell in cells if cell == cell])
    found = sorted(value for value in counts if categories.key(value))
    if most is not None:
        found = sorted(sorted(found, key=counts.__getitem__, reverse=True)[:most])
    if all(isinstance(value, float) and value.is_integer() for value in found):
        return list(map(int, found))
    return [categories.key(v) if isinstance(v, np.generic) else v for v in found]


def _all_rows(stage: Any, field: str, run: Callable[[Stage], Any]) -> Iterator[Columns]:
    """Columns with the field of epoch 0's elements, in whatever order is quickest."""
    read = _table_of(stage)
    if read is None or recipes.batches(stage):
        with run(stage.only(field)) as blocks:
            yield from (block.columns for block in blocks)
        return
    categories.by_path(read.source.spec(), [field])
    rows, source = Rows.at(np.arange(stage.length)), read.source.only(field)
    while stage is not read and stage.length:
        rows, stage = stage.locate(rows), stage.parent
    indices = np.sort(rows.positions)
    for start in range(0, len(indices), categories.ROWS_AT_ONCE):
        yield source.read(indices[start : start + categories.ROWS_AT_ONCE])
