"""Computes a source once, together with any other processes that ask, and opens the result."""

import contextlib
from concurrent.futures import Executor

from towerfeed.inputs.base.errors import DataError, UnknownContent
from towerfeed.inputs.caching.cached import Cached
from towerfeed.inputs.caching.job import Conversion, Job
from towerfeed.inputs.caching.layout import default_folder
from towerfeed.inputs.caching.running import run
from towerfeed.inputs.caching.summary import read_summary, write_summary
from towerfeed.inputs.caching.tables import Tables
from towerfeed.inputs.files import claims, storage
from towerfeed.inputs.sources.mixture import with_parts
from towerfeed.inputs.sources.source import Source

_ATTEMPTS = 6
_GIVE_A_VERSION = (
    " Pass `version` to the map or filter, and change it whenever the result should change. "
    "Without either, use source.map(lambda row: row, version=1).cache()."
)


def cache(
    source: Source,
    folder: storage.PathLike | None = None,
    executor: Executor | None = None,
    conversion: Conversion | None = None,
) -> Source:
    """`Source.cache`. With a `conversion`, what that makes of the rows is stored in their place.

    The result is a Cached, or a mixture of them.
    """
    folder = storage.normalise(default_folder() if folder is None else folder, "folder")
    if executor is not None and not isinstance(executor, Executor):
        raise ValueError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "With Dask, pass client.get_executor()."
        )
    if source.mixture_parts:
        return with_parts(source, lambda part: cache(part, folder, executor, conversion))
    if not len(source):
        raise DataError(f"{source.name} has no rows, so there is nothing to cache.")
    try:
        job = Job(source, folder, conversion)
    except UnknownContent as error:
        cause = str(error).rstrip(".")
        raise UnknownContent(
            f"cache could not tell when its result is out of date: {cause}."
            + ("" if "version=" in cause else _GIVE_A_VERSION)
        ) from None
    cached = Cached(job, read_summary(job.layout) or _complete(job, executor))
    job.layout.mark_used()
    if not len(cached):
        raise DataError(f"All rows of {source.name} were dropped, so its cache is empty.")
    return cached


def _complete(job: Job, executor: Executor | None) -> Tables:
    layout, files = job.layout, _file_keys(job.source)
    for attempt in range(_ATTEMPTS):
        layout.describe(job.source.name, len(job.source), job.count)
        with claims.wait_for(layout.claim(layout.summary), f"finishing {layout.path}"):
            layout.clear_work(finished := not job.missing())
            if summary := read_summary(layout):
                return summary
            layout.discard(layout.summary)  # It would vouch for pieces that are made anew.
            if attempt:
                _refuse_changes(job, files)
            if finished:
                write_summary(layout, job.form, job.count)
                if summary := read_summary(layout):
                    return summary
        if job.missing():
            run(job, executor)
    raise DataError(
        f"Pieces in {layout.path} keep vanishing or changing once they are written. Check what "
        "else writes there, or pass another `folder`."
    )


def _file_keys(source: Source) -> set[tuple[str, str]]:
    """The name and key of each source behind this one that reads files."""
    if not source.made_from and source.access.stable and not source.access.resident:
        with contextlib.suppress(UnknownContent):
            return {(source.name, source.content_key())}
    return set().union(*map(_file_keys, source.made_from))


def _refuse_changes(job: Job, files: set[tuple[str, str]]) -> None:
    """Not every reader sees that its files change. Pieces go, as the old files may come back."""
    if changed := files - _file_keys(job.source):
        for number in job.layout.pieces():
            job.layout.discard(job.layout.piece(number))
        raise DataError(
            f"Files of {min(changed)[0]} changed while it was being cached, so the result might "
            "mix old and new rows. Run the program again once they no longer change."
        )
