"""Finds the files of one CIFAR split, on disk or in an archive."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Callable, Iterator

from jaxdata._sources import messages
from jaxdata._sources.formats import tar
from jaxdata._storage import compression, faults, file_sets, limits, paths
from jaxdata._storage.files import open_stream, read_bytes

_BATCH = rf"(\.bin)?{compression.SUFFIX}"
_SPLITS = {"train": rf"(data_batch_\d+|train){_BATCH}", "test": rf"(test_batch|test){_BATCH}"}
NAME_FILES = ("batches.meta.txt", "fine_label_names.txt", "batches.meta", "meta")


def split_of(name: str) -> str | None:
    base = paths.base(name).lower()
    return next((split for split, usual in _SPLITS.items() if re.fullmatch(usual, base)), None)


def find(path: paths.Paths, split: str) -> list[str]:
    """Batch files and archives."""
    found = []
    for typed in paths.items(path):
        matches = paths.expand(typed)
        if len(matches) > 1 or paths.is_folder(matches[0]):
            found += choose(paths.files(matches), split, typed)
        elif split == "test" and split_of(matches[0]) == "train":
            raise ValueError(f"{typed} is training data, but split='test'. Pass its folder.")
        else:
            found += matches
    if {"train", "test"} <= set(map(split_of, found)):
        raise ValueError(
            f"The list has both training and test files: {messages.listing(map(paths.base, found))}"
            ". Pass their folder and a split. For both, concatenate the two Datasets."
        )
    return found


def choose(names: list[str], split: str, origin: str) -> list[str]:
    """Among all that a folder or an archive holds, one copy of the split."""
    chosen = [name for name in names if split_of(name) == split]
    if not any(map(split_of, names)):
        bases = {name: paths.base(name).lower() for name in names}
        binary = [name for name, base in bases.items() if re.search(rf"\.bin{_BATCH}$", base)]
        chosen = [name for name in binary if ("test" in bases[name]) == (split == "test")]
        file_sets.check_splits(origin, chosen)
        if not binary:
            chosen = list(filter(_is_named_archive, names))
            return _one_dataset(chosen, origin)[:1] or _none(names, split, origin)
    if not chosen:
        return _none(names, split, origin)
    folder = _one_dataset(sorted({_folder(name) for name in chosen}), origin)[0]
    by_stem: dict[str, str] = {}
    # A batch may be there in several forms. The plain binary one is the cheapest to read.
    for name in sorted(chosen, key=lambda name: not name.lower().endswith(".bin")):
        if _folder(name) == folder:
            by_stem.setdefault(re.sub(_BATCH + "$", "", paths.base(name).lower()), name)
    numbers = {int(stem[11:]) for stem in by_stem if re.fullmatch(r"data_batch_\d+", stem)}
    gaps = sorted(set(range(1, min(max(numbers | {0}), 6))) - numbers)
    if gaps and not re.search(r"[?[]", paths.base(origin)):  # Such a glob picks some on purpose.
        raise limits.Refused(
            f"{origin} lacks data_batch_{gaps[0]}. If that is meant, pass a list of the files."
        )
    return [by_stem[stem] for stem in sorted(by_stem)]


def _folder(name: str) -> str:
    return "".join(name.rsplit(paths.base(name), 1))


def _one_dataset(places: list[str], origin: str) -> list[str]:
    """Raises unless the folders or archives are one, or are forms of the same set."""
    marks = [re.findall(r"cifar-(100?)-(?:batches-|binary|python)", place) for place in places]
    if len(places) > 1 and not (all(marks) and len({mark[-1] for mark in marks}) == 1):
        raise ValueError(f"{origin} holds several datasets: {messages.listing(places)}. Pass one.")
    return places


def _none(names: list[str], split: str, origin: str) -> list[str]:
    usual = "data_batch_1.bin or train.bin" if split == "train" else "test_batch.bin or test.bin"
    raise FileNotFoundError(
        f"{origin} holds no CIFAR {split} files, such as {usual}, or those names without .bin. "
        f"It has {messages.listing(map(paths.base, names)) or 'nothing'}. "
        "For class folders of images, use read_image_folder."
    )


def class_name_files(batch: str) -> Iterator[bytes]:
    """The content of each file beside a batch that may list its classes."""
    for base in NAME_FILES:
        # A bucket that cannot be listed answers "forbidden" for a name that it lacks.
        with contextlib.suppress(*faults.ABSENT, *[PermissionError] * paths.is_url(batch)):
            yield read_bytes(paths.like(batch, base.join(batch.rsplit(paths.base(batch), 1))))


def is_archive(name: str, codec: str | None) -> bool:
    return codec == "zip" or compression.head(name, 262, codec)[257:] == b"ustar"


def unpack(name: str, codec: str | None, split: str) -> tuple[dict[str, bytes], list[bytes]]:
    """The batches of a split by name, and the files that may list its classes. All in memory."""
    inside, kept, total = [], {}, 0
    files = _zipped(name) if codec == "zip" else tar.regular_files(name, codec)
    try:
        for member, size, read in files:
            base = posixpath.basename(member)
            if paths.is_litter(base) or _is_named_archive(member):
                continue
            inside.append(member)
            other = split_of(member) is None and ".bin" in base.lower()
            if split_of(member) == split or base in NAME_FILES or other:
                total += size
                if total > limits.FREE_EXPANSION_BYTES:
                    raise limits.Refused(
                        f"The CIFAR files in {name} take over {limits.FREE_EXPANSION_BYTES:,} "
                        "bytes, the limit for an archive. Extract it, and pass the folder."
                    )
                kept[member] = read()
    except compression.ZIP_ERRORS as error:
        raise ValueError(f"{name} is damaged: {error}.") from None
    return {member: kept[member] for member in choose(inside, split, name)}, [
        kept[member] for member in kept if posixpath.basename(member) in NAME_FILES
    ]


def _is_named_archive(name: str) -> bool:
    return re.search(r"cifar.*\.(t?gz|tar|zip)$", paths.base(name), re.I) is not None


def _zipped(name: str) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    with open_stream(name) as file:
        archive, members = compression.open_zip(name, file)
        for info in members:
            yield info.filename, info.file_size, functools.partial(archive.read, info)
