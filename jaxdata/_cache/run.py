"""One process's share of a build: it makes the elements of parts, and writes files and records."""

import contextlib
import functools
import inspect
import os
import time
import uuid
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxdata._cache import arrow_files, inputs, parts, saved, spot_checks
from jaxdata._cache.fingerprint import Fingerprint, is_step
from jaxdata._cache.folder import Json, sealed
from jaxdata._cache.records import Judge, name_of
from jaxdata._elements import trees
from jaxdata._elements.trees import Tree
from jaxdata._iterator import addresses, streams
from jaxdata._verbs import recipes
from jaxdata._verbs.blocks import Inner, Place
from jaxdata._verbs.function import Function
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.map import Map
from jaxdata._verbs.stage import Stage

_MOST_LEFT_OUT = 10_000
_CHEAP_SECONDS = 0.02


class InnerDraws(Exception):
    """An inner Dataset's draws depend on its position, so the recipe cannot be divided."""


def known_files(origin: Stage) -> set[str]:
    """Those that the fingerprint or a part's key looks at, so that nothing else has to."""
    shards = {shard.name for step in origin.lineage() for shard in step.by_file() or ()}
    return shards.union(*(source.files() for source in recipes.sources(origin, cached=True)))


class BuildRun:
    """`unseen` are the recipes of caches in memory above that were built with nothing watching."""

    def __init__(self, judge: Judge, verb: str, unseen: list[Stage]) -> None:
        self.name, self.records = uuid.uuid4().hex[:16], list[Json]()
        self._judge, self.verb, self._unseen = judge, verb, unseen
        # A generator may not give the same again, and a look at it may use it up.
        roots = (step.stream for step in judge.origin.lineage() if isinstance(step, Generate))
        repeats = all(stream.identity() is not None for stream in roots)
        self.is_steady = repeats and not parts.has_drawn_seed(judge.origin)
        """Whether its elements may stand beside those of another run."""
        self._head = spot_checks.Head.of(judge.origin)
        self._pending, self._left_out = arrow_files.Pending(verb), list[addresses.Address]()
        self._warm: Fingerprint | None = None
        self._last, self._next_look, self._learnt = judge.now, 0.0, set[str]()

    @functools.cached_property
    def _known(self) -> set[str]:
        names = known_files(self._judge.origin)
        return names | set(map(os.path.abspath, names))

    def make(
        self, part: parts.SavedPart, done: list[Json], is_last: bool, advance: Callable[[int], Any]
    ) -> None:
        """Goes on after the records that are `done`."""
        stage = part.stage if recipes.remotes(part.stage) else recipes.rebuilt(part.stage, _noting)
        # A prefetch or workers change no element, but may add a level to marks.
        form = zlib.crc32(bytes(step.in_order + 2 * step.is_stream for step in stage.walk()))
        last = done[-1] if done and done[-1]["form"] == form else {"stop": 0, "next": None}
        head = spot_checks.Head(0) if self._head.count else self._head
        self._pending, self._left_out = arrow_files.Pending(self.verb), []

        def commit(mark: Any) -> Json:
            place = {"form": form, "start": last["stop"], "from": last["next"], "next": mark}
            return self._commit({"part": part.key, **place}, is_last and mark is None)

        def on_left_out(place: Place) -> None:
            self._left_out.append(addresses.address(place, stage, is_step))

        def on_inner(inner: Inner, _: Any) -> None:
            if (draws := recipes.randomness(inner.recipe)) and part.stage is not self._judge.origin:
                raise InnerDraws
            self.is_steady &= all(each.given for each in draws)

        hooks: Any = {"one_by_one": head, "on_left_out": on_left_out, "on_inner": on_inner}
        with self._judge.watch.active(), streams.context(**hooks) as context:
            for step in () if self.records else stage.lineage():
                inputs.note_paths(_mentioned(step))
            while self._unseen:
                with contextlib.suppress(Exception):  # Some generators can be read only once.
                    for _ in context.blocks(self._unseen.pop(), None):
                        pass
            for block in context.blocks(stage, last["next"]):
                if self._pending.is_due():
                    last = commit(addresses.bare(block.marks(0)))
                if self.is_steady and not self._warm:  # A first call may load a table.
                    self._warm = self._judge.fingerprint()
                head.saw(block)
                self._pending.add(block.columns)
                advance(block.size)
            if head.count and part.stage is self._judge.origin:
                head.saw_end()
        commit(None)

    def record_unsteadiness(self, under: str) -> None:
        """Keeps later runs from sharing the work."""
        self.is_steady = False
        self._commit({"part": under, "start": 0}, is_end=True)

    def _commit(self, place: Json, is_end: bool) -> Json:
        judge, pending, clock = self._judge, self._pending, time.thread_time()
        # A fingerprint may take long, so it gets a tenth of the time at most.
        if is_end or time.monotonic() >= self._next_look:
            self._last = judge.fingerprint()
            self._next_look = time.monotonic() + 10 * (time.thread_time() - clock - _CHEAP_SECONDS)
            self._learnt |= self._last.learnt(self._warm or self._last)
            self.is_steady &= self._learnt <= self._last.tallies.keys()
        left_out = [self._left_out.pop() for _ in range(len(self._left_out))]
        record = place | {"run": self.name, "number": len(self.records)}
        record |= {"stop": place["start"] + pending.rows, "files": [], "structure": None}
        with inputs.unwatched():
            if pending.rows:
                # A cache can ask its recipe for a structure that JSON cannot hold.
                with contextlib.suppress(*[TypeError] * (self.verb == "cache")):
                    record["structure"] = saved.to_json(pending.element)
                record["names"] = [*trees.field_names(jax.tree.structure(pending.element))]
                data, entry = pending.encode()
                record["files"] = [{"name": name_of(record, ".arrow"), **entry}]
                judge.folder.write(name_of(record, ".arrow"), data)
            record |= {
                "fingerprint": judge.now.record(self._last),
                "is_steady": self.is_steady,
                "tallies": sorted(self._learnt & self._last.tallies.keys()),
                "inputs": judge.watch.news(self._known, judge.folder.path),
                "first": self._head.count,
                "seeds": [str(each.seed) for each in recipes.randomness(judge.origin)],
                "left_out": left_out[:: len(left_out) // _MOST_LEFT_OUT + 1],
                "seconds": round(time.monotonic() - pending.since, 1),
            }
            judge.folder.write(name_of(record), sealed(record))
        self.records.append(record)
        self._pending = arrow_files.Pending(self.verb)
        return record


def _mentioned(step: Stage) -> list[Any]:
    """The text and paths that a step's own function holds. Those in a config may be outputs."""
    values: list[Any] = []
    fn: Any = getattr(getattr(step, "function", None), "fn", None)
    if isinstance(step, Generate) and step.stream.identity() is None:
        generator = step.stream.fingerprint()
        fn, values = generator["generator"], [*generator["args"]]
    if isinstance(fn, functools.partial):
        values += [*fn.args, *fn.keywords.values()]
        fn = fn.func
    with contextlib.suppress(TypeError, ValueError):  # It is no function, or a variable is unset.
        used = inspect.getclosurevars(fn)
        values += [*used.nonlocals.values(), *used.globals.values()]
        values += [*fn.__code__.co_consts, *(fn.__defaults__ or ())]
    return [os.fspath(value) for value in values if isinstance(value, str | os.PathLike)]


class _Noting(Function):
    """The same function, whose arguments are looked through for the paths of files."""

    def __init__(self, function: Function) -> None:
        vars(self).update(vars(function))

    def __call__(self, keys: Sequence[Any], element: Tree) -> Tree:
        inputs.note_paths(element)
        return super().__call__(keys, element)


def _noting(stage: Stage) -> dict[str, Any]:
    if isinstance(stage, Interleave) or (isinstance(stage, Map) and stage.on_host):
        return {"function": _Noting(stage.function)}
    return {}
