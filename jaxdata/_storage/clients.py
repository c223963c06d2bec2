"""One request to each kind of store. They run on fsspec's event loop, and `remote` retries them.

fsspec's own files read far ahead and hide which version of a file answered. So the bytes of S3,
GCS, the Hub and the web are asked for here, with the credentials of their fsspec file systems.
"""

import asyncio
import collections
import contextlib
import dataclasses
import datetime
import email.utils
import functools
import inspect
import os
import re
import ssl
import string
import threading
import time
import urllib.parse
import urllib.request
import uuid
import weakref
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from jaxdata._storage import faults, urls
from jaxdata._storage.urls import Access, Found, Url

T = TypeVar("T")

IN_FLIGHT = 64
"""Requests at once, in a process."""

SILENT_SECONDS = 30.0
"""How long a store may send nothing."""

ARCHIVES = ("zip://", "tar://", "libarchive://")
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf", "http": "http", "https": "http"}
_CONNECT_SECONDS = 5.0
_STEP_PAUSES = (0.01, 0.02, 0.05, 0.1)
_UNSIGNED_READS = 64  # Fewer would not pay for a second set of connections.
_MOST_ADDRESSES, _SIGNED_SECONDS = 1 << 15, 900
_ONLY_FOR_BOTOCORE = {
    "http",
    "https",
    "verify",
    "session",
    "requester_pays",
    "s3_additional_kwargs",
}
_CONFIG_OF_ADDRESSES = {"s3", "signature_version", "region_name", "max_pool_connections", "retries"}
_SETTLED_SECONDS = 60.0  # A date has whole seconds, and clocks differ.
_MARKS = ("generation", "etag", "blob_id", "crc", "mtime", "lastmodified", "updated", "created")
_HARMLESS = re.compile(r"accept.*|range|referer|user-agent", re.IGNORECASE)
_CLIENTS: "weakref.WeakKeyDictionary[Access, dict[str, Client]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Body:
    """An answer whose next byte is the file's byte `at`."""

    at: int
    marks: tuple[str, ...]
    read: Callable[[int], Awaitable[bytes]]
    close: Callable[[], Any]
    is_part: bool = True
    size: int | None = None


def of(url: Url) -> "Client":
    """It may block, to import a package or to find credentials."""
    if _is_chained(url):
        return Client(url)
    known, store = _CLIENTS.setdefault(url.access, {}), "/".join(url.split("/", 3)[:3])
    if store not in known:
        kind = _kind(url)
        try:
            known[store] = kind(url)
        except (OSError, ValueError) as error:
            told = url.access.scrubbed(f"{type(error).__name__}: {error}")
            wrong = ValueError(f"Cannot connect to {store} ({told}). Check storage_options.")
            raise faults.no_damage(wrong) from None
    return known[store]


def _is_chained(url: Url) -> bool:
    """As `zip://a::b.zip`, whose file system is for that one name."""
    return "::" in url and not urls.is_web(url)


def _kind(url: Url) -> type["Client"]:
    import fsspec  # Slow to import, and local files do not need it.

    protocol = url.partition("://")[0]
    try:
        module = fsspec.get_filesystem_class(protocol).__module__
    except ValueError as error:
        raise ValueError(f"Cannot read {url}: {error}.") from None
    except ImportError as error:
        if extra := _EXTRAS.get(protocol):
            error.add_note(f"Install jaxdata with the extra `{extra}`, as in `jaxdata[{extra}]`.")
        raise
    kinds = {"s3fs.": _S3, "gcsfs.": _Gcs, "fsspec.implementations.http": _Web}
    if not url.startswith("hf://buckets/"):
        kinds["huggingface_hub."] = _Hub
    return next((kind for start, kind in kinds.items() if module.startswith(start)), Client)


async def in_thread(call: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """The threads of `asyncio.to_thread` would keep Python from exiting while a store stalls."""
    future: Future[T] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call(*arguments, **options))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=work, name="jaxdata-store", daemon=True).start()
    return await asyncio.wrap_future(future)


class Client:
    """Any fsspec file system. Its answers show no version, so each read is followed by a look."""

    def __init__(self, url: Url) -> None:
        self._text, self._options = urls.revealed(url), url.access.options

    @functools.cached_property
    def system(self) -> Any:
        import fsspec

        system, self._chained_path = fsspec.url_to_fs(self._text, **self._options)
        return system

    def path(self, url: Url) -> str:
        path = self.system._strip_protocol(urls.revealed(url))
        return self._chained_path if _is_chained(url) else path

    async def look(self, url: Url) -> Found:
        return self._found(url, await in_thread(self._fresh, "info", url))

    async def list(self, url: Url) -> dict[str, Found]:
        """What is directly in a folder, by base name."""
        listed = await in_thread(self._fresh, "ls", url, detail=True)
        found = {entry["name"].strip("/"): self._found(url, entry) for entry in listed}
        found.pop(self.path(url).strip("/"), None)
        return {name.rpartition("/")[2]: entry for name, entry in found.items()}

    async def open(self, url: Url, start: int, stop: int | None) -> Body:
        """With no `stop`, all of the file may be sent."""

        async def read(size: int) -> bytes:
            data = await in_thread(take, size)
            body.marks = (await self.look(url)).marks if url.found else ()
            return data

        def take(size: int) -> bytes:
            if file is None:
                if stop is None and body.at > start:
                    return b""
                end = None if stop is None else body.at + size
                return self.system.cat_file(self.path(url), start=body.at, end=end)
            file.seek(body.at)
            return file.read(size)

        # To reach the middle of an archive's member takes unpacking all before it.
        in_order = url.found is not None and not url.found.ranged
        file = await in_thread(lambda: self.system.open(self.path(url))) if in_order else None
        body = Body(start, (), read, file.close if file else bool, is_part=not in_order)
        return body

    def _fresh(self, method: str, url: Url, **options: Any) -> Any:
        self.system.invalidate_cache(self.path(url))
        return getattr(self.system, method)(self.path(url), **options)

    def _found(self, url: Url, info: Mapping[str, Any]) -> Found:
        info = {key.lower(): value for key, value in info.items() if value is not None}
        marks = tuple(_bare(info[key]) for key in _MARKS if key in info)[:1]
        if "lfs" in info:  # The Hub lists the one, and answers a download with the other.
            marks += (info["lfs"]["sha256"],)
        size, ranged = info.get("size"), not url.startswith(ARCHIVES)
        if info.get("contentencoding") == "gzip":  # GCS unpacks these, from the start.
            size, ranged = None, False
        is_sure = info.keys() & set(_MARKS[:4])
        return Found(info["type"] == "directory", size, marks, ranged, "" if is_sure else _nonce())


class _S3(Client):
    """A read through botocore takes seven times the CPU of one at a signed address."""

    def __init__(self, url: Url) -> None:
        import fsspec

        options: dict[str, Any] = _configured(url) | {"use_listings_cache": False}
        own_config = options.pop("config_kwargs", {})
        config = {
            "max_pool_connections": IN_FLIGHT,
            "connect_timeout": _CONNECT_SECONDS,
            "read_timeout": SILENT_SECONDS,
            "retries": {"total_max_attempts": 1},
            **own_config,
        }
        self.system = fsspec.filesystem("s3", **options, config_kwargs=config)
        self.system.retries = 1
        self.system._call_s3 = functools.partial(_insisting, self._call)
        self._turn, self._renewed = asyncio.Lock(), 0.0
        self._web = _own_web_system({"auto_decompress": False})
        self._addresses, self._stale_at, self._reads = dict[str, str](), 0.0, 0
        given = {key for key, value in options.items() if value}
        given |= {*options.get("client_kwargs", ()), *urllib.request.getproxies()}
        is_plain = not given & _ONLY_FOR_BOTOCORE and own_config.keys() <= _CONFIG_OF_ADDRESSES
        self._signs = None if is_plain else False
        """Whether signed addresses serve. None until one has, or botocore did where one failed."""

    async def _call(self, *arguments: Any, **options: Any) -> Any:
        """botocore renews the keys of a role, but reads a file of keys only once."""
        began = time.monotonic()
        try:
            return await type(self.system)._call_s3(self.system, *arguments, **options)
        except PermissionError as error:
            async with self._turn:
                if "expired" in str(error) and self._renewed < began:
                    await self.system.set_session(refresh=True)
                    self._renewed = time.monotonic()
            raise

    async def open(self, url: Url, start: int, stop: int | None) -> Body:
        self._reads += 1
        if self._signs is False or self._reads <= _UNSIGNED_READS or not url.found:
            return await self._get(url, start, stop)
        # botocore tells the cause or does better. This error would show the signature.
        with contextlib.suppress(Exception):
            address, headers = await self._address(url), _range(start, stop)
            answer = await _request(
                self._web, "GET", address, headers, allow_redirects=False, ssl=self._trusted
            )
            if answer.status != 416:
                self._signs = True
                return _body(answer, start, tuple(map(_bare, answer.headers.getall("ETag", ()))))
            answer.release()
        self._addresses.pop(url, None)
        body = await self._get(url, start, stop)
        self._signs = bool(self._signs)
        return body

    async def _address(self, url: Url) -> str:
        if time.monotonic() >= self._stale_at or len(self._addresses) > _MOST_ADDRESSES:
            self._addresses, self._stale_at = {}, time.monotonic() + _SIGNED_SECONDS / 2
        if url not in self._addresses:
            client = await self.system.get_s3(self.system.split_path(self.path(url))[0])
            client.meta.events.register("choose-signer.s3.GetObject", _modern_signature, "jaxdata")
            self._addresses[url] = await self.system._url(self.path(url), _SIGNED_SECONDS)
        return self._addresses[url]

    @functools.cached_property
    def _trusted(self) -> ssl.SSLContext:
        """The authorities that the user named to botocore, or else the system's."""
        named = self.system.session.get_config_variable("ca_bundle")
        return ssl.create_default_context(cafile=named or os.environ.get("REQUESTS_CA_BUNDLE"))

    async def _get(self, url: Url, start: int, stop: int | None) -> Body:
        bucket, key, version = self.system.split_path(self.path(url))
        more = _range(start, stop) | ({"VersionId": version} if version else {})
        more |= self.system.req_kw | {"Bucket": bucket, "Key": key}
        try:
            answer = await self._call("get_object", self.system.kwargs, **more)
        except OSError as error:
            if url.found and "InvalidRange" in str(error.__cause__):
                raise faults.changed(url, None, None) from None
            raise
        told, stream = answer["ResponseMetadata"], answer["Body"]
        headers = {name.title(): value for name, value in told["HTTPHeaders"].items()}
        marks = (_bare(answer["ETag"]),) if "ETag" in answer else ()
        at, is_part, size = _extent(told["HTTPStatusCode"], headers, start)
        return Body(at, marks, stream.read, stream.close, is_part, size)


def _modern_signature(signature_version: Any, **_: Any) -> str | None:
    """By default botocore signs addresses in an old form, which newer buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


class _Web(Client):
    def __init__(self, url: Url) -> None:
        self.system = _web_system(_configured(url))

    def path(self, url: Url) -> str:
        return urls.revealed(url)

    async def look(self, url: Url) -> Found:
        answer = await _request(self.system, "HEAD", self.path(url), {}, raising=False)
        answer.release()
        # A signature may be for GET alone.
        if answer.status >= 300 or answer.content_length is None:
            answer = await _request(self.system, "GET", self.path(url), _range(0, 1))
            answer.close()
        headers, size = answer.headers, answer.content_length
        ranged = headers.get("Accept-Ranges") == "bytes" or None
        if answer.status in (206, 416):
            total = headers.get("Content-Range", "").rpartition("/")[2]
            size, ranged = int(total) if total.isdigit() else None, True
        if size is None or headers.get("Content-Encoding", "identity") != "identity":
            size, ranged = None, False
        nonce = "" if "ETag" in headers or _is_settled(headers) else _nonce()
        return Found(url.endswith("/"), size, _web_marks(headers), ranged, nonce)

    async def list(self, url: Url) -> dict[str, Found | None]:  # type: ignore[override]
        """A page tells no sizes, and may link to files that lie deeper."""
        folder = self.path(url).partition("?")[0].rstrip("/") + "/"
        listed = await in_thread(self._fresh, "ls", urls.of(urls.like(url, folder)), detail=True)
        found = {}
        for entry in listed:
            name = entry["name"].rstrip("/")
            if name != folder[:-1]:
                name = name.removeprefix(folder) if folder in name else name.rpartition("/")[2]
                found[name] = Found(True) if entry["type"] == "directory" else None
        return found

    async def open(self, url: Url, start: int, stop: int | None) -> Body:
        answer = await _request(self.system, "GET", self.path(url), _range(start, stop))
        return _body(answer, start, _web_marks(answer.headers)[:1])


class _Gcs(Client):
    def __init__(self, url: Url) -> None:
        # The class that gcsfs registers first asks another service about each bucket.
        from gcsfs.core import GCSFileSystem

        self.system = GCSFileSystem(**_configured(url) | {"use_listings_cache": False})
        # Its own retries take over half a minute, even for a mistyped address.
        once = inspect.unwrap(GCSFileSystem._request)
        self.system._request = functools.partial(_insisting, once, self.system)
        self._web = _own_web_system(self.system.session_kwargs)

    async def open(self, url: Url, start: int, stop: int | None) -> Body:
        address, headers = self.system.url(self.path(url)), _range(start, stop)
        if payer := self.system.requester_pays:
            address += f"&userProject={payer if isinstance(payer, str) else self.system.project}"
        self.system.credentials.apply(headers)  # It renews a token that is about to expire.
        answer = await _request(self._web, "GET", address, headers)
        return _body(answer, start, tuple(answer.headers.getall("x-goog-generation", ())))


class _Hub(Client):
    """The Hub allows few calls a minute. The address that it sends a download to has no limit."""

    def __init__(self, url: Url) -> None:
        import fsspec

        self.system = fsspec.filesystem("hf", **url.access.options)
        self._web = _own_web_system({"trust_env": True, "requote_redirect_url": False})
        self._downloads: dict[Any, tuple[str, tuple[str, ...]] | None] = {}
        self._turns: dict[Any, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    def _fresh(self, method: str, url: Url, **options: Any) -> Any:
        """Without `expand_info`, it would list the whole folder for a file's `blob_id`."""
        from huggingface_hub.errors import EntryNotFoundError

        path = self.path(url)
        is_file = method == "info" and bool(self.system.resolve_path(path).path_in_repo)
        with contextlib.suppress(EntryNotFoundError):
            return getattr(self.system, method)(path, refresh=True, expand_info=is_file, **options)
        raise FileNotFoundError(path)

    async def open(self, url: Url, start: int, stop: int | None) -> Body:
        key = url.found and (str(url), url.found.marks)
        if key and key not in self._downloads:
            async with self._turns[key]:
                if key not in self._downloads:
                    return await self._resolve(url, start, stop, key)
        if known := self._downloads.get(key):
            try:
                answer = await _request(self._web, "GET", known[0], _range(start, stop))
                return _body(answer, start, known[1])
            except (PermissionError, FileNotFoundError):  # The address has expired.
                self._downloads.pop(key, None)
        return await self._resolve(url, start, stop, key)

    async def _resolve(self, url: Url, start: int, stop: int | None, key: Any) -> Body:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        at = await in_thread(self.system.resolve_path, self.path(url))
        place = {"repo_type": at.repo_type, "revision": at.revision}
        address = hf_hub_url(at.repo_id, at.path_in_repo, endpoint=self.system.endpoint, **place)
        headers = build_hf_headers(token=self.system.token) | _range(start, stop)
        answer = await _request(self._web, "GET", address, headers)
        linked = [
            tag for step in answer.history for tag in step.headers.getall("X-Linked-ETag", ())
        ]
        marks = tuple(map(_bare, linked or answer.headers.getall("ETag", ())))
        if key:
            self._downloads[key] = (str(answer.url), marks) if linked else None
        return _body(answer, start, marks)


async def _insisting(call: Callable[..., Awaitable[T]], /, *arguments: Any, **options: Any) -> T:
    """A listing or an upload of many requests would never end if one fault began it anew."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    for pause in _STEP_PAUSES:
        try:
            return await call(*arguments, **options)
        except Exception as error:
            if faults.is_damage(error) or faults.is_denial(error) or time.monotonic() > deadline:
                raise
        await asyncio.sleep(pause)
    return await call(*arguments, **options)


def _configured(url: Url) -> dict[str, Any]:
    """The options, over those that the user gave fsspec."""
    import fsspec

    protocols = fsspec.get_filesystem_class(url.partition("://")[0]).protocol
    given = [fsspec.config.conf.get(protocol, {}) for protocol in protocols]
    return {
        key: value for options in (*given, url.access.options) for key, value in options.items()
    }


def _web_system(options: dict[str, Any]) -> Any:
    """By default aiohttp allows five minutes for a whole body, which a stream may well outlast."""
    import aiohttp
    import fsspec

    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=SILENT_SECONDS)
    own = {"client_kwargs": {"timeout": timeout, **options.get("client_kwargs", {})}}
    return fsspec.filesystem("http", **{"get_client": _session} | options | own)


def _own_web_system(session_options: dict[str, Any]) -> Any:
    """The credentials that the user gave fsspec for the web are not for this store."""
    none: dict[str, Any] = {"headers": {}, "auth": None, "cookies": None, "params": None}
    return _web_system({"client_kwargs": session_options, "encoded": True, **none})


async def _session(**options: Any) -> Any:
    """Each open stream holds a connection to a server that sends only whole files."""
    import aiohttp

    connector = options.pop("connector", None) or aiohttp.TCPConnector(limit=0)
    trace = aiohttp.TraceConfig()
    trace.on_request_redirect.append(_drop_secrets)
    traces = [trace, *(options.pop("trace_configs", None) or ())]
    return aiohttp.ClientSession(connector=connector, trace_configs=traces, **options)


async def _drop_secrets(_session: Any, _context: Any, step: Any) -> None:
    """aiohttp keeps only `Authorization` and cookies from another server, but any may be a key."""
    here = step.url
    there = here.join(type(here)(step.response.headers.get("Location", "")))
    if (there.host, there.port) not in [(here.host, here.port), (here.host, 443)]:
        for name in [name for name in step.headers if not _HARMLESS.fullmatch(name)]:
            step.headers.popall(name, None)


async def _request(
    system: Any,
    method: str,
    address: str,
    headers: dict[str, str],
    raising: bool = True,
    **more: Any,
) -> Any:
    import yarl

    options = {"allow_redirects": True, **system.kwargs, **more}
    options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {}), **headers}
    # To encode a signed URL again would break its signature.
    typed = urllib.parse.quote(address, safe=string.punctuation)
    target = yarl.URL(typed, encoded=True) if "?" in address else system.encode_url(address)
    answer = await (await system.set_session()).request(method, target, **options)
    if raising and answer.status >= 300 and answer.status != 416:
        answer.release()
        kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
        if kind := (kinds | {410: FileNotFoundError}).get(answer.status):
            raise kind(f"{answer.status} {answer.reason}")
        answer.raise_for_status()
        raise ConnectionError(f"{answer.status} {answer.reason}, with no address to go to")
    return answer


def _body(answer: Any, start: int, marks: tuple[str, ...]) -> Body:
    at, is_part, size = _extent(answer.status, answer.headers, start)
    return Body(at, marks, answer.content.read, answer.release, is_part, size)


def _extent(status: int, headers: Mapping[str, str], start: int) -> tuple[int, bool, int | None]:
    """Where an answer starts, whether it is a part, and the size of the whole file."""
    is_part = status != 200
    told = re.fullmatch(r"bytes (\d*)\S*/(\d+)", headers.get("Content-Range", ""))
    at, size = (int(told[1] or start), int(told[2])) if told else (start * is_part, None)
    if status == 416:  # The file has become shorter, and the body is the server's words.
        size = min(start, size or 0)
    elif "Content-Length" in headers and not (is_part or "Content-Encoding" in headers):
        size = int(headers["Content-Length"])
    return at, is_part, size


def _range(start: int, stop: int | None) -> dict[str, str]:
    return {} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}


def _web_marks(headers: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(_bare(headers[key]) for key in ("ETag", "Last-Modified") if key in headers)


def _is_settled(headers: Mapping[str, str]) -> bool:
    date = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
    return date is not None and time.time() - email.utils.mktime_tz(date) > _SETTLED_SECONDS


def _bare(tag: Any) -> str:
    tag = tag.timestamp() if isinstance(tag, datetime.datetime) else tag
    return str(tag).removeprefix("W/").strip('"')


def _nonce() -> str:
    return uuid.uuid4().hex
