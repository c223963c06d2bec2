"""The proxy's faults and counts are real, since other tests rely on them."""

import functools
import http.client
import http.server
import threading
import time
import urllib.request

import pytest

from benchmarks.stores.proxy import Proxy

CONTENT = bytes(range(256)) * 2000


@pytest.fixture
def proxy(tmp_path):
    (tmp_path / "a").write_bytes(CONTENT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        with Proxy(f"http://127.0.0.1:{server.server_port}") as proxy:
            yield proxy
        server.shutdown()


def outcome(proxy):
    try:
        with urllib.request.urlopen(proxy.url + "/a") as answer:
            assert answer.read() == CONTENT
    except urllib.error.HTTPError as error:
        error.close()
        return "failed"
    except OSError:
        return "failed"
    except http.client.IncompleteRead:
        return "cut"


def test_the_log_holds_the_faults_that_the_client_met(proxy):
    proxy.set(fail=0.3, cut=0.3, seed=1)
    met = [outcome(proxy) for _ in range(30)]
    assert set(met) == {None, "failed", "cut"}
    assert [request.fault for request in proxy.counts(reset=True).log] == met
    proxy.set(delay=0.05)
    start = time.monotonic()
    assert outcome(proxy) is None
    assert time.monotonic() - start >= 0.05
    assert proxy.counts()[:2] == (1, len(CONTENT))


def test_it_goes_away_and_returns(proxy):
    start = time.monotonic()
    proxy.go_away(0.3)
    while outcome(proxy):
        assert time.monotonic() - start < 60
        time.sleep(0.01)
    assert time.monotonic() - start >= 0.3


@pytest.mark.slow
def test_signed_requests_pass(s3):
    client = type(s3.fs)(**s3.options)
    client.pipe(s3.url + "/a", CONTENT)
    s3.put({"b": b"b"})
    assert len(client.ls(s3.url)) == 2
    s3.proxy.counts(reset=True)
    assert client.cat_file(s3.url + "/a", start=10, end=1010) == CONTENT[10:1010]
    assert s3.proxy.counts()[:2] == (1, 1000)
    with pytest.raises(PermissionError):
        type(s3.fs)(**s3.options | {"secret": "wrong"}).cat_file(s3.url + "/a", start=0, end=1)
