"""Turns a recipe into bytes for the workers, and into a name that equal recipes share."""

import contextlib
import hashlib
import importlib.metadata
import io
import itertools
import json
import os
import pickle
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np
from ray import cloudpickle

from jaxdata._adapters.base import BuiltinSource
from jaxdata._cache import digests, packages
from jaxdata._cache.fingerprint import Fingerprint, is_reader
from jaxdata._threads.pool import Settings
from jaxdata._verbs import recipes
from jaxdata._verbs.prefetch import PrefetchToDevice
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Stage
from jaxdata._workers import worker

_LOCK = threading.Lock()
_DIGESTS: "weakref.WeakKeyDictionary[BuiltinSource, Any]" = weakref.WeakKeyDictionary()
_HELD: "weakref.WeakKeyDictionary[BuiltinSource, bytes]" = weakref.WeakKeyDictionary()


def name(stage: Stage) -> str:
    """Digests of sources can take long to make, so each is kept until its source is changed."""
    for source in recipes.sources(stage, cached=True):
        held = hashlib.sha256()
        _dump(source, types.SimpleNamespace(write=held.update))
        if _HELD.get(source) != held.digest():
            _DIGESTS.pop(source, None)
            _HELD[source] = held.digest()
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


def payload(stage: Stage) -> bytes:
    unplaced = recipes.rebuilt(
        stage, lambda s: {"sharding": None} if type(s) is PrefetchToDevice else {}
    )
    file = io.BytesIO()
    try:
        _dump(worker.Payload(unplaced, Settings(Settings.current().arithmetic), os.getcwd()), file)
    except Exception as error:
        culprit = next(itertools.filterfalse(_is_picklable, unplaced.walk()), unplaced)
        raise TypeError(
            f"{culprit.describe()} cannot be sent to workers: {error}. Make locks, connections and "
            "open files inside the function, or move that step below on_workers."
        ) from error
    return pickle.dumps((importlib.metadata.version("jaxdata"), file.getvalue()))


def _is_picklable(stage: Stage) -> bool:
    with contextlib.suppress(Exception):
        _dump(stage, io.BytesIO())
        return True
    return False


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if place := isinstance(value, np.memmap) and digests.place_in_file(value):
            return _mapped, (*place, value.dtype)
        return super().reducer_override(value)


def _dump(value: Any, file: Any) -> None:
    """The user's own modules go along, since workers cannot import them."""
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
            _Pickler(file).dump(value)
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)


def _mapped(file: str, start: int, shape: Any, strides: Any, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r"), start, strides)
