"""Which sources are held whole, and their copies on devices."""

import dataclasses
import math
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxdata._plan import columns, narrowing, survey, trees
from jaxdata._plan.columns import Column, Columns
from jaxdata._plan.function import Memo
from jaxdata._plan.source import Source
from jaxdata._plan.stages import Stage
from jaxdata._runtime import machine, placement
from jaxdata._runtime.local_rows import Local
from jaxdata._runtime.threads import Settings

# A pass that reads less of a source than this does not repay loading all of it.
_LEAST_SHARE = 1 / 16
_TABLES: "weakref.WeakKeyDictionary[Source, Memo]" = weakref.WeakKeyDictionary()
_TOO_LARGE: "weakref.WeakSet[Source]" = weakref.WeakSet()


class DidNotFit(MemoryError):
    """A device ran out of memory for a source."""

    def __init__(self, source: Source) -> None:
        super().__init__(
            f"{source.name} does not fit in the device's free memory. "
            "Leave out resident=True to have it sent in batches."
        )
        self._source = source

    def give_up(self) -> str:
        """Frees the source's tables and keeps it on the host from now on. Returns the warning."""
        _TABLES.pop(self._source, None)
        _TOO_LARGE.add(self._source)
        return (
            f"{self._source.name} does not fit in the device's free memory, so it is sent in "
            "batches. prefetch_to_device(resident=False) does that without this warning."
        )


class Table:
    """One column as a device keeps it: a flat row for each record, the same on every device."""

    def __init__(self, column: np.ndarray, source: Source) -> None:
        self._column, self._source = column, weakref.ref(source)
        self._copies = Memo()

    def on(self, sharding: Any) -> jax.Array:
        return self._copies.get(sharding or Settings.current(), lambda: self._put(sharding))

    def _put(self, sharding: Any) -> jax.Array:
        rows = narrowing.narrow(np.asarray(self._column), "a field")
        try:
            return placement.put(rows.reshape(len(rows), -1), sharding).block_until_ready()
        except (MemoryError, RuntimeError, ValueError) as error:
            exhausted = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            if exhausted and (source := self._source()) is not None:
                raise DidNotFit(source) from error
            raise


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


def on_host(leaf: Column | Stored | Local) -> Any:
    if isinstance(leaf, Local):
        return leaf.with_gaps()
    return columns.take(leaf.column, leaf.indices) if isinstance(leaf, Stored) else leaf


class Held:
    """A source that is wholly in memory, and perhaps resident on the devices too."""

    def __init__(self, source: Source, resident: bool) -> None:
        self._columns, self._treedef = jax.tree.flatten(source.columns())
        self.dense = not any(isinstance(column, columns.Ragged) for column in self._columns)
        self.tables: list[Table | None] = [None] * len(self._columns)
        if resident:
            # A cache of random draws has other columns once a restore has changed its seeds.
            key = (narrowing.x64(), *map(id, self._columns))
            self.tables, _ = _TABLES.setdefault(source, Memo()).get(
                key, lambda: ([_table(column, source) for column in self._columns], self._columns)
            )

    def rows(self, indices: np.ndarray) -> Columns:
        return self._treedef.unflatten(
            columns.take(column, indices)
            if isinstance(column, columns.Ragged)
            else Stored(column, indices, table)
            for column, table in zip(self._columns, self.tables, strict=True)
        )


def _table(column: Column, source: Source) -> Table | None:
    if isinstance(column, columns.Ragged) or not (trees.is_numeric(column.dtype) and column.size):
        return None
    try:
        narrowing.narrow(column, "a field")
    except narrowing.NarrowingError:
        return None  # The value is an error only if its row and field are asked for.
    return Table(column, source)


@dataclasses.dataclass(frozen=True)
class Verdict:
    held: bool
    resident: bool
    reason: str


def hold(verdicts: dict[Source, Verdict]) -> dict[Source, Held]:
    return {source: Held(source, v.resident) for source, v in verdicts.items() if v.held}


def is_all(stage: Stage, held: Mapping[Source, Held]) -> bool:
    """Whether every element is gathered on the devices, with no work on the host."""
    return not any(step.on_host and step.parents for step in stage.walk()) and all(
        s in held and held[s].dense and any(held[s].tables) for s in survey.sources(stage)
    )


def upload(source: Source, sharding: Any, forced: bool) -> bool:
    """Makes all of a source resident now, and says whether it fitted."""
    try:
        for table in filter(None, Held(source, True).tables):
            table.on(sharding)
    except DidNotFit as error:
        if forced:
            raise
        warnings.warn(error.give_up(), stacklevel=1)
        return False
    return True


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
    fits = device is not None and nbytes <= machine.device_budget(device())
    if forced is None and fits and source not in _TOO_LARGE:
        return Verdict(True, True, f"resident on the device ({size}, within a tenth of its memory)")
    if nbytes > machine.host_budget():
        return Verdict(False, False, f"read in batches ({size}, over a tenth of RAM)")
    if device is None:
        return Verdict(True, False, f"in host memory ({size})")
    why = "as resident=False asks" if forced is False else "too large for the device"
    return Verdict(True, False, f"in host memory and sent in batches ({size}, {why})")


def readable(nbytes: int) -> str:
    power = min(int(math.log10(max(nbytes, 1))) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
