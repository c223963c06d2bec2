"""Many files of records as one source, or as one stream if they are compressed."""

import contextlib
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxdata
from jaxdata._adapters import damage
from jaxdata._adapters.base import BuiltinSource, top_field
from jaxdata._adapters.stream import Piece, Stream
from jaxdata._dataset import Dataset
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import record_format
from jaxdata._sources.base import FileSource, dataset
from jaxdata._sources.formats import indexing
from jaxdata._sources.formats.file_stream import RecordStream
from jaxdata._sources.formats.record_file import RecordFile
from jaxdata._sources.formats.shards import Shards
from jaxdata._sources.record_format import RecordFormat
from jaxdata._storage import faults, file_sets, paths
from jaxdata._storage.content import Spool
from jaxdata._storage.files import size_of, stamp
from jaxdata._threads.memo import Memo
from jaxdata._verbs import checks
from jaxdata._verbs.generate import Generate

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_NAMES_AT_ONCE = 1 << 14
_SPOOLS = 8  # Each unpacks one file at a time.


def read(
    form: RecordFormat, pattern: paths.Paths, skip_bad: bool, storage_options: paths.Options
) -> Dataset:
    """Called by a public reader. What it learns of the files is remembered for later runs."""
    skip_bad, spools = checks.flag(skip_bad, "skip_bad"), [Spool() for _ in range(_SPOOLS)]
    names = _find(paths.items(pattern, storage_options), form.usual)
    files = [form.file(name, skip_bad, spools[n % _SPOOLS]) for n, name in enumerate(names)]
    topic = jaxdata.__version__, form.reader, form.options, form.sample_size, form.survey_bytes
    learns_all = skip_bad and form.is_strict
    key = None if learns_all else indexing.set_key((topic, skip_bad), files)
    if known := indexing.recall(key):
        streamed, more, form.is_sample, form.learned = known
    else:
        for file in files:
            file.wait_out_tick()
        streamed, more = form.streams and record_format.are_compressed(files), False
    if streamed and skip_bad:
        raise ValueError(
            "Compressed files are read as a stream, which cannot be checked beforehand. "
            "In place of skip_bad=True, add ignore_errors()."
        )
    source: BuiltinSource
    source = records = IndexedFiles(form, files, skip_bad)
    is_indexed = not streamed and (skip_bad or record_format.is_small(files))
    shards = records.shards() if is_indexed else None
    if learns_all:
        source = damage.SkipBad(records, records.learn, records.stored_bytes())
    elif form.sample_size and not known and (shards is None or len(shards) or not records.skipped):
        with _advising(not streamed):
            if shards is None:
                more = not form.learn_by_stream(files, streamed, records.name)
            else:
                form.learn_by_index(shards, records.stored_bytes(), records.name)
        form.is_sample &= not skip_bad  # That looks at every record, and lists what it leaves out.
    if not known and not records.skipped:
        indexing.remember(key, (streamed, more, form.is_sample, form.learned))
    if form.sample_size and not (source.skipped and not len(source)):
        form.settle(records.name, more)
    if streamed:
        return Dataset(Generate(StreamedFiles(form, files, records.name)))
    if skip_bad and not learns_all:
        source = damage.SkipBad(records, stored_bytes=records.stored_bytes())
    return dataset(source, stacklevel=4)


def _find(patterns: list[str], usual: str) -> list[str]:
    """A mistyped range may be huge, so it is taken in parts, and fails at its first absent name."""
    names = (paths.like(typed, name) for typed in patterns for name in _expand_braces(typed))
    found: list[str] = []
    while some := list(itertools.islice(names, _NAMES_AT_ONCE)):
        found += file_sets.find(some, usual)
    return found


def _expand_braces(pattern: str) -> Iterator[str]:
    """As a shell expands `{08..10}` and `{a,b}`."""
    match = _BRACES.search(pattern)
    if match is None or os.path.exists(pattern):
        yield pattern
        return
    first, last, listed = match.groups()
    if not listed and int(first) > int(last):
        raise ValueError(f"The numbers in {match[0]} must rise.")
    width = 0 if listed or not first.startswith("0") else len(first)
    for choice in listed.split(",") if listed else range(int(first), int(last) + 1):
        filled = pattern[: match.start()] + str(choice).zfill(width) + pattern[match.end() :]
        yield from _expand_braces(filled)


@contextlib.contextmanager
def _advising(can_skip: bool = True) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        is_advised = isinstance(error, faults.Refused) or str(error).startswith("Cannot read")
        if can_skip and not is_advised:
            error.args = (str(error).removesuffix(f" {damage.SKIP_HINT}") + f" {damage.SKIP_HINT}",)
        raise


def _stream(form: RecordFormat, file: RecordFile, start: int = 0) -> RecordStream:
    options = form.reader, form.options, repr(form.spec)
    return RecordStream(file, form.parse, form.spec, options, start, is_sample=form.is_sample)


class IndexedFiles(FileSource):
    """Its files are indexed when its length or a record is first asked for."""

    columnar = True

    def __init__(self, form: RecordFormat, files: list[RecordFile], skip_bad: bool) -> None:
        names = [file.path for file in files]
        super().__init__(form.reader, names, (form.options, skip_bad), skip_bad)
        self._format, self._record_files, self._memo = form, files, Memo()

    def shards(self) -> Shards:
        return self._memo.get("shards", self._index)

    def _index(self) -> Shards:
        with _advising():
            indexing.index_all(self._record_files)
        facts = ((file.path, file.entry.facts) for file in self._record_files)
        self.skipped = tuple(
            damage.SkippedPart(name if "whole" in own else f"the rest of {name}", own["damage"])
            for name, own in facts
            if own.get("damage")
        )
        return Shards.of(self._record_files)

    def record_files(self) -> list[RecordFile]:
        return self._record_files

    def stored_bytes(self) -> int:
        return sum(file.entry.facts.get("size", file.path.size or 0) for file in self._record_files)

    def __len__(self) -> int:
        return len(self.shards())

    def spec(self) -> Tree:
        return self._format.spec

    def read(self, indices: np.ndarray) -> Columns:
        return self._apply(self._format.parse, indices)

    def learn(self, indices: np.ndarray) -> None:
        self._apply(self._format.learn, indices)

    def _apply(self, fn: Callable[[list[Any]], Any], indices: np.ndarray) -> Any:
        with _advising():
            records = self.shards().read(indices)
        try:
            return damage.parse_or_locate(
                fn, records, lambda row: self.locate(int(indices[row])), self._format.advice
            )
        except faults.Refused as error:
            raise faults.no_damage(error) if self._format.is_sample else error from None

    def locate(self, index: int) -> str:
        return self.shards().locate(index)

    def by_file(self) -> list[RecordStream]:
        return [_stream(self._format, file) for file in self._record_files]

    def only(self, field: str) -> BuiltinSource:
        spec = self.spec()
        if not isinstance(spec, dict) or (name := top_field(field, spec)) is None:
            return self
        form, files = self._format.only(name, self._record_files)
        return self.narrowed(_format=form, _record_files=files, _memo=Memo())


class StreamedFiles(Stream):
    """A mark is the number of a file, and of a line or a sample in it."""

    replay = "the file that it was in"

    def __init__(self, form: RecordFormat, files: list[RecordFile], name: str) -> None:
        self.name, self._format, self._files = name, form, files
        self._sizes = np.array([size_of(file.path) for file in files], "<i8")

    def spec(self) -> Tree:
        return self._format.spec

    def identity(self) -> Any:
        sizes, checksum = self._sizes, zlib.crc32(self._sizes.tobytes())
        return f"{len(sizes)} files of {sizes.sum()} bytes, checksum {checksum:08x}"

    def fingerprint(self) -> Any:
        stamps = [stamp(file.path) for file in self._files]
        return self._format.reader, self._format.options, stamps

    def by_file(self) -> list[RecordStream]:
        return [_stream(self._format, file) for file in self._files]

    def pieces(self, mark: Any, report: Callable[[Exception], None]) -> Iterator[Piece]:
        first, start = mark or (0, 0)
        for number in range(first, len(self._files)):
            own = _stream(self._format, self._files[number], start)
            with contextlib.closing(own.pieces(None, report)) as pieces:
                for piece in pieces:
                    yield piece._replace(marks=[(number, each[0]) for each in piece.marks])
            start = 0
