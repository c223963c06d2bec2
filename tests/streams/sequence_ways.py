"""Documents as stored sequences, as a stream, and from a host map."""

import jax
import pytest

import jaxdata as jd

D = jd.Dataset
WAYS = {
    "stored": D.from_tensor_slices,
    "generated": lambda rows: D.from_generator(lambda: rows),
    "mapped": lambda rows: D.range(len(rows)).map(lambda i: rows[i], host=True),
}
each_way = pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)


def values(ds):
    return [jax.tree.map(lambda leaf: leaf.tolist(), e) for e in ds.as_numpy_iterator()]
