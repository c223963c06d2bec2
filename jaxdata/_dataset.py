"""The Dataset. Each verb checks its arguments, and adds a stage to the recipe."""

import builtins
import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar

import jax
import numpy as np

from jaxdata import _leaks
from jaxdata._adapters import conversion
from jaxdata._adapters.adapt import adapt
from jaxdata._adapters.arrays import Arrays, Range, Windows
from jaxdata._adapters.base import Skipped
from jaxdata._adapters.generator import Generator
from jaxdata._adapters.stream import Stream
from jaxdata._cache.cached import cache, load, save
from jaxdata._device.sharding import Target, normalize
from jaxdata._elements import libraries, trees
from jaxdata._elements.padding import Known, Padding
from jaxdata._elements.trees import Spec, Tree
from jaxdata._iterator import explain, specs, streams
from jaxdata._iterator.iterator import Iterator, element_at
from jaxdata._storage import paths
from jaxdata._storage.file_sets import matching
from jaxdata._threads import concurrency
from jaxdata._verbs import checks, recipes
from jaxdata._verbs.batch import Batch, PaddedBatch, PadRows
from jaxdata._verbs.batch_by import batch_by
from jaxdata._verbs.bucket import Buckets
from jaxdata._verbs.concatenate import concatenate
from jaxdata._verbs.decode import decode
from jaxdata._verbs.device_decode import on_device
from jaxdata._verbs.encode import encode, vocabulary
from jaxdata._verbs.enumerate import Enumerate
from jaxdata._verbs.field import OneField
from jaxdata._verbs.filter import Filter
from jaxdata._verbs.function import Function
from jaxdata._verbs.generate import Generate, is_generated
from jaxdata._verbs.host_map import BatchedMap, HostMap
from jaxdata._verbs.ignore_errors import IgnoreErrors
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.lanes import in_lanes
from jaxdata._verbs.map import DeviceMap, batching
from jaxdata._verbs.mixture import mix
from jaxdata._verbs.pack.layout import RowLayout
from jaxdata._verbs.pack.stored import pack
from jaxdata._verbs.pad_to import PadTo
from jaxdata._verbs.prefetch import Prefetch, PrefetchToDevice
from jaxdata._verbs.read import Read
from jaxdata._verbs.repeat import repeat
from jaxdata._verbs.repeat_each import RepeatEach
from jaxdata._verbs.sample import sample
from jaxdata._verbs.shuffle import shuffle
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Randomness, Stage
from jaxdata._verbs.unbatch import Unbatch
from jaxdata._verbs.windows import windows
from jaxdata._verbs.zip import Zip
from jaxdata._workers.verb import on_workers
from jaxdata.io import _arguments as image_arguments
from jaxdata.io._arguments import Method

T = TypeVar("T")
INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2
# tf.data uses the number of cores, which would make the order depend on the machine.
_DEFAULT_CYCLE = 16
_LONGEST_CYCLE = 4096
_LONGEST_ROW = 1 << 28


class Dataset:
    """A pipeline of elements. Each step returns a new Dataset, and leaves this one unchanged.

    An element is a pytree of dicts, tuples and namedtuples. A list counts as one array.

    >>> ds = Dataset.range(10).map(lambda x: x * x).batch(4)
    >>> [batch.tolist() for batch in ds]
    [[0, 1, 4, 9], [16, 25, 36, 49], [64, 81]]
    """

    def __init__(self, stage: Stage) -> None:
        if not isinstance(stage, Stage):
            raise TypeError(
                "A Dataset comes from a source, such as jd.load(name) or "
                "jd.Dataset.from_tensor_slices(arrays)."
            )
        self._stage = stage

    # Sources.

    @staticmethod
    def from_tensor_slices(tree: Tree) -> "Dataset":
        """One element for each row of the arrays or lists in `tree`.

        The data is copied, so later changes have no effect. A memmap, or an array of over a tenth
        of RAM, is read in place instead.

        >>> Dataset.from_tensor_slices({"x": [[1.0, 2.0], [3.0, 4.0]], "name": ["a", "b"]})
        <Dataset: 2 elements of {'name': text[], 'x': float32[2]}>
        """
        return Dataset(Read(Arrays(conversion.slices(tree), "from_tensor_slices")))

    @staticmethod
    def from_tensors(tree: Tree) -> "Dataset":
        """A Dataset whose one element is a copy of `tree`."""
        return Dataset(Read(Arrays(conversion.single(tree), "from_tensors")))

    @staticmethod
    def range(*bounds: int, output_type: Any = np.int64) -> "Dataset":
        """The numbers of Python's `range(*bounds)`. They are never stored."""
        numbers = builtins.range(*(checks.integer(n, "A bound of range") for n in bounds))
        dtype = np.dtype(output_type)
        if dtype.kind not in "iuf":
            raise TypeError(f"output_type must be an integer or float dtype. Got {dtype}.")
        return Dataset(Read(Range(numbers, dtype)))

    @staticmethod
    def from_source(
        source: Any,
        *,
        num_parallel_calls: int | None = 1,
        dtypes: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """The records of a `jd.Source`, or the items of anything with `__len__` and `__getitem__`.

        Batches are read with `__getitems__` if it exists. One thread reads at a time. If the object
        is thread-safe, raise `num_parallel_calls`, or a Source's `max_readers`. A pandas Series is
        read by position, and a DataFrame gives a dict for each row.

        A Hugging Face dataset with no transform gives its records as `read_parquet` does, and
        takes its `dtypes` and `fill`. Its images and sound are decoded as usual. An iterable one
        is a stream.
        """
        if isinstance(source, Dataset):
            return source
        if libraries.is_instance(source, "pandas", "DataFrame"):  # Its items are its columns.
            return Dataset.from_tensor_slices(dict(source))
        readers = checks.threads(num_parallel_calls) or checks.AUTOTUNE
        readers = concurrency.most_threads() if readers == checks.AUTOTUNE else readers
        adapted = adapt(source, readers, dtypes, fill)
        return Dataset(Generate(adapted) if isinstance(adapted, Stream) else Read(adapted))

    @staticmethod
    def load(path: paths.Path, *, storage_options: paths.Options = None) -> "Dataset":
        """Opens what `save` wrote to a folder or a URL, as indexed data. It needs no other file.

        From a store, only the rows that are asked for are fetched.
        """
        return Dataset(load(path, storage_options))

    @staticmethod
    def list_files(
        file_pattern: paths.Paths,
        shuffle: bool | None = None,
        seed: Any = None,
        *,
        storage_options: paths.Options = None,
    ) -> "Dataset":
        """The names that match a glob, a URL or a list of them, as text. They are listed once.

        As in tf.data, they are shuffled in each epoch. `shuffle=False` sorts a glob's matches. Each
        name carries `storage_options` to the reader or decoder that opens it.
        """
        names = matching(file_pattern, storage_options)
        listed = Dataset(Read(Arrays(conversion.slices(names), "list_files")))
        wanted = shuffle is None or checks.flag(shuffle, "shuffle")
        return listed.shuffle(seed=seed) if wanted else listed

    @staticmethod
    def zip(*datasets: Any) -> "Dataset":
        """Joins Datasets side by side, to the length of the shortest.

        Pass them as arguments, or as one tuple or dict, which gives the elements its structure.
        """
        tree = datasets[0] if len(datasets) == 1 else datasets
        parts, treedef = jax.tree.flatten(tuple(tree) if isinstance(tree, list) else tree)
        if not parts:
            raise ValueError("zip needs at least one Dataset.")
        return Dataset(Zip(tuple(Dataset._stage_of(part, "zip") for part in parts), treedef))

    @staticmethod
    def from_windows(array: Tree, size: int, stride: int = 1) -> "Dataset":
        """Windows of `size` rows, one every `stride`, over an array or a tree of them.

        Arrays and memmaps are not copied, so leave them unchanged. Only whole windows are given.
        Over a Dataset of stored arrays, as from `read_tokens`, each window lies within one of them.

        >>> [window.tolist() for window in Dataset.from_windows(np.arange(6), 3, 2)]
        [[0, 1, 2], [2, 3, 4]]
        """
        size, stride = checks.integer(size, "size", 1), checks.integer(stride, "stride", 1)
        if isinstance(array, Dataset):
            return Dataset(windows(array._stage, size, stride))
        return Dataset(Read(Windows(conversion.series(array, size), size, stride)))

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
        return Dataset(Generate(Generator(generator, tuple(args), output_signature)))

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence["Dataset"],
        weights: Any = None,
        seed: Any = None,
        stop_on_empty_dataset: bool = False,
    ) -> "Dataset":
        """Mixes Datasets at random, in proportion to `weights`. Each keeps its own order.

        When one runs out, the mixture warns and goes on with the others, unless
        `stop_on_empty_dataset` ends it. If all the parts are indexed, so is the mixture.

        A schedule such as `{0: [9, 1], 50_000: [1, 1]}` changes the weights at those positions,
        which count the mixture's elements. Each part goes on from where it was.
        """
        if not isinstance(datasets, list | tuple):
            raise TypeError(f"Pass a list of Datasets. Got {type(datasets).__name__}.")
        parts = [Dataset._stage_of(part, "sample_from_datasets") for part in datasets]
        stops = checks.flag(stop_on_empty_dataset, "stop_on_empty_dataset")
        return Dataset(specs.checked(mix(parts, weights, seed, stops)))

    # Verbs that keep indexed data indexed.

    def map(
        self,
        fn: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        host: bool = False,
        batched: bool = False,
    ) -> Self:
        """Applies `fn` to each element. A tuple is spread over its arguments.

        `fn` is traced by JAX when it is first needed, and runs on the device in one program with
        the maps around it. With `host=True` it may be any Python, and gets NumPy values. The order
        is always kept, so `deterministic` is ignored.

        By default no two host functions run at once, except within `jaxdata.io`'s decoders, which
        use every core. `num_parallel_calls=1` is a plain loop. A higher number or `AUTOTUNE` runs
        `fn` on that many threads with no lock, so it must be thread-safe.

        With `batched=True` a host function gets the columns of about a thousand elements, or
        fewer if they are large, and returns as many rows. Text and rows of unequal length are
        lists, and the rest are arrays. Which elements come together varies, so a row's result must
        not depend on the others.

        >>> texts = Dataset.from_tensor_slices(["a bc", "def"])
        >>> lengths = lambda texts: [[len(word) for word in text.split()] for text in texts]
        >>> [row.tolist() for row in texts.map(lengths, host=True, batched=True)]
        [[1, 2], [3]]
        """
        if checks.flag(batched, "batched"):
            if not checks.flag(host, "host"):
                raise ValueError("batched=True needs host=True. A device map is batched for you.")
            function, threads = checks.function(fn, "map"), checks.threads(num_parallel_calls)
            return self._with(BatchedMap(self._stage, Function(function), None, threads))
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

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: Any = None,
        reshuffle_each_iteration: bool | None = True,
    ) -> Self:
        """Permutes the elements, anew in each epoch.

        Indexed data is permuted as a whole, and ignores `buffer_size`. After `repeat`, each
        repetition is permuted separately. A stream goes through a buffer of that many elements.
        """
        size = checks.count(buffer_size, "buffer_size")
        given = reshuffle_each_iteration
        again = given is None or checks.flag(given, "reshuffle_each_iteration")
        return self._with(shuffle(self._stage, size, seed, again))

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        pad_remainder: bool = False,
        lanes: int | None = None,
    ) -> Self:
        """Stacks `batch_size` elements on a new first axis. The size counts all devices.

        The last batch may be short. `drop_remainder` leaves it out. `pad_remainder` fills it with
        copies of a real row, and adds to every batch a bool `valid` that is False for the copies.
        That is a new key in a dict, or else the last item of a tuple.

        `lanes` makes that many copies of the earlier steps. Each has its own share of the files or
        records, and supplies an equal part of every batch. A host runs only the lanes that its
        devices need. The pipeline must repeat without end, unless `pad_remainder` is set.

        >>> import jaxdata as jd
        >>> x, valid = jd.Dataset.range(3).batch(4, pad_remainder=True)[0]
        >>> x.tolist(), valid.tolist()
        ([0, 1, 2, 2], [True, True, True, False])
        """
        size = checks.integer(batch_size, "batch_size", 1)
        drop, pad = checks.remainder(drop_remainder, pad_remainder)
        checks.threads(num_parallel_calls)
        if lanes is None:
            return self._with(Batch(self._stage, size, drop, pad))
        return self._with(in_lanes(self._stage, size, drop, pad, checks.integer(lanes, "lanes", 1)))

    def batch_by(
        self,
        groups: Any,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        pad_remainder: bool = False,
        padded_shapes: Any = None,
        padding_values: Any = None,
    ) -> Self:
        """Batches together only elements of one group, such as an aspect ratio or a length.

        The result is indexed, so it has a `len`, and each host reads only its own rows. Call it
        after `shuffle` and before `repeat`. An epoch's order takes 8 bytes for each element.

        Args:
            groups: An integer for each record of the source, in the source's order.
            drop_remainder, pad_remainder: As in `batch`, for the last batch of each group.
            padded_shapes: A list or a dict, with what `padded_batch` takes for each group. Without
                it, the rows of a group must have one shape.
            padding_values: As in `padded_batch`.

        >>> import jaxdata as jd
        >>> [batch.tolist() for batch in jd.Dataset.range(5).batch_by([0, 1, 1, 0, 1], 2)]
        [[1, 2], [0, 3], [4]]
        """
        stage = checks.indexed(self._stage, "batch_by")
        size = checks.integer(batch_size, "batch_size", 1)
        drop, pad = checks.remainder(drop_remainder, pad_remainder)
        how = Padding(padded_shapes, padding_values)
        return self._with(batch_by(stage, groups, size, drop, pad, how, self._likely))

    def repeat_each(self, count: int) -> Self:
        """Gives each element `count` times in a row. Later random maps give each copy a new key.

        >>> import jaxdata as jd
        >>> [int(n) for n in jd.Dataset.range(2).repeat_each(2)]
        [0, 0, 1, 1]
        """
        return self._with(RepeatEach(self._stage, checks.integer(count, "count", 1)))

    def repeat(self, count: int | None = None) -> Self:
        """Repeats the elements `count` times, or endlessly, with new random draws each time."""
        return self._with(repeat(self._stage, checks.count(count, "count")))

    def take(self, count: int) -> Self:
        """The first `count` elements, or all with -1."""
        stop = checks.count(checks.integer(count, "count"), "count")
        return self._with(Slice(self._stage, "take", stop=stop))

    def skip(self, count: int, *, allow_overlap: bool = False) -> Self:
        """All but the first `count` elements, which are not read. -1 skips all.

        Like `shard`, it is an error after a changing order, unless the data is repeated.
        """
        start = checks.count(checks.integer(count, "count"), "count")
        allow = checks.flag(allow_overlap, "allow_overlap")
        return self._with(_leaks.skip(self._stage, start, allow))

    def shard(self, num_shards: int, index: int, *, allow_overlap: bool = False) -> Self:
        """Every `num_shards`-th element, from `index` on.

        After an order that changes with the epoch or has no seed, shards would overlap. That is
        an error, unless `allow_overlap` is set. So shard first, and then shuffle.
        """
        shards = checks.integer(num_shards, "num_shards", 1)
        index = checks.integer(index, "index", 0)
        allow = checks.flag(allow_overlap, "allow_overlap")
        return self._with(_leaks.shard(self._stage, shards, index, allow))

    def split(
        self, *fractions: float, seed: Any = None, allow_overlap: bool = False
    ) -> tuple[Self, ...]:
        """Divides the data into fixed parts, which are contiguous, or random if there is a seed.

        Parts that could overlap are an error, as after `repeat`, oversampling or a shuffle with no
        seed. Overlapping windows are split in order, and a part leaves out those that reach into
        the previous one. `allow_overlap=True` turns both rules off.

        >>> import jaxdata as jd
        >>> [len(part) for part in jd.Dataset.range(10).split(0.8, 0.2, seed=0)]
        [8, 2]
        """
        allow = checks.flag(allow_overlap, "allow_overlap")
        return tuple(map(self._with, _leaks.split(self._stage, fractions, seed, allow)))

    def select(self, indices: Any, *, allow_overlap: bool = False) -> Self:
        """The elements at `indices`, in that order, or those where a bool mask is True.

        Like `shard`, it is an error after a changing order.
        """
        allow = checks.flag(allow_overlap, "allow_overlap")
        return self._with(_leaks.select(self._stage, indices, allow))

    def sample(self, weights: Any, *, seed: Any = None) -> Self:
        """Draws `len(self)` elements with replacement, each with a chance that follows its weight.

        To balance classes, give each example `1 / np.bincount(labels)[labels]`.
        """
        return self._with(sample(self._stage, weights, seed))

    def concatenate(self, dataset: "Dataset") -> Self:
        """These elements, then those of `dataset`, which have the same fields and dtypes."""
        second = self._stage_of(dataset, "concatenate")
        return self._with(specs.checked(concatenate(self._stage, second)))

    def enumerate(self, start: int = 0) -> Self:
        """Pairs each element with a running number."""
        return self._with(Enumerate(self._stage, checks.integer(start, "start")))

    def apply(self, fn: Callable[[Self], T]) -> T:
        """Returns `fn(self)`, so that your own function can be a step."""
        return checks.function(fn, "apply")(self)

    def cache(self, path: Any = None, *, version: Any = None) -> Self:
        """Runs the earlier steps once, when first needed, and keeps the results as indexed data.

        Args:
            path: A local folder to keep them in, for later runs too. None keeps them in memory.
            version: A number or text. Changes in code and local files are noticed. Give a new value
                after any other change, such as to a remote database.
        """
        return self._with(cache(self._stage, path, version))

    def save(
        self, path: paths.Path, *, version: Any = None, storage_options: paths.Options = None
    ) -> "Dataset":
        """Writes the elements as Arrow files now, and returns them as `Dataset.load` would.

        Only the parts that the folder lacks are built, so a killed call goes on where it stopped.
        Processes that make the same call share the work.

        Args:
            path: A folder or a URL that is new or empty, or was written by `save`.
            version: As for `cache`.
            storage_options: For a URL, as in fsspec.
        """
        return Dataset(save(self._stage, path, version, storage_options, _leaks.saved_overlap))

    def on_workers(self, address: str | None = None, *, workers: int | None = None) -> Self:
        """Runs the earlier reads and host maps in other processes. The batches stay the same.

        Plain Python can then use every core. Device maps still run on this process's devices.

        Args:
            address: `host:port`, as `jaxdata serve` prints it, or that of any Ray cluster's head.
                That needs the extra `ray`. None uses processes on this machine, or the Ray that
                the program has joined.
            workers: How many may work for this iterator at once. None means one for each core.
        """
        return self._with(on_workers(self._stage, address, workers))

    def prefetch(self, buffer_size: int | None = checks.AUTOTUNE) -> Self:
        """Keeps at least `buffer_size` elements ready. Iteration always prefetches."""
        return self._with(Prefetch(self._stage, _ahead(buffer_size, "buffer_size")))

    def prefetch_to_device(
        self, sharding: Any = None, size: int = 2, *, resident: bool | None = None
    ) -> Self:
        """Delivers arrays only, on the given devices, at least `size` elements ahead.

        Text goes to the iterator's `host_fields` instead.

        Args:
            sharding: A Device, a Sharding, a Mesh of one axis, or a dict or tuple of those with
                one for each field. Scalars are replicated. None is the default device.
            size: How many elements to keep ready.
            resident: Whether the source is kept on the devices. None keeps it there if, with the
                other resident sources, it takes at most a tenth of a device's memory.
        """
        resident = None if resident is None else checks.flag(resident, "resident")
        wanted = normalize(sharding)
        return self._with(PrefetchToDevice(self._stage, _ahead(size, "size"), wanted, resident))

    def vocabulary(self, field: str, *, max_size: int | None = None) -> list[Any]:
        """The distinct values of a field, sorted, for `encode`. It reads the field once.

        Missing values, which are empty text, NaN and NaT, are left out. Dates are given as text.

        Args:
            field: Its name. `"a/b"` is a nested one, and `"0/b"` one in a tuple's first item.
            max_size: Keeps only this many of the most frequent.
        """
        most = None if max_size is None else checks.integer(max_size, "max_size", 1)
        return vocabulary(self._stage, field, most, streams.blocks)

    def encode(self, fields: Mapping[str, Sequence[Any] | int]) -> Self:
        """Replaces categories with int32 ids, by a vocabulary or a count of hash buckets.

        With `n` words or buckets, ids run from 0 to `n - 1`, and what is unknown or missing is
        `n`. So an embedding needs `n + 1` rows. Numbers count as their text: 7, 7.0 and "7" are
        one category. A bucket is the 8-byte BLAKE2b digest of the UTF-8, little-endian, modulo
        `n`, on every machine. It is fastest before any map, where a table can stay on the device.

        >>> import jaxdata as jd
        >>> ds = jd.Dataset.from_tensor_slices({"city": ["Oslo", "Lima", "", "Rome"]})
        >>> cities = ds.take(3).vocabulary("city")
        >>> cities, ds.encode({"city": cities}).batch(4)[0]["city"].tolist()
        (['Lima', 'Oslo'], [1, 0, 2, 2])
        """
        return self._with(encode(self._stage, fields))

    # Verbs for images.

    def decode_images(
        self,
        size: Sequence[int] | None = None,
        *,
        channels: int | None = 3,
        fit: Literal["stretch", "crop", "pad"] = "stretch",
        crop_fraction: float = 1.0,
        short_side: int | None = None,
        method: Method = "bilinear",
        fill: float | Sequence[float] = 0,
        mask_fill: float = 0,
        dtype: Any = "uint8",
        upright: bool = True,
        fields: Mapping[str, Any] | None = None,
        jpeg_quality: int | None = None,
        host: bool = True,
    ) -> Self:
        """Decodes `"image"`, which is a path, a file's bytes or pixels, and moves its annotations.

        It has the arguments and results of `jaxdata.io.decode_image`, but works on a batch at a
        time. An element may also be an image alone, or `(image, label)`.

        Args:
            fields: Further fields to move or keep, as the arguments of `augment.with_fields`:
                `{"masks": ["labels"], "keep": ["original"]}`.
            jpeg_quality: From 1 to 100. The image is given as a JPEG file again, so that a cache
                of it takes about a tenth of the disk. Masks stay exact.
            host: False makes the resizing part of the compiled program, and lets pixels that are
                in memory or in a cache stay on the device. Only pixels differ: by 3 levels at most,
                or with the extra `nvjpeg` by about a level on average.

        >>> import jaxdata as jd
        >>> files = jd.Dataset.from_tensor_slices({"image": [b"P5 2 1 255 ab"] * 3})
        >>> files.decode_images((4, 4), fit="pad").batch(3)[0]["image"].shape
        (3, 4, 4, 3)
        """
        decoder = image_arguments.fitting(
            size,
            channels=channels,
            fit=fit,
            crop_fraction=crop_fraction,
            short_side=short_side,
            method=method,
            fill=fill,
            mask_fill=mask_fill,
            dtype=dtype,
            upright=upright,
        )
        quality = image_arguments.jpeg_quality(jpeg_quality, decoder)
        stage = decode(self._stage, decoder, fields, jpeg_quality=quality)
        return self._with(stage if image_arguments.flag(host, "host") else on_device(stage))

    def decode_random_crops(
        self,
        size: Sequence[int] | Sequence[Sequence[int] | Mapping[str, Any]],
        *,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        method: Method = "bilinear",
        seed: Any = None,
        channels: int | None = 3,
        dtype: Any = "uint8",
        upright: bool = True,
        fields: Mapping[str, Any] | None = None,
        host: bool = True,
    ) -> Self:
        """Like `decode_images`, but resizes a random window, which is new in each epoch.

        Windows are drawn as by `jaxdata.io.decode_random_resized_crop`, which has the same
        arguments. They depend only on the seed, the epoch, the position and the image's size.

        Args:
            size: The result's (height, width), or a list of views that one decode serves. A view
                is a size, or a dict with a "size" and, if it has its own, a "scale" and a "ratio".
                Each element then becomes a tuple, with a whole element for each view.

        >>> import jaxdata as jd
        >>> files = jd.Dataset.from_tensor_slices({"image": [b"P5 40 30 255 " + bytes(1200)]})
        >>> views = [(16, 16), {"size": (8, 8), "scale": (0.05, 0.4)}]
        >>> [view["image"].shape for view in files.decode_random_crops(views, seed=0)[0]]
        [(16, 16, 3), (8, 8, 3)]
        """
        views = image_arguments.views(size)
        decoder = image_arguments.cropping(
            views or [size],
            scale,
            ratio,
            channels=channels,
            method=method,
            dtype=dtype,
            upright=upright,
        )
        stage = decode(self._stage, decoder, fields, checks.randomness(seed), bool(views))
        return self._with(stage if image_arguments.flag(host, "host") else on_device(stage))

    # Verbs for sequences of unequal length.

    def pad_to(
        self, lengths: Mapping[str, int] | int, *, value: Any = 0, cut: bool = False
    ) -> Self:
        """Pads or truncates fields on their first axis, and adds a bool `<field>_valid` for each.

        `"objects/bbox"` names a nested field. A dict's name covers all its fields, and tfds'
        `objects` gets `objects["bbox_valid"]`. For bare arrays pass one length, and get pairs.
        For a dict with "boxes", one length pads every per-object field, and adds "boxes_valid".
        More boxes, keypoints or masks than fit are an error, unless `cut` is True.

        >>> import jaxdata as jd
        >>> ds = jd.Dataset.from_tensor_slices({"ids": [[7], [1, 2, 3]]}).pad_to({"ids": 2})
        >>> [(e["ids"].tolist(), e["ids_valid"].tolist()) for e in ds]
        [([7, 0], [True, False]), ([1, 2], [True, True])]
        """
        if not isinstance(lengths, Mapping):
            paths: dict[tuple[str, ...], int] = {(): _length(lengths)}
        elif lengths and all(isinstance(name, str) for name in lengths):
            paths = {tuple(name.split("/")): _length(n) for name, n in lengths.items()}
        else:
            raise TypeError(f"pad_to takes a length for each field's name. Got {lengths!r}.")
        stage = PadTo(self._stage, paths, value, self._likely, checks.flag(cut, "cut"))
        return self._with(specs.checked(stage))

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        *,
        pad_remainder: bool = False,
        lanes: int | None = None,
    ) -> Self:
        """Like `batch`, but pads each axis to the longest in the batch, or to `padded_shapes`.

        `padded_shapes` and `padding_values` are one for all fields, or shaped like an element.
        A shape is a list with a size or None for each axis. A longer row is an error.
        `pad_remainder` and `lanes` are as in `batch`, and need a size for each axis that varies.
        """
        size = checks.integer(batch_size, "batch_size", 1)
        drop = checks.flag(drop_remainder, "drop_remainder")
        how = Padding(padded_shapes, padding_values)
        if lanes is None and not checks.flag(pad_remainder, "pad_remainder"):
            return self._with(PaddedBatch(self._stage, size, drop, False, how, self._likely))
        padded = self._with(PadRows(self._stage, how, self._likely))
        return padded.batch(size, drop, pad_remainder=pad_remainder, lanes=lanes)

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
    ) -> Self:
        """Gives a stream of padded batches, each with elements of similar length.

        Bucket `i` takes the lengths from boundary `i - 1` up to, but not including, boundary `i`.
        `element_length_func` is Python, and gets NumPy. With `pad_to_bucket_boundary`, a bucket
        pads to its boundary less one, so that a jitted step compiles once for each bucket. Fields
        of a fixed size are not padded.
        """
        boundaries = tuple(checks.integer(n, "A boundary", 1) for n in bucket_boundaries)
        sizes = tuple(checks.integer(n, "A batch size", 1) for n in bucket_batch_sizes)
        how = Padding(padded_shapes, padding_values)
        stage = Buckets(
            self._asked("length", element_length_func, True),
            boundaries,
            sizes,
            None if checks.flag(no_padding, "no_padding") else how,
            checks.flag(pad_to_bucket_boundary, "pad_to_bucket_boundary"),
            checks.flag(drop_remainder, "drop_remainder"),
            self._likely,
            functools.partial(_known, self._stage),
        )
        return self._with(stage)

    def pack(
        self,
        length: int | Mapping[str, int],
        *,
        whole: bool = False,
        too_long: Literal["error", "cut", "drop"] = "error",
        padding_values: Any = None,
    ) -> Self:
        """Packs documents end to end into rows of `length`, or keeps each of them `whole`.

        Elements are sequences, which become the field `tokens`, or dicts of sequences and numbers.
        A number is repeated for each token of its document. Each row gains `segment_ids`, which
        count its pieces from 1 and are 0 in padding, and `positions`, from 0 in each piece.

        The result is indexed if the sequences are stored, as by `cache`, with only `shuffle`,
        `repeat` and fixed subsets between. Otherwise it is a stream.

        Args:
            length: A number, if a document's sequences are equally long. Otherwise a dict with a
                length for each, and `"chosen"` then gains `chosen_segment_ids` and so on.
            whole: True never divides a document. It reorders them to leave little padding.
            too_long: With `whole`, `"cut"` keeps the start of a document that fits no row, and
                `"drop"` leaves it out. The iterator's `stats()` counts them.
            padding_values: One for all fields, or a dict such as `{"labels": -100}`. By default 0.

        >>> import jaxdata as jd
        >>> documents = jd.Dataset.from_tensor_slices([[1, 2], [3, 4, 5], [6]])
        >>> [row["tokens"].tolist() for row in documents.pack(4)]
        [[1, 2, 3, 4], [5, 6, 0, 0]]
        >>> sorted(row["tokens"].tolist() for row in documents.pack(4, whole=True))
        [[1, 2, 0, 0], [3, 4, 5, 6]]
        """
        each = isinstance(length, Mapping) and {n: _length(length[n]) for n in sorted(length)}
        whole = checks.flag(whole, "whole")
        layout = RowLayout(each or _length(length), whole, too_long, copy.copy(padding_values))
        return self._with(pack(self._stage, layout))

    # Verbs that make a stream.

    def filter(self, fn: Callable[..., Any], *, host: bool = False) -> Self:
        """Keeps the elements for which `fn` gives True. `fn` is run as `map` would run it."""
        return self._with(Filter(self._asked("filter", fn, host), stops=False))

    def take_while(self, fn: Callable[..., Any], *, host: bool = False) -> Self:
        """Ends before the first element for which `fn` gives False."""
        return self._with(Filter(self._asked("take_while", fn, host), stops=True))

    def ignore_errors(self) -> Self:
        """Leaves out the elements for which an earlier read or map raises.

        It warns, and counts them in the iterator's `stats()["ignored_errors"]`. Call it before
        `batch`, or a bad example takes its batch with it.
        """
        return self._with(IgnoreErrors(self._stage))

    def unbatch(self) -> Self:
        """Splits each element along its first axis."""
        return self._with(Unbatch(self._stage))

    def flat_map(self, fn: Callable[..., Any]) -> Self:
        """Joins the Datasets that `fn` returns, one per element. `fn` is Python, and gets NumPy."""
        return self._nested("flat_map", fn, 1, None)

    def interleave(
        self,
        fn: Callable[..., Any],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> Self:
        """Like `flat_map`, but takes `block_length` elements in turn from `cycle_length` Datasets.

        By default that is 1 from each of 16. All the open ones are read ahead.
        """
        checks.threads(num_parallel_calls)
        cycle = checks.count(cycle_length, "cycle_length")
        if cycle is not None and not 1 <= cycle <= _LONGEST_CYCLE:
            raise ValueError(f"cycle_length must be from 1 to {_LONGEST_CYCLE}. Got {cycle}.")
        block = 1 if block_length is None else checks.integer(block_length, "block_length", 1)
        return self._nested("interleave", fn, cycle or _DEFAULT_CYCLE, block)

    def _nested(self, verb: str, fn: Any, cycle: int, block: int | None) -> Self:
        function = Function(checks.function(fn, verb))
        notes = (functools.partial(_leaks.noted, function),) if is_generated(self._stage) else ()
        random = checks.randomness(None)
        return self._with(Interleave(self._stage, function, cycle, block, random, notes))

    # Running it, and looking at it.

    def __iter__(self) -> Iterator:
        """Starts the next epoch. Leaves are `jax.Array`s, and NumPy object arrays for text."""
        return Iterator(self._stage, recipes.next_epoch(self._stage), 0, numpy=False)

    def as_numpy_iterator(self) -> Iterator:
        """Starts the next epoch, in NumPy."""
        return Iterator(self._stage, recipes.next_epoch(self._stage), 0, numpy=True)

    def iterator(self, epoch: int = 0, start: int = 0) -> Iterator:
        """Gives epoch `epoch` from element `start` on, and leaves the epoch counter alone."""
        epoch, start = checks.integer(epoch, "epoch", 0), checks.integer(start, "start", 0)
        length = self._stage.length
        if length is not None and start > length:
            raise ValueError(f"start is {start}, but an epoch has only {length} elements.")
        return Iterator(self._stage, epoch, start, numpy=False)

    def __getitem__(self, key: int | str) -> Any:
        """`ds[k]` is element `k` of epoch 0, and `ds["image"]` is the Dataset of one field."""
        if isinstance(key, slice):
            raise TypeError("A Dataset takes no slice. Use take, skip, select or split.")
        if not isinstance(key, str):
            return element_at(self._stage, checks.integer(key, "An index"))
        return self._with(specs.checked(OneField(self._stage.only(key), key)))

    def __len__(self) -> int:
        if self._stage.endless:
            raise TypeError("This dataset never ends, so it has no len(). See cardinality().")
        if self._stage.length is None:
            raise TypeError("A stream has no len(), since it is not known. cache() gives it one.")
        return self._stage.length

    def __bool__(self) -> bool:
        return True

    def cardinality(self) -> int:
        """The number of elements, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`."""
        if self._stage.length is None:
            return INFINITE_CARDINALITY if self._stage.endless else UNKNOWN_CARDINALITY
        return self._stage.length

    @property
    def element_spec(self) -> Tree:
        """An element with `.shape` and `.dtype` in place of each array. None is a size that varies.

        To learn what a host map gives, it is run on the first and the last element.
        """

        def public(spec: Spec) -> Any:
            fixed = trees.is_numeric(spec.dtype) and None not in spec.shape
            return jax.ShapeDtypeStruct(spec.shape, spec.dtype) if fixed else spec

        return jax.tree.map(public, self._spec())

    def _spec(self) -> Tree:
        element = specs.element(self._stage)
        if Target.of(self._stage, numpy=True).arrays_only:
            return trees.prune(element, lambda spec: trees.is_numeric(spec.dtype))
        return element

    @property
    def class_names(self) -> list[str] | None:
        """The name of each label, if the sources have names and agree."""
        return self._of_sources("class_names")

    @property
    def category_ids(self) -> list[Any] | None:
        """COCO's own id for each label, if the data comes from `read_coco`."""
        return self._of_sources("category_ids")

    @property
    def flip_pairs(self) -> list[tuple[int, int]] | None:
        """The joints that swap in a mirror image, where the sources' annotations say so."""
        return self._of_sources("flip_pairs")

    def _of_sources(self, name: str) -> list[Any] | None:
        told = recipes.class_names(self._stage, name)
        return None if told is None else list(told)

    @property
    def skipped(self) -> list[Skipped]:
        """What `skip_bad=True` left out, each with `.where` and `.reason`."""
        return recipes.skipped(self._stage)

    def explain(self) -> str:
        """Says what runs where, and why. It reads and compiles as the first `next()` would."""
        return explain.explain(self._stage)

    def __repr__(self) -> str:
        size = "endless" if self._stage.is_stream and self._stage.endless else "a stream"
        try:
            if not self._stage.is_stream:
                length = self._stage.length
                size = "endless" if length is None else f"{length:,} element{'s' * (length != 1)}"
            return f"<Dataset: {size} of {self._spec()}>"
        except Exception as error:
            return f"<Dataset: {size}, whose element_spec raises {type(error).__name__}>"

    def _repr_html_(self) -> str | None:
        """A table for notebooks. With None they show `repr`, which names the error."""
        size, _, fields = repr(self).removeprefix("<Dataset: ").partition(" of ")
        return explain.as_html(self._stage, size, self._spec()) if fields else None

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        # NumPy would otherwise fetch the elements one by one, even endlessly.
        raise TypeError(
            "A Dataset is not an array. For all of it at once, use "
            "next(ds.batch(len(ds)).as_numpy_iterator())."
        )

    def _with(self, stage: Stage) -> Self:
        return type(self)(stage)

    @property
    def _likely(self) -> Callable[[], Tree]:
        """Padding asks for the specs of an element only when it meets nothing but empty lists."""
        return functools.partial(specs.likely, self._stage)

    def _map(self, verb: str, fn: Any, host: Any, random: Randomness | None, threads: Any) -> Self:
        host, threads = checks.flag(host, "host"), checks.threads(threads)
        function = Function(checks.function(fn, verb), traced=not host)
        function.batching = batching(self._stage)
        if host:
            return self._with(HostMap(self._stage, function, random, threads))
        return self._with(DeviceMap(self._stage, function, random))

    def _asked(self, verb: str, fn: Any, host: Any) -> Stage:
        """Pairs of each element and what `fn` says of it."""
        function = Function(checks.function(fn, verb), verb, traced=not checks.flag(host, "host"))
        return (HostMap if host else DeviceMap)(self._stage, function)

    @staticmethod
    def _stage_of(dataset: Any, verb: str) -> Stage:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"{verb} takes Datasets. Got {type(dataset).__name__}. "
                "Make one with Dataset.from_tensor_slices."
            )
        return dataset._stage


def _ahead(size: Any, name: str) -> int:
    number = checks.count(size, name)
    return checks.DEFAULT_PREFETCH if number is None else number


def _known(stage: Stage) -> Known:
    if (declared := specs.declared(stage)) is not None:
        return Known(declared, certain=True)
    return Known(None if is_generated(stage) else specs.sampled(stage))


def _length(value: Any) -> int:
    length = checks.integer(value, "A length", 1)
    if length > _LONGEST_ROW:
        raise ValueError(f"A length must be at most 2**28. Got {length}.")
    return length
