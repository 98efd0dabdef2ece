"""Trying a remote request again, a bounded number of times."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from towerfeed.inputs.base.threads import check_cancelled

ATTEMPTS = 10
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 2.0  # Seconds. All pauses together are under 7.

_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_MISUSE = (ValueError, TypeError, LookupError, AttributeError, ImportError, NotImplementedError)
_jitter = random.Random()  # Its own generator: a retry must not move the user's.
T = TypeVar("T")


def pause_after(error: Exception, attempt: int, url: str) -> float:
    """Seconds to wait after try number `attempt`, from 1. Raises if no other try should follow.

    Each store's client has errors of its own, so any error may pass but those known to last.
    """
    if isinstance(error, _LASTING + _MISUSE):
        raise error
    if attempt >= ATTEMPTS:
        raise OSError(
            errno.EIO,
            f"{url} could not be reached in {attempt} tries ({type(error).__name__}: {error}). "
            "Check the address and the connection, then resume.",
        ) from error
    return min(FIRST_PAUSE * 2 ** (attempt - 1), LONGEST_PAUSE) * _jitter.uniform(0.5, 1)


def retrying(request: Callable[[], T], url: str) -> T:
    attempt = 0
    while True:
        check_cancelled()
        try:
            return request()
        except Exception as error:
            attempt += 1
            time.sleep(pause_after(error, attempt, url))
