"""Where the files of one cached source lie. docs/reference/cache.md gives their form."""

import collections
import contextlib
import dataclasses
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator

from towerfeed.inputs.files import claims, index_cache, storage, stores
from towerfeed.inputs.files.known_files import each

FORMAT_VERSION = 1  # It is part of every key, so releases that differ in it keep entries apart.
DESCRIPTION, SUMMARY, PIECES, WORK = stores.CACHE_DESCRIPTION, "summary", "pieces", "work"
_PARTIAL = re.compile(r"(\d{8})\.(piece|input)\.\w+\.partial")

Write = Callable[[bytes | memoryview], object]


class _Late(Exception):
    """Ends a write without its upload, since another process was first."""


def default_folder() -> str:
    return os.path.join(os.path.dirname(index_cache.cache_folder()), "sources")


def _numbers(folder: str, suffix: str) -> set[int]:
    pattern = re.compile(rf"\d{{8}}\.{suffix}")
    return {int(name[:8]) for name in storage.names(folder) if pattern.fullmatch(name)}


@dataclasses.dataclass(frozen=True)
class Layout:
    """The paths in an entry, whose folder is `path`."""

    path: str

    @property
    def is_remote(self) -> bool:
        return storage.is_url(self.path)

    @property
    def summary(self) -> str:
        return self.path + f"/{SUMMARY}"

    def piece(self, number: int) -> str:
        return self.path + f"/{PIECES}/{number:08}.piece"

    def input(self, number: int) -> str:
        """A piece's rows as they were unpacked, before any function."""
        return self.path + f"/{WORK}/{number:08}.input"

    def arrays(self, key: str) -> str:
        """Large arrays of the source, for workers to map."""
        return self.path + f"/{WORK}/{key}.arrays"

    def claim(self, on: str) -> str:
        """The claim on making the file `on`."""
        return self.path + f"/{WORK}/{os.path.basename(on)}.claim"

    def pieces(self) -> set[int]:
        return _numbers(self.path + f"/{PIECES}", "piece")

    def inputs(self) -> set[int]:
        return _numbers(self.path + f"/{WORK}", "input")

    def claimed(self) -> int:
        """How many pieces live processes are working on."""
        return sum(each(self._is_claimed, list(self.claims()), self.is_remote))

    def claims(self) -> set[int]:
        """The pieces that have a claim, live or not."""
        return _numbers(self.path + f"/{WORK}", r"piece\.claim")

    def _is_claimed(self, number: int) -> bool:
        return claims.is_held(self.claim(self.piece(number)))

    def abandoned(self) -> collections.Counter[int]:
        """For each piece, how many workers have left it half written, but for one still at it."""
        found = filter(None, map(_PARTIAL.fullmatch, storage.names(self.path + f"/{WORK}")))
        begun = collections.Counter((int(match[1]), match[2]) for match in found)
        left = collections.Counter[int]()
        for (number, kind), count in begun.items():
            left[number] += count - (kind == "input" or self._is_claimed(number))
        return +left

    def new_ticket(self) -> str:
        """An empty file that stands for one of an executor's tasks."""
        with self.publish(path := self.path + f"/{WORK}/{secrets.token_hex(8)}.ticket"):
            return path

    def mark_used(self) -> None:
        if not self.is_remote:
            with contextlib.suppress(OSError):
                os.utime(self.path + f"/{DESCRIPTION}")

    def describe(self, name: str, rows: int, pieces: int) -> None:
        if not storage.exists(path := self.path + f"/{DESCRIPTION}"):
            facts = {"format_version": FORMAT_VERSION, "name": name, "rows": rows, "pieces": pieces}
            with self.publish(path) as write:
                write(json.dumps(facts).encode() + b"\n")

    @contextlib.contextmanager
    def publish(self, path: str) -> Iterator[Write]:
        """What is written appears at `path` when the block ends, unless another process was first.

        Nothing waits for the disk: a file that a power cut tore fails its hashes.
        """

        def write(data: bytes | memoryview) -> None:
            with self._writing():
                file.write(data)

        if (store := storage.store_of(path)).creates_whole:
            with contextlib.suppress(_Late), contextlib.ExitStack() as stack:
                with self._writing():
                    file = stack.enter_context(store.create(path))
                yield write
                with self._writing():
                    if storage.exists(path):
                        raise _Late
                    stack.close()
            return
        partial = self.path + f"/{WORK}/{os.path.basename(path)}.{secrets.token_hex(8)}.partial"
        stack = contextlib.ExitStack()
        try:
            with self._writing():
                file = stack.enter_context(store.create(partial, sync=False))
            yield write
            with self._writing():
                stack.close()
                if not storage.exists(path):
                    if not self.is_remote:
                        os.makedirs(os.path.dirname(path), exist_ok=True)
                    with contextlib.suppress(FileNotFoundError):  # Cleared: it is made again.
                        store.replace(partial, path)
        finally:
            with contextlib.suppress(OSError):
                stack.close()
            with contextlib.suppress(OSError):
                storage.discard(partial)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not write the cache in {self.path}: {error.strerror or error}. Finished "
                "pieces are kept. Free some space (`towerfeed cache` lists what is cached) and "
                "run again, or pass a `folder` that you can write to.",
            ) from error

    def discard(self, path: str) -> None:
        with self._writing():
            storage.discard(path)

    def clear_work(self, finished: bool) -> None:
        """Removes what killed processes left. At the end it leaves only the summary's claim."""
        with contextlib.suppress(OSError):
            names = storage.names(folder := self.path + f"/{WORK}")
            if finished:
                spent = [name for name in names if name != f"{SUMMARY}.claim"]
            else:
                claimed = (name for name in names if name.endswith(".claim"))
                held = {name for name in claimed if claims.is_held(folder + f"/{name}")}
                # One claim, on its first piece, stands for all that is unpacked from a file.
                unpacking = any(name.endswith(".input.claim") for name in held)
                spent = [
                    found[0]
                    for found in filter(None, map(_PARTIAL.fullmatch, names))
                    if not (unpacking if found[2] == "input" else self._is_claimed(int(found[1])))
                ]
            for name in spent:
                storage.discard(folder + f"/{name}")
