"""What packed rows look like: their fields, lengths and padding."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._elements import buffers, columns, padding, sequences
from jaxdata._elements.columns import Columns
from jaxdata._elements.sequences import Sequences
from jaxdata._elements.trees import Spec, Tree, is_numeric

Documents = dict[str, Sequences]
_ADDED = ("segment_ids", "positions")
_BLOCK_TOKENS = 1 << 18


class Pieces(NamedTuple):
    """What fills some rows, in order: the stretch `begins:ends` of each of `documents`."""

    rows: np.ndarray
    documents: np.ndarray
    begins: np.ndarray
    ends: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class RowLayout:
    """The arguments of `pack`.

    Fields with lengths of their own are measured in tokens of the longest row: a token of a field
    whose rows are half as long counts twice.
    """

    length: int | dict[str, int]
    whole: bool
    too_long: str
    padding: Any

    def __post_init__(self) -> None:
        if self.too_long not in ("error", "cut", "drop"):
            raise ValueError(f"too_long must be 'error', 'cut' or 'drop'. Got {self.too_long!r}.")
        if self.too_long != "error" and not self.whole:
            raise ValueError(
                "too_long needs whole=True. Without it, a long document goes on in the next row."
            )

    def __str__(self) -> str:
        policy = "" if self.too_long == "error" else f", too_long={self.too_long!r}"
        return f"pack({self.length}{', whole=True' * self.whole}{policy})"

    @property
    def limits(self) -> np.ndarray:
        return np.array([*self.length.values()] if isinstance(self.length, dict) else [self.length])

    @property
    def size(self) -> int:
        return max(self.length.values()) if isinstance(self.length, dict) else self.length

    @property
    def block_rows(self) -> int:
        return max(_BLOCK_TOKENS // self.size, 1)

    def spec(self, element: Tree) -> Tree:
        """It also checks the element and the arguments against each other."""
        named = fields_of(element)
        for name, field in named.items():
            if not is_numeric(field.dtype):
                raise TypeError(
                    f"pack joins numbers, and {name!r} is {field}. Tokenize it or drop it in "
                    "map(..., host=True). Of a tokenizer's result, return only the ids."
                )
        joined = [name for name, field in named.items() if field.shape]
        if not joined:
            raise TypeError(f"pack needs a sequence of tokens, but the elements are {element}.")
        if isinstance(self.length, dict) and set(self.length) != set(joined):
            raise ValueError(
                f"pack has lengths for {list(self.length)}, but the sequences are {joined}. "
                "Give a length for each, or one number for all."
            )
        if isinstance(self.padding, Mapping) and (unknown := set(self.padding) - set(named)):
            raise ValueError(
                f"padding_values names {sorted(unknown)}, but the fields are {list(named)}."
            )
        added = dict.fromkeys(_ADDED, Spec((), np.dtype(np.int32)))
        numbers = {name: field for name, field in named.items() if not field.shape}
        packed: dict[str, Spec] = {}
        for prefix, size, names in self._groups(joined):
            packed |= {n: Spec((size, *named[n].shape[1:]), named[n].dtype) for n in names}
            for name, field in (*numbers.items(), *added.items()):
                if prefix + name in (*packed, *joined):
                    raise ValueError(
                        f"pack adds a field {prefix + name!r}, but there is one. Rename yours."
                    )
                packed[prefix + name] = Spec((size,), field.dtype)
        return packed

    def _groups(self, joined: list[str]) -> list[tuple[str, int, list[str]]]:
        """The sequences that share segments: the prefix of what is added for them, and a length."""
        if isinstance(self.length, dict):
            return [(f"{name}_", size, [name]) for name, size in self.length.items()]
        return [("", self.length, joined)]

    def documents(self, rows: Columns) -> Documents:
        """Some elements of a stream."""
        named = {}
        for name, column in fields_of(rows).items():
            if (found := sequences.join(column)) is None:
                self.spec(jax.tree.map(lambda column: columns.spec_of(column, 1), rows))
                raise ValueError(f"pack joins {name!r} on its first axis, but other axes differ.")
            named[name] = found
        self.spec({name: field.spec for name, field in named.items()})
        return named

    def lengths(self, documents: Documents, which: slice) -> np.ndarray:
        """Of some neighbouring documents, with a first axis like that of `limits`."""
        found = []
        for _, _, (first, *others) in self._groups(_joined(documents)):
            found.append(documents[first].lengths(which))
            for other in others:
                same = documents[other].bounds is documents[first].bounds
                if not (same or np.array_equal(found[-1], documents[other].lengths(which))):
                    raise self.unequal_error(documents, first, other)
        return found[0][None] if len(found) == 1 else np.stack(found)

    def unequal_error(self, documents: Documents, first: str, other: str) -> ValueError:
        return ValueError(
            f"{first!r} and {other!r} differ in length, so they cannot share segment_ids. A mask "
            "or labels need one value for each token. If these are separate sequences, give "
            f"each field its own row, as in pack({dict.fromkeys(_joined(documents), self.size)})."
        )

    def sizes(self, lengths: np.ndarray) -> np.ndarray:
        """How much of a row each document takes, in the field where it takes most."""
        if len(lengths) == 1:
            return lengths[0]
        return -(lengths.astype(np.int64) * -self.size // self.limits[:, None]).min(axis=0)

    def fitted(self, lengths: np.ndarray, numbers: Any) -> tuple[np.ndarray, int]:
        """For `whole`: lengths that fit, with 0 for what is left out, and how many were too long.

        `numbers` are those of the documents.
        """
        limits = self.limits[:, None]
        if (lengths.max(axis=1) <= self.limits).all():
            return lengths, 0
        over = (lengths > limits).any(axis=0)
        if self.too_long == "error":
            at = int(over.argmax())
            field = int((lengths[:, at] > self.limits).argmax())
            name = f" in {list(self.length)[field]!r}" if isinstance(self.length, dict) else ""
            raise ValueError(
                f"Document {numbers[at]} has {lengths[field, at]} tokens{name}, and a row of "
                f"{self} holds {self.limits[field]}. Use longer rows, or pass too_long='cut' to "
                "keep its start, or too_long='drop' to leave it out."
            )
        kept = np.minimum(lengths, limits) if self.too_long == "cut" else lengths * ~over
        return kept, int(over.sum())

    @property
    def counters(self) -> tuple[str, ...]:
        """The name in `stats()` for the documents that are too long, unless they are an error."""
        return {"cut": ("cut_documents",), "drop": ("dropped_documents",)}.get(self.too_long, ())

    def fill(self, documents: Documents, pieces: Pieces, count: int) -> Columns:
        """`count` rows."""
        counts, packed = np.bincount(pieces.rows, minlength=count), {}
        # Each row has a place for each of its pieces, and a last one for its padding.
        places, lasts = np.arange(len(pieces.rows)) + pieces.rows, (counts + 1).cumsum() - 1
        tables = {"segment_ids": np.zeros(lasts[-1] + 1, np.int32)}
        tables["segment_ids"][places] = sequences.ranges(1, counts)
        for name, field in documents.items():
            if field.bounds is None:
                tables[name] = self._padded(name, (lasts[-1] + 1,), field.values)
                tables[name][places] = field.values[pieces.documents]
        for prefix, size, names in self._groups(_joined(documents)):
            lead = documents[names[0]]
            starts, own = lead.spans(pieces.documents)
            begins = np.minimum(pieces.begins * size // self.size, own)
            sizes = np.minimum(pieces.ends * size // self.size, own) - begins
            used = np.bincount(pieces.rows, sizes, count).astype(np.int32)
            real = None if used.min() == size else np.arange(size, dtype=np.int32) < used[:, None]
            for name in names:
                field = documents[name]
                spans = () if field.bounds is lead.bounds else field.spans(pieces.documents)
                if not all(map(np.array_equal, spans, (starts, own))):
                    raise self.unequal_error(documents, names[0], name)
                packed[name] = self._rows(name, field.joined(starts + begins, sizes), count, real)
            widths = np.empty(lasts[-1] + 1, np.int64)
            widths[places], widths[lasts] = sizes, size - used
            for name, table in tables.items():
                packed[prefix + name] = buffers.copy(table.repeat(widths)).reshape(count, size)
            firsts = ((widths.cumsum() - widths) % size).astype(np.int32).repeat(widths)
            packed[prefix + "positions"] = positions = buffers.empty((count, size), np.int32)
            np.subtract(np.arange(size, dtype=np.int32), firsts.reshape(count, size), out=positions)
            if real is not None:
                positions *= real
        return packed

    def _rows(self, name: str, flat: np.ndarray, count: int, real: np.ndarray | None) -> np.ndarray:
        if real is None:
            if self.padding is not None:  # A value that does not fit is an error in every row.
                self._padded(name, (0,), flat)
            return flat.reshape(count, len(flat) // count, *flat.shape[1:])
        out = self._padded(name, (*real.shape, *flat.shape[1:]), flat)
        out[real] = flat
        return out

    def _padded(self, name: str, shape: tuple[int, ...], like: np.ndarray) -> np.ndarray:
        value = self.padding.get(name) if isinstance(self.padding, Mapping) else self.padding
        return padding.filled(shape, [like], value, repr(name))


def fields_of(element: Tree) -> dict[str, Any]:
    """The fields of an element by name. A bare sequence is `tokens`."""
    named = element if isinstance(element, dict) else {"tokens": element}
    if not jax.tree_util.all_leaves(named.values()):
        raise TypeError("pack takes a sequence of tokens, or a flat dict of sequences and numbers.")
    return named


def _joined(documents: Documents) -> list[str]:
    return [name for name, field in documents.items() if field.bounds is not None]


def cut(bounds: Any, firsts: np.ndarray, lasts: np.ndarray) -> Pieces:
    """The rows from the tokens `firsts` up to `lasts`, of documents that lie at `bounds`."""
    first, stop = bounds.searchsorted(np.concatenate([firsts, lasts - 1]), "right").reshape(2, -1)
    counts = stop + 1 - first
    rows, documents = np.arange(len(firsts)).repeat(counts), sequences.ranges(first - 1, counts)
    starts, sizes = Sequences(None, bounds).spans(documents)
    return clipped(rows, documents, firsts[rows] - starts, (lasts - firsts)[rows], sizes)


def clipped(
    rows: np.ndarray, documents: np.ndarray, offsets: np.ndarray, room: Any, sizes: np.ndarray
) -> Pieces:
    """Of documents of `sizes`, what lies within rows that begin `offsets` after they do."""
    begins, ends = np.maximum(offsets, 0), np.minimum(offsets + room, sizes)
    found, filled = Pieces(rows, documents, begins, ends), begins < ends
    return found if filled.all() else Pieces(*(array[filled] for array in found))
