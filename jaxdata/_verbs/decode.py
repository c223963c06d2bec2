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
from jaxdata._elements import buffers, columns, pages, trees
from jaxdata._elements.columns import Columns, LazyGather, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata._threads import concurrency
from jaxdata._verbs import hashing, recipes
from jaxdata._verbs.executor import Request
from jaxdata._verbs.map import batching
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Elementwise, HostWork, Randomness, Specs, Stage
from jaxdata.io import _annotations
from jaxdata.io._decoder import Decoder, Placed
from jaxdata.io._layout import MOST_DRAWS
from jaxdata.io._open import DecodeError

_KINDS = [kind.value for kind in _image_fields.Kind]

Moved = list[list[dict[str, Any]]]
"""For each of some examples, and each view: the fields that have moved with the image."""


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
        """All that decides the windows. The size that they are brought to may change."""
        spans = (f"scale={view.scale}, ratio={view.ratio}" for view in self.decoder.views)
        return f"{self.verb}({'; '.join(spans)})" if self.random else None

    def spec(self, specs: Specs) -> Tree:
        element = specs.of(self.parent)
        self._image(element)
        if self._has_annotations(element):
            return specs.probe(self)
        images = [Spec(shape, self.decoder.dtype) for shape in self.decoder.shapes]
        images = [Spec((), np.dtype(object))] if self.jpeg_quality else images
        views = [_with_image(element, image) for image in images]
        return tuple(views) if self.as_tuple else views[0]

    def guesses(self, specs: Specs) -> bool:
        return self._has_annotations(specs.of_any(self.parent))

    def fetch(self, request: Request) -> Future:
        """Threads each decode some of the rows, straight into the batch's arrays."""
        rows, count, pool = request.rows, len(request.rows.positions), request.threads.pool
        limiter = request.limiter(self.owner, self.width)
        lazy = request.ask(self.parent, rows, lazy=True)
        above = pool.submit(request.priority, functools.partial(self._begin, rows), [lazy])
        decode = request.timed("host_map_seconds", self._decode)
        ways = 1 if pool.is_inline else self.width.pieces(count)
        pieces = [
            request.piece(functools.partial(decode, rows, *ends), [above], limiter)
            for ends in itertools.pairwise(count * i // ways for i in range(ways + 1))
        ]
        return request.finish(self._join, [above, *pieces], self.owner)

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
    def width(self) -> concurrency.Width:
        return concurrency.width_of(self.owner, 1, concurrency.most_threads())

    def role(self) -> str:
        return f"on the host, a batch at a time, on up to {self.width.most} threads"

    # With `host=False` these three differ. Each takes the column of images that was given.

    def _allocate(self, images: Any, count: int) -> list[Any]:
        if self.jpeg_quality:
            return [[None] * count]
        return self.decoder.allocate(count, buffers.empty)

    def _fill(self, images: Any, batch: Any, randoms: Any, start: int) -> list[Placed]:
        return self.decoder.decode(values(images), batch, randoms, start)

    def _column(self, images: Any, made: Any) -> Any:
        """One view's column, from its part of the batch."""
        stack = columns.objects if self.jpeg_quality else columns.stack_rows
        return stack(made) if isinstance(made, list) else made

    def _begin(self, rows: Rows, given: Columns) -> tuple[Columns, list[Any], Any]:
        """The columns with only the images left lazy, room for the batch, and each row's draws."""
        images = self._image(given)
        given = _with_image(columns.gathered(_with_image(given, None)), images)
        return given, self._allocate(images, len(rows.positions)), self._draws(rows)

    def _draws(self, rows: Rows) -> np.ndarray | None:
        """Fractions of shape (rows, views, MOST_DRAWS). Users' windows depend on every bit."""
        if self.random is None:
            return None
        upstream = list(self.parent.lineage())
        earlier = sum(isinstance(step, Decode) and step.random is not None for step in upstream)
        shards = [number for step in upstream for number in getattr(step, "shard", None) or ()]
        salt = self.random.seed, earlier, len(shards), *shards
        keys = hashing.fold(hashing.CROP, *salt, hashing.collapse(rows.epochs), rows.positions)
        slots = np.arange(len(self.decoder.views) * MOST_DRAWS).reshape(-1, MOST_DRAWS)
        return hashing.fractions(keys[:, None, None], slots)

    def _decode(self, rows: Rows, start: int, stop: int, begun: tuple[Any, ...]) -> Moved:
        """Fills rows `start` up to `stop` of the batch."""
        (given, batch, draws), began = begun, concurrency.clocks()
        part, randoms, moved = columns.part(given, start, stop), None, []
        if draws is not None:
            randoms = [[iter(view).__next__ for view in row] for row in draws[start:stop].tolist()]
        try:
            placed = self._fill(self._image(part), batch, randoms, start)
        except DecodeError as error:
            with self._blaming(rows, given, start + error.row):
                raise
        for row in range(start, stop) if self.jpeg_quality else ():
            with self._blaming(rows, given, row):
                batch[0][row] = _to_jpeg(batch[0][row], self.jpeg_quality)
        if self._has_annotations(part):
            move = _with_fields(self._moved, self.fields)
            others, images = _with_image(part, None), values(self._image(part))
            for row, (turn, layouts) in enumerate(placed):
                example = _with_image(columns.row(others, row), images[row])
                with self._blaming(rows, given, start + row):
                    moved.append([move(example, turn, layout) for layout in layouts])
        self.width.saw(began, stop - start)
        return moved

    def _moved(self, x: dict[str, Any], turn: Any, layout: Any) -> dict[str, Any]:
        result = _image_fields.replaced(x, _annotations.moved(x, turn, layout, self.decoder))
        return {key: value for key, value in result.items() if value is not x.get(key)}

    def _join(self, begun: tuple[Any, ...], *pieces: Moved) -> Columns:
        (given, batch, _), views = begun, []
        for number, made in enumerate(batch):
            own = given if number == 0 else copy.deepcopy(_with_image(given, None))
            moved = [row[number] for piece in pieces for row in piece]
            # A mask that one image left as it was may have moved with another.
            if keys := {key for row in moved for key in row}:
                kept = {key: given[key] for key in keys if key in given}
                rows = [columns.capture(columns.row(kept, i) | row) for i, row in enumerate(moved)]
                own = own | columns.stack(rows, self.describe())
            views.append(_with_image(own, self._column(self._image(given), made)))
        return tuple(views) if self.as_tuple else views[0]

    def _image(self, element: Tree) -> Any:
        """Takes columns, or one element's specs."""
        image = element.get("image") if isinstance(element, dict) else element
        if isinstance(element, tuple):
            labels = map(_spec, jax.tree.leaves(element[1:]))
            # Of anything else, only a name could say whether it must move with the image.
            if all(not label.shape and trees.is_numeric(label.dtype) for label in labels):
                image = element[0]
        if not isinstance(image, np.ndarray | Ragged | LazyGather | Spec):
            raise TypeError(
                f"{self.verb} takes an image, a dict with one under 'image', or a tuple of one and "
                f"single numbers. The elements are {trees.outline(jax.tree.structure(element))}. "
                "Make them such a dict in a map before it."
            )
        return image

    def _has_annotations(self, element: Tree) -> bool:
        """Whether any field may have to move. Takes columns, or one element's specs."""
        if isinstance(element, dict):
            others = jax.tree.map(_spec, element | {"image": None})
            return bool(self.fields) or _annotations.may_move(others)
        if self.fields:
            raise TypeError(f"{self.verb} was given fields, but the elements are not dicts.")
        return False

    @contextlib.contextmanager
    def _blaming(self, rows: Rows, given: Columns, row: int) -> Iterator[None]:
        """Says which element an error is of. Bytes have no name, but their record has."""
        try:
            yield
        except (TypeError, ValueError) as error:
            where = recipes.whereabouts(self, rows.pick([row])) or self._origin(given, row)
            if isinstance(error, DecodeError) and not error.path:
                if where:  # The notes stay.
                    error.args = DecodeError.of(where, error.reason).args
                else:
                    error.add_note("To learn its file, keep the field __key__, or decode earlier.")
            at = f", which is from {where}" if where else ""
            error.add_note(f"Raised by {self.describe()} at position {rows.positions[row]}{at}.")
            if "with_fields" in str(error):
                error.add_note("This verb takes with_fields' arguments as fields={...}.")
            raise

    def _origin(self, given: Columns, row: int) -> str:
        """Below a stream, a row's position says nothing of its record. Its key or bytes may."""
        if isinstance(given, dict) and "__key__" in given:
            return f"the sample {given['__key__'][row]}"
        data = values(self._image(given))[row]
        sources: list[Any] = recipes.sources(self, cached=True) if isinstance(data, bytes) else []
        found = (source.file_with(data) for source in sources if hasattr(source, "file_with"))
        return " or ".join(filter(None, found))


def decode(
    stage: Stage, decoder: Decoder, fields: Mapping[str, Any] | None, *more: Any, **options: Any
) -> Decode:
    """Checks `fields`. The other arguments are the further fields of `Decode`."""
    fields = {} if fields is None else fields
    if not isinstance(fields, Mapping) or not set(fields) <= set(_KINDS):
        raise TypeError(
            f"fields must be a dict whose keys are among {_KINDS}, as in "
            f"{{'masks': ['labels'], 'keep': ['original']}}. Got {fields!r}."
        )
    _with_fields(dict, fields)  # It checks the names.
    decoded = Decode(stage, decoder, copy.deepcopy(dict(fields)), *more, **options)
    if batching(stage):
        raise ValueError(f"{decoded.verb} takes single examples. Call it before batch.")
    return decoded


def values(images: Any) -> Any:
    """A column's images, one by one. None is copied."""
    return pages.views(images.column, images.indices) if isinstance(images, LazyGather) else images


def _with_fields(fn: Callable[..., Any], fields: Mapping[str, Any]) -> Callable[..., Any]:
    if not fields:
        return fn
    from jaxdata import augment  # It takes a tenth of a second to import.

    return augment.with_fields(fn, **fields)


def _to_jpeg(pixels: np.ndarray, quality: Any) -> bytes:
    """As in cameras, four pixels share a colour."""
    import simplejpeg

    colours = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "420")
    return simplejpeg.encode_jpeg(pixels, quality, *colours)


def _with_image(element: Tree, image: Any) -> Tree:
    if isinstance(element, tuple):
        return getattr(element, "_make", tuple)([image, *element[1:]])
    return element | {"image": image} if isinstance(element, dict) else image


def _spec(leaf: Any) -> Spec:
    return leaf if isinstance(leaf, Spec) else columns.spec_of(leaf, 1)
