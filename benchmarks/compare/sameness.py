"""Whether two loaders do the same work, judged from a sample of what each delivers."""

import itertools
from typing import Any

import numpy as np

from benchmarks.compare.job import Batch, Batches, Job, channels_last, to_numpy

Summary = dict[str, Any]

_SAMPLE = {"photos": 256, "documents": 256}
_USUAL_SAMPLE = 2048


def fields(batch: Batch) -> dict[str, str]:
    arrays = {name: to_numpy(array) for name, array in sorted(batch.items())}
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}


def summarize(job: Job, batches: Batches) -> Summary:
    count = -(-_SAMPLE.get(job.workload.data, _USUAL_SAMPLE) // job.batch)
    taken = [
        {k: to_numpy(v).copy() for k, v in b.items()} for b in itertools.islice(batches, count)
    ]
    whole = {name: np.concatenate([batch[name] for batch in taken]) for name in taken[0]}
    summary: Summary = {"fields": fields(taken[0])}
    if job.recipe == "pack":
        return summary | {"statistics": {"filled": float(np.mean(whole["tokens"] > 0))}}

    images = channels_last(whole["image"]).astype(np.float32, copy=False)
    labels = whole["label"].argmax(1) if whole["label"].ndim == 2 else whole["label"]
    summary["statistics"] = {
        "mean": float(images.mean()),
        "deviation": float(images.std()),
        # Aliasing raises it, and blurring lowers it.
        "roughness": float(np.abs(np.diff(images, axis=2)).mean()),
    }
    # The colours of four bands survive a flip, and much of a crop.
    bands = images.reshape(len(images), 4, -1, images.shape[-1]).mean(2).reshape(len(images), -1)
    summary["looks"] = {str(k): bands[labels == k].mean(0).tolist() for k in np.unique(labels)}
    if job.recipe == "mnist":
        source = set(zip(map(bytes, job.columns["image"]), job.columns["label"], strict=True))
        found = zip(map(bytes, np.rint(images * 255).astype(np.uint8)), labels, strict=True)
        summary["strangers"] = sum(example not in source for example in found)
    elif job.recipe in ("jpeg", "jpeg_cached"):
        pairs = zip(labels, images, strict=True)
        summary["pixels"] = {str(k): image[::7, ::7].tolist() for k, image in pairs if k < 24}
    return summary


def compare(sample: Summary, ours: Summary) -> Summary:
    """The figures worth keeping, with "differences" in words. Bounds allow for chance."""
    kept = {k: v for k, v in sample.items() if k not in ("looks", "pixels")}
    notes = []
    for name, form in sample["fields"].items():
        if ours["fields"].get(name, form) != form:
            notes.append(f"{name} is {form}, not {ours['fields'][name]}")
    if sample.get("sums") != ours.get("sums"):
        notes.append(f"pixels and labels sum to {sample['sums']}, not {ours['sums']}")
    if sample.get("strangers"):
        notes.append(f"{sample['strangers']} examples are not in the data, pixel for pixel")
    for name, value in sample.get("statistics", {}).items():
        expected = ours["statistics"][name]
        scale = ours["statistics"]["deviation"] if name == "mean" else expected
        if not abs(value - expected) <= (0.15 if name == "roughness" else 0.1) * scale:
            notes.append(f"{name} is {value:.3f}, not {expected:.3f}")
    if both := _common(sample, ours, "looks"):
        centred = [(looks - looks.mean(0)).ravel() for looks in both]
        kept["label_correlation"] = float(np.corrcoef(*centred)[0, 1])
        if not kept["label_correlation"] > 0.4:
            notes.append("the labels do not go with the same images")
    if both := _common(sample, ours, "pixels"):
        kept["pixel_difference"] = float(np.abs(both[0] - both[1]).mean() * 127.5)
        if not kept["pixel_difference"] <= 1:
            notes.append(f"pixels differ by {kept['pixel_difference']:.1f} of 255 on average")
    return kept | {"differences": notes}


def _common(sample: Summary, ours: Summary, key: str) -> list[np.ndarray]:
    labels = sorted(sample.get(key, {}).keys() & ours.get(key, {}).keys())
    if len(labels) < 2:
        return []
    return [np.array([side[key][label] for label in labels]) for side in (sample, ours)]
