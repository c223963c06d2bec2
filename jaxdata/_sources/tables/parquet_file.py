"""One Parquet file, read a row group at a time."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from jaxdata._runtime import paths
from jaxdata._sources.formats import compression, limits, signatures
from jaxdata._sources.formats.content import Content, Spool
from jaxdata._sources.tables import arrow_columns


class ParquetFile:
    """It is open only during a call."""

    def __init__(self, path: str, spool: Spool) -> None:
        self.path = path
        # Simple web servers cannot serve a part of a file.
        self._copy = Content(path, None, spool) if path.startswith("http") else None
        self._footer = None
        self._stamp = None if paths.is_url(path) else paths.stamp(path)
        if not self._copy:
            signatures.refuse_others(path, compression.head(path, signatures.HEAD), "parquet")
        with self._open() as file:
            self._footer, self.schema = file.metadata, file.schema_arrow
            self.groups = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
            if min(self.groups, default=0) < 0 or sum(self.groups) != file.metadata.num_rows:
                raise OSError("its footer's counts of rows disagree")

    @functools.cached_property
    def _leaves(self) -> dict[str, range]:
        """The numbers of the stored columns that make up each of the table's."""
        ranges, start = {}, 0
        for field in self.schema:
            ranges[field.name] = range(start, start + _count_leaves(field.type))
            start = ranges[field.name].stop
        return ranges

    def _chunks(self, group: int, name: str) -> list[Any]:
        assert self._footer is not None
        return [self._footer.row_group(group).column(i) for i in self._leaves[name]]

    def nbytes(self, group: int, names: Sequence[str]) -> int:
        """About how much a row group takes when decoded. Refuses one that is too large."""
        with self._named_errors():
            size = sum(
                max(chunk.total_uncompressed_size, 8 * max(chunk.num_values, self.groups[group]))
                for name in names
                for chunk in self._chunks(group, name)
            )
        if size > limits.ROW_GROUP_BYTES:
            raise limits.Refused(
                f"Row group {group} of {self.path} would take {size:,} bytes, and the limit is "
                f"{limits.ROW_GROUP_BYTES:,}. Read fewer columns, or write smaller row groups."
            )
        return size

    def null_paths(self, name: str, field: str) -> set[tuple[str, ...]]:
        """The leaves of a column that have nulls. It is read only if statistics do not tell."""
        found: set[tuple[str, ...]] = set()
        for group in range(len(self.groups)):
            with self._named_errors():
                counts = [_null_count(chunk) for chunk in self._chunks(group, name)]
            if self.groups[group] and any(count != 0 for count in counts):
                if (
                    None not in counts
                    and not arrow_columns.plain_type(self.schema.field(name).type).num_fields
                ):
                    return {(field,)}
                for chunk in self.read(group, [name]).column(0).chunks:
                    found |= arrow_columns.null_paths(chunk, (field,))
        return found

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        with self._open(f" in row group {group}") as file:
            # By number, since pyarrow takes a dot in a name to be a path into a struct.
            leaves = [i for name in names for i in self._leaves[name]]
            table = file.reader.read_row_group(group, leaves, use_threads=False).select(names)
            table.validate(full=True)
            if len(table) != self.groups[group]:
                raise OSError(f"it has {len(table)} rows, not {self.groups[group]}")
            return table

    @contextlib.contextmanager
    def _open(self, place: str = "") -> Iterator[Any]:
        copy = self._copy
        stream: Any = pa.BufferReader(copy.view()) if copy else paths.open_file(self.path)
        with stream, self._named_errors(place):
            self._check_unchanged(stream)
            yield pyarrow.parquet.ParquetFile(
                stream,
                metadata=self._footer,
                page_checksum_verification=True,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # In nanoseconds, the year 9999 wraps around.
            )

    def _check_unchanged(self, stream: Any) -> None:
        """The old footer would make nonsense of new bytes. A copy has the same footer."""
        if self._footer is None or self._stamp is None or paths.stamp(self.path) == self._stamp:
            return
        if not pyarrow.parquet.read_metadata(stream).equals(self._footer):
            raise limits.Refused(
                f"{self.path} has changed since it was opened. Make the Dataset again."
            )

    @contextlib.contextmanager
    def _named_errors(self, place: str = "") -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError, LookupError) as error:
            cause = str(error).strip().rstrip(".")
            raise ValueError(
                f"{self.path} is not Parquet, or is damaged{place}: {cause}."
            ) from None


def _null_count(chunk: Any) -> int | None:
    if chunk.physical_type not in ("BOOLEAN", "INT32", "INT64"):
        return 0  # It would not change the dtype.
    statistics = chunk.statistics
    return statistics.null_count if statistics is not None and statistics.has_null_count else None


def _count_leaves(kind: pa.DataType) -> int:
    kind = arrow_columns.plain_type(kind)
    return sum(_count_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1
