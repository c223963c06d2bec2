"""Each side of each workload, as an endless run of counts of examples. It imports its own peer."""

import collections
import json
import pathlib
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

SIDE, BATCH, RECORDINGS, FRAMES, STRIDE = 640, 16, 32, 16, 2
_SECONDS, _WARMING_SECONDS = 2, 0.5

Counts = Iterator[int]


class Data(NamedTuple):
    annotations: str
    images: str
    videos: str

    def photos(self) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """Each file, its boxes as (left, top, right, bottom), and its labels."""
        content, found = json.loads(pathlib.Path(self.annotations).read_bytes()), []
        objects = collections.defaultdict(list)
        for each in content["annotations"]:
            objects[each["image_id"]].append([*each["bbox"], each["category_id"]])
        for image in content["images"]:
            rows = np.float32(objects[image["id"]]).reshape(-1, 5)
            rows[:, 2:4] += rows[:, :2]
            found.append((f"{self.images}/{image['file_name']}", rows[:, :4], rows[:, 4]))
        return found

    def sounds(self) -> np.ndarray:
        return np.random.default_rng(0).normal(0, 0.1, (4 * RECORDINGS, 160_000)).astype("f")

    def clips(self) -> list[str]:
        return sorted(map(str, pathlib.Path(self.videos).glob("*.mp4")))


def _ours(workload: str, data: Data) -> Counts:
    import jax

    import jaxdata as jd
    from jaxdata import audio, augment

    if workload == "mosaic":
        ds = jd.read_coco(data.annotations, data.images, masks=False).shuffle(seed=0).repeat()
        ds = ds.decode_images((SIDE, SIDE), fit="crop").pad_to(100)
        ds = ds.random_map(augment.random_flip_left_right, seed=1).batch(count := BATCH)
        ds = ds.random_map(augment.mosaic, seed=2)
    elif workload == "speech":
        ds = jd.Dataset.from_tensor_slices(data.sounds()).shuffle(seed=0).repeat()
        ds = ds.random_map(augment.chain(audio.log_mel, audio.spec_augment), seed=1)
        ds = ds.batch(count := RECORDINGS)
    else:
        clip = partial(jd.io.decode_random_clip, frames=FRAMES, stride=STRIDE)
        ds = jd.Dataset.from_tensor_slices(data.clips()).repeat()
        ds = ds.random_map(clip, seed=1, host=True).batch(count := 4)
    for batch in ds:
        jax.block_until_ready(batch)
        yield count


def _mosaics(
    data: Data, shared: bool, load: Callable[..., Any], join: Callable[..., Any]
) -> Counts:
    photos = data.photos()
    while True:
        rows = [load(*random.choice(photos)) for _ in range(BATCH * (1 if shared else 4))]
        np.stack(
            [join([rows[n * (1 if shared else 4) - i] for i in range(4)]) for n in range(BATCH)]
        )
        yield BATCH


def _albumentations(shared: bool, data: Data) -> Counts:
    import albumentations
    import cv2

    cv2.setNumThreads(0)
    boxes = albumentations.BboxParams("pascal_voc", ["labels"], clip=True)
    mosaic = albumentations.Mosaic(target_size=(SIDE, SIDE), cell_shape=(SIDE, SIDE), p=1)
    steps = albumentations.Compose([mosaic, albumentations.HorizontalFlip()], boxes)

    def load(path: str, corners: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        return {"image": image, "bboxes": corners, "labels": labels}

    return _mosaics(data, shared, load, lambda x: steps(**x[0], mosaic_metadata=x[1:])["image"])


def _torchvision(shared: bool, data: Data) -> Counts:
    """It has no mosaic, so that is written with slices."""
    import torch
    import torchvision
    from torchvision.transforms import v2

    steps = v2.Compose([v2.Resize(SIDE), v2.CenterCrop(SIDE), v2.RandomHorizontalFlip()])

    def load(path: str, corners: np.ndarray, labels: np.ndarray) -> Any:
        image = torchvision.io.decode_image(path, "RGB")
        kind = {"format": "XYXY", "canvas_size": image.shape[1:]}
        return *steps(image, torchvision.tv_tensors.BoundingBoxes(corners, **kind)), labels

    def join(rows: list[Any]) -> np.ndarray:
        point = [random.randrange(SIDE // 4, SIDE * 3 // 4) for _ in range(2)]
        out, boxes = torch.empty_like(rows[0][0]), []
        for (image, corners, _), sides in zip(rows, np.ndindex(2, 2), strict=True):
            pairs = list(zip(point, sides, strict=True))
            to = [slice(at, None) if after else slice(at) for at, after in pairs]
            part = [slice(SIDE - at) if after else slice(-at, None) for at, after in pairs]
            out[:, *to] = image[:, *part]
            shift = torch.tensor([at - SIDE * (1 - after) for at, after in pairs[::-1]] * 2)
            boxes.append((corners + shift).clamp(0, SIDE))
        torch.cat(boxes)
        return out.numpy()

    return _mosaics(data, shared, load, join)


def _torchaudio(data: Data) -> Counts:
    import torch
    from torchaudio import transforms

    mel = transforms.MelSpectrogram(
        16_000, 400, 400, 160, n_mels=80, norm="slaney", mel_scale="slaney"
    )
    masks, sounds = transforms.SpecAugment(2, 100, 2, 27, p=0.2), torch.from_numpy(data.sounds())

    def features(samples: Any) -> Any:
        logs = mel(samples).clamp_(min=1e-10).log10_()
        return masks(logs.clamp_(min=logs.max() - 8).add_(4).div_(4))

    while True:  # One at a time is quicker than a batch, which leaves the processor's cache.
        torch.stack([features(sounds[random.randrange(len(sounds))]) for _ in range(RECORDINGS)])
        yield RECORDINGS


def _librosa(data: Data) -> Counts:
    import librosa

    sounds, filters = data.sounds(), librosa.filters.mel(sr=16_000, n_fft=400, n_mels=80)

    def features(samples: np.ndarray) -> np.ndarray:
        power = np.abs(librosa.stft(samples, n_fft=400, hop_length=160, pad_mode="reflect")) ** 2
        logs = np.log10(np.maximum(filters @ power, 1e-10))
        logs = (np.maximum(logs, logs.max() - 8) + 4) / 4
        mean = logs.mean()
        for view, most in ((logs, 27), (logs.T, 100)) * 2:
            width = random.randint(0, most)
            view[random.randint(0, len(view) - width) :][:width] = mean
        return logs

    while True:
        np.stack([features(random.choice(sounds)) for _ in range(RECORDINGS)])
        yield RECORDINGS


def _torchcodec(mode: str, data: Data) -> Counts:
    from torchcodec.decoders import VideoDecoder

    clips = data.clips()
    while True:
        video = VideoDecoder(random.choice(clips), dimension_order="NHWC", seek_mode=mode)
        start = random.randrange(len(video) - (FRAMES - 1) * STRIDE)
        video.get_frames_in_range(start, start + (FRAMES - 1) * STRIDE + 1, STRIDE)
        yield 1


SIDES: dict[str, dict[str, Callable[[Data], Counts]]] = {
    "mosaic": {
        "jaxdata": partial(_ours, "mosaic"),
        "Albumentations": partial(_albumentations, False),
        "torchvision": partial(_torchvision, False),
        "Albumentations, within a batch": partial(_albumentations, True),
        "torchvision, within a batch": partial(_torchvision, True),
    },
    "speech": {"jaxdata": partial(_ours, "speech"), "torchaudio": _torchaudio, "librosa": _librosa},
    "clips": {
        "jaxdata": partial(_ours, "clips"),
        "torchcodec": partial(_torchcodec, "exact"),
        "torchcodec, approximate": partial(_torchcodec, "approximate"),
    },
}


def _rate(counts: Counts, seconds: float) -> float:
    start, total = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < seconds:
        total += next(counts)
    return total / spent


if __name__ == "__main__":
    run = SIDES[sys.argv[1]][sys.argv[2]](Data(*sys.argv[3:]))
    for _ in sys.stdin:
        _rate(run, _WARMING_SECONDS)  # That uses up what was made ahead during the pause.
        rate = _rate(run, _SECONDS)
        time.sleep(0.5)  # A loader's queue fills, and its threads go quiet.
        print(rate, flush=True)
