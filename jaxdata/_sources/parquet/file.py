"""One Parquet file, read a row group at a time."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from jaxdata._elements.arrow.arrow_types import leaves
from jaxdata._sources.formats import indexing, signatures
from jaxdata._sources.formats.index import IndexedFile, Scan
from jaxdata._storage import limits
from jaxdata._storage.content import read_spans

MOST_AT_ONCE = 64
_ROWS_MEASURED = 64
# So much of a file's end is fetched in the hope that it holds the footer.
_FOOTER_BYTES, _FOOTER_SHARE = 1 << 16, 1024
_SPARE_BYTES = 100  # Old writers understate the size of a chunk, so pyarrow asks for this more.
_DAMAGE = (pa.ArrowException, OSError, UnicodeError, LookupError)
_CODED = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}


class _Footer(NamedTuple):
    metadata: Any
    groups: list[int]
    leaves: dict[str, list[int]]
    """The stored columns that make up each of the table's. They are read by number, since pyarrow
    takes a dot in a name to be a path into a struct."""


class ParquetFile(IndexedFile):
    """Its index has only the count of its rows, which are read a row group at a time."""

    kind = "parquet"
    _unit = "us"  # Of INT96 times. In nanoseconds, the year 9999 wraps around.

    def codec(self) -> None:
        return None

    def _scan(self) -> Scan:
        footer = self._footer if self.is_read else self._read_footer()
        return Scan(sum(footer.groups), {}, b"")

    @property
    def groups(self) -> list[int]:
        """The number of rows in each row group."""
        return self._footer.groups

    @property
    def schema(self) -> pa.Schema:
        def read() -> pa.Schema:
            with self._open() as file:
                return file.schema_arrow

        return self._memo.get(self._unit, read)

    @property
    def is_read(self) -> bool:
        return any(isinstance(each, _Footer) for each in self._memo.values())

    @property
    def _footer(self) -> _Footer:
        return self._memo.get(_Footer, self._read_footer)

    def _read_footer(self) -> _Footer:
        size = self._content().size()
        guess = min(max(size // _FOOTER_SHARE, 8), _FOOTER_BYTES, size)
        [end] = self._fetch([(size - guess, size)])
        if end.endswith(b"PAR1") and size > (length := int.from_bytes(end[-8:-4], "little") + 8):
            end = b"".join([*self._fetch([(size - length, size - guess)] * (length > guess)), end])
        else:
            signatures.refuse_others(self.path, self._fetch([(0, signatures.HEAD)])[0], "parquet")
        with self._blamed():
            metadata = pyarrow.parquet.read_metadata(pa.BufferReader(b"PAR1" + end))
            groups = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
            if min(groups, default=0) < 0 or sum(groups) != metadata.num_rows:
                raise OSError("its footer's counts of rows disagree")
            footer = _Footer(metadata, groups, {})
            file = pyarrow.parquet.ParquetFile(_FetchedParts({}, size), metadata=metadata)
            for number, (name, *_) in enumerate(file.reader.column_paths):
                footer.leaves.setdefault(name, []).append(number)
        return footer

    def prepare(self, names: Sequence[str]) -> None:
        """Comes before any other use of these columns.

        Damage in what the footer says of a chunk is an error to pyarrow's reader, but aborts the
        process in `RowGroupMetaData.column` and `statistics`. So the reader meets it first.
        """
        self._memo.get(tuple(names), lambda: self._prepare(names))

    def _prepare(self, names: Sequence[str]) -> None:
        with self._open(buffer_size=1) as file:  # With a buffer, it sets all up before it reads.
            wanted = [leaf for name in names for leaf in self._footer.leaves[name]]
            kinds = [file.schema.column(leaf).physical_type for leaf in wanted]
            for group in range(len(self.groups)):
                with contextlib.suppress(_NotFetched):
                    file.reader.read_row_group(group, wanted, use_threads=False)
                if [c.physical_type for c in self.chunks(names, group).values()] != kinds:
                    raise OSError("its footer's types disagree")
        old = [leaf for leaf, kind in zip(wanted, kinds, strict=True) if kind == "INT96"]
        if old and not any(b"apache.spark" in key for key in self._footer.metadata.metadata or ()):
            self._keep_nanoseconds(names, old)

    def chunks(self, names: Sequence[str], group: int) -> dict[int, Any]:
        """What the footer says of the stored columns in a row group, by their numbers."""
        row = self._footer.metadata.row_group(group)
        return {i: row.column(i) for name in names for i in self._footer.leaves[name]}

    def has_values(self, name: str) -> bool:
        groups = (self.chunks([name], group) for group, rows in enumerate(self.groups) if rows)
        return any(null_count(c) != c.num_values for chunks in groups for c in chunks.values())

    def _keep_nanoseconds(self, names: Sequence[str], old: list[int]) -> None:
        """INT96 times state no unit. Spark's have microseconds, and others' must be looked at."""
        ticks = []
        chunks = [c for n in range(len(self.groups)) for c in self.chunks(names, n).items()]
        for self._unit in ("ns", "us"):
            with self._open(chunk for leaf, chunk in chunks if leaf in old) as file:
                found = file.reader.read_all(old, use_threads=False)
            times = [x for x in leaves(found) if pa.types.is_timestamp(x.type)]
            ticks.append(pa.chunked_array([x.cast("int64") for x in times], "int64").drop_null())
        fine, coarse = (each.to_numpy() for each in ticks)
        fits = fine // 1000 == coarse
        if (fine[fits] % 1000).any():
            if not fits.all():
                raise ValueError(
                    f"{self.path} has nanoseconds and years beyond 1678 to 2261 in "
                    f"{found.column_names}, which no dtype holds together. Leave them out of "
                    "columns=[...]."
                )
            self._unit = "ns"

    def nbytes(self, group: int, names: Sequence[str]) -> int:
        """About how much a row group takes when decoded, but for text that repeats."""
        size, column, rows = 0, self._footer.metadata.schema.column, self.groups[group]
        for leaf, chunk in self.chunks(names, group).items():
            width, count = max(8, column(leaf).length or 0), max(chunk.num_values, rows)
            size += max(chunk.total_uncompressed_size, width * count)
        return self._limited(group, size)

    def _limited(self, group: int, size: int) -> int:
        if size > limits.ROW_GROUP_BYTES:
            raise limits.Refused(
                f"Row group {group} of {self.path} would take {size:,} bytes, and the limit is "
                f"{limits.ROW_GROUP_BYTES:,}. Read fewer columns, or write smaller row groups."
            )
        return size

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        """Text that is stored as a dictionary stays one, so that it is measured before it grows."""
        self.nbytes(group, names)
        chunks = self.chunks(names, group)
        texts = {i: c.encodings for i, c in chunks.items() if "BYTE_ARRAY" in c.physical_type}
        prefixed = [i for i in texts if "DELTA_BYTE_ARRAY" in texts[i]]
        coded = [i for i in texts if _CODED.intersection(texts[i]) and i not in prefixed]
        place, size = f" in row group {group}", 0
        with self._open(chunks.values(), place, read_dictionary=coded or None) as file:
            if prefixed:  # Each value may repeat all of the one before.
                for rows in file.reader.iter_batches(_ROWS_MEASURED, [group], prefixed, False):
                    size = self._limited(group, size + rows.nbytes)
            table = file.reader.read_row_group(group, [*chunks], use_threads=False).select(names)
            table.validate(full=True)
            if len(table) != self.groups[group]:
                raise OSError(f"it has {len(table)} rows, not {self.groups[group]}")
            self._limited(group, sum(map(_decoded_bytes, leaves(table))))
            return table

    def _fetch(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        return read_spans([(self._content(), start, stop) for start, stop in spans])

    @contextlib.contextmanager
    def _open(self, chunks: Iterable[Any] = (), place: str = "", **options: Any) -> Iterator[Any]:
        """pyarrow's reader, for these chunks only."""
        size, metadata = self._content().size(), self._footer.metadata
        spans = sorted((_start(c), _start(c) + c.total_compressed_size) for c in chunks)
        spans = [(at, min(end + _SPARE_BYTES, size)) for at, end in spans if 0 <= at <= end <= size]
        parts = dict(zip((start for start, _ in spans), self._fetch(spans), strict=True))
        with self._blamed(place):
            yield pyarrow.parquet.ParquetFile(
                _FetchedParts(parts, size),
                metadata=metadata,
                page_checksum_verification=True,
                pre_buffer=False,
                coerce_int96_timestamp_unit=self._unit,
                **options,
            )

    @contextlib.contextmanager
    def _blamed(self, place: str = "") -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            cause = f"{place}: {str(error).strip().rstrip('.')}"
            raise ValueError(f"{self.path} is not Parquet, or is damaged{cause}.") from None


def read_footers(files: Sequence[ParquetFile]) -> None:
    if unread := [file for file in files if not file.is_read]:
        threads = MOST_AT_ONCE if unread[0].path.remote else 1
        indexing.in_parallel(lambda file: file.groups, unread, threads)


def null_count(chunk: Any) -> int | None:
    # Here a damaged width would make pyarrow abort the process.
    statistics = None if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY" else chunk.statistics
    return statistics.null_count if statistics and statistics.has_null_count else None


class _NotFetched(OSError):
    pass


class _FetchedParts(io.RawIOBase):
    """A file that never waits. A thread that Python's exit finds inside pyarrow aborts it."""

    def __init__(self, parts: dict[int, bytes], size: int) -> None:
        self._parts, self._size, self._position = parts, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        if self._position not in self._parts:
            raise _NotFetched("a column is not where the footer says")
        return memoryview(self._parts[self._position])[:size]


def _start(chunk: Any) -> int:
    """An offset of 0 means that there is no such page."""
    return min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)


def _decoded_bytes(array: Any) -> int:
    if not (pa.types.is_dictionary(array.type) and array.type.value_type.num_buffers > 2):
        return array.nbytes
    return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
