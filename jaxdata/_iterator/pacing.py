"""How much is made at once, and how far ahead. None of it changes an element."""

import dataclasses
import math
from collections.abc import Mapping

import jax

from jaxdata._adapters.base import BuiltinSource
from jaxdata._device import cpu, residency
from jaxdata._device.residency import HeldColumns
from jaxdata._device.sharding import Target
from jaxdata._elements.trees import Tree
from jaxdata._iterator import specs, streams
from jaxdata._threads import concurrency, machine
from jaxdata._threads.concurrency import Width
from jaxdata._verbs import checks, recipes
from jaxdata._verbs.map import DeviceMap
from jaxdata._verbs.stage import Stage

# A dispatch costs about as much as a small batch does, so one makes several.
_CHUNK_BYTES = 1 << 22
_LONGEST_DEVICE_CHUNK = 32
_LONGEST_HOST_CHUNK = 1024
# Chunks that are queued only to keep threads busy take at most this much.
_SPARE_BYTES = 1 << 28
_MOST_WORKERS = 8


@dataclasses.dataclass
class Pace:
    chunk: int
    """Elements in each piece of work: a power of two."""
    least_depth: int
    device_depth: int
    """How many chunks may be on the devices, ahead of the consumer."""
    threads: int
    rows: int
    """BuiltinSource records in one element."""
    widths: list[Width]
    remotes: list[Stage]

    @property
    def depth(self) -> int:
        """Chunks that are being made or are waiting for the consumer, if they are small."""
        remote = (stage.remote_requests or 0 for stage in self.remotes)
        return max(self.least_depth, concurrency.requests(self.widths, self.rows), *remote)


def choose(
    stage: Stage,
    target: Target,
    held: Mapping[BuiltinSource, HeldColumns],
    one_by_one: bool = False,
) -> Pace:
    in_memory = {source for source, whole in held.items() if whole.dense}
    asked = [step.ahead for step in stage.walk() if step.ahead is not None]
    ahead = asked[-1] if asked else checks.DEFAULT_PREFETCH
    rows = max(int(sum(recipes.demand(stage, 1).values())), 1)
    workers = min(machine.cores(), _MOST_WORKERS)
    chunk, busy = 1, workers
    # How much of a stream is ready differs between hosts, and they must all run one program.
    if recipes.is_instant(stage, in_memory) and not (stage.is_stream and target.across_hosts):
        last = streams.as_indexed(stage) if stage.is_stream else stage
        if nbytes := _element_bytes(last):
            chunk = 1 if one_by_one else _chunk(last, target, nbytes, residency.is_all(stage, held))
            workers += cpu.spare_threads(target)
            busy = min(workers, max(_SPARE_BYTES // (nbytes * chunk), 1))
    depth = max(math.ceil(ahead / chunk), busy) + 1
    first_depth = min(depth, busy + 1 if rows == 1 or chunk > 1 else checks.DEFAULT_PREFETCH + 1)
    remotes = recipes.remotes(stage)
    widths = [] if remotes else recipes.widths(stage, in_memory)
    # With a thread for every read and call in flight, one that blocks holds up no earlier one.
    threads = streams.MOST_THREADS if remotes else workers + sum(width.most for width in widths)
    return Pace(chunk, depth, first_depth, threads, rows, widths, remotes)


def local_bytes(element: Tree) -> int:
    """What an element takes on this host and its devices, with every copy and no other's share."""
    total = 0
    for leaf in jax.tree.leaves(element):
        nbytes = getattr(leaf, "nbytes", 0)
        if nbytes and (sharding := getattr(leaf, "sharding", None)) and sharding.num_devices > 1:
            shard = nbytes // leaf.size * math.prod(sharding.shard_shape(leaf.shape))
            nbytes = shard * len(sharding.addressable_devices)
        total += nbytes
    return total


def _made(stage: Stage) -> list[Stage]:
    return [*(step for parent in stage.fetched_from for step in _made(parent)), stage]


def _element_bytes(stage: Stage) -> int | None:
    """The most that an element takes at any stage, or None if a size varies."""
    sizes = []
    for step in _made(stage):
        if step.on_host or isinstance(step, DeviceMap):
            leaves = jax.tree.leaves(specs.of(step))
            if any(None in spec.shape for spec in leaves):
                return None
            sizes.append(sum(spec.nbytes for spec in leaves) * recipes.copies(step, stage))
    return max(*sizes, 1)


def _chunk(stage: Stage, target: Target, nbytes: int, resident: bool) -> int:
    # A chunk is filled up with repeats, which a `jax.debug.print` would show.
    traces = [t for s in recipes.maps(stage, host=False) for t in s.function.traces.values()]
    if any(traced.jaxpr.effects for traced in traces):
        return 1
    fit, length = max(_CHUNK_BYTES // nbytes, 1), stage.length
    if target.numpy:
        whole = _LONGEST_HOST_CHUNK if length is None else 1 << max(length - 1, 0).bit_length()
        return 1 << min(fit, whole, _LONGEST_HOST_CHUNK).bit_length() - 1
    # Each element of a chunk adds to the time to compile, which a short pass would not win back.
    repaid = _LONGEST_DEVICE_CHUNK if length is None else max(math.isqrt(length) // 2, 1)
    if target.is_cpu:
        fit, repaid = cpu.chunk_limits(fit, repaid, target, nbytes, length, resident)
    return 1 << min(fit, repaid, _LONGEST_DEVICE_CHUNK).bit_length() - 1
