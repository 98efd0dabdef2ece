"""A key changes with whatever can change a function's results, and with nothing else."""

import ast
import importlib
import logging
import os
import pickle
import re
import struct
import sys
import textwrap

import cloudpickle
import numpy as np
import pytest

import towerfeed
from tests.builders import save
from tests.inputs.rows.edited_programs import PROGRAMS, edits, load, original
from tests.support import ENVIRONMENT, finish, start
from towerfeed.inputs.base.errors import UnknownContent
from towerfeed.inputs.rows import packages
from towerfeed.inputs.rows.identity import function_key, value_key


def key(text, version=None, **where):
    return function_key(load(textwrap.dedent(text), **where), version)


def result(text):
    try:
        return repr(load(text)(3))
    except (ZeroDivisionError, RecursionError) as error:
        return type(error)


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_edit_that_changes_the_result_changes_the_key(name):
    text = original(name)
    keys = {version: {key(text, version)} for version in (None, 1)}
    for edited, edit in edits(name):
        assert result(edited) != result(text), edit
        for version, seen in keys.items():
            found = key(edited, version)
            assert found not in seen, edit
            seen.add(found)
    assert len(keys[None]) > 1


def with_docstrings(text):
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and not ast.get_docstring(node):
            node.body.insert(0, ast.Expr(ast.Constant(f"About line {node.lineno}.")))
    return ast.unparse(tree)


@pytest.mark.parametrize("name", PROGRAMS)
def test_comments_docstrings_lines_files_and_module_names_change_nothing(name):
    text = original(name)
    keys = {
        key(text),
        key("# a comment\n\n" + text.replace("\n", "  # more\n\n") + "\nUNUSED = object()"),
        key(text if "__doc__" in text else with_docstrings(text)),
        key(text, module="__main__", file="/elsewhere/train.py"),
        key(text, module=None),
    }
    assert len(keys) == 1


@pytest.mark.parametrize("name", PROGRAMS)
def test_running_and_pickling_change_nothing(name):
    fn = load(original(name))
    before = function_key(fn)
    for _ in range(70):  # Python then specialises its bytecode.
        fn(3)
    assert function_key(fn) == before
    if name not in ("singledispatch", "lru_cache"):  # These do not pickle by value.
        assert function_key(pickle.loads(cloudpickle.dumps(fn))) == before


def test_every_process_gets_the_same_keys(tmp_path):
    sent = {name: original(name) for name in ("records", "enums", "callable", "sets", "decorators")}
    save(tmp_path / "sent", cloudpickle.dumps([load(text) for text in sent.values()]))
    script = f"""
import pickle
from tests.inputs.rows.edited_programs import PROGRAMS, load, original
from towerfeed.inputs.rows.identity import function_key
functions = [load(original(name), "__main__") for name in PROGRAMS]
print(*map(function_key, functions + pickle.load(open({str(tmp_path / "sent")!r}, "rb"))))
"""
    expected = [key(original(name)) for name in [*PROGRAMS, *sent]]
    for seed in "123":
        process = start("-c", script, env=ENVIRONMENT | {"PYTHONHASHSEED": seed})
        assert finish(process)[0].split() == expected


@pytest.mark.parametrize(
    "program",
    [
        "def «f¦g»(x): return x\nfn = [*globals().values()][-1]",
        "def fn(x):\n «¦pass\n »return min(x,«¦\n» 1)",
        "import argparse\nargs = argparse.Namespace(size=1, rank=«0¦1»)\nfn = lambda x: args.size",
        "CONFIG = {'data': {'size': 1, 'rank': «0¦1»}}\nfn = lambda x: CONFIG['data']['size']",
        "A = «{1: 2, 'a': 4}¦{'a': 4, 1: 2}»\nfn = lambda x: A[x]",
        "A = [1]\nB = «A¦[1]»\nfn = lambda x: A + B",
        "import numpy as np\nA = np.ones((2, 3), order=«'C'¦'F'»)\nfn = lambda x: A",
        "«import math¦math = __import__('math')»\nfn = lambda x: math.sqrt(x)",
    ],
)
def test_what_cannot_change_the_result_changes_nothing(program, monkeypatch):
    monkeypatch.setitem(PROGRAMS, "this", program)
    assert {key(text) for text, _ in edits("this")} == {key(original("this"))}


def test_a_version_counts():
    fn = load(original("closure"))
    assert len({function_key(fn, version) for version in (None, 0, 1, "1", 2)}) == 5
    with pytest.raises(ValueError, match="version must be"):
        function_key(fn, object())


MODEL = """
    import threading, numpy as np
    class Model:
        def __init__(self, *given): self.size, self.rank = given
        def run(self, x): return x + {step}
    class Guarded:
        def __init__(self): self.lock = threading.Lock()
        def __call__(self, x): return x
    model, rng, LIMIT = Model({size}, {rank}), np.random.default_rng(), {limit}
"""


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("def fn(x): return model.run(x)", "`model` in fn holds an object of type Model"),
        ("def fn(x): return model.size", "`model` in fn holds an object of type Model"),
        ("def fn(x, a=[rng]): return a", "default of `a` in fn holds an object of type Generator"),
        ("def inner(): return rng\n    fn = lambda x: inner()", "`rng` in inner .* Generator"),
        ("fn = Guarded()", "`Guarded.lock` holds an object of type lock"),
        ("Guarded.__reduce__ = lambda _: 'fn'\n    fn = Guarded()", "type Guarded"),
        ("fn = rng.normal", "the function holds an object of type Generator"),
        ("def fn(x): return globals()[x]", "`globals` in fn"),
        ("f = np.frompyfunc(abs, 1, 1)\n    def fn(x): return f(x)", "`f` in fn .* ufunc"),
    ],
)
def test_any_other_object_asks_for_a_version(line, named):
    text = MODEL.format(size=1, rank=0, step=1, limit=1) + "    " + line
    with pytest.raises(UnknownContent, match=f"{named}.*version="):
        key(text)
    assert key(text, 1) == key(text, 1) != key(text, 2)


def test_with_a_version_all_that_can_be_known_still_counts():
    def of(**changes):
        values = {"size": 1, "rank": 0, "step": 1, "limit": 1} | changes
        return key(MODEL.format(**values) + "    fn = lambda x: model.run(model.size) > LIMIT", 1)

    assert len({of(), of(size=2), of(step=2), of(limit=2)}) == 4
    assert of(rank=1) == of()


def test_deep_values_are_refused_and_long_chains_of_functions_are_not():
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(UnknownContent, match="nested too deeply"):
        value_key(deep)
    calls = "".join(f"def f{n}(): return f{n + 1}(), f{n // 2}()\n" for n in range(1500))
    assert key(f"{calls}def f1500(): return 1\nfn = f0") != key(f"{calls}f1500 = 2\nfn = f0")


def test_a_function_may_capture_the_source_that_it_is_part_of():
    source = towerfeed.from_arrays({"x": [1, 2]})
    source = source.map(lambda row: {"x": row["x"] + len(source)})
    assert source.content_key() == source.content_key()


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Writes modules to a new folder, as a new process would find them."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("keyed")]:
            del sys.modules[name]
        importlib.invalidate_caches()
        packages._release.cache_clear()

    def write(files, folder="code"):
        root = tmp_path / str(len(os.listdir(tmp_path))) / folder
        for name, text in files.items():
            save(root / name, text.encode())
        monkeypatch.setattr(sys, "path", [str(root), *path])
        forget()

    path = sys.path[:]
    yield write
    forget()


def package(used=1, unused=1, deep=1):
    text = f"SIZE = {used}\ndef clean(x):\n from .deep import K\n return SIZE + K\n"
    text += f"def other(): return {unused}"
    return {"keyed/__init__.py": "", "keyed/text.py": text, "keyed/deep.py": f"K = {deep}"}


IMPORTS = [
    "import keyed.text\nfn = lambda x: keyed.text.clean(x)",
    "from keyed.text import clean\nfn = lambda x: clean(x)",
    "def fn(x):\n import keyed.text\n return keyed.text.clean(x)",
    "def fn(x):\n import keyed.text as t\n return [t.clean(x) for _ in 'a']",
    "def fn(x):\n from keyed import text\n return text.clean(x)",
    "def fn(x):\n from keyed.text import SIZE, clean as c\n return c(x)",
    "def fn(x):\n try: import keyed_fast as t\n except ImportError: from keyed import text as t\n"
    " return t.clean(x)",
    "def make():\n from keyed import text\n return lambda x: text.clean(x)\nfn = make()",
]


@pytest.mark.parametrize("program", IMPORTS)
def test_ones_own_modules_count_as_far_as_they_are_reached(program, modules):
    def of(**changes):
        modules(package(**changes))
        before = function_key(fn := load(program))
        assert fn(0)
        assert function_key(fn) == before
        return before

    assert len({of(), of(used=2), of(deep=2)}) == 3
    assert of(unused=2) == of()


def test_a_module_that_is_passed_around_counts_whole(modules):
    def of(**changes):
        modules(package(**changes))
        return key("from keyed import text\nfn = lambda x: getattr(text, x)()")

    assert of() == of() != of(unused=2)


@pytest.mark.parametrize("program", IMPORTS[:3])
def test_an_installed_package_counts_by_its_release(program, modules):
    def of(release="1.0", recorded="abc", other="1.0", **changes):
        files = {
            f"my_tools-{release}.dist-info/RECORD": f"keyed/text.py,sha256={recorded},9\n",
            f"unrelated-{other}.dist-info/RECORD": "unrelated.py,sha256=abc,9\n",
        }
        modules(package(**changes) | files, "site-packages")
        before = function_key(fn := load(program))
        assert ("keyed" in sys.modules) == (not program.startswith("def"))
        fn(0)
        assert function_key(fn) == before
        return before

    assert len({of(), of(release="1.1"), of(recorded="abd")}) == 3
    assert of() == of(other="2.0") == of(used=2)


def test_compiled_functions_and_patterns_of_packages_are_known():
    regex = pytest.importorskip("regex")
    different = [np.random.default_rng, np.random.SeedSequence, regex.compile("a")]
    different += [regex.compile("b"), struct.Struct("<i"), struct.Struct(">i").unpack]
    assert len(set(map(value_key, different))) == len(different)


def test_tensors_count_by_content():
    torch = pytest.importorskip("torch")
    ones = torch.ones(2, 3)
    different = [ones, ones.T, ones * 2, ones.bfloat16(), ones.numpy(), ones[0, 0], ones[:0]]
    assert len(set(map(value_key, different))) == len(different)
    assert value_key(ones) == value_key(torch.ones(1).expand(2, 3))
    assert value_key(ones[:1, 0]) == value_key(torch.ones(1))
    assert value_key(torch.device("cuda:0")) == value_key(torch.device("cuda:1"))
    assert value_key(torch.int8) != value_key(torch.uint8)
    assert value_key(torch.stack) != value_key(torch.cat)
    with pytest.raises(UnknownContent, match="Linear"):
        value_key(torch.nn.Linear(1, 1))


def tokenizer(words="a b c", lower=False):
    tokenizers = pytest.importorskip("tokenizers")
    scores = [(word, -1 / (n + 3)) for n, word in enumerate(["?", "_", *words.split()])]
    made = tokenizers.Tokenizer(tokenizers.models.Unigram(scores, 0))
    if lower:
        made.normalizer = tokenizers.normalizers.Lowercase()
    return made


def test_a_tokenizer_counts_by_content():
    used, cut, added = tokenizer(), tokenizer(), tokenizer()
    used.encode_batch(["abc", "cab"])
    cut.enable_truncation(2)
    added.add_tokens(["ab"])
    assert value_key(used) == value_key(tokenizer()) == value_key(pickle.loads(pickle.dumps(used)))
    different = [used, cut, added, tokenizer("a c b"), tokenizer(lower=True)]
    assert len(set(map(value_key, different))) == len(different)
    assert value_key(used.encode) != value_key(cut.encode)


def test_a_transformers_tokenizer_counts_by_content_however_it_was_used(tmp_path):
    transformers = pytest.importorskip("transformers")

    def wrapped(*words, **options):
        backend = tokenizer(*words)
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, **{"pad_token": "_"} | options
        )

    used, slow = wrapped(), transformers.ByT5Tokenizer()
    before = value_key([used, slow])
    for each in (used, slow):
        each(["abc", "c"], padding=True, truncation=True, max_length=2)
    assert value_key([used, slow]) == before == value_key(pickle.loads(pickle.dumps([used, slow])))
    for place in "ab":
        used.save_pretrained(tmp_path / place)
    one, two = (type(used).from_pretrained(tmp_path / place) for place in "ab")
    assert value_key(one) == value_key(two)
    changes = [{"pad_token": "?"}, {"chat_template": "x"}, {"padding_side": "left"}]
    different = [used, wrapped("a c b"), *(wrapped(**change) for change in changes)]
    different += [slow, transformers.ByT5Tokenizer(extra_ids=3)]
    assert len(set(map(value_key, different))) == len(different)


def test_a_patterns_method_is_known_by_its_pattern():
    def key(pattern):
        replace, log = re.compile(pattern).sub, logging.LoggerAdapter(logging.getLogger(), {})
        return function_key(lambda text: log.info(text) or replace("", text))

    assert key("a") == key("a") != key("b")
