"""`pad_to`: gives ragged fields a fixed length, and a mask of their real rows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxdata import _image_fields
from jaxdata._elements import columns, padding
from jaxdata._elements.columns import Column, Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._image_fields import OF_OBJECTS, PER_OBJECT, Kind
from jaxdata._verbs.stage import Columnwise, Specs


class PadTo(Columnwise):
    """`lengths` maps a path of keys to a length. The empty path is the whole element."""

    lengths: Mapping[tuple[Any, ...], int]
    value: Any
    element: Callable[[], Tree] = dataclasses.field(compare=False)
    cut: bool = False

    def describe(self) -> str:
        shown = {"/".join(map(str, path)): length for path, length in self.lengths.items()}
        return f"pad_to({shown.get('', shown)})"

    def spec(self, specs: Specs) -> Tree:
        return self.apply(specs.of(self.parent))

    def apply(self, rows: Columns) -> Columns:
        """Takes columns, or one element's specs."""
        rows = padding.informed(rows, self.element)
        if () in self.lengths and isinstance(rows, dict) and "boxes" in rows:
            return self._objects(rows, self.lengths[()])
        self._check_losses(rows, self.lengths)
        for path, length in self.lengths.items():
            rows = self._pad(rows, path, length, ())
        return rows

    def _objects(self, rows: dict[Any, Any], length: int) -> Columns:
        """Pads every field that has a row for each box. They all go by the boxes' flag."""
        self._check_losses(rows, {("boxes",): length})
        names = [n for n in rows if OF_OBJECTS.fullmatch(str(n)) and _spec(rows[n]).shape]
        padded = self._pad(rows, ("boxes",), length, ())
        real = self._column(rows["boxes"], length, "field 'boxes'")[1]
        for name in set(names) - {"boxes", "boxes_valid"}:
            is_flag = name.endswith("_valid") or name == "masks" or _spec(rows[name]).dtype == bool
            step = dataclasses.replace(self, value=0) if is_flag else self
            padded[name], own = step._column(rows[name], length, f"field {name!r}")
            if isinstance(own, np.ndarray) and (own != real).any():
                raise ValueError(
                    f"{name!r} has no row for each box. Pass pad_to({{field: length}})."
                )
        if "keypoints" in rows and "keypoints_valid" not in rows:
            padded["keypoints_valid"] = real
        return padded

    def _check_losses(self, rows: Columns, lengths: Mapping[tuple[Any, ...], int]) -> None:
        """Cutting a sequence is usual. Cutting what describes an image makes it lie."""
        leaves = {
            tuple(getattr(key, "key", None) for key in path): leaf
            for path, leaf in jax.tree.leaves_with_path(rows)
        }
        kinds = {path: _kind(path, leaf, ("image",) in leaves) for path, leaf in leaves.items()}
        annotated = {path[:-1] for path, kind in kinds.items() if kind}
        has_coordinates = not {Kind.BOXES, Kind.KEYPOINTS}.isdisjoint(kinds.values())
        for named, length in lengths.items():
            for path, leaf in leaves.items() if named else ():
                name = "/".join(map(str, path))
                if path[: len(named)] != named:
                    continue
                longest, is_image = _longest(leaf), name == "image" and bool(annotated)
                # Coordinates are fractions of the frame, so padding it would move them too.
                shifts = is_image and has_coordinates and _spec(leaf).shape[:1] != (length,)
                if shifts or (longest > length and (is_image or kinds[path] is Kind.MASK)):
                    raise ValueError(
                        f"pad_to would bring {name!r} to {length} rows of pixels, and move no "
                        "annotation with it. To give images and their masks one size, use "
                        "jd.io.decode_image or augment.resize_with_crop_or_pad."
                    )
                listed = path[:-1] in annotated and (path[1:] or PER_OBJECT.fullmatch(name))
                if longest > length and (kinds[path] or listed) and not self.cut:
                    raise ValueError(
                        f"An example has {longest} rows in {name!r}, and pad_to would drop all "
                        f"but {length}. Raise the length, or pass cut=True to lose the others."
                    )

    def _pad(self, tree: Tree, path: tuple[Any, ...], length: int, above: tuple[Any, ...]) -> Tree:
        if not path:
            if not jax.tree_util.all_leaves([tree]):
                raise TypeError("These elements have fields, so pass pad_to({field: length}).")
            return self._column(tree, length, "the element")
        key, name = path[0], "/".join(map(str, (*above, path[0])))
        if not isinstance(tree, dict):
            raise TypeError(
                f"pad_to needs a dict to find {name!r} in. For bare arrays, pass pad_to({length})."
            )
        if key not in tree:
            raise KeyError(f"pad_to finds no field {name!r}. The fields are {list(tree)}.")
        if path[1:]:
            return {**tree, key: self._pad(tree[key], path[1:], length, (*above, key))}
        leaves, treedef = jax.tree.flatten(tree[key])
        pairs = [self._column(leaf, length, f"field {name!r}") for leaf in leaves]
        padded, valid = treedef.unflatten([pair[0] for pair in pairs]), pairs[0][1]
        if isinstance(valid, np.ndarray) and any((valid != pair[1]).any() for pair in pairs):
            raise ValueError(f"The fields of {name!r} differ in length. Name each one in pad_to.")
        if isinstance(padded, dict) and "bbox" in padded:  # Where `augment` looks for it.
            return {**tree, key: _with_mask(padded, "bbox_valid", valid)}
        return _with_mask({**tree, key: padded}, f"{key}_valid", valid)

    def _column(self, column: Column | Spec, length: int, name: str) -> tuple[Any, Any]:
        spec = _spec(column)
        if not spec.shape:
            raise ValueError(f"pad_to pads along the first axis, and {name} has none.")
        if isinstance(column, Spec):
            return Spec((length, *spec.shape[1:]), spec.dtype), Spec((length,), np.dtype(bool))
        rows = columns.rows_of(column)
        # An empty Python list says nothing of the other axes, or of the dtype.
        known = [row for row in rows if len(row)] or [max(rows, key=lambda row: row.shape[1:])]
        if len(inner := {row.shape[1:] for row in known}) > 1:
            raise ValueError(
                f"pad_to pads the first axis of {name}, but its others differ too: {sorted(inner)}."
            )
        out = padding.filled((len(rows), length, *inner.pop()), known, self.value, name)
        for target, row in zip(out, rows, strict=True):
            if len(row):
                target[: len(row)] = row[:length]
        return out, np.arange(length) < np.array([len(row) for row in rows])[:, None]


def _kind(path: tuple[Any, ...], leaf: Column | Spec, has_image: bool) -> Kind | None:
    """What kind of annotation a field is. A mask for each object counts as a box for each."""
    name, shape = str(path[-1]) if path else "", _spec(leaf).shape
    kind = _image_fields.USUAL.get(name) or _image_fields.coordinates_by_name(name, shape)
    if kind is not Kind.MASK:
        return kind
    if name == "masks" and len(shape) > 2:
        return Kind.BOXES
    # Tokens have masks too, and so do the readings of a time series.
    return kind if has_image and len(shape) > 1 else None


def _spec(leaf: Column | Spec) -> Spec:
    return leaf if isinstance(leaf, Spec) else columns.spec_of(leaf, 1)


def _longest(leaf: Column | Spec) -> int:
    shape = _spec(leaf).shape
    if shape[:1] == (None,) and not isinstance(leaf, Spec):
        return max(len(row) for row in columns.rows_of(leaf) if row.ndim)
    return (shape[0] or 0) if shape else 0


def _with_mask(tree: dict[Any, Any], name: str, valid: Any) -> dict[Any, Any]:
    """Adds the mask, and keeps False what an earlier one cleared.

    An earlier one keeps any further axes, as for the joints of each person.
    """
    if name not in tree:
        return {**tree, name: valid}
    if isinstance(valid, Spec):
        return {**tree, name: Spec((*valid.shape, *tree[name].shape[1:]), valid.dtype)}
    rows = columns.rows_of(tree[name])
    inner = {row.shape[1:] for row in rows if row.shape != (0,)} or {()}
    if len(inner) > 1 or any(not row.ndim or (row.size and row.dtype != bool) for row in rows):
        raise ValueError(
            f"pad_to adds a field {name!r}, but there is one, and it is not bools with an entry "
            "for each row. Make it that, or rename it."
        )
    masks = np.zeros((*valid.shape, *inner.pop()), bool)
    masks[valid] = True
    for mask, earlier in zip(masks, rows, strict=True):
        if earlier.size:
            mask[: len(earlier)] &= earlier[: len(mask)]
    return {**tree, name: masks}
