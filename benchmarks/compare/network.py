"""The small Flax network of the `train` workload."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.compare.job import Batch, channels_last
from benchmarks.compare.workloads import CLASSES


class _Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (16, 32):
            x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
        return nn.Dense(CLASSES)(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


_OPTIMIZER = optax.sgd(0.01, momentum=0.9)


@jax.jit
def initial_state() -> Any:
    weights = _Network().init(jax.random.key(0), jnp.zeros((1, 24, 24, 3)))
    return weights, _OPTIMIZER.init(weights)


@jax.jit
def step(state: Any, batch: Batch) -> tuple[Any, jax.Array]:
    def loss_of(weights: Any) -> jax.Array:
        logits = _Network().apply(weights, channels_last(batch["image"]))
        return optax.softmax_cross_entropy(logits, batch["label"]).mean()

    weights, momentum = state
    loss, gradient = jax.value_and_grad(loss_of)(weights)
    updates, momentum = _OPTIMIZER.update(gradient, momentum)
    return (optax.apply_updates(weights, updates), momentum), loss
