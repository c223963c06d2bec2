import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from image_files import by_pillow, by_torchvision, difference, encode, raw_png, resized, scene
from PIL import Image

import jaxdata as jd
from jaxdata.io import _jpeg, _resize, decode_image, decode_random_resized_crop

SIDES = st.integers(1, 70)
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def crop(seed, *arguments, **options):
    return decode_random_resized_crop(np.random.default_rng(seed), *arguments, **options)


@pytest.fixture
def decoded_shapes(monkeypatch):
    shapes, decode = [], _jpeg.simplejpeg.decode_jpeg

    def record(*arguments, **options):
        pixels = decode(*arguments, **options)
        shapes.append(pixels.shape[:2])
        return pixels

    monkeypatch.setattr(_jpeg.simplejpeg, "decode_jpeg", record)
    return shapes


def test_bilinear_samples_pixel_centres():
    row = encode(np.array([[0, 255]], np.uint8))
    assert decode_image(row, (1, 4), channels=1).ravel().tolist() == [0, 64, 191, 255]


def test_stripes_are_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8), (6, 18))
    inside = decode_image(encode(stripes), (2, 12))[:, 1:-1]
    assert set(inside.ravel().tolist()) == {113, 142}
    photograph = encode(np.tile(stripes, (8, 1)), "JPEG", quality=100)
    assert (
        difference(decode_image(photograph, (16, 12))[:, 1:-1], np.full((16, 10, 3), 127)).max()
        <= 16
    )


@SEEDED
@given(st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), st.sampled_from([1, 0.875, 0.3]))
def test_resizing_matches_pillow(frame, size, fraction):
    pixels = scene(*frame, noise=40)
    assert difference(decode_image(pixels, size), resized(pixels, size)).max() <= 2
    step = min(frame[0] / size[0], frame[1] / size[1]) * fraction
    top, left = (max(whole - part * step, 0) / 2 for whole, part in zip(frame, size, strict=True))
    if step == 1:
        top, left = int(top), int(left)
    box = left, top, min(left + size[1] * step, frame[1]), min(top + size[0] * step, frame[0])
    cropped = decode_image(pixels, size, fit="crop", crop_fraction=fraction)
    assert difference(cropped, resized(pixels, size, box)).max() <= 2


@SEEDED
@given(st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), st.integers(1, 8), st.integers(0, 99))
def test_any_jpeg_fits_any_size(frame, size, orientation, seed):
    file = encode(np.full((frame[0] * 3, frame[1], 3), 200, np.uint8), "JPEG", orientation)
    for image in (
        decode_image(file, size),
        decode_image(file, size, fit="crop"),
        crop(seed, file, size),
    ):
        assert difference(image, np.full((*size, 3), 200)).max() <= 1
    assert decode_image(file, size, fit="pad").shape == (*size, 3)


def test_imagenets_central_crop():
    pixels = scene(320, 480, noise=20)
    expected = resized(pixels, (256, 384))[16:240, 80:304]
    image = decode_image(encode(pixels), (224, 224), fit="crop", crop_fraction=224 / 256)
    assert difference(image, expected).max() <= 2


def test_padding_is_centred_and_black():
    image = decode_image(encode(scene()), (32, 32), fit="pad")
    assert difference(image[4:28], resized(scene(), (24, 32))).max() <= 1
    assert not image[:4].any()
    assert not image[28:].any()


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("frame", [(375, 500), (301, 77), (40, 43), (20, 30)])
def test_torchvisions_evaluation_crop(method, frame):
    file = encode(scene(*frame, noise=30), "JPEG", quality=95)
    expected = by_torchvision(by_pillow(file), 40, (35, 32), method)
    for x in (file, by_pillow(file)):
        image = decode_image(x, (35, 32), fit="crop", short_side=40, method=method)
        assert difference(image, expected).mean() < 0.5


@pytest.mark.parametrize("method", ["bicubic", "lanczos"])
def test_a_filter_reads_all_the_pixels_that_it_reaches(method):
    file = encode(scene(400, 300, noise=30), "JPEG")
    example = {"image": file, "keypoints": np.array([[0.0, 0], [1, 1]])}
    for seed in range(10):
        x = crop(seed, example, (20, 24), method=method)
        extent = (400, 300) / np.diff(x["keypoints"], axis=0)[0]
        top, left = corner = (-x["keypoints"][0] * extent).round()
        box = left, top, *(corner + extent.round())[::-1]
        filter_ = Image.Resampling[method.upper()]
        expected = Image.fromarray(by_pillow(file)).resize((24, 20), filter_, box)
        assert difference(x["image"], expected).max() <= 2
        np.testing.assert_array_equal(
            crop(seed, by_pillow(file), (20, 24), method=method), x["image"]
        )


def test_short_side_keeps_the_aspect_ratio():
    x = decode_image(marked(), short_side=50)
    assert (x["image"].shape, x["mask"].shape) == ((50, 66, 3), (50, 66))
    np.testing.assert_array_equal(x["boxes"], marked()["boxes"])
    assert decode_image(encode(scene(), "JPEG", 6), short_side=96).shape == (128, 96, 3)


def test_fills_are_those_of_augment():
    x = {"image": scene(20, 40), "mask": np.ones((20, 40), np.uint8)}
    x |= {"depth": np.ones((20, 40), np.float32), "masks": np.ones((2, 20, 40), bool)}
    fills = {"fill": (1, 114 / 255, 0.5), "mask_fill": 255}
    padded = decode_image(x, (40, 40), fit="pad", **fills)
    for name, expected in jd.augment.resize_with_crop_or_pad(x, 40, 40, **fills).items():
        np.testing.assert_array_equal(padded[name], expected, name)
    assert padded["image"][0, 0].tolist() == [255, 114, 128]
    alone = decode_image(encode(x["mask"]), (40, 40), fit="pad", mask=True, mask_fill=255)
    np.testing.assert_array_equal(alone, padded["mask"])


@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_can_stay(channels):
    values = (1000 + 3 * np.arange(64)).astype(np.uint16).repeat(channels).reshape(1, 64, -1)
    file = raw_png(values.repeat(4, axis=0), greyscale=channels == 1, bitdepth=16)
    options = {"channels": channels, "dtype": "uint16"}
    np.testing.assert_array_equal(decode_image(file, **options)[:1], values, strict=True)
    halved = decode_image(file, (4, 32), fit="pad", fill=1, **options)
    assert difference(halved[1, 1:-1], values[0, 2:-2:2] + 1.5).max() <= 1
    assert (halved[0] == 65535).all()
    white = encode(np.full((40, 40, 3), 255, np.uint8), "JPEG")
    assert (crop(0, white, (4, 4), **options) == 65535).all()


def test_resizing_in_place_changes_no_pixel(monkeypatch):
    files = [encode(scene(90 + n, 131, noise=30), "JPEG", n) for n in range(1, 9)]
    files += [by_pillow(file) for file in files] + [scene(1, 1), scene(1, 9), scene()[::2, ::-1]]
    assert _resize.resizer("bilinear").buffer((8, 8)) is not None, "Test this Pillow with it."
    in_place = [crop(seed, file, (31, 47)) for seed, file in enumerate(files)]
    monkeypatch.setattr(_resize.Resizer, "buffer", lambda *_: None)
    np.testing.assert_array_equal([crop(s, f, (31, 47)) for s, f in enumerate(files)], in_place)


def test_hidden_colours_do_not_bleed():
    pixels = np.array([[(255, 0, 0, 255), (0, 255, 0, 0)]], np.uint8)
    assert difference(decode_image(pixels, (1, 1), channels=4)[0, 0], [255, 0, 0, 128]).max() <= 1


@pytest.mark.parametrize(("side", "shrink"), [(25, 8), (26, 4), (50, 4), (100, 2), (101, 1)])
def test_jpegs_are_decoded_at_the_smallest_scale(decoded_shapes, side, shrink):
    file = encode(scene(201, 333), "JPEG", quality=95)
    image = decode_image(file, (side, side))
    assert decoded_shapes == [(-(-201 // shrink), -(-333 // shrink))]
    # A last, partial block must not stretch the image.
    assert difference(image, resized(by_pillow(file), (side, side)))[1:-1, 1:-1].mean() < 0.9


@pytest.mark.parametrize(
    "options",
    [{"subsampling": 0}, {"subsampling": 2}, {"restart_marker_blocks": 3}, {"progressive": True}],
)
def test_stopping_below_the_window_changes_no_pixel(decoded_shapes, monkeypatch, options):
    file = encode(scene(301, 203, noise=30), "JPEG", **options)
    sizes = [(side, side) for side in (10, 24, 50, 120)] * 15
    fast = [crop(seed, file, size) for seed, size in enumerate(sizes)]
    rows = sum(shape[0] for shape in decoded_shapes)
    decoded_shapes.clear()
    monkeypatch.setattr(_jpeg, "_WORTH_STOPPING", 0)
    for seed, size in enumerate(sizes):
        np.testing.assert_array_equal(crop(seed, file, size), fast[seed])
    if "progressive" not in options:
        assert rows < 0.9 * sum(shape[0] for shape in decoded_shapes)


def windows(frame, count, **options):
    """Each crop's (top, left, height, width), recovered from where the corners went."""
    example = {"image": np.zeros(frame, np.uint8), "keypoints": np.array([[0.0, 0], [1, 1]])}
    ends = np.array([crop(s, example, (2, 2), **options)["keypoints"] for s in range(count)])
    extent = frame / (ends[:, 1] - ends[:, 0])
    return np.hstack([-ends[:, 0] * extent, extent]).round().astype(int)


def test_windows_follow_scale_and_ratio():
    top, left, height, width = windows((200, 200), 600, scale=(0.1, 0.5), ratio=(0.5, 2)).T
    area, shape = height * width / 200**2, np.log2(width / height)
    np.testing.assert_allclose(np.quantile(area, [0, 0.5, 1]), [0.1, 0.3, 0.5], atol=0.025)
    np.testing.assert_allclose(np.quantile(shape, [0, 0.5, 1]), [-1, 0, 1], atol=0.12)
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 200, 200)


def test_all_places_are_drawn_evenly():
    found = windows((4, 4), 900, scale=(0.25, 0.25), ratio=(1, 1))
    places, counts = np.unique(found[:, :2], axis=0, return_counts=True)
    assert len(places) == 9
    assert counts.min() > 70


def test_a_window_that_never_fits_is_central():
    assert windows((10, 300), 1, scale=(0.9, 1)).tolist() == [[0, 143, 10, 13]]


def marked():
    """A bright rectangle, as pixels, a mask, a box and a point."""
    mask = np.zeros((120, 160), np.uint8)
    mask[30:72, 64:144] = 7
    box = np.array([[30 / 120, 64 / 160, 72 / 120, 144 / 160]], np.float32)
    image = encode((mask > 0).astype(np.uint8) * 255, "JPEG", quality=95)
    points = (box[:, :2] + box[:, 2:]) / 2
    return {"image": image, "mask": encode(mask), "boxes": box, "keypoints": points, "id": "a"}


@pytest.mark.parametrize("how", ["stretch", "crop", "pad", *range(25)])
def test_annotations_move_with_the_image(how):
    before, size = marked(), (60, 50)
    x = decode_image(before, size, fit=how) if isinstance(how, str) else crop(how, before, size)
    assert isinstance(before["image"], bytes)
    assert x["id"] == "a"
    assert x["boxes"].dtype == np.float32
    assert set(np.unique(x["mask"])) <= {0, 7}
    assert ((x["image"][..., 0] > 127) != (x["mask"] == 7)).mean() < 0.02
    assert ("boxes_valid" in x) == (how not in ("stretch", "pad"))
    rows, columns = np.nonzero(x["mask"])
    assert x.get("boxes_valid", [True])[0] == bool(len(rows))
    if len(rows):
        hull = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
        np.testing.assert_allclose(x["boxes"][0] * (size * 2), hull, atol=0.51)
    if x.get("keypoints_valid", [True])[0]:
        assert x["mask"][tuple((x["keypoints"][0] * size).astype(int))] == 7


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tfds_boxes_turn_with_the_pixels(orientation):
    made = marked()
    file = encode(by_pillow(made["image"]), "JPEG", orientation)
    x = decode_image({"image": file, "objects": {"bbox": made["boxes"], "label": [3]}})
    rows, columns = np.nonzero(x["image"][..., 0] > 127)
    hull = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
    np.testing.assert_allclose(x["objects"]["bbox"][0] * (x["image"].shape[:2] * 2), hull, atol=0.1)
    assert x["objects"]["label"] == [3]


def test_no_boxes_padded_boxes_and_masks_as_arrays():
    x = marked() | {"boxes": [], "mask": np.full((120, 160, 1), -1, np.int32)}
    x |= {"keypoints": np.array([[0.5, 0.5], [99, 99]]), "keypoints_valid": [False, False]}
    x = decode_image(x, (8, 8), fit="crop")
    assert (x["boxes"].shape, x["boxes_valid"].shape) == ((0,), (0,))
    assert x["keypoints_valid"].tolist() == [False, False]
    np.testing.assert_array_equal(x["mask"], np.full((8, 8, 1), -1, np.int32), strict=True)


@pytest.mark.slow
def test_host_and_device_resize_alike():
    x = decode_image(marked()) | {"image": scene(120, 160, noise=40)}
    host, device = decode_image(x, (45, 70)), jd.augment.resize(x, (45, 70))
    assert difference(host["image"], np.asarray(device["image"])).max() <= 1
    np.testing.assert_array_equal(host["mask"], device["mask"])


def test_random_crops_in_a_dataset_do_not_depend_on_threads():
    files = jd.Dataset.from_tensor_slices([encode(scene(), "JPEG")] * 16)

    def run(threads):
        def cut(rng, file):
            return decode_random_resized_crop(rng, file, (8, 8))

        return files.random_map(cut, seed=0, host=True, num_parallel_calls=threads).batch(16)[0]

    np.testing.assert_array_equal(run(1), run(5))
    assert len(np.unique(run(2), axis=0)) == 16


FILE = encode(scene())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: decode_image(FILE, 224), r"\(224, 224\)"),
        (lambda: decode_image(FILE, (8.0, 8.0)), "integers"),
        (lambda: decode_image(FILE, (3, 8, 8)), "third number"),
        (lambda: decode_image(FILE, (0, 8)), "at least"),
        (lambda: decode_image(FILE, (10**5, 10**5)), "at most"),
        (lambda: decode_image(FILE, channels=0), "None for those"),
        (lambda: decode_image(FILE, (8, 8), fit="fill"), "'pad'"),
        (lambda: decode_image(FILE, fit="crop"), "needs a size"),
        (lambda: decode_image(FILE, (8, 8), crop_fraction=0.5), "fit='crop'"),
        (lambda: decode_image(FILE, (8, 8), fit="crop", crop_fraction=256), "224 / 256"),
        (lambda: decode_image(FILE, (8, 8), short_side=9), "fit='crop'"),
        (lambda: decode_image(FILE, (8, 8), fit="crop", short_side=7), "from 8 to"),
        (lambda: decode_image(FILE, short_side=2.5), "an integer"),
        (lambda: decode_image(FILE, short_side=16_000), "above the limit"),
        (lambda: decode_image(FILE, (8, 8), method="nearest"), "'lanczos'"),
        (lambda: decode_image(FILE, method="bicubic"), "no effect"),
        (lambda: decode_image(FILE, (8, 8), fill=0.5), "fit='pad'"),
        (lambda: decode_image(FILE, (8, 8), fit="pad", fill=114), "114 / 255"),
        (lambda: decode_image(FILE, (8, 8), fit="pad", fill=(0, 1)), "each of the channels"),
        (lambda: decode_image(marked(), (8, 8), fit="pad", mask_fill=-1), "uint8 cannot hold"),
        (lambda: decode_image(FILE, (8, 8), fit="pad", mask=True, fill=1), "mask_fill"),
        (lambda: decode_image(FILE, dtype="float32"), "to_float"),
        (lambda: decode_image(FILE, dtype="bytes8"), "uint8 or uint16"),
        (lambda: decode_image(FILE, upright="no"), "True or False"),
        (lambda: decode_image(b"photos/a.jpg"), "os.fsdecode"),
        (lambda: decode_image(np.array(["a.jpg", "b.jpg"])), "before batch"),
        (lambda: decode_image(np.zeros((4, 4, 3))), "uint8"),
        (lambda: decode_image({"file": FILE}), r"\['file'\]"),
        (lambda: decode_image({"image": FILE}, mask=True), "under 'mask'"),
        (lambda: decode_image({"image": FILE, "mask": np.zeros((64, 48))}), "upright=False"),
        (lambda: decode_image({"image": FILE, "boxes": [[0, 0, 30, 40]]}), "in pixels"),
        (lambda: decode_image({"image": FILE, "boxes": np.zeros((1, 5))}), r"\(N, 4\)"),
        (lambda: crop(0, FILE, (8, 8), scale=(1, 0.08)), "lower <= upper"),
        (lambda: crop(0, FILE, (8, 8), ratio=1), "a range"),
        (lambda: decode_random_resized_crop(jax.random.key(0), FILE, (8, 8)), "host=True"),
        (lambda: jd.Dataset.from_tensor_slices(["a.jpg"]).map(decode_image)[0], "host=True"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
