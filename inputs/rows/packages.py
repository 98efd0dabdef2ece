"""Which code is installed, and so known by its name and release, and which is the user's own."""

import contextlib
import functools
import glob
import importlib.util
import os
import re
import sys
import sysconfig

import xxhash

_SITE = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)")
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_OWN = "towerfeed"


def release_of_file(path: str) -> str | None:
    """What stands for the code of the installed package that holds a file; else None."""
    if found := _SITE.match(path):
        return _release(*found.groups())
    return "python" if path.startswith((_STANDARD, "<frozen ")) else None


def release_of_module(name: str) -> str | None:
    """As `release_of_file`, and imports nothing. An editable install lies outside, so has none."""
    top = name.partition(".")[0]
    if top == _OWN:
        return _OWN
    if top in sys.builtin_module_names:
        return "python"
    if top == "__main__":
        return None
    if top in sys.modules:
        known = getattr(sys.modules[top], "__dict__", {})
        places = [known["__file__"]] if known.get("__file__") else known.get("__path__", ())
    elif top and (spec := importlib.util.find_spec(top)):
        if spec.origin == "frozen":
            return "python"
        places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
    else:
        return None
    releases = [release_of_file(place) for place in places]
    return None if None in releases or not releases else releases[0]


@functools.cache
def _release(site: str, top: str) -> str:
    """The versions of what installed `top`, and the hashes that they record of its Python files.

    The hashes tell two builds of one version apart, as after `pip install .` of changed code.
    """
    digest, site = xxhash.xxh3_128(), glob.escape(site)
    own = re.compile(rf"^{re.escape(top)}(?:/.*)?\.py,[^,]*", re.MULTILINE)
    for folder in sorted(glob.glob(f"{site}/*.dist-info")):
        with contextlib.suppress(OSError), open(f"{folder}/RECORD", errors="replace") as file:
            record = "\n" + file.read()
            if f"\n{top}/" in record or f"\n{top}." in record:
                digest.update(
                    ascii([os.path.basename(folder), sorted(own.findall(record))]).encode()
                )
    for folder in sorted(glob.glob(f"{site}/{glob.escape(top)}-*-info")):  # Debian keeps no RECORD.
        digest.update(os.fsencode(os.path.basename(folder)))
    return digest.hexdigest()
