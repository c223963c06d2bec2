"""Judges what a folder holds: which of its files the recipe would still make the same.

Each Arrow file has a *record* beside it, written after it: its place in its part, and what it
was made from. One process's records are a *run*, and are numbered. Each lists what the run has read
since the last, and so holds only if all before it do.
"""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._cache import checksums, inputs, saved, spot_checks
from jaxdata._cache.checksums import Json
from jaxdata._cache.fingerprint import Fingerprint
from jaxdata._cache.folder import Folder
from jaxdata._cache.inputs import Inputs
from jaxdata._cache.parts import SavedPart
from jaxdata._iterator import specs
from jaxdata._verbs.stage import Stage

Served = tuple[saved.Saved, Inputs]
"""A set, and what it was made from."""

is_record = re.compile(r"parts/\w+/\w+-\d+\.json").fullmatch


class StaleError(Exception):
    """Says why a folder cannot be served."""


def name_of(record: Json, suffix: str = ".json") -> str:
    return f"parts/{record['part']}/{record['run']}-{record['number']}{suffix}"


def by_run(records: Iterable[Json]) -> dict[str, list[Json]]:
    runs = collections.defaultdict(list)
    for record in sorted(records, key=lambda record: record["number"]):
        runs[record["run"]].append(record)
    return runs


def chain(key: str, records: dict[tuple[str, int], Json]) -> list[Json]:
    """The records of a part from its start on, for as long as each has a next one."""
    found: list[Json] = []
    while not ends(found) and (record := records.get((key, found[-1]["stop"] if found else 0))):
        found.append(record)
    return found


def ends(records: list[Json]) -> bool:
    return bool(records) and records[-1]["next"] is None


class Judge:
    """Each check is made once, since it may run the user's functions."""

    def __init__(
        self, folder: Folder, origin: Stage, outline: Stage, version: Any, watch: inputs.Watch
    ) -> None:
        self.folder, self.origin, self._outline = folder, origin, outline
        self._version, self.watch = version, watch
        self._sources: dict[BuiltinSource, Any] = {}
        self.now = self.fingerprint()
        self.sizes: dict[str, int] = {}
        self.records: dict[str, Json] = {}
        self.manifest: Json | None = None
        self._verdicts: dict[Any, Any] = {}
        self.saw_table = False
        """Whether a list or an integer has turned out to do more than count a function's calls."""

    def fingerprint(self, stage: Stage | None = None) -> Fingerprint:
        with inputs.unwatched():
            found = Fingerprint.of(stage or self._outline, self._sources)
        found.name("the version", repr(self._version))
        return found

    def look(self) -> None:
        """The manifest is read first, since it is written last."""
        self.manifest, self.sizes = saved.read_manifest(self.folder), self.folder.sizes("parts")
        self.records = {name: r for name, r in self.records.items() if name in self.sizes}
        new = [n for n in self.sizes if is_record(n) and n not in self.records]
        for name, record in zip(new, map(checksums.unsealed, self.folder.read(new)), strict=True):
            if record:
                self.records[name] = record

    def opened(self, manifest: Json) -> saved.Saved:
        return saved.Saved(
            self.folder,
            manifest,
            "cache",
            lambda: jax.tree.structure(specs.of(self.origin, False)),
        )

    def served(self, divisions: Sequence[list[SavedPart]]) -> Served:
        """Raises StaleError if the recipe would make another set. Cheap checks come first."""
        if not (manifest := self.manifest):
            raise StaleError("it is unfinished or damaged")
        try:
            if manifest["version"] == 1:
                reason = self._once(manifest["build"], self._fault_of_version_1, manifest)
            else:
                reason = self._fault(manifest, divisions)
            if reason:
                raise StaleError(reason)
            needed = self.of_same_runs(map(self.records.__getitem__, manifest.get("records", ())))
            return self.opened(manifest), Inputs.joined(record["inputs"] for record in needed)
        except checksums.ChecksumError:
            raise StaleError("it is damaged") from None

    def of_same_runs(self, records: Iterable[Json]) -> list[Json]:
        runs = by_run(records)
        return [record for record in self.records.values() if record["run"] in runs]

    def _fault(self, manifest: Json, divisions: Sequence[list[SavedPart]]) -> str | None:
        faults = self.faults()
        for name in manifest["records"]:
            if reason := faults.get(name, "it is damaged"):
                return reason
        records = [self.records[name] for name in manifest["records"]]
        keys = [record["part"] for record in records if not record["start"]]
        for parts in divisions:
            if keys == [part.key for part in parts]:
                return self._difference(records, parts) or self.success(records, parts)
        return "this changed: the source"

    def _fault_of_version_1(self, manifest: Json) -> str | None:
        built = os.path.getmtime(self.folder.at(saved.MANIFEST))
        now = self.fingerprint(self.origin)
        if names := now.changes_from_version_1(manifest["fingerprint"], self.origin, built):
            return f"this changed: {'; '.join(names[:3])}"
        count = min(manifest["length"], spot_checks.Head.of(self.origin).most)
        stored = self.opened(manifest).read(np.arange(count))
        sample = spot_checks.FirstRows(self.origin, None, count, stored)
        return self.run(spot_checks.difference, sample, None)

    def faults(self) -> dict[str, str | None]:
        """By the name of each record, as far as can be told without making an element."""
        found, gone = {}, set((self.manifest or {}).get("gone", ()))
        for run in by_run(self.records.values()).values():
            names = self.now.changes(run[-1]["fingerprint"])
            lasting = f"this changed: {'; '.join(names[:3])}" if names else None
            for number, record in enumerate(run):
                if not lasting and number != record["number"]:
                    lasting = "it is damaged"
                elif not lasting:
                    change = functools.partial(Inputs(*record["inputs"]).change, self.folder.path)
                    name = self._once(name_of(record), change, gone)
                    lasting = name and f"this changed: {name}"
                found[name_of(record)] = lasting or (None if self.has(record) else "it is damaged")
        return found

    def has(self, record: Json) -> bool:
        return all(
            self.sizes.get(file["name"]) == file["bytes"]
            and file["name"] + checksums.DAMAGED not in self.sizes
            for file in record["files"]
        )

    def sample(self, record: Json, parts: list[SavedPart]) -> spot_checks.FirstRows:
        stage = next(part.stage for part in parts if part.key == record["part"])
        rows = min(record["stop"] - record["start"], record["first"])
        stored = self.opened({"version": saved.VERSION} | record).read(np.arange(rows))
        count = record["first"] if ends([record]) else rows
        return spot_checks.FirstRows(stage, record["from"], count, stored)

    def _difference(self, records: list[Json], parts: list[SavedPart]) -> str | None:
        """For records of the manifest, which says what can be compared."""
        manifest: Any = self.manifest
        first = next(record for record in records if record["files"])
        return self._once(
            manifest["build"],
            lambda: self.run(spot_checks.difference, self.sample(first, parts), manifest["first"]),
        )

    def repeated(self, sample: spot_checks.FirstRows, records: list[Json]) -> list[str]:
        """The fields that come out the same again. A count of calls moves then, and a table not."""
        took, tallies = sum(record["seconds"] for record in records), self._tallies(records)
        before = self.fingerprint() if tallies else None
        fields = self.run(spot_checks.repeated_fields, sample, took)
        self.saw_table |= bool(before and tallies - self.fingerprint().learnt(before))
        return fields

    def _tallies(self, records: list[Json]) -> set[str]:
        return {name for record in self.of_same_runs(records) for name in record["tallies"]}

    def holds(self, group: list[Json], parts: list[SavedPart], has_begun: bool) -> bool:
        """Whether its first elements come out the same here, every time and in every field."""
        filled, manifest = [record for record in group if record["files"]], self.manifest or {}

        def repeats() -> bool:
            sample = self.sample(filled[0], parts)
            once = self.repeated(sample, group) == sample.fields
            twice = once and self.repeated(sample, group) == sample.fields
            if not twice and (once or has_begun) and self._tallies(group):
                self.give_up()
            return twice

        with contextlib.suppress(checksums.ChecksumError):
            if filled and name_of(filled[0]) in manifest.get("records", ()):
                return manifest["first"]["all"] and not self._difference(filled, parts)
            return not filled or self._once(filled[0]["run"], repeats)
        return False

    def give_up(self) -> NoReturn:
        """A function that has seen some elements cannot start afresh, but the next run's can."""
        self.folder.delete([*self.records.keys() - set((self.manifest or {}).get("records", ()))])
        raise RuntimeError(
            f"A function learns from the elements that it has seen, so {self.folder} cannot be "
            "built in parts. Run it again in one process, which then builds it from the start."
        )

    def success(self, records: list[Json], parts: list[SavedPart]) -> str | None:
        if not (records := [record for record in records if record["left_out"]]):
            return None

        def check() -> bool:
            stages = {part.key: part.stage for part in parts}
            seeded = (spot_checks.seeded(stages[r["part"]], r["seeds"]) for r in records)
            left_out = [(s, a) for s, r in zip(seeded, records, strict=True) for a in r["left_out"]]
            took = sum(record["seconds"] for record in self.records.values())
            return self.run(spot_checks.any_succeeds, left_out, took)

        found = self._once(frozenset(map(name_of, records)), check)
        return "an element that it left out now succeeds" if found else None

    def run(self, check: Callable[..., Any], *arguments: Any) -> Any:
        """A build may follow, and would not see what a function loads at its first call."""
        moves = any(record["fingerprint"]["after"] for record in self.records.values())
        before = self.fingerprint() if moves or not self.records else None
        with self.watch.active():
            result = check(*arguments)
        if before:
            before.excuse(self.fingerprint())
        return result

    def _once(self, key: Any, check: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self._verdicts:
            self._verdicts[key] = check(*arguments)
        return self._verdicts[key]

    def usable(self, parts: list[SavedPart], own: str) -> tuple[list[list[Json]], bool]:
        """What other runs have made of these parts, and whether all those runs are steady.

        The manifest's records are one group, and the rest of each run is another.
        """
        faults, keys = self.faults(), {part.key for part in parts}
        sound = {n: r for n, r in self.records.items() if r["part"] in keys and not faults[n]}
        sound = {name: record for name, record in sound.items() if record["run"] != own}
        are_steady = all(record["is_steady"] for record in self.of_same_runs(sound.values()))
        named = (self.manifest or {}).get("records", ())
        sealed = [sound.pop(name) for name in named if name in sound]
        return [*filter(None, [sealed]), *by_run(sound.values()).values()], are_steady
