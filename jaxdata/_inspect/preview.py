"""`show_examples`, and what `jaxdata preview` draws."""

import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._elements import trees
from jaxdata._elements.columns import objects
from jaxdata._elements.trees import Tree
from jaxdata._inspect import coordinates, fields, provenance
from jaxdata._verbs import checks, recipes

if TYPE_CHECKING:
    from PIL import Image

MOST_EXAMPLES = 1024


class Shown(NamedTuple):
    step: int
    origin: provenance.Provenance
    before: fields.Scene | None
    after: list[fields.Scene]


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
    picture = draw(examples(ds, count, epoch, step), f"epoch {epoch}, step {step}", columns)
    if out is not None:
        picture.save(os.path.expanduser(out))
    return picture


def examples(
    ds: Dataset, count: int, epoch: int, step: int, *, one_batch: bool = False
) -> list[Shown]:
    stage = Dataset._stage_of(ds, "show_examples")
    if checks.integer(count, "count", 1) > MOST_EXAMPLES:
        raise ValueError(f"count must be at most {MOST_EXAMPLES}. Got {count}.")
    if stage.length is not None and checks.integer(step, "step", 0) >= stage.length:
        raise ValueError(
            f"There is no step {step}: an epoch has {stage.length}, counted from 0. "
            "For a later epoch, give its number, and the step within it."
        )
    for each in recipes.maps(stage, host=False):
        coordinates.check(each)
    names, shown = ds.class_names, []
    rows = list(itertools.islice(_rows(ds, epoch, step, one_batch), count))
    if not rows:
        raise ValueError(f"The stream ends before step {step}.")
    before = _before(ds, epoch, step, len(rows))
    for position, place, example in rows:
        if not (after := fields.scenes(example, names)):
            raise ValueError(
                f"There is no image to draw in {ds._spec()}. An image has the shape (H, W) or "
                "(H, W, C) in each example."
            )
        origin = provenance.trace(stage, epoch, position, place)
        if stage.is_stream and stage.is_padded:
            origin = origin._replace(is_padding=bool(fields.valid_rows(example) == np.False_))
        shown.append(Shown(position, origin, before.get((position, place)), after))
    return shown


def _before(ds: Dataset, epoch: int, step: int, count: int) -> dict[Any, fields.Scene]:
    """The examples before augmentation, by step and place: their first form with an image."""
    for replay in provenance.replays(ds._stage):
        found = {}
        for position, place, row in itertools.islice(_rows(Dataset(replay), epoch, step), count):
            if scenes := fields.scenes(provenance.unboxed(row), ds.class_names):
                found[position, place] = scenes[0]
        if found:
            return found
    return {}


def _rows(
    ds: Dataset, epoch: int, step: int, one_batch: bool = False
) -> Iterator[tuple[int, tuple[int, ...], Tree]]:
    """Each example as it is delivered, with its step and its place in the batch."""
    axes = provenance.batch_axes(ds._stage)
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


def draw(shown: list[Shown], title: str, columns: int) -> "Image.Image":
    from jaxdata._inspect import drawing  # It imports Pillow.

    compares = any(each.before for each in shown)
    views = max(len(each.after) for each in shown)
    names = ["before"] * compares
    names += [f"view {i + 1}" for i in range(views)] if views > 1 else ["after" * compares]
    cells = []
    for each in shown:
        _, record, is_padding = each.origin
        note = "padding" if is_padding else "" if record is None else f"#{record}"
        scenes = [*[each.before] * compares, *each.after, *[None] * (views - len(each.after))]
        cells.append(drawing.Cell(note, scenes))
    return drawing.sheet(title, names, cells, checks.integer(columns, "columns", 1))
