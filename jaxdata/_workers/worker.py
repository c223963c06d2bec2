"""What a Ray worker does: it makes some rows of a recipe, as a trainer's own threads would."""

import collections
import contextlib
import hashlib
import importlib.metadata
import os
import pickle
import socket
import time
import traceback
from typing import NamedTuple

import jax
import numpy as np
from ray import cloudpickle

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._iterator.fetch import Fetcher
from jaxdata._storage import faults
from jaxdata._threads.pool import Pool, Settings
from jaxdata._threads.stats import Stats
from jaxdata._verbs import recipes
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Stage
from jaxdata._workers import nodes

_KEPT_RECIPES = 8
# A worker has one core, so these are for reads and maps that wait.
_THREADS = 32


class Payload(NamedTuple):
    stage: Stage
    settings: Settings
    folder: str
    """The trainer's working folder, for relative paths."""


class TaskReport(NamedTuple):
    nbytes: int
    seconds: dict[str, float]
    error: bytes | None = None


_RECIPES: collections.OrderedDict[str, tuple[Payload, Pool]] = collections.OrderedDict()


def digest(*pieces: bytes) -> str:
    return hashlib.sha256(b"".join(len(p).to_bytes(8) + p for p in pieces)).hexdigest()[:32]


def run(key: str, payload: np.ndarray, rows: Rows) -> tuple[Columns, TaskReport]:
    """An error comes back as a value, so that Ray neither retries nor logs it."""
    stats, start = Stats(), time.perf_counter()
    try:
        recipe, pool = _opened(key, payload)
        os.chdir(recipe.folder if os.path.isdir(recipe.folder) else "/")
        with recipe.settings.applied():
            made = Fetcher(pool, stats, {}).submit(recipe.stage, rows, 0).result()
    except Exception as error:
        return None, TaskReport(0, {}, _portable(error))
    seconds = {name: stats.totals()[name] for name in ("read_seconds", "host_map_seconds")}
    seconds["worker_seconds"] = time.perf_counter() - start
    return made, TaskReport(columns.nbytes(made), seconds)


def _opened(key: str, payload: np.ndarray) -> tuple[Payload, Pool]:
    if key not in _RECIPES:
        _prepare_process()
        version, pickled = pickle.loads(payload.data)
        if version != (own := importlib.metadata.version("jaxdata")):
            raise RuntimeError(
                f"The trainer has jaxdata {version}, and this worker {own}. Install the same."
            )
        try:
            recipe = pickle.loads(pickled)
        except (ImportError, AttributeError) as error:
            error.add_note("Workers need the packages that the recipe uses, in the same versions.")
            raise
        asked = sum(max(step.threads or 0, 0) for step in recipes.maps(recipe.stage, host=True))
        _RECIPES[key] = recipe, Pool(_THREADS + asked, recipe.settings)
        if len(_RECIPES) > _KEPT_RECIPES:
            _RECIPES.popitem(last=False)[1][1].close()
    _RECIPES.move_to_end(key)
    return _RECIPES[key]


def _prepare_process() -> None:
    """The coordinator sees to it that this process runs nobody else's tasks."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jax.config.update("jax_platforms", "cpu")
    if nodes.REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[nodes.REAL_HOME]


def _portable(error: Exception) -> bytes:
    faults.noted(error)  # Pickling loses the causes that show a fault of the network.
    notes = getattr(error, "__notes__", [])
    error.__notes__ = []
    told = "".join(traceback.format_exception(error)).rstrip()
    notes = [*notes, f"On a worker on {socket.gethostname()}:\n{told}"]
    if isinstance(error, FileNotFoundError | PermissionError):
        notes.append("Workers read files themselves, so each node needs them at the same path.")
    pickled = pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), notes))
    with contextlib.suppress(Exception):  # Not every exception survives pickling.
        exact = cloudpickle.dumps((error, notes))
        pickle.loads(exact)
        pickled = exact
    return pickled
