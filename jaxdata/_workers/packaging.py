"""Turns a recipe into bytes for the workers, and into a name that equal recipes share."""

import hashlib
import importlib.metadata
import io
import json
import os
import pickle
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._cache import digests, fingerprint, packages
from jaxdata._threads.settings import Settings
from jaxdata._verbs import recipes
from jaxdata._verbs.prefetch import PrefetchToDevice
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Stage
from jaxdata._workers import worker

_LOCK = threading.Lock()
_DIGESTS: "weakref.WeakKeyDictionary[BuiltinSource, str]" = weakref.WeakKeyDictionary()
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
    facts = [fingerprint.of(stage, _DIGESTS).parts, seeds, Settings.current().arithmetic, folder]
    return worker.digest(json.dumps(facts, sort_keys=True).encode())


def _may_open_relative_paths(stage: Stage) -> bool:
    """Our readers make their paths absolute. What a function opens cannot be known."""
    if isinstance(stage, Read):
        return not (stage.origin or type(stage.source).__module__.startswith("jaxdata._sources."))
    return stage.is_stream or hasattr(stage, "function")


def payload(stage: Stage) -> bytes:
    unplaced = recipes.rebuilt(
        stage, lambda s: {"sharding": None} if type(s) is PrefetchToDevice else {}
    )
    file = io.BytesIO()
    try:
        _dump(worker.Recipe(unplaced, Settings(Settings.current().arithmetic), os.getcwd()), file)
    except Exception as error:
        raise TypeError(
            f"{_culprit(unplaced)} cannot be sent to workers: {error}. Make locks, connections and "
            "open files inside the function, or move that step below on_workers."
        ) from error
    return pickle.dumps((importlib.metadata.version("jaxdata"), file.getvalue()))


def _culprit(stage: Stage) -> str:
    for step in stage.walk():
        try:
            _dump(step, io.BytesIO())
        except Exception:
            return step.describe()
    return stage.describe()


def _dump(value: Any, file: Any) -> None:
    """The user's own modules go along, since workers cannot import them."""
    from ray import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if place := isinstance(value, np.memmap) and digests.place_in_file(value):
                return _mapped, (*place, value.dtype)
            return super().reducer_override(value)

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
            Pickler(file).dump(value)
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)


def _mapped(file: str, start: int, shape: Any, strides: Any, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r"), start, strides)
