"""What a worker does: it makes some rows of a recipe, as a trainer's own threads would."""

import collections
import contextlib
import functools
import hashlib
import os
import pickle
import socket
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import jax

import jaxdata
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns, Ragged, Runs
from jaxdata._iterator.fetch import Fetcher
from jaxdata._storage import faults
from jaxdata._threads.pool import Pool, Settings
from jaxdata._threads.stats import Stats
from jaxdata._verbs import on_workers

NO_ACCELERATORS = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
_KEPT_RECIPES = 8
# Threads start on demand, for reads and maps that wait. Each of those limits its own.
_THREADS = 4096


class Recipe(NamedTuple):
    shared: tuple[Any, ...]
    """What tasks refer to by number: a whole recipe, or the functions of some host maps."""
    settings: Settings
    folder: str
    """The trainer's working folder, for relative paths."""
    classes: dict[Any, bytes]
    """A digest of each of the user's classes in it."""
    pool: Pool


class Report(NamedTuple):
    nbytes: int
    seconds: dict[str, float]
    error: bytes | None = None

    def check(self) -> None:
        if self.error:
            raise _revived(self.error)


_RECIPES: collections.OrderedDict[str, Recipe] = collections.OrderedDict()


def digest(*pieces: bytes) -> str:
    found = hashlib.sha256()
    for piece in pieces:
        found.update(len(piece).to_bytes(8))
        found.update(piece)
    return found.hexdigest()[:32]


def run(key: str, payload: Callable[[], Any], task: bytes) -> tuple[Any, Report]:
    """An error comes back as a value, so that it is not taken for the worker's own."""
    stats = Stats()
    try:
        recipe = _opened(key, payload)
        start = time.perf_counter()
        os.chdir(recipe.folder if os.path.isdir(recipe.folder) else "/")
        stage, rows, given = pickle.loads(task)
        stage = stage if given is None else on_workers.fed(stage, unpacked(given))
        with recipe.settings.applied():
            made = Fetcher(recipe.pool, stats, {}).submit(stage, rows, 0).result()
    except BaseException as error:
        return None, Report(0, {}, _portable(error))
    seconds = {name: stats.totals()[name] for name in ("read_seconds", "host_map_seconds")}
    seconds["worker_seconds"] = time.perf_counter() - start
    return packed(made), Report(columns.nbytes(made), seconds)


def sent(made: Any, report: Report) -> bytes:
    try:
        return cloudpickle.dumps((made, report))
    except Exception as error:
        error.add_note("What a function returns on a worker must be picklable.")
        return pickle.dumps((None, Report(0, {}, _portable(error))))


def shared(number: int) -> Any:
    """A task is unpickled once its recipe has been opened, and so is the latest."""
    return next(reversed(_RECIPES.values())).shared[number]


def _opened(key: str, payload: Callable[[], Any]) -> Recipe:
    if key not in _RECIPES:
        version, *rest = pickle.loads(payload())
        if version != jaxdata.__version__:
            raise RuntimeError(
                f"The trainer has jaxdata {version}, and this worker {jaxdata.__version__}. "
                "Install the same."
            )
        # A process has each class once, so unpickling one changes it for every recipe.
        pickled, classes = rest
        for old, kept in list(_RECIPES.items()):
            if any(classes.get(name, state) != state for name, state in kept.classes.items()):
                _RECIPES.pop(old).pool.close()
        try:
            parts, settings, folder = pickle.loads(pickled)
        except Exception as error:
            error.add_note("Workers need the packages that the recipe uses, in the same versions.")
            faults.no_damage(error)
            raise
        _RECIPES[key] = Recipe(parts, settings, folder, classes, Pool(_THREADS, settings))
        if len(_RECIPES) > _KEPT_RECIPES:
            _RECIPES.popitem(last=False)[1].pool.close()
    _RECIPES.move_to_end(key)
    return _RECIPES[key]


Packed = tuple[bytes, list[Any]]
# A structure may hold a class of the user's, such as a namedtuple, which takes long to send.
_dumps = functools.lru_cache(64)(cloudpickle.dumps)
_loads = functools.lru_cache(64)(pickle.loads)


def packed(rows: Columns, dumps: Callable[[Any], bytes] = _dumps) -> Packed:
    """Ragged rows are pickled many times as quickly in one array."""
    leaves, treedef = jax.tree.flatten(rows)
    return dumps(treedef), [(type(c) is Ragged and Runs.of(list(c.rows))) or c for c in leaves]


def unpacked(rows: Packed) -> Columns:
    return _loads(rows[0]).unflatten(rows[1])


def _portable(error: BaseException) -> bytes:
    if isinstance(error, Exception):
        faults.noted(error)  # Pickling loses the causes that show a fault of the network.
    notes = getattr(error, "__notes__", [])
    error.__notes__ = []
    told = "".join(traceback.format_exception(error)).rstrip()
    notes = [*notes, f"On a worker on {socket.gethostname()}:\n{told}"]
    if isinstance(error, FileNotFoundError | PermissionError):
        notes.append("Workers read files themselves, so each node needs them at the same path.")
    # Pickle calls the class with `args`, which suits no exception with arguments of its own.
    bare = [vars(error) | {"args": error.args}, {"args": (str(error),)}]
    for form, state in [(error, {}), *((type(error), state) for state in bare)]:
        with contextlib.suppress(Exception):
            back = _revived(pickled := cloudpickle.dumps((form, state | {"__notes__": notes})))
            if form is not error or (type(back), str(back)) == (type(error), str(error)):
                return pickled
    return pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), {"__notes__": notes}))


def _revived(pickled: bytes) -> BaseException:
    """An exception, or one of a class whose `__init__` does not run, with its attributes."""
    form, state = pickle.loads(pickled)
    error = form if isinstance(form, BaseException) else form.__new__(form)
    BaseException.__setstate__(error, state)
    return error
