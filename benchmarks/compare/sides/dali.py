"""NVIDIA DALI: its GPU operators where there is a GPU, and else its CPU operators."""

from typing import Any

from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug import rand_augment

from benchmarks.compare.job import CORES, Batches, Job
from benchmarks.compare.workloads import CLASSES, PHOTO

PACKAGES = ("nvidia-dali-cuda120", "nvidia-dali-cuda130")


def settings(job: Job) -> dict[str, dict[str, Any]]:
    many = f"{CORES} threads"
    if job.recipe == "imagenet":
        return {f"{many}, decoding the window": {"window": True}, f"{many}, decoding the whole": {}}
    return {many: {}} if job.recipe == "jpeg" else {many: {}, "1 thread": {"threads": 1}}


def batches(job: Job, threads: int = CORES, window: bool = False) -> Batches:
    define = pipeline_def(
        batch_size=job.batch,
        num_threads=threads,
        device_id=0 if job.gpu else None,
        seed=0,
        exec_dynamic=True,  # Its outputs stay valid, so they need no copy.
        enable_conditionals=job.recipe == "randaugment",
    )
    graph = (
        define(_photographs)(job, window) if job.workload.data == "photos" else define(_small)(job)
    )
    while True:
        image, label = graph.run()
        yield {"image": image.as_tensor(), "label": label.as_tensor()}


def _small(job: Job) -> tuple[Any, Any]:
    order, images, labels = job.indices(), job.columns["image"], job.columns["label"]

    def gather() -> tuple[Any, Any]:
        rows = next(order)
        return images[rows], labels[rows]

    image, label = fn.external_source(gather, num_outputs=2, layout=["HWC", ""])
    if job.gpu:
        image, label = image.gpu(), label.gpu()
    if job.recipe == "mnist":
        image = fn.crop_mirror_normalize(image, std=255.0, output_layout="HWC")
        return image, fn.one_hot(label, num_classes=CLASSES)
    if job.recipe == "cifar":
        image = fn.crop_mirror_normalize(
            image,
            crop=(24, 24),
            crop_pos_x=fn.random.uniform(range=(0, 1)),
            crop_pos_y=fn.random.uniform(range=(0, 1)),
            mirror=fn.random.coin_flip(),
            output_layout="HWC",
        )
        image = fn.brightness_contrast(
            image,
            brightness_shift=fn.random.uniform(range=(-63, 63)),
            contrast=fn.random.uniform(range=(0.2, 1.8)),
            contrast_center=128.0,
        )
        return fn.normalize(image, epsilon=1 / (24 * 24 * 3)), fn.one_hot(
            label, num_classes=CLASSES
        )
    start = fn.random.uniform(values=list(range(-4, 5)), shape=2, dtype=types.INT32)
    image = fn.slice(image, start=start, shape=(32, 32), axes=(0, 1), out_of_bounds_policy="pad")
    image = fn.flip(image, horizontal=fn.random.coin_flip())
    image = rand_augment.rand_augment(image, n=2, m=9, shape=(32, 32), fill_value=0)
    return fn.crop_mirror_normalize(image, std=255.0, output_layout="HWC"), label


def _photographs(job: Job, window: bool) -> tuple[Any, Any]:
    data, label = fn.readers.file(files=job.columns["image"], shuffle_after_epoch=True)
    device, size = "mixed" if job.gpu else "cpu", (PHOTO, PHOTO)
    if window:
        image = fn.resize(fn.decoders.image_random_crop(data, device=device), size=size)
    else:
        resize = fn.random_resized_crop if job.recipe == "imagenet" else fn.resize
        image = resize(fn.decoders.image(data, device=device), size=size)
    mirror = fn.random.coin_flip() if job.recipe == "imagenet" else 0
    image = fn.crop_mirror_normalize(
        image, mean=127.5, std=127.5, mirror=mirror, output_layout="HWC"
    )
    return image, label[0]
