"""`read_audio_folder`: the folder of `read_image_folder`, with recordings in it."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.damage import SKIP_HINT, SkipBad
from jaxdata._adapters.transformed import Transform, Transformed
from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources import base, image_classes
from jaxdata._sources.image_folder import ClassFolder
from jaxdata._storage import paths
from jaxdata._verbs import checks
from jaxdata.io import _audio

_SIZES = ("audio_length", "audio_rate")


def read_audio_folder(
    path: paths.Paths,
    *,
    rate: int | None = None,
    class_names: Sequence[str] | None = None,
    skip_bad: bool = False,
    storage_options: paths.Options = None,
) -> Dataset:
    """The recordings in a folder that has one folder for each class. It needs the extra `audio`.

    An element has mono "audio", "audio_length" and "audio_rate", as `jaxdata.io.decode_audio` gives
    them for `rate`, and a "label". The other arguments are as in `read_image_folder`.
    """
    decode = _Decode(_audio.checked_rate(rate))
    folder = ClassFolder(image_classes.RECORDINGS, paths.items(path, storage_options), class_names)
    source: BuiltinSource = folder
    if checks.flag(skip_bad, "skip_bad"):
        source = SkipBad(folder, lambda indices: decode(folder.read(indices)), *folder.checking)
    return base.dataset(Transformed(source, decode))


class _Decode(Transform):
    advice = SKIP_HINT

    def __init__(self, rate: int | None) -> None:
        self.rate = rate

    def __call__(self, rows: Columns) -> Columns:
        made = [_audio.decoded(data, self.rate) for data in rows["audio"]]
        sizes = np.array([(len(samples), rate) for samples, rate in made], np.int32)
        audio = columns.stack_rows([samples for samples, _ in made])
        return rows | {"audio": audio} | dict(zip(_SIZES, sizes.T.copy(), strict=True))

    def spec(self, element: Tree) -> Tree:
        sizes = dict.fromkeys(_SIZES, Spec((), np.dtype(np.int32)))
        return element | {"audio": Spec((None,), np.dtype(np.float32))} | sizes

    def inputs(self, field: str) -> Collection[str]:
        return ["audio"] if field.startswith("audio") else []

    def fingerprint(self) -> Any:
        return "decode_audio", self.rate
