"""`save` and `Dataset.load`: what comes back, and what is built again."""

import collections
import contextlib
import dataclasses
import functools
import gzip
import itertools
import json
import math
import os
import pathlib
import pickle
import shutil
import tarfile

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._cache import arrow_files, checksums, parts
from jaxdata._cache.folder import Folder
from jaxdata._elements import columns
from jaxdata._storage import writing

Pair = collections.namedtuple("Pair", "x y")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_files(monkeypatch):
    """Each block of rows gets a file of its own."""
    monkeypatch.setattr(arrow_files, "FILE_BYTES", 1)
    monkeypatch.setattr(arrow_files, "STRIDE", 3)


@pytest.fixture(params=["mapped", "fetched"])
def access(request, monkeypatch):
    if request.param == "fetched":  # As from a store.
        monkeypatch.setattr(checksums, "_MOST_MAPS", 0)


def rows(ds):
    return list(jd.as_numpy(ds))


def same(ds, other):
    found, expected = rows(ds), rows(other)
    np.testing.assert_equal(found, expected)
    assert jax.tree.structure(found) == jax.tree.structure(expected)


def manifest(folder="out"):
    return json.loads(pathlib.Path(folder, "manifest.json").read_text())


def listed(folder="out"):
    return [file["name"] for file in manifest(folder)["files"]]


ELEMENTS = [
    lambda i: {"a": np.full((2, 3), i, np.uint8), "b": (i / 2, None, {"c": i > 3})},
    lambda i: Pair(np.arange(i), "é\0\udcff" * (i > 20)),
    lambda i: (b"\0" * i, [str(i)] * i, b"x" if i % 2 else "x"),
    lambda i: np.array([None if i % 3 else "", str(i)], object),
    lambda i: list(range(max(i - 20, 0))),
    lambda i: np.full((1 + (i == 37), 2, i % 3), i, jnp.bfloat16),
    lambda i: {1: np.datetime64(i, "D"), 2: np.zeros((0, 3)), 3: np.complex64(i)},
    lambda i: collections.OrderedDict(z=2**62 + i, a=np.full(2000, i, np.float16)),
    lambda i: {"a.b": i, "a": {"b": -i}},
]


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("make", ELEMENTS)
def test_elements_come_back_in_any_order_across_files(make, small_files, access):
    ds = Dataset.range(40).map(lambda i: make(int(i)), host=True)
    assert ds.save("out").element_spec == Dataset.load("out").element_spec
    assert len(listed()) > 8
    same(Dataset.load("out").shuffle(seed=0), ds.shuffle(seed=0))
    same(Dataset(pickle.loads(pickle.dumps(Dataset.load("out")._stage))), ds)


def test_a_set_stands_alone_wherever_it_is_moved():
    ds = jd.load("fashion_mnist_sample", "test[:20]")
    ds.save("out")
    shutil.move("out", "moved")
    for record in pathlib.Path("moved").glob("parts/*/*.json"):
        record.unlink()
    loaded = Dataset.load(pathlib.Path("moved"))
    assert (len(loaded), loaded.class_names) == (20, ds.class_names)
    assert loaded.element_spec == ds.element_spec
    same(loaded["label"], ds["label"])
    same(loaded.batch(7), ds.batch(7))


def test_a_namedtuple_whose_class_is_gone_keeps_its_names():
    gone = collections.namedtuple("Gone", "left right")
    row = Dataset.range(2).map(lambda i: gone(i, -i), host=True).save("out")[1]
    assert (type(row).__name__, row.left, row.right) == ("Gone", 1, -1)


def test_arrow_reads_the_files(small_files):
    def make(i):
        image = np.full((1 + i % 2, 2), i, np.uint8)
        return {"id": i, "meta": {"text": f"é{i}"}, "tokens": np.arange(i % 3), "image": image}

    Dataset.range(12).map(make, host=True).save("out")
    table = pyarrow.dataset.dataset([f"out/{name}" for name in listed()], format="arrow").to_table()
    table.validate(full=True)
    assert table["id"].to_pylist() == list(range(12))
    assert table.schema.field("tokens").type == pa.list_(pa.int64())
    expected = {"id": 5, "image": [5] * 4, "image.shape": [2, 2], "meta/text": "é5"}
    assert table.to_pylist()[5] == expected | {"tokens": [0, 1]}


def test_ints_are_widened_by_a_float_in_another_file(small_files, access):
    ds = Dataset.range(40).map(lambda i: (0.5 if i == 30 else i, [i or 0.5] * 2), host=True)
    found = [(x, y.tolist()) for x, y in rows(ds.save("out"))]
    assert found == [(0.5 if i == 30 else i, [i or 0.5] * 2) for i in range(40)]


def test_large_integers_beside_floats_of_another_file_never_round(small_files):
    def saved(large):
        return Dataset.range(9).map(lambda i: 0.5 if i == 7 else large, host=True).save("out")

    with pytest.raises(ValueError, match=str(2**40 + 1)):
        saved(2**40 + 1).batch(2)[0]
    with pytest.raises(ValueError, match="would round"):
        saved(2**60 + 1)


@pytest.mark.parametrize("seed", range(3))
def test_stored_lengths_act_as_one_array(seed, small_files, access):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 4, 60) * rng.integers(0, 2, 60)
    ds = Dataset.range(60).map(lambda i: (np.full((lengths[i], 2), i), [i] * lengths[i]), host=True)
    first, second = ds.save("out")._stage.source.sequences()
    bounds, expected = first.bounds, np.append(0, lengths.cumsum())
    assert bounds is second.bounds
    np.testing.assert_equal(bounds[np.arange(len(bounds))], expected)
    for start, stop in [(0, 61), (60, 61), (9, 9), *np.sort(rng.integers(0, 62, (9, 2)))]:
        np.testing.assert_equal(bounds[start:stop], expected[start:stop])
    wanted = rng.permutation(np.arange(-1, expected[-1] + 2))
    for side in ("left", "right"):
        np.testing.assert_equal(
            bounds.searchsorted(wanted, side), expected.searchsorted(wanted, side)
        )


@pytest.mark.parametrize("whole", [False, True])
def test_packing_a_saved_set_is_indexed_and_gives_the_same_rows(whole, small_files, access):
    ds = Dataset.range(50).map(lambda i: {"ids": np.arange(i % 7) + i, "weight": i / 2}, host=True)
    packed = ds.save("out").pack(16, whole=whole)
    assert len(packed) > 5
    same(packed, ds.cache().pack(16, whole=whole))


@pytest.mark.slow
@pytest.mark.parametrize("resident", [True, False])
def test_images_in_several_files_are_cropped_as_in_memory(resident, small_files, monkeypatch):
    monkeypatch.setattr(checksums, "WIDE_BYTES", 1)

    def batches(ds):
        ds = ds.shuffle(seed=0).decode_random_crops((4, 4), seed=1, host=not resident).batch(4)
        ds = ds.map(lambda batch: batch["image"] // 2).prefetch_to_device(resident=resident)
        return np.concatenate(list(ds)).tolist()

    images = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
    ds = Dataset.range(12).map(lambda i: {"image": images[i]}, host=True)
    assert batches(ds.save("out")) == batches(ds.cache())


@pytest.mark.parametrize("lanes", [2, 16])
def test_lanes_give_each_saved_row_once(lanes, small_files):
    saved = Dataset.range(40).map(int, host=True).map(lambda i: {"n": i}, host=True).save("out")
    batches = rows(saved.batch(16, lanes=lanes, pad_remainder=True))
    assert sorted(n for batch in batches for n in batch["n"][batch["valid"]]) == list(range(40))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Custom:
    x: int


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dataset.range(3).repeat().save("out"), "before repeat"),
        (lambda: Dataset.range(0).save("out"), "no element"),
        (lambda: Dataset.range(3).save(None), "path or URL"),
        (lambda: Dataset.range(3).save(__file__), "is a file"),
        (lambda: Dataset.range(3).map(Custom, host=True).save("out"), "has a Custom"),
        (lambda: Dataset.range(3).map(lambda i: {str(i): i}, host=True).save("out"), "structure"),
        (lambda: Dataset.range(3).map(lambda i: np.ones([1] * i), host=True).save("out"), "rank"),
        (lambda: Dataset.range(3).map(lambda _: np.ones(1, "i,f"), host=True).save("out"), "void"),
        (lambda: Dataset.load("absent"), "not a folder that save wrote"),
    ],
)
def test_bad_uses(make, message, small_files):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        make()


def test_a_cache_asks_its_recipe_for_a_class():
    for _ in range(2):
        assert rows(Dataset.range(2).map(Custom, host=True).cache("out")) == [Custom(0), Custom(1)]


def test_files_of_others_are_never_touched():
    for name in ("theirs/deep/manifest.json", "out/notes.txt", "out/parts/mine.arrow"):
        if name.startswith("out") and not os.path.exists("out"):
            Dataset.range(3).save("out")
        pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(name).write_text("mine")
    with pytest.raises(FileExistsError, match="did not make"):
        Dataset.range(3).save("theirs")
    assert os.listdir("theirs") == ["deep"]
    assert len(Dataset.range(5).save("out")) == 5
    assert len(list(pathlib.Path("out").glob("parts/*/*.arrow"))) == 1
    assert all(map(os.path.exists, ["out/notes.txt", "out/parts/mine.arrow"]))


def test_a_set_is_served_until_the_next_is_whole_and_may_replace_itself(small_files):
    def doubled(i):
        if i == 15 and os.environ.get("JAXDATA_TEST"):
            raise KeyboardInterrupt
        return 2 * i

    old = Dataset.range(20).save("out")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("JAXDATA_TEST", "1"), old.map(doubled, host=True).save("out")
    assert rows(Dataset.load("out")) == list(range(20))
    assert rows(old.map(doubled, host=True).save("out")) == list(range(0, 40, 2))
    assert rows(old) == list(range(20))


def test_a_damaged_file_is_refused_and_alone_built_again(small_files, access):
    ds = Dataset.range(30).map(lambda i: np.full(9, i), host=True)
    ds.save("out")
    before, file = listed(), manifest()["files"][9]
    with open(f"out/{file['name']}", "r+b") as opened:
        opened.seek(file["fields"][0]["at"]["values"])
        opened.write(b"\xff")
    with pytest.raises(OSError, match="damaged"):
        rows(Dataset.load("out").ignore_errors())
    same(ds.save("out"), ds)
    assert listed()[:9] == before[:9]
    assert file["name"] not in listed()


class Calls:
    """It fails once at `fail`, as a build that is killed there."""

    def __init__(self):
        self.seen = []

    def __call__(self, x):
        self.seen.append(n := int(x["n"] if isinstance(x, dict) else x))
        if os.environ.get("FAIL") == str(n):
            raise RuntimeError("killed")
        return n + int(os.environ.get("SETTING", 0))


def killed(make, at):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAIL", str(at))
        with pytest.raises(RuntimeError, match="killed"):
            make(Calls()).save("out")
    with pytest.raises(OSError, match="unfinished"):
        Dataset.load("out")


RECIPES = {
    "indexed": lambda fn: Dataset.range(200).map(fn, host=True),
    "drawn": lambda fn: Dataset.range(200).map(fn, host=True).random_map(lambda k, x: k, seed=0),
    "filter": lambda fn: Dataset.range(200).filter(lambda x: x % 3 != 2).map(fn, host=True),
    "interleave": lambda fn: (
        Dataset.range(4).interleave(lambda i: Dataset.range(i, 200, 4), 4).map(fn, host=True)
    ),
}


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("least_rows", [64, 1000])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_killed_build_goes_on_where_it_stopped(recipe, least_rows, small_files, monkeypatch):
    monkeypatch.setattr(parts, "LEAST_ROWS", least_rows)
    killed(RECIPES[recipe], 190)
    same(RECIPES[recipe](fn := Calls()).save("out"), RECIPES[recipe](Calls()))
    assert 190 in fn.seen
    assert 12 not in fn.seen


def test_a_build_starts_again_if_the_function_now_gives_other_elements(small_files, monkeypatch):
    killed(RECIPES["indexed"], 190)
    monkeypatch.setenv("SETTING", "1")
    assert rows(RECIPES["indexed"](Calls()).save("out")) == list(range(1, 201))


@pytest.mark.parametrize(
    "make",
    [
        lambda fn: Dataset.from_generator(iter(range(200)).__iter__).map(fn, host=True),
        lambda fn: Dataset.range(200).shuffle().map(fn, host=True),
    ],
)
def test_what_may_not_come_the_same_twice_starts_again(make, small_files):
    killed(make, 190)
    assert sorted(rows(make(Calls()).save("out"))) == list(range(200))


def shard(number, values=None, form="jsonl"):
    values = list(range(100 * number, 100 * number + 20) if values is None else values)
    os.makedirs("raw", exist_ok=True)
    path = pathlib.Path(f"raw/part{number}.{form}")
    text = "".join(json.dumps({"n": n}) + "\n" for n in values).encode()
    if form == "parquet":
        pyarrow.parquet.write_table(pa.table({"n": values}), path)
    else:
        path.write_bytes(gzip.compress(text) if form.endswith("gz") else text)


def corpus(form="jsonl"):
    if form == "listed":
        return Dataset.list_files("raw/*", shuffle=False).flat_map(jd.read_json_lines)
    return jd.read_parquet("raw") if form == "parquet" else jd.read_json_lines("raw")


def built_shards(fn):
    """The first elements are made again as a check."""
    return {n // 100 for n in fn.seen if n % 100 == 19}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("form", "verb"),
    [("jsonl", "cache"), ("jsonl.gz", "save"), ("parquet", "save"), ("listed", "save")],
)
def test_a_new_or_changed_shard_builds_its_own_part_alone(form, verb):
    def recipe(fn, scale):
        ds = corpus(form).map(fn, host=True).filter(lambda n: n % 7 != 0, host=True)
        return ds.flat_map(lambda n: Dataset.from_tensor_slices([n, n * scale]))

    def build(scale=2):
        same(getattr(recipe(fn := Calls(), scale), verb)("out"), recipe(Calls(), scale))
        return built_shards(fn)

    shard(1, form=form), shard(3, form=form)
    assert build() == {1, 3}
    assert build() == set()
    shard(0, form=form), shard(2, form=form)
    assert build() == {0, 2}
    shard(1, range(100, 130), form)
    assert build() == {1}
    os.remove(f"raw/part0.{form}")
    assert build() == set()
    assert build(scale=3) == {1, 2, 3}


def test_shards_that_are_decoded_or_listed_twice_have_a_part_each():
    def build(*numbers):
        ds = jd.read_webdataset([f"{n}.tar" for n in numbers])
        same(ds.save("out"), ds)
        return listed()

    for n in range(3):
        Image.fromarray(np.full((4, 4, 3), n, np.uint8)).save("image.png")
        with tarfile.open(f"{n}.tar", "w") as tar:
            for i in range(n + 1):
                tar.add("image.png", f"{i}.png")
    before, after = build(1, 2), build(0, 1, 2, 1)
    assert (after[1:3], len(set(after))) == (before, 4)


def test_a_file_that_only_the_first_part_read_counts_for_all():
    def build():
        scale = functools.cache(lambda: int(pathlib.Path("scale.txt").read_text()))
        return rows(
            corpus().map(lambda row: row["n"] * scale() ** (row["n"] > 110), host=True).save("out")
        )

    pathlib.Path("scale.txt").write_text("1")
    shard(0), shard(1)
    build()
    os.remove("raw/part0.jsonl")
    assert build()[-1] == 119
    pathlib.Path("scale.txt").write_text("10")
    assert build()[-1] == 1190


def numbering():
    known = {}
    return corpus().map(lambda row: known.setdefault(int(row["n"]), len(known)), host=True)


def without_copies():
    seen = set()
    return corpus().filter(
        lambda r: not (r["n"] % 100 in seen or seen.add(r["n"] % 100)), host=True
    )


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    "make",
    [
        numbering,
        without_copies,
        lambda: corpus().enumerate(),
        lambda: corpus().take_while(lambda row: row["n"] != 105),
        lambda: corpus().random_map(lambda key, row: key, seed=0),
        lambda: corpus().batch(7).map(lambda batch: batch["n"].sum()),
        lambda: corpus().flat_map(lambda row: Dataset.range(4).shuffle(seed=0)),
    ],
)
def test_steps_that_look_beyond_one_element_give_what_the_recipe_does(make):
    shard(1), shard(2)
    for change in (tuple, tuple, lambda: shard(0), lambda: os.remove("raw/part0.jsonl")):
        change()
        same(make().save("out"), make())


def vocabulary():
    words = []

    def number(n):
        if n not in words:
            words.append(n)
        return words.index(n)

    return number


def counter():
    count = 0

    def number(_):
        nonlocal count
        return (count := count + 1) - 1

    return number


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("make", [vocabulary, lambda: functools.cache(counter()), counter])
def test_a_list_or_an_integer_that_decides_elements_is_never_split(make, small_files):
    def recipe(calls):
        return corpus().map(calls, host=True).map(make(), host=True)

    shard(1), shard(2)
    killed(recipe, 219)
    if make is counter:  # Our check has used up its first numbers.
        with pytest.raises(RuntimeError, match="Run it again"):
            recipe(Calls()).save("out")
    assert rows(recipe(Calls()).save("out")) == list(range(40))
    shard(3)
    assert rows(recipe(Calls()).save("out")) == list(range(60))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("make", [vocabulary, counter])
def test_a_function_that_learns_never_takes_its_parts_out_of_order(make, monkeypatch):
    def recipe():
        return corpus().map(lambda row: int(row["n"]), host=True).map(make(), host=True)

    shard(1), shard(2)
    answers = itertools.chain([False], itertools.repeat(True))  # A process that then dies.
    monkeypatch.setattr(Folder, "claim", lambda *_: contextlib.nullcontext(next(answers)))
    with pytest.raises(RuntimeError, match="Run it again"):
        recipe().save("out")
    assert rows(recipe().save("out")) == list(range(40))


def test_save_returns_its_own_set_if_another_follows_at_once(monkeypatch):
    def put_then_replace(name, data):
        put(name, other if name.endswith("manifest.json") else data)

    Dataset.range(5).save("other")
    put, other = writing.put, pathlib.Path("other/manifest.json").read_bytes()
    monkeypatch.setattr(writing, "put", put_then_replace)
    assert rows(Dataset.range(3).save("out")) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:ignore_errors left out")
def test_a_shard_may_be_empty_or_fail_wholly_and_is_tried_again(monkeypatch):
    def fetch(row):
        if row["n"] // 100 == int(os.environ["DOWN"]):
            raise ValueError("not now")
        return row["n"]

    shard(0), shard(1), shard(2, [])
    for down, length in [(1, 20), (9, 40)]:
        monkeypatch.setenv("DOWN", str(down))
        assert len(corpus().map(fetch, host=True).ignore_errors().save("out")) == length


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_whatever_happens_the_folder_holds_the_old_set_or_the_new(seed, monkeypatch):
    def recipe():
        return corpus().map(lambda row: np.full(row["n"] % 3, row["n"] * scale), host=True)

    def mortal(act):
        def dying(*arguments):
            if next(steps) >= life:
                raise Killed
            return act(*arguments)

        return dying

    def stored():
        with contextlib.suppress(OSError):
            return [row.tolist() for row in rows(Dataset.load("out"))]

    monkeypatch.setattr(arrow_files, "FILE_BYTES", 100)
    for name in ("put", "delete"):
        monkeypatch.setattr(writing, name, mortal(getattr(writing, name)))
    rng, scale, steps, life = np.random.default_rng(seed), 1, itertools.count(), math.inf
    shard(9)
    for change in rng.integers(0, 5, 8):
        written = sorted(pathlib.Path("out").glob("parts/*/*-*"))
        if change < 2:
            shard(int(rng.integers(3)), rng.integers(0, 99, rng.integers(25)).tolist())
        elif change == 2:
            scale += 1
        elif written:
            file = written[rng.integers(len(written))]
            file.unlink() if change == 3 else file.write_bytes(file.read_bytes()[:-9])
        old, new = stored(), [row.tolist() for row in rows(recipe())]
        steps, life = itertools.count(), rng.integers(30)
        with contextlib.suppress(Killed):
            recipe().save("out")
        life = math.inf
        assert stored() in (old, new)
        if rng.random() < 0.6:
            recipe().save("out")
            assert stored() == new


def test_a_set_keeps_what_is_known_of_its_labels():
    Image.new("RGB", (4, 4)).save("a.png")
    person = {"id": 7, "name": "person", "keypoints": ["nose", "left_eye", "right_eye"]}
    note = {"id": 1, "image_id": 1, "category_id": 7, "bbox": [0, 0, 2, 2], "keypoints": [1] * 9}
    image = {"id": 1, "file_name": "a.png", "height": 4, "width": 4}
    coco = {"images": [image], "categories": [person], "annotations": [note]}
    pathlib.Path("coco.json").write_text(json.dumps(coco))
    jd.read_coco("coco.json", ".").decode_images().save("out")
    for ds in (Dataset.load("out"), Dataset.load("out").save("again")):
        assert (ds.class_names, ds.category_ids, ds.flip_pairs) == (["person"], [7], [(1, 2)])


@pytest.mark.parametrize("batched", [False, True])
def test_a_cache_replaces_its_folder_of_earlier_shards_but_not_one_of_other_shards(batched):
    def folders(pattern):
        ds = jd.read_json_lines(pattern)
        same((ds := ds.batch(20) if batched else ds).cache("out"), ds)
        return len(os.listdir("out"))

    shard(1), shard(2)
    assert folders("raw/*") == 1
    shard(3), os.remove("raw/part1.jsonl")
    assert folders("raw/*") == 1
    shard(4), shard(5)
    assert folders("raw/part[45]*") == 2
    assert folders("raw/*") == 2
    assert folders("raw/part[23]*") == 3


def test_narrow_rows_stay_right_once_their_checks_have_ended(monkeypatch):
    monkeypatch.setattr(parts, "LEAST_ROWS", 3000)
    table = {"n": np.arange(10_000), "triple": np.arange(30_000, dtype=np.int16).reshape(-1, 3)}
    source = Dataset.from_tensor_slices(table).save("out")._stage.source
    for order in np.random.default_rng(0).integers(0, 10_000, (4, 5000)):
        np.testing.assert_equal(source.read(order), {name: x[order] for name, x in table.items()})
        assert pickle.loads(pickle.dumps(source)).read(order)["n"].tolist() == order.tolist()
    assert source._fields["triple"]._table


def test_saved_windows_are_still_split_with_a_gap():
    windows = Dataset.from_windows(np.arange(60), 5)
    for saved, made in zip(
        windows.save("out").split(0.5, 0.5), windows.split(0.5, 0.5), strict=True
    ):
        same(saved, made)
    series = Dataset.range(2).flat_map(lambda i: Dataset.from_windows(np.arange(30) + 30 * i, 5))
    same(series.save("inner").split(0.5, 0.5)[1], series.cache().split(0.5, 0.5)[1])
    windows.shuffle(seed=0).save("mixed")
    with pytest.raises(ValueError, match="overlap"):
        Dataset.load("mixed").split(0.5, 0.5)


@pytest.mark.parametrize(
    "copied",
    [
        lambda ds: ds.repeat(2),
        lambda ds: ds.concatenate(ds.take(3)),
        lambda ds: ds.flat_map(lambda n: Dataset.from_tensor_slices(n[None]).repeat(2)),
    ],
)
def test_a_set_that_was_saved_with_copies_is_not_split(copied):
    copied(Dataset.range(8)).save("out")
    with pytest.raises(ValueError, match="saved with copies"):
        Dataset.load("out").split(0.5, 0.5, seed=0)
    assert len(Dataset.load("out").split(0.5, 0.5, allow_overlap=True)) == 2


def test_a_set_that_was_saved_with_one_copy_of_each_is_split():
    saved = Dataset.range(8).repeat(1).repeat_each(1).save("out")
    assert list(map(len, saved.split(0.5, 0.5, seed=0))) == [4, 4]


def test_pieces_of_a_lazy_read_are_joined_with_no_copy_of_an_image():
    images = [np.full((2 + i, 3, 3), i, np.uint8) for i in range(6)]
    source = Dataset.from_tensor_slices(images).save("out")._stage.source
    pieces = [source.read_lazily(np.array(some)) for some in ([4, 1], [0, 5, 2])]
    joined = columns.merge([pieces[0], pieces[1][1:]], None, "a test")
    assert isinstance(joined, columns.LazyGather)
    np.testing.assert_equal(list(columns.gathered(joined).rows), [images[i] for i in (4, 1, 5, 2)])


def test_shards_of_a_reader_that_is_encoded_have_a_part_each():
    def build(known):
        ds = corpus("parquet").encode({"n": known})
        same(ds.save("out"), ds)
        return listed()

    shard(1, [5, 6], "parquet"), shard(2, [6, 6, 5], "parquet")
    before = build([5, 6, 7])
    shard(0, [7], "parquet")
    assert build([5, 6, 7])[1:] == before
    assert not set(build([7, 6, 5])) & set(before)
