"""The index file that `jaxdata prepare` leaves in a folder of data, for other machines."""

import collections
import contextlib
import hashlib
import os
import pathlib
import tempfile
from collections.abc import Iterable
from typing import Any

from jaxdata._sources.formats import index_file
from jaxdata._sources.formats.fetching import of_indexes
from jaxdata._sources.formats.index import Index
from jaxdata._sources.formats.index_file import STORED_PAGE, Entry
from jaxdata._storage import faults, files, paths, writing

NAME = ".jaxdata-index"
"""No glob or folder gives a hidden file."""

_HEAD_BYTES = 1 << 15
_WHOLE_BYTES = 1 << 24  # Up to this, one trip to a store costs less than one for each page.
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 14


def use(indexes: Iterable[Index]) -> None:
    """Gives each the entry beside its file, if there is one for this version of it."""
    for name, own in _by_folder(indexes).items():
        name, head = _opened(name)
        entries = index_file.entries(head)
        for index in own:
            if (found := entries.get(index.key)) and _is_of(found[0], index):
                index.use(name, *found, head)


def write(indexes: Iterable[Index], pages_of: Any) -> list[str]:
    """The names written. What they had for other files stays. `pages_of` takes an index."""
    folders = _by_folder(index for index in indexes if "damage" not in _entry(index).facts)
    for name, own in folders.items():
        new = {index.key: index for index in own}
        (old_name, head), replaced = _opened(name), {_file_of(key) for key in new}
        old = index_file.entries(head)
        old = {key: found for key, found in old.items() if _file_of(key) not in replaced}
        entries = {key: entry for key, (entry, _) in old.items()}
        for key, index in new.items():
            proof = {} if index.path.remote else {"copy": [*_inode(index), _sampled(index)]}
            entries[key] = _entry(index)._replace(facts=_entry(index).facts | proof)
        with tempfile.TemporaryDirectory() as folder:
            with open(whole := pathlib.Path(folder, "index"), "wb") as file:
                file.write(index_file.header(entries))
                for entry, start in old.values():
                    size = entry.pages * STORED_PAGE
                    file.write(of_indexes([(old_name, start, start + size)])[0].ljust(size))
                for key, index in new.items():
                    file.write(index_file.stored(key, pages_of(index)))
            writing.put(name, whole)
    return list(folders)


def _by_folder(indexes: Iterable[Index]) -> dict[str, list[Index]]:
    folders = collections.defaultdict(list)
    for index in indexes:
        if not index.path.remote:
            folders[os.path.dirname(index.path)].append(index)
        elif index.name() and "::" not in index.path:
            folders[index.path.partition("?")[0].rpartition("/")[0]].append(index)
    return {paths.join(paths.like(own[0].path, f), NAME): own for f, own in folders.items()}


def _opened(name: str) -> tuple[str, bytes]:
    """The name pinned, and at least the header, if there is one."""
    with contextlib.suppress(*faults.ABSENT, PermissionError):
        name = files.pin(name)
        size = name.size or 0
        [head] = of_indexes(
            [(name, 0, size if name.remote and size <= _WHOLE_BYTES else _HEAD_BYTES)]
        )
        if len(head) < index_file.sealed_size(head) <= size:
            head += of_indexes([(name, len(head), index_file.sealed_size(head))])[0]
        return name, head
    return name, b""


def _is_of(entry: Entry, index: Index) -> bool:
    """A local file with the same size and time may be a copy, or may have been written in place."""
    if index.path.remote:
        return True
    (inode, changed, sampled), now = entry.facts["copy"], _inode(index)
    return changed == now[1] or (inode != now[0] and sampled == _sampled(index))


def _inode(index: Index) -> tuple[int, int]:
    status = os.stat(index.path)
    return status.st_ino, status.st_ctime_ns


def _sampled(index: Index) -> str:
    """A CRC would not do, since gzip files end in their own."""
    last = max(index.path.stamp[1] - _SAMPLE_BYTES, 0)
    starts = sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES)})
    spans = [(index.path, start, start + _SAMPLE_BYTES) for start in starts]
    return hashlib.sha256(b"".join(files.read_ranges(spans))).hexdigest()[:16]


def _entry(index: Index) -> Entry:
    assert index.entry is not None
    return index.entry


def _file_of(key: str) -> str:
    return "/".join(key.split("/")[:2])
