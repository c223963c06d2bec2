"""`read_voc`: Pascal VOC's layout, with an XML file for each image."""

import re
from collections.abc import Callable, Collection, Sequence
from xml.etree import ElementTree

from jaxdata._dataset import Dataset
from jaxdata._sources import base, image_classes, messages
from jaxdata._sources.detection import source
from jaxdata._sources.detection.source import Annotated, Notes
from jaxdata._storage import files, paths

_FLAGS = {"is_difficult": "difficult", "is_truncated": "truncated"}
_KIND = re.compile(r"(?<![^/])((jpeg)?images|annotations)/", re.I)
_LIST = re.compile(r"ImageSets/(?:Main/)?(.*)\.txt")


def read_voc(
    folder: paths.Paths,
    split: str | None = None,
    *,
    class_names: Sequence[str] | None = None,
    storage_options: paths.Options = None,
) -> Dataset:
    """Images with Pascal VOC's XML: in `JPEGImages` and `Annotations`, or side by side.

    An element has "image" (the file's bytes), "image_size" and "image_id" (the name). For each
    object it has "boxes", "boxes_valid", "boxes_share", "labels", "is_difficult" and
    "is_truncated". The numbers in a file are taken as a box's edges, as tfds and torchvision do.

    Args:
        folder: Such as `VOCdevkit/VOC2012`.
        split: A list in `ImageSets/Main` or a folder, such as "train". None reads every annotated
            image. A list such as "Segmentation/train" adds the file in `SegmentationClass` as
            "mask", with its own numbers: in VOC's, 0 is the background and 255 is to be ignored.
        class_names: In the order of their labels. By default they are the names in all the XML
            files, sorted, so that every split has the same labels.
        storage_options: For a store's client, as in fsspec.
    """
    (root,) = paths.expand(paths.items(folder, storage_options))
    present = source.within(root)
    notes, images = _by_id(present, _is_xml), _by_id(present, image_classes.IMAGES.has)
    if not notes:
        raise FileNotFoundError(f"{root} has no XML files of annotations.")
    ids = list(notes) if split is None else _listed(root, present, notes, split)

    def each_of(found: dict[str, str], what: str, pattern: str = "{}") -> list[str]:
        for name in (name for name in ids if pattern.format(name) not in found):
            raise FileNotFoundError(f"{root} has no {what} for {name!r}.")
        return [found[pattern.format(name)] for name in ids]

    own, pictures = each_of(notes, "XML file"), each_of(images, "image")
    has_masks = str(split).startswith("Segmentation/")
    masks = each_of(present, "mask", "SegmentationClass/{}.png") if has_masks else ()
    parsed = _all_parsed(own if class_names is not None else [*notes.values()])
    seen = {each["name"]: file for file in parsed for each in parsed[file].objects}
    names = _class_names(root, seen) if class_names is None else image_classes.checked(class_names)
    labels = {name: label for label, name in enumerate(names)}
    for name in seen.keys() - labels:
        raise ValueError(
            f"{seen[name]} has an object of the class {name!r}, which class_names lacks."
            f"{messages.nearest(name, names)}"
        )
    for each in (each for some in parsed.values() for each in some.objects):
        each["labels"] = labels[each.pop("name")]
    told = (parsed[notes[name]]._replace(image_id=name) for name in ids)
    title, others = f"read_voc({root!r}, {split!r})", [*_FLAGS, *["mask"] * has_masks]
    return base.dataset(Annotated(title, pictures, told, names, others, class_masks=masks))


def _is_xml(name: str) -> bool:
    return paths.base(name).lower().endswith(".xml")


def _by_id(present: dict[str, str], wanted: Callable[[str], bool]) -> dict[str, str]:
    """An id is a path without the folder for its kind. Where those are, other files are not."""
    named = [(_KIND.sub("", inner, 1), name, inner) for inner, name in present.items()]
    usual = source.by_stem(((key, name) for key, name, inner in named if key != inner), wanted)
    return usual or source.by_stem(present.items(), wanted)


def _listed(root: str, present: dict[str, str], ids: Collection[str], split: str) -> list[str]:
    found = ((_LIST.fullmatch(inner), name) for inner, name in present.items())
    lists = {match[1]: name for match, name in found if match}
    if split in lists:
        with source.blaming(lists[split]):
            lines = files.read_bytes(lists[split]).decode("utf-8-sig").splitlines()
        return list(dict.fromkeys(filter(None, map(str.strip, lines))))
    if inside := [name for name in ids if name.startswith(f"{split}/")]:
        return inside
    known = sorted({*lists, *(name.partition("/")[0] for name in ids if "/" in name)})
    raise ValueError(messages.unknown("split", str(split), root, sorted(known, key=len)))


def _class_names(root: str, seen: Collection[str]) -> list[str]:
    """Those of a training folder beside it come first, so that a label means the same in both."""
    folder = image_classes.training_folder(root)
    parsed = _all_parsed([*_by_id(source.within(folder), _is_xml).values()] if folder else [])
    training = {each["name"] for some in parsed.values() for each in some.objects}
    training = set() if training.isdisjoint(seen) else training
    return image_classes.ordered(training) + image_classes.ordered(set(seen) - training)


def _all_parsed(names: list[str]) -> dict[str, Notes]:
    return dict(zip(names, map(_parsed, names, files.read_all(names)), strict=True))


def _parsed(name: str, data: bytes) -> Notes:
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
            found = {"name": _text(each, "name"), "bbox": [left, top, right - left, bottom - top]}
            flags = {key: each.findtext(tag, "").strip().lower() for key, tag in _FLAGS.items()}
            objects.append(found | {field: text in ("1", "true") for field, text in flags.items()})
    return Notes(name, objects, (height, width) if height and width else None)


def _text(element: ElementTree.Element, tag: str) -> str:
    if not (text := element.findtext(tag, "").strip()):
        raise ValueError(f"an object has no <{tag}>")
    return text
