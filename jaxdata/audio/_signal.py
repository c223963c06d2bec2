"""Takes samples or frames out of an op's `x`, with how many are real, and puts results back."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxdata._image_fields import replaced
from jaxdata.augment._arguments import as_numbers
from jaxdata.augment._image import Example
from jaxdata.augment._op import BadType, BadValue, describe, refuse

_FORMS = {"audio": (1, "(samples,)"), "mel": (2, "(frames, bands)")}


def get(x: Example, field: str) -> tuple[jax.Array, jax.Array]:
    """The array of "audio" or "mel", and its true length."""
    fields = x if isinstance(x, Mapping) else {field: x}
    if field not in fields:
        raise BadValue(f"the dict has no field {field!r}, only {list(fields)}. Rename the field.")
    values, (rank, form) = jnp.asarray(as_numbers(repr(field), fields[field])), _FORMS[field]
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise BadType(f"expected floats, but got {describe(values)}. Divide PCM by its full scale.")
    if values.ndim != rank or not values.size:
        raise BadValue(
            f"expected one example of shape {form}, but got {values.shape}. For a batch, wrap the "
            "op in augment.per_example. For several channels, average them or use jax.vmap."
        )
    length = jnp.asarray(len(values), jnp.int32)
    if (stated := fields.get(f"{field}_length")) is not None:
        stated = jnp.asarray(stated)
        if stated.shape or not jnp.issubdtype(stated.dtype, jnp.integer):
            raise BadValue(f"'{field}_length' must be one integer, but is {describe(stated)}.")
        refuse(stated < 0, stated, f"'{field}_length' is {{}}, but cannot be negative.")
        length = jnp.minimum(length, stated)  # `pad_to` may have cut it since.
    if (valid := fields.get(f"{field}_valid")) is not None:
        length = jnp.minimum(length, jnp.sum(valid))
    return values, length.astype(jnp.int32)


def samples(x: Example) -> tuple[jax.Array, jax.Array]:
    """As `get`, in float32 or wider, and silent after its true length."""
    audio, length = get(x, "audio")
    audio = audio.astype(jnp.promote_types(audio.dtype, jnp.float32))
    return jnp.where(jnp.arange(len(audio)) < length, audio, 0), length


def put(x: Example, field: str, values: jax.Array, length: Any = None) -> Example:
    """`length` is the new true length, if that has changed."""
    if not isinstance(x, Mapping):
        return values
    changes = {field: values} | ({} if length is None else {f"{field}_length": length})
    if length is not None and f"{field}_valid" in x:
        changes[f"{field}_valid"] = jnp.arange(len(values)) < length
    return replaced(x, changes)
