"""Notices a stage that reads an endless repeat and will never give anything."""

import math
import warnings

from jaxdata._verbs import stages

_SUSPICIOUS_ROWS = 1_000_000


class Watch:
    """Raises where that is certain, and warns where it is only likely."""

    def __init__(self, stage: stages.Unary, name: str, resumed: bool) -> None:
        self._name, self._rows = name, 0
        self._limit = _futile_after(stage.parent)
        self._watching = stage.parent.endless and not resumed

    def gave(self) -> None:
        self._watching = False

    def read(self, rows: int) -> None:
        if not self._watching:
            return
        self._rows += rows
        if self._rows > self._limit:
            raise ValueError(f"{self._name} keeps nothing of an endless repeat.")
        if self._rows >= _SUSPICIOUS_ROWS > self._rows - rows:
            message = (
                f"{self._name} has kept nothing of {self._rows:,} elements of an endless stream."
            )
            warnings.warn(message, stacklevel=1)


def _futile_after(stage: stages.Stage) -> float:
    """After how many rows an endless stage has shown every element that it will ever give."""
    alike = stages.Read | stages.Shuffle | stages.Repeat | stages.Field | stages.Prefetch
    if stage.is_stream or stage.length is not None or stage.rounds is None:
        return math.inf
    if all(
        isinstance(s, alike) or (isinstance(s, stages.Map) and not s.random) for s in stage.walk()
    ):
        return 2 * stage.rounds.period
    return math.inf
