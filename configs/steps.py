"""Functions that the configs in this folder name by import path."""

from typing import Any

import jax.numpy as jnp
import numpy as np

END_OF_LINE = 257


def features_and_label(row: dict[str, Any], target: str) -> dict[str, Any]:
    """Stacks every other column of numbers into one float32 vector, in the order of their names."""
    if target not in row:
        raise ValueError(f"There is no column {target!r}. Set target= to one of {sorted(row)}.")
    numbers = [row[name] for name in sorted(row) if isinstance(row[name], jnp.ndarray)]
    features = [jnp.float32(value) for value in numbers if value is not row[target]]
    return {"features": jnp.stack(features), "label": row[target]}


def byte_tokens(line: str | bytes) -> np.ndarray:
    """Each byte plus one, since 0 is padding, and then `END_OF_LINE`."""
    data = line.encode() if isinstance(line, str) else line
    return np.append(np.frombuffer(data, np.uint8).astype(np.int32) + 1, np.int32(END_OF_LINE))
