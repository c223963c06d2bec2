import collections
import json
import os
import pickle
import tarfile

import numpy as np
import pytest
from image_files import difference, encode, scene

import jaxdata as jd
from jaxdata._threads import machine
from jaxdata.io import decode_image

D = jd.Dataset
FRAMES = [(48 + 5 * n, 90 - 3 * n) for n in range(12)]
FILES = [
    encode(scene(*frame, seed=n, noise=20), "PNG" if n % 4 == 3 else "JPEG", n % 8 + 1)
    for n, frame in enumerate(FRAMES)
]
CORNERS = np.array([[0.0, 0], [1, 1]])


def of(examples):
    return D.range(len(examples)).map(lambda i: examples[int(i)], host=True)


def files(**fields):
    return D.from_tensor_slices({"image": FILES, "label": np.arange(12), **fields})


def listed(ds):
    return list(ds.as_numpy_iterator())


def annotated(n):
    frame = decode_image(FILES[n]).shape[:2]
    mask = (np.indices(frame).sum(0) // 9 % 5).astype(np.uint8)
    boxes = np.array([[0.1, 0.2, 0.6, 0.9], [0, 0, 0.05, 0.05], [0.5, 0.5, 1, 1]], np.float32)
    example = {"image": FILES[n], "mask": encode(mask), "depth": mask.astype(np.float32)}
    return example | {"boxes": boxes[: n % 4], "objects": {"bbox": boxes}, "id": str(n)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": (20, 30), "channels": None, "upright": False},
        {"size": (20, 30), "fit": "pad", "fill": 0.5, "dtype": "uint16"},
        {"size": (20, 30), "fit": "crop", "short_side": 32, "method": "bicubic"},
        {"short_side": 32, "channels": 1},
    ],
)
def test_images_are_those_of_decode_image(options):
    ds = files().decode_images(**options)
    for n, x in enumerate(ds.as_numpy_iterator()):
        np.testing.assert_array_equal(x["image"], decode_image(FILES[n], **options), strict=True)
        assert x["label"] == n
        sizes = zip(ds.element_spec["image"].shape, x["image"].shape, strict=True)
        assert all(promised in (None, size) for promised, size in sizes)


@pytest.mark.parametrize(
    "options",
    [
        {"size": (20, 30), "fit": "crop"},
        {"size": (20, 30), "fit": "pad", "mask_fill": 9},
        {"short_side": 58},  # It leaves some as they are.
    ],
)
def test_annotations_are_those_of_decode_image(options):
    examples = [annotated(n) for n in range(12)]
    expected = of([decode_image(x, **options) for x in examples])
    np.testing.assert_equal(listed(of(examples).decode_images(**options)), listed(expected))


def test_every_form_of_element(tmp_path):
    paths = [str(tmp_path / f"{n}.jpg") for n in range(12)]
    for path, file in zip(paths, FILES, strict=True):
        with open(path, "wb") as out:
            out.write(file)
    expected = np.stack([decode_image(file, (8, 8)) for file in FILES])
    Pair = collections.namedtuple("Pair", "photo label")
    stream = D.from_generator(lambda: iter(paths))
    for bare in (D.from_tensor_slices(paths), stream):
        np.testing.assert_array_equal(listed(bare.decode_images((8, 8)).batch(12))[0], expected)
    for pair in ((paths, np.arange(12)), Pair(FILES, np.arange(12))):
        (batch,) = listed(D.from_tensor_slices(pair).decode_images((8, 8)).batch(12))
        assert type(batch) is type(pair)
        np.testing.assert_equal(tuple(batch), (expected, np.arange(12)))
    pixels = D.from_tensor_slices(expected).decode_images().batch(12)
    np.testing.assert_array_equal(pixels[0], expected)


def test_files_in_hugging_faces_form_are_refused_and_no_mask_is_left_behind():
    example = {key: {"bytes": annotated(0)[key], "path": None} for key in ("image", "mask")}
    with pytest.raises(TypeError, match="each file's 'bytes'"):
        decode_image(example, (8, 8), fit="crop")
    with pytest.raises(TypeError, match="in a map before it"):
        listed(of([example]).decode_images((8, 8), fit="crop"))


def test_further_fields_are_moved_or_kept_on_request():
    labels = np.arange(48 * 64).reshape(1, 48, 64)
    ds = D.from_tensor_slices({"image": scene()[None], "labels": labels})
    with pytest.raises(ValueError, match=r"(?s)'labels'.*left behind.*fields=\{"):
        ds.decode_images((8, 8))[0]
    with pytest.raises(ValueError, match="left behind"):
        ds.decode_images((8, 8))["labels"][0]
    moved = ds.decode_images((8, 8), fields={"masks": ["labels"]})["labels"][0]
    np.testing.assert_array_equal(moved, labels[0, 3::6, 4::8])
    kept = ds.decode_random_crops((8, 8), fields={"keep": ["labels"]})[0]
    np.testing.assert_array_equal(kept["labels"], labels[0])


@pytest.mark.parametrize("pixel", [1000, [100], [100, 0], [9, 8, 7], [9, 8, 7, 0], [5, 4, 3, 2, 0]])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_further_array_keeps_its_values(pixel, dtype):
    pixel = np.array(pixel).astype(dtype)
    ds = of([{"image": scene(), "bands": np.full((48, 64, *pixel.shape), pixel)}])
    (x,) = listed(ds.decode_random_crops((6, 7), fields={"images": ["bands"]}))
    np.testing.assert_array_equal(x["bands"], np.full((6, 7, *pixel.shape), pixel), strict=True)


@pytest.mark.parametrize(("kind", "value"), [("masks", b"junk"), ("images", np.ones((48, 64)))])
def test_a_field_that_cannot_be_decoded_is_named(kind, value):
    ds = of([{"image": scene(), "extra": value}])
    with pytest.raises((TypeError, ValueError), match="field 'extra'"):
        ds.decode_images((8, 8), fields={kind: ["extra"]})[0]


def window(x, frame):
    """(top, left, height, width), recovered from where the corners went."""
    extent = frame / np.diff(x["keypoints"], axis=-2)[..., 0, :]
    return np.hstack([-x["keypoints"][..., 0, :] * extent, extent]).round().astype(int)


def blank(count, frame=(200, 200)):
    return D.from_tensors({"image": np.zeros(frame, np.uint8), "keypoints": CORNERS}).repeat(count)


def windows(ds):
    return window(listed(ds.batch(1000))[0], (200, 200))


def test_windows_follow_scale_and_ratio():
    ds = blank(600).decode_random_crops((2, 2), scale=(0.1, 0.5), ratio=(0.5, 2), seed=0)
    top, left, height, width = windows(ds).T
    area, shape = height * width / 200**2, np.log2(width / height)
    np.testing.assert_allclose(np.quantile(area, [0, 0.5, 1]), [0.1, 0.3, 0.5], atol=0.025)
    np.testing.assert_allclose(np.quantile(shape, [0, 0.5, 1]), [-1, 0, 1], atol=0.12)
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 200, 200)


def test_windows_are_pinned_and_new_for_each_seed_epoch_and_shard():
    ds = blank(4).decode_random_crops((2, 2), seed=0)
    first = windows(ds)
    assert first[:2].tolist() == [[27, 75, 138, 108], [77, 34, 84, 89]]
    others = [windows(ds), windows(blank(4).decode_random_crops((2, 2), seed=1))]
    others += [windows(blank(8).shard(2, i).decode_random_crops((2, 2), seed=0)) for i in (0, 1)]
    assert len(np.unique(np.concatenate([first, *others]), axis=0)) == 20


@pytest.mark.parametrize("cores", [1, 96])
def test_crops_do_not_depend_on_batches_threads_or_a_restore(monkeypatch, cores):
    def crops():
        return files().shuffle(seed=0).repeat(3).decode_random_crops((8, 8), seed=1)

    ds = crops()
    expected = np.stack([ds[k]["image"] for k in range(36)])
    assert len(np.unique(expected, axis=0)) == 36
    monkeypatch.setattr(machine, "cores", lambda: cores)
    np.testing.assert_array_equal(listed(crops().batch(36))[0]["image"], expected)
    stream = crops().take_while(lambda x: True, host=True)
    np.testing.assert_array_equal(listed(stream.batch(36))[0]["image"], expected)
    with iter(crops().batch(5)) as before, iter(crops().batch(5)) as after:
        next(before)
        after.set_state(json.loads(json.dumps(before.get_state())))
        np.testing.assert_array_equal(next(after)["image"], expected[5:10])


def test_a_stream_with_no_seed_resumes_with_its_own_windows():
    def crops():
        return D.from_generator(lambda: iter(FILES)).decode_random_crops((8, 8)).batch(3)

    with iter(crops()) as before, iter(crops()) as after:
        next(before)
        after.set_state(before.get_state())
        np.testing.assert_array_equal(list(after), list(before))


def test_a_copy_for_another_process_draws_the_same_windows():
    ds = files().decode_random_crops((8, 8), fields={"keep": ["label"]}).batch(12)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ds))[0]["image"], ds[0]["image"])


@pytest.mark.slow
@pytest.mark.parametrize("host", [True, False])
def test_workers_do_not_share_relative_paths_between_folders(host, tmp_path, monkeypatch):
    packaging = pytest.importorskip("jaxdata._workers.packaging")
    (tmp_path / "table.csv").write_text("image,label\nx.png,0\n")

    def name(folder):
        folder.mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        paths = jd.read_csv(tmp_path / "table.csv")
        return packaging.name(paths.decode_images((8, 8), host=host)._stage)

    assert name(tmp_path / "a") == name(tmp_path / "a") != name(tmp_path / "b")


def test_each_view_is_cut_from_the_photograph_with_its_annotations():
    pixels = scene(300, 400)
    example = {"image": encode(pixels, "JPEG", quality=95), "keypoints": CORNERS, "label": 3}
    views = [(40, 40), {"size": (40, 40)}, {"size": (12, 16), "scale": (0.05, 0.1)}]
    ds = of([example] * 8).decode_random_crops(views, scale=(0.5, 1), seed=0)
    assert [spec["image"].shape[:2] for spec in ds.element_spec] == [(40, 40), (40, 40), (12, 16)]
    for element in listed(ds):
        found = [window(view, (300, 400)).tolist() for view in element]
        assert found[0] != found[1]
        assert [height * width > 0.2 * pixels[..., 0].size for *_, height, width in found] == [
            1,
            1,
            0,
        ]
        for view, (top, left, height, width) in zip(element, found, strict=True):
            cut = pixels[top : top + height, left : left + width]
            assert difference(view["image"], decode_image(cut, view["image"].shape)).mean() < 1
            assert view["label"] == 3


def test_a_bad_file_is_named_and_can_be_left_out(tmp_path):
    (tmp_path / "a").mkdir()
    for n, file in enumerate([*FILES[:5], FILES[5][:-200], *FILES[6:9]]):
        (tmp_path / f"a/{n}.jpg").write_bytes(file)
    folder = jd.read_image_folder(tmp_path, decode=False)
    for ds in (folder, D.list_files(f"{tmp_path}/a/*", shuffle=False)):
        crops = ds.shuffle(seed=0).decode_random_crops((8, 8), seed=0)
        with pytest.raises(ValueError, match=r"5\.jpg: .*cut short"):
            listed(crops.batch(9))
        with pytest.warns(UserWarning, match=r"5\.jpg"):
            assert len(listed(crops.ignore_errors())) == 8
    assert listed(folder.decode_images((8, 8))["label"]) == [0] * 9


def folder_of(path, contents):
    (path / "a").mkdir(parents=True)
    for n, file in enumerate(contents):
        (path / f"a/{n}.jpg").write_bytes(file)
    return jd.read_image_folder(path, decode=False)


@pytest.mark.parametrize(
    "recipe",
    [
        lambda good, bad, path: bad.cache().shuffle(seed=0),
        lambda good, bad, path: bad.skip(1).cache(path / "cache"),
        lambda good, bad, path: good.concatenate(bad).cache(),
        lambda good, bad, path: D.zip((good, bad)).map(lambda _, x: x, host=True),
    ],
)
def test_a_bad_file_is_traced_through_caches_and_joins(recipe, tmp_path):
    good = folder_of(tmp_path / "good", FILES[:3])
    bad = folder_of(tmp_path / "bad", [*FILES[:2], FILES[2][:-200]])
    with pytest.raises(ValueError, match=r"bad.a.2\.jpg: .*cut short"):
        listed(recipe(good, bad, tmp_path).decode_images((8, 8)))


def test_other_errors_name_their_file(tmp_path):
    ds = folder_of(tmp_path, [FILES[0], encode(scene(1, 700))])
    with pytest.raises(ValueError, match=r"(?s)65500.*short_side=100.*1\.jpg"):
        listed(ds.decode_images(short_side=100, jpeg_quality=90))
    masked = ds.map(lambda x: x | {"mask": np.zeros(FRAMES[0], np.uint8)}, host=True)
    with pytest.raises(ValueError, match=r"(?s)'mask' must have.*1\.jpg"):
        listed(masked.decode_images((8, 8)))


def test_a_cache_follows_the_files_and_the_options(tmp_path):
    path = tmp_path / "a.png"

    def cached(**options):
        ds = D.from_tensor_slices([str(path)]).decode_images(short_side=8, **options)
        return ds.cache(tmp_path / "cache").decode_random_crops((4, 4), scale=(1, 1), seed=0)[0]

    for level, options in [(10, {}), (200, {}), (200, {"dtype": "uint16"})]:
        path.write_bytes(encode(np.full((20, 20), level, np.uint8)))
        os.utime(path, (level, level))
        assert cached(**options)[0, 0, 0] == level
    ds = D.from_tensor_slices([str(path)])
    for size in (4, 6):
        assert ds.decode_images((size, size)).cache(tmp_path / "sizes")[0].shape == (size, size, 3)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_cache_of_jpegs_is_upright_and_keeps_its_masks(tmp_path, channels):
    ds = of([annotated(n) for n in range(12)])
    pixels = listed(ds.decode_images(short_side=24, channels=channels))
    errors = []
    for quality in (95, 20):
        small = ds.decode_images(short_side=24, channels=channels, jpeg_quality=quality)
        assert small[0]["image"].startswith(b"\xff\xd8")
        again = listed(small.cache(tmp_path).decode_images(channels=channels))
        pairs = zip(again, pixels, strict=True)
        errors.append(max(difference(a["image"], b["image"]).mean() for a, b in pairs))
        np.testing.assert_equal(*([x | {"image": 0} for x in xs] for xs in (again, pixels)))
    assert errors[0] < min(errors[1], 8)
    plain = files().decode_images((8, 8), jpeg_quality=90)
    assert plain.element_spec["image"] == files().element_spec["image"]


def test_parts_may_be_taken_after_crops_but_not_chosen_by_them():
    crops = files().decode_random_crops((8, 8), seed=0)
    assert [x["label"] for x in listed(crops.shard(4, 1))] == [1, 5, 9]
    with pytest.raises(ValueError, match="decode_random_crops"):
        crops.filter(lambda x: x["image"].mean() > 99).shard(4, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: files().batch(2).decode_images(), "before batch"),
        (lambda: files().decode_random_crops(224), r"\(224, 224\)"),
        (lambda: files().decode_random_crops([]), r"\(224, 224\)"),
        (lambda: files().decode_random_crops([{"size": (8, 8), "area": 1}]), "may have a 'scale'"),
        (lambda: files().decode_images(fields={"mask": ["a"]}), "'masks'"),
        (lambda: files().decode_images(fields={"masks": ["a"]})[0], "names 'a'"),
        (lambda: D.from_tensor_slices({"file": FILES}).decode_images()[0], "under 'image'"),
        (lambda: D.from_tensor_slices((FILES, FILES)).decode_images()[0], "single numbers"),
        (lambda: files().decode_images(jpeg_quality=0.9), "from 1 to 100"),
        (lambda: files().decode_images(channels=4, jpeg_quality=90), "channels=1 or 3"),
        (lambda: D.range(3).decode_images()[0], "must be a path"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("lanes", [None, 2])
def test_a_bad_file_is_named_below_a_stream(tmp_path, lanes):
    bad = FILES[0][:-200]
    folder = folder_of(tmp_path, [FILES[0], bad, bad[::-1], FILES[1]]).select([0, 1, 3])
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        for n in (0, 1, 3):
            tar.add(tmp_path / f"a/{n}.jpg", f"a/{n}.image")
    tars = jd.read_webdataset(tmp_path / "all.tar")
    for ds, name in ((folder, r"a.1\.jpg"), (tars, "the sample a/1")):
        stream = ds.repeat().filter(lambda x: True, host=True).decode_images((8, 8))
        with pytest.raises(ValueError, match=f"Cannot decode .*{name}: .*cut short"):
            listed(stream.batch(4, lanes=lanes).take(3))


@pytest.mark.parametrize("changed", [{"scale": (0.5, 1)}, {"ratio": (1, 1)}])
def test_a_state_is_refused_for_other_windows_but_not_for_another_size(changed):
    with iter(files().decode_random_crops((8, 8), seed=0)) as before:
        state = before.get_state()
    with iter(files().decode_random_crops((6, 6), seed=0)) as smaller:
        smaller.set_state(state)
    crops = files().decode_random_crops((8, 8), seed=0, **changed)
    with iter(crops) as other, pytest.raises(ValueError, match=next(iter(changed))):
        other.set_state(state)
