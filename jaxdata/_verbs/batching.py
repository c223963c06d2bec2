"""Whether the elements that reach a map are batches, and of what sizes."""

from collections.abc import Container
from typing import NamedTuple

import jax

from jaxdata import _batch_check
from jaxdata._elements.trees import Tree
from jaxdata._image_fields import shape_of
from jaxdata._verbs import stages, streams
from jaxdata._verbs.stages import Stage


class Batching(NamedTuple):
    sizes: Container[int]
    untouched: bool
    """Whether every field is as `batch` made it."""

    def given(self, element: Tree) -> _batch_check.Given:
        shapes = map(shape_of, jax.tree.leaves(element))
        batched = frozenset(shape for shape in shapes if shape and shape[0] in self.sizes)
        return _batch_check.Given(batched, self.untouched)


def of(stage: Stage, undone: int = 0) -> Batching | None:
    """`undone` counts the calls of `unbatch` below."""
    match stage:
        case stages.Batch() if not undone:
            # The last batch's size is not asked for, since that may mean counting the elements.
            least = stage.size if stage.drop or stage.pad else 1
            return Batching(range(least, stage.size + 1), True)
        case streams.Buckets() if not undone:
            return Batching(range(1, max(stage.sizes) + 1), True)
        case stages.Batch() | streams.Buckets():
            undone -= 1
        case streams.Unbatch():
            undone += 1
    origin = stage.origin if isinstance(stage, stages.Read) else None
    above = [of(parent, undone) for parent in ((origin,) if origin else stage.parents)]
    found = next(filter(None, above), None)
    changes = isinstance(stage, stages.Map) and not stage.function.beside
    if found and (changes or isinstance(stage, streams.Interleave) or not all(above)):
        return found._replace(untouched=False)
    return found
