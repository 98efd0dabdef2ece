"""The public names, with their parameters, and what counts as compatible growth."""

import dataclasses
import enum
import importlib
import inspect

from absl import flags

import towerfeed

_DATA_SETS = ("mnist", "norb", "cifar10", "affnist")
_OF_MODULES = {
    "towerfeed.flags": ["define_input_flags", "feed_from_flags", "options_from_flags"],
    "towerfeed.flags.program": ["run", "start_tensorflow"],
    "towerfeed.datasets.formats.idx": ["encode", "read_header"],
    **{
        f"towerfeed.datasets.{name}": ["open_split", "DATASET", "DOWNLOADS", "MIRRORS"]
        for name in _DATA_SETS
    },
}
# The engine's own members of public classes, which no doc or example names.
_INTERNAL = {"Recipe.bind", "Column.padding", "Column.even", "Column.is_text", "Column.ragged"}
_REQUIRED = "required"
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def public_names():
    """Each as "module:attribute". Only the recorder asks; tests go by the recording."""
    names = [f"{module}:{name}" for module, own in _OF_MODULES.items() for name in own]
    for name in towerfeed.__all__:
        names.append(f"towerfeed:{name}")
        if inspect.isclass(value := getattr(towerfeed, name)):
            members = [f"{name}.{member}" for member in vars(value) if member[0] != "_"]
            names += [f"towerfeed:{member}" for member in members if member not in _INTERNAL]
    steps = getattr(towerfeed, "transforms", None)
    for name in steps.__all__ if steps else ():
        value = getattr(steps, name)
        members = [f".{member.name}" for member in value] if issubclass(value, enum.Enum) else [""]
        names += [f"towerfeed.transforms:{name}{member}" for member in members]
    return names


def everything(folder):
    names = {name: describe(name) for name in public_names()}
    return names | {"flags": input_flags(), "attributes": attributes(folder)}


def describe(name):
    """{"parameters": [[name, kind, default]]} of what can be called, and an error's bases."""
    module, path = name.split(":")
    value = importlib.import_module(module)
    for part in path.split("."):
        value = getattr(value, part)
    if inspect.isclass(value) and issubclass(value, Exception):
        return {"bases": [base.__name__ for base in value.__mro__]}
    if not callable(value):
        return {}
    parameters = inspect.signature(value).parameters.values()
    return {
        "parameters": [[p.name, p.kind.name, _default(p)] for p in parameters if p.name[0] != "_"]
    }


def _default(parameter):
    if parameter.default is parameter.empty:
        return _REQUIRED
    return "FLAGS" if parameter.default is flags.FLAGS else repr(parameter.default)


def breaks(old, new, free_defaults=()):
    """How a call that suits the parameters `old` could fail, or change, with `new`."""
    found = {name: (at, kind, default) for at, (name, kind, default) in enumerate(new)}
    for at, (name, kind, default) in enumerate(old):
        if name not in found:
            yield f"{name} is gone"
            continue
        new_at, new_kind, new_default = found.pop(name)
        if new_kind != kind and (kind.startswith("VAR") or new_kind != "POSITIONAL_OR_KEYWORD"):
            yield f"{name} has become {new_kind}"
        if kind in _POSITIONAL and new_at != at:
            yield f"{name} has moved"
        free = name in free_defaults and new_default != _REQUIRED
        if default not in (_REQUIRED, new_default) and not free:
            yield f"{name} defaults to {new_default}, not {default}"
    for name, (_, kind, default) in found.items():
        if default == _REQUIRED and not kind.startswith("VAR"):
            yield f"{name} is new and required"


def input_flags():
    values = flags.FlagValues()
    towerfeed.flags.define_input_flags(values)
    return {name: [values[name].flag_type(), values[name].default] for name in values}


def attributes(folder):
    """The public attributes that instances have, and their classes do not."""
    source = towerfeed.from_arrays({"x": [1]})
    feed = towerfeed.Feed(source, seed=1)
    instances = [feed, towerfeed.Checkpoint(folder, feed, []), towerfeed.Part(source)]
    found = {type(one).__name__: [n for n in dir(one) if n[0] != "_"] for one in instances}
    for kind in (towerfeed.Column, towerfeed.Recipe, towerfeed.SparseRows):
        found[kind.__name__] = [field.name for field in dataclasses.fields(kind)]
    return found | {
        "source": [name for name in ("name", "read", "schema") if hasattr(source, name)]
    }
