"""All that is tuned for a CPU device. None of it changes a value.

- **The kernel.** A vmapped program passes over the whole batch once for each fusion. One loop over
  the examples, compiled into a single function, keeps an example in cache and takes only one branch
  of a `cond`. Keys and draws are vmapped ahead of it. It uses one core, so several threads launch
  it. XLA makes it only on private options, and aborts the process if it meets what it does not
  expect. So it is kept to known operations, and to the versions of JAX that were tested.
- **Recycling.** New pages cost more to fault in than to fill, so a large output is written over an
  earlier one, and its elements are views. Without that, a batch of photographs takes three to five
  times the CPU time.
"""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jaxdata._device.sharding import Target
from jaxdata._device.tracing import Operation, equations
from jaxdata._elements import buffers, narrowing, trees
from jaxdata._elements.trees import Spec
from jaxdata._threads import pool
from jaxdata._verbs.stage import Stage

Arrays = Sequence[jax.Array]
ExampleFn = Callable[[Arrays, Arrays], list[jax.Array]]

_LOG = logging.getLogger("jaxdata")
_OLDEST_TESTED_JAX, _NEWEST_TESTED_JAX = (0, 10, 0), (0, 12, 2)
_KERNEL_OPTIONS = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    "xla_cpu_experimental_ynn_fusion_type": "",
}
_KERNEL_PRIMITIVES = frozenset(
    """
    abs acos add add_any and argmax argmin asin atan atan2 bitcast_convert_type broadcast_in_dim
    cbrt ceil clamp closed_call clz concatenate cond convert_element_type copy cos cosh
    custom_jvp_call custom_vjp_call custom_vmap_call div dynamic_slice dynamic_update_slice eq erf
    erf_inv exp exp2 expm1 floor gather ge gt integer_pow iota is_finite jit le log log1p logistic
    lt max min mul ne neg nextafter not or pad platform_index population_count pow random_bits
    random_fold_in random_seed random_split random_unwrap random_wrap reduce_and reduce_max
    reduce_min reduce_or reduce_sum rem reshape rev round rsqrt scan select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square squeeze stack
    stop_gradient sub tan tanh threefry2x32 tile transpose unstack while xor
    """.split()  # noqa: SIM905
)
# Without XLA's tree reductions a sum runs in sequence, and a long one would lose precision.
_LONGEST_FLOAT_SUM = 1 << 14
# Below this size, an element costs less to compute than a kernel of its own costs to call.
_LEAST_KERNEL_BYTES = 1 << 14
_FEWEST_LOOPED = 4
# Arrays of an example up to this size, such as keys and draws, are computed ahead of the loop.
_LARGEST_HOISTED = 16
_REORDERING = frozenset({"rev", "transpose", "gather", "iota"})
# What one call makes, and so what one element that is kept holds on to. Any other program than
# one kernel also has temporaries of that size.
_KERNEL_CALL_BYTES, _CALL_BYTES = 1 << 24, 1 << 22
# For a smaller output, a loan costs more than the page faults that it saves.
_LEAST_RECYCLED_BYTES = 1 << 19
_MOST_SPARE_BYTES = 1 << 27
# A chunk passes between three threads, each of which has to be woken. So gathered and recycled
# data comes in longer ones. Other data may arrive as views, each of which keeps its whole chunk.
_LONG_CHUNK_BYTES = 1 << 25
# A chunk of elements this large is several calls of one program, and no slower to compile.
_LEAST_CALLED_BYTES = 1 << 16
_FEWEST_CHUNKS, _LONGEST_CALLED_CHUNK = 12, 64
# In JAX 0.10, several CPU devices deadlock once 32 programs with collectives are in flight.
_LONGEST_MESH_CHUNK = 8
# In `scan`, stacking elements of this size costs more than a copy of a short step for each.
LEAST_UNSTACKED_BYTES, MOST_UNROLLED, _LONGEST_UNROLLED = 1 << 16, 4, 1024
# A longer map runs several times faster as a kernel, which cannot be part of `scan`'s program.
_MOST_FUSED_EQUATIONS = 32


def chunk_limits(
    fit: int, repaid: int, target: Target, nbytes: int, stage: Stage, resident: bool
) -> tuple[int, int]:
    """Adjusts how many elements of `nbytes` fit in a chunk, and how many repay their compiling."""
    if target.is_spread:
        return min(fit, _LONGEST_MESH_CHUNK), repaid
    if resident or (stage.compiles and nbytes >= _LEAST_RECYCLED_BYTES):
        fit = max(_LONG_CHUNK_BYTES // nbytes, 2 if resident and nbytes <= _LONG_CHUNK_BYTES else 1)
        if nbytes >= _LEAST_CALLED_BYTES:
            share = (
                _LONGEST_CALLED_CHUNK if stage.length is None else stage.length // _FEWEST_CHUNKS
            )
            repaid = max(repaid, min(share, _LONGEST_CALLED_CHUNK))
    return fit, repaid


def spare_threads(target: Target) -> int:
    """On one CPU device, a further thread fills in while another is being woken."""
    return int(target.is_cpu and not target.is_spread)


@dataclasses.dataclass(frozen=True)
class Form:
    """How a program is written. The default is plain `vmap`, as on every other device."""

    description: str = "vmapped"
    width: int = 0
    """How many elements one call makes. With 0, it makes the whole chunk."""
    loops: frozenset[tuple[int, ...]] = frozenset()
    """The leads that go through `loop`, and not `vmap`."""
    flat: bool = False
    """Whether no pixel moves, so that `loop` can treat each example as one row."""
    recyclers: Mapping[int, "Recycler"] = dataclasses.field(default_factory=dict)
    """For each output whose memory is reused."""
    fuses: bool = True
    """Whether the program is as fast within another."""

    @property
    def compiler_options(self) -> Mapping[str, Any]:
        return _KERNEL_OPTIONS if self.loops else {}

    def without_kernel(self, error: Exception) -> "Form":
        _LOG.info("No CPU kernel, so falling back on vmap: %s", error)
        description = "vmapped, because the CPU kernel did not compile"
        return dataclasses.replace(self, description=description, loops=frozenset())

    def blanks(self) -> dict[int, jax.Array]:
        """Arrays to donate to one call, for the outputs at these indices."""
        return {index: recycler.take() for index, recycler in self.recyclers.items()}


def choose(
    steps: list[Operation], largest: int, chunk: int, outputs: list[Spec], home: Any, numpy: bool
) -> Form:
    """The form of a program for one CPU device, whose sharding is `home`.

    `largest` is the most bytes of any array in a chunk, and `outputs` are those of one element.
    """
    if largest < _LEAST_KERNEL_BYTES * (1 if numpy else chunk):
        return Form()
    # Only a function of one example is looped, and only over enough of them to repay it.
    depth = max((len(step.lead) for step in steps), default=0)
    leads = (step.lead for step in steps if step.traced and len(step.lead) == depth)
    loops = frozenset(lead for lead in leads if math.prod(lead[not numpy :]) >= _FEWEST_LOOPED)
    found, looped = _equations(steps), _equations(step for step in steps if step.lead in loops)
    description = "one CPU kernel that loops over the examples" if loops else "vmapped"
    if loops and (reason := obstacle(looped, found)):
        description, loops = f"vmapped, not one CPU kernel, because {reason}", frozenset()
    room = _KERNEL_CALL_BYTES if all(step.lead in loops for step in steps) else _CALL_BYTES
    fit = max(room * chunk // largest, 1)
    width = chunk if numpy else math.gcd(1 << fit.bit_length() - 1, chunk)
    plain = {
        index: Spec((width, *spec.shape), narrowing.device_dtype(spec.dtype))
        for index, spec in enumerate(outputs)
        if spec.nbytes and not trees.is_key(spec.dtype)
        if spec.dtype.kind in "biuf" or spec.dtype == jax.dtypes.bfloat16
    }
    # To split a small column in the program would add to the time to compile, for each element.
    least = 0 if width > 1 and _is_tested() and not numpy else _LEAST_RECYCLED_BYTES
    kept = {index: spec for index, spec in plain.items() if spec.nbytes >= least}
    spares = max(_MOST_SPARE_BYTES // max(sum(spec.nbytes for spec in kept.values()), 1), 2)
    recyclers = {index: Recycler(spec, home, spares) for index, spec in kept.items()}
    fuses = not loops or len(found) <= _MOST_FUSED_EQUATIONS
    return Form(description, width, loops, _is_pointwise(looped), recyclers, fuses)


def _equations(steps: Iterable[Operation]) -> list[Any]:
    return [each for step in steps if step.traced for each in equations(step.traced.jaxpr.jaxpr)]


def _is_pointwise(found: Sequence[Any]) -> bool:
    """Whether each value of the largest arrays comes from the same place in others."""
    most = max((var.aval.size for each in found for var in each.outvars), default=0)
    return all(
        each.primitive.name not in _REORDERING and {v.aval.size for v in each.invars} <= {1, most}
        for each in found
        if any(var.aval.size > most // 2 for var in each.outvars)
    )


def _is_tested() -> bool:
    return _OLDEST_TESTED_JAX <= jax.__version_info__ <= _NEWEST_TESTED_JAX


def obstacle(looped: Sequence[Any], found: Sequence[Any]) -> str | None:
    """Why `looped` cannot be a kernel, whose options hold for all the equations `found`."""
    if not _is_tested():
        return "that was not tested with this version of JAX"
    for equation in looped:
        if equation.primitive.name not in _KERNEL_PRIMITIVES:
            return f"it uses {equation.primitive.name}"
    for equation in found:
        if equation.primitive.name == "reduce_sum":
            summed = equation.invars[0].aval
            terms = math.prod(summed.shape[axis] for axis in equation.params["axes"])
            if terms > _LONGEST_FLOAT_SUM and jax.dtypes.issubdtype(summed.dtype, np.inexact):
                return "it has a long sum"
    return None


def loop(
    fn: ExampleFn,
    lead: tuple[int, ...],
    into: dict[int, jax.Array],
    tables: Arrays,
    arrays: Arrays,
    flat: bool,
) -> list[jax.Array]:
    """Maps `fn(tables, row)` over the axes `lead` of `arrays`.

    What is small in it, which a loop could not vectorise, is computed first for all rows at once.
    Result `i` overwrites `into[i]` if there is one, which saves filling it with zeros first.
    """
    count = math.prod(lead)
    rows = [x.reshape(count, *x.shape[len(lead) :]) for x in arrays]
    closed = jax.make_jaxpr(fn)(tables, [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in rows])

    def run(jaxpr: Any, tables: Arrays, row: Arrays) -> list[jax.Array]:
        return jax.core.eval_jaxpr(jaxpr, closed.consts, *tables, *row)

    early, late, looped = _divided(closed.jaxpr, len(tables))
    made = jax.vmap(functools.partial(run, early, tables), axis_size=count)(rows)
    ready = len(closed.out_avals) - len(looped)
    results, between = made[:ready], made[ready:]
    if looped:
        specs = {index: closed.out_avals[index] for index in looped}
        wholes = _kernel(functools.partial(run, late), count, specs, into, tables, between, flat)
        for index, whole in zip(looped, wholes, strict=True):
            results.insert(index, whole)
    return [x.reshape(*lead, *s.shape) for x, s in zip(results, closed.out_avals, strict=True)]


def _divided(jaxpr: Any, tables: int) -> tuple[Any, Any, list[int]]:
    """The small part of a function of tables and a row, the rest, and which results the rest gives.

    The small part gives the other results, and then the row that the rest takes.
    """
    shared, own = jaxpr.invars[:tables], jaxpr.invars[tables:]
    fixed, known = {*jaxpr.constvars}, {*shared, *filter(_is_small, own)}
    early, late = [], []
    for each in jaxpr.eqns:
        reads = {var for var in each.invars if isinstance(var, Var)} - fixed
        if not reads:  # Both parts get a constant, so that XLA can fold it.
            fixed.update(each.outvars)
            early.append(each)
            late.append(each)
        elif reads <= known and all(map(_is_small, each.outvars)):
            known.update(each.outvars)
            early.append(each)
        else:
            late.append(each)
    ready = {id(var) for var in known}
    looped = [index for index, var in enumerate(jaxpr.outvars) if id(var) not in ready]
    last = [jaxpr.outvars[index] for index in looped]
    used = {id(var) for var in [*last, *(var for each in late for var in each.invars)]}
    ahead = [*own, *(var for each in early for var in each.outvars if var in known)]
    between = [var for var in ahead if id(var) in used]
    first = [var for var in jaxpr.outvars if id(var) in ready]
    return (
        jaxpr.replace(eqns=early, outvars=[*first, *between]),
        jaxpr.replace(eqns=late, invars=[*shared, *between], outvars=last),
        looped,
    )


def _kernel(
    fn: ExampleFn,
    count: int,
    specs: dict[int, Any],
    into: dict[int, jax.Array],
    tables: Arrays,
    rows: Arrays,
    flat: bool,
) -> list[jax.Array]:
    """One call that loops over `rows`. Its results have the right sizes, in shapes of its own."""
    from jax.experimental.xla_metadata import set_xla_metadata

    def stored(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (math.prod(shape),) if flat else _squeezed(shape)

    shapes = {index: stored(spec.shape) for index, spec in specs.items()}
    given = [*tables, *(x.reshape(count, *stored(x.shape[1:])) for x in rows)]

    @jax.jit
    def kernel(full: dict[int, jax.Array], into: dict[int, jax.Array]) -> list[jax.Array]:
        inner = [full[i] if x.size else jnp.zeros(x.shape, x.dtype) for i, x in enumerate(given)]
        wholes = [
            into[i] if i in into else jnp.zeros((count, *shapes[i]), spec.dtype)
            for i, spec in specs.items()
        ]

        def step(carry: Any, row: Arrays) -> tuple[Any, None]:
            index, wholes = carry
            row = [x.reshape(whole.shape[1:]) for x, whole in zip(row, rows, strict=True)]
            made = map(jnp.reshape, fn(inner[: len(tables)], row), shapes.values())
            update = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            return (index + 1, list(map(update, wholes, made))), None

        start = _zero_from(full.values()), wholes
        return jax.lax.scan(step, start, inner[len(tables) :], length=count)[0][1]

    blanks = {i: into[i].reshape(count, *shapes[i]) for i in specs if i in into}
    results = kernel({i: x for i, x in enumerate(given) if x.size}, blanks)
    # Tagging the call's result marks the call alone. A `with` block would mark all that is in it.
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


def _is_small(var: Any) -> bool:
    return var.aval.size <= _LARGEST_HOISTED


def _squeezed(shape: tuple[Any, ...]) -> tuple[int, ...]:
    """XLA moves an axis of one elsewhere, and then copies the whole array to do so."""
    return tuple(size for size in shape if size != 1)


def _zero_from(arrays: Iterable[jax.Array]) -> jax.Array:
    """A uint32 0 that XLA takes to depend on each of `arrays`, which are not empty.

    In JAX 0.10, compiling a kernel that does not use one of its arguments aborts the process. XLA
    can find one unused that JAX cannot, such as the key of a crop that has only one place to go.
    """
    total = jnp.float32(0)
    for array in arrays:
        first = (jax.random.key_data(array) if trees.is_key(array.dtype) else array).ravel()[0]
        total += first.real.astype(jnp.float32)
    return (total > jnp.inf).astype(jnp.uint32)


def is_better_singly(jaxpr: Any, unrolled: bool) -> bool:
    """Whether to call `scan`'s step once for each element, in place of this loop.

    XLA runs a convolution's gradient about six times slower inside a loop, and copies of a long
    step would take longer to compile than they save.
    """
    primitives = [each.primitive for each in equations(jaxpr)]
    too_long = unrolled and len(primitives) > _LONGEST_UNROLLED
    return too_long or jax.lax.conv_general_dilated_p in primitives


def wait(calls: Sequence[Sequence[Any]]) -> None:
    """Bounds the work in flight, even if the consumer never waits for its steps."""
    # The last call is waited for first, so that this thread is seldom woken twice.
    jax.block_until_ready([outputs[-1:] for outputs in reversed(calls)])


_Spare = collections.deque[jax.Array]


class _Loan:
    """The memory of `array`, as NumPy reads it. It goes back to `spare` when it is dropped."""

    def __init__(self, array: jax.Array, spare: weakref.ref[_Spare]) -> None:
        self._array, self._spare = array, spare
        # This view keeps the memory even if `array` is found in `jax.live_arrays` and deleted.
        self._view = np.asarray(array).reshape(-1).view(np.uint8)
        read_only = self._view.__array_interface__
        self.__array_interface__ = read_only | {"data": (read_only["data"][0], False)}

    def __del__(self) -> None:
        del self._view  # No array can be donated while it has one.
        if (spare := self._spare()) is not None:
            spare.append(self._array)


class Recycler:
    """The arrays of one output.

    A program writes into an array that is donated to it, and that nobody else ever sees. The
    consumer gets other arrays over the same memory. JAX holds what backs those for as long as any
    alias, view or running computation needs it, so only then does the memory come back.

    A program outlives its iterators, so the spare arrays are held only by the iterators' threads
    that launch it, and are freed as those end.
    """

    def __init__(self, spec: Spec, home: Any, most: int) -> None:
        self.spec = jax.ShapeDtypeStruct(_squeezed(spec.shape), spec.dtype, sharding=home)
        self._shape, self._most = spec.shape, most
        self._holders = threading.local()
        self._put: Callable[[np.ndarray], jax.Array] | None = None
        self._spare: weakref.ref[_Spare] = weakref.ref(collections.deque())

    def take(self) -> jax.Array:
        """An array to donate, with any contents. The last one back is the likeliest in cache."""
        spare = self._spare()
        if spare is None:
            spare = collections.deque(maxlen=self._most)
            self._spare = weakref.ref(spare)
        if threading.current_thread().name == pool.NAME:
            self._holders.spare = spare
        with contextlib.suppress(IndexError):
            if not (array := spare.pop()).is_deleted():
                return array
        blank = buffers.empty(self.spec.shape, self.spec.dtype)
        return jax.device_put(blank, self.spec.sharding)

    def lend(self, array: jax.Array) -> np.ndarray:
        """The column in `array`, which is ready and is not used again."""
        return np.asarray(_Loan(array, self._spare)).view(self.spec.dtype).reshape(self._shape)

    def elements(self, array: jax.Array, sharding: Any) -> Iterable[jax.Array]:
        """Lends each row as an array of its own. `sharding` is the same at every call.

        The consumer makes those that are quick to make, since each would pass the GIL to and fro.
        """
        column, sharding = self.lend(array), sharding or self.spec.sharding
        rows = (column[index, ...] for index in range(len(column)))
        self._put = self._put or _quick_put(column[0, ...], sharding)
        return map(self._put, rows) if self._put else jax.device_put(list(rows), sharding)


def _quick_put(row: np.ndarray, sharding: Any) -> Callable[[np.ndarray], jax.Array] | None:
    """What `device_put` comes to for such rows on one CPU, which takes an eighth of its time."""
    is_elsewhere = sharding and [device.platform for device in sharding.device_set] != ["cpu"]
    if is_elsewhere or not _is_tested():
        return None
    from jaxlib.xla_client import batched_device_put

    model = jax.device_put(row, sharding)
    put = functools.partial(batched_device_put, jax.typeof(model), model.sharding)
    devices, committed = list(model.devices()), model.committed
    return lambda row: put([row], devices, committed, enable_x64=True)
