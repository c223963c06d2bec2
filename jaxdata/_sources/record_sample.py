"""Learns the fields of record files, from a sample that depends on nothing but the files."""

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxdata._adapters import damage
from jaxdata._adapters.chunks import chunks
from jaxdata._adapters.stream import EVERY_RECORD
from jaxdata._sources.formats import indexing
from jaxdata._sources.formats.record_file import RecordFile, Runs, is_named_compressed
from jaxdata._sources.formats.shards import Shards
from jaxdata._sources.record_format import RecordFormat
from jaxdata._storage import faults

SMALL_BYTES = 1 << 28
"""Local files of up to this size in all are indexed and checked at once."""

_SAMPLE_RECORDS, _SAMPLE_BYTES = 4096, 1 << 26
_STREAM_BYTES = 1 << 24
_PROBED_RECORDS = 1 << 15
_LOCAL_PROBES, _REMOTE_PROBES = 32, 8
# Every host takes the sample. It is a share of the data, but at least a store's first block.
_REMOTE_SHARE, _LEAST_BYTES = 1 / 256, 3 << 14
_TINY_FILES, _TINY_BYTES = 8, 1 << 20
_OWN_TYPES = {"Schema", "_Feature", "_FeatureList", "JsonField", "JsonRules", "FieldStats"}
_PLAIN_TYPES = {"bool", "int", "float", "str", "list", "dict", "set", "Counter"}

Sample = Iterable[tuple[list[Any], Callable[[int], str]]]
"""Some records at a time, with what tells the place of each."""


def is_small(files: Sequence[RecordFile]) -> bool:
    return not _is_remote(files) and _size(files) <= SMALL_BYTES


def are_compressed(files: Sequence[RecordFile]) -> bool:
    """Of many or remote files, only those of the sample are looked at, and one by its name."""
    first = next((file for file in files if is_named_compressed(file.path)), None)
    if first is not None and first.codec():
        return True
    if not is_small(files) and len(files) > _TINY_FILES:
        files = [file for file, _ in _probes(files)[0]]
    threads = indexing.threads_for(files) if _is_remote(files) else 1
    return any(indexing.in_parallel(lambda file: file.codec(), files, threads))


def by_index(form: RecordFormat, shards: Shards, nbytes: int, name: str) -> None:
    """From all the records, or from some that are evenly spread."""
    count, size = len(shards), max(nbytes // max(len(shards), 1), 1)
    if is_part := count > form.sample_size or nbytes > form.survey_bytes:
        fitting = max(min(form.survey_bytes, _SAMPLE_BYTES) // size, 2)
        count = min(count, form.sample_size, _SAMPLE_RECORDS, fitting)
    spread = np.linspace(0, len(shards) - 1, count).round().astype(np.int64)

    def sample() -> Sample:
        for some in (spread[chunk] for chunk in chunks(count, count * size)):
            yield shards.read(some), lambda row, some=some: shards.locate(int(some[row]))  # type: ignore[misc]

    _learn(form, sample(), name)
    if is_part:
        form.search(map(shards.read, chunks(len(shards), nbytes)))


def by_stream(form: RecordFormat, files: Sequence[RecordFile], streamed: bool, name: str) -> bool:
    """With no index, and no more of a store than a small share. Returns whether it saw all."""
    errors: list[ValueError] = []
    if _is_tiny(files) if _is_remote(files) else streamed:
        streams = [(file, file.stream(None, EVERY_RECORD)) for file in files]
        sample, whole = _taken(streams, form.sample_size, _STREAM_BYTES, errors)
    else:
        places, nbytes = _probes(files)
        count = -(-min(form.sample_size, _PROBED_RECORDS) // len(places))

        def probe(place: tuple[RecordFile, int]) -> Any:
            file, offset = place
            runs = file.stream_near(offset) if offset else file.stream(None, EVERY_RECORD)
            errors: list[ValueError] = []
            found = _taken([(file, runs)] if runs else [], count, nbytes, errors)[0]
            somewhere = f"a record after offset {offset} of {file.path}"
            return ([(x, lambda _: somewhere) for x, _ in found], []) if offset else (found, errors)

        taken = indexing.in_parallel(probe, places, indexing.threads_for(files))
        sample, whole = [x for found, _ in taken for x in found], False
        errors = [error for _, own in taken for error in own]
        if not sample and not errors:  # Those were empty, and others may not be.
            streams = [(file, file.stream(None, EVERY_RECORD)) for file in files]
            sample, whole = _taken(streams, count, nbytes, errors)
    if errors and (form.is_strict or not sample):  # Otherwise the reader reports them in turn.
        raise errors[0]
    _learn(form, sample, name)
    if not streamed and form.needs_index(not _is_remote(files) or whole):
        some = files if whole else files[:1]
        by_index(form, Shards.of(some), _size(some), name)
    return whole


def _probes(files: Sequence[RecordFile]) -> tuple[list[tuple[RecordFile, int]], int]:
    """Files and offsets that are evenly spread, and how many bytes to take at each."""
    most, nbytes = _LOCAL_PROBES, _SAMPLE_BYTES
    if _is_remote(files):
        nbytes = min(int(_size(files) * _REMOTE_SHARE), _STREAM_BYTES)
        most = min(max(nbytes // _LEAST_BYTES, 2), _REMOTE_PROBES)
    chosen = np.linspace(0, len(files) - 1, min(most, len(files))).round().astype(int).tolist()
    each = most // len(chosen)
    places = [
        (files[i], (files[i].path.size or 0) * n // each) for i in chosen for n in range(each)
    ]
    return list(dict.fromkeys(places)), max(nbytes // most, _LEAST_BYTES)


def _taken(
    streams: Sequence[tuple[RecordFile, Runs]], count: int, nbytes: int, errors: list[ValueError]
) -> tuple[list[Any], bool]:
    """The first records as a `Sample`, and whether they are all."""
    sample = []
    for file, runs in streams:
        try:
            with contextlib.closing(runs):
                for marks, records, size in runs:
                    if records and isinstance(records[0], ValueError):
                        errors.append(records[0])
                        continue
                    # Lines come as the storage's blocks do, which must not decide the sample.
                    is_text = records and isinstance(records[0], bytes)
                    sizes = np.cumsum(list(map(len, records))) if is_text else np.zeros(0)
                    most = min(count, int(sizes.searchsorted(nbytes)) + 1 if is_text else count)
                    where = functools.partial(_where, file, marks, records)
                    sample += [(records[:most], where)] * bool(records[:most])
                    count, nbytes = count - len(records), nbytes - (sizes[-1] if is_text else size)
                    if count < 0 or nbytes <= 0:
                        return sample, False
        except faults.Refused:
            raise
        except ValueError as error:
            errors.append(error)
    return sample, True


def _where(file: RecordFile, marks: Any, records: list[Any], row: int) -> str:
    return file.where(marks[row], records[row])


def _learn(form: RecordFormat, sample: Sample, name: str) -> None:
    """Bad records are reported when they are read, unless there are no others."""
    first_error, has_learned = None, False
    for records, where in sample:
        for row, outcome in damage.find_bad(form.learn, records):
            if not isinstance(outcome, Exception):
                has_learned = True
            elif not isinstance(outcome, ValueError):
                raise outcome
            elif form.is_strict:
                raise damage.located(outcome, where(row), form.advice)
            else:
                first_error = first_error or damage.located(outcome, where(row))
    if not (has_learned or form.is_strict):
        raise first_error or ValueError(f"{name} holds no records.")


def _is_remote(files: Sequence[RecordFile]) -> bool:
    return any(file.path.remote for file in files)


def _is_tiny(files: Sequence[RecordFile]) -> bool:
    is_few = len(files) <= _TINY_FILES and all(file.path.size is not None for file in files)
    return is_few and _size(files) <= _TINY_BYTES


def _size(files: Sequence[RecordFile]) -> int:
    return sum(file.path.size or 0 for file in files)


def remember(key: str | None, value: Any) -> None:
    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> str | None:
            return str(each) if isinstance(each, np.dtype) else None

    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        Pickler(data := io.BytesIO()).dump(value)
        indexing.note(key, data.getvalue())


def recall(key: str | None) -> Any:
    """What was remembered, or None. Nothing in it can run code."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> np.dtype:
            return np.dtype(name)

        def find_class(self, module: str, name: str) -> Any:
            is_own = module.startswith("jaxdata.") and name in _OWN_TYPES
            if not (is_own or (module in ("builtins", "collections") and name in _PLAIN_TYPES)):
                raise pickle.UnpicklingError
            return super().find_class(module, name)

    with contextlib.suppress(Exception):
        return Unpickler(io.BytesIO(indexing.recall(key) or b"")).load()
