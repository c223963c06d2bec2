"""Several processes that save one set, on a shared folder or in a store."""

import collections
import concurrent.futures
import gzip
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import uuid

import fsspec
import numpy as np
import pytest

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._cache import folder, parts


@pytest.fixture(params=["disk", "store"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "LEAST_ROWS", 20)
    monkeypatch.setattr(folder, "_BEAT_SECONDS", 0.2)
    if request.param == "disk":
        yield str(tmp_path / "out")
    else:
        yield (url := f"memory://{uuid.uuid4().hex}")
        fsspec.filesystem("memory").rm(url, recursive=True)


def numbers(ds):
    return [int(x) for x in jd.as_numpy(ds)]


def stored(path, pattern):
    system, root = fsspec.url_to_fs(path)
    return system.glob(f"{root}/parts/{pattern}")


def on_threads(save, count=2):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return [pool.submit(save) for _ in range(count)]


class Meeting:
    """Holds up the first two parts until both are being built. It is no part of a fingerprint."""

    def __init__(self):
        self.seen, self._both = [], [threading.Event(), threading.Event()]

    def __reduce__(self):
        return Meeting, ()

    def __call__(self, i):
        self.seen.append(int(i))
        if i in (10, 30):
            self._both[i // 20].set()
            assert self._both[1 - i // 20].wait(20)
        return i


def test_two_builders_share_the_parts(path):
    meeting = Meeting()
    ds = Dataset.range(120).map(meeting, host=True, num_parallel_calls=2)
    for done in on_threads(lambda: numbers(ds.save(path))):
        assert done.result() == list(range(120))
    counts = collections.Counter(meeting.seen)
    assert [counts[i] for i in range(19, 120, 20)] == [1] * 6
    assert len(stored(path, "*/*.arrow")) == 6
    assert not stored(path, "**/*.claim")


@pytest.mark.slow
@pytest.mark.parametrize("matters", [False, True])
def test_builders_whose_function_keeps_a_table_never_mix_what_they_learnt(matters, path):
    meeting = Meeting()

    def save():
        table = {}

        def look_up(i):
            return table.setdefault(int(meeting(i)), len(table) if matters else int(i))

        ds = Dataset.range(60).map(look_up, host=True, num_parallel_calls=2)
        return sorted(numbers(ds.save(path)))

    for done in on_threads(save):
        if matters and done.exception():
            assert "learns from the elements" in str(done.exception())
        else:
            assert done.result() == list(range(60))
    assert save() == list(range(60))


@pytest.mark.parametrize("path", ["store"], indirect=True)
def test_the_claim_of_a_dead_process_lapses(path):
    ds = Dataset.range(40)
    _, (part, _), _ = parts.divide(ds._stage)
    fsspec.filesystem("memory").pipe(
        {f"{path}/made-by-jaxdata": b"", f"{path}/parts/{part.key}/dead.claim": b""}
    )
    assert numbers(ds.save(path)) == list(range(40))
    assert not stored(path, "**/*.claim")


@pytest.mark.parametrize("path", ["store"], indirect=True)
def test_a_reader_of_a_store_is_told_if_the_set_is_replaced(path):
    old = Dataset.range(40).save(path)
    Dataset.range(1, 41).save(path)
    with pytest.raises(OSError, match="replaced"):
        numbers(old.ignore_errors())


PROGRAM = """
import json, os, sys, jaxdata as jd

def parse(line):
    if line == os.environ.get("DIE"):
        os.kill(os.getpid(), 9)
    with open("calls", "a") as calls:
        calls.write(line + " ")
    return int(line)

ds = jd.read_text_lines("raw/*.txt").map(parse, host=True)
print(sum(jd.as_numpy(ds.save(sys.argv[1], storage_options=json.loads(sys.argv[2])))))
"""


def kill_and_go_on(path, options, tmp_path):
    def start(**env):
        command = [sys.executable, "-c", PROGRAM, path, json.dumps(options)]
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | env, stdout=subprocess.PIPE)

    (tmp_path / "raw").mkdir()
    for n in range(6):
        lines = "".join(f"{i}\n" for i in range(50 * n, 50 * n + 50))
        (tmp_path / f"raw/{n}.txt").write_text(lines)
    killed = start(DIE="120")
    assert (killed.communicate()[0], killed.returncode) == (b"", -signal.SIGKILL)
    with pytest.raises(OSError, match="unfinished"):
        Dataset.load(path, storage_options=options)
    assert [int(each.communicate()[0]) for each in [start(), start()]] == [sum(range(300))] * 2
    calls = collections.Counter((tmp_path / "calls").read_text().split())
    assert [calls[str(i)] for i in range(49, 300, 50)] == [1] * 6


@pytest.mark.slow
def test_after_a_kill_two_processes_build_the_rest_once(tmp_path):
    kill_and_go_on(str(tmp_path / "out"), None, tmp_path)


@pytest.mark.slow
def test_after_a_kill_two_processes_build_the_rest_once_in_a_bucket(s3, tmp_path):
    kill_and_go_on(s3.url, s3.options, tmp_path)


@pytest.mark.slow
def test_a_bucket_gives_only_the_rows_and_fields_that_are_asked_for(s3):
    images = np.random.default_rng(0).integers(0, 256, (200, 128, 128, 3), np.uint8)
    ds = Dataset.from_tensor_slices({"image": images, "label": np.arange(200)})
    s3.proxy.set(fail=0.05, cut=0.05)
    ds.save(s3.url, storage_options=s3.options)
    s3.proxy.set()
    s3.proxy.counts(reset=True)
    loaded = Dataset.load(s3.url, storage_options=s3.options)
    assert s3.proxy.counts().requests == 1
    assert numbers(loaded["label"]) == list(range(200))
    assert s3.proxy.counts().bytes < images[0].nbytes
    own = next(iter(jd.as_numpy(loaded.shard(10, 3).batch(20))))
    np.testing.assert_equal(own["image"], images[3::10])
    assert s3.proxy.counts().bytes < 1.5 * images[3::10].nbytes
    batches = iter(loaded.batch(2))
    texts = [loaded.explain(), str(batches.get_state()), s3.fs.cat(f"{s3.url}/manifest.json")]
    assert s3.options["secret"] not in str(texts)
    assert Dataset(pickle.loads(pickle.dumps(loaded._stage)))[199]["label"] == 199


@pytest.mark.slow
def test_a_bucket_with_other_files_is_refused(s3):
    s3.put({"theirs/file": b"x"})
    with pytest.raises(FileExistsError, match="did not make"):
        Dataset.range(3).save(s3.url, storage_options=s3.options)


@pytest.mark.slow
@pytest.mark.parametrize(("batched", "opener"), [(False, open), (True, gzip.open)])
def test_workers_run_the_maps_of_every_part(batched, opener, tmp_path):
    def process(text):
        return np.full(len(text), os.getpid()) if batched else os.getpid()

    for n in range(3):
        with opener(tmp_path / f"{n}.txt", "wt") as file:
            file.write("a\n" * 40)
    ds = jd.read_text_lines(tmp_path / "*.txt").map(process, host=True, batched=batched)
    makers = numbers(ds.on_workers(workers=2).save(tmp_path / "out"))
    assert len(makers) == 120
    assert os.getpid() not in makers
    assert len(set(makers)) <= 2
    assert len(list(tmp_path.glob("out/parts/*/*.arrow"))) == 3
