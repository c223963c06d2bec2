"""A file of records as a stream of its own, for lanes."""

import bisect
import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from typing import Any

from jaxdata._adapters import damage
from jaxdata._adapters.stream import EVERY_RECORD, FileStream, LaneTurn, Piece
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources.formats.record_file import Mark, Runs
from jaxdata._storage import compression, faults

_HINT = "To leave out what is damaged, add ignore_errors()."
Report = Callable[[Exception], None]


class RecordStream(FileStream):
    """Records `start` up to `stop` of a file, which should hold `total` if that is given.

    Args:
        file: A `RecordFile`, or anything with its `path`, `stream` and `where`.
        parse: From records to columns. It raises ValueError for damage.
        options: Whatever else decides the elements, for the fingerprint.
        is_sample: Whether the fields come from a sample, so that a sound record may be refused.
    """

    def __init__(
        self,
        file: Any,
        parse: Callable[[list[Any]], Columns],
        spec: Tree,
        options: Any = None,
        start: int = 0,
        stop: int | None = None,
        total: int | None = None,
        is_sample: bool = False,
    ) -> None:
        self.name, self._file, self._parse, self._spec = file.path, file, parse, spec
        self._options, self._start, self._stop, self._total = options, start, stop, total
        self.replay = FileStream.replay if compression.is_named(self.name) else None
        self._is_sample = is_sample

    def spec(self) -> Tree:
        return self._spec

    def identity(self) -> Any:
        size, whole = self._file.path.size, not self._start and self._stop == self._total
        return size if whole else [size, self._start, self._stop]

    def fingerprint(self) -> Any:
        return self._options, self._file.path.stamp, self._start, self._stop

    def count(self) -> int | None:
        is_open = self._stop is None and isinstance(self._file, Sized)
        stop = len(self._file) if is_open else self._stop
        return stop and stop - self._start

    def pieces(
        self, mark: Any, report: Report, turn: LaneTurn = EVERY_RECORD
    ) -> Generator[Piece, None, None]:
        stop = None if self._stop == self._total else self._stop
        with contextlib.closing(self._runs(mark, report, turn)) as runs:
            for marks, records, nbytes in runs:
                first, last = _place(marks, self._start), _place(marks, stop)
                if first < last:
                    yield from self._parsed(marks[first:last], records[first:last], nbytes, report)
                if last < len(marks):
                    return

    def _runs(self, mark: Any, report: Report, turn: LaneTurn) -> Runs:
        last: list[int] = []
        with faults.salvaging() as met, contextlib.closing(self._file.stream(mark, turn)) as runs:
            for run in runs:
                last = [run.marks[-1][0]] if run.marks else last
                yield run
            if self._total is not None and last != [*range(self._total)[turn.among(0)][-1:]]:
                raise ValueError(f"{self.name} does not hold the {self._total} records it should.")
        if met:
            cause = f"{met[0]} To leave out the rest of the file, add ignore_errors()."
            report(faults.losing_rest(ValueError(cause)))

    def _parsed(
        self, marks: Sequence[Mark], records: list[Any], nbytes: int, report: Report
    ) -> Iterator[Piece]:
        def piece(rows: range) -> Piece:
            some = slice(rows.start, rows.stop)
            return Piece(self._parse(records[some]), marks[some], nbytes * len(rows) // len(marks))

        if isinstance(records[0], ValueError):
            report(ValueError(f"{records[0]} {_HINT}"))
            return
        for row, outcome in damage.find_bad(piece, range(len(records))):
            if isinstance(outcome, ValueError):
                where = self._file.where(marks[row], records[row : row + 1][0])
                error = damage.located(outcome, where, _HINT)
                is_sound = self._is_sample and isinstance(error, faults.Refused)
                report(faults.no_damage(error) if is_sound else error)
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                yield outcome


def _place(marks: Sequence[Mark], number: int | None) -> int:
    return len(marks) if number is None else bisect.bisect_left(marks, number, key=lambda m: m[0])
