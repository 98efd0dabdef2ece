"""A consumer that waits is told only of remedies that its feed can take."""

import numpy as np
import pytest

import towerfeed
from tests import builders
from towerfeed import transforms as T

WORDS = ("storage", "converting", "from_dataset", "cores", "recipe", "MapRows", "max_side")
WORDS += ("feed.map", "batch_size", "lanes", "cache")
IMAGES = np.random.default_rng(0).integers(0, 256, (8, 150, 150, 1), np.uint8)


def arrays(_=None):
    return towerfeed.from_arrays({"image": IMAGES})


def photos(folder):
    for row in range(8):
        builders.save(folder / f"a/{row}.png", builders.png(IMAGES[row].repeat(3, 2)))
    return towerfeed.from_images(folder)


def records(folder):
    towerfeed.write_records(photos(folder / "raw"), folder / "records")
    return towerfeed.subset(towerfeed.from_records(folder / "records"), [1, 2, 5])


def dataset(_):
    return towerfeed.from_dataset([{"x": row} for row in range(8)])


def mixture(folder):
    return towerfeed.mix([towerfeed.Part(records(folder / name)) for name in "ab"])


@pytest.mark.parametrize(
    ("source", "recipe", "cause", "words"),
    [
        (arrays, None, "reading", "cores"),
        (lambda _: arrays().map(dict), None, "reading", "cache"),
        (photos, None, "reading", "storage converting"),
        (records, None, "reading", "storage"),
        (mixture, None, "reading", "storage"),
        (dataset, None, "reading", "from_dataset converting"),
        (arrays, T.RandomResizedCrop(8), "transforming", "cores recipe"),
        (photos, T.Compose([T.RandomResizedCrop(8)]), "transforming", "cores recipe max_side"),
        (arrays, T.MapRows(lambda row, _: row), "transforming", "cores recipe MapRows"),
        (arrays, None, None, "batch_size"),
        (arrays, "map", None, "feed.map cores"),
    ],
)
def test_it_names_what_fits_and_nothing_else(tmp_path, caplog, source, recipe, cause, words):
    options = {"recipe": None if recipe == "map" else recipe, "shuffle_bytes": 2**20}
    feed = towerfeed.Feed(source(tmp_path), 2, seed=1, **options)
    feed = feed.map(lambda batch, _: batch) if recipe == "map" else feed
    meter = feed._resolve().new_meter()
    meter.busy.update({cause: 9} if cause else {})
    meter.count(), meter.count(waited=2)
    (message,) = caplog.messages
    assert {word for word in WORDS if word in message} == set(words.split())
