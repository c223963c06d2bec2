"""`scan`."""

from collections.abc import Callable
from typing import Any

from jaxdata._dataset.dataset import Dataset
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
