"""Finds each workload's data, and leaves it in a form that every side can read."""

import json
import os
import pathlib
import shutil

import numpy as np

import jaxdata as jd
from benchmarks.compare.workloads import TFDS_NAME

_IDX_FILES = [
    f"{split}-{part}-ubyte.gz"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
]
_MOST_PHOTOS = 1000


class Missing(Exception):
    """The message says what the data folder must hold."""


def stage(kind: str, data: pathlib.Path | None, folder: pathlib.Path, cache: pathlib.Path) -> str:
    """Writes what `Job` reads into `folder`, and describes it. What is slow stays in `cache`."""
    rng, target = np.random.default_rng(0), folder / f"{kind}.npz"
    fashion = data / "fashion_mnist" if data else None
    # With one file absent, tfds would go and download it.
    if fashion and not all((fashion / name).is_file() for name in _IDX_FILES):
        fashion = None

    if kind == "mnist":
        ds = jd.read_idx(fashion) if fashion else jd.load("fashion_mnist_sample", "train")
        return _repeat(ds, 60_000, target, "Fashion-MNIST" if fashion else "the embedded sample")
    if kind == "cifar":
        if not (files := sorted(data.glob("cifar10/*.bin"))[:5] if data else []):
            raise Missing("`cifar10/*.bin`, CIFAR-10's binary records")
        return _repeat(jd.read_cifar(files), 50_000, target, "CIFAR-10")
    if kind == "photos":
        if not (paths := find_photos(data / "photos") if data else []):
            raise Missing("`photos/`, a folder of JPEG photographs")
        (folder / "photos.json").write_text(json.dumps(paths))
        return f"{len(paths):,} photographs"
    if kind == "tfds":
        if not fashion:
            raise Missing(f"`fashion_mnist/`, with {', '.join(_IDX_FILES)}")
        (folder / "tfds").symlink_to(_prepare(fashion, cache / "tfds-data"))
        return "Fashion-MNIST, prepared by tfds"
    ends = np.ceil(rng.lognormal(np.log(330) - 0.5, 1, 20_000)).astype(int).cumsum()
    np.savez(target, tokens=rng.integers(1, 50_000, ends[-1], np.int32), cuts=ends[:-1])
    return "20,000 documents of log-normal length, with a mean of 330"


def find_photos(folder: pathlib.Path) -> list[str]:
    """The first JPEGs under `folder`, without listing the rest of a large one."""
    paths: list[str] = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        names = [n for n in sorted(files) if n[0] != "." and n.lower().endswith((".jpg", ".jpeg"))]
        paths += [os.path.join(parent, name) for name in names]
        if len(paths) >= _MOST_PHOTOS:
            break
    return paths[:_MOST_PHOTOS]


def _repeat(ds: jd.Dataset, count: int, target: pathlib.Path, name: str) -> str:
    whole = next(ds.batch(len(ds)).as_numpy_iterator())
    rows = np.arange(count) % len(ds)
    np.savez(target, image=whole["image"][rows], label=whole["label"][rows].astype(np.int32))
    return f"{count:,} images of {name}" + f" ({len(ds):,}, repeated)" * (len(ds) < count)


def _prepare(raw: pathlib.Path, folder: pathlib.Path) -> pathlib.Path:
    """One data_dir of each format: `tfds.data_source` cannot read TFRecord, and tfds' own
    converter needs Apache Beam."""
    if (folder / "array_record").exists():
        return folder
    from array_record.python.array_record_module import ArrayRecordWriter

    jd.load(TFDS_NAME, data_dir=folder / "tfrecord", manual_dir=raw)
    inside = pathlib.Path(*TFDS_NAME.split(":"))
    copy = folder / "unfinished" / inside
    shutil.copytree(folder / "tfrecord" / inside, copy, dirs_exist_ok=True)
    info = json.loads((copy / "dataset_info.json").read_text())
    (copy / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "array_record"}))
    for path in list(copy.glob("*.tfrecord-*")):
        converted = path.with_name(path.name.replace("tfrecord", "array_record"))
        writer = ArrayRecordWriter(str(converted), "group_size:1")  # As tfds writes it.
        for records in jd.read_tfrecords(path, parse=False).batch(1000).as_numpy_iterator():
            for record in records:
                writer.write(record)
        writer.close()
        path.unlink()
    (folder / "unfinished").rename(folder / "array_record")
    return folder
