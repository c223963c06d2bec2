"""Functions that the configs in this folder name by import path."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxdata import augment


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


def dino_colours(key: jax.Array, *views: dict[str, Any]) -> dict[str, jax.Array]:
    """Distorts each crop on its own. The two large ones differ in their blur and solarization."""

    def distortion(blur: float, solarize: float = 0) -> Any:
        jitter = partial(
            augment.random_color_jitter, brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1
        )
        return augment.chain(
            augment.random_flip_left_right,
            augment.with_probability(jitter, 0.8),
            partial(augment.random_grayscale, p=0.2),
            augment.with_probability(augment.random_gaussian_blur, blur),
            augment.with_probability(partial(augment.solarize, threshold=0.5), solarize),
            partial(augment.normalize, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        )

    keys, (first, second, *small) = jax.random.split(key, 3), (view["image"] for view in views)
    return {
        "global": jnp.stack([distortion(1)(keys[0], first), distortion(0.1, 0.2)(keys[1], second)]),
        "local": augment.per_example(distortion(0.5))(keys[2], jnp.stack(small)),
    }
