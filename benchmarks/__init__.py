"""Measurements of jaxdata. `python -m benchmarks.compare` is the main one."""
