import functools
import io
from fractions import Fraction

import av
import fsspec
import numpy as np
import pytest
from image_files import difference, scene
from PIL import Image

import jaxdata as jd
from jaxdata.io import _video

COUNT = 50
OPEN_GROUPS = {"x264-params": "open-gop=1:keyint=10:scenecut=0:bframes=3:b-adapt=0"}
KINDS = {
    "h264.mp4": {},
    "variable.mp4": {"variable": True},
    "open.mp4": {"coding": OPEN_GROUPS},
    "trimmed.mp4": {"first": -4},
    "index first.mp4": {"options": {"movflags": "faststart"}},
    "fragments.mp4": {"options": {"movflags": "frag_keyframe+empty_moov"}},
    "variable.mkv": {"variable": True, "coding": OPEN_GROUPS},
    "vp9.webm": {"codec": "libvpx-vp9", "variable": True, "coding": {"g": "10", "speed": "8"}},
    "hevc.mp4": {"codec": "libx265", "coding": {"x265-params": "keyint=10:log-level=none"}},
    "mpeg2.mkv": {"codec": "mpeg2video", "coding": {"g": "10", "bf": "2"}},
    "mpeg4.avi": {"codec": "mpeg4", "coding": {"g": "10"}},
    "h264.avi": {},
    "h264.ts": {"first": 100},
    "raw.h264": {},
}
WITH_A_LENGTH = [name for name in KINDS if not name.endswith((".h264", "fragments.mp4"))]


def write(path, codec="libx264", variable=False, first=0, coding=None, options=None, turn=None):
    steps = np.random.default_rng(0).integers(1, 6 if variable else 2, COUNT)
    with av.open(str(path), "w", options=options or {}) as container:
        coding = coding or {"g": "10", "bf": "2", "b_strategy": "0", "sc_threshold": "0"}
        stream = container.add_stream(codec, 25, coding, width=64, height=48)
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for number, time in enumerate(np.cumsum(steps).tolist()):
            frame = av.VideoFrame.from_ndarray(scene(seed=number), "rgb24")
            frame.pts, frame.time_base = first + time - 1, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return functools.cache(lambda name: write(folder / name, **KINDS[name]))


def plainly(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", KINDS)
def test_frames_equal_a_plain_decode_from_the_start(video, name):
    path, rng = video(name), np.random.default_rng(1)
    whole = plainly(path)
    assert len(np.unique(whole, axis=0)) == len(whole) >= COUNT - 4
    for start in range(len(whole) - 2):
        found = jd.io.decode_video(path, 2, start=start, stride=2)
        np.testing.assert_array_equal(found, whole[start : start + 3 : 2], strict=True)
    for numbers in [*rng.integers(-len(whole), len(whole), (6, 5)), range(len(whole))]:
        found = jd.io.decode_video(path.read_bytes(), numbers)
        np.testing.assert_array_equal(found, whole[numbers])
    with pytest.raises(ValueError, match=f"{name}: it has {len(whole)} frames, and the clip needs"):
        jd.io.decode_video(path, 2, start=len(whole) - 1)


def test_it_decodes_only_from_the_key_frames_and_scans_a_file_once(video, monkeypatch):
    decoded, run, path = [], _video._run, video("h264.mp4")
    jd.io.decode_video(path, 1)
    monkeypatch.setattr(_video, "_scan", None)
    monkeypatch.setattr(_video, "_run", lambda *a: (decoded.append(f) or f for f in run(*a)))
    jd.io.decode_video(path, [1, 41, 42])
    assert len(decoded) == 5


def test_a_file_that_is_written_again_is_scanned_again(tmp_path):
    for first in (0, -4):
        path = write(tmp_path / "a.mp4", first=first)
        np.testing.assert_array_equal(jd.io.decode_video(path, [-1, 0]), plainly(path)[[-1, 0]])


def test_spread_and_random_clips(video):
    path = video("variable.mp4")
    whole = plainly(path)
    np.testing.assert_array_equal(jd.io.decode_video(path, 5, stride=None), whole[5::10])
    starts = set()
    for seed in range(30):
        found = jd.io.decode_random_clip(np.random.default_rng(seed), {"video": path}, 2, stride=46)
        (start,) = [n for n in range(4) if np.array_equal(found["video"], whole[n::46])]
        starts.add(start)
    assert starts == {0, 1, 2, 3}


def test_a_video_at_a_url(video):
    path = video("h264.mp4")
    with fsspec.open(url := f"memory://{path.parent.name}/a.mp4", "wb") as file:
        file.write(path.read_bytes())
    np.testing.assert_array_equal(jd.io.decode_video(url, [13, 2]), plainly(path)[[13, 2]])
    file.fs.rm(url)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", [0, 1, 2, -1])
def test_a_phones_video_is_turned_upright_and_then_resized(tmp_path, turns, mirrored):
    path = write(tmp_path / "phone.mp4", turn=(90 * turns, mirrored))
    upright = np.rot90(plainly(path)[3], turns)[:, :: -1 if mirrored else 1]
    np.testing.assert_array_equal(jd.io.decode_video(path, [3])[0], upright)
    half = len(upright) // 2, upright.shape[1] // 2
    expected = Image.fromarray(upright).resize(half[::-1], Image.Resampling.BILINEAR)
    for sizes in ({"short_side": 24}, {"size": half}):
        assert difference(jd.io.decode_video(path, [3], **sizes)[0], np.array(expected)).mean() < 4


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", WITH_A_LENGTH)
def test_a_cut_or_empty_video_is_named_though_the_clip_is_whole(video, name, tmp_path):
    data = video(name).read_bytes()
    for size in (0, 5, *np.random.default_rng(0).integers(len(data) - 200, size=12) | 1):
        (tmp_path / name).write_bytes(data[:size])
        with pytest.raises(ValueError, match=f"Cannot decode .*{name}: it"):
            jd.io.decode_video(tmp_path / name, 1)


def test_damage_within_the_clip_is_an_error(video):
    data = bytearray(video("h264.mp4").read_bytes())
    with av.open(io.BytesIO(data)) as container:
        packet = [packet for packet in container.demux() if packet.is_keyframe][2]
    data[packet.pos + packet.size // 2 : packet.pos + packet.size] = bytes(-(-packet.size // 2))
    with pytest.raises(ValueError, match="damaged"):
        jd.io.decode_video(data, 4, start=22)
    assert jd.io.decode_video(data, 4, start=32).shape == (4, 48, 64, 3)


@pytest.mark.parametrize(
    "arguments",
    [{"frames": 0}, {"frames": []}, {"frames": [0.5]}, {"frames": [1], "stride": 2}, {"start": -1}],
)
def test_bad_arguments(video, arguments):
    with pytest.raises((TypeError, ValueError), match=r"frame|start"):
        jd.io.decode_video(video("h264.mp4"), **{"frames": 2} | arguments)
