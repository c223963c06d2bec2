"""What random ops draw is even and independent, and `chain` keeps it so."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from augment_cases import seeds
from scipy import stats

from jaxdata import augment

COUNT = 36_000
UNLIKELY = 1e-5
KEYS = {
    "consecutive": lambda: seeds(COUNT),
    "first word only": lambda: jax.random.key_data(seeds(COUNT))[:, ::-1],
    "equal words": lambda: jax.random.key_data(seeds(COUNT))[:, np.array([1, 1])],
    "split": lambda: jax.random.split(jax.random.key(0), COUNT),
    "rbg": lambda: jax.vmap(functools.partial(jax.random.key, impl="rbg"))(np.arange(COUNT)),
}
BINS = {"crop": 9, "left_right": 2, "up_down": 2, "brightness": 16, "contrast": 16}


def binned_draws(key):
    """What each op draws from one key, read from its output, as a bin from 0 to `BINS[name]`."""
    places = (jnp.arange(4)[:, None] * 3 + jnp.arange(4)[None]).astype(jnp.uint8)
    pair = jnp.array([[0.0, 1.0]])
    delta = augment.random_brightness(key, pair, 8)[0, 0]
    factor = augment.random_contrast(key, pair, 2, 18)[0, 1] * 2 - 1
    draws = {
        "crop": augment.random_crop(key, places, (2, 2))[0, 0],
        "left_right": augment.random_flip_left_right(key, pair)[0, 0],
        "up_down": augment.random_flip_up_down(key, pair.T)[0, 0],
        "brightness": delta + 8,
        "contrast": factor - 2,
    }
    return {name: jnp.floor(draw).astype(jnp.int32) for name, draw in draws.items()}


def assert_even(draws, bins):
    """Every combination of values of the `draws` is there, and as common as any other."""
    counts = np.bincount(np.ravel_multi_index(draws, bins), minlength=np.prod(bins))
    assert counts.min() > 0
    assert stats.chisquare(counts).pvalue > UNLIKELY


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", KEYS)
def test_draws_are_even_and_independent_across_ops_and_across_keys(kind):
    draws = jax.device_get(jax.jit(jax.vmap(binned_draws))(KEYS[kind]()))
    for name, draw in draws.items():
        assert_even([draw], [BINS[name]])
        assert_even([draw[::2], draw[1::2]], [BINS[name]] * 2)
    for first, second in itertools.combinations(draws, 2):
        assert_even([draws[first], draws[second]], [BINS[first], BINS[second]])


def test_a_key_picks_the_same_window_whatever_the_dtype_and_channels():
    mask = np.arange(42).reshape(6, 7)
    image = np.float32(np.stack([mask] * 3, axis=-1))
    for key in seeds(5):
        window = augment.random_crop(key, image, (4, 5))
        np.testing.assert_array_equal(window[..., 0], augment.random_crop(key, mask, (4, 5)))


def record(key, x):
    return [*x, key]


class Recorder:
    def __call__(self, key, x):
        return record(key, x)


def record_with(key, x, unused):
    return record(key, x)


@pytest.mark.parametrize(
    "make_key", [jax.random.key, jax.random.PRNGKey, functools.partial(jax.random.key, impl="rbg")]
)
def test_chain_gives_each_kind_of_random_step_its_own_key(make_key):
    steps = [record, Recorder(), functools.partial(record_with, unused=0), jax.jit(record)]
    key = make_key(0)
    keys = augment.chain(*steps, list, augment.chain(record, record), record)(key, [])
    assert [(k.dtype, k.shape) for k in keys] == [(key.dtype, key.shape)] * 7
    assert len({jax.random.key_data(k).tobytes() for k in [key, *keys]}) == 8


def test_the_same_op_twice_in_a_chain_draws_independently():
    def draw(key, x):
        return [*x, binned_draws(key)["brightness"]]

    distort = augment.chain(draw, augment.chain(draw), draw)
    assert_even(jax.jit(jax.vmap(distort))(seeds(COUNT), []), [16] * 3)


def test_chain_runs_in_order_and_plain_steps_use_no_key():
    key = jax.random.key(0)
    assert augment.chain(lambda x: x + 1, functools.partial(pow, exp=2), int)(key, 2) == 9
    assert augment.chain()(key, 2) == 2
    assert augment.chain(list, record)(key, []) == augment.chain(record)(key, [])


def test_chain_is_named_for_its_steps():
    distort = augment.chain(Recorder(), augment.chain(functools.partial(record_with, unused=0)))
    assert distort.__name__ == distort.__qualname__ == "chain(Recorder, chain(record_with))"
