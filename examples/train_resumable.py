"""Trains a Flax model on all devices. Kill it at any moment, and run it again to go on.

    python examples/train_resumable.py /tmp/checkpoints

The model, the optimizer and the iterator are in one Orbax checkpoint, so the final weights are
those of an unbroken run, bit for bit. For four devices on a CPU, set JAX_NUM_CPU_DEVICES=4.
"""

import argparse
import hashlib
import pathlib

import jax
import numpy as np
import optax
import orbax.checkpoint.experimental.v1 as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxdata as jd
from jaxdata import augment

Batch = dict[str, jax.Array]
CLASSES = 10


def distort(key: jax.Array, example: Batch) -> Batch:
    image = augment.random_flip_left_right(key, example["image"])
    return {"image": augment.to_float(image), "label": example["label"]}


def mix(key: jax.Array, batch: Batch) -> Batch:
    return augment.mixup(key, batch, CLASSES)


class MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(28 * 28, 128, rngs=rngs)
        self.logits = nnx.Linear(128, CLASSES, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.logits(nnx.relu(self.hidden(images.reshape(len(images), -1))))


@nnx.jit
def train_step(model: MLP, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    def loss_of(model: MLP) -> jax.Array:
        return optax.softmax_cross_entropy(model(batch["image"]), batch["label"]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path, help="where checkpoints are kept")
    parser.add_argument("--epochs", type=int, default=20, help="raise it later to train on")
    parser.add_argument("--batch-size", type=int, default=128, help="over all devices")
    parser.add_argument("--save-every", type=int, default=50, help="in steps")
    args = parser.parse_args()

    mesh = Mesh(jax.devices(), "data")
    train = jd.load("fashion_mnist_sample", "train").shuffle(seed=0).repeat(args.epochs)
    train = train.random_map(distort, seed=1).batch(args.batch_size, drop_remainder=True)
    train = train.random_map(mix, seed=2).prefetch_to_device(mesh)

    model = MLP(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    both = (model, optimizer)
    nnx.update(both, jax.device_put(nnx.state(both), NamedSharding(mesh, PartitionSpec())))

    checkpointer = ocp.training.Checkpointer(
        args.folder.resolve(),
        preservation_policy=ocp.training.preservation_policies.LatestN(2),
        cleanup_tmp_directories=True,
    )
    with checkpointer, iter(train) as batches:
        done = 0
        if checkpointer.latest:
            done = checkpointer.latest.step
            wanted = {"state": nnx.state(both), "batches": batches}
            nnx.update(both, checkpointer.load_checkpointables(done, wanted)["state"])
        print(f"starting after step {done} of {len(train)}, on {mesh.size} devices", flush=True)
        for step, batch in enumerate(batches, done + 1):
            loss = train_step(model, optimizer, batch)
            if step % args.save_every == 0 or step == len(train):
                checkpointer.save_checkpointables_async(
                    step, {"state": nnx.state(both), "batches": batches}, force=True
                )
                print(f"step {step}: loss {loss:.3f}", flush=True)

    weights = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(nnx.state(model)))
    print(f"weights {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
