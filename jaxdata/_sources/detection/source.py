"""The source behind `read_coco`, `read_voc` and `read_yolo`."""

import contextlib
import marshal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.damage import located
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec
from jaxdata._image_fields import PLAINLY_PIXELS
from jaxdata._sources.detection import segmentation
from jaxdata._sources.image_folder import WholeFiles
from jaxdata._storage import paths
from jaxdata.io import _open
from jaxdata.io._picture import AS_STORED, Orientation, Size

# The shape and dtype of each field. Every reader gives the first few.
_ALWAYS = {
    "image": ((), object),
    "image_size": ((2,), np.int64),
    "boxes": ((None, 4), np.float32),
    "boxes_valid": ((None,), bool),
    "boxes_share": ((None,), np.float32),
    "labels": ((None,), np.int64),
}
_OTHERS = dict.fromkeys(["is_crowd", "is_difficult", "is_truncated"], ((None,), bool)) | {
    "areas": ((None,), np.float32),
    "captions": ((None,), object),
    "masks": ((None, None, None), bool),
    "mask": ((), object),
}
# Rounding the sides of a resized copy changes its aspect ratio by less.
_SAME_ASPECT = 0.03


class Notes(NamedTuple):
    """What the files say of one image."""

    image_id: int | str
    objects: list[Any]
    """Each has a "bbox", and perhaps a "segmentation" and "keypoints", all as COCO writes them. Its
    other keys are the names of fields."""
    size: Size | None
    """The height and width in which those are given: (1, 1) for fractions, and None for the
    image's own."""
    captions: tuple[str, ...] = ()


class Annotated(WholeFiles):
    """Each image's bytes, with its annotations as `augment` takes them.

    Args:
        images, notes: One of each for every record.
        others: The fields that it has, of those which not every reader gives.
        joints: How many keypoints an object has.
        class_masks: A file for every record, whose bytes are its "mask".
    """

    def __init__(
        self,
        name: str,
        images: Sequence[str],
        notes: Iterable[Notes],
        class_names: Sequence[str],
        others: Iterable[str],
        joints: int = 0,
        class_masks: Sequence[str] = (),
    ) -> None:
        super().__init__([*images, *class_masks])
        self.name, self.class_names, self._joints = name, tuple(class_names), joints
        # As Python's objects, COCO's would take several gigabytes.
        self._notes = [marshal.dumps(tuple(each), 2) for each in notes]
        is_named = self._notes and isinstance(marshal.loads(self._notes[0])[0], str)
        fields: dict[str, Any] = _ALWAYS | {name: _OTHERS[name] for name in others}
        fields["image_id"] = (), object if is_named else np.int64
        if joints:
            fields["keypoints"] = (None, joints, 2), np.float32
            fields["keypoints_valid"] = fields["keypoints_seen"] = (None, joints), bool
        self._spec = {key: Spec(shape, np.dtype(dtype)) for key, (shape, dtype) in fields.items()}

    def __len__(self) -> int:
        return len(self._notes)

    def read(self, indices: np.ndarray) -> Columns:
        examples = []
        for index, data in zip(indices.tolist(), self._contents(indices), strict=True):
            with blaming(f"{self.locate(index)} or its annotations"):
                examples.append(self._example(Notes(*marshal.loads(self._notes[index])), data))

        def column(name: str, spec: Spec) -> Any:
            if name == "mask":
                return self._contents(indices + len(self))
            if spec.shape:
                return columns.stack_rows([np.asarray(x[name], spec.dtype) for x in examples])
            return columns.objects([x[name] for x in examples]).astype(spec.dtype)

        return {name: column(name, spec) for name, spec in self._spec.items()}

    def fingerprint(self) -> Any:
        return list(self._spec), self.class_names, self._digest(*self._notes)

    def _example(self, notes: Notes, data: bytes) -> dict[str, Any]:
        stored, orientation = _open.header(data)
        frame, objects = orientation.size(stored), notes.objects
        size, turn = _drawn_on(notes.size, stored, orientation)
        example = {"image": data, "image_size": frame, **notes._asdict()}
        example |= _boxes(objects, size, turn)
        if self._joints:
            example |= _keypoints(objects, self._joints, size, turn)
        if "masks" in self._spec:
            example["masks"] = np.zeros((len(objects), *frame), bool)
            for mask, each in zip(example["masks"], objects, strict=True):
                if shape := each.get("segmentation"):
                    mask[...] = turn.apply(segmentation.mask(shape, size, turn.size(frame)))
        others = self._spec.keys() - example - {"mask"}
        return example | {name: [each[name] for each in objects] for name in others}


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


def _drawn_on(given: Size | None, stored: Size, exif: Orientation) -> tuple[Size, Orientation]:
    """The size that the annotations are in, and what turns them upright."""
    frame = exif.size(stored)
    if given is None or given == (1, 1):
        return given or frame, AS_STORED
    for (height, width), turn in ((frame, AS_STORED), (stored, exif)):
        if abs(np.log(given[0] * width / (given[1] * height))) < _SAME_ASPECT:
            return given, turn
    raise ValueError(f"its height and width are {frame}, but the annotations are for {given}")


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
        "boxes": boxes.reshape(-1, 4),
        "boxes_valid": (area > 0) & (given[:, 1] > 0).all(1),
        "boxes_share": area / np.where(area > 0, whole_area, 1),
    }


def _keypoints(objects: list[Any], joints: int, size: Size, turn: Orientation) -> dict[str, Any]:
    rows = np.zeros((len(objects), joints, 3))
    for row, each in zip(rows, objects, strict=True):
        given = np.reshape(each.get("keypoints") or (), (-1, 3))
        row[: len(given)] = given
    points = _upright(rows[..., :2], size, turn)
    valid = (rows[..., 2] > 0) & ((points >= 0) & (points <= 1)).all(-1)
    seen = valid & (rows[..., 2] > 1)
    return {"keypoints": points, "keypoints_valid": valid, "keypoints_seen": seen}
