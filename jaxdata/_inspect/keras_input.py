"""`as_keras`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._elements import trees
from jaxdata._elements.trees import Tree
from jaxdata._verbs import recipes, route

Fields = str | Sequence[str] | None
# Before it starts, Keras takes a batch to build the model, and on an accelerator one more.
_PEEKED = 2


def as_keras(ds: Dataset, x: Fields = None, y: Fields = None) -> Any:
    """A `keras.utils.PyDataset` of the batches, for `fit`, `evaluate` and `predict` in Keras 3.

    Batches keep their devices and their order, and each Keras epoch starts the Dataset's next one.
    Rows that `pad_remainder` added are removed, so that no metric counts them.

    Args:
        ds: Batches of `(x, y)`, `(x, y, sample_weight)`, dicts, or bare inputs. A dataset that
            never ends needs `steps_per_epoch`.
        x: For dicts, the input's field, or a list of them for a dict of inputs. By default, every
            field of numbers but `y`.
        y: The same for the target. By default "label", if there is one.
    """
    stage = Dataset._stage_of(ds, "as_keras")
    if stage.length is None and not stage.endless:
        raise ValueError(
            "Keras needs the number of batches, and a stream has none. Call cache() before "
            "batch, or repeat() and pass steps_per_epoch."
        )
    batches = _adapter()(ds, x, y)
    batches._arranged(ds._spec())  # A wrong field is reported now.
    return batches


@functools.cache
def _adapter() -> type:
    try:
        import keras
    except ImportError as error:
        raise ImportError(
            "as_keras needs Keras 3 on JAX: pip install keras, and set KERAS_BACKEND=jax."
        ) from error
    return type("KerasBatches", (_Batches, keras.utils.PyDataset), {})


class _Batches:
    """Within an epoch it ignores Keras' shuffled indices, which would defeat prefetching."""

    def __init__(self, ds: Dataset, x: Fields, y: Fields) -> None:
        super().__init__()
        self._ds, self._x, self._y = ds, x, y
        self._padded = ds._stage.is_padded
        self._pass: Any = None
        self._epoch: int | None = None
        self._served, self._in_epoch = 0, False

    @property
    def num_batches(self) -> int | None:
        # Keras asks as it starts a pass. With `steps_per_epoch`, a pass spans several epochs.
        self._restart()
        return self._ds._stage.length

    def on_epoch_begin(self) -> None:
        self._in_epoch = True

    def on_epoch_end(self) -> None:
        self._in_epoch = False

    def __len__(self) -> int:
        return len(self._ds)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return map(self._converted, self._ds)

    def __getitem__(self, index: int) -> Any:
        if not self._in_epoch:
            return self._converted(self._ds[index])
        if self._served == self._ds._stage.length:
            self._restart()
        if self._epoch is None:
            self._epoch = recipes.next_epoch(self._ds._stage)
        if self._pass is None:
            self._pass = self._ds.iterator(self._epoch)
        self._served += 1
        return self._converted(next(self._pass))

    def _restart(self) -> None:
        """Ends the pass. One that Keras only peeked at does not count as an epoch."""
        if self._pass is not None:
            self._pass.close()
        if self._served > _PEEKED or self._served == self._ds._stage.length:
            self._epoch = None
        self._pass, self._served = None, 0

    def _converted(self, batch: Tree) -> Any:
        arranged, valid = self._arranged(batch)
        if valid is None or (real := np.asarray(valid)).all():
            return arranged
        return jax.tree.map(lambda leaf: np.asarray(leaf)[real], arranged)

    def _arranged(self, batch: Tree) -> tuple[tuple[Any, ...], Any]:
        """What Keras takes, and the mask of real rows if there is one."""
        if isinstance(batch, dict):
            fields = trees.prune(batch, _is_numeric)
            valid = fields.pop(route.VALID, None) if self._padded else None
            y = self._y or ("label" if "label" in fields else ())
            others = [name for name in fields if name not in ([y] if isinstance(y, str) else y)]
            x = self._x or (others[0] if len(others) == 1 else others)
            return tuple(_picked(fields, names) for names in ((x, y) if y else (x,))), valid
        if self._x or self._y:
            raise TypeError("x and y name the fields of a dict, and these batches are not dicts.")
        items = tuple(batch) if isinstance(batch, tuple) else (batch,)
        masked = self._padded and getattr(items[-1], "dtype", None) == np.bool_
        if len(items) - masked > 3:
            raise ValueError(f"Keras takes (x, y, sample_weight) at most. Got {len(items)} items.")
        return (items[:-1], items[-1]) if masked else (items, None)


def _is_numeric(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and trees.is_numeric(leaf.dtype)


def _picked(fields: dict[str, Any], names: str | Sequence[str]) -> Any:
    if isinstance(names, str):
        return route.pick_field(fields, names)
    return {name: route.pick_field(fields, name) for name in names}
