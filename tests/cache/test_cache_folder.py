"""Kills, full disks, damage, races, and the stored format."""

import contextlib
import errno
import json
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._cache import arrow_files, checksums
from jaxdata._cache.folder import Folder

SAMPLES = [pathlib.Path(__file__).parent / name for name in ("version_1", "version_2")]
SAMPLE = SAMPLES[-1]


def sample_recipe(path):
    """It holds no function, since Python's bytecode differs between its versions."""
    tree = {"n": np.arange(3, dtype=np.int16), "pair": ([[1.5], [], [2.0, 3.0]], ["é", "", "c"])}
    return Dataset.from_tensor_slices(tree).shard(1, 0).enumerate(5).cache(path, version="a")


def contents(ds):
    return [(i, e["n"], e["pair"][0].tolist(), e["pair"][1]) for i, e in jd.as_numpy(ds)]


EXPECTED = [(5, 0, [1.5], "é"), (6, 1, [], ""), (7, 2, [2.0, 3.0], "c")]


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_stored_cache_is_served_as_it_is(sample, tmp_path):
    copy = shutil.copytree(sample, tmp_path / "cache")
    assert contents(sample_recipe(copy)) == EXPECTED
    assert files(copy) == files(sample)


def test_a_stored_set_opens_without_its_recipe():
    (folder,) = SAMPLE.iterdir()
    assert contents(Dataset.load(folder)) == EXPECTED


@pytest.mark.parametrize("name", ["manifest.json", "parts/*/*.arrow", "parts/*/*.json"])
@pytest.mark.parametrize("damage", ["delete", "cut", "empty"])
def test_a_damaged_cache_is_built_again(tmp_path, name, damage, caplog):
    (file,) = shutil.copytree(SAMPLE, tmp_path / "cache").glob(f"*/{name}")
    data = file.read_bytes()
    file.unlink() if damage == "delete" else file.write_bytes(data[: -3 if damage == "cut" else 0])
    assert contents(sample_recipe(tmp_path / "cache")) == EXPECTED
    assert "damaged" in caplog.text


def flip(file, at):
    with file.open("r+b") as opened:
        opened.seek(at)
        byte = opened.read(1)[0]
        opened.seek(at)
        opened.write(bytes([byte ^ 4]))


def flip_in(folder, field, at):
    """A bit of the values of one field, in a cache of one file."""
    (manifest,) = folder.glob("*/manifest.json")
    (file,) = json.loads(manifest.read_text())["files"]
    flip(manifest.parent / file["name"], file["fields"][field]["at"]["values"] + at)


@pytest.mark.slow
def test_a_flipped_bit_in_any_file_is_never_served(tmp_path):
    stored = [path for path in SAMPLE.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(stored) == 3
    for file in stored:
        for at in range(5, file.stat().st_size, file.stat().st_size // 12):
            copy = shutil.copytree(SAMPLE, tmp_path / f"{file.name}{at}")
            flip(copy / file.relative_to(SAMPLE), at)
            assert contents(sample_recipe(copy)) == EXPECTED


def test_rows_are_gathered_across_files_and_never_from_outside_them(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(name.encode() * 7 + b"!")
    reader = checksums.CheckedFiles(Folder(tmp_path), [{"name": n, "bytes": 8} for n in "ab"])
    assert reader.rows(np.array([reader.bases[1] + 5, 1]), 3).tobytes() == b"bb!aaa"
    for start in (6, -1, 1 << 40):
        with pytest.raises((OSError, IndexError), match=r"damaged|out of bounds"):
            reader.rows(np.array([start]), 3)


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_a_read_fails_exactly_if_it_touches_a_damaged_block(seed, mapped, tmp_path):
    rng, block = np.random.default_rng(seed), checksums.BLOCK_BYTES
    pending = arrow_files.Pending("a test")
    pending.add(rng.integers(0, 256, rng.integers(4 * block, 6 * block), np.uint8))
    data, entry = pending.encode()
    (tmp_path / "file").write_bytes(data)
    size = entry["summed"]
    flip(tmp_path / "file", at := int(rng.integers(size)))
    reader, outcomes = (
        checksums.CheckedFiles(Folder(str(tmp_path)), [entry | {"name": "file"}], mapped),
        set(),
    )
    for _ in range(50):
        starts = rng.integers(0, size, 2)
        sizes = np.minimum(rng.integers(1, 2 * block, 2), size - starts)
        touched = (starts // block <= at // block) & (at // block <= (starts + sizes - 1) // block)
        with pytest.raises(OSError, match="damaged") if touched.any() else contextlib.nullcontext():
            found = [run.tobytes() for run in reader.runs(starts, sizes)]
            assert found == [data[a : a + n] for a, n in zip(starts, sizes, strict=True)]
        outcomes.add(touched.any())
    assert len(outcomes) == 2


def documents(path):
    ds = Dataset.range(600).map(lambda i: (np.full(100 + i % 7, i), f"{i:300}"), host=True)
    return ds.cache(path)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("field", [0, 1])
def test_blocks_are_verified_only_when_they_are_read_and_then_built_again(field, tmp_path, caplog):
    documents(tmp_path)[0]
    flip_in(tmp_path, field, 150_000 if field else 400_000)
    assert len(list(jd.as_numpy(documents(tmp_path).take(100)))) == 100
    assert not caplog.text
    with pytest.raises(OSError, match="damaged"):
        list(jd.as_numpy(documents(tmp_path)))
    ds = jd.as_numpy(documents(tmp_path))
    assert [(set(x.tolist()), int(text)) for x, text in ds] == [({i}, i) for i in range(600)]
    assert caplog.text.count("again") == 1


def test_one_field_is_read_without_the_files_of_the_others(tmp_path):
    def make():
        ds = Dataset.range(600).map(lambda i: {"label": i, "image": np.full(100, i)}, host=True)
        return ds.cache(tmp_path)

    labels = make()["label"].map(lambda x: x + 1).batch(200)
    assert labels.element_spec.shape == (200,)
    assert np.concatenate(list(labels)).tolist() == list(range(1, 601))
    flip_in(tmp_path, 0, 400_000)
    assert list(jd.as_numpy(make()["label"].filter(lambda x: x > 597))) == [598, 599]
    with pytest.raises(OSError, match="damaged"):
        list(make()["image"])


def test_pack_serves_no_damaged_token(tmp_path):
    def tokens():
        ds = Dataset.range(600).map(lambda i: np.full(100 + i % 7, i), host=True).cache(tmp_path)
        return np.concatenate([row["tokens"] for row in jd.as_numpy(ds.pack(1000))]).tolist()

    expected = tokens()
    flip_in(tmp_path, 0, 400_000)
    with pytest.raises(OSError, match="damaged"):
        tokens()
    assert tokens() == expected


def test_damage_is_an_error_even_under_ignore_errors(tmp_path):
    def drawn():
        ds = Dataset.range(200).map(lambda _: np.random.default_rng().random(100), host=True)
        return list(jd.as_numpy(ds.cache(tmp_path).ignore_errors()))

    drawn()
    flip_in(tmp_path, 0, 100_000)
    with pytest.raises(OSError, match="damaged"):
        drawn()
    assert len(drawn()) == 200


def test_a_wide_table_keeps_no_file_open(tmp_path):
    table = {f"x{i}": np.arange(3) + i for i in range(100)}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, limits[1]))
    try:
        row = next(iter(jd.as_numpy(Dataset.from_tensor_slices(table).cache(tmp_path))))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert row["x99"] == 99


def test_a_newer_format_is_refused_and_kept(tmp_path):
    (file,) = shutil.copytree(SAMPLE, tmp_path / "cache").glob("*/manifest.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 3}))
    with pytest.raises(ValueError, match="Upgrade"):
        contents(sample_recipe(tmp_path / "cache"))
    assert file.exists()


def test_what_it_did_not_make_is_never_deleted(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert contents(sample_recipe(tmp_path)) == EXPECTED
    (folder,) = (entry for entry in tmp_path.iterdir() if entry.is_dir())
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "0.values").write_text("mine too")
    with pytest.raises(FileExistsError, match="did not make"):
        contents(sample_recipe(tmp_path))
    assert (tmp_path / "notes.txt").read_text() + (
        folder / "0.values"
    ).read_text() == "minemine too"


def test_a_full_disk_leaves_nothing(tmp_path):
    ds = Dataset.range(100_000).cache(tmp_path)
    handler, limits = (
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(OSError, match=str(errno.EFBIG)):
            ds[0]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not any(files(tmp_path).values())
    assert int(ds[-1]) == 99_999


PROGRAM = """
    import os, sys, time, jaxdata as jd

    def slow(x):
        if x == 150 and os.environ.get("DIE"):
            os.kill(os.getpid(), 9)
        with open(sys.argv[1] + ".calls", "a") as calls:
            print(x, file=calls)
        time.sleep(0.02)
        return x

    print(sum(jd.as_numpy(jd.Dataset.range(200).map(slow, host=True).cache(sys.argv[1]))))
"""


def start(program, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(program), *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


@pytest.mark.slow
def test_after_a_kill_two_processes_build_one_cache_once(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DIE", "1")
        killed = start(PROGRAM, tmp_path / "cache")
    assert (killed.communicate()[0], killed.returncode) == ("", -signal.SIGKILL)
    (tmp_path / "cache.calls").unlink()
    both = [start(PROGRAM, tmp_path / "cache") for _ in range(2)]
    assert [process.communicate()[0] for process in both] == ["19900\n"] * 2
    calls = np.bincount(np.loadtxt(tmp_path / "cache.calls", int))
    assert calls[8:].tolist() == [1] * 192
    # Each process checks the first eight, and again if it saw the part before the manifest.
    assert set(calls[:8]) in ({3}, {4}, {5})


@pytest.mark.slow
def test_a_pattern_of_the_regex_package_is_the_same_in_every_process(tmp_path):
    pytest.importorskip("regex")
    program = """
        import regex, sys, jaxdata as jd

        word = regex.compile(sys.argv[2])
        jd.Dataset.range(2).map(lambda _: word.groups, host=True).cache(sys.argv[1])[0]
    """
    manifests = []
    for seed, pattern in enumerate(["ab|cd|ef|gh", "ab|cd|ef|gh", "ab|cd"]):
        start(
            program, tmp_path, pattern, env=os.environ | {"PYTHONHASHSEED": str(seed)}
        ).communicate()
        manifests += [path.read_text() for path in tmp_path.glob("*/manifest.json")]
    assert manifests[0] == manifests[1] != manifests[2]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers all memory on Linux only")
def test_a_cache_larger_than_the_process_may_be_is_built_and_read(tmp_path):
    program = """
        import resource, sys, numpy as np, psutil, jaxdata as jd

        # At its first use, Arrow's allocator reserves what addresses it can get, up to 1 GB.
        list(jd.Dataset.range(9).map(int, host=True).cache(sys.argv[1]).batch(2))
        cap = psutil.Process().memory_info().data + 400_000_000
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        ds = jd.Dataset.range(3000).map(lambda i: np.full(250_000, i % 251, np.uint8), host=True)
        ds = ds.cache(sys.argv[1]).shuffle().batch(20)
        print(sum(int(np.asarray(batch)[:, -1].sum()) for batch in ds))
    """
    printed = start(program, tmp_path / "cache").communicate()[0]
    shutil.rmtree(tmp_path / "cache")
    assert int(printed) == sum(i % 251 for i in range(3000))


def test_a_table_of_fetched_blocks_owns_its_memory(tmp_path):
    pending = arrow_files.Pending("a test")
    pending.add(np.full(9 * checksums.BLOCK_BYTES, 7, np.uint8))
    data, entry = pending.encode()
    (tmp_path / "file").write_bytes(data)
    reader = checksums.CheckedFiles(Folder(tmp_path), [entry | {"name": "file"}], may_map=False)
    table, places = reader.table(np.array([1, 3, 5, 7]) * checksums.BLOCK_BYTES, 64, 64)
    litter = [b"\xff" * checksums.BLOCK_BYTES + bytes([n]) for n in range(20)]
    assert (set(table[places].tobytes()), len(litter)) == ({7}, 20)
