"""Finds the files of each class in a folder of folders, and numbers the classes."""

import collections
import itertools
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxdata._sources import messages
from jaxdata._storage import paths
from jaxdata._storage.file_sets import check_splits


class Media(NamedTuple):
    plural: str
    field: str
    suffixes: tuple[str, ...]

    def has(self, name: str) -> bool:
        name = paths.base(name) if "://" in name else name
        return name.rstrip().lower().endswith(self.suffixes)

    @property
    def without_folders(self) -> str:
        return (
            f"For {self.plural} without labels, write jd.Dataset.list_files(pattern).map("
            f"jd.io.decode_{self.field}, host=True). If a table has the labels, start from "
            "jd.read_csv, and decode each row's file in a host map."
        )


# HEIC cannot be decoded, but a phone's photographs must not go missing without a word.
_IMAGES = (
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .avif .ppm .pgm .pbm .pnm .heic .heif"
)
_RECORDINGS = ".wav .wave .flac .mp3 .ogg .oga .opus .m4a .aac .aif .aiff .au .sph .wma .webm"
IMAGES = Media("images", "image", tuple(_IMAGES.split()))
RECORDINGS = Media("recordings", "audio", tuple(_RECORDINGS.split()))
_SYSTEM_FOLDERS = {"$recycle.bin", "system volume information", "lost+found", "#recycle"}
_SPLIT = re.compile(r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)([-_ ]?(set|data))?", re.I)
_HELD_OUT = re.compile(
    r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval)(?=set|data|[^a-z]|$)", re.I
)
# Folders that say what kind of file they hold, and not what the pictures show.
_NO_CLASS = re.compile(
    r"(jpeg)?images?|imgs?|photos|pictures|audios?|wavs?|clips|recordings|data|masks?|labels?|annotations?|unknown|unlabell?ed",
    re.I,
)
_FILE = re.compile(r"\.[a-z]\w{0,4}$", re.I)
_NUMBER = re.compile(r"-?[0-9]+")
_CALLER = 4  # Above `find` are the source, the reader, and the line that a warning points to.


def find(media: Media, path: paths.Paths, class_names: Any) -> tuple[list[str], list[list[str]]]:
    """The class names, and the sorted files of each."""
    given = None if class_names is None else checked(class_names)
    found: dict[str, list[str]] = {}
    typed = paths.looked_up(paths.items(path), patterns=True)
    names, roots = [name for each in typed for name in _matches(media, each)], set()
    for name in names:
        if paths.is_folder(name):
            roots.add(_above(name, 0))
            for folder in _class_folders(media, name, guessing=given is None):
                files = _files_under(media, folder, {_identity(name)})
                found.setdefault(_class_name(folder), []).extend(files)
        elif media.has(name):
            found.setdefault(_class_name(_above(name, 1)), []).append(name)
            roots.add(_above(name, 2))
        elif len(names) == 1:
            raise NotADirectoryError(f"{name} is not a folder. If it is an archive, unpack it.")
    where, filled = messages.listing(names), [label for label in found if found[label]]
    if not filled:
        raise FileNotFoundError(
            f"There are no {media.plural} in {where}. Expected one folder for each class, with "
            f"files that end in {', '.join(media.suffixes)}."
        )
    labels = given or _numbered(media, where, found, roots)
    keys = {_normal(label): found.get(_normal(label), []) for label in labels}
    for label in (label for label in filled if label not in keys):
        raise ValueError(
            f"{where} has {media.plural} of the class {label!r}, which class_names lacks."
            f"{messages.nearest(label, labels)} It has {messages.listing(map(repr, labels))}."
            " Add the class, or move its folder away."
        )
    if not given and (empty := [label for label in labels if found.get(label) == []]):
        warnings.warn(
            f"{where} has no {media.plural} of {messages.listing(map(repr, empty))}. Each "
            "folder still takes a label. Pass class_names to say which are classes.",
            stacklevel=_CALLER,
        )
    return labels, list(keys.values())


def _matches(media: Media, typed: str) -> list[str]:
    if paths.is_glob(typed, names := paths.expand(typed)):
        # A class may be called "train", and a file anything.
        check_splits(typed, list({_above(n, 2) if media.has(n) else n: None for n in names}))
    return names


def _numbered(media: Media, where: str, found: dict[str, list[str]], roots: set[str]) -> list[str]:
    """The training set's classes come first, so that a label means the same in every split."""
    trains = {train for root in roots if (train := training_folder(root))}
    training = ordered({_class_name(x) for train in trains for x in _entries(media, train)[0]})
    filled = [label for label in found if found[label]]
    shared = not set(training).isdisjoint(filled)
    vague = all(_NO_CLASS.fullmatch(label) for label in filled)
    alone = len(filled) == 1 and (_SPLIT.fullmatch(filled[0]) or (training and not shared))
    if (vague or alone) and not (shared and not all(map(_NO_CLASS.fullmatch, training))):
        raise ValueError(
            f"The {media.plural} of {where} are in {messages.listing(map(repr, filled))}, and "
            "not in a folder for each class, so their labels would mean nothing. "
            f"{media.without_folders} If those are the classes, pass class_names={ordered(filled)}."
        )
    if not shared:  # As in few-shot learning, where each split has classes of its own.
        return ordered(found)
    if new := [label for label in ordered(filled) if label not in training]:
        warnings.warn(
            f"{where} has classes that the training folder beside it lacks: "
            f"{messages.listing(map(repr, new))}. Their labels run on from {len(training)}.",
            stacklevel=_CALLER + 1,
        )
    return training + new


def ordered(names: Iterable[str]) -> list[str]:
    labels = sorted(names)
    return sorted(labels, key=int) if all(map(_NUMBER.fullmatch, labels)) else labels


def training_folder(root: str) -> str | None:
    """`train` for `val`, `seg_train` for `seg_test`, or `train/x` for `val/x`, if it exists."""
    start, parts, end = _divided(root)
    for depth, word in itertools.product((1, 2), ("train", "training", "Train", "Training")):
        renamed = [*parts[:-depth], *(_HELD_OUT.sub(word, part) for part in parts[-depth:])]
        folder = paths.like(root, start + "/".join(renamed) + end)
        if renamed != parts and paths.is_folder(folder):
            return folder
    return None


def _above(name: str, levels: int) -> str:
    start, parts, end = _divided(name)
    return paths.like(name, start + "/".join(parts[: max(len(parts) - levels, 0)]) + end)


def _divided(name: str) -> tuple[str, list[str], str]:
    """A name's protocol, the parts of its path, and the archive that it is in."""
    if not paths.is_url(name):
        return "", os.path.normpath(name).split(os.sep), ""
    inner, archive = paths.split_archive(name)
    protocol, slashes, path = inner.partition("://")
    return protocol + slashes, path.rstrip("/").split("/"), archive


def _class_folders(media: Media, root: str, guessing: bool) -> list[str]:
    """Unless the classes were named, a path that is one level too high or low is refused."""
    folders, loose = _entries(media, root)
    paths.list_ahead(folders)
    names = [paths.base(folder) for folder in folders]
    splits = [folder for folder in folders if _SPLIT.fullmatch(paths.base(folder))]
    inner, direct = _entries(media, folders[0]) if guessing and len(folders) == 1 else ([], [])
    if loose and not folders:
        raise ValueError(
            f"{root} holds {media.plural}, but no folder for each class. If it is one class, "
            f"pass the folder above it. {media.without_folders}"
        )
    if guessing and splits and (len(splits) > 1 or (splits == folders and not direct)):
        raise ValueError(
            f"The folders in {root} look like splits, not classes: {messages.listing(names)}. Pass "
            f"one of them, such as {splits[-1]}. If they are classes, give them as class_names."
        )
    if len(inner) > 1 and not direct:
        raise ValueError(
            f"All {media.plural} in {root} would get the one class {names[0]!r}. If the folders in "
            f"that one are the classes, pass {folders[0]}; else pass class_names={names}."
        )
    if loose:
        stray = f"{root} has {media.plural} that are in no class's folder: {len(loose):,}"
        stray += f", such as {paths.base(loose[0])}."
        if guessing:
            fix = "Move them, or give the folders' names as class_names to read those alone."
            raise ValueError(f"{stray} {fix} {media.without_folders}")
        warnings.warn(f"{stray} They are left out.", stacklevel=_CALLER + 1)
    return folders


def _files_under(media: Media, folder: str, seen: set[str]) -> Iterator[str]:
    """Each real folder is entered once, so links can neither loop nor repeat it."""
    if (identity := _identity(folder)) not in seen:
        seen.add(identity)
        folders, files = _entries(media, folder)
        paths.list_ahead(folders)
        yield from files
        for inner in folders:
            yield from _files_under(media, inner, seen)


def _entries(media: Media, folder: str) -> tuple[list[str], list[str]]:
    """The folders and the files directly in a folder."""
    folders, files = [], []
    for name, is_folder in paths.children(folder):
        if is_folder:
            if paths.base(name).lower() not in _SYSTEM_FOLDERS:
                folders.append(name)
        elif media.has(name):
            files.append(name)
        elif os.path.islink(name) and not os.path.exists(name) and not _FILE.search(name):
            raise FileNotFoundError(
                f"{name} is a link to {os.readlink(name)}, which does not exist. If that is a "
                "folder, its images would be missing and labels could shift. Mend or remove it."
            )
    return folders, files


def _identity(folder: str) -> str:
    return folder if paths.is_url(folder) else os.path.realpath(folder)


def _class_name(folder: str) -> str:
    return _normal(paths.base(folder))


def _normal(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def checked(class_names: Any) -> list[str]:
    has_order = not isinstance(class_names, str | bytes | set | frozenset | dict)
    names = list(class_names) if has_order and hasattr(class_names, "__iter__") else []
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            "class_names must be a list of folder names in the order of their labels, such as "
            f"train.class_names. Got {class_names!r}."
        )
    name, count = collections.Counter(map(_normal, names)).most_common(1)[0]
    if count > 1:
        raise ValueError(f"class_names has {name!r} twice. Each class needs its own folder.")
    return list(map(str, names))
