"""`with_fields`, which tells the ops inside a function what further fields are."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._image_fields import DECLARED, Declared, Kind, Pairs
from jaxdata.augment._op import BadType, BadValue, describe, op

Names = str | Sequence[str]
FlipPairs = Sequence[Sequence[int]]

# Makes `jit` trace a function anew when the fields are declared otherwise.
_TRACED_WITH = jax.make_user_context()


@op
def with_fields(
    fn: Callable[..., Any],
    *,
    images: Names = (),
    masks: Names = (),
    boxes: Names = (),
    keypoints: Names = (),
    flip_pairs: FlipPairs | Mapping[str, FlipPairs] | None = None,
    keep: Names = (),
) -> Callable[..., Any]:
    """Makes a function like `fn`, in which geometry moves further fields, or leaves them alone.

    It holds for every op that `fn` calls, and for the decoders of `jaxdata.io`. A nested field is
    named as "faces/bbox".

    Args:
        fn: An op, a chain, or a function of your own. The result takes the same arguments.
        images: Resampled and filled as "image" is. Colour ops leave them alone.
        masks: Sampled nearest: (H, W), (H, W, C), or (N, H, W) with one for each object.
        boxes: Moved as "boxes" is, with flags in `<name>_valid`.
        keypoints: Moved as "keypoints" is, with flags in `<name>_valid`.
        flip_pairs: The joints that change places in a mirror image, such as `[(1, 2), (3, 4)]`,
            or `[]` if none do. For fields with different joints, a dict of those by name.
        keep: Left as they are, whatever their names and shapes. A dict's name covers its fields.

    >>> from jaxdata.augment import flip_left_right
    >>> flip = with_fields(flip_left_right, images=["target"])
    >>> flip({"image": np.uint8([[1, 2]]), "target": np.uint8([[3, 4]])})["target"].tolist()
    [[4, 3]]
    """
    if not callable(fn):
        raise BadType(f"fn must be a function, but is {describe(fn)}. Join steps with chain.")
    given = zip(Kind, (images, masks, boxes, keypoints, keep), strict=True)
    kinds: dict[str, Kind] = {}
    for kind, names in given:
        for name in _names(kind.value, names):
            if kinds.setdefault(name, kind) is not kind:
                raise BadValue(f"{name!r} is in both {kinds[name].value} and {kind.value}.")
    if kinds.pop("image", Kind.IMAGE) is not Kind.IMAGE:
        raise BadValue("'image' is the field that ops work on, so it is always moved as an image.")
    by_name: Any = flip_pairs if isinstance(flip_pairs, Mapping) else {None: flip_pairs}
    pairs = tuple((name, _pairs(each)) for name, each in by_name.items() if each is not None)

    def declaring(*args: Any, **kwargs: Any) -> Any:
        outer = DECLARED.get()
        token = DECLARED.set(Declared((*outer.kinds, *kinds.items()), outer.flip_pairs + pairs))
        try:
            with _TRACED_WITH(DECLARED.get()):
                return fn(*args, **kwargs)
        finally:
            DECLARED.reset(token)

    named = fn.func if isinstance(fn, functools.partial) else fn
    declaring.__name__ = f"with_fields({getattr(named, '__name__', type(named).__name__)})"
    with contextlib.suppress(TypeError, ValueError):  # Some built-in functions have no signature.
        vars(declaring)["__signature__"] = inspect.signature(fn)
    return declaring


def _names(argument: str, names: Any) -> list[str]:
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise BadType(f"{argument} must be a list of fields' names, but is {describe(names)}.")
    return sorted(names)


def _pairs(given: Any) -> Pairs:
    try:
        pairs = np.asarray(given)
    except ValueError:
        pairs = np.array(None)
    if pairs.size and (pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu" or pairs.min() < 0):
        raise BadValue(
            "flip_pairs must be pairs of joints' numbers from 0, such as [(1, 2), (3, 4)], but is "
            f"{describe(given)}."
        )
    distinct = sorted({(min(pair), max(pair)) for pair in pairs.reshape(-1, 2).tolist()})
    joints = [joint for pair in distinct for joint in set(pair)]
    if twice := [joint for joint in joints if joints.count(joint) > 1]:
        raise BadValue(f"flip_pairs has joint {twice[0]} in two pairs. Each has one mirror image.")
    return tuple(distinct)
