"""Writes reports. Names come from files, so a terminal is never given their control characters."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Report in JSON.")


class PipeClosed(Exception):
    """Nobody reads the output any more. A source's own broken pipe is a real error."""


def say(*lines: str) -> None:
    try:
        for line in lines:
            click.echo(_safe(line, sys.stdout))
    except BrokenPipeError:
        raise PipeClosed from None


def note(text: str) -> None:
    for line in text.split("\n"):
        click.echo(_safe(line, sys.stderr), err=True)


def _safe(line: str, stream: Any) -> str:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return _printable(line).encode(encoding, "backslashreplace").decode(encoding)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def report(facts: Any, lines: Iterable[str], as_json: bool) -> None:
    say(*(json.dumps(facts, indent=2, allow_nan=False).split("\n") if as_json else lines))


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    cells = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def shape(field: dict[str, Any]) -> str:
    return f"{field['dtype']}[{', '.join('?' if n is None else str(n) for n in field['shape'])}]"


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
