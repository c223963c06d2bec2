"""`show_examples`: delivered examples, each with its record and its form before augmentation."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._elements import trees
from jaxdata._elements.columns import objects
from jaxdata._elements.trees import Tree
from jaxdata._inspect import fields
from jaxdata._inspect.fields import Scene, Shown
from jaxdata._verbs import checks, recipes
from jaxdata._verbs.batch import Batch, PaddedBatch
from jaxdata._verbs.batch_by import BatchBy
from jaxdata._verbs.function import Function
from jaxdata._verbs.host_map import HostMap
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows
from jaxdata._verbs.shuffle import BufferedShuffle
from jaxdata._verbs.stage import Join, Reorder, Stage

if TYPE_CHECKING:
    from PIL import Image

MOST_EXAMPLES = 1024


def show_examples(
    ds: Dataset,
    count: int = 16,
    *,
    epoch: int = 0,
    step: int = 0,
    columns: int = 8,
    out: str | os.PathLike[str] | None = None,
) -> "Image.Image":
    """A labelled grid of examples, before and after augmentation, with boxes and masks.

    A notebook displays the Pillow image that is returned. The epoch counter is left alone.

    >>> import jaxdata as jd
    >>> show_examples(jd.load("fashion_mnist_sample", "test"), 4).mode
    'RGB'

    Args:
        ds: Elements or batches, with an image under "image" or as a tuple's item.
        count: How many examples to draw, from `step` on.
        epoch, step: Where to begin, as in `ds.iterator(epoch, step)`.
        columns: The width of the grid, in examples.
        out: A file to write the picture to.
    """
    from jaxdata._inspect import drawing  # It imports Pillow.

    shown, columns = examples(ds, count, epoch, step), checks.integer(columns, "columns", 1)
    picture = drawing.sheet(shown, f"epoch {epoch}, step {step}", columns)
    if out is not None:
        picture.save(os.path.expanduser(out))
    return picture


def examples(
    ds: Dataset, count: int, epoch: int, step: int, one_batch: bool = False
) -> list[Shown]:
    stage = Dataset._stage_of(ds, "show_examples")
    if checks.integer(count, "count", 1) > MOST_EXAMPLES:
        raise ValueError(f"count must be at most {MOST_EXAMPLES}. Got {count}.")
    if stage.length is not None and checks.integer(step, "step", 0) >= stage.length:
        raise ValueError(
            f"There is no step {step}: an epoch has {stage.length}, counted from 0. "
            "For a later epoch, give its number, and the step within it."
        )
    fields.check_coordinates(*recipes.maps(stage, host=False))
    if not (rows := list(itertools.islice(_rows(ds, epoch, step, one_batch), count))):
        raise ValueError(f"The stream ends before step {step}.")
    names, before, shown = ds.class_names, _before(ds, epoch, step, len(rows)), []
    for position, place, example in rows:
        if not (after := fields.scenes(example, names)):
            raise ValueError(
                f"There is no image to draw in {ds._spec()}. An image has the shape (H, W) or "
                "(H, W, C) in each example."
            )
        record, where, is_padding = _trace(stage, Rows.at(np.array([position]), epoch), list(place))
        if stage.is_stream and stage.is_padded:
            is_padding = bool(fields.valid_rows(example) == np.False_)
        earlier = before.get((position, place))
        shown.append(Shown(position, record, where, is_padding, earlier, after))
    return shown


def _trace(stage: Stage, row: Rows, place: list[int]) -> tuple[int | None, str | None, bool]:
    """The record at `place` in a batch, where it is, and whether it pads. `zip`'s first counts."""
    while not stage.is_stream:
        if isinstance(stage, Read):
            if not stage.origin or stage.origin.is_stream:
                record = int(row.positions[0])
                return record, stage.source.locate(record), not row.live[0]
            stage, row = stage.origin, Rows.at(row.positions)._replace(live=row.live)
        elif above := next(stage.above(row), None):
            stage, row = above
            row = row.pick((slice(None), place.pop(0))) if len(row.shape) > 1 else row
        else:
            break
    return None, None, not row.live[0]


@dataclasses.dataclass(frozen=True, eq=False)
class _Box:
    example: Tree


def _boxed(*parts: Any) -> dict[str, _Box]:
    return {"box": _Box(parts[0] if len(parts) == 1 else parts)}


def _before(ds: Dataset, epoch: int, step: int, count: int) -> dict[Any, Scene]:
    """The examples before augmentation, by step and place: their first form with an image."""
    work, found = {stage for stage in ds._stage.walk() if stage.transforms}, {}
    for device_maps in range(len(work)):
        replay = _replay(ds._stage, device_maps)
        if not replay or work.issubset(replay.walk()):  # That would be the example as delivered.
            continue
        for position, place, row in itertools.islice(_rows(Dataset(replay), epoch, step), count):
            leaves = (np.asarray(leaf).item() for leaf in jax.tree.leaves(row))
            box = next(leaf for leaf in leaves if isinstance(leaf, _Box))
            if scenes := fields.scenes(box.example, ds.class_names):
                found[position, place] = scenes[0]
        if found:
            break
    return found


def _replay(stage: Stage, device_maps: int) -> Stage | None:
    """A recipe with the same example at each place, after so many maps and nothing random.

    Each example is put in a box, and only what orders and batches the boxes follows. There is none
    where a later step, such as a filter, looks at the augmented values.
    """
    passes = fields.is_one_to_one(stage) or stage.ahead is not None
    passes &= not any(parent.lane_count for parent in stage.parents)
    ignores_values = isinstance(stage, Reorder | BufferedShuffle | Join | Batch | BatchBy)
    work = [step for step in stage.walk() if step.transforms and step.in_order]
    if not (fields.batch_axes(stage) or any(step.randomness for step in work)):
        early = sum(not step.on_host for step in work) <= device_maps
        if early or not (passes or ignores_values):
            return HostMap(stage, Function(_boxed))
    if not (passes or ignores_values):
        return None
    parents = [replay for parent in stage.parents if (replay := _replay(parent, device_maps))]
    if len(parents) < len(stage.parents):
        return None
    if isinstance(stage, PaddedBatch):  # Boxes take no padding of their shapes.
        return Batch(parents[0], stage.size, stage.drop, stage.pad)
    if isinstance(stage, BatchBy):
        return stage.with_parents(tuple(parents), paddings=None)
    return parents[0] if passes else stage.with_parents(tuple(parents))


def _rows(
    ds: Dataset, epoch: int, step: int, one_batch: bool = False
) -> Iterator[tuple[int, tuple[int, ...], Tree]]:
    """Each example as it is delivered, with its step and its place in the batch."""
    axes = fields.batch_axes(ds._stage)
    with ds.iterator(epoch, step) as iterator:
        for position, element in enumerate(iterator, step):
            batch = jax.tree.map(_on_host, element)
            lead = max((leaf.shape[:axes] for leaf in jax.tree.leaves(batch)), key=len)
            for place in np.ndindex(lead):
                yield position, place, _row(batch, place, lead)
            if one_batch and axes:
                return


def _on_host(leaf: Any) -> np.ndarray:
    if not hasattr(leaf, "dtype"):  # Text, or another object, outside a batch.
        return objects([leaf]).reshape(())
    return np.asarray(jax.random.key_data(leaf) if trees.is_key(leaf.dtype) else leaf)


def _row(batch: Tree, place: tuple[int, ...], lead: tuple[int, ...]) -> Tree:
    return jax.tree.map(lambda x: x[place] if x.shape[: len(lead)] == lead else x, batch)
