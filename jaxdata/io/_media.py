"""What the decoders of recordings and videos share: their input, their errors, and FFmpeg."""

import contextlib
import importlib
import io
import os
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from jaxdata._storage import files, paths
from jaxdata._threads import user_lock
from jaxdata.io._picture import Unreadable


def library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Decoding {extra} needs {name.partition('.')[0]}. "
            f"Install jaxdata with its extra, as in '.[{extra}]'."
        ) from error


def given(x: Any, field: str) -> str | bytes:
    """The path or the file's bytes that `x` is, or has under `field`."""
    if isinstance(x, Mapping):
        if field not in x:
            raise ValueError(
                f"A dict must hold its path or bytes under {field!r}, but has the fields {list(x)}."
                " Rename the field, or pass its value alone."
            )
        x = x[field]
    x = x.item() if isinstance(x, np.ndarray) and x.shape == () else x
    if isinstance(x, Mapping) and {"bytes", "path"} <= x.keys():  # As Hugging Face stores a file.
        return given(x["bytes"] or x["path"], field)
    if isinstance(x, str | os.PathLike):
        return os.fspath(x) if paths.is_url(str(x)) else os.path.expanduser(x)
    if isinstance(x, bytes | bytearray | memoryview):
        return bytes(x)
    raise TypeError(
        f"Expected a path, a file's bytes, or a dict with one under {field!r}. Got "
        f"{type(x).__name__}. In a Dataset, decode before batch() and on the host: "
        "ds.map(fn, host=True)."
    )


@contextlib.contextmanager
def opened(value: str | bytes) -> Iterator[IO[bytes]]:
    """In the body other functions may run, and errors name the file."""
    try:
        with (
            user_lock.released(),
            io.BytesIO(value) if isinstance(value, bytes) else files.open_file(value) as file,
        ):
            yield file
    except Unreadable as error:
        what = f"these {len(value):,} bytes" if isinstance(value, bytes) else value
        raise ValueError(
            f"Cannot decode {what}: {error}. Replace the file, or leave it out with "
            "ds.ignore_errors()."
        ) from None


@contextlib.contextmanager
def ffmpeg_stream(file: IO[bytes], kind: str) -> Iterator[Any]:
    """The main stream of "audio" or "video", whose decoder raises for damage or marks it."""
    av = library("av", kind)
    file.seek(0)
    try:
        # A playlist under a video's name must not make FFmpeg open other files or addresses.
        options = {"protocol_whitelist": "data"}
        with av.open(file, "r", container_options=options, metadata_errors="replace") as container:
            stream = container.streams.best(kind)
            if stream is None or stream.codec_context is None:
                raise Unreadable(f"it has no {kind} that FFmpeg can decode")
            # H.264's marks damaged frames itself, and would also raise after a sound seek.
            if stream.codec_context.name != "h264":
                stream.codec_context.options = {"err_detect": "crccheck+explode"}
            stream.codec_context.thread_count = 1  # Other files have the other cores.
            yield stream
    except av.FFmpegError as error:
        raise Unreadable(f"it is damaged, cut short or no {kind} ({error.strerror})") from None
