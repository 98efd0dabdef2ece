import json
from pathlib import Path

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


def words(name, file, row):
    return [1000 * (name == "code") + 100 * file + 10 * row + at for at in range((row * 5) % 9)]


def corpus_of(folder, name):
    for file in range(3):
        lines = [json.dumps({"words": words(name, file, row), "n": row}) for row in range(10)]
        (folder / f"{name}{file}.jsonl").write_text("\n".join(lines))
    return towerfeed.from_json(str(folder / f"{name}*.jsonl"))


def tokenized(row):
    return {"tokens": row["words"] + 1}


UNDER = {
    "map": lambda source: source.map(tokenized),
    "cache": lambda source: source.map(tokenized).cache(),
    "filter and cache": lambda source: source.filter(lambda r: r["n"] != 3).map(tokenized).cache(),
    "cache and subset": lambda source: towerfeed.subset(
        source.map(tokenized).cache(), np.arange(2, 30, 2)
    ),
}
OVER = {
    "nothing": lambda packed: packed,
    "subset": lambda packed: towerfeed.subset(packed, np.arange(1, len(packed))),
    "map and cache": lambda packed: packed.map(lambda r: r | {"one": 1}, keys="tokens").cache(),
}


@pytest.mark.filterwarnings("ignore:.*lanes")
@pytest.mark.parametrize("under", UNDER)
@pytest.mark.parametrize(
    ("over", "whole", "options"),
    [("nothing", False, {"lanes": 2}), ("subset", True, {}), ("map and cache", False, {})],
)
def test_each_document_is_found_again_by_its_corpus_file_row_and_span(
    tmp_path, under, over, whole, options
):
    corpora = {name: corpus_of(tmp_path, name) for name in ("web", "code")}
    mixture = towerfeed.mix({n: UNDER[under](c) for n, c in corpora.items()}, {"web": 2, "code": 1})
    source = OVER[over](towerfeed.pack(mixture, 12, whole))
    feed = Feed(source, 12, seed=1, **options)
    batch, rows = next(feed.numpy(81_234)), feed.explain(81_234)
    for row, tokens, segments in zip(rows, batch["tokens"], batch["segment_ids"], strict=True):
        assert len(row["documents"]) == segments.max()
        for number, document in enumerate(row["documents"], 1):
            name, span = document["part"], slice(*document["span"])
            path, right = Path(document["origin"]), (tokens[segments == number] - 1).tolist()
            line = path.read_text().splitlines()[document["row"]]
            assert json.loads(line)["words"][span] == right and span.stop - span.start == len(right)
            assert corpora[name].read([document["index"]])["words"][0][span].tolist() == right
            assert name == row["part"] == path.stem[:-1]


@pytest.mark.parametrize("kind", ["token files", "records", "arrays"])
def test_an_evaluations_documents_are_all_there_once_and_padding_has_none(tmp_path, kind):
    documents = [[7] * n + [0] for n in (3, 0, 20, 1, 5)]
    np.uint16(np.concatenate(documents[:2])).tofile(tmp_path / "a.bin")
    np.uint16(np.concatenate(documents[2:])).tofile(tmp_path / "b.bin")
    source, places = towerfeed.from_arrays({"tokens": documents}), [None] * 5
    if kind == "token files":
        source, places = towerfeed.from_token_file(tmp_path, "uint16", 0), [0, 1, 0, 1, 2]
    if kind == "records":
        towerfeed.write_records(source, tmp_path / "records")
        source, places = towerfeed.from_records(tmp_path / "records"), range(5)
    rows = Feed(towerfeed.pack(source, 16, seed=None), 4, evaluate=True).explain(0)
    assert [[(d["index"], d["span"]) for d in row["documents"]] for row in rows] == [
        [(0, (0, 4)), (1, (0, 1)), (2, (0, 11))],
        [(2, (11, 21)), (3, (0, 2)), (4, (0, 4))],
        [(4, (4, 6))],
        [],
    ]
    for document in (document for row in rows for document in row["documents"]):
        index = document["index"]
        assert (document["origin"], document["row"]) == (source.origin(index), places[index])


def test_a_list_of_parts_gives_their_numbers():
    parts = [towerfeed.from_arrays({"t": [[n] * 3, [n]]}) for n in range(2)]
    feed = Feed(towerfeed.mix([towerfeed.Part(towerfeed.pack(p, 2)) for p in parts]), 4, seed=1)
    for row, tokens in zip(feed.explain(3), next(feed.numpy(3))["t"], strict=True):
        assert row["part"] == row["documents"][0]["part"] == tokens[0]
