"""Which code is installed, and so known by its name and release, and which is the user's own."""

import contextlib
import functools
import glob
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import types
from typing import Any, NamedTuple

import xxhash

_SITE = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)")
_PROGRAMS = "__main__", "__mp_main__"  # Their globals hold their arguments, wherever they lie.
_PYTHON = "python"
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
TOWERFEED = "towerfeed"  # Its releases give the same results, so all of them count as one.
_IMMUTABLE = 0x100  # a flag of the classes that are written in C


class InstalledName(NamedTuple):
    """`release` stands for the package's code."""

    release: str
    module: str
    name: str


def installed_name(value: Any) -> InstalledName | None:
    """The name under which an installed package has this very function or class."""
    module = getattr(value, "__module__", None)
    if not isinstance(module, str):
        return None
    if isinstance(value, type) and value.__flags__ & _IMMUTABLE:
        # Its module may be a mere name, as that of Cython's functions is.
        has_file = getattr(sys.modules.get(module.partition(".")[0]), "__file__", None)
        release = release_of_import(module) if has_file else _PYTHON
        return InstalledName(release, module, value.__qualname__) if release else None
    for name in (str(getattr(value, each, "")) for each in ("__qualname__", "__name__")):
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is value or (inspect.ismethod(found) and found.__func__ is value):
            release = release_of_import(module)
            return InstalledName(release, module, name) if release else None
    return None


def release_of_function(fn: types.FunctionType) -> str | None:
    """By where its code lies, since a decorator may give it another's module and name."""
    top = str(fn.__globals__.get("__name__")).partition(".")[0]
    if top in _PROGRAMS:
        return None
    path = fn.__code__.co_filename
    if path == "<dynamic-code>":  # It came through cloudpickle.
        path = fn.__globals__.get("__file__") or ""
    return TOWERFEED if top == TOWERFEED else _release_of_file(path)


def release_of_module(module: types.ModuleType) -> str | None:
    if module.__name__ in sys.modules:
        return release_of_import(module.__name__)
    return _release_of_file(vars(module).get("__file__") or "")


def release_of_import(name: str) -> str | None:
    """None for the user's own modules, such as those of an editable install. It imports nothing."""
    top = name.partition(".")[0]
    if top == TOWERFEED:
        return TOWERFEED
    if top in _PROGRAMS:
        return None
    if top in sys.modules:
        known = getattr(sys.modules[top], "__dict__", {})
        places = [known["__file__"]] if known.get("__file__") else known.get("__path__")
    elif spec := importlib.util.find_spec(top):
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations
    else:
        return None
    if not places:
        return _PYTHON if top in sys.stdlib_module_names else None
    releases = list(map(_release_of_file, places))
    return None if None in releases else releases[0]


def _release_of_file(path: str) -> str | None:
    if found := _SITE.match(path):
        return _release(*found.groups())
    return _PYTHON if path.startswith((_STANDARD, "<frozen ")) else None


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
