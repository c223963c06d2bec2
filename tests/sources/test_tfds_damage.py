import codecs
import json
import re

import pytest
import tfds_builders as toys

import jaxdata as jd
from jaxdata._sources.formats import tfrecord


def shard(folder, number):
    return next(folder.glob(f"toy-train.*-0000{number}-of-00004"))


def read(split="train", **options):
    return jd.load("toy", split, batch_size=-1, **options)


def flip(data, offset):
    return data[:offset] + bytes([data[offset] ^ 0x40]) + data[offset + 1 :]


def records(file):
    data, found = file.read_bytes(), []
    while data:
        stop = 12 + int.from_bytes(data[:8], "little")
        found, data = [*found, data[12:stop]], data[stop + 4 :]
    return found


def test_a_missing_shard_fails_at_load_and_spares_the_rest(copy_toy):
    lost = shard(copy_toy(), 3)
    lost.unlink()
    message = f"{re.escape(str(lost))} is missing. Restore it"
    with pytest.raises(FileNotFoundError, match=message):
        jd.load("toy", "train")
    assert len(read("train[:50%]")["label"]) == 52
    every = jd.load("toy")
    assert len(list(jd.as_numpy(every["test"]))) == 20
    with pytest.raises(FileNotFoundError, match=message):
        list(every["train"].batch(8))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data, start: flip(data, start + 40), "the record there fails its checksum"),
        (lambda data, start: flip(data, start + 1), "the record length there fails its checksum"),
        (lambda data, start: flip(data, start + 7), "the record length there fails its checksum"),
        (lambda data, start: data[: start + 40], "the file ends inside the record there"),
        (lambda data, start: data[: start + 5], "the file ends inside the record there"),
    ],
)
def test_a_damaged_tfrecord_is_named_with_the_offset(copy_toy, damage, cause):
    file = shard(copy_toy(), 1)
    start = sum(16 + len(record) for record in records(file)[:3])
    file.write_bytes(damage(file.read_bytes(), start))
    message = f"{re.escape(str(file))} is damaged at offset {start}: {cause}"
    with pytest.raises(ValueError, match=message):
        list(jd.load("toy", "train").batch(8))


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: b"<html>" * 100],
    ids=["empty", "cut", "other"],
)
@pytest.mark.parametrize("file_format", ["tfrecord", "array_record", "parquet"])
def test_a_ruined_shard_is_named(copy_toy, file_format, damage):
    file = shard(copy_toy(file_format), 2)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=f"(?s){re.escape(str(file))}.* Restore it"):
        read()


def test_a_flipped_byte_in_an_array_record(copy_toy):
    file = shard(copy_toy("array_record"), 0)
    file.write_bytes(flip(file.read_bytes(), 1000))
    with pytest.raises(ValueError, match=f"{re.escape(str(file))} is damaged"):
        read()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[:-1], "holds 25 records, but should hold 26"),
        (lambda rows: [*rows[:4], b"plain text", *rows[5:]], "record 4 of .* not a tf.Example"),
        (lambda rows: [*rows[:4], b"", *rows[5:]], "record 4 of .* in field 'image'"),
        (
            lambda rows: [*rows[:4], flip(rows[4], rows[4].index(b"IDAT") + 20), *rows[5:]],
            "record 4 of .* in field 'image', the image cannot be decoded",
        ),
    ],
)
def test_wrong_records_with_right_checksums(copy_toy, change, message):
    file = shard(copy_toy(), 0)
    file.write_bytes(b"".join(map(tfrecord.frame, change(records(file)))))
    with pytest.raises(ValueError, match=message):
        read()


def test_lanes_name_the_file_of_an_image_that_cannot_be_decoded(copy_toy):
    rows = records(file := shard(copy_toy(), 2))
    rows[4] = flip(rows[4], rows[4].index(b"IDAT") + 20)
    file.write_bytes(b"".join(map(tfrecord.frame, rows)))
    ds = jd.load("toy", "train").shuffle(8, seed=0)
    with pytest.raises(ValueError, match=f"record of {re.escape(str(file))}: in field 'image'"):
        list(jd.as_numpy(ds.batch(8, pad_remainder=True, lanes=2)))
    sound = jd.as_numpy(ds.ignore_errors().batch(8, pad_remainder=True, lanes=2))
    with pytest.warns(UserWarning, match=file.name):
        assert sum(batch["valid"].sum() for batch in sound) == 102


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"splits": 3, "featuresDict": 3}', '{"na'])
@pytest.mark.parametrize("name", ["dataset_info.json", "features.json", "label.labels.txt"])
def test_damaged_metadata_is_named(copy_toy, name, content):
    file = copy_toy() / name
    file.write_text(content)
    with pytest.raises(ValueError, match=f"{re.escape(str(file))} is damaged"):
        jd.load("toy")


def test_missing_metadata_is_not_prepared_over(copy_toy):
    folder = copy_toy()
    (folder / "dataset_info.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"dataset_info\.json is missing"):
        jd.load("toy")
    assert shard(folder, 0).exists()


def test_features_that_do_not_describe_the_records(copy_toy):
    file = copy_toy() / "features.json"
    file.write_text(file.read_text().replace('"6"', '"7"'))
    with pytest.raises(ValueError, match=r"\(6, 5\), not the declared \(7, 5\)"):
        read()
    assert len(read(decode=False)["image"]) == 103


def test_a_feature_class_of_the_authors_own(copy_toy):
    custom = {"pythonClassName": "lab.Spectrum", "jsonFeature": {"json": "{}"}}
    content = {"featuresDict": {"features": {"light": custom}}}
    (copy_toy() / "features.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"'light' is a lab\.Spectrum"):
        jd.load("toy")


def test_metadata_saved_on_windows(copy_toy):
    folder = copy_toy()
    for file in [*folder.glob("*.json"), folder / "label.labels.txt"]:
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    ds = jd.load("toy", "test")
    assert (len(list(jd.as_numpy(ds))), ds.class_names) == (20, toys.SHAPES)
