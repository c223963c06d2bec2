"""`load` of `huggingface:` names, with the Hub's real client."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image
from reader_files import lists
from test_parquet_on_stores import in_lanes, parquet, shards, touched

import jaxdata as jd

datasets = pytest.importorskip("datasets")

NAME = "huggingface:some/set"
CARD = b"""\xef\xbb\xbf---\r
configs:\r
- config_name: small\r
  data_files:\r
  - split: train\r
    path: ./small/train-*\r
  - split: held_out\r
    path: [small/b.parquet, small/a.parquet]\r
- config_name: '2024'\r
  data_dir: new\r
  default: true\r
- config_name: text\r
  data_files: text/*\r
dataset_info:\r
- config_name: small\r
  features:\r
  - name: x\r
    dtype: {class_label: {names: {'0': no, '2': '007', '1': yes}}}\r
  - name: pages\r
    list: {image: {mode: L}}\r
---\r
"""


@pytest.fixture
def load(cloud):
    options = cloud.place("hf")[1]
    return lambda name=NAME, *more, fn=jd.load, **others: fn(
        name, *more, storage_options=options, **others
    )


def picture(shade, kind="PNG", **options):
    Image.new("L", (3, 2), shade).save(sink := io.BytesIO(), kind, **options)
    return {"bytes": sink.getvalue(), "path": None}


def pushed(numbers):
    """A file as the `datasets` library writes it."""
    kinds = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["even", "odd"])}
    kinds["note"] = datasets.Value("string")
    rows = [{"img": picture(n), "label": n % 2, "note": f"é{n}"} for n in numbers]
    datasets.Dataset.from_list(rows, datasets.Features(kinds)).to_parquet(sink := io.BytesIO(), 4)
    return sink.getvalue()


@pytest.fixture
def pictures(cloud):
    cloud.files = {
        "data/test-00000-of-00001.parquet": pushed(range(100, 105)),
        "data/train-00000-of-00002.parquet": pushed(range(13)),
        "data/train-00001-of-00002.parquet": pushed(range(13, 20)),
    }


def shades(ds):
    return [int(row["img"][0, 0, 0]) for row in jd.as_numpy(ds)]


@pytest.mark.usefixtures("pictures")
def test_images_labels_and_slices(load):
    every, info = load("huggingface:some__set@main", with_info=True)
    assert (list(every), every["test"].class_names) == (["train", "test"], ["even", "odd"])
    assert (info.splits["train[:50%]"].num_examples, info.features["label"].num_classes) == (10, 2)
    row = every["train"][15]
    assert (row["img"].shape, row["label"], row["note"]) == ((2, 3, 3), 1, "é15")
    assert shades(pickle.loads(pickle.dumps(load(NAME, "all")))) == [*range(20), *range(100, 105)]
    some = load(NAME, "train[55%:-10%]+test[-1:]+train[1shard]")
    assert shades(some) == [*range(11, 18), 104, *range(13, 20)]
    notes = sorted(f"é{n}" for n in range(11, 18))
    assert sorted(in_lanes(load(NAME, "train[11:18]")["note"], 6, 3)) == notes
    assert load(NAME, "test", decode=False)[0]["img"] == picture(100)["bytes"]
    with pytest.raises(ValueError, match="reads one source twice"):
        every["train"].concatenate(some).split(0.5, 0.5, seed=0)
    with pytest.raises(ValueError, match=r"no split 'tran'. Did you mean 'train'"):
        load(NAME, "tran")


@pytest.mark.slow
@pytest.mark.usefixtures("pictures")
def test_pairs_of_input_and_label(load):
    (x, y), (_, y_test) = load(fn=jd.load_arrays)
    assert [int(image[0, 0, 0]) % 2 for image in x] == y.tolist() == [0, 1] * 10
    assert len(y_test) == 5
    images, labels = next(iter(load(NAME, "train", as_supervised=True).repeat().batch(4, lanes=2)))
    np.testing.assert_array_equal(images[:, 0, 0, 0] % 2, labels)


def test_configs_and_features_come_from_the_card(cloud, load):
    turned = Image.Exif()
    turned[0x0112] = 6
    pages = [[picture(9, "JPEG", exif=turned)] * 2]
    names = ["small/train-0.parquet", "small/a.parquet", "small/b.parquet"]
    cloud.files = {name: parquet({"x": [n], "pages": pages}) for n, name in enumerate(names)}
    cloud.files |= {"README.md": CARD, "new/dev.parquet": parquet({"y": [5]}), "text/a.jsonl": b"1"}
    cloud.files["small/train-more/a.parquet"] = parquet({"x": [9], "pages": pages})
    small = load(f"{NAME}/small")
    assert {split: lists(ds["x"]) for split, ds in small.items()} == {
        "train": [0],
        "held_out": [2, 1],
    }
    assert small["train"].class_names == ["no", "yes", "007"]
    assert small["train"][0]["pages"].shape == (2, 3, 2, 1)
    assert lists(load()["validation"]) == lists(load(f"{NAME}/2024", "validation")) == [{"y": 5}]
    with pytest.raises(ValueError, match=r"no config 'smal'. Did you mean 'small'"):
        load(f"{NAME}/smal")
    with pytest.raises(ValueError, match=r"not stored as Parquet.*text/a\.jsonl.*read_json_lines"):
        load(f"{NAME}/text")
    cloud.files["README.md"] = CARD.replace(b"default: true", b"")
    with pytest.raises(ValueError, match=f"no default. Name one, as in '{NAME}/small'"):
        load()


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "names",
    [
        ["a.parquet", "b/c.parquet"],
        ["train.parquet", "my_test.parquet", "latest.parquet", "val-1.parquet"],
        ["train/a.parquet", "train/test.parquet", "x-eval/b.parquet"],
        ["training_x/a.parquet", "contest/a.parquet", "a/dev2/b/c.parquet"],
        [
            "data/extra-00000-of-00001-ab.parquet",
            "data/test-00000-of-00001.parquet",
            "train.parquet",
        ],
    ],
)
def test_splits_are_told_from_names_as_the_library_tells_them(cloud, load, tmp_path, names):
    cloud.files = {name: parquet({"name": [name]}) for name in names}
    for name in names:
        (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "d" / name).write_text("x")
    folder, library = str(tmp_path / "d"), datasets.data_files
    theirs = library.DataFilesDict.from_patterns(library.get_data_patterns(folder), folder)
    assert {split: lists(ds["name"]) for split, ds in load().items()} == {
        split: [name.removeprefix(f"{folder}/") for name in files]
        for split, files in theirs.items()
    }


@pytest.mark.slow
def test_a_whole_split_in_lanes_counts_no_file(cloud, load):
    cloud.files = shards([3000] * 80)
    ds = load(NAME, "train")["id"].shuffle(10, seed=0).repeat().batch(8, lanes=2)
    iterator = iter(ds)
    next(iterator), iterator.get_state(), ds.explain()
    assert len(touched(cloud)) < 40


@pytest.mark.slow
def test_what_cannot_be_loaded(cloud, load):
    for name in ["huggingface:mnist", "huggingface:some/set:1.0.0"]:
        with pytest.raises(ValueError, match="as on the Hub, with its owner"):
            load(name)
    with pytest.raises(ValueError, match=r"download=False.*'name/config:1\.0\.0'"):
        load(download=False)
    with jd.testing.mock_data(), pytest.raises(ValueError, match="mock_data cannot"):
        load()
    assert not cloud.log
    cloud.fault = lambda request: 401 if "other" in request.path else None
    with pytest.raises(OSError, match=r"(?s)some/other.*(is private|credentials)"):
        load("huggingface:some/other")
    cloud.files = {"data/train-00001-of-00002.parquet": parquet({"x": [1]})}
    with pytest.raises(ValueError, match="lacks number 0"):
        load()
