"""Random chains of verbs give what plain Python lists do."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recipes import numbers, plain, values

import jaxdata as jd
from jaxdata import Dataset

SIZE = st.integers(1, 5)
VERBS = "map host batch drop repeat take skip shard concatenate zip enumerate select shuffle ahead"
STEPS = st.lists(st.tuples(st.sampled_from(VERBS.split()), SIZE), max_size=6)


def add(items, amount):
    return [(np.asarray(item) + amount).tolist() for item in items]


def step(ds, items, verb, n):
    """Applies one verb to a Dataset, and to the list that models it."""
    if verb in ("map", "host"):
        return ds.map(lambda x: x + n, host=verb == "host"), add(items, n)
    if verb in ("batch", "drop") and len({np.shape(item) for item in items}) <= 1:
        groups = [items[i : i + n] for i in range(0, len(items), n)]
        return ds.batch(n, verb == "drop"), [g for g in groups if len(g) == n or verb == "batch"]
    if verb == "repeat":
        return ds.repeat(n), items * n
    if verb == "take":
        return ds.take(3 * n), items[: 3 * n]
    if verb == "skip":
        return ds.skip(n), items[n:]
    if verb == "shard":
        return ds.shard(n, n // 2), items[n // 2 :: n]
    if verb == "concatenate":
        return ds.concatenate(ds.map(lambda x: x + 100).take(n)), items + add(items, 100)[:n]
    if verb == "zip":
        zipped = Dataset.zip(ds, Dataset.range(n).repeat()).map(lambda x, i: x + i)
        return zipped, [add([item], i % n)[0] for i, item in enumerate(items)]
    if verb == "enumerate":
        counted = ds.enumerate(n).map(lambda i, x: x + i)
        return counted, [add([item], i)[0] for i, item in enumerate(items, n)]
    if verb == "select":
        chosen = [i * n % len(items) for i in range(len(items))]
        return ds.select(chosen), [items[i] for i in chosen]
    if verb == "shuffle":
        flat = ds.select(np.arange(len(items)))
        order = values(numbers(len(items)).shuffle(None, n, False))
        return flat.shuffle(None, n, False), [items[i] for i in order]
    return ds.prefetch(n), items


@settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(st.integers(0, 40), st.sampled_from(["stored", "range", "foreign"]), STEPS)
def test_random_chains(length, source, steps):
    items = list(range(length))
    ds = {
        "stored": numbers(length),
        "range": Dataset.range(length),
        "foreign": Dataset.from_source(items.copy()),
    }[source]
    for verb, n in steps:
        ds, items = step(ds, items, verb, n)
    assert len(ds) == len(items)
    assert values(ds) == items
    assert values(jd.as_numpy(ds)) == items
    if items:
        middle = len(items) // 2
        assert plain(ds[middle]) == items[middle]
        assert values(ds.iterator(start=middle)) == items[middle:]
        shape = ds.element_spec.shape
        for item in items:
            assert all(n in (None, size) for n, size in zip(shape, np.shape(item), strict=True))
