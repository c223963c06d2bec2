"""Digests of a few records of each source, by which a state knows the data that it was made on.

They take constant time, and hold no path. What cannot be read, or comes out otherwise each time,
has no digest, and only what two sides both have is compared.
"""

import contextlib
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.stream import Stream
from jaxdata._elements import columns, trees
from jaxdata._elements.columns import Column, Columns
from jaxdata._storage import paths
from jaxdata._storage.files import size_of
from jaxdata._threads import user_lock
from jaxdata._verbs import hashing
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Stage

Digests = dict[str, str]
"""By the names of fields. Other names start with `#`."""

RECORDS = 16
INNER_RECORDS = 3
_FILES_FOR_A_RECORD = 16
_MOST_FIELDS = 32
_FILE_HEAD_BYTES = 1 << 16
# A source that seldom draws can agree with itself by chance, but hardly this often.
_CONFIRMATIONS = 4
_FOLDER = re.compile(r"^(/|\w+://)[^\n]*/|^\S*/(?=[^/]*\.\w+$)", re.ASCII)


def roots(stage: Stage) -> list[BuiltinSource | Stream]:
    """What the recipe reads, through its caches too."""
    ends: list[Any] = [step for step in stage.lineage() if not step.made_from]
    return [end.stream if end.is_stream else end.source for end in ends]


def of(stage: Stage, count: int) -> list[Digests]:
    """For each of the `roots`."""
    found: list[Digests] = []
    with user_lock.released():
        for step in stage.lineage():
            if isinstance(step, Generate):
                found.append(_of_stream(step.stream, count))
            elif not isinstance(step, Read):
                continue
            elif step.origin is None:
                found.append(_of_source(step.source, count))
            elif seeds := cast(Any, step.source).frozen_seeds():
                found[-1]["#the seeds that its cache was built with"] = checksum(seeds)
    return found


def of_repeatable(stage: Stage) -> list[tuple[str, Digests]]:
    """By the name of each source or cache. There are none for a source that could draw."""
    found = []
    for step in stage.walk():
        if isinstance(step, Generate) and (dealt := step.stream.dealt_paths()) is not None:
            # A host opens only its own lanes' files. Sizes are in the recipe, and may all be alike.
            names = list(map(paths.base, dealt))
            found.append((step.describe(), {"#the names of its files": checksum(names)}))
        elif isinstance(step, Generate):
            found.append((step.describe(), _of_stream(step.stream, RECORDS)))
        elif isinstance(step, Read):
            known = _is_repeatable(step.source)
            found.append((step.describe(), _of_source(step.source, RECORDS) if known else {}))
    return found


def _is_repeatable(source: BuiltinSource) -> bool:
    return bool(source.instant or len(source.files()))


def difference(saved: Sequence[Digests], count: int, recipe: Callable[[], Stage]) -> str | None:
    """What has changed, in words. `recipe` is called again to see whether it draws."""
    stage = recipe()
    now = of(stage, count)
    names = {(i, name) for i, own in enumerate(now) for name in changed(saved[i], own)}
    for _ in range(_CONFIRMATIONS):
        if names:
            again = of(recipe(), count)
            names = {(i, name) for i, name in names if again[i].get(name) == now[i][name]}
    if not names:
        return None
    index, name = max(names)
    what = name[1:] if name.startswith("#") else f"the values of {name}"
    return f"{what} differ in {roots(stage)[index].name}"


def changed(saved: Digests, now: Digests) -> list[str]:
    before, after = ({k: v for k, v in d.items() if k[:1] != "#"} for d in (saved, now))
    if before and before.keys().isdisjoint(after):  # Renamed, unless no values are the same.
        pairs = itertools.product(before.values(), after.values())
        if after and not any(itertools.starmap(_agree, pairs)):
            return list(after)
    return [name for name in saved.keys() & now.keys() if not _agree(saved[name], now[name])]


def _agree(first: str, second: str) -> bool:
    """Each is a checksum, or the two numbers of floats, or for whole floats all three."""
    ours, theirs = first.split(), second.split()
    if 1 in (len(ours), len(theirs)) or len(ours) == len(theirs) == 3:
        return ours[0] == theirs[0]
    size, blend, other_size, other_blend = map(float, ours[-2:] + theirs[-2:])
    tolerance = 3 * 0.1 ** min(len(each[-1].partition(".")[2]) for each in (ours, theirs))
    return abs(size - other_size) <= tolerance * size and abs(blend - other_blend) <= tolerance


def _of_source(source: BuiltinSource, count: int) -> Digests:
    found: Digests = {}
    # Whatever cannot be read is reported when its turn comes, and must not cost a checkpoint.
    with contextlib.suppress(Exception):
        found |= _of_sizes(source, count)
    with contextlib.suppress(Exception):
        indices = np.array(_spread(len(source), count), np.int64)
        fields = _of_records(source.sample(indices)) if len(indices) else {}
        if fields and not _is_repeatable(source):
            fields = dict(fields.items() & _of_records(source.sample(indices)).items())
        found |= sorted(fields.items())
    return found


def _of_stream(stream: Stream, count: int) -> Digests:
    """A generator has no identity. It may be one that can be read only once, so it is not run."""
    parts, total = [], 0
    with contextlib.suppress(Exception):
        if stream.identity() is not None:
            for piece in stream.pieces(None, lambda _: None):
                parts.append(columns.part(piece.rows, 0, count - total))
                if (total := total + len(piece.marks)) >= count:
                    break
            return _of_records(columns.merge(parts, None, stream.name))
    return {}


def _of_sizes(source: BuiltinSource, count: int) -> Digests:
    """Its name keeps it from being compared with the same records in another kind of file."""
    if not len(files := source.files()):
        return {}
    most = count if paths.is_url(files[0]) else count * _FILES_FOR_A_RECORD
    sizes = [size_of(files[index]) for index in _spread(len(files), most)]
    suffix = os.path.splitext(paths.base(files[0]))[1]
    kind = suffix if suffix[1:].isalpha() else ""
    return {f"#the sizes of {len(files)} {kind} files".replace("  ", " "): checksum(sizes)}


def _spread(length: int, most: int) -> list[int]:
    count = min(length, most)
    return [i * (length - 1) // max(count - 1, 1) for i in range(count)]


def _of_records(records: Columns) -> Digests:
    leaves, treedef = jax.tree.flatten(records)
    fields = zip(trees.field_names(treedef), leaves, strict=True)
    found: Digests = {}
    for name, column in sorted(fields, key=lambda field: checksum(field[0]))[:_MOST_FIELDS]:
        found |= _of_field(name, column)
    return found


def _of_field(name: str, column: Column) -> Digests:
    rows = columns.rows_of(column)
    sizes, items = [row.size for row in rows], np.concatenate([row.ravel() for row in rows])
    if items.dtype.hasobject:
        if len(items) == len(rows) and all(isinstance(x, str) and os.path.isfile(x) for x in items):
            return {f"#the files that {name} names": checksum(list(map(_file_head, items)))}
        return {name: checksum([sizes, *_of_texts(items)])}
    rough = ""
    if jax.dtypes.issubdtype(items.dtype, np.inexact):
        is_precise = items.dtype.itemsize >= 4
        items = np.nan_to_num(items.real.astype(np.float64), nan=-(2**62)).clip(-(2**62), 2**62)
        rough = _of_floats(np.where(np.abs(items) < 2**62, items, 0), is_precise)
        if (items != items.round()).any():
            return {name: rough}
    exact = checksum([sizes, zlib.crc32(items.astype("<i8").tobytes())])
    return {name: f"{exact} {rough}".strip()}


def _of_floats(values: np.ndarray, is_precise: bool) -> str:
    """Two numbers that rounding hardly moves. They may differ by 3 in their last digit."""
    weights = hashing.fractions(0, np.arange(len(values))) * 2 - 1
    size = float(np.sqrt((values * values).sum())) or 1.0
    # Times and places lie close together, so only their later digits tell them apart.
    is_narrow = len(values) and np.ptp(values) < 0.1 * np.abs(values).max()
    digits = 6 if is_precise and is_narrow else 4
    return f"{size:.{digits}e} {(weights * values).sum() / size:.{digits}f}"


def _file_head(name: str) -> tuple[int, int]:
    with open(name, "rb") as file:
        return os.path.getsize(name), zlib.crc32(file.read(_FILE_HEAD_BYTES))


def _of_texts(items: np.ndarray) -> Iterator[int]:
    """A path counts without its folder, or if names repeat, without what all folders share."""
    short = {item: _FOLDER.sub("", item) for item in items if isinstance(item, str)}
    if len(set(short.values())) < len(short):
        shared = os.path.commonprefix(list(short)).rfind("/") + 1  # noqa: RUF071
        short = {item: item[shared:] for item in short}
    for item in items:
        data = short[item].encode("utf-8", "surrogatepass") if isinstance(item, str) else item
        yield zlib.crc32(data) if isinstance(data, bytes) else 0


def checksum(value: Any) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"
