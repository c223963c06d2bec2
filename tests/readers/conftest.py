import functools
import http.server
import threading

import mock_store
import pytest

from jaxdata._storage import files, remote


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
def store(monkeypatch):
    """A server that can fail, which is asked again without a pause."""
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    monkeypatch.setattr(files, "DATE_SECONDS", 0)
    with mock_store.running() as running:
        yield running
