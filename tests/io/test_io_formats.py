import io
import struct
import subprocess
import sys
import zlib

import fsspec
import numpy as np
import pytest
from image_files import by_pillow, difference, encode, raw_png, resized, scene
from PIL import Image, ImageOps

from jaxdata.io import decode_image

LOSSLESS = {"PNG": {}, "BMP": {}, "TIFF": {}, "PPM": {}, "WEBP": {"lossless": True}}


@pytest.mark.parametrize("kind", [*LOSSLESS, "JPEG", "GIF", "AVIF"])
def test_formats_are_read_by_content(tmp_path, kind):
    Image.init()
    if kind not in Image.SAVE:
        pytest.skip(f"this Pillow cannot write {kind}")
    data = encode(scene(), kind, **LOSSLESS.get(kind, {}))
    (tmp_path / "a.jpg").write_bytes(data)
    image = decode_image(tmp_path / "a.jpg")
    assert image.dtype == np.uint8
    np.testing.assert_array_equal(image, scene() if kind in LOSSLESS else by_pillow(data))


def test_every_way_to_hand_over_a_file(tmp_path):
    data, path = encode(scene()), tmp_path / "é [1].png"
    path.write_bytes(data)
    fsspec.filesystem("memory").pipe("/io/a.png", data)
    names = [path, str(path), np.str_(path), np.array(str(path)), "memory://io/a.png"]
    contents = [data, bytearray(data), memoryview(data), np.frombuffer(data, np.uint8), scene()]
    for given in names + contents:
        np.testing.assert_array_equal(decode_image(given), scene())


@pytest.mark.parametrize("size", [None, (5, 5)])
def test_results_are_the_callers_own(size):
    given = scene()
    for file in (given, encode(given, "JPEG"), encode(given, "JPEG", 6), encode(given)):
        image = decode_image(file, size)
        assert image.flags.c_contiguous
        image[...] = 0
    np.testing.assert_array_equal(given, scene())


def test_sixteen_bits_are_scaled_and_not_clipped():
    values = np.array([[0, 256, 32768, 65535]], np.uint16)
    files = [raw_png(values, greyscale=True, bitdepth=16), encode(values, "TIFF")]
    files.append(encode(Image.frombytes("I;16B", (4, 1), values.astype(">u2").tobytes()), "TIFF"))
    files.append(b"P5 4 1 65535 " + values.astype(">u2").tobytes())
    for file in files:
        assert decode_image(file).tolist() == [[[v] * 3 for v in (0, 1, 128, 255)]]
        assert decode_image(file, mask=True).tolist() == values.tolist()
    colour = raw_png(np.dstack([values] * 3), greyscale=False, bitdepth=16)
    assert decode_image(colour, channels=1).ravel().tolist() == [0, 1, 128, 255]


def raw_tiff(values, planes=False, deflate=False, colours=2):
    """(H, W, C) samples in their own dtype and byte order, written without Pillow."""
    (height, width, channels), order = values.shape, ">" if values.dtype.str[0] == ">" else "<"
    strips = [part.tobytes() for part in (np.moveaxis(values, 2, 0) if planes else [values])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes = [len(strip) for strip in strips]
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * channels}
    tags |= {259: [8 if deflate else 1], 262: [colours], 273: np.cumsum([8, *sizes[:-1]])}
    tags |= {277: [channels], 278: [height], 279: sizes, 284: [1 + planes]}
    tags[339] = [1 + (values.dtype.kind == "i")] * channels
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        field = struct.pack(f"{order}{len(numbers)}I", *numbers)
        if len(field) > 4:
            field, body = struct.pack(f"{order}I", 8 + len(body)), body + field
        entries += struct.pack(f"{order}HHI", tag, 4, len(numbers)) + field
    head = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("order", "<>")
def test_sixteen_bits_of_colour_are_kept(order):
    values = np.random.default_rng(0).integers(0, 65536, (5, 7, 3)).astype(f"{order}u2")
    files = [raw_tiff(values, **how) for how in ({}, {"planes": True}, {"deflate": True})]
    files.append(b"P6 7 5 65535 " + values.astype(">u2").tobytes())
    for file in files:
        np.testing.assert_array_equal(decode_image(file, dtype="uint16"), values)
    for file in [*files, raw_tiff(values, planes=True, deflate=True)]:
        np.testing.assert_array_equal(decode_image(file), values >> 8)


def test_grey_tiffs_that_are_inverted_or_signed():
    inverted = raw_tiff(np.array([[[0], [65535]]], "<u2"), colours=0)
    assert decode_image(inverted, channels=1).ravel().tolist() == [255, 0]
    with pytest.raises(ValueError, match="signed"):
        decode_image(raw_tiff(np.array([[[-1], [1]]], np.int8), colours=1))


@pytest.mark.parametrize("white", [20, 255, 1000, 65535])
def test_a_ppm_is_scaled_as_an_image_and_not_as_a_mask(white):
    values = np.array([[0, 1, white // 5, white]], np.uint8 if white < 256 else np.uint16)
    binary = b"P5 4 1 %d " % white + values.astype(values.dtype.newbyteorder(">")).tobytes()
    for file in binary, b"P2 4 1 %d %d %d # Two more.\n%d %d" % (white, *values[0]):
        np.testing.assert_array_equal(decode_image(file, mask=True), values, strict=True)
        assert decode_image(file, channels=1).ravel()[[0, 2, 3]].tolist() == [0, 51, 255]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_of_unknown_range_are_refused(dtype):
    with pytest.raises(ValueError, match="range only you know"):
        decode_image(encode(np.full((2, 2), 1000, dtype), "TIFF"))


def test_a_palette_gives_colours_or_indices():
    palette = [(255, 0, 0, 0), (0, 255, 0, 128), (0, 0, 255, 255)]
    file = raw_png([[2, 0, 1]], palette=palette)
    expected = np.array([[palette[2], palette[0], palette[1]]])
    np.testing.assert_array_equal(decode_image(file), expected[..., :3])
    np.testing.assert_array_equal(decode_image(file, channels=None), expected)
    assert decode_image(file, mask=True).tolist() == [[2, 0, 1]]


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_grey_masks_keep_their_numbers(bits):
    values = [[0, 1, 2**bits - 1]]
    mask = decode_image(raw_png(values, greyscale=True, bitdepth=bits), mask=True)
    assert mask.tolist() == values
    assert mask.dtype == (np.uint16 if bits == 16 else np.uint8)


def test_masks_saved_as_rgb():
    indices = np.arange(12, dtype=np.uint8).reshape(3, 4)
    np.testing.assert_array_equal(
        decode_image(encode(np.dstack([indices] * 3)), mask=True), indices
    )
    with pytest.raises(ValueError, match="holds colours"):
        decode_image(encode(scene()), mask=True)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_any_channels_from_any(mode, channels):
    pixels = np.dstack([scene(), scene(seed=1)[..., 2]])
    stored = Image.fromarray(pixels).convert(mode)
    files = [encode(stored), np.array(stored)]
    if "A" not in mode:
        files.append(encode(stored, "JPEG", quality=100, subsampling=0))
    expected = np.atleast_3d(np.array(stored.convert(["L", "LA", "RGB", "RGBA"][channels - 1])))
    for file in files:
        assert difference(decode_image(file, channels=channels), expected).max() <= 4
        assert decode_image(file, (7, 9), channels=channels).shape == (7, 9, channels)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("L", {}),
        ("CMYK", {}),
        ("RGB", {"progressive": True}),
        ("RGB", {"keep_rgb": True, "subsampling": 0}),
        ("RGB", {"subsampling": 1}),
        ("RGB", {"restart_marker_rows": 1}),
    ],
)
def test_kinds_of_jpeg(mode, options):
    stored = Image.fromarray(scene(128, 160)).convert(mode)
    file, expected = encode(stored, "JPEG", quality=95, **options), np.array(stored.convert("RGB"))
    assert difference(decode_image(file), expected).mean() < 1.5
    assert difference(decode_image(file, (16, 20)), resized(expected, (16, 20))).mean() < 2
    assert difference(decode_image(file, channels=1)[..., 0], by_pillow(file, "L")).mean() < 1.5


def test_cmyk_with_black_ink():
    file = encode(Image.new("CMYK", (8, 8), (0, 255, 255, 128)), "JPEG", quality=100)
    assert difference(decode_image(file)[4, 4], [127, 0, 0]).max() <= 2


@pytest.mark.parametrize("sampling", [0x14, 0x41, 0x12])
def test_rare_chroma_layouts(sampling):
    """A flat image is the same blocks in any layout that has as many of them."""
    flat = np.full((64, 64, 3), (200, 50, 90), np.uint8)
    file = bytearray(encode(flat, "JPEG", quality=95, subsampling=1 if sampling == 0x12 else 2))
    file[file.index(b"\xff\xc0") + 11] = sampling
    assert difference(decode_image(file), flat).max() <= 3
    assert difference(decode_image(file, (8, 8)), flat[:8, :8]).max() <= 3


def test_a_layout_that_turbojpeg_cannot_name():
    flat = np.full((24, 48, 3), (200, 50, 90), np.uint8)
    file = bytearray(encode(flat[:16].repeat(2, 0)[:, :32], "JPEG", quality=95, subsampling=2))
    at = file.index(b"\xff\xc0")
    file[at + 11 : at + 18 : 3] = b"\x11\x22\x11"  # As many blocks, but the blue is the finest.
    assert difference(decode_image(file), by_pillow(bytes(file))).max() == 0
    assert decode_image(file, (8, 8)).shape == (8, 8, 3)


def test_an_animation_gives_its_first_frame():
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    for kind in ("GIF", "WEBP", "PNG", "TIFF"):
        file = encode(first, kind, save_all=True, append_images=[second], lossless=True)
        assert decode_image(file)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_orientation(kind, orientation):
    options = LOSSLESS.get(kind, {})
    file = encode(scene(), kind, orientation, **options)
    stored = by_pillow(encode(scene(), kind, **options))
    with Image.open(io.BytesIO(encode(stored, "PNG", orientation))) as image:
        upright = np.array(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(decode_image(file), upright)
    np.testing.assert_array_equal(decode_image(file, upright=False), stored)
    for fit in ("stretch", "crop", "pad"):
        expected = decode_image(upright, (30, 40), fit=fit)
        assert difference(decode_image(file, (30, 40), fit=fit), expected).max() <= 4


@pytest.mark.parametrize("exif", [b"", b"MM\0*\xff\xff\xff\xff", b"II*\0\x08\0\0\0\xff\xff"])
def test_broken_exif_is_ignored(exif):
    assert decode_image(encode(scene(), "JPEG", exif=b"Exif\0\0" + exif)).shape == (48, 64, 3)
    assert decode_image(encode(scene(), "JPEG", 0)).shape == (48, 64, 3)


def test_importing_jaxdata_loads_no_decoder():
    code = "import sys, jaxdata; jaxdata.io.decode_image; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"PIL", "simplejpeg", "cykooz_resizer"} & set(done.stdout.split())
