"""The arguments that every command on a config takes."""

import functools
import os
import pathlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import click

if TYPE_CHECKING:
    from jaxdata._config.build import ConfigBuilder
    from jaxdata._dataset import Dataset

QUICKSTART = pathlib.Path(__file__).with_name("quickstart.yaml")
_SUFFIXES = (".yaml", ".yml", ".json")


class Selection(NamedTuple):
    config: str | None
    overrides: tuple[str, ...]
    dataset: str | None

    @property
    def is_file(self) -> bool:
        """Whether `config` is meant as a file, and not as the name of a dataset."""
        name = self.config
        return name is None or name.lower().endswith(_SUFFIXES) or os.path.isfile(name)

    def open(self, *, sharded: bool = True) -> "ConfigBuilder":
        from jaxdata._config import build, compose

        config = compose.Config(self.config or QUICKSTART, self.overrides)
        return build.ConfigBuilder(config, sharded=sharded)

    def names(self, known: list[str]) -> list[str]:
        """The dataset that was asked for, or all."""
        from jaxdata._sources import messages

        if self.dataset is not None and self.dataset not in known:
            raise click.UsageError(messages.unknown("dataset", self.dataset, "The config", known))
        return known if self.dataset is None else [self.dataset]

    def one(self, *, sharded: bool = True) -> tuple["ConfigBuilder", str, "Dataset"]:
        """The dataset that was asked for, or `train`, or the first."""
        builder = self.open(sharded=sharded)
        names = self.names(builder.config.names)
        name = "train" if "train" in names else names[0]
        builder.check_shapes(builder.dataset(name))
        return builder, name, builder.dataset(name)


def takes_config(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a `Selection` as its first argument."""

    @click.argument("words", nargs=-1, metavar="[CONFIG] [PATH=VALUE]...")
    @click.option("--dataset", "-d", metavar="NAME", help="Which of the config's datasets.")
    @click.option("--mock", is_flag=True, help="Have load make up examples, with no download.")
    @functools.wraps(command)
    def wrapper(words: tuple[str, ...], dataset: str | None, mock: bool, **options: Any) -> None:
        if mock:
            from jaxdata import testing

            click.get_current_context().with_resource(testing.mock_data())
        first = words[0] if words else ""
        is_override = re.match(r"[\w.*-]+=|~[\w*]+(\.|$)", first) and not os.path.isfile(first)
        config, overrides = (None, words) if is_override or not words else (first, words[1:])
        command(Selection(config, overrides, dataset), **options)

    return wrapper


def writable(_: click.Context, __: click.Parameter, path: str | None) -> pathlib.Path | None:
    """Refuses a file that could not be written before the work, and not after it."""
    if path is None:
        return None
    file = pathlib.Path(os.path.expanduser(path))
    if file.is_dir() or not file.parent.is_dir():
        raise click.BadParameter(f"{path!r} must be a file in a folder that exists.")
    return file
