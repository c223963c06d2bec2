"""Functions that the configs in this folder name by import path."""

from typing import Any

import jax.numpy as jnp


def features_and_label(row: dict[str, Any], target: str) -> dict[str, Any]:
    """Stacks every other column of numbers into one float32 vector, in the order of their names."""
    if target not in row:
        raise ValueError(f"There is no column {target!r}. Set target= to one of {sorted(row)}.")
    numbers = [row[name] for name in sorted(row) if isinstance(row[name], jnp.ndarray)]
    features = [jnp.float32(value) for value in numbers if value is not row[target]]
    return {"features": jnp.stack(features), "label": row[target]}


def line_bytes(lines: list[str]) -> list[list[int]]:
    """For a batched map: the bytes of each line, with its end."""
    return [list(f"{line}\n".encode()) for line in lines]


def chat_bytes(chat: dict[str, Any]) -> dict[str, list[Any]]:
    """Each turn as `role: text`, and a mask of the bytes that the assistant wrote."""
    tokens: list[int] = []
    mask: list[bool] = []
    for role, content in zip(chat["messages"]["role"], chat["messages"]["content"], strict=True):
        name, text = f"{role}: ".encode(), f"{content}\n".encode()
        tokens += name + text
        mask += [False] * len(name) + [role == "assistant"] * len(text)
    return {"tokens": tokens, "loss_mask": mask}
