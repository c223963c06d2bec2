"""Small tfds builders, whose examples are known functions of an index."""

import io
import os
import pathlib
import subprocess
import sys
import textwrap
import time
from typing import ClassVar

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from jaxdata._sources.tfds import catalogue

F = tfds.features
SHAPES = ["circle", "square", "triangle"]


def pixels(index, shape, dtype=np.uint8):
    return np.random.default_rng(index).integers(0, np.iinfo(dtype).max, shape, dtype)


def encoded(image, kind="PNG", mode=None):
    buffer = io.BytesIO()
    Image.fromarray(image).convert(mode).save(buffer, kind)
    return buffer.getvalue()


class Toy(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    SPLITS: ClassVar = {"train": range(103), "test": range(1000, 1020)}
    KEYS = ("image", "label")

    def features(self):
        return {"index": np.int64, "image": F.Image(shape=(6, 5, 3)), "label": self.label()}

    def label(self):
        return F.ClassLabel(names=SHAPES)

    def example(self, index):
        return {"index": index, "image": pixels(index, (6, 5, 3)), "label": index % 3}

    def _info(self):
        features = F.FeaturesDict(self.features())
        return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=self.KEYS)

    def _split_generators(self, dl_manager):
        return {name: self._generate_examples(rows) for name, rows in self.SPLITS.items()}

    def _generate_examples(self, rows):
        for index in rows:
            yield index, self.example(index)


class ToyConfigs(Toy):
    """Each example says which config and version made it."""

    VERSION = tfds.core.Version("2.0.0")
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name=name) for name in ("small", "large")]
    SPLITS: ClassVar = {"train": range(2)}
    KEYS = None

    def features(self):
        return {"maker": F.Text()}

    def example(self, index):
        return {"maker": f"{self.builder_config.name}:{self.version}"}


class ToyFeatures(Toy):
    SPLITS: ClassVar = {"train": range(12)}

    def features(self):
        return {
            "index": np.int64,
            "label": self.label(),
            "image": F.Image(),
            "deep": F.Image(shape=(3, 2, 1), dtype=np.uint16),
            "text": F.Text(),
            "meta": {"flag": np.bool_, "inner": {"weight": np.float32, "a/b": np.uint64}},
            "matrix": F.Tensor(shape=(2, 3), dtype=np.int16),
            "tokens": F.Tensor(shape=(None,), dtype=np.int32),
            "exact": F.Tensor(shape=(2,), dtype=np.float64, encoding="bytes"),
            "grid": F.Tensor(shape=(None, None), dtype=np.uint8, encoding="zlib"),
            "objects": F.Sequence({"bbox": F.BBoxFeature(), "label": F.ClassLabel(num_classes=9)}),
            "words": F.Sequence(F.Text()),
            "frames": F.Sequence(F.Image(shape=(2, 2, 3)), length=2),
            "pair": F.Translation(["de", "en"]),
        }

    def example(self, index):
        count = index % 3  # Some sequences are empty.
        return {
            "index": index,
            "label": index % 4 - 1,
            "image": pixels(index, (4 + count, 7, 3)),
            "deep": pixels(index, (3, 2, 1), np.uint16),
            "text": "naïve 猫\0" * count,
            "meta": {"flag": index % 2 == 0, "inner": {"weight": index / 4, "a/b": 2**63 + index}},
            "matrix": np.arange(6, dtype=np.int16).reshape(2, 3) - index,
            "tokens": np.arange(count, dtype=np.int32),
            "exact": np.array([index, 0.1]),
            "grid": pixels(index, (1 + count, 1 + index % 2)),
            "objects": {
                "bbox": [F.BBox(0.0, 0.25, 0.5, 1 - i / 4) for i in range(count)],
                "label": list(range(count)),
            },
            "words": [f"w{i}" for i in range(count)],
            "frames": pixels(index, (2, 2, 2, 3)),
            "pair": {"de": f"Zahl {index}", "en": f"number {index}"},
        }


class ToyOddities(Toy):
    """Features that tfds' own NumPy decoder gets wrong or cannot read."""

    SPLITS: ClassVar = {"train": range(4)}
    KEYS = None
    COLOUR = (200, 10, 20)

    def features(self):
        return {
            "index": np.int64,
            "photo": F.Image(shape=(None, None, 3)),
            "depth": F.Image(shape=(2, 3, 1), dtype=np.float32),
            "nested": F.Sequence(F.Sequence(np.int32)),
            "maybe": F.Scalar(np.int32, optional=True),
        }

    def example(self, index):
        flat = np.full((8, 8, 3), self.COLOUR, np.uint8)
        palette = io.BytesIO()
        Image.fromarray(flat).quantize().save(palette, "PNG")
        photos = [palette.getvalue(), encoded(flat, mode="RGBA"), encoded(flat, "JPEG", "CMYK")]
        return {
            "index": index,
            "photo": [*photos, encoded(flat[..., 0])][index],
            "depth": np.full((2, 3, 1), index - 0.1, np.float32),
            "nested": [list(range(length)) for length in range(1, index + 2)],
            "maybe": index if index % 2 else None,
        }


class ToyAlbums(Toy):
    """Sequences of images, of every kind."""

    SPLITS: ClassVar = {"train": range(4)}
    KEYS = None

    def features(self):
        return {
            "index": np.int64,
            "clip": F.Sequence(F.Image(shape=(2, 2, 3))),
            "album": F.Sequence(F.Image()),
            "shelf": F.Sequence(F.Sequence(F.Image(shape=(2, 2, 3)))),
            "waves": F.Sequence(F.Tensor(shape=(None,), dtype=np.int16, encoding="zlib")),
        }

    def example(self, index):
        clip = [pixels(i, (2, 2, 3)) for i in range(index)]
        return {
            "index": index,
            "clip": clip,
            "album": [pixels(i, (1 + i, 2, 3)) for i in range(index)],
            "shelf": [clip[: i + 1] for i in range(index)],
            "waves": [pixels(i, (1 + i,), np.int16) for i in range(index)],
        }


class ToyDownload(Toy):
    """Has an example for each file in the archives at `$TOY_URL`, which holds its index."""

    def _split_generators(self, dl_manager):
        folders = dl_manager.download_and_extract(os.environ["TOY_URL"].split())
        files = [file for folder in folders for file in folder.iterdir()]
        return {"train": self._generate_examples({int(file.read_text()) for file in files})}


class ToyManual(Toy):
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Ask the authors for count.txt."

    def _split_generators(self, dl_manager):
        count = int((dl_manager.manual_dir / "count.txt").read_text())
        return {"train": self._generate_examples(range(count))}


class ToyGated(Toy):
    """Writes `train`, leaves a mark in the folder `$TOY_GATE`, and waits there for a file `go`."""

    def example(self, index):
        if index == self.SPLITS["test"][0]:
            gate = pathlib.Path(os.environ["TOY_GATE"])
            (gate / f"arrived.{os.getpid()}.{id(self)}").touch()
            wait_until((gate / "go").exists)
        return super().example(index)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def write(cls, data_dir, file_format="tfrecord", shards=1, **choices):
    """Has tfds write a dataset in a layout that `load` would not choose. Returns its folder."""
    with catalogue.patched(cls.name):
        builder = cls(data_dir=data_dir, file_format=file_format, **choices)
        config = tfds.download.DownloadConfig(num_shards=shards, try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    return pathlib.Path(builder.data_dir)


def start_python(code):
    """A process that runs `code` and can import this module."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=pathlib.Path(__file__).parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip()
