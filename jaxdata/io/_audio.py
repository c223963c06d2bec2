"""Recordings: libsndfile for what it reads well, which is many times quicker, and else FFmpeg."""

import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata import _image_fields
from jaxdata.io import _arguments, _media
from jaxdata.io._picture import Unreadable

# It guesses the length of some MP3s, and stops there. Of a chain of Oggs it reads only the first.
_FOR_LIBSNDFILE = re.compile(rb"(RIFF|RF64)....WAVE|FORM|fLaC|OggS|NIST_1A|\.snd", re.DOTALL)
_FIRST_OGG_PAGE = b"OggS\0\2"
_MOST_SAMPLES = 1 << 31
_MOST_RATE = 768_000


def decode_audio(x: Any, rate: int | None = None, *, mono: bool = True) -> Any:
    """Reads a recording as float32 samples from -1 to 1. It needs the extra `audio`.

    It reads WAV, FLAC, MP3, Ogg and M4A, and a video's sound. A file that is empty, damaged or cut
    short raises ValueError. Truncation goes unnoticed only in a format with no length, such as an
    MP3 with no Xing header.

    Args:
        x: A path, an fsspec URL or a file's bytes. Or a dict with one under "audio": the result is
            then a new dict, which also has "audio_length" and "audio_rate" for `jaxdata.audio`.
        rate: Samples a second, to which it is resampled. None keeps the file's.
        mono: Whether to average the channels, for shape (N,). Otherwise it is (N, channels).
    """
    rate, mono = checked_rate(rate), _arguments.flag(mono, "mono")
    with _media.opened(x, "audio") as (file, _):
        samples, rate = decoded(file.read(), rate, mono)
    if not isinstance(x, Mapping):
        return samples
    sizes = {"audio_length": np.int32(len(samples)), "audio_rate": np.int32(rate)}
    return _image_fields.replaced(x, {"audio": samples} | sizes)


def checked_rate(rate: Any) -> int | None:
    return None if rate is None else _arguments.count(rate, "rate", most=_MOST_RATE)


def decoded(data: bytes, rate: int | None, mono: bool = True) -> tuple[np.ndarray, int]:
    """The samples of a file, and their rate."""
    _media.check_whole(io.BytesIO(data))
    is_chain = data.startswith(_FIRST_OGG_PAGE) and data.find(_FIRST_OGG_PAGE, 1) > 0
    found = _with_libsndfile(data) if _FOR_LIBSNDFILE.match(data) and not is_chain else None
    samples, stored = found or _with_ffmpeg(data)
    if not len(samples):
        raise Unreadable("it has no samples")
    # Floats may be stored at any scale, and clipping those of 32,767 would leave only their signs.
    if not (peak := max(samples.max(), -samples.min())) <= 4:
        raise Unreadable(f"its samples reach {peak:g}, where full scale is 1")
    if mono:
        samples = samples[:, 0] if samples.shape[1] == 1 else samples.mean(1)
    if rate not in (None, stored):
        samples = _media.library("soxr", "audio").resample(samples, stored, rate)
    # Lossy formats and resampling overshoot.
    return np.clip(samples, -1, 1, out=samples), rate or stored


def _with_libsndfile(data: bytes) -> tuple[np.ndarray, int] | None:
    """None for a coding that it lacks, or a length that the file does not give."""
    soundfile = _media.library("soundfile", "audio")
    try:
        sound = soundfile.SoundFile(io.BytesIO(data))
    except soundfile.LibsndfileError:
        return None
    with sound:
        if not 0 < sound.frames * sound.channels < _MOST_SAMPLES:
            return None
        try:
            samples = sound.read(sound.frames, "float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise Unreadable(f"it is damaged or cut short ({error.error_string})") from None
        if len(samples) < sound.frames:
            raise Unreadable(f"it is damaged after {len(samples):,} samples")
        return samples, sound.samplerate


def _with_ffmpeg(data: bytes) -> tuple[np.ndarray, int]:
    with _media.ffmpeg_stream(io.BytesIO(data), "audio") as stream:
        to_floats = _media.library("av", "audio").AudioResampler("flt")
        frames = [
            made for each in stream.container.decode(stream) for made in to_floats.resample(each)
        ]
        if len({(frame.sample_rate, frame.layout.nb_channels) for frame in frames}) != 1:
            raise Unreadable("its rate or its channels change" if frames else "it has no samples")
        samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
        return samples.reshape(-1, frames[0].layout.nb_channels), frames[0].sample_rate
