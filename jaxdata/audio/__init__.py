"""Speech features and augmentation as pure JAX functions: `f(x, ...)` and `random_f(key, x, ...)`.

`x` is one recording's float samples, of shape (N,), or a dict that holds them under "audio". Its
"audio_length", from `jaxdata.io.decode_audio`, or its "audio_valid", from `pad_to`, says how many
are real. The rest is padding, which is ignored. Join operations with `jaxdata.augment.chain`.
"""

from jaxdata.audio._ops import gain as gain
from jaxdata.audio._ops import log_mel as log_mel
from jaxdata.audio._ops import random_gain as random_gain
from jaxdata.audio._ops import random_noise as random_noise
from jaxdata.audio._ops import random_speed as random_speed
from jaxdata.audio._ops import spec_augment as spec_augment
from jaxdata.audio._ops import speed as speed

__all__ = [
    "gain",
    "log_mel",
    "random_gain",
    "random_noise",
    "random_speed",
    "spec_augment",
    "speed",
]
