"""Draws scenes in a grid. Text is only ever drawn as its characters."""

import colorsys
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxdata._inspect.fields import Scene, Shown
from jaxdata._iterator.explain import printable

_GAP, _LINE, _MARGIN = 8, 15, 52
_SMALLEST_TILE, _LARGEST_TILE = 96, 192
_PAPER, _INK, _FAINT = "#ffffff", "#1a1a1a", "#6b6b6b"
_NOT_FINITE = (255, 0, 255)


def sheet(shown: list[Shown], title: str, columns: int) -> Image.Image:
    """Each example has a column of scenes, under its record's number."""
    views, compares = max(len(each.after) for each in shown), any(each.before for each in shown)
    names = [f"view {i + 1}" for i in range(views)] if views > 1 else ["after" * compares]
    names = ["before"] * compares + names
    cells = [[*[e.before] * compares, *e.after, *[None] * (views - len(e.after))] for e in shown]
    rows = [[scene for scene in row if scene] for row in zip(*cells, strict=True)]
    side = min(max(max(scene.image.shape[:2]) for row in rows for scene in row), _LARGEST_TILE)
    side *= -(-_SMALLEST_TILE // side)
    heights = [side + _LINE * max(len(s.label.splitlines()[:2]) for s in row) + 4 for row in rows]
    ranges = [_value_range([scene.image for scene in row]) for row in rows]
    if None in ranges:
        title += " (values stretched to be visible)"
    left, top = _MARGIN if any(names) else _GAP, _LINE + 2 * _GAP
    band, columns = _LINE + sum(heights) + _GAP, min(columns, len(cells))
    size = left + columns * (side + _GAP), top + -(-len(cells) // columns) * band
    paper = Image.new("RGB", size, _PAPER)
    _write(paper, (left, _GAP), title, size[0] - left, _INK)
    for i, (each, cell) in enumerate(zip(shown, cells, strict=True)):
        x, y = left + i % columns * (side + _GAP), top + i // columns * band
        note = "padding" if each.is_padding else "" if each.record is None else f"#{each.record}"
        _write(paper, (x, y), note, side, _FAINT)
        y += _LINE
        for name, scene, height, span in zip(names, cell, heights, ranges, strict=True):
            if i % columns == 0:
                _write(paper, (_GAP, y + (side - _LINE) // 2), name, left - _GAP, _FAINT)
            if scene:
                tile = _tile(scene, span, side)
                paper.paste(tile, (x + (side - tile.width) // 2, y + (side - tile.height) // 2))
                for line, text in enumerate(scene.label.splitlines()[:2]):
                    _write(paper, (x, y + side + 1 + line * _LINE), text, side, _INK)
            y += height
    return paper


def _value_range(images: Sequence[np.ndarray]) -> tuple[float, float] | None:
    """The values of black and white, or None if the images follow no usual scale."""
    if all(image.dtype == np.uint8 for image in images):
        return 0, 255
    values = np.concatenate([image.astype(np.float32).ravel() for image in images])
    values = values[np.isfinite(values)]
    low, high = values.min(initial=0), values.max(initial=0)
    if low >= -0.3 and high <= 1.5:  # Brightness takes floats a little past their range.
        return 0, 1
    return (0, 255) if low >= 0 and 16 < high <= 255 else None


def _pixels(image: np.ndarray, span: tuple[float, float] | None) -> np.ndarray:
    """uint8 RGB. With no `span`, the image's own least and greatest values are black and white."""
    values = image[..., : 3 if image.shape[2] >= 3 else 1].astype(np.float64)
    finite = np.isfinite(values)
    low, high = span or ((values[finite].min(), values[finite].max()) if finite.any() else (0, 1))
    scaled = np.clip((np.where(finite, values, low) - low) / (high - low or 1), 0, 1)
    rgb = np.broadcast_to(np.rint(scaled * 255), (*image.shape[:2], 3)).astype(np.uint8)
    rgb[~finite.all(-1)] = _NOT_FINITE
    return rgb


def _tile(scene: Scene, span: tuple[float, float] | None, side: int) -> Image.Image:
    rgb = _pixels(scene.image, span)
    if scene.mask is not None:
        mask = scene.mask.reshape(*rgb.shape[:2], -1).astype(np.float64)
        classes = mask.argmax(-1) if mask.shape[2] > 1 else np.rint(np.nan_to_num(mask[..., 0]))
        for number in np.unique(classes[classes != 0])[:256]:
            rgb[classes == number] = rgb[classes == number] / 2 + np.array(colour(int(number))) / 2
    zoom = side / max(rgb.shape[:2])
    height, width = (max(round(n * zoom), 1) for n in rgb.shape[:2])
    method = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.LANCZOS
    tile = Image.fromarray(rgb).resize((width, height), method)
    pen, scale = ImageDraw.Draw(tile), np.array([height - 1, width - 1])
    for box, number, name in scene.boxes:
        corners = np.clip(np.nan_to_num(box.astype(np.float64)), 0, 1).reshape(2, 2)
        (top, left), (bottom, right) = np.sort(corners, axis=0) * scale
        pen.rectangle((left, top, right, bottom), outline=colour(number), width=2)
        if name:
            wide = min(_font().getlength(printable(name)) + 4, width - left)
            pen.rectangle((left, top, left + wide, top + _LINE - 1), fill=colour(number))
            _write(tile, (left + 2, top), name, width - left, _INK)
    for y, x in np.clip(np.nan_to_num(scene.keypoints.astype(np.float64)), -1, 2) * scale:
        pen.ellipse((x - 2, y - 2, x + 2, y + 2), fill=colour(1), outline=_INK)
    return tile


def colour(number: int) -> tuple[int, int, int]:
    """Hues a golden angle apart, so that neighbouring classes differ."""
    red, green, blue = colorsys.hsv_to_rgb(number * 0.381966 % 1, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def _write(paper: Image.Image, at: tuple[float, float], text: str, width: float, ink: str) -> None:
    text, font = printable(text[:200]), _font()
    if font.getlength(text) > width:
        while text and font.getlength(f"{text}...") > width:
            text = text[:-1]
        text += "..."
    ImageDraw.Draw(paper).text(at, text, ink, font)


@functools.cache
def _font() -> Any:
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, 11)
    return ImageFont.load_default(12)
