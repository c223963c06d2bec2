"""From a `huggingface:` name to the files of each split, by the rules of the `datasets` library."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from jaxdata._sources import messages
from jaxdata._sources.formats import indexing
from jaxdata._sources.parquet.file import ParquetFile
from jaxdata._storage import file_sets, paths, urls
from jaxdata._storage.files import pin_all, read_bytes

_NAME = re.compile(r"huggingface:([\w.-]+?)(?:__|/)([\w.-]+)(@[\w.%-]+)?(?:/([^:]+))?")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
# A word tells the split in a folder's name, or else in a file's.
_PLACES = (r"(^|[/\-._ \d])({})([\-._ \d].*)?/", r"(^|[/\-._ \d])({})[\-._ \d][^/]*$")
_NO_DATA = re.compile(r"\.(md|py|ipynb)$|/(metadata\.\w+|LICENSE\S*|dataset_infos?\.json)$")


class Repository(Mapping[str, Sequence[int]]):
    """One config's splits. Their files are listed, and counted, only when they are asked for."""

    def __init__(self, name: str, options: paths.Options) -> None:
        if not (match := _NAME.fullmatch(name)):
            raise ValueError(
                f"Cannot read the dataset name {name!r}. Spell it as on the Hub, with its owner: "
                "'huggingface:ylecun/mnist', or 'huggingface:nyu-mll/glue@main/sst2' with a "
                "revision and a config."
            )
        owner, repository, revision, config = match.groups()
        self.name = name
        [url] = paths.items(f"hf://datasets/{owner}/{repository}{revision or ''}", options)
        self.url = paths.like(url, url, urls.Found(is_folder=True))
        card = self._card()
        settings = self._config(_listed(card.get("configs")), config)
        self.config: str = settings.get("config_name", "default")
        self._folder = _below(self.url, settings.get("data_dir", ""))
        infos = {i.get("config_name", "default"): i for i in _listed(card.get("dataset_info"))}
        self.features = infos.get(self.config, {}).get("features", [])
        """As the card describes them, if it does."""
        self._patterns = _patterns(settings.get("data_files"))
        self._files = {} if self._patterns else self._by_their_names()
        self._opened: dict[str, list[ParquetFile]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._patterns or self._files)

    def __len__(self) -> int:
        return len(self._patterns or self._files)

    def __contains__(self, split: object) -> bool:
        return split in (self._patterns or self._files)

    def __getitem__(self, split: str) -> Sequence[int]:
        """The length of each of its files."""
        indexing.index_all(self.files(split))
        return list(map(len, self.files(split)))

    def files(self, split: str) -> list[ParquetFile]:
        if split not in self._opened:
            if not (names := self._files.get(split)):
                globs = [_below(self._folder, glob) for glob in self._patterns[split]]
                found = [name for name in paths.expand(globs) if not paths.is_folder(name)]
                names = self._parquet(found, globs[0])
            self._opened[split] = list(map(ParquetFile, names))
        return self._opened[split]

    def _card(self) -> dict[str, Any]:
        try:
            entries = {paths.base(name): name for name, _ in paths.children(self.url)}
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.url} does not exist, or is private. Spell its name as on the Hub, or pass "
                "storage_options={'token': ...}."
            ) from None
        text = read_bytes(entries["README.md"]) if "README.md" in entries else b""
        header = re.match(r"\s*---[ \t]*\r?\n(.*?)\n---", text.decode("utf-8-sig"), re.DOTALL)
        try:  # This loader keeps all values as text, such as a class named `no`.
            return (header and yaml.load(header[1], yaml.BaseLoader)) or {}
        except yaml.YAMLError as error:
            raise ValueError(f"The header of {self.url}/README.md is not YAML: {error}") from None

    def _config(self, configs: list[dict[str, Any]], wanted: str | None) -> dict[str, Any]:
        named = {each.get("config_name", "default"): each for each in configs or [{}]}
        marked = [key for key, each in named.items() if each.get("default", "").lower() == "true"]
        chosen = wanted or next(iter(marked or named if marked or len(named) == 1 else ["default"]))
        if chosen in named:
            return named[chosen]
        if wanted:
            raise ValueError(messages.unknown("config", wanted, self.url, named))
        raise ValueError(messages.no_default(self.name, named))

    def _by_their_names(self) -> dict[str, list[str]]:
        files = self._parquet(paths.files(self._folder), self._folder)
        inner = {file: file.removeprefix(f"{self._folder}/") for file in files}
        found: dict[str, list[str]] = {}
        for file in files:
            if shard := _SHARD.fullmatch(inner[file]):
                found.setdefault(shard[1], []).append(file)
        for place in _PLACES:
            found = found or {
                split: own
                for split, words in _WORDS.items()
                if (own := [file for file in files if re.search(place.format(words), inner[file])])
            }
        order = dict.fromkeys([*_WORDS, *sorted(found)])
        return {split: found[split] for split in order if split in found} or {"train": files}

    def _parquet(self, files: list[str], typed: str) -> list[str]:
        data = [file for file in files if not _NO_DATA.search(file)]
        parquet = [file for file in data if file.endswith(".parquet")]
        if not parquet or 2 * len(parquet) < len(data):
            other = min(set(data or files) - set(parquet), default=typed)
            raise ValueError(
                f"{self.name} is not stored as Parquet: it has {other}. Pass the URLs of its files "
                "to the reader of their format, such as read_json_lines or read_webdataset."
            )
        file_sets.check_shards(typed, parquet, paths.base(typed) if "*" in typed else "*")
        return list(pin_all(dict.fromkeys(parquet)))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _below(folder: str, path: str) -> str:
    return functools.reduce(paths.join, [p for p in path.split("/") if p not in ("", ".")], folder)


def _patterns(data_files: Any) -> dict[str, list[str]]:
    """The globs of each split. Those with no split are for training."""
    found: dict[str, list[str]] = {}
    for entry in _listed(data_files):
        if isinstance(entry, str):
            entry = {"train": entry}
        for split, globs in [(entry["split"], entry["path"])] if "path" in entry else entry.items():
            found.setdefault(split, []).extend(_listed(globs))
    return found
