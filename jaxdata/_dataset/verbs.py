"""The verbs that keep indexed data indexed."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from jaxdata._dataset import caching, ordering, service
from jaxdata._dataset.reading import Readable
from jaxdata._device import placement
from jaxdata._iterator import pacing, specs
from jaxdata._verbs import batching, checks, stages
from jaxdata._verbs.function import Function

T = TypeVar("T")


class Verbs(Readable):
    def map(
        self,
        fn: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        host: bool = False,
    ) -> Self:
        """Applies `fn` to each element. A tuple is spread over its arguments.

        `fn` is traced by JAX when it is first needed, and runs on the device in one program with
        its neighbours. With `host=True` it may be any Python: it gets NumPy values. The order
        is kept, whatever `deterministic` allows.

        By default no two host functions run at once, except within `jaxdata.io`'s decoders, which
        use every core. `num_parallel_calls=1` is a plain loop. A higher number or `AUTOTUNE` runs
        `fn` on that many threads with no lock, so it must be thread-safe.
        """
        return self._map("map", fn, host, None, num_parallel_calls)

    def random_map(
        self,
        fn: Callable[..., Any],
        *,
        seed: Any = None,
        host: bool = False,
        num_parallel_calls: int | None = None,
    ) -> Self:
        """Like `map`, but calls `fn(key, element)` with a new key for each element and epoch.

        With `host=True`, `key` is a `numpy.random.Generator`.
        """
        return self._map("random_map", fn, host, checks.randomness(seed), num_parallel_calls)

    def _map(
        self, verb: str, fn: Any, host: Any, random: stages.Randomness | None, threads: Any
    ) -> Self:
        host = checks.flag(host, "host")
        function = Function(checks.function(fn, verb), traced=not host)
        function.batching = batching.of(self._stage)
        return self._with(stages.Map(self._stage, function, host, random, checks.threads(threads)))

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: Any = None,
        reshuffle_each_iteration: bool | None = True,
    ) -> Self:
        """Permutes the elements, anew in each epoch.

        Indexed data is permuted whole, whatever `buffer_size` is; after `repeat`, each repetition
        on its own. A stream goes through a buffer of `buffer_size` elements.
        """
        size = checks.count(buffer_size, "buffer_size")
        again = reshuffle_each_iteration is None or checks.flag(
            reshuffle_each_iteration, "reshuffle_each_iteration"
        )
        return self._with(ordering.shuffle(self._stage, size, seed, again))

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        pad_remainder: bool = False,
    ) -> Self:
        """Stacks `batch_size` elements on a new first axis. The size counts all devices.

        The last batch may be short. `drop_remainder` leaves it out. `pad_remainder` fills it with
        copies of a real row, and adds to every batch a bool `valid` that is False for the copies:
        as a dict's key, or else as a tuple's last item.

        >>> import jaxdata as jd
        >>> x, valid = jd.Dataset.range(3).batch(4, pad_remainder=True)[0]
        >>> x.tolist(), valid.tolist()
        ([0, 1, 2, 2], [True, True, True, False])
        """
        size = checks.integer(batch_size, "batch_size", 1)
        drop = checks.flag(drop_remainder, "drop_remainder")
        pad = checks.flag(pad_remainder, "pad_remainder")
        checks.threads(num_parallel_calls)
        if drop and pad:
            raise ValueError("Pass drop_remainder=True or pad_remainder=True, not both.")
        return self._with(stages.Batch(self._stage, size, drop, pad))

    def repeat(self, count: int | None = None) -> Self:
        """Goes through the elements `count` times, or endlessly. Each time draws afresh."""
        return self._with(ordering.repeat(self._stage, checks.count(count, "count")))

    def take(self, count: int) -> Self:
        """The first `count` elements, or all with -1."""
        stop = checks.count(checks.integer(count, "count"), "count")
        return self._with(stages.Slice(self._stage, "take", stop=stop))

    def skip(self, count: int, *, allow_overlap: bool = False) -> Self:
        """All but the first `count` elements, which are not read. -1 skips all.

        It is refused where `shard` is, except after `repeat`, where it resumes a run.
        """
        start = checks.count(checks.integer(count, "count"), "count")
        allow = checks.flag(allow_overlap, "allow_overlap")
        return self._with(ordering.skip(self._stage, start, allow))

    def shard(self, num_shards: int, index: int, *, allow_overlap: bool = False) -> Self:
        """Every `num_shards`-th element, from `index` on.

        After an order that changes with the epoch or has no seed, shards would overlap. That is
        an error, unless `allow_overlap` is set. So shard first, and then shuffle.
        """
        shards = checks.integer(num_shards, "num_shards", 1)
        index = checks.integer(index, "index", 0)
        allow = checks.flag(allow_overlap, "allow_overlap")
        return self._with(ordering.shard(self._stage, shards, index, allow))

    def split(
        self, *fractions: float, seed: Any = None, allow_overlap: bool = False
    ) -> tuple[Self, ...]:
        """Parts that never overlap or change members: contiguous, or random with a seed.

        It is an error if they could, as after a shuffle with no seed, `repeat` or oversampling.
        Windows that overlap are split in order, and a part leaves out those that reach into the
        part before. `allow_overlap=True` checks nothing, and leaves nothing out.

        >>> import jaxdata as jd
        >>> [len(part) for part in jd.Dataset.range(10).split(0.8, 0.2, seed=0)]
        [8, 2]
        """
        allow = checks.flag(allow_overlap, "allow_overlap")
        return tuple(map(self._with, ordering.split(self._stage, fractions, seed, allow)))

    def select(self, indices: Any, *, allow_overlap: bool = False) -> Self:
        """The elements at `indices`, in that order, or those where a bool mask is True.

        It is refused where `shard` is.
        """
        allow = checks.flag(allow_overlap, "allow_overlap")
        return self._with(ordering.select(checks.indexed(self._stage, "select"), indices, allow))

    def sample(self, weights: Any, *, seed: Any = None) -> Self:
        """Draws `len(self)` elements with replacement, each with a chance that follows its weight.

        To balance classes, give each example `1 / np.bincount(labels)[labels]`.
        """
        return self._with(ordering.sample(self._stage, weights, seed))

    def concatenate(self, dataset: Readable) -> Self:
        """These elements, then those of `dataset`, which have the same fields and dtypes."""
        return self._with(ordering.concatenate(self._stage, self._stage_of(dataset, "concatenate")))

    def enumerate(self, start: int = 0) -> Self:
        """Pairs of a running number and the element."""
        return self._with(stages.Enumerate(self._stage, checks.integer(start, "start")))

    def apply(self, fn: Callable[[Self], T]) -> T:
        """`fn(self)`, so that a function of a Dataset can stand in a chain."""
        return checks.function(fn, "apply")(self)

    def cache(self, path: Any = None, *, version: Any = None) -> Self:
        """Runs what is above once, when it is first needed, and keeps the elements, indexed.

        Args:
            path: A local folder to keep them in, for later runs too. None keeps them in memory.
            version: A number or text. Changes in code and local files are noticed. Change this
                for what is not, such as the later rows of a remote database.
        """
        return self._with(caching.cache(self._stage, path, version))

    def on_workers(self, address: str | None = None, *, workers: int | None = None) -> Self:
        """Runs the reads and host maps above on a Ray cluster. The batches stay the same.

        Device maps still run on this process's devices. It needs the extra `ray`.

        Args:
            address: `host:port`, as `jaxdata serve` prints it, or that of any Ray cluster's head.
                None uses the Ray that the program has joined, or starts a private one here.
            workers: The most that work for this iterator at once. None is one for each core.
        """
        return self._with(service.on_workers(self._stage, address, workers))

    def prefetch(self, buffer_size: int | None = checks.AUTOTUNE) -> Self:
        """Keeps at least `buffer_size` delivered elements ready. Iteration always prefetches."""
        return self._with(stages.Prefetch(self._stage, _ahead(buffer_size, "buffer_size")))

    def prefetch_to_device(
        self, sharding: Any = None, size: int = 2, *, resident: bool | None = None
    ) -> Self:
        """Delivers arrays only, on the given devices, at least `size` elements ahead.

        Text is left out, and is in the iterator's `host_fields`.

        Args:
            sharding: A Device, a Sharding, a Mesh of one axis, or a dict or tuple of those with
                one for each field. Scalars are replicated. None is the default device.
            size: How many elements to keep ready.
            resident: Whether the source is kept on the devices. None keeps it there if, with the
                other resident sources, it takes at most a tenth of a device's memory.
        """
        resident = None if resident is None else checks.flag(resident, "resident")
        wanted = placement.normalize(sharding)
        return self._with(stages.Place(self._stage, _ahead(size, "size"), wanted, resident))

    def __getitem__(self, key: int | str) -> Any:
        """`ds[k]` is element `k` of epoch 0, and `ds["image"]` is the Dataset of one field."""
        if isinstance(key, slice):
            raise TypeError("A Dataset takes no slice. Use take, skip, select or split.")
        if not isinstance(key, str):
            return self._element(checks.integer(key, "An index"))
        field = stages.Field(self._stage, key)
        if specs.is_cheap(field):
            specs.of(field, False)
        return self._with(field)


def _ahead(size: Any, name: str) -> int:
    number = checks.count(size, name)
    return pacing.DEFAULT_PREFETCH if number is None else number
