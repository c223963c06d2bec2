"""Finds the line of a config that an error of a source, a verb or an op is about."""

import contextlib
from collections.abc import Iterator

from jaxdata._config import nodes
from jaxdata._config.nodes import Call, ConfigError, Node


@contextlib.contextmanager
def blamed(node: Node) -> Iterator[None]:
    """Puts a place on an error: that of the op and the argument that it names, if any."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        message = str(error)
        if not isinstance(error, ValueError | TypeError | OSError):
            message = f"{type(error).__name__}: {message}"
        raise _culprit(node, message).error(message) from error


def _culprit(node: Node, message: str) -> Node:
    pending, named = [node], []
    while pending:
        each = pending.pop()
        pending += nodes.children(each)
        if isinstance(each.value, Call) and message.startswith(f"{each.value.name}: "):
            named.append(each)
    if len(named) == 1:
        node, message = named[0], message.partition(": ")[2]
    arguments = node.value.arguments if isinstance(node.value, Call) else {}
    return arguments.get(message.partition(" ")[0], node)
