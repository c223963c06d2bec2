"""The rate of encoded, shuffled batches of a table, beside a host map that looks up each row.

    python benchmarks/categories.py [--rows 1000000] [--batch 1024]

The table has four numbers, three categories with vocabularies and one that is hashed. The first
epoch includes reading, encoding and compiling; the consumer waits for every batch.
"""

import argparse
import pathlib
import tempfile
import time
import zlib

import jax
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import jaxdata as jd

TARGET = 1_000_000
CARDINALITIES = {"device": 5, "country": 200, "city": 10_000, "user": 200_000}
BUCKETS = 1 << 16
ROWS_ONE_BY_ONE = 100_000


def table(rows: int) -> pa.Table:
    rng = np.random.default_rng(0)
    numbers = {f"x{i}": rng.random(rows, np.float32) for i in range(4)}
    words = {
        name: pa.array([f"{name}-{i}" for i in range(count)]).take(rng.integers(count, size=rows))
        for name, count in CARDINALITIES.items()
    }
    return pa.table(numbers | words)


def row_by_row(ds: jd.Dataset, vocabularies: dict[str, list[str]]) -> jd.Dataset:
    ids = {name: {w: i for i, w in enumerate(words)} for name, words in vocabularies.items()}

    def look_up(row: dict) -> dict:
        found = {name: known.get(row[name], len(known)) for name, known in ids.items()}
        return row | found | {"user": zlib.crc32(row["user"].encode()) % BUCKETS}

    return ds.take(ROWS_ONE_BY_ONE).map(look_up, host=True)


def rate(batches: jd.Dataset, size: int) -> float:
    start = time.perf_counter()
    for batch in batches:
        jax.block_until_ready(batch)
    return len(batches) * size / (time.perf_counter() - start)


def report(path: pathlib.Path, size: int) -> None:
    ds = (jd.read_csv if path.suffix == ".csv" else jd.read_parquet)(path)
    start = time.perf_counter()
    vocabularies = {name: ds.vocabulary(name) for name in CARDINALITIES if name != "user"}
    print(f"{path.name}: three vocabularies in {time.perf_counter() - start:.2f} s")
    fields = {**vocabularies, "user": BUCKETS}
    ways = {
        "encode": ds.encode(fields),
        "encode after a map": ds.map(lambda row: row).encode(fields),
        "a host map": row_by_row(ds, vocabularies),
    }
    for name, encoded in ways.items():
        batches = encoded.shuffle(seed=0).batch(size, drop_remainder=True)
        first, *later = (rate(batches, size) for _ in range(4))
        print(f"  {name:<20}{first:>12,.0f} rows/s at first, then {np.median(later):>12,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--batch", type=int, default=1024)
    args = parser.parse_args()
    print(f"The target for encode is {TARGET:,} rows/s.")
    with tempfile.TemporaryDirectory() as folder:
        made, root = table(args.rows), pathlib.Path(folder)
        pyarrow.parquet.write_table(made, root / "table.parquet", row_group_size=100_000)
        pyarrow.csv.write_csv(made, root / "table.csv")
        for name in ("table.parquet", "table.csv"):
            report(root / name, args.batch)


if __name__ == "__main__":
    main()
