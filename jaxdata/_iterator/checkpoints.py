"""Orbax's protocol `StatefulCheckpointable`. Method names meet it, so Orbax is never imported."""

import abc
import json
from collections.abc import Awaitable, Mapping
from typing import Any

import jax


class Checkpointable(abc.ABC):
    @abc.abstractmethod
    def get_state(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def set_state(self, saved: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def _spans_all_processes(self) -> bool: ...

    async def save(self, directory: Any) -> Awaitable[None]:
        """Orbax's `save_checkpointables` calls this. The state is taken now, and written later."""
        text, name = json.dumps(self.get_state()), _own_file()
        writes = jax.process_index() == 0 or not self._spans_all_processes()

        async def write() -> None:
            folder = await directory.await_creation()
            if writes:
                (folder / name).write_text(text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Orbax's `load_checkpointables` calls this. It restores the iterator in place."""
        # Orbax would report an error from the background as a fault of its handlers.
        self.set_state(_saved(directory, _own_file()))
        return _nothing()


async def _nothing() -> None:
    pass


def _own_file() -> str:
    return f"process_{jax.process_index()}_of_{jax.process_count()}.json"


def _saved(directory: Any, name: str) -> Any:
    """This process's state, or else the one that all had."""
    own = directory / name
    paths = [own] if own.exists() else sorted(directory.glob("process_*.json"))
    texts = {path.read_bytes() for path in paths}
    if not texts:
        raise FileNotFoundError(f"{directory} holds no state of a jaxdata iterator.")
    if len(texts) > 1:
        raise ValueError(
            f"{directory} holds different states for {len(paths)} processes, so it needs as many "
            "again. An iterator whose sharding spans the processes restores on any number."
        )
    try:
        return json.loads(texts.pop())
    except ValueError as error:
        raise ValueError(
            f"The state in {paths[0]} is damaged: {error}. Load an earlier checkpoint."
        ) from None
