"""Where data comes from. Each entry point builds a Dataset."""

from jaxdata._sources.loading import load, load_arrays

__all__ = ["load", "load_arrays"]
