"""Gain, noise, speed, log-mel features and SpecAugment."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata._image_fields import replaced
from jaxdata.augment import _check, _random
from jaxdata.augment._backends import fastest
from jaxdata.augment._check import NOT_NEGATIVE, BadValue, amount, describe, whole
from jaxdata.augment._op import Example, field, refuse, scoped

_FORMS = {"audio": (1, "(samples,)"), "mel": (2, "(frames, bands)")}
_LEAST_POWER = 1e-10
_WHISPER_DECADES = 8
# Slaney's scale is linear up to this pitch, and then logarithmic.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27
_FACTOR = _check.Limits(0.25, 4, "from 0.25 to 4")
# A speed is a whole number of these parts, so that places are exact in a recording of any length.
_PARTS = 1000
# The filter is a sinc under a Hann window, with so many zeros on each side.
_ZEROS = 8


@scoped
def gain(x: Example, decibels: ArrayLike) -> Example:
    """Makes a recording louder, or with negative `decibels` quieter. It is not clipped.

    >>> gain(jnp.array([0.25]), 20).tolist()
    [2.5]
    """
    audio, _ = _samples(x)
    return _put(x, "audio", audio * 10 ** (amount("decibels", decibels) / 20))


@scoped
def random_gain(key: jax.Array, x: Example, max_decibels: ArrayLike = 6) -> Example:
    """`gain` by an amount drawn evenly from `-max_decibels` to `max_decibels`."""
    most = amount("max_decibels", max_decibels, within=NOT_NEGATIVE)
    return gain(x, _random.uniform(key, "gain", -most, most))


@scoped
def random_noise(
    key: jax.Array, x: Example, lower: ArrayLike = 10, upper: ArrayLike = 30, noise: Any = None
) -> Example:
    """Adds noise, at a signal-to-noise ratio drawn evenly from `lower` to `upper` decibels.

    Power is measured within the true length, and the padding stays silent. `noise` is an array (M,)
    that is looped from a random start. The default is white noise.
    """
    audio, length = _samples(x)
    places = jnp.arange(len(audio))
    if noise is None:
        noise = _random.normals(key, "noise", audio.shape)
    else:
        noise, count = _samples(noise)
        start = _random.integer(key, "noise start", 2**31 - 1 - len(audio)).astype(jnp.int32)
        noise = noise[(start + places) % count]
    noise = jnp.where(places < length, noise, 0)
    ratio = _random.uniform(key, "noise ratio", *_check.interval(lower, upper, audio))
    energy = jnp.sum(noise**2)
    scale = jnp.sqrt(jnp.sum(audio**2) / jnp.where(energy > 0, energy, 1)) * 10 ** (-ratio / 20)
    return _put(x, "audio", audio + jax.lax.stop_gradient(scale) * noise)


@scoped
def speed(x: Example, factor: float) -> Example:
    """Plays a recording `factor` times as fast, which raises its pitch as much.

    It is resampled with no aliasing, and N samples become `ceil(N / factor)`. So `factor` cannot be
    traced. It is rounded to three decimals.

    >>> speed(jnp.zeros(900), 0.9).shape
    (1000,)
    """
    parts = _parts("factor", factor)
    return _resampled(x, parts, parts, parts)


@scoped
def random_speed(key: jax.Array, x: Example, lower: float = 0.9, upper: float = 1.1) -> Example:
    """`speed` by a factor drawn evenly from `lower` to `upper`, which cannot be traced.

    The result has room for the slowest, `ceil(N / lower)` samples, so nothing is cut off. Silence
    fills the rest, and in a dict "audio_length" says where that begins.
    """
    least, most = _parts("lower", lower), _parts("upper", upper)
    _check.interval(lower, upper)
    parts = least + _random.integer(key, "speed", most - least + 1).astype(jnp.int32)
    return _resampled(x, parts, least, most)


def _parts(name: str, factor: Any) -> int:
    return round(_check.untraced(name, factor, _FACTOR) * _PARTS)


def _resampled(x: Example, parts: Any, least: int, most: int) -> Example:
    audio, length = _samples(x)
    rounds, rest = jnp.divmod(length, parts)
    length = rounds * _PARTS - (-rest * _PARTS // parts)
    count, reach = -(-len(audio) * _PARTS // least), math.ceil(_ZEROS * max(most / _PARTS, 1))
    return _put(x, "audio", _interpolated(audio, parts, length, count, reach), length)


@functools.partial(jax.jit, static_argnames=("count", "reach"))
def _interpolated(
    audio: jax.Array, parts: jax.Array, length: jax.Array, count: int, reach: int
) -> jax.Array:
    """The places repeat every `_PARTS` samples, and so do the weights."""
    rounds, taps = -(-count // _PARTS), np.arange(1 - reach, reach + 1)
    before, phase = jnp.divmod(jnp.arange(_PARTS) * parts, _PARTS)
    cutoff = jnp.minimum(_PARTS / parts, 1)
    distance = (taps[:, None] - phase[None] / _PARTS) * cutoff
    window = jnp.where(jnp.abs(distance) < _ZEROS, jnp.cos(distance * np.pi / (2 * _ZEROS)) ** 2, 0)
    weights = jnp.sinc(distance) * window
    weights = jax.lax.optimization_barrier(weights / weights.sum(0, keepdims=True))
    padded, places = jnp.pad(audio, reach), jnp.arange(rounds)[:, None] * parts + before[None]
    total = sum(
        padded.at[places + reach + tap].get(mode="clip") * weight[None]
        for tap, weight in zip(taps, weights, strict=True)
    )
    return jnp.where(jnp.arange(count) < length, jnp.ravel(total)[:count], 0)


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
        rate: Samples a second. A dict with another "audio_rate" is an error.
        bands: On Slaney's mel scale, from 0 to half the rate.
        window, hop: In samples, the length of each Hann window and the step between their centres.
        normalize: As Whisper does, keep the top 80 decibels, add 4 and divide by 4. Otherwise the
            values are log10 of the power, and at least -10.

    >>> log_mel(jnp.zeros(16_000)).shape
    (100, 80)
    """
    audio, length = _samples(x)
    rate, bands = whole("rate", rate, 1), whole("bands", bands, 1)
    window, hop = whole("window", window, 2), whole("hop", hop, 1)
    if len(audio) < hop:
        raise BadValue(f"{len(audio)} samples make no frame at a hop of {hop}. Pad them first.")
    if not _filters(rate, window, bands).any(0).all():
        raise BadValue(f"a window of {window} leaves some of {bands} bands empty. Use fewer bands.")
    sizes = {"rate": rate, "bands": bands, "window": window, "hop": hop}
    features = functools.partial(_log_mel, **sizes, normalize=_check.flag("normalize", normalize))
    # A CPU is twice as fast on one recording at a time, whose frames then stay in its cache.
    mel = fastest(audio, single=features, cpu=None, default=features)
    if not isinstance(x, Mapping):
        return mel
    if (stored := x.get("audio_rate")) is not None:
        stored = jnp.asarray(stored)
        problem = f"rate is {rate}, but 'audio_rate' is {{}}. Give decode_audio the same rate."
        refuse((stored != rate) & (length > 0), stored, problem)
    result = _put(x, "mel", mel, length // hop)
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
    mel, length = _get(x, "mel")
    frames, bands = mel.shape
    real = (jnp.arange(frames) < length)[:, None]
    most = amount("max_frames", max_frames, within=NOT_NEGATIVE)
    most = jnp.minimum(most, amount("max_share", max_share, within=_check.UNIT) * length)
    times = _runs(key, "time_masks", time_masks, most, length, frames)
    widest = amount("max_bands", max_bands, within=NOT_NEGATIVE)
    pitches = _runs(key, "band_masks", band_masks, widest, bands, bands)
    if fill is None:
        total = jnp.sum(jnp.where(real, mel, 0), dtype=jnp.float32)
        fill = total / (jnp.maximum(length, 1).astype(jnp.float32) * bands)
    hidden = real & (times[:, None] | pitches[None])
    return _put(x, "mel", jnp.where(hidden, amount("fill", fill).astype(mel.dtype), mel))


def _runs(
    key: jax.Array, name: str, count: int, most: jax.Array, length: ArrayLike, size: int
) -> jax.Array:
    """Which of `size` places are in any of `count` runs, which lie within the first `length`."""
    widths, starts = _random.fractions(key, name, (2, whole(name, count, 0), 1))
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


def _get(x: Example, name: str) -> tuple[jax.Array, jax.Array]:
    """The array of "audio" or "mel", and its true length."""
    fields = x if isinstance(x, Mapping) else {name: x}
    values = jnp.asarray(_check.numbers(repr(name), field(fields, name)))
    rank, form = _FORMS[name]
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise _check.BadType(f"expected floats, not {values.dtype}. Divide PCM by its full scale.")
    if values.ndim != rank or not values.size:
        raise BadValue(
            f"expected one example of shape {form}, but got {values.shape}. For a batch, wrap the "
            "op in augment.per_example. For several channels, average them or use jax.vmap."
        )
    length = jnp.asarray(len(values), jnp.int32)
    if (stated := fields.get(f"{name}_length")) is not None:
        stated = jnp.asarray(stated)
        if stated.shape or not jnp.issubdtype(stated.dtype, jnp.integer):
            raise BadValue(f"'{name}_length' must be one integer, but is {describe(stated)}.")
        refuse(stated < 0, stated, f"'{name}_length' is {{}}, but cannot be negative.")
        length = jnp.minimum(length, stated)  # `pad_to` may have cut it since.
    if (valid := fields.get(f"{name}_valid")) is not None:
        length = jnp.minimum(length, jnp.sum(valid))
    return values, length.astype(jnp.int32)


def _samples(x: Example) -> tuple[jax.Array, jax.Array]:
    """As `_get`, in float32 or wider, and silent after its true length."""
    audio, length = _get(x, "audio")
    audio = audio.astype(jnp.promote_types(audio.dtype, jnp.float32))
    return jnp.where(jnp.arange(len(audio)) < length, audio, 0), length


def _put(x: Example, name: str, values: jax.Array, length: Any = None) -> Example:
    """`length` is the new true length, if that has changed."""
    if not isinstance(x, Mapping):
        return values
    changes = {name: values} | ({} if length is None else {f"{name}_length": length})
    if length is not None and f"{name}_valid" in x:
        changes[f"{name}_valid"] = jnp.arange(len(values)) < length
    return replaced(x, changes)
