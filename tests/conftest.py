import atexit
import collections
import hashlib
import importlib
import os
import pathlib
import shutil
import signal
import socket
import tempfile
import threading
import types
import uuid

import hypothesis
import jax
import pytest

from benchmarks.stores import proxy, server
from jaxdata._device import compiling
from jaxdata._storage import ranges

ROOT = pathlib.Path(__file__).parents[1]

# Not even a doctest or a fixture of wide scope touches the user's cache folder.
_CACHES = tempfile.TemporaryDirectory(prefix="jaxdata-", ignore_cleanup_errors=True)
atexit.register(_CACHES.cleanup)
os.environ["JAXDATA_CACHE_DIR"] = _CACHES.name
os.environ.pop("JAXDATA_CACHE_BYTES", None)

jax.config.update("jax_num_cpu_devices", 8)

# Most of the tests' time goes to compiling. The environment takes this to the programs they start.
for name, value in {
    "jax_compilation_cache_dir": os.environ.get("JAXDATA_TEST_CACHE", str(ROOT / ".cache/jax")),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests too")
    parser.addoption("--stores", action="store_true", help="run only the tests of stores, all")


def pytest_configure(config):
    # A run in the background ignores Ctrl-C, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The other tests count on eight devices, which a GPU would displace as the default.
    if config.option.markexpr != "gpu":
        jax.config.update("jax_platforms", "cpu")
    # By default the first process takes most of a card, which leaves none for `-n`'s others.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_make_parametrize_id(val, argname):
    """A file's bytes may differ between processes, and pytest-xdist's must agree on each name."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(config, items):
    """Makes the run a quick one, unless `--slow`, `-m` or the name of a file asks for all."""
    if config.getoption("stores"):
        chosen = {item for item in items if {"s3fs", "gcsfs"} & set(item.fixturenames)}
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]
        return
    if config.option.markexpr != "gpu":
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
    if config.getoption("slow") or config.option.markexpr:
        return
    named = {(config.invocation_params.dir / arg.split("::")[0]).resolve() for arg in config.args}
    tests = collections.defaultdict(list)
    for item in items:
        if isinstance(item, pytest.DoctestItem):  # Most of them compile an op.
            item.add_marker(pytest.mark.slow(keep=12))
        if item.path.resolve() not in named:
            tests[getattr(item, "function", None)].append(item)
    left_out = set()
    for function, cases in tests.items():
        _try_fewer_examples(function)
        slow = [case for case in cases if case.get_closest_marker("slow")]
        # A hash of the name gives each test a sample of its own, and the same one in every run.
        slow.sort(key=lambda case: hashlib.sha256(case.nodeid.encode()).digest())
        if slow:
            left_out.update(slow[slow[0].get_closest_marker("slow").kwargs.get("keep", 0) :])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _try_fewer_examples(function):
    # A profile would not do: it yields to the `max_examples` that a test sets for itself.
    if own := getattr(function, "_hypothesis_internal_use_settings", None):
        fewer = hypothesis.settings(own, max_examples=max(own.max_examples // 10, 5))
        function._hypothesis_internal_use_settings = fewer


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost", None), f"a test tried to reach {host}"
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch):
    """Each test has an empty folder for indexes and fetched bytes. It is made when needed."""
    folder = pathlib.Path(_CACHES.name, uuid.uuid4().hex)
    monkeypatch.setenv("JAXDATA_CACHE_DIR", str(folder))
    monkeypatch.setattr(ranges, "_heads", collections.OrderedDict())
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    """Equal programs share an executable, so a count of compiles would depend on earlier tests."""
    compiling.recent.cache_clear()


@pytest.fixture(scope="session")
def shared():
    """Real datasets that are too large to commit."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real datasets in ../shared/data")
    return folder


def _client(name, config):
    return (importlib.import_module if config.getoption("stores") else pytest.importorskip)(name)


@pytest.fixture(scope="session")
def s3fs(pytestconfig):
    """The module. `--stores` runs the tests that use it, and they then fail without it."""
    return _client("s3fs", pytestconfig)


@pytest.fixture(scope="session")
def gcsfs(pytestconfig):
    """The module, on the same terms as `s3fs`."""
    return _client("gcsfs", pytestconfig)


@pytest.fixture(scope="session")
def s3_server(s3fs, pytestconfig):
    """SeaweedFS on loopback."""
    if not server.find_weed() and not pytestconfig.getoption("stores"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH or in $JAXDATA_WEED")
    with server.Server() as started:
        yield started


@pytest.fixture
def s3(s3_server):
    """An empty folder at `url`, which `options` reach through `proxy`. `put` and `fs` do not."""
    folder = f"bucket/{uuid.uuid4().hex}"
    with proxy.Proxy(s3_server.url) as before:
        yield types.SimpleNamespace(
            url=f"s3://{folder}",
            options=server.storage_options(before.url),
            proxy=before,
            put=lambda files: s3_server.put({f"{folder}/{k}": v for k, v in files.items()}),
            fs=s3_server.fs,
        )


@pytest.fixture
def is_own_thread():
    """An iterator that an earlier test dropped may still be compiling its next program."""
    earlier = set(threading.enumerate()) - {threading.current_thread()}
    return lambda: threading.current_thread() not in earlier


@pytest.fixture
def programs(monkeypatch, is_own_thread):
    """The HLO of each program that the loader compiles from now on."""
    texts, compile_ = [], jax.stages.Lowered.compile

    def noted(*arguments):
        compiled = compile_(*arguments)
        if is_own_thread():
            texts.append(compiled.as_text())
        return compiled

    monkeypatch.setattr(jax.stages.Lowered, "compile", noted)
    return texts


@pytest.fixture
def scanned_loops(monkeypatch):
    """The carry that each compiled call of `scan` was given, and its number of steps."""
    from jaxdata._device.loops import _Caller

    calls, call = [], _Caller.__call__

    def noted(self, carry, loop):
        calls.append((carry, loop.size))
        return call(self, carry, loop)

    monkeypatch.setattr(_Caller, "__call__", noted)
    return calls
