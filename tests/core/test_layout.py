import ast
import importlib.metadata
import pathlib
import subprocess
import sys

import jaxdata as jd

PACKAGE = pathlib.Path(jd.__file__).parent


def imported(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_io_imports_no_jax():
    assert "jax" not in {name.split(".")[0] for name in imported("io")}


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
