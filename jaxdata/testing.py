"""Helps to test programs that use jaxdata.

For 8 devices on any machine, put this in `conftest.py`, before anything uses a device:

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
"""

import contextlib
from collections.abc import Iterator, Mapping

from jaxdata._verbs import checks

__all__ = ["mock_data"]


@contextlib.contextmanager
def mock_data(num_examples: int | Mapping[str, int] = 512, *, seed: int = 0) -> Iterator[None]:
    """Has `jd.load` give made-up examples with the real shapes, dtypes and number of classes.

    Nothing is downloaded, read or written. It also serves as a decorator. A Dataset stays made up
    after the block, and the sample that ships with jaxdata stays real.

    >>> import jaxdata as jd
    >>> with mock_data(num_examples=10):
    ...     train = jd.load("mnist", "train[:80%]")
    >>> train
    <Dataset: 8 elements of {'image': uint8[28, 28, 1], 'label': int32[]}>

    Args:
        num_examples: The size of any split that is asked for; or the splits, with a size for each.
        seed: The examples depend on this, their split and their index.
    """
    from jaxdata._sources.tfds import mock  # It imports protobuf.

    sizes = num_examples
    if isinstance(sizes, Mapping):
        sizes = {name: checks.integer(n, "A split's size", 1) for name, n in sizes.items()}
    else:
        sizes = checks.integer(sizes, "num_examples", 1)
    mock.ACTIVE.append(options := (sizes, checks.integer(seed, "seed", 0)))
    try:
        yield
    finally:
        mock.ACTIVE.remove(options)
