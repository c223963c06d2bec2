"""What all commands share: their arguments, how they write, and how they end."""

import functools
import json
import os
import pathlib
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

import jaxdata
from jaxdata._sources import messages

if TYPE_CHECKING:
    from jaxdata._config.build import ConfigBuilder

QUICKSTART = pathlib.Path(__file__).with_name("quickstart.yaml")
FAILED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141
JSON = click.Option(["--json"], is_flag=True, help="Report in JSON.")
_ON_CONFIG = [
    click.Argument(["words"], nargs=-1, metavar="[CONFIG] [PATH=VALUE]..."),
    click.Option(["--dataset", "-d"], metavar="NAME", help="Which of the config's datasets."),
    click.Option(["--mock"], is_flag=True, help="Have load make up examples, with no download."),
]


class Selection(NamedTuple):
    config: str | None
    overrides: tuple[str, ...]
    dataset: str | None

    def open(self, **options: bool) -> "ConfigBuilder":
        from jaxdata._config import build, compose

        config = compose.Config(self.config or QUICKSTART, self.overrides)
        return build.ConfigBuilder(config, **options)

    def names(self, known: list[str]) -> list[str]:
        """The dataset that was asked for, or all."""
        if self.dataset is not None and self.dataset not in known:
            raise click.UsageError(messages.unknown("dataset", self.dataset, "The config", known))
        return known if self.dataset is None else [self.dataset]

    def one(self, builder: "ConfigBuilder") -> tuple[str, "jaxdata.Dataset"]:
        """The dataset that was asked for, or `train`, or the first."""
        names = self.names(builder.config.names)
        name = "train" if "train" in names else names[0]
        return name, builder.checked(name)


class Commands(click.Group):
    def on_config(self, fn: Callable[..., None]) -> click.Command:
        """Adds a command whose first argument is a `Selection`."""

        @functools.wraps(fn)
        def selecting(words: Any, dataset: Any, mock: bool, json: bool, **options: Any) -> None:
            if mock:
                click.get_current_context().with_resource(jaxdata.testing.mock_data())
            first = words[0] if words else ""
            is_override = re.match(r"[\w.*-]+=|~[\w*]+(\.|$)", first) and not os.path.isfile(first)
            config, overrides = (None, words) if is_override or not words else (first, words[1:])
            fn(Selection(config, overrides, dataset), **options)

        command = self.command(selecting)
        command.params = [*_ON_CONFIG, *command.params, JSON]
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: note(f"Warning: {message}")
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except Exception as error:
            if ctx.params["debug"]:
                raise
            from jaxdata._config.nodes import ConfigError

            note(f"Error: {_explained(error)}")
            # A config whose files are missing or damaged is not itself at fault.
            in_config = isinstance(error, ConfigError) and not isinstance(error.__cause__, OSError)
            ctx.exit(BAD_INPUT if in_config else FAILED)


def _explained(error: BaseException) -> str:
    """The message with its notes, and the last line of the user's own code that it came through."""
    plain = isinstance(error, ValueError | OSError | ImportError | TypeError)
    notes = [note for note in getattr(error, "__notes__", []) if "JAX has removed" not in note]
    ours = (os.path.dirname(jaxdata.__file__), os.path.dirname(os.__file__), "<")
    places = [
        f"In {frame.name}, at {frame.filename}:{frame.lineno}."
        for each in filter(None, (error, error.__cause__))
        for frame in traceback.extract_tb(each.__traceback__)
        if not (frame.filename.startswith(ours) or "-packages" in frame.filename)
        and frame.filename.endswith(".py")
        and os.path.isfile(frame.filename)
    ]
    return "\n".join([f"{type(error).__name__}: " * (not plain) + str(error), *notes, *places[-1:]])


def writable(_: click.Context, __: click.Parameter, path: str | None) -> pathlib.Path | None:
    """Refuses a file that could not be written before the work, and not after it."""
    file = None if path is None else pathlib.Path(os.path.expanduser(path))
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise click.BadParameter(f"{path!r} must be a file in a folder that exists.")
    return file


def report(facts: Any, *lines: str) -> None:
    """Writes the lines, or with `--json` the facts."""
    context = click.get_current_context()
    if context.params.get("json"):
        lines = tuple(json.dumps(facts, indent=2, allow_nan=False).split("\n"))
    try:
        _write(lines, sys.stdout)
    except BrokenPipeError:  # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        context.exit(PIPE_CLOSED)


def note(text: str) -> None:
    _write(text.split("\n"), sys.stderr)


def _write(lines: Iterable[str], stream: Any) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    for line in lines:
        click.echo(_printable(line).encode(encoding, "backslashreplace").decode(encoding), stream)


def _printable(text: str) -> str:
    """Names come from files, so a terminal is never given their control characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Iterable[Sequence[str]], indent: str = "  ") -> list[str]:
    cells = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
