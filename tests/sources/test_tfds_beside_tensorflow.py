"""A data directory shared with `tfds.load`. TensorFlow runs in other processes."""

import importlib.util
import pickle
import sys
import types

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
import tfds_builders as toys
from tfds_builders import output_of, start_python

import jaxdata as jd
from jaxdata._sources.tfds import tensorflow_shim

INSTALLED = importlib.util.find_spec("tensorflow") is not None
needs_tensorflow = pytest.mark.skipif(not INSTALLED, reason="needs TensorFlow")
NAMES = ["toy", "toy_features"]


def read_with_tfds(data_dir, first=""):
    """Each dataset's examples, from `tfds.load` in a process that has run `first`."""
    code = f"""
        import pickle, tensorflow_datasets as tfds, tfds_builders, jaxdata as jd
        {first}
        found = [list(tfds.as_numpy(tfds.load(name, split="train"))) for name in {NAMES}]
        with open({str(data_dir / "found")!r}, "wb") as file:
            pickle.dump(found, file)
    """
    output_of(start_python(code))
    return pickle.loads((data_dir / "found").read_bytes())


def assert_same_examples(found):
    for name, theirs in zip(NAMES, found, strict=True):
        ours = list(jd.as_numpy(jd.load(name, "train", download=False)))
        jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def stamps(data_dir):
    return {path: path.stat().st_mtime_ns for path in data_dir.rglob("*")}


@pytest.mark.slow
def test_preparing_and_reading_never_import_tensorflow():
    code = f"""
        import sys, jaxdata as jd, tfds_builders
        for name in {NAMES} * 2:
            ds, info = jd.load(name, "train", with_info=True)
            list(jd.as_numpy(ds))
        print("tensorflow" in sys.modules)
    """
    assert output_of(start_python(code)).endswith("\nFalse")


@pytest.mark.slow
@needs_tensorflow
def test_what_tfds_prepared_is_reused(data_dir):
    found = read_with_tfds(data_dir)
    before = stamps(data_dir)
    jd.load("toy")
    assert_same_examples(found)
    assert stamps(data_dir) == before


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.parametrize("imported", ["pass", "import tensorflow"])
def test_tfds_reads_what_we_prepared_in_the_same_process(data_dir, imported):
    first = f"{imported}; [jd.load(name, with_info=True) for name in {NAMES}]"
    assert_same_examples(read_with_tfds(data_dir, first))


@pytest.mark.skipif(INSTALLED, reason="needs TensorFlow to be absent")
def test_a_builder_that_needs_more_of_tensorflow_says_so(monkeypatch):
    lazy_tf = tfds.core.utils.lazy_imports_utils.tensorflow
    monkeypatch.setattr(toys.Toy, "example", lambda self, index: lazy_tf.audio.decode_wav(b""))
    with pytest.raises(ImportError, match=r"toy needs TensorFlow itself \(it uses tf\.audio\)"):
        jd.load("toy")


ONE_HOT = """
    import sys, jaxdata as jd, tfds_builders as toys
    from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as tf
    toys.Toy.KEYS = None
    toys.Toy.features = lambda self: {"hot": toys.F.Tensor(shape=(3,), dtype=tf.float32)}
    toys.Toy.example = lambda self, index: {"hot": tf.one_hot(1, 3).numpy()}
    print(jd.load("toy", "test", batch_size=-1)["hot"][0])
"""


@pytest.mark.slow
@needs_tensorflow
def test_a_builder_that_needs_more_of_tensorflow_gets_it():
    assert output_of(start_python(ONE_HOT)).endswith("[0. 1. 0.]")


def test_the_users_tensorflow_keeps_its_gpus(monkeypatch):
    calls = []
    fake = types.ModuleType("tensorflow")
    fake.config = types.SimpleNamespace(set_visible_devices=lambda *args: calls.append(args))
    fake.one_hot = lambda: calls.append("ran")
    monkeypatch.setitem(sys.modules, "tensorflow", fake)
    tensorflow_shim.tensorflow.one_hot()
    assert calls == ["ran"]
