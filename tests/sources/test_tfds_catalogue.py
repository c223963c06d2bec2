"""tfds' real builders, on real files or on small ones in the real formats."""

import io
import tarfile
import zipfile

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from rebuild_sample import read_idx
from tfds_builders import encoded

import jaxdata as jd

RED = np.full((8, 8, 3), (200, 10, 20), np.uint8)


def pairs(images, labels):
    return sorted(zip(map(bytes, images.reshape(len(labels), -1)), labels.tolist(), strict=True))


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def download_gives(monkeypatch):
    def replace(archive):
        def download(self, urls):
            return jax.tree.map(lambda _: tfds.core.Path(archive), urls)

        def download_and_extract(self, urls):
            folder = self.extract(archive)
            return jax.tree.map(lambda _: folder, urls)

        monkeypatch.setattr(tfds.download.DownloadManager, "download", download)
        monkeypatch.setattr(
            tfds.download.DownloadManager, "download_and_extract", download_and_extract
        )

    return replace


@pytest.mark.slow
def test_fashion_mnist_prepares_from_its_raw_files(shared):
    raw = shared / "fashion_mnist"
    train, test = jd.load_arrays("fashion_mnist", manual_dir=raw)
    assert train[0].shape == (60_000, 28, 28)
    assert pairs(*train) == pairs(*read_idx(raw, "train"))
    assert pairs(*test) == pairs(*read_idx(raw, "test"))
    names = jd.load("fashion_mnist", "test", download=False).class_names
    assert names == jd.load("fashion_mnist_sample", "test").class_names


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar(tmp_path, download_gives, classes):
    rng, names = np.random.default_rng(0), [f"class{n}" for n in range(classes)]
    images, labels = rng.integers(0, 256, (5, 32, 32, 3), np.uint8), rng.integers(0, classes, 5)
    rows = [
        bytes([7, label][classes == 10 :]) + image.transpose(2, 0, 1).tobytes()
        for image, label in zip(images, labels, strict=True)
    ]
    if classes == 10:
        files = {f"data_batch_{n}.bin": row for n, row in enumerate(rows, 1)}
        files |= {"test_batch.bin": rows[0] * 2, "batches.meta.txt": "\n".join(names).encode()}
    else:
        files = {"train.bin": b"".join(rows), "test.bin": rows[0] * 2}
        files["fine_label_names.txt"] = "\n".join(names).encode()
        files["coarse_label_names.txt"] = "\n".join(names[:20]).encode()
    folder = "cifar-10-batches-bin" if classes == 10 else "cifar-100-binary"
    (tmp_path / "cifar.tar").write_bytes(tarred({f"{folder}/{k}": v for k, v in files.items()}))
    download_gives(tmp_path / "cifar.tar")
    train, (x_test, _) = jd.load_arrays(f"cifar{classes}")
    assert pairs(*train) == pairs(images, labels)
    assert x_test.shape == (2, 32, 32, 3)
    ds = jd.load(f"cifar{classes}", "test", batch_size=2)
    assert ds.class_names == names
    assert sorted(next(iter(ds))["id"]) == [b"test_00000", b"test_00001"]


def test_imdb(tmp_path, download_gives):
    folders = ["test/neg", "test/pos", "train/neg", "train/pos", "train/unsup"]
    reviews = {f"aclImdb/{folder}/0_7.txt": f"{folder}\n".encode() for folder in folders}
    (tmp_path / "imdb.tar").write_bytes(tarred(reviews))
    download_gives(tmp_path / "imdb.tar")
    data = jd.load("imdb_reviews", as_supervised=True, batch_size=-1)
    assert sorted(zip(*data["test"], strict=True)) == [(b"test/neg", 0), (b"test/pos", 1)]
    assert data["unsupervised"][1].tolist() == [-1]
    assert jd.load("imdb_reviews/plain_text:1.0.0", "train").class_names == ["neg", "pos"]


@pytest.mark.slow
def test_a_directory_that_someone_else_prepared(shared):
    options = {"data_dir": shared / "tfds_data_dir", "download": False, "as_supervised": True}
    test, info = jd.load("mnist", "test", batch_size=-1, with_info=True, **options)
    assert pairs(*test) == pairs(*read_idx(shared / "mnist", "test"))
    assert info.splits["train"].num_examples == 60_000
    assert jd.load("mnist", "test", **options).class_names == list("0123456789")
    with pytest.raises(FileNotFoundError, match=r"mnist-train\.tfrecord-00000-of-00001 is missing"):
        jd.load("mnist", "train", **options)


@pytest.mark.parametrize(
    "name", ["iris", "titanic", "glue/sst2", "ted_hrlr_translate", "gtzan", "moving_mnist", "coco"]
)
def test_builders_from_every_part_of_the_catalogue_are_found(name):
    with pytest.raises(FileNotFoundError, match=f"{name}/.* is not prepared"):
        jd.load(name, download=False)


def test_iris_from_a_zip(tmp_path, download_gives):
    with zipfile.ZipFile(tmp_path / "iris.zip", "w") as archive:
        archive.writestr("iris.data", "5,3.5,1.5,0.25,Iris-virginica\r\n\r\n")
    download_gives(tmp_path / "iris.zip")
    ds = jd.load("iris", "train", as_supervised=True)
    [(x, y)] = jd.as_numpy(ds)
    assert (x.tolist(), ds.class_names[y]) == ([5, 3.5, 1.5, 0.25], "Iris-virginica")


def test_oxford_pets_recodes_its_odd_files(tmp_path, download_gives):
    files = {"annotations/trainval.txt": b"Abyssinian_5 1 1 1\n"}
    files["annotations/test.txt"] = b"beagle_116 5 2 3\n"
    for name in ("Abyssinian_5", "beagle_116"):
        files[f"images/{name}.jpg"] = encoded(RED, mode="RGBA")
        files[f"annotations/trimaps/{name}.png"] = encoded(np.full((8, 8), 3, np.uint8))
    (tmp_path / "pets.tar").write_bytes(tarred(files))
    download_gives(tmp_path / "pets.tar")
    [example] = jd.as_numpy(jd.load("oxford_iiit_pet", "test"))
    np.testing.assert_allclose(example["image"].astype(int), RED, atol=3)
    assert (example["label"], example["segmentation_mask"].max()) == (4, 3)


def test_imagenet_recodes_its_cmyk_and_png_files(tmp_path):
    train = {
        "n01739381.tar": tarred({"n01739381_1309.JPEG": encoded(RED, "JPEG", "CMYK")}),
        "n02105855.tar": tarred({"n02105855_2933.JPEG": encoded(RED)}),
    }
    (tmp_path / "ILSVRC2012_img_train.tar").write_bytes(tarred(train))
    validation = {"ILSVRC2012_val_00000001.JPEG": encoded(RED, "JPEG")}
    (tmp_path / "ILSVRC2012_img_val.tar").write_bytes(tarred(validation))
    data = jd.load("imagenet2012", "all", manual_dir=tmp_path, batch_size=-1)
    np.testing.assert_allclose(data["image"].astype(int), [RED] * 3, atol=4)
    files = jd.load("imagenet2012", "train", decode=False, batch_size=-1)["image"]
    assert [file[:2] for file in files] == [b"\xff\xd8"] * 2
