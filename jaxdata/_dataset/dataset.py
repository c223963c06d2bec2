"""The Dataset, and the sources that are its static methods."""

import builtins
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._dataset import ordering
from jaxdata._dataset.category_verbs import CategoryVerbs
from jaxdata._dataset.sequence_verbs import SequenceVerbs
from jaxdata._dataset.stream_verbs import StreamVerbs
from jaxdata._dataset.verbs import Verbs
from jaxdata._elements import libraries
from jaxdata._elements.trees import Tree
from jaxdata._memory import foreign, generators, memory
from jaxdata._storage import paths
from jaxdata._storage.file_sets import matching
from jaxdata._threads import concurrency
from jaxdata._verbs import checks, stages, streams


class Dataset(Verbs, StreamVerbs, SequenceVerbs, CategoryVerbs):
    """A recipe for elements. Every verb returns a new Dataset, and leaves this one alone.

    An element is a pytree: dicts, tuples and namedtuples are structure, and a list is data.

    >>> ds = Dataset.range(10).map(lambda x: x * x).batch(4)
    >>> [batch.tolist() for batch in ds]
    [[0, 1, 4, 9], [16, 25, 36, 49], [64, 81]]
    """

    @staticmethod
    def from_tensor_slices(tree: Tree) -> "Dataset":
        """One element for each row of the arrays or lists in `tree`.

        The data is copied, so later changes to it do not show. A memmap, or an array of over a
        tenth of RAM, is read in place instead.

        >>> Dataset.from_tensor_slices({"x": [[1.0, 2.0], [3.0, 4.0]], "name": ["a", "b"]})
        <Dataset: 2 elements of {'name': text[], 'x': float32[2]}>
        """
        return Dataset(stages.Read(memory.slices(tree)))

    @staticmethod
    def from_tensors(tree: Tree) -> "Dataset":
        """A Dataset whose one element is a copy of `tree`."""
        return Dataset(stages.Read(memory.single(tree)))

    @staticmethod
    def range(*bounds: int, output_type: Any = np.int64) -> "Dataset":
        """The numbers of Python's `range(*bounds)`. They are never stored."""
        numbers = builtins.range(*(checks.integer(n, "A bound of range") for n in bounds))
        dtype = np.dtype(output_type)
        if dtype.kind not in "iuf":
            raise TypeError(f"output_type must be an integer or float dtype. Got {dtype}.")
        return Dataset(stages.Read(memory.Range(numbers, dtype)))

    @staticmethod
    def from_source(
        source: Any,
        *,
        num_parallel_calls: int | None = 1,
        dtypes: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """The items of anything with `__len__` and `__getitem__`, or `__getitems__` for batches.

        One thread reads at a time. If the object is thread-safe, raise `num_parallel_calls`.
        A pandas Series is read by position, and a DataFrame gives a dict for each row.

        A Hugging Face dataset with no format or transform gives its records as `read_parquet`
        does, and takes its `dtypes` and `fill`. Its images and sound are decoded as usual.
        """
        if isinstance(source, Dataset):
            return source
        if libraries.is_instance(source, "pandas", "DataFrame"):  # Its items are its columns.
            return Dataset.from_tensor_slices(dict(source))
        readers = checks.threads(num_parallel_calls) or checks.AUTOTUNE
        readers = concurrency.most_threads() if readers == checks.AUTOTUNE else readers
        table = getattr(sys.modules.get("datasets"), "Dataset", None)
        if type(source) is table and source.format["type"] is None:
            from jaxdata._memory.hugging_face import HuggingFace

            return Dataset(stages.Read(HuggingFace(source, readers, dtypes, fill)))
        if dtypes or fill:
            raise TypeError("dtypes and fill are for a Hugging Face dataset that has no format.")
        return Dataset(stages.Read(foreign.Foreign(source, readers)))

    @staticmethod
    def list_files(
        file_pattern: paths.Paths, shuffle: bool | None = None, seed: Any = None
    ) -> "Dataset":
        """The names that match a glob, a URL or a list of them, as text. They are listed once.

        As in tf.data, they are shuffled in each epoch. With `shuffle=False` a glob's are sorted.
        """
        source = memory.slices(matching(file_pattern))
        source.name = "list_files"
        listed = Dataset(stages.Read(source))
        wanted = shuffle is None or checks.flag(shuffle, "shuffle")
        return listed.shuffle(seed=seed) if wanted else listed

    @staticmethod
    def zip(*datasets: Any) -> "Dataset":
        """Joins Datasets side by side, to the length of the shortest.

        Takes them as arguments, or as one tuple or dict, whose structure the elements get.
        """
        tree = datasets[0] if len(datasets) == 1 else datasets
        parts, treedef = jax.tree.flatten(tuple(tree) if isinstance(tree, list) else tree)
        if not parts:
            raise ValueError("zip needs at least one Dataset.")
        return Dataset(stages.Zip(tuple(Dataset._stage_of(part, "zip") for part in parts), treedef))

    @staticmethod
    def from_windows(array: Tree, size: int, stride: int = 1) -> "Dataset":
        """Windows of `size` rows, one every `stride`, over an array or a tree of them.

        Arrays and memmaps are not copied, so leave them unchanged. Only whole windows are given.

        >>> [window.tolist() for window in Dataset.from_windows(np.arange(6), 3, 2)]
        [[0, 1, 2], [2, 3, 4]]
        """
        size, stride = checks.integer(size, "size", 1), checks.integer(stride, "stride", 1)
        return Dataset(stages.Read(memory.windows(array, size, stride)))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        *,
        args: Sequence[Any] = (),
        output_signature: Tree = None,
    ) -> "Dataset":
        """A stream of what `generator(*args)` yields. It is called afresh for each pass.

        The first element sets the structure, dtypes and ranks; sizes may vary. `output_signature`
        is an element with `.shape` and `.dtype` in place of each array, and fixes those too.
        """
        stream = generators.Generator(generator, tuple(args), output_signature)
        return Dataset(streams.Generate(stream))

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence["Dataset"],
        weights: Any = None,
        seed: Any = None,
        stop_on_empty_dataset: bool = False,
    ) -> "Dataset":
        """Mixes Datasets at random, in proportion to `weights`. Each keeps its own order.

        When one runs out, the mixture warns and goes on with the others, or with
        `stop_on_empty_dataset` ends. If all the parts are indexed, so is the mixture.
        """
        if not isinstance(datasets, list | tuple):
            raise TypeError(f"Pass a list of Datasets. Got {type(datasets).__name__}.")
        parts = [Dataset._stage_of(part, "sample_from_datasets") for part in datasets]
        stops = checks.flag(stop_on_empty_dataset, "stop_on_empty_dataset")
        return Dataset(ordering.mix(parts, weights, seed, stops))
