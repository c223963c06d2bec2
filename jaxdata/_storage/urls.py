"""URLs that carry what it takes to open them, and show no secret."""

import dataclasses
import hashlib
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

Options = Mapping[str, Any] | None
"""What a reader takes as `storage_options`."""

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
_LOGIN = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s?]*@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?(\S*)")
_SHOWN_QUERY = re.compile(r"hidden-[0-9a-f]{12}")
# These change whenever a URL is signed again, and the file stays the same.
_SIGNED = re.compile(r"(^|&)(x-amz-|x-goog-)?sig(nature)?=", re.IGNORECASE)
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|sk(oid|tid|[tesv]))=.*",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"(access_token|token|expires)=.*", re.IGNORECASE)
_PLACE = re.compile(r"endpoint(_url)?|host|port|account_(name|host)|region(_name)?|\w*protocol")


@dataclasses.dataclass(repr=False, eq=False)
class Access:
    """The options and the hidden parts that a URL shares with the names found from it."""

    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    login: str = ""
    query: str = ""
    made: float = dataclasses.field(default_factory=time.time)
    reads_through: bool = False
    """Whether the last stream was read to its end, as the next then likely will be."""

    def place(self) -> list[str]:
        """The options that say where the store is."""
        return sorted(str(value) for key, value in _leaves(self.options) if _PLACE.fullmatch(key))

    def asker(self) -> list[Any]:
        """All that a web server may choose a file by. Only a digest of it may be kept."""
        return [self.login, _unsigned(self.query), self.options]

    def scrubbed(self, text: str) -> str:
        """A client's words, without what it may have quoted of the credentials."""
        values = [value for key, value in _leaves(self.options) if not _PLACE.fullmatch(key)]
        secrets = {value for value in values if isinstance(value, str)}
        secrets |= {word for secret in secrets for word in secret.split()[1:]}  # Bearer ...
        secrets |= {*re.split("[:@]", self.login), *re.findall("=([^&]{8,})", self.query)}
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return redacted(text)


@dataclasses.dataclass(slots=True)
class Found:
    """What a store told of a name.

    Attributes:
        marks: What changes with the content. An answer must show one of them, if it shows any.
        ranged: Whether parts of the file can be asked for. None until an answer tells.
        nonce: Set where the marks cannot vouch for the content in a later run.
        inside: The listing of a subfolder, if it was asked for along with its siblings'.
    """

    is_folder: bool
    size: int | None = None
    marks: tuple[str, ...] = ()
    ranged: bool | None = True
    nonce: str = ""
    inside: "dict[str, Found | None] | None" = None


class Url(str):
    """Its text has no login and no query, so it may be shown and saved.

    Operations on strings give plain strings: use `like` to make another name from it.
    """

    __slots__ = ("access", "found")
    access: Access
    found: Found | None

    def __new__(cls, text: str, access: Access, found: Found | None = None) -> "Url":
        self = super().__new__(cls, text)
        self.access, self.found = access, found
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (str(self), self.access, self.found)


def is_url(name: str) -> bool:
    return "://" in name and _URL.match(name) is not None


def is_web(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def of(name: str) -> Url:
    """The `Url` of a name that is a URL, whether plain, pinned or already one."""
    url = getattr(name, "url", name)
    return url if isinstance(url, Url) else _parsed(name, Access())


def with_options(names: list[str], options: Options) -> list[str]:
    """A local path stays as it is, and so does a `Url` if there are no options."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(
            "storage_options must be a dict of arguments for the store's fsspec file system, "
            f"such as {{'anon': True}}. Got a {type(options).__name__}."
        )
    shared = Access(dict(options or {}))

    def carrying(name: str) -> str:
        if not is_url(name) or (not options and of(name) is getattr(name, "url", name)):
            return name
        return _parsed(revealed(name), shared)

    return list(map(carrying, names))


def like(name: str, text: str, found: Found | None = None) -> str:
    """`text`, to be opened with the credentials of `name`."""
    if not (is_url(name) and is_url(text)):
        return text
    access = of(name).access
    if (access.login or access.query or is_web(text)) and _server(name) != _server(text):
        access = Access({} if is_web(text) else access.options)
    url = _parsed(text, access)
    url.found = found
    return url


def revealed(name: str) -> str:
    """The name as it was typed, secrets and all."""
    if not is_url(name):
        return name
    url = of(name)
    start, slashes, rest = url.rpartition("://") if "::" in url else url.partition("://")
    if url.access.query:
        rest = f"{rest.partition('?')[0]}?{url.access.query}"
    return f"{start}{slashes}{url.access.login}{rest}"


def redacted(text: str) -> str:
    """Any text, without the logins and queries of the URLs in it."""
    return _QUERY.sub(lambda url: url[1] + _shown(url[2]), _LOGIN.sub("", text))


def _server(name: str) -> str:
    return re.split("[/?]", redacted(name).rpartition("://")[2])[0]


def _parsed(text: str, access: Access) -> Url:
    if login := _LOGIN.search(text):
        text, access = _LOGIN.sub("", text), dataclasses.replace(access, login=login[0])
    start, _, query = text.partition("?")
    if query and re.search("https?://", start) and not _SHOWN_QUERY.fullmatch(query):
        text, access = start + _shown(query), dataclasses.replace(access, query=query)
    return Url(text, access)


def _shown(query: str) -> str:
    """A query may choose the file, so two that differ in more than a signature stay apart."""
    kept = "&".join(part for part in _unsigned(query) if not _TOKEN.fullmatch(part))
    if kept and not _SHOWN_QUERY.match(kept):
        kept = f"hidden-{hashlib.sha256(kept.encode()).hexdigest()[:12]}"
    return kept and f"?{kept}"


def _unsigned(query: str) -> list[str]:
    is_signed = _SIGNED.search(query)
    return [part for part in query.split("&") if not (is_signed and _SIGNING.fullmatch(part))]


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(inner, str(name))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves(inner, key)
    else:
        yield key, value
