"""A program written against release 4badb16 finds every name, and can make every call."""

import pytest

from tests import tensors  # noqa: F401 (fit imports Keras)
from tests.release import interface
from tests.release.files import recorded

NAMES = recorded("interface")
FLAGS, ATTRIBUTES = NAMES.pop("flags"), NAMES.pop("attributes")
# Left out, these still mean `images` and `labels` wherever a feed has those keys.
AUTOMATIC = {"towerfeed:Feed.keras": ("x", "y"), "towerfeed:fit": ("x", "y")}


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_has_only_grown(name):
    old, new = NAMES[name], interface.describe(name)
    assert set(old.get("bases", ())) <= set(new.get("bases", ()))
    if "parameters" in old:
        free = AUTOMATIC.get(name, ())
        assert not list(interface.breaks(old["parameters"], new["parameters"], free))


def test_flags_keep_their_types_and_defaults():
    found = interface.input_flags()
    assert {name: found.get(name) for name in FLAGS} == FLAGS


def test_objects_keep_their_attributes(tmp_path):
    found = interface.attributes(tmp_path)
    assert not [
        (kind, n) for kind, names in ATTRIBUTES.items() for n in names if n not in found[kind]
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
