"""HTTP ranges, on fsspec's session and event loop.

fsspec's own read returns the body alone. The status and headers are what show that a server
ignored the range, or that the file was replaced.
"""

import asyncio
import errno
import itertools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NoReturn, TypeVar

from towerfeed.inputs.base import checks
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files import urls
from towerfeed.inputs.files.retries import pause_after
from towerfeed.inputs.files.stores import Fsspec, Range, Version, changed

IN_FLIGHT = 64
SILENCE_SECONDS = 30  # A connection that says nothing for so long is tried again.
T = TypeVar("T")


def _raise_for(response: Any, url: str) -> None:
    status = response.status
    if status in (404, 410):
        raise FileNotFoundError(errno.ENOENT, f"HTTP {status}", url)
    if status in (408, 425, 429) or status >= 500:
        raise ConnectionError(f"HTTP {status}")
    if status >= 400:
        raise PermissionError(errno.EACCES, f"The server refused with HTTP {status}", url)


def _version_in(response: Any) -> Version:
    headers = response.headers
    whole = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length", "")
    stamp = headers.get("ETag") or headers.get("Last-Modified", "")
    return Version(int(whole) if whole.isdigit() else -1, stamp)


def _no_ranges(url: str) -> DataError:
    return DataError(
        f"The server of {url} does not serve ranges of a file of known size, so the file cannot "
        "be read in place. Download it, or use a server that does."
    )


def _request_to(system: Any, url: str) -> tuple[Any, Any, dict[str, Any], dict[str, str]]:
    """What all requests for a file share: its file system, address, options and headers."""
    timeout = checks.optional("aiohttp", "remote").ClientTimeout
    silence = timeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    options = {"timeout": silence, "auto_decompress": False, "read_bufsize": 2**22} | system.kwargs
    headers = options.pop("headers", {}) | {"Accept-Encoding": "identity"}
    return system, system.encode_url(urls.address(url)), options, headers


class Web(Fsspec):
    def __init__(self, options: urls.Options) -> None:
        super().__init__(options)
        checks.optional("aiohttp", "remote")
        self._sync = checks.optional("fsspec.asyn", "remote").sync

    async def _get(self, url: str, first: int, last: int) -> Any:
        system, address, options, headers = _request_to(self.locate(url)[0], url)
        session = await system.set_session()
        return await session.get(
            address, headers=headers | {"Range": f"bytes={first}-{last}"}, **options
        )

    async def _look(self, url: str) -> Version | None:
        # Not HEAD: a signed address is valid for one method.
        async with await self._get(url, 0, 0) as response:
            if response.status == 416:
                return _version_in(response)._replace(size=0)
            _raise_for(response, url)
            if response.content_type == "text/html" and response.url.path.endswith("/"):
                return None
            version = _version_in(response)
            if version.size < 0:
                raise _no_ranges(url)
            if response.status == 206:
                await response.read()  # Keeps the connection for the next request.
            return version

    async def _fetch(self, part: Range) -> bytes:
        url, last = part.url, part.offset + part.size - 1
        async with await self._get(url, part.offset, last) as response:
            if response.status == 416:
                raise changed(url)
            _raise_for(response, url)
            if _version_in(response) != part.version:
                raise changed(url)
            given = response.headers.get("Content-Range", "")
            if part.size < part.version.size and not given.startswith(f"bytes {part.offset}-"):
                raise _no_ranges(url)
            data = await response.read()
        if len(data) != part.size:
            raise ConnectionError(f"{len(data)} of {part.size} bytes came")
        return data

    def _all(
        self,
        request: Callable[[Any], Coroutine[Any, Any, T]],
        items: Sequence[Any],
        names: list[str],
    ) -> list[T]:
        results: list[Any] = [None] * len(items)
        waiting = iter(range(len(items)))

        async def work() -> None:
            for number in waiting:
                for attempt in itertools.count(1):
                    try:
                        results[number] = await request(items[number])
                        break
                    except Exception as error:
                        await asyncio.sleep(pause_after(error, attempt, names[number]))

        async def run() -> None:
            tasks = [asyncio.ensure_future(work()) for _ in range(min(IN_FLIGHT, len(items)))]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        self._sync(self.locate(names[0])[0].loop, run)
        return results

    def version(self, url: str) -> Version | None:
        return self._all(self._look, [url], [url])[0]

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        return self._all(self._fetch, ranges, [part.url for part in ranges])

    def _listed(self, url: str, method: str, **options: Any) -> list[str]:
        # A page's links include its own sorting buttons, such as ?C=N;O=D.
        return [name for name in super()._listed(url, method, **options) if "/?" not in name]

    def create(self, url: str, sync: bool = True) -> NoReturn:
        raise PermissionError(errno.EACCES, "An HTTP address cannot be written", url)
