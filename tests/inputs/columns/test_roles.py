"""A column's role and padding value: declared, or else those of its released name."""

import dataclasses
import json

import numpy as np
import pytest

import towerfeed
from towerfeed import Column, Feed
from towerfeed import transforms as T
from towerfeed.inputs.columns.roles import column_with, with_released_roles
from towerfeed.inputs.columns.schema import Role
from towerfeed.inputs.sources.source import Table

NUMBER = Column((), np.int32)


@pytest.mark.parametrize(
    ("names", "role", "expected"),
    [
        (["images", "image"], Role.IMAGE, "image"),
        (["x", "images"], Role.IMAGE, "images"),
        (["cls", "labels"], Role.LABEL, "labels"),
        (["x", "segmentation"], Role.MASK, "segmentation"),
        (["x", "spare_label"], Role.LABEL, None),
    ],
)
def test_a_role_goes_to_the_first_released_name(names, role, expected):
    assert column_with(dict.fromkeys(names, NUMBER), role) == expected


def test_a_declared_role_wins_over_a_name():
    schema = {"label": NUMBER, "kind": dataclasses.replace(NUMBER, role=Role.LABEL)}
    assert [c.role for c in with_released_roles(schema).values()] == [None, Role.LABEL]


def declared_source(**declared):
    columns = {
        "photo": np.arange(3 * 6 * 6, dtype=np.uint8).reshape(3, 6, 6, 1),
        "depth": np.ones((3, 5, 5), np.uint8),
        "kind": np.arange(3, dtype=np.int32),
    }
    schema = {n: Column(v.shape[1:], v.dtype, **declared.get(n, {})) for n, v in columns.items()}
    return Table(columns, schema, "photos")


def test_steps_and_padding_go_by_the_declaration():
    source = declared_source(photo={"role": Role.IMAGE}, kind={"padding": -7})
    batch = next(Feed(source, 4, evaluate=True, recipe=T.CenterCrop(2)).numpy())
    np.testing.assert_array_equal(batch["photo"][:3], source.read([0, 1, 2])["photo"][:, 2:4, 2:4])
    assert batch["kind"].tolist() == [0, 1, 2, -7]


def test_a_role_enters_no_equality_repr_or_fingerprint_and_only_format_3(tmp_path):
    plain, declared = declared_source(), declared_source(photo={"role": Role.IMAGE})
    assert (plain.schema, repr(plain.schema)) == (declared.schema, repr(declared.schema))
    assert plain.fingerprint == declared.fingerprint
    towerfeed.write_records(plain, tmp_path)
    manifest = json.loads((tmp_path / "towerfeed-manifest.json").read_text())
    [first, *_] = manifest["tables"]["data"]["schema"]
    assert list(first) == ["name", "shape", "dtype", "layout", "sparse"]


def test_a_label_that_a_step_makes_floats_is_padded_with_zero():
    source = towerfeed.from_arrays({"label": np.array([4, 5, 6]), "part": np.array([1, 1, 1])})
    recipe = T.MapRows(lambda row, _: row | {"label": row["label"] / 2})
    batch = next(Feed(source, 4, evaluate=True, recipe=recipe).numpy())
    assert (batch["label"].tolist(), batch["part"].tolist()) == ([2, 2.5, 3, 0], [1, 1, 1, -1])
