"""How many decodes run at once on a large host, and how fast slow storage is read.

    python benchmarks/large_host.py

cores    The host claims 96 cores, and each decode is made to take 10 ms more, in which it holds
         no core. The figure is the most that were in progress at once.
storage  The real cores, and each file's read waits 20 ms. The figure is examples a second.

Both use a folder of small JPEGs, through the reader and through `jd.io` in a host map.
"""

import pathlib
import tempfile
import threading
import time
from unittest import mock

import jax
import numpy as np
from PIL import Image

import jaxdata as jd
from jaxdata import augment
from jaxdata._threads import machine
from jaxdata.io import _open


class Delay:
    def __init__(self, seconds):
        self.seconds, self.now, self.most = seconds, 0, 0
        self._lock, self._open_image = threading.Lock(), _open.open_image

    def __call__(self, *arguments):
        with self._lock:
            self.now += 1
            self.most = max(self.most, self.now)
        time.sleep(self.seconds)
        with self._lock:
            self.now -= 1
        return self._open_image(*arguments)


def run(folder, route, batch, size, delay, seconds):
    """Examples a second, after the first batch."""
    if route == "reader":
        ds = jd.read_image_folder(folder, size=size).shuffle(seed=0).repeat()
    else:
        ds = jd.Dataset.list_files(f"{folder}/*/*", seed=0).repeat()
        ds = ds.map(lambda path: jd.io.decode_image(path, size), host=True)
    ds = ds.map(augment.to_float).batch(batch)
    with mock.patch.object(_open, "open_image", delay), iter(ds) as batches:
        next(batches)
        start, count = time.perf_counter(), 0
        while time.perf_counter() < start + seconds:
            jax.block_until_ready(next(batches))
            count += batch
        return count / (time.perf_counter() - start)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for n, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (200, 32, 32, 3))):
            path = pathlib.Path(folder, str(n % 2), f"{n}.jpg")
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(path)
        for route in ("reader", "map"):
            for batch in (32, 256, 1024):
                with mock.patch.object(machine, "cores", return_value=96):
                    run(folder, route, batch, (224, 224), delay := Delay(0.01), 2)
                rate = run(folder, route, batch, (32, 32), Delay(0.02), 4)
                print(
                    f"{route:6} batch {batch:4}: cores {delay.most:3} decodes at once; "
                    f"storage {rate:,.0f} examples a second"
                )


if __name__ == "__main__":
    main()
