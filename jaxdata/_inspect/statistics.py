"""Class counts, and each channel's mean and deviation."""

import collections
import math
from typing import Any

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._dataset import Dataset
from jaxdata._elements import columns, trees
from jaxdata._inspect import fields
from jaxdata._iterator import streams
from jaxdata._threads import progress
from jaxdata._verbs.concatenate import Concatenate, Union
from jaxdata._verbs.deal import ByFile
from jaxdata._verbs.map import Map
from jaxdata._verbs.read import Read
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.sample import Sample
from jaxdata._verbs.stage import Join, Stage

_MOST_CHANNELS = 16


class Moments:
    """Merged piece by piece, as by Chan and others, so that large values lose no precision."""

    def __init__(self, channels: int) -> None:
        self.count, self.mean, self.squares = np.zeros((3, channels))
        self.missing = 0

    def add(self, values: np.ndarray) -> None:
        values = values.astype(np.float64)
        finite = np.isfinite(values)
        count = finite.sum(0)
        mean = values.sum(0, where=finite) / np.maximum(count, 1)
        squares = np.square(values - mean).sum(0, where=finite)
        shift, total = mean - self.mean, np.maximum(self.count + count, 1)
        self.squares = self.squares + squares + shift**2 * self.count * count / total
        self.mean, self.count = self.mean + shift * count / total, self.count + count
        self.missing += int(values.size - count.sum())

    def result(self, scale: float) -> dict[str, Any]:
        def listed(values: np.ndarray) -> list[float | None]:
            return [x / scale if n else None for x, n in zip(values, self.count, strict=True)]

        deviation = np.sqrt(self.squares / np.maximum(self.count, 1))
        return {"mean": listed(self.mean), "std": listed(deviation), "not_finite": self.missing}


def stored(stage: Stage) -> Stage:
    """The examples as they are stored: the recipe up to its first map, repeat or batch."""
    if isinstance(stage, ByFile) and isinstance(stage.stream.reader, BuiltinSource):
        return Read(stage.stream.reader)
    parts = tuple(map(stored, stage.made_from))
    if len(parts) != 1 or isinstance(stage, Join):
        if parts == stage.parents:
            return stage
        return Concatenate(parts) if isinstance(stage, Union) else parts[0]
    prepares = isinstance(stage, Map | Repeat | Sample) or stage.axes > 0 or stage.lane_count
    if prepares or (stage.on_host and not stage.is_stream):
        return parts[0]
    # A split below a map still counts, if each example has the place that it has in the source.
    regrouped = any(step.axes or isinstance(step, Repeat) for step in stage.lineage())
    picks = stage.selects and not (stage.is_stream or regrouped)
    in_place = picks and parts[0].length == stage.parents[0].length
    return stage.with_parents(parts) if in_place or parts == stage.parents else parts[0]


def statistics(ds: Dataset, limit: int | None = None) -> dict[str, Any]:
    """Of the stored examples. Images of uint8 are scaled from 0 to 1, as `normalize` takes them."""
    data = Dataset(stored(ds._stage))
    if limit is not None:
        data = (data if data._stage.is_stream else data.shuffle(seed=0)).take(limit)
    classes: collections.Counter[Any] = collections.Counter()
    moments: dict[str, Moments] = {}
    scales, examples, names = {}, 0, ds.class_names
    bar = progress.Bar(total=data._stage.length, unit=" examples", disable=None)
    with bar, streams.blocks(data._stage) as blocks:
        for block in blocks:
            leaves = fields.named(block.columns)
            label = next((name for name in ("label", "1") if name in leaves), "objects/label")
            for name, column in leaves.items():
                for values in _pieces(name, column):
                    if name == label and values.dtype.kind in "iubO":
                        classes.update(values.ravel().tolist())
                    elif trees.is_numeric(values.dtype) and values.dtype.kind != "c":
                        rows = _by_channel(values)
                        each = moments.setdefault(name, Moments(rows.shape[1]))
                        each.add(np.broadcast_to(rows, (len(rows), len(each.mean))))
                        is_image = values.dtype == np.uint8 and values.ndim > 2
                        scales[name] = 255 if is_image and "mask" not in name else 1
            examples += block.size
            bar.update(block.size)
    counts: collections.Counter[str] = collections.Counter(dict.fromkeys(names or (), 0))
    for value in sorted(classes):
        counts[fields.label_text(value, names)] += classes[value]
    return {
        "examples": examples,
        "class_counts": dict(counts) if classes else None,
        "fields": {name: each.result(scales[name]) for name, each in moments.items()},
    }


def _pieces(name: str, column: Any) -> list[np.ndarray]:
    """Arrays with a first axis of examples. Encoded images are decoded."""
    if isinstance(column, columns.Ragged):
        return [row[None] for row in column.rows]
    if name == "image" and column.dtype == object and column.ndim == 1:
        return [scene.image[None] for x in column for scene in fields.scenes({name: x}, None)]
    return [column]


def _by_channel(values: np.ndarray) -> np.ndarray:
    channels = values.shape[-1] if values.ndim == 4 and values.shape[-1] <= _MOST_CHANNELS else 1
    return values.reshape(math.prod(values.shape) // max(channels, 1), channels)
