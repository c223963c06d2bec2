"""The time to open a CSV, as a ratio to pyarrow's own, and at ten times the rows.

    python benchmarks/tables.py [--rows 1000000] [--rounds 5]

The table has integers, floats, quoted text, missing cells, dates and bools. The readers take turns,
and the best round of each counts. It needs about 3 GB in TMPDIR.
"""

import argparse
import pathlib
import tempfile
import time
from collections.abc import Callable, Sized

import numpy as np
import pyarrow as pa
import pyarrow.csv

import jaxdata as jd

READERS = {"pyarrow": pyarrow.csv.read_csv, "jaxdata": jd.read_csv}


def write(path: pathlib.Path, rows: int, copies: int) -> None:
    rng = np.random.default_rng(0)
    table = pa.table(
        {
            "id": np.arange(rows),
            "age": rng.integers(0, 100, rows),
            "price": rng.normal(size=rows).round(4),
            "score": rng.random(rows),
            "colour": pa.array(["red", "sea green", "blue"]).take(rng.integers(0, 3, rows)),
            "visits": pa.array(rng.integers(0, 999, rows), mask=rng.random(rows) < 0.05),
            "day": rng.integers(0, 9999, rows).astype("datetime64[D]"),
            "sold": rng.random(rows) < 0.5,
        }
    )
    pyarrow.csv.write_csv(pa.concat_tables([table] * copies), path)


def timed(read: Callable[[pathlib.Path], Sized], path: pathlib.Path, rows: int) -> list[float]:
    """Seconds on the clock, and of CPU."""
    start, cpu = time.perf_counter(), time.process_time()
    table = read(path)
    spent = [time.perf_counter() - start, time.process_time() - cpu]
    assert len(table) == rows
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    args, seconds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "table.csv")
        for copies in (1, 10):
            rows = args.rows * copies
            write(path, args.rows, copies)
            rounds = [[timed(r, path, rows) for r in READERS.values()] for _ in range(args.rounds)]
            theirs, ours = np.min(rounds, axis=0)
            wall, cpu = ours / theirs
            seconds.append(ours[0])
            print(
                f"{rows:>12,} rows: pyarrow {theirs[0]:.2f} s, jaxdata {ours[0]:.2f} s, "
                f"which is {wall:.1f} times as long and {cpu:.1f} times the CPU"
            )
    print(f"Ten times the rows take {seconds[1] / seconds[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
