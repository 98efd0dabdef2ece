"""A job on its way to other processes. They share its large arrays through one mapped file."""

import functools
import os
import pickle
from typing import Any

from towerfeed.inputs.base.errors import UnknownContent
from towerfeed.inputs.base.threads import Lock, check_cancelled
from towerfeed.inputs.caching.job import Job
from towerfeed.inputs.caching.tables import Damaged, Tables, TableWriter, digest
from towerfeed.inputs.caching.worker import work
from towerfeed.inputs.files import storage
from towerfeed.inputs.rows.pickling import pickled, script_globals
from towerfeed.inputs.sources.fingerprint import fingerprint_of

_loading = Lock()


class Unsendable(ValueError):
    """Other processes cannot do this job, or would not get the same results."""


class Parcel:
    """Calling it is `work` on the job. Only a pickle of it needs the job to pickle.

    That has the job as it is now, before any function has changed what it captures.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._sent, self._buffers = job, b"", list[pickle.PickleBuffer]()
        self._arrays, self._lock = "", Lock()
        try:
            self._sent = pickled(job, job.source.name, not script_globals(job), self._buffers)
        except ValueError as error:
            self._refusal = str(error).replace(", or pass processes=0", "")

    def __call__(self, *limits: Any) -> None:
        work(self._job, *limits)

    def __reduce__(self) -> tuple[Any, ...]:
        self.prepare()
        return functools.partial, (_work_on, self._sent, self._arrays)

    def prepare(self) -> None:
        """Stores the arrays. Raises Unsendable, or OSError if the disk is full."""
        if not self._sent:
            raise Unsendable(self._refusal)
        with self._lock:
            if self._buffers and not self._arrays:
                self._arrays = self._store_arrays()

    def _store_arrays(self) -> str:
        buffers, layout = self._buffers, self._job.layout
        path = layout.arrays(fingerprint_of([digest(buffer.raw()) for buffer in buffers]))
        if not storage.exists(path):
            with layout.publish(path) as write:
                writer = TableWriter(write)
                for number, buffer in enumerate(buffers):
                    writer.add(str(number), "|u1", [buffer.raw()])
                    check_cancelled()
                writer.finish({"count": len(buffers)})
        return path


def _work_on(sent: bytes, arrays: str, *limits: Any) -> None:
    """A parcel is opened when it is called, as an error in unpickling would break an executor."""
    with _loading:
        job = _opened(sent, arrays)
    work(job, *limits)
    if not job.missing():
        _opened.cache_clear()


@functools.lru_cache(1)  # An executor's next task finds what the function has loaded.
def _opened(sent: bytes, arrays: str) -> Job:
    try:
        job = pickle.loads(sent, buffers=_buffers(arrays) if arrays else ())
        same = job.key() == (key := os.path.basename(job.layout.path))
        if not same:  # The caller's sample may have made a function load its model, or take notes.
            job.source.read(job.source.sample_rows())
            same = job.key() == key
    except (AttributeError, ImportError, UnknownContent) as error:
        raise Unsendable(
            f"A worker cannot load the source to be cached ({error}). Give it the same modules."
        ) from None
    if not same:
        raise Unsendable(
            f"A worker finds other code, values or files behind {job.source.name} than the caller "
            "does, as happens when a module's variable is set after its import. Pass such values "
            "to the function with functools.partial, and give workers the same code."
        )
    return job


def _buffers(path: str) -> list[Any]:
    try:
        tables = Tables(path)
        names = map(str, range(tables.facts["count"]))
        return [tables.mapped(name, writable=True) for name in names]
    except Damaged as error:
        storage.discard(path)
        raise Unsendable(f"{path} {error}. Run the program again.") from None
