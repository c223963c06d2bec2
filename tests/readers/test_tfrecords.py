import bz2
import gzip
import lzma
import pathlib
import struct
import zlib

import numpy as np
import pytest
import reader_files as files
from reader_files import example, flip, lists, save, source, tfrecords, whole

import jaxdata as jd
from jaxdata._sources import record_files
from jaxdata._storage import limits

TEN = tfrecords(example(n=n) for n in range(10))
STRIDE = len(TEN) // 10
SAMPLES = pathlib.Path(__file__).parent / "samples"


def _numbers(ds):
    return whole(ds)["n"].tolist()


@pytest.mark.parametrize("name", ["plain", "gzip", "zlib"])
def test_files_that_tensorflow_wrote(name):
    """See samples/write_with_tensorflow.py."""
    assert lists(jd.read_tfrecords(SAMPLES / f"{name}.tfrecord")) == [
        {
            "id": -(2**62) + i,
            "text": "é".encode() * i + b"\0",
            "box": [i, 0.5, -0.25],
            "tokens": list(range(i)),
            "rare": [b"x", b""] if i == 2 else [],
        }
        for i in range(4)
    ]


def test_a_strangers_file(shared):
    ds = jd.read_tfrecords(shared / "tfds_data_dir")
    labels = whole(jd.read_idx(shared / "mnist", "test"))["label"]
    assert np.array_equal(np.sort(whole(ds)["label"]), np.sort(labels))
    assert ds[0]["image"].startswith(b"\x89PNG")


def test_shapes_come_from_all_records(tmp_path):
    records = [example(one=1, pair=[1.0, 2.0], late=5)] * 5000 + [
        example(one=2, pair=[3.0, 4.0], late=[6, 7], extra=b"x")
    ]
    ds = jd.read_tfrecords(save(tmp_path / "a", tfrecords(records)))
    shapes = {name: spec.shape for name, spec in ds.element_spec.items()}
    assert shapes == {"one": (), "pair": (2,), "late": (None,), "extra": (None,)}
    assert lists(ds.select([0, -1])) == [
        {"one": 1, "pair": [1, 2], "late": [5], "extra": []},
        {"one": 2, "pair": [3, 4], "late": [6, 7], "extra": [b"x"]},
    ]


@pytest.mark.parametrize("odd", [{"n": [1, 2]}, {"n": 1, "more": 2}, {"m": 1}])
def test_what_a_sample_missed_is_an_error_whose_fix_works(tmp_path, monkeypatch, odd):
    monkeypatch.setattr(record_files, "SURVEY_BYTES", 1)
    path = save(tmp_path / "a", TEN + tfrecords([example(**odd)]) + TEN)
    with pytest.raises(ValueError, match=f"record 10 of .*offset {len(TEN)}.*skip_bad=True"):
        whole(jd.read_tfrecords(path))
    assert len(lists(jd.read_tfrecords(path, skip_bad=True))) == 21


@pytest.mark.parametrize("skip_bad", [False, True])
def test_a_feature_of_two_types(tmp_path, skip_bad):
    path = save(tmp_path / "a", TEN + tfrecords([example(n=1.5)]))
    with pytest.raises(ValueError, match=r"record 10 of .*'n' holds floats.*integers"):
        jd.read_tfrecords(path, skip_bad=skip_bad)


@pytest.mark.parametrize("payload", [b"hello", b"\x18\x01", example(n=1) + b"\x12\x02\n\0"])
def test_what_is_no_example(tmp_path, payload):
    path = save(tmp_path / "a", TEN + tfrecords([payload]))
    with pytest.raises(ValueError, match=f"offset {len(TEN)}: .*tf.Example.*parse=False"):
        jd.read_tfrecords(path)
    assert jd.read_tfrecords(path, parse=False)[10] == payload
    with pytest.warns(UserWarning, match="skipped 1 "):
        assert _numbers(jd.read_tfrecords(path, skip_bad=True)) == list(range(10))


@pytest.mark.parametrize("pack", [bytes, files.gz])
@pytest.mark.parametrize("parse", [True, False])
@pytest.mark.parametrize(
    ("data", "lost"),
    [
        *[(flip(TEN, 3 * STRIDE + at), 3) for at in (0, 7, 9, 14, STRIDE - 1)],
        (flip(TEN, 0), 0),
        (TEN[:-1], 9),
        (TEN[: 4 * STRIDE - 7] + TEN[4 * STRIDE :], 3),
        (TEN[: 9 * STRIDE + 5], 9),
        (TEN[: 4 * STRIDE] + bytes(STRIDE) + TEN[5 * STRIDE :], 4),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_damage_is_placed_and_can_be_skipped(tmp_path, data, lost, parse, pack):
    path = save(tmp_path / "a.tfrecord", pack(data))
    with pytest.raises(ValueError, match=f"a.tfrecord .* offset {lost * STRIDE}.*skip_bad=True"):
        whole(jd.read_tfrecords(path, parse=parse))
    with pytest.warns(UserWarning, match="skipped 1 as damaged, and kept 9") as caught:
        ds = jd.read_tfrecords(path, parse=parse, skip_bad=True)
    assert caught[0].filename == __file__
    kept = [n for n in range(10) if n != lost]
    assert lists(ds) == [{"n": n} if parse else example(n=n) for n in kept]
    assert [f"offset {lost * STRIDE}" in bad.where for bad in ds.skipped] == [True]
    start = data.index(tfrecords([example(n=kept[5])]))
    assert f"offset {start}" in source(ds).locate(5)


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress, bz2.compress, lzma.compress])
def test_compression_is_told_by_content(tmp_path, pack):
    paths = [save(tmp_path / "a", pack(TEN)), save(tmp_path / "b.gz", TEN)]
    paths += [save(tmp_path / "empty", b""), save(tmp_path / "packed", pack(b""))]
    assert _numbers(jd.read_tfrecords(paths)) == [*range(10)] * 2
    with pytest.raises(ValueError, match=r"cut is damaged at offset \d+ .*cut short"):
        jd.read_tfrecords(save(tmp_path / "cut", pack(TEN)[:-3]))


def test_a_plain_file_that_begins_like_gzip(tmp_path):
    path = save(tmp_path / "a", tfrecords([bytes(0x088B1F)]))
    assert len(jd.read_tfrecords(path, parse=False)[0]) == 0x088B1F


def test_the_start_of_a_cut_gzip_is_kept(tmp_path):
    payloads = [np.random.default_rng(n).bytes(1000) for n in range(100)]
    path = save(tmp_path / "a.gz", files.gz(tfrecords(payloads))[:50_500])
    with pytest.warns(UserWarning, match="cut short"):
        assert lists(jd.read_tfrecords(path, parse=False, skip_bad=True)) == payloads[:49]


def test_a_folder_gives_its_record_files(tmp_path):
    for name in ["x.tfrecord-00001-of-00002", "x.tfrecord-00000-of-00002"]:
        save(tmp_path / name, TEN)
    save(tmp_path / "dataset_info.json", "{}")
    save(tmp_path / "x.tfrecord.index", "0 1")
    assert len(jd.read_tfrecords(tmp_path)) == 20


def test_nothing_to_read(tmp_path):
    with pytest.raises(ValueError, match="no records"):
        jd.read_tfrecords(save(tmp_path / "a", b""))
    assert lists(jd.read_tfrecords(tmp_path / "a", parse=False)) == []
    with pytest.raises(ValueError, match=r"Nothing in .* can be read"):
        jd.read_tfrecords(save(tmp_path / "b", b"a,b\n1,2\n" * 9), skip_bad=True)


@pytest.mark.parametrize("skip_bad", [False, True])
def test_limits(tmp_path, monkeypatch, skip_bad):
    length = struct.pack("<Q", 2**31)
    with open(tmp_path / "sparse", "wb") as file:
        file.write(length + files.masked_crc(length))
        file.truncate(2**31 + 16)
    with pytest.raises(ValueError, match=r"sparse, at offset 0, .* limit is 2,147,483,647"):
        jd.read_tfrecords(tmp_path / "sparse", skip_bad=skip_bad)
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    bomb = save(tmp_path / "bomb", files.gz(tfrecords([bytes(1 << 22)])))
    with pytest.raises(ValueError, match=r"bomb would grow .* limit is 250 times"):
        jd.read_tfrecords(bomb, skip_bad=skip_bad)


def test_a_huge_length_in_a_small_file(tmp_path):
    length = struct.pack("<Q", 2**63)
    with pytest.raises(ValueError, match="offset 0: the file ends inside"):
        jd.read_tfrecords(save(tmp_path / "a", length + files.masked_crc(length) + TEN))


def test_array_records(tmp_path):
    pytest.importorskip("array_record")
    noise = [np.random.default_rng(n).bytes(200) for n in range(10)]
    good = files.array_records(tmp_path / "a", [example(n=n, x=noise[n]) for n in range(10)])
    data = good.read_bytes()
    assert _numbers(jd.read_array_records([good, good]).select([19, 0])) == [9, 0]
    flipped = save(tmp_path / "flipped", flip(data, data.index(noise[3][50:60])))
    cut = save(tmp_path / "cut", data[:1000])
    for bad in (flipped, cut):
        with pytest.raises(ValueError, match=f"{bad.name} is damaged.*skip_bad"):
            jd.read_array_records(bad)
    with pytest.warns(UserWarning, match="skipped 2 "):
        ds = jd.read_array_records([cut, flipped], skip_bad=True)
    assert _numbers(ds) == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    assert [bad.where for bad in ds.skipped] == [str(cut), f"record 3 of {flipped}"]
