"""A user's mapped function, and what has been traced and compiled for it.

What a device map's function refers to is fixed at the time of `map`, though it is traced later.
Otherwise `for i in range(3): ds.map(lambda x: x + i)` would add 2 three times. Every Python
function that the map reaches by name is copied with its variables, wherever its file lives. Only
those of Python, JAX and NumPy are left as they are.
"""

import copy
import dis
import functools
import pathlib
import random
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata import _batch_check
from jaxdata._elements import trees
from jaxdata._elements.trees import Tree
from jaxdata._threads.memo import Memo

_PLATFORM = sys.stdlib_module_names | {"jax", "jaxlib", "jaxdata", "ml_dtypes", "numpy"}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_ENTROPY = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "uuid4"}


class Function:
    """One call of `map`. Two calls with one `fn` stay apart, as its closure may have changed."""

    def __init__(
        self, fn: Callable[..., Any], beside: str | None = None, traced: bool = False
    ) -> None:
        """With `beside`, the name of a verb such as `filter`, the result is a pair of the
        element and what `fn` says of it."""
        snapshot = Snapshot(fn) if traced else None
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


def is_platform(module: str | None) -> bool:
    """Whether a module belongs to Python, JAX, NumPy or jaxdata."""
    return (module or "").partition(".")[0] in _PLATFORM


class _Globals(dict[str, Any]):
    """The fixed names of a module. Any other is looked up there when it is used."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({k: v for k, v in module.items() if k.startswith("__")})
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or name in self.module


class Snapshot:
    """`fn` is a copy of the function. `draws` says that it may use randomness outside JAX."""

    def __init__(self, fn: Any) -> None:
        self.draws = False
        self._copies: dict[int, Any] = {}
        self._assigned: set[str] = set()
        self.fn = self._value(fn)
        # What one function assigns, such as a table that is made at first use, the others must see.
        for fixed in self._copies.values():
            if isinstance(fixed.__globals__, _Globals):
                for name in self._assigned:
                    fixed.__globals__.pop(name, None)

    def _value(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        members = () if is_platform(type(value).__module__) else _attributes(value)
        self.draws |= any(isinstance(each, _GENERATORS) for each in (value, *members))
        if type(value) is functools.partial:
            options = {name: self._value(option) for name, option in value.keywords.items()}
            return functools.partial(
                self._value(value.func), *map(self._value, value.args), **options
            )
        if isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
            return types.MethodType(self._value(value.__func__), self._value(value.__self__))
        if isinstance(value, types.FunctionType):
            home = value.__globals__.get("__name__", "")  # A wrapper's `__module__` is not its own.
            if not is_platform(home):
                return self._function(value, fix_globals=True)
            # Our combinators, such as `augment.chain`, close over the user's functions.
            made_by_us = home.startswith("jaxdata.") and not is_named(value)
            return self._function(value, fix_globals=False) if made_by_us else value
        if type(value) in (list, tuple) and any(map(_holds_function, value[:2])):
            return type(value)(map(self._value, value))
        return _off_mesh(value)

    def _function(self, fn: Any, *, fix_globals: bool) -> Any:
        uses = _uses(fn.__code__)
        self._assigned |= uses.assigned_globals
        self.draws |= not _ENTROPY.isdisjoint(uses.names)
        # What the function itself assigns, such as a counter, has to stay shared.
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        fixed = {
            name: types.CellType()
            for name, cell in cells.items()
            if name not in uses.assigned_cells and is_set(cell)
        }
        module = fn.__globals__
        read = [module[name] for name in uses.names if name in module]
        plain = not (fixed or fn.__defaults__ or fn.__kwdefaults__) and is_named(fn)
        if plain and all(isinstance(value, types.ModuleType) for value in read):
            return fn  # With nothing to fix it keeps its identity, by which it may be looked up.
        scope = _Globals(module) if fix_globals and not uses.assigned_globals else module
        closure = tuple((cells | fixed).values())
        copy = types.FunctionType(fn.__code__, scope, fn.__name__, None, closure)
        self._copies[id(fn)] = copy  # Before what it refers to, which may refer back to it.
        copy.__qualname__, copy.__module__ = fn.__qualname__, fn.__module__
        vars(copy).update(vars(fn))
        copy.__defaults__ = tuple(map(self._value, fn.__defaults__ or ())) or None
        copy.__kwdefaults__ = {k: self._value(v) for k, v in (fn.__kwdefaults__ or {}).items()}
        for name, cell in fixed.items():
            cell.cell_contents = self._value(cells[name].cell_contents)
        if scope is not module:
            scope.update({name: self._value(module[name]) for name in uses.names if name in module})
        return copy


class _Uses(NamedTuple):
    names: set[str]
    """Of globals and of attributes."""
    assigned_globals: set[str]
    assigned_cells: set[str]


@functools.lru_cache(maxsize=1024)
def _uses(code: types.CodeType) -> _Uses:
    found = list(_instructions(code))
    return _Uses(
        {each.argval for each in found if each.opcode in dis.hasname},
        {each.argval for each in found if each.opname == "STORE_GLOBAL"},
        {each.argval for each in found if each.opname == "STORE_DEREF"},
    )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of nested functions too."""
    yield from dis.get_instructions(code)
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _instructions(const)


def _attributes(value: Any) -> list[Any]:
    return [] if isinstance(value, type) else [*getattr(value, "__dict__", {}).values()]


def _holds_function(value: Any) -> bool:
    return callable(value) or (type(value) is tuple and any(map(callable, value)))


def is_set(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is cell.cell_contents
    except ValueError:
        return False


def is_named(fn: Any) -> bool:
    return getattr(sys.modules.get(fn.__module__), fn.__name__, None) is fn


def is_placed(leaf: Any) -> bool:
    """Whether an array is tied to a mesh, which would tie the program to it too."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return False
    return not leaf.is_deleted() and isinstance(leaf.sharding, jax.sharding.NamedSharding)


def _off_mesh(value: Any) -> Any:
    def moved(leaf: Any) -> Any:
        if not (is_placed(leaf) and (leaf.is_fully_addressable or leaf.is_fully_replicated)):
            return leaf
        with jax.set_mesh(None):
            if not trees.is_key(leaf.dtype):
                return jax.device_put(np.asarray(leaf))
            data = jax.device_put(np.asarray(jax.random.key_data(leaf)))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))

    try:
        placed = any(map(is_placed, jax.tree.leaves(value)))
    except (TypeError, ValueError, RecursionError):  # A dict whose keys do not sort, or a cycle.
        return value
    return jax.tree.map(moved, value) if placed else value
