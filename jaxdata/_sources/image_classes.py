"""Finds the files of each class in a folder of folders, and numbers the classes."""

import itertools
import os
import re
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxdata._sources import messages
from jaxdata._storage import paths
from jaxdata._storage.file_sets import check_splits


class Media(NamedTuple):
    plural: str
    field: str
    suffixes: tuple[str, ...]

    def has(self, name: str) -> bool:
        return (
            (paths.base(name) if "://" in name else name).rstrip().lower().endswith(self.suffixes)
        )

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


def find(media: Media, path: paths.Paths, class_names: Any) -> tuple[list[str], list[list[str]]]:
    """The class names, and the sorted files of each."""
    given = None if class_names is None else checked(class_names)
    found: dict[str, list[str]] = {}
    typed = paths.looked_up(paths.items(path), patterns=True)
    names, roots = [name for each in typed for name in _matches(media, each)], set()
    for name in names:
        if paths.is_folder(name):
            roots.add(_above(name, 0))
            for label, files in _classes_in(media, name, guessing=given is None):
                found.setdefault(label, []).extend(files)
        elif media.has(name):
            found.setdefault(_class_name(_parent(name)), []).append(name)
            roots.add(_above(name, 2))
        elif len(names) == 1:
            raise NotADirectoryError(
                f"{name} is not a folder. If it is an archive, unpack it and pass the folder "
                "that has one folder for each class."
            )
    where = messages.listing(names)
    if not any(found.values()):
        raise FileNotFoundError(
            f"There are no {media.plural} in {where}. Expected one folder for each class, with "
            f"files that end in {', '.join(media.suffixes)}."
        )
    if given is not None:
        keys = [_normal(name) for name in given]
        for label, files in found.items():
            if files and label not in keys:
                raise ValueError(
                    f"{where} has {media.plural} of the class {label!r}, which class_names lacks."
                    f"{messages.nearest(label, given)} It has {messages.listing(map(repr, given))}."
                    " Add the class, or move its folder away."
                )
        return given, [found.get(key, []) for key in keys]
    labels = _numbered(media, where, found, _training_classes(media, roots))
    if empty := [label for label in labels if label in found and not found[label]]:
        _warn(
            f"{where} has no {media.plural} of {messages.listing(map(repr, empty))}. Each "
            "folder still takes a label. Pass class_names to say which are classes."
        )
    return labels, [found.get(label, []) for label in labels]


def _matches(media: Media, typed: str) -> list[str]:
    names = paths.expand(typed)
    if paths.is_glob(typed, names):
        # A class may be called "train", and a file anything.
        roots = {_above(name, 2) if media.has(name) else name: None for name in names}
        check_splits(typed, list(roots))
    return names


def _numbered(
    media: Media, where: str, found: dict[str, list[str]], training: list[str]
) -> list[str]:
    """The training set's classes come first, so that a label means the same in every split."""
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
        _warn(
            f"{where} has classes that the training folder beside it lacks: "
            f"{messages.listing(map(repr, new))}. Their labels run on from {len(training)}."
        )
    return training + new


def ordered(names: Iterable[str]) -> list[str]:
    labels = sorted(names)
    return sorted(labels, key=int) if all(map(_NUMBER.fullmatch, labels)) else labels


def _training_classes(media: Media, roots: set[str]) -> list[str]:
    """Those of `train` for `val`, of `seg_train` for `seg_test`, or of `train/x` for `val/x`."""
    folders = {found for root in roots if (found := training_folder(root))}
    return ordered(
        {_class_name(inner) for folder in folders for inner in _entries(media, folder)[0]}
    )


def training_folder(root: str) -> str | None:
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
    protocol, slashes, rest = name.partition("://")
    path, colons, archive = rest.partition("::")
    return protocol + slashes, path.rstrip("/").split("/"), colons + archive


def _classes_in(media: Media, root: str, guessing: bool) -> list[tuple[str, list[str]]]:
    folders, loose = _entries(media, root)
    paths.list_ahead(folders)
    if not folders and loose:
        raise ValueError(
            f"{root} holds {media.plural}, but no folder for each class. If it is one class, "
            f"pass the folder above it. {media.without_folders}"
        )
    if guessing and folders:
        _check_level(media, root, folders)
    if loose:
        stray = (
            f"{root} has {media.plural} that are in no class's folder: {len(loose):,}, such as "
            f"{paths.base(loose[0])}."
        )
        if guessing:
            raise ValueError(
                f"{stray} Move them, or give the folders' names as class_names to read those "
                f"alone. {media.without_folders}"
            )
        _warn(f"{stray} They are left out.")
    return [
        (_class_name(each), list(_files_under(media, each, {_identity(root)}))) for each in folders
    ]


def _check_level(media: Media, root: str, folders: Sequence[str]) -> None:
    """Catches a path that is one level too high, whose labels would all be wrong."""
    names = [paths.base(folder) for folder in folders]
    splits = [f for f, name in zip(folders, names, strict=True) if _SPLIT.fullmatch(name)]
    if len(splits) > 1 or (splits == folders and not _entries(media, splits[0])[1]):
        raise ValueError(
            f"The folders in {root} look like splits, not classes: {messages.listing(names)}. Pass "
            f"one of them, such as {splits[-1]}. If they are classes, give them as class_names."
        )
    if len(folders) == 1:
        inner, direct = _entries(media, folders[0])
        if len(inner) > 1 and not direct:
            raise ValueError(
                f"All {media.plural} in {root} would get the one class {names[0]!r}. If the "
                f"folders in that one are the classes, pass {folders[0]}; else pass "
                f"class_names={names}."
            )


def _files_under(media: Media, folder: str, seen: set[str]) -> Iterator[str]:
    """Each real folder is entered once, so links can neither loop nor repeat it."""
    if (identity := _identity(folder)) in seen:
        return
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


def _parent(name: str) -> str:
    if not paths.is_url(name):
        return os.path.dirname(os.path.normpath(name))
    return next(link for link in name.split("::") if "://" in link).rpartition("/")[0]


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
    seen = set()
    for name in map(_normal, names):
        if name in seen:
            raise ValueError(f"class_names has {name!r} twice. Each class needs its own folder.")
        seen.add(name)
    return list(map(str, names))


def _warn(message: str) -> None:
    """Points at the first caller outside this package, however deep the walk is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
