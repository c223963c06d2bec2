"""A web server on loopback that fails as it is told to. It also answers as S3 does."""

import contextlib
import hashlib
import http.server
import re
import threading
import time
import urllib.parse


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        store, url = self.server, urllib.parse.urlsplit(self.path)
        store.requests += 1
        fault, data = store.fault(store.requests, self), store.files.get(url.path[1:])
        if isinstance(fault, int):
            return self._answer(fault, b"")
        if data is None and "list-type" in url.query:
            return self._answer(200, b"<ListBucketResult></ListBucketResult>")
        if data is None:
            folder = url.path.strip("/") + "/"
            below = [name.removeprefix(folder) for name in store.files if name.startswith(folder)]
            links = {f'<a href="{re.match("[^/]*/?", name)[0]}">' for name in below}
            return self._answer(200 if links else 404, "".join(links).encode())
        tag = f'"{store.requests if store.dynamic else hashlib.sha256(data).hexdigest()}"'
        if self.headers.get("If-Match", tag) != tag:
            return self._answer(412, b"<Error><Code>PreconditionFailed</Code></Error>")
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data = data[int(part[1]) : int(part[2]) + 1]
        self._answer(206 if part else 200, data, fault, tag)

    do_HEAD = do_GET

    def _answer(self, status, body, fault=None, tag=None):
        self.send_response(status)
        if not (fault == "unsized cut" and self.command == "GET"):
            self.send_header("Content-Length", str(len(body)))
        if tag:
            self.send_header("ETag", tag)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2] if fault else body)
            time.sleep(0.5 * (fault == "stall"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running():
    """Set `files`, and a `fault(number, request)`: a status, "cut", "unsized cut" or "stall"."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as store:
        store.files, store.requests, store.fault = {}, 0, lambda *_: None
        store.dynamic = False  # Whether each answer has a tag of its own.
        store.url = f"http://127.0.0.1:{store.server_port}/"
        thread = threading.Thread(target=store.serve_forever, args=[0.01])
        thread.start()
        try:
            yield store
        finally:
            store.shutdown()
            thread.join()
