"""Lets a device map raise. Its calls of `checkify.check` become outputs, which the host reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np

from jaxdata._elements.trees import Spec, TreeDef

_FLAG = Spec((), np.dtype(bool))


class Checks(NamedTuple):
    """How to read the last outputs of a traced map: they are the leaves of a `checkify.Error`."""

    name: str
    treedef: TreeDef
    specs: tuple[Spec, ...]

    def raise_failure(self, leaves: Sequence[Any]) -> None:
        """`leaves` may have leading axes. Only the flags are fetched, unless one is set."""
        # JAX would visit every row in Python, so only those with a flag set are shown to it.
        pairs = zip(leaves, self.specs, strict=True)
        flags = [np.asarray(leaf) for leaf, spec in pairs if spec == _FLAG]
        for row in np.argwhere(np.any(flags, axis=0)):
            error = self.treedef.unflatten(np.asarray(leaf)[*row] for leaf in leaves)
            if failure := error.get_exception():
                raise ValueError(f"{self.name}: {str(failure).removesuffix(' (`check` failed)')}")


def as_outputs(closed: Any, name: str) -> tuple[Any, Checks | None]:
    """The jaxpr with further outputs in place of its checks. One that has none is left alone."""
    if not any(hasattr(effect, "error_type") for effect in closed.effects):
        return closed, None
    from jax.experimental import checkify

    checked = checkify.checkify(jax.extend.core.jaxpr_as_fun(closed))
    trace = jax.make_jaxpr(lambda *arrays: checked(*arrays)[::-1], return_shape=True)
    closed, (_, error) = trace(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in closed.in_avals))
    leaves, treedef = jax.tree.flatten(error)
    return closed, Checks(name, treedef, tuple(Spec(x.shape, x.dtype) for x in leaves))
