"""Compares the batches of some devices with those of one CPU device."""

import concurrent.futures
import itertools
import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdata as jd
from benchmarks.accelerator.cases import Case
from benchmarks.compare.job import CORES

Finding = dict[str, Any]

# In a rough case, rounding can make a threshold fall the other way.
_MOST_STRAYS = 0.02
# Between `host=False` and the host, with room for a GPU's JPEG decoder.
_RESAMPLED_LEVELS = 4
_RESUMED_AT = 2


def check_all(
    cases: dict[str, Case], devices: Sequence[Any], seconds: float | None = None
) -> dict[str, Finding]:
    """The findings of the cases that end within `seconds`."""

    def guarded(case: Case) -> Finding:
        try:
            return check(case, devices)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}

    # Most of the time is compiling, which threads can share. But on several devices, the
    # collectives of two threads would deadlock.
    pool = concurrent.futures.ThreadPoolExecutor(CORES if len(devices) == 1 else 1)
    futures = {name: pool.submit(guarded, case) for name, case in cases.items()}
    done, _ = concurrent.futures.wait(futures.values(), seconds)
    pool.shutdown(wait=False, cancel_futures=True)
    return {name: future.result() for name, future in futures.items() if future in done}


def check(case: Case, devices: Sequence[Any]) -> dict[str, Finding]:
    """The devices' batches: resident, not resident, and resumed from the CPU's state."""
    ds, cpu = case.build(), jax.devices("cpu")[:1]
    on_cpu = _placed(case.on_host() if case.on_host else ds, cpu, None)
    expected = _read(case, on_cpu, cpu)
    with on_cpu.iterator(epoch=0) as iterator:
        jax.block_until_ready(list(itertools.islice(iterator, _RESUMED_AT)))
        state = json.loads(json.dumps(iterator.get_state()))
    forms = {"resident": True} if case.can_be_resident else {}
    placed = {k: _placed(ds, devices, v) for k, v in (forms | {"not resident": False}).items()}
    leeway = (True, _RESAMPLED_LEVELS) if case.on_host else (case.rough, 1)
    found = {k: compare(_read(case, v, devices), expected, *leeway) for k, v in placed.items()}
    resumed = _read(case, next(iter(placed.values())), devices, state)
    rest = jax.tree.map(lambda leaf: leaf[_RESUMED_AT:], expected)
    return found | {"resumed": compare(resumed, rest, *leeway)}


def compare(found: Any, expected: Any, rough: bool = False, levels: int = 1) -> Finding:
    """Of two trees whose leaves are (batches, examples, ...). The verdict is "same" for equal
    values, "close" for rounding, and else "different"."""
    forms = [jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", t) for t in (found, expected)]
    if forms[0] != forms[1]:
        return {"verdict": "different", "why": f"it is {forms[0]}, not {forms[1]}"}
    verdict, notes = "same", []
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        if np.array_equal(a, b):
            continue
        gap = np.abs(a.astype(np.float64) - b)
        allowed = 1e-4 * (1 + np.abs(b)) if b.dtype.kind == "f" else 0
        allowed = levels if rough and b.dtype == np.uint8 else allowed
        strays = (~(gap <= allowed)).reshape(*b.shape[:2], -1).mean(-1).max()
        wrong = strays > (_MOST_STRAYS if rough else 0) or not np.isfinite(gap).all()
        verdict = "different" if wrong or verdict == "different" else "close"
        notes.append(
            f"{jax.tree_util.keystr(path)} differs in {np.mean(gap != 0):.2%} of its values, by up "
            f"to {gap.max():.2g}, and beyond rounding in up to {strays:.1%} of an example"
        )
    return {"verdict": verdict} | ({"why": "; ".join(notes)} if notes else {})


def _placed(ds: jd.Dataset, devices: Sequence[Any], resident: bool | None) -> jd.Dataset:
    where = devices[0] if len(devices) == 1 else jax.sharding.Mesh(devices, "data")
    return ds.prefetch_to_device(where, resident=resident)


def _read(case: Case, ds: jd.Dataset, devices: Sequence[Any], state: Any = None) -> Any:
    with jax.default_device(devices[0]), ds.iterator(epoch=0) as iterator:
        if state:
            iterator.set_state(state)
        made = jd.scan(_step, jnp.float32(0), iterator)[1] if case.scanned else list(iterator)
    if any(leaf.devices() != set(devices) for leaf in jax.tree.leaves(made)):
        raise ValueError(f"a batch is not on {devices}")
    made = jax.device_get(made)
    return made if case.scanned else jax.tree.map(lambda *leaves: np.stack(leaves), *made)


def _step(total: jax.Array, batch: Any) -> tuple[jax.Array, Any]:
    return total + jnp.square(batch["image"]).mean(), batch
