import numpy as np
import pytest

from tests.contract import joined_ranks, rows_of
from tests.inputs.transforms.pictures import feed_of, files
from towerfeed import Feed, from_arrays
from towerfeed import transforms as T

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 10, 12, 3), np.uint8)
SOURCE = from_arrays({"image": IMAGES, "label": np.arange(20)})
FLIP = T.RandomHorizontalFlip(1)


def mirrored(row, _):
    return row | {"image": row["image"][..., ::-1, :]}


def stream(recipe, source=SOURCE, **options):
    feed = Feed(source, 12, seed=2, recipe=recipe, **options)
    rows = rows_of(feed, 3)
    assert rows == joined_ranks(feed, 4, 3)
    assert rows_of(feed.restore(feed.state(1)), 2) == {n: v[12:] for n, v in rows.items()}
    return rows


@pytest.mark.parametrize("own", [T.MapRows(mirrored), T.MapBatch(mirrored)])
@pytest.mark.parametrize(
    "holder",
    [
        lambda step: T.RandomApply([T.ColorJitter(0.5), step], 0.4),
        lambda step: T.RandomChoice([T.RandomGrayscale(), step, [step, T.ColorJitter(1)]]),
        lambda step: [T.RandomApply(T.RandomChoice([step, []])), T.RandomApply(T.ColorJitter(1))],
        lambda step: [T.RandomApply([step, T.Resize((5, 7))]), T.Resize((6, 6))],
        lambda step: T.Views(a=[T.RandomCrop(8), step, T.Normalize()], b=T.RandomApply(step)),
    ],
)
def test_a_function_is_drawn_as_an_image_step_in_its_place_is(holder, own):
    rows = stream(holder(own))
    assert rows == stream(holder(FLIP)) != stream(holder(T.RandomHorizontalFlip(0)))


def test_explain_gives_the_draw_and_evaluation_skips_the_branch_but_counts_it():
    recipe = [
        T.RandomApply(T.MapRows(lambda row, _: row | {"label": -5})),
        T.MapRows(lambda row, rng: row | {"u": rng.random()}),
    ]
    feed = Feed(SOURCE, 20, seed=2, recipe=recipe)
    train, test = rows_of(feed, 1), rows_of(feed.for_evaluation(SOURCE))
    applied = [row["draws"]["apply"] for row in feed.explain(0)]
    assert applied == [label == -5 for label in train["label"]] and len(set(applied)) == 2
    plain = feed.for_evaluation(SOURCE, recipe=[T.MapRows(lambda row, _: row), recipe[1]])
    assert test["label"] == list(range(20)) and test == rows_of(plain)


def test_explain_names_a_views_draws_as_it_does_without_a_function():
    def draws(step):
        view = T.RandomApply([step, T.RandomHorizontalFlip()])
        return Feed(SOURCE, 8, seed=2, recipe=T.Views(a=view, b=view)).explain(0)

    assert draws(T.MapRows(mirrored)) == draws(T.Decode())


def test_a_branch_may_mask_rows_and_change_lengths():
    source = from_arrays({"ids": np.ones((20, 3), int), "text": ["a"] * 20})
    cut = T.MapRows(lambda row, _: row | {"ids": row["ids"][:1], "text": "long"})
    rows = stream(
        T.RandomChoice([cut, [], T.MapRows(lambda r, _: r if r["index"] < 9 else None)]), source
    )
    found = {
        (len(ids), *rest)
        for ids, *rest in zip(rows["ids"], rows["text"], rows["mask"], strict=True)
    }
    assert found == {(1, b"long", 1), (3, b"a", 1), (0, b"", 0)}


def test_branches_that_give_other_columns_are_refused_with_a_remedy():
    branch, crop = T.RandomApply([FLIP, T.MapRows(mirrored)]), T.CenterCrop(9)
    with pytest.raises(ValueError, match=r"same columns .* Decode, convert or add columns"):
        feed_of(files(), [branch, crop])
    assert rows_of(feed_of(files(), [T.Decode(), branch, crop]), 1) == rows_of(
        feed_of(files(), [T.Decode(), crop]), 1
    )


def test_a_view_has_its_own_image_masks_draws_and_new_columns():
    def shifted(row, rng):
        assert set(row) - {"a_by"} == {"image", "parts", "index"}
        if row["index"] == 9:
            return None
        by = rng.integers(12)
        return {name: np.roll(row[name], by, 1) for name in ("image", "parts")} | {"by": by}

    source = from_arrays({"image": IMAGES, "parts": IMAGES[..., 0]})
    views = T.Views(a=T.MapRows(shifted), b=T.MapRows(shifted))
    rows = stream(T.Compose(views, masks="parts"), source)
    assert rows["mask"] == [row != 9 for row in rows["index"]] and rows["a_by"] != rows["b_by"]
    for at in np.flatnonzero(rows["mask"]):
        for view in "ab":
            right = np.roll(IMAGES[rows["index"][at]], rows[f"{view}_by"][at], 1)
            assert rows[view][at] == right.tolist()
            assert rows[f"{view}_parts"][at] == right[..., 0].tolist()


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda row, _: row | {"label": row["label"] + 1}, "changes 'label'"),
        (lambda row, _: {"picture": row["image"]}, "must return 'image'"),
    ],
)
def test_a_view_changes_only_its_own_image(fn, words):
    with pytest.raises(ValueError, match=words):
        Feed(SOURCE, 4, seed=1, recipe=T.Views(a=T.MapRows(fn), b=[]))


def test_a_state_knows_the_branch():
    def feed(p):
        return Feed(SOURCE, 4, seed=1, recipe=T.Views(a=T.RandomApply(T.MapRows(mirrored), p)))

    with pytest.raises(ValueError, match="recipe"):
        feed(0.2).restore(feed(0.3).state(1))
