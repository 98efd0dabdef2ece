"""HTTP ranges, on fsspec's session and event loop.

fsspec's own read returns the body alone. The status and headers are what show that a server
ignored the range, or that the file was replaced.
"""

import asyncio
import errno
import functools
import urllib.parse
import urllib.request
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from towerfeed.inputs.base import checks
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files import retries, urls
from towerfeed.inputs.files.stores import Fsspec, Range, Version, changed, result_of

IN_FLIGHT = 128  # in a process
CONNECT_SECONDS = 5
_PROGRESS_BYTES = 2**14  # A reply has stalled if fewer come in `retries.STALL_SECONDS`.
T = TypeVar("T")


class Reply(NamedTuple):
    """An answer whose body is still to be read. `stamp` is None if it does not tell the version."""

    status: int
    headers: Mapping[str, str]
    stamp: str | None
    read: Callable[[int], Awaitable[bytes]]
    close: Callable[[], object]

    @classmethod
    def of(cls, response: Any, stamp: str | None) -> "Reply":
        return cls(
            response.status, response.headers, stamp, response.content.read, response.release
        )


def stamp_in(headers: Mapping[str, str]) -> str:
    return headers.get("etag") or headers.get("last-modified", "")


def _size_in(status: int, headers: Mapping[str, str]) -> int | None:
    size = headers.get("content-length" if status == 200 else "content-range", "").split("/")[-1]
    return int(size) if size.isdecimal() else None


def _no_ranges(url: str) -> DataError:
    return DataError(
        f"The server of {url} does not serve ranges of a file of known size, so the file cannot "
        "be read in place. Download it, or use a server that does."
    )


def _check(reply: Reply, part: Range, first: int, size: int) -> None:
    """Raises unless the body starts at byte `first` of the right version."""
    if reply.status == 416:
        raise changed(part.url)
    if reply.status >= 300:
        raise retries.HttpError(reply.status, reply.headers)
    if _size_in(reply.status, reply.headers) not in (None, part.version.size) or (
        reply.stamp is not None and reply.stamp.strip('"') != part.version.stamp.strip('"')
    ):
        raise changed(part.url)
    if given := reply.headers.get("content-range"):
        right = given.startswith(f"bytes {first}-")
    elif reply.status == 206:
        right = reply.headers.get("content-length") == str(size)
    else:
        right = part.size == part.version.size
    if not right:
        raise _no_ranges(part.url)


@functools.cache
def _slots(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    return asyncio.Semaphore(IN_FLIGHT)


async def _session(**options: Any) -> Any:
    """Requests queue in `_slots`, since a wait in aiohttp's pool would look like a stall."""
    aiohttp = checks.optional("aiohttp", "remote")
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=60)
    options["connector"] = options.get("connector") or aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(**{"timeout": timeout} | options)


class HttpReader(Fsspec):
    """A store whose files are read over HTTP, where each reply shows the version."""

    def __init__(self, options: urls.Options) -> None:
        super().__init__(options)
        self._aiohttp = checks.optional("aiohttp", "remote")
        self._loop = checks.optional("fsspec.asyn", "remote").get_loop()
        # Stalls are ours to notice, so a request is spared aiohttp's timers for them.
        self._only_connecting = self._aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
        self._clients: dict[tuple[str, ...], Any] = {}

    def _http_options(self) -> Mapping[str, Any]:
        return {}

    async def _reply(self, part: Range, first: int, size: int) -> Reply:
        raise NotImplementedError

    def _client(self, address: str) -> Any:
        """fsspec's HTTP file system for an address's host."""
        if (host := tuple(address.split("/", 3)[:3])) not in self._clients:
            kind = checks.optional("fsspec", "remote").get_filesystem_class("http")
            options: dict[str, Any] = {"get_client": _session}
            options |= self._configured(kind, self._http_options())
            parts = urllib.parse.urlsplit(address)
            place = parts.netloc.rpartition("@")[2]
            # aiohttp looks at the environment on a thread for each request, so only where needed.
            if parts.scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(
                place
            ):
                options["client_kwargs"] = {"trust_env": True, **options.get("client_kwargs", {})}
            self._clients[host] = kind(**options)
        return self._clients[host]

    async def _get(self, client: Any, address: Any, first: int, size: int, **headers: str) -> Any:
        options = {"auto_decompress": False, "read_bufsize": 2**22} | client.kwargs
        if "timeout" not in client.client_kwargs:
            options.setdefault("timeout", self._only_connecting)
        headers |= {"Accept-Encoding": "identity", "Range": f"bytes={first}-{first + size - 1}"}
        options["headers"] = {**options.get("headers", {}), **headers}
        return await (await client.set_session()).get(address, **options)

    async def _fetch(self, part: Range) -> bytes:
        chunks: list[bytes] = []
        done = 0

        async def attempt(progress: Callable[[], None]) -> bytes:
            """Goes on where the last reply ended, since it failed or its server caps a range."""
            nonlocal done
            mark = done
            while done < part.size:
                reply = await self._reply(part, part.offset + done, part.size - done)
                try:
                    _check(reply, part, part.offset + done, part.size - done)
                    if reply.status != 206 and "content-range" not in reply.headers:
                        chunks.clear()  # All of the file comes again.
                        done = mark = 0
                    before = done
                    while done < part.size and (chunk := await reply.read(part.size - done)):
                        chunks.append(chunk)
                        done += len(chunk)
                        if mark + _PROGRESS_BYTES <= done < part.size:
                            mark = done
                            progress()
                finally:
                    reply.close()
                if done == before or (done < part.size and reply.status != 206):
                    raise ConnectionError(f"{done} of {part.size} bytes came")
            return b"".join(chunks)

        return await self._retried(attempt, self._tries(part.url, patient=True))

    async def _retried(
        self, attempt: Callable[[Callable[[], None]], Awaitable[T]], tries: retries.Tries
    ) -> T:
        """An attempt ends as stalled unless it often calls the function that it is given."""

        def progress() -> None:
            timeout.reschedule(self._loop.time() + seconds)

        while True:
            seconds = retries.STALL_SECONDS * min(tries.count + 1, 4)  # The server may be slow.
            try:
                async with _slots(self._loop), asyncio.timeout(seconds) as timeout:
                    return await attempt(progress)
            except Exception as error:
                garbled = type(error) is self._aiohttp.ClientResponseError  # Its status is made up.
                failure = ConnectionError("the reply is not HTTP") if garbled else error
            await asyncio.sleep(tries.pause_after(failure))

    def _all(self, request: Callable[[Any], Awaitable[T]], items: Sequence[Any]) -> list[T]:
        results: list[Any] = [None] * len(items)
        waiting = iter(range(len(items)))

        async def work() -> None:
            for number in waiting:
                results[number] = await request(items[number])

        async def run() -> None:
            tasks = [asyncio.ensure_future(work()) for _ in range(min(IN_FLIGHT, len(items)))]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        result_of(asyncio.run_coroutine_threadsafe(run(), self._loop))
        return results

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        return self._all(self._fetch, ranges)


class Web(HttpReader):
    def _http_options(self) -> Mapping[str, Any]:
        return self.options.storage

    def _locate(self, url: str) -> tuple[Any, str]:
        return self._client(address := urls.address(url)), address

    async def _reply(self, part: Range, first: int, size: int) -> Reply:
        client, address = self.locate(part.url)
        response = await self._get(client, client.encode_url(address), first, size)
        return Reply.of(response, stamp_in(response.headers))

    async def _look(self, url: str) -> Version | None:
        async def attempt(_: Callable[[], None]) -> Version | None:
            client, address = self.locate(url)
            # Not HEAD: a signed address is valid for one method.
            async with await self._get(client, client.encode_url(address), 0, 1) as response:
                status, headers = response.status, response.headers
                if status == 416:
                    return Version(0, stamp_in(headers))
                if status >= 300:
                    raise retries.HttpError(status, headers)
                if response.content_type == "text/html" and response.url.path.endswith("/"):
                    return None
                if (size := _size_in(status, headers)) is None:
                    raise _no_ranges(url)
                if status == 206:
                    await response.read()  # Keeps the connection for the next request.
                return Version(size, stamp_in(headers))

        return await self._retried(attempt, self._tries(url))

    def version(self, url: str) -> Version | None:
        version = self._all(self._look, [url])[0]
        self._reached(url)
        return version

    def _listed(self, url: str, method: str) -> list[str]:
        # A page's links include its own sorting buttons, such as ?C=N;O=D.
        return [name for name in super()._listed(url, method) if "/?" not in name]

    def create(self, url: str, sync: bool = True) -> NoReturn:
        raise PermissionError(errno.EACCES, "An HTTP address cannot be written", url)
