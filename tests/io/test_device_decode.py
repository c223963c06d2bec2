"""`host=False`: the same windows and annotations as on the host, and pixels within a tolerance."""

import functools
import json

import jax
import numpy as np
import pytest
from image_files import encode, scene
from PIL import Image

import jaxdata as jd
from jaxdata import augment
from jaxdata._cli.main import main
from jaxdata._elements import pages
from jaxdata._threads import machine

pytestmark = pytest.mark.slow

D = jd.Dataset
# The most that a pixel differs by, in levels of 255. `decode_images` states the largest.
TOLERANCE = {"bilinear": 2, "bicubic": 3, "lanczos": 3}
FRAMES = [(40 + 5 * n, 90 - 3 * n) for n in range(14)] + [(30, 700), (400, 33)]
PIXELS = [scene(*frame, seed=n, noise=40) for n, frame in enumerate(FRAMES)]
FILES = [encode(pixels, "JPEG" if n % 2 else "PNG") for n, pixels in enumerate(PIXELS)]


def of(examples):
    return D.range(len(examples)).map(lambda i: examples[int(i)], host=True)


def files(data=FILES):
    return D.from_tensor_slices({"image": data, "label": np.arange(len(data))})


def small(path=None):
    return files().decode_images(short_side=32).cache(path)


def cropped(ds, host=False, size=(24, 20), **options):
    return ds.decode_random_crops(size, seed=1, host=host, **options)


def assert_close(found, expected, method="bilinear"):
    """Only images may differ. With no method, nothing may."""
    differences = []
    for ours, theirs in zip(found, expected, strict=True):
        assert jax.tree.structure(ours) == jax.tree.structure(theirs)
        pairs = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True)
        for (path, a), b in pairs:
            if method and getattr(path[-1], "key", None) == "image":
                assert (a.shape, a.dtype) == (b.shape, b.dtype)
                level = np.iinfo(a.dtype).max / 255
                differences.append(np.abs(np.asarray(a, float) - np.asarray(b)).ravel() / level)
            else:
                np.testing.assert_array_equal(a, b, strict=True)
    if method:
        assert np.concatenate(differences).max() <= TOLERANCE[method]
        assert np.concatenate(differences).mean() < 0.05


def assert_like_the_host(make, method="bilinear"):
    assert_close(make(host=False), make(host=True), method)


def program(ds):
    return next(line for line in ds.explain().splitlines() if line.startswith("Program"))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("method", TOLERANCE)
@pytest.mark.parametrize("source", [files, small])
def test_crops_are_the_hosts(source, method):
    def make(host):
        return cropped(source().shuffle(seed=0).repeat(3), host, method=method).batch(16)

    assert_like_the_host(make, method)
    assert ("gather + resample" in program(make(False))) == (source is small)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "options",
    [
        {"fit": "stretch", "channels": 1},
        {"fit": "pad", "fill": (0.1, 0.5, 1)},
        {"fit": "pad", "fill": 0.5, "dtype": "uint16", "method": "lanczos"},
        {"fit": "crop", "crop_fraction": 0.8},
        {"fit": "crop", "short_side": 33, "method": "bicubic"},
    ],
)
@pytest.mark.parametrize("cached", [False, True])
def test_fits_are_the_hosts(options, cached):
    ds = files().take(14 if cached else 16)
    if cached:
        depth = {key: options[key] for key in ("channels", "dtype") if key in options}
        ds = ds.decode_images(short_side=40, **depth).cache()

    def make(host):
        return ds.decode_images((31, 26), host=host, **options).batch(len(ds))

    assert_like_the_host(make, options.get("method", "bilinear"))
    assert ("gather" in program(make(False)) and "resident" in make(False).explain()) == cached


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("options", [{"short_side": 20}, {"size": (9, 9), "channels": 4}])
def test_what_a_device_cannot_do_is_done_on_the_host(options):
    assert_like_the_host(lambda host: files().decode_images(host=host, **options), None)


def test_host_is_a_flag():
    with pytest.raises(TypeError, match="host must be True or False"):
        cropped(files(), host="no")


@pytest.mark.parametrize("cached", [False, True])
def test_views_and_annotations_are_the_hosts(cached, tmp_path):
    boxes = np.array([[0.1, 0.2, 0.6, 0.9], [0, 0, 0.05, 0.05]], np.float32)
    ds = of(
        [
            {"image": file, "boxes": boxes, "keypoints": boxes[:, 2:], "id": str(n)}
            | dict.fromkeys(["mask", "parts"], pixels[..., 0] // 50)
            for n, (file, pixels) in enumerate(zip(FILES, PIXELS, strict=True))
        ]
    )
    fields = {"masks": ["parts"]}
    ds = ds.decode_images(short_side=32, fields=fields).cache(tmp_path) if cached else ds
    views = [(24, 24), {"size": (8, 10), "scale": (0.05, 0.4)}]
    assert_like_the_host(lambda host: cropped(ds, host, views, fields=fields).batch(8))
    assert ("gather" in program(cropped(ds, False, views, fields=fields).batch(8))) == cached


def test_elements_of_other_forms():
    images = np.stack([scene(20, 28, seed=n, noise=40) for n in range(8)])
    named = D.from_tensor_slices({"image": images})
    expected = [batch["image"] for batch in cropped(named).batch(8)]
    assert_like_the_host(lambda host: cropped(named, host).batch(8))
    assert "gather + resample" in program(cropped(named).batch(8))
    assert_close(cropped(D.from_tensor_slices(images)).batch(8), expected, None)
    pairs = D.from_tensor_slices((images, np.arange(8)))
    assert_close([x for x, _ in cropped(pairs).batch(8)], expected, None)
    grey = D.from_tensor_slices({"image": images[..., 0]})
    assert_like_the_host(lambda host: cropped(grey, host).batch(8))


def jpegs_of_every_kind():
    image = Image.fromarray(scene(70, 95, noise=30))
    made = [encode(image.convert(mode), "JPEG") for mode in ("L", "CMYK")]
    made += [encode(image, "JPEG", progressive=True), encode(scene(900, 1300), "JPEG")]
    return made + [encode(image, "JPEG", turn) for turn in range(1, 9)]


@pytest.mark.parametrize("method", TOLERANCE)
def test_grey_cmyk_progressive_turned_and_large_jpegs(method):
    ds = files(jpegs_of_every_kind()).repeat(4)
    assert_like_the_host(lambda host: cropped(ds, host, method=method).batch(16), method)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("method", TOLERANCE)
@pytest.mark.parametrize("pattern", ["photos/*.JPEG", "exif/*.jpg", "pngsuite/[!x]*.png"])
def test_real_files(shared, pattern, method):
    def annotated(path):
        mask = jd.io.decode_image(path)[..., 0] // 64
        return {"image": path, "mask": mask, "boxes": np.float32([[0.1, 0.2, 0.6, 0.9]])}

    ds = D.from_tensor_slices(sorted(map(str, shared.glob(pattern)))).map(annotated, host=True)
    for source in ds, ds.decode_images(short_side=256).cache():
        crops = functools.partial(cropped, source.repeat(), size=(224, 224), method=method)
        steps = -(-len(ds) // 8)
        assert_close(crops(False).batch(8).take(steps), crops(True).batch(8).take(steps), method)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "good.jpg").write_bytes(FILES[1])
    (tmp_path / "cut.jpg").write_bytes(FILES[1][:-300])
    ds = cropped(files([str(tmp_path / "good.jpg"), str(tmp_path / "cut.jpg")]))
    with pytest.raises(ValueError, match=r"cut\.jpg"):
        list(ds)
    with pytest.warns(UserWarning, match="left out"):
        assert [x["label"] for x in ds.ignore_errors()] == [0]


def training(source, host=False):
    ds = cropped(source.shuffle(seed=0).repeat(4), host)
    return ds.random_map(augment.random_flip_left_right, seed=2).batch(16)


def test_one_program_serves_every_size_and_the_maps_after_it(programs):
    assert len(list(training(files()))) == 4
    assert len(programs) == 1


def test_a_resident_cache_sends_no_pixels(tmp_path):
    cache = small(tmp_path)
    expected = list(training(cache).prefetch_to_device(resident=False))
    next(iter(training(cache)))
    (manifest,) = tmp_path.rglob("manifest.json")
    (file,) = json.loads(manifest.read_text())["files"]
    with (manifest.parent / file["name"]).open("r+b") as opened:  # The host now sees black.
        opened.seek(file["fields"][0]["at"]["values"])
        opened.write(bytes(file["fields"][0]["items"]))
    assert_close(training(cache), expected, None)
    assert not next(iter(training(cache, host=True)))["image"].any()


def test_a_cache_that_does_not_fit_gives_the_same(tmp_path, monkeypatch):
    expected = list(training(small(tmp_path)))
    monkeypatch.setattr(machine, "host_budget", lambda: 1000)
    ds = training(small(tmp_path))
    assert "gather" not in program(ds)
    assert_close(ds, expected, None)


def test_a_table_of_several_pages(monkeypatch):
    expected = list(training(small()))
    monkeypatch.setattr(pages, "_LEAST_PAGE_ITEMS", 1)
    monkeypatch.setattr(pages, "_FEWEST_IMAGES", 0.1)  # So that some pages are skipped, too.
    assert_close(training(small()), expected, None)


@pytest.mark.parametrize("options", [{}, {"size": (200, 200), "channels": 1}])
def test_images_that_do_not_fit_the_canvas_stay_on_the_host(options):
    ds = of([{"image": scene(side, side + 9, noise=40)} for side in (20, 300)]).cache().repeat(8)
    assert_like_the_host(lambda host: cropped(ds, host, **options).batch(16))
    sent = cropped(ds, **options).batch(16)
    assert "gather" not in program(sent)
    assert "do not fit the canvas" in sent.explain()
    with pytest.warns(UserWarning, match="resident=True has no effect.*canvas"):
        list(sent.prefetch_to_device(resident=True))
    assert "resident on the device" in cropped(ds, size=(200, 200)).batch(16).explain()


def test_pad_to_leaves_a_cache_on_the_device_only_if_it_comes_first():
    boxes = np.float32([[0.1, 0.2, 0.6, 0.9]] * 3)
    ds = of([{"image": file, "boxes": boxes[: n % 3 + 1]} for n, file in enumerate(FILES)])
    ds = ds.decode_images(short_side=32)
    before = cropped(ds.pad_to({"boxes": 4}).cache()).batch(8)
    after = cropped(ds.cache()).pad_to({"boxes": 4}).batch(8)
    assert "gather + resample" in program(before)
    assert ["copied back" in each.explain() for each in (before, after)] == [False, True]
    for ours, theirs in zip(before, after, strict=True):
        np.testing.assert_array_equal(ours["image"], theirs["image"])
        np.testing.assert_array_equal(ours["boxes_valid"], theirs["boxes_valid"])


@pytest.mark.parametrize("source", [files, small])
def test_a_mesh_and_scan_give_the_same(source):
    ds, mesh = training(source()), jax.make_mesh((8,), ("data",))
    expected = list(training(source()))
    spread = ds.prefetch_to_device(jax.NamedSharding(mesh, jax.P("data")))
    found = list(spread)
    assert len(found[0]["image"].sharding.device_set) == 8
    assert_close(found, expected, None)
    _, images = jd.scan(lambda carry, batch: (carry, batch["image"]), 0, training(source()))
    np.testing.assert_array_equal(images, [batch["image"] for batch in expected])


def test_a_filter_leaves_the_cache_on_the_device():
    def make(host):
        kept = small().shuffle(seed=0).repeat(4).filter(lambda x: x["label"] % 4 != 3)
        return cropped(kept, host).batch(16)

    assert_like_the_host(make)
    assert "gather + resample" in program(make(False))


def test_maps_of_ragged_fields_and_host_maps_may_follow():
    def make(host):
        ds = small().map(lambda x: x | {"words": np.arange(x["label"] % 2 + 1)}, host=True).cache()
        ds = cropped(ds.take(4), host).map(lambda x: x | {"words": x["words"].sum()})
        return ds.map(lambda x: x, host=True)

    assert_like_the_host(make)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("host", [True, False])
def test_a_state_restores_on_the_other_path(host):
    first, second = iter(training(small(), host)), iter(training(small(), not host))
    next(first)
    second.set_state(first.get_state())
    assert_close(second, first)


@pytest.mark.parametrize("on_disk", [False, True])
def test_only_the_decoder_borrows_a_caches_pixels(on_disk, tmp_path):
    examples = [{"image": pixels, "original": pixels} for pixels in PIXELS[:3]]
    cache = of(examples).cache(tmp_path if on_disk else None)
    for ds in cache.decode_images(fields={"keep": ["original"]}), cache.filter(lambda x: True):
        for x in ds.as_numpy_iterator():
            x["image"][...] = x["original"][...] = 0
    assert_close(cache.as_numpy_iterator(), examples, None)


def test_a_config_and_its_preview(tmp_path):
    for n, file in enumerate(FILES[1::2]):
        (tmp_path / "photos" / str(n % 2)).mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / str(n % 2) / f"{n}.jpg").write_bytes(file)
    (tmp_path / "config.yaml").write_text(f"""
datasets:
  train:
    - read_image_folder: {{path: {tmp_path / "photos"}, decode: false}}
    - decode_images: {{short_side: 32}}
    - cache
    - decode_random_crops: {{size: [24, 20], seed: 1, host: false}}
    - batch: 8
""")
    ds = jd.from_config(tmp_path / "config.yaml")["train"]
    assert "gather + resample" in program(ds)
    words = ["preview", tmp_path / "config.yaml", "--out", tmp_path / "preview.png"]
    main([*map(str, words)], standalone_mode=False)
    assert np.asarray(Image.open(tmp_path / "preview.png")).std() > 10


def test_a_cache_of_the_hosts_pixels_is_stale_for_the_devices(tmp_path, caplog):
    def cached(host):
        return list(files().decode_images((8, 8), host=host).cache(tmp_path))

    expected = cached(True)
    assert_close(cached(False), expected)
    assert "step 2, the verb" in caplog.text
