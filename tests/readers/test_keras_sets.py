import hashlib
import json
import os
import pathlib
import shutil
import socket

import numpy as np
import pytest
from reader_files import flip, save

import jaxdata as jd
from jaxdata._sources import download, keras_sets

SAMPLES = pathlib.Path(__file__).parent / "samples"
KERAS = json.loads((SAMPLES / "keras_results.json").read_text())


@pytest.fixture(autouse=True)
def origin(server, monkeypatch):
    monkeypatch.setattr(keras_sets, "ORIGIN", server.url)


@pytest.fixture
def home(tmp_path):
    return tmp_path / "keras" / "datasets"


@pytest.mark.parametrize("case", KERAS, ids=lambda case: f"{case['name']}{case['arguments']}")
def test_results_are_those_of_keras(case, home, server):
    """See samples/write_with_keras.py."""
    shutil.copytree(SAMPLES, home)
    (x, y), (x_test, y_test) = jd.load_arrays(case["name"], **case["arguments"])
    found = [[str(a.dtype), list(a.shape), a.tolist()] for a in (x, y, x_test, y_test)]
    assert found == case["results"]
    assert all(array.flags.writeable for array in (x, y, x_test, y_test))
    assert not server.asked


def test_a_file_of_ones_own_is_never_replaced_by_a_download(server, monkeypatch, tmp_path):
    monkeypatch.chdir(SAMPLES.parent)
    assert len(jd.load_arrays("imdb", path="samples/imdb.npz")[0][0])
    for wrong in (tmp_path / "absent", SAMPLES / "imdb.npz"):
        with pytest.raises(NotADirectoryError, match="manual_dir must be the folder"):
            jd.load_arrays("imdb", manual_dir=wrong)
    assert not server.asked


def _offer(server, monkeypatch, data=None):
    real = (SAMPLES / "imdb.npz").read_bytes()
    monkeypatch.setitem(keras_sets.SHA256, "imdb", hashlib.sha256(real).hexdigest())
    save(server.folder / "imdb.npz", real if data is None else data(real))


def test_downloads_once(server, monkeypatch, home, tmp_path):
    _offer(server, monkeypatch)
    with pytest.raises(FileNotFoundError, match="download=False"):
        jd.load_arrays("imdb", download=False)
    first, second = jd.load_arrays("imdb"), jd.load_arrays("imdb", data_dir=tmp_path / "other")
    assert first[0][0].tolist() == second[0][0].tolist()
    assert (server.asked, os.listdir(home)) == (["/imdb.npz"], ["imdb.npz"])
    jd.load_arrays("imdb", path="mine.npz", data_dir=tmp_path / "other")
    assert os.listdir(tmp_path / "other") == ["mine.npz"]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: flip(data, 99)])
def test_a_bad_download_is_not_kept(server, monkeypatch, home, damage):
    _offer(server, monkeypatch, damage)
    with pytest.raises(ValueError, match="fails its checksum"):
        jd.load_arrays("imdb")
    assert not os.listdir(home)


def test_a_failed_download_says_where_to_put_the_file(home, monkeypatch):
    with pytest.raises(ConnectionError, match=f"404.*{home / 'reuters.npz'}"):
        jd.load_arrays("reuters")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(keras_sets, "ORIGIN", f"http://127.0.0.1:{silent.getsockname()[1]}/")
        monkeypatch.setattr(download, "ANSWER_SECONDS", 0.05)
        with pytest.raises(ConnectionError, match="no answer"):
            jd.load_arrays("reuters")


def test_a_damaged_file_is_named_or_read_right(tmp_path):
    data = (SAMPLES / "reuters.npz").read_bytes()
    expected = str(jd.load_arrays("reuters", manual_dir=SAMPLES))
    outcomes = set()
    for at in range(0, len(data), 3):
        save(tmp_path / "reuters.npz", flip(data, at, 1 << at % 8))
        try:
            outcomes.add(str(jd.load_arrays("reuters", data_dir=tmp_path)))
        except ValueError as error:
            outcomes.add(str(tmp_path / "reuters.npz") in str(error))
    assert outcomes == {expected, True}


def test_no_pickle_runs_code(tmp_path):
    class Acts:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "reuters.npz", x=np.array([Acts()]), y=[0])
    with pytest.raises(ValueError, match=r"reuters.npz: it would run \w+\.mkdir"):
        jd.load_arrays("reuters", data_dir=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("imdb", {"num_word": 3}, "Did you mean 'num_words'"),
        ("imdb", {"test_split": 0.1}, "no argument 'test_split'"),
        ("imdb", {"split": ("train", "test")}, "no argument 'split'"),
        ("imdb", {"num_words": "10"}, "num_words must be an integer"),
        ("imdb", {"maxlen": 1}, "Raise maxlen"),
        ("boston_housing", {"test_split": 1}, "below 1"),
        ("fashion_mnist_sample", {"num_words": 3}, "no argument 'num_words'"),
    ],
)
def test_wrong_arguments(name, arguments, error):
    with pytest.raises((TypeError, ValueError), match=error):
        jd.load_arrays(name, data_dir=SAMPLES, **arguments)
