"""Shows the doctests in docstrings as code in the API reference."""

import re

import griffe

_DOCTEST = re.compile(r"(?m)^>>> .*(?:\n.+)*")


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = _DOCTEST.sub("```pycon\n\\g<0>\n```", obj.docstring.value)
