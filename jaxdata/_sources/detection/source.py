"""The source behind `read_coco`, `read_voc` and `read_yolo`."""

import contextlib
import hashlib
import marshal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.damage import located
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._image_fields import PLAINLY_PIXELS
from jaxdata._sources.detection import segmentation
from jaxdata._storage import files, paths
from jaxdata.io import _open
from jaxdata.io._picture import AS_STORED, Orientation, Size

TEXT = np.dtype(object)
# Rounding the sides of a resized copy changes its aspect ratio by less.
_SAME_ASPECT = 0.03


class Notes(NamedTuple):
    """What the files say of one image."""

    objects: list[dict[str, Any]]
    """Each has a "bbox", and perhaps a "segmentation" and "keypoints", all as COCO writes them. Its
    other keys are the names of fields."""
    size: Size | None
    """The height and width in which those are given: (1, 1) for fractions, and None for the
    image's own."""
    whole: dict[str, Any]
    """Fields of the whole image."""


class Annotated(BuiltinSource):
    """Each image's bytes, with its annotations as `augment` takes them.

    Args:
        images, notes: One of each for every record.
        fields: The specs of what `notes` give under a field's name.
        joints: How many keypoints an object has.
        class_masks: A file for every record, whose bytes are its "mask".
    """

    can_be_held = False
    category_ids: tuple[Any, ...] | None = None
    flip_pairs: tuple[tuple[int, int], ...] | None = None

    def __init__(
        self,
        name: str,
        images: Sequence[str],
        notes: Iterable[Notes],
        class_names: Sequence[str],
        fields: Mapping[str, Spec],
        masks: bool = False,
        joints: int = 0,
        class_masks: Sequence[str] = (),
    ) -> None:
        self.name, self.class_names, self._images = name, tuple(class_names), images
        # As Python's objects, COCO's would take several gigabytes.
        self._notes = [marshal.dumps(tuple(each), 2) for each in notes]
        self._given, self._joints, self._class_masks = dict(fields), joints, class_masks
        self._spec = self._given | {
            "image": Spec((), TEXT),
            "image_size": Spec((2,), np.dtype(np.int64)),
            "boxes": Spec((None, 4), np.dtype(np.float32)),
            "boxes_valid": each_object(bool),
            "boxes_share": each_object(np.float32),
        }
        if class_masks:
            self._spec["mask"] = Spec((), TEXT)
        if masks:
            self._spec["masks"] = each_object(bool, None, None)
        if joints:
            self._spec["keypoints"] = each_object(np.float32, joints, 2)
            self._spec |= dict.fromkeys(
                ["keypoints_valid", "keypoints_seen"], each_object(bool, joints)
            )

    def __len__(self) -> int:
        return len(self._images)

    def spec(self) -> Tree:
        return dict(self._spec)

    def read(self, indices: np.ndarray) -> Columns:
        examples = []
        contents = files.read_all([self._images[index] for index in indices])
        for index, data in zip(indices.tolist(), contents, strict=True):
            with blaming(f"{self._images[index]} or its annotations"):
                examples.append(self._example(Notes(*marshal.loads(self._notes[index])), data))
        if self._class_masks:
            contents = files.read_all([self._class_masks[index] for index in indices])
            examples = [x | {"mask": data} for x, data in zip(examples, contents, strict=True)]
        return {
            name: (
                columns.objects if (spec.shape, spec.dtype) == ((), TEXT) else columns.stack_rows
            )([example[name] for example in examples])
            for name, spec in self._spec.items()
        }

    def locate(self, index: int) -> str:
        return self._images[index]

    def files(self) -> Sequence[str]:
        return [*self._images, *self._class_masks]

    def fingerprint(self) -> Any:
        digest = hashlib.sha256()
        for part in [*(ascii(files.stamp(name)).encode() for name in self.files()), *self._notes]:
            digest.update(part)
        return list(self._spec), self.class_names, digest.hexdigest()

    def _example(self, notes: Notes, data: bytes) -> dict[str, Any]:
        stored, orientation = _open.header(data)
        frame, objects = orientation.size(stored), notes.objects
        size, turn = _drawn_on(notes.size, stored, orientation)
        example = {"image": data, "image_size": np.array(frame, np.int64)}
        for name, spec in self._given.items():
            value = notes.whole[name] if name in notes.whole else [each[name] for each in objects]
            example[name] = (
                value if (spec.shape, spec.dtype) == ((), TEXT) else np.array(value, spec.dtype)
            )
        example |= _boxes(objects, size, turn)
        if self._joints:
            example |= _keypoints(objects, self._joints, size, turn)
        if "masks" in self._spec:
            example["masks"] = np.zeros((len(objects), *frame), bool)
            for mask, each in zip(example["masks"], objects, strict=True):
                if shape := each.get("segmentation"):
                    mask[...] = turn.apply(segmentation.mask(shape, size, turn.size(frame)))
        return example


def each_object(dtype: Any, *shape: int | None) -> Spec:
    return Spec((None, *shape), np.dtype(dtype))


def by_stem(named: Iterable[tuple[str, str]], wanted: Callable[[str], bool]) -> dict[str, str]:
    """Of some files and their paths within a folder, the wanted ones by path less suffix."""
    found: dict[str, str] = {}
    for inner, name in named:
        stem = inner.rpartition(".")[0]
        if wanted(name) and found.setdefault(stem, name) != name:
            raise ValueError(f"{found[stem]} and {name} would be one example. Remove one.")
    return found


def endings(name: str) -> list[str]:
    """A path that may be of another machine, with ever fewer of its first folders."""
    parts = name.replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts)) if parts[start]]


def within(folder: str) -> dict[str, str]:
    """The files under a folder, by their paths within it."""
    (root,) = paths.expand(folder)
    return {name[len(root) :].replace("\\", "/").strip("/"): name for name in paths.files(root)}


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    """What a file lacks, or has in another form, shows as any of these errors."""
    try:
        yield
    except KeyError as error:
        raise located(ValueError(f"{error} is missing"), where) from None
    except (AttributeError, IndexError, OverflowError, SyntaxError, TypeError, ValueError) as error:
        raise located(ValueError(error), where) from None


def _drawn_on(
    given: Size | None, stored: Size, orientation: Orientation
) -> tuple[Size, Orientation]:
    """The size that the annotations are in, and what turns them upright."""
    if given is None or given == (1, 1):
        return given or orientation.size(stored), AS_STORED
    for (height, width), turn in ((orientation.size(stored), AS_STORED), (stored, orientation)):
        if abs(np.log(given[0] * width / (given[1] * height))) < _SAME_ASPECT:
            return given, turn
    raise ValueError(
        f"its height and width are {orientation.size(stored)}, but the annotations are for {given}"
    )


def _upright(points: np.ndarray, size: Size, turn: Orientation) -> np.ndarray:
    """From (x, y) in pixels to (y, x) from 0 to 1."""
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a number")
    return turn.points(points[..., ::-1] / size)


def _boxes(objects: list[dict[str, Any]], size: Size, turn: Orientation) -> dict[str, np.ndarray]:
    given = np.array([each["bbox"] for each in objects], float).reshape(len(objects), 2, 2)
    whole = np.sort(_upright(given.cumsum(1), size, turn), 1)
    if size == (1, 1) and whole.max(initial=0) > PLAINLY_PIXELS:
        raise ValueError(f"a box reaches {whole.max():g}, but should be from 0 to 1")
    boxes = whole.clip(0, 1)
    area, whole_area = (np.diff(each, axis=1).prod((1, 2)) for each in (boxes, whole))
    return {
        "boxes": boxes.reshape(-1, 4).astype(np.float32),
        "boxes_valid": (area > 0) & (given[:, 1] > 0).all(1),
        "boxes_share": (area / np.where(area > 0, whole_area, 1)).astype(np.float32),
    }


def _keypoints(
    objects: list[dict[str, Any]], joints: int, size: Size, turn: Orientation
) -> dict[str, np.ndarray]:
    rows = np.zeros((len(objects), joints, 3))
    for row, each in zip(rows, objects, strict=True):
        given = np.reshape(each.get("keypoints") or (), (-1, 3))
        row[: len(given)] = given
    points = _upright(rows[..., :2], size, turn)
    valid = (rows[..., 2] > 0) & ((points >= 0) & (points <= 1)).all(-1)
    seen = valid & (rows[..., 2] > 1)
    return {
        "keypoints": points.astype(np.float32),
        "keypoints_valid": valid,
        "keypoints_seen": seen,
    }
