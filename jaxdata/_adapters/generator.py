"""The stream behind `from_generator`."""

import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxdata._adapters import conversion
from jaxdata._adapters.base import Span
from jaxdata._adapters.stream import Piece, Stream
from jaxdata._elements import columns, trees
from jaxdata._elements.trees import Spec, Tree
from jaxdata._threads import user_lock


class Generator(Stream):
    def __init__(
        self, fn: Callable[..., Iterable[Any]], args: tuple[Any, ...], signature: Tree
    ) -> None:
        if not callable(fn):
            raise TypeError(
                f"from_generator takes a function, so that each epoch can start afresh. Got a "
                f"{type(fn).__name__}. Write from_generator(lambda: make_items(...))."
            )
        self.name = f"from_generator({getattr(fn, '__name__', type(fn).__name__)})"
        self._fn, self._args = fn, args
        self._signature = (
            None if signature is None else conversion.specs(signature, "output_signature")
        )
        self._last: Callable[[], Any] | None = None
        self._has_given = False
        self.spans = (Span(object(), 0, sys.maxsize),)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def spec(self) -> Tree | None:
        return self._signature

    def fingerprint(self) -> Any:
        return {"generator": self._fn, "args": self._args, "signature": repr(self._signature)}

    def pieces(self, mark: Any, report: Callable[[Exception], None]) -> Iterator[Piece]:
        step = user_lock.Step()
        with user_lock.Turn(step):
            items = self._open()
        expected = None if self._signature is None else trees.flatten(self._signature)
        inner: dict[int, tuple[int, ...]] = {}
        for position in itertools.count():
            try:
                with user_lock.Turn(step):
                    item = next(items)
            except StopIteration:
                if not position and self._has_given:
                    raise self._used_up("gave elements in an earlier pass, and now none") from None
                if position < (mark or 0):
                    raise ValueError(f"{self.name} now ends before position {mark}.") from None
                return
            except Exception as error:  # It cannot go on, so even `ignore_errors` gets this.
                error.add_note(f"Raised by {self.name} at position {position}.")
                raise
            self._has_given, due = True, position >= (mark or 0)
            if not due and expected and len(inner) == len(expected[0]):
                continue  # A replay has nothing more to learn.
            try:
                expected = expected or _inferred(columns.capture(item))
                arrays = self._conformed(item, expected[0], expected[1], inner, position)
            except (TypeError, ValueError, OverflowError) as error:
                if self.name not in str(error):
                    error.add_note(f"Raised for position {position} of {self.name}.")
                if due:
                    report(error)
                continue
            if due:
                rows = expected[1].unflatten([array[None] for array in arrays])
                yield Piece(rows, (position,), sum(map(_nbytes, arrays)))

    def _open(self) -> Iterator[Any]:
        items = self._fn(*self._args)
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise TypeError(f"{self.name} must yield elements. It returned {items!r}.")
        rewinds = inspect.isfunction(getattr(type(items), "__iter__", None))
        iterator = iter(items)
        if self._last and iterator is self._last() and not (rewinds and iterator is items):
            raise self._used_up("got the same iterator as in an earlier pass")
        try:  # Keeping a generator alive would keep its files open.
            self._last = weakref.ref(iterator)
        except TypeError:
            self._last = lambda: iterator
        return iterator

    def _used_up(self, symptom: str) -> ValueError:
        return ValueError(
            f"{self.name} {symptom}. An iterator can be read only once, and element_spec reads "
            "too, so make it inside the function."
        )

    def _conformed(
        self,
        item: Any,
        specs: list[Spec],
        treedef: Any,
        inner: dict[int, tuple[int, ...]],
        position: int,
    ) -> list[np.ndarray]:
        """`inner` learns each field's shape, but for its first axis, to give to empty lists."""
        leaves, structure = trees.flatten(item)
        if structure != treedef or not leaves:
            raise ValueError(
                f"At position {position} of {self.name}, the structure is "
                f"{trees.outline(structure)}, and not {trees.outline(treedef)}. Give every "
                "element the same fields, and at least one."
            )
        arrays = []
        for index, (leaf, spec) in enumerate(zip(leaves, specs, strict=True)):
            array = columns.to_array(leaf)
            if array.shape == (0,) and isinstance(leaf, list) and spec.shape:
                rest = inner.get(index, [size or 0 for size in spec.shape[1:]])
                array = np.empty((0, *rest), array.dtype if spec.dtype is _NOT_YET else spec.dtype)
            elif index not in inner and array.size:
                if spec.dtype is _NOT_YET and array.ndim:
                    specs[index] = spec = Spec((None,) * array.ndim, array.dtype)
                inner[index] = array.shape[1:]
            cast = self._cast(array, leaf, spec.dtype)
            fits = array.ndim == len(spec.shape) and (
                self._signature is None or conversion.has_shape(array.shape, spec)
            )
            if cast is None or not fits:
                raise ValueError(
                    f"At position {position} of {self.name}, {trees.field_names(treedef)[index]} "
                    f"is {Spec(array.shape, array.dtype)}, which does not fit {spec}. Yield one "
                    "dtype and rank throughout, or state them in output_signature."
                )
            arrays.append(cast)
        return arrays

    def _cast(self, array: np.ndarray, leaf: Any, dtype: np.dtype) -> np.ndarray | None:
        """Python's numbers have no dtype of their own, and a signature asks for a cast."""
        if array.dtype == dtype or dtype is _NOT_YET:
            return array
        if self._signature is None:
            kinds = array.dtype.kind, dtype.kind
            if hasattr(leaf, "dtype") or kinds not in _PYTHON_CASTS:
                return None
            if kinds == ("i", "f"):
                return columns.promote(array, dtype, self.name)
        return conversion.cast(array, dtype)


# An empty list says nothing of its dtype.
_NOT_YET = np.dtype(np.float64, metadata={"unknown": True})
_PYTHON_CASTS = {("i", "f"), ("i", "i"), ("i", "u"), ("f", "f")}


def _nbytes(array: np.ndarray) -> int:
    return sum(map(sys.getsizeof, array.flat)) if array.dtype.hasobject else array.nbytes


def _inferred(element: Tree) -> tuple[list[Spec], Any]:
    arrays, treedef = trees.flatten(element)
    dtypes = [_NOT_YET if a.shape == (0,) and a.dtype == np.float64 else a.dtype for a in arrays]
    return [Spec((None,) * a.ndim, dtype) for a, dtype in zip(arrays, dtypes, strict=True)], treedef
