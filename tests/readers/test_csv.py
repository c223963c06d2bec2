import bz2
import csv
import gc
import io
import pickle
import threading
import tracemalloc
import zipfile

import numpy as np
import psutil
import pyarrow as pa
import pytest
from reader_files import gz, save, source, whole

import jaxdata as jd
from jaxdata._sources.csv import file as csv_file
from jaxdata._storage import limits

NAN = float("nan")
HEADER = "id,name,price,ok\n"
BODY = '1,"Müller, Anna",12.5,true\n2,José,-3.25,false\n3,Bob,1234.75,true\n'
CLEAN = HEADER + BODY
EXPECTED = {
    "id": [1, 2, 3],
    "name": ["Müller, Anna", "José", "Bob"],
    "price": [12.5, -3.25, 1234.75],
    "ok": [True, False, True],
}


@pytest.fixture
def read(tmp_path):
    return lambda data, **options: jd.read_csv(save(tmp_path / "t.csv", data), **options)


def _check(ds, expected):
    found = whole(ds)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        text = isinstance(values[0], str)
        np.testing.assert_array_equal(
            found[name], np.array(values, object if text else None), strict=True
        )


def _written(delimiter=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, **options).writerows(csv.reader(io.StringIO(CLEAN)))
    return out.getvalue()


def _zipped(*names):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return out.getvalue()


_SPACED = _written("|", quoting=csv.QUOTE_ALL)
SAME = {
    "clean": CLEAN,
    **{
        name: CLEAN.encode(name)
        for name in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
    },
    "cr": CLEAN.replace("\n", "\r"),
    "utf-32-le": CLEAN.encode("utf-32-le"),
    "cr and marks": CLEAN.replace("\n", "\r").encode("utf-16"),
    "dos end": CLEAN + "\x1a",
    "no last newline": CLEAN[:-1],
    **{f"delimiter {d!r}": _written(d) for d in ";\t|"},
    "all quoted": _SPACED,
    "spaces around quotes": _SPACED.replace("|", " , "),
    "decimal commas": _written(";").replace(".", ","),
    "thousands points": _written(";").replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": _written("\t").replace(".", ",").replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("1234.75", '"1,234.75"'),
    "quoted decimal commas": _SPACED.replace("|", ",").replace(".", ","),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "accountants": CLEAN.replace("-3.25", "(3.25)"),
    "plus and exponent": CLEAN.replace("12.5", "+1.25E1").replace("\n1,", "\n+1,"),
    "upper case": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "title": "Sales\n" + CLEAN,
    "title with a comma": "Sales, by person\n\n" + CLEAN,
    "title with a quote": 'The "best" sales\n\n' + CLEAN,
    "padded title": "Sales,,,\n,,,\n" + CLEAN,
    "details": "Exported,2024-01-01\nRows,3\nBy,me\nFrom,here\nTo,there\n\n" + CLEAN,
    "padded details": "Rows,3,of 9,\n,,,\n" + CLEAN,
    "groups": "Who,,What,\n" + CLEAN,
    "comments": "# a, b, c, d\n" + HEADER + "# note\n" + BODY,
    "sep line": "sep=;\n" + _written(";"),
    "fence": f"```csv\n{CLEAN}```\n",
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,,\n,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiter in header": HEADER.replace("\n", ",\n") + BODY,
    "trailing delimiter in rows": HEADER + BODY.replace("\n", ",\n"),
    "dashes": HEADER + "-,,---,-\n" + BODY,
    "dashes for units": HEADER + "-,,-,\n" + BODY,
    "header again": CLEAN.replace("\n3", f"\n{HEADER}3"),
    "joined files with marks": CLEAN.replace("\n3", f"\n\ufeff{HEADER}3"),
    "gzip": gz(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zip": _zipped("t.csv", "__MACOSX/._t.csv"),
}


@pytest.mark.parametrize("name", SAME)
def test_reads_like_the_clean_file(read, name):
    _check(read(SAME[name]), EXPECTED)


def test_real_tables(shared):
    titanic = whole(jd.read_csv(shared / "tables" / "titanic.csv"))
    assert (len(titanic["Age"]), np.isnan(titanic["Age"]).sum()) == (891, 177)
    assert (titanic["Survived"].sum(), titanic["Ticket"][3], titanic["Cabin"][0]) == (
        342,
        "113803",
        "",
    )
    boston = whole(jd.read_csv(shared / "tables" / "BostonHousing.csv"))
    assert (len(boston), boston["chas"].sum(), round(boston["medv"].mean(), 4)) == (14, 35, 22.5328)


def test_late_decimal_and_missing_cells(read):
    rows = [f"{i},{i},{i}" for i in range(4999)] + ["0.5, NA,"]
    numbers = list(map(float, range(4999)))
    _check(
        read("\ufeffa,b,c\r\n" + "\r\n".join(rows)),
        {"a": [*numbers, 0.5], "b": [*numbers, NAN], "c": [*numbers, NAN]},
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n12,5\n-3,5\n", {"x": [12.5, -3.5]}),
        ("a\tb\n12,5\t1,05\n3\t2\n", {"a": [12.5, 3], "b": [1.05, 2]}),
        ("word\nthe\nword\nof\n", {"word": ["the", "word", "of"]}),
        (
            "a,b\n+4930123456,+1\n+15550123456,-2\n",
            {"a": ["+4930123456", "+15550123456"], "b": [1, -2]},
        ),
        ("a;b\n1.000.000;1\n2.000;2\n", {"a": [1000000, 2000], "b": [1, 2]}),
        ("n\n1\nn\n2\n3\n", {"n": [1, 2, 3]}),
        ('t,n\n" a",1\n a ,2\n" ",3\n', {"t": [" a", "a", " "], "n": [1, 2, 3]}),
        (
            'a,b,c\n"0042",007.5,0\n42,1,10\n',
            {"a": ["0042", "42"], "b": ["007.5", "1"], "c": [0, 10]},
        ),
        ("a,b\n1,007\nNA,\n", {"a": [1, NAN], "b": ["007", ""]}),
        (
            f"a,b\n{2**64 - 1},{2**64}\n1,2\n",
            {"a": np.uint64([2**64 - 1, 1]), "b": [str(2**64), "2"]},
        ),
        (
            "k,t,,,\nok,hi,,,\nok,yo,,,\njunk,win,a,b,c\nok,me,,,\n",
            {
                "k": ["ok", "ok", "junk", "ok"],
                "t": ["hi", "yo", "win", "me"],
                **{f"Unnamed: {at}": ["", "", cell, ""] for at, cell in enumerate("abc", 2)},
            },
        ),
        ("x\nNew York\nLos Angeles\n", {"x": ["New York", "Los Angeles"]}),
        ("Prices\n\nx\n1\n2\n", {"x": [1, 2]}),
        ("a  b\n 1 2.5\n3\t4\n", {"a": [1, 3], "b": [2.5, 4]}),
        ("code,n\nNA,NA\nDE,1\n,2\n", {"code": ["NA", "DE", ""], "n": [NAN, 1, 2]}),
        ("a,b\ntrue,0x10\n,0x11\n", {"a": [1, NAN], "b": ["0x10", "0x11"]}),
        (",a,a\n0,1,2\n", {"Unnamed: 0": [0], "a": [1], "a.1": [2]}),
        ("0,1\n5,6.5\n7,8\n", {"0": [5, 7], "1": [6.5, 8]}),
        ('x\n1\n""\n\n \n3\n', {"x": [1, NAN, 3]}),
        ("# note\na b\n1.5 2\n3 4\n", {"a": [1.5, 3], "b": [2, 4]}),
        ('a\tb\n"Hi\t1\nok\t2\n5"\t3\n', {"a": ['"Hi', "ok", '5"'], "b": [1, 2, 3]}),
        ('a\tb\n"Hi\nyou"\t1\n', {"a": ["Hi\nyou"], "b": [1]}),
        ("id,2019\n1,6\n2,8\n", {"id": [1, 2], "2019": [6, 8]}),
        ("#,b\n1,x\n2,y\n", {"#": [1, 2], "b": ["x", "y"]}),
        ("colour,n\n#fff,1\n#000,2\n", {"colour": ["#fff", "#000"], "n": [1, 2]}),
        ('a,b\n5" disk,"say ""hi""\r\nnow"\n', {"a": ['5" disk'], "b": ['say "hi"\r\nnow']}),
        ('a\tb\n"Hi" he said\t1\n"x\t2\n', {"a": ['"Hi" he said', '"x'], "b": [1, 2]}),
        ("a,b\nx;y;z,1\nu;v;w,2\n", {"a": ["x;y;z", "u;v;w"], "b": [1, 2]}),
        ("a;b\n1,234;0,5\n2,345;1\n", {"a": [1.234, 2.345], "b": [0.5, 1]}),
        ("a;b\n1.234;0,5\n2.345;1\n", {"a": [1234, 2345], "b": [0.5, 1]}),
        ("a,b\n1.234,192.168.100.200\n", {"a": [1.234], "b": ["192.168.100.200"]}),
        ("a,b\n101 202,1\n303 404,2\n", {"a": ["101 202", "303 404"], "b": [1, 2]}),
        (f"a,b\n{2**63 - 1},{10**30}\n", {"a": [2**63 - 1], "b": [str(10**30)]}),
        ("a,b\ninf,1\n-Infinity,2\n", {"a": [np.inf, -np.inf], "b": [1, 2]}),
        ("t,n\na,1\nb,2\nat 12:30,\n", {"t": ["a", "b", "at 12:30"], "n": [1, 2, NAN]}),
        ('t\n""\nRe: you\n', {"t": ["", "Re: you"]}),
        ("a,b\nMean,1\nx,3\nMean,2\n", {"a": ["Mean", "x", "Mean"], "b": [1, 3, 2]}),
        ("a,b\nLow,0\nAverage,0\n", {"a": ["Low", "Average"], "b": [0, 0]}),
        ("a,b\nx,1\ny,5\nTotal,2\n", {"a": ["x", "y", "Total"], "b": [1, 5, 2]}),
    ],
)
def test_what_a_column_becomes(read, text, expected):
    _check(read(text), expected)


@pytest.mark.parametrize(
    "cells",
    [
        "2024-01-31|2024-02-01",
        "2024/1/31|2024/2/1",
        "31/01/2024|01/02/2024",
        "1/31/24|2/1/24",
        "31.01.2024|1.2.2024",
        "31.01.24|01.02.24",
        "31 Jan 2024|1-FEB-24",
        '"January 31, 2024"|2024-02-01',
        "2024-01-31 00:00|2024-02-01T00:00:00.000",
        "2024-01-31T02:00:00+02:00|2024-02-01T00:00Z",
        "1/31/2024 12:00 AM|2/1/2024 12:00:00 am",
        "31.01.2024 01:00 +0100|01.02.2024 00:00 UTC",
    ],
)
def test_spellings_of_dates(read, cells):
    first, second = cells.split("|")
    days = whole(read(f"n,day\n1,{first}\n2,\n3,{second}\n"))["day"]
    np.testing.assert_array_equal(days, np.array(["2024-01-31", "NaT", "2024-02-01"], "M8[D]"))


@pytest.mark.parametrize(
    ("data", "error", "fix", "expected"),
    [
        (
            "a;b\n1;1.234\n",
            "line 2: '1.234' .*decimal=','",
            {"decimal": ","},
            {"a": [1], "b": [1234]},
        ),
        ('a,b\n1,"1,234"\n', "line 2: .*decimal='.'", {"decimal": "."}, {"a": [1], "b": [1234]}),
        (
            "a,b\n1,01/02/2024\n",
            "line 2: .*dtypes={'b': '%d/%m/%Y'}, or '%m/%d/%Y'",
            {"dtypes": {"b": "%d/%m/%Y"}},
            {"a": [1], "b": [np.datetime64("2024-02-01")]},
        ),
        (
            'a,b\n"x\ny",1\n\nx,2\nx,3\nx,l2\n',
            "line 7: 'l2' in column 'b' .*dtypes={'b': str}",
            {"dtypes": {"b": str}, "columns": ["b"]},
            {"b": ["1", "2", "3", "l2"]},
        ),
        (
            'a,b\n"$1,200.50",5 kg\n-$3,6 kg\n',
            "line 2: .*unit.*dtypes={'a': float}",
            {"dtypes": float},
            {"a": [1200.5, -3], "b": [5.0, 6.0]},
        ),
        (
            "5.1,x\n4.9,y\n",
            r"line 1: .*columns=\[...\] with 2",
            {"columns": ["n", "t"]},
            {"n": [5.1, 4.9], "t": ["x", "y"]},
        ),
        (
            "0,1\n1,2\n",
            r"line 1: .*columns=\[...\] with 2",
            {"columns": ["a", "b"]},
            {"a": [0, 1], "b": [1, 2]},
        ),
        (
            "a,b\n1,24/01/31\n2,24/02/15\n",
            "line 2: .*dtypes={'b': '%y/%m/%d'}, or '%d/%m/%y'",
            {"dtypes": {"b": "%y/%m/%d"}},
            {"a": [1, 2], "b": [np.datetime64("2024-01-31"), np.datetime64("2024-02-15")]},
        ),
        ("a,b\n1,2\n3,4\0\0\0\0", "line 3: .*zero bytes", {"skip_rows": [2]}, {"a": [1], "b": [2]}),
        (
            "land,2019\nx,1\n",
            "line 1: .*skip_rows=0",
            {"skip_rows": 0},
            {"land": ["x"], "2019": [1]},
        ),
        (
            "a,b\nm,kg\n1,2\n3,4\n",
            r"lines 1 and 2: .*skip_rows=\[1\]",
            {"skip_rows": [1]},
            {"a": [1, 3], "b": [2, 4]},
        ),
        (
            "T\n\na,b\nx,1\ny,2\nTotal,3\n",
            r"line 6: .*skip_rows=\[0, 1, -1\]",
            {"skip_rows": [0, 1, -1]},
            {"a": ["x", "y"], "b": [1, 2]},
        ),
        (
            "a,b\n1,2\n3\n5,6\n",
            r"line 3: expected 2 .* found 1.*skip_rows=\[2\]",
            {"skip_rows": [2]},
            {"a": [1, 5], "b": [2, 6]},
        ),
        (
            "text\nhi, you\nso, long\n",
            "line 2: .*delimiter",
            {"delimiter": "\t"},
            {"text": ["hi, you", "so, long"]},
        ),
        (
            "a,b\n1,Привет\n".encode("cp1251"),
            "line 2: .*encoding=",
            {"encoding": "cp1251"},
            {"a": [1], "b": ["Привет"]},
        ),
        (
            "a,b\n1,Łódź\n".encode("cp1250"),
            "line 2: .*encoding=",
            {"encoding": "cp1250"},
            {"a": [1], "b": ["Łódź"]},
        ),
        (
            "a,b\n1,東京\n".encode("cp932"),
            "line 2: .*encoding=",
            {"encoding": "cp932"},
            {"a": [1], "b": ["東京"]},
        ),
        (
            "a,b\n1,José\n".encode("mac-roman"),
            "line 2: .*encoding=",
            {"encoding": "mac-roman"},
            {"a": [1], "b": ["José"]},
        ),
        (
            f"a,b\n1,{2**53 + 1}\n2,\n",
            "line 2: .*lose digits.*{'b': str}",
            {"dtypes": {"b": str}},
            {"a": [1, 2], "b": [str(2**53 + 1), ""]},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doubt_names_the_argument_that_settles_it(read, data, error, fix, expected):
    with pytest.raises(ValueError, match=f"t.csv, {error}"):
        read(data)
    _check(read(data, **fix), expected)


@pytest.mark.parametrize(
    ("data", "options", "error"),
    [
        ("", {}, "has no rows"),
        ('a,b\n1,"x\n2,y\n3,z\n', {}, "line 2: a cell begins"),
        ('a,b\n1,"x\n2,"y\n3,z\n', {}, "line 2: a cell begins"),
        ('a,b\n1,2\n"# x"\n3,4\n', {}, "line 3: expected 2"),
        ("a,b\n1,2,3\n", {}, "line 2: expected 2"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "line 2: this row has 3"),
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "line 3: expected 2"),
        ("a,b\n1,2024-02-30\n", {}, "line 2: .*no real date"),
        ("a,b\n1,31/01/2024\n2,01/31/2024\n", {}, "line 3: .*no real date"),
        ("a,b\n1,2024-01-01T00:00Z\n2,2024-01-01T00:00\n", {}, "line 3: .*no time zone"),
        ("a;b\n1;0,5\n2;0.25\n3;1,5\n", {}, "line 3: .*another decimal mark"),
        ("1,,\n2,3,4\n5,6,7\n", {"columns": list("abc")}, "line 2: .*skip_rows=0.*skip_rows=1"),
        ("a\n9999-12-31\n", {"dtypes": "datetime64[ns]"}, "line 2: .*not fit"),
        ("a,b\n1,1e999\n", {}, "line 2: .*too large"),
        ("a,b\n1,0.5\n", {"decimal": ","}, "line 2: .*decimal=','"),
        ("a,b\n1,2\n3,\n", {"dtypes": int}, "line 3: .*no NaN"),
        ("a,b\n1,2.5\n", {"dtypes": int}, "line 2: .*not a whole"),
        ("a,b\n1,2\n3,256\n", {"dtypes": "uint8"}, "line 3: .*not fit in uint8"),
        ("a,b\n1,1e9\n", {"dtypes": "float16"}, "line 2: .*not fit in float16"),
        ("a,b\n1,x\n", {"dtypes": float}, "line 2: .*not a number"),
        ("a,b\n1,2\n", {"dtypes": bool}, "line 2: .*neither true"),
        (CLEAN, {"columns": ["prize"]}, "no column 'prize'. Did you mean 'price'"),
        (CLEAN, {"columns": list("abcd")}, "no column 'a'"),
        (CLEAN, {"dtypes": {"prize": float}}, "no column 'prize'"),
        (CLEAN.encode("cp1252"), {"encoding": "utf8"}, "line 2: the text is not utf-8"),
        (CLEAN.encode() + b"4,\xe9,1,true", {}, "line 2: .*encoding"),
        (_zipped("a.csv", "b.csv"), {}, "2 files.*zip://a.csv::"),
        (_zipped("[Content_Types].xml", "b.xml"), {}, "spreadsheet"),
        (gz(CLEAN.encode())[:-9], {}, "cut short"),
        (b"PAR1", {}, "read_parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors(read, data, options, error):
    with pytest.raises(ValueError, match=f"t.csv.*{error}"):
        read(data, **options)


@pytest.mark.parametrize(
    "options",
    [
        *[{"columns": value} for value in ([], [0], ["a", "a"])],
        *[{"dtypes": value} for value in ({"id": "nope"}, [int, str], {"id": None})],
        *[{"skip_rows": value} for value in (-1, "1", [0.5], 9)],
        {"delimiter": ""},
        {"decimal": ";"},
        {"encoding": "hex"},
    ],
)
def test_wrong_arguments(read, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        read(CLEAN, **options)


def test_arguments(read):
    _check(
        read(
            CLEAN, columns=["PRICE", "id", "ok"], dtypes={"price": "float32", "ID": str, "ok": "i1"}
        ),
        {"PRICE": np.float32(EXPECTED["price"]), "id": ["1", "2", "3"], "ok": np.int8([1, 0, 1])},
    )
    _check(
        read("a,b\n1.0,yes\n2e1,no\n", dtypes={"a": int, "b": bool}),
        {"a": [1, 20], "b": [True, False]},
    )
    _check(read("a::b\nx:y::2\n", delimiter="::"), {"a": ["x:y"], "b": [2]})
    _check(read('a b\n"x y"  2\n', delimiter=" "), {"a": ["x y"], "b": [2]})
    _check(read("ham\thi\n", columns=["a", "b"], skip_rows=0), {"a": ["ham"], "b": ["hi"]})
    _check(read("x,y\n1,2\n", columns=["a", "b"], skip_rows=1), {"a": [1], "b": [2]})
    assert len(read(HEADER)) == 0


@pytest.mark.parametrize(
    ("cell", "form", "expected"),
    [("20240131", "%Y%m%d", "2024-01-31"), ("31.1.24 9h05", "%d.%m.%y %Hh%M", "2024-01-31T09:05")],
)
def test_a_format_reads_dates_of_no_usual_form(read, cell, form, expected):
    days = whole(read(f"day,n\n{cell},1\n,2\n", dtypes={"day": form}))["day"]
    np.testing.assert_array_equal(days, np.array([expected, "NaT"], "M8[s]"))


def test_times_keep_their_nanoseconds(read):
    stamps = np.array(["2024-01-31T10:00:00.123456789", "2024-02-01T00:00"], "M8[ns]")
    _check(read("t\n2024-01-31T10:00:00.123456789\n2024-02-01 00:00\n"), {"t": stamps})
    _check(read("t;n\n31.01.2024 10:00:00,123456789;1\n01.02.2024;2\n"), {"t": stamps, "n": [1, 2]})
    _check(read("t\n2024-01-31T11:00:00.123456789+01:00\n2024-02-01T00:00Z\n"), {"t": stamps})


@pytest.mark.parametrize(("missing", "end"), [("", ""), ("NA", ""), ("nan", ""), ("", ".0")])
def test_an_integer_is_exact_on_the_device_though_a_cell_is_missing(read, missing, end):
    text = f"id,y\n20000001{end},1\n{missing},2\n20000003{end},3\n"
    with pytest.raises(ValueError, match=r"20000001.*fill=\{'id': -1\}"):
        next(iter(read(text).batch(3)))
    ids = next(iter(read(text, fill={"ID": -1}).batch(3)))["id"]
    assert (ids.dtype, ids.tolist()) == (np.int32, [20000001, -1, 20000003])


def test_fill(read):
    text = "a,b,c,d,e,f\n1.5,true,x,2024-01-31,,3\n,,,,,\n?,NA,,,,\n"
    fill = {"a": 0, "b": False, "c": "none", "d": "2000-01-01", "e": "?", "f": 9}
    days = np.array(["2024-01-31", "2000-01-01"], "M8[D]")
    expected = {"a": [1.5, 0], "b": [True, False], "c": ["x", "none"], "d": days, "e": ["?", "?"]}
    _check(read(text, fill=fill, dtypes={"f": "uint8"}), expected | {"f": np.uint8([3, 9])})
    for wrong in ({"a": "x"}, {"c": 1}, {"g": 1}, 0):
        with pytest.raises((TypeError, ValueError), match="fill"):
            read(text, fill=wrong)


def test_many_files(tmp_path):
    save(tmp_path / "1.csv", "a,b\n1,x\n")
    save(tmp_path / "2.CSV", "Title\n\nB; A\n\n7;2.5\n")
    save(tmp_path / "3.csv", "a,b\n")
    save(tmp_path / "README.md", "Notes")
    ds = jd.read_csv(tmp_path)
    _check(ds, {"a": [1, 2.5], "b": ["x", "7"]})
    assert source(ds).locate(1) == f"{tmp_path / '2.CSV'}, line 5"
    save(tmp_path / "4.csv", "a,b\n1,x\n2\n3,y\n")
    with pytest.raises(ValueError, match=r"4.csv, line 3: .*skip_rows holds for every file"):
        jd.read_csv(tmp_path)
    save(tmp_path / "4.csv", "a,b,c\n3,y,0\n")
    with pytest.raises(ValueError, match=r"4.csv has a column 'c'.*columns="):
        jd.read_csv(tmp_path)
    _check(jd.read_csv(tmp_path, columns=["a"]), {"a": [1, 2.5, 3]})


def test_dates_and_text_pass_a_device_map(read):
    ds = read("day,name,n\n2024-01-31,x,1\n2024-02-01,y,2\n").map(
        lambda row: row | {"n": -row["n"]}
    )
    batch = next(iter(ds.batch(2)))
    assert (str(batch["day"][1]), batch["name"][1], batch["n"].tolist()) == (
        "2024-02-01",
        "y",
        [-1, -2],
    )


@pytest.mark.parametrize("resident", [None, True, False])
def test_a_large_table_is_kept_in_a_file(read, monkeypatch, resident):
    rows = [f"{n},{'é' * (n % 3)},2024-01-0{n % 9 + 1},{n % 2 > 0},{10**30 + n}" for n in range(50)]
    text = "\n".join(["n,name,day,odd,id", *rows])
    expected = whole(read(text).shuffle(seed=0))
    monkeypatch.setattr(csv_file, "MEMORY_BYTES", 0)
    ds = read(text)
    np.testing.assert_equal(whole(ds.shuffle(seed=0)), expected)
    order = expected["n"]
    np.testing.assert_equal(pickle.loads(pickle.dumps(source(ds))).read(order), expected)
    (batch,) = ds.shuffle(seed=0).batch(50).prefetch_to_device(resident=resident)
    np.testing.assert_array_equal(batch["n"], order)


def test_a_large_table_holds_no_memory_or_descriptors(read, monkeypatch):
    monkeypatch.setattr(csv_file, "MEMORY_BYTES", 0)
    text = ",".join(f"c{i}" for i in range(40)) + "\n" + (",".join(["12,word"] * 20) + "\n") * 5000
    read(CLEAN)
    gc.collect()
    files, arrow = psutil.Process().num_fds(), pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        ds = read(text)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - arrow
    finally:
        tracemalloc.stop()
    assert held < len(text) / 4
    assert psutil.Process().num_fds() <= files + 2
    assert (ds[4999]["c0"], ds[4999]["c39"]) == (12, "word")


@pytest.mark.parametrize("row", ['1,"x"y', "1,2,3", "1,\0\0\0\0"])
def test_a_refusal_leaves_no_file_or_thread(read, tmp_path, row):
    with pytest.raises(ValueError, match="line 202") as held:
        read("a,b\n" + "1,2\n" * 200 + row + "\n" + f"1,{'x' * 999}\n" * 30_000)
    assert str(tmp_path / "t.csv") not in [file.path for file in psutil.Process().open_files()]
    assert not any("csv" in thread.name for thread in threading.enumerate()), held


def test_limits(read, monkeypatch):
    monkeypatch.setattr(limits, "CSV_ROW_BYTES", 1 << 20)
    long = "x" * (3 << 20)
    assert len(read(f"a,b\n1,{long[:1_000_000]}")) == 1
    for row in (long + "\n2,y\n", long, '"' + ("x" * 1023 + "\n") * 3072 + '"'):
        with pytest.raises(ValueError, match=r"over 1,048,576 bytes.*limit"):
            read("a,b\n1," + row)
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1000)
    with pytest.raises(ValueError, match="would grow"):
        read(gz(b"a\n" + b"\n" * 10**7))
