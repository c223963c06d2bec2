"""Under a sharding that spans processes: the rows that are this one's, and talk with the others.

Every exchange is a collective, so only the consumer's thread may start one, and whether it does
must never depend on something that one process alone knows.
"""

import collections
import dataclasses
import functools
import json
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata._device import compiling, sharding
from jaxdata._elements import columns
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec, Tree

_MESSAGE_BYTES = 4096
PATIENCE_SECONDS = 50


@dataclasses.dataclass(frozen=True, eq=False)
class Share:
    """Of rows with the axes `lead`, this process needs `indices` on each axis."""

    lead: tuple[int, ...]
    layout: NamedSharding
    indices: tuple[np.ndarray, ...]

    @property
    def mask(self) -> tuple[np.ndarray, ...]:
        return np.ix_(*self.indices)

    def local(self, index: Any) -> tuple[slice, ...]:
        """Which of this process's rows a device has, given its slices of all the rows."""
        pairs = zip(self.indices, index, strict=False)
        starts = (np.searchsorted(own, part.start or 0) for own, part in pairs)
        sizes = self.layout.shard_shape(self.lead)
        return tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))

    def wrap(self, local: Columns) -> Columns:
        return jax.tree.map(lambda column: LocalRows(column, self), local)


@functools.lru_cache(maxsize=64)
def share(wanted: NamedSharding, lead: tuple[int, ...]) -> Share | None:
    """None where every process needs all the rows. The first axis of `lead` counts elements."""
    parts = tuple(wanted.spec)[: len(lead) - 1]
    if any(size % sharding.ways(wanted, part) for size, part in zip(lead[1:], parts, strict=False)):
        return None
    layout = NamedSharding(sharding.automatic(wanted.mesh), PartitionSpec(None, *parts))
    pieces: dict[int, list[Any]] = collections.defaultdict(list)
    everywhere: Any = layout.devices_indices_map(lead)
    for device, piece in everywhere.items():
        pieces[device.process_index].append(piece)
    needs = {
        process: tuple(
            np.unique(np.concatenate([np.arange(size)[piece[axis]] for piece in own]))
            for axis, size in enumerate(lead)
        )
        for process, own in pieces.items()
    }
    # All processes must run one program, so one that needs every row still takes this path.
    if all(tuple(map(len, indices)) == lead for indices in needs.values()):
        return None
    return Share(lead, layout, needs[sharding.first_device(layout).process_index])


@dataclasses.dataclass(frozen=True, eq=False)
class LocalRows:
    """A column of which this process has only its share."""

    column: Column
    share: Share

    @property
    def row_spec(self) -> Spec:
        return columns.spec_of(self.column, len(self.share.lead))

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.share.lead + self.row_spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self.row_spec.dtype

    def put(self, local: np.ndarray) -> jax.Array:
        """The global array, from what is sent for each of its rows."""

        def piece(index: Any) -> np.ndarray:
            return local[self.share.local(index)]

        shape = self.share.lead + local.shape[len(self.share.lead) :]
        return jax.make_array_from_callback(shape, self.share.layout, piece)

    def with_gaps(self) -> np.ndarray:
        """Text in its global shape, with None in the rows of other processes."""
        assert not isinstance(self.column, Ragged)
        whole = np.full(self.shape, None, object)
        whole[self.share.mask] = self.column
        return whole


def spread(element: Tree, target: sharding.Target) -> Tree:
    """An element that this process made whole, as global arrays. No other process takes part."""
    leaves, treedef = jax.tree.flatten(element)
    specs = [Spec(np.shape(x), getattr(x, "dtype", np.dtype(object))) for x in leaves]
    pairs = zip(leaves, target.resolve(treedef.unflatten(specs)), strict=True)
    return treedef.unflatten(x if to is None else sharding.put(x, to) for x, to in pairs)


class Exchange:
    """Passes small values among the `processes` that have devices of a sharding."""

    def __init__(self, wanted: Any) -> None:
        self.processes = sorted({device.process_index for device in wanted.device_set})
        # All their devices, in JAX's order, as in its own exchanges. A subset is fragile on a TPU
        # pod, and costs a GPU a second communicator.
        everyone = jax.devices(sharding.first_device(wanted).client)
        devices = [device for device in everyone if device.process_index in self.processes]
        self._by_device = NamedSharding(Mesh(np.array(devices), "hosts"), PartitionSpec("hosts"))
        owners = [device.process_index for device in devices]
        self._rows = [owners.index(process) for process in self.processes]

    def gather(self, value: Any, room: int = _MESSAGE_BYTES) -> list[Any]:
        """The JSON-able `value` of each process. A second round takes any that needs more room."""
        text = json.dumps(value).encode()
        message = (len(text).to_bytes(8) + text)[:room].ljust(room)
        rows = np.tile(np.frombuffer(message, np.uint8), (self._by_device.num_devices, 1))
        with jax.set_mesh(None), jax.transfer_guard("allow"):
            everywhere = _all_gather(self._by_device, room)(sharding.put(rows, self._by_device))
            received = np.asarray(everywhere.addressable_data(0))[self._rows]
        ends = [8 + int.from_bytes(row[:8].tobytes()) for row in received]
        if max(ends) > room:
            return self.gather(value, 1 << max(ends).bit_length())
        return [json.loads(row[8:end].tobytes()) for row, end in zip(received, ends, strict=True)]


class Mailbox:
    """Passes values through JAX's coordinator, and not the devices.

    So it never pairs with a training step's collectives, and a process that waits can give up.
    """

    def __init__(self, name: str, processes: Sequence[int]) -> None:
        self._name, self._processes, self._posted = name, processes, list[str]()

    def gather(self, topic: str, value: Any) -> list[Any]:
        """The JSON-able `value` of each process. All take their topics in the same order."""
        client, folder = distributed.global_state.client, f"jaxdata/{self._name}/{topic}"
        if client is None:
            raise RuntimeError("The hosts cannot talk. Call jax.distributed.initialize() first.")
        if (own := f"{folder}/{jax.process_index()}") not in self._posted:
            client.key_value_set(own, json.dumps(value))
            self._posted.append(own)
        deadline, found = time.monotonic() + PATIENCE_SECONDS, dict[str, str]()
        for process in self._processes:
            if (key := f"{folder}/{process}") not in found:
                left = max(int(1000 * (deadline - time.monotonic())), 1)
                try:
                    client.blocking_key_value_get(key, left)
                except jax.errors.JaxRuntimeError as error:
                    if "DEADLINE_EXCEEDED" not in str(error):
                        raise
                    message = f"process {process} has given none in {PATIENCE_SECONDS} s"
                    raise TimeoutError(message) from None
                found = dict(client.key_value_dir_get(folder))
        while self._posted[0] != own:  # Every process has got past them.
            client.key_value_delete(self._posted.pop(0))
        return [json.loads(found[f"{folder}/{process}"]) for process in self._processes]


@functools.cache
def _all_gather(by_device: NamedSharding, room: int) -> Any:
    rows = jax.ShapeDtypeStruct((by_device.num_devices, room), np.uint8, sharding=by_device)
    to_all = jax.jit(lambda rows: rows, out_shardings=by_device.update(spec=PartitionSpec()))
    with jax.disable_jit(False):
        return compiling.without_call_stacks(to_all.lower(rows)).compile()


def own_rows(leaf: Any) -> Any:
    """The column that this process holds of an input, which may be a `LocalRows`."""
    return leaf.column if isinstance(leaf, LocalRows) else leaf
