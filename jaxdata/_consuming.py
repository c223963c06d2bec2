"""`scan` and `as_numpy`: the functions that take a Dataset and run it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._iterator.iterator import Iterator
from jaxdata._verbs import checks


def scan(step: Callable[[Any, Any], tuple[Any, Any]], init: Any, ds: Any) -> tuple[Any, Any]:
    """`jax.lax.scan(step, init, batches)`, over the next epoch of a Dataset or the rest of an
    iterator.

    For resident data, gathering, augmenting and the step are one compiled loop. Other data is
    scanned in chunks. The step gets arrays only. Pass the same `step` each time, as with `jit`.

    >>> total, sizes = scan(lambda t, x: (t + x.sum(), len(x)), 0, Dataset.range(5).batch(2))
    >>> int(total), sizes.tolist()
    (10, [2, 2, 1])
    """
    checks.function(step, "scan")
    if isinstance(ds, Dataset):
        with iter(ds) as iterator:
            return iterator._scan(step, init)
    if not isinstance(ds, Iterator) or ds._run.target.numpy:
        raise TypeError(f"scan takes a Dataset, or an iterator of its arrays. Got {ds!r}.")
    return ds._scan(step, init)


class NumpyElements:
    """A Dataset's elements in NumPy. Each `iter()` starts the next epoch."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator:
        return self._dataset.as_numpy_iterator()

    def __len__(self) -> int:
        return len(self._dataset)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"as_numpy({self._dataset!r})"


def as_numpy(data: Any) -> Any:
    """Makes a Dataset give NumPy arrays, or converts each Dataset and array in a tree.

    float64 and int64 are kept where no device map computed with them.

    >>> [int(x) for x in as_numpy(Dataset.range(2**40, 2**40 + 2))]
    [1099511627776, 1099511627777]
    """
    if isinstance(data, NumpyElements):
        return data
    if isinstance(data, Dataset):
        return NumpyElements(data)
    if isinstance(data, Iterator):
        raise TypeError("as_numpy takes the Dataset, not an iterator over it.")
    if isinstance(data, jax.Array):
        return np.array(data)
    if type(data) is dict:  # jax.tree.map would sort the keys.
        return {key: as_numpy(value) for key, value in data.items()}
    children, treedef = jax.tree.flatten(data, is_leaf=lambda node: node is not data)
    if len(children) == 1 and children[0] is data:
        return data
    return treedef.unflatten(map(as_numpy, children))
