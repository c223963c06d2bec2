"""Which sources are held whole, and their copies on devices."""

import functools
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._device import sharding
from jaxdata._elements import columns, narrowing, trees
from jaxdata._elements.columns import Column, Columns, LazyGather
from jaxdata._elements.pages import Pages
from jaxdata._threads import machine
from jaxdata._threads.memo import Memo
from jaxdata._verbs import recipes
from jaxdata._verbs.stage import Stage

# A pass that reads less of a source than this does not repay loading all of it.
_LEAST_SHARE = 1 / 16
_LOCK = threading.RLock()
_TABLES: "weakref.WeakKeyDictionary[BuiltinSource, dict[Any, Any]]" = weakref.WeakKeyDictionary()
_TOO_LARGE: "weakref.WeakSet[BuiltinSource]" = weakref.WeakSet()


class DidNotFit(MemoryError):
    """A device ran out of memory for a source."""

    def __init__(self, source: BuiltinSource) -> None:
        super().__init__(
            f"{source.name} does not fit in the device's free memory. "
            "Leave out resident=True to have it sent in batches."
        )
        self._source = source

    def give_up(self) -> None:
        """Frees the source's tables, and keeps it on the host from now on."""
        _TABLES.pop(self._source, None)
        machine.leave_devices(self._source)
        _TOO_LARGE.add(self._source)
        warnings.warn(
            f"{self._source.name} does not fit in the device's free memory, so it is sent in "
            "batches. prefetch_to_device(resident=False) does that without this warning.",
            stacklevel=4,
        )


class DeviceTable:
    """One column as a device keeps it: a flat row for each record, or for each of its `Pages`.

    A device has one copy, whatever the shardings that it is part of.
    """

    def __init__(self, column: np.ndarray | Pages, source: BuiltinSource) -> None:
        self.column, self._source = column, weakref.ref(source)
        self._copies, self._views = Memo(), Memo()

    @property
    def is_sent(self) -> bool:
        return bool(self._copies.values())

    def on(self, everywhere: Any) -> jax.Array:
        """`everywhere` is a replicated sharding, or None for the default device."""
        if everywhere is None:
            return self._on_devices([sharding.default_device()])[0]

        def view() -> jax.Array:
            copies = self._on_devices(everywhere.addressable_devices)
            return jax.make_array_from_single_device_arrays(copies[0].shape, everywhere, copies)

        return self._views.get(everywhere, view)

    def _on_devices(self, devices: Iterable[Any]) -> list[jax.Array]:
        @functools.cache
        def rows() -> np.ndarray:
            narrowed = narrowing.narrow(np.asarray(self.column), "a field")
            return narrowed.reshape(len(narrowed), -1)

        def put(device: Any) -> jax.Array:
            try:
                # Put there as the default device, the copy commits no program to it.
                with jax.set_mesh(None), jax.default_device(device):
                    return sharding.put(rows(), None).block_until_ready()
            except (MemoryError, RuntimeError, ValueError) as error:
                exhausted = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
                if exhausted and (source := self._source()) is not None:
                    raise DidNotFit(source) from error
                raise

        return [self._copies.get(device, functools.partial(put, device)) for device in devices]


class HeldColumns:
    """A source that is wholly in memory, and perhaps resident on the devices too."""

    def __init__(self, source: BuiltinSource, resident: bool) -> None:
        self._columns, self._treedef = jax.tree.flatten(source.columns())
        self.dense = not any(isinstance(column, columns.Ragged) for column in self._columns)
        self.tables = _tables(source, self._columns) if resident else [None] * len(self._columns)

    def rows(self, indices: np.ndarray) -> Columns:
        return self._treedef.unflatten(
            columns.take(column, indices)
            if isinstance(column, columns.Ragged) and not table
            else LazyGather(table.column if table else column, indices, table)
            for column, table in zip(self._columns, self.tables, strict=True)
        )


def _tables(source: BuiltinSource, whole: list[Column]) -> list[DeviceTable | None]:
    """Those of earlier passes, for the columns that are the same. The rest are let go.

    A cache of random draws has other columns once a restore has changed its seeds.
    """
    keys = [
        (id(column), narrowing.device_dtype(getattr(column, "dtype", np.dtype(object))))
        for column in whole
    ]
    with _LOCK:
        before = _TABLES.get(source, {})
        # Each column is kept beside its table, so that its id stays its own.
        _TABLES[source] = now = {
            key: before.get(key) or (column, _table(column, source))
            for key, column in zip(keys, whole, strict=True)
        }
    return [now[key][1] for key in keys]


def _table(column: Column, source: BuiltinSource) -> DeviceTable | None:
    if isinstance(column, columns.Ragged):
        return DeviceTable(Pages(column), source) if Pages.can_hold(column) else None
    if not (trees.is_numeric(column.dtype) and column.size):
        return None
    try:
        narrowing.narrow(column, "a field")
    except narrowing.NarrowingError:
        return None  # The value is an error only if its row and field are asked for.
    return DeviceTable(column, source)


Held = Mapping[BuiltinSource, HeldColumns]


class Residency(NamedTuple):
    """Where a source is kept: whole in the host's memory, on the devices too, or neither."""

    reason: str
    held: bool = False
    resident: bool = False


def hold(decided: Mapping[BuiltinSource, Residency]) -> Held:
    return {s: HeldColumns(s, where.resident) for s, where in decided.items() if where.held}


def is_all(stage: Stage, held: Held) -> bool:
    """Whether every element is gathered on the devices, with no work on the host."""
    return not any(step.on_host and step.parents for step in stage.walk()) and all(
        s in held and held[s].dense and any(held[s].tables) for s in recipes.sources(stage)
    )


def upload(source: BuiltinSource, everywhere: Any, required: bool) -> bool:
    """Makes all of a source resident now, and says whether it fitted."""
    try:
        for table in filter(None, HeldColumns(source, True).tables):
            table.on(everywhere)
    except DidNotFit as error:
        if required:
            raise
        error.give_up()
        return False
    return True


def forced(stage: Stage) -> bool | None:
    """What the last `prefetch_to_device` to say so gave as `resident`."""
    said = (place.resident for place in reversed(sharding.places(stage)))
    return next((each for each in said if each is not None), None)


def decide(stage: Stage, target: sharding.Target) -> dict[BuiltinSource, Residency]:
    """Where each source is kept."""
    devices = target.local_devices() if stage.compiles or not target.numpy else []
    direct, asked = recipes.direct_sources(stage), forced(stage)
    behind_host = Residency("read in batches, since host work comes before the device")
    decided = {}
    for source, records in recipes.demand(stage).items():
        where = _decide(source, records, asked, devices) if source in direct else behind_host
        if where.resident and not _is_gathered(source, stage):
            where = _keep_on_host(source)
        if not where.held and source.keeps_records():
            where = Residency(f"{where.reason}; each record stays in host memory once read")
        decided[source] = where
    return decided


def _is_gathered(source: BuiltinSource, stage: Stage) -> bool:
    """Whether a copy on the devices would be used. Nothing is sent to find that out."""

    def rows() -> Columns:
        return HeldColumns(source, True).rows(np.zeros(1, np.int64))

    return source in recipes.direct_sources(stage, lambda step: step.can_gather(rows))


def _keep_on_host(source: BuiltinSource) -> Residency:
    """Frees its room on the devices, unless another recipe has put it there."""
    if not any(table and table.is_sent for table in HeldColumns(source, True).tables):
        machine.leave_devices(source)
    why = "since its images do not fit the canvas, in size, channels or dtype"
    return Residency(f"in host memory and sent in batches, {why}", held=True)


def _decide(
    source: BuiltinSource, records: float, asked: bool | None, devices: list[Any]
) -> Residency:
    """There are no `devices` if no compiled program will run."""
    nbytes = source.nbytes()
    if asked and devices and source.can_be_held and len(source):
        machine.claim(source, nbytes or 0, devices, forced=True)
        return Residency("resident on the device, as resident=True asks", held=True, resident=True)
    if nbytes is None:
        return Residency("read in batches")
    if not records or records < _LEAST_SHARE * len(source):
        return Residency("read in batches, since little of it is used")
    size = machine.readable_bytes(nbytes)
    loaded = 0 if source.instant and not source.is_mapped else nbytes  # What holding it adds.
    may_stay = devices and asked is None and source not in _TOO_LARGE
    if may_stay and machine.claim(source, nbytes, devices):
        machine.claim(source, loaded, [machine.HOST], forced=True)
        reason = f"resident on the device ({size}, within a tenth of its memory)"
        return Residency(reason, held=True, resident=True)
    if nbytes > machine.host_budget() or not machine.claim(source, loaded, [machine.HOST]):
        return Residency(f"read in batches ({size}, over its share of a tenth of RAM)")
    if not devices:
        return Residency(f"in host memory ({size})", held=True)
    why = "as resident=False asks" if asked is False else "too large for the room on the device"
    return Residency(f"in host memory and sent in batches ({size}, {why})", held=True)
