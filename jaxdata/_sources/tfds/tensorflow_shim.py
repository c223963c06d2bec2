"""The little of TensorFlow that tfds and most of its builders use: files, dtypes, image codecs."""

import errno
import glob
import importlib.util
import io
import operator
import os
import shutil
import sys
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from etils import epath
from PIL import Image
from tensorflow_datasets.core import shuffle
from tensorflow_datasets.proto import tf_example_pb2, tf_feature_pb2

from jaxdata._sources.formats import tfrecord
from jaxdata._storage import paths
from jaxdata.io import _png
from jaxdata.io._decoder import Decoder

Path = str | bytes | os.PathLike[str]


class _Namespace:
    """Some of a TensorFlow module. The rest comes from TensorFlow, if that is installed."""

    def __init__(self, prefix: str, /, **members: Any) -> None:
        vars(self).update(members, _prefix=prefix)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if "tensorflow" not in sys.modules and importlib.util.find_spec("tensorflow") is None:
            raise ModuleNotFoundError(f"it uses tf.{self._prefix}{name}", name="tensorflow")
        return operator.attrgetter(self._prefix + name)(importlib.import_module("tensorflow"))


class _GFile:
    """A file with the habits of TensorFlow's, on which the prepared examples depend.

    Text is UTF-8. Lines lose every carriage return, though `read` keeps them. Either mode writes
    both text and bytes.
    """

    _file: Any = None

    def __init__(self, name: Path, mode: str = "r") -> None:
        self.name, self.mode = os.fsdecode(name), mode
        self._typed: Any = bytes if "b" in mode else bytes.decode
        opener: Any = (lambda name, mode: _path(name).open(mode)) if "://" in self.name else open
        binary = mode.replace("b", "").replace("t", "") + "b"
        try:
            self._file = opener(self.name, binary)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            shuffle._increase_open_files_limit()  # A shuffle on disk holds a thousand files open.
            self._file = opener(self.name, binary)

    def __getattr__(self, name: str) -> Any:
        if name not in ("seek", "tell", "seekable", "close"):
            raise AttributeError(name)
        return getattr(self._file, name)

    def read(self, n: int = -1) -> Any:
        return self._typed(self._file.read(n))

    def readline(self) -> Any:
        return self._typed(self._file.readline().replace(b"\r", b""))

    def readlines(self) -> list[Any]:
        return list(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    def write(self, content: str | bytes) -> None:
        self._file.write(_as_bytes(content))

    def size(self) -> int:
        return _path(self.name).stat().length

    def flush(self) -> None:
        if not self._file.closed:
            self._file.flush()

    def __exit__(self, *exception: object) -> None:
        if self._file is not None:
            self._file.close()

    __enter__, __del__ = __iter__, __exit__  # Many builders never close their files.


class _TFRecordWriter(_GFile):
    def write(self, content: str | bytes) -> None:
        super().write(tfrecord.frame(_as_bytes(content)))


def _path(path: Path) -> epath.Path:
    return epath.Path(os.fsdecode(path))


def _listdir(path: Path) -> list[str]:
    if paths.is_url(path := os.fsdecode(path)):
        return [paths.base(name) for name, _ in paths.children(path)]
    return sorted(os.listdir(path))


def _glob(pattern: Path | list[Path]) -> list[str]:
    if isinstance(pattern, list):
        return [path for one in pattern for path in _glob(one)]
    if not paths.is_url(pattern := os.fsdecode(pattern)):
        return sorted(glob.glob(pattern, include_hidden=True))
    try:
        return paths.expand(pattern)
    except FileNotFoundError:
        return []


def _walk(top: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Unlike `os.walk`, it raises for a folder that it cannot list, or examples would be lost."""
    if paths.is_folder(top := os.fsdecode(top)):
        kinds = {name: paths.is_folder(os.path.join(top, name)) for name in _listdir(top)}
        folders = [name for name, inner in kinds.items() if inner]
        yield top, folders, [name for name, inner in kinds.items() if not inner]
        for name in folders:
            yield from _walk(os.path.join(top, name))


def _copy(src: Path, dst: Path, overwrite: bool = False) -> None:
    if not overwrite and _path(dst).exists():
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fsdecode(dst))
    with _GFile(src, "rb") as source, _GFile(dst, "wb") as target:
        shutil.copyfileobj(source, target)


class _Pixels(np.ndarray):
    def numpy(self) -> np.ndarray:
        return np.asarray(self)


class _ImageFile(bytes):
    def numpy(self) -> bytes:
        return bytes(self)


def _decode_image(contents: Any, channels: int | None = None, dtype: Any = np.uint8) -> _Pixels:
    decoder = Decoder.as_stored((None, None, channels or None), _as_dtype(dtype))
    return decoder.one(_as_bytes(contents)).view(_Pixels)


def _encode_jpeg(image: Any, format: str = "", quality: int = 95) -> _ImageFile:
    pixels = np.asarray(image)
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    mode = {"rgb": "RGB", "grayscale": "L"}.get(format, picture.mode)
    picture.convert(mode).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return _ImageFile(buffer.getvalue())


def _as_bytes(text: str | bytes, encoding: str = "utf-8") -> bytes:
    return text.encode(encoding) if isinstance(text, str) else bytes(text)


def _as_text(text: str | bytes, encoding: str = "utf-8") -> str:
    return text if isinstance(text, str) else text.decode(encoding)


def _as_dtype(dtype: Any) -> np.dtype:
    return np.dtype(getattr(dtype, "as_numpy_dtype", dtype))


class _NeverRaisedError(Exception):
    """For the `except` clauses of errors that only TensorFlow raises."""


_NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_NUMBERS += ["float16", "float32", "float64", "complex64", "complex128", "bool"]
_DTYPES = {name: getattr(np, name) for name in _NUMBERS} | {"string": np.object_}
_CODECS: dict[str, Any] = {
    **dict.fromkeys(["decode_image", "decode_png", "decode_jpeg"], _decode_image),
    "encode_png": lambda image: _ImageFile(_png.encode(np.asarray(image))),
    "encode_jpeg": _encode_jpeg,
}
_FEATURE_MESSAGES = ["Feature", "Features", "BytesList", "FloatList", "Int64List"]

gfile = _Namespace(
    "io.gfile.",
    GFile=_GFile,
    copy=_copy,
    exists=lambda path: _path(path).exists(),
    glob=_glob,
    isdir=lambda path: paths.is_folder(os.fsdecode(path)),
    listdir=_listdir,
    makedirs=lambda path: _path(path).mkdir(parents=True, exist_ok=True),
    remove=lambda path: _path(path).unlink(),
    walk=_walk,
)
tensorflow = _Namespace(
    "",
    **_DTYPES,
    dtypes=_Namespace("dtypes.", **_DTYPES, as_dtype=_as_dtype),
    compat=_Namespace("compat.", as_bytes=_as_bytes, as_text=_as_text, as_str=_as_text),
    errors=_Namespace(
        "errors.",
        NotFoundError=FileNotFoundError,
        PermissionDeniedError=PermissionError,
        AlreadyExistsError=FileExistsError,
        InvalidArgumentError=ValueError,
        ResourceExhaustedError=_NeverRaisedError,
        UnimplementedError=_NeverRaisedError,
    ),
    executing_eagerly=lambda: True,
    shape=np.shape,
    image=_Namespace("image.", **_CODECS),
    io=_Namespace(
        "io.", **_CODECS, gfile=gfile, TFRecordWriter=lambda path: _TFRecordWriter(path, "wb")
    ),
    train=_Namespace(
        "train.",
        Example=tf_example_pb2.Example,
        SequenceExample=tf_example_pb2.SequenceExample,
        **{name: getattr(tf_feature_pb2, name) for name in _FEATURE_MESSAGES},
    ),
)
