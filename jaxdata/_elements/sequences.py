"""Sequences of unequal length, joined end to end."""

import dataclasses
from typing import Any

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Column, Ragged
from jaxdata._elements.trees import is_numeric


@dataclasses.dataclass(frozen=True, eq=False)
class Sequences:
    """One field of all records, joined on its first axis. Record i is `bounds[i]:bounds[i + 1]`."""

    values: Any
    """An array, or what gives one for an array of indices."""
    bounds: np.ndarray


def join(column: Column) -> Sequences | None:
    """None unless each row is a sequence of numbers."""
    found = columns.spec_of(column, 1)
    if not (found.shape and is_numeric(found.dtype)):
        return None
    if not isinstance(column, Ragged):
        values = column.reshape(len(column) * column.shape[1], *column.shape[2:])
        return Sequences(values, np.arange(len(column) + 1) * column.shape[1])
    rows = [row for row in column.rows if len(row)] or [column.rows[0]]
    if len({row.shape[1:] for row in rows}) > 1:
        return None
    return Sequences(np.concatenate(rows), np.cumsum([0, *map(len, column.rows)]))
