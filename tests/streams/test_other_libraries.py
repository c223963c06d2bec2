"""Real datasets and tokenizers of other libraries, built here. Each test skips without its own."""

import importlib.util
import io
import pathlib
import runpy
import warnings

import numpy as np
import pytest
from PIL import Image

import jaxdata as jd

D = jd.Dataset


def library(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip(name)


def test_torch():
    torch = library("torch")
    tensors = torch.utils.data.TensorDataset(torch.arange(20.0).reshape(10, 2), torch.arange(10))
    for source in (tensors, torch.utils.data.Subset(tensors, range(10))):
        ds = D.from_source(source).shuffle(seed=0).map(lambda x, y: (x[0] / 2, y)).batch(10)
        [(x, y)] = ds
        assert x.tolist() == y.tolist() != sorted(y.tolist()) == list(range(10))


def test_torch_tensors_that_numpy_does_not_take():
    torch = library("torch")
    items = [(torch.ones(2, requires_grad=True), torch.full((2,), 1.5, dtype=torch.bfloat16))]
    [(x, y)] = D.from_source(items)
    assert (x.tolist(), y.tolist(), y.dtype.name) == ([1, 1], [1.5, 1.5], "bfloat16")


def test_grain(tmp_path):
    grain = library("grain")
    mapped = grain.MapDataset.range(10).map(lambda i: {"x": np.full(2, i)})
    assert [b["x"][:, 0].tolist() for b in D.from_source(mapped).skip(5).batch(3)] == [
        [5, 6, 7],
        [8, 9],
    ]
    with pytest.raises(ValueError, match="None at item 1"):
        list(D.from_source(mapped.filter(lambda e: e["x"][0] != 1)))
    records = library("array_record.python.array_record_module")
    writer = records.ArrayRecordWriter(str(tmp_path / "a.array_record"), "group_size:1")
    for record in (b"a", b"b\0", b"c"):
        writer.write(record)
    writer.close()
    source = grain.sources.ArrayRecordDataSource(str(tmp_path / "a.array_record"))
    assert next(iter(D.from_source(source).select([2, 1]).batch(2))).tolist() == [b"c", b"b\0"]


@pytest.mark.parametrize("form", [None, "numpy"])
def test_hugging_face(form, tmp_path):
    datasets = library("datasets")
    png = io.BytesIO()
    Image.new("RGB", (3, 2), (9, 8, 7)).save(png, "png")
    columns = {
        "text": ["a", "b", "c"],
        "ids": [[1], [], [2, 3]],
        "image": [{"bytes": png.getvalue()}] * 3,
    }
    table = (
        datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).with_format(form)
    )
    for ds in (D.from_source(table), D.from_source(table).cache(tmp_path)):
        [batch] = ds.padded_batch(3)
        assert batch["text"].tolist() == ["a", "b", "c"]
        assert batch["ids"].tolist() == [[1, 0], [0, 0], [2, 3]]
        assert batch["image"].tolist() == [[[[9, 8, 7]] * 3] * 2] * 3
    changed = table.select([0, 0, 2])
    assert next(iter(D.from_source(changed).cache(tmp_path)["text"].batch(3))).tolist() == [
        "a",
        "a",
        "c",
    ]


@pytest.mark.slow
def test_a_tokenizer_through_a_cache(tmp_path):
    tokenizers = library("tokenizers")
    lines = ["the cat sat", "", "the dog sat down"]
    (tmp_path / "a.txt").write_text("\n".join(lines))

    def made(*words):
        vocabulary = {word: number for number, word in enumerate(["?", *words])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def tokens(tokenizer):
        ds = jd.read_text_lines(tmp_path / "a.txt").map(
            lambda line: tokenizer.encode(line).ids, host=True
        )
        ds = ds.cache(tmp_path / "tokens").pack(1)
        assert len(ds) == 7
        return [int(row["tokens"][0]) for row in ds]

    assert tokens(made("the", "cat", "sat")) == [1, 2, 3, 1, 0, 3, 0]
    # The cache must notice another vocabulary.
    assert tokens(made("dog", "the", "sat")) == [2, 0, 3, 2, 1, 3, 0]
    if importlib.util.find_spec("flax"):
        example = runpy.run_path(
            str(pathlib.Path(__file__).parents[2] / "examples/language_model.py")
        )
        tokenize, size = example["load_tokenizer"](str(tmp_path / "tokenizer.json"))
        row = example["make_dataset"]([tmp_path / "a.txt"] * 2, tokenize, tmp_path, 64, 9)[0]
        assert 0 < row["tokens"].max() < size
