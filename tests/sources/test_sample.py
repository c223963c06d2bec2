import collections
import importlib.resources
import io

import numpy as np
import pytest
import rebuild_sample
from PIL import Image
from tfds_builders import output_of, start_python

import jaxdata as jd

NAME = "fashion_mnist_sample"


def whole(split, **options):
    return jd.load(NAME, split, batch_size=-1, **options)


def test_no_split_gives_a_dict_of_all():
    data = jd.load(NAME)
    assert {name: len(ds) for name, ds in data.items()} == {"train": 5000, "test": 1000}
    spec = data["train"].element_spec
    assert (spec["image"].shape, spec["image"].dtype) == ((28, 28, 1), np.uint8)
    assert spec["label"].shape == ()


def test_splits_come_back_in_the_structure_they_were_asked_in():
    Pair = collections.namedtuple("Pair", "fit held")
    assert [len(ds) for ds in jd.load(NAME, ["train[:80%]", "test[-7:]"])] == [4000, 7]
    assert len(jd.load(NAME, Pair("train", "test")).held) == 1000
    assert list(jd.load(NAME, {"z": "train", "a": "all"})) == ["z", "a"]


def test_slices_and_sums_select_the_same_rows_as_numpy():
    train, test, mixed = whole(["train", "test", "test[-3:] + train[10%:11%]"])
    for field in ("image", "label"):
        expected = np.concatenate([test[field][-3:], train[field][500:550]])
        np.testing.assert_array_equal(mixed[field], expected)


def test_supervised_batches_hold_the_whole_split_in_order():
    batches = list(jd.as_numpy(jd.load(NAME, "test", as_supervised=True, batch_size=300)))
    assert [len(label) for _, label in batches] == [300, 300, 300, 100]
    np.testing.assert_array_equal(np.concatenate([x for x, _ in batches]), whole("test")["image"])
    np.testing.assert_array_equal(np.concatenate([y for _, y in batches]), whole("test")["label"])


def test_info_and_class_names():
    ds, info = jd.load(NAME, "train", with_info=True)
    assert ds.batch(2).class_names == info.features["label"].names
    assert info.features["label"].num_classes == 10
    assert info.features["label"].int2str(9) == "Ankle boot"
    assert info.features["image"].shape == (28, 28, 1)
    assert info.splits["train"].num_examples == len(ds)
    assert info.splits["test[:25%]"].num_examples == 250
    assert "Xiao" in info.citation


def test_undecoded_images_are_png_files():
    data = whole("test[:3]", decode=False)["image"]
    decoded = [np.asarray(Image.open(io.BytesIO(file))) for file in data]
    np.testing.assert_array_equal(decoded, whole("test[:3]")["image"][..., 0])


def test_load_arrays_is_shaped_like_keras_and_the_callers_own():
    (x, y), (x_test, y_test) = jd.load_arrays(NAME)
    assert (x.shape, x.dtype, y.shape) == ((5000, 28, 28), np.uint8, (5000,))
    assert np.bincount(y).tolist() == [500] * 10
    assert np.bincount(y_test).tolist() == [100] * 10
    x_test[:] = 0
    assert jd.load_arrays(NAME)[1][0].any()
    (_, fit), (_, held) = jd.load_arrays(NAME, ("train[:90%]", "train[90%:]"))
    np.testing.assert_array_equal(np.concatenate([fit, held]), y)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jd.load(NAME, "trian"), ValueError, "no split 'trian'. Did you mean 'train'"),
        (lambda: jd.load(NAME, "train,test"), ValueError, "pass a list"),
        (lambda: jd.load(NAME, ["train", None]), TypeError, "split takes a string"),
        (lambda: jd.load(NAME, batch_size=0), ValueError, "-1 for the whole split"),
        (lambda: jd.load(NAME, batch_size=1.5), TypeError, "batch_size must be an integer"),
        (lambda: jd.load(None), TypeError, "name is a string"),
        (lambda: jd.load("fashion_mnist_sampel"), ValueError, f"Did you mean '{NAME}'"),
        (lambda: jd.load_arrays(NAME, "train"), ValueError, "a pair of splits"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_it_needs_neither_tfds_nor_a_network(data_dir):
    code = f"""
        import socket, sys
        sys.modules["tensorflow_datasets"] = socket.getaddrinfo = socket.socket.connect = None
        import jaxdata as jd
        ds, info = jd.load("{NAME}", "test", with_info=True)
        print(len(list(jd.as_numpy(ds.batch(100)))), {{"PIL", "pyarrow"}} & set(sys.modules))
        try:
            jd.load("mnist", download=False)
        except ImportError as error:
            print(error)
    """
    read, refused = output_of(start_python(code)).splitlines()
    assert read == "10 set()"
    assert "pip install tensorflow-datasets" in refused
    assert not data_dir.exists()


def test_it_is_small_and_ships_with_its_credit():
    folder = importlib.resources.files("jaxdata._sources.sample")
    assert len((folder / f"{NAME}.npz").read_bytes()) < 3_000_000
    assert "Zalando" in (folder / "LICENSE").read_text(encoding="utf-8")


def test_it_holds_real_fashion_mnist(shared):
    expected = rebuild_sample.sample(shared / "fashion_mnist")
    for split, fields in whole(None).items():
        for name, column in fields.items():
            np.testing.assert_array_equal(column, expected[f"{split}_{name}"])
