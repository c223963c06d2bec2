"""With the real Hydra, ml_collections and Keras."""

import os
import subprocess
import sys

import ml_collections
import numpy as np
import omegaconf
import pytest

import jaxdata as jd

os.environ.setdefault("KERAS_BACKEND", "jax")
CONFIG = {"datasets": {"a": [{"range": 6}, {"batch": {"batch_size": 4}}]}}


def test_a_config_dict():
    config = ml_collections.ConfigDict(CONFIG)
    assert len(jd.from_config(config, ["a.batch=2"])["a"]) == 3
    frozen = ml_collections.FrozenConfigDict({"vars": {"n": 1}})
    with pytest.raises(ValueError, match="has no dataset"):
        jd.from_config(frozen)


def test_an_omegaconf_node_with_its_own_interpolation():
    config = omegaconf.OmegaConf.create({"size": 3, "data": CONFIG})
    config.data.datasets.a[1].batch.batch_size = "${size}"
    assert jd.from_config(config.data)["a"][1].tolist() == [3, 4, 5]


@pytest.mark.slow
def test_a_hydra_app_sweeps_a_strength(write):
    config = """
        strength: 0.1
        data:
          datasets:
            train:
              - load: {name: fashion_mnist_sample, split: test}
              - map: to_float
              - random_map:
                  seed: 0
                  fn:
                    - random_brightness:
                        max_delta: ${strength}
              - batch: 500
    """
    app = """
        import hydra, jaxdata as jd

        @hydra.main(version_base=None, config_path=".", config_name="c")
        def main(config):
            print("corner", jd.from_config(config.data)["train"][0]["image"][:, 0, 0].std())

        main()
    """
    write(config)
    command = [sys.executable, write(app, "app.py"), "--multirun", "strength=0,0.2,0.4"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    found = [float(line[7:]) for line in result.stdout.splitlines() if line.startswith("corner")]
    assert found == pytest.approx([0, 0.2 / 3**0.5, 0.4 / 3**0.5], abs=0.015)


@pytest.fixture
def keras():
    import keras

    keras.utils.set_random_seed(0)
    return keras


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_keras_fits_and_counts_each_example_once(keras):
    train, test = jd.load("fashion_mnist_sample", ["train", "test"])
    train = train.shuffle(seed=0).map(jd.augment.to_float).batch(64)
    test = test.map(jd.augment.to_float)
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy", metrics=["acc"])
    padded = jd.as_keras(test.batch(384, pad_remainder=True))
    history = model.fit(jd.as_keras(train), validation_data=padded, epochs=2, verbose=0).history
    predicted = model.predict(padded, verbose=0).argmax(-1)
    labels = next(test.batch(1000).as_numpy_iterator())["label"]
    assert history["val_acc"][-1] == pytest.approx((predicted == labels).mean())
    assert history["val_acc"][-1] > 0.7


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("endless", "steps"), [(False, None), (False, 2), (True, 3)])
def test_keras_gets_the_recipes_order(keras, endless, steps):
    ds = jd.Dataset.range(12).shuffle(seed=0).repeat(None if endless else 1)
    ds = ds.map(lambda x: (x[None] * 1.0, x[None] * 1.0)).batch(2)
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    options = {"steps_per_epoch": steps, "shuffle": not endless, "verbose": 0}
    history = model.fit(jd.as_keras(ds), epochs=2, **options).history
    passes = [[float(y.mean()) for _, y in ds.take(6).iterator(epoch)] for epoch in range(2)]
    wanted = np.reshape(passes[0][: 2 * steps] if steps else passes, (2, -1)).mean(1)
    assert history["loss"] == pytest.approx(wanted)
    assert [float(y.mean()) for _, y in ds.take(6)] != passes[0]


def test_what_keras_could_not_take_is_refused():
    ds = jd.Dataset.from_tensor_slices({"a": [1, 2], "label": [0, 1]})
    with pytest.raises(ValueError, match="a stream has none"):
        jd.as_keras(ds.filter(lambda row: row["a"] > 0).batch(1))
    with pytest.raises(KeyError, match="no field 'b'"):
        jd.as_keras(ds.batch(1), x="b")
