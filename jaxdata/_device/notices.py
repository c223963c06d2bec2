"""Tells the user about time that goes into compiling, through the logger `jaxdata`."""

import contextlib
import logging
import textwrap
import threading
from collections.abc import Iterator

_LOG = logging.getLogger("jaxdata")
_QUIET_SECONDS = 3.0
MANY_SHAPES = 8


@contextlib.contextmanager
def compiling(what: str) -> Iterator[None]:
    """Names `what` if the body takes more than a few seconds, while it is still at work."""
    message = (
        "jaxdata is compiling %s. This happens once for each shape. To keep the result for later "
        "runs, set jax_compilation_cache_dir in jax.config."
    )
    timer = threading.Timer(_QUIET_SECONDS, _LOG.warning, (message, _short(what)))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def shapes_keep_changing(name: str, latest: str) -> None:
    _LOG.warning(
        "jaxdata has compiled %s for %d shapes, most lately for %s, and will compile it for each "
        "new one. Give the elements one shape before it, with a resize on the host, pad_to, pack, "
        "padded_shapes or pad_to_bucket_boundary=True. A map can also run with host=True.",
        _short(name),
        MANY_SHAPES,
        latest,
    )


def _short(name: str) -> str:
    """The name of a chain, or of views, lists every step."""
    return textwrap.shorten(name, 120, placeholder=" ...")
