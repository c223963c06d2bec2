"""The public decoders."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxdata import _image_fields
from jaxdata._batch_check import is_batch
from jaxdata._image_fields import Field, Kind, is_file
from jaxdata._threads import user_lock
from jaxdata.io import _annotations, _arguments, _inputs, _render, _window
from jaxdata.io._exif import TURNS, Turn
from jaxdata.io._picture import Unreadable
from jaxdata.io._window import Layout, Size

# Lays out an upright image of a given size.
Plan = Callable[[Size], Layout]


def decode_image(
    path_or_bytes: Any,
    size: Sequence[int] | None = None,
    *,
    channels: int | None = 3,
    fit: Literal["stretch", "crop", "pad"] = "stretch",
    crop_fraction: float = 1.0,
    upright: bool = True,
    mask: bool = False,
) -> Any:
    """Reads an image as a uint8 (H, W, C) array, resized if `size` is given.

    Resizing is bilinear and antialiased. A JPEG is decoded at the smallest of 1/8, 1/4, 1/2 and
    full size that is not below what the result needs. A damaged file raises ValueError.

    Args:
        path_or_bytes: A path, an fsspec URL, a file's bytes, or a decoded uint8 image. Or a dict
            with one under "image": its masks (files or arrays), boxes and keypoints move with the
            image as in `jaxdata.augment`, and a new dict is returned.
        size: The result's (height, width). None keeps the file's.
        channels: 1 grey, 2 grey and alpha, 3 RGB, 4 RGBA, or None for the file's own.
        fit: "stretch" changes the aspect ratio. "crop" keeps it and cuts off the sides that
            overhang; "pad" keeps it and centres the image on zeros.
        crop_fraction: With `fit="crop"`, the share of each side of that crop to keep. ImageNet's
            resize to 256 and central crop of 224 is `crop_fraction=224 / 256`.
        upright: Whether to turn the image as its EXIF orientation says.
        mask: Read the stored numbers, such as a palette's indices, as (H, W) in the file's dtype,
            and resize by the nearest pixel.

    >>> file = b"P5 2 1 255 " + bytes([0, 200])  # A grey PPM of one row.
    >>> decode_image(file, (1, 4), channels=1)[..., 0].tolist()
    [[0, 50, 150, 200]]
    >>> decode_image({"image": file, "label": 7}, (8, 8), fit="pad")["image"].shape
    (8, 8, 3)
    """
    channels = _arguments.channels(channels)
    mask, upright = _arguments.flag(mask, "mask"), _arguments.flag(upright, "upright")
    target = None if size is None else _arguments.size(size, 1 if mask else channels)
    _arguments.fit(fit, target, crop_fraction)

    def plan(frame: Size) -> Layout:
        return _window.fitted(frame, target, fit, crop_fraction)

    if not mask:
        with user_lock.released():
            return _decode(path_or_bytes, plan, channels, upright)
    if isinstance(path_or_bytes, Mapping):
        raise ValueError(
            "mask=True is for a single file. In a dict, put the mask under 'mask' and leave "
            "mask=True out."
        )
    with user_lock.released():
        return _mask(path_or_bytes, plan, upright)


def decode_random_resized_crop(
    rng: np.random.Generator,
    path_or_bytes: Any,
    size: Sequence[int],
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    *,
    channels: int | None = 3,
    upright: bool = True,
) -> Any:
    """A random window of an image, resized to `size`, as a uint8 (H, W, C) array.

    The window is drawn as by torchvision's RandomResizedCrop. A JPEG is decoded at the smallest
    scale that the window allows and, once the file is known to be sound, no further down.

    Args:
        rng: What `random_map(fn, host=True)` passes to `fn`.
        path_or_bytes, channels, upright: As in `decode_image`. Boxes are clipped, and what lies
            outside the window is cleared in "boxes_valid", "keypoints_valid" or "bbox_valid".
        size: The result's (height, width).
        scale: The range of the window's share of the area, drawn evenly.
        ratio: The range of its width over its height, drawn evenly in the logarithm.

    >>> file = b"P5 40 30 255 " + bytes(1200)
    >>> decode_random_resized_crop(np.random.default_rng(0), file, (8, 8)).shape
    (8, 8, 3)
    """
    if not isinstance(rng, np.random.Generator):
        raise TypeError(
            f"The first argument must be a numpy.random.Generator. Got {type(rng).__name__}. Write "
            "ds.random_map(lambda rng, x: decode_random_resized_crop(rng, x, size), host=True)."
        )
    channels, upright = _arguments.channels(channels), _arguments.flag(upright, "upright")
    target = _arguments.size(size, channels)
    scales, ratios = _arguments.span(scale, "scale", 1), _arguments.span(ratio, "ratio")

    def plan(frame: Size) -> Layout:
        return _window.drawn(frame, target, rng, scales, ratios)

    with user_lock.released():
        return _decode(path_or_bytes, plan, channels, upright)


def _decode(x: Any, plan: Plan, channels: int | None, upright: bool) -> Any:
    is_example = isinstance(x, Mapping)
    if is_example and "image" not in x:
        raise ValueError(
            f"A dict must hold its path or bytes under 'image', but has the fields {list(x)}. "
            "Rename the field, or pass its value alone."
        )
    value = _inputs.normalize(x["image"] if is_example else x, "The image")
    if isinstance(value, np.ndarray) and is_batch(value.shape):
        raise ValueError(f"The image, of shape {value.shape}, is a batch. Decode before batch().")
    image, frame, turn, layout = _image(value, plan, channels, upright)
    if not is_example:
        return image
    changes: dict[str, Any] = {"image": image}
    moves = layout.size != frame or layout.window != (0, 0, *frame)
    # `_same_layout` judges sizes, since a mask may be a file or describe the stored pixels.
    for field in _image_fields.find(x, frame, strict=moves, sized=False):
        own = turn if field.name in _image_fields.FROM_TFDS else None
        if field.kind in (Kind.BOXES, Kind.KEYPOINTS):
            changes |= _annotations.moved(field, frame, own or Turn(), layout)
        elif moves or own not in (None, Turn()) or field.name == "mask" or is_file(field.value):
            plan = _same_layout(field.name, frame, layout, value)
            changes[field.name] = _pixels(field, plan, layout, channels, upright, own)
    return _image_fields.replaced(x, changes)


def _pixels(
    field: Field, plan: Plan, layout: Layout, channels: int | None, upright: bool, turn: Turn | None
) -> Any:
    """A further image or mask, or a stack of them. `turn` overrides a mask's orientation."""

    def one(given: Any) -> np.ndarray:
        if field.name in _image_fields.IN_COLOUR and is_file(given):
            given = decode_image(given, upright=False)
        if field.kind is Kind.MASK:
            return _mask(given, plan, upright, turn, repr(field.name))
        value = _inputs.normalize(given, repr(field.name))
        wanted = None if isinstance(value, np.ndarray) else channels
        pixels = _image(value, plan, wanted, upright)[0]
        return pixels[..., 0] if isinstance(value, np.ndarray) and value.ndim == 2 else pixels

    if is_file(field.value):
        return one(field.value)
    array = np.asarray(field.value)
    if not field.stacked and array.dtype.kind not in "OSUT":
        return one(array)
    rows = [one(row) for row in (field.value if isinstance(field.value, list) else array)]
    return np.stack(rows) if rows else np.zeros((0, *layout.size, *array.shape[3:]), array.dtype)


def _image(
    value: _inputs.Input, plan: Plan, channels: int | None, upright: bool
) -> tuple[np.ndarray, Size, Turn, Layout]:
    try:
        pixels, frame, turn, layout = render(value, plan, channels, upright)
    except Unreadable as error:
        raise _inputs.failure(value, error) from None
    return _private(pixels, value), frame, turn, layout


def render(
    value: _inputs.Input, plan: Plan, channels: int | None, upright: bool
) -> tuple[np.ndarray, Size, Turn, Layout]:
    """The pixels, which may be a view, and how they came from the upright frame."""
    picture = _inputs.open_image(value, channels)
    turn = TURNS[picture.orientation if upright else 1]
    frame = _render.upright_frame(picture, turn)
    layout = plan(frame)
    return _render.image(picture, turn, layout), frame, turn, layout


def _mask(
    x: Any, plan: Plan, upright: bool, turn: Turn | None = None, name: str = "The mask"
) -> np.ndarray:
    value = _inputs.normalize(x, name)
    try:
        picture = _inputs.open_mask(value)
    except Unreadable as error:
        raise _inputs.failure(value, error) from None
    turn = turn or TURNS[picture.orientation if upright else 1]
    values = _render.mask(picture, turn, plan(_render.upright_frame(picture, turn)))
    keeps_axis = isinstance(value, np.ndarray) and value.ndim == 3
    return np.ascontiguousarray(values if keeps_axis else values[..., 0])


def _same_layout(name: str, frame: Size, layout: Layout, image: _inputs.Input) -> Plan:
    def plan(found: Size) -> Layout:
        if found == frame:
            return layout
        fix = f"Resize it, or leave it as it is with augment.with_fields(fn, keep=[{name!r}])."
        if found == frame[::-1]:
            fix = "If it was drawn on pixels that EXIF turns, pass upright=False."
        path = image if isinstance(image, str) else "its image"
        raise ValueError(
            f"{name!r} must have the height and width of {path}, {frame}, but has {found}. {fix}"
        )

    return plan


def _private(pixels: np.ndarray, given: _inputs.Input) -> np.ndarray:
    """An array that the caller may write to."""
    own = pixels.flags.writeable and pixels.flags.c_contiguous and not isinstance(given, np.ndarray)
    return pixels if own else pixels.copy()
