"""One Parquet file, read a row group at a time."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from jaxdata._elements.arrow.arrow_types import leaves
from jaxdata._sources.formats import signatures
from jaxdata._storage import limits
from jaxdata._storage.content import Content, Reader, Spool
from jaxdata._storage.files import open_file, pin, size_of

_ROWS_MEASURED = 64
_SPARE_BYTES = 100  # Old writers understate the size of a chunk, so pyarrow asks for this more.
_DAMAGE = (pa.ArrowException, OSError, UnicodeError, LookupError)
_CODED = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}


class ParquetFile:
    """It is open only during a call."""

    def __init__(self, path: str, spool: Spool) -> None:
        self.path = pin(path)
        # Simple web servers cannot serve a part of a file.
        self._copy = Content(path, None, spool) if path.startswith("http") else None
        self._unit = "us"  # Of INT96 times. In nanoseconds, the year 9999 wraps around.
        self._footer = self._read_footer()
        with self._open() as file:
            self.schema = file.schema_arrow
            self.groups = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
            if min(self.groups, default=0) < 0 or sum(self.groups) != file.metadata.num_rows:
                raise OSError("its footer's counts of rows disagree")
            # The stored columns that make up each of the table's. They are read by number, since
            # pyarrow takes a dot in a name to be a path into a struct.
            self._leaves: dict[str, list[int]] = {}
            for number, (name, *_) in enumerate(file.reader.column_paths):
                self._leaves.setdefault(name, []).append(number)

    def _read_footer(self) -> Any:
        size = size_of(self.path)
        with self._reader() as read:
            end = read(max(size - 8, 0), 8)
            if end.endswith(b"PAR1") and size > (length := int.from_bytes(end[:4], "little") + 8):
                end = read(size - length, length)
            else:
                signatures.refuse_others(self.path, read(0, signatures.HEAD), "parquet")
        try:
            return pyarrow.parquet.read_metadata(pa.BufferReader(b"PAR1" + end))
        except _DAMAGE as error:
            raise self._damaged(error) from None

    def prepare(self, names: Sequence[str]) -> None:
        """Comes before any other use of these columns.

        Damage in what the footer says of a chunk is an error to pyarrow's reader, but aborts the
        process in `RowGroupMetaData.column` and `statistics`. So the reader meets it first.
        """
        with self._open(buffer_size=1) as file:  # With a buffer, it sets all up before it reads.
            wanted = [leaf for name in names for leaf in self._leaves[name]]
            kinds = [file.schema.column(leaf).physical_type for leaf in wanted]
            for group in range(len(self.groups)):
                with contextlib.suppress(_NotFetched):
                    file.reader.read_row_group(group, wanted, use_threads=False)
                if [c.physical_type for c in self.chunks(names, group).values()] != kinds:
                    raise OSError("its footer's types disagree")
        self._keep_nanoseconds(names)

    def chunks(self, names: Sequence[str], group: int) -> dict[int, Any]:
        """What the footer says of the stored columns in a row group, by their numbers."""
        row = self._footer.row_group(group)
        return {i: row.column(i) for name in names for i in self._leaves[name]}

    def _keep_nanoseconds(self, names: Sequence[str]) -> None:
        """INT96 times state no unit. Spark's have microseconds, and others' must be looked at."""
        column = self._footer.schema.column
        old = [i for n in names for i in self._leaves[n] if column(i).physical_type == "INT96"]
        if not old or any(b"apache.spark" in key for key in self._footer.metadata or ()):
            return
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
            with self._open() as file:
                self.schema = file.schema_arrow

    def nbytes(self, group: int, names: Sequence[str]) -> int:
        """About how much a row group takes when decoded, but for text that repeats."""
        size, column = 0, self._footer.schema.column
        for leaf, chunk in self.chunks(names, group).items():
            width, count = (
                max(8, column(leaf).length or 0),
                max(chunk.num_values, self.groups[group]),
            )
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
        chunks = self.chunks(names, group)
        texts = {i: c.encodings for i, c in chunks.items() if "BYTE_ARRAY" in c.physical_type}
        prefixed = [i for i in texts if "DELTA_BYTE_ARRAY" in texts[i]]
        coded = [i for i in texts if _CODED.intersection(texts[i]) and i not in prefixed]
        with self._open(
            chunks.values(), f" in row group {group}", read_dictionary=coded or None
        ) as file:
            size = 0
            if prefixed:  # Each value may repeat all of the one before.
                for rows in file.reader.iter_batches(_ROWS_MEASURED, [group], prefixed, False):
                    size = self._limited(group, size + rows.nbytes)
            table = file.reader.read_row_group(group, [*chunks], use_threads=False).select(names)
            table.validate(full=True)
            if len(table) != self.groups[group]:
                raise OSError(f"it has {len(table)} rows, not {self.groups[group]}")
            self._limited(group, sum(map(_decoded_bytes, leaves(table))))
            return table

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Reader]:
        if self._copy:
            with self._copy.open() as read:
                yield read
        else:
            with open_file(self.path) as file:
                yield lambda start, size: (file.seek(start), file.read(size))[1]

    @contextlib.contextmanager
    def _open(self, chunks: Iterable[Any] = (), place: str = "", **options: Any) -> Iterator[Any]:
        """pyarrow's reader, for these chunks only."""
        parts, size = {}, size_of(self.path)
        if spans := sorted((_start(chunk), chunk.total_compressed_size) for chunk in chunks):
            with self._reader() as read:
                for start, length in spans:
                    if 0 <= start <= start + length <= size:
                        parts[start] = read(start, length + _SPARE_BYTES)
        try:
            yield pyarrow.parquet.ParquetFile(
                _FetchedParts(parts, size),
                metadata=self._footer,
                page_checksum_verification=True,
                pre_buffer=False,
                coerce_int96_timestamp_unit=self._unit,
                **options,
            )
        except _DAMAGE as error:
            raise self._damaged(error, place) from None

    def _damaged(self, error: Exception, place: str = "") -> ValueError:
        cause = str(error).strip().rstrip(".")
        return ValueError(f"{self.path} is not Parquet, or is damaged{place}: {cause}.")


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
