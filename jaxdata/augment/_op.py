"""What every public op shares: its name in profiles, its errors, and its life under a mesh."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._image_fields import BadField
from jaxdata.augment import _clips

P = ParamSpec("P")
R = TypeVar("R")
Array = jax.Array | np.ndarray
IN_PIPELINE = jax.make_user_context(False)
"""Set while a device map is traced. Elsewhere a check would only slow each call of a `jit`."""


class BadValue(Exception):
    """Leaves an op as a ValueError that begins with the op's name."""


class BadType(Exception):
    """Leaves an op as a TypeError that begins with the op's name."""


def op(fn: Callable[P, R]) -> Callable[P, R]:
    """As `scoped`, for a function of images. Given a clip, it is applied to each frame."""

    @functools.wraps(fn)
    def on_frames(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if not (clip := next(filter(_clips.is_clip, given), None)):
            return fn(*args, **kwargs)

        def on_frame(frame: Any) -> R:
            own = [frame if each is clip else each for each in given]
            return fn(*own[: len(args)], **dict(zip(kwargs, own[len(args) :], strict=True)))

        return _clips.each_frame(on_frame, clip)

    return scoped(on_frames)


def scoped(fn: Callable[P, R]) -> Callable[P, R]:
    """Runs `fn` in a scope of its name, and puts that name on the errors of the shared checks."""

    @functools.wraps(fn)
    def named(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with jax.named_scope(fn.__name__):
                return _call_on_auto_axes(fn, *args, **kwargs)
        except (BadValue, BadField) as error:
            raise ValueError(f"{fn.__name__}: {error}") from None
        except BadType as error:
            raise TypeError(f"{fn.__name__}: {error}") from None

    return named


def describe(value: object) -> str:
    """A few words for an error to say what arrived, however large it is."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of dtype {value.dtype} and shape {tuple(value.shape)}"
    text = repr(value) if isinstance(value, int | float | str | tuple | list | None) else ""
    return text if 0 < len(text) <= 40 else f"a value of type {type(value).__name__}"


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def refuse(wrong: Array, values: Array, message: str) -> None:
    """Raises if any of `values` is `wrong`, with one of those in the `{}` of `message`.

    A compiled program cannot raise, but a pipeline can for it.
    """
    if not is_traced(wrong):
        if wrong.any():
            raise BadValue(message.format(np.asarray(values)[np.asarray(wrong)][0]))
    elif IN_PIPELINE.value:
        from jax.experimental import checkify

        culprit = jnp.ravel(values)[jnp.argmax(wrong)]
        checkify.debug_check(~jnp.any(wrong), message, culprit)


def _call_on_auto_axes(fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """`fn(*args, **kwargs)`, with any explicit mesh axes made automatic.

    Over explicit axes JAX must work out the sharding of every step, and under `vmap` it cannot for
    a gather or a branch. Leaves that are not traced reach `fn`, and leave it, as they are.
    """
    if not any(map(_is_explicit, jax.tree.leaves((args, kwargs), is_opaque))):
        return fn(*args, **kwargs)
    leaves, structure = jax.tree.flatten((args, kwargs), is_opaque)
    chosen = {i: leaf for i, leaf in enumerate(leaves) if _is_explicit(leaf)}
    shardings = [jax.typeof(leaf).sharding for leaf in chosen.values()]
    if any(any(sharding.spec) for sharding in shardings):
        return fn(*args, **kwargs)  # A whole batch, which must stay split as it is.
    results: list[Any] = []

    def computed(arrays: dict[int, jax.Array]) -> dict[int, jax.Array]:
        args, kwargs = structure.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(leaves))
        origins = {id(arrays.get(i, leaf)): leaf for i, leaf in enumerate(leaves)}
        found, shape = jax.tree.flatten(fn(*args, **kwargs), is_opaque)
        results.extend([shape, [origins.get(id(leaf), leaf) for leaf in found]])
        new = (i for i, leaf in enumerate(found) if id(leaf) not in origins)
        return {i: found[i] for i in new if isinstance(found[i], jax.Array)}

    mesh = shardings[0].mesh
    with jax.sharding.use_abstract_mesh(mesh):
        arrays = jax.sharding.auto_axes(computed, out_sharding=jax.P())(chosen)
    shape, found = results
    return shape.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(found))


def _is_explicit(leaf: Any) -> bool:
    return is_traced(leaf) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)


def is_opaque(node: Any) -> bool:
    """Whether flattening would fail, as it does for a dict whose keys cannot be sorted."""
    return isinstance(node, dict) and not all(isinstance(name, str) for name in node)
