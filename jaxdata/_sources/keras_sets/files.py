"""Finds or downloads Keras' `.npz` files, and reads them without running their pickles."""

import hashlib
import http.client
import io
import math
import os
import pathlib
import urllib.error
import urllib.request
import uuid
import zipfile

import numpy as np

from jaxdata._sources.formats import pickles
from jaxdata._storage import compression, limits
from jaxdata._threads import progress

ORIGIN = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
SHA256 = {
    "boston_housing": "f553886a1f8d56431e820c5b82552d9d95cfcb96d1e678153f8839538947dff5",
    "imdb": "69664113be75683a8fe16e3ed0ab59fda8886cb3cd7ada244f7d9544e4676b9f",
    "reuters": "d6586e694ee56d7a4e65172e12b3e987c03096cb01eab99753921ef915959916",
}
STALL_SECONDS = 15.0
_MOST_DOWNLOADED = 1 << 28  # The largest file has 17 MB.

Folder = str | os.PathLike[str] | None


def find(name: str, file: Folder, data_dir: Folder, download: bool, manual: Folder) -> pathlib.Path:
    """A file that is already there is used whatever its checksum, and is never replaced."""
    home = pathlib.Path(os.environ.get("KERAS_HOME") or "~/.keras") / "datasets"
    folders = [pathlib.Path(folder).expanduser() for folder in (manual, data_dir, home) if folder]
    named, file = bool(file), pathlib.Path(file or f"{name}.npz").expanduser()
    if manual and not folders[0].is_dir():
        raise NotADirectoryError(
            f"manual_dir must be the folder that holds {file.name}, and {manual} is no folder."
        )
    for folder in [*folders, *([pathlib.Path()] if named else [])]:
        if (folder / file).is_file():
            return folder / file
    target = pathlib.Path(data_dir or home).expanduser() / file
    if not download:
        raise FileNotFoundError(
            f"{target} does not exist, and download=False. Pass download=True, or as data_dir the "
            f"folder that holds {file.name}."
        )
    _download(f"{ORIGIN}{name}.npz", SHA256[name], target)
    return target


def _download(url: str, sha256: str, target: pathlib.Path) -> None:
    data = bytearray()
    try:
        with (
            urllib.request.urlopen(url, timeout=STALL_SECONDS) as response,
            progress.Bar(total=response.length, desc=target.name, unit="B", unit_scale=True) as bar,
        ):
            while len(data) <= _MOST_DOWNLOADED and (block := response.read(1 << 16)):
                data += block
                bar.update(len(block))
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        raise ConnectionError(
            f"Cannot download {url}: {error}. Check the network, or save that file as {target}."
        ) from None
    found = hashlib.sha256(data).hexdigest()
    if found != sha256:
        raise ValueError(
            f"The download of {url} fails its checksum: expected SHA-256 {sha256}, got {found} "
            f"({len(data):,} bytes). Nothing was kept. Try again, or save that file as {target}."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(data)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: pathlib.Path, keys: list[str]) -> list[np.ndarray]:
    data = path.read_bytes()
    trusted = hashlib.sha256(data).hexdigest() in SHA256.values()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [archive.getinfo(f"{key}.npy") for key in keys]
            limits.check_expansion(str(path), len(data), sum(info.file_size for info in members))
            return [_array(archive.read(member), trusted) for member in members]
    except limits.Refused:
        raise
    except (*compression.ZIP_ERRORS, KeyError, OSError, ValueError) as error:
        raise ValueError(
            f"Cannot read {path}: {str(error).strip('.')}. Delete it, to download it again."
        ) from None


def _array(data: bytes, trusted: bool) -> np.ndarray:
    stream = io.BytesIO(data)
    first = np.lib.format.read_magic(stream) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = header(stream)
    if not dtype.hasobject:
        flat = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
        return flat.reshape(shape, order="F" if fortran else "C")
    array = pickles.array(pickles.load(stream.read(), trusted=trusted))
    if not isinstance(array, np.ndarray):
        raise ValueError("it holds a pickle that is no array")
    if array.ndim == 1:
        return np.fromiter(map(pickles.array, array), object, len(array))
    return array
