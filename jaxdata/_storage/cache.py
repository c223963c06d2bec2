"""The lasting folder of indexes and fetched bytes, which the user's processes share.

All in it can be made again. So any fault of the folder is a miss, and none is an error.
"""

import contextlib
import hashlib
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxdata._storage import faults

DEFAULT_BYTES = 100 << 30
"""The limit, unless that is over half of the room on the disk."""

KEPT, FETCHED = "kept", "fetched"
"""What took work to make, and what is only a copy and so goes first."""

_PAGE = 4096
_LOCK_SECONDS = 0.25
_FULL_SECONDS = 60.0
_lock = threading.Lock()
# For a folder and a limit that had no room: until when that is believed, and since
# when all in it had been used.
_full: dict[tuple[str, int], tuple[float, float]] = {}


def folder() -> str:
    """Only this subfolder is ever emptied, whatever else is in the one that the user names."""
    if not (root := os.environ.get("JAXDATA_CACHE_DIR")):
        import platformdirs

        root = platformdirs.user_cache_dir("jaxdata", appauthor=False)
    user = f"-{os.getuid()}" if hasattr(os, "getuid") else ""
    return os.path.join(os.path.abspath(os.path.expanduser(root)), f"v1{user}")


def entry(key: str, kind: str = KEPT) -> str | None:
    """Where the entry would be. None if the folder is not this user's alone."""
    root, digest = folder(), hashlib.sha256(key.encode(errors="replace")).hexdigest()[:40]
    try:
        try:
            status = os.stat(root)
        except FileNotFoundError:
            os.makedirs(root, 0o700, exist_ok=True)
            status = os.stat(root)
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            return None
        if status.st_mode & 0o055:  # A write that met the folder's deletion has made it anew.
            os.chmod(root, 0o700)
    except OSError:
        return None
    return os.path.join(root, kind, digest[:2], digest[2:])


def get(key: str) -> Path | None:
    """The file that was `put`. It may be deleted at any time, or damaged: check what it holds."""
    if path := entry(key):
        with contextlib.suppress(OSError):
            os.utime(path)
            return Path(path)
    return None


def put(key: str, parts: Iterable[Any]) -> Path | None:
    """Keeps the buffers as one file, whole or not at all. None if there is no room."""
    views = [memoryview(part) for part in parts]
    if not (path := entry(key)) or not reserve(sum(view.nbytes for view in views), time.time()):
        return None
    partial = f"{path}.{uuid.uuid4().hex}"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(partial, "wb") as file:
            file.writelines(views)
        os.replace(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.remove(partial)
        return None
    return Path(path)


def reserve(size: int, since: float) -> bool:
    """Whether `size` more bytes may be written. Only what was not used `since` then makes room.

    So a set that is too large keeps its first part. To drop what was used longest ago would drop
    each file just before the next epoch needs it.
    """
    import filelock

    root, size = folder(), size + 2 * _PAGE
    given = os.environ.get("JAXDATA_CACHE_BYTES", "")
    try:
        limit = int(float(given)) if given else DEFAULT_BYTES
    except (ValueError, OverflowError):
        wrong = f"JAXDATA_CACHE_BYTES must be a number of bytes, such as 50e9. Got {given!r}."
        raise faults.no_damage(OSError(wrong)) from None
    if size > limit:
        return False
    ledger = os.path.join(root, "used")
    shared = filelock.FileLock(ledger + ".lock")
    with _lock, contextlib.suppress(OSError), shared.acquire(_LOCK_SECONDS, poll_interval=0.001):
        try:
            used = int(Path(ledger).read_bytes())
        except (FileNotFoundError, ValueError):
            used = sum(size for _, _, size, _ in _entries(root))
        room = limit if given else min(limit, (used + shutil.disk_usage(root).free) // 2)
        until, all_used = _full.get((root, limit), (0.0, 0.0))
        now = time.time()
        if used + size > room and (since > all_used or now > until):
            # A count takes long in a large folder, so it makes room for many writes.
            used = _emptied(root, room - size - room // 20, since)
            if used + size > room - room // 50:
                _full[root, limit] = now + max(_FULL_SECONDS, 100 * (time.time() - now)), since
        fits = used + size <= room
        with open(os.open(ledger, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(b"%20d" % (used + size * fits))
        return fits
    return False


def _emptied(root: str, aim: int, since: float) -> int:
    """The bytes that are left, once old entries have gone to reach `aim`."""
    entries = sorted(_entries(root))
    used = sum(size for _, _, size, _ in entries)
    for _, last_use, size, path in entries:
        if used > aim and last_use < since:
            with contextlib.suppress(OSError):
                os.remove(path)
                used -= size
    return used


def _entries(root: str) -> Iterator[tuple[int, float, int, str]]:
    for rank, kind in enumerate((FETCHED, KEPT)):
        for parent, _, names in os.walk(os.path.join(root, kind)):
            for name in names:
                with contextlib.suppress(OSError):
                    status = os.stat(path := os.path.join(parent, name))
                    size = 512 * getattr(status, "st_blocks", status.st_size // 512)
                    yield rank, status.st_mtime, size, path
