"""Ranges of remote files, kept in `download_dir`."""

from collections.abc import Sequence

from towerfeed.inputs.files.stores import Range, Remote


def read(store: Remote, ranges: Sequence[Range]) -> list[bytes]:
    """What `store.read` gives. Every remote read comes through here."""
    return store.read(ranges)
