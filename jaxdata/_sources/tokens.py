"""`read_tokens`: Megatron's `.bin` and `.idx`, `.npy` files, and plain arrays of tokens."""

import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._elements import columns, sequences
from jaxdata._elements.sequences import Sequences
from jaxdata._elements.trees import Spec
from jaxdata._sources.base import FileSource, dataset
from jaxdata._sources.formats import signatures
from jaxdata._storage import compression, file_sets, files, paths, urls
from jaxdata._storage.files import Pinned
from jaxdata._storage.mapped import FileRuns
from jaxdata._threads.memo import Memo

_HEAD_BYTES = 1024
_INDEX_HEAD = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_INDEX_BYTES_AT_ONCE = 1 << 26
_SAMPLED_TOKENS = 256


def read_tokens(
    pattern: paths.Paths, dtype: Any = None, *, storage_options: paths.Options = None
) -> Dataset:
    """An array of tokens for each document of Megatron's `.bin` and `.idx`, or else for each file.

    `pack` and `Dataset.from_windows` read only the tokens that they need.

    Args:
        pattern: `.bin` or `.npy` files. A `.bin` with an `.idx` beside it is Megatron's.
        dtype: The dtype of plain files, such as `"uint16"`. An `.idx`, an `.npy` and llm.c's header
            state their own.
        storage_options: For URLs, as in fsspec.
    """
    wanted = None if dtype is None else np.dtype(dtype)
    if wanted is not None and wanted.kind not in "iu":
        raise TypeError(f"dtype must be an integer one, such as 'uint16'. Got {wanted}.")
    found = file_sets.find(paths.items(pattern, storage_options), r"\.(bin|npy)$")
    return dataset(TokenFiles(_opened(found, wanted)))


class TokenFile(NamedTuple):
    data: Pinned
    dtype: np.dtype
    offset: int = 0
    """The bytes before its first token."""
    idx: Pinned | None = None
    sequences: int = 1
    documents: int = 1

    @property
    def tokens(self) -> int:
        return (files.size_of(self.data) - self.offset) // self.dtype.itemsize


def _sibling(name: str, old: str, new: str) -> str:
    """A name with another suffix, which may be followed by a URL's query."""
    start, _, end = urls.revealed(name).rpartition(paths.base(name))
    return paths.like(name, start + paths.base(name).removesuffix(old) + new + end)


def _exists(name: str) -> bool:
    return bool(urls.of(name).found) if paths.is_url(name) else os.path.lexists(name)


def _opened(found: list[str], dtype: np.dtype | None) -> list[TokenFile]:
    """An `.idx` stands for its `.bin`, unless that is there too."""
    given = set(found)
    names = [_sibling(n, ".idx", ".bin") if paths.base(n).endswith(".idx") else n for n in found]
    data = files.pin_all(
        n for n, old in zip(names, found, strict=True) if n is old or n not in given
    )
    bins = [name for name in data if paths.base(name).endswith(".bin")]
    beside = paths.looked_up([_sibling(name, ".bin", ".idx") for name in bins])
    indexes = {n: files.pin(i) for n, i in zip(bins, beside, strict=True) if _exists(i)}
    heads = files.read_ranges([(indexes.get(name, name), 0, _HEAD_BYTES) for name in data])
    opened = [
        _megatron(name, indexes[name], head) if name in indexes else _array(name, head, dtype)
        for name, head in zip(data, heads, strict=True)
    ]
    why = f"dtype is {dtype}" if dtype else f"{opened[0].data} holds {opened[0].dtype}"
    for file in opened:
        if file.dtype != (dtype or opened[0].dtype):
            raise ValueError(
                f"{file.data} holds {file.dtype}, but {why}. Read files of one dtype, and cast "
                "their rows in a map."
            )
    return opened


def _megatron(data: Pinned, index: Pinned, head: bytes) -> TokenFile:
    magic, version, code, count, ends = _INDEX_HEAD.unpack_from(head.ljust(_INDEX_HEAD.size))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise ValueError(f"{index} is not Megatron's index of integer tokens, in its mmap format.")
    if not ends or files.size_of(index) < _INDEX_HEAD.size + 12 * count + 8 * ends:
        raise ValueError(f"{index} is cut short or damaged. Copy it again.")
    return TokenFile(data, np.dtype(_MEGATRON_DTYPES[code]), 0, index, count, ends - 1)


def _array(name: Pinned, head: bytes, dtype: np.dtype | None) -> TokenFile:
    size, offset, count = files.size_of(name), 0, None
    if compression.is_named(name) or paths.base(name).lower().endswith(".npz"):
        raise ValueError(f"{name} is compressed, and tokens are read in place. Unpack it first.")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        (count,), dtype, offset = _npy(name, head)
    elif len(head) == _HEAD_BYTES and (known := _LLM_C_DTYPES.get(struct.unpack_from("<2i", head))):
        count, dtype, offset = struct.unpack_from("<3I", head)[2], np.dtype(known), _HEAD_BYTES
    elif dtype is None:
        raise ValueError(
            f"{name} has no header and no .idx beside it, so its dtype is not known. Pass the one "
            "that it was written with, as in dtype='uint16'."
        )
    if (size - offset) % dtype.itemsize or count not in (None, (size - offset) // dtype.itemsize):
        what = "whole" if count is None else f"{count:,}"
        raise ValueError(
            f"{name} has {size - offset:,} bytes of data, which are not {what} tokens of {dtype}. "
            f"It may be cut short{', or have another dtype' * (count is None)}."
        )
    return TokenFile(name, dtype, offset)


def _npy(name: str, head: bytes) -> tuple[tuple[int, ...], np.dtype, int]:
    try:
        shape, _, dtype, offset = signatures.npy_header(head)
    except ValueError:
        raise ValueError(f"The header of {name} is damaged. Copy it again.") from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise ValueError(
            f"{name} holds {dtype}{list(shape)}, and tokens are integers with one axis. For other "
            "arrays, use Dataset.from_tensor_slices(np.load(path, mmap_mode='r'))."
        )
    return shape, dtype, offset


def _ends(file: TokenFile, index: bytes) -> np.ndarray:
    """Where each document of a Megatron file ends. One may be several sequences, or none."""
    count, start = file.sequences, _INDEX_HEAD.size
    lengths = np.frombuffer(index, "<i4", count, start)
    pointers = np.frombuffer(index, "<i8", count, start + 4 * count)
    firsts = np.frombuffer(index, "<i8", file.documents + 1, start + 12 * count)
    bounds, item = sequences.running(lengths), file.dtype.itemsize
    in_order = (lengths >= 0).all() and (np.diff(firsts) >= 0).all()
    is_whole = (firsts[0], firsts[-1]) == (0, count) and (bounds[:-1] * item == pointers).all()
    if not (in_order and is_whole):
        raise ValueError(f"{file.idx} is damaged: its documents do not lie end to end.")
    if bounds[-1] * item != file.data.size:
        raise ValueError(
            f"{file.data} has {file.data.size:,} bytes, and its .idx describes "
            f"{bounds[-1] * item:,}. One of them is cut short, or they are not a pair."
        )
    return bounds[firsts[1:]]


class Tokens:
    """Those of all the files, end to end, as the values of `Sequences`."""

    def __init__(self, opened: Sequence[TokenFile]) -> None:
        self.starts = sequences.running(np.array([file.tokens for file in opened]))
        self._stored, self._runs = opened[0].dtype, FileRuns([file.data for file in opened])
        self.dtype, self.shape = self._stored.newbyteorder("="), (int(self.starts[-1]),)
        self.instant = not any(file.data.remote for file in opened)
        self._shifts = [file.offset for file in opened] - self.starts[:-1] * self.dtype.itemsize

    def joined(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        numbers = np.searchsorted(self.starts, starts, side="right") - 1
        at = starts * self.dtype.itemsize + self._shifts[numbers]
        data = self._runs.read(numbers, at, sizes * self.dtype.itemsize)
        return data.view(self._stored).astype(self.dtype, copy=False)


class TokenFiles(FileSource):
    can_be_held = False

    def __init__(self, opened: list[TokenFile]) -> None:
        super().__init__("read_tokens", [file.data for file in opened], opened[0].dtype.str)
        self._opened += [file.idx.stamp for file in opened if file.idx]
        self._files += [file.idx for file in opened if file.idx]
        self._each, self._tokens, self._memo = opened, Tokens(opened), Memo()
        self._firsts = sequences.running(np.array([file.documents for file in opened]))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def spec(self) -> Spec:
        return Spec((None,), self._tokens.dtype)

    def sequences(self) -> Sequences:
        return self._memo.get(None, lambda: Sequences(self._tokens, self._bounds()))

    def _bounds(self) -> np.ndarray:
        """It reads every index, several at a time."""
        bounds, starts = np.zeros(len(self) + 1, np.int64), self._tokens.starts
        bounds[self._firsts] = starts
        indexed = [(n, file.idx) for n, file in enumerate(self._each) if file.idx]
        largest = max((files.size_of(index) for _, index in indexed), default=1)
        step = max(_INDEX_BYTES_AT_ONCE // largest, 1)
        for first in range(0, len(indexed), step):
            numbers, names = zip(*indexed[first : first + step], strict=True)
            for n, index in zip(numbers, files.read_all(names), strict=True):
                own = slice(self._firsts[n] + 1, self._firsts[n + 1] + 1)
                bounds[own] = starts[n] + _ends(self._each[n], index)
        return bounds

    def read(self, indices: np.ndarray, most: int | None = None) -> Any:
        stored = self.sequences()
        sizes = stored.lengths(indices).clip(0, most)
        flat, ends = stored.joined(stored.bounds[indices], sizes), np.cumsum(sizes).tolist()
        return columns.stack_rows([flat[a:b] for a, b in zip([0, *ends], ends, strict=False)])

    def sample(self, indices: np.ndarray) -> Any:
        return self.read(indices, _SAMPLED_TOKENS), self.sequences().lengths(indices)

    def locate(self, index: int) -> str:
        number = int(np.searchsorted(self._firsts, index, side="right")) - 1
        file = self._each[number]
        return f"document {index - self._firsts[number]} of {file.data}" if file.idx else file.data
