"""Ops made of other ops."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdata._image_fields import replaced, shape_of
from jaxdata.augment import _random
from jaxdata.augment._arguments import NOT_NEGATIVE, UNIT, Numbers, amount, amounts, known, shaped
from jaxdata.augment._image import Example, Step
from jaxdata.augment._op import BadType, BadValue, describe, is_traced, op, scoped
from jaxdata.augment._views import apply_each

_ARRAYS = (jax.ShapeDtypeStruct, jax.Array, np.ndarray)
_RULE = "Whichever is chosen, the result must have the same fields, shapes and dtypes"


@op
def chain(*fns: Callable[..., Any]) -> Step:
    """Makes one `(key, x)` function that applies `fns` in order.

    Args:
        *fns: Each is called as `fn(key, x)`, with a key of its own, if its first parameter is
            named `key`, and else as `fn(x)`. Bind other arguments by name, with
            `functools.partial`. Adding a step that takes no key leaves the others' keys alone.

    >>> from jaxdata.augment import flip_left_right, random_crop, to_float
    >>> distort = chain(functools.partial(random_crop, size=(2, 2)), flip_left_right, to_float)
    >>> distort(jax.random.key(0), jnp.full((4, 4), 255, jnp.uint8)).tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    >>> distort.__name__
    'chain(random_crop, flip_left_right, to_float)'
    """
    steps = [(fn, _takes_key(fn)) for fn in fns]

    def chained(key: jax.Array, x: Example) -> Example:
        _random.check_key(key)
        drawn = 0
        for fn, takes_key in steps:
            x = fn(_random.derive(key, f"chain {drawn}"), x) if takes_key else fn(x)
            drawn += takes_key
        return x

    return _named(chained, "chain", fns)


@op
def with_probability(fn: Callable[..., Any], p: ArrayLike) -> Step:
    """Makes a `(key, x)` function that applies `fn` with probability `p`, and else returns `x`.

    Args:
        fn: A step, as in `chain`. It must keep every shape and dtype.
        p: A scalar from 0 to 1.

    >>> from jaxdata.augment import invert
    >>> with_probability(invert, 1)(jax.random.key(0), jnp.array([[0.25]])).tolist()
    [[0.75]]
    """
    step = _keyed(fn)
    amount("p", p, within=UNIT)

    def sometimes(key: jax.Array, x: Example) -> Example:
        chosen = _random.chance(key, "with probability", p)
        options = [lambda _, x: x, step]
        names, own_key = ["leaving x as it is", _name(fn)], _random.derive(key, "if chosen")
        return _choose(chosen.astype(jnp.int32), options, names, own_key, x)

    return _named(sometimes, "with_probability", [fn])


@op
def one_of(*fns: Callable[..., Any], weights: Numbers | None = None) -> Step:
    """Makes a `(key, x)` function that applies one of `fns`. Under `vmap`, all are computed.

    Args:
        *fns: Steps, as in `chain`. Their results must agree in every shape and dtype.
        weights: One number of 0 or more for each step; they need not sum to 1. By default, equal.

    >>> from jaxdata.augment import flip_left_right, invert
    >>> pick = one_of(flip_left_right, invert, weights=(1, 0))
    >>> pick(jax.random.key(0), jnp.array([[1, 2]], jnp.uint8)).tolist()
    [[2, 1]]
    """
    steps = [_keyed(fn) for fn in _some(fns)]
    given = amounts("weights", [1] * len(fns) if weights is None else weights)
    shaped("weights", given, None, (len(fns),), "one number for each step", NOT_NEGATIVE)
    values = known(given)
    if values is not None and not values.any():
        raise BadValue("the weights are all 0. Give some step a weight above 0.")

    def picked(key: jax.Array, x: Example) -> Example:
        ends = jnp.stack(list(itertools.accumulate(jnp.asarray(given, jnp.float32))))
        index = (_random.fractions(key, "one of", ()) * ends[-1] > ends[:-1]).sum()
        return _choose(index, steps, list(map(_name, fns)), _random.derive(key, "the one"), x)

    return _named(picked, "one_of", fns)


@op
def views(*fns: Callable[..., Any]) -> Step:
    """Makes a `(key, x)` function that returns a tuple: each of `fns` applied to the same `x`.

    Args:
        *fns: Steps, as in `chain`. Each gets a key of its own, so `views(fn, fn)` gives two
            independent views. They may differ in size. Steps that do the same work are compiled
            once, whether or not they are the same object.

    >>> from jaxdata.augment import invert, transpose
    >>> [view.shape for view in views(transpose, invert)(jax.random.key(0), jnp.ones((1, 2)))]
    [(2, 1), (1, 2)]
    """
    steps = [_keyed(fn) for fn in _some(fns)]

    def viewed(key: jax.Array, x: Example) -> tuple[Example, ...]:
        return apply_each(steps, [_random.derive(key, f"view {i}") for i in range(len(steps))], x)

    return _named(viewed, "views", fns)


@op
def per_example(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of a batch that applies `fn` to each of its rows, with a key of their own.

    It is for maps after `padded_batch`, `batch_by` or buckets, which give the examples one shape.

    Args:
        fn: A step, as in `chain`. The result takes a key if it does.

    >>> from jaxdata.augment import flip_up_down
    >>> per_example(flip_up_down)(jnp.array([[[1], [2]], [[3], [4]]]))[..., 0].tolist()
    [[2, 1], [4, 3]]
    """
    step = _keyed(fn)

    def each(key: jax.Array, x: Example) -> Example:
        leaves, structure = jax.tree.flatten(x)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if is_numeric(leaf)}
        if len(counts := {shape_of(array)[:1] for array in arrays.values()}) != 1 or () in counts:
            raise BadValue(
                f"expected a batch, whose arrays all have one number of rows, but got the shapes "
                f"{[shape_of(array) for array in arrays.values()]}. Put the map after the batching."
            )
        found: list[Any] = []

        def one(key: jax.Array, row: dict[int, jax.Array]) -> dict[int, Any]:
            example = structure.unflatten(row.get(i, leaf) for i, leaf in enumerate(leaves))
            found.extend(jax.tree.flatten(step(key, example)))
            # What only passes through stays as it was, with its 64 bits.
            given = {id(row.get(i, leaf)): leaf for i, leaf in enumerate(leaves)}
            made = {i: leaf for i, leaf in enumerate(found[0]) if id(leaf) not in given}
            found[0] = [given.get(id(leaf)) for leaf in found[0]]
            return made

        _random.check_key(key)
        made = jax.vmap(one)(jax.random.split(key, counts.pop()[0]), arrays)
        return found[1].unflatten(made.get(i, leaf) for i, leaf in enumerate(found[0]))

    return _named(each if step is fn else lambda x: each(jax.random.key(0), x), "per_example", [fn])


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUT"
    )


def _named(combined: Any, name: str, fns: Sequence[Callable[..., Any]]) -> Step:
    combined.__name__ = combined.__qualname__ = f"{name}({', '.join(map(_name, fns))})"
    return scoped(combined)


def _some(fns: Sequence[Callable[..., Any]]) -> Sequence[Callable[..., Any]]:
    if not fns:
        raise BadValue("there are no steps. Pass one function or more.")
    return fns


def _keyed(fn: Callable[..., Any]) -> Step:
    return fn if _takes_key(fn) else lambda _, x: fn(x)


def _takes_key(fn: Callable[..., Any]) -> bool:
    """Whether `fn` is random. Raises if it could not be called as a step."""
    if not callable(fn):
        raise BadType(
            f"each step must be a function, but one is {describe(fn)}. Pass them one by one and "
            "uncalled: chain(random_flip_left_right, to_float), or chain(*steps)."
        )
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return False
    takes_key = next(iter(signature.parameters), None) == "key"
    arguments = ("key", "x") if takes_key else ("x",)
    try:
        signature.bind(*arguments)
    except TypeError as error:
        raise BadType(
            f"cannot call {_name(fn)}({', '.join(arguments)}): {error}. A random step's first "
            "parameter must be named `key`, and other arguments must be bound by name, as in "
            "functools.partial(random_crop, size=(24, 24))."
        ) from None
    return takes_key


def _name(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def _choose(
    index: jax.Array, steps: Sequence[Step], names: Sequence[str], key: jax.Array, x: Example
) -> Example:
    """`steps[index](key, x)`. What every step passes through may be anything, even text."""
    if len(steps) == 1:
        return steps[0](key, x)
    outlines = [_outline(step, key, x) for step in steps]
    # A crop adds flags and makes arrays of lists. Steps that do not are brought into line.
    template = functools.reduce(_conformed, outlines)
    outlines = [_conformed(outline, template) for outline in outlines]
    for name, outline in zip(names[1:], outlines[1:], strict=True):
        _check_alike(outlines[0], outline, names[0], name)
    leaves, structure = jax.tree.flatten(outlines[0])
    by_leaf = zip(*map(jax.tree.leaves, outlines), strict=True)
    changing = [i for i, found in enumerate(by_leaf) if len(set(map(id, found))) > 1]

    def branch(step: Step) -> list[jax.Array]:
        found = jax.tree.leaves(_conformed(step(key, x), template))
        return [jnp.asarray(found[i]) for i in changing]

    if is_traced(index):
        chosen = lax.switch(index, [functools.partial(branch, step) for step in steps])
    else:
        chosen = branch(steps[int(index)])
    for i, leaf in zip(changing, chosen, strict=True):
        leaves[i] = leaf
    return structure.unflatten(leaves)


def _outline(step: Step, key: jax.Array, x: Example) -> Example:
    """The step's result, with a shape and a dtype in place of each leaf that it computes."""
    given, found = set(map(id, jax.tree.leaves(x))), []

    def outlined(leaf: Any) -> Any:
        return _spec(leaf) if is_traced(leaf) and id(leaf) not in given else leaf

    jax.eval_shape(lambda: found.append(jax.tree.map(outlined, step(key, x))))
    return found[0]


def _conformed(x: Example, template: Example) -> Example:
    """`x` with the arrays and flags of `template`, as a step that loses nothing would give them."""
    if not isinstance(x, Mapping) or not isinstance(template, Mapping):
        return x
    changes = {}
    for name, wanted in template.items():
        value = x.get(name)
        if isinstance(value, list | tuple) and isinstance(wanted, _ARRAYS):
            value = changes[name] = jnp.asarray(value)
        if isinstance(value, Mapping):
            changes[name] = _conformed(value, wanted)
        elif str(name).endswith("_valid") and name[:-6] in template and wanted is not None:
            changes[name] = _widened(value, shape_of(wanted))
    return replaced(x, changes)


def _widened(flags: Any, shape: tuple[int, ...]) -> Any:
    """All true if there are no flags. One for each person, from `pad_to`, goes to each joint."""
    if flags is None:
        return jnp.ones(shape, bool)
    if len(shape) != 2 or shape_of(flags) != shape[:1]:
        return flags
    if isinstance(flags, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, flags.dtype)
    return jnp.broadcast_to(jnp.asarray(flags)[:, None], shape)


def _check_alike(first: Example, second: Example, first_name: str, second_name: str) -> None:
    structures = jax.tree.structure(first), jax.tree.structure(second)
    if structures[0] != structures[1]:
        raise BadValue(
            f"{first_name} gives {structures[0]}, but {second_name} gives {structures[1]}. {_RULE}."
        )
    pairs = zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True)
    for (path, ours), theirs in pairs:
        if ours is not theirs and _spec(ours) != _spec(theirs):
            where = f" in {jax.tree_util.keystr(path)}" if path else ""
            raise BadValue(
                f"{first_name} gives {describe(_spec(ours))}{where}, but {second_name} gives "
                f"{describe(_spec(theirs))}. {_RULE}: resize or convert in each, or afterwards."
            )


def _spec(leaf: Any) -> jax.ShapeDtypeStruct:
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)
