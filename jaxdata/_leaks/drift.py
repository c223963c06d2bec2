"""Refuses to divide a dataset by position where a position does not always hold one example.

`shard`, `skip`, `select` and `split` make parts that are used apart: each at its own epoch, and
often in a process of its own. So the order above them may depend on neither the epoch nor a seed
that was drawn. A stage that makes it do so *drifts*.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jaxdata._iterator import specs
from jaxdata._leaks.upstream import inputs, is_generated, upstream
from jaxdata._verbs import recipes
from jaxdata._verbs.concatenate import Union
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.map import DeviceMap, Map
from jaxdata._verbs.read import Read
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.shuffle import BufferedShuffle, Shuffle
from jaxdata._verbs.stage import Stage


@dataclasses.dataclass(frozen=True)
class Cut:
    """A call of a verb that divides by position."""

    verb: str
    arguments: str

    def checked(self, stage: Stage) -> Stage:
        """The stage to divide. Inner datasets after the first are checked as they are made."""
        nested = set()
        for step, drifts in steps(stage, resumes=self.verb == "skip"):
            if drifts:
                raise ValueError(self._refusal(step))
            if isinstance(step, Interleave):
                nested.add(step)

        def guarded(step: Any) -> dict[str, Any]:
            if step not in nested:
                return {}
            return {"recipe_of": functools.partial(self._inner, step.recipe_of)}

        return recipes.rebuilt(stage, guarded) if nested else stage

    def _inner(self, recipe_of: Callable[[Any], Stage], result: Any) -> Stage:
        return self.checked(recipe_of(result))

    def _refusal(self, step: Any) -> str:
        call = f"{self.verb}({self.arguments})"
        name, again = _written(step)
        when = "epoch" if step.random.given else "run, as it has no seed"
        fix = f"ds.{call}.{again}"
        if self.verb == "skip":
            fix = (
                f"train, held_out = ds.split(0.8, 0.2, seed=0), and then train.{again}. "
                f"To resume, use iterator(epoch, start={self.arguments}) or set_state"
            )
        elif self.verb == "split":
            fix = f"parts = ds.{call}, and then parts[0].{again}"
        if name == "list_files":
            name = "the shuffle of list_files"
            fix = f"list_files(pattern, shuffle=False).{call}.{again}"
        elif isinstance(step, Union):
            fix = f"sample_from_datasets([part.{call} for part in parts])"
            if self.verb in ("skip", "split"):
                fix = "train, held_out = part.split(0.8, 0.2, seed=0) for each part, and then mix"
        return (
            f"{call} follows {name}, whose order changes in every {when}. So the parts would "
            f"overlap, and share examples. Divide first: {fix}. To keep the chain as it is, pass "
            "allow_overlap=True."
        )


def _written(step: Any) -> tuple[str, str]:
    """What to call a stage that drifts, and its call in the corrected line."""
    seed = f"seed={step.random.seed}" if step.random.given else ""
    if step.transforms:
        verb = step.describe().partition("(")[0]
        return f"a choice of elements after {step.describe()}", f"{verb}(...)"
    if isinstance(step, Union):
        return "sample_from_datasets", ""
    if isinstance(step, BufferedShuffle):
        return "a shuffle", f"shuffle({step.size}{seed and ', '}{seed})"
    if not isinstance(step, Shuffle):
        verb = step.describe().partition("(")[0]
        return verb, f"{verb}(...)"
    listed = step.parent.describe() == "list_files"
    return "list_files" if listed else "a shuffle", f"shuffle({seed})"


def steps(
    stage: Stage, resumes: bool = False, cached: bool = False, chosen: bool = False
) -> Iterator[tuple[Stage, bool]]:
    """Each stage that decides the order, last first, and whether it drifts.

    Args:
        resumes: Leaves out what is repeated. Skipping into that holds nothing out.
        cached: A cache lies below, so that only epoch 0 counts.
        chosen: A stage below keeps or groups elements by values that may come from here.
    """
    if resumes and _is_repeated(stage):
        return
    random = None if isinstance(stage, Interleave) else stage.randomness
    drifts = False
    if random and (chosen or not stage.transforms):
        drifts = not random.given or (not cached and stage.redraws)
    yield stage, drifts and not (isinstance(stage, Shuffle) and stage.length in (0, 1))
    cached |= isinstance(stage, Read)
    if isinstance(stage, Map) and stage.function.beside:
        chosen = chosen or _may_be_drawn(stage, {-1})  # The function's answer is last.
    for above in inputs(stage):
        yield from steps(above, resumes, cached, chosen)


def _may_be_drawn(stage: Stage, leaves: set[int]) -> bool:
    """False if these leaves of an element are certain not to depend on a `random_map`'s key."""
    if not any(step.transforms and step.randomness for step in upstream(stage)):
        return False
    if isinstance(stage, DeviceMap) and not is_generated(stage):
        with contextlib.suppress(Exception):  # Iteration reports it, when it gets there.
            traced = specs.trace(stage, specs.of(stage.parent))
            results = [traced.results[leaf] for leaf in leaves]
            needed = {result for result in results if isinstance(result, int)}
            if not all(isinstance(result, int) for result in results):
                needed.update(traced.reads)
                if stage.random and traced.takes[-1] in needed:
                    return True
            return _may_be_drawn(stage.parent, needed)
    return not stage.selects or _may_be_drawn(stage.parents[0], leaves)


def _is_repeated(stage: Stage) -> bool:
    if isinstance(stage, Repeat) and stage.count != 1:
        return True
    enough = any if isinstance(stage, Union) else all
    return bool(stage.parents) and enough(map(_is_repeated, stage.parents))
