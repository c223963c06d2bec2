"""The interface of a source: a length, and a read of many records at once."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np


class Source(abc.ABC):
    """Records of your own, read a batch at a time. Pass one to `Dataset.from_source`.

    Write `__len__` and `read`. All else is optional.

    >>> import jaxdata as jd
    >>> class Squares(jd.Source):
    ...     def __len__(self):
    ...         return 100
    ...
    ...     def read(self, indices):
    ...         return {"n": indices, "square": indices**2}
    >>> ds = jd.Dataset.from_source(Squares())
    >>> ds.skip(2).batch(3)[0]["square"].tolist()
    [4, 9, 16]

    A record should be the same at every read, or batches cannot be reproduced. For `on_workers`,
    the object must be picklable.
    """

    name: str = ""
    """How `explain()` and errors refer to it. The default is the name of its class."""

    class_names: Sequence[str] | None = None
    """What `ds.class_names` gives."""

    max_readers: int | None = 1
    """How many reads may run at once. Raise it only if all the methods are thread-safe.

    With None, the number of threads follows how long the reads wait.
    """

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of records. It must not change."""

    @abc.abstractmethod
    def read(self, indices: np.ndarray) -> Any:
        """Returns records as *columns*, in which each field has a row for each index.

        A column is an array, or a list with an item for each record: a number, text, or an array
        whose shape may vary. Columns may be nested in dicts and tuples. The result is copied, so
        its buffers may be used again.

        Args:
            indices: int64, with one axis, in range, and not empty. A source of your own gets
                them in rising order, and each once.
        """

    def spec(self) -> Any:
        """One element, with a `jd.Spec` for each field. Reads are checked against it.

        A size that varies is None, and text has the dtype `str` or `bytes`. Python's numbers take
        the stated dtype, and an array must have it. With no spec, the first record is read to
        learn one.
        """
        return None

    def locate(self, index: int) -> str:
        """Where a record is, for `jaxdata check` and `preview`: a path and a line, say."""
        return f"record {index} of {self.name}"

    def fingerprint(self) -> Any:
        """A value that changes when the records do, so that a stale `cache` is noticed.

        It may contain numbers, text, arrays, tuples, lists and dicts, and must be the same in every
        process. For files, give their sizes and modification times. With None, the object's
        attributes and its first and last records are used.
        """
        return None

    def only(self, field: str) -> "Source":
        """Returns a source that may leave out every other field, to speed up `ds[field]`.

        Its records are dicts that have the key `field`. Return `self` for a name that you do not
        know, or where it would save nothing.
        """
        return self
