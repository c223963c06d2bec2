import gc
import os
import pickle
import re
import tracemalloc
import unicodedata
import zipfile

import numpy as np
import pytest
from image_files import encode, scene
from PIL import Image

import jaxdata as jd
from jaxdata._verbs import recipes

JPEG = encode(scene(noise=20), "JPEG")


def make(root, *names):
    """Each image is flat, and its level is its place in `names`."""
    for level, name in enumerate(names):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(np.full((4, 6), level, np.uint8)))
    return root


def contents(ds):
    return [(int(x["image"][0, 0, 0]), int(x["label"])) for x in ds.as_numpy_iterator()]


def source_of(ds):
    return next(iter(recipes.sources(ds._stage)))


def test_litter_is_ignored_and_any_case_is_read(tmp_path):
    litter = [".ipynb_checkpoints/a.jpg", ".DS_Store", "cat/._a.jpg", "__MACOSX/cat/a.jpg"]
    litter += ["cat/Thumbs.db", "cat/notes.txt", "README.md", "$RECYCLE.BIN/a.jpg"]
    litter += ["dog/@eaDir/B.JPG/thumb.jpg", "dog/.cache/a.png", "dog/a.jpg:Zone.Identifier"]
    make(tmp_path, "cat/a.jpg", "dog/B.JPG", "dog/x.png/deep/c.Jpeg", *litter)
    ds = jd.read_image_folder(tmp_path)
    assert ds.class_names == ["cat", "dog"]
    assert contents(ds) == [(0, 0), (1, 1), (2, 1)]
    assert ds.skipped == []


def test_links_are_followed_and_never_loop(tmp_path):
    make(tmp_path, "data/a/0.png", "elsewhere/b/1.png", "elsewhere/2.png")
    data = tmp_path / "data"
    (data / "b").symlink_to(tmp_path / "elsewhere/b")
    (data / "a/2.png").symlink_to(tmp_path / "elsewhere/2.png")
    (data / "a/up").symlink_to(data)
    (data / "a/here").symlink_to(data / "a")
    assert contents(jd.read_image_folder(data)) == [(0, 0), (2, 0), (1, 1)]
    (data / "c").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match="unmounted, which does not exist"):
        jd.read_image_folder(data)


def test_class_names_keep_labels_in_step(tmp_path):
    make(tmp_path, "train/a/0.png", "train/b/0.png", "train/c/0.png", "val/a/0.png", "val/c/0.png")
    train = jd.read_image_folder(tmp_path / "train")
    val = jd.read_image_folder(tmp_path / "val", class_names=train.class_names)
    assert contents(val) == [(3, 0), (4, 2)]
    assert val.class_names == ["a", "b", "c"]
    backwards = jd.read_image_folder(tmp_path / "val", class_names=np.array(["c", "a"]))
    assert contents(backwards) == [(4, 0), (3, 1)]
    with pytest.raises(ValueError, match="class 'b', which class_names lacks"):
        jd.read_image_folder(tmp_path / "train", class_names=["a", "c"])


def test_numbered_folders_are_in_numeric_order(tmp_path):
    ds = jd.read_image_folder(make(tmp_path, *(f"{n}/a.png" for n in range(12))))
    assert contents(ds) == [(n, n) for n in range(12)]


def test_unusual_names(tmp_path):
    root = make(tmp_path / "set [1]", f"{unicodedata.normalize('NFD', 'é')}/a b.png", "z/猫.png")
    assert contents(jd.read_image_folder(root, class_names=["é", "z"])) == [(0, 0), (1, 1)]


def test_every_form_of_path(tmp_path, monkeypatch):
    make(tmp_path, "one/a/0.png", "one/b/1.png", "two/b/2.png")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for file in tmp_path.rglob("*.png"):
            archive.write(file, file.relative_to(tmp_path))
    monkeypatch.chdir(tmp_path)
    zipped = [f"zip://{name}::{tmp_path}/all.zip" for name in ("one", "two", "*/*/*.png")]
    forms = [["one/", tmp_path / "two"], "*", "*/*/*.png", zipped[:2], zipped[2]]
    datasets = [jd.read_image_folder(form) for form in forms]
    monkeypatch.chdir("one")
    for ds in datasets:
        assert contents(ds) == [(0, 0), (1, 1), (2, 1)]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (["train/a/0.png", "test/a/0.png"], {}, "look like splits"),
        (["train/a/0.png"], {}, "look like splits"),
        (["0.png"], {}, "list_files"),
        (["a/notes.txt"], {}, "no images"),
        (["a/0.png"], {"class_names": "a"}, "list of folder names"),
        (["a/0.png"], {"class_names": {"a", "b"}}, "order of their labels"),
        (["a/0.png"], {"class_names": ["a", "a"]}, "twice"),
        (["Cat/0.png"], {"class_names": ["cat"]}, "Did you mean 'cat'"),
        (["a/0.png"], {"size": 224}, "height, width"),
        (["a/0.png"], {"size": (8, 8), "decode": False}, "no effect"),
    ],
)
def test_mistakes_are_explained(tmp_path, files, options, message):
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        jd.read_image_folder(make(tmp_path, *files), **options)


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        jd.read_image_folder(tmp_path / "nowhere")
    with pytest.raises(NotADirectoryError, match="unpack"):
        jd.read_image_folder(make(tmp_path, "a.tar.gz") / "a.tar.gz")


@pytest.mark.parametrize(
    ("train", "held_out", "typed"),
    [
        ("train", "val", "val"),
        ("Training", "Testing", "Testing/"),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_test/seg_test"),
        ("train2017/images", "val2017/images", "val2017/images"),
        ("train", "test", "test/*/*.png"),
    ],
)
def test_a_split_takes_its_classes_from_the_training_folder(tmp_path, train, held_out, typed):
    make(tmp_path, *(f"{train}/{name}/0.png" for name in ("2", "9", "10")), f"{held_out}/9/0.png")
    ds = jd.read_image_folder(f"{tmp_path}/{typed}")
    assert (ds.class_names, int(ds[0]["label"])) == (["2", "9", "10"], 1)


def test_classes_that_the_training_folder_lacks(tmp_path):
    names = ["train/b", "train/c", "val/a", "val/c", "test/x", "test/y"]
    make(tmp_path, *(f"{name}/0.png" for name in names))
    assert jd.read_image_folder(tmp_path / "test").class_names == ["x", "y"]
    with pytest.warns(UserWarning, match="lacks: 'a'"):
        assert jd.read_image_folder(tmp_path / "val").class_names == ["b", "c", "a"]


@pytest.mark.parametrize(
    ("files", "typed", "name"),
    [
        (["val/images/0.png"], "val", "images"),
        (["val/images/0.png"], "val/images/*.png", "images"),
        (["val/0.png"], "val/*.png", "val"),
        (["train/a/0.png", "train/b/0.png", "test/rest/0.png"], "test", "rest"),
        (["train/images/0.png", "val/images/0.png", "val/labels/0.txt"], "val", "images"),
        (["all/pets/a/0.png", "all/pets/b/0.png"], "all", "pets"),
    ],
)
def test_one_folder_is_a_class_only_if_it_is_said_to_be(tmp_path, files, typed, name):
    make(tmp_path, *files)
    with pytest.raises(ValueError, match=rf"class_names=\['{name}'\]"):
        jd.read_image_folder(tmp_path / typed)
    assert jd.read_image_folder(tmp_path / typed, class_names=[name])[0]["label"] == 0


def test_layouts_that_would_lose_images_or_join_splits(tmp_path):
    make(tmp_path, "flat/cover.png", "flat/a/0.png", "flat/a/1.png")
    with pytest.raises(ValueError, match=r"no class's folder: 1, such as cover\.png.*class_names"):
        jd.read_image_folder(tmp_path / "flat")
    with pytest.warns(UserWarning, match=r"no class's folder: 1, .* left out"):
        assert len(jd.read_image_folder(tmp_path / "flat", class_names=["a"])) == 2
    make(tmp_path, "data/train/a/0.png", "data/val/a/0.png")
    for pattern in ("data/*", "data/*/*/*.png"):
        with pytest.raises(ValueError, match="several splits"):
            jd.read_image_folder(tmp_path / pattern)
    assert len(jd.read_image_folder([tmp_path / "data/train", tmp_path / "data/val"])) == 2


def test_trains_can_be_a_class(tmp_path):
    make(tmp_path, "bus/0.png", "train/1.png")
    assert jd.read_image_folder(tmp_path).class_names == ["bus", "train"]


def test_a_folder_with_no_images_takes_a_label_with_a_warning(tmp_path):
    make(tmp_path, "a/notes.txt", "b/0.png")
    with pytest.warns(UserWarning, match="no images of 'a'") as caught:
        assert jd.read_image_folder(tmp_path).class_names == ["a", "b"]
    assert caught[0].filename == __file__


@pytest.fixture
def mixed(tmp_path):
    (tmp_path / "a").mkdir()
    for index, mode in enumerate(["L", "CMYK", "RGB"]):
        image = Image.fromarray(scene(40 + index, 50)).convert(mode)
        (tmp_path / f"a/{index}.jpg").write_bytes(encode(image, "JPEG", 6, progressive=index == 2))
    return tmp_path


@pytest.mark.parametrize(
    "options",
    [{}, {"channels": 1, "fit": "pad"}, {"fit": "crop", "crop_fraction": 0.5}],
)
def test_images_are_those_of_decode_image(mixed, options):
    ds = jd.read_image_folder(mixed, size=(16, 20), **options)
    expected = [jd.io.decode_image(mixed / f"a/{i}.jpg", (16, 20), **options) for i in range(3)]
    np.testing.assert_array_equal(next(iter(ds.batch(3)))["image"], expected)
    assert ds.element_spec["image"].shape == expected[0].shape


def test_unequal_sizes_show_a_fix_that_works(mixed):
    ds = jd.read_image_folder(mixed)
    assert [x["image"].shape for x in ds] == [(50, 40 + i, 3) for i in range(3)]
    with pytest.raises(ValueError, match=r"decode_image\(x, \(224, 224\)\), host=True"):
        next(iter(ds.batch(3)))
    for whole in (ds, jd.read_image_folder(mixed, decode=False)):
        fixed = whole.map(lambda x: jd.io.decode_image(x, (224, 224)), host=True)
        assert next(iter(fixed.batch(3)))["image"].shape == (3, 224, 224, 3)


def test_skipping_is_opt_in_counted_and_repeatable(tmp_path):
    make(tmp_path, "a/0.png", "b/9.png")
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "b/1.jpg").write_bytes(JPEG[:-400])
    (tmp_path / "b/2.jpg").symlink_to(tmp_path / "gone")
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path}/a/empty.jpg") + ".*skip_bad=True"):
        contents(jd.read_image_folder(tmp_path))
    for _ in range(2):
        with pytest.warns(UserWarning, match="skipped 3") as caught:
            ds = jd.read_image_folder(tmp_path, skip_bad=True)
        assert caught[0].filename == __file__
        assert [os.path.basename(bad.where) for bad in ds.skipped] == [
            "empty.jpg",
            "1.jpg",
            "2.jpg",
        ]
        assert "cut short" in ds.skipped[1].reason
        assert len(ds) == 2
        assert contents(ds) == [(0, 0), (1, 1)]
        assert source_of(ds).locate(1) == str(tmp_path / "b/9.png")


def test_labels_are_read_without_the_images(tmp_path):
    ds = jd.read_image_folder(make(tmp_path, "a/0.png", "b/1.png"), size=(2, 2))
    (tmp_path / "b/1.png").unlink()
    assert [int(label) for label in ds["label"]] == [0, 1]
    assert ds["image"][0].shape == (2, 2, 3)
    with pytest.raises(FileNotFoundError, match=r"1\.png"):
        ds["image"][1]


def test_skipping_everything_is_an_error(tmp_path):
    (make(tmp_path, "a/0.png") / "a/0.png").write_bytes(b"")
    with pytest.raises(ValueError, match="Nothing in"):
        jd.read_image_folder(tmp_path, skip_bad=True)


def test_the_fingerprint_follows_files_and_options(tmp_path):
    def fingerprint(**options):
        return source_of(jd.read_image_folder(tmp_path, **options)).fingerprint()

    make(tmp_path, "a/0.png", "a/1.png", "b/2.png")
    seen = [fingerprint(), fingerprint(size=(2, 2)), fingerprint(class_names=["b", "a"])]
    assert fingerprint() == seen[0]
    os.utime(tmp_path / "a/1.png", (1, 1))
    seen.append(fingerprint())
    os.rename(tmp_path / "a/1.png", tmp_path / "b/1.png")
    seen.append(fingerprint())
    assert len(set(map(repr, seen))) == 5


def test_the_source_can_be_pickled(mixed):
    source = source_of(jd.read_image_folder(mixed, size=(8, 8)))
    indices = np.array([2, 0])
    np.testing.assert_equal(pickle.loads(pickle.dumps(source)).read(indices), source.read(indices))


@pytest.mark.slow
def test_only_the_index_is_held(tmp_path):
    def held(count):
        folder = tmp_path / str(count) / "a"
        folder.mkdir(parents=True)
        for index in range(count):
            (folder / f"{index}.jpg").write_bytes(JPEG)
        tracemalloc.start()
        try:
            ds = jd.read_image_folder(folder.parent, size=(32, 32)).shuffle(seed=0).batch(10)
            assert sum(len(batch["label"]) for batch in ds.as_numpy_iterator()) == count
            gc.collect()
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    held(10)
    assert held(2000) - held(200) < 1800 * 700  # An image takes 3,072, and its file 1,500.


def test_splitting_classes_in_order_is_refused(tmp_path):
    ds = jd.read_image_folder(make(tmp_path, "a/1.png", "a/2.png", "b/3.png", "b/4.png"))
    for ordered in (ds, ds.cache()):
        with pytest.raises(ValueError, match=r"class order.*seed"):
            ordered.split(0.5, 0.5)
    assert "split(seed=0)" in ds.split(0.5, 0.5, seed=0)[0].explain()
    assert [len(part) for part in ds.shuffle(seed=0).split(0.5, 0.5)] == [2, 2]
