"""Which failed requests are tried again, for how long, and what the user is told."""

import contextlib
import email.utils
import errno
import math
import os
import random
import time
from collections.abc import Mapping
from typing import Any

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.files import urls

ATTEMPTS, FIRST_SECONDS = 10, 8  # The bounds until a server has answered.
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 10.0  # seconds
STALL_SECONDS = 15
QUIET_SECONDS, LOG_SECONDS = 5, 60  # Trouble is logged once it has lasted, and then so often.

_LASTING = (IsADirectoryError, NotADirectoryError, FileExistsError)
_MISUSE = (ValueError, TypeError, LookupError, AttributeError, ImportError, NotImplementedError)
_jitter = random.Random()  # Its own generator: a retry must not move the user's.


class HttpError(Exception):
    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status}")
        self.status, self.headers = status, headers


def retry_seconds() -> float:
    text = os.environ.get("TOWERFEED_RETRY_SECONDS") or "600"
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ValueError(f"TOWERFEED_RETRY_SECONDS must be a number of seconds, not {text!r}.")


def reply_in(error: BaseException) -> tuple[int, Mapping[str, str]]:
    """The HTTP status and headers that an error of aiohttp, httpx or botocore holds, or 0."""
    for each in (error, error.__cause__):
        reply: Any = getattr(each, "response", each)
        if isinstance(reply, dict) and (facts := reply.get("ResponseMetadata")):
            return facts.get("HTTPStatusCode", 0), facts.get("HTTPHeaders", {})
        if isinstance(status := getattr(reply, "status_code", getattr(reply, "status", "")), int):
            return status, getattr(reply, "headers", None) or {}
    return 0, {}


def is_refusal(status: int) -> bool:
    return 300 <= status < 500 and status not in (408, 409, 425, 429)


def _retry_after(headers: Mapping[str, str]) -> float:
    """The header holds seconds or a date."""
    text = headers.get("retry-after", "")
    if date := email.utils.parsedate_tz(text):
        return max(0, email.utils.mktime_tz(date) - time.time())
    return float(text) if text.replace(".", "", 1).isdecimal() else 0


class Notices:
    """Logs a store's trouble, but not once for each of its requests."""

    def __init__(self) -> None:
        self._next = -math.inf

    def give(self, message: str) -> None:
        if (now := time.monotonic()) >= self._next:
            self._next = now + LOG_SECONDS
            log.warning("%s", message)


class Tries:
    """One request's failures. It is `patient` if its address and key are known to be right."""

    def __init__(self, url: str, patient: bool, notices: Notices) -> None:
        self._url, self._patient, self._notices = url, patient, notices
        self.count, self._start = 0, math.inf

    def pause_after(self, error: Exception) -> float:
        """Seconds to wait before the next try. Raises if none should follow.

        A client's error may quote a signed address, so only its text is passed on, less the
        secrets. Call this outside the `except` block, which would chain the two.
        """
        url, (status, headers) = self._url, reply_in(error)
        cause = urls.scrubbed(str(error) or "it stalled", url)
        if lasting := _lasting(error, status, cause, url):
            raise lasting
        self.count, self._start = self.count + 1, min(self._start, time.monotonic())
        asked, spent = _retry_after(headers), time.monotonic() - self._start
        self._patient |= bool(asked) or status == 429  # The server is there.
        limit = retry_seconds() if self._patient else min(retry_seconds(), FIRST_SECONDS)
        cause = cause if isinstance(error, HttpError) else f"{type(error).__name__}: {cause}"
        cause += f"; the server asks for a pause of {asked:.0f} s" if asked else ""
        if spent + asked >= limit or (self.count >= ATTEMPTS and not self._patient):
            advice = "Check the address and the connection."
            if self._patient:
                advice = "Resume once it is back, or raise TOWERFEED_RETRY_SECONDS."
            message = f"{url} could not be reached in {self.count} tries ({cause}). {advice}"
            raise OSError(errno.EIO, message)
        pause = min(FIRST_PAUSE * 2 ** min(self.count - 1, 30), LONGEST_PAUSE)
        pause = min(asked + pause * _jitter.uniform(0.5, 1), limit - spent)
        if isinstance(error, TimeoutError) or (self._patient and spent + pause >= QUIET_SECONDS):
            left = limit - spent
            self._notices.give(f"{url} is failing ({cause}). Trying for {left:.0f} s more.")
        return pause


def _lasting(error: Exception, status: int, cause: str, url: str) -> Exception | None:
    """Each store's client has errors of its own, so any error may pass but those known to last."""
    if isinstance(error, DataError):
        return error
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(errno.ENOENT, cause, url)
    refused = is_refusal(status) and not isinstance(error, TimeoutError)  # S3 gives 400 for one.
    if refused or isinstance(error, PermissionError) or "NoCredentials" in type(error).__name__:
        advice = "Check the key in storage_options or the environment, or the address's signature"
        return PermissionError(errno.EACCES, f"Access was refused ({cause}). {advice}", url)
    kind = next((kind for kind in _LASTING + _MISUSE if isinstance(error, kind)), None)
    return kind(f"{url} cannot be opened: {cause}") if kind else None
