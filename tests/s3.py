"""moto's S3 server, on loopback. A test module takes the fixture by `bucket = s3.bucket`.

The dummy keys and the endpoint are only in `bucket.options`. A request that has lost those goes
to a closed port on loopback, with no key, so it fails.
"""

import collections
import dataclasses
import functools
import itertools
import os
import threading
from pathlib import Path

import pytest

_numbers = itertools.count()


class Server:
    """`requests` counts by method. `hook(environ, respond)` may answer in moto's place."""

    def __init__(self):
        import boto3
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug import serving

        class Quiet(serving.WSGIRequestHandler):
            def log(self, *_):
                pass

        self._moto, self.hook, self.requests = create_backend_app("s3"), None, collections.Counter()
        self._lock = threading.Lock()
        server = serving.make_server("127.0.0.1", 0, self._answer, True, request_handler=Quiet)
        threading.Thread(target=server.serve_forever, name="moto", daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{server.server_port}"
        self.client = boto3.Session("dummy-key", "dummy-secret", region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint
        )

    def _answer(self, environ, respond):
        with self._lock:
            self.requests[environ["REQUEST_METHOD"]] += 1
        answer = self.hook(environ, respond) if self.hook else None
        if answer is not None:
            return answer
        with self._lock:  # moto's objects share a file position.
            return self._moto(environ, respond)


@dataclasses.dataclass
class Bucket:
    server: Server
    name: str

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def options(self):
        return {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": self.server.endpoint}

    def put(self, key, content):
        """Gives the object's URL."""
        self.server.client.put_object(Bucket=self.name, Key=key, Body=content)
        return f"{self.url}/{key}"

    def upload(self, folder, prefix="data"):
        """Copies a local folder, and gives the copy's URL."""
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def listed(self):
        listing = self.server.client.list_objects_v2(Bucket=self.name)
        return [entry["Key"] for entry in listing.get("Contents", [])]


_server = functools.cache(Server)


@pytest.fixture
def bucket(monkeypatch):
    """A new, empty bucket. The server starts once in a process."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    }.items():
        monkeypatch.setenv(name, value)
    made = Bucket(_server(), f"bucket-{next(_numbers)}")
    made.server.client.create_bucket(Bucket=made.name)
    made.server.requests.clear()
    yield made
    made.server.hook = None
