"""Lanes deal real files, and never ask them for a length."""

import io
import itertools
import json
import tarfile

import jax
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reader_files import array_records, example, gz, save, tfrecords

import jaxdata as jd
from jaxdata._sources.fixed_length import FixedLength
from jaxdata._sources.record_sets import IndexedFiles
from jaxdata._verbs.read import Read

D = jd.Dataset
IDS = [range(9), range(100, 101), range(200, 230)]
ALL = list(itertools.chain(*IDS))


@pytest.fixture(autouse=True)
def _no_index(monkeypatch):
    def counted(read):
        assert not read.has_files, "The files were counted."
        return len(read.source)

    monkeypatch.setattr("jaxdata._sources.record_format.is_small", lambda files: False)
    monkeypatch.setattr(Read, "count_elements", counted)
    monkeypatch.setattr(IndexedFiles, "shards", lambda _: pytest.fail("The files were indexed."))


def lines(ids):
    records = ({"id": n, "ids": [n + 1] * (n % 4), "city": "ab"[n % 2]} for n in ids)
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def tar(ids):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for n in ids:
            for name, data in ("cls", b"%d" % n), ("pgm", b"P5 4 4 255 " + bytes([n] * 16)):
                member = tarfile.TarInfo(f"{n}.{name}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def written(folder, suffix, content):
    for number, ids in enumerate(IDS):
        save(folder / f"{number}.{suffix}", content(ids))
    return folder / f"*.{suffix}"


def records(ids):
    return [example(id=[n]) for n in ids]


def array_record_files(folder):
    for number, ids in enumerate(IDS):
        array_records(folder / f"{number}.array_record", records(ids))
    return jd.read_array_records(folder)["id"]


def parquet_files(folder):
    for number, ids in enumerate(IDS):
        pq.write_table(pa.table({"id": ids}), folder / f"{number}.parquet", row_group_size=4)
    return jd.read_parquet(folder)["id"]


READERS = {
    "parquet": parquet_files,
    "json": lambda at: jd.read_json_lines(written(at, "jsonl", lines))["id"],
    "gzip": lambda at: jd.read_json_lines(written(at, "jsonl.gz", lambda n: gz(lines(n))))["id"],
    "text": lambda at: jd.read_text_lines(written(at, "txt", lines)).map(
        lambda line: json.loads(line)["id"], host=True
    ),
    "tar": lambda at: jd.read_webdataset(written(at, "tar", tar))["cls"],
    "tfrecord": lambda at: jd.read_tfrecords(
        written(at, "tfrecord", lambda ids: tfrecords(records(ids)))
    )["id"],
    "array_record": array_record_files,
    "fixed": lambda at: jd.read_fixed_length_records(written(at, "bin", bytes), 1).map(
        lambda row: int(row[0]), host=True
    ),
}


def real(ds, lanes=2):
    """The rows of a padded pass, as columns."""
    padded = ds.batch(2 * lanes, pad_remainder=True, lanes=lanes)
    batches, valid = zip(*map(parted, padded.iterator()), strict=True)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[np.concatenate(valid)], *batches)


def parted(batch):
    return (batch, batch["valid"]) if isinstance(batch, dict) else batch


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("lanes", [2, 8])
@pytest.mark.parametrize("name", READERS)
def test_each_record_comes_once_and_a_run_resumes(name, lanes, tmp_path):
    ids = READERS[name](tmp_path)
    assert sorted(real(ids, lanes)) == ALL
    ds = ids.shuffle(3, seed=0).repeat().batch(8, lanes=lanes).take(12)
    batches, resumed = ds.as_numpy_iterator(), ds.as_numpy_iterator()
    assert len(list(itertools.islice(batches, 7))) == 7
    resumed.set_state(json.loads(json.dumps(batches.get_state())))
    np.testing.assert_equal(list(resumed), list(batches))
    assert "3 files, dealt among the lanes" in ds.explain()


@pytest.fixture
def corpus(tmp_path):
    return jd.read_json_lines(written(tmp_path, "jsonl", lines))


def test_verbs_that_look_at_their_input_do_not_index_it(corpus):
    made = real(corpus.shuffle(4).encode({"city": ["b"]}).pad_to({"ids": 2}))
    assert sorted(made["id"]) == ALL
    assert (made["city"] == 1 - made["id"] % 2).all()
    assert (made["ids_valid"].sum(1) == np.minimum(made["id"] % 4, 2)).all()
    bands = corpus["ids"].bucket_by_sequence_length(len, [4], [1, 1], pad_to_bucket_boundary=True)
    assert np.count_nonzero(real(bands)) == sum(n % 4 for n in ALL)


@pytest.mark.parametrize("whole", [False, True])
def test_batched_maps_and_pack_lose_no_token(corpus, whole):
    ds = corpus.shuffle(5, seed=0).map(lambda rows: rows["ids"], host=True, batched=True)
    tokens = real(ds.pack(4, whole=whole))["tokens"]
    assert sorted(tokens[tokens > 0]) == [n + 1 for n in ALL for _ in range(n % 4)]


def test_a_schedule_counts_the_positions_of_all_lanes(corpus):
    parts = [corpus["id"].repeat(), D.range(-1, 0).repeat()]
    ds = D.sample_from_datasets(parts, {0: [1, 0], 24: [0, 1]}, seed=0).batch(8, lanes=4).take(5)
    assert [int((batch < 0).sum()) for batch in ds.as_numpy_iterator()] == [0, 0, 0, 8, 8]


@pytest.mark.slow
def test_images_are_cropped_on_the_host_or_on_the_device(tmp_path):
    images = jd.read_webdataset(written(tmp_path, "tar", tar))
    images = images.map(lambda x: {"image": x["pgm"], "id": x["cls"]}, host=True).shuffle(4, seed=0)
    made = [real(images.decode_random_crops((2, 2), seed=0, host=h)) for h in (True, False)]
    assert made[0]["id"].tolist() == made[1]["id"].tolist()
    for each in made:
        assert (each["image"] == each["id"][:, None, None, None]).all()


def test_a_damaged_file_is_named_or_costs_its_own_records_alone(tmp_path):
    pattern = written(tmp_path, "jsonl.gz", lambda ids: gz(lines(ids)))
    save(tmp_path / "1.jsonl.gz", gz(lines(IDS[1]))[:14])
    ids = jd.read_json_lines(pattern)["id"]
    with pytest.raises(ValueError, match=r"1\.jsonl\.gz"):
        real(ids, 3)
    with pytest.warns(UserWarning, match="left out"):
        assert sorted(real(ids.ignore_errors(), 3)) == [*IDS[0], *IDS[2]]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", ["json", "tar", "tfrecord"])
def test_accepted_changes_carry_no_offset_into_another_file(name, tmp_path):
    def batches():
        return READERS[name](tmp_path).repeat().batch(2, lanes=2).take(40).as_numpy_iterator()

    before = batches()
    assert len(list(itertools.islice(before, 8))) == 8
    state = before.get_state()
    first, second, third = sorted(tmp_path.iterdir())
    save(first.with_stem("+"), third.read_bytes())
    save(first.with_stem("-"), second.read_bytes())
    after = batches()
    after.set_state(state, allow_changed=True)
    rest = np.array(list(after))
    assert rest.shape == (32, 2)
    assert set(rest.ravel().tolist()) <= set(ALL)


def test_a_stream_of_an_unpacked_file_holds_no_descriptor(tmp_path):
    (tmp_path / "a.bin.gz").write_bytes(gz(np.random.default_rng(0).bytes(4096)))
    [file] = FixedLength(str(tmp_path / "a.bin.gz"), 1, False).by_file()
    before, streams = psutil.Process().num_fds(), [file.pieces(None, print) for _ in range(20)]
    assert all(map(next, streams))
    assert psutil.Process().num_fds() < before + 10
