"""`host=False` for pixels: the host chooses the windows, and the program crops and resizes.

Images that are resident are known to the host by their sizes alone. Of any others it decodes the
region around each window, and sends that on a canvas. A window that is too large for its canvas, or
that has to be turned, is resized on the host, and the program only copies it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._elements import buffers, pages
from jaxdata._elements.columns import LazyGather
from jaxdata._elements.trees import Tree
from jaxdata._threads.memo import cached_property
from jaxdata._verbs import recipes
from jaxdata._verbs.decode import Decode, values
from jaxdata._verbs.function import Function
from jaxdata._verbs.read import Read
from jaxdata._verbs.resampling import Resampling
from jaxdata._verbs.route import Apply, Expr, Fetch, Route, Rows
from jaxdata._verbs.stage import Specs, Stage
from jaxdata.io import _nvjpeg
from jaxdata.io._decoder import Decoder, Placed, Plan
from jaxdata.io._layout import RandomCrop
from jaxdata.io._picture import AS_STORED, Size, to_depth

# Where the recipe says nothing of the images' sizes, a canvas takes a window of this many pixels a
# side, as far as that is between these multiples of the result.
_USUAL_SIDE, _USUAL_STEPS = 512, (2, 4)
_LARGEST_STEP = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Uncut:
    """Stands in the place of an image, from the host to the program."""

    canvas: Any
    geometry: Any
    how: Resampling = dataclasses.field(metadata={"static": True})


def resample(element: Tree) -> Tree:
    def cut(leaf: Any) -> Any:
        return leaf.how.resample(leaf.canvas, leaf.geometry) if isinstance(leaf, Uncut) else leaf

    with jax.named_scope("resample"):
        return jax.tree.map(cut, element, is_leaf=lambda leaf: isinstance(leaf, Uncut))


class _OfWholeElement(Function):
    def __call__(self, keys: Sequence[Any], element: Tree) -> Tree:
        return self.fn(element)


class _Sheet(NamedTuple):
    """One view of a batch, as the host fills it in."""

    how: Resampling
    canvases: Any
    """None if the images are resident."""
    places: np.ndarray
    """For each row: the image's size, the window, and the size that this is brought to."""
    files: dict[int, bytes] | None
    """The rows that are left to a GPU's decoder, if there is one."""

    def takes(self, row: int, frame: Size, window: Any, inner: Size) -> bool:
        """Notes a window, and says whether the canvas can hold it."""
        self.places[row] = *frame, *window, *inner
        return window[2] <= inner[0] * self.how.step and window[3] <= inner[1] * self.how.step


class _Cutter(Decoder):
    """Leaves the resizing to the program. Its batch is a `_Sheet` for each view."""

    def draw(self, plan: Plan, batch: list[_Sheet], row: int) -> None:
        picture, turn, layouts, shrink, frame, rows, windows = plan
        if turn is AS_STORED and batch[0].files is not None:
            fits = (s.takes(row, *layout[:3]) for s, layout in zip(batch, layouts, strict=True))
            if all(fits) and (data := picture.plain_jpeg()):
                batch[0].files[row] = data
                return
        views = zip(batch, windows, layouts, strict=True)
        fits = (sheet.takes(row, frame, window, layout.inner) for sheet, window, layout in views)
        if turn is AS_STORED and windows and all(fits):
            pixels = picture.pixels(shrink, rows)
            for how, canvases, places, _ in batch:
                (top, left), (bottom, right) = how.regions(places[row])
                part = to_depth(pixels[top:bottom, left:right], self.dtype)
                canvases[row, : part.shape[0], : part.shape[1]] = part
            return
        super().draw(plan, [s.canvases[:, : s.how.size[0], : s.how.size[1]] for s in batch], row)
        for sheet in batch:
            sheet.takes(row, sheet.how.size, (0, 0, *sheet.how.size), sheet.how.size)


class DeviceDecode(Decode):
    resamplings: tuple[Resampling, ...] = ()
    resampler: Function = dataclasses.field(
        default_factory=lambda: _OfWholeElement(resample), compare=False
    )

    compiles = True

    def spec(self, specs: Specs) -> Tree:
        """Where elements have to be made to learn it, nothing is compiled for them."""
        return self._on_host.spec(specs)

    @cached_property
    def _on_host(self) -> Decode:
        return Decode(**_fields(self))

    def route(self, rows: Rows, route: Route) -> Expr:
        return Apply(route.feed(Fetch(self, rows)), self.resampler, None, len(rows.shape), False)

    @property
    def needs_values(self) -> bool:
        """Pixels may stay on the device, but the bytes of files may not."""
        whole = [source for source in recipes.sources(self) if source.nbytes() is not None]
        return not any(map(pages.is_image, jax.tree.leaves([source.spec() for source in whole])))

    def can_gather(self, rows: Callable[[], Tree]) -> bool:
        is_mapped = any(step.transforms for step in self.parent.walk())  # That map gathers them.
        return is_mapped or any(map(self._is_resident, jax.tree.leaves(rows())))

    def role(self) -> str:
        files = "checks any JPEGs for nvJPEG" if self.uses_nvjpeg else "decodes any files"
        return f"on the device, in the program; the host chooses windows, and {files}"

    @property
    def uses_nvjpeg(self) -> bool:
        is_rgb = (self.decoder.channels, self.decoder.dtype) == (3, np.uint8)
        return is_rgb and _nvjpeg.serves(jax.default_backend())

    def _allocate(self, images: Any, count: int) -> list[Any]:
        sheets, files = [], dict[int, bytes]() if self.uses_nvjpeg else None
        for how in self.resamplings:
            shape: Any = count, *how.canvas, self.decoder.channels
            room = None if self._is_resident(images) else buffers.empty(shape, self.decoder.dtype)
            sheets.append(_Sheet(how, room, np.empty((count, 8)), files))
        return sheets

    def _fill(self, images: Any, batch: Any, randoms: Any, start: int) -> list[Placed]:
        if batch[0].canvases is not None:
            return _Cutter(*self.decoder).decode(values(images), batch, randoms, start)
        frames = enumerate(map(tuple, pages.frames(images.column, images.indices).tolist()))
        laid = [self.decoder.layouts(frame, randoms and randoms[row]) for row, frame in frames]
        for sheet, layouts in zip(batch, zip(*laid, strict=True), strict=True):
            sheet.places[start:][: len(laid)] = [x.frame + x.window + x.inner for x in layouts]
        return [(AS_STORED, layouts) for layouts in laid]

    def _column(self, images: Any, made: _Sheet) -> Uncut:
        how, canvases, places, files = made
        origins, stops = how.regions(places)
        if files:
            ends = enumerate(zip(origins.tolist(), stops.tolist(), strict=True))
            regions = [_nvjpeg.Region(files[i], *end) if i in files else None for i, end in ends]
            encoded = _nvjpeg.JpegCanvases(canvases, regions)
            canvases = LazyGather(encoded, np.arange(len(regions)), None)
        elif canvases is None:
            size = np.minimum(how.canvas, _largest(pages.distinct_frames(images.column)))
            origins = np.minimum(origins, np.maximum(places[:, :2] - size, 0))
            corners = np.empty(len(origins), pages.CORNER)
            corners["image"], corners["origin"] = images.indices, origins
            column: Any = pages.Canvases(images.column, tuple(size.tolist()))
            canvases = LazyGather(column, corners, images.table)
        return Uncut(canvases, how.geometry(places, origins), how)

    def _is_resident(self, images: Any) -> bool:
        """The answer is that of the whole table, so that all batches and hosts have one program."""
        if not isinstance(images, LazyGather) or images.table is None or len(images.shape) != 4:
            return False
        if (images.shape[3], images.dtype) != (self.decoder.channels, self.decoder.dtype):
            return False
        frames = pages.distinct_frames(images.column)
        pairs = zip(self.decoder.views, self.resamplings, strict=True)
        return all(_largest_step(view, frames) <= how.step for view, how in pairs)


def on_device(stage: Decode) -> Decode:
    """`stage` itself if the results are files or differ in shape, or if alpha weighs colours."""
    decoder = stage.decoder
    if stage.jpeg_quality or decoder.channels not in (1, 3) or None in decoder.shapes[0]:
        return stage
    frames, resamplings = _likely_frames(stage.parent), []
    for view, (height, width, _) in zip(decoder.views, decoder.shapes, strict=True):
        step = _largest_step(view, frames) if frames else math.inf
        if step > _LARGEST_STEP:
            step = float(np.clip(_USUAL_SIDE / max(height, width), *_USUAL_STEPS))
        fill = decoder.fill if getattr(view, "fit", None) == "pad" else None
        # Rounded up, since a window that reaches the limit must not miss it by a last digit.
        step = max(math.ceil(step * 64) / 64, 1)
        resamplings.append(Resampling((height, width), step, decoder.method, fill))
    return DeviceDecode(**_fields(stage), resamplings=tuple(resamplings))


def _fields(stage: Decode) -> dict[str, Any]:
    return {field.name: getattr(stage, field.name) for field in dataclasses.fields(Decode)}


def _likely_frames(stage: Stage) -> frozenset[Size]:
    """The extreme sizes of the images, if the recipe says. A wrong guess costs only time."""
    for step in reversed(list(stage.lineage())):
        if isinstance(step, Decode):
            view = step.decoder.views[0]
            if view.size or not (side := getattr(view, "short_side", None)):
                return frozenset([view.size] if view.size else [])
            side += side // 50 + 1  # Long sides are rounded, which changes a view's step a little.
            return frozenset([(side, 3 * side), (3 * side, side)])
        if isinstance(step, Read) and not step.origin and step.source.instant:
            specs = filter(pages.is_image, jax.tree.leaves(step.source.spec()))
            return frozenset((s.shape[0], s.shape[1]) for s in specs if all(s.shape))
    return frozenset()


@functools.lru_cache(maxsize=64)
def _largest(frames: frozenset[Size]) -> np.ndarray:
    return np.max(list(frames), axis=0)


@functools.lru_cache(maxsize=64)
def _largest_step(view: Any, frames: frozenset[Size]) -> float:
    """At most how many rows or columns of such images go to one of the view's."""

    def steps(rows: int, columns: int) -> tuple[float, float]:
        if not 0 < rows * columns <= pages.MOST_PAGE_ITEMS // 4:
            return math.inf, math.inf
        if not isinstance(view, RandomCrop):
            _, window, inner, *_ = view.layout((rows, columns))
            return window[2] / inner[0], window[3] / inner[1]
        # Both sides of a window are rounded.
        height = min(rows, (columns + 0.5) / view.ratio[0] + 1)
        width = min(columns, (rows + 0.5) * view.ratio[1] + 1)
        return height / view.size[0], width / view.size[1]

    return max(max(steps(*frame)) for frame in frames)
