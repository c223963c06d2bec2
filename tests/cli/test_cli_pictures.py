import pathlib

import jax
import numpy as np
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata import augment
from jaxdata._inspect import drawing, fields, preview


def colours(picture):
    return {colour for _, colour in picture.getcolors(1 << 24)}


def test_preview_shows_the_batch_that_training_saw(cli, config, pets):
    steps = "shuffle: {seed: 3}", "random_map: {seed: 1, fn: [random_brightness: 0.1]}"
    name = config("read_image_folder: pets", *steps, "batch: {batch_size: 5, pad_remainder: yes}")
    ds = jd.from_config(name)["train"]
    seen = [list(ds) for _ in range(3)][2][1]
    report = cli("preview", name, "--epoch", 2, "--step", 1, "--out", "grid.png", "--json")
    indices = [example["index"] for example in report["examples"]]
    order = jd.Dataset.range(12).shuffle(seed=3).batch(5)
    assert indices == next(order.iterator(2, 1)).tolist()
    assert [pathlib.Path(e["where"]).stem for e in report["examples"]] == [
        f"{i:02}" for i in indices
    ]
    with Image.open("grid.png") as picture:
        drawn = colours(picture)
    assert {tuple(image[0, 0].tolist()) for image in seen["image"]} <= drawn
    assert {i for i in range(12) if (20 * i, 0, 255) in drawn} == set(indices)
    last = cli("preview", name, "--step", 2, "--json")["examples"]
    assert [example["padding"] for example in last] == [False, False, True, True, True]
    assert "no step 3" in cli("preview", name, "--step", 3, code=1)
    assert "no seed" in cli("preview", name, "train.shuffle.seed=null", "--step", 0)


def test_preview_refuses_what_it_cannot_draw_or_write(cli, config):
    name = config("range: 9", "batch: 3")
    assert "no image to draw" in cli("preview", name, code=1)
    assert ".png" in cli("preview", name, "--out", "grid.txt", code=2)
    assert "folder that exists" in cli("preview", name, "--out", "absent/grid.png", code=2)


def inverted(key, x):
    return augment.invert(x)


def numbered(start=0):
    images = np.arange(start, start + 12, dtype=np.uint8)[:, None, None] * np.ones((6, 6), np.uint8)
    return jd.Dataset.from_tensor_slices({"image": images})


@pytest.mark.parametrize(
    "recipe",
    [
        lambda: numbered().shuffle(seed=0).map(augment.invert).repeat().batch(2).batch(3),
        lambda: numbered().concatenate(numbered(12)).shuffle(seed=0).map(augment.invert),
        lambda: (
            numbered().shuffle(seed=0, reshuffle_each_iteration=False).cache().map(augment.invert)
        ),
        lambda: numbered().sample(range(12), seed=0).batch(5).map(jax.vmap(augment.invert)),
        lambda: (
            jd.Dataset.sample_from_datasets(
                [numbered(start).shuffle(seed=0).random_map(inverted).repeat() for start in (0, 12)]
            )
            .batch(4)
            .prefetch_to_device()
        ),
        lambda: jd.Dataset.zip(numbered().random_map(inverted), numbered(12)).shuffle().batch(4),
        lambda: numbered().random_map(inverted).shuffle().padded_batch(4),
        # The host's form is no image, so the first one on the device is shown.
        lambda: (
            jd.Dataset.range(12)
            .map(lambda x: {"image": np.ones((6, 6), "u1") * x.astype("u1")})
            .random_map(inverted)
        ),
    ],
)
def test_before_and_after_are_one_record(recipe):
    shown = preview.examples(recipe(), 7, epoch=1, step=1)
    assert len(shown) == 7
    for each in shown:
        before = each.before.image[0, 0, 0]
        assert (before % 12, 255 - before) == (each.record, each.after[0].image[0, 0, 0])


def test_streams_tuples_and_views_are_drawn_and_no_epoch_is_spent():
    ds = jd.load("fashion_mnist_sample", "test", as_supervised=True).shuffle(seed=0)
    stream = preview.examples(ds.filter(lambda _, y: y == 1).batch(2), 3, 0, 0)
    assert [(each.after[0].label, each.record) for each in stream] == [("Trouser", None)] * 3
    views = numbered().random_map(augment.views(augment.invert, augment.transpose), seed=0)
    assert jd.show_examples(views, 2).height > jd.show_examples(numbered(), 2).height + 180
    jd.show_examples(ds, 2, out="a.png")
    assert next(iter(ds))[1] == ds[0][1]
    assert pathlib.Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_valid_boxes_and_masks_are_drawn():
    example = {
        "image": np.zeros((96, 96, 3), np.uint8),
        "mask": np.tril(np.full((96, 96), 5)),
        "boxes": np.array([[0.25, 0.5, 0.75, 1], [0, 0, 0.5, 0.5]], np.float32),
        "boxes_valid": np.array([True, False]),
        "classes": np.array([2, 3]),
    }
    pixels = np.asarray(jd.show_examples(jd.Dataset.from_tensors(example)))
    rows, cols = np.nonzero((pixels == drawing.colour(2)).all(-1))
    assert (np.ptp(rows), np.ptp(cols)) == pytest.approx((48, 48), abs=1)
    drawn = colours(Image.fromarray(pixels))
    assert drawing.colour(3) not in drawn
    assert tuple(value // 2 for value in drawing.colour(5)) in drawn


def test_standardized_images_are_visible_and_nan_stands_out():
    image = np.linspace(-2, 0.4, 64, dtype=np.float32).reshape(8, 8, 1)
    image[3, 3] = np.nan
    drawn = colours(jd.show_examples(jd.Dataset.from_tensors(image)))
    assert {(255, 0, 255), (4, 4, 4), (251, 251, 251)} <= drawn


def test_labels():
    names = ["a", "b", "c"]
    labels = [2, -1, [0, 1, 0], [0.25, 0, 0.75], 0.5, b"text"]
    wanted = ["c", "-1", "b", "75% c\n25% a", "0.5", "text"]
    assert [fields.label_text(label, names) for label in labels] == wanted


def test_names_stay_text_in_pictures_and_html(pets):
    (pets / "cat").rename(pets / "<img src=x>$\\frac{$ 猫")
    ds = jd.read_image_folder(pets).map(lambda x: {"<b>": x["image"], "label": x["label"]})
    assert jd.show_examples(ds).width > 96
    html = ds._repr_html_()
    assert "&lt;img src=x&gt;" in html
    assert "<img" not in html
    assert "<b>" not in html
    assert "12 elements" in html
    assert jd.Dataset.range(3).map(lambda x: x["a"])._repr_html_() is None


def test_stages_are_spans_in_the_profiler(tmp_path):
    ds = jd.Dataset.from_source(range(8)).map(lambda x: x, host=True).map(lambda x: -x).batch(4)
    with jax.profiler.trace(tmp_path):
        list(ds)
    (file,) = tmp_path.rglob("*.xplane.pb")
    for name in ("read", "host_map", "transfer", "device", "compile", "wait"):
        assert f"jaxdata.{name}".encode() in file.read_bytes()


def streamed():
    return jd.Dataset.from_generator(
        lambda: ({"image": np.full((6, 6), i, "u1")} for i in range(12))
    )


@pytest.mark.parametrize(
    "recipe",
    [
        lambda: streamed().random_map(inverted).shuffle(5).batch(5, pad_remainder=True).repeat(),
        lambda: numbered().shuffle().filter(lambda x: x["image"].max() > 2).map(augment.invert),
        lambda: streamed().shuffle(4).batch(2).batch(2).map(jax.vmap(jax.vmap(augment.invert))),
    ],
)
def test_a_stream_shows_each_example_before_augmentation(recipe):
    shown = [each for each in preview.examples(recipe(), 10, 1, 1) if not each.is_padding]
    assert len({each.before.image.max() for each in shown}) >= 7
    assert all((each.before.image == 255 - each.after[0].image).all() for each in shown)


def test_a_stream_shows_no_before_where_it_could_be_of_another_example():
    ds = streamed().random_map(inverted).filter(lambda x: x["image"].max() % 2 == 0)
    assert [each.before for each in preview.examples(ds, 3, 0, 0)] == [None] * 3
