"""The public names, their parameters and the commands are those in `public_names.txt`.

Released lines may gain optional parameters, and nothing else may change. To write the file again:

    python tests/core/test_public_names.py
"""

import inspect
import pathlib
import pkgutil

import click
import numpy as np
import pytest

import jaxdata as jd
from jaxdata._cli.main import main

PINNED = pathlib.Path(__file__).with_name("public_names.txt")
MODULES = [jd, jd.augment, jd.io, jd.testing]
PROTOCOLS = ["bool", "enter", "exit", "getitem", "iter", "len", "next"]


def plain(names):
    return sorted(name for name in names if not name.startswith("_"))


class Default:
    """Reads the same in every version of Python, NumPy and JAX."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        if isinstance(self.value, np.ndarray):
            return repr(self.value.tolist())
        return getattr(self.value, "__name__", None) or repr(self.value)


def described(name, value):
    if not inspect.isroutine(value):
        return f"{name} = {value}" if isinstance(value, int) else name
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else Default(each.default),
        )
        for each in inspect.signature(value).parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters)}"


def members(name, instance, base=object):
    """Of an instance, so that attributes which `__init__` sets are seen."""
    for member in plain(set(dir(instance)) - set(dir(base))):
        is_method = inspect.isroutine(getattr(type(instance), member, None))
        yield described(f"{name}.{member}", getattr(instance, member) if is_method else None)
    for protocol in PROTOCOLS:
        if hasattr(type(instance), f"__{protocol}__") and not hasattr(base, f"__{protocol}__"):
            yield f"{name}.__{protocol}__"


def commands():
    for command in [main, *(main.commands[name] for name in sorted(main.commands))]:
        prefix = "jaxdata" if command is main else f"jaxdata {command.name}"
        yield f"$ {prefix}"
        for each in command.params:
            spelling = "/".join(each.opts + each.secondary_opts)
            if isinstance(each, click.Argument):
                spelling = spelling.upper() + "..." * (each.nargs == -1)
            has_default = isinstance(each.default, int | float | str) and each.default is not False
            kind = "flag" if getattr(each, "is_flag", False) else "value"
            facts = [
                kind,
                *["required"] * each.required,
                *[f"default {each.default}"] * has_default,
            ]
            yield f"$ {prefix} {spelling}: {', '.join(facts)}"


def listing():
    for module in MODULES:
        for name in sorted(module.__all__):
            yield described(f"{module.__name__}.{name}", getattr(module, name))
    ds = jd.Dataset.range(4)
    yield from members("jaxdata.Dataset", ds)
    with ds.as_numpy_iterator() as iterator:
        next(iterator)
        yield from members("Iterator", iterator)
        yield f"Iterator.stats(): {', '.join(sorted(iterator.stats()))}"
    yield from members("from_config()", jd.from_config({"datasets": {"a": [{"range": 1}]}}), dict)
    yield from commands()


def test_the_public_names_are_the_pinned_ones():
    assert list(listing()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_nothing_else_looks_public(module):
    starred = {}
    exec(f"from {module.__name__} import *", starred)
    public = sorted(module.__all__)
    assert plain(starred) == public
    allowed = {*public, "source"}  # The module of `Source`.
    others = set(plain([*dir(module), *vars(module)])) - allowed
    if module is jd.testing:  # A module of one file also shows what it imports.
        others -= {"Iterator", "Mapping", "checks", "contextlib"}
    assert not others
    inside = pkgutil.iter_modules(getattr(module, "__path__", []))
    assert set(plain(found.name for found in inside)) <= allowed


def test_every_public_function_has_a_docstring():
    owners = [(module, module.__all__) for module in MODULES]
    owners += [(kind, plain(dir(kind))) for kind in (jd.Dataset, type(iter(jd.Dataset.range(1))))]
    found = [(name, getattr(owner, name)) for owner, names in owners for name in names]
    assert [name for name, value in found if not value.__doc__ and name != "next"] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in listing()))
