"""`ds[field]` gives that field's values, and does not touch the others."""

import io
import pickle
import tarfile

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reader_files import lists, save

import jaxdata as jd


def _tar(path, samples):
    with tarfile.open(path, "w") as archive:
        for number, sample in enumerate(samples):
            for suffix, data in sample.items():
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return path


def _partitioned(folder):
    table = pa.table({"n": range(8), "m": [{"a": "x", "b": [1]}] * 8, "year": [1, 2] * 4})
    pq.write_to_dataset(table, folder, ["year"], row_group_size=2)
    return jd.read_parquet(folder)


DATASETS = {
    "csv": lambda at: jd.read_csv(save(at, "n,t\n1,a\n2,b\n3,c\n")),
    "json": lambda at: jd.read_json_lines(save(at, '{"n": 1, "m": {"a": [2]}}\n{"n": 2}\n')),
    "json lists": lambda at: jd.read_json_lines(save(at, '[{"a": 1, "b": "c"}]\n[]\n')),
    "parquet": _partitioned,
    "tar": lambda at: jd.read_webdataset(
        _tar(at, [{"png": b"p", "cls": b"1"}, {"jpg": b"j", "cls": b"2"}]),
        columns=["jpg;png", "cls"],
    ),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_each_field_is_that_of_the_whole_record(tmp_path, kind):
    ds = DATASETS[kind](tmp_path / "data")
    ds = ds.select(range(len(ds))[::-1])
    records = lists(ds)
    for field in records[0]:
        expected = [record[field] for record in records]
        assert lists(ds[field]) == lists(pickle.loads(pickle.dumps(ds[field]))) == expected
    assert lists(ds) == records


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux counts the bytes of cached reads.")
@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_labels_are_read_without_the_images(tmp_path, kind):
    images = [np.random.default_rng(n).bytes(1 << 20) for n in range(16)]
    if kind == "tar":
        ds = jd.read_webdataset(_tar(tmp_path / "a", [{"jpg": x, "cls": b"7"} for x in images]))
    else:
        pq.write_table(pa.table({"jpg": images, "cls": [7] * 16}), tmp_path / "a", row_group_size=2)
        ds = jd.read_parquet(tmp_path / "a")

    def read(field):
        before = psutil.Process().io_counters().read_chars
        values = list(jd.as_numpy(ds[field]))
        return values, psutil.Process().io_counters().read_chars - before

    labels, few = read("cls")
    found, many = read("jpg")
    assert (labels, found) == ([7] * 16, images)
    assert few < 1 << 22 < 1 << 24 <= many
