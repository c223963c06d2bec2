"""One process of a group. It runs the functions that it is given, and saves what they return."""

import atexit
import functools
import json
import pathlib
import sys
import time
import warnings

import host_recipes as recipes
import jax
import jax.numpy as jnp
import lane_scenarios
import numpy as np
from host_recipes import Counting, D, everywhere, keyed, pieces
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata as jd
from jaxdata._device import sharding
from jaxdata._threads import machine


def everything(elements):
    return [pieces(element) for element in elements]


def refusal(attempt):
    try:
        attempt()
    except ValueError as error:
        return str(error)


def recipe(name):
    batches = list(recipes.RECIPES[name]().prefetch_to_device(everywhere()))
    assert all(len(leaf.sharding.device_set) == 4 for leaf in jax.tree.leaves(batches))
    return everything(batches)


def layout(name):
    sharding, source = recipes.layouts()[name], Counting(24)
    made = {}
    for kind, ds in [("read", D.from_source(source)), ("resident", recipes.stored(24))]:
        ds = ds.shuffle(seed=0).random_map(keyed, seed=1).batch(8)
        batches = list(ds.prefetch_to_device(sharding))
        for field, array in batches[0].items():
            assert array.sharding == (sharding[field] if isinstance(sharding, dict) else sharding)
        made[kind] = everything(batches)
    return made | {"records": source.read}


def lopsided():
    """Process 0 has devices in both halves of the batch, and the others in one each."""
    source = Counting(16)
    sharding = NamedSharding(recipes.grid([0, 2, 3, 1, 4, 5], ("data", "model")), P("data"))
    batches = everything(D.from_source(source).batch(8).prefetch_to_device(sharding))
    return {"batches": batches, "records": source.read}


def accumulation():
    source = Counting(32)
    ds = D.from_source(source).batch(8).batch(2)
    batches = everything(ds.prefetch_to_device(NamedSharding(everywhere(), P(None, "data"))))
    return {"batches": batches, "records": source.read}


def evaluation():
    ds = recipes.read(9).batch(8, pad_remainder=True).prefetch_to_device(everywhere())
    return [int(jax.jit(jnp.sum)(valid)) for _, valid in ds]


def bands():
    ds = recipes.in_bands(source := Counting(48)).prefetch_to_device(everywhere())
    _ = ds.element_spec
    source.read.clear()
    list(ds)
    return sorted(source.read)


def text():
    ds = D.from_source([{"id": n, "name": f"n{n}"} for n in range(8)]).batch(8)
    it = iter(ds.prefetch_to_device(everywhere()))
    return [list(next(it)), it.host_fields["name"].tolist()]


def unseeded():
    ds = recipes.read(16).shuffle().random_map(keyed).batch(8).prefetch_to_device(everywhere())
    it = iter(ds)
    return {"batches": everything(it), "state": it.get_state()}


def unseeded_cache():
    with warnings.catch_warnings(action="ignore"):
        ds = recipes.read(16).shuffle().cache().batch(16)
        return everything(ds.prefetch_to_device(everywhere()))


def disagreements():
    def first(ds, mesh=None, lanes=None, **start):
        ds = ds.batch(4, lanes=lanes).prefetch_to_device(mesh or everywhere())
        return refusal(lambda: next(ds.iterator(**start) if start else iter(ds)))

    peeked = D.range(16).shuffle(seed=0)
    twice = D.range(16).batch(4).prefetch_to_device(everywhere())
    if INDEX == 1:
        next(peeked.as_numpy_iterator())
    it = iter(twice)
    own = FOLDER / f"part-of-{INDEX}.txt"
    own.write_text("".join(f"{n + 20 * INDEX + 10}\n" for n in range(16)))
    turned = jax.sharding.Mesh(jax.devices()[:: -1 if INDEX else 1], "data")
    return {
        "extra_iter": refusal(lambda: iter(twice) if INDEX else next(it)),
        "seed": first(D.range(16).shuffle(seed=INDEX)),
        "one_seed": first(D.range(16).shuffle(seed=INDEX or None)),
        "shard": first(D.range(16).shard(2, INDEX)),
        "length": first(D.range(16 + 4 * INDEX)),
        "repeats": first(D.range(16).repeat(2 + INDEX)),
        "long_recipe": first(functools.reduce(D.take, range(400 + INDEX, 15, -1), D.range(16))),
        "data": first(D.from_tensor_slices(np.arange(16.0) + INDEX)),
        "files": first(jd.read_text_lines(own).map(int, host=True)),
        "lanes": first(jd.read_text_lines(own).map(int, host=True).repeat(), lanes=2),
        "rounding": first(D.from_tensor_slices(np.arange(16.0) * (1 + 1e-7 * INDEX))),
        "epoch": first(peeked),
        "position": first(D.range(16), start=INDEX),
        "devices": first(D.range(16), turned),
        "shapes": first(recipes.read(16).map(lambda x: np.zeros(2 + INDEX), host=True)),
        "ragged": first(recipes.read(16).map(np.arange, host=True).map(jnp.sum)),
        "undivided": first(D.range(9)),
    }


def one_host_looks():
    """None of this may start a collective, which would pair with the other's next one."""
    found = []
    for ds in (recipes.training(recipes.stored(16)), recipes.RECIPES["filter"]()):
        ds = ds.prefetch_to_device(everywhere())
        if INDEX == 1:
            repr(ds), ds.explain(), ds.element_spec, ds[0]
        found.append([pieces(ds[1]), everything(ds)[1]])
    return found


def different_speeds():
    def dawdle(x):
        time.sleep(0.004 * ((x // 8 + INDEX) % 3 == 0))
        return x

    step, values = jax.jit(recipes.weighted_sum), {}
    sources = {"read": recipes.read(200).map(dawdle, host=True), "resident": recipes.stored(200)}
    for kind, source in sources.items():
        made = []
        for number, batch in enumerate(recipes.training(source).prefetch_to_device(everywhere())):
            time.sleep(0.01 * (number % 4 == 2 * INDEX))
            made.append(step(0.0, batch)[1])
        values[kind] = [float(value) for value in made]
    return values


def scanning():
    values = []
    for source, explicit in [(recipes.stored, True), (recipes.read, False)]:
        ds = recipes.training(source(76)).prefetch_to_device(everywhere(explicit))
        if INDEX == 1:
            repr(ds)
        total, each = jd.scan(recipes.weighted_sum, 0.0, ds)
        values.append([float(total), *np.asarray(each).tolist()])
    return values


def retried():
    """One process fails once and tries again, while the others wait in the step."""
    failures = [29] * (INDEX == 1)

    def flaky(x):
        if x in failures:
            raise OSError(failures.pop())
        return x

    ds = recipes.read(48).map(flaky, host=True).batch(8).prefetch_to_device(everywhere())
    it, sums = iter(ds), []
    while len(sums) < 6:
        try:
            sums.append(int(jax.jit(jnp.sum)(next(it))))
        except OSError:
            assert len(sums) == 3
    assert not failures
    return sums


def unlike_memory():
    budget, put = machine.host_budget, sharding.put

    def cramped(array, where):
        if array.shape == (24, 1):
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return put(array, where)

    def run():
        return everything(recipes.stored(24).batch(8).prefetch_to_device(everywhere()))

    if INDEX == 1:
        machine.host_budget = lambda: 0
    small = run()
    machine.host_budget = budget
    if INDEX == 1:
        sharding.put = cramped
    with warnings.catch_warnings(record=True, action="always") as warned:
        full = run()
    sharding.put = put
    return {"small": small, "full": full, "warnings": [str(each.message) for each in warned]}


def resumable(name, source=None):
    made = {
        "stream": recipes.stream,
        "resident": lambda: recipes.training(recipes.stored(40), seed=None),
        "read": lambda: recipes.training(D.from_source(source or Counting(40)), seed=None),
    }
    return made[name]().prefetch_to_device(everywhere())


def save(name):
    it = iter(resumable(name))
    for _ in range(70 if name == "stream" else 3):
        next(it)
        time.sleep(0.002 * INDEX)
    saved = it.get_state()
    if INDEX == 0:
        (FOLDER / f"{name}.json").write_text(json.dumps(saved))
    return {"state": saved, "rest": everything(it)}


def resume(name):
    it = iter(resumable(name))
    it.set_state(json.loads((FOLDER / f"{name}.json").read_text()))
    return everything(it)


def orbax_save():
    import orbax.checkpoint.experimental.v1 as ocp

    shared, own = iter(resumable("read")), iter(D.range(20).shard(2, INDEX).shuffle(seed=0))
    model = {"weights": next(shared)["image"]}
    next(own)
    ocp.save_checkpointables(FOLDER / "orbax", {"model": model, "shared": shared, "own": own})
    again = iter(D.range(20).shard(2, INDEX).shuffle(seed=0))
    ocp.load_checkpointables(FOLDER / "orbax", {"own": again})
    assert everything(again) == everything(own)
    return everything(shared)


def lanes(name):
    return getattr(lane_scenarios, name)(FOLDER)


def fail(how):
    def save():
        time.sleep(2)
        print("The exit handler has finished.", flush=True)

    atexit.register(save)

    def broken(x):
        if x == 30:
            raise OSError("the disk is on fire")
        return x

    ds = recipes.read(80).map(abs if how == "loop" else broken, host=True).batch(8)
    try:
        for number, batch in enumerate(ds.prefetch_to_device(everywhere())):
            if (number, INDEX, how) == (3, 1, "loop"):
                raise OSError("the disk is on fire")
            int(jax.jit(jnp.sum)(batch))
    except OSError as error:
        if how != "caught":
            raise
        sys.exit(str(error))


if __name__ == "__main__":
    PORT, COUNT, INDEX, DEVICES = map(int, sys.argv[1:5])
    FOLDER = pathlib.Path(sys.argv[5])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    address = f"127.0.0.1:{PORT}"
    jax.distributed.initialize(
        address,
        COUNT,
        INDEX,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        shutdown_timeout_seconds=3 if sys.argv[6].startswith("fail") else 300,
    )
    results = {}
    for scenario in sys.argv[6:]:
        print(scenario, flush=True)
        function, *arguments = scenario.split(":")
        results[scenario] = globals()[function](*arguments)
    (FOLDER / f"results_{COUNT}_{INDEX}.json").write_text(json.dumps(results))
