"""The little of TensorFlow that tfds and most of its builders use: files, dtypes, image codecs."""

import importlib
import importlib.util
import io
import operator
import sys
from typing import Any

import numpy as np
from PIL import Image
from tensorflow_datasets.proto import tf_example_pb2, tf_feature_pb2

from jaxdata._sources.formats import tfrecord
from jaxdata._sources.tfds import gfile
from jaxdata.io import _png
from jaxdata.io._decoder import Decoder


class _Namespace:
    """Some of a TensorFlow module. The rest comes from TensorFlow, if that is installed."""

    def __init__(self, prefix: str, /, **members: Any) -> None:
        self._prefix = prefix
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if "tensorflow" not in sys.modules and importlib.util.find_spec("tensorflow") is None:
            raise ModuleNotFoundError(f"it uses tf.{self._prefix}{name}", name="tensorflow")
        return operator.attrgetter(self._prefix + name)(importlib.import_module("tensorflow"))


class _Pixels(np.ndarray):
    def numpy(self) -> np.ndarray:
        return np.asarray(self)


class _ImageFile(bytes):
    def numpy(self) -> bytes:
        return bytes(self)


def _decode_image(contents: Any, channels: int | None = None, dtype: Any = np.uint8) -> _Pixels:
    decoder = Decoder.as_stored((None, None, channels or None), _as_dtype(dtype))
    return decoder.one(_as_bytes(contents)).view(_Pixels)


def _encode_png(image: Any) -> _ImageFile:
    return _ImageFile(_png.encode(np.asarray(image)))


def _encode_jpeg(image: Any, format: str = "", quality: int = 95) -> _ImageFile:
    pixels = np.asarray(image)
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    mode = {"rgb": "RGB", "grayscale": "L"}.get(format, picture.mode)
    buffer = io.BytesIO()
    picture.convert(mode).save(buffer, "JPEG", quality=quality)
    return _ImageFile(buffer.getvalue())


class _TFRecordWriter(gfile.GFile):
    def __init__(self, path: str) -> None:
        super().__init__(path, "wb")

    def write(self, content: str | bytes) -> None:
        super().write(tfrecord.frame(_as_bytes(content)))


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
_DECODERS = dict.fromkeys(["decode_image", "decode_png", "decode_jpeg"], _decode_image)
_CODECS: dict[str, Any] = {**_DECODERS, "encode_png": _encode_png, "encode_jpeg": _encode_jpeg}
_FILES = ["GFile", "copy", "exists", "glob", "isdir", "listdir", "makedirs", "remove", "walk"]
_gfile = _Namespace("io.gfile.", **{name: getattr(gfile, name) for name in _FILES})
_FEATURE_MESSAGES = ["Feature", "Features", "BytesList", "FloatList", "Int64List"]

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
    io=_Namespace("io.", **_CODECS, gfile=_gfile, TFRecordWriter=_TFRecordWriter),
    train=_Namespace(
        "train.",
        Example=tf_example_pb2.Example,
        SequenceExample=tf_example_pb2.SequenceExample,
        **{name: getattr(tf_feature_pb2, name) for name in _FEATURE_MESSAGES},
    ),
)
