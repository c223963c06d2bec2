import functools

import jax
import numpy as np
import pytest
import record_timm

from jaxdata import augment
from jaxdata.augment._geometry import sampling
from jaxdata.augment._policies import automatic
from jaxdata.augment._policies.steps import Op

OPS = {op.name.replace("_", ""): op for op in Op} | {"SOLARIZEADD": automatic.SOLARIZE_ADD}
RECORDED = dict(np.load(record_timm.FILE))
pytestmark = pytest.mark.slow


@functools.partial(jax.jit, static_argnums=0)
def stepped(method, which, level):
    source = sampling.canvas(record_timm.picture(), "bilinear", "constant", 128 / 255, 0)
    source = source._replace(method=sampling.PILLOWS[method])
    return automatic.timm_step(source, which, abs(level), level < 0, np.float32(255), True).image


@pytest.mark.parametrize("case", RECORDED)
def test_each_op_is_timms(case):
    name, method = case.split()
    which = OPS[name.removesuffix("Increasing").removesuffix("Rel").upper()]
    for level, expected in zip(record_timm.LEVELS, RECORDED[case], strict=True):
        found = stepped(method, np.int32(which), np.float32(level))
        np.testing.assert_allclose(np.int32(found), np.int32(expected), atol=1)


def test_the_draws_are_timms(monkeypatch):
    def drawn(key):
        steps = []
        monkeypatch.setattr(
            automatic, "timm_step", lambda source, *draws: steps.append(draws) or source
        )
        augment.timm_rand_augment(key, record_timm.picture())
        return [(which, level, negative, chosen) for which, level, negative, _, chosen in steps]

    first, second = jax.vmap(drawn)(jax.random.split(jax.random.key(0), 15_000))
    which, level, negative, chosen = first
    assert len(RECORDED) == 2 * 15
    np.testing.assert_allclose(np.bincount(which), [1000] * 15, atol=120)
    assert (level.max(), np.median(level)) == pytest.approx((10, 9), abs=0.02)
    assert level.std() == pytest.approx(0.49, abs=0.02)
    assert (negative.mean(), chosen.mean()) == pytest.approx((0.5, 0.5), abs=0.02)
    assert (which == second[0]).mean() == pytest.approx(1 / 15, abs=0.01)
