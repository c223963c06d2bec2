"""The CPU form of a map: one loop over the examples, compiled into a single function.

A vmapped program passes over the whole batch once for each fusion. The loop keeps one example in
cache, and takes only one branch of a `cond`. It uses one core, so several threads launch it.
The tag that asks for it is internal to XLA, so only known operations go this way, and the caller
falls back on `vmap` if compiling fails.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxdata._elements import trees

Arrays = Sequence[jax.Array]
OneRow = Callable[[Arrays, Arrays], list[jax.Array]]

COMPILER_OPTIONS = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    "xla_cpu_experimental_ynn_fusion_type": "",
}

# Without XLA's tree reductions a sum runs in sequence, and a long one would lose precision.
_LONGEST_FLOAT_SUM = 1 << 14

_KNOWN = frozenset(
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


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation that would run on a CPU, nested ones included."""
    for equation in jaxpr.eqns:
        yield equation
        if platforms := equation.params.get("branches_platforms"):
            branch = next(i for i, names in enumerate(platforms) if not names or "cpu" in names)
            yield from equations(equation.params["branches"][branch].jaxpr)
        else:
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)


def obstacle(jaxpr: Any) -> str | None:
    """Why this function cannot be part of a kernel, if it cannot."""
    for equation in equations(jaxpr):
        if equation.primitive.name not in _KNOWN:
            return f"it uses {equation.primitive.name}"
        if equation.primitive.name == "reduce_sum":
            summed = equation.invars[0].aval
            terms = math.prod(summed.shape[axis] for axis in equation.params["axes"])
            if terms > _LONGEST_FLOAT_SUM and jax.dtypes.issubdtype(summed.dtype, np.inexact):
                return "it has a long sum"
    return None


def loop(
    fn: OneRow, lead: tuple[int, ...], into: dict[int, jax.Array], tables: Arrays, arrays: Arrays
) -> list[jax.Array]:
    """Maps `fn(tables, row)` over the axes `lead` of `arrays`.

    Result `i` overwrites `into[i]` if there is one, which saves filling it with zeros first.
    """
    from jax.experimental.xla_metadata import set_xla_metadata

    given = [*tables, *arrays]

    @jax.jit
    def kernel(full: dict[int, jax.Array], into: dict[int, jax.Array]) -> list[jax.Array]:
        inner = [full[i] if x.size else jnp.zeros(x.shape, x.dtype) for i, x in enumerate(given)]
        make = jax.jit(functools.partial(fn, inner[: len(tables)]))
        return _fill(make, lead, inner[len(tables) :], into, _zero_from(full.values()))

    results = kernel({i: x for i, x in enumerate(given) if x.size}, into)
    # Tagging the call's result marks the call alone. A `with` block would mark all that is in it.
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


def _fill(
    make: Any, lead: tuple[int, ...], arrays: Arrays, into: dict[int, jax.Array], zero: jax.Array
) -> list[jax.Array]:
    count = math.prod(lead)
    rows, blanks = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(lead) :]), (arrays, into))
    specs = make.eval_shape([jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in rows])
    wholes = [
        blanks[i] if i in blanks else jnp.zeros((count, *spec.shape), spec.dtype)
        for i, spec in enumerate(specs)
    ]

    def step(carry: Any, row: Arrays) -> tuple[Any, None]:
        index, wholes = carry
        update = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return (index + 1, list(map(update, wholes, make(row)))), None

    (_, wholes), _ = jax.lax.scan(step, (zero, wholes), rows, length=count)
    return [whole.reshape(*lead, *whole.shape[1:]) for whole in wholes]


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
