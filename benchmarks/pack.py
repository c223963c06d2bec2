"""`pack` against Grain's concat-then-split, in tokens a second. It needs Grain.

    python benchmarks/pack.py [--rounds 3]

20,000 documents of log-normal length (mean 330) are shuffled, joined, cut into rows of 1,024 and
batched by 32, into NumPy. Grain runs in this process with no reader threads, its fastest setting
for data in memory. The sides take turns, an epoch at a time.
"""

import argparse
import statistics
import time

import grain
import numpy as np

import jaxdata as jd

LENGTH, BATCH, TARGET = 1024, 32, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.lognormal(np.log(330) - 0.5, 1, 20_000)).astype(int)
    documents = [rng.integers(1, 50_000, length, np.int32) for length in lengths]

    theirs = grain.MapDataset.source([{"tokens": tokens} for tokens in documents]).shuffle(0)
    theirs = grain.experimental.ConcatThenSplitIterDataset(
        theirs.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct={"tokens": LENGTH},
    )
    stored = jd.Dataset.from_tensor_slices(documents).shuffle(seed=0)
    streamed = stored.take_while(lambda _: True)
    sides = {
        "Grain": theirs.batch(BATCH).__iter__,
        "jaxdata": stored.pack(LENGTH).batch(BATCH).as_numpy_iterator,
        "jaxdata, as a stream": streamed.pack(LENGTH).batch(BATCH).as_numpy_iterator,
    }
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(parser.parse_args().rounds):
        for name, epoch in sides.items():
            start = time.perf_counter()
            tokens = sum(np.count_nonzero(batch["tokens"]) for batch in epoch())
            rates[name].append(tokens / (time.perf_counter() - start))
            assert tokens == lengths.sum()
    for name, own in rates.items():
        ratio = statistics.median(own) / statistics.median(rates["Grain"])
        target = f" (target {TARGET})" * (name == "jaxdata")
        rate = statistics.median(own) / 1e6
        print(f"{name:22} {rate:6.1f} M tokens/s, {ratio:.1f} times Grain{target}")


if __name__ == "__main__":
    main()
