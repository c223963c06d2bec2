"""A device map uses the values that its function referred to when `map` was called."""

import functools
import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from recipes import numbers, values

from jaxdata import Dataset, augment

STEP = 1


def add_step(x):
    return x + STEP


def test_loop_variables_are_bound_at_map():
    labelled = [numbers(1).map(lambda x: (x, label)) for label in range(3)]  # noqa: B023
    assert [values(ds) for ds in labelled] == [[(0, 0)], [(0, 1)], [(0, 2)]]


def test_globals_of_helpers_are_bound_at_map(monkeypatch):
    ds = numbers(1).map(lambda x: add_step(x))
    chained = numbers(1).random_map(augment.chain(add_step))
    monkeypatch.setitem(globals(), "STEP", 10)
    assert values(ds) == values(chained) == [1]
    assert values(ds.map(add_step)) == [11]


def test_a_counter_and_a_name_defined_later_still_work():
    traces = 0

    def fn(x):
        nonlocal traces
        traces += 1
        return later(x)

    ds = numbers(2).map(fn)
    later = jnp.negative
    assert (values(ds), traces) == ([0, -1], 1)


def test_a_numpy_generator_in_a_device_map_is_refused():
    rng = np.random.default_rng(0)
    for fn in (lambda x: x + rng.normal(), lambda x: x + np.random.default_rng().normal()):
        with pytest.raises(ValueError, match="random_map"):
            list(numbers(2).map(fn))
    assert len(list(numbers(2).map(lambda x: x + np.random.default_rng(0).normal()))) == 2


@pytest.mark.parametrize("sharded", [False, True])
def test_arrays_and_models_made_under_a_mesh_can_be_used(sharded):
    mesh = jax.make_mesh((8,), ("data",))
    with jax.set_mesh(mesh):
        ones = jnp.ones(3)
        model = nnx.Linear(3, 3, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        ds = Dataset.from_tensor_slices(np.ones((8, 3))).map(lambda x: x + ones).map(model)
        ds = ds.map(functools.partial(jnp.subtract, ones)).batch(8)
        assert values(ds.prefetch_to_device(mesh if sharded else None)) == [[[-5] * 3] * 8]


def test_an_array_on_a_mesh_that_cannot_be_moved_is_named():
    class Holder:
        with jax.set_mesh(jax.make_mesh((8,), ("data",))):
            ones = jnp.ones(3)

    with pytest.raises(ValueError, match="device_get"):
        list(numbers(2).map(lambda x: x + Holder.ones))


def test_maps_run_while_jit_is_disabled():
    with jax.disable_jit():
        assert values([numbers(2).map(jnp.negative).batch(2)[0]]) == [[0, -1]]


@pytest.fixture(params=["checkout", "installed"])
def package(request, tmp_path, monkeypatch):
    folder = tmp_path / ("site-packages" if request.param == "installed" else "src")
    files = {
        "shifts/__init__.py": "from shifts.steps import step\ndef shift(x): return x + step()",
        "shifts/steps.py": "STEP = 1\ndef step(): return STEP",
        "shifts/noise.py": "import numpy\nRNG = numpy.random.default_rng(0)\n"
        "def add(x): return x + RNG.normal()",
        "shifts/lazy.py": "TABLE = None\ndef load():\n    global TABLE\n    TABLE = 5\n"
        "def add(x): return load() or x + TABLE",
    }
    if request.param == "installed":
        files["shifts-1.0.dist-info/RECORD"] = "".join(f"{name},,\n" for name in files)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(folder)
    yield lambda name="": importlib.import_module(f"shifts{name}")
    for name in [name for name in sys.modules if name.partition(".")[0] == "shifts"]:
        del sys.modules[name]


def test_a_package_has_its_globals_bound_at_map(package):
    shift = package().shift
    direct, called = numbers(1).map(shift), numbers(1).map(lambda x: shift(x))
    package(".steps").STEP = 10
    assert values(direct) == values(called) == [1]
    assert values(numbers(1).map(shift)) == [10]


def test_a_package_that_draws_with_numpy_is_refused(package):
    with pytest.raises(ValueError, match="random_map"):
        list(numbers(2).map(package(".noise").add))


def test_a_global_that_a_helper_assigns_is_seen(package):
    assert values(numbers(1).map(package(".lazy").add)) == [5]


def softly(x):
    return jax.nn.softplus(x)


GAINS = {softly: 3}


def test_a_function_with_nothing_to_fix_can_still_be_looked_up():
    ds = Dataset.range(3).map(lambda x: x * GAINS.get(softly, 1))
    assert [int(x) for x in ds] == [0, 3, 6]


def test_the_variables_of_a_keyword_default_are_fixed():
    ds = Dataset.range(1)
    for i in range(3):
        ds = ds.map(lambda x, *, add=lambda x: x + i: add(x))
    assert [int(x) for x in ds] == [3]
