import pathlib

import hypothesis
import hypothesis.strategies as st
import pytest

import jaxdata as jd

# Its file does not exist, so an error about anything else came before any read.
HEAD = "datasets:\n  train:\n    - read_csv: absent.csv\n"


@pytest.mark.parametrize(
    ("rest", "line", "message"),
    [
        ("    - shufle", 4, "no verb 'shufle'. Did you mean 'shuffle'"),
        ("    - batch:\n        batch_size: 2\n        drop_reminder: true", 6, "'drop_remainder'"),
        ("    - batch: many", 4, "batch_size of batch must be an integer. Got many"),
        ("    - batch: 2.5", 4, "must be an integer"),
        ("    - batch: true", 4, "must be an integer"),
        ("    - batch:\xa02", 4, "no-break space"),
        ("    - batch", 4, "needs the argument 'batch_size'"),
        ("    - batch(32)", 4, "after a colon"),
        ("    - batch:\n      batch_size: 2", 5, "indent it further"),
        ("    - shuffle: {seed: '1'}", 4, "must be an integer or null"),
        ("    - shuffle:\n        seed:", 5, "seed has no value"),
        ("    - map:\n        - to_flaot", 5, "Did you mean 'to_float'"),
        ("    - map: {to_float: 3}", 4, "map has no argument 'to_float'.* under fn"),
        ("    - map: [to_float: 3]", 4, "takes no arguments"),
        ("    - to_float", 4, "an op, which goes under map"),
        ("    - map: [random_flip_up_down]", 4, "goes under random_map"),
        ("    - random_map: to_float", 4, "is not random"),
        ("    - map: decode_image", 4, "host: true"),
        ("    - random_map: {fn: random_rot90, host: true}", 4, "runs on the device"),
        ("    - random_map: [random_crop: [a, b]]", 4, "a list of integers"),
        ("    - map: nowhere.f", 4, "no module 'nowhere'"),
        ("    - map: math:sqr", 4, "Did you mean 'sqrt'"),
        ("    - map: own.py:f", 4, "no file"),
        ("    - map: !!python/name:os.getcwd ''", 4, "no YAML tags"),
        ("    - take: ${vars.n}", 4, "no variable 'vars.n'"),
        ("    - take: ${vars.n\n", 4, "must be an integer"),
        ("    - concatenate: trian", 4, "Did you mean 'train'"),
        ("    - concatenate: train", 4, "use each other: train -> train"),
        ("    - prefetch_to_device: dta\nmesh: {data: -1}", 4, "Did you mean 'data'"),
        ("    - prefetch_to_device: data", 4, "no mesh"),
        ("mesh: {a: -1, b: -1}", 4, "one may have -1"),
        ("dataset: {}", 4, "Did you mean 'datasets'"),
        ("  train: [range: 1]", 4, "twice. The first is at c.yaml:2"),
        ("  test: [batch: 1]", 4, "begins with a source"),
        ("  test: {load: mnist}", 4, "A dataset is a list"),
        ("  test: [load: mnist]", 4, "needs the argument 'split'"),
        ("  test: [load: {name: mnist, split: [a, b]}]", 4, "must be text"),
        ("  test: [load: {name: mnist, split: train[:5]}]", 4, "put quotes"),
        ("  test: [read_csv: *csv]", 4, "glob, put quotes"),
        ("  test:\n\t- range: 1", 5, "spaces, not tabs"),
        ("---\na: 1", 5, "second document"),
        ("vars: &a {b: *a}", 4, "No anchor"),
        ("    - take: ${vars.a}\nvars: {a: '${vars.b}', b: '${vars.a}'}", 5, "a -> b -> a"),
        ("vars: {a: " + "[" * 70 + "]" * 70 + "}", 4, "nested over 64"),
        ("extends: c.yaml", 4, r"extend each other: .*c.yaml -> .*c.yaml"),
        ("extends: d.yaml", 4, "Cannot read the config d.yaml.* Did you mean 'c.yaml'"),
    ],
)
def test_a_mistake_has_its_line_before_any_read(write, rest, line, message):
    with pytest.raises(ValueError, match=rf"^c\.yaml:{line}: .*{message}"):
        jd.from_config(write(HEAD + rest))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trian.batch=2", "matches nothing.* Did you mean 'train'"),
        ("train.bacth.batch_size=2", "matches nothing.* Did you mean 'batch'"),
        ("train.batch.size=2", "no argument 'size'"),
        ("train.batch.batch_size.x=2", "matches nothing"),
        ("train.batch.batch_size=big", "must be an integer"),
        ("train.batch=null", "override it with ~"),
        ("train.9=shuffle", "matches nothing"),
        ("train.take=1", "2 steps are called take.* 2, 3"),
        ("*.shuffle.seed=1", "matches nothing"),
        ("vars.n=1", "matches nothing"),
        ("mesh.data=1", "matches nothing"),
        ("~train.batch.drop_remainder", "matches nothing"),
        ("unused=2", "no step uses"),
        ("train.batch", "Write path=value"),
        ("train.batch={", "not valid YAML"),
    ],
)
def test_a_bad_override(write, override, message):
    config = write(HEAD + "    - batch: 1\n    - take: 1\n    - take: 1\nvars: {unused: 1}")
    with pytest.raises(ValueError, match=message) as raised:
        jd.from_config(config, [override])
    assert str(raised.value).startswith(f"override {override}: ")


def test_a_bad_value_of_an_op_has_the_line_of_that_argument(write):
    text = """
        datasets:
          train:
            - load: {name: fashion_mnist_sample, split: test}
            - map:
                - to_float
                - resize:
                    method: nearest
                    size: [8, 0]
            - batch: 2
    """
    with pytest.raises(ValueError, match=r"^c\.yaml:8: resize: size must be at least"):
        jd.from_config(write(text))
    with pytest.raises(ValueError, match=r"^override train.batch=0: batch_size must be at least"):
        jd.from_config("c.yaml", ["~train.map", "train.batch=0"])
    with pytest.raises(ValueError, match=r"^c\.yaml:3: .*gives a value of type tuple"):
        jd.from_config("c.yaml", ["train.load.with_info=true"])


@pytest.mark.parametrize(
    ("use", "first"), [("*a{}", "&a0 [x]"), ("'${{vars.a{}}}'", "[x]")], ids=["alias", "variable"]
)
def test_expansion_has_a_limit(write, use, first):
    lines = [f"  a{i + 1}: &a{i + 1} [{', '.join([use.format(i)] * 9)}]\n" for i in range(12)]
    config = write(f"{HEAD}    - take: ${{vars.a12}}\nvars:\n  a0: {first}\n{''.join(lines)}")
    with pytest.raises(ValueError, match="expands to over 100,000 values"):
        jd.from_config(config)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "A config is a mapping"),
        (b"datasets:", "has no dataset"),
        (b"#" * (1 << 20) + b"\n", "1,048,576 bytes"),
        (b"a: 1\n# caf\xe9", ":2: This is not UTF-8"),
        (b"a: \x00", "no character 0x0"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_config(tmp_path, data, message):
    (tmp_path / "c.yaml").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        jd.from_config("c.yaml")


SHIPPED = (pathlib.Path(__file__).parents[2] / "configs" / "image_folder.yaml").read_text()
PIECES = st.sampled_from(
    [*"[]{}:-,\n #*&'~1", "null", ": ", "- ", "${vars.size}", "fn", "[]", "{}"]
)


@pytest.mark.slow
@hypothesis.settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
@hypothesis.given(st.integers(0, len(SHIPPED)), st.integers(0, 30), st.lists(PIECES, max_size=3))
@hypothesis.example(0, 0, [])
def test_a_slip_of_the_hand_is_told_with_its_place(write, start, cut, pieces):
    text = SHIPPED[:start] + "".join(pieces) + SHIPPED[start + cut :]
    # A sound config gets as far as its folder of images, which is absent.
    with pytest.raises(ValueError, match=r"^c\.yaml:\d+: ") as raised:
        jd.from_config(write(text))
    assert text != SHIPPED or isinstance(raised.value.__cause__, FileNotFoundError)


def test_the_number_of_files_has_a_limit(write):
    write("datasets: {a: [range: 3]}", "1.yaml")
    for number in range(2, 34):
        write(f"extends: {number - 1}.yaml", f"{number}.yaml")
    assert len(jd.from_config("32.yaml")["a"]) == 3
    with pytest.raises(ValueError, match="at most 32 files"):
        jd.from_config("33.yaml")
