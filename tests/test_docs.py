"""The manual's links lead somewhere, and its index of the API is whole and true."""

import inspect
import re

import pytest

import towerfeed
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("benchmarks/**/*.md")]
CODE = [
    "towerfeed/*.py",
    "towerfeed/commands/*.py",
    "towerfeed/hf/*.py",
    "*.py",
    "setup.cfg",
    "Makefile",
] + [f"{folder}/**/*.py" for folder in ("inputs", "datasets", "flags", "examples", "benchmarks")]
API = re.findall(r"`([\w.]+)(\([^`]*\))?`", (ROOT / "docs/api.md").read_text())
PUBLIC = {
    f"{prefix}{name}": (owner, name)
    for prefix, owner, names in [
        ("", towerfeed, towerfeed.__all__),
        ("", towerfeed.transforms, towerfeed.transforms.__all__),
        ("feed.", towerfeed.Feed, vars(towerfeed.Feed)),
        ("source.", towerfeed.Source, ["select", "with_columns", "map", "filter", "cache"]),
        ("hf.", towerfeed.hf, ["causal_lm", "prepare"]),
    ]
    for name in names
    if not prefix or (name[0] != "_" and callable(getattr(owner, name)))
}
STORE = "storage_options=None, download_dir=None, download_limit=None"
PRIVATE_ARGUMENTS = {"Column": set(inspect.getfullargspec(towerfeed.Column).kwonlyargs)}


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def links(page):
    """The file and the anchor of each link that stays in the project."""
    for link, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield (page.parent / link).resolve() if link else page, anchor


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_example_exists(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), (target, anchor)
    for example in re.findall(r"examples/\w+\.py", page.read_text()):
        assert (ROOT / example).exists(), example


def test_every_page_that_the_code_names_exists():
    named = {
        found
        for pattern in CODE
        for file in ROOT.glob(pattern)
        for found in re.findall(r"((?:docs|benchmarks)/[\w/-]+\.md)#?([\w-]*)", file.read_text())
    }
    assert named
    for page, anchor in named:
        assert (ROOT / page).exists(), page
        assert not anchor or anchor in anchors(ROOT / page), (page, anchor)


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links(ROOT / "README.md")}
    assert not {page.resolve() for page in ROOT.glob("docs/**/*.md")} - listed


def test_the_index_has_every_public_name():
    assert not PUBLIC.keys() - {name for name, _ in API}


def test_the_index_gives_the_real_arguments():
    def arguments(function):
        return [
            (each.name, each.kind, {} if repr(each.default) == "<factory>" else each.default)
            for each in inspect.signature(function).parameters.values()
            if each.name != "self" and each.name[0] != "_"
        ]

    calls = [(name, printed) for name, printed in API if printed[1:-1] and name in PUBLIC]
    assert len(calls) > 60
    for name, printed in calls:
        real, private = getattr(*PUBLIC[name]), PRIVATE_ARGUMENTS.get(name, ())
        public = [each for each in arguments(real) if each[0] not in private]
        printed = printed[1:-1].replace("**store", STORE if "*, " in printed else f"*, {STORE}")
        assert arguments(eval(f"lambda {printed}: None")) == public, name
