import json
import shutil
import string
import struct
import sys

import pyarrow as pa
import pytest
from reader_files import lists

import jaxdata as jd

deltalake = pytest.importorskip("deltalake")


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Its folder also holds a deleted row, a checkpoint and a feed of changes."""
    monkeypatch.chdir(tmp_path)
    rows = pa.table({"id": [1, 2, 3], "city": ["A b%", "A b%", "C"]})
    changes = {"delta.enableChangeDataFeed": "true"}
    deltalake.write_deltalake("lake/t", rows, partition_by="city", configuration=changes)
    table = deltalake.DeltaTable("lake/t")
    table.delete("id = 2")
    table.create_checkpoint()
    (tmp_path / "link").symlink_to("lake/t")
    return table


@pytest.mark.parametrize(
    "path", ["lake", "lake/t", "link", "lake/t/*/*.parquet", "lake/**/*.parquet", "link/city=*"]
)
def test_every_path_gives_the_current_rows(table, path):
    assert lists(jd.read_parquet(path)) == [{"id": 1, "city": "A b%"}, {"id": 3, "city": "C"}]


def test_one_partition_and_named_files(table, tmp_path):
    assert lists(jd.read_parquet("lake/t/city=A*")["id"]) == [1]
    files = sorted(tmp_path.glob("lake/t/city=A*/*.parquet"))
    with pytest.raises(ValueError, match="Delta table, and holds none of its current rows"):
        jd.read_parquet(files)


def test_a_column_that_was_added_later(table):
    rows = pa.table({"id": [4], "city": ["D"], "n": [20000001]})
    deltalake.write_deltalake("lake/t", rows, mode="append", schema_mode="merge")
    assert lists(jd.read_parquet("lake/t", fill={"n": -1})["n"]) == [-1, -1, 20000001]


def test_a_table_behind_a_url(table):
    deltalake.write_deltalake("lake/t", pa.table({"id": [4], "city": ["D"]}), mode="append")
    archive = shutil.make_archive("packed", "zip", "lake/t")
    assert lists(jd.read_parquet(f"zip://city=*/*.parquet::{archive}")["id"]) == [1, 3, 4]


def test_refusals(table, tmp_path, monkeypatch):
    shutil.copytree("lake/t", "broken")
    (tmp_path / f"broken/_delta_log/{table.version() + 1:020}.json").write_text("{")
    with pytest.raises(ValueError, match="Delta table that cannot be read"):
        jd.read_parquet("broken")
    next(tmp_path.glob("lake/t/city=C/*")).unlink()
    with pytest.raises(ValueError, match=r"Delta table .* has lost its file"):
        jd.read_parquet("lake/t")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match=r"Delta table.*jaxdata\[delta\]"):
        jd.read_parquet("lake/t/*/*.parquet")


def test_rows_that_are_only_marked_as_deleted_are_refused(table, tmp_path):
    path = pa.table(table.get_add_actions())["path"][0].as_py()
    # Row 0, as a Roaring bitmap in Z85.
    marks = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 0)
    letters = string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(">9I", marks + b"\0\0")
    text = "".join(letters[word // 85**n % 85] for word in words for n in range(4, -1, -1))
    vector = {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": 34, "cardinality": 1}
    features = ["deletionVectors"]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    file = {"path": path, "partitionValues": {"city": "C"}, "size": 1, "modificationTime": 0}
    file["stats"] = '{"numRecords": 1}'
    actions = [
        {"protocol": {**protocol, "readerFeatures": features, "writerFeatures": features}},
        {"add": {**file, "dataChange": True, "deletionVector": vector}},
    ]
    log = tmp_path / f"lake/t/_delta_log/{table.version() + 1:020}.json"
    log.write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(ValueError, match="Delta table with deletion vectors"):
        jd.read_parquet("lake/t")
