"""Adapts the package for the API reference."""

import re

import griffe

import jaxdata

_DOCTEST = re.compile(r"(?m)^>>> .*(?:\n.+)*")


class FenceDoctests(griffe.Extension):
    """Shows the doctests in docstrings as code."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = _DOCTEST.sub("```pycon\n\\g<0>\n```", obj.docstring.value)


class ExportLazyNames(griffe.Extension):
    """`jaxdata.__all__` is computed, so it cannot be read from the source."""

    def on_module_members(self, *, mod, **_):
        if mod.path == "jaxdata":
            mod.exports = list(jaxdata.__all__)
