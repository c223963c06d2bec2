import io
import json

import jax
import numpy as np
import pytest
import tfds_builders as toys
from PIL import Image

import jaxdata as jd


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    root = tmp_path_factory.mktemp("features")
    return lambda name, **options: jd.load(name, "train", data_dir=root, **options)


def by_index(ds):
    return sorted(jd.as_numpy(ds), key=lambda example: example["index"])


def expected(index):
    """What the builder wrote, with the dtypes that it declared."""
    wrote = toys.ToyFeatures.example(None, index)
    inner, objects = wrote["meta"]["inner"], wrote["objects"]
    inner.update({"weight": np.float32(inner["weight"]), "a/b": np.uint64(inner["a/b"])})
    objects["bbox"] = np.array(objects["bbox"], np.float32).reshape(-1, 4)
    objects["label"] = np.array(objects["label"], np.int64)
    wrote["words"] = np.array([word.encode() for word in wrote["words"]], object)
    return jax.tree.map(lambda leaf: leaf.encode() if isinstance(leaf, str) else leaf, wrote)


def assert_same(found, wanted):
    if isinstance(wanted, bytes):
        assert np.asarray(found, object).item() == wanted
    else:
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_every_feature_comes_back_as_it_was_written(load):
    ds = load("toy_features")
    for _ in range(2):  # From the files, then from memory.
        examples = by_index(ds)
        assert len(examples) == 12
        for index, example in enumerate(examples):
            jax.tree.map(assert_same, example, expected(index))


def test_the_spec_marks_sizes_that_vary(load):
    spec = load("toy_features").element_spec
    assert spec["image"].shape == (None, None, 3)
    assert spec["objects"]["bbox"].shape == (None, 4)
    assert spec["frames"].shape == (2, 2, 2, 3)
    assert (spec["text"].shape, spec["text"].dtype) == ((), object)


def test_a_whole_split_is_padded_with_zeros(load):
    whole = load("toy_features", batch_size=-1)
    assert whole["image"].shape == (12, 6, 7, 3)
    for row, index in enumerate(whole["index"].tolist()):
        image = expected(index)["image"]
        np.testing.assert_array_equal(whole["image"][row, : len(image)], image)
        assert not whole["image"][row, len(image) :].any()
        assert whole["words"][row].tolist() == [[b"", b""], [b"w0", b""], [b"w0", b"w1"]][index % 3]


def test_load_arrays_keeps_images_of_different_sizes_apart():
    (x, y), _ = jd.load_arrays("toy_features", ("train[:10]", "train[10:]"))
    assert (x.shape, y.shape) == ((10,), (10,))
    assert {image.shape for image in x} == {(4, 7, 3), (5, 7, 3), (6, 7, 3)}


def test_undecoded_images_are_the_stored_files(load):
    for index, example in enumerate(by_index(load("toy_features", decode=False))):
        image = Image.open(io.BytesIO(np.asarray(example["image"], object).item()))
        np.testing.assert_array_equal(image, expected(index)["image"])
        assert [type(frame) for frame in example["frames"]] == [bytes, bytes]
        assert_same(example["grid"], expected(index)["grid"])


def test_class_names_are_those_of_the_supervised_label(load):
    ds, info = load("toy_features", as_supervised=True, with_info=True)
    assert ds.class_names == toys.SHAPES == info.features["label"].names
    assert info.splits["train"].num_examples == 12
    assert "toy_features/1.0.0" in repr(info)
    assert load("toy_oddities").class_names is None


def test_as_supervised_needs_a_declared_pair(load):
    with pytest.raises(ValueError, match=r"declares no .input, label. pair .* 'depth', 'index'"):
        load("toy_oddities", as_supervised=True)


def test_images_get_the_declared_channels_whatever_the_file_holds(load):
    palette, rgba, cmyk, grey = (example["photo"] for example in by_index(load("toy_oddities")))
    colour = np.full((8, 8, 3), toys.ToyOddities.COLOUR, np.uint8)
    assert_same(palette, colour)
    assert_same(rgba, colour)
    assert_same(grey, colour[..., [0, 0, 0]])
    np.testing.assert_allclose(cmyk.astype(int), colour, atol=3)


def test_float_images_nested_sequences_and_absent_values(load):
    for index, example in enumerate(by_index(load("toy_oddities"))):
        wrote = toys.ToyOddities.example(toys.ToyOddities, index)
        assert_same(example["depth"], wrote["depth"])
        assert [row.tolist() for row in example["nested"]] == wrote["nested"]
        assert example["maybe"] == (index if index % 2 else np.iinfo(np.int32).min)


def test_sequences_of_images_and_of_packed_tensors(load):
    examples = by_index(load("toy_albums"))
    assert examples[0]["clip"].shape == (0, 2, 2, 3)
    for index, example in enumerate(examples):
        wrote = toys.ToyAlbums.example(None, index)
        example["shelf"] = [list(clip) for clip in example["shelf"]]
        for name in ("clip", "album", "shelf", "waves"):
            jax.tree.map(assert_same, list(example[name]), wrote[name])


def test_the_old_form_of_features_json(copy_toy):
    def node(name, **content):
        return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}

    file = copy_toy() / "features.json"
    before = jd.load("toy", "test", batch_size=-1)
    old = node(
        "features_dict.FeaturesDict",
        index=node("tensor_feature.Tensor", shape=[], dtype="int64"),
        image=node("image_feature.Image", shape=[6, 5, 3], dtype="uint8", encoding_format="png"),
        label=node("class_label_feature.ClassLabel", num_classes=3),
    )
    file.write_text(json.dumps(old))
    jax.tree.map(assert_same, jd.load("toy", "test", batch_size=-1), before)
    file.unlink()  # Older still: only the builder's code describes the features.
    jax.tree.map(assert_same, jd.load("toy", "test", batch_size=-1), before)
