"""Digests of everything that a recipe's elements depend on, the same in every process.

Its parts have names such as `step 2, decode.size`, so that a stale cache can say what changed.
Saved caches hold fingerprints, so a change here makes users build theirs again.
"""

import copyreg
import dataclasses
import dis
import functools
import hashlib
import logging
import mmap
import os
import re
import types
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import Wrapper
from jaxdata._cache import packages
from jaxdata._elements import narrowing, trees
from jaxdata._elements.columns import Ragged
from jaxdata._storage.files import stamp
from jaxdata._storage.urls import Url
from jaxdata._verbs import function, recipes
from jaxdata._verbs.function import Function
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.on_workers import OnWorkers
from jaxdata._verbs.prefetch import Prefetch
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Randomness, Stage

Split = tuple[bytes, dict[str, Any] | list[Any]]
Recorded = dict[str, Any]
_NAMED_DEPTH = 6
_MOST_DEPTH = 40
_MOST_NAMED_KEYS = 64
_HASHED_AT_ONCE = 1 << 24
_RANDOM_UUID = re.compile(r"[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}")
_EXCUSED: dict[tuple[str, str | None], set[str | None]] = {}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))


class Fingerprint:
    """`parts` has a digest for each name, such as `step 2, decode.size`."""

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}
        self.tallies: dict[str, int] = {}
        """Named integers and lengths of lists, in which a function may count its calls."""
        self.roots: set[int] = set()
        """The ids of functions whose code counts even if it is in an installed library."""
        self._open: list[int] = []
        self._digests: dict[int, tuple[Any, str]] = {}

    @staticmethod
    def of(stage: Stage, sources: MutableMapping[Any, Any]) -> "Fingerprint":
        """`sources` keeps the digests of sources, which can take long to make."""
        found = Fingerprint()
        seeds = [_plain(random) for random in recipes.randomness(stage)]
        found.name("the order", (recipes.signature(stage), seeds))
        for name, step in _steps(stage):
            if isinstance(step, Read) and not step.origin:
                if step.source not in sources:
                    apart = Fingerprint()
                    sources[step.source] = apart.digest(_records(step)), apart.parts
                found.parts[f"{name}, the source"], installed = sources[step.source]
                found.parts |= installed
            else:
                for part, value in found._arguments(step):
                    found.name(f"{name}, {part}", value)
        if any(step.compiles for step in stage.lineage()):
            found.name("JAX's 64-bit mode", narrowing.x64())
        return found

    def record(self, after: "Fingerprint") -> Recorded:
        """What a manifest keeps. A build changes some values: a function may fill a table as it
        goes, or count its calls."""
        # A file that changed during the build makes the cache stale from the start.
        moved = [name for name in self._differing(after) if not name.endswith("the source")]
        counted = self.tallies.keys() & after.tallies.keys()
        return {
            "before": self.parts,
            "after": {name: after.parts.get(name) for name in moved},
            "counters": [n for n in moved if n in counted and self.tallies[n] != after.tallies[n]],
        }

    def changes(self, recorded: Recorded) -> list[str]:
        """The names that are neither as they were before the build, nor as they were after it."""
        before, after = recorded["before"], recorded["before"] | recorded["after"]
        names = sorted((before.keys() | self.parts.keys()) - set(recorded["counters"]))
        return [n for n in names if self._past(n).isdisjoint((before.get(n), after.get(n)))]

    def learnt(self, since: "Fingerprint") -> set[str]:
        """What functions have changed, but for noting a warning as Hugging Face's tokenizers do."""
        return {n for n in self._differing(since) if not (n.endswith("the source") or "warn" in n)}

    def changes_from_version_1(self, recorded: Recorded, stage: Stage, built: float) -> list[str]:
        """It had other names for verbs, and other digests of readers, whose files' ages tell."""
        shared = recorded["before"].keys() & self.parts.keys()
        for name, step in _steps(stage):
            source = getattr(step, "stream", getattr(step, "source", None))
            files: Any = getattr(source, "files", tuple)() if is_reader(source) else ()
            if len(files) and all(
                os.path.exists(f) and os.stat(f).st_ctime <= built for f in files
            ):
                shared.discard(f"{name}, the source")
        return [name for name in self.changes(recorded) if name in shared]

    def excuse(self, after: "Fingerprint") -> None:
        """Our own checks ran a function in between. That must not make its cache look stale."""
        for name in self._differing(after):
            _EXCUSED[name, after.parts.get(name)] = self._past(name) | after._past(name)

    def _past(self, name: str) -> set[str | None]:
        return _EXCUSED.get((name, self.parts.get(name)), {self.parts.get(name)})

    def _differing(self, other: "Fingerprint") -> list[str]:
        return sorted({name for name, _ in self.parts.items() ^ other.parts.items()})

    def _arguments(self, step: Any) -> Iterator[tuple[str, Any]]:
        """A verb's are its fields, except those with `compare=False`. Their names do not count."""
        if isinstance(step, Read):
            yield "the version" if step.origin else "the source", _records(step)
        elif isinstance(step, Generate):
            yield "the source", step.stream.fingerprint()
        else:
            values = [getattr(step, f.name) for f in dataclasses.fields(step) if f.compare]
            verb = step.describe().partition("(")[0]
            yield "the verb", (verb, step.on_host, *map(_plain, values))
            for fn in (value.fn for value in values if isinstance(value, Function)):
                self.roots.add(id(fn))
                yield getattr(fn, "__name__", "its function"), fn

    def name(self, name: str, value: Any, depth: int = 0) -> None:
        """Records `value`, and what it holds under longer names while they stay few."""
        if type(value) is int or type(value) is list:
            self.tallies[name] = len(value) if isinstance(value, list) else value
        own, members = self._split(value) if id(value) not in self._open else (b"again", [])
        if (
            depth >= _NAMED_DEPTH
            or not isinstance(members, dict)
            or len(members) > _MOST_NAMED_KEYS
        ):
            self.parts[name] = self.digest(value, (own, members))
            return
        self.parts[name] = _hash([own, *map(str.encode, members)])
        self._open.append(id(value))
        for key, member in members.items():
            self.name(f"{name}.{key}", member, depth + 1)
        self._open.pop()

    def digest(self, value: Any, split: Split | None = None) -> str:
        if type(value) in _PLAIN:
            return _hash([repr(value).encode()])
        if id(value) in self._open or len(self._open) > _MOST_DEPTH:
            return "again"
        if id(value) not in self._digests:
            self._open.append(id(value))
            own, members = split or self._split(value)
            items = members.items() if isinstance(members, dict) else enumerate(members)
            inner = (f"{key}:{self.digest(member)}".encode() for key, member in items)
            self._digests[id(value)] = value, _hash([own, *inner])
            self._open.pop()
        return self._digests[id(value)][1]

    def _split(self, value: Any) -> Split:
        """What a value is in itself, and the values that it holds."""
        if type(value) in _PLAIN:
            return repr(value).encode(), []
        if _is_ours(value) and isinstance(stage := getattr(value, "_stage", None), Stage):
            # A Dataset that a function refers to counts by its recipe.
            return b"recipe", [pair for _, step in _steps(stage) for pair in self._arguments(step)]
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return _array(value)
        if isinstance(value, Ragged):
            return b"ragged", list(value.rows.flat)
        if isinstance(value, os.PathLike):
            return os.fsencode(value), []
        if isinstance(value, Url):  # Its version counts, and its credentials do not.
            return repr((value, value.found and (value.found.size, value.found.marks))).encode(), []
        if type(value) in (list, tuple):
            if set(map(type, value)).issubset(_PLAIN):
                return repr(value).encode(), []
            return type(value).__name__.encode(), list(value)
        if isinstance(value, set | frozenset):
            return b"set", sorted(map(self.digest, tuple(value)))
        if type(value).__module__.startswith("absl.flags"):
            is_all = hasattr(type(value), "flag_values_dict")
            return b"flags", [value.flag_values_dict() if is_all else getattr(value, "value", None)]
        if isinstance(value, Mapping) and value is not os.environ:
            return self._mapping(value)
        if isinstance(value, functools.partial):
            return b"partial", {"func": value.func, "args": value.args, **value.keywords}
        if isinstance(value, types.MethodType):
            return b"method", {"func": value.__func__, "self": value.__self__}
        if isinstance(value, types.CodeType):
            return value.co_code, [value.co_names, value.co_consts]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            return value.__name__.encode(), self._module(value.__name__)
        if isinstance(value, logging.Logger) or value is os.environ:
            return b"", []
        if hasattr(type(value), "named_lists"):
            # A pattern of the package `regex` pickles its sets in another order in each process.
            return b"regex", [value.pattern, value.flags, value.named_lists]
        return _object(value)

    def _mapping(self, value: Mapping[Any, Any]) -> Split:
        items, kind = dict(value), type(value)
        if kind is not dict:
            self._note_package(packages.module_of(kind))
            if packages.is_users(kind) or hasattr(kind, "default_factory"):
                more = (getattr(value, name, None) for name in ("default_factory", "__dict__"))
                items["besides its items"] = kind, *more
        if all(type(key) is str for key in items):
            return b"dict", items
        return b"dict", [item for pair in items.items() for item in pair]

    def _function(self, fn: Any) -> Split:
        cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells if function.is_set(cell)}
        if packages.module_of(fn).startswith("jaxdata."):
            # By name alone, so that caches outlive our releases.
            name = re.split(r"\W", fn.__qualname__)[0]
            return name.encode(), [] if function.is_named(fn) else [*closure.values()]
        attributes = {k: v for k, v in vars(fn).items() if k == "__wrapped__" or k[:1] != "_"}
        members = {"defaults": (fn.__defaults__, fn.__kwdefaults__ or None), **closure}
        members |= {"code": fn.__code__, "attributes": attributes}
        if packages.is_users(fn):
            names = _names(fn.__code__)
            members |= dict(_globals(closure, [*closure, *names]))
            members |= dict(_globals(fn.__globals__, names))
            package = packages.module_of(fn).partition(".")[0]
            members["imports"] = list(map(self._module, sorted({*_imports(fn.__code__, package)})))
            return b"function", members
        self._note_package(packages.module_of(fn))
        if id(fn) in self.roots:
            return b"function", members
        made = "<locals>" in fn.__code__.co_qualname
        return fn.__qualname__.encode(), [[*closure.values()], attributes] * made

    def _module(self, name: str) -> list[bytes]:
        """The source files of a module of the user's."""
        if name.partition(".")[0] in ("", "__main__", "jaxdata"):
            return []
        own = list(filter(packages.is_users_file, packages.locate(name)))
        self._note_package(name)
        return [file.read_bytes() for file in packages.files(own, "*.py")]

    def _note_package(self, module: str) -> None:
        """An installed package counts whole, under a name of its own."""
        top = module.partition(".")[0]
        if not top or function.is_platform(top) or f"the package {top}" in self.parts:
            return
        if not all(map(packages.is_users_file, packages.locate(module))):
            self.parts[f"the package {top}"] = self.digest(packages.file_digests(top))

    def _class(self, cls: type) -> Split:
        name = cls.__qualname__.encode()
        if not packages.is_users(cls):
            self._note_package(packages.module_of(cls))
            return name, {}
        members = {}
        for key, member in vars(cls).items():
            member = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if callable(member) or not key.startswith(("__", "_abc_")):
                members[key] = member
        return name, {**members, "bases": cls.__bases__}


def _imports(code: types.CodeType, package: str) -> Iterator[str]:
    """The top-level names that code imports as it runs. Relative imports are of `package`."""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:  # Disassembling is slow.
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield package if level.argval else step.argval.partition(".")[0]
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _imports(const, package)


def _names(code: types.CodeType) -> list[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return sorted(set(code.co_names).union(*inner))


def _globals(scope: dict[str, Any], names: list[str], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The values that a function may refer to, also as attributes of the user's own modules."""
    for name in filter(scope.__contains__, names):
        value = scope[name]
        if type(value).__name__ == "FlagValues":
            value = {flag: value[flag].value for flag in names if flag in value} or value
        # transformers, for one, draws an id for its session when it is imported.
        is_drawn = isinstance(value, str) and _RANDOM_UUID.fullmatch(value.replace("-", ""))
        yield name, None if is_drawn and scope.keys() & {"uuid", "uuid4"} else value
        if isinstance(value, types.ModuleType) and depth < 3 and packages.is_users(value):
            for inner, member in _globals(vars(value), names, depth + 1):
                yield f"{name}.{inner}", member


def _object(value: Any) -> Split:
    name = getattr(value, "__qualname__", "")
    name = name.encode() if isinstance(name, str) else b""
    if type(value).__name__ == "FlaxId":  # It counts the modules that were made before.
        return name, []
    if callable(value) and not packages.is_users(type(value)) and hasattr(value, "__wrapped__"):
        return name, {"wrapped": value.__wrapped__}
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # A lock, a connection or an open file.
        reduced = (None, [getattr(value, "name", None)], getattr(value, "__dict__", None))
    if isinstance(reduced, str):
        return reduced.encode(), [getattr(value, "__self__", None)]
    items = [list(each) for each in reduced[3:5] if each is not None]
    state = reduced[2] if len(reduced) > 2 else None
    return name, {"class": type(value), "arguments": reduced[1], "state": state, "items": items}


def _array(value: Any) -> tuple[bytes, list[Any]]:
    if isinstance(value, np.memmap) and (place := place_in_file(value)):
        # Writing through a memmap need not change its file's time at once.
        sample = None if value.mode == "r" else np.array(value[:: max(len(value) >> 12, 1)])
        return b"memmap", [stamp(place[0]), place[1:], value.dtype.str, sample]
    if isinstance(value, np.ma.MaskedArray):
        return b"masked", [value.data, value.mask]
    array = np.asarray(jax.random.key_data(value) if trees.is_key(value.dtype) else value)
    own = f"{array.dtype.name}{array.shape}".encode()
    if array.dtype.hasobject:
        return own, [array.ravel().tolist()]
    rows = np.atleast_1d(array)
    step = max(_HASHED_AT_ONCE * len(rows) // max(rows.nbytes, 1), 1)
    return own, [_hash(rows[i : i + step].tobytes() for i in range(0, len(rows), step))]


def place_in_file(array: Any) -> tuple[str, int, tuple[int, ...], tuple[int, ...]] | None:
    """The file, first byte, shape and strides of a memmap that shows what its file holds."""
    if not (array.filename and array.size and array.ndim) or array.mode == "c":
        return None
    mapped_from = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
    start = mapped_from + array.ctypes.data - np.frombuffer(array._mmap, np.uint8).ctypes.data
    return os.fspath(array.filename), start, array.shape, array.strides


def _hash(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(len(piece).to_bytes(8))
        digest.update(piece)
    return digest.hexdigest()[:24]


def is_step(stage: Stage) -> bool:
    """The others change no element, so a later run may have more or fewer."""
    return not isinstance(stage, Prefetch | OnWorkers)


def is_reader(source: Any) -> bool:
    """Whether it is one of our readers, which run no code of the user's."""
    while isinstance(source, Wrapper):
        source = source.inner
    return type(source).__module__.startswith("jaxdata._sources.")


def _steps(stage: Stage) -> list[tuple[str, Stage]]:
    steps = filter(is_step, stage.lineage())
    return [(f"step {number}", step) for number, step in enumerate(steps, 1)]


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("jaxdata.")


def _plain(value: Any) -> Any:
    """A stage's field, without the names of our classes and of their fields."""
    if isinstance(value, Randomness):
        return value.seed if value.given else None
    if isinstance(value, jax.tree_util.PyTreeDef):
        return value.unflatten([0] * value.num_leaves)
    if isinstance(value, Stage | Function):
        return None
    if type(value) is tuple or (isinstance(value, tuple) and _is_ours(value)):
        return tuple(map(_plain, value))
    is_object = _is_ours(value) and hasattr(value, "__dict__")
    return _plain(tuple(vars(value).values())) if is_object else value


def _records(read: Read) -> Any:
    fingerprint = read.source.fingerprint()
    return read.source.ends() if fingerprint is None else fingerprint
