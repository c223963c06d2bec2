"""Random tables, as pyarrow and the `csv` module write them, come back with the same values."""

import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from reader_files import save, source

import jaxdata as jd
from jaxdata._sources.csv import file
from jaxdata._storage import compression

_PIECES = [*'ab é東,;|\t"\n#-1', "\r\n", "Total", "NA"]


def _column(rng, kind, count, padded):
    """Values, with None for missing ones."""

    def words():
        text = f"x{''.join(rng.choice(_PIECES, rng.integers(5)))}x"
        return " " * padded * rng.integers(2) + text + " " * padded * rng.integers(2)

    make = {
        "small": lambda: int(rng.integers(-99, 99)),
        "large": lambda: int(rng.integers(-(2**63), 2**63)),
        "real": lambda: float(rng.normal() * 10.0 ** rng.integers(-12, 12)),
        "flag": lambda: bool(rng.integers(2)),
        "padded": lambda: f"{rng.integers(999):05}",
        "long": lambda: str(10**20 + int(rng.integers(10**18))),
        "words": words,
        "day": lambda: np.datetime64(int(rng.integers(-(10**5), 10**5)), "D"),
        "time": lambda: np.datetime64(int(rng.integers(10**17)) * 10 + 1, "ns"),
    }[kind]
    return [None if row and rng.random() < 0.2 else make() for row in range(count)]


_FILL = {
    "small": 100,
    "large": 0,
    "real": 0.5,
    "flag": False,
    "padded": "",
    "long": "",
    "words": "",
}
_FILL |= {"day": np.datetime64(0, "D"), "time": np.datetime64(0, "ns")}


@pytest.mark.slow(keep=15)
@pytest.mark.parametrize("seed", range(60))
def test_a_table_comes_back(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    count, delimiter = int(rng.integers(1, 40)), str(rng.choice(list(",;\t|")))
    quoting = [None, csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC][seed % 4]
    kinds = rng.permutation(list(_FILL))[: rng.integers(1, 7)].tolist()
    # Spaces at the ends of text count only in quotes.
    table = {kind: _column(rng, kind, count, quoting != csv.QUOTE_MINIMAL) for kind in kinds}
    table = {"row": list(range(count)), **table}
    if quoting is None:
        out, options = io.BytesIO(), pyarrow.csv.WriteOptions(delimiter=delimiter)
        arrays = {
            k: np.array(v, _FILL[k].dtype) if k in ("day", "time") else v for k, v in table.items()
        }
        pyarrow.csv.write_csv(pa.table(arrays), out, options)
        data = out.getvalue()
    else:
        out, end = io.StringIO(), str(rng.choice(["\n", "\r\n"]))
        writer = csv.writer(out, delimiter=delimiter, quoting=quoting, lineterminator=end)
        writer.writerows([table, *zip(*table.values(), strict=True)])
        data = out.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    monkeypatch.setattr(compression.blocks, "__defaults__", (int(rng.choice([61, 1 << 20])),))
    monkeypatch.setattr(file, "_HEAD_BYTES", 2000)
    fill = {kind: _FILL[kind] for kind in kinds}
    found = source(jd.read_csv(save(tmp_path / "t.csv", data), fill=fill)).read(np.arange(count))
    assert list(found) == list(table)
    for kind, values in table.items():
        values = [fill[kind] if value is None else value for value in values]
        expected = np.array(values, object if isinstance(values[0], str) else None)
        np.testing.assert_array_equal(found[kind], expected, strict=True)
