"""What no look at the code can show: files, settings and failures. And no needless build."""

import collections
import concurrent.futures
import functools
import glob
import importlib
import itertools
import json
import os
import pathlib
import queue
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import zlib

import jax
import numpy as np
import pyarrow as pa
import pytest

import jaxdata as jd
from jaxdata import Dataset as D
from jaxdata._cache.fingerprint import Fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:ignore_errors left out", "ignore:cache runs")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SETTING", "1")


def write(name, text):
    path = pathlib.Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(str(text))


def read(name):
    return int(pathlib.Path(name).read_text())


def setting():
    return int(os.environ["SETTING"])


def served(ds):
    return [np.asarray(x).tolist() for x in jd.as_numpy(ds.cache("cache"))]


def builds():
    manifests = sorted(pathlib.Path("cache").glob("*/manifest.json"))
    return [json.loads(path.read_text())["build"] for path in manifests]


def is_reused(make, between=lambda: None):
    list(jd.as_numpy(make().cache("cache")))
    before = builds()
    between()
    list(jd.as_numpy(make().cache("cache")))
    return builds() == before


def last_by(load):
    """Only the last element depends on `load`, so making the first ones again shows nothing."""
    return D.range(30).map(lambda i: load("data/x.txt") if i == 29 else 0, host=True)


def on_a_thread(name):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(read, name).result()


def generated():
    yield from [0] * 29
    yield read("data/x.txt")


def in_c(name):
    with pa.OSFile(name) as file:
        return int(file.read())


def last_by_path(path):
    return D.range(30).map(lambda i: in_c(str(path)) if i == 29 else 0, host=True)


def by_table():
    return jd.read_csv("table.csv").map(lambda row: in_c(row["file"]), host=True)


ROUTES = {
    "pathlib": lambda: last_by(read),
    "numpy": lambda: last_by(lambda name: int(np.loadtxt(name))),
    "thread": lambda: last_by(on_a_thread),
    "inner": lambda: last_by(lambda name: int(next(iter(jd.read_text_lines(name))))),
    "generator": lambda: D.from_generator(generated),
    "flat_map": lambda: (
        D.range(2)
        .flat_map(lambda i: jd.read_text_lines(f"data/{'zx'[i]}.txt").repeat(20))
        .map(int, host=True)
    ),
    "table": by_table,
    "literal in C": lambda: last_by(in_c),
    "closure in C": lambda: last_by_path(pathlib.Path("data/x.txt")),
    "args in C": lambda: D.from_generator(lambda n: [0] * 29 + [in_c(n)], args=["data/x.txt"]),
    "windows": lambda: D.from_windows(["data/z.txt"] * 29 + ["data/x.txt"], 2).map(
        lambda names: read(names[1]), host=True
    ),
    "memory": lambda: last_by(read).cache(),
    "disk": lambda: last_by(read).cache("other").map(abs, host=True),
    "stream": lambda: D.from_generator(generated).cache("other"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_file_that_was_read_is_watched(route):
    write("data/z.txt", 0)
    write("table.csv", "file,label\n" + "data/z.txt,0\n" * 29 + "data/x.txt,0\n")
    write("data/x.txt", 1)
    assert is_reused(ROUTES[route])
    write("data/x.txt", 22)
    assert served(ROUTES[route]())[-1] == 22


@pytest.mark.parametrize("first_call", ["element_spec", "a check"])
def test_a_file_that_is_read_at_the_first_call_only_is_watched(first_call, monkeypatch):
    def make():
        table = functools.cache(lambda: read("data/x.txt"))
        ds = D.range(30).map(lambda i: setting() + table() * (i == 29), host=True)
        return ds.cache("cache")

    write("data/x.txt", 1)
    ds = make()
    if first_call == "element_spec":
        assert ds.element_spec.shape == ()
    else:
        make()[0]
        monkeypatch.setenv("SETTING", "2")
    ds[0]
    write("data/x.txt", 22)
    assert make()[29] == setting() + 22


def test_a_file_that_was_missing_is_watched():
    def load(name):
        try:
            return read(name)
        except FileNotFoundError:
            return -1

    assert is_reused(lambda: last_by(load))
    write("data/x.txt", 5)
    assert served(last_by(load))[-1] == 5


def test_a_database_file_is_watched():
    def run(sql):
        database = sqlite3.connect("data.db", isolation_level=None)
        rows = database.execute(sql).fetchall()
        database.close()
        return rows

    run("create table t as select 1 as x")
    assert is_reused(lambda: last_by(lambda _: run("select sum(x) from t")[0][0]))
    run("insert into t values (zeroblob(9000)), (4)")
    assert served(last_by(lambda _: run("select sum(x) from t")[0][0]))[-1] == 5


def test_a_folder_that_was_listed_is_watched_for_files_of_its_kind():
    def make():
        return D.from_generator(lambda: map(read, sorted(glob.glob("*.txt"))))

    for number in range(10, 30):
        write(f"{number}.txt", number)
    assert is_reused(make, lambda: (write("run.log", ""), write("checkpoints/1", "")))
    write("30.txt", 30)
    assert served(make()) == list(range(10, 31))


@pytest.mark.parametrize(
    ("old", "new"), [("{}.txt", "30.TXT"), ("part.{}", "part.30"), ("2024.{}/x", "2024.30/x")]
)
def test_a_suffix_counts_without_its_digits_and_case(old, new):
    def make():
        files = pathlib.Path("data").rglob
        return D.from_generator(lambda: map(read, sorted(filter(os.path.isfile, files("*")))))

    for number in range(10, 30):
        write(f"data/{old.format(number)}", number)
    assert is_reused(make)
    write(f"data/{new}", 30)
    assert served(make()) == list(range(10, 31))


def test_a_module_that_is_imported_late_is_watched_wherever_the_project_lies(monkeypatch):
    def load(_):
        return importlib.import_module("late_helper").VALUE

    def move():
        del sys.modules["late_helper"]
        shutil.move("project", "moved")
        monkeypatch.syspath_prepend("moved")

    write("project/late_helper.py", "VALUE = 1")
    monkeypatch.syspath_prepend("project")
    assert is_reused(lambda: last_by(load), move)
    write("moved/late_helper.py", "VALUE = 22")
    assert served(last_by(load))[-1] == 22
    del sys.modules["late_helper"]


def test_a_module_from_a_folder_that_the_function_adds_needs_no_build(monkeypatch):
    def load(_):
        sys.path.insert(0, "plugins")
        return importlib.import_module("plugin").VALUE

    monkeypatch.setattr(sys, "path", list(sys.path))
    write("plugins/plugin.py", "VALUE = 1")
    assert is_reused(lambda: last_by(load), lambda: sys.path.remove("plugins"))
    del sys.modules["plugin"]


def test_a_file_saved_again_unchanged_needs_no_build():
    write("data/x.txt", 1)
    assert is_reused(lambda: last_by(read), lambda: os.utime("data/x.txt", (5, 5)))


def test_scratch_files_and_what_other_threads_read_need_no_build():
    asked, done = threading.Event(), threading.Event()

    def elsewhere():
        asked.wait()
        read("elsewhere.txt")
        done.set()

    def load(_):
        asked.set()
        done.wait()
        write("scratch.txt", 3)
        return read("scratch.txt")

    write("elsewhere.txt", 1)
    threading.Thread(target=elsewhere).start()
    assert is_reused(
        lambda: last_by(load), lambda: (write("elsewhere.txt", 22), write("scratch.txt", 44))
    )


@pytest.mark.slow
def test_a_temporary_folder_that_another_program_fills_needs_no_build():
    def frames(_):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["cp", "data/x.txt", folder], check=True)
            return sum(map(read, glob.glob(f"{folder}/*.txt")))

    write("data/x.txt", 1)
    assert is_reused(lambda: last_by(frames))


@pytest.mark.slow
def test_a_cache_in_memory_sets_no_hook_yet_a_later_one_on_disk_knows_its_files():
    program = """if True:
        import pathlib, sys, jaxdata as jd
        hooks, add = [], sys.addaudithook
        sys.addaudithook = lambda hook: (hooks.append(hook), add(hook))
        def load(i):
            return int(pathlib.Path("x.txt").read_text()) if i == 29 else 0
        def last():
            held = jd.Dataset.range(30).map(load, host=True).cache()
            held[0]
            print(len(hooks), held.cache("cache")[29])
        for text in ("1", "22"):
            pathlib.Path("x.txt").write_text(text)
            last()"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.splitlines() == ["0 1", "1 22"]


def test_caches_that_are_built_side_by_side_each_know_their_files():
    def make():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return list(pool.map(lambda name: part(name).cache(name)[29], "ab"))

    def part(name):
        return D.range(30).map(lambda i: i // 29 and load(name), host=True, num_parallel_calls=2)

    def load(name):
        write(f"{name}.started", "")
        while not (os.path.exists("a.started") and os.path.exists("b.started")):
            time.sleep(0.01)
        return read(f"{name}.txt")

    for a, b in [(1, 2), (33, 2), (33, 44)]:
        write("a.txt", a), write("b.txt", b)
        assert make() == [a, b]


def test_a_build_that_fails_leaves_the_old_cache():
    write("data/x.txt", 1)
    served(last_by(read))
    before = builds()
    os.rename("data", "away")
    with pytest.raises(FileNotFoundError):
        served(last_by(read))
    os.rename("away", "data")
    assert served(last_by(read))[-1] == 1
    assert builds() == before


PIXELS = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)


@pytest.mark.parametrize(
    ("make", "same"),
    [
        (lambda n: n, False),
        (lambda n: str(n), False),
        (lambda n: np.zeros(n), False),
        (lambda n: {f"x{n}": 0}, False),
        (lambda n: np.zeros(2, [np.uint8, np.float32][n - 1]), False),
        (lambda n: np.float32([0.5]) / (254 + n), False),
        (lambda n: 1.7e9 + n, False),
        (lambda n: np.full((8, 8), n, np.uint8), False),
        (lambda n: PIXELS + 9 * n, False),
        (lambda n: (n, np.random.default_rng().random()), False),
        (lambda n: np.float32([0.3, np.nan, 0]) * np.float32(1 + 1e-6 * n), True),
        (lambda n: PIXELS + (n == PIXELS % 3), True),
    ],
)
def test_first_elements_are_compared_within_a_tolerance(make, same, monkeypatch):
    def ds():
        return D.range(20).map(lambda _: make(setting()), host=True)

    assert is_reused(ds, lambda: monkeypatch.setenv("SETTING", "2")) == same


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    "make",
    [
        lambda: D.range(20).map(lambda x: x + setting()),
        lambda: D.from_generator(lambda: range(2 + setting())),
        lambda: D.range(20).shuffle().map(lambda x: x * 0 + setting(), host=True),
        lambda: D.range(99).filter(lambda x: x % 3 == setting(), host=True).batch(4),
        lambda: D.range(20).map(lambda x: x + setting(), host=True).cache().map(abs, host=True),
    ],
)
def test_a_setting_is_noticed_in_any_recipe(make, monkeypatch):
    assert is_reused(make)
    monkeypatch.setenv("SETTING", "2")
    assert served(make()) == [np.asarray(x).tolist() for x in jd.as_numpy(make())]


def ragged():
    return D.from_tensor_slices({"x": [[1, 2]] * 29 + [[1]], "y": ["a"] * 29 + ["b"]})


def joined(last):
    tail = D.from_tensor_slices([last]).shuffle()
    return D.range(30).flat_map(lambda i: tail if i == 29 else D.range(1))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: ragged()["x"].padded_batch(2, padding_values=n),
        lambda n: ragged()["x"].pad_to(2, value=n),
        lambda n: ragged().map(lambda row: row, host=True).encode({"y": ["a", *"c" * n, "b"]}),
        joined,
    ],
)
def test_an_argument_that_only_the_last_element_shows_is_noticed(make):
    assert is_reused(lambda: make(0))
    before = builds()
    list(jd.as_numpy(make(1).cache("cache")))
    assert len(builds()) == 1
    assert builds() != before


def defaulting(n):
    class Table(dict):
        def __missing__(self, key):
            return n

    return Table()


@pytest.mark.parametrize(
    "make",
    [
        defaulting,
        lambda n: collections.defaultdict(lambda: n),
        lambda n: np.ma.masked_array([[0, 1]], [[False, n == 0]]),
    ],
)
def test_what_a_container_holds_besides_its_items_is_noticed(make):
    def last_of(table):
        return D.range(30).map(lambda i: int(np.sum(table[0])) if i == 29 else 0, host=True)

    assert is_reused(lambda: last_of(make(0)))
    assert served(last_of(make(1)))[-1] == 1


def test_threads_and_prefetching_need_no_build():
    recipes = iter(
        [
            D.range(20).map(abs, host=True),
            D.range(20).prefetch(3).map(abs, host=True, num_parallel_calls=2),
        ]
    )
    assert is_reused(recipes.__next__)


def test_a_function_may_refer_to_its_own_dataset():
    def make():
        ds = D.from_generator(range, args=[5]).map(lambda x: x + (ds is None), host=True)
        ds = ds.cache("cache")
        return list(jd.as_numpy(ds))

    assert make() == list(range(5))
    before = builds()
    assert make() == list(range(5))
    assert builds() == before


def as_version_1(**digests):
    """Writes a cache of single numbers again, as that version would have."""
    (path,) = pathlib.Path("cache").glob("*/manifest.json")
    new, fields = json.loads(path.read_text()), []
    whole = next(iter(jd.as_numpy(D.load(path.parent).batch(new["length"]))))
    for number, column in enumerate(jax.tree.leaves(whole)):
        column.tofile(path.parent / f"{number}.values")
        fields.append(
            {"dtype": column.dtype.name, "shape": [], "bytes": {".values": column.nbytes}}
        )
    old = {"version": 1, "fields": fields} | {n: new[n] for n in ("build", "length", "structure")}
    old["fingerprint"] = json.loads((path.parent / new["records"][0]).read_text())["fingerprint"]
    old["fingerprint"]["before"] |= digests
    shutil.rmtree(path.parent / "parts")
    check = zlib.crc32(json.dumps(old, sort_keys=True).encode())
    path.write_text(json.dumps(old | {"check": check}))
    return [old["build"]]


@pytest.mark.parametrize("change", ["setting", "array", "value", "code", "order", "version"])
def test_a_cache_of_version_1_is_served_until_something_changes(change, monkeypatch):
    def build(change=None):
        array, last = np.arange(40), 2 if change == "value" else 1
        array[20] += change == "array"
        ds, last = D.from_tensor_slices(array), {"in a list": [last]}
        functions = [
            lambda x: (x + setting() + last["in a list"][0] * (x == 30), np.random.random()),
            lambda x: (x + setting() + last["in a list"][0] * (x == 31), np.random.random()),
        ]
        ds = ds.repeat(2 if change == "order" else 1).map(functions[change == "code"], host=True)
        ds.cache("cache", version=int(change == "version"))[0]

    build()
    old = as_version_1()
    build()
    assert builds() == old
    monkeypatch.setenv("SETTING", "2" if change == "setting" else "1")
    build(change)
    assert len(builds()) == 1
    assert not list(pathlib.Path("cache").glob("*/*.values"))
    assert builds() != old


def test_a_cache_of_version_1_is_served_after_a_compiled_lambda():
    served(D.range(7).map(lambda x: x * 2))
    old = as_version_1(**{"step 2, <lambda>.defaults": "f69da9514e1ef8f553673c81"})
    assert served(D.range(7).map(lambda x: x * 2)) == list(range(0, 14, 2))
    assert builds() == old


def test_files_that_are_older_than_a_cache_of_version_1_are_as_they_were():
    def make():
        return jd.read_text_lines("lines.txt").map(int, host=True)

    write("lines.txt", "1\n" * 30)
    served(make())
    order = Fingerprint.of(make()._stage, {}).parts["the order"]
    old = as_version_1(**{"step 1, the source": "as another release had it", "the order": order})
    assert served(make())[-1] == 1
    assert builds() == old
    write("lines.txt", "1\n" * 29 + "2\n")
    os.utime(next(pathlib.Path("cache").glob("*/manifest.json")), (time.time() - 1,) * 2)
    assert served(make())[-1] == 2


def numbering():
    known = collections.defaultdict(itertools.count().__next__)
    return lambda x: known[int(x) * 7 % 100]


def counting():
    counter = itertools.count()
    return lambda _: next(counter)


def seldom():
    return lambda x: -1 if np.random.default_rng().random() < 0.03 else x


@pytest.mark.parametrize("make", [numbering, counting, seldom])
@pytest.mark.parametrize("shared", [True, False])
def test_a_function_with_a_state_needs_no_build(make, shared, caplog):
    fn = make()
    runs = [served(D.range(100).map(fn if shared else make(), host=True)) for _ in range(3)]
    assert runs[0] == runs[1] == runs[2]
    assert not caplog.text


def test_our_own_checks_do_not_make_a_function_look_changed(caplog):
    served(D.range(100).map(numbering(), host=True))
    fn = numbering()
    for _ in range(3):
        assert served(D.range(100).map(fn, host=True))[:8] == list(range(8))
    assert not caplog.text


def test_a_generator_that_can_be_read_only_once_is_cached():
    items = iter(range(20))
    assert served(D.from_generator(lambda: items)) == list(range(20))


def test_a_generator_that_blocks_when_it_is_run_again_is_cached(monkeypatch):
    monkeypatch.setattr("jaxdata._cache.spot_checks._LONGEST_SECONDS", 0.1)
    inbox = queue.SimpleQueue()
    for item in (*range(20), None):
        inbox.put(item)
    assert served(D.from_generator(lambda: iter(inbox.get, None))) == list(range(20))
    inbox.put(None)


@pytest.mark.parametrize(
    "source", [lambda: D.range(5000), lambda: D.from_generator(range, args=[5000])]
)
def test_a_start_makes_only_the_first_elements_in_order(source):
    def make():
        return source().map(lambda x: calls.append(int(x)) or x, host=True).cache("cache")

    calls = []
    make()[0]
    calls.clear()
    assert make()[4999] == 4999
    assert calls == list(range(8))


def test_a_cache_is_served_where_the_network_is_down(monkeypatch):
    def fetch(x):
        if setting() == 2:
            raise ConnectionError("down")
        return x

    assert is_reused(
        lambda: D.range(20).map(fetch, host=True), lambda: monkeypatch.setenv("SETTING", "2")
    )


def flaky(x):
    if x % 10 == 9 and (x, setting()) != (39, 2):
        raise ValueError("not now")
    return x


def block(i):
    return D.range(10 * i, 10 * i + 10)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    "make",
    [
        lambda: D.range(50).map(flaky, host=True).prefetch(2),
        lambda: D.from_generator(lambda: range(50)).map(flaky, host=True),
        lambda: D.range(50).map(flaky, host=True).filter(lambda x: x > 0, host=True),
        lambda: D.range(50).filter(lambda x: x > 0, host=True).map(flaky, host=True),
        lambda: D.range(5).interleave(lambda i: block(i).map(flaky, host=True), 2),
        lambda: D.range(5).interleave(block, 2).map(flaky, host=True),
        lambda: D.range(50).flat_map(lambda x: D.from_tensors(flaky(x))),
        lambda: D.zip(D.range(50).map(flaky, host=True), D.from_generator(itertools.count)),
    ],
)
def test_an_element_that_was_left_out_is_tried_at_each_start(make, monkeypatch):
    assert is_reused(lambda: make().ignore_errors())
    monkeypatch.setenv("SETTING", "2")
    found = served(make().ignore_errors())
    assert 39 in np.ravel(found)
    assert found == [np.asarray(x).tolist() for x in jd.as_numpy(make().ignore_errors())]


def test_a_warning_does_not_tie_the_cache_to_the_script(monkeypatch):
    write("noisy.py", "import warnings\ndef warn():\n    warnings.warn('mind')\n")
    scope = {}
    exec(compile(pathlib.Path("noisy.py").read_text(), "noisy.py", "exec"), scope)

    def load(_):
        scope["warn"]()
        return len(warnings.formatwarning("mind", UserWarning, "noisy.py", 3)) * 0

    with warnings.catch_warnings(action="ignore"):
        assert is_reused(lambda: last_by(load), lambda: write("noisy.py", "# edited"))


@pytest.mark.parametrize("installed", [True, False])
def test_a_library_on_pythonpath_with_a_session_needs_no_build(installed, monkeypatch):
    def load():
        sys.modules.pop("on_the_path", None)
        return importlib.import_module("on_the_path").encode

    session = "os.urandom(8)" if installed else "uuid.uuid4().hex"
    code = f"import os, uuid\nID = {session}\ndef encode(x):\n    return x + 0 * len(ID)"
    write("libs/on_the_path/__init__.py", code)
    if installed:
        write("libs/on_the_path-1.0.dist-info/RECORD", "on_the_path/__init__.py,,\n")
    monkeypatch.syspath_prepend(pathlib.Path("libs").absolute())
    assert is_reused(lambda: D.range(20).map(load(), host=True))
    del sys.modules["on_the_path"]


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("home", ["a checkout", "installed from a checkout", "from an index"])
@pytest.mark.parametrize("route", ["itself", "function", "module", "object", "import"])
def test_an_edited_helper_is_noticed_wherever_its_package_lives(home, route, monkeypatch):
    def late(i):
        from their_package.steps import step

        return step(i)

    def make():
        for name in [name for name in sys.modules if name.startswith("their_package")]:
            del sys.modules[name]
        steps = importlib.import_module("their_package.steps")
        step, scaler = steps.step, steps.Scaler()
        routes = {"itself": step, "object": scaler, "import": late}
        routes |= {"function": lambda i: step(i), "module": lambda i: steps.step(i)}
        return D.range(30).map(routes[route], host=True)

    steps = """if True:
        from their_package.helpers import last
        def step(i):
            return last() if i == 29 else 0
        class Scaler:
            def __call__(self, i):
                return step(i)"""
    write("libs/their_package/__init__.py", "")
    write("libs/their_package/steps.py", steps)
    write("libs/their_package/helpers.py", "def last(): return 1")
    write("libs/unrelated.py", "")
    if home != "a checkout":
        write("libs/theirs-1.dist-info/RECORD", "their_package/__init__.py,,\nunrelated.py,,\n")
        write("libs/theirs-1.dist-info/INSTALLER", "pip")
    if home == "installed from a checkout":
        write("libs/theirs-1.dist-info/direct_url.json", json.dumps({"url": "file:///theirs"}))
    monkeypatch.syspath_prepend(pathlib.Path("libs").absolute())
    assert is_reused(make, lambda: write("libs/unrelated.py", "# upgraded"))
    write("libs/their_package/helpers.py", "def last(): return 22")
    assert served(make())[-1] == 22


def test_an_edit_beside_a_function_that_a_library_wraps_needs_no_build(monkeypatch):
    def make():
        sys.modules.pop("wrapped", None)
        step = importlib.import_module("wrapped").step
        return D.range(30).map(lambda i: next(step().gen) * (i == 29), host=True)

    code = "import contextlib\n@contextlib.contextmanager\ndef step(): yield {}\n"
    write("wrapped.py", code.format(1))
    monkeypatch.syspath_prepend(".")
    assert is_reused(make, lambda: write("wrapped.py", code.format(1) + "UNRELATED = 1"))
    write("wrapped.py", code.format(22))
    assert served(make())[-1] == 22
    del sys.modules["wrapped"]


@pytest.mark.parametrize("listed", [True, False])
def test_a_start_looks_at_each_file_once(listed, monkeypatch):
    def make():
        ds = D.from_tensor_slices(names) if listed else D.range(300).map(name_of, host=True)
        return ds.map(read, host=True).cache("cache")

    def name_of(i):
        return f"data/{i}.txt"

    names, looks, stat = list(map(name_of, range(300))), [], os.stat
    for name in names:
        write(name, 1)
    make()[0]
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda name, **more: looks.append(name) or stat(name, **more))
        make()[0]
    assert looks.count(names[280]) == 1
    write(names[280], 22)
    assert make()[280] == 22


def test_whole_numbers_with_gaps_keep_their_mark():
    write("table.csv", f"id,x\n{2**40 + 1},1\n,2\n")
    for ds in (jd.read_csv("table.csv").cache("cache"), jd.read_csv("table.csv").cache("cache")):
        with pytest.raises((ValueError, OverflowError), match="id"):
            next(iter(ds.batch(2)))
