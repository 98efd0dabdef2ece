"""What every table of records has: an entry in the manifest, and files that should match it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.threads import Threads, cores
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.files import storage, tfrecord
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.signatures import refuse_pointer
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.codec import Codec
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.parted import PartedSource

T = TypeVar("T")
REMEDY = "Restore the file, or convert again."
_REMOTE_THREADS = 16


class Stored(PartedSource):
    """One table of a record folder. Each block is a part."""

    def __init__(self, folder: str, table: str, entry: manifest.Entry, how: How) -> None:
        self._blocks = [(s, number) for s in entry.shards for number in range(len(s.blocks))]
        rows = [shard.blocks[number].rows for shard, number in self._blocks]
        threads = _REMOTE_THREADS if storage.is_url(folder) else Access().threads
        if Access(how).singly:  # Each thread asks for many rows at once, and long runs cost least.
            threads = min(threads, 4)
        units = offsets_of(rows) if Access(how).in_units else None
        access = Access(how, entry.row_bytes, units, threads)
        super().__init__(f"the records {table} in {folder}", entry.schema, rows, access)
        self._folder, self._entry = folder, entry
        self._codec, self._files = Codec(entry.schema, entry.version), dict[str, File]()
        self.fingerprint, self.classes = entry.fingerprint, entry.classes

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_files": {}}

    def origin(self, row: int) -> str:
        return self._path(self._blocks[self.part_of(row)[0]][0].file)

    def check_sizes(self) -> None:
        """Finds a missing or cut file without reading any."""
        for shard in self._entry.shards:
            self._file(shard.file, shard.size)

    def problems(self) -> list[str]:
        """Reads everything, on all cores, and says what is wrong with each file."""

        def problem(number: int) -> str | None:
            try:
                self._check_shard(number)
            except DataError as error:
                return str(error)
            return None

        with Threads(max(cores(), self.access.threads), "verify") as threads:
            tasks = [threads.submit(problem, n) for n in range(len(self._entry.shards))]
            return list(dict.fromkeys(filter(None, [task.result() for task in tasks])))

    def _check_shard(self, number: int) -> None:
        raise NotImplementedError

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _file(self, name: str, size: int) -> File:
        """A file of the folder, which must have that size. Remotely, only the first call asks."""
        if (file := self._files.get(name)) is not None:
            return file
        try:
            file = File.at(self._path(name))
        except MissingDataError as error:
            raise MissingDataError(
                f"{self._path(name)} is in the manifest but is missing. {REMEDY}"
            ) from error
        if file.size != size:
            refuse_pointer(file)
            cause = "is cut short" if file.size < size else "was replaced or added to"
            raise DataError(f"{file.path} {cause}: it has {file.size} bytes, not {size}. {REMEDY}")
        return self._files.setdefault(name, file)

    def _fetch(self, read: Callable[[], T]) -> T:
        """Calls `read`. A file with a new date is opened again, as hashes vouch for its bytes."""
        try:
            try:
                return read()
            except DataError:
                self._files = {}
                return read()
        except DataError:
            raise
        except OSError as error:
            path = error.filename or self._folder
            raise DataError(f"{path} cannot be read ({error}). {REMEDY}") from error

    def _damaged(self, shard: manifest.Shard, data: Any, first: int, rows: int) -> DataError:
        """The error for `data`, which should have been that many records from `first` on."""
        try:
            count = sum(len(run.starts) for run in tfrecord.runs([bytes(data)], first))
        except tfrecord.BadRecord as error:
            cause = str(error)
        else:
            span = (
                f"records {first} to {first + rows - 1} are" if rows > 1 else f"record {first} is"
            )
            cause = f"{span} not as written (a replaced file?)"
            if count < rows:
                cause = f"it is cut short or unreadable from record {first + count}"
        return DataError(f"{self._path(shard.file)} is damaged: {cause}. {REMEDY}")

    @contextlib.contextmanager
    def _decoding(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError, TypeError) as error:
            raise DataError(
                f"{self._path(name)} does not fit the manifest's schema. {REMEDY}"
            ) from error
