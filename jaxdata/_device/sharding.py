"""Where each field of a delivered element goes, and which devices compute it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxdata._elements import trees
from jaxdata._elements.trees import Spec, Tree, TreeDef
from jaxdata._verbs import route
from jaxdata._verbs.stage import Stage


@dataclasses.dataclass(frozen=True)
class Target:
    """How elements are delivered. It is hashable, since programs are cached by it."""

    numpy: bool = False
    arrays_only: bool = False
    shardings: tuple[Sharding | None, ...] = (None,)
    structure: TreeDef = dataclasses.field(default_factory=lambda: jax.tree.structure(0))

    @classmethod
    def of(cls, stage: Stage, numpy: bool) -> "Target":
        arrays_only = bool(places(stage))
        if numpy:
            return cls(True, arrays_only)
        shardings, structure = jax.tree.flatten(_wanted(stage), is_leaf=lambda node: node is None)
        return cls(False, arrays_only, tuple(shardings), structure)

    @functools.cached_property
    def across_hosts(self) -> NamedSharding | None:
        """Of the shardings that span processes, the one that splits rows the most ways."""
        spanning = [
            sharding
            for sharding in self.shardings
            if isinstance(sharding, NamedSharding) and not sharding.is_fully_addressable
        ]
        if not spanning:
            return None
        if any(s and s.device_set != spanning[0].device_set for s in self.shardings):
            raise ValueError(
                "When one field's sharding spans processes, all need the same devices."
            )
        return max(spanning, key=lambda s: [ways(s, part) for part in s.spec])

    def local_devices(self) -> list[Any]:
        """Those of this process that elements go to."""
        used = {device for each in self.shardings if each for device in each.addressable_devices}
        return sorted(used, key=lambda device: device.id) or [default_device()]

    @property
    def is_cpu(self) -> bool:
        return not self.numpy and self.local_devices()[0].platform == "cpu"

    @property
    def is_spread(self) -> bool:
        """Whether some field goes to several devices."""
        return any(each and each.num_devices > 1 for each in self.shardings)

    def resolve(self, element: Tree) -> list[Sharding | None]:
        """The sharding of each leaf of a tree of `Spec`. None stands for the default device."""
        matched = _match(self.structure.unflatten(self.shardings), element, "the element")
        specs, treedef = jax.tree.flatten(element)
        fields = zip(matched, specs, trees.field_names(treedef), strict=True)
        return [_fit(sharding, spec, name) for sharding, spec, name in fields]


HOST = Target(numpy=True)


class DeviceLayout:
    """The devices that run a program, and how its arguments are laid out over them.

    They are those of its largest output. Outputs that are wanted elsewhere are moved afterwards.

    Attributes:
        everywhere: Replicates over `devices`. None stands for the default device.
    """

    def __init__(
        self,
        specs: Sequence[Spec],
        shardings: Sequence[Sharding | None],
        across_hosts: NamedSharding | None,
    ) -> None:
        placed = [pair for pair in zip(specs, shardings, strict=True) if pair[1] is not None]
        self._mesh: Mesh | None = None
        self.everywhere: Sharding | None = None
        if not placed:
            self.devices = [default_device()]
            return
        spec, lead = max(placed, key=_rank)
        if across_hosts and getattr(lead, "mesh", None) != across_hosts.mesh:
            lead = NamedSharding(across_hosts.mesh, PartitionSpec())  # Local rows arrive on it.
        if isinstance(lead, NamedSharding):
            self._mesh = automatic(lead.mesh)
            self._lead = (spec.shape, tuple(lead.spec))
            self.everywhere = NamedSharding(self._mesh, PartitionSpec())
            self.devices = list(self._mesh.devices.flat)
        else:
            self.devices = [first_device(lead)]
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

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        """Within a user's program, whose mesh may be explicit: maps leave their layout to XLA."""
        if self._mesh is None:
            return contextlib.nullcontext()
        return jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh)


def _rank(output: tuple[Spec, Any]) -> tuple[bool, int]:
    spec, sharding = output
    return not sharding.is_fully_replicated, math.prod(size or 0 for size in spec.shape)


def put(array: Any, sharding: Sharding | None) -> jax.Array:
    """`device_put`, without the collective that it runs for a sharding across processes."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(array, sharding)

    def piece(index: Any) -> Any:
        return array[*index, ...]

    return jax.make_array_from_callback(array.shape, sharding, piece)


def constrained(array: jax.Array, sharding: Any) -> jax.Array:
    """`put`, within a program."""
    if not isinstance(sharding, NamedSharding):
        return array
    if sharding.mesh.explicit_axes:
        return jax.sharding.reshard(array, sharding)
    return jax.lax.with_sharding_constraint(array, sharding)


def automatic(mesh: Any) -> Mesh:
    """Functions are traced with no mesh, so XLA has to work out the layout within a program."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def replicated(mesh: Any) -> NamedSharding:
    return NamedSharding(automatic(mesh), PartitionSpec())


def first_device(sharding: Any) -> Any:
    return min(sharding.addressable_devices, key=lambda device: device.id)


def default_device() -> Any:
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def places(stage: Stage) -> list[Any]:
    return [s for s in stage.lineage() if s.places]


def normalize(wanted: Any) -> Tree:
    """What a user passed as `sharding`, as a tree of Sharding and None."""
    if isinstance(wanted, PartitionSpec):
        raise TypeError(
            f"{wanted} names no devices. Pass jax.sharding.NamedSharding(mesh, {wanted})."
        )
    if isinstance(wanted, Mapping):
        return {name: normalize(value) for name, value in wanted.items()}
    if isinstance(wanted, tuple):
        return tuple(map(normalize, wanted))
    if isinstance(wanted, jax.Device):
        wanted = jax.sharding.make_single_device_sharding(wanted)
    if isinstance(wanted, Mesh):
        if len(wanted.axis_names) != 1:
            raise ValueError(
                f"This mesh has the axes {wanted.axis_names}, so say which of them splits the "
                "batch: pass jax.sharding.NamedSharding(mesh, PartitionSpec(axis))."
            )
        wanted = NamedSharding(wanted, PartitionSpec(*wanted.axis_names))
    if wanted is None:
        return None
    if not isinstance(wanted, Sharding):
        hint = "For a list of devices, pass jax.sharding.Mesh(devices, 'data')."
        if isinstance(wanted, int):
            hint = f"For the number of batches to prefetch, pass size={wanted}."
        raise TypeError(
            "sharding must be a Device, a Sharding, a Mesh of one axis, or a dict or tuple of "
            f"those with one for each field. Got {wanted!r}. {hint}"
        )
    if isinstance(wanted, NamedSharding) and not isinstance(wanted.mesh, Mesh):
        raise TypeError("The sharding's mesh is abstract. Build it on a Mesh of real devices.")
    if not wanted.addressable_devices:
        raise ValueError(f"Process {jax.process_index()} has none of the sharding's devices.")
    return wanted


def _wanted(stage: Stage) -> Tree:
    return stage.placement([_wanted(above) for above in stage.made_from])


def _match(wanted: Tree, element: Tree, name: str) -> list[Sharding | None]:
    specs = jax.tree.leaves(element)
    if wanted is None or isinstance(wanted, Sharding):
        return [wanted] * len(specs)
    given, fields = _children(wanted), _children(element)
    if isinstance(wanted, dict) and hasattr(element, "_fields"):
        fields = element._asdict()
    if not fields or not set(given) <= set(fields):
        raise ValueError(
            f"The sharding has the fields {list(given)}, but {name} has "
            f"{list(fields) or 'none'}. Give one sharding for each field, or one for all."
        )
    matched: list[Sharding | None] = []
    for key, field in fields.items():
        if key in given:
            matched += _match(given[key], field, f"field {key!r}")
        elif _is_valid(key, field, fields):
            matched.append(next(iter(jax.tree.leaves(wanted)), None))
        elif any(trees.is_numeric(spec.dtype) for spec in jax.tree.leaves(field)):
            raise ValueError(
                f"The sharding has the fields {list(given)}, but none for field {key!r}. "
                "Add one, or drop that field in a map."
            )
        else:
            matched += _match(None, field, name)
    return matched


def _children(node: Tree) -> dict[Any, Tree]:
    """In the order that JAX flattens them."""
    if isinstance(node, dict):
        return {key: node[key] for key in (sorted(node) if type(node) is dict else node)}
    return dict(enumerate(node)) if isinstance(node, tuple) else {}


def _is_valid(key: Any, field: Tree, fields: dict[Any, Tree]) -> bool:
    """Whether this could be the mask that `pad_remainder` adds, which follows its siblings."""
    return isinstance(field, Spec) and field.dtype == bool and key in (route.VALID, len(fields) - 1)


def _fit(sharding: Sharding | None, spec: Spec, name: str) -> Sharding | None:
    if not trees.is_numeric(spec.dtype):
        return None
    if not isinstance(sharding, NamedSharding):
        return sharding
    parts = tuple(sharding.spec)[: len(spec.shape)]
    for axis, (size, part) in enumerate(zip(spec.shape, parts, strict=False)):
        count = ways(sharding, part)
        if size is not None and size % count:
            raise ValueError(
                f"Axis {axis} of {name} has size {size}, which {count} devices cannot divide. "
                f"Use a batch size that is a multiple of {count}, and for a short last batch "
                "pass drop_remainder=True or pad_remainder=True to batch."
            )
    if len(parts) == len(sharding.spec):
        return sharding
    return sharding.update(spec=PartitionSpec(*parts))


def ways(sharding: NamedSharding, part: str | Sequence[str] | None) -> int:
    axes = [part] if isinstance(part, str) else part or []
    return math.prod(sharding.mesh.shape[axis] for axis in axes)
