"""The indexed source and the stream that any `Layout` can be read through."""

import abc
import bisect
import contextlib
import itertools
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import file_source
from jaxdata._sources.file_source import SKIP_HINT, FileSource, Stretch
from jaxdata._sources.formats.shards import Run, Shards
from jaxdata._storage import faults, limits
from jaxdata._storage.content import Spool
from jaxdata._storage.files import size_of, stamp
from jaxdata._threads import progress
from jaxdata.source import Piece, Stream

_SURVEY_BYTES = 1 << 26
_SAMPLED_RECORDS = 4096
_PIECE_RECORDS = 1024
_STREAM_HINT = "To leave out what is damaged, add ignore_errors()."


class Layout(abc.ABC):
    """How one reader finds records in a file, and makes elements of them."""

    reader: str
    options: Any
    surveyed = 0
    """From how many records, at most, it wants to learn the fields."""
    columnar = False
    """As for a `Source`."""

    @abc.abstractmethod
    def index(self, name: str, spool: Spool) -> Any:
        """A `RecordFile` that also has `where(index)`, and a `damage` that may be None."""

    @abc.abstractmethod
    def stream(self, name: str, codec: str | None) -> Iterator[tuple[Sequence[int], list[Any]]]:
        """Some records at a time, after their rising numbers in the file."""

    @abc.abstractmethod
    def where(self, name: str, number: int, record: Any) -> str: ...

    @abc.abstractmethod
    def columns(self, records: list[Any]) -> Columns:
        """Raises ValueError for damage, or `Refused` for what an argument would settle."""

    @abc.abstractmethod
    def spec(self) -> Tree: ...

    def nbytes(self, records: list[Any]) -> int:
        return sum(map(len, records))

    def learn(self, record: Any) -> None:
        """May raise ValueError."""
        raise NotImplementedError

    def survey(self, records: Iterator[tuple[Any, Callable[[], str]]], name: str) -> None:
        """Learns from records, each with its place. Bad ones are reported when they are read."""
        first_error, learned = None, False
        for record, where in records:
            try:
                self.learn(record)
                learned = True
            except ValueError as error:
                first_error = first_error or ValueError(f"Cannot read {where()}: {error}")
        if not learned:
            raise first_error or ValueError(f"{name} holds no records.")

    def settle(self, name: str, rest: Iterable[list[Any]] | None) -> None:  # noqa: B027
        """Ends the survey. It may read `rest`, which has whatever records the survey lacked, or is
        None if there may be more that cannot be looked at."""


def _explained(error: ValueError, where: str, hint: str) -> ValueError:
    if isinstance(error, limits.Refused):
        return limits.Refused(f"Cannot read {where}: {error}")
    return ValueError(f"Cannot read {where}: {error} {hint}")


class Indexed(FileSource):
    def __init__(self, layout: Layout, names: list[str], skip_bad: bool) -> None:
        super().__init__(layout.reader, names, (layout.options, skip_bad))
        self._layout, self.columnar, spool, runs = layout, layout.columnar, Spool(), []
        with progress.Bar(names, desc=f"Indexing {self.name}", unit=" files") as bar:
            for name in bar:
                file = layout.index(name, spool)
                if file.damage and not skip_bad:
                    raise ValueError(f"{file.damage} {SKIP_HINT}")
                if file.damage:
                    self.skipped += (Stretch(f"the rest of {name}", file.damage),)
                runs.append(Run(file, 0, len(file), len(file)))
        self._shards = Shards(runs)
        self.stored, nbytes = len(self._shards), sum(size for _, size, _ in self._opened)
        if layout.surveyed and (self.stored or not self.skipped):
            layout.survey(self._sample(nbytes), self.name)
            sampled = self.stored > layout.surveyed or nbytes > _SURVEY_BYTES
            rest = map(self._shards.read, file_source.chunks(self.stored, nbytes))
            layout.settle(self.name, rest if sampled else ())
        if skip_bad:
            self.leave_out_damaged(self.read_stored, nbytes)

    def _sample(self, nbytes: int) -> Iterator[tuple[Any, Callable[[], str]]]:
        size = max(nbytes // max(self.stored, 1), 1)
        count = min(self.stored, self._layout.surveyed)
        if count < self.stored or nbytes > _SURVEY_BYTES:
            count = min(count, _SAMPLED_RECORDS, max(_SURVEY_BYTES // size, 2))
        sample = np.linspace(0, self.stored - 1, count).round().astype(np.int64)
        for chunk in file_source.chunks(count, count * size):
            indices = sample[chunk]
            for index, record in zip(indices.tolist(), self._shards.read(indices), strict=True):
                yield record, lambda index=index: self.locate_stored(index)  # type: ignore[misc]

    def spec(self) -> Tree:
        return self._layout.spec()

    def locate_stored(self, index: int) -> str:
        file: Any
        file, inner = self._shards.find(index)
        return file.where(inner)

    def read_stored(self, indices: np.ndarray) -> Columns:
        records = self._shards.read(indices)
        try:
            return self._layout.columns(records)
        except ValueError:
            for index, record in zip(indices.tolist(), records, strict=True):
                try:
                    self._layout.columns([record])
                except ValueError as error:
                    raise _explained(error, self.locate_stored(index), SKIP_HINT) from None
            raise


class Streamed(Stream):
    """A mark is the number of a file, and of a record in it."""

    replay = "the file that it was in"

    def __init__(self, layout: Layout, names: list[str], codecs: list[str | None]) -> None:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        self.name = f"{layout.reader}({names[0]!r}{more})"
        self._layout, self._names, self._codecs = layout, names, codecs
        self._sizes = [size_of(name) for name in names]
        self._all_seen = False
        if layout.surveyed:
            with contextlib.closing(self._head()) as head:
                layout.survey(itertools.islice(head, layout.surveyed), self.name)
            layout.settle(self.name, () if self._all_seen else None)

    def _head(self) -> Generator[tuple[Any, Callable[[], str]], None, None]:
        nbytes, damage = 0, None
        for name, codec in zip(self._names, self._codecs, strict=True):
            try:
                for numbers, records in self._layout.stream(name, codec):
                    for number, record in zip(numbers, records, strict=True):
                        where = self._layout.where(name, number, record)
                        yield record, where.__str__
                    nbytes += self._layout.nbytes(records) + 1
                    if nbytes > _SURVEY_BYTES // 4:
                        return
            except limits.Refused:
                raise
            except ValueError as error:  # It is reported when the reader gets there.
                damage = damage or error
        if damage and not nbytes:
            raise damage
        self._all_seen = True

    def spec(self) -> Tree:
        return self._layout.spec()

    def identity(self) -> Any:
        sizes = np.array(self._sizes, "<i8")
        return (
            f"{len(sizes)} files of {sizes.sum()} bytes, checksum {zlib.crc32(sizes.tobytes()):08x}"
        )

    def fingerprint(self) -> Any:
        layout = self._layout
        return layout.reader, layout.options, [stamp(name) for name in self._names]

    def pieces(self, mark: Any, report: Callable[[Exception], None]) -> Iterator[Piece]:
        first, least = mark or (0, 0)
        for file in range(first, len(self._names)):
            for numbers, records in self._records(file, report):
                skipped = bisect.bisect_left(numbers, least)
                for start in range(skipped, len(records), _PIECE_RECORDS):
                    some = slice(start, start + _PIECE_RECORDS)
                    yield from self._parsed(file, numbers[some], records[some], report)
            least = 0

    def _records(self, file: int, report: Callable[[Exception], None]) -> Iterator[Any]:
        try:
            yield from self._layout.stream(self._names[file], self._codecs[file])
        except limits.Refused:
            raise
        except ValueError as error:
            damage = ValueError(f"{error} To leave out the rest of the file, add ignore_errors().")
        else:
            return
        report(faults.losing_rest(damage))

    def _parsed(
        self,
        file: int,
        numbers: Sequence[int],
        records: list[Any],
        report: Callable[[Exception], None],
    ) -> Iterator[Piece]:
        try:
            rows = self._layout.columns(records)
        except ValueError as error:
            where = self._layout.where(self._names[file], numbers[0], records[0])
            damage = _explained(error, where, _STREAM_HINT)
        else:
            yield Piece(rows, [(file, n) for n in numbers], self._layout.nbytes(records))
            return
        if len(records) == 1:
            report(damage)
            return
        for half in (slice(len(records) // 2), slice(len(records) // 2, None)):
            yield from self._parsed(file, numbers[half], records[half], report)
