"""A program written against a release finds every name, and can make every call."""

import pytest

from tests import tensors  # noqa: F401 (fit imports Keras)
from tests.release import interface
from tests.release.recordings import RELEASES, recorded

NAMES = {release: recorded(release, "interface") for release in RELEASES}
FLAGS = {release: names.pop("flags") for release, names in NAMES.items()}
ATTRIBUTES = {release: names.pop("attributes") for release, names in NAMES.items()}
# Left out, these still mean `images` and `labels` wherever a feed has those keys.
AUTOMATIC = {("4badb16", f"towerfeed:{name}"): ("x", "y") for name in ("Feed.keras", "fit")}


@pytest.mark.parametrize(("release", "name"), [(r, name) for r in RELEASES for name in NAMES[r]])
def test_a_public_name_has_only_grown(release, name):
    old, new = NAMES[release][name], interface.describe(name)
    assert set(old.get("bases", ())) <= set(new.get("bases", ()))
    if "parameters" in old:
        free = AUTOMATIC.get((release, name), ())
        assert not list(interface.breaks(old["parameters"], new["parameters"], free))


@pytest.mark.parametrize("release", RELEASES)
def test_flags_keep_their_types_and_defaults(release):
    found = interface.input_flags()
    assert {name: found.get(name) for name in FLAGS[release]} == FLAGS[release]


@pytest.mark.parametrize("release", RELEASES)
def test_objects_keep_their_attributes(release, tmp_path):
    found = interface.attributes(tmp_path)
    assert not [
        (kind, n)
        for kind, names in ATTRIBUTES[release].items()
        for n in names
        if n not in found[kind]
    ]


A, B = ["a", "POSITIONAL_OR_KEYWORD", "required"], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ([[*A[:2], "None"], B, ["c", "KEYWORD_ONLY", "0"]], []),
        ([A], ["b is gone"]),
        ([A, ["c", B[1], "0"], B], ["b has moved"]),
        ([A, ["b", "KEYWORD_ONLY", "1"]], ["b has become KEYWORD_ONLY"]),
        ([A, [*B[:2], "2"]], ["b defaults to 2, not 1"]),
        ([A, B, ["c", "KEYWORD_ONLY", "required"]], ["c is new and required"]),
    ],
)
def test_each_kind_of_break_is_noticed(new, expected):
    assert list(interface.breaks([A, B], new)) == expected
