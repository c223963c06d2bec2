"""Clips of a video, through FFmpeg.

Frames are counted in the order in which they are shown, by their timestamps, so a variable frame
rate changes nothing. That takes one pass over the file's packets, which decodes none of them.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from jaxdata import _image_fields
from jaxdata.io import _arguments, _media
from jaxdata.io._layout import Fit
from jaxdata.io._picture import AS_STORED, Orientation, Unreadable

_MOST_FRAMES = 1 << 16


class _Index(NamedTuple):
    times: np.ndarray
    """Of each frame that is shown, in order."""
    keys: list[tuple[int, int]]
    """When each key frame is shown, and where to seek for it. There are none if the file gives no
    times. Then `times` are the frames' numbers, and it is decoded from its start."""


def decode_video(
    x: Any,
    frames: int | Sequence[int],
    size: Sequence[int] | None = None,
    *,
    start: int = 0,
    stride: int | None = 1,
    short_side: int | None = None,
) -> Any:
    """Reads some frames of a video, upright, as uint8 (T, H, W, 3). It needs the extra `video`.

    It seeks to the key frame before them, and they equal those of a decode from the start. A file
    that is empty, cut short, too short for the clip or damaged within it raises ValueError.

    Args:
        x: A path, an fsspec URL or a file's bytes. Or a dict with one under "video": the result is
            then a new dict, on which the ops of `jaxdata.augment` make one draw for all frames.
        frames: A count, or the frames' numbers in any order, with -1 for the last.
        size: The (height, width) to stretch them to. None keeps the file's.
        start: The number of the first.
        stride: The step between frames. None spreads them evenly from `start` to the end.
        short_side: In place of `size`, resize the shorter side to this and keep the aspect ratio.
    """
    if np.ndim(frames):
        if (start, stride) != (0, 1):
            raise ValueError("start and stride have no effect when frames is a list of numbers.")
        listed = [_arguments.count(n, "A frame's number", -np.inf) for n in np.asarray(frames)]
        _arguments.count(len(listed), "The length of frames", most=_MOST_FRAMES)
        return _decode(x, lambda _: listed, size, short_side)
    start = _arguments.count(start, "start", 0)
    steps = _steps(frames, 1 if stride is None else stride)

    def spread(total: int) -> np.ndarray:
        return start + (2 * steps + 1) * max(total - start, 0) // (2 * len(steps))

    return _decode(x, spread if stride is None else lambda _: start + steps, size, short_side)


def decode_random_clip(
    rng: np.random.Generator,
    x: Any,
    frames: int,
    size: Sequence[int] | None = None,
    *,
    stride: int = 1,
    short_side: int | None = None,
) -> Any:
    """Like `decode_video`, but starts at a random frame at which the clip fits.

    `rng` is what `random_map(fn, host=True)` passes to `fn`.
    """
    _arguments.generator(rng, "decode_random_clip(rng, x, frames)")
    steps = _steps(frames, stride)
    return _decode(x, lambda n: rng.integers(max(n - steps[-1], 1)) + steps, size, short_side)


def _steps(frames: Any, stride: Any) -> np.ndarray:
    count = _arguments.count(frames, "frames", most=_MOST_FRAMES)
    return np.arange(count) * _arguments.count(stride, "stride")


def _decode(x: Any, choose: Callable[[int], Any], size: Any, short_side: Any) -> Any:
    """`choose` takes the number of frames in the video, and gives those that are wanted."""
    if size is not None and short_side is not None:
        raise ValueError("Pass size or short_side. To have both, crop afterwards with augment.")
    (fit,) = _arguments.fitting(size, 3, short_side=short_side).views
    with _media.opened(x, "video") as (file, stamp):
        kept = _kept(stamp) if stamp else []
        index = kept[0] if kept else _scan(file)
        kept[:] = [index]
        wanted = np.array(choose(total := len(index.times)))
        if (outside := wanted[(wanted >= total) | (wanted < -total)]).size:
            raise Unreadable(f"it has {total:,} frames, and the clip needs frame {outside[-1]:,}")
        distinct, places = np.unique(wanted % total, return_inverse=True)
        with _media.ffmpeg_stream(file, "video") as stream:
            made = _pixels(_frames(stream, index, index.times[distinct].tolist()), fit)
    clip = np.stack([made[place] for place in places])
    return _image_fields.replaced(x, {"video": clip}) if isinstance(x, Mapping) else clip


@functools.lru_cache(256)
def _kept(stamp: str) -> list[_Index]:
    """Room for the index of one version of a file, so that only its first clip reads all of it."""
    return []


def _scan(file: IO[bytes]) -> _Index:
    _media.check_whole(file)
    times, keys = [], []
    with _media.ffmpeg_stream(file, "video") as stream:
        for packet in _packets(stream):
            if packet.is_keyframe:
                keys.append((packet.pts, packet.pts if packet.dts is None else packet.dts))
            # An edit list hides some, and those before the first key frame cannot be decoded.
            if keys and not packet.is_discard:
                times.append(packet.pts)
        # AVI records the order of decoding alone, from which FFmpeg can only guess.
        is_guessed = stream.container.format.name == "avi" and stream.codec_context.has_b_frames
    if not times:
        raise Unreadable("it has no frames")
    if is_guessed or None in times or len(set(times)) < len(times) or keys != sorted(keys):
        return _Index(np.arange(len(times)), [])
    return _Index(np.sort([time for time in times if time >= keys[0][0]]), keys)


def _packets(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        if packet.is_corrupt:
            raise Unreadable("it is damaged or cut short")
        if packet.size:
            yield packet


def _frames(stream: Any, index: _Index, times: list[int]) -> Iterator[Any]:
    """The frames at some rising times."""
    run: Iterator[tuple[int, Any]] = enumerate(_run(stream, _packets(stream)))
    now = -np.inf
    for wanted in times:
        key = bisect.bisect(index.keys, wanted, key=lambda key: key[0]) - 1
        if index.keys and now < index.keys[key][0] - 1:
            run = _from_key(stream, index, key, {time for time in times if time >= wanted})
        for now, frame in run:
            if now >= wanted or frame.is_corrupt:
                break
        if now != wanted or frame.is_corrupt:
            number = index.times.searchsorted(wanted)
            raise Unreadable(f"it is damaged at or before frame {number:,}")
        yield frame


def _from_key(stream: Any, index: _Index, key: int, needed: set[int]) -> Iterator[Any]:
    """Formats seek more or less exactly. So this looks for the key frame, from ever earlier."""
    shown = index.keys[key][0]
    for _, place in [*index.keys[max(key - 1, 0) : key + 1][::-1], (0, index.keys[0][1] - 1)]:
        stream.container.seek(place, stream=stream)
        packets = _packets(stream)
        first = next((p for p in packets if p.is_keyframe and p.pts >= shown), None)
        if first is not None and first.pts == shown:
            # Frames that are shown before a key frame may be stored after it, but need others.
            frames = _run(stream, itertools.chain([first], packets), needed)
            return ((frame.pts, frame) for frame in frames if frame.pts >= shown)
    raise Unreadable("FFmpeg cannot seek in it, which remuxing it as MP4 would mend")


def _run(stream: Any, packets: Iterator[Any], needed: set[int] | None = None) -> Iterator[Any]:
    """H.264 may skip frames that neither the clip nor others need. HEVC's marks are less sure."""
    context = stream.codec_context
    for packet in packets:
        if needed and context.name == "h264":
            context.skip_frame = "DEFAULT" if packet.pts in needed else "NONREF"
            needed.discard(packet.pts)
        yield from context.decode(packet)
        if needed == set():  # What it still holds back needs no later packet.
            break
    yield from context.decode(None)


def _pixels(frames: Iterator[Any], fit: Fit) -> list[np.ndarray]:
    made: list[np.ndarray] = []
    # Each frame has a converter of its own, which takes longer to set up than to use.
    converter = _media.library("av.video.reformatter", "video").VideoReformatter()
    for frame in frames:
        if not made:
            turn = _orientation(frame)
            height, width = turn.size(fit.layout(turn.size((frame.height, frame.width))).size)
        rgb = converter.reformat(frame, width, height, "rgb24", threads=1)
        made.append(turn.apply(rgb.to_ndarray()))
    return made


def _orientation(frame: Any) -> Orientation:
    """The matrix may mirror too, as for a front camera, which an angle alone does not tell."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return AS_STORED
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return Orientation(c < 0, b < 0, True) if abs(b) > abs(a) else Orientation(d < 0, a < 0)
