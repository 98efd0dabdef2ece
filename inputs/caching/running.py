"""Starts workers, on this machine's cores or through an executor, and waits for all pieces."""

import contextlib
import multiprocessing
import secrets
import time
from collections.abc import Generator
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
                task.result()
            bar.update(before - left)
            changed = now if left != before else changed
            if now - changed > _QUIET_SECONDS and not said_so:
                said_so, counts = True, (left, job.layout.path, job.layout.claimed())
                log.warning("Waiting for %d pieces in %s, of which %d are under way.", *counts)
        yield 0


def _run_here(job: Job) -> None:
    """Threads begin at once, so that a small job never waits for a process."""
    total, done, refusals = len(job.missing()), list[int](), list[Unsendable]()
    count = max(1, min(cores(), total))
    first = min(count, _MOST_THREADS) if job.conversion.frees_gil else 1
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
        tasks = {threads.submit(lambda: work(job, report=done.append)) for _ in range(first)}
        if parcel and _lasts(tasks, done, total):
            tasks |= {threads.submit(in_process, parcel) for _ in range(count - first)}
        warned = False
        with contextlib.closing(_watch(job, tasks)) as progress:
            for _ in progress:
                if refusals and not warned:
                    warned = True
                    warn(f"cache works on threads, which share the GIL. {refusals[0]}")
                if not tasks:  # If pieces are missing, they have been removed since.
                    break


def _lasts(tasks: Tasks, done: list[int], total: int) -> bool:
    """Waits until `tasks` end, or the pieces that are `done` show processes to be worth it."""
    start = time.monotonic()
    while not futures.wait(tasks, PATIENCE_SECONDS, futures.FIRST_COMPLETED).done:
        spent = time.monotonic() - start
        if spent * total / max(1e-9, len(done)) - spent > WORTH_PROCESSES_SECONDS:
            return True
        if spent > 2 * WORTH_PROCESSES_SECONDS:
            return len(done) + len(tasks) < total
    return False


def _run_on(executor: futures.Executor, job: Job) -> None:
    """An executor does not say how large it is, so tasks stay twice as many as are seen working."""
    parcel, tasks = Parcel(job), Tasks()
    progress = _watch(job, tasks)
    try:
        for left in progress:
            busy = job.layout.claimed()
            for _ in range(min(left - busy, 2 * busy + _FIRST_TASKS - len(tasks))):
                tasks.add(executor.submit(_task, parcel, secrets.token_hex(8)))
    finally:
        progress.close()
        for task in tasks:
            task.cancel()


def _task(parcel: Parcel, _: str) -> None:
    """Dask would take calls with equal arguments for one, so each has a token."""
    parcel(_TASK_SECONDS, _TASK_IDLE_SECONDS)
