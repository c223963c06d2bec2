import pathlib
import shutil

import pytest
import tfds_builders


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    """An empty default data directory, so that no test touches the user's."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture(scope="session")
def toy_dirs(tmp_path_factory):
    """For each file format, a data directory that holds `toy` in four shards. Do not write here."""
    roots = {}
    for file_format in ("tfrecord", "array_record", "parquet"):
        roots[file_format] = tmp_path_factory.mktemp(file_format)
        tfds_builders.write(tfds_builders.Toy, roots[file_format], file_format, shards=4)
    return roots


@pytest.fixture
def copy_toy(toy_dirs, data_dir):
    """Copies `toy` into the default data directory, and returns the folder of its files."""

    def copy(file_format="tfrecord"):
        shutil.copytree(toy_dirs[file_format], data_dir)
        return pathlib.Path(data_dir, "toy", "1.0.0")

    return copy
