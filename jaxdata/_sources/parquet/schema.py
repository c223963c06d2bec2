"""The rows of each Parquet file in the form that a survey of them found."""

import copy
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._elements import columns
from jaxdata._elements.arrow import arrow_columns, arrow_types
from jaxdata._elements.columns import Columns
from jaxdata._sources.parquet import partitions, survey
from jaxdata._sources.parquet.file import ParquetFile
from jaxdata._storage.faults import Refused

_is = pa.types


class ParquetSchema:
    """A file that the survey passed over, and that does not fit, is refused when it is read."""

    def __init__(self, table: partitions.ParquetTable, choices: survey.Choices) -> None:
        self._survey = found = survey.of(table, choices)
        fields = [*found.matching.fields, *found.keys]
        self._dtypes, fill = (survey.by_field(given, fields) for given in choices[1:])
        self._numbers = {str(file.path): number for number, file in enumerate(table.files)}
        self._keys, self._types = {}, found.types
        for field, key in found.keys.items():
            self._keys[field] = partitions.key_column(table.keys[key], field in self._dtypes)
            self._types = self._types.append(pa.field(field, self._keys[field].type))
            found.stats.see(self._keys[field], field)
        dtypes = self._dtypes | dict.fromkeys(found.whole, columns.WHOLE)
        self._converter = arrow_columns.RecordConverter(
            pa.struct(self._types), found.stats, dtypes, fill
        )
        self.spec: Any = self._converter.spec

    @property
    def row_bytes(self) -> float:
        """About how much a row takes when decoded."""
        return sum(self._survey.row_bytes.get(field, 0) for field in self._types.names)

    def only(self, field: str) -> "ParquetSchema":
        narrow = copy.copy(self)
        narrow.spec, narrow._types = (
            {field: self.spec[field]},
            pa.schema([self._types.field(field)]),
        )
        return narrow

    def decode(self, file: ParquetFile, group: int) -> pa.Table:
        """In one piece, and of the types that all files share, but for dictionaries of text."""
        names, rows, cells = self._survey.matching.names_in(file), file.groups[group], {}
        own = {field: names[field] for field in self._types.names if field in names}
        table = file.read(group, list(own.values())) if own else None
        for field in self._types:
            if field.name in self._keys:
                column = self._keys[field.name].take(np.full(rows, self._numbers[file.path]))
            elif table is not None and field.name in own:
                column = self._conformed(file, field, table[own[field.name]], own[field.name])
            else:
                column = pa.nulls(rows, field.type)
            cells[field.name] = column
        return pa.table(cells)

    def _conformed(self, file: ParquetFile, field: Any, column: Any, name: str) -> Any:
        stored = file.schema.field(name).type
        if (
            self._survey.is_sample
            and not self._fits(field, stored)
            and survey.has_values(file, name)
        ):
            numbers = survey.has_numbers(stored) and survey.has_numbers(field.type)
            raise Refused(
                f"Cannot read {file.path}: column {field.name!r} is {stored}, but {field.type} in "
                f"the files that were sampled. Choose one type, as in dtypes={{{field.name!r}: "
                f"{'float' if numbers else 'str'}}}."
            )
        coded = _is.is_dictionary(column.type) and column.num_chunks == 1
        if (arrow_types.plain(column.type) if coded else column.type) != field.type:
            try:
                column = pa.chunked_array(
                    [arrow_columns.cast(c, field.type) for c in column.chunks]
                )
            except pa.ArrowException as error:
                raise Refused(
                    f"Cannot read {file.path}: column {field.name!r} does not fit in "
                    f"{field.type}, as other files need ({error}). Choose its type in dtypes."
                ) from None
        return column.combine_chunks() if column.num_chunks > 1 else column

    def _fits(self, field: Any, stored: Any) -> bool:
        """Whether the field would be the same had a file with this type been in the sample."""
        if field.name in self._dtypes and not field.type.num_fields:
            return True
        if not arrow_types.tensors(stored, field.name).items() <= self._survey.stats.shapes.items():
            return False
        if _is.is_integer(stored) and _is.is_floating(field.type):
            return field.name in self._survey.whole
        return survey.unified(field.type, arrow_types.plain(stored)) == field.type

    def columns(self, rows: pa.Table) -> Columns:
        cells = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in rows.columns]
        return self._converter(pa.StructArray.from_arrays(cells, rows.column_names))
