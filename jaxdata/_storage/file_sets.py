"""Finds the files of one dataset, and refuses a folder or a glob that holds more or less."""

import collections
import fnmatch
import itertools
import re
from collections.abc import Sequence

from jaxdata._storage import compression, paths, urls
from jaxdata._storage.files import pin_all

_AS_A_LIST = "To read them as they are, pass a list of the files, as from sorted(glob.glob(...))."
_SHARD = re.compile(r"(.*?)(\d+)([-_]of[-_](\d{1,6}))(?!\d)([^/\\]*)")
_OF_A_YEAR = re.compile(r"(?<!\d)\d{1,3}[-_]of[-_](19\d\d|20[0-3]\d)(?!\d)")  # week_12_of_2023
_SPLIT = re.compile(
    r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?:set|data)?(?![a-z])"
)


def find(pattern: paths.Paths, usual: str) -> list[str]:
    """The files of `pattern`, pinned. Of a folder's, those whose name matches `usual`, if any does.

    Files that are named one by one are taken as they are.
    """
    found: list[str] = []
    for typed in paths.looked_up(paths.items(pattern), patterns=True):
        matches = paths.expand(typed)
        folders = set(filter(paths.is_folder, matches))
        names = [n for m in matches for n in (_inside(m, usual) if m in folders else [m])]
        if folders or paths.is_glob(typed, matches):
            _check_copies(typed, names)
            check_shards(typed, names, "*" if folders else paths.base(typed))
            check_splits(typed, names)
        found += names
    return list(pin_all(found))


def matching(patterns: paths.Paths, options: paths.Options) -> list[str]:
    """The names for `list_files`, each once, and relative where the pattern is."""
    found = []
    for typed in paths.looked_up(paths.items(patterns, options), patterns=True):
        names = paths.expand(typed, absolute=False)
        if paths.is_glob(typed, names):
            check_shards(typed, names, paths.base(typed))
        found += names
    # These are the user's data, and may go to a client that needs the whole of a signed URL.
    return [
        n if options or urls.revealed(n) == n else urls.revealed(n) for n in dict.fromkeys(found)
    ]


def _inside(folder: str, usual: str) -> list[str]:
    inside = paths.files(folder)
    return [file for file in inside if re.search(usual, paths.base(file), re.I)] or inside


def _check_copies(typed: str, names: list[str]) -> None:
    forms: dict[str, str] = {}
    for name in names:
        plain = re.sub(compression.SUFFIX + "$", "", name, flags=re.IGNORECASE)
        if (other := forms.setdefault(plain, name)) != name:
            raise ValueError(
                f"{typed} holds both {other} and {paths.base(name)}, whose records would be read "
                "twice. Pass a glob that matches one form, or a list of the files."
            )


def check_shards(typed: str, names: Sequence[str], wanted: str = "*") -> None:
    """Raises if a shard such as `x-01-of-04` is absent, and `wanted` would have matched it."""
    groups = collections.defaultdict(list)
    for name in names:
        folder, _, base = name.partition("::")[0].replace("\\", "/").rpartition("/")
        if (match := _SHARD.fullmatch(base)) and not _OF_A_YEAR.search(base):
            groups[match[1], int(match[4])].append((folder, match))
    totals: dict[tuple[str, str, str], int] = {}
    for (stem, total), shards in groups.items():
        for folder, match in shards:
            if (other := totals.setdefault((folder, stem, _form(match[5])), total)) != total:
                raise ValueError(
                    f"{typed} holds two sets of shards {stem}*, of {other} and of {total}, so one "
                    f"may be left from an earlier run. Pass a glob that matches one. {_AS_A_LIST}"
                )
        by_folder = collections.defaultdict(list)
        # Where no number comes twice, one set may have been spread over several folders.
        spread = len({int(match[2]) for _, match in shards}) == len(shards)
        for folder, match in shards:
            by_folder["" if spread else folder].append(match)
        for found in by_folder.values():
            if (absent := _absent(found, total, wanted)) is not None:
                raise ValueError(
                    f"{typed} has only {len(found)} of the {total} shards {stem}*, and lacks "
                    f"number {absent}. {_AS_A_LIST}"
                )


def _absent(found: list[re.Match[str]], total: int, wanted: str) -> int | None:
    present, like = {int(match[2]) for match in found}, found[0]
    width = min(len(match[2]) for match in found)

    def first_absent(start: int) -> int | None:
        for number in range(start, start + total):
            name = f"{like[1]}{number:0{width}}{like[3]}{like[5]}"
            if number not in present and fnmatch.fnmatchcase(name, wanted):
                return number
        return None

    # Some count from 1. Where that cannot be told, a shard must be absent either way.
    starts = [0] if 0 in present else [1] if total in present else [0, 1]
    absent = [first_absent(start) for start in starts]
    return None if None in absent else absent[0]


def check_splits(typed: str, names: Sequence[str]) -> None:
    """Raises if some names are of one split, and some of another."""
    if re.search(r"=[*?[]", typed):  # As in `split=*`, which asks for them all.
        return
    examples: dict[tuple[str, ...], str] = {}
    by_form: dict[str, dict[tuple[str, ...], str]] = collections.defaultdict(dict)
    counts: collections.Counter[tuple[str, ...]] = collections.Counter()
    for name in names:
        lowered = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
        words = tuple(_SPLIT.findall(lowered))
        examples[words] = by_form[_form(lowered)][words] = name
        counts[words] += 1
    for group in [*by_form.values(), examples]:
        for one, other in itertools.combinations(group, 2):
            # What both have, such as a parent folder named train_runs, tells nothing.
            own = collections.Counter(one) - collections.Counter(other)
            others = collections.Counter(other) - collections.Counter(one)
            # blood_test beside dev_notes is no pair of splits, nor are two titles among many books.
            likely = "train" in own + others and counts[one] + counts[other] > len(names) / 10
            if own and others and (likely or group is not examples):
                raise ValueError(
                    f"{typed} holds files of several splits, such as {group[one]} and "
                    f"{group[other]}. Pass a glob that matches one split. {_AS_A_LIST}"
                )


def _form(name: str) -> str:
    return re.sub(r"[0-9a-f]{8,}|\d+", "", _SPLIT.sub("", name))
