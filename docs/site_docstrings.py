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
    """These `__all__` are computed, so they cannot be read from the source."""

    def on_module_members(self, *, mod, **_):
        for module in (jaxdata, jaxdata.augment):
            if mod.path == module.__name__:
                mod.exports = list(module.__all__)
