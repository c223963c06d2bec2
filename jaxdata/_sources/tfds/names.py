"""The syntax of a dataset's name: `dataset[/config][:version][/key=value,...]`."""

import fnmatch
import re
from typing import NamedTuple

_NAME = re.compile(
    r"(?P<dataset>[a-zA-Z][\w-]*)"
    r"(?:/(?P<config>[\w+.-]+))?"
    r"(?::(?P<version>(?:\d+|\*)(?:\.(?:\d+|\*)){2}))?"
    r"(?:/(?P<arguments>\w+=[^,]+(?:,\w+=[^,]+)*))?"
)


class Name(NamedTuple):
    dataset: str
    config: str | None
    version: str | None
    arguments: str | None
    """For the builder's constructor, unparsed."""

    def allows(self, version: str) -> bool:
        """Whether a version fits this name's, which may be None or a pattern such as `3.*.*`."""
        return fnmatch.fnmatchcase(version, self.version or "*")


def parse(text: str) -> Name:
    match = _NAME.fullmatch(text.strip())
    if match:
        dataset, config, version, arguments = match.groups()
        if re.search(r"(^|,)(config|version|data_dir)=", arguments or ""):
            raise ValueError(
                f"In {text!r}, write the config and version as in '{dataset}/config:1.0.0', and "
                "pass data_dir as an argument of its own."
            )
        return Name(_snake_case(dataset), config, version, arguments)
    if re.match(r"[\w-]+:[a-zA-Z]", text):
        raise ValueError(
            f"{text!r} names a community dataset, which jaxdata does not fetch. Prepare it with "
            "tfds and pass its plain name and data_dir, or wrap it with Dataset.from_source."
        )
    raise ValueError(
        f"Cannot read the dataset name {text!r}. Write it like 'mnist', 'mnist:3.*.*' or "
        "'imdb_reviews/plain_text:1.0.0'. A folder goes in data_dir."
    )


def _snake_case(name: str) -> str:
    """tfds registers the class `FashionMNIST` as `fashion_mnist`, and accepts either."""
    if name.isupper():  # Its rule would turn CIFAR10 into cifa_r10.
        return name.lower()
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z0-9])", "_", name).lower()
