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

from jaxdata._cache import arrow_files, checksums, inputs, parts, saved, spot_checks
from jaxdata._cache.checksums import Json
from jaxdata._cache.fingerprint import Fingerprint, is_step
from jaxdata._cache.parts import SavedPart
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

FILE_SECONDS = 60.0
"""The most work that a kill loses."""

_MOST_LEFT_OUT = 10_000
_CHEAP_SECONDS = 0.02


class InnerDraws(Exception):
    """An inner Dataset's draws depend on its position, so the recipe cannot be divided."""


def known_files(origin: Stage) -> set[str]:
    """Those that the fingerprint or a part's key looks at, so that nothing else has to."""
    shards = (shard.name for step in origin.lineage() for shard in step.by_file() or ())
    return {
        *shards,
        *(f for source in recipes.sources(origin, cached=True) for f in source.files()),
    }


class BuildRun:
    """`unseen` are the recipes of caches in memory above that were built with nothing watching."""

    def __init__(self, judge: Judge, verb: str, unseen: Sequence[Stage]) -> None:
        self.name, self.records = uuid.uuid4().hex[:16], list[Json]()
        self._judge, self._verb, self._unseen = judge, verb, [*unseen]
        # A generator may not give the same again, and a look at it may use it up.
        roots = (step.stream for step in judge.origin.lineage() if isinstance(step, Generate))
        repeats = all(stream.identity() is not None for stream in roots)
        self.is_steady = repeats and not parts.has_drawn_seed(judge.origin)
        """Whether its elements may stand beside those of another run."""
        self._head = spot_checks.Head.of(judge.origin)
        self._warm: Fingerprint | None = None
        self._last, self._next_look, self._learnt = judge.now, 0.0, set[str]()

    @functools.cached_property
    def _known(self) -> set[str]:
        names = known_files(self._judge.origin)
        return names | set(map(os.path.abspath, names))

    def make(
        self, part: SavedPart, done: list[Json], is_last: bool, advance: Callable[[int], Any]
    ) -> None:
        """Goes on after the records that are `done`."""
        stage = part.stage if recipes.remotes(part.stage) else recipes.rebuilt(part.stage, _noting)
        # A prefetch or workers change no element, but may add a level to marks.
        form = zlib.crc32(bytes(step.in_order + 2 * step.is_stream for step in stage.walk()))
        last = done[-1] if done and done[-1]["form"] == form else {"stop": 0, "next": None}
        place: Json = {"part": part.key, "form": form, "start": last["stop"], "from": last["next"]}
        head = spot_checks.Head(0) if self._head.count else self._head
        pending, left_out = arrow_files.Pending(self._verb), list[addresses.Address]()

        def on_left_out(place: Place) -> None:
            left_out.append(addresses.address(place, stage, is_step))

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
            for block in context.blocks(stage, place["from"]):
                is_late = time.monotonic() > pending.since + FILE_SECONDS
                if pending.rows and (is_late or pending.nbytes >= arrow_files.FILE_BYTES):
                    mark = addresses.bare(block.marks(0))
                    self._commit(place | {"next": mark}, pending, left_out, False)
                    place |= {"start": place["start"] + pending.rows, "from": mark}
                    pending = arrow_files.Pending(self._verb)
                if self.is_steady and not self._warm:  # A first call may load a table.
                    self._warm = self._judge.fingerprint()
                head.saw(block)
                pending.add(block.columns)
                advance(block.size)
            if head.count and part.stage is self._judge.origin:
                head.saw_end()
        self._commit(place | {"next": None}, pending, left_out, is_last)

    def _commit(self, place: Json, pending: Any, left_out: list[Any], is_end: bool) -> None:
        judge, clock = self._judge, time.thread_time()
        # A fingerprint may take long, so it gets a tenth of the time at most.
        if is_end or time.monotonic() >= self._next_look:
            self._last = judge.fingerprint()
            self._next_look = time.monotonic() + 10 * (time.thread_time() - clock - _CHEAP_SECONDS)
            self._learnt |= self._last.learnt(self._warm or self._last)
            self.is_steady &= self._learnt <= self._last.tallies.keys()
        some = [left_out.pop() for _ in range(len(left_out))]
        record: Json = place | {
            "stop": place["start"] + pending.rows,
            "files": [],
            "structure": None,
        }
        record |= {"run": self.name, "number": len(self.records)}
        with inputs.unwatched():
            if pending.rows:
                # A cache can ask its recipe for a structure that JSON cannot hold.
                with contextlib.suppress(*[TypeError] * (self._verb == "cache")):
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
                "left_out": some[:: len(some) // _MOST_LEFT_OUT + 1],
                "seconds": round(time.monotonic() - pending.since, 1),
            }
            judge.folder.write(name_of(record), checksums.sealed(record))
        self.records.append(record)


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
