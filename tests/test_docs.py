"""The manual's code runs, and its links lead somewhere. Some pages have tests of their own."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import towerfeed
from tests import builders, tensors  # noqa: F401
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IMAGES, LABELS = builders.rows(200, (8, 8, 3))
SOURCE = towerfeed.from_arrays({"image": IMAGES, "label": LABELS})


def run(page, **names):
    """The names after each block of a page. Endless loops end after two steps."""
    names, after = names | {"towerfeed": towerfeed}, []
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        block = re.sub(
            r"(for \w+) in (feed\.(?:towers|torch|jax)\(.*?\)):", r"\1, _ in zip(\2, 'ab'):", block
        )
        exec(block, names)
        after.append(dict(names))
    return after


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readmes_three_frameworks_get_the_same_values(tmp_path):
    for row in range(6):
        builders.save(tmp_path / f"train/{row % 2}/{row}.png", builders.png(IMAGES[row]))
    (tmp_path / "val").symlink_to("train")
    first, in_tensorflow, in_torch, in_jax = run("README.md")
    right = next(first["feed"].numpy(1))["image"]
    np.testing.assert_array_equal(in_tensorflow["x"], right[:8])
    np.testing.assert_array_equal(in_torch["x"], next(first["feed"].numpy())["image"])  # One epoch.
    np.testing.assert_array_equal(in_jax["x"], right)


@pytest.mark.filterwarnings("ignore:.*official CIFAR-10")
def test_usage(data, tmp_path):
    (tmp_path / "D").symlink_to(data.dir)
    loaded, features, recipe = run("docs/usage.md")
    np.testing.assert_array_equal(
        next(loaded["feed"].towers())[3]["images"], features["towers"][3]["images"]
    )
    assert next(iter(recipe["feed"]))["images"].shape == (128, 3, 32, 32)


def test_own_data_trains_and_evaluates_on_the_same_scale():
    first, own, generated, mixed = run(
        "docs/own-data.md", images=IMAGES, labels=LABELS, labelled=SOURCE, crawled=SOURCE
    )
    train, test = (next(iter(first[name])) for name in ("feed", "test"))
    np.testing.assert_allclose(test["image"][:20], IMAGES[test["index"][:20]] / 255, 1e-6)
    np.testing.assert_allclose(train["image"].sum(2), IMAGES[train["index"]].sum(2) / 255, 1e-5)
    batch = next(iter(own["feed"]))
    assert [int("".join(map(str, row))) for row in batch["digits"]] == list(batch["index"] ** 2)
    assert generated["source"].read([999])["x"].shape == (1, 16)
    assert next(iter(towerfeed.Feed(mixed["source"], 10, seed=1)))["part"].sum() == 9


def test_sequences():
    lists = [list(range(n % 40, -1, -1)) for n in range(500)]
    np.concatenate(lists).astype("u2").tofile("web.bin")
    pq.write_table(pa.table({"tokens": lists}), "code.parquet")
    names = {"source": SOURCE, "labels": LABELS, "class_weights": np.arange(10) % 2}
    padded, packed, drawn, folds = run(
        "docs/sequences.md", token_lists=lists, tag_lists=lists, **names
    )
    assert padded["batch"]["tags_mask"].shape == padded["batch"]["tokens"].shape
    assert next(iter(packed["feed"]))["targets"].shape == (8, 2048)
    assert (next(iter(drawn["weighted"]))["label"] % 2).all()
    assert (folds["test"].num_examples, len(folds["both"])) == (40, 400)


def test_workers():
    (names,) = run("docs/workers.md", source=SOURCE, rank=1, world=4)
    assert len(next(names["steps"])["index"]) == 256


def test_seeing(capsys, tmp_path):
    run(
        "docs/seeing.md", feed=towerfeed.Feed(SOURCE, 4, seed=1, recipe=towerfeed.Recipe(flip=True))
    )
    assert capsys.readouterr().out.count("'flip'") == 4 and (tmp_path / "spike.png").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_example_exists(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for link, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
    for example in re.findall(r"examples/\w+\.py", page.read_text()):
        assert (ROOT / example).exists(), example
