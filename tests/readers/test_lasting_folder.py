"""Whatever happens to the folder of fetched bytes, it gives the right ones or none."""

import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
import zlib

import numpy as np
import pytest

from jaxdata._storage import cache, compression, files, paths, ranges, writing

DATA = np.random.default_rng(0).bytes(1 << 20)


def _entries(folder):
    return sorted(path for path in folder.glob("*/fetched/*/*"))


def _used(folder):
    return sum(512 * path.stat().st_blocks for path in _entries(folder))


def _harm(path, chance, others):
    data = bytearray(path.read_bytes())
    at = chance.choice([chance.randrange(len(data) + 1), max(len(data) - chance.randrange(30), 0)])
    flipped = data[:at] + bytes(byte ^ 1 for byte in data[at : at + 1]) + data[at + 1 :]
    swapped = chance.choice(others).read_bytes()
    path.write_bytes(chance.choice([data[:at], flipped, swapped, bytes(at) + data[at:]]))


@pytest.mark.parametrize("seed", range(3))
def test_any_reads_and_any_harm(cloud, cache_folder, monkeypatch, seed):
    monkeypatch.setattr(ranges, "_SEGMENT", 100_000)
    chance, cloud.files = random.Random(seed), {"d/a": DATA[:350_000], "d/b": DATA[-350_000:]}
    names = files.pin_all(paths.files(cloud.url + "/web/d/"))
    for _ in range(40):
        starts = [chance.randrange(360_000) for _ in range(chance.randrange(1, 6))]
        asked = [(chance.choice(names), at, at + int(10 ** chance.uniform(0, 5))) for at in starts]
        assert files.read_ranges(asked) == [cloud.files[n[-3:]][i:j] for n, i, j in asked]
        name, start, _ = asked[0]
        if (event := chance.random()) < 0.1:
            streamed = b"".join(compression.blocks(name, None, start=start))
            assert streamed == cloud.files[name[-3:]][start:]
        elif event < 0.2:
            shutil.rmtree(cache_folder, ignore_errors=True)
        elif entries := _entries(cache_folder):
            _harm(chance.choice(entries), chance, entries)
    for _ in range(3):  # A damaged entry is made again.
        cloud.log.clear()
        assert files.read_all(names) == list(cloud.files.values())
    assert not cloud.log


def _epoch(cloud, names):
    cloud.log.clear()
    for name in names:
        assert b"".join(compression.blocks(name, None, start=1)) == cloud.files[name[-3:]][1:]
    return cloud.sent() / (len(names) * len(DATA))


def test_a_set_that_is_too_large_keeps_a_part_and_a_later_set_displaces_it(
    cloud, cache_folder, monkeypatch
):
    monkeypatch.setenv("JAXDATA_CACHE_BYTES", "4.3e6")
    cloud.files = {f"d/{n}": DATA for n in range(8)} | {f"e/{n}": DATA[::-1] for n in range(3)}
    large = files.pin_all(paths.files(cloud.url + "/web/d/"))
    assert 0.99 < _epoch(cloud, large) <= 1
    assert _epoch(cloud, large) < 0.6
    assert _epoch(cloud, large) < 0.6
    index = cache.put("an index", [b"ab", np.arange(2, dtype=np.uint8)])
    time.sleep(0.02)  # The step of a file's time.
    later = files.pin_all(paths.files(cloud.url + "/web/e/"))
    _epoch(cloud, later)
    assert _epoch(cloud, later) == 0
    assert _used(cache_folder) <= 4.3e6
    assert cache.get("an index") == index
    assert index.read_bytes() == b"ab\0\1"


def test_a_folder_that_cannot_be_used_is_passed_over(cloud, cache_folder, monkeypatch):
    cloud.files = {"d/a": DATA}
    names = files.pin_all(paths.files(cloud.url + "/web/d/"))
    _epoch(cloud, names)
    assert os.stat(cache.folder()).st_mode & 0o777 == 0o700
    os.chmod(cache.folder(), 0o777)
    assert _epoch(cloud, names) > 0.99
    (cache_folder / "file").touch()
    monkeypatch.setenv("JAXDATA_CACHE_DIR", str(cache_folder / "file"))
    assert _epoch(cloud, names) > 0.99
    assert cache.put("a", [b"a"]) is cache.get("a") is None


def test_a_folder_that_was_made_anew_becomes_private(cache_folder):
    os.makedirs(cache.folder(), 0o755)
    assert cache.put("a", [b"a"])
    assert not os.stat(cache.folder()).st_mode & 0o077


def test_a_limit_that_is_no_number(monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE_BYTES", "plenty")
    with pytest.raises(OSError, match="JAXDATA_CACHE_BYTES must be a number"):
        cache.put("a", [b"a"])


_READ = """
import os, resource, signal, sys, zlib
from jaxdata._storage import files, ranges
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for room in (int(sys.argv[2]), 1 << 30):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, 1 << 30))
    print(zlib.crc32(files.read_bytes(files.pin(sys.argv[1] + "a"))), flush=True)
def array(*given, make=ranges.np.array):  # It dies before the rows are written.
    return os.kill(os.getpid(), signal.SIGKILL) if given[1:] else make(*given)
ranges.np.array = array
files.read_bytes(files.pin(sys.argv[1] + "b"))
"""


@pytest.mark.slow
def test_processes_share_it_and_a_full_disk_or_a_kill_loses_nothing(cloud, cache_folder):
    cloud.files, root = {"a": DATA, "b": DATA[::-1]}, cloud.url + "/web/"
    command = [sys.executable, "-B", "-c", _READ, root, str(len(DATA) + 20)]
    child = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    assert (child.returncode, child.stdout) == (-signal.SIGKILL, b"%d\n" % zlib.crc32(DATA) * 2)
    assert len(_entries(cache_folder)) == 2
    cloud.log.clear()
    assert files.read_bytes(files.pin(root + "a")) == DATA
    assert cloud.sent() < len(DATA) / 10
    assert files.read_bytes(files.pin(root + "b")) == DATA[::-1]


@pytest.mark.parametrize("start", ["", "memory:/"])
def test_writing(tmp_path, start):
    folder = f"{start}{tmp_path}/new"
    (tmp_path / "source").write_bytes(b"copied")
    writing.put(folder + "/a", b"old")
    writing.put(folder + "/a", b"new")
    writing.put(folder + "/deep/b", tmp_path / "source")
    with pytest.raises(FileNotFoundError):
        writing.put(folder + "/a", tmp_path / "absent")
    names = paths.files(folder)
    assert files.read_all(names) == [b"new", b"copied"]
    for name in names * 2:
        writing.delete(name)
    with pytest.raises(FileNotFoundError):
        paths.files(folder)


def test_bytes_of_a_server_that_marks_each_answer_anew_do_not_outlast_their_reader(
    store, monkeypatch
):
    monkeypatch.setenv("JAXDATA_CACHE_BYTES", "1e7")
    store.dynamic = True
    for content in (b"old", b"new"):
        store.files["a"] = content
        name = files.pin(store.url + "a")
        assert files.read_bytes(name) == content
        assert files.read_bytes(pickle.loads(pickle.dumps(name))) == content
