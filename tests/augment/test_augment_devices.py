"""Integer pixels are the same on an accelerator, which divides roughly and fuses products."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from augment_cases import CASES, seeds
from jax.extend.core import Literal

from jaxdata.augment import _exact
from jaxdata.augment._exact import cos_and_sin, exp, log, rounded_root

# The manual names these, which draw from a normal or a Beta distribution.
MAY_DIFFER = {"random_gaussian_noise", "aug_mix"}
APPROXIMATED = {"div", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tan", "pow", "erf_inv"}
MOVES = {"neg", "broadcast_in_dim", "reshape", "slice", "squeeze", "select_n", "stop_gradient"}
MENDED = ("divide", "rounded_root")


def is_exact_factor(atom):
    return isinstance(atom, Literal) and abs(np.frexp(np.float64(atom.val))[0]) in (0, 0.5)


def doubts(jaxpr, given=(), found=None):
    """The float equations, as a GPU would run them, whose last bit may not be a CPU's."""
    found = [] if found is None else found
    products = {var for var, is_product in zip(jaxpr.invars, given, strict=False) if is_product}
    for eqn in jaxpr.eqns:
        name, inner = eqn.primitive.name, list(jax.extend.core.jaxprs_in_params(eqn.params))
        if eqn.params.get("name") in MENDED:
            continue
        fed = [not isinstance(atom, Literal) and atom in products for atom in eqn.invars]
        for each in inner[-1:] if eqn.params.get("branches_platforms") else inner:
            made = doubts(each, fed[len(fed) - len(each.invars) :], found)[1]
            products.update(var for var, yes in zip(eqn.outvars, made, strict=False) if yes)
        if inner or not jnp.issubdtype(eqn.outvars[0].aval.dtype, np.floating):
            continue
        frames = eqn.source_info.traceback.frames
        exact = name in ("mul", "div") and any(map(is_exact_factor, eqn.invars[name == "div" :]))
        rough = name in APPROXIMATED
        if (rough and not exact) or name == "reduce_sum" or (name in ("add", "sub") and any(fed)):
            found.append((name, [f.function_name for f in frames if "jaxdata" in f.file_name][:2]))
        if (name in ("mul", "integer_pow") and not exact) or (name in MOVES and any(fed)):
            products.update(eqn.outvars)
    return found, [not isinstance(atom, Literal) and atom in products for atom in jaxpr.outvars]


@pytest.mark.slow(keep=20)
@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.makes_float], ids=lambda case: case.name
)
def test_no_step_towards_a_byte_is_left_to_the_device(case):
    images = np.zeros((2, *case.shape, 3), np.uint8)
    found, _ = doubts(jax.make_jaxpr(jax.vmap(case))(seeds(2), images).jaxpr)
    assert bool(found) == (case.name in MAY_DIFFER), found


@pytest.mark.parametrize("units", [-2, -1, 0, 1, 2])
def test_a_rough_division_is_mended(units):
    rng = np.random.default_rng(0)
    spread = rng.normal(size=(2, 100_000)) * 10 ** rng.uniform(-15, 15, (2, 100_000))
    edges = np.float32([1, 1 + 2**-23, 2 - 2**-23, 1.5, 3, 255])
    grids = [np.reshape(np.meshgrid(each, each), (2, -1)) for each in (edges, np.arange(1, 256))]
    top, bottom = np.hstack([spread, *grids]).astype(np.float32)

    def roughly(top, bottom):
        return ((top / bottom).view(np.int32) + units).view(np.float32)

    mended = jax.jit(_exact.mended_quotient, static_argnums=2)(top, bottom, roughly)
    np.testing.assert_array_equal(mended, top / bottom)


def test_zeros_and_infinities_divide_as_usual():
    top, bottom = np.float32([[0, 1, -1, np.inf, 1e38, 2], [3, 0, np.inf, 2, 1e-9, np.nan]])
    np.testing.assert_array_equal(_exact.mended_quotient(top, bottom), jnp.divide(top, bottom))


def test_the_series_are_as_good_as_float32():
    x = np.linspace(-80, 80, 10_001, dtype=np.float32)
    np.testing.assert_allclose(exp(x), np.exp(np.float64(x)), rtol=3e-7)
    np.testing.assert_allclose(log(np.exp(x)), np.log(np.float64(np.exp(x))), 4e-7)
    radians = np.radians(np.float64(x * 9))
    expected = np.cos(radians), np.sin(radians)
    np.testing.assert_allclose(cos_and_sin(x * 9), expected, atol=2e-7)
    assert cos_and_sin(np.float32(-270)).tolist() == [0, 1]
    squares = np.arange(0, 5000, 0.5, dtype=np.float32)
    np.testing.assert_array_equal(rounded_root(squares), np.sqrt(squares).round())
