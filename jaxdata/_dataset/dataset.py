"""The sources and verbs of a Dataset."""

import builtins
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxdata._dataset import checks, foreign, memory, ordering
from jaxdata._dataset.reading import Readable
from jaxdata._plan import stages
from jaxdata._plan.function import Function
from jaxdata._plan.trees import Tree
from jaxdata._runtime import machine, pacing, paths, placement, specs

T = TypeVar("T")


class Dataset(Readable):
    """A recipe for elements. Every verb returns a new Dataset, and reads nothing.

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
    def from_source(source: Any, *, num_parallel_calls: int | None = 1) -> "Dataset":
        """The items of anything with `__len__` and `__getitem__`, or `__getitems__` for batches.

        One thread reads at a time. If the object is thread-safe, raise `num_parallel_calls`.
        """
        if isinstance(source, Dataset):
            return source
        readers = checks.threads(num_parallel_calls) or machine.cores()
        return Dataset(stages.Read(foreign.Foreign(source, readers)))

    @staticmethod
    def list_files(
        file_pattern: paths.Paths, shuffle: bool | None = None, seed: Any = None
    ) -> "Dataset":
        """The names that match a glob, a URL or a list of them, as text. They are listed once.

        As in tf.data, they are shuffled in each epoch. With `shuffle=False` a glob's are sorted.
        """
        names = list(dict.fromkeys(paths.expand(file_pattern, absolute=False)))
        source = memory.slices(names)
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
        return Dataset(stages.Zip(tuple(_stage_of(part, "zip") for part in parts), treedef))

    def map(
        self, fn: Callable[..., Any], num_parallel_calls: int | None = None, *, host: bool = False
    ) -> "Dataset":
        """Applies `fn` to each element. A tuple is spread over its arguments.

        `fn` is traced by JAX when it is first needed, and runs on the device in one program with
        its neighbours. With `host=True` it may be any Python: it gets NumPy values, and runs on
        `num_parallel_calls` threads with the order kept.
        """
        return self._map("map", fn, host, None, num_parallel_calls)

    def random_map(
        self,
        fn: Callable[..., Any],
        *,
        seed: Any = None,
        host: bool = False,
        num_parallel_calls: int | None = None,
    ) -> "Dataset":
        """Like `map`, but calls `fn(key, element)` with a new key for each element and epoch.

        With `host=True`, `key` is a `numpy.random.Generator`.
        """
        return self._map("random_map", fn, host, checks.randomness(seed), num_parallel_calls)

    def _map(
        self, verb: str, fn: Any, host: Any, random: stages.Randomness | None, threads: Any
    ) -> "Dataset":
        function, host = Function(checks.function(fn, verb)), checks.flag(host, "host")
        return Dataset(stages.Map(self._stage, function, host, random, checks.threads(threads)))

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: Any = None,
        reshuffle_each_iteration: bool | None = True,
    ) -> "Dataset":
        """Permutes all the elements, whatever `buffer_size` is, and anew in each epoch.

        After `repeat`, each repetition is permuted on its own.
        """
        if checks.count(buffer_size, "buffer_size") == 0:
            raise ValueError("buffer_size must be at least 1. For a seed, write shuffle(seed=0).")
        again = reshuffle_each_iteration is None or checks.flag(
            reshuffle_each_iteration, "reshuffle_each_iteration"
        )
        return Dataset(stages.Shuffle(self._stage, checks.randomness(seed), again))

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        *,
        pad_remainder: bool = False,
    ) -> "Dataset":
        """Stacks `batch_size` elements on a new first axis. The size counts all devices.

        The last batch may be short. `drop_remainder` leaves it out. `pad_remainder` fills it with
        copies of a real row, and adds to every batch a bool `valid` that is False for the copies:
        as a dict's key, or else as a tuple's last item.

        >>> x, valid = Dataset.range(3).batch(4, pad_remainder=True)[0]
        >>> x.tolist(), valid.tolist()
        ([0, 1, 2, 2], [True, True, True, False])
        """
        size = checks.integer(batch_size, "batch_size", 1)
        drop = checks.flag(drop_remainder, "drop_remainder")
        pad = checks.flag(pad_remainder, "pad_remainder")
        checks.threads(num_parallel_calls)
        if drop and pad:
            raise ValueError("Pass drop_remainder=True or pad_remainder=True, not both.")
        return Dataset(stages.Batch(self._stage, size, drop, pad))

    def repeat(self, count: int | None = None) -> "Dataset":
        """Goes through the elements `count` times, or endlessly. Each time draws afresh."""
        return Dataset(ordering.repeat(self._stage, checks.count(count, "count")))

    def take(self, count: int) -> "Dataset":
        """The first `count` elements, or all with -1."""
        stop = checks.count(checks.integer(count, "count"), "count")
        return Dataset(stages.Slice(self._stage, "take", stop=stop))

    def skip(self, count: int) -> "Dataset":
        """All but the first `count` elements, which are not read. -1 skips all."""
        start = checks.count(checks.integer(count, "count"), "count")
        return Dataset(ordering.skip(self._stage, start))

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Every `num_shards`-th element, from `index` on."""
        shards = checks.integer(num_shards, "num_shards", 1)
        return Dataset(ordering.shard(self._stage, shards, checks.integer(index, "index", 0)))

    def split(self, *fractions: float, seed: Any = None) -> tuple["Dataset", ...]:
        """Parts that never overlap or change members: contiguous, or random with a seed.

        >>> [len(part) for part in Dataset.range(10).split(0.8, 0.2, seed=0)]
        [8, 2]
        """
        return tuple(Dataset(part) for part in ordering.split(self._stage, fractions, seed))

    def select(self, indices: Any) -> "Dataset":
        """The elements at `indices`, in that order, or those where a bool mask is True."""
        return Dataset(stages.Select(self._stage, checks.indices(indices, self._stage.length)))

    def concatenate(self, dataset: "Dataset") -> "Dataset":
        """These elements, then those of `dataset`, which have the same fields and dtypes."""
        return Dataset(ordering.concatenate(self._stage, _stage_of(dataset, "concatenate")))

    def enumerate(self, start: int = 0) -> "Dataset":
        """Pairs of a running number and the element."""
        return Dataset(stages.Enumerate(self._stage, checks.integer(start, "start")))

    def apply(self, fn: Callable[["Dataset"], T]) -> T:
        """`fn(self)`, so that a function of a Dataset can stand in a chain."""
        return checks.function(fn, "apply")(self)

    def prefetch(self, buffer_size: int | None = checks.AUTOTUNE) -> "Dataset":
        """Keeps at least `buffer_size` delivered elements ready. Iteration always prefetches."""
        return Dataset(stages.Prefetch(self._stage, _ahead(buffer_size, "buffer_size")))

    def prefetch_to_device(
        self, sharding: Any = None, size: int = 2, *, resident: bool | None = None
    ) -> "Dataset":
        """Delivers arrays only, on the given devices, at least `size` elements ahead.

        Text is left out, and is in the iterator's `host_fields`.

        Args:
            sharding: A Device, a Sharding, a Mesh of one axis, or a dict or tuple of those with
                one for each field. Scalars are replicated. None is the default device.
            size: How many elements to keep ready.
            resident: Whether the source is kept on the devices. None keeps it there if it takes
                at most a tenth of a device's memory.
        """
        resident = None if resident is None else checks.flag(resident, "resident")
        wanted = placement.normalize(sharding)
        return Dataset(stages.Place(self._stage, _ahead(size, "size"), wanted, resident))

    def __getitem__(self, key: int | str) -> Any:
        """`ds[k]` is element `k` of epoch 0, and `ds["image"]` is the Dataset of one field."""
        if isinstance(key, slice):
            raise TypeError("A Dataset takes no slice. Use take, skip, select or split.")
        if not isinstance(key, str):
            return self._element(checks.integer(key, "An index"))
        field = stages.Field(self._stage, key)
        if specs.is_cheap(field):
            specs.of(field, False)
        return Dataset(field)


def _stage_of(dataset: Any, verb: str) -> stages.Stage:
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"{verb} takes Datasets. Got {type(dataset).__name__}. "
            "Make one with Dataset.from_tensor_slices."
        )
    return dataset._stage


def _ahead(size: Any, name: str) -> int:
    number = checks.count(size, name)
    return pacing.DEFAULT_PREFETCH if number is None else number
