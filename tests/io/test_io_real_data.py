"""Other people's files, and the example that reads JPEGs."""

import itertools
import pathlib
import runpy
import sys
import tarfile

import numpy as np
import png
import pytest
from image_files import by_pillow, by_torchvision, difference, encode, resized

import jaxdata as jd
from jaxdata.io import decode_image

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def pngsuite(shared):
    return sorted((shared / "pngsuite").glob("[!x]*.png"))


@pytest.fixture
def every_kind_of_png(tmp_path):
    rng = np.random.default_rng(0)
    kinds = [(bits, {"greyscale": True}) for bits in (1, 2, 4, 8, 16)]
    kinds += [(bits, {"greyscale": True, "transparent": 1}) for bits in (4, 8, 16)]
    kinds += [(n, {"palette": rng.integers(0, 256, (2**n, 4)).tolist()}) for n in (1, 2, 4, 8)]
    for bits in (8, 16):
        kinds += [(bits, {"greyscale": False, "alpha": alpha}) for alpha in (False, True)]
        kinds += [(bits, {"greyscale": True, "alpha": True})]
    for number, ((bits, options), interlace) in enumerate(itertools.product(kinds, (False, True))):
        writer = png.Writer(11, 9, bitdepth=bits, interlace=interlace, **options)
        rows = rng.integers(0, 2**bits, (9, 11 * writer.planes))
        rows[0, 0] = 1
        with open(tmp_path / f"{number}.png", "wb") as file:
            writer.write(file, rows.tolist())
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize("collection", ["pngsuite", "every_kind_of_png"])
def test_pngs_match_an_independent_decoder(request, collection):
    files = request.getfixturevalue(collection)
    assert len(files) > 30
    for path in files:
        width, height, rows, info = png.Reader(bytes=path.read_bytes()).read()
        samples = np.array([list(row) for row in rows]).reshape(height, width, -1)
        bits = info["bitdepth"]
        if not info["alpha"] and samples.shape[2] == 1:
            mask = decode_image(path, mask=True, upright=False)
            np.testing.assert_array_equal(mask, samples[..., 0], path.name)
        if samples.shape[2] == 1 and not info["greyscale"]:
            colours = np.array([(*entry, 255)[:4] for entry in info["palette"]])[samples[..., 0]]
            alpha = colours[..., 3]
        else:
            colours = samples >> 8 if bits == 16 else samples * 255 // (2**bits - 1)
            alpha = colours[..., -1] if info["alpha"] else np.full((height, width), 255)
            if "transparent" in info:
                alpha[(samples == info["transparent"]).all(-1)] = 0
        rgb = colours[..., [0, 0, 0] if info["greyscale"] else [0, 1, 2]]
        np.testing.assert_array_equal(decode_image(path, upright=False), rgb, path.name)
        rgba = decode_image(path, channels=4, upright=False)
        np.testing.assert_array_equal(rgba, np.dstack([rgb, alpha]), path.name)


def test_every_invalid_png_is_refused_by_name(shared):
    files = sorted((shared / "pngsuite").glob("x*.png"))
    assert len(files) == 14
    for path in files:
        with pytest.raises(ValueError, match=path.name):
            decode_image(path)


def test_the_eight_orientations_come_out_upright(shared):
    files = [shared / "exif" / f"Landscape_{n}.jpg" for n in range(1, 9)]
    first = decode_image(files[0], (60, 90))
    for path in files[1:]:
        assert decode_image(path).shape == decode_image(files[0]).shape
        assert difference(decode_image(path, (60, 90)), first).mean() < 3
        assert difference(decode_image(path, (60, 90), upright=False), first).mean() > 30


@pytest.mark.slow
def test_all_photographs_match_pillow(shared):
    files = sorted((shared / "photos").glob("*.JPEG"))
    assert len(files) == 250
    for path in files:
        expected = by_pillow(path.read_bytes())
        assert difference(decode_image(path, upright=False), expected).max() <= 1
        small = decode_image(path, (224, 224), upright=False)
        assert difference(small, resized(expected, (224, 224))).mean() < 4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_evaluation_crops_are_within_half_a_level_of_pillows(shared, method):
    for path in sorted((shared / "photos").glob("*.JPEG")):
        options = {"fit": "crop", "short_side": 256, "method": method, "upright": False}
        expected = by_torchvision(by_pillow(path.read_bytes()), 256, (224, 224), method)
        assert difference(decode_image(path, (224, 224), **options), expected).mean() < 0.5


def test_coco_masks_keep_their_classes(shared):
    for path in sorted((shared / "coco" / "images").iterdir()):
        mask = shared / "coco" / "masks" / f"{path.stem}.png"
        x = decode_image({"image": path, "mask": mask}, (96, 96), fit="crop")
        assert x["mask"].shape == x["image"].shape[:2]
        assert set(np.unique(x["mask"])) <= set(np.unique(decode_image(mask, mask=True)))


@pytest.mark.slow
def test_cifar_in_class_folders(shared, tmp_path):
    with tarfile.open(shared / "cifar10" / "jpeg_folders.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for split, each in (("train", 5000), ("test", 1000)):
        ds = jd.read_image_folder(tmp_path / split)
        assert ds.class_names[:3] == ["airplane", "automobile", "bird"]
        batches = list(ds.shuffle(seed=0).batch(1000).as_numpy_iterator())
        assert {batch["image"].shape for batch in batches} == {(1000, 32, 32, 3)}
        assert np.bincount(np.concatenate([b["label"] for b in batches])).tolist() == [each] * 10


def test_jpegs_with_grid_labels(tmp_path, monkeypatch, capsys):
    levels = np.linspace(0, 255, 34).astype(np.uint8)
    paths = np.array([str(tmp_path / f"{index:02}.jpg") for index in range(34)])
    for index, path in enumerate(paths):
        pixels = np.full((30 + index, 300 - index, 3), levels[index])
        pathlib.Path(path).write_bytes(encode(pixels, "JPEG", quality=100))
    labels = np.random.default_rng(0).random((34, 7, 7, 6), np.float32)
    example = runpy.run_path(str(ROOT / "examples" / "jpegs_with_grid_labels.py"))

    ds = example["make_dataset"](paths, labels)
    for _ in range(2):
        images, grids = zip(*ds, strict=True)
        assert [batch.shape for batch in images] == [(32, 224, 224, 3), (2, 224, 224, 3)]
        np.testing.assert_array_equal(np.concatenate(grids), labels, strict=True)
        np.testing.assert_allclose(
            np.concatenate(images)[:, 9, 9, 1], levels / 127.5 - 1, atol=1e-6
        )

    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path)])
    example["main"]()
    assert "Epoch 1: 34 images in 2 batches, -1.00 to 1.00" in capsys.readouterr().out
