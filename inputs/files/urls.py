"""URLs that carry their store's options, and whose text holds no secret."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

_LOGIN = re.compile(r"(?<=://)[^/?@:]*:[^/?]*@")
# What signs an address at AWS, CloudFront, Google, Alibaba and Azure. The rest count only with it.
_SIGNATURE = re.compile(r"(?i)(x-(amz|goog|oss)-)?signature=|sig=")
_SIGNING = re.compile(
    r"(?i)((x-(amz|goog|oss)-)?(signature(-version)?|expires|security-token)"
    r"|x-(amz|goog|oss)-(algorithm|credential|date|signedheaders)|(aws|oss)accesskeyid"
    r"|googleaccessid|policy|key-pair-id|sig|s(v|s|rt?|pr?|t|e|i|ip|dd|k(oid|tid|t|e|s|v)))="
)
# These may be keys, but may also say which file is meant, so a digest takes their place.
_TOKEN = re.compile(r"(?i)[\w-]*(token|secret|password|api[_-]?key|access[_-]?key|auth|jwt)=")
_SECRET_OPTION = re.compile(r"(?i)key|secret|token|passw|credential|connection_str|headers|cookie")
_PLACES = ("endpoint_url", "endpoint", "host", "port", "account_name")


def is_url(path: str) -> bool:
    return re.match(r"(\w+::)*[\w+-]+://", path) is not None


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """What one call was told of its stores.

    Attributes:
        reached: The hosts and buckets that have answered, so whose address and key are right.
        stores: Those in use, by scheme and process.
    """

    storage: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    download_dir: str | None = None
    download_limit: int | None = None
    reached: set[str] = dataclasses.field(default_factory=set, repr=False)
    stores: dict[object, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, (self.storage, self.download_dir, self.download_limit, set(self.reached))


class Url(str):
    """A URL's text, less its password and signature, which only `address` gives back.

    The options and secrets stay with it through pickling, `+`, slices, `rstrip` and
    `removesuffix`, and so through `os.path`. A formatted string has neither: see `like`.

    Attributes:
        given: The user's URL, if that held a secret.
        listed: The file's `Version`, if this URL comes straight from a listing that gave it.
    """

    __slots__ = ("given", "listed", "options")
    given: str
    listed: Any
    options: Options

    def __new__(cls, text: str, options: Options, given: str = "", listed: Any = None) -> Url:
        url = super().__new__(cls, text)
        url.options, url.given, url.listed = options, given, listed
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (str(self), self.options, self.given)

    def __add__(self, tail: str) -> str:
        return like(self, str(self) + tail)

    def __getitem__(self, key: Any) -> str:
        return like(self, str(self)[key])

    def rstrip(self, characters: str | None = None, /) -> str:
        return like(self, str(self).rstrip(characters))

    def removesuffix(self, suffix: str, /) -> str:
        return like(self, str(self).removesuffix(suffix))


def like(path: str, text: str) -> str:
    """`text`, a path that was made from `path`, with that one's options and secrets."""
    return Url(text, path.options, path.given) if isinstance(path, Url) and is_url(text) else text


def parse(url: str, options: Options | None = None) -> Url:
    """A user's URL. Unless `options` are given, one that has some keeps them."""
    if isinstance(url, Url):
        return Url(url, options, url.given) if options else url
    text = shown(url)
    return Url(text, options or Options(), url if text != url else "")


def _split(url: str) -> tuple[str, list[str]]:
    """An HTTP address and the pairs of its query. In other URLs, "?" is part of a glob."""
    start, _, query = url.partition("?")
    return (start, query.split("&")) if query and re.search("https?://", start) else (url, [])


def _joined(start: str, pairs: list[str]) -> str:
    return f"{start}?{'&'.join(pairs)}" if pairs else start


def shown(url: str) -> str:
    start, pairs = _split(url)
    if any(map(_SIGNATURE.match, pairs)):
        pairs = [pair for pair in pairs if not _SIGNING.match(pair)]
    for at, pair in enumerate(pairs):
        if (name := _TOKEN.match(pair)) and not pair.startswith("hidden-", name.end()):
            pairs[at] = f"{name[0]}hidden-{hashlib.sha256(pair.encode()).hexdigest()[:16]}"
    return _joined(_LOGIN.sub("", start), pairs)


def host(url: str) -> str:
    """With its scheme. Of a chain of URLs, the last one's."""
    return "/".join(re.split(r"::(?=[\w+-]+://)", url)[-1].split("/", 3)[:3])


def address(url: str) -> str:
    """The URL with its secrets, for a request and nothing else. They go to no other host."""
    given = url.given if isinstance(url, Url) else ""
    if not given or host(url) != host(shown(given)):
        return str(url)
    if url == shown(given):
        return given
    (start, pairs), (first, theirs) = _split(str(url)), _split(given)
    if login := _LOGIN.search(first):
        at = start.rindex("://") + 3
        start = start[:at] + login[0] + start[at:]
    public = _split(shown(given))[1]
    pairs = [pair for pair in pairs if not _TOKEN.match(pair)]
    return _joined(start, pairs + [pair for pair in theirs if pair not in public])


def _secrets(options: Mapping[str, Any], all_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        secret = all_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets(value, secret)
        elif secret and isinstance(value, str) and len(value) > 3:
            yield value


def scrubbed(text: str, url: str) -> str:
    """A client's message, less the logins and queries of its addresses, and less `url`'s keys."""
    text = _LOGIN.sub("", re.sub(r"\?[^\s'\"]+=[^\s'\"]*", "", text))
    for secret in _secrets(parse(url).options.storage):
        text = text.replace(secret, "...")
    return text


def key(path: str) -> str:
    """What names a file in a cache: its path, and the server that its options name, if any."""
    options = path.options.storage if isinstance(path, Url) else {}
    options = {**options.get("client_kwargs", {}), **options}
    return " ".join([path, *(shown(str(options[name])) for name in _PLACES if name in options)])
