"""Which whole documents share a row.

A plan is made for the lengths alone, so it fits the documents in any order, and always has the same
number of rows. It names each by its *slot*: its place once all are sorted by length.

Users' runs depend on every choice here, and tests/streams/test_packing.py pins them.
"""

import operator
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._elements import sequences
from jaxdata._verbs import hashing
from jaxdata._verbs.pack.layout import Pieces

_CHUNK = 1 << 18
_CANDIDATES, _PAIRED = 512, 4
_RARE = 64
_HASHED = 4096


class Order(NamedTuple):
    """Documents in one order: the one in each slot, and a key that follows from that order."""

    documents: np.ndarray
    key: np.ndarray


class RowPlan:
    """Patterns, each for some rows. Row j of a pattern holds the slots `members + j`."""

    def __init__(self, lengths: np.ndarray, limits: np.ndarray) -> None:
        """`lengths` has an axis of fields, and one of documents. Empty ones get no row."""
        self._size = int(limits.max())
        if len(lengths) == 1 or (limits.min() == self._size and (lengths == lengths[0]).all()):
            self._counts: np.ndarray | None = _histogram(lengths[0])
            patterns = list(_by_length(self._counts, self._size))
        else:
            self._counts = None
            patterns = [(1, row) for row in _by_fields(lengths[:, np.lexsort(lengths)], limits)]
        self._rows = sequences.running(np.array([repeats for repeats, _ in patterns]))
        self._bounds = sequences.running(np.array([len(slots) for _, slots in patterns]))
        self._members = np.array([slot for _, slots in patterns for slot in slots], np.int64)
        self.rows = int(self._rows[-1])

    def order(self, lengths: np.ndarray) -> Order:
        """For the same documents in any order."""
        key = hashing.fold(zlib.crc32(lengths[:, :_HASHED].astype("<i8").tobytes()))
        if self._counts is None:
            return Order(np.lexsort(lengths), key)
        return Order(_sorted(lengths[0], self._counts), key)

    def pieces(self, order: Order, rows: np.ndarray) -> Pieces:
        """The patterns go from long documents to short, so the rows are taken at random."""
        rows = hashing.permute(rows, self.rows, order.key)
        pattern = np.searchsorted(self._rows, rows, side="right") - 1
        counts = self._bounds[pattern + 1] - self._bounds[pattern]
        owners = np.repeat(np.arange(len(rows)), counts)
        slots = self._members[sequences.ranges(self._bounds[pattern], counts)]
        documents = order.documents[slots + (rows - self._rows[pattern])[owners]].astype(np.int64)
        documents = documents[np.lexsort((documents, owners))]
        return Pieces(owners, documents, np.zeros_like(owners), np.full_like(owners, self._size))


def _chunks(sizes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((start, sizes[start : start + _CHUNK]) for start in range(0, len(sizes), _CHUNK))


def _histogram(sizes: np.ndarray) -> np.ndarray:
    bins = int(sizes.max()) + 1
    each = (np.bincount(chunk, minlength=bins) for _, chunk in _chunks(sizes))
    return sum(each, np.zeros(bins, np.int64))


def _sorted(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A stable argsort that needs no more memory than its narrow result."""
    order = np.empty(len(sizes), np.min_scalar_type(len(sizes)))
    free = np.cumsum(counts) - counts
    for start, chunk in _chunks(sizes):
        own = np.bincount(chunk, minlength=len(counts))
        ranked = np.argsort(chunk.astype(np.min_scalar_type(len(counts))), kind="stable")
        order[sequences.ranges(free, own)] = ranked + start
        free += own
    return order


def _by_length(counts: np.ndarray, size: int) -> Iterator[tuple[int, list[int]]]:
    """Fills a row with the longest documents that fit, until one or two more fill it exactly.

    A pattern is used as often as the documents allow, so the time hardly depends on their number.
    A row takes a rare length twice only if nothing else fits: in a stream that repeats, the two may
    be one document.
    """
    left, slots, top = counts.tolist(), (np.cumsum(counts) - counts).tolist(), len(counts) - 1
    # Bit n is set while a document of length n is left. In the mirror, that is bit top - n.
    present = int.from_bytes(np.packbits(counts > 0, bitorder="little").tobytes(), "little") & ~1
    mirror = int(f"{present:0{top + 1}b}"[::-1], 2)

    is_rare = (counts <= _RARE).tolist()

    def flip(length: int) -> None:
        nonlocal present, mirror
        present, mirror = present ^ 1 << length, mirror ^ 1 << top - length

    while present:
        room, pattern, resting = size, dict[int, int](), list[int]()
        while True:
            if not (fitting := present & (2 << room) - 1 if room < top else present):
                for length in resting:
                    flip(length)
                if not resting or min(resting) > room:
                    break
                resting = []
                continue
            length = fitting.bit_length() - 1
            if pattern and length < room <= 2 * length:
                partners = mirror >> top - room if room <= top else mirror << room - top
                half = room // 2
                shorter = half - (room % 2 == 0 and (left[half] < 2 or is_rare[half]))
                # The most even pair spares the short documents, which fill other gaps.
                length = ((fitting & partners & (2 << shorter) - 1) or fitting).bit_length() - 1
            copies = 1 if is_rare[length] else max(min(room // length - 2, left[length]), 1)
            room -= length * copies
            pattern[length] = pattern.get(length, 0) + copies
            left[length] -= copies
            if is_rare[length] or not left[length]:
                flip(length)
                resting += [length] * bool(left[length])
        repeats, members = (
            1 + min([left[n] // copies for n, copies in pattern.items()]),
            list[int](),
        )
        for length, copies in pattern.items():
            left[length] -= (repeats - 1) * copies
            if repeats > 1 and not left[length]:
                flip(length)
            members += range(slots[length], slots[length] + copies * repeats, repeats)
            slots[length] += copies * repeats
        yield repeats, members


def _by_fields(lengths: np.ndarray, limits: np.ndarray) -> Iterator[list[int]]:
    """Fills rows whose fields differ in length.

    A row begins with the largest of a few candidates, goes on with documents that are long where
    it has most room, and ends with the pair of candidates that fills it best.
    """
    slots = np.flatnonzero(lengths.any(axis=0))
    slots, own = slots[np.argsort(hashing.fold(slots))], lengths[:, slots].astype(np.int64)
    if not len(slots):
        return
    typical = np.maximum(own.sum(axis=1) // len(slots), 1)
    spare, least = (typical * 3 // 2).tolist(), own.min(axis=1).tolist()
    kinds = (lengths[:, slots] / typical[:, None]).argmax(axis=0)
    queues = [slots[kinds == field].tolist() for field in range(len(limits))]
    # The first candidate is empty, so that a pair may be one document. A spent one fits nowhere.
    candidates, sizes = [0] * _CANDIDATES, np.zeros((len(limits), _CANDIDATES), np.int32)
    worth, weights = np.zeros(_CANDIDATES, np.int64), (limits.max() * 16 // limits).tolist()
    apart, each = np.triu(np.ones((_PAIRED, _CANDIDATES), bool), 1), lengths.T

    def take(number: int, room: list[int]) -> list[int]:
        """Gives the room that is left, and puts another in the candidate's place."""
        rest, queue = list(map(operator.sub, room, sizes[:, number].tolist())), max(queues, key=len)
        if queue:
            candidates[number] = queue.pop()
            sizes[:, number] = size = each[candidates[number]].tolist()
            worth[number] = sum(map(operator.mul, size, weights))
        else:
            sizes[:, number], worth[number] = limits + 1, 0
        return rest

    for number in range(1, _CANDIDATES):
        take(number, spare)
    units = typical.tolist()
    while worth[largest := int(worth.argmax())]:
        row, room = [candidates[largest]], take(largest, limits.tolist())
        while True:
            relative = list(map(operator.truediv, room, units))
            queue = queues[relative.index(max(relative))] or max(queues, key=len)
            rest = queue and list(map(operator.sub, room, each[queue[-1]].tolist()))
            if not rest or any(map(operator.lt, rest, spare)):
                break
            row.append(queue.pop())
            room = rest
        while all(map(operator.ge, room, least)):
            fits = apart.copy()
            for field, free in zip(sizes, room, strict=True):
                fits &= field <= free - field[:_PAIRED, None]
            if not (best := int(((worth + worth[:_PAIRED, None]) * fits).argmax())):
                break
            for number in filter(None, divmod(best, _CANDIDATES)):
                row.append(candidates[number])
                room = take(number, room)
        yield row
