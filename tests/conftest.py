import collections
import hashlib
import os
import pathlib
import signal
import socket

import jax
import pytest

ROOT = pathlib.Path(__file__).parents[1]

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


def pytest_configure(config):
    # A run in the background ignores Ctrl-C, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The other tests count on eight devices, which a GPU would displace as the default.
    if config.option.markexpr != "gpu":
        jax.config.update("jax_platforms", "cpu")


def pytest_collection_modifyitems(config, items):
    """Leaves out slow tests, unless `--slow`, `-m` or the name of their file asks for them."""
    if config.getoption("slow") or config.option.markexpr:
        return
    named = {(config.invocation_params.dir / arg.split("::")[0]).resolve() for arg in config.args}
    cases = collections.defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("slow")) and item.path.resolve() not in named:
            cases[item.nodeid.split("[")[0], mark.kwargs.get("keep", 0)].append(item)
    left_out = set()
    for (_, keep), of_one_test in cases.items():
        # A hash of the name gives each test a sample of its own, and the same one in every run.
        of_one_test.sort(key=lambda item: hashlib.sha256(item.nodeid.encode()).digest())
        left_out.update(of_one_test[keep:])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost", None), f"a test tried to reach {host}"
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session")
def shared():
    """Real datasets that are too large to commit."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real datasets in ../shared/data")
    return folder
