"""The run of rows that an evaluation, or a shard of one, covers."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer


@dataclasses.dataclass(frozen=True)
class Span:
    """Evaluation rows [start, stop), padded to `padded` so that all shards take equal steps."""

    start: int
    stop: int
    padded: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @classmethod
    def parse(cls, shard: Any, rows: int, run: int | None = None) -> Span:
        """From None, (k, n) or "k/n"; or from a bare k, where a data set has runs of `run` rows."""
        if isinstance(shard, Span):
            return shard
        if shard is None:
            return cls(0, rows, rows)
        parts = shard
        if isinstance(shard, str) and re.fullmatch(r"\s*\d+\s*(/\s*\d+\s*)?", shard):
            parts = [int(part) for part in shard.split("/")]
        elif isinstance(shard, (int, np.integer)):
            parts = [shard]
        if isinstance(parts, (tuple, list)) and len(parts) == 2:
            count = integer("eval_shard's n", parts[1], 1)
            k = integer(
                f"eval_shard's k (shards count from 0; n is {count})", parts[0], 0, count - 1
            )
            return cls(k * rows // count, (k + 1) * rows // count, -(-rows // count))
        if run and isinstance(parts, list) and len(parts) == 1:
            k = integer(f"eval_shard (a run of {run} rows)", parts[0], 0, (rows - 1) // run)
            return cls(k * run, min(rows, (k + 1) * run), min(rows, run))
        raise ValueError(
            f'eval_shard must be "k/n" or (k, n), such as "0/4" for the first of four shards, '
            f"not {shard!r}."
        )
