"""S3 and Hugging Face's Hub. Their own clients list and write, and plain HTTP reads."""

import contextlib
import functools
import re
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from towerfeed.inputs.base import checks
from towerfeed.inputs.files import retries, urls, web
from towerfeed.inputs.files.stores import HASHED, Range, Version, changed
from towerfeed.inputs.files.web import Reply

_LINK_SECONDS = 540  # botocore renews a temporary key 10 minutes before it ends.
_MOST_LINKS = 2**15
_MOST_REFUSALS = 3


class _Linked(web.HttpReader):
    """Reads by a link, a signed address of one file, and by a costlier way if that is refused.

    That way may show why, or put it right. If links keep failing where it works, they are given up.
    """

    def __init__(self, options: urls.Options) -> None:
        super().__init__(options)
        self._yarl = checks.optional("yarl", "remote")
        self._links: dict[tuple[str, Version], tuple[float, Any, Any]] = {}
        self._refusals = 0

    async def _new_link(self, part: Range) -> str | None:
        return None

    async def _without_link(self, part: Range, first: int, size: int) -> Reply:
        raise NotImplementedError

    def _stamp_by_link(self, headers: Mapping[str, str]) -> str | None:
        return None

    def _keep(self, part: Range, link: str) -> None:
        if len(self._links) >= _MOST_LINKS:
            self._links.clear()
        end, address = time.monotonic() + _LINK_SECONDS, self._yarl.URL(link, encoded=True)
        self._links[part[:2]] = end, self._client(link), address

    async def _link(self, part: Range) -> tuple[Any, Any] | None:
        if self._refusals >= _MOST_REFUSALS:
            return None
        if self._links.get(part[:2], (0,))[0] < time.monotonic():
            if not (link := await self._new_link(part)):
                return None
            self._keep(part, link)
        return self._links[part[:2]][1:]

    async def _reply(self, part: Range, first: int, size: int) -> Reply:
        if not (link := await self._link(part)):
            return await self._without_link(part, first, size)
        links = self._links
        with contextlib.suppress(self._aiohttp.ClientSSLError):  # The client may trust more.
            response = await self._get(*link, first, size)
            if not retries.is_refusal(response.status):
                self._refusals = 0
                return Reply.of(response, self._stamp_by_link(response.headers))
            response.release()
        reply = await self._without_link(part, first, size)
        if links is self._links and reply.status < 300:  # Links that fail together count once.
            self._links, self._refusals = {}, self._refusals + 1
        return reply


def _choose_signer(
    regions: dict[str, str], signature_version: object, context: dict[str, Any], **_: object
) -> str | None:
    """Signs a link as botocore does a request: by version 4, for the region that it was sent to.

    Left alone, it would use version 2, which newer buckets refuse, and its default region.
    """
    bucket, signing = context.get("input_params", {}).get("Bucket"), context.get("signing", {})
    if signature_version not in ("s3v4-query", "v4-query"):
        regions[bucket] = signing.get("region")
        return None
    if regions.get(bucket):
        context["signing"] = signing | {"region": regions[bucket]}
    return "s3v4-query"


class S3(_Linked):
    """botocore takes milliseconds of CPU for a request, so it only signs a link to each file."""

    @functools.cached_property
    def _system(self) -> Any:
        kind = checks.optional("fsspec", "remote").get_filesystem_class("s3")
        options = self._configured(kind, self.options.storage)
        config = {"max_pool_connections": web.IN_FLIGHT, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = config | dict(options.get("config_kwargs") or {})
        system = kind(**options)
        system.retries = 1  # Ours are logged, and can be cancelled.
        return system

    def _locate(self, url: str) -> tuple[Any, str]:
        return self._system, self._system._strip_protocol(str(url))

    def _version(self, url: str) -> Version | None:
        system, path = self.locate(url)
        return self._version_in(system.info(path, refresh=True))

    def _listed_version(self, info: Mapping[str, Any]) -> Version | None:
        return self._version_in(info) if info.get("ETag") else None

    async def _new_link(self, part: Range) -> str | None:
        system, path = self.locate(part.url)
        if "proxies" in system.config_kwargs:  # Only the client knows them.
            return None
        await system.set_session()
        events = (await system.get_s3(system.split_path(path)[0])).meta.events
        handler = functools.partial(_choose_signer, {})
        events.register("choose-signer.s3.GetObject", handler, unique_id=__name__)  # Only once.
        return await system._url(path, expires=3600)

    def _stamp_by_link(self, headers: Mapping[str, str]) -> str | None:
        return headers.get("etag")

    async def _without_link(self, part: Range, first: int, size: int) -> Reply:
        system, path = self.locate(part.url)
        bucket, key, version = system.split_path(path)
        asked = {"Bucket": bucket, "Key": key, "Range": f"bytes={first}-{first + size - 1}"}
        asked |= {"VersionId": version} if version else {}
        try:
            answer = await system._call_s3("get_object", **asked)
        except OSError as error:
            if retries.reply_in(error)[0] != 416:
                raise
        else:
            facts, body = answer["ResponseMetadata"], answer["Body"]
            status, headers = facts["HTTPStatusCode"], facts["HTTPHeaders"]
            return Reply(status, headers, headers.get("etag"), body.read, body.close)
        raise changed(part.url)


class Hub(_Linked):
    """The Hub limits calls, so a folder is listed once, and where a file redirects to is kept.

    That address names the file's content, so what it gives cannot change.
    """

    def __init__(self, options: urls.Options) -> None:
        super().__init__(options)
        kind = checks.optional("fsspec", "remote").get_filesystem_class("hf")
        self._system = kind(**{**options.storage, "skip_instance_cache": True})
        utils = checks.optional("huggingface_hub.utils", "remote")
        self._headers = utils.build_hf_headers(token=self._system.token)
        self._addresses: dict[str, str] = {}
        self._listing = threading.Lock()

    def _locate(self, url: str) -> tuple[Any, str]:
        return self._system, self._system._strip_protocol(str(url))

    def _version(self, url: str) -> Version | None:
        with self._listing:  # The first call lists the folder for all.
            return self._version_in(self._system.info(self.locate(url)[1]))

    def _version_in(self, info: Mapping[str, Any]) -> Version | None:
        if info["type"] == "directory":
            return None
        digest = info["lfs"].sha256 if info.get("lfs") else info.get("blob_id")
        return Version(info["size"], HASHED + digest if digest else "")

    _listed_version = _version_in

    def _address(self, url: str) -> str:
        with self._listing:
            return self._system.url(self.locate(url)[1])

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        for url in [part.url for part in ranges]:
            if url not in self._addresses:
                self._addresses[url] = self._call(functools.partial(self._address, url), url, True)
        return super().read(ranges)

    async def _without_link(self, part: Range, first: int, size: int) -> Reply:
        address = self._addresses[part.url]
        target = self._yarl.URL(address, encoded=True)
        response = await self._get(self._client(address), target, first, size, **self._headers)
        # The Hub itself gives the hash that its listings give. Its file servers have other ETags.
        hops = [hop for hop in (*response.history, response) if hop.url.origin() == target.origin()]
        tags = [hop.headers.get(name, "") for name in ("x-linked-etag", "etag") for hop in hops]
        found = re.search(r"\b[0-9a-f]{40}([0-9a-f]{24})?\b", " ".join(tags))
        stamp = HASHED + found[0] if found and part.version.stamp else None
        if response not in hops and response.status == 206 and stamp == part.version.stamp:
            self._keep(part, str(response.url))
        return Reply.of(response, stamp)
