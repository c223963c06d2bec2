"""`pytest -m gpu` compares a GPU's batches with the CPU's, for every op and some pipelines.

Without a GPU a few of the comparisons run on a mesh of two CPU devices, which, like a GPU, is given
the vmapped programs and not a single CPU's loops.
"""

import itertools
import threading

import jax
import numpy as np
import pytest

from benchmarks.accelerator import agreement, cases
from jaxdata import augment

BATCHES = cases.IMAGES.reshape(-1, cases.BATCH, 32, 32, 3)


def disagreements(case, devices):
    found = agreement.check(case, devices)
    assert {"not resident", "resumed"} <= found.keys()
    return {form: x["why"] for form, x in found.items() if x["verdict"] == "different"}


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "name"), [(g, n) for g in cases.CASES for n in cases.CASES[g]])
def test_a_gpu_agrees_with_one_cpu(group, name):
    try:
        devices = jax.devices("gpu")[:1]
    except RuntimeError:
        pytest.skip("needs a GPU that JAX can use, and to be run as `pytest -m gpu`")
    assert not disagreements(cases.CASES[group][name], devices)


@pytest.mark.parametrize(
    "name",
    [
        "cifar, under scan",
        "imagenet, from files",
        "crops of a cache, host=False",
        "randaugment",
        "no map",
        "mixup",
    ],
)
def test_two_cpu_devices_agree_with_one(name):
    assert not disagreements((cases.PIPELINES | cases.OPS)[name], jax.devices("cpu")[1:3])


def test_every_op_has_a_case():
    assert set(cases.OPS) == set(augment.__all__)


def test_a_case_that_hangs_does_not_lose_the_others():
    over = threading.Event()
    chosen = {"fails": cases.Case(lambda: 1 / 0), "hangs": cases.Case(over.wait)}
    found = agreement.check_all(chosen, jax.devices("cpu")[:1], seconds=1)
    over.set()
    assert list(found) == ["fails"]


def test_a_case_that_differs_or_fails_is_reported_and_the_rest_go_on():
    calls = itertools.count()
    unsteady = cases.PIPELINES["no map"].build().map(lambda x: x["row"] + next(calls), host=True)
    chosen = {
        "fails": cases.Case(lambda: 1 / 0),
        "differs": cases.Case(lambda: unsteady, can_be_resident=False),
    }
    found = agreement.check_all(chosen, jax.devices("cpu")[1:2])
    assert found["fails"]["error"].startswith("ZeroDivisionError")
    assert [form["verdict"] for form in found["differs"].values()] == ["different"] * 2


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    ("where", "change", "verdict"),
    [
        ((), lambda x: x, "same"),
        ((), lambda x: x + (1 if x.dtype == np.uint8 else 1e-5), "close"),
        ((1, 2, 3, 4), lambda pixel: 255 - pixel, "close"),
        ((1, 2), lambda image: image[:, ::-1], "different"),
        ((1, 2), lambda image: image // 2 * 2 + 2, "different"),
        ((1,), lambda batch: batch[::-1], "different"),
    ],
)
def test_only_rounding_is_close(dtype, where, change, verdict):
    expected = BATCHES.astype(dtype)
    found = expected.copy()
    found[where] = change(expected[where])
    assert agreement.compare({"image": found}, {"image": expected}, True)["verdict"] == verdict


@pytest.mark.parametrize(("dtype", "verdict"), [(np.uint8, "different"), (np.float32, "close")])
def test_an_exact_op_may_not_tip_one_pixel(dtype, verdict):
    expected = BATCHES.astype(dtype)
    found = expected.copy()
    found[1, 2, 3, 4, 0] += 1
    assert agreement.compare(found, expected)["verdict"] == "different"
    nudged = found if dtype == np.uint8 else expected + 1e-5
    assert agreement.compare(nudged, expected)["verdict"] == verdict


def test_one_label_one_nan_or_another_dtype_is_different():
    labels, images = np.arange(48).reshape(3, 16), BATCHES.astype(np.float32)
    with_nan = images.copy()
    with_nan[0, 0, 0, 0, 0] = np.nan
    pairs = [(labels + (labels == 7), labels), (with_nan, images), (BATCHES, images)]
    assert [agreement.compare(*pair)["verdict"] for pair in pairs] == ["different"] * 3
