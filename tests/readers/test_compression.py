"""Streams laid end to end, and streams that grow without bound."""

import bz2
import gzip
import lzma
import zlib

import pyarrow as pa
import pytest
import reader_files as files
from reader_files import lists, save

import jaxdata as jd
from jaxdata._storage import compression, limits


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_a_later_stream_is_read_or_its_damage_told(tmp_path, pack):
    first, second = pack(b"a\n" * 50), pack(b"b\n" * 50)
    for gap in [b"", bytes(4), bytes(20_000)]:
        path = save(tmp_path / "a", first + gap + second + gap)
        assert lists(jd.read_text_lines(path)) == ["a"] * 50 + ["b"] * 50
    for damaged in [files.flip(second, 1), files.flip(second, 12), second[:-3]]:
        with pytest.raises(ValueError, match="is damaged"):
            lists(jd.read_text_lines(save(tmp_path / "a", first + damaged)))


def test_zstd_as_its_parallel_compressor_writes_it(tmp_path):
    frame = pa.compress(b"a\n", "zstd", asbytes=True)
    framed = b"P*M\x18\4\0\0\0" + len(frame).to_bytes(4, "little") + frame
    assert lists(jd.read_text_lines(save(tmp_path / "a", framed * 2))) == ["a", "a"]


def test_only_blank_lines_in_a_row_count_towards_their_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLANK_BYTES", 1 << 21)
    part = gzip.compress(b"1\n" + b"\n" * (1 << 21))
    assert lists(jd.read_json_lines(save(tmp_path / "a", part * 3))) == [1, 1, 1]
    with pytest.raises(ValueError, match=r"blank lines in a row.*limit"):
        jd.read_json_lines(save(tmp_path / "a", part + gzip.compress(b"\n" * (1 << 22))))


@pytest.mark.parametrize("level", range(10))
def test_tfrecords_at_every_level_of_zlib(tmp_path, level):
    path = save(tmp_path / "a", zlib.compress(files.tfrecords([b"x"]), level))
    assert lists(jd.read_tfrecords(path, parse=False)) == [b"x"]


def test_the_limit_on_growth_is_met_long_before_all_is_handed_on(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "_SUSPECT_BYTES", 1 << 20)
    path, handed_on = str(save(tmp_path / "a", gzip.compress(bytes(1 << 25)))), []
    assert sum(map(len, compression.blocks(path, "gzip"))) == 1 << 25
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 24)
    with pytest.raises(ValueError, match="would grow"):
        handed_on.extend(map(len, compression.blocks(path, "gzip")))
    assert sum(handed_on) < 1 << 22
