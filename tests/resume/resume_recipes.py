"""Recipes whose states are stored in `version_*.json`, with the elements that follow them.

Later releases must go on reading those files, so they are never written again. Run as a script,
this restores a list of states from standard input.
"""

import json
import sys

import jax
import numpy as np

import jaxdata as jd

D = jd.Dataset


def keyed(key, x):
    return x, jax.random.key_data(key)


def drawn(rng, x):
    return x, rng.bit_generator.random_raw() % 1000


def generated(count):
    return D.from_generator(lambda: range(count))


def documents():
    return D.from_tensor_slices([list(range(n)) for n in range(1, 9)])


RECIPES = {
    "training": lambda: D.range(10).shuffle().repeat(2).random_map(keyed, seed=1).batch(3),
    "slices": lambda: D.range(30).split(0.8, 0.2, seed=3)[0].skip(1).shard(2, 1).take(7),
    "choices": lambda: D.range(9).select([8, 1, 4, 4, 2, 0]).sample([1, 2, 3, 0, 1, 1], seed=0),
    "joins": lambda: D.zip(
        D.range(3).concatenate(D.range(9)),
        D.sample_from_datasets([D.range(4).repeat(), D.range(50, 54).repeat()], [3, 1], seed=0),
    ).batch(2, drop_remainder=True),
    "packed": lambda: documents().shuffle(seed=0).pack(5),
    "buffer": lambda: generated(12).shuffle(1000, seed=0),
    "stream": lambda: (
        generated(12).filter(lambda x: x % 3 > 0, host=True).repeat(2).batch(3, pad_remainder=True)
    ),
}


def nested(shift=0):
    """Its state is stored in `version_2.json` alone."""

    def inner(i):
        fields = {"x": np.arange(4) / 8 + i + shift, "name": ["a", "b/c.png", "é", ""]}
        return D.from_tensor_slices(fields).shuffle(seed=0)["x"]

    return D.range(3).interleave(inner, 2)


def plain(elements):
    leaves = (jax.tree.leaves(element) for element in elements)
    return [[np.asarray(leaf).tolist() for leaf in each] for each in leaves]


def resumed(ds, state):
    it = iter(ds)
    it.set_state(state)
    return plain(it)


if __name__ == "__main__":
    built = {name: recipe() for name, recipe in RECIPES.items()}
    print(json.dumps([resumed(built[name], state) for name, state in json.load(sys.stdin)]))
