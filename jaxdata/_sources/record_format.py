"""Lines and tar files: indexed if all the files are plain, and a stream if any is compressed."""

import abc
import bisect
import contextlib
import functools
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._adapters import damage
from jaxdata._adapters.base import BuiltinSource, top_field
from jaxdata._adapters.chunks import chunks
from jaxdata._adapters.stream import Piece, Stream
from jaxdata._dataset import Dataset
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources.base import FileSource
from jaxdata._sources.formats.shards import Shards
from jaxdata._storage import compression, faults, file_sets, paths
from jaxdata._storage.content import Spool
from jaxdata._storage.files import size_of, stamp
from jaxdata._threads import progress
from jaxdata._verbs import checks
from jaxdata._verbs.generate import Generate

_SAMPLE_BYTES = 1 << 26
_SAMPLE_RECORDS = 4096
_PIECE_RECORDS = 1024
_STREAM_HINT = "To leave out what is damaged, add ignore_errors()."
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")

Sample = Generator[tuple[Any, Callable[[], str]], None, None]
"""Records to learn the fields from, each with what tells its place."""


class RecordFormat(abc.ABC):
    """How one reader finds records in a file, and makes elements of them."""

    reader: str
    options: Any
    spec: Tree
    usual = ""
    """A pattern for the names of a folder's files that are data."""
    sample_size = 0
    """From how many records, at most, it learns the fields."""
    columnar = False
    """As for a source."""

    @abc.abstractmethod
    def index(self, name: str, spool: Spool) -> Any:
        """A `RecordFile` that also has `where(index)`, and a `damage` that may be None."""

    @abc.abstractmethod
    def stream(self, name: str, codec: str | None) -> Iterator[tuple[Sequence[int], list[Any]]]:
        """Some records at a time, after their rising numbers in the file."""

    @abc.abstractmethod
    def where(self, name: str, number: int, record: Any) -> str: ...

    @abc.abstractmethod
    def parse(self, records: list[Any]) -> Columns:
        """Raises ValueError for damage, or `Refused` for what an argument would settle."""

    def nbytes(self, records: list[Any]) -> int:
        return sum(map(len, records))

    def learn(self, record: Any) -> None:
        """Takes in one record of the sample. May raise ValueError."""
        raise NotImplementedError

    def settle(self, name: str, rest: Iterable[list[Any]] | None) -> None:
        """Sets `spec`. It may read `rest`, which has whatever records the sample lacked, or is
        None if there may be more that cannot be looked at."""
        raise NotImplementedError

    def only(self, field: str, indexes: list[Any]) -> tuple["RecordFormat", list[Any]]:
        """The format and the indexes that give no other field than this."""
        return self, indexes


def open_files(form: RecordFormat, pattern: paths.Paths, skip_bad: bool) -> BuiltinSource | Dataset:
    """A source for plain files, and a Dataset that is a stream for any others."""
    skip_bad = checks.flag(skip_bad, "skip_bad")
    patterns = (each for typed in paths.items(pattern) for each in _expand_braces(typed))
    names = [name for each in patterns for name in file_sets.find(each, form.usual)]
    codecs = [compression.codec_of(compression.head(name, 16)) for name in names]
    if not any(codecs):
        source = IndexedFiles(form, names, skip_bad)
        return damage.SkipBad(source, stored_bytes=source.stored_bytes) if skip_bad else source
    if skip_bad:
        raise ValueError(
            "Compressed files are read as a stream, which cannot be checked beforehand. "
            "In place of skip_bad=True, add ignore_errors()."
        )
    return Dataset(Generate(StreamedFiles(form, names, codecs)))


def _expand_braces(pattern: str) -> Iterator[str]:
    """As a shell expands `{08..10}` and `{a,b}`, but lazily: a mistyped range may be huge."""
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


def _learn(form: RecordFormat, sample: Sample, name: str) -> None:
    """Bad records are reported when they are read, unless there are no others."""
    first_error, learned = None, False
    with contextlib.closing(sample):
        for _, (record, where) in zip(range(form.sample_size), sample, strict=False):
            try:
                form.learn(record)
                learned = True
            except ValueError as error:
                first_error = first_error or damage.located(error, where())
    if not learned:
        raise first_error or ValueError(f"{name} holds no records.")


class IndexedFiles(FileSource):
    """Reads through every file once, for the places of its records."""

    def __init__(self, form: RecordFormat, names: list[str], skip_bad: bool) -> None:
        super().__init__(form.reader, names, (form.options, skip_bad), skip_bad)
        self._format, self.columnar, spool = form, form.columnar, Spool()
        self._indexes = []
        with progress.Bar(names, desc=f"Indexing {self.name}", unit=" files") as bar:
            for name in bar:
                self._indexes.append(index := form.index(name, spool))
                if index.damage:
                    self.report(damage.SkippedPart(f"the rest of {name}", index.damage))
        self._shards = Shards.of(self._indexes)
        self.stored_bytes = sum(size for _, size, _ in self._opened)
        if form.sample_size and (len(self) or not self.skipped):
            whole = len(self) <= form.sample_size and self.stored_bytes <= _SAMPLE_BYTES
            _learn(form, self._sample(whole), self.name)
            rest = map(self._shards.read, chunks(len(self), self.stored_bytes))
            form.settle(self.name, () if whole else rest)

    def _sample(self, whole: bool) -> Sample:
        size, count = max(self.stored_bytes // max(len(self), 1), 1), len(self)
        if not whole:
            most = min(self._format.sample_size, _SAMPLE_RECORDS)
            count = min(count, most, max(_SAMPLE_BYTES // size, 2))
        spread = np.linspace(0, len(self) - 1, count).round().astype(np.int64)
        for chunk in chunks(count, count * size):
            places = (functools.partial(self.locate, index) for index in spread[chunk].tolist())
            yield from zip(self._shards.read(spread[chunk]), places, strict=True)

    def __len__(self) -> int:
        return len(self._shards)

    def spec(self) -> Tree:
        return self._format.spec

    def read(self, indices: np.ndarray) -> Columns:
        return damage.parse_or_locate(
            self._format.parse,
            self._shards.read(indices),
            lambda row: self.locate(int(indices[row])),
            damage.SKIP_HINT,
        )

    def locate(self, index: int) -> str:
        file: Any
        file, inner = self._shards.find(index)
        return file.where(inner)

    def only(self, field: str) -> "IndexedFiles":
        spec = self.spec()
        if not isinstance(spec, dict) or (name := top_field(field, spec)) is None:
            return self
        form, indexes = self._format.only(name, self._indexes)
        return self.narrowed(_format=form, _indexes=indexes, _shards=Shards.of(indexes))


class StreamedFiles(Stream):
    """A mark is the number of a file, and of a record in it."""

    replay = "the file that it was in"

    def __init__(self, form: RecordFormat, names: list[str], codecs: list[str | None]) -> None:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        self.name = f"{form.reader}({names[0]!r}{more})"
        self._format, self._names, self._codecs = form, names, codecs
        self._sizes = np.array([size_of(name) for name in names], "<i8")
        self._all_seen = False
        if form.sample_size:
            _learn(form, self._sample(), self.name)
            form.settle(self.name, () if self._all_seen else None)

    def _sample(self) -> Sample:
        form, nbytes, errors = self._format, 0, list[str]()
        for file, name in enumerate(self._names):
            for numbers, records in self._records(file, errors.append):
                for number, record in zip(numbers, records, strict=True):
                    yield record, functools.partial(form.where, name, number, record)
                if (nbytes := nbytes + form.nbytes(records) + 1) > _SAMPLE_BYTES // 4:
                    return
        if errors and not nbytes:  # Otherwise they are reported when the reader gets there.
            raise ValueError(errors[0])
        self._all_seen = True

    def spec(self) -> Tree:
        return self._format.spec

    def identity(self) -> Any:
        sizes, checksum = self._sizes, zlib.crc32(self._sizes.tobytes())
        return f"{len(sizes)} files of {sizes.sum()} bytes, checksum {checksum:08x}"

    def fingerprint(self) -> Any:
        return self._format.reader, self._format.options, [stamp(name) for name in self._names]

    def pieces(self, mark: Any, report: Callable[[Exception], None]) -> Iterator[Piece]:
        def report_rest(cause: str) -> None:
            advice = "To leave out the rest of the file, add ignore_errors()."
            report(faults.losing_rest(ValueError(f"{cause} {advice}")))

        first, least = mark or (0, 0)
        for file in range(first, len(self._names)):
            for numbers, records in self._records(file, report_rest):
                skipped = bisect.bisect_left(numbers, least)
                for start in range(skipped, len(records), _PIECE_RECORDS):
                    some = slice(start, start + _PIECE_RECORDS)
                    yield from self._parsed(file, numbers[some], records[some], report)
            least = 0

    def _records(self, file: int, on_damage: Callable[[str], None]) -> Iterator[Any]:
        try:
            yield from self._format.stream(self._names[file], self._codecs[file])
            return
        except faults.Refused:
            raise
        except ValueError as error:
            cause = str(error)
        on_damage(cause)

    def _parsed(
        self,
        file: int,
        numbers: Sequence[int],
        records: list[Any],
        report: Callable[[Exception], None],
    ) -> Iterator[Piece]:
        def piece(rows: range) -> Piece:
            some = records[rows.start : rows.stop]
            marks = [(file, number) for number in numbers[rows.start : rows.stop]]
            return Piece(self._format.parse(some), marks, self._format.nbytes(some))

        for row, outcome in damage.find_bad(piece, range(len(records))):
            if isinstance(outcome, ValueError):
                where = self._format.where(self._names[file], numbers[row], records[row])
                report(damage.located(outcome, where, _STREAM_HINT))
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                yield outcome
