"""`read_coco`: instances, keypoints and captions in COCO's JSON."""

import collections
import json
import re
from collections.abc import Iterator
from typing import Any

from jaxdata._dataset import Dataset
from jaxdata._sources import base, messages
from jaxdata._sources.detection import segmentation, source
from jaxdata._sources.detection.source import Annotated, Notes
from jaxdata._storage import files, paths
from jaxdata._verbs import checks

Entry = dict[str, Any]


def read_coco(
    annotations: paths.Paths,
    images: paths.Paths,
    *,
    masks: bool = True,
    storage_options: paths.Options = None,
) -> Dataset:
    """The images that COCO's JSON lists, in its order, with or without objects.

    An element has "image" (the file's bytes), "image_size" and COCO's "image_id". For each object
    it has "boxes", "boxes_valid", "boxes_share", "labels" (an index into `ds.class_names` and
    `ds.category_ids`), "areas" (in the pixels of the JSON) and "is_crowd". Where the files hold
    them, it also has bool "masks" (N, H, W), "captions", and "keypoints" (N, K, 2) with
    "keypoints_valid" (labelled) and "keypoints_seen" (not hidden), whose pairs are `ds.flip_pairs`.

    Args:
        annotations: A JSON file. Or several for the same images, such as instances and keypoints.
        images: The folder that each "file_name" is in.
        masks: With False there are none, which is quicker. Polygons need the extra `masks`.
        storage_options: For a store's client, as in fsspec.
    """
    names = paths.expand(paths.items(annotations, storage_options))
    listed, categories, objects, captions = _merged(names)
    ids = sorted(categories)
    labels = {number: label for label, number in enumerate(ids)}
    every = [each for some in objects.values() for each in some.values()]
    skeletons = {tuple(each.get("keypoints") or ()) for each in categories.values()} - {()}
    joints = max([*map(len, skeletons), *(len(x.get("keypoints") or ()) // 3 for x in every), 0])

    def notes() -> Iterator[Notes]:
        for number, image in listed.items():
            with source.blaming(f"image {number!r} of {messages.listing(names)}"):
                own = [_object(each, labels) for each in objects.pop(number, {}).values()]
                size = int(image.get("height") or 0), int(image.get("width") or 0)
            name = number if numbered else str(number)
            yield Notes(name, own, size if all(size) else None, tuple(captions[number]))

    numbered = all(isinstance(number, int) and abs(number) < 2**63 for number in listed)
    has_masks = checks.flag(masks, "masks") and any(each.get("segmentation") for each in every)
    others = ["areas", "is_crowd", *["captions"] * bool(captions), *["masks"] * has_masks]
    pictures = _files(listed, *paths.items(images, storage_options))
    classes = [str(categories[number].get("name", number)) for number in ids]
    found = Annotated(f"read_coco({names[0]!r})", pictures, notes(), classes, others, joints)
    found.category_ids = tuple(ids)
    found.flip_pairs = _flip_pairs(*skeletons) if len(skeletons) == 1 else None
    return base.dataset(found)


def _merged(names: list[str]) -> tuple[dict[Any, Entry], dict[Any, Entry], Any, Any]:
    """Images and categories by id, and each image's objects and captions."""
    images: dict[Any, Entry] = {}
    categories: dict[Any, Entry] = {}
    objects: Any = collections.defaultdict(dict)
    captions = collections.defaultdict(list)
    for name in names:
        with source.blaming(f"{name} as COCO's JSON"):
            content = json.loads(files.read_bytes(name))
            if not isinstance(content, dict):
                raise ValueError("it is a list, as predictions are, and names no images")
            _add(images, content["images"], "file_name")
            _add(categories, content.get("categories", ()), "name")
            seen: collections.Counter[Any] = collections.Counter()
            for each in content.get("annotations", ()):
                if (image := each["image_id"]) not in images:
                    raise ValueError(f"an annotation is of image {image!r}, which is not listed")
                if "segments_info" in each:
                    raise ValueError("it is panoptic, and only instances can be read")
                if "caption" in each:
                    captions[image].append(each["caption"])
                    continue
                # Another file may say more of an object. Within one, some tools repeat ids.
                seen[key := (image, each.get("id"))] += 1
                known = objects[image].setdefault((key, seen[key]), each)
                if any(known.get(field) != each.get(field) for field in ("category_id", "bbox")):
                    raise ValueError(f"annotation {key[1]!r} is another object in an earlier file")
                known |= each
    return images, categories, objects, captions


def _add(known: dict[Any, Entry], entries: list[Entry], name: str) -> None:
    for entry in entries:
        earlier = known.setdefault(entry["id"], entry)
        if earlier.get(name) != entry.get(name):
            raise ValueError(f"{earlier[name]!r} and {entry[name]!r} share the id {entry['id']!r}")
        earlier |= entry


def _object(given: Entry, labels: dict[Any, int]) -> Entry:
    if (category := given["category_id"]) not in labels:
        raise ValueError(f"an object is of category {category!r}, which is not listed")
    if not given.get("bbox") and given.get("segmentation"):
        given["bbox"] = segmentation.box(given["segmentation"])
    *_, width, height = box = [float(number) for number in given["bbox"] or [0] * 4]
    return {name: given[name] for name in ("segmentation", "keypoints") if name in given} | {
        "bbox": box,
        "labels": labels[category],
        "areas": width * height if given.get("area") is None else float(given["area"]),
        "is_crowd": bool(int(given.get("iscrowd") or 0)),
    }


def _files(listed: dict[Any, Entry], folder: str) -> list[str]:
    """Tools write names from other folders too, so the longest ending that is there counts."""
    present = source.within(folder)
    found, names = [], dict[str, str]()
    for number, image in listed.items():
        name = image.get("file_name") or image.get("coco_url") or f"image {number}"
        file = next(filter(None, map(present.get, source.endings(name))), None)
        if file is None or names.setdefault(file, name) != name:
            raise FileNotFoundError(
                f"The annotations list {name}, which is not in {folder}. Pass the folder that it "
                "is in, or take it out of the JSON."
            )
        found.append(file)
    return found


def _flip_pairs(joints: tuple[str, ...]) -> tuple[tuple[int, int], ...] | None:
    """None if no name says which side it is on."""
    names = [name.lower() for name in joints]
    mirrored = [re.sub(r"(?<![a-z])l(?![a-z])", "r", x.replace("left", "right")) for x in names]
    pairs = [(i, names.index(x)) for i, x in enumerate(mirrored) if x != names[i] and x in names]
    return tuple(pairs) or None
