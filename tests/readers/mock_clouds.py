"""A server on loopback that answers as GCS, the Hugging Face Hub and a web server do."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import types
import urllib.parse

TOKEN = "made-up-token"


def _tag(data, salt=b""):
    return hashlib.sha256(salt + data).hexdigest()


def _generation(data):
    return str(int(_tag(data)[:12], 16))


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        cloud, url = self.server, urllib.parse.urlsplit(self.path)
        path, self.query = urllib.parse.unquote(url.path), dict(urllib.parse.parse_qsl(url.query))
        self.form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.noted = types.SimpleNamespace(
            method=self.command, path=path, headers=self.headers, sent=0, query=self.query
        )
        cloud.log.append(self.noted)
        self.fault = cloud.fault(self.noted)
        if isinstance(self.fault, int):
            return self._send(self.fault)
        if isinstance(self.fault, tuple):
            return self._send(*self.fault)
        routes = {
            r"/storage/v1/b/bucket/o/?": self._gcs_list,
            r"/storage/v1/b/bucket/o/(.+)": lambda name: self._json(self._gcs_object(name)),
            r"/download/storage/v1/b/bucket/o/(.+)": self._gcs_download,
            r"/api/datasets/some/set(?:/revision/main)?": lambda: self._json({"id": "some/set"}),
            r"/api/datasets/some/set/tree/main/?(.*)": self._hub_tree,
            r"/api/datasets/some/set/paths-info/main": self._hub_paths,
            r"/datasets/some/set/resolve/main/(.+)": self._hub_resolve,
            r"/blobs/(\w+)": lambda tag: self._file(cloud.blobs[tag], {"ETag": '"its own"'}),
            r"/web/(.*)": self._web,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, path):
                with contextlib.suppress(KeyError):
                    return route(*match.groups())
        self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def _below(self, folder):
        """Names of files, and of folders with a slash at the end."""
        rests = (n.removeprefix(folder) for n in self.server.files if n.startswith(folder))
        return sorted({folder + re.match("[^/]*/?", rest)[0] for rest in rests})

    def _gcs_object(self, name):
        data = self.server.files[name]
        return {"name": name, "size": str(len(data)), "generation": _generation(data), "etag": "e"}

    def _gcs_list(self):
        names = self._below(self.query.get("prefix", ""))
        start = int(self.query.get("pageToken", 0))
        more = {"nextPageToken": str(start + 100)} if len(names) > start + 100 else {}
        names = names[start : start + 100]
        items = [self._gcs_object(name) for name in names if name[-1] != "/"]
        prefixes = [name for name in names if name[-1] == "/"]
        self._json({"kind": "storage#objects", "items": items, "prefixes": prefixes} | more)

    def _gcs_download(self, name):
        data = self.server.files[name]
        self._file(data, {"x-goog-generation": _generation(data)})

    def _hub_entry(self, name):
        if (data := self.server.files.get(name)) is None:
            return {"type": "directory", "path": name.rstrip("/"), "oid": "tree"}
        entry = {"type": "file", "path": name, "size": len(data), "oid": _tag(data, b"blob")}
        large = {"lfs": {"oid": _tag(data), "size": len(data), "pointerSize": 130}}
        return entry | (large if len(data) > 4096 else {})

    def _hub_tree(self, folder):
        if not (names := self._below(folder and folder + "/")):
            raise KeyError(folder)
        self._json(list(map(self._hub_entry, names)))

    def _hub_paths(self):
        names = urllib.parse.parse_qs(self.form)["paths"]
        known = [name for name in names if name in self.server.files or self._below(name + "/")]
        self._json(list(map(self._hub_entry, known)))

    def _hub_resolve(self, name):
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send(401)
        if len(data := self.server.files[name]) <= 4096:
            return self._file(data, {"ETag": f'"{_tag(data, b"blob")}"'})
        self.server.blobs[_tag(data)] = data
        elsewhere = f"http://localhost:{self.server.server_port}/blobs/{_tag(data)}?Signature=a%2Fb"
        self._send(302, b"", {"Location": elsewhere, "X-Linked-ETag": f'"{_tag(data)}"'})

    def _web(self, name):
        if name not in self.server.files and (names := self._below(name)):
            links = "".join(f'<a href="{inner.removeprefix(name)}">' for inner in names)
            return self._send(200, links.encode(), {"Content-Type": "text/html"})
        data = self.server.files[name]
        self._file(data, {"ETag": f'"{_tag(data)}"'})

    def _file(self, data, headers):
        headers["Accept-Ranges"] = "bytes" if self.server.ranges else "none"
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (part and self.server.ranges):
            return self._send(200, data, headers, True)
        start, stop = int(part[1]), min(int(part[2]) + 1, len(data))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        self._send(206 if start < stop else 416, data[start:stop], headers, True)

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, body=b"", headers=None, is_data=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.close_connection = cut = self.fault == "cut"
            body = body[: len(body) // 2] if cut else body
            self.noted.sent = len(body) * is_data
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Cloud(http.server.ThreadingHTTPServer):
    request_queue_size, block_on_close = 256, False

    def handle_error(self, *_):
        """A client may hang up."""

    def place(self, kind):
        """The URL of the files' folder, and the options for it."""
        return {
            "gs": ("gs://bucket/", {"endpoint_url": self.url, "token": "anon", "project": "none"}),
            "hf": ("hf://datasets/some/set/", {"endpoint": self.url, "token": TOKEN}),
            "web": (f"{self.url}/web/", None),
        }[kind]

    def sent(self):
        """Bytes of files."""
        return sum(request.sent for request in self.log)


@contextlib.contextmanager
def running():
    """Set `files`, `ranges`, and a `fault(request)`. `log` has the requests.

    A fault is "cut", a status, or a status with a body and headers.
    """
    with _Cloud(("127.0.0.1", 0), _Handler) as cloud:
        cloud.files, cloud.blobs, cloud.log, cloud.ranges = {}, {}, [], True
        cloud.fault, cloud.url = lambda _: None, f"http://127.0.0.1:{cloud.server_port}"
        thread = threading.Thread(target=cloud.serve_forever, args=[0.01])
        thread.start()
        try:
            yield cloud
        finally:
            cloud.shutdown()
            thread.join()
