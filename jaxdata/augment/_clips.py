"""Applies an op of one image to every frame of a clip. They share its key, and so its draws."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxdata._image_fields import BadField, replaced, shape_of


def is_clip(x: Any) -> bool:
    return isinstance(x, Mapping) and "video" in x and "image" not in x


def each_frame(apply: Callable[[Any], Any], clip: Mapping[str, Any]) -> Any:
    """The "video" is (T, H, W, C), or (N, T, H, W, C) for an op of a batch.

    Other fields with pixels for each frame, such as a mask of (T, H, W), go frame by frame too.
    Boxes and keypoints need not, since one motion serves them all, whatever their leading axes.
    """
    shape = shape_of(clip["video"])
    if len(shape) not in (4, 5):
        raise BadField(
            f"'video' must be pixels of shape (frames, height, width, channels), but has shape "
            f"{shape}. Decode it first, with jaxdata.io.decode_video."
        )
    axis = len(shape) - 4

    def has_frames(value: Any) -> bool:
        own = shape_of(value)
        later = (own[at : at + 2] for at in range(axis + 1, len(own)))
        return own[: axis + 1] == shape[: axis + 1] and shape[-3:-1] in later

    given = _renamed(clip, "video", "image")
    framed = {name: jnp.asarray(value) for name, value in given.items() if has_frames(value)}
    found: list[Any] = []

    def on_frame(pixels: dict[str, jax.Array]) -> dict[int, jax.Array]:
        leaves, structure = jax.tree.flatten_with_path(apply(replaced(given, pixels)))
        found.extend([leaves, structure])
        passed = set(map(id, jax.tree.leaves(given)))
        return {i: leaf for i, (_, leaf) in enumerate(leaves) if id(leaf) not in passed}

    made = jax.vmap(on_frame, axis)(framed)

    def whole(number: int, path: tuple[Any, ...], leaf: Any) -> Any:
        names = [each.key for each in path if isinstance(each, jax.tree_util.DictKey)]
        if len(names) == 1 and names[0] in framed:
            return jnp.moveaxis(made[number], 0, axis)
        return made[number][0] if number in made else leaf

    result = found[1].unflatten(whole(number, *each) for number, each in enumerate(found[0]))
    if isinstance(result, tuple):  # Of views.
        return tuple(_renamed(view, "image", "video") for view in result)
    return _renamed(result, "image", "video")


def _renamed(fields: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    result = replaced(fields, {new: fields[old]})
    del result[old]
    return result
