"""Which fields of an example describe its image, and so move with it.

`augment`, the decoders and `pad_to` all go by these rules. Nested fields are named as "a/b".
"""

import contextvars
import copy
import enum
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[Any, ...]
Pairs = tuple[tuple[int, int], ...]

# Real coordinates overshoot the frame a little, but not by its whole size.
PLAINLY_PIXELS = 2.0
# What lies this near an edge is on it, whichever way the arithmetic rounded.
EDGE = 1e-5


class Kind(enum.Enum):
    """The values are the arguments of `with_fields`."""

    IMAGE = "images"
    MASK = "masks"
    BOXES = "boxes"
    KEYPOINTS = "keypoints"
    KEEP = "keep"


class BadField(ValueError):
    """A field that cannot be moved as it is."""


class InPixels(BadField):
    """Coordinates that are not fractions of the frame."""


class Unsized:
    """Stands in for an array of which only some sizes are known. The others are None."""

    sizes: Shape


class Declared(NamedTuple):
    """What the calls of `with_fields` around an op have said. Later entries win."""

    kinds: tuple[tuple[str, Kind], ...] = ()
    flip_pairs: tuple[tuple[str | None, Pairs], ...] = ()
    """By the name of a field of keypoints, or None for all of them."""


DECLARED = contextvars.ContextVar("declared fields", default=Declared())  # noqa: B039

# These describe the pixels as stored, where labelling tools describe what they show.
FROM_TFDS = {
    "objects/bbox": Kind.BOXES,
    "annotation": Kind.MASK,
    "segmentation": Kind.MASK,
    "segmentation_label": Kind.MASK,
    "segmentation_mask": Kind.MASK,
    "panoptic_image": Kind.MASK,
}
# Masks whose labels are colours.
IN_COLOUR = ("annotation", "panoptic_image")
USUAL = FROM_TFDS | {"boxes": Kind.BOXES, "keypoints": Kind.KEYPOINTS}
USUAL |= dict.fromkeys(["mask", "masks", "depth"], Kind.MASK)
# What lists the objects, in an element that has their boxes, keypoints or masks.
PER_OBJECT = re.compile(r"(.*_)?(labels|class(es|_ids)?|categor(y|ies|y_ids?)|areas?|is_?crowd)")
OF_OBJECTS = re.compile(rf"{PER_OBJECT.pattern}|is_\w+|masks|(boxes|keypoints)(_\w+)?")
_BOX = re.compile(r"(b|bounding|bnd|torso)?box(es|s)?|rois?")
_KEYPOINT = re.compile(r"keypoints?|landmarks?|kpts?")
_ORDER = re.compile(r"[cxywh]{2,6}")
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|tiff?|bmp|webp|gif|p[bgpn]m|avif)\s*$", re.I)
_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"RIFF")
_FORMS = {4: "(ymin, xmin, ymax, xmax)", 2: "(y, x)"}


class Annotation(NamedTuple):
    name: str
    kind: Kind
    value: Any
    holder: Mapping[str, Any]
    """The dict that it is in."""
    stacked: bool = False
    """Whether it has a mask for each object, along its first axis."""

    @property
    def key(self) -> str:
        return self.name if self.name in self.holder else self.name.rpartition("/")[2]

    @property
    def flags(self) -> Any:
        """The `<name>_valid` beside it, or None."""
        return self.holder.get(f"{self.key}_valid")

    @property
    def shares(self) -> Any:
        """The `<name>_share` beside boxes, which says how much of each is in view; or None."""
        return self.holder.get(f"{self.key}_share")

    @property
    def holds_labels(self) -> bool:
        """Whether `mask_fill` is one of its values. No depth, and no object, is 0."""
        return self.kind is Kind.MASK and not self.stacked and self.key != "depth"

    def beside(self, key: str) -> str:
        """The name of another field of the same dict."""
        return self.name.removesuffix(self.key) + key


def find(
    example: Any, frame: Shape, *, lead: int = 0, strict: bool = True, sized: bool = True
) -> list[Annotation]:
    """The fields that move with an image of height and width `frame`.

    Shapes are taken without their first `lead` axes. If `strict`, a field that seems to describe
    the image, and is not declared, is an error. If `sized`, so is a mask of another size.
    """
    if not isinstance(example, Mapping):
        return []
    declared, found = dict(DECLARED.get().kinds), []
    every = list(entries(example, "", declared))
    if absent := {n for n, kind in declared.items() if kind is not Kind.KEEP}.difference(
        name for name, _, _ in every
    ):
        raise BadField(
            f"with_fields names {min(absent)!r}, but the fields are "
            f"{[name for name, _, _ in every]}. Name a nested one as 'outer/inner'."
        )
    for name, value, holder in every:
        if value is None or name == "image":
            continue
        shape = shape_of(value)[lead:]
        kind = declared.get(name) or _usual_kind(name, value, shape, frame)
        if kind:
            pixels = kind in (Kind.IMAGE, Kind.MASK) and bool(shape) and None not in shape
            stacked = pixels and _is_stacked(name, shape, frame, sized)
            found.append(Annotation(name, kind, value, holder, stacked))
        elif strict and shape and (seeming := _seeming_kind(name, shape, frame)):
            raise _undeclared(name, shape, seeming)
    return found


def entries(
    holder: Mapping[Any, Any], above: str, declared: Mapping[str, Kind]
) -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    for key, value in holder.items():
        name = f"{above}{key}"
        if declared.get(name) is Kind.KEEP:
            continue
        if isinstance(value, Mapping) and name not in declared:
            yield from entries(value, f"{name}/", declared)
        elif name not in declared and name not in USUAL and _holds_fields(value):
            yield from entries(dict(enumerate(value)), f"{name}/", declared)
        else:
            yield name, value, holder


def _holds_fields(value: Any) -> bool:
    """In a pipeline, a list is one array, and a tuple holds several."""
    if isinstance(value, tuple):
        return any(isinstance(item, Mapping) or len(shape_of(item)) > 1 for item in value)
    return isinstance(value, list) and any(isinstance(item, Mapping) for item in value[:1])


def shape_of(value: Any) -> Shape:
    if isinstance(value, Unsized):
        return value.sizes
    if isinstance(value, list | tuple):
        return (len(value), *(shape_of(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def is_file(value: Any) -> bool:
    """Whether a value is a path or a file's bytes, in any form that the decoders take."""
    if isinstance(value, np.ndarray):
        return is_file(value.item()) if value.ndim == 0 else (value.ndim, value.dtype) == (1, "u1")
    return isinstance(value, str | bytes | bytearray | memoryview | os.PathLike)


def _usual_kind(name: str, value: Any, shape: Shape, frame: Shape) -> Kind | None:
    kind = USUAL.get(name)
    if kind is not Kind.MASK or name.endswith(("mask", "image")):
        return kind
    # These names have other uses: the depth of a well, or polygons as a `segmentation`.
    listed = isinstance(value, list | tuple | np.ndarray) and len(shape) < 2 and 0 not in shape
    first = np.asarray(value, object).flat[0] if listed else value
    if isinstance(first, str | os.PathLike):
        return kind if _IMAGE_FILE.search(os.fsdecode(first)) else None
    if isinstance(first, bytes):
        return kind if first.startswith(_IMAGE_STARTS) else None
    least = 3 if name in ("annotation", "masks", "segmentation") else 2
    return kind if len(shape) >= least or shape == frame else None


def _is_stacked(name: str, shape: Shape, frame: Shape, sized: bool) -> bool:
    flat = len(shape) in (2, 3) and shape[:2] == frame
    stacked = len(shape) in (3, 4) and shape[1:3] == frame and name != "mask"
    if flat and stacked and name not in USUAL:
        raise BadField(
            f"{name!r} has shape {shape}, which may be (height, width, channels) or (objects, "
            "height, width). If it is the second, give it a last axis of 1; else split it."
        )
    if sized and not (flat or stacked):
        raise BadField(
            f"{name!r} must have the image's height and width, {frame}, but has shape {shape}. "
            f"Resize or transpose it, or leave it with augment.with_fields(fn, keep=[{name!r}])."
        )
    return len(shape) > 2 and name.endswith("masks") if flat == stacked else stacked


def _seeming_kind(name: str, shape: Shape, frame: Shape) -> Kind | None:
    if kind := coordinates_by_name(name, shape):
        return kind
    fits = len(frame) == 2 and any(shape[i : i + 2] == frame for i in range(len(shape)))
    return Kind.MASK if fits else None


def coordinates_by_name(name: str, shape: Shape) -> Kind | None:
    """`gt_boxes` and `boxes_xyxy` hold boxes; `num_boxes` and `box_labels` do not."""
    words = [w.lower() for w in re.findall("[A-Z]?[a-z]+|[A-Z]+", name.rpartition("/")[2])]
    words = [word for word in words if not _ORDER.fullmatch(word)]
    columns = shape[-1] if shape else None
    if not words or not columns or words[-1] == "valid":
        return None
    if _BOX.fullmatch(words[-1]) and columns >= 4:
        return Kind.BOXES
    if len(shape) > 1 and columns == 4 and any(map(_BOX.fullmatch, words)):
        return Kind.BOXES
    if len(shape) > 1 and columns in (2, 3) and _KEYPOINT.fullmatch(words[-1]):
        return Kind.KEYPOINTS
    return None


def _undeclared(name: str, shape: Shape, kind: Kind) -> BadField:
    why = "the image's height and width" if kind is Kind.MASK else f"a name for {kind.value}"
    other = f" (or images=[{name!r}], to blend its values)" * (kind is Kind.MASK)
    return BadField(
        f"{name!r}, of shape {shape}, has {why}, and would be left behind as the image moves. "
        f"Move it with augment.with_fields(fn, {kind.value}=[{name!r}]){other}, or leave it as it "
        f"is with keep=[{name!r}], or drop it first."
    )


def coordinates(field: Annotation, given: Any, flags: Any) -> tuple[Any, Any]:
    """A field of boxes or keypoints as rows, and a flag for each. They may be NumPy's or JAX's."""
    columns, name = 4 if field.kind is Kind.BOXES else 2, field.name
    rows = given.reshape(0, columns) if given.shape == (0,) else given
    if rows.shape[-1:] != (columns,) or rows.dtype.kind in "OSUT":
        raise BadField(
            f"{name!r} must be numbers of shape (N, {columns}), each row {_FORMS[columns]}, but is "
            f"{rows.dtype} of shape {rows.shape}. Keep any other columns in a field of their own."
        )
    valid = np.ones(rows.shape[:-1], bool) if flags is None else flags
    if rows.ndim == 3 and valid.shape == rows.shape[:1]:  # One for each person, from `pad_to`.
        valid = valid[:, None].repeat(rows.shape[1], axis=1)
    if valid.shape != rows.shape[:-1]:
        raise BadField(
            f"'{name}_valid' must have one flag for each row of {name!r}, in shape "
            f"{rows.shape[:-1]}, but has shape {valid.shape}."
        )
    return rows, valid


def check_fractions(name: str, rows: np.ndarray, valid: np.ndarray) -> None:
    # Padding may hold anything, and a keypoint that a crop cleared may lie far outside.
    real = rows[valid != 0]
    if (largest := real.max(initial=0, where=np.isfinite(real))) > PLAINLY_PIXELS:
        raise in_pixels(name, rows.shape[-1], f"reaches {largest:g}")


def in_pixels(name: str, columns: int, evidence: str) -> InPixels:
    sides = ", ".join(["height, width"] * (columns // 2))
    converters = ", or use boxes_from_coco or boxes_from_voc" * (columns == 4)
    return InPixels(
        f"{name!r} must be {_FORMS[columns]} from 0 to 1, but {evidence}, so it seems to be in "
        f"pixels. Put it in that order and divide it by [{sides}]{converters}."
    )


def replaced(example: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with `changes`. A subclass of dict keeps its type, and so its pytree."""
    result = copy.copy(example) if isinstance(example, dict) else dict(example)
    for name, value in changes.items():
        outer, _, inner = str(name).partition("/")
        if inner and name not in result and outer in result:
            result[outer] = replaced(result[outer], {inner: value})
        else:
            result[name] = value
    return result
