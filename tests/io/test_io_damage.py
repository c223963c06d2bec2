import os
import re
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from image_files import encode, raw_png, scene
from PIL import ImageFile

from jaxdata.io import _png, decode_image, decode_random_resized_crop
from jaxdata.io._decoder import Decoder

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=200)
PIXELS = scene(noise=20)
JPEG = encode(PIXELS, "JPEG")
SCAN = JPEG.index(b"\xff\xda")
PNGS = [encode(PIXELS, "PNG", 6), raw_png(PIXELS * np.uint16(257), greyscale=False, bitdepth=16)]
JPEGS = [encode(PIXELS, "JPEG", 6), encode(PIXELS, "JPEG", progressive=True)]
OTHERS = [encode(PIXELS, kind) for kind in ("WEBP", "GIF", "BMP", "TIFF", "PPM")]


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "it is empty"),
        (JPEG[: len(JPEG) * 3 // 4], "cut short"),
        (JPEG[: len(JPEG) * 3 // 4] + b"\xff\xd9", "damaged"),
        (JPEG[:100], "ends before its pixels"),
        (patched(JPEG, SCAN + 200, bytes(400)), "damaged"),
        (PNGS[0][:-100], "cut short"),
        (b"<!DOCTYPE html><html>Not found", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        (bytes(50), "none of JPEG, PNG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(tmp_path, monkeypatch, data, reason):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # Many training scripts do.
    path = tmp_path / "bad.jpg"
    path.write_bytes(data)
    for size in (None, (4, 4)):
        with pytest.raises(ValueError, match=f"{re.escape(str(path))}: .*{reason}"):
            decode_image(path, size)


@pytest.mark.parametrize(
    "data", [*OTHERS, b"P5 9 9 99 " + bytes(81), b"P2 9 9 99" + b" 1" * 81], ids=len
)
def test_no_format_is_read_cut_short(monkeypatch, data):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(ValueError, match="Cannot decode"):
        decode_image(data[: len(data) * 2 // 3])


def test_what_is_no_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
        decode_image(tmp_path / "gone.jpg")
    with pytest.raises(OSError, match=re.escape(tmp_path.name)):
        decode_image(tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.jpg")
        with pytest.raises(ValueError, match=r"pipe\.jpg"):
            decode_image(tmp_path / "pipe.jpg")


HARMLESS = {
    "unknown JFIF version": lambda data: patched(data, 11, b"\0\0"),
    "bytes between segments": lambda data: data[:20] + b"abc" + data[20:],
    "zeros in the scan's header": lambda data: patched(data, SCAN + 11, bytes(3)),
    "half a colour profile": lambda d: d[:20] + b"\xff\xe2\0\x12ICC_PROFILE\0\1\2ab" + d[20:],
    "padding before the end": lambda data: data[:-2] + bytes(300) + data[-2:],
    "alignment before the end": lambda data: data[:-2] + b"\1\2\3" + data[-2:],
    "no end marker": lambda data: data[:-2],
    "a video after the end": lambda data: data + b"\0\0\0\x18ftypmp42" * 9,
}


@pytest.mark.parametrize("flaw", HARMLESS)
def test_harmless_flaws_are_read_and_hide_no_damage(flaw):
    np.testing.assert_array_equal(decode_image(HARMLESS[flaw](JPEG)), decode_image(JPEG))
    if "end" not in flaw:
        with pytest.raises(ValueError, match="damaged"):
            decode_image(HARMLESS[flaw](JPEG[:-300] + JPEG[-2:]))


def test_damage_below_the_window_is_never_passed_over():
    file = encode(scene(256, 64, noise=20), "JPEG")
    damaged = patched(file, len(file) - 400, bytes(300))
    for seed in range(20):
        decode_random_resized_crop(np.random.default_rng(seed), file, (8, 8))
        with pytest.raises(ValueError, match="damaged"):
            decode_random_resized_crop(np.random.default_rng(seed), damaged, (8, 8))


def test_published_datasets_keep_their_flawed_jpegs():
    decode = Decoder.as_stored((None, None, None)).one
    assert decode(patched(JPEG, SCAN + 200, bytes(400))).shape == PIXELS.shape
    with pytest.raises(ValueError, match="cut short"):
        decode(JPEG[:-300])
    assert decode(JPEGS[0]).shape == PIXELS.shape  # Not turned.


SIDE = 60_000
BOMBS = {
    "JPEG": patched(JPEG, JPEG.index(b"\xff\xc0") + 5, struct.pack(">HH", SIDE, SIDE)),
    "PNG": _png.assemble(_png.header(SIDE, SIDE, 3), b""),
    "BMP": patched(OTHERS[2], 18, struct.pack("<ii", SIDE, SIDE)),
    "GIF": patched(OTHERS[1], 6, struct.pack("<HH", SIDE, SIDE)),
    "PPM": b"P6 60000 60000 255 ",
}


@pytest.mark.parametrize("kind", BOMBS)
def test_too_many_pixels_are_refused_before_allocating(kind):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"60,000 pixels high.* limit of 268,435,456"):
            decode_image(BOMBS[kind], (8, 8))
        assert tracemalloc.get_traced_memory()[1] < 1 << 25
    finally:
        tracemalloc.stop()


def test_a_huge_file_is_not_read(tmp_path):
    with open(tmp_path / "film.jpg", "wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(ValueError, match=r"film\.jpg: .*above the limit"):
        decode_image(tmp_path / "film.jpg")


def test_a_small_png_cannot_inflate_without_bound():
    file = _png.assemble(_png.header(4, 4, 1), zlib.compress(bytes(1 << 25)))
    tracemalloc.start()
    try:
        Decoder.as_stored((4, 4, 1)).one(file)
        assert tracemalloc.get_traced_memory()[1] < 1 << 23
    finally:
        tracemalloc.stop()


@st.composite
def damaged(draw, files):
    original = draw(st.sampled_from(files))
    at = draw(st.integers(0, 200) | st.integers(0, len(original) - 1))
    lost = draw(st.sampled_from([0, 1, 4, 50, len(original)]))
    return original, original[:at] + draw(st.binary(max_size=4)) + original[at + lost :]


def outcome(data, *arguments, **options):
    """The image, or None for an error of ours."""
    try:
        return decode_image(data, *arguments, **options)
    except ValueError as error:
        if not str(error).startswith("Cannot decode"):
            raise
        return None


@SEEDED
@given(damaged(PNGS))
def test_a_damaged_png_is_right_or_refused(pair):
    if (image := outcome(pair[1])) is not None:
        np.testing.assert_array_equal(image, decode_image(pair[0]))


@settings(SEEDED, max_examples=600)
@given(damaged(JPEGS + OTHERS), st.booleans())
def test_any_damage_gives_an_image_or_our_error(pair, mask):
    image = outcome(pair[1], (6, 8), mask=mask)
    assert image is None or image.shape == ((6, 8) if mask else (6, 8, 3))


@settings(SEEDED, max_examples=400)
@given(st.sampled_from(PNGS + JPEGS + OTHERS), st.data())
def test_a_cut_file_is_right_or_refused(file, data):
    if (image := outcome(file[: data.draw(st.integers(0, len(file)))])) is not None:
        np.testing.assert_array_equal(image, decode_image(file))


def test_a_progressive_jpeg_cut_between_scans_is_refused():
    assert outcome(JPEGS[1][: JPEGS[1].rindex(b"\xff\xc4")]) is None


@SEEDED
@given(st.sampled_from([b"II*\0\x08\0\0\0", b"MM\0*\0\0\0\x08", b""]), st.binary(max_size=60))
def test_any_exif_block_gives_an_orientation(start, rest):
    file = encode(PIXELS, "JPEG", exif=b"Exif\0\0" + start + rest)
    assert decode_image(file).shape in [(48, 64, 3), (64, 48, 3)]
