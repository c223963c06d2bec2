from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import record_whisper

import jaxdata as jd
from jaxdata import audio, augment

KEY, SOUND = jax.random.key(0), record_whisper.sound()
KEYS = jax.random.split(KEY, 200)


def compiled(step, *args, **options):
    """As one program. Run op by op, each would be compiled, which takes many times as long."""
    return jax.device_get(jax.jit(partial(step, **options))(*args))


def for_many_keys(step, x):
    return compiled(jax.vmap(step, (0, None)), KEYS, x)


def tone(hertz, count=4000):
    return np.sin(2 * np.pi * hertz * np.arange(count) / 16_000).astype(np.float32)


def padded(samples, count, fill=9.0):
    samples, length = np.pad(samples, (0, count - len(samples)), constant_values=fill), len(samples)
    return {"audio": samples, "audio_length": length}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", record_whisper.CASES)
def test_log_mel_is_whispers(name):
    bands, count = record_whisper.CASES[name]
    found = jax.jit(partial(audio.log_mel, bands=bands))(padded(SOUND, count))
    assert found.keys() == {"mel", "mel_length"}
    assert found["mel_length"] == 77
    expected = np.load(record_whisper.FILE)[name].T
    np.testing.assert_allclose(found["mel"], expected, atol=1e-4, rtol=0, strict=True)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("window", "hop"), [(256, 80), (101, 300), (64, 64)])
def test_log_mel_puts_a_click_in_its_frame(window, hop):
    click = np.zeros(10 * hop + 7, np.float32)
    click[4 * hop] = 1
    found = compiled(
        audio.log_mel, click, rate=8000, bands=8, window=window, hop=hop, normalize=False
    )
    assert (found.shape, found.sum(1).argmax(), found.min()) == ((10, 8), 4, pytest.approx(-10))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "step",
    [
        audio.random_gain,
        audio.random_noise,
        partial(audio.random_noise, noise=tone(50, 333)),
        audio.random_speed,
        augment.chain(audio.log_mel, audio.spec_augment),
    ],
)
def test_no_op_hears_the_padding_or_its_amount(step):
    flagged = {"audio": padded(SOUND, 20_000)["audio"], "audio_valid": np.arange(20_000) < 12_345}
    short, long = (compiled(step, KEY, x) for x in (padded(SOUND, 13_000, np.nan), flagged))
    field = "mel" if "mel" in short else "audio"
    length = int(short[f"{field}_length"])
    assert long.get(f"{field}_length", length) == length
    np.testing.assert_allclose(short[field][:length], long[field][:length], atol=2e-5)
    if field == "audio":
        assert not long["audio"][length:].any()
        assert long["audio_valid"].sum() == length


@pytest.mark.slow
def test_gain_and_noise_have_the_decibels_that_are_asked():
    def decibels(signal, other):
        return 10 * np.log10(np.sum(signal**2, -1) / np.sum(other**2, -1))

    louder = for_many_keys(audio.random_gain, SOUND)
    np.testing.assert_allclose(np.quantile(decibels(louder, SOUND), [0, 1]), [-6, 6], atol=0.3)
    noisy = for_many_keys(audio.random_noise, padded(SOUND, 30_000))["audio"]
    ratios = decibels(SOUND, noisy[:, : len(SOUND)] - SOUND)
    np.testing.assert_allclose(np.quantile(ratios, [0, 0.5, 1]), [10, 20, 30], atol=1.5)
    assert not compiled(audio.random_noise, KEY, np.zeros(9, np.float32), noise=np.zeros(3)).any()


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.5, 0.9, 1, 1.1, 2])
def test_speed_moves_a_tone_exactly_to_the_end_of_a_long_recording(factor):
    found = compiled(audio.speed, tone(1000, 3_000_001), factor=factor)
    assert len(found) == np.ceil(3_000_001 / factor)
    assert np.abs(found - tone(1000 * factor, len(found)))[50:-50].max() < 3e-3


@pytest.mark.slow
def test_speed_does_not_fold_high_tones_or_cut_slow_speech():
    assert np.abs(compiled(audio.speed, tone(7000), factor=2))[50:-50].max() < 3e-3
    found = for_many_keys(audio.random_speed, {"audio": np.ones(900, np.float32)})
    assert found["audio"].shape == (200, 1000)
    assert np.abs((found["audio"] > 0.5).sum(1) - found["audio_length"]).max() <= 1
    assert found["audio_length"].min() < 825 < 990 < found["audio_length"].max()


def test_spec_augment_hides_runs_within_the_true_length():
    mel = np.random.default_rng(0).random((100, 20), np.float32) + (np.arange(100) >= 40)[:, None]
    step = partial(audio.spec_augment, band_masks=1, max_bands=5, time_masks=1)
    found = for_many_keys(step, {"mel": mel, "mel_length": 40})["mel"]
    hidden = np.asarray(found != mel.astype(np.float32))
    assert not hidden[:, 40:].any()
    np.testing.assert_allclose(found[hidden], mel[:40].mean(), rtol=1e-5)
    assert set(hidden.all(2).sum(1)) == set(range(9))
    assert set(hidden[:, :40].all(1).sum(1)) == set(range(6))
    assert hidden.all(2).any(0)[:40].all()


@pytest.mark.slow
def test_a_padded_batch_gets_a_key_for_each_row_and_one_program_for_each_shape(programs):
    lengths = [800, 640, 800, 800, 1600, 320, 500, 800]
    data = {"audio": [tone(440, n) for n in lengths], "audio_length": lengths, "text": ["é"] * 8}
    ds = jd.Dataset.from_tensor_slices(data).padded_batch(2)
    batches = list(
        ds.random_map(augment.per_example(audio.random_noise), seed=0).as_numpy_iterator()
    )
    assert len(programs) == 2
    assert not np.allclose(*batches[1]["audio"], atol=1e-3)
    assert not batches[0]["audio"][1, 640:].any()
    mels = list(ds.map(augment.per_example(audio.log_mel)))
    assert [x["mel_length"].tolist() for x in mels] == [[5, 4], [5, 5], [10, 2], [3, 5]]


def test_a_rate_that_is_not_the_recordings_is_an_error_in_a_pipeline_too():
    data = {"audio": np.zeros((3, 800), np.float32), "audio_rate": [16_000, 16_000, 8000]}
    with pytest.raises(ValueError, match="rate is 16000, but 'audio_rate' is 8000"):
        list(jd.Dataset.from_tensor_slices(data).map(audio.log_mel).batch(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: audio.log_mel(np.zeros((4, 800))), "per_example"),
        (lambda: audio.log_mel(np.zeros(800, np.int16)), "full scale"),
        (lambda: audio.log_mel(np.zeros(80)), "no frame"),
        (lambda: audio.log_mel(SOUND, window=64), "fewer bands"),
        (lambda: audio.gain({"audio": SOUND, "audio_length": 0.77}, 0), "one integer"),
        (lambda: audio.spec_augment(KEY, {"audio": SOUND}), "no field 'mel'"),
        (lambda: audio.random_speed(KEY, SOUND, 1.1, 0.9), "reversed"),
        (lambda: jax.jit(audio.speed)(SOUND, 1.1), "cannot be traced"),
        (lambda: augment.per_example(audio.log_mel)({"audio": SOUND, "n": jnp.ones(2)}), "a batch"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)
