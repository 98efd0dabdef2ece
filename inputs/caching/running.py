"""Starts workers, on this machine's cores or through an executor, and waits for all pieces."""

import multiprocessing
import secrets
import time
from collections.abc import Iterator
from concurrent import futures

import tqdm

from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.messages import log, warn
from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.caching.job import Job
from towerfeed.inputs.caching.parcel import Parcel, Unsendable
from towerfeed.inputs.caching.worker import work
from towerfeed.inputs.rows.processes import Hold, ProcessPool

Tasks = set[futures.Future[None]]

# Processes start after the first, if the work that is left looks longer than the second.
PATIENCE_SECONDS, WORTH_PROCESSES_SECONDS = 0.2, 1.0
_MOST_THREADS = 4  # Encoding records holds the GIL.
_TASK_SECONDS, _TASK_IDLE_SECONDS = 10.0, 1.0  # Then an executor has its worker back.
_FIRST_TASKS = 8
_POLL_SECONDS, _QUIET_SECONDS = 0.1, 10.0


def run(job: Job, executor: futures.Executor | None) -> None:
    """Returns once every piece has been published, by whoever."""
    if executor is None:
        _run_here(job)
    else:
        _run_on(executor, job)


def _watch(job: Job, tasks: Tasks) -> Iterator[int]:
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
            pause = max(_POLL_SECONDS, 50 * (time.monotonic() - now))
            tasks -= ended
            for task in ended if left else ():
                task.result()
            bar.update(before - left)
            changed = now if left != before else changed
            if now - changed > _QUIET_SECONDS and not said_so:
                said_so, counts = True, (left, job.layout.path, job.layout.claimed())
                log.warning("Waiting for %d pieces in %s, of which %d are under way.", *counts)


def _run_here(job: Job) -> None:
    """Threads begin at once, so that a small job never waits for a process."""
    count = min(cores(), len(job.missing()) or 1)
    first = min(count, _MOST_THREADS) if job.conversion.frees_gil else 1
    others, refusals = count - first, list[Unsendable]()
    parcel = Parcel(job) if others else None
    pool = ProcessPool(parcel or work, others, job.source.name)

    def in_process() -> None:
        try:
            if parcel and not multiprocessing.current_process().daemon:
                parcel.prepare()
                return pool()
        except Unsendable as error:
            refusals.append(error)
        work(job)

    with Hold([pool]), Threads(count, "cache") as threads:
        start, total, warned = time.monotonic(), len(job.missing()), False
        tasks = {threads.submit(work, job) for _ in range(first)}
        for left in _watch(job, tasks):
            spent = time.monotonic() - start
            long = spent * left > WORTH_PROCESSES_SECONDS * (total - left)
            if others and spent >= PATIENCE_SECONDS and long:
                tasks |= {threads.submit(in_process) for _ in range(others)}
                others = 0
            if not tasks:  # Pieces have been removed since they ended.
                break
            if refusals and not warned:
                warned = _warn_of(refusals[0])
        if refusals and not warned:
            _warn_of(refusals[0])


def _warn_of(refusal: Unsendable) -> bool:
    warn(f"cache works on threads, which share the GIL. {refusal}")
    return True


def _run_on(executor: futures.Executor, job: Job) -> None:
    """An executor does not say how large it is, so tasks stay twice as many as are seen working."""
    parcel, tasks = Parcel(job), Tasks()
    try:
        for left in _watch(job, tasks):
            busy = job.layout.claimed()
            for _ in range(min(left - busy, 2 * busy + _FIRST_TASKS - len(tasks))):
                tasks.add(executor.submit(_task, parcel, secrets.token_hex(8)))
    finally:
        for task in tasks:
            task.cancel()


def _task(parcel: Parcel, _: str) -> None:
    """Dask would take calls with equal arguments for one, so each has a token."""
    parcel(_TASK_SECONDS, _TASK_IDLE_SECONDS)
