"""Iterator states in Orbax's checkpoints. Its protocol is met by names, so it is never imported."""

import json
from typing import Any

import jax


async def write(directory: Any, text: str | None) -> None:
    folder = await directory.await_creation()
    if text is not None:
        (folder / _own_file()).write_text(text)


def _own_file() -> str:
    return f"process_{jax.process_index()}_of_{jax.process_count()}.json"


def read(directory: Any) -> Any:
    """This process's state, or else the one that all had."""
    own = directory / _own_file()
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
