"""Trains a small Flax classifier on a CSV with numbers, categories and empty cells.

python examples/tabular.py titanic.csv Survived --features Pclass Sex Age SibSp Fare Embarked
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdata as jd

Row = dict[str, Any]
MOST_CATEGORIES = 32


def whole(ds: jd.Dataset) -> Any:
    return next(ds.batch(len(ds)).as_numpy_iterator())


def fit_encoder(column: np.ndarray) -> Callable[[Any], np.ndarray]:
    """From one cell to a vector. It is fitted on the training rows alone."""
    if column.dtype.kind not in "biuf":
        names, counts = np.unique(column, return_counts=True)
        usual = names[np.argsort(-counts, stable=True)[:MOST_CATEGORIES]]
        return lambda cell: usual == cell
    mean, deviation = np.nanmean(column), np.nanstd(column) or 1
    return lambda cell: np.array([np.nan_to_num((cell - mean) / deviation), np.isnan(cell)])


def make_datasets(
    path: str, label: str, features: list[str] | None
) -> tuple[jd.Dataset, jd.Dataset, int]:
    """Training and test sets of `{"x", "y"}`, and the number of classes."""
    table = jd.read_csv(path, columns=features and [label, *features])
    classes = np.unique(whole(table[label]))
    train, test = table.split(0.8, 0.2, seed=0)
    encoders = {name: fit_encoder(cells) for name, cells in whole(train).items() if name != label}

    def encode(row: Row) -> Row:
        parts = [encoder(row[name]) for name, encoder in encoders.items()]
        return {"x": np.concatenate(parts, dtype=np.float32), "y": classes.searchsorted(row[label])}

    # Text needs the host. The cache does that work once, and then lives on the device.
    return train.map(encode, host=True).cache(), test.map(encode, host=True).cache(), len(classes)


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: Row) -> None:
    def loss_of(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"]).mean()

    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def count_correct(model: nnx.Module, batch: Row) -> jax.Array:
    return jnp.sum((model(batch["x"]).argmax(-1) == batch["y"]) & batch["valid"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv")
    parser.add_argument("label", help="the column to predict")
    parser.add_argument("--features", nargs="+", help="by default, all the other columns")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    train, test, classes = make_datasets(args.csv, args.label, args.features)
    rngs, (width,) = nnx.Rngs(0), train.element_spec["x"].shape
    model = nnx.Sequential(
        nnx.Linear(width, 32, rngs=rngs), nnx.relu, nnx.Linear(32, classes, rngs=rngs)
    )
    optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)
    for batch in train.shuffle(seed=0).repeat(args.epochs).batch(32, drop_remainder=True):
        train_step(model, optimizer, batch)
    right = sum(int(count_correct(model, batch)) for batch in test.batch(64, pad_remainder=True))
    print(f"accuracy {right / len(test):.1%} on {len(test):,} test rows")


if __name__ == "__main__":
    main()
