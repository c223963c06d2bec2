import bz2
import gzip
import json
import lzma
import pickle

import fsspec
import hypothesis
import jax
import numpy as np
import pyarrow
import pytest
from hypothesis import strategies as st

import jaxdata as jd
from jaxdata._sources.json_lines import JsonLines
from jaxdata._storage import compression, content, limits

PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.fixture(params=["plain", "gzip"])
def save(request, tmp_path):
    def save(data, name="a"):
        data = data.encode() if isinstance(data, str) else data
        (tmp_path / name).write_bytes(PACKERS[request.param](data))
        return tmp_path / name

    return save


def values(ds):
    return [jax.tree.map(lambda x: np.asarray(x).tolist(), e) for e in ds.as_numpy_iterator()]


def jsonl(*rows):
    return "\n".join(map(json.dumps, rows))


@hypothesis.settings(derandomize=True, deadline=None, max_examples=60, database=None)
@hypothesis.given(
    st.lists(st.sampled_from(["", " ", "a", "é\u2028\x0c€", "long " * 9]), max_size=6),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(list(PACKERS)),
    st.booleans(),
)
def test_no_way_of_saving_changes_a_line(tmp_path_factory, lines, end, encoding, packer, ended):
    lines, path = [*lines, "last"], tmp_path_factory.mktemp("lines") / "a.txt"
    path.write_bytes(PACKERS[packer]((end.join(lines) + end * ended).encode(encoding)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(content, "_BLOCK", 5)
        patch.setattr(compression.blocks, "__defaults__", (5,))
        ds = jd.read_text_lines(path)
        assert values(ds) == lines
    if packer == "plain":
        assert values(ds.select(range(len(ds))[::-1])) == lines[::-1]
        assert values(pickle.loads(pickle.dumps(ds))) == lines
    else:
        assert ds.cardinality() == jd.UNKNOWN_CARDINALITY


def test_files_are_joined_and_resume_anywhere(save, tmp_path):
    for name, text in {"1": "a\nb", "2": "", "3": "\ufeff", "4": "\nc\n"}.items():
        save(text, name)
    ds = jd.read_text_lines(tmp_path)
    iterator, lines = iter(ds), ["a", "b", "", "c"]
    for position in range(5):
        resumed = iter(ds)
        resumed.set_state(iterator.get_state())
        assert list(resumed) == lines[position:]
        next(iterator, None)
    save("a\nb\nmore", "1")
    with pytest.raises(ValueError, match="another recipe"):
        iter(jd.read_text_lines(tmp_path)).set_state(iterator.get_state())


def test_lines_from_a_url_and_from_listed_files(save, tmp_path):
    fsspec.filesystem("memory").pipe("/corpus/a", save("a\nb").read_bytes())
    assert values(jd.read_text_lines("memory://corpus/*")) == ["a", "b"]
    save("c\nd", "b")
    files = jd.Dataset.list_files(tmp_path / "*", shuffle=False)
    assert values(files.interleave(jd.read_text_lines)) == ["a", "c", "b", "d"]


def test_undecodable_text_names_its_place_and_the_fix(save):
    path = save(b"fine\ncaf\xe9\nlast")
    iterator = iter(jd.read_text_lines(path))
    assert next(iterator) == "fine"
    with pytest.raises(ValueError, match=f"line 2 of {path}: its byte 4.*encoding="):
        next(iterator)
    assert values(jd.read_text_lines(path, encoding="cp1252")) == ["fine", "café", "last"]
    with pytest.warns(UserWarning, match="line 2"):
        assert values(jd.read_text_lines(path).ignore_errors()) == ["fine", "last"]
    assert values(jd.read_text_lines(save("no mark".encode("utf-16-le")))) == ["no mark"]
    with pytest.raises(ValueError, match=r"zero bytes.*utf-16-le"):
        list(jd.read_text_lines(save("no".encode("utf-16-le"))))
    with pytest.raises(ValueError, match="line 2: the text is not ascii"):
        list(jd.read_text_lines(save("a\ncafé"), encoding="ascii"))


@pytest.mark.parametrize("line", [b"\n", b"word\n"])
def test_the_limit_of_expansion_is_met_before_any_line_is_handled(tmp_path, monkeypatch, line):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 23)
    (tmp_path / "a").write_bytes(gzip.compress(line * ((1 << 24) // len(line))))
    with pytest.raises(ValueError, match="would grow"):
        next(iter(jd.read_text_lines(tmp_path / "a")))


def test_a_line_has_a_limit(save, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 1 << 20)
    with pytest.raises(ValueError, match=r"Line 2 of .* over 1,048,576 bytes"):
        list(jd.read_text_lines(save(b"a\n" + bytes([97]) * (3 << 20))))


@pytest.mark.parametrize("packer", list(PACKERS)[1:])
def test_a_cut_compressed_file_is_an_error(packer, tmp_path):
    (tmp_path / "a").write_bytes(PACKERS[packer](jsonl(*range(999)).encode())[:-9])
    with pytest.raises(ValueError, match="a is damaged at offset"):
        list(jd.read_text_lines(tmp_path / "a").batch(2000))


def test_a_file_that_changed_is_not_read_through_its_old_index(tmp_path):
    (tmp_path / "a").write_text("one\ntwo\n")
    ds = jd.read_text_lines(tmp_path / "a")
    (tmp_path / "a").write_text("three\nfour\n")
    with pytest.raises(ValueError, match="has changed"):
        list(ds)


def test_json_fields_get_one_dtype_each(save):
    rows = [
        {"n": 1, "x": 1, "ok": True, "ids": [], "meta": None, "chat": []},
        {
            "n": 2**60,
            "x": 2.5,
            "ok": False,
            "ids": [1, 2],
            "meta": {"tag": "a"},
            "gap": 3,
            "chat": [{"role": "user"}, {"role": "bot"}],
        },
    ]
    ds = jd.read_json_lines(save("\n" + jsonl(*rows).replace("\n", "\n \r\n") + "\n\n"))
    first, second = values(ds)
    assert np.isnan(first.pop("gap"))
    assert first == {**rows[0], "meta": {"tag": ""}, "chat": {"role": []}}
    assert second == {**rows[1], "chat": {"role": ["user", "bot"]}}
    row = next(ds.as_numpy_iterator())
    assert [row[key].dtype.name for key in ("n", "x", "ok", "ids")] == [
        "int64",
        "float64",
        "bool",
        "int64",
    ]


def test_json_lines_may_be_bare_and_fields_may_be_chosen(save):
    assert values(jd.read_json_lines(save(jsonl([1, 2], [3]))).pack(3)["tokens"]) == [[1, 2, 3]]
    path = save(jsonl({"id": 1, "y": 1, "odd": [[1], [2, 3]]}, {"id": "b", "y": 0}))
    ds = jd.read_json_lines(path, columns=["id", "y"], dtypes={"id": str, "y": np.uint8})
    assert values(ds) == [{"id": "1", "y": 1}, {"id": "b", "y": 0}]
    assert ds.element_spec["y"].dtype == np.uint8
    with pytest.raises(ValueError, match="Did you mean 'odd'"):
        jd.read_json_lines(path, columns=["od"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "not JSON.* column 8"),
        ('{"a": "x"}', "'a' holds text"),
        ('{"a": true}', "true or false"),
        ('{"a": [1]}', "'a' holds a list"),
        ('{"a": {"b": 1}}', "'a' holds an object"),
        ("[1]", "a list, and other lines an object"),
        ('{"a": 1.5}', "dtypes={'a': float}"),
        ('{"a": null}', "dtypes={'a': float}"),
        ('{"a": 1, "new": 1}', "field 'new'"),
        (f'{{"a": {2**70}}}', "does not fit in int64"),
        ("[" * 100_000, "too deeply"),
    ],
    ids=range(11),
)
def test_a_bad_json_line_names_its_place(save, line, message, monkeypatch):
    monkeypatch.setattr(JsonLines, "sample_size", 1)
    path = save(f'{{"a": 1}}\n\n{line}\n{{"a": 2}}')
    with pytest.raises(ValueError, match=f"line 3 of {path}: .*{message}"):
        list(jd.read_json_lines(path))
    lenient = jd.read_json_lines(path).ignore_errors()
    if line.startswith("{") and line.endswith("}"):  # It is sound, and the sample missed its kind.
        with pytest.raises(ValueError, match=r"(?s)line 3 .*dtypes=.*no damage in the data"):
            values(lenient)
    else:
        with pytest.warns(UserWarning, match="line 3"):
            assert values(lenient) == [{"a": 1}, {"a": 2}]


def test_one_stray_line_does_not_decide_a_field(save):
    path = save(jsonl({"a": "x"}, {"a": 1}, {"a": {"b": 1}}, {"a": 2}, 7, {"a": 3}))
    with pytest.warns(UserWarning, match="line [135]"):
        assert values(jd.read_json_lines(path).ignore_errors()) == [{"a": i} for i in (1, 2, 3)]


def test_skip_bad_keeps_json_lines_indexed(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n{"a"\n{"a": 2}\n')
    (tmp_path / "README.md").write_text("Not data.")
    with pytest.warns(UserWarning, match="skipped 1"):
        ds = jd.read_json_lines(tmp_path, skip_bad=True)
    assert (len(ds), ds.skipped[0].where) == (2, f"line 2 of {tmp_path / 'a.jsonl'}")


def test_an_indented_json_document_is_refused(save):
    with pytest.raises(ValueError, match=r"line 1 .* one whole value"):
        list(jd.read_json_lines(save(json.dumps([{"a": [1]}], indent=1))))
