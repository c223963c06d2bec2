"""A state is refused if the records behind it have changed, and only then."""

import gzip
import json
import pathlib
import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from resume_recipes import RECIPES, D, nested, plain, resumed

import jaxdata as jd

STORED = json.loads(pathlib.Path(__file__).with_name("version_2.json").read_text())


def after(ds, count=3):
    it = iter(ds)
    for _ in range(count):
        next(it)
    return json.loads(json.dumps(it.get_state())), it


def assert_refused(ds, state, message="data has changed"):
    it = iter(ds)
    before = it.get_state()
    with pytest.raises(ValueError, match=f"{message}.*allow_changed=True"):
        it.set_state(state)
    assert it.get_state() == before
    it.set_state(state, allow_changed=True)
    assert it.get_state()["position"] == state["position"]
    resumed(ds, it.get_state())


@pytest.mark.parametrize("name", STORED)
def test_stored_states_of_version_2_still_restore(name):
    recipe = (RECIPES | {"nested": nested})[name]
    assert resumed(recipe(), STORED[name]["state"]) == STORED[name]["rest"]


def test_a_stored_state_of_version_2_still_knows_its_data():
    assert_refused(nested(shift=0.5), STORED["nested"]["state"], "inner Dataset")


def lines(folder, numbers):
    (folder / "a.txt").write_text("".join(f"{n}\n" for n in numbers))


def packed_lines(folder, numbers):
    text = "".join(f"{n}\n" for n in numbers)
    (folder / "a.txt.gz").write_bytes(gzip.compress(text.encode(), compresslevel=0))


def table(folder, numbers):
    (folder / "a.csv").write_text("x,y\n" + "".join(f"{n / 7},a\n" for n in numbers))


def parquet(folder, numbers):
    pq.write_table(pa.table({"x": list(numbers)}), folder / "a.parquet")


def images(folder, numbers):
    for i, n in enumerate(numbers):
        (folder / "ab"[i % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (n, 0, 0)).save(folder / "ab"[i % 2] / f"{i}.bmp")


def listed(folder):
    return D.list_files(folder / "*", shuffle=False)


READERS = {
    "lines": (lines, jd.read_text_lines),
    "stream": (packed_lines, jd.read_text_lines),
    "csv": (table, jd.read_csv),
    "parquet": (parquet, jd.read_parquet),
    "images": (images, jd.read_image_folder),
    "names": (lines, lambda folder: listed(folder).repeat(9).map(lambda _: 0, host=True)),
    "interleave": (lines, lambda folder: listed(folder).interleave(jd.read_text_lines, 2)),
    "hidden": (lines, lambda folder: D.range(2).flat_map(lambda _: jd.read_text_lines(folder))),
    "cached": (lines, lambda folder: jd.read_text_lines(folder).map(int, host=True).cache()),
}


@pytest.mark.parametrize("name", READERS)
def test_files_may_move_but_not_change(name, tmp_path):
    write, read = READERS[name]
    first, moved = tmp_path / "first", tmp_path / "moved here"
    first.mkdir()
    write(first, range(10, 40))
    state, it = after(read(first))
    rest = plain(it)
    shutil.copytree(first, moved, copy_function=shutil.copy)
    shutil.rmtree(first)
    assert resumed(read(moved), state) == rest
    write(moved, range(11, 41))
    assert_refused(read(moved), state)


def test_a_change_between_the_sampled_records_shows_in_the_size(tmp_path):
    lines(tmp_path, range(1000))
    state, _ = after(jd.read_text_lines(tmp_path))
    lines(tmp_path, [n * 10 if n == 500 else n for n in range(1000)])
    assert_refused(jd.read_text_lines(tmp_path), state, "sizes")


FLOATS = np.random.default_rng(0).normal(size=(100, 50)).astype(np.float32)


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (FLOATS, FLOATS[::-1]),
        (FLOATS, FLOATS * 1.01),
        (FLOATS, FLOATS[:90]),
        (np.arange(9) + 1.7e9, np.arange(9) + 1.7e9 + 1),
        (np.arange(9) / 2 + 1.7e9, np.arange(9) / 2 + 1.7e9 + 86400),
        (40.7 + FLOATS / 1000, 40.7 + FLOATS[::-1] / 1000),
        (list("abcde"), list("abcdf")),
        ([f"s3://a/{n}/x.jpg" for n in range(9)], [f"s3://a/{8 - n}/x.jpg" for n in range(9)]),
        ([[1], [2, 3], [4], []], [[1, 2], [3], [4], []]),
        ({"x": np.arange(9)}, {"y": np.arange(9) + 1}),
    ],
)
def test_other_arrays_are_refused(before, now):
    state, _ = after(jd.as_numpy(D.from_tensor_slices(before)))
    it = D.from_tensor_slices(now).as_numpy_iterator()
    with pytest.raises(ValueError, match="data has changed"):
        it.set_state(state)
    it.set_state(state, allow_changed=True)
    assert plain(it) == plain(jd.as_numpy(D.from_tensor_slices(now)))[3:]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (FLOATS, np.nextafter(FLOATS, 9)),
        (np.arange(9.0), np.arange(9.0) * (1 + 1e-7)),
        (40.7 + FLOATS / 1000, np.nextafter(40.7 + FLOATS / 1000, 99)),
        ([f"a/{n}/x.jpg" for n in range(9)], [f"/mnt/b/{n}/x.jpg" for n in range(9)]),
        (np.arange(9), np.arange(9, dtype=np.float32)),
        ({"x": np.arange(9)}, {"x": np.arange(9), "y": np.ones(9)}),
        ({"x": np.arange(9)}, (np.arange(9),)),
        ([f"s3://a/{n}.tar" for n in range(9)], [f"gs://b/c/{n}.tar" for n in range(9)]),
    ],
)
def test_the_same_records_in_another_form_restore(before, now):
    state, _ = after(D.from_tensor_slices(before))
    assert resumed(D.from_tensor_slices(now), state) == plain(D.from_tensor_slices(now))[3:]


@pytest.mark.parametrize("other", [D.range(9).shuffle(seed=1), D.range(9), D.range(12)])
def test_allow_changed_accepts_no_other_verbs_or_seeds(other):
    state, _ = after(D.range(9).shuffle(seed=0))
    with pytest.raises(ValueError, match=r"seed|another recipe"):
        iter(other).set_state(state, allow_changed=True)


class Augmented:
    def __init__(self, chance, shift=0):
        self.chance, self.shift, self.reads = chance, shift, 0
        self.rng = np.random.default_rng(Augmented.seeds.pop())

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        self.reads += 1
        return float(self.rng.random() < self.chance), index + self.shift


@pytest.mark.parametrize("chance", [0.02, 0.1, 0.5])
def test_a_source_that_draws_is_judged_by_its_other_fields(chance):
    Augmented.seeds = list(range(60))
    for _ in range(20):
        state = D.from_source(Augmented(chance)).iterator(start=5).get_state()
        iter(D.from_source(Augmented(chance))).set_state(state)
        with pytest.raises(ValueError, match="field 1"):
            iter(D.from_source(Augmented(chance, shift=1))).set_state(state)


def test_only_the_first_state_reads_records():
    Augmented.seeds = [0]
    source = Augmented(0)
    it = iter(D.from_source(source))
    assert source.reads == 0
    assert it.get_state() == it.get_state() == it.get_state()
    assert source.reads == 32


def test_a_damaged_record_does_not_cost_a_checkpoint():
    class Broken(list):
        def __getitem__(self, index):
            return 100 // (9 - index)

    state, _ = after(D.from_source(Broken(range(10))))
    it = iter(D.from_source(Broken(range(10))))
    it.set_state(state)
    assert next(it) == 100 // 6


WRAPPERS = {
    "plain": lambda ds: ds,
    "buffer": lambda ds: ds.shuffle(4, seed=0).batch(2),
    "inside": lambda ds: D.range(2).interleave(lambda _: ds, 2),
    "above": lambda ds: ds.flat_map(lambda x: D.from_tensors(x).repeat(2)),
    "zip": lambda ds: D.zip(D.range(99), ds.repeat(2)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("change", [{"seed": 1}, {"length": 9}, {"shift": 1}])
def test_inner_datasets_and_their_seeds_count(wrap, change):
    def build(seed=0, length=8, shift=0):
        def inner(i):
            return D.from_tensor_slices(np.arange(length) + 100 * i + shift).shuffle(seed=seed)

        return wrap(D.range(3).filter(lambda i: i >= 0).interleave(inner, 2))

    state, it = after(build(), 5)
    again = iter(build())
    again.set_state(state)
    assert again.get_state() == state
    assert (plain([next(again)]), again.get_state()) == (plain([next(it)]), it.get_state())
    assert_refused(build(**change), state, "inner Dataset")


@pytest.mark.parametrize("wrap", [lambda ds: ds, D.ignore_errors, WRAPPERS["buffer"]])
def test_a_generator_runs_once_for_a_restore_and_its_inner_datasets_are_checked_then(wrap):
    def build(shift=0):
        rng = random.Random(0)
        starts = D.from_generator(lambda: rng.sample(range(0, 90, 10), 9))
        return wrap(starts.interleave(lambda i: D.from_tensor_slices(np.arange(8) + i + shift), 2))

    state, it = after(build(), 9)
    again = iter(build())
    again.set_state(state)
    assert again.get_state() == state
    assert plain(again) == plain(it)
    changed = iter(build(shift=1))
    changed.set_state(state)
    with pytest.raises(ValueError, match=r"inner Dataset.*allow_changed=True"):
        next(changed)
    changed.set_state(state, allow_changed=True)
    assert plain(changed)


def test_an_inner_dataset_of_drawn_values_restores():
    def build():
        return D.range(2).flat_map(
            lambda _: D.from_tensor_slices(np.random.default_rng().random(5))
        )

    assert len(resumed(build(), after(build())[0])) == 7


@pytest.mark.filterwarnings("ignore:cache runs")
def test_a_cache_that_was_built_again_in_another_order_is_refused(tmp_path):
    def build():
        return D.range(50).shuffle().cache(tmp_path / "cache")

    build()[0]
    state, it = after(build())
    assert resumed(build(), state) == plain(it)
    shutil.rmtree(tmp_path / "cache")
    assert_refused(build(), state, "seeds that its cache")
