"""The public readers of tables. Each imports its source when called, since pyarrow is slow to."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxdata._dataset import Dataset
from jaxdata._storage.paths import Paths


def read_csv(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | Any = None,
    fill: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | Sequence[int] | None = None,
    keep_all: bool = False,
) -> Dataset:
    """A dict of cells for each row: int64, float64, bool, datetime64 or text.

    None means detected. Where a file can be read in two ways, the error gives the line and the
    argument that settles it. The first row under any titles is the header, unless it looks like
    data. Empty rows, comments and repeats of the header are left out. A last row that sums up the
    others, or holds only a note, is an error until `skip_rows` or `keep_all` settles it.

    A whole column decides its dtype. Spaces around a cell are dropped, and those in quotes kept.
    Numbers with zeros in front, or too long for 64 bits, stay text. Times with a zone become UTC.
    Among values, an empty cell, `NA`, `null`, `?`, `-` or a spreadsheet's error is missing. That
    is NaN, which makes the column float64, or NaT. An integer that such a column would round, here
    or on the device, is an error. Among text, only an empty cell is missing, and it is "".

    Args:
        path: A file, compressed or not, a folder, a glob, an fsspec URL, or a list of them.
        columns: The columns to read; case and spaces do not matter. For a file with no header,
            a name for each column; if all its cells are text, pass `skip_rows=0` too.
        dtypes: A dict from a column to a NumPy dtype, `str`, or a date format such as
            `"%d/%m/%Y"`; or one of those for all columns. A dtype of numbers drops a unit that
            all cells share, as in `$12.50` or `5 kg`.
        fill: A value for the missing cells of some columns. Integers then stay integers.
        delimiter: What separates cells. `" "` is any run of spaces and tabs.
        decimal: `"."` or `","`. The other is then taken to group thousands. A comma is detected
            only in a file of semicolons, or where some cell, such as `-1,5`, can be no list.
        encoding: A Python codec, such as `"cp1251"`. Unicode is detected, and so is Western
            Windows text if chardet's reading of it agrees.
        skip_rows: How many lines precede the header; or a list of all lines to leave out of each
            file, counted from 0, or from -1 at the end. `[]` keeps a row that looks like a footer.
        keep_all: Keeps such a row though `skip_rows` leaves out other lines under the header.
    """
    from jaxdata._sources import file_source
    from jaxdata._sources.tables import csv_options, csv_source

    options = csv_options.check(columns, dtypes, delimiter, decimal, encoding, skip_rows, keep_all)
    return file_source.dataset(csv_source.Csv(path, options, fill))


def read_parquet(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dict of cells for each row, in the file's dtypes. Lists are arrays, and structs dicts.

    A list of structs is a dict of arrays. Lists within it that differ in length, such as the tool
    calls of a chat's messages, are JSON text. Decimals are float64, and times with a zone are UTC.
    Files may differ in the width of a type, and a column that is null or empty in one of them has
    the type that the others give it. Page checksums are checked where the writer stored them.

    A null number is NaN, which makes its column float64; a null date is NaT; null text is "". An
    integer that such a column would round, here or on the device, is an error.

    Args:
        path: A file, a folder, a glob, an fsspec URL, or a list of them. Subfolders named
            `key=value` add a column. Of a Delta table, only the current files are read, which
            needs the extra `delta`. One with deletion vectors or column mapping is refused.
        columns: The columns to read; case and spaces do not matter.
        dtypes: A NumPy dtype or `str` for some columns, where `"a/b"` names a nested one. For
            structs and lists of lists, `str` gives JSON text.
        fill: A value for the nulls and NaNs of some columns. Integers then stay integers.
    """
    from jaxdata._sources import file_source
    from jaxdata._sources.tables import parquet_source

    return file_source.dataset(parquet_source.Parquet(path, columns, dtypes, fill))
