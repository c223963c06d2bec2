"""How much is made at once, and how far ahead. None of it changes an element."""

import dataclasses
import math
from collections.abc import Collection, Mapping

import jax

from jaxdata._device import resident
from jaxdata._device.placement import Target
from jaxdata._device.resident import Held
from jaxdata._elements.trees import Tree
from jaxdata._iterator import specs
from jaxdata._threads import concurrency, machine
from jaxdata._verbs import packing, remote, stages, survey
from jaxdata._verbs.stages import Stage
from jaxdata._workers import client
from jaxdata.source import Source

DEFAULT_PREFETCH = 2
# A dispatch costs about as much as a small batch does, so one makes several.
_CHUNK_BYTES = 1 << 22
# On one CPU device it also passes between three threads, each of which has to be woken. These are
# for resident data alone: other data may arrive as views, each of which keeps its whole chunk.
_ONE_CPU_CHUNK_BYTES = 1 << 24
_MOST_PAIRED_BYTES = 1 << 25
_LEAST_CALLED_BYTES = 1 << 16
_FEWEST_CHUNKS = 12
_LONGEST_DEVICE_CHUNK = 32
_LONGEST_HOST_CHUNK = 1024
# In JAX 0.10, several CPU devices deadlock once 32 programs with collectives are in flight.
_LONGEST_CPU_MESH_CHUNK = 8
# Chunks that are queued only to keep threads busy take at most this much.
_SPARE_BYTES = 1 << 28
_MOST_WORKERS = 8
MOST_BYTES_AHEAD = 1 << 29
# That is for up to this many cores. A larger host needs more in flight, and has the memory.
_CORES_PER_BUDGET = 32


@dataclasses.dataclass(frozen=True)
class Pace:
    chunk: int
    """Elements in each piece of work: a power of two."""
    local_depth: int
    first_depth: int
    """The depth until the size of an element is known."""
    threads: int
    rows: int
    """Source records in one element."""
    remote: Stage | None
    """The recipe, if workers make some of it."""
    widths: list[concurrency.Width]

    @property
    def depth(self) -> int:
        """Chunks that are being made or are waiting for the consumer."""
        busy = concurrency.requests(self.widths, self.rows)
        return max(self.local_depth, busy, client.in_flight(self.remote) if self.remote else 0)


def choose(
    stage: Stage, target: Target, held: Mapping[Source, Held], one_by_one: bool = False
) -> Pace:
    in_memory = {source for source, whole in held.items() if whole.dense}
    sizes = [s.size for s in stage.walk() if isinstance(s, stages.Prefetch)]
    ahead = sizes[-1] if sizes else DEFAULT_PREFETCH
    rows = max(int(sum(survey.demand(stage, 1).values())), 1)
    workers = min(machine.cores(), _MOST_WORKERS)
    chunk, busy = 1, workers
    if is_instant(stage, in_memory) and (nbytes := _element_bytes(stage)):
        on_one_cpu = not (target.numpy or _is_several(target)) and target.device().platform == "cpu"
        roomy = on_one_cpu and resident.is_all(stage, held)
        chunk = 1 if one_by_one else _chunk(stage, target, nbytes, roomy)
        workers += on_one_cpu  # It fills in while another is being woken.
        busy = min(workers, max(_SPARE_BYTES // (nbytes * chunk), 1))
    depth = max(math.ceil(ahead / chunk), busy) + 1
    first_depth = min(depth, busy + 1 if rows == 1 or chunk > 1 else DEFAULT_PREFETCH + 1)
    if remote.remotes(stage):
        return Pace(chunk, depth, first_depth, workers + client.MOST_IN_FLIGHT, rows, stage, [])
    # With a thread for every read and call in flight, one that blocks holds up no earlier one.
    widths = concurrency.of_recipe(stage, in_memory)
    threads = workers + sum(width.most for width in widths)
    return Pace(chunk, depth, first_depth, threads, rows, None, widths)


def within_bytes(depth: int, nbytes: int) -> int:
    """`depth`, or less if so many chunks of `nbytes` are too large."""
    budget = MOST_BYTES_AHEAD * math.ceil(machine.cores() / _CORES_PER_BUDGET)
    return min(depth, max(budget // max(nbytes, 1), 2))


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


def is_instant(stage: Stage, in_memory: Collection[Source]) -> bool:
    """Whether elements can be made together, since none can block and all are alike."""
    for step in stage.walk():
        if step.is_stream or (isinstance(step, stages.Union) and survey.batches(step)):
            return False
    sources = [step.source for step in _made(stage) if isinstance(step, stages.Read)]
    return not survey.maps(stage, host=True) and all(s.instant or s in in_memory for s in sources)


def _is_several(target: Target) -> bool:
    return any(sharding and sharding.num_devices > 1 for sharding in target.shardings)


def _made(stage: Stage) -> list[Stage]:
    """The stages whose elements are made. `pack` cuts its rows straight from stored tokens."""
    above = () if isinstance(stage, packing.Pack) else stage.parents
    return [*(step for parent in above for step in _made(parent)), stage]


def _element_bytes(stage: Stage) -> int | None:
    """The most that an element takes at any stage, or None if a size varies."""
    sizes = []
    for step in _made(stage):
        if step.on_host or isinstance(step, stages.Map):
            leaves = jax.tree.leaves(specs.of(step, False))
            if any(None in spec.shape for spec in leaves):
                return None
            sizes.append(sum(spec.nbytes for spec in leaves) * survey.copies(step, stage))
    return max(*sizes, 1)


def _chunk(stage: Stage, target: Target, nbytes: int, roomy: bool) -> int:
    # A chunk is filled up with repeats, which a `jax.debug.print` would show.
    traces = [t for s in survey.maps(stage, host=False) for t in s.function.traces.values()]
    if any(traced.jaxpr.effects for traced in traces):
        return 1
    fit, most = max(_CHUNK_BYTES // nbytes, 1), _LONGEST_DEVICE_CHUNK
    if target.numpy:
        most = _LONGEST_HOST_CHUNK
    elif roomy:
        fit = max(_ONE_CPU_CHUNK_BYTES // nbytes, 2 if nbytes <= _MOST_PAIRED_BYTES else 1)
    elif _is_several(target) and target.device().platform == "cpu":
        most = _LONGEST_CPU_MESH_CHUNK
    chunk = 1 << min(fit, most).bit_length() - 1
    if stage.length is None:
        return chunk
    if target.numpy:
        return min(chunk, 1 << max(stage.length - 1, 0).bit_length())
    # Each element of a chunk adds to the time to compile, which a short pass would not win back.
    longest = max(math.isqrt(stage.length) // 2, 1)
    if roomy and nbytes >= _LEAST_CALLED_BYTES:  # A chunk of these is several calls of one program.
        longest = max(longest, stage.length // _FEWEST_CHUNKS)
    return min(chunk, 1 << longest.bit_length() - 1)
