"""What the processes under one sharding must agree on, and how they find out.

Every exchange is a collective, so only the consumer's thread may start one.
"""

import atexit
import functools
import json
import os
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata._plan import order, survey
from jaxdata._plan.stages import Stage
from jaxdata._runtime import placement, state

_MESSAGE_BYTES = 4096
_COMPARED_RECORDS = 16
_FAILURES: list[BaseException] = []
_ADVICE = (
    "When a sharding spans processes, all must run the same recipe with the same seeds: "
    "each reads its own rows, with no shard() and no seed made from process_index()."
)


class Hosts:
    def __init__(self, sharding: Any) -> None:
        devices = sorted(sharding.device_set, key=lambda device: -device.id)
        leaders = {device.process_index: device for device in devices}
        self._processes = sorted(leaders)
        self._mesh = Mesh(np.array([leaders[index] for index in self._processes]), "hosts")
        self._row_specs: str | None = None

    def exchange(self, value: Any, room: int = _MESSAGE_BYTES) -> list[Any]:
        """The JSON-able `value` of each process."""
        text = json.dumps(value).encode()
        message = (len(text).to_bytes(8) + text)[:room].ljust(room)
        rows = np.tile(np.frombuffer(message, np.uint8), (len(self._processes), 1))
        with jax.set_mesh(None):
            sent = placement.put(rows, NamedSharding(self._mesh, PartitionSpec("hosts")))
            received = np.asarray(_to_all(self._mesh)(sent).addressable_data(0))
        lengths = [int.from_bytes(row[:8]) for row in received]
        if max(lengths) + 8 > room:
            return self.exchange(value, 1 << (max(lengths) + 8).bit_length())
        return [
            json.loads(row[8 : 8 + n].tobytes()) for row, n in zip(received, lengths, strict=True)
        ]

    def same(self, lines: Sequence[str], advice: str = _ADVICE) -> None:
        self._compare(self.exchange(lines), advice)

    def _compare(self, lines: Sequence[Sequence[str]], advice: str) -> None:
        for process, own in zip(self._processes, lines, strict=True):
            if difference := state.differences(lines[0], own):
                raise ValueError(
                    f"The hosts differ: process {self._processes[0]} has {difference[0]} where "
                    f"process {process} has {difference[1]}. {advice}"
                )

    def agree_on_recipe(self, stage: Stage) -> None:
        """Compares recipes, and takes absent seeds from the first process."""
        random = order.randomness(stage)
        lines = [*order.signature(stage, with_count=True), *map(str, random), *_samples(stage)]
        answers = self.exchange([lines, [each.seed for each in random]])
        self._compare([answer[0] for answer in answers], _ADVICE)
        for each, seed in zip(random, answers[0][1], strict=True):
            each.seed = seed

    def agree_on_start(self, stage: Stage, progress: state.Progress) -> None:
        seeds = [f"seed={random.seed}" for random in order.randomness(stage)]
        self.same(
            [f"epoch {progress.epoch}", f"position {progress.position}", *seeds],
            "Every process must call iter() as often as the others, and restore the same state.",
        )

    def agree_on_rows(self, specs: str) -> None:
        """Each process sees only its own rows, so their shapes are compared once and then kept."""
        advice = "Give every example one shape before batch, with a resize or pad_to."
        if self._row_specs is None:
            self.same([specs], advice)
            self._row_specs = specs
        elif specs != self._row_specs:
            raise ValueError(f"Examples were {self._row_specs}, and are now {specs}. {advice}")


@functools.cache
def _to_all(mesh: Mesh) -> Any:
    return jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))


def _samples(stage: Stage) -> list[str]:
    """Tells apart arrays of one length, as when each process was given its own part."""
    lines = []
    for source in survey.sources(stage):
        if source.instant and len(source):
            indices = np.arange(_COMPARED_RECORDS) * ((len(source) - 1) // _COMPARED_RECORDS or 1)
            leaves = jax.tree.leaves(source.read(np.minimum(indices, len(source) - 1)))
            # Floats that each machine computed may differ by a rounding.
            rounded = [np.float16(x.clip(-6e4, 6e4)) if x.dtype.kind == "f" else x for x in leaves]
            data = b"".join(x.tobytes() for x in rounded if x.dtype.kind in "biuf")
            lines.append(f"data with the checksum {zlib.crc32(data):08x}")
    return lines


def note_failure(error: BaseException) -> None:
    _FAILURES[:] = [error]


@atexit.register
def _leave_at_once() -> None:
    """JAX's own exit waits for the other processes, which are waiting for this one's batch."""
    error = getattr(sys, "last_value", None)
    while error is not None and error not in _FAILURES:
        error = error.__context__
    if error is not None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
