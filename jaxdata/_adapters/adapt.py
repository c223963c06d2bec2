"""Chooses the adapter for what `from_source` is given."""

import sys
from typing import Any

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.items import Items
from jaxdata._adapters.user_source import UserSource
from jaxdata.source import Source


def adapt(given: Any, readers: int, dtypes: Any, fill: Any) -> BuiltinSource:
    table = getattr(sys.modules.get("datasets"), "Dataset", None)
    if type(given) is table and given.format["type"] is None:
        from jaxdata._adapters.hugging_face import HuggingFace

        return HuggingFace(given, readers, dtypes, fill)
    if dtypes or fill:
        raise TypeError("dtypes and fill are for a Hugging Face dataset that has no format.")
    if isinstance(given, BuiltinSource):
        return given
    return UserSource(given, readers) if isinstance(given, Source) else Items(given, readers)
