"""Records what each op of timm's `rand-m9-mstd0.5-inc1` makes of `picture()`. It needs timm."""

import pathlib
from unittest import mock

import numpy as np
from PIL import Image

FILE = pathlib.Path(__file__).with_name("timm.npz")
LEVELS = (3.3, -9.0, 10.0)
"""Magnitudes. A negative one is drawn with the negative sign."""


def picture():
    coarse = np.random.RandomState(0).randint(20, 230, (5, 6, 3)).astype(np.uint8)
    return np.array(Image.fromarray(coarse).resize((26, 22), Image.Resampling.BILINEAR))


if __name__ == "__main__":
    from timm.data.auto_augment import rand_augment_transform

    found = {}
    for method in ("bilinear", "bicubic"):
        options = {"interpolation": Image.Resampling[method.upper()]}
        for op in rand_augment_transform("rand-m9-mstd0.5-inc1", options).ops:
            assert (op.prob, op.magnitude, op.magnitude_std) == (0.5, 9, 0.5)
            op.prob, op.magnitude_std, results = 1, 0, []
            for level in LEVELS:
                op.magnitude = abs(level)
                with mock.patch("random.random", return_value=float(level < 0)):
                    results.append(np.array(op(Image.fromarray(picture()))))
            found[f"{op.name} {method}"] = np.stack(results)
    np.savez_compressed(FILE, **found)
