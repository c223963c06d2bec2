"""Writes and deletes files, local or remote. A reader sees all of a new file or none of it."""

import contextlib
import os
import shutil
import uuid
from typing import Any

from jaxdata._storage import remote, urls


def put(name: str, content: bytes | os.PathLike[str]) -> None:
    """Makes `name` hold these bytes, or those of a local file. Folders are made as needed."""
    if urls.is_url(name):
        remote.call(name, lambda system, path: _upload(system, path, content), "write")
        return
    folder, base = os.path.split(os.path.abspath(name))
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{base[:64]}.{uuid.uuid4().hex}")
    try:
        with open(partial, "wb") as file:
            if isinstance(content, bytes):
                file.write(content)
            else:
                with open(content, "rb") as source:
                    shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, name)
    finally:
        delete(partial)


def delete(name: str) -> None:
    """Removes a file, if there is one."""
    with contextlib.suppress(FileNotFoundError):
        if urls.is_url(name):
            remote.call(name, lambda system, path: system.rm_file(path), "delete")
        else:
            os.remove(name)


def _upload(system: Any, path: str, content: bytes | os.PathLike[str]) -> None:
    if not system.async_impl:  # Object stores have no folders, and would make the bucket.
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
    if isinstance(content, bytes):
        system.pipe_file(path, content)
    else:
        system.put_file(os.fspath(content), path)
