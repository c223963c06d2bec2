"""Builds the parts of a saved set or a cache that its folder lacks, beside any other processes.

A file is never written twice, and only the manifest makes files a set. So what was there is served
until the new manifest replaces the old, and is deleted after that.
"""

import contextlib
import errno
import logging
import re
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from jaxdata._cache import checksums, inputs, parts, records, saved
from jaxdata._cache.checksums import Json
from jaxdata._cache.folder import Folder
from jaxdata._cache.parts import SavedPart
from jaxdata._cache.records import Served, StaleError, name_of
from jaxdata._cache.run import BuildRun, InnerDraws
from jaxdata._elements import columns
from jaxdata._threads import progress
from jaxdata._verbs import recipes
from jaxdata._verbs.map import Map
from jaxdata._verbs.stage import Stage

_LOG = logging.getLogger("jaxdata")
_PAUSES = (0.1, 0.1, 0.2, 0.2, 0.4, 0.5, 1.0)
_OURS = re.compile(
    r"parts/\w{24}/(lock|\.?\w+(-\d+)?\.(arrow|json|claim)\b.*)|parts/\w{32}\.claim"
    r"|\d+\.(values|ends|shapes|bounds)"
)


def no_element(origin: Stage) -> ValueError:
    return ValueError(f"{origin.describe()} gives no element, so there is nothing to keep.")


class Builder:
    """One opening of a recipe's folder, for the `verb` save or cache."""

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
        origin = recipes.rebuilt(origin, _untraced)
        self._folder, self._verb, self.division = folder, verb, parts.divide(origin)
        self._judge = records.Judge(folder, origin, self.division.outline, version, watch)
        self._run, self._parts = BuildRun(self._judge, verb, unseen), self.division.parts
        self._in_order: int | None = 0
        """How many parts this run has made, while those are all up to where it is."""
        self._all_steady = True

    def open_or_build(self) -> Served:
        try:  # Nothing is written yet, so that a read-only folder opens.
            return self._open()
        except StaleError as stale:
            self._folder.adopt()
            if self._judge.manifest or self._judge.records:
                _LOG.warning("Building %s again where needed, since %s.", self._folder, stale)
        try:
            with progress.Bar(desc=f"Building {self._folder}", unit=" elements") as bar:
                self._make_room()
                with contextlib.suppress(InnerDraws):
                    return self._build(bar.update)
                self._parts, self._in_order = [self.division.whole], 0
                return self._build(bar.update)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.add_note(f"{self._folder} did not fit. Free space, or move it.")
            raise

    def _open(self) -> Served:
        self._judge.look()
        served = self._judge.served([self.division.parts, [self.division.whole]])
        if self._run.name not in str(served[0].manifest.get("records")):  # Another was quicker.
            self._folder.delete([name for name in self._judge.sizes if self._run.name in name])
        return served

    def _make_room(self) -> None:
        """A stale cache stays if there is room, since this build may fail for want of its data."""
        if self._verb == "cache" and self._judge.manifest:
            faulty = (self._judge.records[n] for n, fault in self._judge.faults().items() if fault)
            stale = {file["name"]: file["bytes"] for record in faulty for file in record["files"]}
            if 2 * sum(stale.values()) > shutil.disk_usage(self._folder.path).free:
                self._folder.delete([saved.MANIFEST, *filter(_OURS.fullmatch, stale)])

    def _build(self, advance: Callable[[int], Any]) -> Served:
        waits = 0
        while True:
            with contextlib.suppress(StaleError):
                return self._open()
            chains, count = self._chains(), len(self._run.records)
            todo = [part for part in self._parts if not records.ends(chains[part.key])]
            if not todo and (served := self._seal()):
                return served
            for part in todo:
                with self._folder.claim(under := f"parts/{part.key}") as is_mine:
                    names = self._folder.sizes(under).keys() if is_mine else set()
                    if is_mine and not any(
                        map(records.is_record, names - self._judge.sizes.keys())
                    ):
                        self._make(part, chains[part.key], advance)
                        # Those who wait for the last part then find the whole set.
                        if part is todo[-1] and (served := self._seal()):
                            return served
                    elif self._is_alone():
                        break
            if count == len(self._run.records):
                time.sleep(_PAUSES[min(waits, len(_PAUSES) - 1)])
                if (waits := waits + 1) == len(_PAUSES):
                    _LOG.warning("Waiting for another process to build %s.", self._folder)

    def _make(self, part: SavedPart, done: list[Json], advance: Callable[[int], Any]) -> None:
        if (count := self._in_order) is not None:
            is_next = self._parts[count : count + 1] == [part] and not done
            self._in_order = count + 1 if is_next else None
        try:
            self._run.make(part, done, part is self._parts[-1], advance)
        except Exception as error:
            if part.shard:
                error.add_note(f"Raised in the part for {part.shard}, whose positions start at 0.")
            raise

    def _is_alone(self) -> bool:
        """Whether it must make all by itself. It can only if it has not skipped any."""
        return self._in_order is not None and not self._is_steady()

    def _is_steady(self) -> bool:
        return self._run.is_steady and self._all_steady and not self._judge.saw_table

    def _chains(self) -> dict[str, list[Json]]:
        """For each part, the records to keep."""
        judge, run, wanted = self._judge, self._run, self._parts
        groups, self._all_steady = judge.usable(wanted, run.name)
        others, holds = [], []
        for group in () if self._is_alone() else groups:
            holds.append(judge.holds(group, wanted, bool(run.records)))
            if holds[-1]:
                succeeds = judge.success(group, wanted)
                stale = {record["part"] for record in group if succeeds and record["left_out"]}
                others += [record for record in group if record["part"] not in stale]
        keys = dict.fromkeys(part.key for part in wanted)
        own = [record for record in run.records if record["part"] in keys and judge.has(record)]
        if self._is_alone():
            others = []
        elif not self._is_steady():
            holds.append(run.is_steady or not own or judge.holds(own, wanted, True))
            if not all(holds):
                judge.give_up()
        known = {(record["part"], record["start"]): record for record in [*others[::-1], *own]}
        return {key: records.chain(key, known) for key in keys}

    def _seal(self) -> Served | None:
        """Writes the manifest, if all parts are there and nobody else is writing one."""
        with self._folder.claim("parts") as is_mine:
            with contextlib.suppress(StaleError):
                return self._open()
            chains = self._chains()
            if not (is_mine and all(map(records.ends, chains.values()))):
                return None
            kept = [record for part in self._parts for record in chains[part.key]]
            manifest = self._manifest(kept)
            opened = self._judge.opened(manifest)
            self._folder.write(saved.MANIFEST, checksums.sealed(manifest))
            needed = self._judge.of_same_runs(kept)
            spare = {*self._judge.sizes, *self._folder.entries()} - set(map(name_of, needed))
            spare -= {file["name"] for file in manifest["files"]}
            self._folder.delete(list(filter(_OURS.fullmatch, spare)))
            return opened, inputs.Inputs.joined(record["inputs"] for record in needed)

    def _manifest(self, kept: list[Json]) -> Json:
        judge, filled = self._judge, [record for record in kept if record["files"]]
        if not filled:
            raise no_element(judge.origin)
        sample = judge.sample(filled[0], self._parts)
        for record in filled:
            if any(record[name] != filled[0][name] for name in ("names", "structure")):
                both = [sample.stored, judge.sample(record, self._parts).stored]
                columns.by_field(both, self._verb)  # It raises, and shows the two.
        fields = judge.repeated(sample, kept)
        repeats = fields == sample.fields and not judge.saw_table
        learns = not self._run.is_steady or (not repeats and any(r["tallies"] for r in kept))
        if learns and self._in_order is None and {r["run"] for r in kept} == {self._run.name}:
            judge.give_up()  # It took the parts out of order, and no other run shows that it may.
        is_mixed = any(step.randomness and step.selects for step in judge.origin.lineage())
        in_order = any(each.in_class_order for each in recipes.sources(judge.origin, cached=True))
        gone = inputs.Inputs.joined(record["inputs"] for record in self._run.records).gone()
        return {
            "version": saved.VERSION,
            "build": uuid.uuid4().hex,
            "length": sum(record["stop"] - record["start"] for record in kept),
            "structure": filled[0]["structure"],
            "class_names": recipes.class_names(judge.origin),
            "in_class_order": in_order and not is_mixed,
            "files": [file for record in kept for file in record["files"]],
            "records": list(map(name_of, kept)),
            "first": {"fields": fields, "all": repeats, "seeds": filled[0]["seeds"]},
            "gone": sorted({*gone, *(judge.manifest or {}).get("gone", ())}),
        }


def _untraced(stage: Stage) -> dict[str, Any]:
    return {"function": stage.function.untraced()} if isinstance(stage, Map) else {}
