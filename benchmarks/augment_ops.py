"""Each op's rate in a loader, at 32x32 and at 224x224, as a Markdown table.

    python benchmarks/augment_ops.py [NAME ...]

An op is the only map of a repeated dataset of uint8 RGB noise, and the consumer waits for every
batch. Compiling is not timed. Rates are examples for each second of CPU time, over all threads, so
they are for one core. Where torchvision is installed, a second column gives its v2 transform in a
bare loop, with no loader and no batching.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdata as jd
from jaxdata import augment

BATCHES = {32: 128, 224: 32}
SECONDS = 0.4
# A loader makes its batches in bursts, and a rate must span several.
FEWEST_BATCHES = {32: 384, 224: 24}


def cases(side: int) -> dict[str, tuple[dict[str, Any], Callable[[Any], Any] | None]]:
    """For each op, its arguments, and how to make the same transform from torchvision's `v2`."""
    small, large = side * 7 // 8, side * 9 // 8
    size, box, factors = (
        {"size": (small, small)},
        (0.1, 0.1, 0.8, 0.9),
        {"lower": 0.5, "upper": 1.5},
    )
    offsets = {"offset_height": 2, "offset_width": 2}
    shrunk, grown = ({"target_height": n, "target_width": n} for n in (small, large))
    jitter = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}
    corners = [[0.1, 0.1], [0, 0.9], [0.9, 1], [1, 0]]
    field = np.random.default_rng(0).uniform(-1, 1, (side, side, 2)).astype(np.float32)

    def plain(name: str, *args: Any) -> Callable[[Any], Any]:
        return lambda v2: lambda x: getattr(v2.functional, name)(x, *args)

    def made(name: str, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        return lambda v2: getattr(v2, name)(*args, **kwargs)

    smooth = {"interpolation": 2}
    return {
        "flip_left_right": ({}, plain("horizontal_flip")),
        "flip_up_down": ({}, plain("vertical_flip")),
        "random_flip_left_right": ({}, made("RandomHorizontalFlip")),
        "random_flip_up_down": ({}, made("RandomVerticalFlip")),
        "rot90": ({}, None),
        "random_rot90": ({}, None),
        "transpose": ({}, None),
        "random_transpose": ({}, None),
        "random_crop": ({"size": (side, side), "padding": 4}, made("RandomCrop", side, 4)),
        "central_crop": ({"central_fraction": 0.875}, None),
        "crop_to_bounding_box": (offsets | shrunk, None),
        "pad": ({"padding": 4}, made("Pad", 4)),
        "pad_to_bounding_box": (offsets | grown, None),
        "resize_with_crop_or_pad": (grown, None),
        "resize": (size, made("Resize", small)),
        "resize_with_pad": ({"target_height": small, "target_width": side}, None),
        "resized_crop": (size | {"box": box}, None),
        "random_resized_crop": (size, made("RandomResizedCrop", small)),
        "affine": ({"degrees": 20, "scale": 1.1}, None),
        "random_affine": (
            {"max_degrees": 20, "max_offset": 0.1},
            made("RandomAffine", 20, (0.1, 0.1), **smooth),
        ),
        "rotate": ({"degrees": 20}, None),
        "random_rotate": ({"max_degrees": 20}, made("RandomRotation", 20, **smooth)),
        "translate": ({"offset": (0.1, 0.1)}, None),
        "random_translate": ({"max_offset": 0.1}, None),
        "shear": ({"degrees": (0, 10)}, None),
        "random_shear": ({"max_degrees": 10}, None),
        "perspective": ({"corners": corners}, None),
        "random_perspective": ({}, made("RandomPerspective", p=1)),
        "elastic": ({"displacement": field}, None),
        "random_elastic": ({}, made("ElasticTransform")),
        "adjust_brightness": ({"delta": 0.1}, None),
        "random_brightness": ({"max_delta": 0.1}, made("ColorJitter", brightness=0.1)),
        "adjust_contrast": ({"contrast_factor": 1.5}, plain("adjust_contrast", 1.5)),
        "random_contrast": (factors, made("ColorJitter", contrast=0.5)),
        "adjust_saturation": ({"saturation_factor": 1.5}, plain("adjust_saturation", 1.5)),
        "random_saturation": (factors, made("ColorJitter", saturation=0.5)),
        "adjust_hue": ({"delta": 0.1}, plain("adjust_hue", 0.1)),
        "random_hue": ({"max_delta": 0.1}, made("ColorJitter", hue=0.1)),
        "adjust_gamma": ({"gamma": 2.2}, plain("adjust_gamma", 2.2)),
        "random_gamma": (factors, None),
        "color_jitter": (jitter, None),
        "random_color_jitter": (jitter, made("ColorJitter", **jitter)),
        "rgb_to_grayscale": ({}, made("Grayscale")),
        "grayscale_to_rgb": ({}, None),
        "random_grayscale": ({}, made("RandomGrayscale")),
        "rgb_to_hsv": ({}, None),
        "hsv_to_rgb": ({}, None),
        "invert": ({}, plain("invert")),
        "random_invert": ({}, made("RandomInvert")),
        "posterize": ({"bits": 4}, plain("posterize", 4)),
        "random_posterize": ({"lower": 2, "upper": 6}, None),
        "solarize": ({"threshold": 0.5}, plain("solarize", 128)),
        "random_solarize": ({"lower": 0.5, "upper": 1}, None),
        "autocontrast": ({}, plain("autocontrast")),
        "random_autocontrast": ({}, made("RandomAutocontrast")),
        "equalize": ({}, plain("equalize")),
        "random_equalize": ({}, made("RandomEqualize")),
        "adjust_sharpness": ({"sharpness_factor": 2}, plain("adjust_sharpness", 2)),
        "random_sharpness": (factors, None),
        "gaussian_blur": ({"sigma": 1}, plain("gaussian_blur", [7, 7], [1.0, 1.0])),
        "random_gaussian_blur": ({}, made("GaussianBlur", 13)),
        "random_gaussian_noise": ({}, made("GaussianNoise")),
        "cutout": ({"box": box}, None),
        "random_cutout": ({"size": (side // 2, side // 2)}, None),
        "random_erasing": ({}, made("RandomErasing")),
        "to_float": ({}, None),
        "normalize": ({"mean": (0.5, 0.4, 0.3), "std": 0.25}, None),
        "per_image_standardization": ({}, None),
        "rand_augment": ({}, made("RandAugment")),
        "trivial_augment": ({}, made("TrivialAugmentWide")),
        "auto_augment": ({}, made("AutoAugment")),
        "aug_mix": ({}, made("AugMix")),
        "mixup": ({"num_classes": 10}, None),
        "cutmix": ({"num_classes": 10}, None),
        "cifar_train": ({}, None),
        "cifar_eval": ({}, None),
        "imagenet_train": (size, None),
        "imagenet_eval": ({"size": (side * 3 // 4,) * 2}, None),
        "simclr_views": (size, None),
    }


def rate(call: Callable[[], Any], examples: int, warm_up: int, least: int = 0) -> float:
    for _ in range(warm_up):
        call()
    start, done = time.process_time(), 0
    while (elapsed := time.process_time() - start) < SECONDS or done < least * examples:
        call()
        done += examples
    return done / elapsed


def jaxdata_rate(name: str, arguments: dict[str, Any], images: np.ndarray, batch: int) -> float:
    step = partial(getattr(augment, name), **arguments)
    images = images[..., :1] if name == "grayscale_to_rgb" else images
    ds = jd.Dataset.from_tensor_slices({"image": images, "label": np.arange(len(images)) % 10})
    if name in ("mixup", "cutmix"):
        ds = ds.repeat().batch(batch).random_map(step, seed=0)
    else:
        ds = ds.repeat().random_map(augment.chain(step), seed=0).batch(batch)
    with iter(ds) as batches:
        return rate(
            lambda: jax.block_until_ready(next(batches)), batch, 8, FEWEST_BATCHES[images.shape[1]]
        )


def torchvision_rate(make: Callable[[Any], Any] | None, images: np.ndarray) -> float | None:
    try:
        import torch
        from torchvision.transforms import v2
    except ImportError:
        return None
    if make is None:
        return None
    torch.set_num_threads(1)
    planes = itertools.cycle(torch.from_numpy(images).permute(0, 3, 1, 2).contiguous())
    transform = make(v2)
    return rate(lambda: transform(next(planes)), 1, warm_up=5)


def rounded(value: float | None) -> str:
    return "" if value is None else f"{float(f'{value:.2g}'):,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(cases(32)))
    names, rng = parser.parse_args().names, np.random.default_rng(0)
    images = {n: rng.integers(0, 256, (8 * rows, n, n, 3), np.uint8) for n, rows in BATCHES.items()}
    print("| Op | 32x32 | torchvision | 224x224 | torchvision |\n|---|--:|--:|--:|--:|")
    for name in names:
        rates = []
        for side, batch in BATCHES.items():
            arguments, peer = cases(side)[name]
            rates.append(jaxdata_rate(name, arguments, images[side], batch))
            rates.append(torchvision_rate(peer, images[side]))
        print(f"| `{name}` |", *[f"{rounded(value)} |" for value in rates], flush=True)


if __name__ == "__main__":
    main()
