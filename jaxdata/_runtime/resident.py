"""Which sources are held whole, and their copies on devices."""

import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdata._plan import columns, narrowing, survey, trees
from jaxdata._plan.columns import Column, Columns
from jaxdata._plan.function import Memo
from jaxdata._plan.source import Source
from jaxdata._plan.stages import Stage
from jaxdata._runtime import machine
from jaxdata._runtime.threads import Settings

# A pass that reads less of a source than this does not repay loading all of it.
_LEAST_SHARE = 1 / 16
_TABLES: "weakref.WeakKeyDictionary[Source, Memo]" = weakref.WeakKeyDictionary()


class Table:
    """One column as a device keeps it: a flat row for each record, the same on every device."""

    def __init__(self, column: np.ndarray) -> None:
        self._column = column
        self._copies = Memo()

    def on(self, sharding: Any) -> jax.Array:
        def put() -> jax.Array:
            rows = narrowing.narrow(np.asarray(self._column), "a field")
            return jax.device_put(rows.reshape(len(rows), -1), sharding)

        return self._copies.get(sharding or Settings.current(), put)


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """Rows of a held column. They are gathered where they are needed, or not at all."""

    column: np.ndarray
    indices: np.ndarray
    table: Table | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape + self.column.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.column.dtype


def on_host(leaf: Column | Stored) -> Any:
    return columns.take(leaf.column, leaf.indices) if isinstance(leaf, Stored) else leaf


class Held:
    """A source that is wholly in memory, and perhaps resident on the devices too."""

    def __init__(self, source: Source, resident: bool) -> None:
        self._columns, self._treedef = jax.tree.flatten(source.columns())
        self.dense = not any(isinstance(column, columns.Ragged) for column in self._columns)
        self._tables: list[Table | None] = [None] * len(self._columns)
        if resident:
            self._tables = _TABLES.setdefault(source, Memo()).get(
                narrowing.x64(), lambda: [_table(column) for column in self._columns]
            )

    def rows(self, indices: np.ndarray) -> Columns:
        return self._treedef.unflatten(
            columns.take(column, indices)
            if isinstance(column, columns.Ragged)
            else Stored(column, indices, table)
            for column, table in zip(self._columns, self._tables, strict=True)
        )


def _table(column: Column) -> Table | None:
    if isinstance(column, columns.Ragged) or not (trees.is_numeric(column.dtype) and column.size):
        return None
    try:
        narrowing.narrow(column, "a field")
    except narrowing.NarrowingError:
        return None  # The value is an error only if its row and field are asked for.
    return Table(column)


@dataclasses.dataclass(frozen=True)
class Verdict:
    held: bool
    resident: bool
    reason: str


def decide(
    stage: Stage, forced: bool | None, device: Callable[[], Any] | None
) -> dict[Source, Verdict]:
    """Where each source is kept. `device` is None if no compiled program will run."""
    direct = survey.direct_sources(stage)
    verdicts = {}
    for source, records in survey.demand(stage).items():
        if source in direct:
            verdicts[source] = _decide(source, records, forced, device)
        else:
            reason = "read in batches, since host work comes before the device"
            verdicts[source] = Verdict(False, False, reason)
    return verdicts


def _decide(
    source: Source, records: float, forced: bool | None, device: Callable[[], Any] | None
) -> Verdict:
    if forced and source.can_be_held and len(source) and device is not None:
        return Verdict(True, True, "resident on the device, as resident=True asks")
    nbytes = source.nbytes()
    if nbytes is None:
        return Verdict(False, False, "read in batches")
    if not records or records < _LEAST_SHARE * len(source):
        return Verdict(False, False, "read in batches, since little of it is used")
    size = readable(nbytes)
    if forced is None and device is not None and nbytes <= machine.device_budget(device()):
        return Verdict(True, True, f"resident on the device ({size}, within a tenth of its memory)")
    if nbytes > machine.host_budget():
        return Verdict(False, False, f"read in batches ({size}, over a tenth of RAM)")
    if device is None:
        return Verdict(True, False, f"in host memory ({size})")
    why = "as resident=False asks" if forced is False else "over a tenth of the device's memory"
    return Verdict(True, False, f"in host memory and sent in batches ({size}, {why})")


def readable(nbytes: int) -> str:
    power = min(int(math.log10(max(nbytes, 1))) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
