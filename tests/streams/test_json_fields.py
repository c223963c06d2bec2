"""What JSON Lines may hold beyond the lines that its fields are learned from."""

import gzip
import json

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._sources.json_lines import JsonLines


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Puts one row where the sample does not look."""
    monkeypatch.setattr(JsonLines, "sample_size", 2)

    def read(usual, rare, pack=bytes, **options):
        lines = [r if isinstance(r, str) else json.dumps(r) for r in [usual, usual, rare, usual]]
        (tmp_path / "a").write_bytes(pack("\n".join(lines).encode()))
        return list(jd.as_numpy(jd.read_json_lines(tmp_path / "a", **options)))[2]

    return read


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_field_that_is_null_throughout_the_sample_can_be_text(read, pack):
    assert read({"a": None}, {"a": "late"}, pack) == {"a": "late"}
    assert read({"a": []}, {"a": ["late"]}, pack)["a"].tolist() == ["late"]


def test_in_a_plain_file_it_can_be_anything(read):
    assert read({"a": None}, {"a": 1.5}) == {"a": 1.5}
    assert read({"é": None}, {"é": {"b": "c"}}) == {"é": {"b": "c"}}
    with pytest.raises(ValueError, match=r"line 3 .*dtypes=\{'a': float\}"):
        read({"a": None}, {"a": 1.5}, gzip.compress)
    assert read({"a": None}, {"a": 1.5}, gzip.compress, dtypes={"a": float}) == {"a": 1.5}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_late_field_is_an_error_whose_advice_works(read, pack):
    usual, rare = {"m": {"a": 1}}, {"m": {"a": 1, "b": "c"}}
    for options in ({}, {"columns": ["m"]}):
        with pytest.raises(ValueError, match=r"line 3 .*'m/b'.*columns"):
            read(usual, rare, pack, **options)
    assert read(usual, rare, pack, columns=["m/a"]) == usual
    assert read(usual, rare, pack, dtypes={"m/b": str}) == rare


def test_plain_files_are_searched_for_what_is_named_or_with_skip_bad(read):
    rare = {"a": 1.5, "b": "c"}
    assert read({"a": 1}, rare, skip_bad=True) == read({"a": 1}, rare, columns=["a", "b"]) == rare
    with pytest.raises(ValueError, match="no field 'bb'"):
        read({"a": 1}, rare, dtypes={"bb": str})


@pytest.mark.parametrize(
    ("usual", "line", "expected"),
    [
        ("x", r'"cut \ud83d"', "cut \ud83d"),
        ("x", "NaN", ""),
        (0.5, "-Infinity", -np.inf),
        (0.5, "1e20", 1e20),
        (1, "2.0", 2),
        (1, '3, "a": 4', 4),
    ],
)
def test_what_only_lenient_parsers_take(read, usual, line, expected):
    assert read({"a": usual}, f'{{"a": {line}}}') == {"a": expected}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("none", [None, []])
def test_the_first_tool_call_may_come_late(read, none, pack):
    usual = {"role": "user", "calls": none}
    row = read({"m": [usual]}, {"m": [usual, {"role": "bot", "calls": [{"n": 1}]}]}, pack)
    assert row["m"]["calls"][1] == '[{"n": 1}]'


def test_numbers_that_are_read_as_text_keep_their_digits(read):
    assert read({"a": "x"}, '{"a": 1.10}', dtypes={"a": str}) == {"a": "1.10"}


def test_content_that_is_text_or_parts(read):
    parts = [{"type": "text", "text": "hi"}]
    row = {"messages": [{"content": "hello"}, {"content": parts}]}
    assert read(row, row)["messages"]["content"].tolist() == ["hello", json.dumps(parts)]


def test_an_object_that_is_used_as_a_table_is_refused_or_kept_as_text(tmp_path):
    (tmp_path / "a").write_text("\n".join(json.dumps({"m": {n: 1}}) for n in range(11_000)))
    with pytest.raises(ValueError, match=r"limit is 10,000.*dtypes=\{'m': str\}"):
        jd.read_json_lines(tmp_path / "a")
    assert jd.read_json_lines(tmp_path / "a", dtypes={"m": str})[5] == {"m": '{"5": 1}'}
