"""The devices that run a program, and how its arguments are laid out over them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxdata._device import placement
from jaxdata._elements.trees import Spec


class Site:
    """Where the largest output goes. Outputs that are wanted elsewhere are moved afterwards."""

    def __init__(
        self,
        specs: Sequence[Spec],
        shardings: Sequence[Sharding | None],
        across_hosts: NamedSharding | None,
    ) -> None:
        placed = [pair for pair in zip(specs, shardings, strict=True) if pair[1] is not None]
        self._mesh: Mesh | None = None
        self.everywhere: Sharding | None = None
        self.devices: list[Any] = []
        if not placed:
            self.devices = [placement.default_device()]
            return
        spec, lead = max(placed, key=lambda pair: _rank(*pair))
        assert lead is not None
        if across_hosts and getattr(lead, "mesh", None) != across_hosts.mesh:
            lead = NamedSharding(across_hosts.mesh, PartitionSpec())  # Local rows arrive on it.
        if isinstance(lead, NamedSharding) and isinstance(lead.mesh, Mesh):
            self._mesh = placement.automatic(lead.mesh)
            self._lead = (spec.shape, tuple(lead.spec))
            self.everywhere = NamedSharding(self._mesh, PartitionSpec())
            self.devices = list(self._mesh.devices.flat)
        else:
            self.devices = [placement.first_device(lead)]
            self.everywhere = jax.sharding.make_single_device_sharding(self.devices[0])

    @property
    def is_one_cpu(self) -> bool:
        return len(self.devices) == 1 and self.devices[0].platform == "cpu"

    def reaches(self, sharding: Sharding | None) -> bool:
        """Whether a program here can write straight to `sharding`."""
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return self._mesh is not None and list(sharding.mesh.devices.flat) == self.devices
        return sharding is not None and sharding == self.everywhere

    def rows(self, shape: tuple[Any, ...], own: Sharding | None = None) -> Sharding | None:
        """The layout of an input whose first axis counts elements, and whose next are `shape`.

        It is split as the output is, so each device gets the rows that it will deliver. `own` is
        the sharding of an input that is itself delivered.
        """
        if self._mesh is None:
            return self.everywhere
        sizes, parts = self._lead
        if isinstance(own, NamedSharding) and own.mesh.shape_tuple == self._mesh.shape_tuple:
            sizes, parts = shape, tuple(own.spec)
        alike = []
        for size, wanted, part in zip(shape, sizes, parts, strict=False):
            if size != wanted:
                break
            alike.append(part)
        return NamedSharding(self._mesh, PartitionSpec(None, *alike))


def _rank(spec: Spec, sharding: Any) -> tuple[bool, int]:
    return not sharding.is_fully_replicated, math.prod(size or 0 for size in spec.shape)
