"""A module of the user's own, which workers cannot import."""

import os
import time

import numpy as np


def draw(rng, index):
    time.sleep(0.005)
    return rng.integers(0, 256, (64, 64, 3), np.uint8) // np.uint8(1 + index % 3)


def note(folder, index):
    with open(os.path.join(folder, "calls"), "a") as calls:
        calls.write(".")
    return index
