"""Which of a dataset's fields `load` delivers, and which of them is its label."""

import jax

from jaxdata._elements.trees import Tree
from jaxdata._sources import wording
from jaxdata._sources.tfds.features import Leaf


def choose(
    dataset: str, leaves: Tree, supervised_keys: Tree | None, *, supervised: bool, decode: bool
) -> Tree:
    """The tree of `Leaf` that describes one element."""
    if supervised:
        known = leaves if isinstance(leaves, dict) else {}
        if supervised_keys is None or not set(jax.tree.leaves(supervised_keys)) <= set(known):
            raise ValueError(
                f"{dataset} declares no (input, label) pair among its fields "
                f"{wording.listing(map(repr, known))}. Call load without as_supervised, and pick "
                "them with .map(lambda example: (example[...], example[...]))."
            )
        leaves = jax.tree.map(known.__getitem__, supervised_keys)
    return leaves if decode else jax.tree.map(Leaf.undecoded, leaves)


def main_label(leaves: Tree, supervised_keys: Tree | None) -> Leaf | None:
    """The supervised target; else the outermost field called `label`; else the only label."""
    labels = [leaf for leaf in jax.tree.leaves(leaves) if leaf.num_classes]
    targets = jax.tree.leaves(supervised_keys[1:2] if supervised_keys else ())
    named = [leaf for leaf in labels if leaf.path[-1:] == ("label",)]
    for candidates in (
        [leaf for leaf in labels if leaf.path and leaf.path[0] in targets],
        [leaf for leaf in named if len(leaf.path) == 1],
        named,
        labels,
    ):
        if len(candidates) == 1:
            return candidates[0]
    return None


def class_names(label: Leaf, names: tuple[str, ...] | None) -> tuple[str, ...]:
    """`names`, or as in tfds the numbers of the classes where their names are not known."""
    if names is None or len(names) != label.num_classes:
        return tuple(map(str, range(label.num_classes or 0)))
    return names
