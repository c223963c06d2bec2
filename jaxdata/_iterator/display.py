"""Shows a recipe to people. Names come from files, so they are only ever shown as text."""

import html
from collections.abc import Sequence

import jax

from jaxdata._elements import trees
from jaxdata._elements.trees import Tree
from jaxdata._verbs import recipes
from jaxdata._verbs.stage import Stage

_MOST_NAMES = 20


def printable(text: str) -> str:
    """Control characters, which a terminal would obey, are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_html(stage: Stage, size: str, element: Tree) -> str:
    specs, treedef = jax.tree.flatten(element)
    names = [name.removeprefix("field ") for name in trees.field_names(treedef)]
    rows: list[Sequence[str]] = [(n, repr(spec)) for n, spec in zip(names, specs, strict=True)]
    if classes := recipes.class_names(stage):
        more = ", ..." * (len(classes) > _MOST_NAMES)
        rows.append((f"{len(classes):,} classes", ", ".join(classes[:_MOST_NAMES]) + more))
    rows.append(("recipe", " \N{RIGHTWARDS ARROW} ".join(s.describe() for s in stage.walk())))
    cell = '<td style="text-align: left">{}</td>'
    body = "".join(
        f"<tr>{''.join(cell.format(html.escape(printable(text))) for text in row)}</tr>"
        for row in rows
    )
    # These classes keep Jupyter from reading `$` in a name as mathematics.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>Dataset: {size}</caption>'
        f"{body}</table>"
    )
