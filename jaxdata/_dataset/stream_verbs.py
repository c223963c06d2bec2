"""The verbs that make a stream."""

import functools
from collections.abc import Callable
from typing import Any, Self

from jaxdata._dataset import inputs
from jaxdata._dataset.reading import Readable
from jaxdata._verbs import checks, stages, streams
from jaxdata._verbs.function import Function

# tf.data uses the number of cores, which would make the order depend on the machine.
_DEFAULT_CYCLE = 16
_LONGEST_CYCLE = 4096


class StreamVerbs(Readable):
    def filter(self, fn: Callable[..., Any], *, host: bool = False) -> Self:
        """Keeps the elements for which `fn` gives True. `fn` is run as `map` would run it."""
        return self._with(streams.Filter(self._asked("filter", fn, host), stops=False))

    def take_while(self, fn: Callable[..., Any], *, host: bool = False) -> Self:
        """Ends before the first element for which `fn` gives False."""
        return self._with(streams.Filter(self._asked("take_while", fn, host), stops=True))

    def ignore_errors(self) -> Self:
        """Leaves out the elements for which a read or a map above raises.

        It warns, and counts them in the iterator's `stats()["ignored_errors"]`. Call it before
        `batch`, or a bad example takes its batch with it.
        """
        return self._with(streams.IgnoreErrors(self._stage))

    def unbatch(self) -> Self:
        """Splits each element along its first axis."""
        return self._with(streams.Unbatch(self._stage))

    def flat_map(self, fn: Callable[..., Any]) -> Self:
        """Joins the Datasets that `fn` makes of the elements. `fn` is Python, and gets NumPy."""
        return self._nested("flat_map", fn, 1, None)

    def interleave(
        self,
        fn: Callable[..., Any],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> Self:
        """Like `flat_map`, but takes `block_length` elements in turn from `cycle_length` Datasets.

        By default that is 1 from each of 16. All the open ones are read ahead.
        """
        checks.threads(num_parallel_calls)
        cycle = checks.count(cycle_length, "cycle_length")
        if cycle is not None and not 1 <= cycle <= _LONGEST_CYCLE:
            raise ValueError(f"cycle_length must be from 1 to {_LONGEST_CYCLE}. Got {cycle}.")
        block = 1 if block_length is None else checks.integer(block_length, "block_length", 1)
        return self._nested("interleave", fn, cycle or _DEFAULT_CYCLE, block)

    def _nested(self, verb: str, fn: Any, cycle: int, block: int | None) -> Self:
        function = Function(checks.function(fn, verb))
        recipe_of = functools.partial(_returned, function.name)
        if inputs.is_generated(self._stage):
            recipe_of = functools.partial(inputs.noted, function, recipe_of)
        random = checks.randomness(None)
        return self._with(
            streams.Interleave(self._stage, function, recipe_of, cycle, block, random)
        )


def _returned(name: str, result: Any) -> stages.Stage:
    if not isinstance(result, Readable):
        raise TypeError(
            f"{name} must return a Dataset, such as Dataset.from_tensor_slices(items). "
            f"Got {type(result).__name__}."
        )
    return result._stage
