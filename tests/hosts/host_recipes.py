"""Recipes that run alike in a group of processes and, for reference, in the tests' own."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata as jd
from jaxdata import augment

D = jd.Dataset


class Counting:
    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return index


def keyed(key, x):
    return {"id": x, "key": jax.random.key_data(key)}


def stored(count):
    return D.from_tensor_slices(np.arange(count))


def read(count):
    return D.from_source(Counting(count))


def pictures(source):
    def paint(x):
        return {"image": jnp.full((2, 2, 1), x, jnp.float32), "label": x % 5, "id": x}

    return source.map(paint)


def mixed(key, batch):
    pairs = augment.mixup(key, {"image": batch["image"], "label": batch["label"]}, 5, 1.0)
    return {**batch, **pairs, "key": jnp.tile(jax.random.key_data(key), (len(batch["id"]), 1))}


def training(source, seed=0):
    ds = pictures(source.shuffle(seed=seed).repeat(2)).batch(8, drop_remainder=True)
    return ds.random_map(mixed, seed=1)


def documents():
    return D.from_tensor_slices([list(range(n % 7)) for n in range(40)])


def uneven():
    """Of the first eight rows, only the last four differ in shape."""
    return D.from_source([{"id": n, "tokens": [1] * max(n, 3)} for n in range(16)])


def noisy(rng, x):
    return x * 100 + rng.integers(100)


def crops(resident):
    rng = np.random.default_rng(0)
    images = [{"image": rng.integers(0, 256, (9 + n, 14, 3), np.uint8), "id": n} for n in range(16)]
    ds = D.from_source(images).cache() if resident else D.from_source(images)
    return ds.shuffle(seed=0).decode_random_crops((8, 8), seed=1, host=False).batch(8)


def in_bands(source):
    ds = D.from_source(source).shuffle(seed=0).map(lambda n: np.full(n % 6 + 1, n), host=True)
    return ds.batch_by(np.arange(48) % 6 // 3, 8, padded_shapes=[[3], [6]])


RECIPES = {
    "batch_by": lambda: in_bands(Counting(48)),
    "resident_crops": lambda: crops(True),
    "sent_crops": lambda: crops(False),
    "resident": lambda: stored(20).shuffle(seed=0).repeat(2).random_map(keyed, seed=1).batch(8),
    "read": lambda: read(20).shuffle(seed=0).repeat(2).random_map(keyed, seed=1).batch(8),
    "range": lambda: D.range(24).shuffle(seed=0).batch(8),
    "short_but_divisible": lambda: read(20).batch(8),
    "padded": lambda: read(9).batch(8, pad_remainder=True),
    "host_map": lambda: read(16).random_map(noisy, seed=0, host=True).map(jnp.negative).batch(8),
    "device_then_host": lambda: read(16).map(jnp.negative).map(abs, host=True).batch(8),
    "host_map_of_batches": lambda: read(16).batch(8).map(np.cumsum, host=True),
    "concatenate": lambda: read(5).concatenate(D.range(50, 61)).batch(8),
    "concatenate_maps": lambda: read(5).map(jnp.negative).concatenate(read(11).map(abs)).batch(8),
    "concatenate_batches": lambda: read(8).batch(8).concatenate(stored(16).batch(8)),
    "mixture": lambda: (
        D.sample_from_datasets([read(5).repeat(), D.range(50, 60).repeat()], seed=0)
        .take(24)
        .batch(8)
    ),
    "zip": lambda: D.zip(stored(16).shuffle(seed=0), read(16)).batch(8).enumerate(),
    "pack": lambda: documents().shuffle(seed=0).pack(6).batch(8, pad_remainder=True),
    "pad_to": lambda: documents().pad_to(4).batch(8),
    "padded_batch": lambda: documents().padded_batch(8),
    "drops_a_ragged_field": lambda: uneven().map(lambda example: example["id"]).batch(8),
    "cache": lambda: read(16).map(jnp.negative).cache().shuffle(seed=0).batch(8),
    "generator": lambda: D.from_generator(lambda: range(20)).shuffle(7, seed=0).batch(4),
    "filter": lambda: (
        D.range(50)
        .filter(lambda x: x % 3 == 0)
        .random_map(keyed, seed=0)
        .batch(8, pad_remainder=True)
    ),
    "keys": lambda: read(16).random_map(lambda key, x: (key, x), seed=0).batch(8),
    "scalars": lambda: read(3),
}


def stream():
    return D.from_generator(lambda: range(600)).shuffle(50, seed=0).batch(4)


def everywhere(explicit=False):
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(jax.devices(), ("data",), axis_types=(kind,))


def grid(order, names):
    return Mesh(np.array(jax.devices())[list(order)].reshape(2, -1), names)


def layouts():
    """Shardings of the first four devices, for the fields of `keyed`."""
    rows, wide = P("data"), P("data", "model")
    straight, crossed = grid(range(4), ("data", "model")), grid([3, 0, 1, 2], ("data", "model"))
    return {
        "data_first": NamedSharding(straight, rows),
        "model_first": NamedSharding(grid(range(4), ("model", "data")), rows),
        "crossed": NamedSharding(crossed, rows),
        "both_axes": NamedSharding(straight, P(("model", "data"))),
        "replicated": NamedSharding(straight, P()),
        "explicit": NamedSharding(jax.make_mesh((2, 2), ("data", "model")), rows),
        "by_field": {"id": NamedSharding(straight, P()), "key": NamedSharding(straight, wide)},
        "two_meshes": {"id": NamedSharding(crossed, rows), "key": NamedSharding(straight, wide)},
    }


def pieces(element):
    """For each leaf, where each piece on this process's devices lies, and what it holds."""

    def of(leaf):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        return {
            "shape": leaf.shape,
            "pieces": [
                [[(s.start, s.stop) for s in shard.index], np.asarray(shard.data).tolist()]
                for shard in leaf.addressable_shards
            ],
        }

    return [of(leaf) for leaf in jax.tree.leaves(element)]


def weighted_sum(total, batch):
    """A step with a collective, whose value shows any row that is out of place."""
    value = (batch["image"].mean((1, 2, 3)) * jnp.arange(1, len(batch["id"]) + 1)).sum()
    return total + value, value
