"""Start-up and memory of each reader at ten times the records, and at ten times the files.

    python benchmarks/scaling_readers.py [--records 10000] [READER ...]

Each case runs in a new process, after a small run of the same reader to load its libraries.
Start-up is from the call to the first shuffled batch, the best of three. Memory is the most that
the process owns (its resident set, less mapped files) over 200 shuffled batches, above that before
the call. A source within a tenth of RAM is normally held whole, if it is CIFAR, IDX or Parquet;
here that budget is set to nothing, so that they behave as data too large for it does. A CSV file
of up to 16 MiB is held whole.
"""

import argparse
import concurrent.futures
import gzip
import multiprocessing
import pathlib
import struct
import tempfile
import time
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import jaxdata as jd
from jaxdata._sources.formats import tfrecord
from jaxdata._threads import machine

WIDTH = 784
STEPS = 200
READERS: dict[str, Any] = {
    "tfrecord": jd.read_tfrecords,
    "tfrecord.gz": jd.read_tfrecords,
    "array_record": jd.read_array_records,
    "fixed": lambda path: jd.read_fixed_length_records(path, WIDTH),
    "cifar": jd.read_cifar,
    "idx": jd.read_idx,
    "parquet": jd.read_parquet,
    "csv": jd.read_csv,
}


def example(data: bytes) -> bytes:
    """A `tf.Example` with one feature of bytes. Every size here takes two bytes to write."""

    def field(number: int, inner: bytes) -> bytes:
        return bytes([number << 3 | 2, len(inner) & 127 | 128, len(inner) >> 7]) + inner

    return field(1, field(1, b"\n\x01x" + field(2, field(1, field(1, data)))))


def write(kind: str, stem: pathlib.Path, count: int) -> None:
    rows = np.random.default_rng(0).integers(
        0, 10, (count, 3073 if kind == "cifar" else WIDTH), "u1"
    )
    path = stem.with_suffix(".bin" if kind == "cifar" else f".{kind}")
    if kind.startswith("tfrecord"):
        data = b"".join(tfrecord.frame(example(row.tobytes())) for row in rows)
        path.write_bytes(gzip.compress(data, 1) if kind.endswith("gz") else data)
    elif kind == "array_record":
        from array_record.python.array_record_module import ArrayRecordWriter

        writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
        for row in rows:
            writer.write(example(row.tobytes()))
        writer.close()
    elif kind == "idx":
        images = struct.pack(">4I", 0x803, count, 28, 28) + rows.tobytes()
        stem.with_name("train-images-idx3-ubyte").write_bytes(images)
        labels = struct.pack(">2I", 0x801, count) + rows[:, 0].tobytes()
        stem.with_name("train-labels-idx1-ubyte").write_bytes(labels)
    elif kind == "parquet":
        table = pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDTH)})
        pyarrow.parquet.write_table(table, path, row_group_size=2000)
    elif kind == "csv":
        pyarrow.csv.write_csv(pa.table({f"x{i}": rows[:, i] / 8 for i in range(16)}), path)
    else:
        rows.tofile(path)


def owned() -> int:
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


def measure(kind: str, small: pathlib.Path, folder: pathlib.Path) -> tuple[float, float]:
    """Seconds to start, and megabytes held."""
    machine.host_budget = lambda: 0

    def batches(path: pathlib.Path) -> Any:
        return iter(jd.as_numpy(READERS[kind](path).shuffle(seed=0).repeat().batch(128)))

    with batches(small) as stream:
        next(stream)
    before, most = owned(), 0
    with batches(folder) as stream:
        for step in range(1, STEPS + 1):
            next(stream)
            if step % 100 == 0:
                time.sleep(0.5)  # Lets the prefetch queue fill, so that it is alike in all cases.
                most = max(most, owned())
    starts = []
    for _ in range(3):
        began = time.perf_counter()
        with batches(folder) as stream:
            next(stream)
            starts.append(time.perf_counter() - began)
    return min(starts), (most - before) / 1e6


def run(kind: str, files: int, each: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as root:
        small, folder = pathlib.Path(root, "small"), pathlib.Path(root, "data")
        small.mkdir()
        folder.mkdir()
        write(kind, small / "part", 256)
        for number in range(files):
            write(kind, folder / f"part{number}", each)
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            return pool.submit(measure, kind, small, folder).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("readers", nargs="*", default=list(READERS))
    parser.add_argument("--records", type=int, default=10_000)
    args = parser.parse_args()
    each = args.records // 10
    print(f"{'':26}{'start-up s':>12}{'times':>7}{'held MB':>9}{'B/record':>10}")
    for kind in args.readers:
        cases = {"": (10, each), "10x records": (10, 10 * each), "10x files": (100, each)}
        if kind == "idx":
            cases = {"": (1, 10 * each), "10x records": (1, 100 * each)}
        results = {name: run(kind, *case) for name, case in cases.items()}
        for name, (start, held) in results.items():
            times = f"{start / results[''][0]:.1f}" if name else ""
            growth = f"{(held - results[''][1]) * 1e6 / (90 * each):.0f}" if name else ""
            print(f"{kind:13}{name:13}{start:12.3f}{times:>7}{held:9.1f}{growth:>10}")


if __name__ == "__main__":
    main()
