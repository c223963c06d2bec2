"""Each config in configs/ against its chain in Python."""

import itertools
import json
import pathlib
import runpy
import sys
from functools import partial
from unittest import mock

import jax
import jsonschema
import numpy as np
import pytest
import yaml
from PIL import Image

import jaxdata as jd
from jaxdata import augment
from jaxdata._cli.common import QUICKSTART
from jaxdata._config.schema import schema

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"
EXAMPLES = CONFIGS.parent / "examples"
ROLES = ["user", "assistant"] * 2
JITTER = partial(
    augment.random_color_jitter, brightness=0.3, contrast=0.3, saturation=0.3, hue=0.02
)


def placed(ds):
    return ds.prefetch_to_device(jax.sharding.Mesh(jax.devices(), "data"))


def trained(ds):
    return placed(ds.batch(8, drop_remainder=True))


def evaluated(ds):
    return placed(ds.batch(8, pad_remainder=True))


def small_images(name, *ops):
    train, test = jd.load(name, ["train", "test"])
    train = train.shuffle(seed=0).random_map(augment.chain(*ops, augment.to_float), seed=1)
    return {"train": trained(train), "test": evaluated(test.map(augment.to_float))}


def quickstart():
    crop = partial(augment.random_crop, size=(28, 28), padding=2)
    light = partial(augment.random_brightness, max_delta=0.1)
    return [], small_images("fashion_mnist_sample", crop, augment.random_flip_left_right, light)


def mnist():
    turn = partial(augment.random_affine, max_degrees=10, max_offset=0.08)
    return [], small_images("mnist", turn)


def cifar10():
    distort = augment.chain(
        partial(augment.random_crop, size=(24, 24)),
        augment.random_flip_left_right,
        augment.to_float,
        partial(augment.random_brightness, max_delta=0.25),
        partial(augment.random_contrast, lower=0.2, upper=1.8),
        augment.per_image_standardization,
    )
    train, test = jd.load("cifar10", ["train", "test"])
    test = test.map(
        lambda x: augment.per_image_standardization(augment.resize_with_crop_or_pad(x, 24, 24))
    )
    train = train.shuffle(seed=0).random_map(distort, seed=1)
    return [], {"train": trained(train), "test": evaluated(test)}


def cifar10_randaugment():
    train, test = jd.load("cifar10", ["train", "test"])
    distort = partial(augment.cifar_train, policy=augment.rand_augment)
    train = train.shuffle(seed=0).random_map(distort, seed=1).batch(8, drop_remainder=True)
    train = train.random_map(partial(augment.mixup, num_classes=10), seed=2)
    return [], {"train": placed(train), "test": evaluated(test.map(augment.cifar_eval))}


def imagenet():
    train, held = jd.load("imagenet2012", ["train", "validation"], decode=False)
    scale = partial(augment.normalize, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    train = train.shuffle(seed=0).decode_random_crops((224, 224), seed=1)
    train = train.random_map(augment.chain(augment.random_flip_left_right, scale), seed=2)
    held = held.decode_images((224, 224), fit="crop", short_side=256).map(scale)
    return [], {"train": trained(train), "validation": evaluated(held)}


def deit():
    scale = partial(augment.normalize, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    policy = partial(augment.timm_rand_augment, fill=(0.485, 0.456, 0.406))
    erase = partial(augment.random_erasing, p=0.25, fill="noise")
    train = jd.load("imagenet2012", "train", decode=False).shuffle(seed=0).repeat_each(3)
    train = train.decode_random_crops((32, 32), method="bicubic", seed=1)
    distort = augment.chain(augment.random_flip_left_right, policy, scale, erase)
    train = train.random_map(distort, seed=2).batch(8, drop_remainder=True)
    mix = augment.one_of(
        partial(augment.mixup, num_classes=1000, alpha=0.8),
        partial(augment.cutmix, num_classes=1000),
    )
    smooth = partial(augment.smooth_labels, num_classes=1000)
    return ["size=[32,32]"], {"train": placed(train.random_map(augment.chain(mix, smooth), seed=3))}


def dino():
    steps = runpy.run_path(CONFIGS / "steps.py")
    crops = [{"size": (32, 32), "scale": (0.4, 1)}] * 2 + [
        {"size": (16, 16), "scale": (0.05, 0.4)}
    ] * 8
    train = jd.load("imagenet2012", "train", decode=False).shuffle(seed=0)
    train = train.decode_random_crops(crops, method="bicubic", seed=1)
    train = train.random_map(steps["dino_colours"], seed=2)
    return ["global_size=[32,32]", "local_size=[16,16]"], {"train": trained(train)}


def image_folder():
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(20, 40, 50, 3))):
        pathlib.Path(f"pets/{i % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[i:].astype(np.uint8)).save(f"pets/{i % 3}/{i}.jpg")
    train, held = jd.read_image_folder("pets", decode=False).split(0.8, 0.2, seed=0)
    crop = partial(jd.io.decode_random_resized_crop, size=(128, 128), scale=(0.35, 1))
    distort = augment.chain(augment.random_flip_left_right, JITTER, augment.to_float)
    train = train.shuffle(seed=0).random_map(crop, seed=1, host=True).random_map(distort, seed=2)
    held = held.map(partial(jd.io.decode_image, size=(128, 128), fit="crop"), host=True)
    held = held.map(augment.to_float)
    return ["root=pets"], {"train": trained(train), "validation": evaluated(held)}


def detection():
    ds = jd.load("voc/2007", "train", decode=False).shuffle(seed=0)
    ds = ds.map(partial(jd.io.decode_image, size=(320, 320), fit="pad"), host=True)
    ds = ds.pad_to({"objects": 50, "labels": 20, "labels_no_difficult": 20})
    crop = partial(augment.random_resized_crop, size=(256, 256), scale=(0.4, 1))
    distort = augment.chain(crop, augment.random_flip_left_right, JITTER, augment.to_float)
    return [], {"train": trained(ds.random_map(distort, seed=1))}


def csv():
    rows = "".join(f"{i},town {i},{i / 4},{i % 3}\n" for i in range(30))
    pathlib.Path("t.csv").write_text(f"b,name,a,y\n{rows}")
    ds = jd.read_csv("t.csv")
    ds = ds.map(lambda r: {"features": jax.numpy.stack([r["a"], r["b"]]), "label": r["y"]})
    train, test = ds.split(0.8, 0.2, seed=0)
    train = train.shuffle(seed=0).batch(8, drop_remainder=True)
    return ["path=t.csv", "target=y"], {"train": train, "test": test.batch(8, pad_remainder=True)}


def example_rows(script, files, *more):
    pytest.importorskip("flax")
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        example = runpy.run_path(EXAMPLES / script)
    tokenize, _ = example["load_tokenizer"](None)
    return placed(example["make_dataset"](files, tokenize, pathlib.Path(), 256, *more).batch(8))


def scheduled_mixture():
    for name in "ab":
        lines = "".join(f"línea {i} {name * i}\n" for i in range(99))
        pathlib.Path(f"{name}.txt").write_text(lines, encoding="utf-8")
    rows = example_rows("language_model.py", ["a.txt", "b.txt"], 1600)
    return ["web=a.txt", "books=b.txt"], {"train": rows}


def packed_chats():
    turns = ([{"role": role, "content": "é" * i} for role in ROLES[: 2 + i % 3]] for i in range(30))
    chats = ({"messages": messages} for messages in turns)
    pathlib.Path("c.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return ["path=c.jsonl"], {"train": example_rows("finetune_chats.py", "c.jsonl")}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_config_gives_the_batches_of_its_chain(path):
    with jd.testing.mock_data(20):
        overrides, chains = globals()[path.stem]()
        datasets = jd.from_config(path, ["batch_size=8", *overrides])
    assert list(datasets) == list(chains)
    for name, chain in chains.items():
        got, wanted = (list(itertools.islice(ds, 2)) for ds in (datasets[name], chain))
        assert got
        assert jax.tree.structure(got) == jax.tree.structure(wanted)
        for mine, theirs in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
            np.testing.assert_array_equal(mine, theirs, strict=True)
            assert mine.sharding == theirs.sharding
    jsonschema.validate(yaml.safe_load(path.read_text()), schema())
    jsonschema.validate(datasets.resolved(), schema())


def test_the_copies_are_current():
    assert QUICKSTART.read_text() == (CONFIGS / "quickstart.yaml").read_text()
    stored, current = (
        json.loads(text, object_hook=lambda node: node | {"description": None})
        for text in ((CONFIGS / "schema.json").read_text(), json.dumps(schema()))
    )
    assert stored == current, "Run: jaxdata schema > configs/schema.json"


@pytest.mark.parametrize(
    "step",
    [
        "shufle",
        {"batch": {"size": 3}},
        {"batch": "many"},
        {"batch": {"drop_remainder": True}},
        {"map": [{"random_crop": {"size": "big"}}]},
        {"range": 3},
    ],
)
def test_the_schema_refuses_what_from_config_does(step):
    config = {"datasets": {"a": [{"range": 3}, step]}}
    assert not jsonschema.Draft7Validator(schema()).is_valid(config)
    with pytest.raises(ValueError, match=r"^config\.datasets\.a\.1"):
        jd.from_config(config)
