"""Records what Whisper's preprocessor makes of `sound()`. It needs transformers."""

import pathlib

import numpy as np

FILE = pathlib.Path(__file__).with_name("whisper.npz")
# The bands, and the samples after padding.
CASES = {"whole": (80, 12_345), "padded": (80, 16_000), "large_v3": (128, 12_345)}


def sound():
    """A sweep that fades by 60 decibels, with a burst of noise and a silence."""
    time = np.arange(12_345) / 16_000
    samples = 0.8 * np.sin(2 * np.pi * (100 * time + 4500 * time**2)) * 10 ** (-4 * time)
    samples[3000:4000] += np.random.RandomState(0).normal(0, 0.05, 1000)
    samples[7000:8000] = 0
    return samples.astype(np.float32)


if __name__ == "__main__":
    from transformers import WhisperFeatureExtractor

    found = {
        name: WhisperFeatureExtractor(bands)(sound(), sampling_rate=16_000, max_length=length)
        for name, (bands, length) in CASES.items()
    }
    np.savez_compressed(FILE, **{name: x["input_features"][0] for name, x in found.items()})
