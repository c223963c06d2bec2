"""The Dataset: each verb checks its arguments, then adds a stage to the recipe."""

from jaxdata._dataset.conversion import as_numpy
from jaxdata._dataset.dataset import Dataset
from jaxdata._dataset.reading import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY
from jaxdata._dataset.scanning import scan
from jaxdata._verbs.checks import AUTOTUNE

__all__ = ["AUTOTUNE", "INFINITE_CARDINALITY", "UNKNOWN_CARDINALITY", "Dataset", "as_numpy", "scan"]
