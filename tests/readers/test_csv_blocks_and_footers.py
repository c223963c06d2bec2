import ast
import re
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from reader_files import gz, save, source, whole

import jaxdata as jd
from jaxdata._sources.csv import dialect, file
from jaxdata._storage import compression, content

TABLE = "region,units,sales\nNorth,10,1200.5\nSouth,20,800\nEast,5,99.5\nWest,15,400\n"
BY_YEAR = "year,units,sales\n2020,10,1.5\n2021,20,2\n2022,5,3\n"
GERMAN = "Land;Umsatz\nA;1.200,5\nB;800\nC;99,5\n"


@pytest.fixture
def read(tmp_path):
    return lambda data, **options: jd.read_csv(save(tmp_path / "t.csv", data), **options)


@pytest.fixture
def small_blocks(monkeypatch):
    def shrink(size):
        monkeypatch.setattr(content, "_BLOCK", size)
        monkeypatch.setattr(compression.blocks, "__defaults__", (size,))
        monkeypatch.setattr(file, "_HEAD_BYTES", 500)
        monkeypatch.setattr(file, "MEMORY_BYTES", 500)

    return shrink


@pytest.mark.slow(keep=12)
@pytest.mark.parametrize(
    ("table", "footer"),
    [
        (TABLE, "Total,50,2500\n"),
        (TABLE, '\nGRAND TOTAL:,,"2,500.00"'),
        (TABLE, ",50,2500\n"),
        (TABLE, "Whole country,50,2500\n"),
        (TABLE, "Total,50,2500\nMean,12.5,625\nMax,20,1200.5\n"),
        (TABLE, "Source: the office\n"),
        (TABLE, "Source: the office,,\n"),
        (TABLE, "Source:,The office,\n"),
        (TABLE, "Source: tables 1, 2, and 3\n"),
        (TABLE, "All figures are in thousands,,\n"),
        (TABLE, ",,\nConfidential,,\n"),
        (TABLE, '\n"Notes\nof two lines"\n1. Rounded, mostly\n\n* An estimate\n'),
        (TABLE, "Total,50,2500\n,,\nSource: the office,,\n"),
        (TABLE, "(4 rows)\n"),
        (TABLE, "Total: 50,,\n"),
        (TABLE, "https://example.org/sales,,\n"),
        ("A title\n\n" + TABLE, "Total,50,2500\n"),
        (TABLE, "Average,12.5,625\n"),
        (TABLE, "Total,70,9000\n"),
        (TABLE, "\nTotal,1,2\n"),
        (TABLE, "----,----,----\n合计,50,2500\n"),
        *[(TABLE, f"{note},,\n") for note in ("End of report", "(4 rows)", "Total", "*estimate")],
        (TABLE, "Rows:,4,\n"),
        (TABLE + "Centre,,\n", "Source: the office,,\n"),
        ("x\n1\n2\n", "Source: the office\n"),
        ("x\n1\n2\n3\n", "\nProvisional\nIn thousands\n"),
        (GERMAN, "Mittelwert;700\n"),
        (BY_YEAR, "Min,5,1.5\nMax,20,3\n"),
        (BY_YEAR, "Total,35,6.5\n"),
        (BY_YEAR, "Provisional,,\nIn thousands,,\n"),
        (GERMAN, "Summe;2.100,0\n\nQuelle: das Amt;\n"),
    ],
)
def test_a_footer_is_refused_and_the_advice_removes_it(read, table, footer):
    with pytest.raises(ValueError, match=r"t.csv, line \d+: .* leave out") as error:
        read(table + footer)
    lines = ast.literal_eval(re.search(r"skip_rows=(\[.*?\])", str(error.value))[1])
    np.testing.assert_equal(whole(read(table + footer, skip_rows=lines)), whole(read(table)))


@pytest.mark.parametrize(
    "row",
    [
        "Centre,,",
        "New South Wales,,",
        "Total Recall,3,20",
        "Total waste of time,50,1",
        "Average,1,2",
        "Average food,12.5,625",
        "Total,1,2",
        "Source: a film,1,2",
        "She wrote to say:,1,2",
        "Max,20,1200.5",
        "region,1,2",
        "\nCentre,1,2",
    ],
)
def test_a_last_row_that_is_data_stays(read, row):
    assert len(read(TABLE + row)) == 5


def test_a_footer_that_a_list_misses_is_refused_unless_it_is_kept(read):
    text = TABLE + "Total,50,2500\nSource: the office,,\n"
    assert len(read(text, skip_rows=[])) == 6
    with pytest.raises(ValueError, match=r"line 6: .*totals.*skip_rows=\[-1, 5\].*keep_all=True"):
        read(text, skip_rows=[-1])
    assert len(read(text, skip_rows=[-1, 5])) == 4
    assert len(read(text, skip_rows=[-1], keep_all=True)) == 5


def test_a_total_of_prices_is_refused_once_their_unit_is_dropped(read):
    with pytest.raises(ValueError, match=r"line 5: .*totals"):
        read("a,b\nx,$1\ny,$2\nz,$4\nTotal,$7\n", dtypes={"b": float})


def test_a_late_line_of_utf8_in_western_text_is_refused(read, small_blocks):
    western = ("n,t\n" + "1,Müller und Söhne aus Köln\n" * 9000 + "1,„Spaß“\n").encode("cp1252")
    small_blocks(1 << 14)
    assert whole(read(western))["t"][-1] == "„Spaß“"
    with pytest.raises(ValueError, match=r"line 9003: .*'utf-8' it reads '2,Jörg'"):
        read(western + "2,Jörg\n".encode())


ROWS = [f'{n},"é, ""{n}""\n{"z" * (n % 7)}",{n}" disk,{n % 9 or "NA"}' for n in range(120)]
LONG = "\n".join(
    ["T", "", "n,text,size,x", *ROWS[:70], "", "n,text,size,x", *ROWS[70:], ".5,a,b,1"]
)
TABBED = "a\tb\n" + "".join(f'{n}\t"x"\n' for n in range(99))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("size", [23, 501])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (LONG, {}),
        (LONG.replace("\n", "\r\n").encode("utf-16"), {}),
        (gz(LONG.encode("cp1252")), {"skip_rows": [0, 5, 6, -1], "encoding": "cp1252"}),
        (LONG.replace(",", "::"), {"delimiter": "::"}),
        (TABBED, {"skip_rows": 30, "columns": ["p", "q"]}),
        (TABBED + '1\t"open\n2\ty\n', {}),
    ],
    ids=["plain", "utf-16", "gzip", "long delimiter", "skipped", "late open quote"],
)
def test_the_size_of_blocks_changes_nothing(read, small_blocks, size, data, options):
    ds = read(data, **options)
    expected = whole(ds), source(ds).locate(len(ds) - 1)
    small_blocks(size)
    ds = read(data, **options)
    np.testing.assert_equal((whole(ds), source(ds).locate(len(ds) - 1)), expected)


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (b"9,l2\n9,9", "'l2' in column 'b'"),
        (b"9\n9,9", "expected 2 cells"),
        (b'9,"x\n9,9', "a cell begins"),
        (b"9,\xff", "the text is not utf-8"),
        (b"Total,200", "this row .* totals"),
    ],
)
def test_an_error_in_a_late_block_gives_its_line(read, small_blocks, last, error):
    small_blocks(64)
    with pytest.raises(ValueError, match=f"line 102: {error}"):
        read(b"a,b\n" + b"x,2\n" * 100 + last, encoding="utf-8")


def test_the_peak_is_a_fraction_of_the_file(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(dialect, "_MOST_THREADS", 2)
    small_blocks(1 << 16)
    path = save(tmp_path / "t.csv", "n,text\n" + f'1,"{"é, words " * 100}"\n2,\n' * 8000)
    jd.read_csv(save(tmp_path / "first.csv", TABLE + "É,1,1"))
    usual = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(usual))
    POOLS.append(pool)
    tracemalloc.start()
    try:
        assert len(jd.read_csv(path)) == 16_000
        peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual)
    assert peak < (tmp_path / "t.csv").stat().st_size / 3


POOLS = []
"""A pool must outlive all that was allocated from it."""
