"""One case for each op, with a NumPy reference in float64. Every contract test reads this table."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import numpy as np

from jaxdata import augment


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    arguments: dict
    # reference(values, full_scale, result): what a random op drew is read back from its result.
    reference: Callable
    geometric: bool = False
    makes_float: bool = False
    # Arguments at which the op changes nothing.
    neutral: dict | None = None

    @property
    def is_random(self):
        return "key" in inspect.signature(getattr(augment, self.name)).parameters

    def __call__(self, key, x, **overrides):
        first = (key, x) if self.is_random else (x,)
        return getattr(augment, self.name)(*first, **(self.arguments | overrides))


def contrast(x, factor):
    mean = x.mean((0, 1))
    return (x - mean) * factor + mean


def standardize(x):
    return (x - x.mean()) / max(x.std(), x.size**-0.5)


def _nearest(candidates, result):
    return min(candidates, key=lambda candidate: np.abs(candidate - result).sum())


def _some_crop(x, scale, result):
    places = np.ndindex(x.shape[0] - 3, x.shape[1] - 4)
    return _nearest([x[top : top + 4, left : left + 5] for top, left in places], result)


def _some_brightness(x, scale, result):
    return x + np.clip((result - x).mean(), -0.1 * scale, 0.1 * scale)


def _some_contrast(x, scale, result):
    return _nearest([contrast(x, factor) for factor in np.linspace(0.3, 0.8, 2001)], result)


CASES = [
    Case("random_crop", {"size": (4, 5)}, _some_crop, geometric=True, neutral={"size": (6, 7)}),
    Case("flip_left_right", {}, lambda x, *_: x[:, ::-1], geometric=True),
    Case("flip_up_down", {}, lambda x, *_: x[::-1], geometric=True),
    Case("random_flip_left_right", {}, lambda x, _, y: _nearest([x, x[:, ::-1]], y), True),
    Case("random_flip_up_down", {}, lambda x, _, y: _nearest([x, x[::-1]], y), True),
    Case("adjust_brightness", {"delta": 0.4}, lambda x, s, _: x + 0.4 * s, neutral={"delta": 0.0}),
    Case("random_brightness", {"max_delta": 0.1}, _some_brightness, neutral={"max_delta": 0.0}),
    Case(
        "adjust_contrast",
        {"contrast_factor": 1.7},
        lambda x, *_: contrast(x, 1.7),
        neutral={"contrast_factor": 1.0},
    ),
    Case(
        "random_contrast",
        {"lower": 0.3, "upper": 0.8},
        _some_contrast,
        neutral={"lower": 1.0, "upper": 1.0},
    ),
    Case("per_image_standardization", {}, lambda x, *_: standardize(x), makes_float=True),
    Case("to_float", {}, lambda x, s, _: x / s, makes_float=True),
    Case(
        "normalize",
        {"mean": 0.4, "std": 0.25},
        lambda x, s, _: (x / s - 0.4) / 0.25,
        makes_float=True,
    ),
]


def make_images(shape, dtype):
    """Levels 30 to 225, so that the random cases never saturate; floats run from 0 to 1."""
    levels = np.random.default_rng(0).integers(30, 226, shape)
    return (levels if dtype == np.uint8 else levels / 255).astype(dtype)


def seeds(count):
    """The keys of consecutive seeds, which differ in few bits: the hardest input for a hash."""
    return jax.vmap(jax.random.key)(np.arange(count, dtype=np.uint32))
