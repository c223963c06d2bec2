"""Errors that depend on values. A compiled program cannot raise, but a pipeline can for it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.augment._arguments import Array, is_traced
from jaxdata.augment._op import BadValue

IN_PIPELINE = jax.make_user_context(False)
"""Set while a device map is traced. Elsewhere a check would only slow each call of a `jit`."""


def refuse(wrong: Array, values: Array, message: str) -> None:
    """Raises if any of `values` is `wrong`, with one of those in the `{}` of `message`."""
    if not is_traced(wrong):
        if wrong.any():
            raise BadValue(message.format(np.asarray(values)[np.asarray(wrong)][0]))
    elif IN_PIPELINE.value:
        from jax.experimental import checkify

        culprit = jnp.ravel(values)[jnp.argmax(wrong)]
        checkify.debug_check(~jnp.any(wrong), message, culprit)
