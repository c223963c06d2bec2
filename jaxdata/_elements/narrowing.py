"""Narrows 64-bit data for a device, and refuses where that would change a value."""

from typing import Any

import jax
import numpy as np

from jaxdata._elements import buffers, columns, trees


def x64() -> bool:
    return jax.enable_x64.value


def device_dtype(dtype: np.dtype) -> np.dtype:
    if not trees.is_numeric(dtype) or x64():
        return dtype
    return columns.narrow_dtype(dtype)


def narrow(array: np.ndarray, name: str) -> np.ndarray:
    """`array` in its device dtype. Floats may round; no integer changes, and nothing overflows."""
    dtype = device_dtype(array.dtype)
    if dtype == array.dtype:
        return unmarked(array)
    narrowed = buffers.empty(array.shape, dtype)
    with np.errstate(over="ignore"):
        np.copyto(narrowed, array, casting="unsafe")
    if columns.is_whole(array.dtype):
        rounded = array[(narrowed != array) & (array == np.trunc(array))]
        if rounded.size:
            key = name.removeprefix("field ") if name.startswith("field '") else "column"
            raise NarrowingError(
                f"{name[0].upper()}{name[1:]} holds the integer {rounded[0]:.0f}, which the "
                "device would round, since missing cells or floats beside it make its dtype float. "
                f"Keep it exact with a reader's fill={{{key}: -1}}. To allow rounding, give the "
                f"reader dtypes={{{key}: float}}, or make your own values floats."
            )
    changed = narrowed != array if dtype.kind in "iu" else np.isinf(narrowed) & ~np.isinf(array)
    if changed.any():
        raise NarrowingError(
            f"{name[0].upper()}{name[1:]} holds {array[changed].flat[0]}, which does not fit in "
            f"{dtype}, what JAX makes of {array.dtype}. Rescale or drop it in "
            "map(..., host=True), read it with as_numpy, or turn on 64 bits with "
            "jax.config.update('jax_enable_x64', True)."
        )
    return narrowed


def unmarked(column: Any) -> Any:
    """As users get it: `np.save` warns of a dtype with metadata."""
    return column.view(np.float64) if columns.is_whole(getattr(column, "dtype", None)) else column


class NarrowingError(OverflowError, ValueError):
    """A value does not fit in the 32-bit dtype that the device would give it."""
