"""Under a sharding that spans processes, reads only the rows that this one's devices hold."""

import collections
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdata._device import placement
from jaxdata._elements import columns
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec


@dataclasses.dataclass(frozen=True, eq=False)
class Share:
    """Of rows with the axes `lead`, this process needs `indices` on each axis."""

    lead: tuple[int, ...]
    layout: NamedSharding
    indices: tuple[np.ndarray, ...]

    @property
    def mask(self) -> tuple[np.ndarray, ...]:
        return np.ix_(*self.indices)

    def wrap(self, local: Columns) -> Columns:
        return jax.tree.map(lambda column: Local(column, self), local)


@functools.lru_cache(maxsize=64)
def share(sharding: NamedSharding, lead: tuple[int, ...]) -> Share | None:
    """None where every process needs all the rows. The first axis of `lead` counts elements."""
    parts = tuple(sharding.spec)[: len(lead) - 1]
    if any(
        size % placement.ways(sharding, part) for size, part in zip(lead[1:], parts, strict=False)
    ):
        return None
    layout = NamedSharding(placement.automatic(sharding.mesh), PartitionSpec(None, *parts))
    pieces: dict[int, list[Any]] = collections.defaultdict(list)
    everywhere: Any = layout.devices_indices_map(lead)
    for device, piece in everywhere.items():
        pieces[device.process_index].append(piece)
    needs = {
        process: tuple(
            np.unique(np.concatenate([np.arange(size)[piece[axis]] for piece in own]))
            for axis, size in enumerate(lead)
        )
        for process, own in pieces.items()
    }
    # All processes must run one program, so one that needs every row still takes this path.
    if all(tuple(map(len, indices)) == lead for indices in needs.values()):
        return None
    return Share(lead, layout, needs[placement.first_device(layout).process_index])


@dataclasses.dataclass(frozen=True, eq=False)
class Local:
    """A column of which this process has only its share."""

    column: Column
    share: Share

    @property
    def row_spec(self) -> Spec:
        return columns.spec_of(self.column, len(self.share.lead))

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.share.lead + self.row_spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self.row_spec.dtype

    def put(self, local: np.ndarray) -> jax.Array:
        """The global array, from the column in its device dtype."""

        def piece(index: Any) -> np.ndarray:
            starts = (
                np.searchsorted(own, s.start or 0)
                for own, s in zip(self.share.indices, index, strict=False)
            )
            sizes = self.share.layout.shard_shape(self.share.lead)
            return local[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))]

        return jax.make_array_from_callback(self.shape, self.share.layout, piece)

    def with_gaps(self) -> np.ndarray:
        """Text in its global shape, with None in the rows of other processes."""
        assert not isinstance(self.column, Ragged)
        whole = np.full(self.shape, None, object)
        whole[self.share.mask] = self.column
        return whole
