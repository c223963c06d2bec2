"""Builds the parts of a saved set or a cache that its folder lacks, beside any other processes.

One process leads. It goes through the parts in order, and writes the manifest. The others help from
the far end, and then wait. Their work, and that of earlier runs, is used only while every run is
*steady*: its elements do not depend on what it made before. Otherwise the leader makes all alone.

A file is never written twice, and only the manifest makes files a set. So what was there is served
until the new manifest replaces the old, and is deleted after that.
"""

import contextlib
import errno
import functools
import inspect
import logging
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax

from jaxdata._adapters.base import LABELLING
from jaxdata._cache import arrow_files, checksums, inputs, parts, records, saved, spot_checks
from jaxdata._cache.fingerprint import Fingerprint, is_step
from jaxdata._cache.folder import Json, sealed
from jaxdata._cache.inputs import Inputs
from jaxdata._cache.parts import SavedPart
from jaxdata._cache.records import Judge, StaleError, filled, name_of
from jaxdata._elements import columns, trees
from jaxdata._elements.trees import Tree
from jaxdata._iterator import addresses, streams
from jaxdata._threads import progress
from jaxdata._verbs import recipes
from jaxdata._verbs.blocks import Inner, Place
from jaxdata._verbs.function import Function
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.map import Map
from jaxdata._verbs.stage import Stage

_LOG = logging.getLogger("jaxdata")
_PAUSES = (0.1, 0.1, 0.2, 0.2, 0.4, 0.5, 1.0)
_LEADER = "leader"
_OURS = re.compile(
    rf"parts/(\w{{24}}|{_LEADER})/(lock|\.?\w+(-\d+)?\.(arrow|json|claim)\b.*)"
    r"|\d+\.(values|ends|shapes|bounds)"
)
_MOST_LEFT_OUT = 10_000
_CHEAP_SECONDS = 0.02


def no_element(origin: Stage) -> ValueError:
    return ValueError(f"{origin.describe()} gives no element, so there is nothing to keep.")


class _InnerDraws(Exception):
    """An inner Dataset's draws depend on its position, so the recipe cannot be divided."""


def known_files(origin: Stage) -> set[str]:
    """Those that the fingerprint or a part's key looks at, so that nothing else has to."""
    shards = {shard.name for step in origin.lineage() for shard in step.by_file() or ()}
    return shards.union(*(source.files() for source in recipes.sources(origin, cached=True)))


class _Run:
    """One process's share of a build. It makes the elements of parts, and writes them."""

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
        self.first_inner: Stage | None = None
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
        head = spot_checks.Head(0) if self._head.count else self._head
        self._pending, self._left_out = arrow_files.Pending(self.verb), []

        def commit(mark: Any) -> Json:
            place = {"form": form, "start": last["stop"], "from": last["next"], "next": mark}
            return self._commit({"part": part.key, **place}, is_last and mark is None)

        def on_left_out(place: Place) -> None:
            self._left_out.append(addresses.address(place, stage, is_step))

        def on_inner(inner: Inner, _: Any) -> None:
            if (draws := recipes.randomness(inner.recipe)) and part.stage is not self._judge.origin:
                raise _InnerDraws
            self.is_steady &= all(each.given for each in draws)
            self.first_inner = self.first_inner or inner.recipe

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


class Builder:
    """One opening of a recipe's folder, for the `verb` save or cache.

    Args:
        unseen: The recipes of caches in memory above that were built with nothing watching.
        overlap: Gives what a split must know of the recipe, from it and its first inner dataset.
    """

    def __init__(self, judge: Judge, verb: str, unseen: list[Stage], overlap: Any = None) -> None:
        self._judge, self._folder, self._parts = judge, judge.folder, judge.parts
        self._run, self._overlap, self._waits = _Run(judge, verb, unseen), overlap, 0

    def open_or_build(self) -> saved.Saved:
        try:  # Nothing is written yet, so that a read-only folder opens.
            return self._open()
        except StaleError as stale:
            self._folder.adopt()
            if self._judge.manifest or self._judge.records:
                _LOG.warning("Building %s again where needed, since %s.", self._folder, stale)
        try:
            with progress.Bar(desc=f"Building {self._folder}", unit=" elements") as self._bar:
                return self._build()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.add_note(f"{self._folder} did not fit. Free space, or move it.")
            raise

    def _open(self) -> saved.Saved:
        served = self._judge.served()
        if self._run.name not in str(served.manifest.get("records")):  # Another was quicker.
            self._folder.delete(name for name in self._judge.sizes if self._run.name in name)
        return served

    def _build(self) -> saved.Saved:
        while True:
            with self._folder.claim(f"parts/{_LEADER}") as leads:
                if leads:
                    return self._lead()
            with contextlib.suppress(StaleError):
                return self._open()
            if not self._waits and self._is_steady():
                for part, done in self._plan()[1][:0:-1]:  # The leader is at the first.
                    self._try(part, done, is_last=False)
            self._wait()

    def _lead(self) -> saved.Saved:
        while True:
            with contextlib.suppress(StaleError):
                return self._open()
            if not self._run.records:
                self._make_room()
            kept, todo = self._plan()
            if not todo:
                return self._seal(kept)
            if not all(self._try(part, done, part is todo[-1][0]) for part, done in todo):
                self._wait()

    def _wait(self) -> None:
        time.sleep(_PAUSES[min(self._waits, len(_PAUSES) - 1)])
        self._waits += 1
        if self._waits == len(_PAUSES):
            _LOG.warning("Waiting for another process to build %s.", self._folder)

    def _make_room(self) -> None:
        """A stale cache stays if there is room, since this build may fail for want of its data."""
        if self._run.verb == "cache" and self._judge.manifest:
            faulty = (self._judge.records[n] for n, fault in self._judge.faults().items() if fault)
            stale = {file["name"]: file["bytes"] for record in faulty for file in record["files"]}
            if 2 * sum(stale.values()) > shutil.disk_usage(self._folder.path).free:
                self._folder.delete([saved.MANIFEST, *filter(_OURS.fullmatch, stale)])

    def _try(self, part: SavedPart, done: list[Json], is_last: bool) -> bool:
        """Makes the rest of a part, unless another process is at it, or has been since the plan."""
        with self._folder.claim(under := f"parts/{part.key}") as is_mine:
            new = self._folder.sizes(under).keys() - self._judge.sizes.keys()
            if not is_mine or any(map(records.is_record, new)):
                return False
            try:
                self._run.make(part, done, is_last, self._bar.update)
            except _InnerDraws:
                self._parts = [self._judge.whole]
                return False
            except Exception as error:
                if part.shard:
                    error.add_note(f"Raised in the part for {part.shard}, counted from its start.")
                raise
        return True

    def _sound(self) -> dict[str, Json]:
        """The records of other runs in which no fault shows."""
        faults, known = self._judge.faults(), self._judge.records.items()
        return {name: r for name, r in known if not faults[name] and r["run"] != self._run.name}

    def _is_steady(self) -> bool:
        others = self._judge.of_same_runs(self._sound().values())
        return self._run.is_steady and all(record["is_steady"] for record in others)

    def _plan(self) -> tuple[list[Json], list[tuple[SavedPart, list[Json]]]]:
        """The records to keep, and each unfinished part with those that it has."""
        is_steady, keys = self._is_steady(), {part.key for part in self._parts}
        own = list(filter(self._judge.has, self._run.records))
        others = self._usable(keys) if is_steady else []
        known = {(record["part"], record["start"]): record for record in (*others, *own)}
        kept, todo = [], []
        for part in self._parts:
            done: list[Json] = []
            start: int | None = 0
            while start is not None and (record := known.get((part.key, start))):
                done.append(record)
                start = None if record["next"] is None else record["stop"]
            kept += done
            todo += [] if start is None else [(part, done)]
        if not (is_steady or self._is_in_order(kept)):
            self._give_up()
        return kept, todo

    def _is_in_order(self, kept: list[Json]) -> bool:
        """Whether this run made just these, one after the other from the recipe's start."""
        keys = dict.fromkeys(part.key for part in self._parts)
        begun = [record["part"] for record in kept if not record["start"]]
        own = [record for record in self._run.records if record["part"] in keys]
        return kept == own and begun == list(keys)[: len(begun)]

    def _usable(self, keys: set[str]) -> list[Json]:
        """What other runs have made of these parts as this one would. The manifest's come last."""
        judge, found = self._judge, []
        sound = {name: record for name, record in self._sound().items() if record["part"] in keys}
        served = [sound.pop(name) for name in judge.manifest.get("records", ()) if name in sound]
        for group in (served, *records.by_run(sound.values()).values()):
            with contextlib.suppress(checksums.ChecksumError):
                if not filled(group) or self._agrees_with(group, group is served):
                    succeeds = judge.success(group)
                    stale = {record["part"] for record in group if succeeds and record["left_out"]}
                    found += [record for record in group if record["part"] not in stale]
        return found[::-1]

    def _agrees_with(self, group: list[Json], is_served: bool) -> bool:
        """Whether its first elements come out the same here, every time and in every field."""
        judge = self._judge

        def repeats_twice() -> bool:
            sample = judge.sample(group)
            for is_second in (False, True):
                fields, only_counts = judge.repeated(sample, group)
                if fields != sample.fields:
                    if (is_second or self._run.records) and judge.tallies(group):
                        self._give_up()
                    return False
            return only_counts

        if is_served:
            return judge.manifest["first"]["all"] and not judge.difference(group)
        return judge.once(group[0]["run"], repeats_twice)

    def _give_up(self) -> NoReturn:
        """A function that has seen some elements cannot start afresh, but the next run's can."""
        self._run.record_unsteadiness(_LEADER)
        raise RuntimeError(
            f"A function learns from the elements that it has seen, so {self._folder} cannot be "
            "built in parts. Run it again: one process then builds it from the start."
        )

    def _seal(self, kept: list[Json]) -> saved.Saved:
        judge, manifest = self._judge, self._manifest(kept)
        with contextlib.suppress(StaleError):  # In a store, its claim may have lapsed by now.
            return self._open()
        opened = judge.opened(manifest)
        self._folder.write(saved.MANIFEST, sealed(manifest))
        needed = {*map(name_of, judge.of_same_runs(kept)), *(f["name"] for f in manifest["files"])}
        spare = {*judge.sizes, *self._folder.entries()} - needed
        self._folder.delete(filter(_OURS.fullmatch, spare))
        return opened

    def _manifest(self, kept: list[Json]) -> Json:
        judge, origin = self._judge, self._judge.origin
        if not filled(kept):
            raise no_element(origin)
        sample, first = judge.sample(kept), filled(kept)[0]
        for record in filled(kept):
            if any(record[name] != first[name] for name in ("names", "structure")):
                both = [sample.stored, judge.sample([record]).stored]
                columns.by_field(both, self._run.verb)  # It raises, and shows the two.
        fields, only_counts = judge.repeated(sample, kept)
        repeats = only_counts and fields == sample.fields
        if not repeats and judge.tallies(kept) and not self._is_in_order(kept):
            self._give_up()
        sources = recipes.sources(origin, cached=True)
        overlap = self._overlap(origin, self._run.first_inner) if self._overlap else 0
        is_mixed = any(step.randomness and step.selects for step in origin.lineage())
        gone = Inputs.joined(record["inputs"] for record in self._run.records).gone()
        return {
            "version": saved.VERSION,
            "build": uuid.uuid4().hex,
            "length": sum(record["stop"] - record["start"] for record in kept),
            "structure": first["structure"],
            **{key: recipes.class_names(origin, key) for key in LABELLING},
            "in_class_order": any(each.in_class_order for each in sources) and not is_mixed,
            "overlap": str(overlap),  # It may be inf.
            "files": [file for record in kept for file in record["files"]],
            "records": list(map(name_of, kept)),
            "first": {"fields": sorted(fields), "all": repeats, "seeds": first["seeds"]},
            "gone": sorted({*gone, *judge.manifest.get("gone", ())}),
        }
