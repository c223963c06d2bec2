"""A training step of ResNet-50 (v1.5), in plain JAX, so that it needs no other library."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_CLASSES = 1000


def initial_state(small: bool = False) -> Any:
    """The weights and their momentum, in NumPy. `small` gives a thin network of one block."""
    rng, width, depths = np.random.default_rng(0), *((4, [1]) if small else (64, [3, 4, 6, 3]))

    def layer(side: int, inputs: int, outputs: int, scale: float = 1) -> Any:
        kernel = rng.standard_normal((side, side, inputs, outputs), np.float32)
        kernel *= (2 / (side * side * inputs)) ** 0.5
        return kernel, np.full(outputs, scale, np.float32), np.zeros(outputs, np.float32)

    weights, inputs = {"stem": layer(7, 3, width), "stages": []}, width
    for depth in depths:
        blocks = []
        for _ in range(depth):
            path = [
                layer(1, inputs, width),
                layer(3, width, width),
                layer(1, width, 4 * width, 0.1),
            ]
            blocks.append((path, None if blocks else layer(1, inputs, 4 * width)))
            inputs = 4 * width
        weights["stages"].append(blocks)
        width *= 2
    weights["head"] = np.zeros((inputs, _CLASSES), np.float32), np.zeros(_CLASSES, np.float32)
    return weights, jax.tree.map(np.zeros_like, weights)


def step(state: Any, batch: dict[str, jax.Array]) -> tuple[Any, jax.Array]:
    weights, momentum = state
    loss, gradient = jax.value_and_grad(_loss)(weights, batch)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, gradient)
    return (jax.tree.map(lambda w, m: w - 0.01 * m, weights, momentum), momentum), loss


def _loss(weights: Any, batch: dict[str, jax.Array]) -> jax.Array:
    # A CPU only emulates bfloat16.
    x = batch["image"].astype(jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
    x = jax.nn.relu(_convolve(weights["stem"], x, 2))
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    for number, blocks in enumerate(weights["stages"]):
        for (narrow, middle, widen), shortcut in blocks:
            stride = 2 if number and shortcut else 1
            y = jax.nn.relu(_convolve(middle, jax.nn.relu(_convolve(narrow, x)), stride))
            x = jax.nn.relu(
                _convolve(widen, y) + (_convolve(shortcut, x, stride) if shortcut else x)
            )
    kernel, bias = weights["head"]
    logits = x.mean((1, 2), jnp.float32) @ kernel + bias
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(batch["label"], _CLASSES)).sum(1).mean()


def _convolve(layer: Any, x: jax.Array, stride: int = 1) -> jax.Array:
    """With batch normalization."""
    kernel, scale, bias = layer
    y = jax.lax.conv_general_dilated(
        x, kernel.astype(x.dtype), (stride, stride), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    normal = jax.nn.standardize(y.astype(jnp.float32), (0, 1, 2))
    return (normal * scale + bias).astype(x.dtype)
