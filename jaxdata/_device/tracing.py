"""Traces device maps on one element each, and learns which fields they read and return."""

import dataclasses
import inspect
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxdata._device import compiling
from jaxdata._elements import columns, narrowing, trees
from jaxdata._elements.trees import Spec, Tree, TreeDef
from jaxdata._image_fields import Unsized
from jaxdata._threads.pool import Settings
from jaxdata._verbs import route
from jaxdata._verbs.function import Function
from jaxdata.augment._op import IN_PIPELINE

_KEY = Spec((2,), np.dtype(np.uint32))
_HOST_ADVICE = (
    "A map runs on the device, so it must be written with jax.numpy and jax.lax. "
    "To run any Python on the host instead, pass host=True."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    name: str
    jaxpr: Any
    """From the leaves in `takes` to the new leaves of the result, and then those of `checks`."""
    takes: tuple[int, ...]
    """The leaves that are arrays. The key, if there is one, counts as the last leaf."""
    reads: tuple[int, ...]
    """Those of them that it computes with."""
    treedef: TreeDef
    results: tuple[int | Spec, ...]
    """For each leaf of the result: the leaf that it passes through untouched, or its spec."""
    checks: TreeDef | None
    """That of a `checkify.Error`. So a map can raise: the host reads how its checks came out."""

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        """The outputs of `jaxpr`, from the leaves in `reads`."""
        given = dict(zip(self.reads, arrays, strict=True))
        # An argument that no equation mentions is never looked at.
        arguments = (given.get(leaf) for leaf in self.takes)
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *arguments)

    def raise_failure(self, outcomes: Sequence[Any]) -> None:
        """`outcomes` are the leaves of `checks`, with leading axes. Flags are fetched first."""
        assert self.checks is not None
        pairs = zip(outcomes, self.jaxpr.out_avals[-len(outcomes) :], strict=True)
        flags = [np.asarray(leaf) for leaf, one in pairs if (one.shape, one.dtype) == ((), bool)]
        # JAX would visit every row in Python, so only those with a flag set are shown to it.
        for row in np.argwhere(np.any(flags, axis=0)):
            error = self.checks.unflatten(np.asarray(leaf)[*row] for leaf in outcomes)
            if failure := error.get_exception():
                raise ValueError(f"{self.name}: {str(failure).removesuffix(' (`check` failed)')}")


@dataclasses.dataclass(eq=False)
class Value:
    """Stands for an array, with the leading axes of a chunk."""

    spec: Spec
    leaf: int | None = None
    """The leaf of the inputs that it comes from. None if a step computes it."""
    holds: str = "data"
    """Or the "keys" of a random map, or the "indices" of resident rows."""
    name: str = ""


class Operation(NamedTuple):
    """`fn(tables, *reads)` gives `writes` for one example. It is mapped over the axes `lead`."""

    fn: Callable[..., list[jax.Array]]
    lead: tuple[int, ...]
    reads: list[Value]
    writes: list[Value]
    traced: Traced | None = None
    """None for a gather."""


class Graph(NamedTuple):
    maps: list[Operation]
    """Those that an output depends on, or that check or print something."""
    outputs: list[Value]
    treedef: TreeDef


def graph(expr: route.Expr, treedef: TreeDef, specs: Sequence[Spec]) -> Graph:
    """Evaluates `expr` on `Value`s. `treedef` and `specs` describe the list of its inputs."""
    maps: list[Operation] = []

    def flatten(element: Tree) -> tuple[list[Value], TreeDef]:
        values, structure = jax.tree.flatten(element)
        for value, name in zip(values, trees.field_names(structure), strict=True):
            value.name = value.name or name
        return values, structure

    def apply(node: route.Apply, element: Tree, key: Value | None) -> Tree:
        given, structure = flatten(element)
        lead: Any = given[0].spec.shape[: node.depth]
        example = [Spec(value.spec.shape[node.depth :], value.spec.dtype) for value in given]
        traced = trace(node.function, structure, example, bool(key), node.follows_padding)
        _check_arithmetic(node.function, traced)
        if key:
            key.holds, key.name = "keys", "the keys"
            given.append(key)
        writes = [Value(Spec(lead + each.shape, each.dtype)) for each in traced.jaxpr.out_avals]
        reads = [given[leaf] for leaf in traced.reads]
        maps.append(Operation(lambda _, *arrays: traced(*arrays), lead, reads, writes, traced))
        new = iter(writes)
        results = (given[each] if isinstance(each, int) else next(new) for each in traced.results)
        return traced.treedef.unflatten(results)

    inputs = treedef.unflatten(Value(spec, leaf) for leaf, spec in enumerate(specs))
    outputs, structure = flatten(route.evaluate(expr, inputs, apply, lambda _, rows: rows))
    needed, live = set(outputs), []
    for step in reversed(maps):
        assert step.traced is not None
        if needed.intersection(step.writes) or step.traced.jaxpr.effects or step.traced.checks:
            needed.update(step.reads)
            live.append(step)
    return Graph(live[::-1], outputs, structure)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Nested ones too. Where platforms have forms of their own, those of the CPU."""
    for equation in jaxpr.eqns:
        yield equation
        if platforms := equation.params.get("branches_platforms"):
            branch = next(i for i, names in enumerate(platforms) if not names or "cpu" in names)
            yield from equations(equation.params["branches"][branch].jaxpr)
        else:
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)


def _check_arithmetic(function: Function, traced: Traced) -> None:
    """Refuses integer arithmetic on a field that holds floats in the function's other batches.

    A batch of such a field may hold only Python's ints, and then their products could wrap around.
    """

    def integers(values: Iterable[Any]) -> int:
        return sum(getattr(value, "dtype", None) in (jnp.int32, jnp.int64) for value in values)

    if not all(each.size for each in traced.jaxpr.in_avals):  # An empty list has no dtype.
        return
    given = integers(traced.jaxpr.in_avals)
    computed = integers(v.aval for each in equations(traced.jaxpr.jaxpr) for v in each.outvars)
    function.integers.add((traced.takes, given, computed))
    for takes, other_given, other_computed in tuple(function.integers):
        if takes == traced.takes and (given - other_given) * (computed - other_computed) > 0:
            raise TypeError(
                f"The dtype of a field that {function.name} computes with is an integer in some "
                "batches and a float in others. Give all its values one dtype where they are "
                "made, as with 0.0 for 0, or float(x)."
            )


class _HostField(Unsized):
    """Stands in for text, or for rows of unequal shape, which a device cannot hold."""

    def __init__(self, name: str, spec: Spec) -> None:
        self.sizes = spec.shape
        self._problem = f"{name} is not numeric, so a device map can only return it or drop it"
        self._is_text = not trees.is_numeric(spec.dtype)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(self._problem)

    def __getattr__(self, name: str) -> NoReturn:
        # `hasattr(leaf, "dtype")` may pass over text, but must not pass over a ragged array.
        raise (AttributeError if self._is_text else TypeError)(self._problem)

    def __repr__(self) -> str:
        return f"<{self._problem}>"


# Python's defaults for these would give an answer, and it would be wrong.
for _special in "eq ne hash bool len iter getitem contains str format array add radd".split():  # noqa: SIM905
    setattr(_HostField, f"__{_special}__", _HostField._refuse)


def trace(
    function: Function, treedef: TreeDef, specs: Sequence[Spec], keyed: bool, follows_padding: bool
) -> Traced:
    """Calls the function once for each structure, shape and dtype. Leaves with an unknown size
    reach it as stand-ins that can only be returned or dropped."""
    signature = tuple(Spec(spec.shape, narrowing.device_dtype(spec.dtype)) for spec in specs)

    def build() -> Traced:
        before = _global_random_state()
        with compiling.notice(f"the map {function.name}"):
            traced = _trace(function, treedef, signature, keyed, follows_padding)
        if len(function.traces.values()) + 1 == compiling.MANY_SHAPES:
            compiling.warn_of_many_shapes(function.name, str(treedef.unflatten(signature)))
        # Another thread may have drawn meanwhile, so a second trace has to confirm it.
        if function.draws or _global_random_state() != before:
            again = _trace(function, treedef, signature, keyed, follows_padding)
            if _contents(again) != _contents(traced):
                raise ValueError(
                    f"{function.name} draws random numbers outside JAX. A device map is traced "
                    "once, so every example would get the same draw. Use random_map and draw "
                    "from its key with jax.random, or use random_map(..., host=True)."
                )
        return traced

    return function.traces.get((treedef, signature, Settings.current().arithmetic), build)


def _global_random_state() -> bytes:
    return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))


def _contents(traced: Traced) -> tuple[str, list[bytes]]:
    arrays = [const for const in traced.jaxpr.consts if not trees.is_key(const.dtype)]
    return str(traced.jaxpr), [np.asarray(array).tobytes() for array in arrays]


def _trace(
    function: Function, treedef: TreeDef, specs: Sequence[Spec], keyed: bool, follows_padding: bool
) -> Traced:
    specs = [*specs, _KEY] if keyed else specs
    names = trees.field_names(treedef)
    arrays = [i for i, s in enumerate(specs) if trees.is_numeric(s.dtype) and None not in s.shape]
    found: list[Any] = []

    def flat(*tracers: jax.Array) -> list[jax.Array]:
        given = dict(zip(arrays, tracers, strict=True))
        leaves = [
            given[i] if i in given else _HostField(name, specs[i]) for i, name in enumerate(names)
        ]
        element = treedef.unflatten(leaves)
        keys = [jax.random.wrap_key_data(tracers[-1], impl="threefry2x32")] if keyed else []
        result = _call(function, keys, element)
        outputs, structure = trees.flatten(result)
        if not outputs:
            raise TypeError(f"{function.name} returned {result!r}. It must return the new element.")
        if follows_padding and route.loses_valid(element, structure.unflatten(outputs), outputs):
            raise route.lost_valid_error(function)
        origins = {id(leaf): i for i, leaf in enumerate(leaves)}
        results = [
            origins[id(leaf)] if id(leaf) in origins else _as_array(leaf, name, function)
            for leaf, name in zip(outputs, trees.field_names(structure), strict=True)
        ]
        described = [r if isinstance(r, int) else Spec(r.shape, r.dtype) for r in results]
        found.extend([structure, tuple(described)])
        return [result for result in results if not isinstance(result, int)]

    # One trace serves every placement, so it must not see a mesh that the caller has set.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.disable_jit(False):
        shapes = (jax.ShapeDtypeStruct(specs[i].shape, specs[i].dtype) for i in arrays)
        with IN_PIPELINE(True):
            closed = jax.make_jaxpr(flat)(*shapes)
        closed, checks = _checks_as_outputs(closed)
    if any(jax.typeof(const).sharding.mesh.explicit_axes for const in closed.consts):
        raise ValueError(
            f"{function.name} uses an array that lives on a mesh, but a map is compiled for any "
            "devices. Give it a copy from jax.device_get, or pass it with functools.partial."
        )
    jaxpr = closed.jaxpr
    mentioned = {id(v) for eqn in jaxpr.eqns for v in eqn.invars} | set(map(id, jaxpr.outvars))
    reads = tuple(i for i, var in zip(arrays, jaxpr.invars, strict=True) if id(var) in mentioned)
    return Traced(function.name, closed, tuple(arrays), reads, found[0], found[1], checks)


def _checks_as_outputs(closed: Any) -> tuple[Any, TreeDef | None]:
    """The jaxpr with further outputs in place of its calls of `checkify.check`, if it has any."""
    if not any(hasattr(effect, "error_type") for effect in closed.effects):
        return closed, None
    from jax.experimental import checkify

    checked = checkify.checkify(jax.extend.core.jaxpr_as_fun(closed))
    retrace = jax.make_jaxpr(lambda *arrays: checked(*arrays)[::-1], return_shape=True)
    closed, (_, error) = retrace(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in closed.in_avals))
    return closed, jax.tree.structure(error)


def _call(function: Function, keys: Sequence[jax.Array], element: Tree) -> Tree:
    try:
        return function(keys, element)
    except (TypeError, AttributeError, jax.errors.JAXIndexError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        count = len(keys) + len(trees.arguments(element))
        advice = _arity_advice(function, count, bool(keys)) or _HOST_ADVICE
        raise TypeError(f"JAX cannot trace {function.name}: {cause}. {advice}") from error
    except StopIteration as error:
        raise RuntimeError(f"{function.name} raised StopIteration.") from error
    except Exception as error:
        error.add_note(f"Raised while JAX traced {function.name}. {_HOST_ADVICE}")
        raise


def _arity_advice(function: Function, count: int, keyed: bool) -> str | None:
    try:
        signature = inspect.signature(function.fn)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*range(count))
    except TypeError:
        if not keyed and next(iter(signature.parameters), None) == "key":
            return "It takes a key, so pass it to random_map."
        return (
            f"It is called with {'a key and then ' if keyed else ''}the element; "
            f"a tuple is spread over the arguments. That makes {count} here."
        )
    return None


def _as_array(leaf: Any, name: str, function: Function) -> jax.Array:
    try:
        if not any(isinstance(item, jax.Array) for item in jax.tree.leaves(leaf)):
            leaf = narrowing.narrow(columns.to_array(leaf), f"{name} from {function.name}")
        array = jnp.asarray(leaf)
    except narrowing.NarrowingError:
        raise
    except (TypeError, ValueError) as error:
        fix = (
            "A list is one array: return a tuple or a dict to keep its items apart."
            if isinstance(leaf, list)
            else "To make text or other objects, pass host=True."
        )
        raise TypeError(f"{function.name} returned no array as {name}. {fix}") from error
    # A weak dtype would change how the consumer's arithmetic promotes.
    return jax.lax.convert_element_type(array, array.dtype) if array.weak_type else array
