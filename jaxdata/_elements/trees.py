"""Elements as pytrees: dicts, tuples and namedtuples are structure, and a list is data."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

Tree = Any
TreeDef = Any
_USUAL = {np.ndarray, int, float, str, bytes, list}


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shape and dtype of one field. None is a size that varies.

    Where no size varies, a `jax.ShapeDtypeStruct` does as well. Text may be stated as `str` or
    `bytes`, and is reported with the dtype object.

    >>> import jaxdata as jd
    >>> jd.Spec((None, 4), "float32")
    float32[?, 4]
    """

    shape: tuple[int | None, ...]
    dtype: Any

    def __post_init__(self) -> None:
        if isinstance(self.dtype, type | str):
            object.__setattr__(self, "dtype", np.dtype(self.dtype))

    @property
    def nbytes(self) -> int:
        """Unknown sizes count as one."""
        return math.prod(1 if n is None else n for n in self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        name = "text" if self.dtype == object else self.dtype.name
        return f"{name}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


def common_shape(shapes: Iterable[tuple[int | None, ...]]) -> tuple[int | None, ...]:
    """None for each size that differs. Shapes of different ranks give `(None,)`."""
    distinct = set(shapes)
    if (0,) in distinct and len(longest := max(distinct, key=len)) > 1:
        # An empty Python list says nothing of the other axes.
        distinct = distinct - {(0,)} | {(0, *longest[1:])}
    if len(set(map(len, distinct))) > 1:
        return (None,)
    return tuple(
        sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*distinct, strict=True)
    )


def is_numeric(dtype: np.dtype) -> bool:
    """Whether a device can hold this dtype. Everything else stays on the host."""
    if is_key(dtype) or dtype.kind in "biufc":
        return True
    return dtype.kind == "V" and jax.dtypes.issubdtype(dtype, np.number)


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def flatten(tree: Tree) -> tuple[list[Any], TreeDef]:
    """Flattens what a user gave us: lists stay whole, and any mapping counts as a dict."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf=_is_list)
    if not _USUAL.issuperset(map(type, leaves)) and any(isinstance(x, Mapping) for x in leaves):
        plain = [dict(leaf) if isinstance(leaf, Mapping) else leaf for leaf in leaves]
        return flatten(treedef.unflatten(plain))
    return leaves, treedef


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


@functools.lru_cache(maxsize=256)
def field_names(treedef: TreeDef) -> tuple[str, ...]:
    """How an error refers to each leaf: `field 'objects/bbox'`, `field 1`, `the element`."""
    paths = jax.tree.leaves_with_path(treedef.unflatten(range(treedef.num_leaves)))
    return tuple(field_name(path) for path, _ in paths)


def field_name(path: tuple[Any, ...]) -> str:
    if not path:
        return "the element"
    text = jax.tree_util.keystr(path, simple=True, separator="/")
    return f"field {text}" if text.isdigit() else f"field {text!r}"


def outline(treedef: TreeDef) -> str:
    """A structure for an error message, such as `{'image': *, 'label': *}`."""
    return str(treedef).removeprefix("PyTreeDef(").removesuffix(")")


def arguments(element: Tree) -> tuple[Any, ...]:
    """What a mapped function is called with. A plain tuple is spread; a namedtuple is not."""
    return element if type(element) is tuple else (element,)


def prune(tree: Tree, keep: Callable[[Any], bool]) -> Tree:
    """Keeps some leaves. Others leave a dict, and become None elsewhere, so no item moves."""
    if isinstance(tree, dict):
        kept = {name: prune(value, keep) for name, value in tree.items()}
        return {
            name: value
            for name, value in kept.items()
            if jax.tree.leaves(value) or not jax.tree.leaves(tree[name])
        }
    children, treedef = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
    if len(children) == 1 and children[0] is tree:
        return tree if keep(tree) else None
    return treedef.unflatten([prune(child, keep) for child in children])
