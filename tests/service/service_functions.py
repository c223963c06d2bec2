"""A module of the user's own, which workers cannot import."""

import collections
import time

import numpy as np

Pair = collections.namedtuple("Pair", "first second")


class OddError(Exception):
    def __init__(self, row, *, why):
        super().__init__(f"row {row}: {why}")
        self.row = row


def draw(rng, index):
    time.sleep(0.005)
    return rng.integers(0, 256, (64, 64, 3), np.uint8) // np.uint8(1 + index % 3)


def note(path, index):
    with open(path, "a") as calls:
        calls.write(".")
    return index


def span(_):
    start = time.monotonic()
    time.sleep(0.3)
    return start, time.monotonic()
