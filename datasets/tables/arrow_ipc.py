"""Arrow's two IPC formats: the file (Feather 2), which has a footer, and the stream."""

import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed.datasets.tables.arrow_leaves import pa
from towerfeed.datasets.tables.prefetch import PrefetchedFile
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.signatures import unreadable

_AHEAD = 2**22


class IpcReader:
    """One file, for one thread. A local one is mapped, so that only the values used are read.

    Attributes:
        offsets: After `walk`, for a stream: where the messages of each batch start, then their end.
        needs: Likewise, for each batch, the first and the last batch that bring its dictionaries.
        closed: Likewise, whether the stream has its end mark.
    """

    def __init__(self, file: File, is_stream: bool) -> None:
        self._file, self._is_stream = file, is_stream
        self._mapping: mmap.mmap | None = None
        self._fetched = PrefetchedFile(file)
        self._batches: Any = None
        if not file.is_remote:
            file.check()
            with open(file.path, "rb") as stream:
                self._mapping = mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ)
        self.offsets: list[int] = []
        self.needs: list[int] = []
        self.closed = True

    def _open(self, fields: Sequence[int] = (), ahead: int = 0) -> tuple[Any, Any]:
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)
            source = pa.BufferReader(pa.py_buffer(self._mapping))
        else:
            source = pa.PythonFile(self._file.open(ahead) if ahead else self._fetched, "r")
            source.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=list(fields))
        open_it = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        return source, open_it(source, options=options)

    @property
    def schema(self) -> Any:
        return self._open()[1].schema

    def walk(self) -> Iterator[Any]:
        """Every record batch, checked."""
        source, reader = self._open(ahead=_AHEAD if self._is_stream else 0)
        batches: Iterator[Any]
        if self._is_stream:
            batches = self._walk_stream(source, reader)
        else:
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            batch.validate(full=True)
            yield batch
            if self._mapping is not None:  # Pages that stay mapped count as this process's memory.
                self._mapping.madvise(mmap.MADV_DONTNEED)

    def _walk_stream(self, source: Any, reader: Any) -> Iterator[Any]:
        self.offsets.append(source.tell())
        first, last, count, before = 0, -1, 0, reader.stats
        for number, batch in enumerate(reader):
            now = reader.stats
            if brought := now.num_dictionary_batches - before.num_dictionary_batches:
                count, last = count or brought, number
                if brought == count and now.num_dictionary_deltas == before.num_dictionary_deltas:
                    first = number
            self.offsets.append(source.tell())
            self.needs += [first, last]
            before = now
            yield batch
        self.closed = source.tell() > self.offsets[-1]
        if source.tell() < self._file.size:
            cause = f"is damaged: it goes on after its end mark, at byte {source.tell()}"
            raise unreadable(self._file, cause, "arrow")

    def batch(self, number: int, fields: Sequence[int], offsets: Any, needs: Any) -> Any:
        """A record batch, with the fields of those numbers. The rest is what `walk` found."""
        if not self._is_stream:
            if self._batches is None or self._mapping is not None:
                self._batches = self._open(fields)[1]
            return self._batches.get_batch(number)
        first, last = needs[2 * number : 2 * number + 2].tolist()
        bringing = needs[1::2][first : last + 1]
        wanted = np.union1d(bringing, [number]).tolist() if last >= 0 else [number]
        ranges = [(int(offsets[n]), int(offsets[n + 1] - offsets[n])) for n in wanted]
        if self._mapping is None:
            self._fetched.fetch([(0, int(offsets[0])), *ranges])
        source, reader = self._open(fields)
        for start, _ in ranges:
            source.seek(start)
            batch = next(reader, None)
        return batch
