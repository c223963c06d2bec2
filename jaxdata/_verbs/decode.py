"""`decode_images` and `decode_random_crops`: the decoder of `jaxdata.io`, on whole columns."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxdata import _image_fields
from jaxdata._adapters.damage import located
from jaxdata._elements import buffers, columns, pages, trees
from jaxdata._elements.columns import Columns, LazyGather, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata._threads import concurrency
from jaxdata._threads.concurrency import Width
from jaxdata._verbs import hashing, recipes
from jaxdata._verbs.executor import Request
from jaxdata._verbs.map import batching
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Elementwise, HostWork, Randomness, Specs, Stage
from jaxdata.io import _annotations
from jaxdata.io._decoder import DecodeError, Decoder, Images, Placement
from jaxdata.io._layout import MOST_DRAWS, Random
from jaxdata.io._open import to_jpeg

_KINDS = [kind.value for kind in _image_fields.Kind]

# For one example and view: the fields that have moved with the image.
Moved = dict[str, Any]


class _Owner:
    """What the copies of one stage share, so that what is learnt of its speed serves them all."""


class Decode(HostWork, Elementwise):
    decoder: Decoder
    fields: Mapping[str, Any]
    """Arguments for `augment.with_fields`."""
    random: Randomness | None = None
    as_tuple: bool = False
    """Whether the result is a tuple, with an element for each view."""
    jpeg_quality: int | None = None
    """If set, the result is a JPEG file, and not pixels."""
    owner: _Owner = dataclasses.field(default_factory=_Owner, compare=False)

    transforms = True

    @property
    def verb(self) -> str:
        return "decode_random_crops" if self.random else "decode_images"

    def describe(self) -> str:
        sizes = [str(view.size) for view in self.decoder.views if view.size]
        if side := getattr(self.decoder.views[0], "short_side", None):
            sizes.append(f"short_side={side}")
        return f"{self.verb}({', '.join(sizes)})"

    def signature(self) -> str | None:
        return self.verb if self.random else None

    def spec(self, specs: Specs) -> Tree:
        element = specs.of(self.parent)
        self._image(element)
        if self._has_annotations(element):
            return specs.probe(self)
        images = [Spec(shape, self.decoder.dtype) for shape in self.decoder.shapes]
        images = [Spec((), np.dtype(object))] if self.jpeg_quality else images
        return self._element([_with_image(element, image) for image in images])

    def guesses(self, specs: Specs) -> bool:
        return self._has_annotations(specs.of_any(self.parent))

    def fetch(self, request: Request) -> Future:
        """Threads each decode some of the rows, straight into the batch's arrays."""
        rows, count = request.rows, len(request.rows.positions)
        limiter = request.limiter(self.owner, self.width)
        lazy = request.ask(self.parent, rows, lazy=True)
        above = request.threads.pool.submit(request.priority, self._only_image_lazy, [lazy])
        batch = self._allocate(count)
        draws = self._draws(rows) if self.random else None
        decode = request.timed("host_map_seconds", self._decode)
        ways = 1 if request.threads.pool.is_inline else self.width.pieces(count)
        pieces = [
            request.piece(functools.partial(decode, rows, draws, batch, *ends), [above], limiter)
            for ends in itertools.pairwise(count * i // ways for i in range(ways + 1))
        ]
        return request.finish(functools.partial(self._join, batch), [above, *pieces], self.owner)

    def only(self, field: str) -> Stage:
        """A label needs no decoding, if its source says beforehand that it is one."""
        root = narrow = self.parent.only(field)
        while root.selects and len(root.parents) == 1:
            root = root.parents[0]
        element = root.source.spec() if isinstance(root, Read) else None
        if self.as_tuple or not isinstance(element, dict) or field not in element:
            return self
        is_label = field != "image" and not field.endswith("_valid")
        return narrow if is_label and not self._has_annotations({field: element[field]}) else self

    @property
    def keeps_all(self) -> bool:  # type: ignore[override]
        return self.random is None

    @property
    def width(self) -> Width:
        return concurrency.width_of(self.owner, 1, concurrency.most_threads())

    def role(self) -> str:
        return f"on the host, a batch at a time, on up to {self.width.most} threads"

    def _only_image_lazy(self, given: Columns) -> Columns:
        return _with_image(columns.gathered(_with_image(given, None)), self._image(given))

    # With `host=False` these three differ.

    def _allocate(self, count: int) -> list[Any]:
        if self.jpeg_quality:
            return [[None] * count]
        return self.decoder.allocate(count, buffers.empty)

    def _fill(self, images: Any, batch: Any, randoms: Any, start: int) -> list[list[Placement]]:
        return self.decoder.decode(values(images), batch, randoms, start)

    def _column(self, made: Any, images: Any) -> Any:
        """One view's column, from its part of the batch and the column that was given."""
        stack = columns.objects if self.jpeg_quality else columns.stack_rows
        return stack(made) if isinstance(made, list) else made

    def _draws(self, rows: Rows) -> np.ndarray:
        """Fractions of shape (rows, views, MOST_DRAWS). Users' windows depend on every bit."""
        assert self.random is not None
        upstream = list(self.parent.lineage())
        earlier = sum(isinstance(step, Decode) and step.random is not None for step in upstream)
        shards = [number for step in upstream for number in getattr(step, "shard", None) or ()]
        salt = self.random.seed, earlier, len(shards), *shards
        keys = hashing.fold(hashing.CROP, *salt, hashing.collapse(rows.epochs), rows.positions)
        slots = np.arange(len(self.decoder.views) * MOST_DRAWS).reshape(-1, MOST_DRAWS)
        return hashing.fractions(keys[:, None, None], slots)

    def _decode(
        self,
        rows: Rows,
        draws: np.ndarray | None,
        batch: list[Images],
        start: int,
        stop: int,
        given: Columns,
    ) -> list[list[Moved]]:
        """Fills rows `start` up to `stop` of `batch`, and gives what moved with them."""
        began, part = concurrency.clocks(), columns.part(given, start, stop)
        randoms = None if draws is None else _randoms(draws[start:stop])
        try:
            placements = self._fill(self._image(part), batch, randoms, start)
        except DecodeError as error:
            with self._blaming(rows, start + error.row):
                raise
        if self.jpeg_quality:
            for row in range(start, stop):
                with self._blaming(rows, row):
                    batch[0][row] = to_jpeg(batch[0][row], self.jpeg_quality)
        moved: list[list[Moved]] = [[{}] * len(batch)] * len(placements)
        if self._has_annotations(part):
            move = _with_fields(self._moved, self.fields)
            others, images = _with_image(part, None), values(self._image(part))
            for row, placed in enumerate(placements):
                example = _with_image(columns.row(others, row), images[row])
                with self._blaming(rows, start + row):
                    moved[row] = [move(example, each) for each in placed]
        self.width.saw(began, stop - start)
        return moved

    def _moved(self, example: dict[str, Any], placed: Placement) -> Moved:
        result = _image_fields.replaced(example, _annotations.moved(example, placed, self.decoder))
        return {key: value for key, value in result.items() if value is not example.get(key)}

    def _join(self, batch: list[Images], given: Columns, *pieces: list[list[Moved]]) -> Columns:
        views = []
        for number, images in enumerate(batch):
            own = given if number == 0 else copy.deepcopy(_with_image(given, None))
            moved = [row[number] for piece in pieces for row in piece]
            # A mask that one image left as it was may have moved with another.
            if keys := {key for row in moved for key in row}:
                kept = {key: given[key] for key in keys if key in given}
                made = [columns.capture(columns.row(kept, i) | row) for i, row in enumerate(moved)]
                own = own | columns.stack(made, self.describe())
            views.append(_with_image(own, self._column(images, self._image(given))))
        return self._element(views)

    def _element(self, views: list[Tree]) -> Tree:
        return tuple(views) if self.as_tuple else views[0]

    def _image(self, element: Tree) -> Any:
        """Takes columns, or one element's specs."""
        image = element
        if isinstance(element, dict):
            image = element.get("image")
        elif isinstance(element, tuple):
            image, *rest = element
            labels = [_spec(leaf) for leaf in jax.tree.leaves(rest)]
            if any(label.shape or not trees.is_numeric(label.dtype) for label in labels):
                image = None  # Only a name could say whether it must move with the image.
        if not isinstance(image, np.ndarray | Ragged | LazyGather | Spec):
            raise TypeError(
                f"{self.verb} takes an image, a dict with one under 'image', or a tuple of one and "
                f"single numbers. The elements are {trees.outline(jax.tree.structure(element))}. "
                "Make them such a dict in a map before it."
            )
        return image

    def _has_annotations(self, element: Tree) -> bool:
        """Whether any field may have to move. Takes columns, or one element's specs."""
        if not isinstance(element, dict):
            if self.fields:
                raise TypeError(f"{self.verb} was given fields, but the elements are not dicts.")
            return False
        others = {key: value for key, value in element.items() if key != "image"}
        return bool(self.fields) or _annotations.may_move(jax.tree.map(_spec, others))

    @contextlib.contextmanager
    def _blaming(self, rows: Rows, row: int) -> Iterator[None]:
        """Says which element an error is of. Bytes have no name, but their record has."""
        try:
            yield
        except (TypeError, ValueError) as error:
            where = recipes.whereabouts(self, rows.pick([row]))
            if isinstance(error, DecodeError) and not error.path:
                if where:
                    reason = ValueError(f"the image cannot be decoded, as {error.reason}")
                    advice = "Replace it, or leave it out with ds.ignore_errors()."
                    notes = getattr(error, "__notes__", [])
                    raise located(reason, where, " ".join([*notes, advice])) from None
                error.add_note(
                    "To learn which file it is, decode straight after the reader, without lanes."
                )
            source = f", which is from {where}" if where else ""
            error.add_note(
                f"Raised by {self.describe()} at position {rows.positions[row]}{source}."
            )
            if "with_fields" in str(error):
                error.add_note("This verb takes with_fields' arguments as fields={...}.")
            raise


def decode(
    stage: Stage,
    decoder: Decoder,
    fields: Mapping[str, Any] | None,
    random: Randomness | None = None,
    as_tuple: bool = False,
    jpeg_quality: int | None = None,
) -> Decode:
    fields = {} if fields is None else fields
    if not isinstance(fields, Mapping) or not set(fields) <= set(_KINDS):
        raise TypeError(
            f"fields must be a dict whose keys are among {_KINDS}, as in "
            f"{{'masks': ['labels'], 'keep': ['original']}}. Got {fields!r}."
        )
    _with_fields(dict, fields)  # It checks the names.
    decoded = Decode(stage, decoder, copy.deepcopy(dict(fields)), random, as_tuple, jpeg_quality)
    if batching(stage):
        raise ValueError(f"{decoded.verb} takes single examples. Call it before batch.")
    return decoded


def _with_fields(fn: Callable[..., Any], fields: Mapping[str, Any]) -> Callable[..., Any]:
    if not fields:
        return fn
    from jaxdata import augment  # It takes a tenth of a second to import.

    return augment.with_fields(fn, **fields)


def values(images: Any) -> Any:
    """A column's images, one by one. None is copied."""
    return pages.views(images.column, images.indices) if isinstance(images, LazyGather) else images


def _randoms(draws: np.ndarray) -> list[list[Random]]:
    return [[iter(view).__next__ for view in row] for row in draws.tolist()]


def _with_image(element: Tree, image: Any) -> Tree:
    if isinstance(element, dict):
        return element | {"image": image}
    if isinstance(element, tuple):
        return getattr(element, "_make", tuple)([image, *element[1:]])
    return image


def _spec(leaf: Any) -> Spec:
    return leaf if isinstance(leaf, Spec) else columns.spec_of(leaf, 1)
