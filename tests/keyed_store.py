"""The local disk as a store, keyed://, that needs a key and notes each range that it serves.

It costs a hundredth of a server's CPU. A test module imports the fixture `store`.
"""

import importlib
import os

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

OPTIONS = {"key": "sesame"}


class Keyed(fsspec.AbstractFileSystem):
    protocol, root_marker, cachable = "keyed", "/", False
    served = []  # noqa: RUF012
    before_serving = staticmethod(lambda: None)

    def __init__(self, key=None):
        if key != OPTIONS["key"]:
            pytest.fail("A URL has lost its storage_options.")
        super().__init__()
        self._disk = LocalFileSystem(auto_mkdir=True)

    def info(self, path, **_):
        status = os.stat(path := self._strip_protocol(path))
        return self._disk.info(path) | {"ETag": f"{status.st_ino}-{status.st_mtime_ns}"}

    def ls(self, path, detail=True, **_):
        return self._disk.ls(self._strip_protocol(path), detail)

    def cat_file(self, path, start=None, end=None, **_):
        self.before_serving()
        self.served.append((path, start, end))
        return self._disk.cat_file(path, start, end)


def url(path):
    return f"keyed://{path}"


def served_bytes():
    return sum(end - start for _, start, end in Keyed.served)


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setitem(importlib.import_module("fsspec.registry")._registry, "keyed", Keyed)
    monkeypatch.setattr(Keyed, "served", [])
    return Keyed
