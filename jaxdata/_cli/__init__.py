"""The `jaxdata` command.

These modules import JAX only inside their functions, so that `--help` is quick.
"""
