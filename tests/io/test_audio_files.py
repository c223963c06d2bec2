import io
import os

import av
import numpy as np
import pytest
import soundfile

import jaxdata as jd

RATE = 24_000
TIME = np.arange(3 * RATE) / RATE
# Loud and then quiet, so that the first frame's size is a poor guide to an MP3's length.
SOUND = np.float32(0.4 * np.sin(2 * np.pi * 440 * TIME))
SOUND[:4000] += np.random.default_rng(0).normal(0, 0.1, 4000)


def saved(kind, subtype=None, samples=SOUND, rate=RATE):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def muxed(kind, codec, file=io.BytesIO, quality=None, **options):
    with av.open(file := file(), "w", format=kind, options=options) as container:
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        if quality:
            stream.codec_context.qscale, stream.codec_context.global_quality = True, quality
        frame = av.AudioFrame.from_ndarray(SOUND[None], format="flt", layout="mono")
        frame.sample_rate = RATE
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


FILES = {
    "a.wav": saved("WAV"),
    "24.wav": saved("WAV", "PCM_24"),
    "float.wav": saved("WAV", "FLOAT"),
    "rf64.wav": saved("RF64"),
    "a.aiff": saved("AIFF"),
    "a.au": saved("AU"),
    "a.sph": saved("NIST"),
    "a.flac": saved("FLAC"),
    "a.mp3": saved("MP3"),
    "tagged.mp3": muxed("mp3", "libmp3lame"),
    "a.ogg": saved("OGG"),
    "a.opus": saved("OGG", "OPUS"),
    "a.mka": muxed("matroska", "flac"),
    "a.m4a": muxed("ipod", "alac"),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_samples(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    found = jd.io.decode_audio(tmp_path / name)
    assert (found.shape, found.dtype) == (SOUND.shape, np.float32)
    most = 0.02 if name.endswith(("mp3", "ogg", "opus")) else 1e-4
    assert np.abs(found - SOUND)[8000:-2000].mean() < most
    np.testing.assert_array_equal(jd.io.decode_audio(FILES[name]), found)


@pytest.mark.parametrize("name", FILES)
def test_a_cut_or_empty_file_is_named(name, tmp_path, capfd):
    data = FILES[name]
    for size in (0, 3, 30, 44, *np.random.default_rng(0).integers(len(data) - 100, size=12)):
        (tmp_path / name).write_bytes(data[:size])
        with pytest.raises(ValueError, match=f"Cannot decode .*{name}: it"):
            jd.io.decode_audio(tmp_path / name)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.ogg", "a.opus"])
def test_a_hole_is_damage(name):
    at = len(FILES[name]) * 3 // 4
    with pytest.raises(ValueError, match="damaged"):
        jd.io.decode_audio(FILES[name][:at] + bytes(500) + FILES[name][at + 500 :])


@pytest.mark.parametrize(
    "data",
    [
        muxed("wav", "pcm_s16le", Pipe),
        muxed("flac", "flac", Pipe),
        muxed("mp3", "libmp3lame", Pipe, quality=600),
        muxed("matroska", "flac", Pipe),
        FILES["a.wav"][:4] + len(FILES["a.wav"]).to_bytes(4, "little") + FILES["a.wav"][8:],
        FILES["a.mp3"] + b"TAG" + bytes(125),
        FILES["a.ogg"] + b"TAG" + bytes(125),
    ],
    ids=["piped wav", "piped flac", "piped mp3", "piped mka", "size", "mp3 tag", "ogg tag"],
)
def test_files_as_programs_really_write_them_are_read_to_their_end(data):
    assert 0 <= len(jd.io.decode_audio(data)) - len(SOUND) < 2400


def test_resampling_keeps_low_tones_and_does_not_fold_high_ones():
    tones = np.float32(0.4 * np.sin(2 * np.pi * np.outer(TIME, [440, 11_000])))
    found = jd.io.decode_audio(saved("WAV", "FLOAT", tones), 16_000, mono=False)
    expected = 0.4 * np.sin(2 * np.pi * 440 * np.arange(48_000) / 16_000)
    assert np.abs(found[:, 0] - expected)[500:-500].max() < 1e-4
    assert np.abs(found[500:-500, 1]).max() < 1e-4
    mono = jd.io.decode_audio(saved("WAV", "FLOAT", tones))
    np.testing.assert_allclose(mono, tones.mean(1), atol=1e-7)


def test_a_dict_gains_the_length_and_the_rate():
    given = {"audio": {"bytes": FILES["a.flac"], "path": "a.flac"}, "text": "é"}
    found = jd.io.decode_audio(given, 8000)
    assert found | {"audio": found["audio"].shape} == {
        **{"audio": (24_000,), "text": "é", "audio_length": 24_000, "audio_rate": 8000}
    }


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (saved("WAV", samples=SOUND[:0]), "no samples"),
        (saved("WAV", "FLOAT", SOUND * 32767), "full scale"),
        (saved("WAV", "FLOAT", SOUND * np.nan), "nan"),
        (FILES["a.ogg"][: FILES["a.ogg"].rindex(b"OggS")], "lacks the mark of its end"),
        (b"<html>Not found</html>", "no audio"),
    ],
    ids=["silent", "levels", "nan", "ogg", "page"],
)
def test_what_is_no_recording_is_refused(data, why):
    with pytest.raises(ValueError, match=why):
        jd.io.decode_audio(data)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "a.wav").write_bytes(FILES["a.wav"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="Cannot decode"):
        jd.io.decode_audio(b"ffconcat version 1.0\nfile a.wav\n")


def test_a_pipeline_leaves_out_a_cut_file_when_asked(tmp_path):
    for name, data in {"a.wav": FILES["a.wav"], "b.wav": FILES["a.wav"][:999]}.items():
        (tmp_path / name).write_bytes(data)
    ds = jd.Dataset.list_files(os.path.join(tmp_path, "*.wav")).map(jd.io.decode_audio, host=True)
    with pytest.warns(UserWarning, match=r"b\.wav"):
        assert [len(x) for x in ds.ignore_errors()] == [len(SOUND)]


def test_a_folder_of_recordings_has_the_classes_of_its_training_split(tmp_path):
    names = ["train/no/a.flac", "train/yes/a.mp3", "val/yes/a.wav", "val/yes/notes.txt"]
    for name in [*names, "val/yes/cut.wav"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(FILES.get(name.rpartition("/")[2], FILES["a.wav"][:999]))
    with pytest.raises(ValueError, match=r"cut\.wav: it is cut short.*skip_bad"):
        list(jd.read_audio_folder(tmp_path / "val"))
    (tmp_path / "val/yes/link.wav").symlink_to("gone.wav")
    with pytest.warns(UserWarning, match=r"skipped 2 .*cut\.wav"):
        ds = jd.read_audio_folder(tmp_path / "val", rate=8000, skip_bad=True)
    assert "broken link" in ds.skipped[1].reason
    (x,) = ds.as_numpy_iterator()
    assert (ds.class_names, x["label"], x["audio_length"]) == (["no", "yes"], 1, 24_000)
    np.testing.assert_array_equal(x["audio"], jd.io.decode_audio(FILES["a.wav"], 8000))
    with pytest.raises(ValueError, match=r"holds recordings, but no folder.*decode_audio"):
        jd.read_audio_folder(tmp_path / "val" / "yes")
