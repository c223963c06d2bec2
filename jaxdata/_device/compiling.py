"""Compiles each distinct program once, and tells the user about time that goes into compiling."""

import contextlib
import functools
import logging
import textwrap
import threading
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax

from jaxdata._threads.memo import Memo
from jaxdata._threads.stats import Stats

MANY_SHAPES = 8
_LOG = logging.getLogger("jaxdata")
_QUIET_SECONDS = 3.0
# A longer text holds large constants, which should not outlive their Dataset.
_LONGEST_SHARED_TEXT = 1 << 21


def shared(lowered: Any, placement: Hashable, options: Mapping[str, Any], stats: Stats) -> Any:
    """The executable, which may be that of an earlier program with the same code and constants.

    Each inner Dataset of a `flat_map` has functions of its own, though they mostly do the same.
    `lowered` must keep its unused arguments, and `placement` must say where all its arrays are.
    """

    def build() -> Any:
        compiled = lowered.compile(dict(options))
        stats.add("compiles", 1)
        return compiled

    text = lowered.as_text()
    if len(text) > _LONGEST_SHARED_TEXT or not _is_self_contained(lowered, text):
        return build()
    results, structure = jax.tree.flatten(lowered.out_info)
    types = (lowered.in_tree, structure, *(result.dtype for result in results))
    return recent((text, types, placement, *options.items())).get(None, build)


def _is_self_contained(lowered: Any, text: str) -> bool:
    """Whether the text says all. A callback is only a number in it, and JAX may pass constants
    as arguments of its own."""
    operations = lowered.compiler_ir().body.operations
    (main,) = (each for each in operations if str(each.attributes["sym_name"]) == '"main"')
    calls_python = "callback" in text or "host_transfer" in text
    return not calls_python and len(main.arguments) == lowered.in_tree.num_leaves


@functools.lru_cache(maxsize=128)
def recent(key: Hashable) -> Memo:
    """A place for what is compiled for `key`, for as long as it is among the latest."""
    return Memo()


def without_call_stacks(lowered: Any) -> Any:
    """Prepares a program for several processes, whose collectives hang if their programs differ.

    Call stacks count as a difference, and a map has another if one process traced it for `repr`.
    """
    from jax.extend.mlir.passmanager import PassManager

    module = lowered.compiler_ir()
    PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
    return lowered


@contextlib.contextmanager
def notice(what: str) -> Iterator[None]:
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


def warn_of_many_shapes(name: str, latest: str) -> None:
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
