"""What every public op shares: its name in profiles and errors, its image, clips and meshes."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._batch_check import is_batch
from jaxdata._image_fields import BadField, replaced, shape_of
from jaxdata.augment import _check
from jaxdata.augment._check import Array, BadType, BadValue, describe, is_traced

P = ParamSpec("P")
R = TypeVar("R")
# An image or a dict; an op returns the same kind. `Any`, since a union would make callers cast.
Example = Any
# A random op with its other arguments bound: `step(key, x)`.
Step = Callable[[jax.Array, Example], Example]
IN_PIPELINE = jax.make_user_context(False)
"""Set while a device map is traced. Elsewhere a check would only slow each call of a `jit`."""

_MOST_COLOUR_CHANNELS = 4
_MOST_USUAL_BANDS = 16
_BATCH_FIX = "Put the map before batch(), or use jax.vmap."


def scoped(fn: Callable[P, R]) -> Callable[P, R]:
    """Checks any `key`, and runs `fn` in a scope of its name, which its errors get too."""
    is_random = "key" in inspect.signature(fn).parameters

    @functools.wraps(fn)
    def named(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            if is_random:
                _check.one_key(args[0] if args else kwargs.get("key"))
            with jax.named_scope(fn.__name__):
                return _on_auto_axes(lambda call: fn(*call[0], **call[1]), (args, kwargs))
        except (BadValue, BadField) as error:
            raise ValueError(f"{fn.__name__}: {error}") from None
        except BadType as error:
            raise TypeError(f"{fn.__name__}: {error}") from None

    return named


def op(fn: Callable[P, R], get: Callable[[Example], jax.Array] | None = None) -> Callable[P, R]:
    """As `scoped`, for a function of an `x` or a `batch`. A clip goes to it frame by frame."""
    body: Callable[..., R] = fn
    signature = inspect.signature(fn)
    name = "x" if "x" in signature.parameters else "batch"

    @functools.wraps(fn)
    def applied(*args: Any, **kwargs: Any) -> Any:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise BadType(error) from None

        def on_frame(x: Example) -> Any:
            result = body(**given | {name: get(x) if get else x})
            return with_image(x, result) if get else result

        x = given[name]
        is_clip = isinstance(x, Mapping) and "video" in x and "image" not in x
        return _each_frame(on_frame, x) if is_clip else on_frame(x)

    return scoped(applied)


def image_op(get: Callable[[Example], jax.Array]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """An `op` that changes the image alone. Its body is given `get(x)`, and returns an image."""
    return lambda fn: op(fn, get)


def get_pixels(x: Example) -> jax.Array:
    """The image of `x` in whatever shape it has, for ops that treat each value on its own."""
    if isinstance(x, tuple):
        raise BadType(
            "x must be an image or a dict, but is a tuple. Apply the op to the image alone: "
            "lambda image, label: (op(image), label)."
        )
    if isinstance(x, Mapping):
        x = field(x, "image")
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise BadType("x must be an image or a dict, but is a key. The key comes first.")
    if isinstance(x, bytes | str) or (isinstance(x, np.ndarray) and x.dtype.kind in "OSU"):
        raise BadType(f"the image must hold pixels, but is {describe(x)}. Decode it first.")
    return jnp.asarray(_check.numbers("the image", x))


def field(x: Mapping[str, Any], name: str) -> Any:
    if name not in x:
        raise BadValue(f"the dict has no field {name!r}, only {list(x)}. Rename the field.")
    return x[name]


def get_image(x: Example) -> jax.Array:
    """The one image of `x`, of shape (H, W, C) or (H, W)."""
    shape = (image := get_pixels(x)).shape
    if problem := f", which is a batch. {_BATCH_FIX}" if is_batch(shape) else layout_problem(shape):
        raise BadValue(f"expected one image (height, width, channels), but got {shape}{problem}")
    return image


def get_intensities(x: Example) -> jax.Array:
    """As `get_image`, for ops whose result a bool image could not hold."""
    image = get_image(x)
    if image.dtype == bool:
        raise BadType("the image must hold integers or floats, but is bool. Apply to_float first.")
    return image


def get_colours(x: Example) -> jax.Array:
    """As `get_intensities`, for ops that take the channels to be red, green and blue, or grey."""
    image = get_intensities(x)
    if image.shape[2:] not in ((), (1,), (3,)):
        raise BadValue(
            f"expected an RGB or a grey image, but got shape {image.shape}. Apply the op to the "
            "colour channels alone, as in image[..., :3]."
        )
    return image


def with_image(x: Example, image: Any) -> Example:
    return replaced(x, {"image": image}) if isinstance(x, Mapping) else image


def layout_problem(shape: tuple[int, ...]) -> str | None:
    if len(shape) > 3:
        return f", which looks like a batch. {_BATCH_FIX}"
    if len(shape) < 2:
        return ". Reshape it first."
    if 0 in shape:
        return ", which has no pixels."
    # Multispectral images have many channels too, so only shapes unlikely for them are refused.
    height, width, channels = (*shape, 1)[:3]
    if channels <= _MOST_COLOUR_CHANNELS:
        return None
    if height != width and height <= _MOST_COLOUR_CHANNELS:
        return (
            ", which looks channels-first. Use jnp.moveaxis(image, 0, -1); or for a batch of "
            "grey images, jax.vmap."
        )
    signs = (height != width, width == channels, channels > _MOST_USUAL_BANDS)
    if sum(signs) > 1:
        return (
            f", which looks like a batch of grey images. {_BATCH_FIX} If these are the bands of "
            "one image, apply the op to a few at a time, with the same key."
        )
    return None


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


class Lifted:
    """`fn(*args, x)` as a function from arrays to arrays, which JAX can transform.

    Its `inputs` are the leaves of `x` that it `takes`, and its outputs the new leaves that it
    `gives`. All others go round the transformation, so they may be text, and keep their 64 bits.
    """

    def __init__(self, fn: Any, x: Any, takes: Any = None, gives: Any = is_traced) -> None:
        self._fn, self._gives = fn, gives
        self._leaves, self._structure = jax.tree.flatten(x, _is_opaque)
        self.inputs = {i: leaf for i, leaf in enumerate(self._leaves) if takes and takes(leaf)}

    def __call__(self, inputs: Mapping[int, Any], *args: Any) -> list[Any]:
        given = [inputs.get(i, leaf) for i, leaf in enumerate(self._leaves)]
        origins = dict(zip(map(id, given), self._leaves, strict=True))
        result = self._fn(*args, self._structure.unflatten(given))
        found, self._shape = jax.tree.flatten(result, _is_opaque)
        made = [id(leaf) not in origins and self._gives(leaf) for leaf in found]
        self._kept = {i: origins.get(id(x), x) for i, x in enumerate(found) if not made[i]}
        return [leaf for i, leaf in enumerate(found) if made[i]]

    def result(self, outputs: Sequence[Any]) -> Any:
        made, places = iter(outputs), range(self._shape.num_leaves)
        leaves = (self._kept[i] if i in self._kept else next(made) for i in places)
        return self._shape.unflatten(leaves)


def _is_opaque(node: Any) -> bool:
    """Whether flattening would fail, as it does for a dict whose keys cannot be sorted."""
    return isinstance(node, dict) and not all(isinstance(name, str) for name in node)


def _on_auto_axes(fn: Callable[[Any], R], x: Any) -> R:
    """`fn(x)`, with any explicit mesh axes made automatic.

    Over explicit axes JAX must work out the sharding of every step, and under `vmap` it cannot for
    a gather or a branch.
    """
    lifted = Lifted(fn, x, lambda a: is_traced(a) and jax.typeof(a).sharding.mesh.explicit_axes)
    shardings = [jax.typeof(leaf).sharding for leaf in lifted.inputs.values()]
    if not shardings or any(any(sharding.spec) for sharding in shardings):
        return fn(x)  # A whole batch must stay split as it is.
    with jax.sharding.use_abstract_mesh(shardings[0].mesh):
        return lifted.result(jax.sharding.auto_axes(lifted, out_sharding=jax.P())(lifted.inputs))


def _each_frame(apply: Callable[[Any], Any], clip: Mapping[str, Any]) -> Any:
    """The "video" is (T, H, W, C), or (N, T, H, W, C) for an op of a batch.

    Other fields with pixels for each frame, such as a mask of (T, H, W), go frame by frame too.
    Boxes and keypoints need not, since one motion serves them all, whatever their leading axes.
    """
    shape = shape_of(clip["video"])
    if len(shape) not in (4, 5):
        raise BadValue(
            f"'video' must be pixels of shape (frames, height, width, channels), but has shape "
            f"{shape}. Decode it first, with jaxdata.io.decode_video."
        )
    axis, given = len(shape) - 4, _renamed(clip, "video", "image")
    framed, passed = {}, set(map(id, jax.tree.leaves(given)))
    for name, value in given.items():
        own = shape_of(value)
        later = (own[at : at + 2] for at in range(axis + 1, len(own)))
        if own[: axis + 1] == shape[: axis + 1] and shape[-3:-1] in later:
            framed[name] = jnp.asarray(value)
    lifted = Lifted(lambda own, rest: apply(replaced(rest, own)), given, gives=lambda _: True)
    result = lifted.result(jax.vmap(lifted, axis)({}, framed))

    def whole(path: tuple[Any, ...], leaf: Any) -> Any:
        if id(leaf) in passed:
            return leaf
        return jnp.moveaxis(leaf, 0, axis) if len(path) == 1 and path[0].key in framed else leaf[0]

    def as_clip(view: Any) -> dict[str, Any]:
        return _renamed(jax.tree.map_with_path(whole, view), "image", "video")

    return tuple(map(as_clip, result)) if isinstance(result, tuple) else as_clip(result)


def _renamed(fields: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    result = replaced(fields, {new: fields[old]})
    del result[old]
    return result
