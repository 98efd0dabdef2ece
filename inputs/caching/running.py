"""Starts workers, on this machine's cores or through an executor, and waits for all pieces."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Generator
from concurrent import futures
from typing import Any

import tqdm

from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.errors import GeneratorError
from towerfeed.inputs.base.messages import log, warn
from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.caching.job import Job
from towerfeed.inputs.caching.parcel import Parcel, Unsendable
from towerfeed.inputs.caching.worker import work
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.rows.processes import Hold, ProcessPool

Tasks = set[futures.Future[Any]]

# Processes start after the first, if the work that is left looks longer than the second.
PATIENCE_SECONDS, WORTH_PROCESSES_SECONDS = 0.1, 1.0
_TASK_SECONDS, _TASK_IDLE_SECONDS = 10.0, 1.0  # Then an executor has its worker back.
_FIRST_TASKS = 8
_MOST_DEATHS = 3  # of an executor's workers, on one piece
_POLL_SECONDS, _QUIET_SECONDS = 0.1, 10.0


def run(job: Job, executor: futures.Executor | None) -> None:
    """Returns once every piece has been published, by whoever."""
    try:
        if executor is None:
            _run_here(job)
        else:
            _run_on(executor, job)
    except BaseException:
        job.layout.clear_work(finished=False)
        raise


def _watch(job: Job, tasks: Tasks) -> Generator[int, None, None]:
    """Gives the number of missing pieces now and then, shows it, and raises what a task does."""
    left, changed, said_so = len(job.missing()), time.monotonic(), False
    options = {"unit": "piece", "delay": 1, "mininterval": 1, "miniters": 0}
    with tqdm.tqdm(desc="Caching", total=job.count, initial=job.count - left, **options) as bar:
        pause = _POLL_SECONDS
        while left:
            yield left
            if not tasks:
                time.sleep(pause)
            ended = futures.wait(tasks, pause, futures.FIRST_COMPLETED).done
            check_cancelled()
            now, before, left = time.monotonic(), left, len(job.missing())
            pause = min(max(_POLL_SECONDS, 50 * (time.monotonic() - now)), _QUIET_SECONDS / 2)
            tasks -= ended
            for task in ended if left else ():
                if error := task.exception():
                    for piece, _ in job.layout.abandoned().most_common(_MOST_DEATHS):
                        error.add_note(f"A worker died on {job.describe(piece)}.")
                    raise error
            bar.update(before - left)
            changed = now if left != before else changed
            if now - changed > _QUIET_SECONDS and not said_so:
                said_so, counts = True, (left, job.layout.path, job.layout.claimed())
                log.warning("Waiting for %d pieces in %s, of which %d are under way.", *counts)
        yield 0


def _run_here(job: Job) -> None:
    """Threads begin at once, so that a small job never waits for a process."""
    total, refusals = len(job.missing()), list[Unsendable]()
    count = max(1, min(cores(), total, job.conversion.threads + job.conversion.processes))
    first = min(count, job.conversion.threads)
    parcel = Parcel(job) if count > first else None
    pool = ProcessPool(parcel or work, count - first, job.source.name, import_script=False)

    def in_process(parcel: Parcel) -> None:
        try:
            if not multiprocessing.current_process().daemon:
                parcel.prepare()
                return pool()
        except Unsendable as error:
            refusals.append(error)
        work(job)

    with Hold([pool]), Threads(count, "cache") as threads:
        tasks = {threads.submit(work, job) for _ in range(first)}
        start, warned = time.monotonic(), False
        with contextlib.closing(_watch(job, tasks)) as progress:
            for left in progress:
                if refusals and not warned:
                    warned = True
                    warn(f"cache works on threads, which share the GIL. {refusals[0]}")
                if not tasks:  # If pieces are missing, they have been removed since.
                    break
                if parcel and _worth_processes(time.monotonic() - start, total, left - first):
                    tasks |= {threads.submit(in_process, parcel) for _ in range(count - first)}
                    parcel = None


def _worth_processes(seconds: float, total: int, waiting: int) -> bool:
    """After `seconds`, `waiting` of `total` pieces have not been begun."""
    ahead = seconds * waiting / max(1, total - waiting)
    return seconds >= PATIENCE_SECONDS and ahead > WORTH_PROCESSES_SECONDS


def _run_on(executor: futures.Executor, job: Job) -> None:
    """An executor does not say how large it is, so tasks stay twice as many as are seen working.

    One that starts a dead worker's task again may do so for ever, so deaths are counted here.
    """
    parcel, layout, tasks, deaths = Parcel(job), job.layout, Tasks(), 0
    tickets: dict[futures.Future[int], str] = {}
    progress, ticket = _watch(job, tasks), ""
    try:
        for left in progress:
            for task in tickets.keys() - tasks if left else ():
                storage.discard(tickets.pop(task))
                deaths += task.result()
            for piece, count in layout.abandoned().most_common(1) if deaths else ():
                if min(count, deaths) >= _MOST_DEATHS:
                    raise GeneratorError(
                        f"{count} workers died on {job.describe(piece)}. The function may crash "
                        "there, or run out of memory. Mend it, or leave that row out with filter."
                    )
            busy = layout.claimed()
            for _ in range(min(left - busy, 2 * busy + _FIRST_TASKS - len(tasks))):
                task = executor.submit(_task, parcel, ticket := layout.new_ticket())
                tasks.add(task)
                tickets[task] = ticket
    finally:
        progress.close()
        for path in filter(None, [ticket, *tickets.values()]):
            storage.discard(path)
        for task in tasks:
            task.cancel()


def _task(parcel: Parcel, ticket: str) -> int:
    """Works while the caller keeps the file `ticket`. Gives how often it was started before."""
    try:
        if storage.is_url(ticket):  # A write might bring back one that the caller has removed.
            earlier = File.at(ticket).size
        else:
            with open(ticket, "r+b") as file:
                earlier = len(file.read())
                file.write(b".")
    except FileNotFoundError:
        raise Unsendable(
            f"A worker cannot see {os.path.dirname(ticket)}. Pass a `folder` that all machines "
            "share, and remove nothing from it during a run."
        ) from None
    parcel(_TASK_SECONDS, _TASK_IDLE_SECONDS, ticket)
    return earlier
