"""Small programs that define `fn`. Each «old¦new» is an edit that changes what `fn(3)` gives."""

import re
import textwrap

_EDIT = re.compile("«(.*?)¦(.*?)»", re.DOTALL)

PROGRAMS = {
    "operators": "fn = lambda x: (x «+¦-» «1¦1.0», x «<¦<=» 3, «0.0¦-0.0», «1¦True», «'a'¦b'a'»)",
    "keywords": "fn = lambda x: dict(«a¦b»=x, c=«min¦max»(x, 1), d='aB'.«upper¦lower»())",
    "arguments": """
        def minus(«a, b¦b, a»):
            return a - b
        fn = lambda x: minus(x, 1)
    """,
    "branches": """
        def fn(x):
            y = 0
            if x > 5:
                y += 1
            «    y += 2¦y += 2»
            for n in range(3):
                if n == 1:
                    «break¦continue»
                y += 4
            return y
    """,
    "handlers": """
        def fn(x):
            try:
                return 1 // (x - 3)
            except «ZeroDivisionError¦KeyError»:
                return «0¦1»
    """,
    "nested": """
        K = «2¦3»
        def fn(x):
            class Local:
                size = «1¦2»
            def inner():
                return [(lambda: n * K + «1¦2»)() for n in range(x)]
            return inner(), Local.size
    """,
    "closure": """
        def make(limit):
            def fn(x):
                return [x > limit for _ in "a"]
            return fn
        fn = make(«2¦4»)
    """,
    "defaults": "def fn(x, a=«1¦2», *, b=[«1¦2»]): return a, b",
    "recursion": """
        def even(n): return «True¦None» if n == 1 else odd(n - 1)
        def odd(n): return False if n == 1 else even(n - «1¦2» + 0)
        def fn(x): return even(x)
    """,
    "sets": """
        STOP = {"a", "the", «"of"¦"on"», "and", "to"}
        MIXED = frozenset({("a", 1), ("b", 2), None, «"c"¦"d"», frozenset("xyz")})
        def fn(x):
            return "of" in STOP, "c" in MIXED, "b" in {"a", «"b"¦"e"», "c", "d"}
    """,
    "set of functions": """
        def make(n): return lambda x: x * n + len(STEPS)
        STEPS = {make(1), make(«2¦5»), make(3), abs}
        def fn(x): return sorted(step(x) for step in STEPS)
    """,
    "order of a dict": """
        SWAPS = «{"a": "b", "b": "c"}¦{"b": "c", "a": "b"}»
        def fn(x):
            text = SWAPS["a"] + "a"
            for old, new in SWAPS.items():
                text = text.replace(old, new)
            return text
    """,
    "dicts made from sets": """
        import functools
        SIZES = {word: len(word) + «0¦1» for word in {"a", "bb", "ccc", "dddd", "e"}}
        WORDS = {word: int(word) + «0¦1» for word in set(map(str, range(200)))}
        def size(x, words, default=SIZES):
            key = "c" * x
            found = SIZES[str(key).lower()], SIZES.get(key), key in SIZES, default[key]
            return found, words["7"]
        fn = functools.partial(size, words=WORDS)
    """,
    "cycle": """
        RING = [«1¦2»]
        RING.append({"ring": RING})
        fn = lambda x: RING[1]["ring"][0]
    """,
    "decorators": """
        import contextlib, functools
        def scaled(factor):
            def decorate(inner):
                @functools.wraps(inner)
                def wrapper(x):
                    return inner(x) * factor + «0¦1»
                return wrapper
            return decorate
        @contextlib.contextmanager
        def held():
            yield «1¦2»
        @scaled(«2¦3»)
        def fn(x):
            with held() as n:
                return x + n + «0¦1»
    """,
    "lru_cache": """
        import functools
        @functools.lru_cache
        def square(x): return x ** «2¦3»
        fn = lambda x: square(x)
    """,
    "singledispatch": """
        import functools
        @functools.singledispatch
        def fn(x): return 0
        fn.register(int, lambda x: «1¦2»)
    """,
    "partial": """
        import functools, operator
        def apply(a, x, step): return step(a) + x
        fn = functools.partial(apply, [1, «2¦3», 7], step=operator.itemgetter(«1¦2»))
    """,
    "names that are read": """
        def «double¦twice»(x): return 2 * x
        STEPS = [v for k, v in sorted(globals().items()) if k in ("double", "twice")]
        fn = lambda x: {step.__name__: step(x) for step in STEPS}
    """,
    "docstring that is read": """
        def prompt(): "Say «yes¦no»."
        fn = lambda x: prompt.__doc__
    """,
    "attribute of a function": """
        def fn(x): return fn.limit
        fn.limit = «1¦2»
    """,
    "callable": """
        import abc
        class Base(abc.ABC):
            offset = «1¦2»
            def shift(self, x): return x + self.offset + «0¦1»
            @staticmethod
            def one(): return «1¦2»
            @classmethod
            def two(cls): return «2¦3»
        class Scale(Base):
            def __init__(self, by): self.by, self.again = by, self.shift
            @property
            def factor(self): return self.by * «1¦2»
            def __call__(self, x): return super().shift(x) * self.factor + self.one() + self.two()
        fn = Scale(«2¦3»)
    """,
    "method": """
        class Cutter:
            __slots__ = ("size",)
            def cut(self, x): return "abcdef"[: self.size + «0¦1»]
        cutter = Cutter()
        cutter.size = «2¦3»
        fn = cutter.cut
    """,
    "records": """
        import argparse, collections, dataclasses, types, typing
        @dataclasses.dataclass(frozen=True)
        class Options:
            size: int = «1¦2»
            tags: list[str] | None = dataclasses.field(default_factory=lambda: [«"a"¦"b"»])
        class Point(typing.NamedTuple):
            x: int
            y: int = «0¦1»
        Pair = collections.namedtuple("Pair", «"a b"¦"b a"»)
        ALL = [Options(«5¦6»), Pair(1, 2), types.SimpleNamespace(a=«1¦2»)]
        args = argparse.Namespace(size=«1¦2»)
        fn = lambda x: (ALL, Options(), Point(x), args.size)
    """,
    "enums": """
        import enum
        class Mode(enum.Flag):
            A = 1
            B = «2¦4»
            @property
            def twice(self): return self.value * «2¦3»
        CHOSEN = {Mode.«A¦B»}
        fn = lambda x: ([m.name for m in CHOSEN], (Mode.A | Mode.B).twice)
    """,
    "library values": """
        import collections, datetime, decimal, fractions, logging, pathlib, re
        from os import environ
        log = logging.getLogger(__name__)
        VALUES = [
            pathlib.Path(«"a"¦"b"»), datetime.date(2020, 1, «1¦2»), decimal.Decimal(«"1"¦"1.0"»),
            fractions.Fraction(1, «2¦3»), range(«2¦3»), slice(«1¦2»), bytearray(«1¦2»), «1j¦2j»,
            collections.Counter(«"aab"¦"abb"»), collections.defaultdict(«int¦list»),
            collections.deque([1], «2¦3»), collections.OrderedDict(a=«1¦2»), «[1]¦(1,)», 2**«70¦71»,
        ]
        WORD, join = re.compile(«"a+"¦"b+"», «0¦re.I»), «","¦";"».join
        find = re.compile(«"a"¦"b"»).findall
        def fn(x):
            log.debug(environ.get("HOME"))
            return VALUES, WORD.findall("aAb"), join("ab"), find("ab")
    """,
    "arrays": """
        import numpy as np
        from numpy import «sin¦cos» as wave, «mean¦sum» as reduce
        BIG = np.zeros(10**6)
        BIG[765_432] = «0¦1»
        VALUES = [
            np.zeros(«(2, 3)¦(3, 2)»), np.zeros(2, «"i4"¦"f4"»), np.arange(4).reshape(2, 2)«¦.T»,
            np.float32(«1¦2»), np.array([«b"a"¦b"b"», None]), np.dtype(«"u1"¦"i1"»),
            np.ma.array([1, 2], mask=[«0¦1», 0]), np.array([«"ab"¦"ac"»], "T"), np.«int8¦int16»,
            np.array([(1, «2¦3»)], np.dtype("u1,i8", align=True)), np.datetime64(«1¦2», "D"),
        ]
        each = np.vectorize(lambda v: v + «1¦2»)
        fn = lambda x: (BIG.sum(), VALUES, wave(x), reduce([1, x]), each([x]), np.«abs¦sign»(x))
    """,
    "source": """
        import towerfeed
        table = towerfeed.from_arrays({"x": [1, «2¦3»]})
        fn = lambda x: table.read([1])
    """,
}


def original(name):
    return _EDIT.sub(r"\1", textwrap.dedent(PROGRAMS[name]))


def edits(name):
    """The program with each of its edits alone, and that edit."""
    text = textwrap.dedent(PROGRAMS[name])
    for found in _EDIT.finditer(text):
        yield _EDIT.sub(r"\1", text[: found.start()] + found[2] + text[found.end() :]), found[0]


def load(text, module="notebook", file="<cell>"):
    scope = {"__name__": module} if module else {}
    exec(compile(text, file, "exec"), scope)
    return scope["fn"]
