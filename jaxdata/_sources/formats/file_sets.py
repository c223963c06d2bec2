"""Finds the files of one dataset, and warns where a folder or a glob seems to hold more or less."""

import collections
import re
import sys
import warnings

from jaxdata._runtime import paths
from jaxdata._sources import wording
from jaxdata._sources.formats import compression

_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d{1,6}))([^/\\]*)")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val(?:id(?:ation)?)?|dev)(?![a-z])")


def find_all(pattern: paths.Paths, usual: str) -> list[str]:
    """The files of `pattern`. Of a folder's, those whose name matches `usual`, if any does."""
    found = []
    for name in paths.expand(pattern):
        if not paths.is_folder(name):
            found.append(name)
            continue
        inside = list(paths.walk(name))
        if not inside:
            raise FileNotFoundError(f"The folder {name} holds no files.")
        found += [file for file in inside if re.search(usual, paths.base(file), re.I)] or inside
    return found


def find(pattern: paths.Paths, usual: str) -> list[str]:
    """As `find_all`, with warnings. Files that are named one by one are taken as they are."""
    found = []
    for typed in paths.items(pattern):
        names = find_all(typed, usual)
        if len(names) > 1:
            _check_twins(typed, names)
            _check_shards(typed, names)
            _check_splits(typed, names)
        found += names
    return found


def _check_twins(typed: str, names: list[str]) -> None:
    known = set(names)
    for name in names:
        plain = re.sub(compression.SUFFIX + "$", "", name, flags=re.IGNORECASE)
        if plain != name and plain in known:
            _warn(
                f"{typed} holds both {plain} and {paths.base(name)}, so their records are read "
                "twice. Pass a glob that matches one form."
            )
            return


def _check_shards(typed: str, names: list[str]) -> None:
    if re.search(r"[?[]|\d\*", paths.base(typed)):  # Such a glob picks some shards on purpose.
        return
    numbers = collections.defaultdict(set)
    for name in names:
        if match := _SHARD.fullmatch(name):
            numbers[match[1], int(match[4])].add(int(match[2]))
    for (stem, total), present in numbers.items():
        if len(present) < total:
            first = int(total in present)  # Some count from 1.
            absent = next(n for n in range(first, total + first) if n not in present)
            _warn(
                f"{typed} has only {len(present)} of the {total} shards {stem}*, and lacks number "
                f"{absent}. If that is meant, pass a list of the files."
            )
            return


def _check_splits(typed: str, names: list[str]) -> None:
    if not paths.is_folder(paths.expand(typed)[0]):
        return
    parts = [set(_SPLIT.findall(name.lower())) for name in names]
    splits = sorted(set.union(*parts) - set.intersection(*parts))
    if "train" in splits and len(splits) > 1:
        _warn(
            f"{typed} holds files of several splits ({wording.listing(splits)}), and all are read "
            "as one. Pass a glob that matches one split, or a list of the files."
        )


def _warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("jaxdata."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
