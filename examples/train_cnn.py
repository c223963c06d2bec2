"""Trains a small Flax CNN with augmentation, and evaluates it on every test example once.

python examples/train_cnn.py                  # the sample that ships with jaxdata
python examples/train_cnn.py fashion_mnist    # any tfds set of labelled images of one size
python examples/train_cnn.py configs/cifar10_randaugment.yaml magnitude=5    # a config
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
        labels = batch["label"]
        if labels.ndim == 1:  # After MixUp they are soft already.
            labels = jax.nn.one_hot(labels, logits.shape[-1])
        return optax.softmax_cross_entropy(logits, labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def count_correct(model: CNN, batch: Batch) -> jax.Array:
    """How many rows are right, and how many are not padding."""
    labels = batch["label"] if batch["label"].ndim == 1 else batch["label"].argmax(-1)
    right = model(batch["image"]).argmax(-1) == labels
    valid = batch.get("valid", jnp.ones_like(right))
    return jnp.stack([(right & valid).sum(), valid.sum()])


def from_name(args: argparse.Namespace) -> tuple[jd.Dataset, jd.Dataset]:
    mesh, size = jax.sharding.Mesh(jax.devices(), "data"), args.batch_size or 128
    train, test = jd.load(
        args.dataset, ["train", "test"], data_dir=args.data_dir, manual_dir=args.manual_dir
    )
    train = train.shuffle(seed=0).random_map(distort, seed=1).batch(size, drop_remainder=True)
    test = test.map(centre).batch(size, pad_remainder=True)
    return train.prefetch_to_device(mesh), test.prefetch_to_device(mesh)


def from_config(args: argparse.Namespace) -> tuple[jd.Dataset, jd.Dataset]:
    options = {
        "*.batch.batch_size": args.batch_size,
        "*.load.data_dir": args.data_dir,
        "*.load.manual_dir": args.manual_dir,
    }
    given = [f"{path}={value}" for path, value in options.items() if value is not None]
    try:
        datasets = jd.from_config(args.dataset, [*given, *args.overrides])
    except ValueError as error:
        raise SystemExit(str(error)) from None
    return datasets["train"], datasets["validation" if "validation" in datasets else "test"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", default="fashion_mnist_sample", help="or a config")
    parser.add_argument("overrides", nargs="*", help="for a config, such as batch_size=64")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch-size", type=int, help="over all devices; by default 128")
    parser.add_argument("--data-dir", help="where tfds keeps its datasets")
    parser.add_argument("--manual-dir", help="a folder with the raw files, in place of a download")
    args = parser.parse_intermixed_args()
    is_config = args.dataset.endswith((".yaml", ".yml", ".json"))
    if args.overrides and not is_config:
        parser.error("overrides need a config")
    train, test = from_config(args) if is_config else from_name(args)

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
