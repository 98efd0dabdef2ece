"""`Source.filter`: a fact that a user's function computes, and then a subset."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tqdm

from towerfeed.inputs.base.errors import UnknownContent
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.columns.schema import Schema, describe
from towerfeed.inputs.rows import functions
from towerfeed.inputs.rows.functions import KEEP, Calls, Function
from towerfeed.inputs.rows.processes import Hold
from towerfeed.inputs.sources.computed import inputs_of
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.lazy import column_names
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.subset import Subset
from towerfeed.inputs.sources.taking import Means, Takes

_CHECKED_ROWS = 32


class _Verdicts:
    """A Fact's `compute`. Whoever reads, all of `threads` call the function."""

    def __init__(self, calls: Calls, schema: Schema, threads: Threads, bar: tqdm.tqdm) -> None:
        self._calls, self._schema, self._threads, self._bar = calls, schema, threads, bar
        self._unchecked = threading.Lock()

    def __call__(self, takes: Takes, describe: Callable[[int], str]) -> np.ndarray:
        take = takes[next(iter(self._schema))]
        count = len(take.values() if take.rows is None else take.rows)
        inputs, keep = inputs_of(takes, self._schema, count, Means()), np.empty(count, bool)

        def run(start: int, stop: int) -> None:
            for rows, made in self._calls(inputs, np.arange(start, stop), describe)[0]:
                keep[rows] = made[KEEP]
            with self._bar.get_lock():
                self._bar.update(stop - start)

        self._threads.spread(run, count, -(-count // self._threads.count))
        if self._unchecked.acquire(blocking=False):
            functions.check_again(
                self._calls.function,
                lambda at: self._calls(inputs, at, describe)[0][0][1],
                {at: {KEEP: keep[at : at + 1]} for at in range(min(count, _CHECKED_ROWS))},
                describe,
            )
        return keep


def filter_source(
    source: Source,
    fn: Callable[..., object],
    keys: Any,
    batched: bool,
    processes: int,
    version: Any,
) -> Source:
    function = Function("filter", fn, batched, version)
    keys = source.names(None if keys is None else column_names(source, keys, "filter"))
    schema = {name: source.schema[name] for name in keys}
    source.check_listable("filter")
    calls = Calls(function, functools.partial(functions.verdicts, function), processes)
    try:
        key = fingerprint_of(function.key(), describe(schema))
    except UnknownContent as error:
        key = ""
        log.warning("The answers of %s are not stored, since %s", function, error)
    with (
        Threads(calls.threads, "filter") as threads,
        Hold([calls.pool] if calls.pool else []),
        tqdm.tqdm(desc="Filtering", total=len(source), unit=" rows", delay=1) as bar,
    ):
        compute = _Verdicts(calls, schema, threads, bar)
        fact = Fact("filter", f"1-{key}", keys, compute, bool, True, bool(key), version is not None)
        rows = np.flatnonzero(source.fact(fact) if len(source) else ())
    if not len(rows):
        raise ValueError(
            f"Of the {len(source)} rows of {source.name}, {function} keeps none. It must return "
            "True for the rows to keep. Text reaches it as bytes, which never equal a str."
        )
    return Subset(source, rows, by_chunk=True, version=version)
