"""The public readers of lines and of tar shards."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxdata._dataset import Dataset
from jaxdata._sources import file_source
from jaxdata._sources.corpora import sources
from jaxdata._sources.corpora.text import TextLines
from jaxdata._sources.corpora.webdataset import WebDataset
from jaxdata._storage import compression, file_sets, paths
from jaxdata._storage.paths import Paths
from jaxdata._verbs import checks, streams

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MOST_IN_BRACES = 1_000_000


def read_text_lines(
    pattern: Paths, *, encoding: str | None = None, skip_bad: bool = False
) -> Dataset:
    """Each line of text files as a `str`, without its line end. Empty lines are kept.

    Plain files are indexed. If any file is compressed, the Dataset is a stream.

    Args:
        pattern: A file, a folder, a glob, an fsspec URL, or a list of them.
        encoding: For files with no byte order mark. None is UTF-8.
        skip_bad: Checks every line now, and leaves out those that are not UTF-8.
    """
    source = _source(TextLines(encoding), pattern, "", skip_bad)
    return file_source.dataset(source) if isinstance(source, sources.Indexed) else source


def read_json_lines(
    pattern: Paths,
    *,
    columns: Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    skip_bad: bool = False,
) -> Dataset:
    """One element for each line of JSON. Objects become dicts, and lists become arrays.

    Fields are int64, float64, bool or text, in the form that `read_parquet` gives. What is null or
    absent is NaN, `""` or an empty array. A list of objects is a dict of arrays of one length, and
    what fits no array there, such as the tool calls of a chat's messages, is JSON text.

    The fields are learned at the start from all lines, or past 100,000 lines or 64 MiB from a
    sample; in plain files, any that it leaves open are then looked for in the other lines. A
    stream's sample is its first 100,000 lines or 16 MiB, and a field that is always null there is
    text. A line that contradicts the sample is an error that names the argument to pass.

    Args:
        pattern: As in `read_text_lines`, like `encoding`.
        columns: The keys to keep, where `"a/b"` names a nested one. None keeps all.
        dtypes: A NumPy dtype or `str` for some fields. For objects and lists of lists, `str`
            gives JSON text.
        fill: A value for the missing cells of some fields. Integers then stay integers.
        skip_bad: Learns the fields from every line, and leaves out the lines that are damaged.
    """
    from jaxdata._sources.corpora.json_lines import JsonLines  # pyarrow is slow to import.

    layout = JsonLines(_names(columns), dtypes, fill, encoding, skip_bad)
    usual = rf"\.(jsonl|ndjson|jsonlines){compression.SUFFIX}$"
    source = _source(layout, pattern, usual, skip_bad)
    return file_source.dataset(source) if isinstance(source, sources.Indexed) else source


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
    layout = WebDataset(_names(columns), checks.flag(parse, "parse"))
    source = _source(layout, pattern, rf"\.(tar{compression.SUFFIX}|tgz)$", skip_bad)
    return file_source.dataset(source) if isinstance(source, sources.Indexed) else source


def _source(
    layout: sources.Layout, pattern: Paths, usual: str, skip_bad: bool
) -> sources.Indexed | Dataset:
    skip_bad = checks.flag(skip_bad, "skip_bad")
    names = file_sets.find([n for item in paths.items(pattern) for n in _unbraced(item)], usual)
    codecs = [compression.codec_of(compression.head(name, 16)) for name in names]
    if not any(codecs):
        return sources.Indexed(layout, names, skip_bad)
    if skip_bad:
        raise ValueError(
            "Compressed files are read as a stream, which cannot be checked beforehand. "
            "In place of skip_bad=True, add ignore_errors()."
        )
    return Dataset(streams.Generate(sources.Streamed(layout, names, codecs)))


def _unbraced(pattern: str) -> Iterator[str]:
    """As a shell expands `{08..10}` and `{a,b}`."""
    match = _BRACES.search(pattern)
    if match is None or os.path.exists(pattern):
        yield pattern
        return
    first, last, listed = match.groups()
    if listed:
        choices = listed.split(",")
    elif 0 <= int(last) - int(first) < _MOST_IN_BRACES:
        width = len(first) if first.startswith("0") else 0
        choices = [str(number).zfill(width) for number in range(int(first), int(last) + 1)]
    else:
        raise ValueError(f"{match[0]} must rise, and span under {_MOST_IN_BRACES:,} files.")
    for choice in choices:
        yield from _unbraced(pattern[: match.start()] + choice + pattern[match.end() :])


def _names(columns: Any) -> list[str] | None:
    if columns is None:
        return None
    names = [columns] if isinstance(columns, str) else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"columns must be a list of at least one name. Got {columns!r}.")
    return names
