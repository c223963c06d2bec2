import ast
import collections
import graphlib
import importlib.metadata
import pathlib
import subprocess
import sys

import pytest

import jaxdata as jd

PACKAGE = pathlib.Path(jd.__file__).parent
# A module imports from its own package, and from the lines below.
LAYERS = [
    "__main__",
    "_cli",
    "_config testing",
    "_inspect",
    "_sources _consuming",
    "_dataset",
    "_leaks _workers",
    "_cache",
    "_iterator",
    "_device",
    "_verbs",
    "_adapters",
    "source",
    "_elements",
    "audio",
    "augment io",
    "_batch_check _image_fields _storage",
    "_threads",
]
# All of `_verbs` that the engine may know: the interface, and the kinds of stage.
NOT_VERBS = {"blocks", "checks", "executor", "function", "hashing", "recipes", "route", "stage"}
NOT_VERBS |= {"gathering"}  # Part of the executor.
NOT_VERBS |= {"rereading"}  # Part of how streams move.
KINDS = {"generate", "map", "read"}
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text())
    )
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """Those within functions too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)


OURS = {module: set(imports(module)) & set(TREES) - {"jaxdata"} for module in TREES}


def within(*packages):
    found = [module for module in TREES if [*module.split("."), ""][1] in packages]
    assert found
    return found


def test_imports_only_go_down():
    depth = {name: number for number, line in enumerate(LAYERS) for name in line.split()}
    assert set(within(*depth)) == set(TREES) - {"jaxdata"}
    pairs = [(a, b) for a in within(*depth) for b in OURS[a] if a.split(".")[1] != b.split(".")[1]]
    assert [(a, b) for a, b in pairs if depth[a.split(".")[1]] >= depth[b.split(".")[1]]] == []


def test_no_files_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(OURS).static_order())) == len(TREES)


def test_the_engine_knows_no_verb():
    known = {f"jaxdata._verbs.{name}" for name in NOT_VERBS | KINDS}
    used = {(module, name) for module in within("_iterator", "_device") for name in OURS[module]}
    assert [pair for pair in used if "._verbs." in pair[1] and pair[1] not in known] == []


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in tree.body)
    names = collections.Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("forgotten", ["describe", "signature", "count_elements", "locate"])
def test_a_verb_that_forgets_a_part_does_not_load(forgotten):
    from jaxdata._verbs.stage import Reorder

    parts = dict.fromkeys(["describe", "signature", "count_elements", "locate"], lambda self: None)
    type("Whole", (Reorder,), parts)
    del parts[forgotten]
    with pytest.raises(TypeError, match=f"Partial does not define {forgotten}"):
        type("Partial", (Reorder,), parts)


def test_io_imports_no_jax():
    assert "jax" not in {name.split(".")[0] for module in within("io") for name in imports(module)}


def test_import_is_light_and_numpy_pipelines_start_no_backend():
    program = """
import sys, jaxdata as jd
list(jd.as_numpy(jd.load("fashion_mnist_sample", "test").shuffle(seed=0).batch(100)))
heavy = {"tensorflow_datasets", "tensorflow", "ray", "flax", "matplotlib", "pyarrow", "PIL"}
from jax._src import xla_bridge
print(sorted(heavy & set(sys.modules)), xla_bridge.backends_are_initialized())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[] False\n", result.stderr


def test_the_version_is_the_installed_one():
    assert jd.__version__ == importlib.metadata.version("jaxdata")
