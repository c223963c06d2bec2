"""`from_windows` over a Dataset of stored arrays, such as a file of tokens each."""

import warnings

import jax
import numpy as np

from jaxdata._elements import sequences
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._verbs import checks, from_stored, recipes
from jaxdata._verbs.from_stored import FromStored, kept
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Specs, Stage


def windows(parent: Stage, size: int, stride: int) -> Stage:
    if not from_stored.stored_sequences(parent):
        raise TypeError(
            "from_windows takes arrays, or a Dataset of stored arrays of numbers, as from "
            "read_tokens, Dataset.load or cache(). Call cache() after any map or filter."
        )
    arrays, stage = checks.finite(parent, "from_windows"), StoredWindows(parent, size, stride)
    if stage.moves:
        raise ValueError("from_windows needs a fixed order. Shuffle the windows, not the arrays.")
    short = int((np.diff(stage.bounds) == 0).sum())
    advice = "To join them end to end instead, use pack."
    if short == arrays:
        raise ValueError(f"A window of {size} fits in none of the {arrays:,} arrays. {advice}")
    if short:
        message = f"{short:,} of {arrays:,} arrays are shorter than {size}, and give no window."
        warnings.warn(f"{message} {advice}", stacklevel=3)
    return stage


class StoredWindows(FromStored):
    """The windows of each array in turn. A field of one number goes with each of its windows."""

    size: int
    stride: int

    rounds = None

    def describe(self) -> str:
        return f"from_windows({self.size}, {self.stride})"

    def signature(self) -> str:
        return f"{self.describe()} of {self.length} windows"

    def count_elements(self) -> int:
        return int(self.bounds[-1])

    @property
    def overlap(self) -> int:
        """With how many of the next windows each may share rows."""
        return (self.size - 1) // self.stride

    def check(self, element: dict[str, Spec]) -> None:
        if not any(field.shape for field in element.values()):
            raise TypeError("from_windows needs a Dataset of arrays, and this has single numbers.")

    def spec(self, specs: Specs) -> Tree:
        def window(field: Spec) -> Spec:
            return Spec((self.size, *field.shape[1:]), field.dtype) if field.shape else field

        return jax.tree.map(window, specs.of(self.parent))

    @kept
    def _records(self) -> np.ndarray:
        return recipes.records(self.parent, np.arange(self.parent.length or 0))

    @kept
    def bounds(self) -> np.ndarray:
        """How many windows come before each array."""
        fields = {name: f for name, f in self.stored.items() if f.bounds is not None}
        (first, lengths), *others = ((n, f.lengths(self._records)) for n, f in fields.items())
        for name, other in others:
            if not np.array_equal(lengths, other):
                raise ValueError(
                    f"from_windows cuts all fields alike, but {first!r} and {name!r} differ in "
                    f"length. Pick one, as in ds[{first!r}]."
                )
        return sequences.running(np.maximum((lengths - self.size) // self.stride + 1, 0))

    @kept
    def _element(self) -> Tree:
        return from_stored.stored_element(self.parent)

    def read(self, rows: Rows) -> Columns:
        arrays = np.searchsorted(self.bounds, rows.positions, side="right") - 1
        records = self._records[arrays]
        offsets = (rows.positions - self.bounds[arrays]) * self.stride

        def cut(field: sequences.Sequences) -> np.ndarray:
            if field.bounds is None:
                return field.values[records]
            flat = field.joined(field.bounds[records] + offsets, np.full(len(records), self.size))
            return flat.reshape(len(records), self.size, *flat.shape[1:])

        return jax.tree.map(cut, self._element)
