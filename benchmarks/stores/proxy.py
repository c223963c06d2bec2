"""A proxy before an HTTP server on loopback, which delays, breaks and counts requests.

It runs in a process of its own, so that it takes no time from the interpreter that is measured.
Requests pass unchanged, so their signatures hold.
"""

import asyncio
import contextlib
import json
import random
import re
import socket
import subprocess
import sys
import time
import typing
import urllib.parse

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
_BUFFER = 1 << 17  # Small, so that little is counted of an answer that the client abandons.


class Request(typing.NamedTuple):
    method: str
    path: str
    range: str | None
    fault: str | None  # "failed" or "cut".
    bytes: int  # Of the answer's body, as far as it was sent.
    time: float  # When it arrived, by `time.time`.


class Counts(typing.NamedTuple):
    requests: int
    bytes: int
    log: list[Request]


class Proxy:
    """Forwards `self.url` to the port of `upstream`, on 127.0.0.1. The settings are `set`'s."""

    def __init__(self, upstream, **settings):
        address = urllib.parse.urlsplit(upstream)
        if address.hostname != "127.0.0.1":
            raise ValueError(f"the proxy forwards only to 127.0.0.1, not to {upstream}")
        command = [sys.executable, "-I", __file__, str(address.port)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"
        self.set(**settings)

    def set(self, *, delay=0.0, fail=0.0, cut=0.0, seed=0):
        """Each request waits `delay` seconds. The share `fail` get a 503 or a closed connection,
        and the share `cut` lose the end of their answer. What is not named is turned off."""
        self._call("set", delay, fail, cut, seed)

    def go_away(self, seconds):
        """Drops every connection, and refuses new ones for a time. It returns at once."""
        self._call("go_away", seconds)

    def counts(self, *, reset=False):
        """The requests since the start, or since the last reset."""
        log = [Request(*request) for request in self._call("counts", reset)]
        return Counts(len(log), sum(request.bytes for request in log), log)

    def _call(self, *message):
        print(json.dumps(message), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()  # It ends with its input, so it never outlives its parent.


def _header(head, name):
    found = re.search(rb"\r\n%s: *([^\r]*)" % name, head, re.IGNORECASE)
    return found[1].decode() if found else None


async def _exactly(reader, size):
    while size:
        piece = await reader.read(min(size, _BUFFER))
        if not piece:
            raise ConnectionResetError
        size -= len(piece)
        yield piece


async def _body(reader, head, *, until_closed=False):
    """The bytes that follow `head`, with their framing."""
    if _header(head, b"transfer-encoding") == "chunked":
        while size := int((line := await reader.readuntil(b"\r\n")).split(b";")[0], 16):
            yield line + await reader.readexactly(size + 2)
        while not line.endswith(b"\r\n\r\n"):
            line += await reader.readuntil(b"\r\n")
        yield line
    elif (length := _header(head, b"content-length")) is not None:
        async for piece in _exactly(reader, int(length)):
            yield piece
    elif until_closed:
        while piece := await reader.read(_BUFFER):
            yield piece
        raise ConnectionResetError


class _Relay:
    """The proxy's own process."""

    def __init__(self, upstream):
        self.upstream, self.port = upstream, 0
        self.log, self.clients = [], set()

    async def run(self):
        await self.listen()
        print(self.port, flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(self, name)(*arguments)), flush=True)

    async def listen(self, after=0):
        await asyncio.sleep(after)
        listener = socket.create_server(("127.0.0.1", self.port))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self.port = listener.getsockname()[1]
        self.server = await asyncio.start_server(self.serve, sock=listener, backlog=4096)

    def set(self, delay, fail, cut, seed):
        self.delay, self.fail, self.cut, self.random = delay, fail, cut, random.Random(seed)

    def go_away(self, seconds):
        self.server.close()
        for client in self.clients:
            client.transport.abort()
        self.returning = asyncio.create_task(self.listen(after=seconds))

    def counts(self, reset):
        log = [list(entry.values()) for entry in self.log]
        if reset:
            self.log = []
        return log

    async def serve(self, requests, client):
        self.clients.add(client)
        client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ended = OSError, asyncio.IncompleteReadError, asyncio.CancelledError
        with contextlib.suppress(*ended), contextlib.closing(client):
            while await self.answer(requests, client):
                pass
        self.clients.remove(client)

    async def answer(self, requests, client):
        """Handles one request, and says whether the connection may be used again."""
        head = await requests.readuntil(b"\r\n\r\n")
        method, path = head.decode().split(" ", 2)[:2]
        draw, where = self.random.random(), self.random.random()
        entry = Request(method, path, _header(head, b"range"), None, 0, time.time())._asdict()
        self.log.append(entry)
        if _header(head, b"expect"):
            client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        sent = b"".join([piece async for piece in _body(requests, head)])
        await asyncio.sleep(self.delay)
        if draw < self.fail:
            entry["fault"] = "failed"
            if where < 0.5:
                return False
            client.write(b"HTTP/1.1 503 Slow Down\r\nContent-Length: %d\r\n\r\n" % len(_SLOW_DOWN))
            client.write(b"" if method == "HEAD" else _SLOW_DOWN)
            return True
        answers, server = await asyncio.open_connection("127.0.0.1", self.upstream, limit=_BUFFER)
        with contextlib.closing(server):
            server.write(head + sent)
            while (status := (reply := await answers.readuntil(b"\r\n\r\n"))[9:12]) == b"100":
                pass
            client.write(reply)
            if method != "HEAD" and status not in (b"204", b"304"):
                end = None
                if draw < self.fail + self.cut:
                    end = int(where * int(_header(reply, b"content-length") or 0))
                async for piece in _body(answers, reply, until_closed=True):
                    if end is not None and entry["bytes"] + len(piece) > end:
                        client.write(piece[: end - entry["bytes"]])
                        entry.update(fault="cut", bytes=end)
                        return False
                    client.write(piece)
                    entry["bytes"] += len(piece)
                    await client.drain()
        closes = "close" in (_header(head, b"connection"), _header(reply, b"connection"))
        return reply.startswith(b"HTTP/1.1") and not closes


if __name__ == "__main__":
    asyncio.run(_Relay(int(sys.argv[1])).run())
