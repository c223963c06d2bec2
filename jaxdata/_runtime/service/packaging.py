"""Turns a recipe into bytes for the workers, and into a name that equal recipes share."""

import importlib.metadata
import io
import json
import os
import pickle
import sys
import threading
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from jaxdata._plan import captured, narrowing, order, stages, survey
from jaxdata._plan.stages import Stage
from jaxdata._runtime.caching import digests, fingerprint
from jaxdata._runtime.service import worker

_LOCK = threading.Lock()


def name(stage: Stage, sources: MutableMapping[Any, str]) -> str:
    """`sources` remembers the digests of sources, which can take long to make."""
    seeds = [random.seed for random in order.randomness(stage)]
    facts = [fingerprint.of(stage, sources).parts, seeds, narrowing.x64(), os.getcwd()]
    return worker.digest(json.dumps(facts, sort_keys=True).encode())


def payload(stage: Stage) -> bytes:
    unplaced = survey.rebuilt(
        stage, lambda s: {"sharding": None} if type(s) is stages.Place else {}
    )
    try:
        pickled = _dumps(worker.Recipe(unplaced, narrowing.x64(), os.getcwd()))
    except Exception as error:
        raise TypeError(
            f"{_culprit(unplaced)} cannot be sent to workers: {error}. Make locks, connections and "
            "open files inside the function, or move that step below on_workers."
        ) from error
    return pickle.dumps((importlib.metadata.version("jaxdata"), pickled))


def _culprit(stage: Stage) -> str:
    for step in stage.walk():
        try:
            _dumps(step)
        except Exception:
            return step.describe()
    return stage.describe()


def _dumps(value: Any) -> bytes:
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
            and captured.is_users(module)
        ]
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        try:
            file = io.BytesIO()
            Pickler(file).dump(value)
            return file.getvalue()
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)


def _mapped(file: str, start: int, shape: Any, strides: Any, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r"), start, strides)
