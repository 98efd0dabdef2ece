"""Packages that only some calls need, and how to install them."""

import contextlib
import re
import shlex
from collections.abc import Iterator


class MissingExtraError(ImportError):
    """A package of an extra cannot be imported."""


def install_command(extra: str) -> str:
    """It names the extra's own packages, so it suits a full or light install from any origin."""
    import importlib.metadata

    for distribution in ("towerfeed-lite", "towerfeed"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            listed = "\n".join(importlib.metadata.requires(distribution) or ())
            if packages := re.findall(rf'(?m)^(\S+?) ?; extra == "{extra}"$', listed):
                return shlex.join(["pip", "install", *packages])
    return f"pip install '.[{extra}]', in towerfeed's folder"  # It runs from a checkout.


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Around imports of an extra's packages: if one fails, says what to install."""
    try:
        yield
    except MissingExtraError:
        raise
    except ImportError as error:
        raise MissingExtraError(
            f"This needs towerfeed's `{extra}` extra ({error}). Run: {install_command(extra)}"
        ) from error
