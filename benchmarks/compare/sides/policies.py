"""The recipes with RandAugment, as functions of a key and an example."""

from functools import partial

from benchmarks.compare.workloads import PHOTO
from jaxdata import augment

_RAND_AUGMENT = partial(augment.rand_augment, num_ops=2, magnitude=9)
BY_RECIPE = {
    "randaugment": augment.chain(
        partial(augment.random_crop, size=(32, 32), padding=4),
        augment.random_flip_left_right,
        _RAND_AUGMENT,
        augment.to_float,
    ),
    "imagenet_policy": partial(augment.imagenet_train, size=(PHOTO, PHOTO), policy=_RAND_AUGMENT),
}
