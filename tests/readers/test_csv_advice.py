"""Each argument that a refusal offers is passed as printed, and must give what it promises."""

import ast
import re

import numpy as np
import pytest
from reader_files import save, whole

import jaxdata as jd

_OFFER = re.compile(r"\b(skip_rows|decimal|encoding|dtypes|fill)=(\[[-\d, ]*\]|\{.*?\}|'.+?'|\d+)")
_BIG = 2**53 + 1


def _offers(message):
    for name, value in _OFFER.findall(message):
        if kind := re.fullmatch(r"\{('.*'): (str|float)\}", value):
            yield {name: {ast.literal_eval(kind[1]): kind[2]}}
        else:
            yield {name: ast.literal_eval(value)}


def _times(*stamps):
    return list(np.array(stamps, "M8").tolist())


@pytest.mark.parametrize(
    ("data", "readings"),
    [
        ("t\tx\na\t12\nb\t3,10\nc\t3,1\n", [[12, 3.1, 3.1], ["12", "3,10", "3,1"]]),
        ("t;x\na;12\nb;3,10\nc;3,1\n", [[12, 3.1, 3.1], ["12", "3,10", "3,1"]]),
        ('t,x\na,"1,2"\nb,"3,4"\n', [[1.2, 3.4], ["1,2", "3,4"]]),
        ("x\n12,5\n3\n", [[12.5, 3], ["12,5", "3"]]),
        ("t;x\na;1.234\n", [[1.234], [1234], ["1.234"]]),
        ("t,x\na,$1.50\nb,$2\n", [[1.5, 2], ["$1.50", "$2"]]),
        ("x,t\n1,a\n2,b\nl2,c\n3,d\n", [[1, 2, 3], ["1", "2", "l2", "3"]]),
        ("Title\n\nx,t\n,\n1,a\n2,b\n3,c\nl2,d\n", [[1, 2, 3], ["1", "2", "3", "l2"]]),
        (f"x,t\n{_BIG},a\n,b\n", [[_BIG, 0], [str(_BIG), ""]]),
        (f"x,t\n{_BIG},a\n.5,b\n", [[float(_BIG), 0.5], [str(_BIG), ".5"]]),
        ("x\n01-02-2024\n", [_times("2024-02-01")]),
        ("x\n1/2/24 3:04 PM\n2/2/24\n", [_times("2024-02-01T15:04", "2024-02-02T00:00")]),
        ("x\n01/02/2024T10:00:00.5+01:00\n", [_times("2024-02-01T09:00:00.5")]),
        ("x\n24.01.31\n24.02.15\n", [_times("2024-01-31", "2024-02-15")]),
        ("t,x\na,1\nb,2\nTotal,3\n", [[1, 2], [1, 2, 3]]),
        ("Title\n\nt,x\na,1\nb,2\n\nTotal,3\n\n", [[1, 2], [1, 2, 3]]),
        ("x,t\na,b\nx,t\nc,d\nx,t\ne,f\n", [["a", "c", "e"], ["a", "x", "c", "x", "e"]]),
        ("x\n-\n1\n2\n", [[1, 2], [None, 1, 2]]),
        ("x,t\n-,=\n+,-\n", [["+"], ["-", "+"]]),
        ('x,t\n1,a\n"2\n3"\n4,b\n5\n6,c\n', [[1, 4, 6]]),
        ("x,t\r1,a\r2\r3,b\r", [[1, 3]]),
        ("x,y\nm,kg\n1,2\n3,4\n", [[1, 3], None]),
        ("x,,\nu,v,w\na,b,c\nd,e,f\n", [["u", "a", "d"], None]),
        (
            "x,t,,,\nok,a,,,\n\nno,a,b,c,d\nno,e,f,g,h\nno,i,j,k,l\n",
            [["ok", "no", "no", "no"], None],
        ),
        ("By,me\n\nt,x\na,1\nb,2\n", [None, [1, 2]]),
        ("x,2019\na,1\n", [["a"]]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_offer_gives_its_reading(tmp_path, data, readings):
    path = save(tmp_path / "t.csv", data)
    with pytest.raises(ValueError, match=r"t.csv, lines? \d") as error:
        jd.read_csv(path)
    found = [whole(jd.read_csv(path, **offer)).get("x") for offer in _offers(str(error.value))]
    assert [x if x is None else np.where(x == x, x, None).tolist() for x in found] == readings


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("mac_roman", ["ÍLHAVO", "ÓBIDOS"]),
        ("cp850", ["Müller", "Größe"]),
        ("cp1250", ["Łódź", "Gdańsk"]),
        ("cp1251", ["Привет", "Москва"]),
        ("cp1253", ["Αθήνα", "Πάτρα"]),
        ("cp932", ["東京", "大阪"]),
    ],
)
def test_other_encodings_are_not_garbled(tmp_path, encoding, words):
    rows = "".join(f"{word},1\n" for word in ["plain"] * 50_000 + words)
    path = save(tmp_path / "t.csv", f"x,y\n{rows}".encode(encoding))
    with pytest.raises(ValueError, match=r"line 5000[23]: .*encoding='cp1252' this line reads"):
        jd.read_csv(path)
    assert whole(jd.read_csv(path, encoding=encoding))["x"][-2:].tolist() == words


@pytest.mark.parametrize("text", ["+AOk-t+AOk-", "~{<:Ky~}", "\x1b[1mé\x1b[0m", "a\0", "£", "東"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_unicode_always_reads(tmp_path, encoding, text):
    path = save(tmp_path / "t.csv", f"name,n\nplain,1\n{text},2\n".encode(encoding))
    assert whole(jd.read_csv(path))["name"].tolist() == ["plain", text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_letters_that_hold_the_byte_of_a_line_end(tmp_path, encoding):
    path = save(tmp_path / "t.csv", "名前,count\n上海,1\n不二,2\n".encode(encoding))
    assert whole(jd.read_csv(path))["名前"].tolist() == ["上海", "不二"]


def test_a_zero_byte_far_above_the_first_accent(tmp_path):
    path = save(tmp_path / "t.csv", "a,b\nx\0,1\n" + "xx,1\n" * 50_000 + "é,1\n")
    assert jd.read_csv(path)[50_001]["a"] == "é"
