"""torch's DataLoader with torchvision v2, and scaling left to whole batches."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

from benchmarks.compare.job import CORES, Batches, Job
from benchmarks.compare.sides import photographs
from benchmarks.compare.workloads import CLASSES, PHOTO

PACKAGES = ("torch", "torchvision")

torch.set_num_threads(1)  # The workers have the cores.


def settings(job: Job) -> dict[str, dict[str, Any]]:
    many = f"{CORES} workers"
    if job.recipe in ("mnist", "cifar"):
        return {"no workers": {"workers": 0}, many: {}}
    return {f"{many}, tensors": {}, f"{many}, Pillow": {"pillow": True}}


def batches(job: Job, workers: int = CORES, pillow: bool = False) -> Batches:
    loader = torch.utils.data.DataLoader(
        _Examples(_reader(job, pillow), job.columns["label"].tolist()),
        # It is endless, so that workers never drain at the end of an epoch.
        batch_sampler=(rows.tolist() for rows in job.indices()),
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    for image, label in loader:
        if job.workload.data == "photos":
            image = image.float().div_(127.5).sub_(1)
        elif job.recipe != "cifar":
            image = image / 255
        if job.recipe in ("mnist", "cifar"):
            label = torch.nn.functional.one_hot(label, CLASSES).float()
        yield {"image": image, "label": label}


class _Examples(torch.utils.data.Dataset):
    def __init__(self, read: Callable[[int], Any], labels: list[int]) -> None:
        self._read, self._labels = read, labels

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self._read(row), self._labels[row]


def _reader(job: Job, pillow: bool) -> Callable[[int], Any]:
    images, flip = job.columns["image"], v2.RandomHorizontalFlip()
    if job.recipe == "imagenet_policy":
        images = photographs.images_in_memory(job)
        steps = [v2.RandomResizedCrop(PHOTO), flip, v2.RandAugment(2, 9)]
    elif job.workload.data == "photos":
        window = job.recipe == "imagenet"
        if pillow:
            return lambda i: photographs.decode(images[i], _generator() if window else None)
        steps = [v2.RandomResizedCrop(PHOTO), flip] if window else [v2.Resize((PHOTO, PHOTO))]
        resize = v2.Compose(steps)
        return lambda i: resize(torchvision.io.decode_image(images[i], "RGB"))
    elif job.recipe == "randaugment":
        steps = [v2.RandomCrop(32, padding=4), flip, v2.RandAugment(2, 9)]
    else:
        steps = [v2.RandomCrop(24), flip]
    if pillow:
        distort = v2.Compose([*steps, v2.PILToTensor()])
        return lambda i: distort(Image.fromarray(images[i]))
    planes, distort = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous(), v2.Compose(steps)
    if job.recipe == "mnist":
        return planes.__getitem__
    if job.recipe == "cifar":
        return lambda i: _colour(distort(planes[i]))
    return lambda i: distort(planes[i])


def _generator() -> np.random.Generator:
    """torch seeds `random` in each worker."""
    return np.random.default_rng(random.getrandbits(63))


def _colour(image: torch.Tensor) -> torch.Tensor:
    """ColorJitter multiplies and clips, which is other work than the recipe's."""
    image = image.float().add_(random.uniform(-63, 63))
    image = torch.lerp(image.mean((1, 2), keepdim=True), image, random.uniform(0.2, 1.8))
    image -= image.mean()
    return image.div_(max(image.norm().item(), 1) * image.numel() ** -0.5)
