"""A user's mapped function, and what has been traced and compiled for it."""

import copy
import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxdata import _batch_check
from jaxdata._elements import trees
from jaxdata._elements.trees import Tree
from jaxdata._threads.memo import Memo
from jaxdata._verbs import captured


class Function:
    """One call of `map`. Two calls with one `fn` stay apart, as its closure may have changed."""

    def __init__(
        self, fn: Callable[..., Any], beside: str | None = None, traced: bool = False
    ) -> None:
        """With `beside`, the name of a verb such as `filter`, the result is a pair of the
        element and what `fn` says of it."""
        snapshot = captured.Snapshot(fn) if traced else None
        self.fn = snapshot.fn if snapshot else fn
        self.draws = bool(snapshot and snapshot.draws)
        self.beside = beside
        self.name = name_of(fn)
        self.batching: Any = None
        """A `Batching`, if the elements that it maps are batches."""
        self.traces = Memo()
        self.programs = Memo()
        self.integers: set[tuple[Any, int, int]] = set()
        """For each trace that has run: its inputs, and how many integers it takes and computes."""

    def untraced(self) -> "Function":
        fresh = copy.copy(self)
        fresh.traces, fresh.programs, fresh.integers = Memo(), Memo(), set()
        return fresh

    def __call__(self, keys: Sequence[Any], element: Tree) -> Tree:
        if self.batching:
            token = _batch_check.GIVEN.set(self.batching.given(element))
            try:
                return self.fn(*keys, *trees.arguments(element))
            finally:
                _batch_check.GIVEN.reset(token)
        if self.beside is None:
            return self.fn(*keys, *trees.arguments(element))
        # The function gets containers of its own, in case it changes them.
        return element, self.fn(*trees.arguments(jax.tree.map(lambda leaf: leaf, element)))


def name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", type(fn).__name__)
    if name == "<lambda>" and hasattr(fn, "__code__"):
        code = fn.__code__
        return f"<lambda> at {pathlib.Path(code.co_filename).name}:{code.co_firstlineno}"
    return name
