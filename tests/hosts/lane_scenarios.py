"""Recipes in lanes, and what each process of a group does with them."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
from host_recipes import everywhere, grid, keyed, pieces
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from lane_files import ListFiles, numbered

import jaxdata as jd
from jaxdata._device import hosts

D = jd.Dataset
SAVED_AT, STEPS = 7, 20
UNEVEN = [37, 0, 3, 11, 1, 90, 2, 5, 8, 4]


def training(seed=None):
    """Files, and indexed data with inner Datasets, mixed and packed."""
    texts = ListFiles(numbered([5, 9, 2, 14, 3, 7, 6, 4, 8, 1, 5])).ds.shuffle(4, seed=seed)
    others = D.range(20_000, 20_030).shuffle(seed=1).flat_map(lambda x: D.range(x, x + 2))
    mixed = D.sample_from_datasets([texts.repeat(), others.repeat()], [3, 1], seed=2)
    rows = mixed.map(lambda x: [x] * (x % 3 + 1), host=True).pack(4)["tokens"]
    return rows.random_map(keyed, seed=3).batch(16, lanes=8)


def evaluated(reader, lanes=8):
    return reader.ds.map(lambda x: x + 1, host=True).batch(8, pad_remainder=True, lanes=lanes)


def taken(batches, count=None):
    return [pieces(batch) for batch in itertools.islice(batches, count)]


def save(folder):
    import orbax.checkpoint.experimental.v1 as ocp

    batches = iter(training().prefetch_to_device(everywhere()))
    before, state = taken(batches, SAVED_AT), batches.get_state()
    if jax.process_index() == 0:
        (folder / "lanes.json").write_text(json.dumps(state))
    ocp.save_checkpointables(folder / "lanes", {"batches": batches})
    after = taken(batches, STEPS - SAVED_AT)
    return {"state": state, "before": before, "after": after, "stats": batches.stats()}


def resume(folder):
    batches = iter(training().prefetch_to_device(everywhere()))
    batches.set_state(json.loads((folder.parent / "lanes.json").read_text()))
    return taken(batches, STEPS - SAVED_AT)


def evaluation(folder):
    reader = ListFiles(numbered(UNEVEN))
    ds = evaluated(reader).prefetch_to_device(everywhere())
    made, opened = taken(ds), sorted(reader.opened)
    batches = iter(ds)
    taken(batches, 50)  # By now most lanes have ended.
    state, resumed = batches.get_state(), iter(ds)
    resumed.set_state(state)
    rest = taken(resumed)
    batches.set_state(resumed.get_state())
    assert not taken(batches)

    def step(totals, batch):
        return totals + jnp.stack([batch[1].sum(), (batch[0] * batch[1]).sum()]), None

    totals = jd.scan(step, jnp.zeros(2, jnp.int32), ds)[0].addressable_data(0).tolist()
    return {"batches": made, "opened": opened, "totals": totals, "state": state, "rest": rest}


def retried(folder):
    """A file of process 1 fails once, while process 0 waits to agree on the end."""
    faults, batches = [OSError("away")] * jax.process_index(), []

    def on_open():
        if 3 in reader.opened and faults:
            raise faults.pop()

    reader = ListFiles(numbered([2, 3, 1, 30]), on_open=on_open)
    iterator, errors = iter(evaluated(reader, 2).prefetch_to_device(everywhere())), 0
    while True:
        try:
            batches.append(pieces(next(iterator)))
        except OSError:
            errors += 1
        except StopIteration:
            return {"batches": batches, "errors": errors}


def layouts(folder):
    """Lanes that span hosts, hosts that share their rows, and work on whole batches."""
    crossed = NamedSharding(grid([3, 0, 1, 2], ("data", "model")), P("data"))
    made = {name: make() for name, make in LAYOUTS.items()}
    shardings = {"crossed": crossed, "micro": NamedSharding(everywhere(), P(None, "data"))}
    return {
        name: taken(ds.prefetch_to_device(shardings.get(name, everywhere())))
        for name, ds in made.items()
    }


def _few():
    return ListFiles(numbered([9, 2, 14]))


LAYOUTS = {
    "wide": lambda: evaluated(_few(), lanes=2),
    "crossed": lambda: evaluated(_few()),
    "micro": lambda: _few().ds.repeat().batch(8, lanes=4).batch(2).take(3),
    "whole": lambda: evaluated(_few()).map(lambda x, valid: (np.flip(x), valid), host=True),
    "indexed": lambda: D.range(21).shuffle(seed=0).batch(8, pad_remainder=True, lanes=4),
}


def alone(folder):
    """Process 0 asks for the state by itself, and the run goes on."""
    ds = evaluated(ListFiles(numbered(UNEVEN))).prefetch_to_device(everywhere())
    batches, error, plans = iter(ds), None, []
    taken(batches, 3)
    if jax.process_index() == 0:
        usual, hosts.PATIENCE_SECONDS = hosts.PATIENCE_SECONDS, 0.5
        try:
            batches.get_state()
        except TimeoutError as raised:
            error = str(raised)
        hosts.PATIENCE_SECONDS = usual
        whole = D.range(9).ignore_errors().batch(4, True).prefetch_to_device(everywhere())
        plans = [ds.explain(), whole.explain()]
    taken(batches, 1)
    return {"error": error, "plans": plans, "states": [batches.get_state(), batches.get_state()]}
