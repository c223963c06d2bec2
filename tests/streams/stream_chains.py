"""Seeded random chains of verbs. Each step can be run by jaxdata, by tf.data, or on a list."""

import bisect
import collections
import itertools
import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxdata as jd


class Step(NamedTuple):
    name: str
    model: Callable[[list], list]
    build: Callable[[Any, Any], Any]
    """From a Dataset and its `Library` to a Dataset."""
    rank: int
    uniform: bool
    """Whether all elements have one shape."""


class Jaxdata:
    def __init__(self):
        self.Dataset, self.cut = jd.Dataset, {"allow_overlap": True}

    def generated(self, count):
        return jd.Dataset.from_generator(lambda: range(count))

    def total(self, x):
        return x.sum()

    def length(self, x):
        return len(x)

    def arange(self, n):
        return np.arange(n)

    def call(self, verb, fn, host):
        return verb(fn, host=host)

    def checked(self, x, sound):
        if not sound:
            raise KeyError("a bad element")
        return x


def _padded(rows, value, length=None):
    shape = np.max([row.shape for row in rows], axis=0) if length is None else [length]
    return np.stack(
        [
            np.pad(r, [(0, n) for n in np.subtract(shape, r.shape)], constant_values=value)
            for r in rows
        ]
    )


def _groups(rows, size, drop):
    stop = len(rows) - (size - 1) * drop
    return [rows[start : start + size] for start in range(0, stop, size)]


def _buckets(rows, boundaries, sizes, to_boundary, drop):
    held, done = collections.defaultdict(list), []
    for row in rows:
        bucket = bisect.bisect_right(boundaries, len(row))
        held[bucket].append(row)
        if len(held[bucket]) == sizes[bucket]:
            done.append((bucket, held.pop(bucket)))
    done += [] if drop else sorted(held.items())
    return [_padded(batch, 0, boundaries[b] - 1 if to_boundary else None) for b, batch in done]


def _interleaved(inners, cycle, block):
    waiting, slots, out = collections.deque(inners), [None] * cycle, []
    for turn in itertools.cycle(range(cycle)):
        if slots[turn] is None and waiting:
            slots[turn] = iter(waiting.popleft())
        if not any(slots):
            return out
        taken = list(itertools.islice(slots[turn] or (), block))
        out += taken
        if len(taken) < block:
            slots[turn] = None


def _steps(rng, rank, uniform, count):
    """Every step that suits `count` elements of this kind."""
    n, m, k = rng.randint(2, 5), rng.randint(1, 3), rng.randint(0, count + 2)
    drop, host = rng.random() < 0.4, not uniform or rng.random() < 0.7

    def step(name, model, build, rank=rank, uniform=uniform):
        return Step(
            f"{name}[n={n} m={m} k={k} drop={drop} host={host}]", model, build, rank, uniform
        )

    def nested(lib):
        return lambda x: lib.Dataset.range(lib.total(x) % 7, 7).concatenate(
            lib.Dataset.range(lib.total(x) % 2)
        )

    def inners(rows):
        return [[np.int64(i) for i in [*range(x.sum() % 7, 7), *range(x.sum() % 2)]] for x in rows]

    yield step(
        "map",
        lambda rows: [(x * n + m) % 97 for x in rows],
        lambda ds, lib: lib.call(ds.map, lambda x: (x * n + m) % 97, host),
    )
    yield step(
        "filter",
        lambda rows: [x for x in rows if x.sum() % n != 1],
        lambda ds, lib: lib.call(ds.filter, lambda x: lib.total(x) % n != 1, host),
    )
    yield step(
        "take_while",
        lambda rows: list(itertools.takewhile(lambda x: x.sum() % 23 != 17, rows)),
        lambda ds, lib: lib.call(ds.take_while, lambda x: lib.total(x) % 23 != 17, host),
    )
    yield step(
        "ignore_errors",
        lambda rows: [x for x in rows if x.sum() % 11 != 5],
        lambda ds, lib: lib.call(
            ds.map, lambda x: lib.checked(x, lib.total(x) % 11 != 5), True
        ).ignore_errors(),
    )
    yield step("take", lambda rows: rows[:k], lambda ds, _: ds.take(k))
    yield step("skip", lambda rows: rows[k // 3 :], lambda ds, lib: ds.skip(k // 3, **lib.cut))
    yield step(
        "shard", lambda rows: rows[k % m :: m], lambda ds, lib: ds.shard(m, k % m, **lib.cut)
    )
    yield step("repeat", lambda rows: rows * m, lambda ds, _: ds.repeat(m))
    yield step("prefetch", list, lambda ds, _: ds.prefetch(n))
    yield step(
        "concatenate", lambda rows: rows[:n] + rows, lambda ds, _: ds.take(n).concatenate(ds)
    )
    yield step(
        "enumerate",
        lambda rows: [x + i for i, x in enumerate(rows, n)],
        lambda ds, lib: lib.call(ds.enumerate(n).map, lambda i, x: x + i, host),
    )
    yield step(
        "zip",
        lambda rows: [x + i for x, i in zip(rows, range(k + 5), strict=False)],
        lambda ds, lib: lib.call(
            lib.Dataset.zip((ds, lib.generated(k + 5) if drop else lib.Dataset.range(k + 5))).map,
            lambda x, i: x + i,
            host,
        ),
    )
    yield step(
        "sequences",
        lambda rows: [np.arange(x.sum() % 7) + m for x in rows],
        lambda ds, lib: lib.call(ds.map, lambda x: lib.arange(lib.total(x) % 7) + m, True),
        1,
        False,
    )
    if count < 20:
        yield step(
            "flat_map",
            lambda rows: list(itertools.chain(*inners(rows))),
            lambda ds, lib: ds.flat_map(nested(lib)),
            0,
            True,
        )
        yield step(
            "interleave",
            lambda rows: _interleaved(inners(rows), n - 1, m),
            lambda ds, lib: ds.interleave(nested(lib), n - 1, m),
            0,
            True,
        )
    if count:
        yield step("cache", list, lambda ds, _: ds.cache())
        yield step(
            "endless", lambda rows: (rows * (k + 3))[: k + 3], lambda ds, _: ds.repeat().take(k + 3)
        )
    if uniform and rank < 3:
        yield from 2 * [
            step(
                "batch",
                lambda rows: [np.stack(group) for group in _groups(rows, n, drop)],
                lambda ds, _: ds.batch(n, drop),
                rank + 1,
                drop,
            )
        ]
    if rank:
        yield from 2 * [
            step(
                "unbatch",
                lambda rows: [row for batch in rows for row in batch],
                lambda ds, _: ds.unbatch(),
                rank - 1,
                uniform or rank == 1,
            )
        ]
    if 1 <= rank < 3:
        yield from 2 * [
            step(
                "padded_batch",
                lambda rows: [_padded(group, m) for group in _groups(rows, n, drop)],
                lambda ds, _: ds.padded_batch(n, None, np.int64(m), drop),
                rank + 1,
                False,
            )
        ]
    if rank == 1:
        bounds, sizes, whole = [m + 1, 5, 12], [n, m, 2, 1], k % 2 == 0
        yield from 3 * [
            step(
                "bucket_by_sequence_length",
                lambda rows: _buckets(rows, bounds, sizes, whole, drop),
                lambda ds, lib: ds.bucket_by_sequence_length(
                    lib.length, bounds, sizes, [None], None, whole, drop_remainder=drop
                ),
                2,
                False,
            )
        ]


def _random_steps(rng, rank, uniform):
    """Steps that tf.data lacks or draws otherwise. Their models only keep the count about right."""
    n, seed = rng.randint(2, 9), rng.choice([None, 1, 2])

    def step(name, build, rank=rank, uniform=uniform):
        def model(rows):
            return [np.resize(row, n) for row in rows] if name in ("pack", "pad_to") else rows

        return Step(f"{name}[n={n} seed={seed}]", model, lambda ds, _: build(ds), rank, uniform)

    yield from 4 * [step("shuffle", lambda ds: ds.shuffle(n * n // 3, seed))]
    yield step(
        "random_map", lambda ds: ds.random_map(lambda r, x: x + r.integers(9), seed=seed, host=True)
    )
    yield from 2 * [
        step(
            "sample_from_datasets",
            lambda ds: jd.Dataset.sample_from_datasets([ds, ds.take(n)], [n, 3], seed, n > 7),
        )
    ]
    yield step(
        "inner_shuffle",
        lambda ds: ds.flat_map(lambda x: jd.Dataset.from_tensors(x).repeat(2).shuffle()).take(25),
    )
    if rank == 1:
        yield from 5 * [step("pack", lambda ds: ds.pack(n)["tokens"], 1, True)]
        yield step("pad_to", lambda ds: ds.pad_to(n).map(lambda x, _: x, host=True), 1, True)


class Chain:
    def __init__(self, seed, draws=False):
        """With `draws`, random verbs take part, and `expected` means nothing."""
        rng = random.Random(seed)
        self._count, self._generated = rng.randint(5, 12 if draws else 30), rng.random() < 0.6
        self.expected = [np.int64(i) for i in range(self._count)]
        self.steps, rank, uniform = [], 0, True
        for _ in range(rng.randint(2, 7)):
            choices = list(_steps(rng, rank, uniform, len(self.expected)))
            if draws:  # After draws, nobody knows if there is any element left.
                needy = ("cache", "endless", "ignore_errors") if self.steps else ()
                choices = [step for step in choices if not step.name.startswith(needy)]
                choices += _random_steps(rng, rank, uniform)
            step = rng.choice(choices)
            made = step.model(self.expected)
            # Where every element fails, jaxdata raises on purpose.
            if len(made) <= (20 if draws else 60) and (
                made or not step.name.startswith("ignore_errors")
            ):
                self.steps.append(step)
                self.expected, rank, uniform = made, step.rank, step.uniform

    def build(self, lib=None):
        lib = lib or Jaxdata()
        ds = lib.generated(self._count) if self._generated else lib.Dataset.range(self._count)
        for step in self.steps:
            ds = step.build(ds, lib)
        return ds

    def __repr__(self):
        source = f"{'from_generator' if self._generated else 'range'}({self._count})"
        return " . ".join([source, *(step.name for step in self.steps)])


def plain(elements):
    """Each array as its shape and its values, since empty lists hide shapes."""
    return [jax.tree.map(lambda x: [np.shape(x), np.asarray(x).tolist()], e) for e in elements]


def run(iterator):
    elements, states = [], [json.dumps(iterator.get_state())]
    for element in iterator:
        elements += plain([element])
        states.append(json.dumps(iterator.get_state()))
    return elements, states
