"""Random recipes in lanes, against a model that runs each lane as a plain generator."""

import collections
import itertools
import json
import random

import numpy as np
import pytest
from lane_files import ListFiles, numbered

from jaxdata._verbs import hashing


def fold(*words):
    return int(hashing.fold(*words)[0])


def permutation(count, key):
    return hashing.permute(np.arange(count), count, np.array([key], np.uint64)).tolist()


def dealt(lists, lane, lanes, epoch, seed, anew):
    key = fold(hashing.DEAL, seed or 0, epoch if anew else 0)
    offset = key if anew else 0
    order = permutation(len(lists), key) if anew or seed is not None else range(len(lists))
    if len(lists) >= lanes:
        own = order[(lane + offset) % lanes :: lanes]
        return [x for file in (sorted(own) if seed is None else own) for x in lists[file]]
    place = lane * len(lists) // lanes
    sharers = [other for other in range(lanes) if other * len(lists) // lanes == place]
    return lists[order[place]][(lane + offset) % len(sharers) :: len(sharers)]


def shuffled(items, size, seed, epoch):
    held, count = [], 0
    for count, item in enumerate(items, 1):
        if len(held) < size:
            held.append(item)
        else:
            slot = fold(hashing.BUFFER, seed, epoch, count - 1) % size
            yield held[slot]
            held[slot] = item
    if held:
        order = permutation(len(held), fold(hashing.BUFFER, seed, epoch, count, 0))
        yield from (held[slot] for slot in order)


def model(lists, verbs, lane, lanes, epoch, seed=None, anew=False):
    if not verbs:
        return iter(dealt(lists, lane, lanes, epoch, seed, anew))
    *earlier, (verb, n) = verbs

    def above(epoch=epoch, seed=seed, anew=anew):
        return model(lists, earlier, lane, lanes, epoch, seed, anew)

    if verb == "repeat":
        numbers = itertools.count() if n is None else range(n)
        return (x for r in numbers for x in above(fold(hashing.REPEAT, epoch, r), anew=True))
    if verb == "shuffle":
        return shuffled(above(seed=n, anew=True), n, fold(hashing.LANE, n, lane), epoch)
    if verb == "filter":
        return (x for x in above() if x % n)
    if verb == "twice":
        return (y for x in above() for y in (x, x + 500))
    return (x + n for x in above())


def built(ds, verbs):
    for verb, n in verbs:
        ds = {
            "repeat": lambda ds, n: ds.repeat(n),
            "shuffle": lambda ds, n: ds.shuffle(n, seed=n),
            "filter": lambda ds, n: ds.filter(lambda x: x % n != 0, host=True),
            "twice": lambda ds, _: ds.map(lambda x: [x, x + 500], host=True).unbatch(),
            "add": lambda ds, n: ds.map(lambda x: x + n, host=True),
        }[verb](ds, n)
    return ds


@pytest.mark.slow(keep=8)
@pytest.mark.parametrize("case", range(40))
def test_batches_and_resumes_are_those_of_the_model(case):
    rng = random.Random(case)
    lanes, rows, endless = rng.choice([1, 2, 3, 5, 8]), rng.randint(1, 4), rng.random() < 0.4
    lists = numbered([rng.choice([0, 1, 4, 9, 30]) for _ in range(rng.randint(0, 11))] + [12])
    choices = [("shuffle", 4), ("shuffle", 7), ("filter", 3), ("twice", 0), ("add", 3)]
    verbs = rng.choices([*choices, ("repeat", 2)], k=rng.randint(0, 4))
    if endless:
        verbs = [verb for verb in verbs if verb[0] != "repeat"]
        verbs.insert(rng.randint(0, len(verbs)), ("repeat", None))
    ds = built(ListFiles(lists, rng.choice([1, 3, 50])).ds, verbs)
    ds = ds.batch(lanes * rows, pad_remainder=True, lanes=lanes).take(8 if endless else -1)

    each = [model(lists, verbs, lane, lanes, 0) for lane in range(lanes)]
    steps = iter(lambda: [[*itertools.islice(lane, rows)] for lane in each], [[]] * lanes)
    expected = list(itertools.islice(steps, 8 if endless else None))

    def real(batch):
        pairs = zip(*(part.reshape(lanes, rows) for part in batch), strict=True)
        return [values[valid].tolist() for values, valid in pairs]

    iterator, batches, states = ds.as_numpy_iterator(), [], []
    for batch in iterator:
        batches.append(batch)
        states.append(json.dumps(iterator.get_state()))
    assert [*map(real, batches)] == expected
    if not endless:
        seen = collections.Counter(x for step in expected for lane in step for x in lane)
        assert seen == collections.Counter(model(lists, verbs, 0, 1, 0))
    for stop in rng.sample(range(len(states)), min(3, len(states))):
        resumed = ds.as_numpy_iterator()
        resumed.set_state(json.loads(states[stop]))
        np.testing.assert_equal(list(resumed), batches[stop + 1 :])
