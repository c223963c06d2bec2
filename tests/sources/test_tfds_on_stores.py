"""Prepared data in lanes, and in a store."""

import json

import numpy as np
import pytest
import tfds_builders as toys

import jaxdata as jd
from jaxdata._sources.parquet import rows as row_groups
from jaxdata._sources.parquet.file import ParquetFile
from jaxdata._threads import machine
from tests.readers import mock_clouds

FORMATS = ["tfrecord", "array_record", "parquet"]


def indices(ds):
    return [int(example["index"]) for example in jd.as_numpy(ds)]


def in_lanes(ds, lanes):
    found = []
    for batch in jd.as_numpy(ds.batch(24, pad_remainder=True, lanes=lanes)):
        valid = batch["valid"]
        found += (own := batch["index"][valid].tolist())
        assert batch["image"][valid].tolist() == [toys.pixels(n, (6, 5, 3)).tolist() for n in own]
    return sorted(found)


@pytest.fixture
def cloud():
    pytest.importorskip("aiohttp")
    with mock_clouds.running() as running:
        yield running


def upload(cloud, root):
    found = [path for path in (root / "toy").rglob("*") if path.is_file()]
    cloud.files = {f"tfds/{path.relative_to(root)}": path.read_bytes() for path in found}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("split", ["train", "train[20:60]+test[3:5]", "train[25:27]"])
@pytest.mark.parametrize("file_format", FORMATS)
def test_lanes_keep_to_the_split_and_resume(toy_dirs, file_format, split):
    ds = jd.load("toy", split, data_dir=toy_dirs[file_format])
    assert in_lanes(ds, 3) == in_lanes(ds, 8) == sorted(indices(ds))
    batches = ds["index"].repeat().batch(6, lanes=2).take(12)
    iterator, resumed = batches.as_numpy_iterator(), batches.as_numpy_iterator()
    for _ in range(7):
        next(iterator)
    resumed.set_state(json.loads(json.dumps(iterator.get_state())))
    np.testing.assert_equal(list(resumed), list(iterator))


def test_a_shuffle_decodes_each_row_group_once(toy_dirs, monkeypatch):
    monkeypatch.setattr(machine, "host_budget", lambda: 0)
    monkeypatch.setattr(row_groups, "_RECENT_BYTES", 0)
    decoded, read = [], ParquetFile.read
    monkeypatch.setattr(ParquetFile, "read", lambda *args: decoded.append(args) or read(*args))
    ds = jd.load("toy", "train", data_dir=toy_dirs["parquet"]).shuffle(seed=0).repeat(3).batch(8)
    assert sum(len(batch["index"]) for batch in ds) == 309
    assert 4 <= len(decoded) <= 8


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("file_format", "kind"), [*zip(FORMATS, ["web", "gs", "web"], strict=True)]
)
def test_only_the_shards_that_are_read_are_fetched(toy_dirs, cloud, file_format, kind, request):
    if kind == "gs":
        request.getfixturevalue("gcsfs")
    upload(cloud, toy_dirs[file_format])
    root, options = cloud.place(kind)
    ds, info = jd.load(
        "toy", "train", data_dir=root + "tfds", storage_options=options, with_info=True
    )
    assert (len(ds), ds.class_names, info.features["label"].names) == (103, *[toys.SHAPES] * 2)

    def fetched():
        return {each.path[-14:-9] for each in cloud.log if each.sent > 1 and "-of-" in each.path}

    assert not fetched()
    local = indices(jd.load("toy", "train", data_dir=toy_dirs[file_format]))
    assert (ds[30]["index"], fetched()) == (local[30], {"00001"})
    assert in_lanes(ds, 2) == list(range(103))
    assert indices(ds) == local


@pytest.mark.slow
def test_what_a_store_lacks(toy_dirs, cloud):
    upload(cloud, toy_dirs["tfrecord"])
    root = cloud.place("web")[0].replace("//", "//me:secret@") + "tfds"
    del cloud.files["tfds/toy/1.0.0/toy-train.tfrecord-00003-of-00004"]
    with pytest.raises(FileNotFoundError, match="00003-of-00004 is missing") as missing:
        jd.load("toy:1.0.0", "train", data_dir=root)
    with pytest.raises(FileNotFoundError, match=r"not prepared in http.* copy") as absent:
        jd.load("toy_configs", data_dir=root)
    with pytest.raises(ValueError, match="pass the folder that holds toy/"):
        jd.load("toy", data_dir=root + "/toy")
    assert "secret" not in f"{missing.value} {absent.value}"
    cloud.fault = lambda request: 403 if request.path.endswith("/") else None  # It lists nothing.
    assert len(indices(jd.load("toy", data_dir=root)["test"])) == 20


@pytest.mark.slow
@pytest.mark.parametrize("file_format", FORMATS)
def test_a_real_s3_server(toy_dirs, s3, file_format):
    root = toy_dirs[file_format]
    s3.put({str(p.relative_to(root)): p.read_bytes() for p in root.glob("toy/*/*")})
    ds = jd.load("toy", "train[10:]", data_dir=s3.url, storage_options=s3.options)
    local = indices(jd.load("toy", "train[10:]", data_dir=root))
    assert (in_lanes(ds, 4), indices(ds)) == (sorted(local), local)
