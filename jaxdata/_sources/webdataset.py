"""`read_webdataset`."""

import collections
import copy
import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec
from jaxdata._sources import column_names, messages
from jaxdata._sources.base import dataset
from jaxdata._sources.formats import tar
from jaxdata._sources.record_format import RecordFormat, open_files
from jaxdata._storage import compression
from jaxdata._storage.content import Spool
from jaxdata._storage.faults import Refused
from jaxdata._storage.paths import Paths
from jaxdata._verbs import checks

KEY = "__key__"
_TEXT = Spec((), np.dtype(object))
_INTEGERS = ("cls", "cls2", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript", "json")


_ADVICE = (
    "Name the types that you want, as in columns=['jpg;png', 'cls']. If a sample's files lie "
    "apart in a compressed tar, make it again with `tar --sort=name`."
)


def read_webdataset(
    pattern: Paths,
    *,
    columns: Sequence[str] | None = None,
    parse: bool = True,
    skip_bad: bool = False,
) -> Dataset:
    """The samples of tar shards: `a.jpg` and `a.cls` give `{"__key__": "a", "jpg", "cls"}`.

    Plain tars are indexed. If any is compressed, the Dataset is a stream.

    Args:
        pattern: As in `read_text_lines`, or with braces, as in `"train-{000..127}.tar"`.
        columns: The file types to keep. `"jpg;png"` takes either, as the field `jpg`.
        parse: Makes `cls` an int64, `txt` and `json` text, and `npy` an array. All else is bytes.
        skip_bad: Checks every sample now, and leaves out the damaged ones and cut tails.
    """
    form = WebDataset(column_names.check(columns), checks.flag(parse, "parse"))
    found = open_files(form, pattern, skip_bad)
    return found if isinstance(found, Dataset) else dataset(found)


class WebDataset(RecordFormat):
    reader = "read_webdataset"
    usual = rf"\.(tar{compression.SUFFIX}|tgz)$"
    sample_size = 64

    def __init__(self, chosen: Sequence[str] | None, parse: bool) -> None:
        self.options, self._parse = (chosen, parse), parse
        choices = [name.lower().split(";") for name in chosen or () if name != KEY]
        self._fields = {names[0]: names for names in choices}
        self._wanted = {name for names in choices for name in names} if chosen else None
        self._seen: collections.Counter[str] = collections.Counter()
        self._specs: dict[str, Spec] = {}
        self._count = 0

    def index(self, name: str, spool: Spool) -> tar.TarIndex:
        return tar.TarIndex(name, self._wanted, spool)

    def stream(self, name: str, codec: str | None) -> Iterator[tuple[Sequence[int], list[Any]]]:
        return (((n,), [sample]) for n, sample in enumerate(tar.stream(name, codec, self._wanted)))

    def where(self, name: str, number: int, record: tar.TarSample) -> str:
        return tar.where(name, record.key)

    def nbytes(self, records: list[tar.TarSample]) -> int:
        return sum(len(data) for sample in records for data in sample.files.values())

    def learn(self, record: tar.TarSample) -> None:
        self._count += 1
        self._seen.update(record.files.keys())
        for suffix, data in record.files.items():
            if (self._wanted is None or suffix in self._wanted) and suffix not in self._specs:
                array = self._value(suffix, data)
                self._specs[suffix] = Spec((None,) * array.ndim, array.dtype)

    def settle(self, name: str, rest: Any) -> None:
        if self._wanted is None:
            # One odd sample must not decide the fields, or it would be the only good one.
            usual = [suffix for suffix, count in self._seen.items() if 2 * count > self._count]
            if not usual:
                raise ValueError(
                    f"The samples of {name} have no file type in common: there are "
                    f"{messages.listing(self._seen)}. {_ADVICE}"
                )
            self._fields = {suffix: [suffix] for suffix in usual}
        self.spec = {KEY: _TEXT}
        for field, names in self._fields.items():
            if not any(suffix in self._seen for suffix in names):
                raise ValueError(
                    f"columns: {messages.unknown('file type', field, name, self._seen)}"
                )
            self.spec[field] = next((self._specs[n] for n in names if n in self._specs), _TEXT)

    def only(self, field: str, indexes: list[Any]) -> tuple["WebDataset", list[Any]]:
        narrow, indexes = copy.copy(self), [copy.copy(index) for index in indexes]
        narrow.spec = {field: self.spec[field]}
        narrow._fields = {name: own for name, own in self._fields.items() if name == field}
        narrow._wanted = set(self._fields.get(field, ()))
        for index in indexes:
            index.wanted = narrow._wanted
        return narrow, indexes

    def parse(self, records: list[tar.TarSample]) -> Columns:
        found = collections.defaultdict(list)
        for sample in records:
            if self._wanted is None and (extra := sample.files.keys() - self._fields.keys()):
                raise ValueError(f"it has a .{min(extra)} file, which most samples lack. {_ADVICE}")
            for field, names in self._fields.items():
                suffix = next((name for name in names if name in sample.files), None)
                if suffix is None:
                    raise ValueError(f"it has no .{field} file. {_ADVICE}")
                array, spec = self._value(suffix, sample.files[suffix]), self.spec[field]
                if (array.dtype, array.ndim) != (spec.dtype, len(spec.shape)):
                    raise Refused(
                        f"its .{suffix} is {columns.spec_of(array)}, and earlier ones {spec}. "
                        "For the bytes, pass parse=False."
                    )
                found[field].append(array)
        keys = {KEY: columns.objects([s.key for s in records])} if KEY in self.spec else {}
        return keys | {field: columns.stack_rows(rows) for field, rows in found.items()}

    def _value(self, suffix: str, data: bytes) -> np.ndarray:
        kind = suffix.rpartition(".")[2] if self._parse else None
        try:
            if kind in _INTEGERS:
                return np.array(int(data.decode("utf-8-sig")), np.int64)
            if kind == "npy":
                return _npy(data)
            return columns.to_array(data.decode("utf-8-sig") if kind in _TEXTS else data)
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"its .{suffix} cannot be parsed: {error}. For the bytes, pass parse=False."
            ) from None


def _npy(data: bytes) -> np.ndarray:
    """Unlike `np.load`, it sets no memory aside on the header's word."""
    file, npy = io.BytesIO(data), np.lib.format
    try:
        first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except Exception as error:  # The header is Python source, so its errors are of many types.
        raise ValueError(f"its header is damaged ({error})") from None
    if dtype.hasobject or min(shape, default=0) < 0:
        raise ValueError("it holds pickled objects, or has a negative size")
    flat = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    return columns.to_array(flat.reshape(shape, order="F" if fortran else "C"))
