"""The extra `nvjpeg`, on nvImageCodec's CPU back end, and with `-m gpu` on a card."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from image_files import difference, encode, scene
from PIL import Image

import jaxdata as jd
from jaxdata._device import nvjpeg
from jaxdata._inspect import profiling
from jaxdata.io import _nvjpeg

pytestmark = pytest.mark.skipif(not _nvjpeg.is_installed(), reason="needs the extra nvjpeg")

SIZE = (64, 56)
PIXELS = [scene(70 + 3 * n, 110 - 5 * n, seed=n, noise=20) for n in range(8)]
PLAIN = [encode(pixels, "JPEG", subsampling=n % 3) for n, pixels in enumerate(PIXELS[:7])]
PLAIN.append(encode(PIXELS[7][..., 0], "JPEG"))
OTHERS = [
    encode(PIXELS[0]),
    encode(PIXELS[1][..., 0].astype(np.uint16) * 257),
    encode(Image.fromarray(PIXELS[2]).convert("CMYK"), "JPEG"),
    encode(PIXELS[3], "JPEG", progressive=True),
    encode(PIXELS[4], "JPEG", keep_rgb=True),
    encode(PIXELS[5], "JPEG", orientation=6),
    encode(PIXELS[6], "JPEG")[:-2] + bytes(20) + b"\xff\xd9",  # libjpeg warns of the padding.
    encode(scene(1200, 1300), "JPEG"),
]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def decoded(request, monkeypatch):
    """The files that nvImageCodec has decoded."""
    if jax.default_backend() != request.param:
        pytest.skip("needs a GPU that JAX can use, and to be run as `pytest -m gpu`")
    files, decode = [], _nvjpeg.decode

    def noted(regions, *arguments):
        made = decode(regions, *arguments)
        files.extend(region.data for region, done in zip(regions, made, strict=True) if done)
        return made

    monkeypatch.setattr(_nvjpeg, "PLATFORMS", {request.param})
    monkeypatch.setattr(_nvjpeg, "decode", noted)
    monkeypatch.setattr(nvjpeg, "_trusted", set())
    return files


def files(data):
    boxes = np.tile(np.float32([[[0.1, 0.2, 0.7, 0.9]]]), (len(data), 1, 1))
    return jd.Dataset.from_tensor_slices({"image": data, "boxes": boxes})


def crops(data, host=False, size=SIZE):
    return files(data).decode_random_crops(size, seed=1, host=host)


def assert_close(found, expected):
    most, mean = (2, 0.05) if jax.default_backend() == "cpu" else (16, 1.5)
    for ours, theirs in zip(found, expected, strict=True):
        assert jax.tree.structure(ours) == jax.tree.structure(theirs)
        for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
            if a.dtype == np.uint8:
                assert difference(a, b).max() <= most
                assert difference(a, b).mean() <= mean
            else:
                np.testing.assert_array_equal(a, b, strict=True)


def test_plain_jpegs_go_to_the_decoder_and_all_else_through_the_host(decoded):
    data = [file for pair in zip(PLAIN, OTHERS, strict=True) for file in pair]
    assert_close(*(crops(data, host).repeat(2).batch(8) for host in (False, True)))
    assert set(decoded) == set(PLAIN)


@pytest.mark.parametrize(
    "decode",
    [
        lambda ds, host: ds.decode_images(SIZE, fit="pad", fill=0.5, host=host),
        lambda ds, host: ds.decode_images(SIZE, upright=False, host=host),
        lambda ds, host: ds.decode_random_crops([SIZE, (60, 60)], seed=0, host=host),
    ],
)
def test_fits_and_views(decoded, decode):
    ds = files([*PLAIN[:3], OTHERS[5]])
    assert_close(*(decode(ds, host).batch(4) for host in (False, True)))
    assert set(decoded) >= set(PLAIN[:3])


@pytest.mark.parametrize("options", [{"channels": 1}, {"dtype": "uint16"}])
def test_other_pixels_than_rgb_bytes_are_the_hosts(decoded, options):
    found, expected = (
        files(PLAIN).decode_images(SIZE, host=h, **options)[0] for h in (False, True)
    )
    assert (
        difference(found["image"], expected["image"]).max()
        <= np.iinfo(found["image"].dtype).max / 100
    )
    assert not decoded


def test_a_mesh_scan_and_numpy_give_the_same(decoded):
    ds = crops(PLAIN + OTHERS).batch(8)
    expected = np.stack([batch["image"] for batch in ds.iterator(epoch=0)])
    devices = jax.devices()[: min(jax.device_count(), 2)]
    for placed in (ds.prefetch_to_device(jax.sharding.Mesh(devices, "data")), ds):
        decoded.clear()
        with placed.iterator(epoch=0) as batches:
            _, found = jd.scan(lambda n, batch: (n, batch["image"]), jnp.int32(0), batches)
        np.testing.assert_array_equal(found, expected)
        assert set(decoded) == set(PLAIN)
    on_host = crops(PLAIN + OTHERS).batch(8).as_numpy_iterator()
    np.testing.assert_array_equal([batch["image"] for batch in on_host], expected)
    assert nvjpeg._trusted == set(devices)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, at: data[:at],
        lambda data, at: data[:at] + b"\xff\xd9",
        lambda data, at: data[:at] + data[at + 200 :],
    ],
)
def test_damage_that_the_library_would_paint_over_is_named(decoded, tmp_path, damage):
    """It lies below the central crop, and a sound copy of the file has been seen."""
    path, data = tmp_path / "tall.jpg", encode(scene(400, 60, noise=20), "JPEG")
    ds = files([str(path)]).decode_images(SIZE, fit="crop", host=False)
    path.write_bytes(data)
    assert ds[0]["image"].shape == (*SIZE, 3)
    path.write_bytes(damage(data, len(data) * 9 // 10))
    with pytest.raises(ValueError, match=r"tall\.jpg: the JPEG is (cut short|damaged)"):
        ds[0]
    assert set(decoded) == {data}


def test_what_the_library_turns_down_goes_through_the_host(decoded, monkeypatch):
    decode = _nvjpeg.decode

    def spoiling(chosen):
        def spoilt(regions, *arguments):
            regions = [r._replace(data=r.data[:9]) if r.data in chosen else r for r in regions]
            return decode(regions, *arguments)

        monkeypatch.setattr(_nvjpeg, "decode", spoilt)

    spoiling(PLAIN)
    with pytest.warns(UserWarning, match="decodes nothing"):
        assert_close(*(crops(PLAIN, host).batch(8) for host in (False, True)))
    spoiling(PLAIN[:3])
    assert_close(*(crops(PLAIN, host).batch(8) for host in (False, True)))
    assert set(decoded) == set(PLAIN[3:])


def test_pixels_that_did_not_arrive_are_an_error(decoded, monkeypatch):
    monkeypatch.setattr(_nvjpeg, "decode", lambda regions, *_: [True] * len(regions))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"differ from the host's.*host=True"):
            crops(PLAIN).batch(8)[0]


def test_a_device_that_it_does_not_serve_gets_the_hosts_pixels(decoded, monkeypatch):
    """As when a machine with a card sends a batch to its CPU."""
    ds, platform = crops(PLAIN + OTHERS).batch(16), jax.default_backend()
    monkeypatch.setattr(_nvjpeg, "PLATFORMS", {"another"})
    monkeypatch.setattr(jax, "default_backend", lambda: "another")
    found = [ds[0]]
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert_close(found, crops(PLAIN + OTHERS, host=True).batch(16))
    assert not decoded


def test_profile_suggests_it_only_where_it_would_help(decoded):
    def advice(ds, platform):
        return " ".join(profiling._decoding_advice(ds._stage, platform))

    cached = files(PLAIN).decode_images(short_side=64).cache().decode_random_crops(SIZE)
    assert "install the extra nvjpeg" in advice(crops(PLAIN, host=True), "gpu")
    assert "later epochs" in advice(crops(PLAIN), "gpu")
    assert "resident: true" in advice(cached, "gpu")
    assert "`cache`" in advice(crops(PLAIN, host=True), "cpu")
    for ds, platform in [(crops(PLAIN), "gpu"), (cached, "gpu"), (crops(PLAIN, True), "tpu")]:
        assert "install" not in advice(ds, platform)


@pytest.mark.slow
def test_real_photographs(decoded, shared):
    paths = sorted(map(str, (shared / "photos").glob("*.JPEG")))[:64]
    found, expected = (crops(paths, host, (224, 224)).batch(64)[0] for host in (False, True))
    assert difference(found["image"], expected["image"]).mean((1, 2, 3)).max() < 2
    np.testing.assert_array_equal(found["boxes"], expected["boxes"])
    assert len(decoded) > 48


@pytest.mark.slow
def test_it_loads_and_ends_in_silence():
    code = f"""if True:
        import sys, jaxdata as jd
        from jaxdata.io import _nvjpeg
        _nvjpeg.PLATFORMS.add("cpu")
        jd.Dataset.from_tensor_slices([{PLAIN[0]!r}]).decode_images({SIZE}, host=False)[0]
        assert "nvidia.nvimgcodec" in sys.modules
        print("the end", file=sys.stderr)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    said = [
        line for line in done.stderr.splitlines() if not line.startswith("jaxdata is compiling")
    ]
    assert (done.returncode, done.stdout, said) == (0, "", ["the end"])
