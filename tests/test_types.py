"""What a user's type checker sees."""

import ast
import importlib
import inspect
import re
import textwrap

import towerfeed
from tests.support import ROOT, python


def public_objects():
    for module in (towerfeed, towerfeed.transforms, towerfeed.flags):
        yield from (getattr(module, name) for name in module.__all__)
    for name in ("mnist", "norb", "cifar10", "affnist"):
        yield importlib.import_module(f"towerfeed.datasets.{name}").open_split
    yield from (towerfeed.flags.program.run, towerfeed.flags.program.start_tensorflow)


def annotations(node, prefix=""):
    """(where, the annotation as it is written, or None) in a function, or a class's members."""
    if isinstance(node, ast.AnnAssign):
        yield prefix + node.target.id, node.annotation
    elif isinstance(node, ast.ClassDef):
        by_fields = "__init__" not in [getattr(member, "name", "") for member in node.body]
        for member in node.body:
            if by_fields or not isinstance(member, ast.AnnAssign):
                yield from annotations(member, f"{node.name}.")
    elif isinstance(node, ast.FunctionDef):
        yield prefix + node.name, node.returns
        for argument in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
            if argument.arg not in ("self", "cls"):
                yield f"{prefix}{node.name}({argument.arg})", argument.annotation


def vague(value):
    """Values by name may be Any, as the columns of a batch, a state's JSON and `**options` are."""
    for where, annotation in annotations(
        ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    ):
        text = re.sub(r"(dict|Mapping)\[str, Any\]", "", ast.unparse(annotation or ast.Name("Any")))
        private = re.search(r"[.(]_(?!_(init|iter|getitem|len)__)", where)
        if re.search(r"\bAny\b", text) and not private:
            yield where


def test_no_public_signature_says_any():
    values = list(public_objects())
    bases = {base for value in values if inspect.isclass(value) for base in value.__mro__}
    inherited = [base.__init__ for base in bases if inspect.isfunction(vars(base).get("__init__"))]
    written = [f for f in inherited if f.__code__.co_filename.startswith(str(ROOT))]
    assert len(values) > 60
    assert [where for value in values + written for where in vague(value)] == []


def test_the_walk_notices_any_and_a_missing_annotation():
    class Planted:
        field: "list[Any]"  # noqa: F821
        batch: "dict[str, Any]"  # noqa: F821

        def method(self, bare, named: int) -> int: ...

    assert list(vague(Planted)) == ["Planted.field", "Planted.method(bare)"]


def test_the_types_are_those_of_the_objects_and_import_no_framework():
    code = """
import sys, towerfeed
source: towerfeed.Source = towerfeed.from_arrays({"x": [1]})
print(isinstance(source, towerfeed.Source), isinstance(towerfeed.Recipe(), towerfeed.Step))
loader: towerfeed.Loader | None = None
print(*{"tensorflow", "keras", "torch", "jax"} & set(sys.modules))
print(isinstance(towerfeed.Feed(source, seed=1).torch(), towerfeed.Loader))
"""
    first, frameworks, last = python("-c", code)[0].splitlines()
    assert first == "True True" and not frameworks and last == "True"


PROGRAM = """
import numpy as np
import towerfeed
from towerfeed import transforms as T

class Own:
    schema = {"x": ((), "i8")}
    def __len__(self) -> int: return 1
    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]: return {"x": rows}

steps: list[towerfeed.Step] = [T.Resize(8), T.Normalize()]
source: towerfeed.Source = towerfeed.pack(towerfeed.concat([Own(), towerfeed.from_path("a")]), 8)
feed = towerfeed.Feed(source, recipe=steps, weights=[1.0])
loader: towerfeed.Loader = feed.torch("cuda")
towerfeed.pakc  # attr-defined
T.Resise  # attr-defined
feed.torch().state_dikt()  # attr-defined
towerfeed.from_images("a").shema  # attr-defined
towerfeed.Feed("a folder")  # arg-type
towerfeed.Feed(source, recipe=[len])  # list-item
"""


def test_mypy_passes_a_sound_program_and_finds_each_mistake(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    unread = "torch jax tensorflow keras pyarrow matplotlib scipy aiohttp PIL zarr".split()  # noqa: SIM905
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nignore_missing_imports = True\nfollow_imports = silent\n"
        f"[mypy-{'.*,'.join(unread)}.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    options = [f"--config-file={tmp_path}/mypy.ini", f"--cache-dir={tmp_path}/cache"]
    out = python("-m", "mypy", *options, tmp_path / "program.py", code=1)[0]
    found = re.findall(r":(\d+): error: .*\[([\w-]+)\]", out)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(n), line.split("# ")[1]) for n, line in lines if "# " in line], out
