"""Tells damage, which a user may ask to leave out, from faults that are not the data's.

Leaving out what the network or a permission withheld would lose sound data, and other data in each
run.
"""

import contextlib
import errno
import re
import traceback
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any

_NOT_DAMAGE = "This is no damage in the data, so ignore_errors and skip_bad do not leave it out."

ABSENT = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
# These come of a wrong name, or of a seek to where a damaged file points.
_ERRNOS_OF_DATA = {errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP, errno.EOVERFLOW}
_CLIENTS = re.compile(
    r"(aiohttp|http|httpx|httpcore|requests|urllib\.error|urllib3|socket|ssl|ftplib|paramiko|grpc"
    r"|(aio)?botocore|boto3|google\.(api_core|auth|cloud)|azure|huggingface_hub)\b"
)
_STORES = re.compile(r"(s3fs|gcsfs|adlfs)\b")
# Clients in C++, such as Arrow's, raise a bare OSError with only the store's words.
_WORDS_OF_STORES = re.compile(
    r"AWS Error|google::cloud|\b(forbidden|unauthori[sz]ed|(access|permission) denied|credentials"
    r"|expired|timed out|connection (reset|refused|closed)|service unavailable)\b",
    re.IGNORECASE,
)


class Refused(ValueError):
    """A fault that is no damage, such as a limit passed, so `skip_bad` does not hide it."""


class Changed(Refused):
    """A file is no longer the one that its Dataset was made from."""


class Unreachable(OSError):
    """A store did not deliver, however often it was asked."""


def changed(name: str, then: int | None, now: int | None) -> Changed:
    sizes = f": it had {then} bytes then, and now has {now}" * (now != then)
    return Changed(f"{name} has changed since it was opened{sizes}. Make the Dataset again.")


@contextlib.contextmanager
def salvaging(allowed: bool = True) -> Iterator[list[ValueError]]:
    """If that is allowed, damage only ends the block, and is put into the list."""
    met: list[ValueError] = []
    try:
        yield met
    except ValueError as error:
        if not allowed or isinstance(error, Refused):
            raise
        met.append(error)


def losing_rest(error: Exception) -> Exception:
    """Marks damage that takes an unknown number of elements with it, such as the rest of a file."""
    error._loses_rest = True  # type: ignore[attr-defined]
    return error


def loses_rest(error: Exception) -> bool:
    return hasattr(error, "_loses_rest")


def is_damage(error: BaseException) -> bool:
    """Whether the element itself is at fault. One whose file does not exist is."""
    if isinstance(error, ImportError):  # As a cause, it may only show that a fallback was taken.
        return False
    return not any(map(_is_outside, _with_causes(error)))


def noted(error: Exception) -> Exception:
    """Says so if it is no damage. The note outlasts pickling, which loses an error's causes."""
    return error if is_damage(error) else no_damage(error)


def no_damage(error: Exception) -> Exception:
    """Marks an error so that nothing leaves it out."""
    if _NOT_DAMAGE not in getattr(error, "__notes__", ()):
        error.add_note(_NOT_DAMAGE)
    return error


def is_denial(error: BaseException) -> bool:
    """Whether a permission or a valid credential is lacking."""
    return any(
        isinstance(link, PermissionError)
        or status(link) in (401, 403)
        or str(link).startswith("Forbidden")  # gcsfs says no more.
        or type(link).__name__ == "NoCredentialsError"
        for link in _with_causes(error)
    )


def _with_causes(error: BaseException | None, depth: int = 32) -> Iterator[BaseException]:
    """fsspec, for one, reports a status of 500 as a FileNotFoundError with that cause."""
    if error is not None and depth:
        yield error
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _with_causes(member, depth - 1)
        cause = error.__cause__ if error.__suppress_context__ else _handled_within(error)
        yield from _with_causes(cause, depth - 1)


def _handled_within(error: BaseException) -> BaseException | None:
    """Its context, unless a caller further out was handling that, as in a fallback to a copy."""
    trace = getattr(error.__context__, "__traceback__", None)
    within = trace and any(f is trace.tb_frame for f, _ in traceback.walk_tb(error.__traceback__))
    return error.__context__ if within else None


def _is_outside(error: BaseException) -> bool:
    certain = Changed | Unreachable | MemoryError | PermissionError | ConnectionError | TimeoutError
    is_noted = _NOT_DAMAGE in getattr(error, "__notes__", ())
    if is_noted or isinstance(error, certain | CancelledError):
        return True
    if isinstance(error, ABSENT) or status(error) in (404, 410):
        return False
    stack = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__)]
    if any(map(_STORES.match, stack)):
        return True
    if any(_CLIENTS.match(kind.__module__) for kind in type(error).__mro__):
        # A client's ValueError is about a malformed URL or body, unless the system raised it.
        return not isinstance(error, ValueError) or getattr(error, "errno", None) is not None
    if not isinstance(error, OSError):
        return False
    if any(module.startswith("fsspec.") for module in stack):
        return True
    if error.errno is not None:
        return error.errno not in _ERRNOS_OF_DATA
    return type(error) is OSError and _WORDS_OF_STORES.search(str(error)) is not None


def status(error: BaseException) -> int | None:
    """The HTTP status, wherever the error's library keeps it."""
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    found = (
        getattr(holder, name, None)
        for holder in (error, response)
        for name in ("status", "status_code", "code")
    )
    return next((code for code in found if isinstance(code, int)), None)
