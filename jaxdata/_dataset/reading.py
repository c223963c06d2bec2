"""The half of a Dataset that looks at a recipe and runs it."""

from typing import Any, Self

import jax
import numpy as np

from jaxdata._device import assemble
from jaxdata._device.placement import Target
from jaxdata._elements import trees
from jaxdata._elements.trees import Spec, Tree
from jaxdata._iterator import display, explain, fetch, hosts, specs
from jaxdata._iterator.iterator import Iterator
from jaxdata._threads import user_lock
from jaxdata._threads.settings import Settings
from jaxdata._threads.stats import Stats
from jaxdata._verbs import checks, route, stages, survey
from jaxdata._verbs.function import Function
from jaxdata._verbs.stages import Rows, Stage
from jaxdata.source import Skipped

INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2


class Readable:
    def __init__(self, stage: Stage) -> None:
        if not isinstance(stage, Stage):
            raise TypeError(
                "A Dataset comes from a source, such as jd.load(name) or "
                "jd.Dataset.from_tensor_slices(arrays)."
            )
        self._stage = stage

    def _with(self, stage: Stage) -> Self:
        return type(self)(stage)

    def _asked(self, verb: str, fn: Any, host: Any) -> Stage:
        """Pairs of each element and what `fn` says of it."""
        function = Function(checks.function(fn, verb), verb, traced=not host)
        return stages.Map(self._stage, function, checks.flag(host, "host"))

    @staticmethod
    def _stage_of(dataset: Any, verb: str) -> Stage:
        if not isinstance(dataset, Readable):
            raise TypeError(
                f"{verb} takes Datasets. Got {type(dataset).__name__}. "
                "Make one with Dataset.from_tensor_slices."
            )
        return dataset._stage

    def __iter__(self) -> Iterator:
        """Starts the next epoch. Leaves are `jax.Array`s, and NumPy object arrays for text."""
        return Iterator(self._stage, survey.next_epoch(self._stage), 0, numpy=False)

    def as_numpy_iterator(self) -> Iterator:
        """Starts the next epoch, in NumPy."""
        return Iterator(self._stage, survey.next_epoch(self._stage), 0, numpy=True)

    def iterator(self, epoch: int = 0, start: int = 0) -> Iterator:
        """Gives epoch `epoch` from element `start` on, and leaves the epoch counter alone."""
        epoch, start = checks.integer(epoch, "epoch", 0), checks.integer(start, "start", 0)
        length = self._stage.length
        if length is not None and start > length:
            raise ValueError(f"start is {start}, but an epoch has only {length} elements.")
        return Iterator(self._stage, epoch, start, numpy=False)

    def __len__(self) -> int:
        if self._stage.endless:
            raise TypeError("This dataset never ends, so it has no len(). See cardinality().")
        if self._stage.length is None:
            raise TypeError("A stream has no len(), since it is not known. cache() gives it one.")
        return self._stage.length

    def __bool__(self) -> bool:
        return True

    def cardinality(self) -> int:
        """The number of elements, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`."""
        if self._stage.length is None:
            return INFINITE_CARDINALITY if self._stage.endless else UNKNOWN_CARDINALITY
        return self._stage.length

    @property
    def element_spec(self) -> Tree:
        """An element with `.shape` and `.dtype` in place of each array. None is a size that varies.

        Host maps are run on the first and the last element to find theirs.
        """

        def public(spec: Spec) -> Any:
            fixed = trees.is_numeric(spec.dtype) and None not in spec.shape
            return jax.ShapeDtypeStruct(spec.shape, spec.dtype) if fixed else spec

        return jax.tree.map(public, self._spec())

    def _spec(self) -> Tree:
        element = specs.element(self._stage)
        if Target.of(self._stage, numpy=True).arrays_only:
            return trees.prune(element, lambda spec: trees.is_numeric(spec.dtype))
        return element

    @property
    def class_names(self) -> list[str] | None:
        """The name of each label, where the sources have them and agree."""
        names = survey.class_names(self._stage)
        return None if names is None else list(names)

    @property
    def skipped(self) -> list[Skipped]:
        """What `skip_bad=True` left out, each with `.where` and `.reason`."""
        return survey.skipped(self._stage)

    def explain(self) -> str:
        """Says what runs where, and why. It reads and compiles as the first `next()` would."""
        return explain.explain(self._stage)

    def __repr__(self) -> str:
        size = "endless" if self._stage.is_stream and self._stage.endless else "a stream"
        try:
            if not self._stage.is_stream:
                length = self._stage.length
                size = "endless" if length is None else f"{length:,} element{'s' * (length != 1)}"
            return f"<Dataset: {size} of {self._spec()}>"
        except Exception as error:
            return f"<Dataset: {size}, whose element_spec raises {type(error).__name__}>"

    def _repr_html_(self) -> str | None:
        """A table for notebooks. With None they show `repr`, which names the error."""
        size, _, fields = repr(self).removeprefix("<Dataset: ").partition(" of ")
        return display.as_html(self._stage, size, self._spec()) if fields else None

    def _element(self, position: int) -> Any:
        positions = checks.indices([position], self._stage.length)
        target = Target.of(self._stage, numpy=False)
        if target.across_hosts:  # One process may ask alone, so no program may span them.
            local = survey.rebuilt(
                self._stage, lambda s: {"sharding": None} if isinstance(s, stages.Place) else {}
            )
            return hosts.spread(self._with(local)._element(position), target)
        if self._stage.is_stream:
            one = stages.Slice(self._stage, "take", position, position + 1)
            with Iterator(one, 0, 0, numpy=False) as iterator:
                for element in iterator:
                    return element
            raise IndexError(f"The stream ends before element {position}.")
        found = route.route(self._stage, Rows.at(positions))
        # The caller may be tracing, as when it makes a model's shapes from the first element.
        with Settings.current().applied(), jax.core.eval_context(), user_lock.released():
            inputs = [future.result() for future in fetch.inline().inputs(found, 0)]
            chunk = assemble.to_chunk(found.expr, 1, target, Stats(), *inputs)
            return (chunk.run() if isinstance(chunk, assemble.Launch) else chunk)[0][0]

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        # NumPy would otherwise fetch the elements one by one, even endlessly.
        raise TypeError(
            "A Dataset is not an array. For all of it at once, use "
            "next(ds.batch(len(ds)).as_numpy_iterator())."
        )
