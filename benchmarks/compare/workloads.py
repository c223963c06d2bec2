"""What is measured, and what jaxdata aims for on each."""

import dataclasses

PHOTO = 224
"""The side of a photograph in a batch."""
CACHED = 256
"""Its short side in the cache of `imagenet_cached`, and both sides in `imagenet_policy`'s."""
ROW = 1024
"""The tokens in a packed row."""
CLASSES = 10
TFDS_NAME = "fashion_mnist:3.0.1"
FASTEST_PEER = "the fastest peer"
BASELINE = "baseline"
"""What stands for "jaxdata" in a loader's name, when it is another version."""


@dataclasses.dataclass(frozen=True)
class Target:
    against: str
    """A loader's name, or FASTEST_PEER."""
    times: float
    beyond: float | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    recipe: str
    """The pipeline that each side builds."""
    data: str
    batch: int
    about: str
    targets: tuple[Target, ...] = ()
    consumer: str = "idle"
    """What takes the batches: "idle", "first pass", "epochs", "training" or "scan"."""
    seconds: float = 0.5
    """Of a turn. It is longer where batches are slow."""
    unit: str = "examples"
    units_in_example: int = 1


_AHEAD = (Target(FASTEST_PEER, 1),)
_PHOTOS = (Target("tf.data", 1, 1.1), Target("tf.data, equal work", 2, 2.5))

_ALL = (
    Workload(
        *("mnist", "mnist", "mnist", 128, "shuffle, to float, one-hot"),
        targets=(Target(FASTEST_PEER, 5, 10), Target("by hand", 1.5)),
    ),
    Workload(
        *("cifar", "cifar", "cifar", 128, "crop, flip, brightness, contrast, standardize"),
        targets=(Target(FASTEST_PEER, 6, 10), Target("by hand", 1.1)),
    ),
    Workload("cifar_8", "cifar", "cifar", 8, "`cifar` in small batches", _AHEAD),
    Workload("cifar_1024", "cifar", "cifar", 1024, "`cifar` in large batches", _AHEAD),
    Workload(
        *("cifar_filtered", "cifar_filtered", "cifar", 128, "`cifar`, with one class filtered out"),
        targets=(Target("jaxdata, not filtered", 0.5),),
    ),
    Workload(
        *("randaugment", "randaugment", "cifar", 128, "pad and crop, flip, RandAugment(2, 9)"),
        targets=(Target("torch", 50, 100),),
    ),
    Workload("jpeg", "jpeg", "photos", 32, "decode, resize to 224, scale", _PHOTOS, seconds=1),
    Workload(
        *("imagenet", "imagenet", "photos", 32, "decode, random resized crop, flip, scale"),
        targets=_PHOTOS,
        seconds=1,
    ),
    Workload(
        *("jpeg_cached", "jpeg_cached", "photos", 32, "`jpeg`, decoded once"),
        targets=(Target("tf.data, not cached", 25, 50),),
    ),
    Workload(
        *("imagenet_cached", "imagenet_cached", "photos", 32),
        "`imagenet`, decoded once with a short side of 256",
        targets=(Target("tf.data, not cached", 5, 10),),
        seconds=1,
    ),
    Workload(
        *("tfds", "tfds", "tfds", 128, "the first pass over Fashion-MNIST, from opening it"),
        targets=(Target("tfds.data_source", 3),),
        consumer="first pass",
    ),
    Workload(
        *("pack", "pack", "documents", 32, "documents shuffled, joined and cut into rows of 1,024"),
        targets=(Target("Grain", 8),),
        unit="tokens",
        units_in_example=ROW,
    ),
    Workload("train", "cifar", "cifar", 128, "`cifar` into a Flax step", consumer="training"),
    Workload("memory_mnist", "mnist", "mnist", 128, "`mnist` for 50 epochs", consumer="epochs"),
    Workload("memory_cifar", "cifar", "cifar", 128, "`cifar` for 50 epochs", consumer="epochs"),
)
WORKLOADS = {workload.name: workload for workload in _ALL}
