"""Chooses the adapter for what `from_source` is given."""

import sys
from typing import Any

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.stream import Stream
from jaxdata._adapters.user_objects import Items, UserSource
from jaxdata._elements.libraries import is_instance
from jaxdata.source import Source


def adapt(given: Any, readers: int, dtypes: Any, fill: Any) -> BuiltinSource | Stream:
    table = getattr(sys.modules.get("datasets"), "Dataset", None)
    # A transform is among the format's arguments, and only the library can apply those.
    if type(given) is table and not given.format["format_kwargs"]:
        from jaxdata._adapters.hugging_face import HuggingFace

        return HuggingFace(given, readers, dtypes, fill)
    if is_instance(given, "datasets", "IterableDataset"):
        from jaxdata._adapters.hugging_face import HuggingFaceStream

        return HuggingFaceStream(given, dtypes, fill)
    if any(is_instance(given, "datasets", f"{kind}DatasetDict") for kind in ("", "Iterable")):
        raise TypeError(f"Choose one of the splits {list(given)}, as in dataset['train'].")
    if dtypes or fill:
        raise TypeError("dtypes and fill are for a Hugging Face dataset that has no transform.")
    if isinstance(given, BuiltinSource):
        return given
    return UserSource(given, readers) if isinstance(given, Source) else Items(given, readers)
