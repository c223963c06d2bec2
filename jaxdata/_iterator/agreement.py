"""What the processes under one sharding must agree on.

Every exchange is a collective, so only the consumer's thread may start one, and whether it does
must never depend on something that one process alone knows.
"""

import uuid
from collections.abc import Sequence
from typing import Any

from jaxdata._adapters.base import BuiltinSource
from jaxdata._device import residency
from jaxdata._device.hosts import Exchange, Mailbox
from jaxdata._device.residency import Residency
from jaxdata._device.sharding import Target, replicated
from jaxdata._iterator import record_digests, state
from jaxdata._verbs import recipes
from jaxdata._verbs.stage import Stage

_ONE_RECIPE = (
    "When a sharding spans processes, all must run the same recipe on the same data with the same "
    "seeds: each reads its own rows, with no shard() and no seed made from process_index()."
)
_IN_STEP = "Every process must call iter() as often as the others, and restore the same state."
_ONE_SHAPE = "Give every example one shape before batch, with a resize or pad_to."


class Hosts:
    """The processes that share one iterator.

    Attributes:
        resident: For each source, whether all keep it on their devices. None until they have
            agreed on where the pass starts.
    """

    def __init__(self, sharding: Any) -> None:
        self._exchange = Exchange(sharding)
        self.processes = self._exchange.processes
        self._everywhere = replicated(sharding.mesh)
        self._row_specs: dict[tuple[int, ...], str] = {}
        self.resident: list[bool] | None = None
        self._sure_until = -1
        self._restores = 0
        self._mailbox: Mailbox

    def start_again(self) -> None:
        self.resident, self._sure_until = None, -1
        self._restores += 1

    def share_marks(self, position: int, marks: Any) -> list[Any]:
        """Those of each process's lanes. Any thread may ask."""
        try:
            return self._mailbox.gather(f"{self._restores}.{position}", marks)
        except TimeoutError as error:
            raise TimeoutError(
                f"get_state() needs the marks of every host's lanes, and {error} at position "
                f"{position}. With lanes, every process must call get_state() after the same "
                "batch, even if only one saves the result."
            ) from None

    def agree_to_go_on(self, position: int, last_known: int) -> bool:
        """Whether any host has a row for a batch, given the last one known to have one of ours."""
        if position > self._sure_until:
            self._sure_until = max(self.exchange(f"batch {position}", last_known))
        return position <= self._sure_until

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """The JSON-able `value` of each process. `topic` says what this one is doing."""
        topics, values = zip(*self._exchange.gather([topic, value]), strict=True)
        self._compare([[f"come to {each}"] for each in topics], _IN_STEP)
        return list(values)

    def _compare(self, lines: Sequence[Sequence[str]], advice: str) -> None:
        for process, own in zip(self.processes, lines, strict=True):
            if difference := state.differences(lines[0], own):
                raise ValueError(
                    f"The hosts differ: process {self.processes[0]} has {difference[0]} where "
                    f"process {process} has {difference[1]}. {advice}"
                )

    def agree_on_recipe(self, stage: Stage, target: Target) -> None:
        """Takes absent seeds from the first process, and compares recipes."""
        random = recipes.randomness(stage)
        # Seeds come first, since the length of a cache can depend on them.
        own = [[*map(str, random)], [each.seed for each in random], uuid.uuid4().hex]
        words, seeds, names = zip(*self.exchange("iter()", own), strict=True)
        self._mailbox = Mailbox(names[0], self.processes)
        self._compare(words, _ONE_RECIPE)
        for each, seed in zip(random, seeds[0], strict=True):
            each.seed = seed
        lines = [*recipes.signature(stage), *map(_layout, target.shardings)]
        self._compare(self.exchange("iter()", lines), _ONE_RECIPE)

    def agree_on_start(self, stage: Stage, progress: state.Progress) -> None:
        seeds = [f"seed={random.seed}" for random in recipes.randomness(stage)]
        sources = recipes.sources(stage)
        # These tell apart data of one length, as when each process was given its own part.
        digests = record_digests.of_repeatable(stage)
        own = [
            [f"epoch {progress.epoch}", f"position {progress.position}", *seeds],
            # This decides how many elements one program makes.
            [f"a source {'in memory' if each.instant else 'read in batches'}" for each in sources],
            [each for _, each in digests],
        ]
        places, kinds, records = zip(*self.exchange("the first next()", own), strict=True)
        self._compare(places, _IN_STEP)
        self._compare(kinds, _ONE_RECIPE)
        for (name, _), found in zip(digests, zip(*records, strict=True), strict=True):
            ours = f"one content in {name.partition('(')[0]}"
            lines = [["another" if record_digests.changed(found[0], d) else ours] for d in found]
            self._compare(lines, _ONE_RECIPE)

    def agree_on_residency(
        self, decided: dict[BuiltinSource, Residency], required: bool
    ) -> dict[BuiltinSource, Residency]:
        """Machines differ in memory, but must run one program. Data is resident on all or none."""
        if self.resident is None:
            own = [
                where.resident and residency.upload(source, self._everywhere, required)
                for source, where in decided.items()
            ]
            self.resident = [*map(all, zip(*self.exchange("loading the data", own), strict=True))]
        agreed = zip(decided, self.resident, strict=True)
        return {source: Residency("", held=yes, resident=yes) for source, yes in agreed}

    def agree_on_rows(self, specs: str, groups: tuple[int, ...]) -> None:
        """Each process sees only its own rows, so shapes are compared once for each group."""
        if groups not in self._row_specs:
            self._compare(self.exchange("the first batch", [specs]), _ONE_SHAPE)
        if (first := self._row_specs.setdefault(groups, specs)) != specs:
            raise ValueError(f"Examples were {first}, and are now {specs}. {_ONE_SHAPE}")


def _layout(sharding: Any) -> str:
    if sharding is None:
        return "no sharding"
    return f"the sharding {sharding.spec} of the devices {sharding.mesh.device_ids.tolist()}"
