import numpy as np
import pytest

import towerfeed
from towerfeed import Feed, Recipe

IMAGES = np.random.default_rng(0).integers(1, 256, (7, 9, 8, 3), np.uint8)


@pytest.mark.parametrize("lanes", [None, 2])
def test_a_far_steps_draws_rebuild_its_images(lanes):
    recipe = Recipe(shift=1, crop=5, flip=True, brightness=9, normalize=None)
    feed = Feed(towerfeed.from_arrays({"image": IMAGES}), 6, seed=1, recipe=recipe, lanes=lanes)
    for row, image in zip(feed.explain(81_234), next(feed.numpy(81_234))["image"], strict=True):
        draws, framed = row["draws"], np.pad(IMAGES[row["index"]], ((1, 1), (1, 1), (0, 0)))
        top, left = np.array(draws["crop"]) + 1 - draws["shift"]
        crop = framed[top : top + 5, left : left + 5][:, :: -1 if draws["flip"] else 1]
        np.testing.assert_allclose(image, crop + draws["brightness"], atol=1e-4)
        assert row["origin"] is None and len(draws) == 4


def test_padding_has_no_draws_and_a_step_past_the_end_is_named():
    source = towerfeed.from_arrays({"image": IMAGES})
    feed = Feed(source, 4, evaluate=True, recipe=Recipe(crop=5, flip=True))
    assert feed.explain(1)[2:] == [
        {"index": 6, "origin": None, "draws": {"crop": [2, 1]}},
        {"index": -1, "origin": None, "draws": {}},
    ]
    with pytest.raises(ValueError, match="past this evaluation's 2 steps"):
        feed.explain(2)


@pytest.mark.parametrize(
    "options", [{}, {"lanes": 2, "repeats": 2, "group_by": "x"}, {"evaluate": True}]
)
def test_a_mixtures_rows_name_their_parts(options):
    parts = {"web": np.arange(5), "code": np.arange(100, 102)}
    sources = {name: towerfeed.from_arrays({"x": values}) for name, values in parts.items()}
    feed = Feed(towerfeed.mix(sources, {"web": 1, "code": 1}), 8, seed=1, **options)
    batch, rows = next(iter(feed)), feed.explain(0)
    assert [row["part"] is not None for row in rows] == batch["mask"].tolist()
    named = [parts[row["part"]][row["index"]] for row in rows if row["part"]]
    assert named == batch["x"][batch["mask"] == 1].tolist()
