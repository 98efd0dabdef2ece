"""How long a consumer waits for an iterator, and what for."""

import time
from collections.abc import Callable
from typing import Any

_SHARE = 0.2
_LEAST_SECONDS = 1  # of waiting, before that is worth a word


class Meter:
    """The wait for the first step is start-up, and does not count.

    Args:
        complain: Is called once the consumer has waited too much, with the share of its time and
            the cause: a key of `busy`, or None if the calls account for little of the wait.

    Attributes:
        steps: Steps handed out.
        busy: Seconds that the Producer's calls have spent, by cause.
    """

    def __init__(self, complain: Callable[[float, str | None], None] | None = None) -> None:
        self.steps, self.busy = 0, {"reading": 0.0, "transforming": 0.0}
        self._complain, self._waited = complain, 0.0
        self._start: float | None = None
        self._latest = 0.0

    def count(self, waited: float = 0.0, steps: int = 1) -> None:
        """Notes that the consumer has got `steps` more, after waiting that many seconds."""
        self.steps, self._latest = self.steps + steps, time.perf_counter()
        if self._start is None:
            self._start = self._latest
        elif waited:
            self._waited += waited
            if self._complain and self._waited > _LEAST_SECONDS and self.waiting_share > _SHARE:
                complain, self._complain = self._complain, None
                cause = max(self.busy, key=self.busy.__getitem__)
                explained = sum(self.busy.values()) > self._waited / 2
                complain(self.waiting_share, cause if explained else None)

    @property
    def waiting_share(self) -> float:
        elapsed = self._latest - (self._start or self._latest)
        return min(1.0, self._waited / elapsed) if elapsed else 0.0

    def stats(self) -> dict[str, Any]:
        return {"steps": self.steps, "waiting_share": self.waiting_share}
