"""What the processes under one sharding must agree on, and how they find out.

Every exchange is a collective, so only the consumer's thread may start one, and whether it does
must never depend on something that one process alone knows.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata._device import placement
from jaxdata._device.placement import Target
from jaxdata._elements import trees
from jaxdata._iterator import record_digests, state
from jaxdata._verbs import recipes
from jaxdata._verbs.stage import Stage

_MESSAGE_BYTES = 4096
_ONE_RECIPE = (
    "When a sharding spans processes, all must run the same recipe on the same data with the same "
    "seeds: each reads its own rows, with no shard() and no seed made from process_index()."
)
_IN_STEP = "Every process must call iter() as often as the others, and restore the same state."
_ONE_SHAPE = "Give every example one shape before batch, with a resize or pad_to."


class Hosts:
    """The processes that share one iterator.

    Attributes:
        resident: For each source, whether all keep it on their devices. None until they have
            agreed on where the pass starts.
    """

    def __init__(self, sharding: Any) -> None:
        self.processes = sorted({device.process_index for device in sharding.device_set})
        # All their devices, in JAX's order, as in its own exchanges. A subset is fragile on a TPU
        # pod, and costs a GPU a second communicator.
        everyone = jax.devices(placement.first_device(sharding).client)
        devices = [device for device in everyone if device.process_index in self.processes]
        self._mesh = Mesh(np.array(devices), "hosts")
        owners = [device.process_index for device in devices]
        self._rows = [owners.index(process) for process in self.processes]
        self._row_specs: str | None = None
        self.resident: list[bool] | None = None

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """The JSON-able `value` of each process. `topic` says what this one is doing."""
        topics, values = zip(*self._gather([topic, value], _MESSAGE_BYTES), strict=True)
        self._compare([[f"come to {each}"] for each in topics], _IN_STEP)
        return list(values)

    def _gather(self, value: Any, room: int) -> list[Any]:
        text = json.dumps(value).encode()
        message = (len(text).to_bytes(8) + text)[:room].ljust(room)
        rows = np.tile(np.frombuffer(message, np.uint8), (self._mesh.size, 1))
        with jax.set_mesh(None), jax.transfer_guard("allow"), placement.alike_on_hosts(True):
            sent = placement.put(rows, NamedSharding(self._mesh, PartitionSpec("hosts")))
            received = np.asarray(_to_all(self._mesh)(sent).addressable_data(0))[self._rows]
        lengths = [int.from_bytes(row[:8].tobytes()) for row in received]
        if max(lengths) + 8 > room:
            return self._gather(value, 1 << (max(lengths) + 8).bit_length())
        return [
            json.loads(row[8 : 8 + n].tobytes()) for row, n in zip(received, lengths, strict=True)
        ]

    def _compare(self, lines: Sequence[Sequence[str]], advice: str) -> None:
        for process, own in zip(self.processes, lines, strict=True):
            if difference := state.differences(lines[0], own):
                raise ValueError(
                    f"The hosts differ: process {self.processes[0]} has {difference[0]} where "
                    f"process {process} has {difference[1]}. {advice}"
                )

    def agree_on_recipe(self, stage: Stage, target: Target) -> None:
        """Takes absent seeds from the first process, and compares recipes."""
        random = recipes.randomness(stage)
        # Seeds come first, since the length of a cache can depend on them.
        own = [[*map(str, random)], [each.seed for each in random]]
        words, seeds = zip(*self.exchange("iter()", own), strict=True)
        self._compare(words, _ONE_RECIPE)
        for each, seed in zip(random, seeds[0], strict=True):
            each.seed = seed
        lines = [*recipes.signature(stage), *map(_layout, target.shardings)]
        self._compare(self.exchange("iter()", lines), _ONE_RECIPE)

    def agree_on_start(self, stage: Stage, progress: state.Progress) -> None:
        seeds = [f"seed={random.seed}" for random in recipes.randomness(stage)]
        sources = recipes.sources(stage)
        # These tell apart data of one length, as when each process was given its own part.
        digests = record_digests.of_repeatable(stage)
        own = [
            [f"epoch {progress.epoch}", f"position {progress.position}", *seeds],
            # This decides how many elements one program makes.
            [f"a source {'in memory' if each.instant else 'read in batches'}" for each in sources],
            [each for _, each in digests],
        ]
        places, kinds, records = zip(*self.exchange("the first next()", own), strict=True)
        self._compare(places, _IN_STEP)
        self._compare(kinds, _ONE_RECIPE)
        for (name, _), found in zip(digests, zip(*records, strict=True), strict=True):
            ours = f"one content in {name.partition('(')[0]}"
            lines = [["another" if record_digests.changed(found[0], d) else ours] for d in found]
            self._compare(lines, _ONE_RECIPE)

    def agree_on_rows(self, specs: str) -> None:
        """Each process sees only its own rows, so their shapes are compared once and then kept."""
        if self._row_specs is None:
            self._compare(self.exchange("the first batch", [specs]), _ONE_SHAPE)
            self._row_specs = specs
        elif specs != self._row_specs:
            raise ValueError(f"Examples were {self._row_specs}, and are now {specs}. {_ONE_SHAPE}")


@functools.cache
def _to_all(mesh: Mesh) -> Any:
    return jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))


def _layout(sharding: Any) -> str:
    if sharding is None:
        return "no sharding"
    return f"the sharding {sharding.spec} of the devices {sharding.mesh.device_ids.tolist()}"


def spread(element: trees.Tree, target: Target) -> trees.Tree:
    """An element that this process made whole, as global arrays. No other process takes part."""
    leaves, treedef = jax.tree.flatten(element)
    specs = [trees.Spec(np.shape(x), getattr(x, "dtype", np.dtype(object))) for x in leaves]
    pairs = zip(leaves, target.resolve(treedef.unflatten(specs)), strict=True)
    return treedef.unflatten(x if to is None else placement.put(x, to) for x, to in pairs)
