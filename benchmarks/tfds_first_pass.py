"""The first pass over a prepared tfds split, decoding included, against `tfds.data_source`.

    python benchmarks/tfds_first_pass.py [--data-dir DIR] [--manual-dir RAW_DIR]

Every run is a new process, so nothing is decoded or compiled beforehand. The clock starts after
the imports, before the dataset is opened. Each side shuffles, and makes batches of 128. jaxdata's
go to the device, and the consumer waits for each; the peer's stay in NumPy. tfds decodes with
OpenCV where that is installed, which is its faster setting.
"""

import argparse
import concurrent.futures
import importlib.util
import json
import multiprocessing
import os
import pathlib
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter

import jaxdata as jd
from jaxdata._sources.formats.tfrecord import TFRecordFile

NAME = "fashion_mnist"
VERSION = "3.0.1"
BATCH = 128
TARGET = 3.0
PEER = "tfds.data_source, ArrayRecord"


def peer(data_dir: pathlib.Path) -> Iterator[Any]:
    source = tfds.data_source(f"{NAME}:{VERSION}", split="train", data_dir=data_dir, download=False)
    order = np.random.default_rng(0).permutation(len(source)).tolist()
    for start in range(0, len(order), BATCH):
        rows = source.__getitems__(order[start : start + BATCH])
        yield {field: np.stack([row[field] for row in rows]) for field in rows[0]}


def ours(data_dir: pathlib.Path, resident: bool | None = None) -> Iterator[Any]:
    train = jd.load(f"{NAME}:{VERSION}", "train", data_dir=data_dir, download=False)
    for batch in train.shuffle(seed=0).batch(BATCH).prefetch_to_device(resident=resident):
        yield jax.block_until_ready(batch)


def first_pass(loader: Any, *arguments: Any) -> tuple[float, tuple[int, int]]:
    """Examples a second, and the sums of all pixels and labels, to show that the data is alike."""
    jax.devices()
    start = time.perf_counter()
    batches = list(loader(*arguments))
    seconds = time.perf_counter() - start
    images, labels = (np.concatenate([b[field] for b in batches]) for field in ("image", "label"))
    return len(labels) / seconds, (int(images.sum()), int(labels.sum()))


def copy_as_array_record(data_dir: pathlib.Path, target: pathlib.Path) -> None:
    """`tfds.data_source` cannot read TFRecord, and tfds' own converter needs Apache Beam."""
    folder = target / NAME / VERSION
    shutil.copytree(data_dir / NAME / VERSION, folder)
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "array_record"}))
    for path in folder.glob("*.tfrecord-*"):
        file = TFRecordFile(path)
        converted = path.with_name(path.name.replace("tfrecord", "array_record"))
        writer = ArrayRecordWriter(os.fspath(converted), "group_size:1")  # As tfds writes it.
        for record in file.read(np.arange(len(file))):
            writer.write(record)
        writer.close()


def measure(cases: dict[str, tuple[Any, ...]], runs: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in cases}
    sums = set()
    spawn = multiprocessing.get_context("spawn")
    for _ in range(runs):  # The cases take turns, so that a noisy minute falls on all alike.
        for name, case in cases.items():
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as process:
                rate, total = process.submit(first_pass, *case).result()
            rates[name].append(rate)
            sums.add(total)
    if len(sums) != 1:
        raise SystemExit(f"The loaders gave different data. Sums of pixels and labels: {sums}")
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    default = os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    parser.add_argument("--data-dir", type=pathlib.Path, default=default)
    parser.add_argument("--manual-dir", help="a folder with Fashion-MNIST's four raw files")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    data_dir = options.data_dir.expanduser()
    jd.load(f"{NAME}:{VERSION}", data_dir=data_dir, manual_dir=options.manual_dir)

    with tempfile.TemporaryDirectory() as scratch:
        converted = pathlib.Path(scratch)
        copy_as_array_record(data_dir, converted)
        cases = {
            PEER: (peer, converted),
            "jaxdata, TFRecord": (ours, data_dir),
            "jaxdata, ArrayRecord": (ours, converted),
            "jaxdata, TFRecord, not resident": (ours, data_dir, False),
        }
        rates = measure(cases, options.runs)

    decoder = "OpenCV" if importlib.util.find_spec("cv2") else "Pillow"
    print(f"jax {jax.__version__} on {jax.default_backend()}, tfds {tfds.__version__} ({decoder})")
    print(f"Examples a second, median (range) of {options.runs}. Target: {TARGET:g}x or more.")
    for name, found in rates.items():
        median, spread = statistics.median(found), f"({min(found):,.0f} to {max(found):,.0f})"
        print(f"{name:32}{median:9,.0f} {spread:22}{median / statistics.median(rates[PEER]):5.1f}x")


if __name__ == "__main__":
    main()
