"""The verb `cache`."""

import os
import pathlib
import warnings
from typing import Any

from jaxdata._cache.cached import Cached
from jaxdata._storage import paths
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Stage


def cache(stage: Stage, path: Any, version: Any) -> Stage:
    if not (version is None or type(version) in (int, float, str)):
        raise TypeError(f"version must be a number or text. Got {version!r}.")
    folder = _folder(path)
    if stage.endless:
        raise ValueError("cache needs a dataset that ends. Call it before repeat().")
    if stage.length == 0:
        return stage
    if frozen := [step.describe() for step in stage.walk() if step.redraws]:
        warnings.warn(
            f"cache runs {frozen[-1]} once, so its draws are now frozen: every epoch gets the "
            "same ones. Put cache before it.",
            stacklevel=3,
        )
    return Read(Cached(stage, folder, version), origin=stage)


def _folder(path: Any) -> pathlib.Path | None:
    if not (path is None or isinstance(path, str | os.PathLike)):
        raise TypeError(f"cache takes the path of a folder, or nothing. Got {path!r}.")
    if path is None or path == "":
        return None
    if paths.is_url(os.fspath(path)):
        raise ValueError(f"A cache is memory-mapped, so it needs a local folder. Got {path}.")
    return pathlib.Path(path).expanduser().absolute()
