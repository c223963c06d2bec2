"""Learns the Free Spoken Digit Dataset, and tests on takes that it has not heard.

python examples/spoken_digits.py FOLDER   # of files named digit_speaker_take.wav
"""

import argparse
import pathlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxdata as jd
from jaxdata import audio, augment

Batch = dict[str, Any]
RATE, BANDS = 8000, 32

features = partial(audio.log_mel, rate=RATE, bands=BANDS, window=256, hop=128)
distort = augment.chain(
    audio.random_speed,
    audio.random_gain,
    partial(audio.random_noise, lower=25, upper=60),
    features,
    partial(audio.spec_augment, max_bands=3, max_share=0.1),
)


def recordings(paths: list[pathlib.Path]) -> jd.Dataset:
    table = {"audio": [*map(str, paths)], "label": [int(path.name[0]) for path in paths]}
    ds = jd.Dataset.from_tensor_slices(table).map(partial(jd.io.decode_audio, rate=RATE), host=True)
    return ds.pad_to({"audio": RATE}).cache()


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(BANDS, 64, 5, rngs=rngs)
        self.second = nnx.Conv(64, 64, 5, kernel_dilation=2, rngs=rngs)
        self.last = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, batch: Batch) -> jax.Array:
        real = (jnp.arange(batch["mel"].shape[1])[None] < batch["mel_length"][:, None])[..., None]
        # Taking away each recording's mean leaves out its loudness.
        x = 4 * (batch["mel"] - batch["mel"].mean((1, 2), keepdims=True, where=real)) * real
        x = nnx.relu(self.second(nnx.relu(self.first(x)) * real))
        return self.last(x.mean(1, where=real))


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, batch: Batch) -> None:
    def loss_of(model: Model) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch), batch["label"]).mean()

    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def count_correct(model: Model, batch: Batch) -> jax.Array:
    return jnp.sum((model(batch).argmax(-1) == batch["label"]) & batch["valid"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--held-out", type=int, default=2, help="takes of each digit and speaker")
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()

    paths = sorted(args.folder.rglob("[0-9]_*_*.wav"))
    held = [path for path in paths if int(path.stem.rpartition("_")[2]) < args.held_out]
    train, test = recordings(sorted(set(paths) - set(held))), recordings(held)
    model, rate = Model(nnx.Rngs(0)), optax.cosine_decay_schedule(5e-3, args.steps)
    optimizer = nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param)
    for batch in (
        train.shuffle(seed=0).repeat().random_map(distort, seed=1).batch(32).take(args.steps)
    ):
        train_step(model, optimizer, batch)
    batches = test.map(features).batch(64, pad_remainder=True)
    right = sum(int(count_correct(model, batch)) for batch in batches)
    print(f"accuracy {right / len(test):.1%} on {len(test):,} held-out takes")


if __name__ == "__main__":
    main()
