"""Turns a recipe into bytes for the workers, and into a name that equal recipes share."""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import marshal
import os
import pickle
import sys
import threading
import types
import weakref
from typing import Any

import cloudpickle
import numpy as np

import jaxdata
from jaxdata._adapters.base import BuiltinSource
from jaxdata._cache import packages
from jaxdata._cache.fingerprint import Fingerprint, is_reader, place_in_file
from jaxdata._elements.columns import Columns
from jaxdata._threads.pool import Settings
from jaxdata._verbs import recipes
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Stage
from jaxdata._workers import worker

# The bytes of later versions depend on reference counts.
_STEADY_MARSHAL = 2
_LOCK = threading.Lock()
_DIGESTS: "weakref.WeakKeyDictionary[BuiltinSource, Any]" = weakref.WeakKeyDictionary()
_HELD: "weakref.WeakKeyDictionary[BuiltinSource, bytes]" = weakref.WeakKeyDictionary()


def name(stage: Stage) -> str:
    """Digests of sources can take long to make, so each is kept until its source is changed."""
    for source in recipes.sources(stage, cached=True):
        if _HELD.get(source) != (held := _digest(source)):
            _DIGESTS.pop(source, None)
            _HELD[source] = held
    seeds = [random.seed for random in recipes.randomness(stage)]
    folder = os.getcwd() if any(map(_may_open_relative_paths, stage.lineage())) else None
    # A worker keeps a recipe by its name, and must not run a function on threads of an earlier one.
    threads = [step.threads for step in recipes.maps(stage, host=True)]
    parts = Fingerprint.of(stage, _DIGESTS).parts
    facts = [parts, seeds, threads, Settings.current().arithmetic, folder]
    return worker.digest(json.dumps(facts, sort_keys=True).encode())


def _may_open_relative_paths(stage: Stage) -> bool:
    """Our readers make their paths absolute. What a function or a decoder opens is not known."""
    if isinstance(stage, Read):
        return not (stage.origin or is_reader(stage.source))
    return stage.is_stream or stage.transforms or hasattr(stage, "function")


class Parcel:
    """What a pass sends each worker once: a whole recipe, or the functions of some host maps."""

    def __init__(self, shared: tuple[Any, ...]) -> None:
        self.shared = shared
        sent = tuple(_unplaced(each) if isinstance(each, Stage) else each for each in shared)
        classes: list[type] = []
        try:
            pickled = _dumps((sent, Settings(Settings.current().arithmetic), os.getcwd()), classes)
        except Exception as error:
            steps = list(sent[0].walk() if isinstance(sent[0], Stage) else sent)
            culprit = next(itertools.filterfalse(_is_picklable, steps), steps[-1])
            what = culprit.describe() if isinstance(culprit, Stage) else culprit.name
            raise TypeError(
                f"{what} cannot be sent to workers: {error}. Make locks, connections and open "
                "files inside the function, or move that step below on_workers."
            ) from error
        states = {(os.getpid(), id(each)): _digest(each) for each in classes}
        self.payload = pickle.dumps((jaxdata.__version__, pickled, states))
        self.digest = worker.digest(self.payload)

    def task(self, stage: Stage, rows: Rows, given: Columns) -> bytes:
        file = io.BytesIO()
        sent = None if given is None else worker.packed(given, _structure)
        _TaskWriter(file, self.shared).dump((stage, rows, sent))
        return file.getvalue()


class _TaskWriter(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: tuple[Any, ...]) -> None:
        super().__init__(file)
        self._numbers = {id(each): number for number, each in enumerate(shared)}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return worker.shared, (self._numbers[id(value)],)
        return super().reducer_override(value)


def _unplaced(stage: Stage) -> Stage:
    return recipes.rebuilt(stage, lambda s: {"sharding": None} if s.places else {})


def _is_picklable(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(_digest(value))
    return False


def _digest(value: Any) -> bytes:
    found = hashlib.sha256()
    _dump(value, types.SimpleNamespace(write=found.update))
    return found.digest()


def _dumps(value: Any, classes: list[type] | None = None) -> bytes:
    _dump(value, file := io.BytesIO(), classes)
    return file.getvalue()


_structure = functools.lru_cache(64)(_dumps)


class _Pickler(cloudpickle.Pickler):
    classes: list[type]

    def reducer_override(self, value: Any) -> Any:
        if place := isinstance(value, np.memmap) and place_in_file(value):
            return _mapped, (*place, value.dtype)
        if isinstance(value, types.CodeType):  # cloudpickle drops the file, which tracebacks show.
            return marshal.loads, (marshal.dumps(value, _STEADY_MARSHAL),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes.append(value)
        return reduced


def _dump(value: Any, file: Any, classes: list[type] | None = None) -> None:
    """Workers cannot import the user's own modules, so they go along. It notes their `classes`."""
    pickler = _Pickler(file)
    pickler.classes = [] if classes is None else classes
    with _LOCK:
        already = cloudpickle.list_registry_pickle_by_value()
        own = [
            module
            for name, module in tuple(sys.modules.items())
            if name == getattr(module, "__name__", None) not in already
            and str(vars(module).get("__file__")).endswith(".py")
            and name.partition(".")[0] != "jaxdata"
            and not packages.is_installed(vars(module)["__file__"])
        ]
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickler.dump(value)
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)


def _mapped(file: str, start: int, shape: Any, strides: Any, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r"), start, strides)
