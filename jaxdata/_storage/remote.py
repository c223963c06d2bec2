"""Every request to a store, many at once. A passing fault is retried, and a lasting one raised."""

import asyncio
import concurrent.futures
import contextlib
import functools
import random
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from jaxdata._storage import clients, faults, urls
from jaxdata._storage.urls import Found, Url
from jaxdata._threads import pool

T = TypeVar("T")

PAUSES = (0.05, 0.1, 0.3, 1.0, 2.0)
"""Seconds before each further attempt. The last is repeated for as long as there is patience."""

PATIENCE_SECONDS = 120.0
"""How long a store that has answered before may be away. One that never has may be mistyped."""

DATE_SECONDS = 1.0
"""The step of a web server's dates."""

_FIRST_SECONDS = 8.0
_POLL_SECONDS = 0.1
_READ_BYTES = 1 << 22
_ANSWERED: set[tuple[str, ...]] = set()
_PLACES: "weakref.WeakKeyDictionary[Any, asyncio.Semaphore]" = weakref.WeakKeyDictionary()


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    from fsspec.asyn import get_loop  # Slow to import, and local files do not need it.

    return asyncio.run_coroutine_threadsafe(work, get_loop())


def results(futures: Sequence[Future[T]]) -> list[T]:
    """Waits for them. An error, Ctrl-C or closing this thread's iterator cancels the rest."""
    try:
        for future in futures:
            while not future.done():
                concurrent.futures.wait([future], _POLL_SECONDS)
                pool.raise_if_closed()
            future.result()
    except BaseException:
        for future in futures:
            future.cancel()
        raise
    return [future.result() for future in futures]


def each(calls: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
    """The results of many requests, with as many in flight as may be."""
    waiting = list(enumerate(calls))[::-1]
    found: list[Any] = [None] * len(waiting)

    async def work() -> None:
        while waiting:
            number, call = waiting.pop()
            try:
                found[number] = await call()
            except BaseException:
                waiting.clear()
                raise

    results([start(work()) for _ in range(min(len(waiting), clients.IN_FLIGHT))])
    return found


def ask(names: Iterable[str], request: str) -> list[Any]:
    """The answer of `Client.look` or `Client.list` for each name. None where nothing has it."""

    async def one(url: Url, client: clients.Client) -> Any:
        with contextlib.suppress(*faults.ABSENT):
            return await retried(url, lambda: getattr(client, request)(url))

    return each([functools.partial(one, url, clients.of(url)) for url in map(urls.of, names)])


def call(name: str, request: Callable[[Any, str], T], verb: str = "read") -> T:
    """The answer to `request(system, path)`, for the fsspec file system of a URL."""
    url = urls.of(name)
    client = clients.of(url)

    def attempt() -> Awaitable[T]:
        return clients.in_thread(lambda: request(client.system, client.path(url)))

    return each([lambda: retried(url, attempt, verb)])[0]


async def retried(
    url: Url, attempt: Callable[[], Awaitable[T]], verb: str = "read", done: Callable = int
) -> T:
    """Raises PermissionError or `Unreachable` if the store's fault lasts while `done()` stands.

    The client's own error is not passed on, as it may quote a secret.
    """
    places = _PLACES.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(clients.IN_FLIGHT))
    store = (*url.split("/", 3)[:3], *url.access.place())
    failures, denials, reached, since = 0, 0, done(), 0.0
    while True:
        async with places:
            since = since if failures else time.monotonic()
            try:
                result = await attempt()
                _ANSWERED.add(store)
                return result
            except Exception as caught:
                error = caught
        cause = error.__cause__ if isinstance(error, faults.ABSENT) else None
        told = url.access.scrubbed(f"{type(cause or error).__name__}: {cause or error}")
        told = told.rstrip(". :")
        if not _is_of_the_store(url, error):
            raise _shown(url, error, f"Cannot {verb} {url}: {told}.")
        if denials := faults.is_denial(error) and denials + 1:
            if denials > 2:  # Another attempt may renew a token.
                raise PermissionError(
                    f"No permission to {verb} {url} ({told}). Check the credentials, which "
                    "storage_options may give."
                )
        elif done() != reached:
            failures, reached, since = 0, done(), time.monotonic()
        waited, is_known = time.monotonic() - since, url.found is not None or store in _ANSWERED
        # The Hub counts its requests over five minutes.
        patience = PATIENCE_SECONDS * (3 if faults.status(error) == 429 else is_known)
        spent = failures >= len(PAUSES) or (failures and waited > _FIRST_SECONDS)
        if spent and waited >= patience:
            raise faults.Unreachable(
                f"Cannot {verb} {url} after {failures + 1} attempts in {waited:.0f} seconds "
                f"({told}). Check the address, the network and the credentials."
            )
        await asyncio.sleep(PAUSES[min(failures, len(PAUSES) - 1)] * random.uniform(0.5, 1))
        failures += 1


def _shown(url: Url, error: Exception, told: str) -> Exception:
    """The error with no secret in it. It is damage only if this one name is at fault."""
    if isinstance(error, faults.ABSENT):
        if url.found and url.found.marks:  # Some stores answer an expired token so, too.
            gone = f"{url} is gone since it was opened, or the credentials no longer show it."
            return faults.no_damage(type(error)(gone))
        return type(error)(f"{url} does not exist.")
    if isinstance(error, faults.Changed | faults.Unreachable | MemoryError):
        return error
    shown = error if urls.revealed(url) == url and "***" not in told else ValueError(told)
    return faults.no_damage(shown) if isinstance(error, ImportError | TypeError) else shown


def _is_of_the_store(url: str, error: Exception) -> bool:
    """A store only passes bytes on, so it cannot meet damage. An archive's file system can."""
    if isinstance(
        error, faults.Changed | faults.Unreachable | MemoryError | ImportError | TypeError
    ):
        return False
    of_the_call = (*faults.ABSENT, ValueError, NotImplementedError)
    return not faults.is_damage(error) or not (
        isinstance(error, of_the_call) or url.startswith(clients.ARCHIVES)
    )


class Download:
    """Ranges of the version of a file that `url.found` tells of. A broken one goes on where it was.

    Where a store sends only whole files, one answer is kept open for ranges that come in order.
    """

    def __init__(self, url: Url) -> None:
        self._url, self._client = url, clients.of(url)
        self._found = url.found or Found(False, ranged=False)
        self._kept: list[clients.Body] = []
        self._turn = asyncio.Lock()

    async def read(self, start: int, stop: int) -> bytes:
        """They are fewer only at the end of a file of unknown size."""
        if not self._found.ranged:
            async with self._turn:
                if not self._found.ranged:
                    return await self._read(start, stop, self._kept)
        bodies: list[clients.Body] = []
        try:
            return await self._read(start, stop, bodies)
        finally:
            _close(bodies)

    def close(self) -> None:
        async def close() -> None:
            async with self._turn:
                _close(self._kept)

        if self._kept or self._turn.locked():
            start(close())

    async def _read(self, start: int, stop: int, bodies: list[clients.Body]) -> bytes:
        parts: list[bytes] = []
        found, at = self._found, start

        async def attempt() -> None:
            nonlocal at
            if not self._url.found:  # Nothing would show that the rest is of the same file.
                parts[:], at = [], start
            try:
                if not bodies or bodies[0].at > at:
                    _close(bodies)
                    in_part = found.size is not None and found.ranged is not False
                    bodies.append(await self._client.open(self._url, at, stop if in_part else None))
                    found.ranged = found.ranged or bodies[0].is_part
                    await self._check(bodies[0])
                body = bodies[0]
                while at < stop and body.at <= at:
                    data = await body.read(min(stop - body.at, _READ_BYTES))
                    await self._check(body)
                    if not data:
                        break
                    body.at += len(data)
                    if body.at > at:
                        parts.append(data[at - body.at :])
                        at = body.at
                if at < stop and found.size is not None:
                    raise ConnectionError(f"it ended after {at} of {found.size} bytes")
                if body.is_part:
                    _close(bodies)
            except BaseException:
                _close(bodies)
                raise

        await retried(self._url, attempt, done=lambda: at if self._url.found else 0)
        return b"".join(parts)

    async def _check(self, body: clients.Body) -> None:
        found, marks = self._found, body.marks
        if found.size is not None and body.size not in (None, found.size):
            raise faults.changed(self._url, found.size, body.size)
        if not (marks and found.marks) or not set(marks).isdisjoint(found.marks):
            return
        now = await self._client.look(self._url)
        if urls.is_web(self._url) and now.size == found.size:
            # A server that makes a file for each request may mark it anew, which tells nothing.
            await asyncio.sleep(DATE_SECONDS)
            if (await self._client.look(self._url)).marks != now.marks:
                found.nonce, found.marks = found.nonce or repr(found.marks), ()
                return
        raise faults.changed(self._url, found.size, now.size)


def _close(bodies: list[clients.Body]) -> None:
    while bodies:
        with contextlib.suppress(Exception):  # A broken connection may fail to close, too.
            bodies.pop().close()
