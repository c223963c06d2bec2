"""The layout of `read_webdataset`."""

import collections
import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources import wording
from jaxdata._sources.corpora.sources import Layout
from jaxdata._sources.formats import tar
from jaxdata._storage.content import Spool
from jaxdata._storage.limits import Refused

KEY = "__key__"
_TEXT = Spec((), np.dtype(object))
_INTEGERS = ("cls", "cls2", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript", "json")


class WebDataset(Layout):
    reader = "read_webdataset"
    surveyed = 64

    def __init__(self, chosen: Sequence[str] | None, parse: bool) -> None:
        self.options, self._parse, self._all = (chosen, parse), parse, chosen is None
        choices = [name.lower().split(";") for name in chosen or () if name != KEY]
        self._fields = {names[0]: names for names in choices}
        self._named = {name for names in choices for name in names}
        self._seen: collections.Counter[str] = collections.Counter()
        self._specs: dict[str, Spec] = {}
        self._count = 0

    def _wants(self, suffix: str) -> bool:
        return self._all or suffix in self._named

    def index(self, name: str, spool: Spool) -> tar.TarFile:
        return tar.TarFile(name, self._wants, spool)

    def stream(self, name: str, codec: str | None) -> Iterator[tuple[Sequence[int], list[Any]]]:
        return (((n,), [sample]) for n, sample in enumerate(tar.stream(name, codec, self._wants)))

    def where(self, name: str, number: int, record: tar.Sample) -> str:
        return tar.where(name, record.key)

    def nbytes(self, records: list[tar.Sample]) -> int:
        return sum(len(data) for sample in records for data in sample.files.values())

    def learn(self, record: tar.Sample) -> None:
        self._count += 1
        self._seen.update(record.files.keys())
        for suffix, data in record.files.items():
            if self._wants(suffix) and suffix not in self._specs:
                array = self._value(suffix, data)
                self._specs[suffix] = Spec((None,) * array.ndim, array.dtype)

    def survey(self, records: Any, name: str) -> None:
        super().survey(records, name)
        if self._all:
            # One odd sample must not decide the fields, or it would be the only good one.
            usual = [suffix for suffix, count in self._seen.items() if 2 * count > self._count]
            if not usual:
                raise ValueError(
                    f"The samples of {name} have no file type in common: there are "
                    f"{wording.listing(self._seen)}. {_ADVICE}"
                )
            self._fields = {suffix: [suffix] for suffix in usual}
        for field, names in self._fields.items():
            if not any(suffix in self._seen for suffix in names):
                raise ValueError(
                    f"columns: {wording.unknown('file type', field, name, self._seen)}"
                )

    def spec(self) -> Tree:
        return {KEY: _TEXT} | {
            field: next((self._specs[suffix] for suffix in names if suffix in self._specs), _TEXT)
            for field, names in self._fields.items()
        }

    def columns(self, records: list[tar.Sample]) -> Columns:
        specs, found = self.spec(), collections.defaultdict(list)
        for sample in records:
            if self._all and (extra := sample.files.keys() - self._fields.keys()):
                raise ValueError(f"it has a .{min(extra)} file, which most samples lack. {_ADVICE}")
            for field, names in self._fields.items():
                suffix = next((name for name in names if name in sample.files), None)
                if suffix is None:
                    raise ValueError(f"it has no .{field} file. {_ADVICE}")
                array, spec = self._value(suffix, sample.files[suffix]), specs[field]
                if (array.dtype, array.ndim) != (spec.dtype, len(spec.shape)):
                    raise Refused(
                        f"its .{suffix} is {columns.spec_of(array)}, and earlier ones {spec}. "
                        "For the bytes, pass parse=False."
                    )
                found[field].append(array)
        keys = columns.objects([sample.key for sample in records])
        return {KEY: keys} | {field: columns.stack_rows(rows) for field, rows in found.items()}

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


_ADVICE = (
    "Name the types that you want, as in columns=['jpg;png', 'cls']. If a sample's files lie "
    "apart in a compressed tar, make it again with `tar --sort=name`."
)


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
