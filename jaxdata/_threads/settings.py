"""JAX's thread-local settings that decide what is delivered."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

# Those that change a result. The checks, such as `numpy_rank_promotion`, only raise errors.
_ARITHMETIC: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.softmax_custom_jvp,
)


class Settings(NamedTuple):
    """Taken on the consumer's thread, and applied on every thread that works for it."""

    arithmetic: tuple[Any, ...]
    device: Any = None

    @classmethod
    def current(cls) -> "Settings":
        return cls(tuple(option.value for option in _ARITHMETIC), jax.default_device.value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """A transfer guard is for the user's accidents, and a loader's transfers are meant."""
        with contextlib.ExitStack() as stack:
            for option, value in zip(_ARITHMETIC, self.arithmetic, strict=True):
                stack.enter_context(option(value))
            with jax.default_device(self.device), jax.transfer_guard("allow"):
                yield
