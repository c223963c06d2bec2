import functools
import http.server
import importlib.util
import threading

import mock_clouds
import mock_store
import pytest

from jaxdata._storage import ranges, remote


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No test touches the user's folders."""
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))


@pytest.fixture
def server(tmp_path):
    """Python's plain web server on loopback, with `.folder`, `.url` and the paths `.asked` for."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            running.asked.append(self.path)

    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        running.folder, running.asked = folder, []
        running.url = f"http://127.0.0.1:{running.server_port}/"
        thread = threading.Thread(target=running.serve_forever, args=[0.01])
        thread.start()
        yield running
        running.shutdown()
        thread.join()


@pytest.fixture
def forgetful(monkeypatch):
    """Nothing that is fetched is kept, and a store that fails is soon given up."""
    monkeypatch.setenv("JAXDATA_CACHE_BYTES", "0")
    monkeypatch.setattr(ranges, "_HEADS", 0)
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(remote, "DATE_SECONDS", 0)


@pytest.fixture
def store(forgetful):
    """A server that can fail."""
    pytest.importorskip("aiohttp")
    with mock_store.running() as running:
        yield running


@pytest.fixture
def cloud(monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(remote, "PAUSES", (0.001,) * 5)
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 5)
    monkeypatch.setattr(remote, "DATE_SECONDS", 0)
    with mock_clouds.running() as running:
        if importlib.util.find_spec("huggingface_hub"):
            template = running.url + "/{repo_id}/resolve/{revision}/{filename}"
            for name, value in {
                "ENDPOINT": running.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": template,
                "HF_HUB_DISABLE_TELEMETRY": True,
            }.items():
                monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield running
