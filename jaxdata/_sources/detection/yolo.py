"""`read_yolo`: a text file for each image, and perhaps a YAML file of splits and classes."""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._sources import base, image_classes, messages
from jaxdata._sources.detection import source
from jaxdata._sources.detection.source import Annotated, Notes
from jaxdata._storage import files, paths
from jaxdata._verbs import checks

_NAMES = re.compile(r"classes\.txt|.*\.names|_darknet\.labels")
_CONFIG = re.compile(r"data(set)?\.ya?ml")
_MOST_CLASSES = 1 << 20
_LAST_IMAGES = re.compile(r"(.*[/\\])images(?=[/\\]|$)")


def read_yolo(
    path: paths.Paths,
    split: str | None = None,
    *,
    labels: str = "labels",
    class_names: Sequence[str] | None = None,
    masks: bool = True,
    storage_options: paths.Options = None,
) -> Dataset:
    """Images with YOLO's text files. An image with no file, or an empty one, has no objects.

    An element has "image" (the file's bytes), "image_size" and "image_id" (the name). For each
    object it has "boxes", "boxes_valid", "boxes_share" and "labels". Polygons also give "masks",
    and a `kpt_shape` gives keypoints and `ds.flip_pairs`, all as in `read_coco`.

    Args:
        path: A data.yaml, or a folder that has one. Or a folder with `images/<split>` or
            `<split>/images`, and the same for `labels`. The text files may also lie beside the
            images, as LabelImg, CVAT and Darknet have them.
        split: Such as "train". None reads all the images.
        labels: The name of the folder of text files, which stands in the place of `images`.
        class_names: In the order of their labels. By default they come from the YAML file, a
            `classes.txt` or a `.names` file, or else are the numbers.
        masks, storage_options: As in `read_coco`.
    """
    (root,) = paths.expand(paths.items(path, storage_options))
    root, config = _config(root)
    images, texts = [], []
    for place in _places(root, config, split):
        found = _images(root, place)
        images += found
        texts += _texts(found, labels, whole=paths.is_folder(place))
    if not any(texts):
        raise FileNotFoundError(
            f"No image of {root} has a text file. Expected them in a folder {labels!r} beside "
            "'images'. If it has another name, pass that as labels."
        )
    contents = iter(files.read_all([text for text in texts if text]))
    joints, columns = map(int, config.get("kpt_shape", (0, 0)))
    rows = [_objects(text, next(contents), joints, columns) if text else [] for text in texts]
    every = [each for some in rows for each in some]
    given = class_names and image_classes.checked(class_names)
    names = given or _class_names(config, root, next(filter(None, texts)), every)
    for text, some in zip(texts, rows, strict=True):
        if (label := max((each["labels"] for each in some), default=0)) >= len(names):
            raise ValueError(f"{text} has the class {label}, but {len(names)} classes are named.")
    notes = (Notes(_stem(image), some, (1, 1)) for image, some in zip(images, rows, strict=True))
    has_masks = checks.flag(masks, "masks") and any("segmentation" in each for each in every)
    title = f"read_yolo({root!r}, {split!r})"
    made = Annotated(title, images, notes, names, ["masks"] * has_masks, joints)
    if mirrored := [*map(int, config.get("flip_idx", ()))]:
        made.flip_pairs = tuple((one, other) for one, other in enumerate(mirrored) if one < other)
    return base.dataset(made)


def _config(path: str) -> tuple[str, dict[str, Any]]:
    """The folder, and what its YAML file says. All of that is text: a class may be called "no"."""
    import yaml

    if paths.is_folder(path):
        found = [name for name, _ in paths.children(path) if _CONFIG.fullmatch(paths.base(name))]
        if not found:
            return path, {}
        path = found[0]
    with source.blaming(path):
        try:
            config = yaml.load(files.read_bytes(path), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(error) from None
        if not isinstance(config, dict):
            raise ValueError("it has no keys, such as train and names")
    return _folder(path), config


def _places(root: str, config: dict[str, Any], split: str | None) -> list[str]:
    """The folders of images, or the files that list them."""
    what = f"the split {split!r}"
    if not (listed := config.get(split or "")):
        usual = [f"images/{split}", f"{split}/images", f"{split}.txt", f"{split}"]
        return [_existing(root, ["images", ""] if split is None else usual, what)]
    start = f"{config['path']}/" if config.get("path") else ""
    listed = [listed] if isinstance(listed, str) else listed
    return [_existing(root, [start + each, *_forms(each)], what) for each in listed]


def _forms(written: str) -> list[str]:
    """As exported, a path is often of another machine, or has one `../` too many.

    A last folder alone, such as `images`, could be that of any split.
    """
    return [written, *source.endings(written)[:-1], written.removeprefix("../")]


def _existing(root: str, forms: list[str], what: str) -> str:
    tried = dict.fromkeys(
        x if re.match(r"/|~|\w+:", x) else paths.join(root, x.removeprefix("./")) for x in forms
    )
    for name in tried:
        with contextlib.suppress(FileNotFoundError):
            return paths.expand(name)[0]
    raise FileNotFoundError(f"Cannot find {what} at {messages.listing(tried)}.")


def _images(root: str, place: str) -> list[str]:
    if paths.is_folder(place):
        return list(source.by_stem(source.within(place).items(), image_classes.IMAGES.has).values())
    lines = filter(None, map(str.strip, _lines(place, files.read_bytes(place))))
    return [_existing(root, _forms(line), f"an image that {place} lists") for line in lines]


def _texts(images: list[str], labels: str, whole: bool) -> list[str | None]:
    """Each image's text file. With `whole`, they are all the images that have any there."""

    @functools.cache
    def beside(folder: str) -> dict[str, str]:
        own = paths.like(folder, _LAST_IMAGES.sub(lambda found: found[1] + labels, folder))
        inside = paths.children(own if paths.is_folder(own) else folder)
        return {_stem(x): x for x, _ in inside if x.lower().endswith(".txt")}

    texts = [beside(_folder(image)).get(_stem(image)) for image in images]
    present = {text for folder in {*map(_folder, images)} for text in beside(folder).values()}
    for text in sorted(present.difference(texts)) if whole else ():
        if not _NAMES.fullmatch(paths.base(text)):
            raise FileNotFoundError(f"{text} has no image. Add the image, or remove the file.")
    return texts


def _objects(name: str, data: bytes, joints: int, columns: int) -> list[dict[str, Any]]:
    objects = []
    for number, line in enumerate(_lines(name, data), 1):
        with source.blaming(f"line {number} of {name}"):
            if row := [*map(float, line.split())]:
                objects.append(_object(row[0], np.array(row[1:]), joints, columns))
    return objects


def _object(label: float, numbers: np.ndarray, joints: int, columns: int) -> dict[str, Any]:
    if not (label.is_integer() and 0 <= label < _MOST_CLASSES):
        raise ValueError(f"it begins with {label:g}, which is no class")
    found: dict[str, Any] = {"labels": int(label)}
    if len(numbers) == 4 + joints * columns:
        found["bbox"] = [*(numbers[:2] - numbers[2:4] / 2).tolist(), *numbers[2:4].tolist()]
        if joints:
            points = numbers[4:].reshape(joints, columns)
            labelled = 2 * (points > 0).any(1, keepdims=True)
            found["keypoints"] = np.hstack([points, labelled])[:, :3].ravel().tolist()
    elif len(numbers) > 4 and len(numbers) % 2 == 0 and not joints:
        corners = numbers.reshape(-1, 2)
        found["bbox"] = [*corners.min(0).tolist(), *np.ptp(corners, 0).tolist()]
        found["segmentation"] = [numbers.tolist()]
    else:
        raise ValueError(
            f"it has {len(numbers)} numbers after the class. A box has 4, a polygon 2 for each "
            "corner, and keypoints need a kpt_shape in the YAML file"
        )
    return found


def _class_names(config: dict[str, Any], root: str, text: str, objects: list[Any]) -> list[str]:
    if names := config.get("names"):
        with source.blaming(f"the names in the YAML file of {root}"):
            return [names[str(n) if isinstance(names, dict) else n] for n in range(len(names))]
    for name, _ in paths.children(root) + paths.children(_folder(text)):
        if _NAMES.fullmatch(paths.base(name)):
            return [line.strip() for line in _lines(name, files.read_bytes(name).rstrip())]
    return [*map(str, range(1 + max((each["labels"] for each in objects), default=0)))]


def _lines(name: str, data: bytes) -> list[str]:
    with source.blaming(name):
        return data.decode("utf-8-sig").splitlines()


def _stem(name: str) -> str:
    return paths.base(name).rpartition(".")[0]


def _folder(name: str) -> str:
    return paths.like(name, name[: -len(paths.base(name)) - 1])
