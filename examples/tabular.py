"""Trains a small Flax classifier on a CSV with numbers, categories and empty cells.

python examples/tabular.py titanic.csv Survived --features Pclass Sex Age SibSp Fare Embarked
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdata as jd

Row = dict[str, Any]
MOST_CATEGORIES = 32


def make_datasets(
    path: str, label: str, features: list[str] | None
) -> tuple[jd.Dataset, jd.Dataset, int]:
    """Training and test sets of `{"x", "y"}`, and the number of labels, one being for none."""
    table = jd.read_csv(path, columns=features and [label, *features])
    classes = table.vocabulary(label)
    train, test = table.split(0.8, 0.2, seed=0)

    # Vocabularies and statistics come from the training rows alone.
    vocabularies, scales = {}, {}
    for name, cells in next(train.batch(len(train)).as_numpy_iterator()).items():
        if name != label and cells.dtype.kind in "biuf":
            scales[name] = np.nanmean(cells), np.nanstd(cells) or 1
        elif name != label:
            vocabularies[name] = train.vocabulary(name, max_size=MOST_CATEGORIES)

    def features_of(row: Row) -> Row:
        # The last id is for what is unknown or missing.
        parts = [jax.nn.one_hot(row[name], len(words) + 1) for name, words in vocabularies.items()]
        for name, (mean, deviation) in scales.items():
            scaled = (row[name] - mean) / deviation
            parts.append(jnp.stack([jnp.nan_to_num(scaled), jnp.isnan(scaled)]))
        return {"x": jnp.concatenate(parts), "y": row[label]}

    fields = {**vocabularies, label: classes}
    return (
        train.encode(fields).map(features_of),
        test.encode(fields).map(features_of),
        len(classes) + 1,
    )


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
