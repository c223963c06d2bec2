"""Reads pickles of plain data and NumPy arrays. Nothing that a pickle names is imported or called.

Not even NumPy's own constructors are: with crafted arguments, they treat bytes as pointers.
"""

import io
import math
import pickle
import pickletools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._elements.columns import objects


class _Stateful:
    """Stands in for an array or a dtype, and only keeps what the pickle says about it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _dtype(stand_in: Any) -> np.dtype:
    code, order = _text(stand_in.arguments[0]), _text(stand_in.state[1])
    if not re.fullmatch(r"[<>|=]([biuf][1248]|O[48]?)", order + code):
        raise pickle.UnpicklingError(f"it holds an array of dtype {code!r}")
    return np.dtype(object if code[0] == "O" else order + code)


def _numbers(data: Any, dtype: Any, shape: Any, order: Any = "C") -> np.ndarray:
    return np.frombuffer(data, _dtype(dtype)).reshape(shape, order=order)


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any = "C") -> _Stateful:
    stand_in = _Stateful()
    stand_in.state = 1, shape, dtype, order == "F", data
    return stand_in


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": _Stateful,
    "numpy.dtype": _Stateful,
    "numpy.core.multiarray._reconstruct": _Stateful,
    "numpy.core.multiarray.scalar": lambda dtype, data: _numbers(data, dtype, ()).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # Bytes, in protocols before 3.
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get(f"{module}.{name}".replace("numpy._core", "numpy.core"))
        if stand_in is None:
            raise pickle.UnpicklingError(
                f"it would run {module}.{name}, and no pickle may run code"
            )
        return lambda *arguments: stand_in(*arguments)  # A pickle can set attributes on this.


def load(data: bytes, *, trusted: bool = False) -> Any:
    """The pickled value. Pass what may be an array in it to `array`.

    Python 2's strings come as bytes. `trusted` spares a slow check of sizes, for data whose
    checksum is known.
    """
    try:
        if not trusted:
            _check_sizes(data)
        return _Unpickler(io.BytesIO(data), encoding="bytes").load()
    except Exception as error:  # Damage can make the unpickler raise nearly anything.
        raise ValueError(str(error).rstrip(".") or "it is no pickle") from None


def array(value: Any) -> Any:
    """The array that `value` stands for; any other value as it is. Items are left as they are."""
    if not isinstance(value, _Stateful):
        return value
    try:
        _, shape, dtype, fortran, data = value.state
        if not _dtype(dtype).hasobject:
            return _numbers(data, dtype, shape, "F" if fortran else "C")
        if math.prod(shape) != len(data):
            raise ValueError
        return objects(data).reshape(shape)
    except Exception:
        raise ValueError("it holds an array that is damaged, or not of numbers") from None


def _check_sizes(data: bytes) -> None:
    """The unpickler allocates for a length or a memo index before it looks for the data."""
    for operation, argument, offset in pickletools.genops(io.BytesIO(data)):
        sized = operation.name.endswith("PUT") or operation.name == "FRAME"
        if sized and argument > len(data):  # type: ignore[operator]
            raise ValueError(f"the number at offset {offset} is larger than the file")
