"""A loopback HTTP server of a folder that is slow or unreliable on request.

It also answers S3's listings, with each folder as a bucket, for far less CPU than an S3 server.

As a program: `python -m benchmarks.server FOLDER LATENCY` prints its address, and serves until its
input closes. It answers each line with its count of requests.
"""

import contextlib
import hashlib
import http.server
import json
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil


def _no_hook(handler: Any) -> bool:
    return False


class Server(http.server.ThreadingHTTPServer):
    """Attributes may be changed while it runs.

    Attributes:
        latency: Seconds before each answer.
        faults: The share of requests that get a 503, no answer or half of one.
        ranges: Whether Range headers are honoured.
        cap: The most bytes of a range that are sent.
        hook: Gets each request's handler, and returns True if it has answered.
        requests, sent, most_at_once: Counts of requests, bytes of files, and requests in flight.
    """

    request_queue_size = 512

    def __init__(self, folder: Any, latency: float = 0, faults: float = 0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.latency, self.faults, self.ranges = str(folder), latency, faults, True
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = self.sent = self.at_once = self.most_at_once = 0
        self.cap, self.hook = sys.maxsize, _no_hook
        self.lock, self.random = threading.Lock(), random.Random(0)

    def handle_error(self, *_: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            raise


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, *_: Any) -> None:
        pass

    def answer(self, status: int, length: int = 0, **headers: str) -> None:
        self.send_response_only(status)
        for name, value in {"Content_Length": str(length), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_GET(self) -> None:
        server = self.server
        with server.lock:
            server.requests += 1
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
            faulty = server.random.random() < server.faults
            fault = server.random.choice(["busy", "silent", "half"]) if faulty else None
        time.sleep(server.latency)
        with server.lock:
            server.at_once -= 1
        if server.hook(self):
            return
        address = urllib.parse.urlsplit(self.path)
        asked, query = urllib.parse.unquote(address.path), urllib.parse.parse_qs(address.query)
        path = server.folder + os.path.normpath(asked)
        self.close_connection = fault in ("silent", "half")
        if fault == "busy":
            self.answer(503)
        elif fault == "silent":
            pass
        elif os.path.isfile(path):
            self._send_file(path, fault == "half")
        elif not os.path.isdir(path) or (self.command == "HEAD" and "X-Amz-Date" in self.headers):
            self.answer(404)
        elif "list-type" in query:
            self._send_listing(Path(path), query.get("prefix", [""])[0])
        elif not asked.endswith("/"):
            self.answer(301, Location=asked + "/")
        else:
            names = [e.name + "/" * e.is_dir() for e in os.scandir(path)]
            page = "".join(f'<a href="{urllib.parse.quote(n)}">link</a>' for n in names).encode()
            self.answer(200, len(page), Content_Type="text/html")
            self._send(page)

    do_HEAD = do_POST = do_GET

    def _send(self, data: bytes) -> None:
        if self.command != "HEAD":
            self.wfile.write(data)

    def send_json(self, value: object) -> None:
        self.answer(200, len(body := json.dumps(value).encode()))
        self._send(body)

    def _send_listing(self, bucket: Path, prefix: str) -> None:
        """One page, of all that is below the prefix."""
        files = {str(p.relative_to(bucket)): p.stat() for p in bucket.rglob("*") if p.is_file()}
        entries = "".join(
            f"<Contents><Key>{key}</Key><Size>{status.st_size}</Size>"
            f'<ETag>"{status.st_mtime_ns}"</ETag></Contents>'
            for key, status in sorted(files.items())
            if key.startswith(prefix)
        )
        self.answer(200, len(body := f"<ListBucketResult>{entries}</ListBucketResult>".encode()))
        self._send(body)

    def _send_file(self, path: str, half: bool) -> None:
        status = os.stat(path)
        size, headers = status.st_size, {"ETag": f'"{status.st_mtime_ns}"'}
        first, stop = 0, size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and self.server.ranges:
            first, stop = int(asked[1]), min(size, int(asked[2] or size) + 1)
            stop = min(stop, first + self.server.cap)
            if first >= size:
                self.answer(416, Content_Range=f"bytes */{size}")
                return
            headers["Content_Range"] = f"bytes {first}-{stop - 1}/{size}"
        self.answer(206 if "Content_Range" in headers else 200, stop - first, **headers)
        count = (stop - first) // (1 + half)
        if count and self.command == "GET":
            with self.server.lock:
                self.server.sent += count
            with open(path, "rb") as file:
                self.connection.sendfile(file, first, count)


@contextlib.contextmanager
def serving(folder: Any, latency: float = 0, faults: float = 0) -> Iterator[Server]:
    with Server(folder, latency, faults) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class Running(subprocess.Popen[str]):
    """The server in a process of its own, whose CPU time can be told from the feed's."""

    def __init__(self, folder: str, latency: float) -> None:
        command = [sys.executable, "-m", "benchmarks.server", folder, str(latency)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.url = self._line()

    def _line(self) -> str:
        return self.stdout.readline().strip() if self.stdout else ""

    def requests(self) -> int:
        print(file=self.stdin, flush=True)
        return int(self._line())

    def beside(self, measure: Callable[[], float]) -> tuple[float, float]:
        """A measurement, and the share of the machine that the server took meanwhile."""
        times, cores = psutil.Process(self.pid).cpu_times, len(os.sched_getaffinity(0))
        cpu, start = sum(times()[:2]), time.perf_counter()
        measured = measure()
        return measured, (sum(times()[:2]) - cpu) / (time.perf_counter() - start) / cores


def only_loopback(host: str, *more: Any, resolve: Any = socket.getaddrinfo, **options: Any) -> Any:
    """Takes the place of `socket.getaddrinfo`, so that no request can reach the real Hub."""
    if host != "127.0.0.1":
        raise ValueError(f"{host} is not the stand-in for the Hub.")
    return resolve(host, *more, **options)


class Hub:
    """A hook that plays Hugging Face's Hub for one data set, whose content `files` serves.

    Attributes:
        calls, resolved: Counts of API calls, and of redirects to `files`.
    """

    def __init__(self, files: Server) -> None:
        self._files, self._entries = files, dict[str, dict[str, Any]]()
        self.calls = self.resolved = 0

    def publish(self, name: str, content: bytes) -> None:
        digest, size = hashlib.sha256(content).hexdigest(), len(content)
        Path(self._files.folder, digest).write_bytes(content)
        lfs = {"oid": digest, "size": size, "pointerSize": 130}
        self._entries[name] = {"type": "file", "path": name, "size": size, "oid": "0", "lfs": lfs}

    def __call__(self, handler: Any) -> bool:
        path = urllib.parse.unquote(handler.path.partition("?")[0])
        if name := path.partition("/resolve/main/")[2]:
            self.resolved += 1
            digest = self._entries[name]["lfs"]["oid"]
            link = f"{self._files.url}/{digest}?Signature=signed"
            handler.answer(302, Location=link, X_Linked_Etag=f'"{digest}"')
            return True
        self.calls += 1
        handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        if path.endswith("/tree/main"):
            handler.send_json(list(self._entries.values()))
        elif "/tree/" in path:
            handler.answer(404, X_Error_Code="EntryNotFound")
        else:
            handler.send_json([] if "/paths-info/" in path else {"id": "me/set", "sha": "c" * 40})
        return True


if __name__ == "__main__":
    with serving(sys.argv[1], float(sys.argv[2])) as running:
        print(running.url, flush=True)
        for _ in sys.stdin:
            print(running.requests, flush=True)
