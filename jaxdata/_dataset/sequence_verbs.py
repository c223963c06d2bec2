"""The verbs for sequences of unequal length."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from jaxdata._dataset import inputs
from jaxdata._dataset.reading import Readable
from jaxdata._iterator import specs
from jaxdata._verbs import checks, packing, padding, streams
from jaxdata._verbs.pad_to import PadTo
from jaxdata._verbs.stages import Stage

_LONGEST_ROW = 1 << 28


class SequenceVerbs(Readable):
    def _specs(self) -> Callable[[], Any]:
        return functools.partial(specs.likely, self._stage)

    def pad_to(
        self, lengths: Mapping[str, int] | int, *, value: Any = 0, cut: bool = False
    ) -> Self:
        """Pads or cuts fields along their first axis, and adds a bool `<field>_valid` for each.

        `"objects/bbox"` names a nested field. A dict's name covers all its fields, and tfds'
        `objects` gets `objects["bbox_valid"]`. For bare arrays pass one length, and get pairs.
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
        stage = PadTo(self._stage, paths, value, self._specs(), checks.flag(cut, "cut"))
        if specs.is_cheap(stage):
            specs.of(stage, False)
        return self._with(stage)

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
    ) -> Self:
        """Like `batch`, but pads each axis to the longest in the batch, or to `padded_shapes`.

        `padded_shapes` and `padding_values` are one for all fields, or shaped like an element.
        A shape is a list with a size or None for each axis. A longer row is an error.
        """
        size = checks.integer(batch_size, "batch_size", 1)
        drop = checks.flag(drop_remainder, "drop_remainder")
        how = padding.Padding(padded_shapes, padding_values)
        return self._with(padding.PaddedBatch(self._stage, size, drop, False, how, self._specs()))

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
        """A stream of padded batches, each of elements of like length.

        Bucket `i` takes the lengths from boundary `i - 1` up to, but not including, boundary `i`.
        `element_length_func` is Python, and gets NumPy. With `pad_to_bucket_boundary`, a bucket
        pads to its boundary less one, so that a jitted step compiles once for each bucket. Fields
        of one size keep it.
        """
        boundaries = tuple(checks.integer(n, "A boundary", 1) for n in bucket_boundaries)
        sizes = tuple(checks.integer(n, "A batch size", 1) for n in bucket_batch_sizes)
        if any(low >= high for low, high in itertools.pairwise(boundaries)):
            raise ValueError(f"bucket_boundaries must rise. Got {list(boundaries)}.")
        if len(sizes) != len(boundaries) + 1:
            raise ValueError(
                f"{len(boundaries)} boundaries make {len(boundaries) + 1} buckets, "
                f"so pass as many batch sizes. Got {len(sizes)}."
            )
        how = padding.Padding(padded_shapes, padding_values)
        stage = streams.Buckets(
            self._asked("length", element_length_func, True),
            boundaries,
            sizes,
            None if checks.flag(no_padding, "no_padding") else how,
            checks.flag(pad_to_bucket_boundary, "pad_to_bucket_boundary"),
            checks.flag(drop_remainder, "drop_remainder"),
            self._specs(),
            functools.partial(_known, self._stage),
        )
        return self._with(stage)

    def pack(self, length: int) -> Self:
        """Joins token sequences end to end, and cuts them into rows of `length`. None is lost.

        Elements are sequences, which become the field `tokens`, or dicts of sequences of one
        length. Each row gains `segment_ids`, which count its pieces from 1, and `positions`,
        which count from 0 in each piece. The last row is padded with zeros in every field.

        The result is indexed if the sequences are stored, as by `cache`, with only `shuffle`,
        `repeat` and fixed subsets between. Otherwise it is a stream.

        >>> import jaxdata as jd
        >>> first, last = jd.Dataset.from_tensor_slices([[1, 2], [3, 4, 5]]).pack(3)
        >>> first["tokens"].tolist(), first["segment_ids"].tolist(), last["segment_ids"].tolist()
        ([1, 2, 3], [1, 1, 2], [1, 1, 0])
        """
        size = _length(length)
        return self._with(
            packing.Pack.over(self._stage, size) or streams.PackStream(self._stage, size)
        )


def _known(stage: Stage) -> padding.Known:
    if (declared := specs.declared(stage)) is not None:
        return padding.Known(declared, certain=True)
    return padding.Known(None if inputs.is_generated(stage) else specs.sampled(stage))


def _length(value: Any) -> int:
    length = checks.integer(value, "A length", 1)
    if length > _LONGEST_ROW:
        raise ValueError(f"A length must be at most 2**28. Got {length}.")
    return length
