"""Lines, filter and padded batches against tf.data, and the memory of a longer stream.

    python benchmarks/streams.py [--rounds 3]    # needs TensorFlow
    python benchmarks/streams.py --memory

Both sides read lines, tokenize them with the same Python function, keep those of over 20 tokens,
and pad batches of 64. tf.data filters with its own ops, and gets the faster of its sequential and
parallel maps. The sides take turns, an epoch at a time.
"""

import argparse
import concurrent.futures
import gzip
import multiprocessing
import pathlib
import resource
import statistics
import tempfile
import time

import numpy as np

import jaxdata as jd

LINES, BATCH = 15_000, 64


def write(path: pathlib.Path, copies: int = 1) -> str:
    rng = np.random.default_rng(0)
    text = "".join("word " * words + "\n" for words in rng.integers(0, 40, LINES)).encode()
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else open(path, "wb") as file:
        for _ in range(copies):
            file.write(text)
    return str(path)


def tokenize(line: str | bytes) -> np.ndarray:
    return np.frombuffer(line.encode() if isinstance(line, str) else line, np.uint8).astype(
        np.int32
    )


def tokens(path: str) -> jd.Dataset:
    ds = jd.read_text_lines(path).map(tokenize, host=True)
    return ds.filter(lambda tokens: len(tokens) > 20, host=True)


def theirs(path: str, parallel: bool) -> object:
    import tensorflow as tf

    def mapped(line: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(
            tf.numpy_function(tokenize, [line], tf.int32, stateful=False), [None]
        )

    ds = tf.data.TextLineDataset(path, "GZIP" if path.endswith(".gz") else None)
    ds = ds.map(mapped, tf.data.AUTOTUNE if parallel else None)
    return (
        ds.filter(lambda tokens: tf.size(tokens) > 20)
        .padded_batch(BATCH)
        .prefetch(tf.data.AUTOTUNE)
    )


def compare(path: pathlib.Path, rounds: int) -> None:
    name = write(path)
    sides = [tokens(name).padded_batch(BATCH), theirs(name, False), theirs(name, True)]
    rates: list[list[float]] = [[] for _ in sides]
    totals = set()
    for _ in range(rounds):
        for ds, own in zip(sides, rates, strict=True):
            start = time.perf_counter()
            totals.add(sum(int(batch.sum()) for batch in ds.as_numpy_iterator()))
            own.append(LINES / (time.perf_counter() - start))
    assert len(totals) == 1
    ours, *others = map(statistics.median, rates)
    print(
        f"{path.name}: jaxdata {ours:,.0f} lines/s, tf.data {max(others):,.0f}: "
        f"{ours / max(others):.2f} times (target 1)"
    )


def peak_megabytes(path: str) -> float:
    for _ in tokens(path).shuffle(10_000, seed=0).padded_batch(BATCH).as_numpy_iterator():
        pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(folder: pathlib.Path) -> None:
    peaks = []
    for copies in (4, 40):
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            peaks.append(pool.submit(peak_megabytes, write(folder / "long.gz", copies)).result())
        print(f"{copies * LINES:,} lines through a buffer of 10,000: peak {peaks[-1]:.0f} MB")
    print(f"Ten times the length takes {peaks[1] / peaks[0]:.2f} times the memory (target 1)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.memory:
            memory(pathlib.Path(folder))
        else:
            for name in ("lines.txt", "lines.gz"):
                compare(pathlib.Path(folder, name), args.rounds)


if __name__ == "__main__":
    main()
