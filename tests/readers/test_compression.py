"""Streams laid end to end, and streams that grow without bound."""

import bz2
import gzip
import lzma
import zlib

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


@pytest.mark.parametrize("level", [1, 3, 6, 9])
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
