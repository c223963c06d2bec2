"""What is run, in which order, and at what sizes."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.compare.job import CORES
from benchmarks.compare.loaders import LOADERS, Loader
from benchmarks.compare.workloads import PHOTO, WORKLOADS, Workload

OURS, BY_HAND, LIMIT = "jaxdata", "by hand", "limit"
ON_DEVICE = "jaxdata, host=False"

# The batch of each is set by a `Scale`.
_ALL = (
    WORKLOADS["cifar"],
    WORKLOADS["imagenet"],
    Workload("scan", "cifar", "cifar", 0, "`cifar` under `scan`, summed", consumer="scan"),
    Workload(
        *("imagenet_policy", "imagenet_policy", "photos", 0),
        "from a resident cache of 256x256: random resized crop, flip, RandAugment(2, 9), normalize",
    ),
    WORKLOADS["imagenet_cached"],
    WORKLOADS["randaugment"],
    Workload(
        *("transfer", "transfer", "pixels", 0, "uint8 images from the host to the device"),
        unit="bytes",
        units_in_example=PHOTO * PHOTO * 3,
    ),
)
MEASURED = {workload.name: workload for workload in _ALL}


@dataclasses.dataclass(frozen=True)
class Scale:
    batches: dict[str, tuple[int, ...]]
    """By workload. The main one, then the largest, then others."""
    photos: int
    """In an epoch, and so in the cache. The files are repeated up to it."""
    seconds: float
    """Of a turn. It is twice that for peers and where JPEGs are decoded."""
    scanned: int
    """The most examples in one call of `scan`."""
    resnet_batch: int
    resnet_steps: int
    sample: bool = False
    """Whether to check a few ops only, and to train a small network in place of ResNet-50."""


def _batches(small: tuple[int, ...], photos: tuple[int, ...], cached: tuple[int, ...]) -> Any:
    once = dict.fromkeys(("imagenet_cached", "transfer"), photos[:1])
    return dict.fromkeys(MEASURED, small) | once | {"imagenet": photos, "imagenet_policy": cached}


_SMALL = (1024, 8192, 128)
SCALES = {
    "accelerator": Scale(
        _batches(_SMALL, (256, 8192, 1024), (1024, 8192, 256)), 4096, 0.4, 2**23, 256, 30
    ),
    # 8,192 photographs are 5 GB of floats, and a loader holds several batches.
    "cpu": Scale(_batches(_SMALL, (32, 256), (32, 128)), 512, 0.4, 2**16, 8, 2),
    "quick": Scale(_batches((128,), (16,), (8,)), 32, 0.05, 2**12, 8, 2, sample=True),
}
_SAMPLE = (
    *("cifar", "imagenet, from files", "crops of files, host=False", "no map"),
    *("random_resized_crop", "rotate", "equalize", "cifar_train", "mixup", "boxes_to_coco"),
)


@dataclasses.dataclass(frozen=True)
class Step:
    question: str
    """A method of the worker."""
    arguments: dict[str, Any]
    peer: str | None = None
    """Whose process runs it, if not JAX's."""


@dataclasses.dataclass(frozen=True)
class Part:
    share: float
    """Of the time, relative to the other parts."""
    steps: Sequence[Step]


def parts(scale: Scale, cases: dict[str, list[str]], peers: Sequence[Loader]) -> list[Part]:
    """`cases` has the names of the pipelines to compare with the CPU, by group."""
    ours = [loader for loader in LOADERS if loader.name in (OURS, BY_HAND, LIMIT)]
    on_device = [loader for loader in LOADERS if loader.name == ON_DEVICE]

    def rates(loaders: Sequence[Loader], names: Iterable[str], sizes: slice) -> list[Step]:
        """The sides of a workload run one after another, since their ratio is what counts."""
        return [
            Step("rate", {"workload": name, "batch": batch, "loader": x.name}, _peer(x))
            for name in names
            for batch in scale.batches[name][sizes]
            for x in loaders
            if x.runs(MEASURED[name])
        ]

    def of_peers(sizes: slice) -> list[Step]:
        return [step for peer in peers for step in rates([peer], MEASURED, sizes)]

    def agreement(group: str) -> list[Step]:
        names = [name for name in cases[group] if name in _SAMPLE or not scale.sample]
        size = max(2 * CORES, 6)
        return [
            Step("agree", {"group": group, "names": names[start : start + size]})
            for start in range(0, len(names), size)
        ]

    pipelines, on_bytes, on_floats = map(agreement, cases)
    targeted, others = list(MEASURED)[:4], list(MEASURED)[5:]
    fed = [(LIMIT, "imagenet_policy"), (OURS, "imagenet_policy"), (OURS, "imagenet")]
    main, largest, rest = slice(1), slice(1, 2), slice(2, None)
    # The files are last, since a batch of the largest size takes a second to decode.
    by_cost = sorted(MEASURED, key=lambda name: name == "imagenet")
    return [
        Part(70, rates(ours, targeted, main)),
        Part(35, pipelines),
        Part(30, rates(on_device, MEASURED, main) + rates(ours, ["imagenet_cached"], main)),
        Part(85, [Step("train", {"workload": name, "loader": x}) for x, name in fed]),
        Part(75, on_bytes),
        Part(20, rates(ours, others, main)),
        Part(65, rates(ours, by_cost, largest)),
        Part(50, of_peers(main)),
        Part(25, [] if scale.sample else on_floats),
        Part(25, rates(ours, by_cost, rest)),
        Part(5, of_peers(slice(1, None))),
    ]


def _peer(loader: Loader) -> str | None:
    return loader.family if loader.role == "peer" else None
