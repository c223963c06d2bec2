"""The fast forms give what the plain ones do, and are chosen when they should be."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recipes import Counting, mesh, numbers, values

from jaxdata import Dataset, augment
from jaxdata._device import cpu
from jaxdata._threads import machine

PIXELS = np.random.default_rng(0).integers(0, 256, (70, 32, 32, 3), np.uint8)


@pytest.fixture
def compiles(is_own_thread):
    events = []

    def listen(name, _, fun_name=None, **__):
        if "backend_compile" in name and is_own_thread():
            events.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("sharding", [None, mesh(2)])
def test_neighbouring_maps_are_one_program_and_a_second_epoch_compiles_nothing(
    compiles, resident, sharding
):
    ds = Dataset.from_tensor_slices(PIXELS).map(lambda x: x / 255).shuffle(seed=0)
    ds = ds.random_map(lambda key, x: x + jax.random.normal(key)).batch(16).map(lambda x: x * 2)
    list(ds.prefetch_to_device(sharding, resident=resident))
    assert len(compiles) == 2  # One for the full batches, and one for the short one.
    list(ds.prefetch_to_device(sharding, resident=resident))
    assert len(compiles) == 2


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("fn", "form"),
    [
        (lambda x: jnp.tanh(x / 99).sum(0), "one CPU kernel"),
        (lambda x: jax.lax.cond(x[0, 0, 0] > 99, jnp.flip, jnp.negative, x), "one CPU kernel"),
        (lambda x: jnp.sort(x, axis=0), "uses sort"),
        (lambda x: jnp.bincount(x.ravel(), length=256), "vmapped"),
        (lambda x: jnp.fft.rfft(x / 255, axis=0).real, "uses fft"),
        (lambda x: jnp.tile(x / 255, (8, 8, 1)).mean(), "long sum"),
    ],
)
def test_every_form_matches_vmap(fn, form):
    ds = Dataset.from_tensor_slices(PIXELS).map(fn).batch(35)
    assert form in ds.explain()
    expected = jax.vmap(fn)(PIXELS)
    np.testing.assert_allclose(np.concatenate(list(ds)), expected, atol=1e-4)
    np.testing.assert_allclose(np.concatenate(list(ds.as_numpy_iterator())), expected, atol=1e-4)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("recycled", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda key, x: x["image"] + 1,
        lambda key, x: augment.random_crop(key, x["image"], (32, 32)),
        lambda key, x: (x["image"] + jax.random.bits(key, (), np.uint8) * 0, x["label"] * 0),
        lambda key, x: x["image"] * 0,
        lambda key, x: (x["image"] + x["none"].sum().astype(np.uint8), x["none"] + 1),
        lambda key, x: (x["image"] + 1, x["wave"], ~x["odd"], 1.5),
    ],
)
def test_a_kernel_may_ignore_its_arguments(monkeypatch, fn, recycled):
    if recycled:
        monkeypatch.setattr(cpu, "_LEAST_RECYCLED_BYTES", 1 << 14)
    label = np.arange(70, dtype=np.int32)
    data = {"image": PIXELS, "label": label, "odd": label % 2 == 1, "none": np.zeros((70, 0), "f4")}
    data["wave"] = (label * 1j).astype(np.complex64)
    ds = Dataset.from_tensor_slices(data).random_map(fn, seed=0).batch(70)
    assert "one CPU kernel that loops" in ds.explain()
    expected = jax.vmap(fn, (None, 0))(jax.random.key(0), data)
    jax.tree.map(np.testing.assert_array_equal, next(iter(ds)), expected)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., :1].repeat(3, 1)])
def test_draws_ahead_of_the_kernel_do_not_depend_on_where_a_pass_starts(pixels):
    def lit(key, x):
        gain, shift = jnp.exp(jax.random.normal(key, (2,)) * 0.3 + 0.1)
        return x * gain + jnp.sin(shift), jax.random.key_data(key), key, np.arange(3)

    ds = Dataset.from_tensor_slices(pixels).repeat(9).random_map(lit, seed=0).batch(7)
    assert "one CPU kernel" in ds.explain()
    whole = list(ds.iterator(0))
    for start in (1, 3):
        for ours, theirs in zip(ds.iterator(0, start), whole[start:], strict=True):
            assert all((a == b).all() for a, b in zip(ours, theirs, strict=True))
    plain = jax.vmap(lit)(whole[2][2], pixels[14:21])
    for field in (0, 1, 3):
        np.testing.assert_allclose(whole[2][field], plain[field], rtol=1e-5, atol=1e-5)


def test_a_map_of_batches_does_not_keep_the_maps_before_it_from_the_kernel():
    ds = Dataset.from_tensor_slices(PIXELS).map(jnp.flip).batch(35).map(lambda x: jnp.sort(x, 0))
    assert "one CPU kernel that loops" in ds.explain()
    assert (list(ds)[1] == np.sort(PIXELS[35:, ::-1, ::-1, ::-1], 0)).all()


def test_a_kernel_that_does_not_compile_falls_back(monkeypatch):
    monkeypatch.setitem(cpu._KERNEL_OPTIONS, "xla_no_such_option", True)
    ds = Dataset.from_tensor_slices(PIXELS).map(jnp.flip).batch(70)
    assert "did not compile" in ds.explain()
    assert (ds[0] == PIXELS[:, ::-1, ::-1, ::-1]).all()


@pytest.mark.parametrize(
    ("version", "tuned"), [((0, 12, 2), True), ((0, 12, 3), False), ((0, 9, 2), False)]
)
def test_xlas_private_options_are_only_for_tested_versions(monkeypatch, programs, version, tuned):
    monkeypatch.setattr(jax, "__version_info__", version)
    ds = Dataset.from_tensor_slices(PIXELS).map(jnp.flip).batch(70)
    assert ("not tested with this version" in ds.explain()) != tuned
    assert (next(iter(ds)) == PIXELS[:, ::-1, ::-1, ::-1]).all()
    assert {"xla_cpu_small_call" in text for text in programs} == {tuned}
    if not tuned:
        monkeypatch.setitem(cpu._KERNEL_OPTIONS, "xla_no_such_option", True)
        assert (ds.map(jnp.flip)[0] == PIXELS[::-1]).all()


def test_a_map_inside_flat_map_compiles_once(programs):
    def inner(start):
        ds = Dataset.from_tensor_slices(PIXELS[start : start + 2])
        return ds.random_map(lambda key, x: augment.random_crop(key, x, (32, 32)) // 2, seed=0)

    made = list(Dataset.range(0, 12, 2).flat_map(inner).as_numpy_iterator())
    assert (np.array(made) == PIXELS[:12] // 2).all()
    assert len(programs) == 1


def called_back(n):
    return lambda x, y: jax.pure_callback(lambda x: x + n, x, x, vmap_method="sequential")


def with_a_rule_for_vmap(n):
    call = jax.custom_batching.custom_vmap(lambda x: x)
    call.def_vmap(lambda size, batched, x: (x + n, True))
    return lambda x, y: call(x)


@pytest.mark.parametrize(
    "adding",
    [
        lambda n: lambda x, y: x + n,
        lambda n: lambda x, y: x + jnp.asarray(np.arange(3000) // 2999 * n)[2999 + x * 0],
        lambda n: lambda x, y: jax.jit(lambda x: x + jnp.asarray(np.full(4, n))[x])(x),
        lambda n: lambda x, y: x + ((np.float32(1 + n * 2**-23) + x * 0 - 1) * 2**23).astype(int),
        lambda n: lambda x, y: (x, y)[n] * 1,
        called_back,
        with_a_rule_for_vmap,
    ],
)
def test_functions_that_differ_never_share_a_program(adding):
    pairs = Dataset.from_tensor_slices((np.arange(4), np.arange(1, 5)))
    for n in (0, 1):
        assert values(pairs.map(adding(n)).batch(4)) == [[n, n + 1, n + 2, n + 3]]


def test_one_function_runs_on_whichever_device_is_asked_for():
    for device in jax.devices()[:2]:
        assert next(iter(numbers(1).map(jnp.negative).prefetch_to_device(device))).device == device
        with jax.default_device(device):
            assert next(iter(numbers(1).map(jnp.negative))).device == device


def test_data_over_the_budget_is_not_resident_unless_forced(monkeypatch):
    ds = Dataset.from_tensor_slices(PIXELS).batch(10)
    assert "resident on the device" in ds.explain()
    monkeypatch.setattr(machine, "host_budget", lambda: PIXELS.nbytes - 1)
    assert "read in batches" in ds.explain()
    assert "resident on the device" in ds.prefetch_to_device(resident=True).explain()
    assert (np.concatenate(list(ds)) == PIXELS).all()


def test_resident_reads_a_foreign_source_once():
    source = Counting(5)
    ds = Dataset.from_source(source).batch(5).prefetch_to_device(resident=True)
    assert values(ds) == values(ds) == [[0, 1, 2, 3, 4]]
    assert source.read == [0, 1, 2, 3, 4]


def test_resident_warns_where_it_cannot_hold():
    with pytest.warns(UserWarning, match="no effect"):
        list(numbers(3).map(int, host=True).prefetch_to_device(resident=True))


def test_an_effect_happens_once_for_each_element():
    seen = []
    list(numbers(5).map(lambda x: jax.debug.callback(lambda x: seen.append(int(x)), x) or x))
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_batch_is_freed_without_the_garbage_collector(stream):
    ds = Dataset.from_source(Counting(400)).map(lambda x: np.full(9, x), host=True)
    ds = ds.filter(lambda _: True, host=True) if stream else ds
    gc.disable()
    try:
        iterator = iter(ds.map(jnp.negative).batch(4))
        batches = [weakref.ref(next(iterator)) for _ in range(40)]
        assert not any(batch() is not None for batch in batches[:20])
    finally:
        gc.enable()
