"""A loopback HTTP server of a folder that is slow or unreliable on request.

As a program: `python -m benchmarks.server FOLDER LATENCY` prints its address, and serves until its
input closes.
"""

import contextlib
import http.server
import os
import random
import re
import sys
import threading
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any


class Server(http.server.ThreadingHTTPServer):
    """Attributes may be changed while it runs.

    Attributes:
        latency: Seconds before each answer.
        faults: The share of requests that get a 503, no answer or half of one.
        ranges: Whether Range headers are honoured.
        requests, sent, most_at_once: Counts of requests, bytes of files, and requests in flight.
    """

    request_queue_size = 512

    def __init__(self, folder: Any, latency: float = 0, faults: float = 0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.latency, self.faults, self.ranges = str(folder), latency, faults, True
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = self.sent = self.at_once = self.most_at_once = 0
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

    def _answer(self, status: int, length: int = 0, **headers: str) -> None:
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
        asked = urllib.parse.unquote(self.path.partition("?")[0])
        path = server.folder + os.path.normpath(asked)
        self.close_connection = fault in ("silent", "half")
        if fault == "busy":
            self._answer(503)
        elif fault == "silent":
            pass
        elif os.path.isfile(path):
            self._send_file(path, fault == "half")
        elif not os.path.isdir(path):
            self._answer(404)
        elif not asked.endswith("/"):
            self._answer(301, Location=asked + "/")
        else:
            names = [e.name + "/" * e.is_dir() for e in os.scandir(path)]
            page = "".join(f'<a href="{urllib.parse.quote(n)}">link</a>' for n in names).encode()
            self._answer(200, len(page), Content_Type="text/html")
            self._send(page)

    do_HEAD = do_GET

    def _send(self, data: bytes) -> None:
        if self.command == "GET":
            self.wfile.write(data)

    def _send_file(self, path: str, half: bool) -> None:
        status = os.stat(path)
        size, headers = status.st_size, {"ETag": f'"{status.st_mtime_ns}"'}
        first, stop = 0, size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and self.server.ranges:
            first, stop = int(asked[1]), min(size, int(asked[2] or size) + 1)
            if first >= size:
                self._answer(416, Content_Range=f"bytes */{size}")
                return
            headers["Content_Range"] = f"bytes {first}-{stop - 1}/{size}"
        self._answer(206 if "Content_Range" in headers else 200, stop - first, **headers)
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


if __name__ == "__main__":
    with serving(sys.argv[1], float(sys.argv[2])) as running:
        print(running.url, flush=True)
        sys.stdin.read()
