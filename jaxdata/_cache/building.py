"""Builds the parts of a saved set or a cache that its folder lacks, beside any other processes.

A file is never written twice, and only the manifest makes files a set. So what was there is served
until the new manifest replaces the old, and is deleted after that.
"""

import contextlib
import errno
import functools
import inspect
import logging
import os
import random
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Generator, Sequence
from typing import Any

import jax

from jaxdata._cache import arrow_files, checksums, inputs, parts, records, saved, spot_checks
from jaxdata._cache.checksums import Json
from jaxdata._cache.fingerprint import Fingerprint, is_step
from jaxdata._cache.folder import Folder
from jaxdata._cache.inputs import Inputs
from jaxdata._cache.parts import SavedPart
from jaxdata._cache.records import StaleError, name_of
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

FILE_SECONDS = 60.0
"""The most work that a kill loses."""

_LOG = logging.getLogger("jaxdata")
_MOST_LEFT_OUT = 10_000
_CHEAP_SECONDS = 0.02
_OURS = re.compile(
    r"parts/\w{24}/(lock|\.?\w+(-\d+)?\.(arrow|json|claim)\b.*)|\d+\.(values|ends|shapes|bounds)"
)


class _InnerDraws(Exception):
    """An inner Dataset's draws depend on its position, so the recipe cannot be divided."""


def no_element(origin: Stage) -> ValueError:
    return ValueError(f"{origin.describe()} gives no element, so there is nothing to keep.")


def known_files(origin: Stage) -> set[str]:
    """Those that the fingerprint looks at, so that nothing else has to."""
    return {name for source in recipes.sources(origin, cached=True) for name in source.files()}


class Builder:
    """One opening of a recipe's folder.

    Args:
        verb: `save` or `cache`.
        unseen: The recipes of caches in memory above it that were built with nothing watching.
    """

    def __init__(
        self,
        origin: Stage,
        folder: Folder,
        verb: str,
        version: Any,
        watch: inputs.Watch,
        unseen: Sequence[Stage],
    ) -> None:
        # An earlier trace may hold other values than the fingerprint is about to see.
        self._origin = origin = recipes.rebuilt(origin, _untraced)
        self._folder, self._name, self._watch, self._unseen = folder, verb, watch, [*unseen]
        self._stands_alone, self._division = verb == "save", parts.divide(origin)
        self._parts = self._division.parts
        self.shard_keys = {part.key for part in self._parts if part.shard}
        self._judge = records.Judge(folder, origin, self._division.outline, version, watch)
        self._run, self._own = uuid.uuid4().hex[:16], list[Json]()
        self._is_in_order = True
        """Whether this run has made everything up to where it is."""
        # A generator may not give the same again, and a look at it may use it up.
        roots = (step.stream for step in origin.lineage() if isinstance(step, Generate))
        self._is_steady = not parts.has_drawn_seed(origin) and all(
            stream.identity() is not None for stream in roots
        )
        """Whether its elements may stand beside those of another run."""
        self._head = spot_checks.Head.of(origin)
        self._warm: Fingerprint | None = None
        self._last, self._next_look = self._judge.now, 0.0

    @property
    def keys(self) -> list[str]:
        return [part.key for part in self._parts]

    @functools.cached_property
    def _known(self) -> set[str]:
        shards = (part.shard for part in self._division.parts if part.shard)
        return known_files(self._origin) | {shard.name for shard in shards}

    def open_or_build(self) -> tuple[saved.Saved, Inputs]:
        try:  # Nothing is written yet, so that a read-only folder opens.
            return self._open()
        except StaleError as stale:
            self._folder.adopt()
            if self._judge.records or saved.MANIFEST in self._folder.entries():
                _LOG.warning("Building %s again where needed, since %s.", self._folder, stale)
        try:
            with progress.Bar(desc=f"Building {self._folder}", unit=" elements") as self._bar:
                self._make_room()
                with contextlib.suppress(_InnerDraws):
                    return self._build()
                self._parts, self._is_in_order = [self._division.whole], True
                return self._build()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.add_note(f"{self._folder} did not fit. Free space, or move it.")
            raise

    def _open(self) -> tuple[saved.Saved, Inputs]:
        self._judge.look()
        return self._judge.served([self._division.parts, [self._division.whole]])

    def _make_room(self) -> None:
        """A stale cache stays if there is room, since this build may fail for want of its data."""
        if self._stands_alone or not self._judge.manifest:
            return
        sizes, faults = self._judge.sizes, self._judge.faults()
        sound = {name.removesuffix(".json") for name, fault in faults.items() if not fault}
        stale = [n for n in sizes if _OURS.fullmatch(n) and n.partition(".")[0] not in sound]
        if 2 * sum(map(sizes.__getitem__, stale)) > shutil.disk_usage(self._folder.path).free:
            self._folder.delete([saved.MANIFEST, *stale])

    def _build(self) -> tuple[saved.Saved, Inputs]:
        waited = 0.0
        while True:
            chains, count = self._chains(), len(self._own)
            todo = [part for part in self._parts if not records.ends(chains[part.key])]
            if not todo and (done := self._seal()):
                return done
            for part in {part.key: part for part in todo}.values():
                under = f"parts/{part.key}"
                with self._folder.claim(under) as is_mine:
                    names = self._folder.sizes(under).keys() - self._judge.sizes.keys()
                    if is_mine and not any(name.endswith(".json") for name in names):
                        self._make(part, chains[part.key])
                        # Those who wait for the last part then find the whole set.
                        if part.key == todo[-1].key and (done := self._seal()):
                            return done
                    elif self._is_alone:
                        break
            if count == len(self._own):
                if (
                    waited
                    < 2
                    <= (waited := waited + (pause := random.uniform(0.1, 0.3 + waited / 20)))
                ):
                    _LOG.warning("Waiting for another process to build %s.", self._folder)
                time.sleep(min(pause, 2))
            with contextlib.suppress(StaleError):
                return self._open()

    def _chains(self) -> dict[str, list[Json]]:
        """For each part, the records to keep. A run that is not steady does all by itself."""
        judge, others = self._judge, []
        found = list(judge.usable(self._parts, self._run))
        all_steady = self._is_steady and all(is_steady for _, is_steady in found)
        self._is_alone = self._is_in_order and not all_steady
        for some, _ in () if self._is_alone else found:
            manifest: Any = judge.manifest
            with contextlib.suppress(checksums.ChecksumError):
                if name_of(some[0]) in (manifest or {}).get("records", ()):
                    holds = manifest["first"]["repeats"] and not judge.difference(some, self._parts)
                else:
                    holds = judge.repeats(some, self._parts)
                if holds:
                    succeeds = judge.success(some, self._parts)
                    stale = {record["part"] for record in some if succeeds and record["left_out"]}
                    others += [record for record in some if record["part"] not in stale]
                elif not all_steady:
                    raise self._entangled()
        own = [record for record in self._own if judge.has(record) and record["part"] in self.keys]
        if own and not (self._is_in_order or self._is_steady or judge.repeats(own, self._parts)):
            raise self._entangled()
        known = {(record["part"], record["start"]): record for record in [*others[::-1], *own]}
        return {key: records.chain(key, known) for key in self.keys}

    def _entangled(self) -> RuntimeError:
        return RuntimeError(
            f"A function above {self._name} learns from the elements that it has seen, so its "
            "parts cannot be built apart. Run it again, which builds them all in one process."
        )

    def _make(self, part: SavedPart, done: list[Json]) -> None:
        """Goes on after the records that are `done`."""
        mine = {record["part"] for record in self._own if record["is_last"]}
        before = self.keys[max(self.keys.index(part.key) - 1, 0)]
        self._is_in_order &= not done and (before == part.key or before in mine)
        stage = part.stage if recipes.remotes(part.stage) else recipes.rebuilt(part.stage, _noting)
        # A prefetch or workers change no element, but may add a level to marks.
        form = zlib.crc32(repr([step.in_order for step in stage.walk()]).encode())
        done = done if done and done[-1]["form"] == form else []
        position, mark = (done[-1]["stop"], done[-1]["next"]) if done else (0, None)
        place = {"part": part.key, "form": form, "start": position, "from": mark}
        head = spot_checks.Head(0) if self._head.count else self._head
        pending, start, left_out = arrow_files.Pending(self._name), time.monotonic(), list[Any]()

        def on_left_out(place: Place) -> None:
            left_out.append(addresses.address(place, stage, is_step))

        def on_inner(inner: Inner, _: Any) -> None:
            if draws := recipes.randomness(inner.recipe):
                if len(self._parts) > 1:
                    raise _InnerDraws
                self._is_steady &= all(each.given for each in draws)

        hooks = {"one_by_one": head, "on_left_out": on_left_out, "on_inner": on_inner}
        with self._watch.active(), streams.context(**hooks) as context, _naming(part):
            for step in () if self._own else stage.lineage():
                inputs.note_paths(_mentioned(step))
            while self._unseen:
                with contextlib.suppress(Exception):  # Some generators can be read only once.
                    for _ in context.blocks(self._unseen.pop(), None):
                        pass
            for block in context.blocks(stage, mark):
                is_late = time.monotonic() > start + FILE_SECONDS
                if pending.rows and (is_late or pending.nbytes >= arrow_files.FILE_BYTES):
                    mark = addresses.bare(block.marks(0))
                    place = self._commit(place | {"next": mark}, pending, left_out, start)
                    pending, start = arrow_files.Pending(self._name), time.monotonic()
                if self._is_steady and not self._warm:  # A function may fill in a table at first.
                    self._warm = self._judge.fingerprint()
                head.saw(block)
                pending.add(block.columns)
                if self._stands_alone and pending.rows == block.size:
                    saved.to_json(pending.element)
                self._bar.update(block.size)
            if head.count and len(self._parts) == 1:
                head.saw_end()
        self._commit(place | {"next": None}, pending, left_out, start)

    def _commit(self, place: Json, pending: Any, left_out: list[Any], start: float) -> Json:
        """Writes a file and its record, and returns the place of the next."""
        is_last, clock = place["next"] is None, time.thread_time()
        # A fingerprint may take long, so it gets a tenth of the time at most.
        if time.monotonic() >= self._next_look or (is_last and place["part"] == self.keys[-1]):
            self._last = self._judge.fingerprint()
            self._next_look = time.monotonic() + 10 * (time.thread_time() - clock - _CHEAP_SECONDS)
            self._is_steady &= not (self._warm and self._last.has_learnt(self._warm))
            self._is_alone |= self._is_in_order and not self._is_steady
        some = [left_out.pop(0) for _ in range(len(left_out))]
        record = place | {"run": self._run, "number": len(self._own), "is_last": is_last}
        record |= {"stop": place["start"] + pending.rows, "files": [], "structure": None}
        with inputs.unwatched():
            if pending.rows:
                with contextlib.suppress(TypeError):
                    record["structure"] = saved.to_json(pending.element)
                record["names"] = [*trees.field_names(jax.tree.structure(pending.element))]
                data, entry = pending.encode()
                record["files"] = [{"name": name_of(record, ".arrow"), **entry}]
                self._folder.write(name_of(record, ".arrow"), data)
            record |= {
                "fingerprint": self._judge.now.record(self._last),
                "is_steady": self._is_steady,
                "inputs": self._watch.news(self._known, self._folder.path),
                "first": self._head.count,
                "seeds": [str(each.seed) for each in recipes.randomness(self._origin)],
                "left_out": some[:: len(some) // _MOST_LEFT_OUT + 1],
                "seconds": round(time.monotonic() - start, 1),
            }
            self._folder.write(name_of(record), checksums.sealed(record))
        self._own.append(record)
        return place | {"start": record["stop"], "from": place["next"]}

    def _seal(self) -> tuple[saved.Saved, Inputs] | None:
        """Writes the manifest, if all parts are there and nobody else is writing one."""
        with self._folder.claim("parts") as is_mine:
            with contextlib.suppress(StaleError):
                return self._open()
            chains = self._chains()
            if not (is_mine and all(map(records.ends, chains.values()))):
                return None
            kept = [record for key in self.keys for record in chains[key]]
            manifest = self._manifest(kept)
            opened = self._judge.opened(manifest)
            self._folder.write(saved.MANIFEST, checksums.sealed(manifest))
            runs, names = {record["run"] for record in kept}, {f["name"] for f in manifest["files"]}
            all_of_runs = {n: r for n, r in self._judge.records.items() if r["run"] in runs}
            spare = {*self._judge.sizes, *self._folder.entries()} - names - all_of_runs.keys()
            self._folder.delete([name for name in spare if _OURS.fullmatch(name)])
            return opened, Inputs.joined(record["inputs"] for record in all_of_runs.values())

    def _manifest(self, kept: list[Json]) -> Json:
        judge, filled = self._judge, [record for record in kept if record["files"]]
        if not (sample := judge.sample(kept, self._parts)):
            raise no_element(self._origin)
        for record in filled:
            if any(record[name] != filled[0][name] for name in ("names", "structure")):
                both = [judge.sample([each], self._parts).stored for each in (filled[0], record)]  # type: ignore[union-attr]
                columns.by_field(both, self._name)
        fields, seeds = sample.fields, filled[0]["seeds"]
        if all(record["run"] == self._run for record in filled):  # Others have been tried.
            took = sum(record["seconds"] for record in kept)
            fields = judge.run(spot_checks.repeated_fields, sample, took)
        sources = recipes.sources(self._origin, cached=True)
        is_mixed = any(s.randomness and s.selects for s in self._origin.lineage())
        gone = Inputs.joined(record["inputs"] for record in self._own).gone()
        return {
            "version": saved.VERSION,
            "build": uuid.uuid4().hex,
            "length": sum(record["stop"] - record["start"] for record in kept),
            "structure": filled[0]["structure"],
            "class_names": recipes.class_names(self._origin),
            "in_class_order": not is_mixed and any(s.in_class_order for s in sources),
            "files": [file for record in kept for file in record["files"]],
            "records": list(map(name_of, kept)),
            "first": {"fields": fields, "repeats": fields == sample.fields, "seeds": seeds},
            "gone": sorted({*gone, *(judge.manifest or {}).get("gone", ())}),
        }


@contextlib.contextmanager
def _naming(part: SavedPart) -> Generator[None, None, None]:
    try:
        yield
    except Exception as error:
        if part.shard:
            error.add_note(f"Raised in the part for {part.shard.name}, where positions start at 0.")
        raise


def _untraced(stage: Stage) -> dict[str, Any]:
    return {"function": stage.function.untraced()} if isinstance(stage, Map) else {}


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
