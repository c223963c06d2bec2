"""`read_voc`: Pascal VOC's layout, with an XML file for each image."""

from collections.abc import Sequence
from xml.etree import ElementTree

import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._elements.trees import Spec
from jaxdata._sources import base, image_classes, messages
from jaxdata._sources.detection import source
from jaxdata._sources.detection.source import TEXT, Annotated, Notes, each_object
from jaxdata._storage import files, paths

_FLAGS = {"is_difficult": "difficult", "is_truncated": "truncated"}


def read_voc(
    folder: paths.Paths,
    split: str | None = None,
    *,
    class_names: Sequence[str] | None = None,
    storage_options: paths.Options = None,
) -> Dataset:
    """The images of a folder that has `JPEGImages` and `Annotations`, as Pascal VOC does.

    An element has "image" (the file's bytes), "image_size" and "image_id" (the name). For each
    object it has "boxes", "boxes_valid", "boxes_share", "labels", "is_difficult" and
    "is_truncated". The numbers in a file are taken as a box's edges, as tfds and torchvision do.

    Args:
        folder: Such as `VOCdevkit/VOC2012`.
        split: A list in `ImageSets/Main`, such as "train". None reads every annotated image.
        class_names: In the order of their labels. By default they are all the names in
            `Annotations`, sorted, so that every split has the same labels.
        storage_options: For a store's client, as in fsspec.
    """
    (root,) = paths.expand(paths.items(folder, storage_options))
    notes = source.within(paths.join(root, "Annotations"))
    notes = {key[:-4]: name for key, name in notes.items() if key.lower().endswith(".xml")}
    images = source.by_stem(paths.join(root, "JPEGImages"))
    ids = list(notes) if split is None else _listed(root, split)
    for name in ids:
        if name not in images or name not in notes:
            lacking = "JPEGImages" if name in notes else "Annotations"
            raise FileNotFoundError(f"{paths.join(root, lacking)} has no file for {name!r}.")
    needed = list(notes) if class_names is None else ids
    contents = zip(needed, files.read_all([notes[name] for name in needed]), strict=True)
    parsed = {name: _parsed(name, notes[name], data) for name, data in contents}
    seen = {each["name"]: name for name in parsed for each in parsed[name].objects}
    names = (
        image_classes.ordered(seen) if class_names is None else image_classes.checked(class_names)
    )
    labels = {name: label for label, name in enumerate(names)}
    for name in seen.keys() - labels:
        raise ValueError(
            f"{notes[seen[name]]} has an object of the class {name!r}, which class_names lacks."
            f"{messages.nearest(name, names)}"
        )
    for each in (each for some in parsed.values() for each in some.objects):
        each["labels"] = labels[each.pop("name")]
    fields = {"image_id": Spec((), TEXT), "labels": each_object(np.int64)}
    fields |= dict.fromkeys(_FLAGS, each_object(bool))
    found = [images[name] for name in ids], map(parsed.__getitem__, ids)
    return base.dataset(Annotated(f"read_voc({root!r}, {split!r})", *found, names, fields))


def _listed(root: str, split: str) -> list[str]:
    lists = source.within(paths.join(root, "ImageSets/Main"))
    if f"{split}.txt" not in lists:
        known = sorted((name.removesuffix(".txt") for name in lists), key=len)
        raise ValueError(messages.unknown("split", str(split), root, known))
    with source.blaming(name := lists[f"{split}.txt"]):
        lines = files.read_bytes(name).decode("utf-8-sig").splitlines()
    return list(dict.fromkeys(filter(None, map(str.strip, lines))))


def _parsed(image_id: str, name: str, data: bytes) -> Notes:
    with source.blaming(name):
        tree = ElementTree.fromstring(data)
        if tree.tag != "annotation":
            raise ValueError(f"it holds <{tree.tag}>, not <annotation>")
        # Some tools write a size of 0.
        height, width = (int(float(tree.findtext(f"size/{x}") or 0)) for x in ("height", "width"))
        objects = []
        for each in tree.findall("object"):
            corners = ("xmin", "ymin", "xmax", "ymax")
            left, top, right, bottom = (float(_text(each, f"bndbox/{x}")) for x in corners)
            flags = {
                field: (each.findtext(tag) or "").strip().lower() for field, tag in _FLAGS.items()
            }
            objects.append(
                {"name": _text(each, "name"), "bbox": [left, top, right - left, bottom - top]}
                | {field: text in ("1", "true") for field, text in flags.items()}
            )
    return Notes(objects, (height, width) if height and width else None, {"image_id": image_id})


def _text(element: ElementTree.Element, tag: str) -> str:
    if not (text := (element.findtext(tag) or "").strip()):
        raise ValueError(f"an object has no <{tag}>")
    return text
