import pathlib

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxdata as jd
from jaxdata._config import nodes, yaml_text

BASE = """
    vars: {n: 4}
    datasets:
      train:
        - range: 10
        - skip: 1
        - batch: ${vars.n}
      test:
        - range: [20, 23]
        - batch: 2
"""
OWN = """
    import pathlib
    import jaxdata as jd

    def add(x, amount=1):
        return x + amount

    def noise(key, x, *, scale):
        import jax
        return x + scale * jax.random.uniform(key)

    def draw(rng, x):
        return x + 100 * rng.integers(1, 9)

    def numbers(file: pathlib.Path):
        return [int(word) for word in pathlib.Path(file).read_text().split()]

    def twice(ds, times=2):
        return ds.repeat(times)

    def scrambled(ds):
        return ds.shuffle()
"""


def values(ds):
    return [jax.tree.map(lambda x: np.asarray(x).tolist(), e) for e in ds.iterator()]


def chain(*steps, **others):
    return jd.from_config({"datasets": {"a": list(steps), **others}})["a"]


@pytest.mark.parametrize(
    ("overrides", "train"),
    [
        ([], [[1, 2, 3, 4], [5, 6, 7, 8], [9]]),
        (["n=9"], [list(range(1, 10))]),
        ("vars.n=9e0", [list(range(1, 10))]),
        (["train.batch.drop_remainder=yes"], [[1, 2, 3, 4], [5, 6, 7, 8]]),
        (["datasets.train.batch={drop_remainder: true}", "n=5"], [[1, 2, 3, 4, 5]]),
        (["train.batch.drop_remainder=true", "train.batch=6"], [[1, 2, 3, 4, 5, 6]]),
        (["~train.batch", "train.1.count=8"], [8, 9]),
        (["train.-1={take: 2}"], [1, 2]),
        (["*.skip=7"], [[7, 8, 9]]),
        (["train=[{range: 2}]"], [0, 1]),
        ({"train.range": [5, 8], "n": 1}, [[6], [7]]),
    ],
)
def test_overrides(write, overrides, train):
    datasets = jd.from_config(write(BASE), overrides)
    assert values(datasets["train"]) == train
    assert values(datasets["test"]) == [[20, 21], [22]]


def test_a_config_extends_others_and_changes_their_steps_by_name(write):
    write(BASE, "lib/base.yaml")
    write("{extends: base.yaml, vars: {n: 3}}", "lib/left.yaml")
    write("{extends: base.yaml, datasets: {train: {skip: 3}}}", "lib/right.yaml")
    text = """
        extends: [lib/left.yaml, lib/right.yaml]
        datasets:
          train:
            batch: {drop_remainder: true}
          test: null
          more: [from: train, take: 1]
    """
    datasets = jd.from_config(write(text))
    assert list(datasets) == ["train", "more"]
    assert values(datasets["train"]) == [[3, 4, 5], [6, 7, 8]]
    assert values(jd.as_numpy(datasets)["more"]._dataset) == [[3, 4, 5]]
    with pytest.raises(KeyError, match="Did you mean 'train'"):
        datasets["trian"]


def test_an_op_within_a_map_is_changed_by_its_name(write):
    write(OWN, "own.py")
    write("datasets: {a: [range: 2, map: [own.add: 1, jax.numpy:negative]]}", "base.yaml")
    child = write("{extends: base.yaml, datasets: {a: {map: {fn: {add: {amount: 5}}}}}}")
    assert values(jd.from_config(child)["a"]) == [-5, -6]
    assert values(jd.from_config(child, ["a.map.fn.add.amount=2"])["a"]) == [-2, -3]
    assert values(jd.from_config(child, ["~a.map.fn.negative"])["a"]) == [5, 6]


def test_a_path_is_relative_to_where_it_was_written(write, tmp_path, monkeypatch):
    for folder, number in [("lib [1]", 1), ("app", 2), (".", 3), ("home", 4)]:
        write(f"x\n{number}\n", f"{folder}/d/t.csv")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    base = "{vars: {root: d}, datasets: {a: [read_csv: '${vars.root}/*.csv']}}"
    write(base, "lib [1]/base.yaml")
    write("{extends: '../lib [1]/base.yaml'}", "app/same.yaml")
    write("{extends: same.yaml, vars: {root: d}}", "app/own.yaml")
    cases = [("same", []), ("own", []), ("own", ["root=d"]), ("own", ["root=~/d"])]
    found = [values(jd.from_config(f"app/{name}.yaml", given)["a"]) for name, given in cases]
    assert found == [[{"x": number}] for number in (1, 2, 3, 4)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_type_them(tmp_path, encoding):
    text = """---
# Größe
datasets:
  a:
  - from_tensor_slices:
      tree: &t {x: [1e-3, 010, 1_000], 'no': [no, Yes, off], when: [2024-01-02, 1:30, é]}
  - shuffle:
  - take: 1e3
  - batch: {<<: {batch_size: 3, drop_remainder: no}, drop_remainder: True}
"""
    (tmp_path / "c.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    datasets = jd.from_config("c.yaml", ["~a.shuffle"])
    batch = next(datasets["a"].as_numpy_iterator())
    assert batch["x"].tolist() == [0.001, 10, 1000]
    assert batch["no"].tolist() == [False, True, False]
    assert batch["when"].tolist() == ["2024-01-02", "1:30", "é"]


def test_a_value_is_text_where_text_is_wanted(write):
    write("no,010,x\n1,2,3\n", "2024")
    config = write("datasets: {a: [read_csv: {path: 2024, columns: [no, 010], encoding: None}]}")
    assert values(jd.from_config(config)["a"]) == [{"no": 1, "010": 2}]


def test_own_functions_as_sources_verbs_and_ops(write):
    write(OWN, "lib/own.py")
    write("3 4", "lib/n.txt")
    text = """
        datasets:
          a:
            - own.py:numbers: n.txt
            - own:twice: {times: 2}
            - map: [own.add, own.add: 10]
          b:
            - range: 3
            - random_map: {seed: 0, host: true, fn: [own.add, own.draw]}
          c:
            - range: 3
            - random_map: {seed: 0, fn: {own.noise: {scale: 0.5}}}
    """
    datasets = jd.from_config(write(text, "lib/c.yaml"))
    assert values(datasets["a"]) == [14, 15, 14, 15]
    assert [(x % 100, x > 100) for x in values(datasets["b"])] == [(1, True), (2, True), (3, True)]
    assert all(0 < x - i < 0.5 for i, x in enumerate(values(datasets["c"])))


def test_files_of_one_name_in_two_folders_stay_apart(write):
    for number in (1, 2):
        write(f"def f(x): return x + {number}", f"{number}/own.py")
        config = write("datasets: {a: [range: 1, map: own.f]}", f"{number}/c.yaml")
        assert values(jd.from_config(config)["a"]) == [number]


def test_datasets_use_each_other():
    others = {"_b": [{"range": [5, 7]}]}
    assert values(chain({"range": 1}, {"concatenate": "_b"}, **others)) == [0, 5, 6]
    assert values(chain({"zip": ["_b", [{"range": 9}]]}, **others)) == [(5, 0), (6, 1)]
    assert values(chain({"zip": {"datasets": {"x": "_b"}}}, **others)) == [{"x": 5}, {"x": 6}]
    part = {"split": {"fractions": [0.5, 0.5], "part": 1}}
    assert values(chain({"from": "_b"}, part, **others)) == [6]


def test_class_names_can_come_from_another_dataset():
    from PIL import Image

    for folder in ("train/a", "train/b", "held/b"):
        pathlib.Path(folder).mkdir(parents=True)
        Image.new("RGB", (2, 2)).save(f"{folder}/0.png")
    held = {"read_image_folder": {"path": "held", "class_names": "train"}}
    assert chain(held, train=[{"read_image_folder": "train"}])[0]["label"] == 1


def test_ops_made_of_ops():
    image = np.array([[[10], [20]]], np.uint8)
    options = {"one_of": {"fns": ["invert", ["flip_left_right", "invert"]], "weights": [0, 1]}}
    ops = [options, {"with_probability": {"fn": "invert", "p": 0}}]
    ds = chain({"from_tensors": {"tree": image}}, {"random_map": {"fn": ops}})
    assert values(ds) == [[[[235], [245]]]]


@pytest.mark.parametrize("padding", [[1, 2], [[0, 2], [3, 1]]])
def test_an_argument_takes_each_kind_of_list_that_its_annotation_has(padding):
    image = {"from_tensors": {"tree": np.zeros((1, 1, 1), np.uint8)}}
    assert chain(image, {"map": [{"pad": {"padding": padding}}]})[0].shape == (3, 5, 1)


def test_the_mesh_and_shardings():
    tree = {"x": np.zeros((16, 4)), "y": np.zeros(16)}
    steps = [{"from_tensor_slices": {"tree": tree}}, {"batch": 8}]
    steps.append({"prefetch_to_device": {"sharding": {"x": ["data", "model"], "y": "data"}}})
    config = {"mesh": {"data": -1, "model": 2}, "datasets": {"a": steps}}
    datasets = jd.from_config(config)
    batch = datasets["a"][0]
    assert dict(datasets.mesh.shape) == {"data": 4, "model": 2}
    assert (batch["x"].sharding.spec, batch["y"].sharding.spec) == (P("data", "model"), P("data"))
    assert jd.from_config(config, ["mesh.data=2"]).mesh.size == 4
    with pytest.raises(ValueError, match=r"override mesh.model=3: .* multiple of 3 devices"):
        jd.from_config(config, ["mesh.model=3"])


def test_a_saved_config_gives_the_same_batches_from_anywhere(write, tmp_path, monkeypatch):
    write(OWN, "own.py")
    write(" ".join(map(str, range(50))), "${n}.txt")
    text = """
        datasets:
          _all: [own.numbers: "$${n}.txt", shuffle]
          a:
            - sample_from_datasets: [_all, [range: 50, shuffle]]
            - random_map: {fn: {own.noise: {scale: 1e-1}}}
            - take: 20
    """
    first = jd.from_config(write(text))
    first.save("saved.yaml")
    assert values(jd.from_config("c.yaml")["a"]) != values(first["a"])
    (tmp_path / "far").mkdir()
    monkeypatch.chdir(tmp_path / "far")
    pathlib.Path("../saved.yaml").rename("saved.yaml")
    again = jd.from_config("saved.yaml")
    assert [list(again["a"]) for _ in range(2)] == [list(first["a"]) for _ in range(2)]
    assert again.resolved() == first.resolved()


def test_a_config_with_no_seed_resumes_from_a_state_and_then_saves_that_seed():
    config = {"datasets": {"a": [{"range": 50}, "shuffle"]}}
    first, second = iter(jd.from_config(config)["a"]), jd.from_config(config)
    next(first)
    resumed = iter(second["a"])
    resumed.set_state(first.get_state())
    rest = [int(x) for x in first]
    assert [int(x) for x in resumed] == rest == values(jd.from_config(second.resolved())["a"])[1:]


def test_what_cannot_be_saved_is_said(write):
    write(OWN, "own.py")
    with pytest.warns(UserWarning, match="scrambled drew a seed"):
        jd.from_config(write("datasets: {a: [range: 3, own.scrambled]}")).resolved()
    datasets = jd.from_config({"datasets": {"a": [{"range": 3}, {"map": lambda x: -x}]}})
    assert values(datasets["a"]) == [0, -1, -2]
    with pytest.raises(ValueError, match=r"a\.1\.map: A value of type function cannot be written"):
        datasets.save("saved.yaml")


def test_a_cache_outlives_a_change_of_layout_but_not_of_arguments(write):
    write("def f(x, by):\n    return x + by", "own.py")
    text = "datasets: {a: [range: 2, map: {host: yes, fn: [own.f: {by: 1}]}, cache: store]}"
    assert values(jd.from_config(write(text))["a"]) == [1, 2]
    (manifest,) = pathlib.Path("store").glob("*/manifest.json")
    built = manifest.read_text()
    assert values(jd.from_config(write(f"# moved\n{text}"))["a"]) == [1, 2]
    assert manifest.read_text() == built
    assert values(jd.from_config("c.yaml", ["a.map.fn.f.by=5"])["a"]) == [5, 6]


TRICKY = st.sampled_from(["1e-3", "no", "010", "~", "", "<<", "0x1F", "None", ".5", "a: b", "*"])
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | TRICKY
)
TREES = st.recursive(SCALARS, lambda x: st.lists(x) | st.dictionaries(st.text() | TRICKY, x))


@pytest.mark.slow
@hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=150)
@hypothesis.given(TREES)
def test_what_is_written_is_read_back(tree):
    read = yaml_text.parse(yaml_text.write([tree]), lambda _: nodes.Location("", pathlib.Path()))
    assert read.plain() == [tree]


@pytest.mark.parametrize("op", ["decode_audio", {"decode_video": {"frames": 8}}])
def test_decoders_of_sound_and_video_are_ops(op):
    ds = chain({"from_tensor_slices": {"tree": ["a", "b"]}}, {"map": {"fn": op, "host": True}})
    assert len(ds) == 2
