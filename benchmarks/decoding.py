"""CPU time for one photograph, and how much of it holds the GIL.

    python benchmarks/decoding.py FOLDER_OF_JPEGS

Whole pipelines run to batches of NumPy arrays, and take turns. Time under the GIL is the process's
CPU time less that of the calls which release it, so it includes the engine, the switches between
threads, the timers themselves, and the copy out of a cache.
"""

import functools
import os
import pathlib
import statistics
import sys
import time

import numpy as np
import simplejpeg
from cykooz_resizer import rust_lib

import jaxdata as jd
from jaxdata._threads import concurrency, machine
from jaxdata.io import _resize

SIZE, EPOCHS, ROUNDS = (224, 224), 4, 3
released = []


def timed(fn):
    def call(*arguments, **options):
        start = time.thread_time()
        result = fn(*arguments, **options)
        released.append(time.thread_time() - start)
        return result

    return call


class TimedResizer:
    def __init__(self, make=rust_lib.RustResizer):
        inner = make()
        self.resize, self.resize_pil = timed(inner.resize), timed(inner.resize_pil)


def pipelines(folder):
    paths = sorted(
        p for p in pathlib.Path(folder).iterdir() if p.suffix.lower() in (".jpg", ".jpeg")
    )
    files = jd.Dataset.from_tensor_slices({"image": paths, "label": np.arange(len(paths))})
    jpegs = files.decode_images(short_side=256, jpeg_quality=90).cache()
    pixels = files.decode_images(short_side=256).cache()
    crop = functools.partial(jd.io.decode_random_resized_crop, size=SIZE)
    return {
        "decode_images": files.decode_images(SIZE),
        "decode_random_crops": files.decode_random_crops(SIZE, seed=0),
        "  from cached JPEGs": jpegs.decode_random_crops(SIZE, seed=0),
        "  from cached pixels": pixels.decode_random_crops(SIZE, seed=0),
        "  as a host map": files.random_map(crop, seed=0, host=True),
    }


def measure(ds):
    """Microseconds for a photograph: in all, and under the GIL."""
    released.clear()
    start = time.process_time()
    count = sum(len(batch["label"]) for batch in ds.repeat(EPOCHS).batch(128).as_numpy_iterator())
    seconds = time.process_time() - start
    return seconds / count * 1e6, (seconds - sum(released)) / count * 1e6


def main():
    rust_lib.RustResizer = TimedResizer
    releasing = {simplejpeg: "decode_jpeg", _resize: "_pack _unpack", os: "open read"}
    for module, names in releasing.items():
        for name in names.split():
            setattr(module, name, timed(getattr(module, name)))
    # On a busy machine, decoding would look like slow storage and get many more threads.
    concurrency.most_threads = lambda: machine.cores() + 1
    datasets = pipelines(sys.argv[1])
    rounds = [[measure(ds) for ds in datasets.values()] for _ in range(1 + ROUNDS)][1:]
    for name, *figures in zip(datasets, *rounds, strict=True):
        total, held = map(statistics.median, zip(*figures, strict=True))
        print(f"{name:22} {total:6,.0f} µs, of which about {held:4,.0f} under the GIL")


if __name__ == "__main__":
    main()
