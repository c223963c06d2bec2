"""The `jaxdata` command, with one module for each of its commands.

These modules import JAX only inside their functions, so that `--help` is quick.
"""
