"""The log, and warnings."""

import logging
import sys
import warnings

log = logging.getLogger("towerfeed")


def warn(message: str) -> None:
    """Warns at the caller's own line, however deep in towerfeed the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("towerfeed."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
