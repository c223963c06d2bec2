"""The slow way, for fields whose rows differ in shape: device maps run one row at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns, trees
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._verbs import route


def one_row(whole: Columns, index: tuple[int, ...]) -> Columns:
    """One row, as dense columns of length one."""
    return jax.tree.map(
        lambda column: (column[index] if isinstance(column, Ragged) else column[*index, ...])[None],
        whole,
    )


def evaluate(expr: route.Expr, inputs: Sequence[Columns], dense: Callable[..., Columns]) -> Columns:
    """`dense(expr, *inputs)` evaluates an expression on dense columns of length one."""

    def apply(node: route.Apply, element: Columns, keys: Any) -> Columns:
        lead = jax.tree.leaves(element)[0].shape[: node.depth]
        key = node.key and route.Input(1)
        alone = dataclasses.replace(node, child=route.Input(0), key=key, depth=1)
        rows = [dense(alone, *one_row((element, keys), index)) for index in np.ndindex(lead)]
        merged = columns.merge(rows, None, node.function.name)
        return jax.tree.map(lambda column: columns.fold(column, lead), merged)

    def group(_: route.Group, rows: Columns) -> Columns:
        return jax.tree.map_with_path(_stack_last_axis, rows)

    return route.evaluate(expr, inputs, apply, group)


def _stack_last_axis(path: tuple[Any, ...], column: Column) -> Column:
    if not isinstance(column, Ragged):
        return column
    batches = []
    for rows in column.rows.reshape(-1, column.shape[-1]):
        shapes = list(dict.fromkeys(row.shape for row in rows))
        if len(shapes) > 1:
            raise ValueError(
                f"batch cannot stack {trees.field_name(path)}, which has the shapes {shapes[0]} "
                f"and {shapes[1]}. Bring it to one shape first, or drop it in a map: resize "
                "images, with size=(224, 224) in decode_images or read_image_folder, or as in "
                "map(lambda x: jd.io.decode_image(x, (224, 224)), host=True), and fit sequences "
                "with pack, pad_to or padded_batch. To batch batches, give the inner one "
                "drop_remainder=True or pad_remainder=True."
            )
        batches.append(np.stack(list(rows)))
    return columns.fold(columns.stack_rows(batches), column.shape[:-1])
