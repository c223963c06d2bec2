"""What a reader says of its format, and how it learns its fields.

They come from a sample that depends on nothing but the files.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from jaxdata._adapters import damage
from jaxdata._adapters.chunks import chunks
from jaxdata._adapters.stream import EVERY_RECORD
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources.formats import indexing
from jaxdata._sources.formats.record_file import RecordFile, Runs
from jaxdata._sources.formats.shards import Shards
from jaxdata._storage import compression, faults
from jaxdata._storage.content import Spool

SMALL_BYTES = 1 << 28
"""Local files of up to this size in all are indexed and checked at once."""

_SAMPLE_RECORDS, _SAMPLE_BYTES = 4096, 1 << 26
_STREAM_BYTES, _PROBED_RECORDS = 1 << 24, 1 << 15
_LOCAL_PROBES, _REMOTE_PROBES = 32, 8
# Every host takes the sample. It is a share of the data, but at least a store's first block.
_REMOTE_SHARE, _LEAST_BYTES = 1 / 256, 3 << 14
_TINY_FILES, _TINY_BYTES = 8, 1 << 20

Files = Sequence[RecordFile]
Batch = tuple[list[Any], Callable[[int], str]]
"""Some records of a sample, with what tells the place of each."""


class RecordFormat(abc.ABC):
    """How one reader finds records in a file, and makes elements of them."""

    reader: str
    options: Any
    spec: Tree
    usual = ""
    """A pattern for the names of a folder's files that are data."""
    streams = True
    """Whether a compressed file makes the Dataset a stream. If not, it is unpacked."""
    advice = damage.SKIP_HINT
    """For a record that cannot be parsed."""

    sample_size, survey_bytes = 0, 1 << 26
    """It learns its fields from every record up to these sizes, and else from a sample."""
    is_strict = False
    """Whether a bad record in the sample is an error at once. `skip_bad` then learns from all."""
    learned: Any = None
    """All that `learn` and `search` change. It is kept for later runs, as plain data."""
    is_sample = False
    """Whether it did not see every record. Then nothing leaves out one that `parse` refuses."""

    @abc.abstractmethod
    def file(self, name: str, salvage: bool, spool: Spool) -> RecordFile: ...

    @abc.abstractmethod
    def parse(self, records: list[Any]) -> Columns:
        """Raises ValueError for damage, or `Refused` for what an argument would settle."""

    def learn(self, records: list[Any]) -> None:
        """Takes in some of the sample, or raises ValueError."""
        raise NotImplementedError

    def search(self, rest: Iterable[list[Any]]) -> None:  # noqa: B027
        """May look through all the records for what the sample left open."""

    def needs_index(self, is_cheap: bool) -> bool:
        """Whether a sample that was read front to back may mislead. It is then forgotten."""
        return False

    def settle(self, name: str, more: bool) -> None:
        """Sets `spec`. With `more`, there are records that `search` could not see."""
        raise NotImplementedError

    def only(self, field: str, files: list[Any]) -> tuple[Self, list[Any]]:
        """The format and the files that give no other field than this."""
        return self, files

    def learn_by_index(self, shards: Shards, nbytes: int, name: str) -> None:
        """From all the records, or from some that are evenly spread."""
        count, size = len(shards), max(nbytes // max(len(shards), 1), 1)
        self.is_sample = count > self.sample_size or nbytes > self.survey_bytes
        if self.is_sample:
            fitting = max(min(self.survey_bytes, _SAMPLE_BYTES) // size, 2)
            count = min(count, self.sample_size, _SAMPLE_RECORDS, fitting)
        spread = np.linspace(0, len(shards) - 1, count).round().astype(np.int64)

        def batch(some: np.ndarray) -> Batch:
            return shards.read(some), lambda row: shards.locate(int(some[row]))

        self._learn((batch(spread[chunk]) for chunk in chunks(count, count * size)), name)
        if self.is_sample:
            self.search(map(shards.read, chunks(len(shards), nbytes)))

    def learn_by_stream(self, files: Files, streamed: bool, name: str) -> bool:
        """With no index, and no more of a store than a small share. Returns whether it saw all."""
        sizes = [file.path.size for file in files]
        is_tiny = len(files) <= _TINY_FILES and None not in sizes and _size(files) <= _TINY_BYTES
        sample, errors, whole = list[Batch](), list[ValueError](), False
        count, nbytes = self.sample_size, _STREAM_BYTES
        if not (is_tiny if _is_remote(files) else streamed):
            places, nbytes = _probes(files)
            count = -(-min(count, _PROBED_RECORDS) // len(places))
            probe = functools.partial(_probed, count, nbytes)
            for found, met in indexing.in_parallel(probe, places, indexing.threads_for(files)):
                sample, errors = sample + found, errors + met
        if not (sample or errors):  # Probes may have met only empty files.
            streams = ((file, file.stream(None, EVERY_RECORD)) for file in files)
            sample, errors, whole = _taken(streams, count, nbytes)
        if errors and (self.is_strict or not sample):  # Otherwise the reader reports them in turn.
            raise errors[0]
        self._learn(sample, name)
        self.is_sample = not whole
        if not streamed and self.needs_index(whole or not _is_remote(files)):
            some = files if whole else files[:1]
            self.learn_by_index(Shards.of(some), _size(some), name)
            self.is_sample |= not whole
        return whole

    def _learn(self, sample: Iterable[Batch], name: str) -> None:
        """Bad records are reported when they are read, unless there are no others."""
        first_error, has_learned = None, False
        for records, where in sample:
            for row, outcome in damage.find_bad(self.learn, records):
                if not isinstance(outcome, Exception):
                    has_learned = True
                elif not isinstance(outcome, ValueError):
                    raise outcome
                elif self.is_strict:
                    raise damage.located(outcome, where(row), self.advice)
                else:
                    first_error = first_error or damage.located(outcome, where(row))
        if not (has_learned or self.is_strict):
            raise first_error or ValueError(f"{name} holds no records.")


def is_small(files: Files) -> bool:
    return not _is_remote(files) and _size(files) <= SMALL_BYTES


def are_compressed(files: Files) -> bool:
    """Of many or remote files, only those of the sample are looked at, and one by its name."""
    first = next((file for file in files if compression.is_named(file.path)), None)
    if first is not None and first.codec():
        return True
    if not is_small(files) and len(files) > _TINY_FILES:
        files = [file for file, _ in _probes(files)[0]]
    threads = indexing.threads_for(files) if _is_remote(files) else 1
    return any(indexing.in_parallel(lambda file: file.codec(), files, threads))


def _probes(files: Files) -> tuple[list[tuple[RecordFile, int]], int]:
    """Files and offsets that are evenly spread, and how many bytes to take at each."""
    most, nbytes = _LOCAL_PROBES, _SAMPLE_BYTES
    if _is_remote(files):
        nbytes = min(int(_size(files) * _REMOTE_SHARE), _STREAM_BYTES)
        most = min(max(nbytes // _LEAST_BYTES, 2), _REMOTE_PROBES)
    spread = np.linspace(0, len(files) - 1, min(most, len(files))).round().astype(int).tolist()
    each = most // len(spread)
    places = ((files[i], _size([files[i]]) * n // each) for i in spread for n in range(each))
    return list(dict.fromkeys(places)), max(nbytes // most, _LEAST_BYTES)


def _probed(count: int, nbytes: int, place: tuple[RecordFile, int]) -> tuple[list[Batch], list]:
    """What it finds, and the errors that it can place."""
    file, offset = place
    if not offset:
        return _taken([(file, file.stream(None, EVERY_RECORD))], count, nbytes)[:2]
    runs = file.stream_near(offset) if file.is_in_place() else None
    found = _taken([(file, runs)], count, nbytes)[0] if runs else []
    return [(x, lambda _: f"a record after offset {offset} of {file.path}") for x, _ in found], []


def _taken(
    streams: Iterable[tuple[RecordFile, Runs]], count: int, nbytes: int
) -> tuple[list[Batch], list[ValueError], bool]:
    """The first records, the damage among them, and whether they are all."""
    sample, errors = list[Batch](), list[ValueError]()
    for file, runs in streams:
        with faults.salvaging() as met, contextlib.closing(runs):
            for marks, records, size in (run for run in runs if run.records):
                if isinstance(records[0], ValueError):
                    errors.append(records[0])
                    continue
                most = count
                if isinstance(records[0], bytes):
                    # Lines come as the storage's blocks do, which must not decide the sample.
                    ends = np.cumsum(list(map(len, records)))
                    most, size = min(count, int(ends.searchsorted(nbytes)) + 1), ends[-1]
                if most:
                    sample.append((records[:most], functools.partial(_where, file, marks, records)))
                count, nbytes = count - len(records), nbytes - size
                if count < 0 or nbytes <= 0:
                    return sample, errors, False
        errors += met
    return sample, errors, True


def _where(file: RecordFile, marks: Any, records: list[Any], row: int) -> str:
    return file.where(marks[row], records[row])


def _is_remote(files: Files) -> bool:
    return any(file.path.remote for file in files)


def _size(files: Files) -> int:
    return sum(file.path.size or 0 for file in files)
