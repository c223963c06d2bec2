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
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdata._cache import checksums, inputs, parts, saved, spot_checks
from jaxdata._cache.fingerprint import Fingerprint
from jaxdata._cache.folder import Folder, Json, unsealed
from jaxdata._cache.inputs import Inputs
from jaxdata._cache.spot_checks import FirstRows
from jaxdata._iterator import specs
from jaxdata._threads.memo import Memo
from jaxdata._verbs import recipes
from jaxdata._verbs.map import Map
from jaxdata._verbs.stage import Stage

is_record = re.compile(r"parts/\w+/\w+-\d+\.json").fullmatch
_DAMAGED = "it is damaged"


class StaleError(Exception):
    """Says why a folder cannot be served."""


def name_of(record: Json, suffix: str = ".json") -> str:
    return f"parts/{record['part']}/{record['run']}-{record['number']}{suffix}"


def by_run(records: Iterable[Json]) -> dict[str, list[Json]]:
    runs = collections.defaultdict(list)
    for record in sorted(records, key=lambda record: record["number"]):
        runs[record["run"]].append(record)
    return runs


def filled(records: list[Json]) -> list[Json]:
    return [record for record in records if record["files"]]


class Judge:
    """Each check is made once, since it may run the user's functions."""

    def __init__(self, folder: Folder, origin: Stage, version: Any, watch: inputs.Watch) -> None:
        self.folder, self._version, self.watch = folder, version, watch
        # An earlier trace may hold other values than the fingerprint is about to see.
        self.origin = recipes.rebuilt(origin, _untraced)
        self._outline, self.parts, self.whole = parts.divide(self.origin)
        self._stages = {part.key: part.stage for part in (*self.parts, self.whole)}
        self._sources: dict[Any, Any] = {}
        self.now, self.once = self.fingerprint(), Memo().get
        self.manifest: Json = {}
        self.sizes: dict[str, int] = {}
        self.records: dict[str, Json] = {}

    def fingerprint(self, stage: Stage | None = None) -> Fingerprint:
        with inputs.unwatched():
            found = Fingerprint.of(stage or self._outline, self._sources)
        found.name("the version", repr(self._version))
        return found

    def served(self) -> saved.Saved:
        """Looks at the folder afresh. Raises StaleError if the recipe would make another set."""
        # The manifest is read first, since it is written last.
        self.manifest = saved.read_manifest(self.folder) or {}
        self.sizes = self.folder.sizes("parts")
        new = [name for name in self.sizes if is_record(name) and name not in self.records]
        found = self.records | dict(zip(new, map(unsealed, self.folder.read(new)), strict=True))
        self.records = {name: each for name, each in found.items() if each and name in self.sizes}
        try:
            if reason := self._fault():
                raise StaleError(reason)
            return self.opened(self.manifest)
        except checksums.ChecksumError:
            raise StaleError(_DAMAGED) from None

    def opened(self, manifest: Json) -> saved.Saved:
        def structure() -> Any:
            return jax.tree.structure(specs.of(self.origin, False))

        return saved.Saved(self.folder, manifest, "cache", structure)

    def _fault(self) -> str | None:
        """Cheap checks come first."""
        if not self.manifest:
            return "it is unfinished or damaged"
        if self.manifest["version"] == 1:
            return self.once(self.manifest["build"], self._fault_of_version_1)
        faults = self.faults()
        for name in self.manifest["records"]:
            if reason := faults.get(name, _DAMAGED):
                return reason
        records = [self.records[name] for name in self.manifest["records"]]
        keys = [record["part"] for record in records if not record["start"]]
        if keys not in ([part.key for part in self.parts], [self.whole.key]):
            return "this changed: the source"
        return self.difference(records) or self.success(records)

    def _fault_of_version_1(self) -> str | None:
        origin, built = self.origin, os.path.getmtime(self.folder.at(saved.MANIFEST))
        now = self.fingerprint(origin)
        if names := now.changes_from_version_1(self.manifest["fingerprint"], origin, built):
            return _changed(names)
        count = min(self.manifest["length"], spot_checks.Head.of(origin).most)
        sample = FirstRows(origin, None, count, self.opened(self.manifest).read(np.arange(count)))
        # It does not say which seeds were drawn.
        are_given = all(each.given for each in recipes.randomness(origin))
        with self._checking():
            return sample.difference(sample.fields, did_repeat=False) if are_given else None

    def faults(self) -> dict[str, str | None]:
        """By the name of each record, as far as can be told without making an element."""
        found, gone = {}, set(self.manifest.get("gone", ()))
        for run in by_run(self.records.values()).values():
            lasting = _changed(self.now.changes(run[-1]["fingerprint"]))
            for number, record in enumerate(run):
                name, read = name_of(record), Inputs(*record["inputs"])
                change = functools.partial(read.change, self.folder.path, gone)
                lasting = lasting or (_DAMAGED if number != record["number"] else None)
                lasting = lasting or _changed([*filter(None, [self.once(name, change)])])
                found[name] = lasting or (None if self.has(record) else _DAMAGED)
        return found

    def has(self, record: Json) -> bool:
        return all(
            self.sizes.get(file["name"]) == file["bytes"]
            and file["name"] + checksums.DAMAGED not in self.sizes
            for file in record["files"]
        )

    def of_same_runs(self, records: Iterable[Json]) -> list[Json]:
        runs = {record["run"] for record in records}
        return [record for record in self.records.values() if record["run"] in runs]

    def tallies(self, records: list[Json]) -> set[str]:
        """The integers and lists that the functions changed while these were made."""
        return {name for record in self.of_same_runs(records) for name in record["tallies"]}

    def sample(self, records: list[Json]) -> FirstRows:
        record = filled(records)[0]
        rows = min(record["stop"] - record["start"], record["first"])
        stored = self.opened({"version": saved.VERSION} | record).read(np.arange(rows))
        count = record["first"] if record["next"] is None else rows
        return FirstRows(self._stage(record), record["from"], count, stored)

    def _stage(self, record: Json) -> Stage:
        """That of its part, with the seeds that its run drew."""
        stage, seeds = self._stages[record["part"]], map(int, record["seeds"])
        drawn = dict(zip(recipes.randomness(stage), seeds, strict=True))
        return recipes.reseeded(stage, drawn.__getitem__)

    def difference(self, records: list[Json]) -> str | None:
        """For records of the manifest, which says what can be compared."""

        def check() -> str | None:
            sample, fields = self.sample(records), set(self.manifest["first"]["fields"])
            with self._checking():
                return sample.difference(fields, did_repeat=True)

        return self.once(self.manifest["build"], check)

    def repeated(self, sample: FirstRows, records: list[Json]) -> tuple[set[str], bool]:
        """The fields that come out the same again, and whether the tallies only count calls.

        A count of calls moves again then, and a table does not.
        """
        tallies = self.tallies(records)
        before = self.fingerprint() if tallies else None
        with self._checking():
            fields = sample.repeated_fields(sum(record["seconds"] for record in records))
        return fields, not before or tallies <= self.fingerprint().learnt(before)

    def success(self, records: list[Json]) -> str | None:
        if not (records := [record for record in records if record["left_out"]]):
            return None

        def check() -> bool:
            stages = zip(map(self._stage, records), records, strict=True)
            left_out = [(stage, at) for stage, record in stages for at in record["left_out"]]
            took = sum(record["seconds"] for record in self.records.values())
            with self._checking():
                return spot_checks.any_succeeds(left_out, took)

        found = self.once(frozenset(map(name_of, records)), check)
        return "an element that it left out now succeeds" if found else None

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        """A build may follow, and would not see what a function loads at its first call."""
        moves = any(record["fingerprint"]["after"] for record in self.records.values())
        before = self.fingerprint() if moves or not self.records else None
        with self.watch.active():
            yield
        if before:
            before.excuse(self.fingerprint())


def _untraced(stage: Stage) -> dict[str, Any]:
    return {"function": stage.function.untraced()} if isinstance(stage, Map) else {}


def _changed(names: list[str]) -> str | None:
    return f"this changed: {'; '.join(names[:3])}" if names else None
