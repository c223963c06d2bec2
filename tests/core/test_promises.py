"""Users' runs depend on these orders and key bits. A change here breaks a promise."""

import jax
import pytest
from recipes import values

from jaxdata import Dataset


def bits(key, _):
    return jax.random.key_data(key)


def raw(rng, _):
    return rng.bit_generator.random_raw() % 10**9


ONE = Dataset.range(1).random_map(bits, seed=1)
TWO = Dataset.range(2)


@pytest.mark.parametrize(
    ("ds", "epoch", "expected"),
    [
        (Dataset.range(10).shuffle(seed=0), 0, [2, 8, 0, 1, 3, 7, 6, 4, 5, 9]),
        (Dataset.range(10).shuffle(seed=0), 1, [9, 5, 1, 2, 8, 6, 3, 0, 4, 7]),
        (Dataset.range(2000).shuffle(seed=7).take(4), 2, [1966, 609, 1960, 964]),
        (Dataset.range(10**9).shuffle(seed=7).take(2), 0, [478661790, 155383494]),
        (Dataset.range(4).shuffle(seed=0).repeat(2), 0, [1, 3, 0, 2, 0, 2, 1, 3]),
        (Dataset.range(4).repeat(2).shuffle(seed=0), 0, [1, 3, 0, 2, 0, 2, 1, 3]),
        (Dataset.range(10).split(0.5, 0.5, seed=0)[0], 0, [0, 4, 1, 9, 7]),
        (TWO.random_map(bits, seed=1), 0, [[498653833, 2456739032], [404931794, 134364472]]),
        (ONE, 1, [[3423661753, 236655042]]),
        (ONE.repeat(2), 0, [[3658831532, 410989423], [3037453107, 137252873]]),
        (ONE.random_map(bits, seed=1), 0, [[3951505357, 1752497983]]),
        (TWO.shard(2, 1).random_map(bits, seed=1), 0, [[303138598, 3024662738]]),
        (TWO.random_map(raw, seed=1, host=True), 0, [740095948, 12721769]),
    ],
)
def test_orders_and_keys_are_pinned(ds, epoch, expected):
    assert values(ds.iterator(epoch)) == expected
