"""Trains a small Flax CNN with augmentation, and evaluates it on every test example once.

python examples/train_cnn.py                  # the sample that ships with jaxdata
python examples/train_cnn.py fashion_mnist    # any tfds set of labelled images of one size
"""

import argparse
import time

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxdata as jd
from jaxdata import augment

Batch = dict[str, jax.Array]
MARGIN = 1


def distort(key: jax.Array, example: Batch) -> Batch:
    crop, flip, light = jax.random.split(key, 3)
    height, width, _ = example["image"].shape
    image = augment.random_crop(crop, example["image"], (height - 2 * MARGIN, width - 2 * MARGIN))
    image = augment.to_float(augment.random_flip_left_right(flip, image))
    return {"image": augment.random_brightness(light, image, 0.05), "label": example["label"]}


def centre(example: Batch) -> Batch:
    image = example["image"][MARGIN:-MARGIN, MARGIN:-MARGIN]
    return {"image": augment.to_float(image), "label": example["label"]}


class CNN(nnx.Module):
    def __init__(self, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs) -> None:
        height, width, channels = shape
        self.first = nnx.Conv(channels, 24, (4, 4), strides=2, rngs=rngs)
        self.second = nnx.Conv(24, 48, (3, 3), strides=2, rngs=rngs)
        self.hidden = nnx.Linear(-(-height // 4) * -(-width // 4) * 48, 128, rngs=rngs)
        self.logits = nnx.Linear(128, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.second(nnx.relu(self.first(images))))
        return self.logits(nnx.relu(self.hidden(x.reshape(len(x), -1))))


@nnx.jit
def train_step(model: CNN, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    def loss_of(model: CNN) -> jax.Array:
        logits = model(batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def count_correct(model: CNN, batch: Batch) -> jax.Array:
    """How many rows are right, and how many are not padding."""
    right = model(batch["image"]).argmax(-1) == batch["label"]
    return jnp.stack([(right & batch["valid"]).sum(), batch["valid"].sum()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", default="fashion_mnist_sample")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=128, help="over all devices")
    parser.add_argument("--data-dir", help="where tfds keeps its datasets")
    parser.add_argument("--manual-dir", help="a folder with the raw files, in place of a download")
    args = parser.parse_args()

    mesh = jax.sharding.Mesh(jax.devices(), "data")
    train, test = jd.load(
        args.dataset, ["train", "test"], data_dir=args.data_dir, manual_dir=args.manual_dir
    )
    train = train.shuffle(seed=0).random_map(distort, seed=1)
    train = train.batch(args.batch_size, drop_remainder=True).prefetch_to_device(mesh)
    test = test.map(centre).batch(args.batch_size, pad_remainder=True).prefetch_to_device(mesh)

    model = CNN(train.element_spec["image"].shape[1:], len(train.class_names), nnx.Rngs(0))
    schedule = optax.cosine_onecycle_schedule(args.epochs * len(train), 5e-3)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for epoch in range(1, args.epochs + 1):
        start = time.perf_counter()
        losses = [train_step(model, optimizer, batch) for batch in train]
        right, seen = sum(jax.device_get([count_correct(model, batch) for batch in test]))
        print(
            f"epoch {epoch}: loss {sum(jax.device_get(losses)) / len(losses):.3f}, "
            f"accuracy {right / seen:.1%} on {seen:,} test examples, "
            f"{time.perf_counter() - start:.1f} s"
        )


if __name__ == "__main__":
    main()
