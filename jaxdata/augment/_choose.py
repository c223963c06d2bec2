"""Applies one of several steps to an example, chosen by a number that may be traced."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdata._fields import replaced, shape_of
from jaxdata.augment._arguments import is_traced
from jaxdata.augment._image import Example
from jaxdata.augment._op import BadValue, describe

Step = Callable[[jax.Array, Example], Example]

_ARRAYS = (jax.ShapeDtypeStruct, jax.Array, np.ndarray)
_RULE = "Whichever is chosen, the result must have the same fields, shapes and dtypes"


def choose(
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
