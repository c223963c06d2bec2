import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata as jd
from jaxdata import augment

D = jd.Dataset


def mesh(kind=AxisType.Auto):
    return Mesh(jax.devices()[:4], ("data",), axis_types=(kind,))


def stored(count):
    return D.from_tensor_slices(np.arange(count))


def keyed(key, x):
    return {"id": x, "key": jax.random.key_data(key)}


def echo(count, batch):
    return count + 1, batch


def total(carry, batch):
    return carry + batch.sum(), batch.max()


def distort(key, x):
    image = jnp.arange(32 * 32 * 3.0).reshape(32, 32, 3) + x
    return augment.random_flip_left_right(key, augment.random_crop(key, image, (24, 24)))


@contextlib.contextmanager
def compiles():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def shuffled(ds):
    return ds.shuffle(seed=0).repeat(2).random_map(keyed, seed=1).batch(4, drop_remainder=True)


RECIPES = {
    "resident": lambda: shuffled(stored(75)),
    "from_the_host": lambda: shuffled(stored(75)).prefetch_to_device(resident=False),
    "on_a_mesh": lambda: shuffled(stored(75)).prefetch_to_device(mesh()),
    "from_the_host_to_a_mesh": lambda: shuffled(D.range(75)).prefetch_to_device(mesh()),
    "on_one_device": lambda: shuffled(stored(75)).prefetch_to_device(jax.devices()[3]),
    "foreign": lambda: shuffled(D.from_source(list(range(75)))),
    "host_map": lambda: shuffled(stored(75).map(abs, host=True)).prefetch_to_device(mesh()),
    "concatenated": lambda: shuffled(stored(40).concatenate(D.range(50, 85))),
    "no_map": lambda: D.range(150).batch(3),
    "padded": lambda: stored(9).batch(4, pad_remainder=True).enumerate(),
    "stream": lambda: D.from_generator(lambda: range(70)).shuffle(9, seed=0).batch(2),
    "cpu_kernel": lambda: stored(40).random_map(distort, seed=0).batch(8),
}


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("name", RECIPES)
def test_scan_sees_what_iteration_gives_and_a_second_epoch_compiles_nothing(name):
    scanned, iterated = RECIPES[name](), RECIPES[name]()
    count = 0
    for epoch in range(2):
        with compiles() as seen:
            count, found = jd.scan(echo, count, scanned)
        assert bool(seen) == (epoch == 0)
        batches = jax.device_get(list(iterated))
        expected = jax.tree.map(lambda *rows: np.stack(rows), *batches)
        jax.tree.map(np.testing.assert_array_equal, found, expected)
    assert count == 2 * len(batches)


def test_an_epoch_of_resident_data_is_one_call(scanned_loops):
    count, _ = jd.scan(echo, np.int32(0), shuffled(stored(5000)))
    assert (count, len(scanned_loops)) == (2500, 1)


@pytest.mark.parametrize("source", [stored, D.range, lambda n: D.from_generator(lambda: range(n))])
def test_a_short_last_batch_is_handled_or_refused_by_name(source):
    ds = source(34).batch(16).repeat(2)
    carry, largest = jd.scan(total, 0, ds)
    assert (carry, largest.tolist()) == (2 * sum(range(34)), [15, 31, 33] * 2)
    with pytest.raises(ValueError, match=r"\(16,\).*\(2,\).*drop_remainder.*pad_remainder"):
        jd.scan(echo, 0, ds)


def test_a_carry_that_cannot_take_the_short_batch_is_refused_by_name():
    with pytest.raises(ValueError, match=r"short last batch.*drop_remainder.*pad_remainder"):
        jd.scan(lambda carry, batch: (carry + batch, None), jnp.zeros(16), stored(34).batch(16))


@pytest.mark.parametrize("source", [stored, D.range, lambda n: D.from_source(list(range(n)))])
def test_the_rest_of_an_iterator(source):
    it = iter(source(100).batch(2))
    next(it)
    before = it.get_state()
    with pytest.raises(ZeroDivisionError):
        jd.scan(lambda carry, batch: 1 / 0, 0, it)
    assert it.get_state() == before
    assert jd.scan(total, 0, it)[0] == sum(range(2, 100))
    assert (it.get_state()["position"], it.stats()["delivered"], list(it)) == (50, 50, [])
    carry, nothing = jd.scan(echo, 7, it)
    assert (carry, nothing.shape) == (7, (0, 2))


def test_text_is_left_out_and_any_callable_is_a_step():
    @dataclasses.dataclass(frozen=True)
    class Step:
        scale: np.ndarray

        def __call__(self, carry, batch):
            assert list(batch) == ["x"]
            return carry, batch["x"] * self.scale

    rows = [{"x": n, "name": "a"} for n in range(3)]
    for ds in (D.from_source(rows), D.from_tensor_slices({"x": [0, 1, 2], "name": ["a"] * 3})):
        carry, scaled = jd.scan(Step(np.array(2)), None, ds)
        assert (carry, scaled.tolist()) == (None, [0, 2, 4])


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: jd.scan(echo, 0, stored(3).repeat()), ValueError, r"take\(steps\)"),
        (lambda: jd.scan(echo, 0, np.arange(3)), TypeError, "takes a Dataset"),
        (lambda: jd.scan(echo, 0, stored(3).as_numpy_iterator()), TypeError, "takes a Dataset"),
        (lambda: jax.jit(lambda x: jd.scan(echo, x, stored(3)))(0), TypeError, "outside jit"),
    ],
)
def test_bad_calls(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def regression(sharding, resident):
    x = np.random.default_rng(0).normal(size=(136, 3)).astype(np.float32)
    ds = D.from_tensor_slices({"x": x, "y": x.sum(1, keepdims=True)}).shuffle(seed=0)
    ds = ds.random_map(
        lambda key, e: {**e, "x": e["x"] + jax.random.normal(key, (3,)) / 99}, seed=0
    )
    if resident is None:
        ds = ds.map(dict, host=True)
    return ds.batch(8).prefetch_to_device(sharding, resident=resident)


def nnx_state():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 1, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def nnx_step(state, batch):
    model, optimizer = nnx.clone(state)
    loss, gradients = nnx.value_and_grad(lambda m: ((m(batch["x"]) - batch["y"]) ** 2).mean())(
        model
    )
    optimizer.update(model, gradients)
    return (model, optimizer), loss


def optax_state():
    weights = jnp.zeros((3, 1))
    return train_state.TrainState.create(
        apply_fn=jnp.dot, params={"w": weights}, tx=optax.adam(0.1)
    )


def optax_step(state, batch):
    def loss_of(params):
        return ((state.apply_fn(batch["x"], params["w"]) - batch["y"]) ** 2).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


@pytest.mark.slow
@pytest.mark.parametrize(("start", "step"), [(nnx_state, nnx_step), (optax_state, optax_step)])
@pytest.mark.parametrize(
    ("kind", "current", "resident"),
    [
        (AxisType.Auto, False, True),
        (AxisType.Auto, True, False),
        (AxisType.Explicit, True, True),
        (AxisType.Explicit, True, False),
        (AxisType.Explicit, True, None),
    ],
)
def test_training_on_a_mesh_equals_the_python_loop(start, step, kind, current, resident):
    scanned, looped = (regression(mesh(kind), resident) for _ in range(2))
    with jax.set_mesh(mesh(kind)) if current else contextlib.nullcontext():
        state, reference, jitted = start(), start(), jax.jit(step)
        for epoch in range(2):
            with compiles() as seen:
                state, losses = jd.scan(step, state, scanned)
            assert bool(seen) == (epoch == 0)
            expected = []
            for batch in looped:
                reference, loss = jitted(reference, batch)
                expected.append(float(loss))
            np.testing.assert_allclose(losses, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_carry_stays_sharded(kind):
    rows = NamedSharding(mesh(kind), P("data"))
    ds = stored(64).batch(8).prefetch_to_device(rows)
    carry, _ = jd.scan(lambda c, x: (c + x, None), jax.device_put(np.zeros(8, "f"), rows), ds)
    assert carry.sharding == rows
    assert carry.tolist() == np.arange(64).reshape(8, 8).sum(0).tolist()


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("sharding", [None, mesh()])
def test_a_convolution_on_a_cpu_is_kept_out_of_loops(scanned_loops, host, sharding):
    def step(carry, batch):
        smooth = jax.vmap(lambda row: jnp.convolve(row, jnp.ones(2), "valid"))(batch)
        return carry + smooth.sum(), smooth.max()

    rows = np.arange(240, dtype=np.float32).reshape(80, 3)
    ds = D.from_tensor_slices(rows).map(lambda x: x, host=host).batch(4)
    summed, largest = jd.scan(step, 0.0, ds.prefetch_to_device(sharding))
    smooth = rows[:, 1:] + rows[:, :-1]
    assert summed == smooth.sum()
    assert largest.tolist() == smooth.reshape(20, -1).max(1).tolist()
    assert [size for _, size in scanned_loops] == [1] * 20
