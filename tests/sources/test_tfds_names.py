import shutil

import pytest
import tensorflow_datasets as tfds
import tfds_builders as toys

import jaxdata as jd
from jaxdata._sources.tfds import catalogue


def maker(name, **options):
    return jd.load(name, "train", batch_size=-1, **options)["maker"][0].decode()


@pytest.fixture
def old_version(data_dir, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(toys.ToyConfigs, "VERSION", tfds.core.Version("1.10.0"))
        toys.write(toys.ToyConfigs, data_dir)
        patch.setattr(toys.ToyConfigs, "VERSION", tfds.core.Version("1.9.0"))
        toys.write(toys.ToyConfigs, data_dir)


def test_configs():
    assert maker("toy_configs") == maker("toy_configs/small") == "small:2.0.0"
    assert maker("toy_configs/large") == maker("toy_configs/large:2.*.*") == "large:2.0.0"


@pytest.mark.usefixtures("old_version")
def test_an_old_version_is_read_only_when_asked_for():
    assert maker("toy_configs:1.9.0") == maker("toy_configs/small:1.9.0") == "small:1.9.0"
    assert maker("toy_configs:1.*.*") == "small:1.10.0"
    with pytest.raises(FileNotFoundError, match=r"download=False. Prepared there: 1.9.0, 1.10.0"):
        maker("toy_configs", download=False)
    assert maker("toy_configs") == "small:2.0.0"


@pytest.mark.usefixtures("old_version")
def test_a_dataset_with_no_builder_is_read_from_its_files(data_dir):
    shutil.move(data_dir / "toy_configs", data_dir / "orphan")
    assert maker("orphan") == "small:1.10.0"
    _, info = jd.load("orphan/small:1.9.0", with_info=True)
    assert info.splits["train"].num_examples == 2
    with pytest.raises(ValueError, match="Did you mean 'orphan'"):
        jd.load("orphen")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar-10", "no dataset 'cifar-10'.* Did you mean 'cifar10'"),
        ("CIFAR10", "no dataset 'CIFAR10'.* Did you mean 'cifar10'"),
        ("imagenet", "Names that begin so: imagenet2012,"),
        ("fashion_mnist_sample:2.0.0", "Pass its plain name"),
        ("fashionmnist", "Did you mean 'fashion_mnist'"),
        ("toy_configs/lage", "no config 'lage'. Did you mean 'large'"),
        ("toy/large", "It has no configs"),
        ("toy:9.0.0", "no version '9.0.0'.* It has '1.0.0'"),
        ("toy:1.0", "Write it like"),
        ("toy_configs/config=large", "Write it like"),
        ("/data/toy", "A folder goes in data_dir"),
        ("", "Write it like"),
        ("community:toy", "does not fetch"),
    ],
)
def test_a_bad_name_is_refused_in_one_line(name, message, data_dir):
    with pytest.raises(ValueError, match=message) as caught:
        jd.load(name, download=False)
    assert "\n" not in str(caught.value)
    assert not data_dir.exists()


def test_the_advice_for_a_community_name_works_where_the_catalogue_has_the_name(data_dir):
    with pytest.raises(ValueError, match=r"as in 'name/config:1\.0\.0'"):
        jd.load("community:mnist")
    shutil.move(toys.write(toys.ToyConfigs, data_dir).parents[1], data_dir / "mnist")
    assert maker("mnist/small:2.0.0", download=False) == "small:2.0.0"


@pytest.mark.parametrize("name", ["bridge", "asimov_injury_val"])
def test_prepared_robotics_data_asks_no_bucket(name, copy_toy, data_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue.builder_class(name), "_GCS_BUCKET", str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError, match=f"{name} is not prepared"):
        jd.load(name, download=False)
    shutil.move(copy_toy().parent, data_dir / name)
    ds, info = jd.load(name, "test", with_info=True)
    assert (len(ds), info.splits["train"].num_examples) == (20, 103)


def test_a_bad_data_dir(copy_toy):
    folder = copy_toy()
    with pytest.raises(NotADirectoryError, match="is a file"):
        jd.load("toy", data_dir=folder / "features.json")
    with pytest.raises(ValueError, match="not a local folder"):
        jd.load("toy", manual_dir="remote://datasets")


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("name", ["toy", "toy:1.0.0"])
def test_a_datasets_own_folder_is_not_prepared_into(copy_toy, name, depth):
    inside = [None, (folder := copy_toy()).parent, folder][depth]
    with pytest.raises(ValueError, match="pass the folder that holds toy/"):
        jd.load(name, data_dir=inside)


def test_load_arrays_needs_two_splits():
    with pytest.raises(ValueError, match=r"split=\('train\[:80%\]', 'train\[80%:\]'\)"):
        jd.load_arrays("toy_features")


def test_prepared_data_is_read_where_its_builder_lacks_a_package(copy_toy, monkeypatch):
    monkeypatch.setattr(toys.Toy, "features", lambda self: __import__("absent_codec"))
    with pytest.raises(ImportError, match="toy needs the module 'absent_codec'"):
        jd.load("toy")
    copy_toy()
    ds, info = jd.load("toy", "test", with_info=True)
    assert (len(ds), ds.class_names, info.splits["train"].num_examples) == (20, toys.SHAPES, 103)


@pytest.mark.usefixtures("old_version")
def test_an_old_version_does_not_hide_a_failed_preparation(monkeypatch):
    monkeypatch.setattr(toys.ToyConfigs, "example", lambda *_: __import__("absent_codec"))
    with pytest.raises(ImportError, match="absent_codec"):
        maker("toy_configs")


def test_a_split_knows_the_same_examples_by_any_name_and_path(copy_toy, toy_dirs, data_dir):
    copy_toy()
    ds, elsewhere = jd.load("toy", "test"), jd.load("toy", "test", data_dir=toy_dirs["parquet"])
    assert len(ds.concatenate(elsewhere).split(0.5, 0.5, seed=0)[0]) == 20
    for again in (jd.load("toy:1.0.0", "test"), jd.load("toy", "test", data_dir=data_dir)):
        with pytest.raises(ValueError, match="reads one source twice"):
            ds.concatenate(again).split(0.5, 0.5, seed=0)


def test_a_label_is_held_though_the_images_cannot_be():
    labels = jd.load("toy_features", "train")["label"].batch(4).prefetch_to_device(resident=True)
    assert "as resident=True asks" in labels.explain()
    assert sorted(label for batch in labels for label in batch.tolist()) == sorted(
        [-1, 0, 1, 2] * 3
    )
