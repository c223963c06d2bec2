import argparse
import os
import pathlib
import sys
import tempfile
import time

from benchmarks import stores
from benchmarks.stores.lab import Failed, Lab
from benchmarks.stores.rows import ROWS
from benchmarks.stores.server import Server

_VERDICTS = {True: "met", False: "missed", None: "not run"}


def main(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.stores",
        description=stores.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all of them")
    parser.add_argument("--photos", type=pathlib.Path, help="a folder of JPEG photographs")
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to each request")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the records in a shard")
    options = parser.parse_args(arguments)
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()!r}. Choose from {', '.join(ROWS)}.")

    print(f"{os.cpu_count()} cores, {options.delay * 1000:.0f} ms a request\n")
    print("| Case | Target | Measured | |\n|---|---|---|---|", flush=True)
    failed, start = False, time.monotonic()
    with Server() as store, tempfile.TemporaryDirectory() as folder:
        lab = Lab(store, folder, options.delay, options.scale, options.photos)
        for name in options.rows or ROWS:
            try:
                for *cells, met in ROWS[name](lab):
                    print(f"| {' | '.join(cells)} | {_VERDICTS[met]} |", flush=True)
            except Failed as error:
                print(f"| {name} | | {str(error).strip().splitlines()[-1]} | failed |", flush=True)
                print(error, file=sys.stderr)
                failed = True
    print(f"\nIt took {time.monotonic() - start:.0f} s.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
