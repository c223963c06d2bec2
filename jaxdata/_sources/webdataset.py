"""`read_webdataset`."""

import codecs
import collections
import copy
import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.columns import Column, Columns
from jaxdata._elements.trees import Spec
from jaxdata._sources import column_names, messages, record_sets
from jaxdata._sources.formats import signatures, tar
from jaxdata._sources.record_format import RecordFormat
from jaxdata._storage import compression, limits, paths, urls
from jaxdata._storage.content import Spool
from jaxdata._storage.faults import Refused
from jaxdata._storage.paths import Options, Paths
from jaxdata._verbs import checks

KEY = "__key__"
_TEXT = Spec((), np.dtype(object))
_INTEGERS = ("cls", "cls2", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript", "json")
_JOINT = re.compile(rf"(\.tar{compression.SUFFIX}|\.tgz|[}}*])::", re.IGNORECASE)
_ARCHIVES = ("zip://", "tar://", "libarchive://")
_ADVICE = (
    "Name the types that you want, as in columns=['jpg;png', 'cls']. For a stream or lanes, a tar "
    "must have each sample's files together, as `tar --sort=name` puts them."
)


def read_webdataset(
    pattern: Paths,
    *,
    columns: Sequence[str] | None = None,
    parse: bool = True,
    skip_bad: bool = False,
    storage_options: Options = None,
) -> Dataset:
    """The samples of tar shards: `a.jpg` and `a.cls` give `{"__key__": "a", "jpg", "cls"}`.

    Plain tars are indexed. If any is compressed, the Dataset is a stream.

    Args:
        pattern: As in `read_text_lines`, or with braces, as in `"train-{000..127}.tar"`.
            As in the WebDataset library, `::` may join several.
        columns: The file types to keep. `"jpg;png"` takes either, as the field `jpg`.
        parse: Makes `cls` an int64, `txt` and `json` text, and `npy` an array. All else is bytes.
            A file such as `a.txt.gz` is decompressed first.
        skip_bad: Checks every sample now, and leaves out damaged and truncated ones.
        storage_options: As in `read_text_lines`.
    """
    form = WebDataset(column_names.check(columns), checks.flag(parse, "parse"))
    parts = [part for typed in paths.items(pattern) for part in _split(typed)]
    return record_sets.read(form, parts, skip_bad, storage_options)


def _split(typed: str) -> list[str]:
    """fsspec has `::` too, between a file in an archive and the archive."""
    if "::" not in typed or typed.startswith(_ARCHIVES) or os.path.exists(typed):
        return [typed]
    parts = _JOINT.sub("\\1\0", urls.revealed(typed)).split("\0")
    return urls.with_options(parts, urls.of(typed).access.options if urls.is_url(typed) else None)


class WebDataset(RecordFormat):
    reader = "read_webdataset"
    usual = rf"\.(tar{compression.SUFFIX}|tgz)$"
    sample_size = 64

    def __init__(self, chosen: Sequence[str] | None, parse: bool) -> None:
        self.options, self._parse = (chosen, parse), parse
        choices = [name.lower().split(";") for name in chosen or () if name != KEY]
        self._fields = {names[0]: names for names in choices}
        self._wanted = {name for names in choices for name in names} if chosen else None
        self._forget()

    def _forget(self) -> None:
        # How many samples have each set of file types, and each type's rank and dtype.
        self.learned = collections.Counter[tuple[str, ...]](), dict[str, Any]()

    def file(self, name: str, salvage: bool, spool: Spool) -> tar.TarFile:
        file = tar.TarFile(name, salvage, spool)
        file.wanted = self._wanted
        return file

    def learn(self, records: list[tar.TarSample]) -> None:
        counts, kinds = self.learned
        for suffix, data in (pair for record in records for pair in record.files.items()):
            if (self._wanted is None or suffix in self._wanted) and suffix not in kinds:
                kinds[suffix] = _kind(self._value(suffix, data))
        counts.update(tuple(record.files) for record in records)

    def needs_index(self, is_cheap: bool) -> bool:
        """Files that lie apart look like samples of one file each."""
        counts = self.learned[0]
        seen = {suffix for suffixes in counts for suffix in suffixes}
        has_all = all(map(seen.intersection, self._fields.values()))
        is_odd = len(set(map(frozenset, counts))) > 1 or not has_all
        lone = sum(count for suffixes, count in counts.items() if len(suffixes) == 1)
        if found := 2 * lone > counts.total() and (is_cheap or is_odd):
            self._forget()
        return found

    def settle(self, name: str, more: bool) -> None:
        counts, kinds = self.learned
        seen = collections.Counter(suffix for each in counts.elements() for suffix in each)
        specs = {suffix: Spec((None,) * rank, dtype) for suffix, (rank, dtype) in kinds.items()}
        if self._wanted is None:
            # One odd sample must not decide the fields, or it would be the only good one.
            usual = [suffix for suffix, count in seen.items() if 2 * count > counts.total()]
            if not usual:
                raise ValueError(
                    f"The samples of {name} have no file type in common: there are "
                    f"{messages.listing(seen)}. {_ADVICE}"
                )
            self._fields = {suffix: [suffix] for suffix in usual}
        self.spec = {KEY: _TEXT}
        for field, names in self._fields.items():
            if not any(suffix in seen for suffix in names):
                raise ValueError(f"columns: {messages.unknown('file type', field, name, seen)}")
            self.spec[field] = next((specs[n] for n in names if n in specs), _TEXT)

    def only(self, field: str, files: list[Any]) -> tuple["WebDataset", list[Any]]:
        narrow, files = copy.copy(self), [copy.copy(file) for file in files]
        narrow.spec = {field: self.spec[field]}
        narrow._fields = {name: own for name, own in self._fields.items() if name == field}
        narrow._wanted = set(self._fields.get(field, ()))
        for file in files:
            file.wanted = narrow._wanted
        return narrow, files

    def parse(self, records: list[tar.TarSample]) -> Columns:
        for sample in records if self._wanted is None else ():
            if sample.files.keys() != self._fields.keys():
                for extra in sorted(sample.files.keys() - self._fields.keys()):
                    kind = Refused if self.is_sample else ValueError
                    raise kind(f"it has a .{extra} file, which most samples lack. {_ADVICE}")
        keys = {KEY: columns.objects([s.key for s in records])} if KEY in self.spec else {}
        return keys | {field: self._column(field, records) for field in self._fields}

    def _column(self, field: str, records: list[tar.TarSample]) -> Column:
        values, names, spec = [], self._fields[field], self.spec[field]
        for sample in records:
            for suffix in names:
                if suffix in sample.files:
                    break
            else:
                raise ValueError(f"it has no .{field} file. {_ADVICE}")
            values.append(value := self._value(suffix, sample.files[suffix]))
            if (found := _kind(value)) != (len(spec.shape), spec.dtype):
                raise Refused(
                    f"its .{suffix} is {columns.spec_of(np.asarray(value, found[1]))}, and earlier "
                    f"ones {spec}. For the bytes, pass parse=False."
                )
        if spec.shape:
            return columns.stack_rows(values)
        return columns.objects(values) if spec.dtype.hasobject else np.array(values, spec.dtype)

    def _value(self, suffix: str, data: bytes | None) -> Any:
        if data is None:
            raise ValueError(f"its .{suffix} is a link. {tar.MAKE_AGAIN}")
        if not self._parse:
            return data
        kind = suffix.removesuffix(".gz").rpartition(".")[2]
        try:
            data = _gunzipped(suffix, data) if suffix == "gz" or suffix.endswith(".gz") else data
            if kind in _INTEGERS:
                return np.int64(int(data.removeprefix(codecs.BOM_UTF8).decode()))
            if kind in _TEXTS:
                return data.removeprefix(codecs.BOM_UTF8).decode()
            return _npy(data) if kind == "npy" else data
        except Refused:
            raise
        except (ValueError, OverflowError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(
                f"its .{suffix} cannot be parsed: {error}. For the bytes, pass parse=False."
            ) from None


def _kind(value: Any) -> tuple[int, np.dtype]:
    return (0, _TEXT.dtype) if type(value) in (str, bytes) else (value.ndim, value.dtype)


def _gunzipped(suffix: str, data: bytes) -> bytes:
    out = io.BytesIO()
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while block := file.read1(1 << 16):
            limits.check_expansion(f"its .{suffix}", len(data), out.tell() + out.write(block))
    return out.getvalue()


def _npy(data: bytes) -> np.ndarray:
    """Unlike `np.load`, it sets no memory aside on the header's word."""
    shape, fortran, dtype, start = signatures.npy_header(data)
    if dtype.hasobject or min(shape, default=0) < 0:
        raise ValueError("it holds pickled objects, or has a negative size")
    flat = np.frombuffer(data, dtype, math.prod(shape), start)
    return columns.to_array(flat.reshape(shape, order="F" if fortran else "C"))
