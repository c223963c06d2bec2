"""Log-mel features, and SpecAugment."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.audio import _signal
from jaxdata.augment import _random
from jaxdata.augment._arguments import NOT_NEGATIVE, UNIT, amount, flag, whole_number
from jaxdata.augment._backends import fastest
from jaxdata.augment._image import Example
from jaxdata.augment._op import BadValue, refuse, scoped

_LEAST_POWER = 1e-10
_WHISPER_DECADES = 8
# Slaney's scale is linear up to this pitch, and then logarithmic.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


@scoped
def log_mel(
    x: Example,
    rate: int = 16_000,
    *,
    bands: int = 80,
    window: int = 400,
    hop: int = 160,
    normalize: bool = True,
) -> Example:
    """The log-mel spectrogram, of shape (N // hop, bands). By default it is Whisper's, transposed.

    In a dict, "mel" and "mel_length" replace "audio" and the fields that describe it. Frames after
    the true length are those of silence.

    Args:
        rate: Of the samples. A dict whose "audio_rate" is another is an error.
        bands: On Slaney's mel scale, from 0 to half the rate.
        window, hop: In samples, the length of each Hann window and the step between their centres.
        normalize: As Whisper does, keep the top 80 decibels, add 4 and divide by 4. Otherwise the
            values are log10 of the power, and at least -10.

    >>> log_mel(jnp.zeros(16_000)).shape
    (100, 80)
    """
    audio, length = _signal.samples(x)
    rate, bands = whole_number("rate", rate, 1), whole_number("bands", bands, 1)
    window, hop = whole_number("window", window, 2), whole_number("hop", hop, 1)
    if len(audio) < hop:
        raise BadValue(f"{len(audio)} samples make no frame at a hop of {hop}. Pad them first.")
    if not _filters(rate, window, bands).any(0).all():
        raise BadValue(f"a window of {window} leaves some of {bands} bands empty. Use fewer bands.")
    sizes = {"rate": rate, "bands": bands, "window": window, "hop": hop}
    features = functools.partial(_log_mel, **sizes, normalize=flag("normalize", normalize))
    # A CPU is twice as fast on one recording at a time, whose frames then stay in its cache.
    mel = fastest(audio, single=features, cpu=None, default=features)
    if not isinstance(x, Mapping):
        return mel
    if (stored := x.get("audio_rate")) is not None:
        stored = jnp.asarray(stored)
        fix = "Pass that rate here, or this one to decode_audio."
        refuse(
            (stored != rate) & (length > 0),
            stored,
            f"rate is {rate}, but 'audio_rate' is {{}}. {fix}",
        )
    result = _signal.put(x, "mel", mel, length // hop)
    for name in ("audio", "audio_length", "audio_rate", "audio_valid"):
        result.pop(name, None)
    return result


@scoped
def spec_augment(
    key: jax.Array,
    x: Example,
    *,
    band_masks: int = 2,
    max_bands: ArrayLike = 27,
    time_masks: int = 2,
    max_frames: ArrayLike = 100,
    max_share: ArrayLike = 0.2,
    fill: ArrayLike | None = None,
) -> Example:
    """Hides random runs of bands and of frames, all within the true length (Park et al., 2019).

    Args:
        x: A spectrogram (frames, bands), or a dict with one under "mel" and perhaps "mel_length".
        band_masks, max_bands: How many runs of bands. Each has from 0 to `max_bands`.
        time_masks, max_frames: The same for frames.
        max_share: A run of frames is also at most this share of the true length.
        fill: What is put there. By default it is the mean of the real frames.
    """
    mel, length = _signal.get(x, "mel")
    frames, bands = mel.shape
    real = (jnp.arange(frames) < length)[:, None]
    most = amount("max_frames", max_frames, within=NOT_NEGATIVE)
    most = jnp.minimum(most, amount("max_share", max_share, within=UNIT) * length)
    times = _runs(key, "time_masks", time_masks, most, length, frames)
    widest = amount("max_bands", max_bands, within=NOT_NEGATIVE)
    pitches = _runs(key, "band_masks", band_masks, widest, bands, bands)
    if fill is None:
        total = jnp.sum(jnp.where(real, mel, 0), dtype=jnp.float32)
        fill = total / (jnp.maximum(length, 1).astype(jnp.float32) * bands)
    hidden = real & (times[:, None] | pitches[None])
    return _signal.put(x, "mel", jnp.where(hidden, amount("fill", fill).astype(mel.dtype), mel))


def _runs(
    key: jax.Array, name: str, count: int, most: jax.Array, length: ArrayLike, size: int
) -> jax.Array:
    """Which of `size` places are in any of `count` runs, which lie within the first `length`."""
    widths, starts = _random.fractions(key, name, (2, whole_number(name, count, 0), 1))
    widths = jnp.floor(widths * (jnp.floor(jnp.minimum(most, length)) + 1))
    starts, places = jnp.floor(starts * (length - widths + 1)), jnp.arange(size)[None]
    return ((places >= starts) & (places < starts + widths)).any(0)


@functools.partial(jax.jit, static_argnames=("rate", "bands", "window", "hop", "normalize"))
def _log_mel(
    audio: jax.Array, rate: int, bands: int, window: int, hop: int, normalize: bool
) -> jax.Array:
    frames, steps = len(audio) // hop, -(-window // hop)
    padded = jnp.pad(audio, window // 2, "reflect")
    # Each window is some neighbouring rows of `hop` samples, so slices make them with no gather.
    rows = jnp.pad(padded, (0, (steps + 1) * hop))[: (frames + steps) * hop].reshape(-1, hop)
    windows = jnp.concatenate([rows[i : i + frames] for i in range(steps)], 1)[:, :window]
    spectrum = jnp.fft.rfft(windows * np.hanning(window + 1)[None, :-1].astype(audio.dtype))
    power = spectrum.real**2 + spectrum.imag**2
    mel = jnp.matmul(power, _filters(rate, window, bands), precision="highest")
    logs = jnp.log10(jnp.maximum(mel, _LEAST_POWER))
    return (jnp.maximum(logs, logs.max() - _WHISPER_DECADES) + 4) / 4 if normalize else logs


@functools.cache
def _filters(rate: int, window: int, bands: int) -> np.ndarray:
    """(window // 2 + 1, bands): triangles of equal area."""
    highest = rate / 2 / _KNEE_HERTZ
    top = _KNEE_MELS * highest if highest < 1 else _KNEE_MELS + np.log(highest) / _LOG_STEP
    mels = np.linspace(0, top, bands + 2)
    bent = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, bent)
    hertz, triangles = np.fft.rfftfreq(window, 1 / rate), np.lib.stride_tricks.sliding_window_view
    shapes = [np.interp(hertz, c, [0, 2 / (c[2] - c[0]), 0]) for c in triangles(corners, 3)]
    return np.stack(shapes, 1).astype(np.float32)
