"""The group of commands, and how any of them ends."""

import json
import os
import pathlib
import sys
import traceback
import warnings
from typing import Any

import click

import jaxdata
from jaxdata._cli import data_commands, output, save_command, service_commands, speed_commands

FAILED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: output.note(f"Warning: {message}")
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except output.PipeClosed:
            # Python flushes once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(PIPE_CLOSED)
        except Exception as error:
            if ctx.params["debug"]:
                raise
            from jaxdata._config.nodes import ConfigError

            output.note(f"Error: {_explained(error)}")
            # A config whose files are missing or damaged is not itself at fault.
            in_config = isinstance(error, ConfigError) and not isinstance(error.__cause__, OSError)
            ctx.exit(BAD_INPUT if in_config else FAILED)


def _explained(error: BaseException) -> str:
    """The message with its notes, and the last line of the user's own code that it came through."""
    plain = isinstance(error, ValueError | OSError | ImportError | TypeError)
    notes = [note for note in getattr(error, "__notes__", []) if "JAX has removed" not in note]
    lines = [str(error) if plain else f"{type(error).__name__}: {error}", *notes]
    ours = (str(pathlib.Path(jaxdata.__file__).parent), os.path.dirname(os.__file__), "<")
    frames = [
        frame
        for each in filter(None, (error, error.__cause__))
        for frame in traceback.extract_tb(each.__traceback__)
        if not (frame.filename.startswith(ours) or "-packages" in frame.filename)
        and frame.filename.endswith(".py")
        and os.path.isfile(frame.filename)
    ]
    lines += [f"In {f.name}, at {f.filename}:{f.lineno}." for f in frames[-1:]]
    return "\n".join(lines)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(jaxdata.__version__, prog_name="jaxdata", message="%(prog)s %(version)s")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def main(debug: bool) -> None:
    """Run, look at and time the input pipelines that a YAML config describes.

    After CONFIG come any overrides, such as train.batch.batch_size=256. With no CONFIG, a command
    uses the quickstart: a sample of Fashion-MNIST that needs no download.
    """


@main.command
def schema() -> None:
    """Print the JSON Schema of a config, for an editor."""
    from jaxdata._config import schema

    output.say(json.dumps(schema.schema()))


for _module in (data_commands, save_command, service_commands, speed_commands):
    for _value in vars(_module).values():
        if isinstance(_value, click.Command):
            main.add_command(_value)
