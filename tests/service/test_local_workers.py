"""`on_workers()` with no cluster: processes on this machine."""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from service_functions import OddError, Pair, draw
from service_scenarios import write_pictures

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._cli.main import main
from jaxdata._workers import local

TRAINER = os.getpid()
CONFIG = """
datasets:
  train:
    - read_image_folder: {path: pictures, decode: false}
    - shuffle: {seed: 0}
    - decode_random_crops: {size: [8, 8], seed: 1}
    - on_workers: {workers: 2}
    - batch: 2
"""
# It has no main guard, and makes any fork or import of Ray fail.
SCRIPT = """
import os, re, sys
os.fork = sys.modules["ray"] = None
import jaxdata as jd
print("started", flush=True)
offset = 10
ds = jd.Dataset.range(4).map(lambda x: print("noise") or x + offset, host=True)
print([int(x) for x in ds.on_workers(workers=1)], flush=True)
def spin(_):
    open(flag, "w").close()
    re.match("(a*)*b", "a" * 99)  # It never lets the GIL go.
flag = sys.argv[1]
list(jd.Dataset.range(1).map(spin, host=True).on_workers(workers=1))
"""


@pytest.fixture(scope="module", autouse=True)
def no_workers_afterwards():
    yield
    for process in local._crew.processes:
        process.kill()


def workers():
    children = [process.child for process in local._crew.processes]
    return [psutil.Process(child.pid) for child in children if child and child.poll() is None]


def listed(ds):
    batches = ds.iterator(epoch=3)
    return [jax.tree.map(lambda x: (str(x.dtype), x.tolist()), batch) for batch in batches]


def values(ds):
    return [np.asarray(x).tolist() for x in ds.as_numpy_iterator()]


def jitter(rng, x):
    return x + rng.integers(0, 1000)


def drawn(rng, line):
    return jitter(rng, int(line)), os.getpid() == TRAINER


def numbers(count):
    lock = threading.Lock()  # A stream stays with the trainer, so it need not be picklable.
    return Dataset.from_generator(lambda: lock and iter(range(count)))


RECIPES = {
    "in memory": lambda: (
        Dataset.range(40)
        .shuffle(seed=0)
        .random_map(draw, seed=1, host=True)
        .random_map(jd.augment.random_flip_left_right, seed=2)
        .batch(12)
    ),
    "a stream": lambda: (
        numbers(300)
        .random_map(jitter, seed=0, host=True)
        .filter(lambda x: x % 3 > 0, host=True)
        .shuffle(16, seed=0)
        .random_map(jitter, seed=0, host=True)
        .map(lambda x: np.arange(x % 5), host=True)
        .padded_batch(7)
    ),
    "a source": lambda: (
        Dataset.from_source([Pair(n, "x" * n) for n in range(50)])
        .map(lambda pair: Pair(len(pair.second), [1] * int(pair.first)), host=True)
        .padded_batch(8)
    ),
    "shards and maps that share a seed": lambda: (
        Dataset.range(60)
        .random_map(jitter, seed=0, host=True)
        .shard(2, 1)
        .shuffle(seed=0)
        .random_map(jitter, seed=0, host=True)
        .batch(4, pad_remainder=True)
        .map(lambda x, valid: (x * valid, valid), host=True)
    ),
    "inner datasets": lambda: (
        Dataset.range(3)
        .interleave(lambda n: Dataset.range(9).random_map(jitter, seed=int(n), host=True), 2)
        .batch(5)
    ),
    "batched": lambda: (
        numbers(2500)
        .map(lambda xs: [[x] * (x % 4) for x in xs.tolist()], host=True, batched=True)
        .pack(32)
        .batch(16)
    ),
}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", RECIPES)
def test_batches_and_states_are_those_without_workers(name):
    plain = RECIPES[name]()
    spread = plain.on_workers(workers=2)
    assert listed(spread) == listed(plain)
    with spread.iterator() as first, plain.iterator() as second:
        next(first)
        second.set_state(first.get_state())
        assert repr(list(first)) == repr(list(second))
        assert first.stats()["worker_requests"] > 0


@pytest.mark.slow
class TestWorkers:
    @pytest.mark.parametrize(
        "source",
        [Dataset.range(24), numbers(24), Dataset.from_source(range(24))],
        ids=["memory", "stream", "source"],
    )
    def test_every_worker_works_and_sees_no_accelerator(self, source, monkeypatch):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setenv("SET_LATE", "yes")

        def about(_):
            time.sleep(0.1)
            names = "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "SET_LATE"
            return f"{os.getpid()} {[os.environ[name] for name in names]}"

        told = set(values(source.map(about, host=True).on_workers(workers=2)))
        assert len(told) >= 2
        assert {line.partition(" ")[2] for line in told} == {"['cpu', '', 'yes']"}
        assert str(os.getpid()) not in {line.partition(" ")[0] for line in told}

    @pytest.mark.parametrize("place", range(4))
    @pytest.mark.parametrize("source", ["reader", "flat_map"])
    def test_lanes_are_spread_wherever_workers_are_asked_for(self, source, place, tmp_path):
        for part in range(4):
            (tmp_path / f"{part}.txt").write_text("".join(f"{part}{n}\n" for n in range(40)))
        steps = [
            lambda ds: ds.random_map(drawn, seed=1, host=True),
            lambda ds: ds.map(lambda x, here: (-x, here), host=True),
            lambda ds: ds.shuffle(8, seed=0).repeat(),
            lambda ds: ds.batch(8, lanes=4).take(20),
        ]
        listing = Dataset.list_files(tmp_path / "*.txt", shuffle=False).flat_map(jd.read_text_lines)
        plain = spread = jd.read_text_lines(tmp_path / "*.txt") if source == "reader" else listing
        for number, step in enumerate(steps):
            plain, spread = step(plain), step(spread)
            spread = spread.on_workers() if number == place else spread
        for (got, here), (wanted, _) in zip(listed(spread), listed(plain), strict=True):
            assert (got, any(here[1])) == (wanted, False)
        with spread.iterator(start=5) as first, plain.iterator(start=5) as second:
            next(first), next(second)
            assert first.get_state() == second.get_state()

    @pytest.mark.parametrize("source", [Dataset.range(3000), Dataset.from_source(range(3000))])
    def test_a_batched_map_gets_a_thousand_rows(self, source):
        sizes = source.map(lambda x: [len(x)] * len(x), host=True, batched=True)
        assert np.median(values(sizes.batch(20).on_workers())) == 1040

    def test_a_pass_sees_functions_and_sources_as_they_are_when_it_begins(self):
        rows, factor = [1, 2, 3], [2]
        ds = Dataset.from_source(rows).map(lambda x: x * factor[0], host=True).on_workers()
        assert values(ds) == [2, 4, 6]
        rows[1], factor[0] = 9, 3
        assert values(ds) == [3, 27, 9]

    def test_a_change_that_is_taken_back_counts_too(self, monkeypatch):
        class Options:
            mode = ""

        by_class = Dataset.range(1).map(lambda _: Options.mode, host=True).on_workers(workers=1)
        by_variable = Dataset.range(1).map(lambda _: os.environ["MODE"], host=True)
        by_variable = by_variable.on_workers(workers=1)
        for Options.mode in "aba":
            assert values(by_class) == [Options.mode]
        for mode in "aba":
            monkeypatch.setenv("MODE", mode)
            assert values(by_variable) == [mode]

    def test_what_a_function_has_loaded_lasts_as_long_as_its_dataset(self, tmp_path):
        def cell(text):
            (tmp_path / "words").write_text(text)
            loaded = []

            def load_once(_):
                loaded[:] = loaded or [(tmp_path / "words").read_text()]
                return loaded[0]

            return Dataset.range(1).map(load_once, host=True).on_workers(workers=1)

        assert values(first := cell("a")) == ["a"]
        assert values(cell("b")) == ["b"]
        assert values(first) == ["a"]

    def test_workers_build_a_cache_above_and_below(self, tmp_path):
        pids = Dataset.range(6).map(lambda _: os.getpid(), host=True)
        for ds in pids.on_workers().cache(tmp_path / "a"), pids.cache(tmp_path / "b").on_workers():
            assert os.getpid() not in values(ds)

    def test_a_cache_sees_a_change_in_a_file_that_only_workers_read(self, tmp_path):
        def cached():
            ds = Dataset.range(200).map(lambda x: (tmp_path / f"{x // 100}").read_text(), host=True)
            return values(ds.on_workers().cache(tmp_path / "cache"))[100]

        (tmp_path / "0").touch()
        for text in "a", "bb":
            (tmp_path / "1").write_text(text)
            assert cached() == text

    def test_workers_build_the_parts_of_a_saved_set(self, tmp_path):
        for part in "abc":
            (tmp_path / f"{part}.txt").write_text(f"{part}\n" * 3)
        ds = jd.read_text_lines(tmp_path / "*.txt")
        ds = ds.map(lambda line: (line, os.getpid() == TRAINER), host=True).on_workers()
        assert list(jd.as_numpy(ds.save(tmp_path / "saved"))) == [(n, False) for n in "aaabbbccc"]

    @pytest.mark.parametrize("source", [Dataset.range(9), numbers(9)], ids=["indexed", "stream"])
    def test_an_error_keeps_its_place_type_and_traceback(self, source):
        def fussy(x):
            if x == 4:
                raise OddError(int(x), why="odd")
            return x

        ds, given = source.map(fussy, host=True).on_workers(), []
        with pytest.raises(OddError, match="row 4: odd") as caught:
            given.extend(map(int, ds.as_numpy_iterator()))
        place, trace = caught.value.__notes__
        assert (given, caught.value.row) == ([0, 1, 2, 3], 4)
        assert place == "Raised by map(fussy, host=True) at position 4."
        assert 'raise OddError(int(x), why="odd")' in trace
        with pytest.warns(UserWarning, match="left out an element"):
            assert values(ds.ignore_errors()) == [0, 1, 2, 3, 5, 6, 7, 8]

    def test_what_cannot_be_pickled_is_named(self):
        lock = threading.Lock()
        with pytest.raises(TypeError, match=r"<lambda> at .* cannot be sent to workers"):
            list(Dataset.range(1).map(lambda x: lock and x, host=True).on_workers())

    def test_a_killed_worker_loses_nothing(self):
        ds = numbers(200).map(lambda x: time.sleep(0.005) or -x, host=True).batch(10)
        given = []
        for batch in ds.on_workers(workers=2).as_numpy_iterator():
            given += batch.tolist()
            for process in workers() if len(given) == 20 else ():
                process.kill()
        assert given == [-n for n in range(200)]

    def test_a_record_that_kills_every_worker_is_named(self):
        def deadly(x):
            return os.kill(os.getpid(), signal.SIGKILL) if x == 3 else x

        ds, given = Dataset.range(4).map(deadly, host=True).batch(2).on_workers(workers=1), []
        with pytest.raises(RuntimeError, match=r"died \(Killed.*\) on position 3 of map\(deadly"):
            given.extend(batch.tolist() for batch in ds)
        assert given == [[0, 1]]

    def test_a_function_that_hangs_ends_with_its_pass(self, monkeypatch, tmp_path):
        monkeypatch.setattr(local, "_ABANDONED_SECONDS", 0.1)

        def hang(x):
            if x:
                (tmp_path / "pid.new").write_text(str(os.getpid()))
                (tmp_path / "pid.new").rename(tmp_path / "pid")
                time.sleep(600)
            return x

        with iter(Dataset.range(2).map(hang, host=True).on_workers()) as batches:
            next(batches)
            wait_for((tmp_path / "pid").exists)
        wait_for(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))

    @pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a process that spins")
    def test_a_script_needs_no_guard_and_its_workers_end_with_it(self, tmp_path):
        (tmp_path / "script.py").write_text(SCRIPT)
        command = [sys.executable, tmp_path / "script.py", tmp_path / "flag"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
            try:
                wait_for(lambda: (tmp_path / "flag").exists() or script.poll() is not None)
                (worker,) = psutil.Process(script.pid).children(recursive=True)
            finally:
                script.kill()
            assert script.stdout.read() == "started\n[10, 11, 12, 13]\n"
        with contextlib.suppress(psutil.NoSuchProcess):
            wait_for(lambda: worker.status() == psutil.STATUS_ZOMBIE)

    @pytest.mark.parametrize(
        "line", ["run", "inspect", "check", "preview", "profile --seconds 0.2"]
    )
    def test_commands_know_of_workers(self, line, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        write_pictures(tmp_path)
        pathlib.Path("run.yaml").write_text(CONFIG)
        result = CliRunner().invoke(main, [*line.split(), "run.yaml"])
        assert result.exit_code == 0, result.output
        assert line != "inspect" or "on workers" in result.stdout


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_explain_marks_what_workers_run():
    ds = numbers(9).filter(bool, host=True).shuffle(4, seed=0).map(int, host=True)
    lines = ds.on_workers().map(abs, host=True).explain().splitlines()[:5]
    assert ["  on workers" in line for line in lines] == [False, True, False, True, False]


def test_a_look_starts_no_process(monkeypatch):
    monkeypatch.setattr(local, "LocalExecutor", None)
    ds = Dataset.range(4).map(lambda x: -x, host=True).on_workers()
    assert (repr(ds), ds[3]) == ("<Dataset: 4 elements of int32[]>", -3)


def test_nothing_to_spread_warns():
    with pytest.warns(UserWarning, match="nothing to spread"):
        Dataset.range(3).on_workers()
