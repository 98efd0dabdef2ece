"""The feed draws what docs/reference/photo-draws.md says: torchvision's distributions."""

import collections
import random

import numpy as np
import pytest
from scipy import stats

from tests.inputs.transforms.pictures import SIZES, feed_of, files, near, pages, pictures
from towerfeed import transforms as T

COUNT = 4000
RNG = np.random.default_rng


@pytest.fixture(scope="module")
def page():
    return pages()


def test_the_page_gives_every_draw_of_a_long_recipe(page):
    recipe = [
        T.RandomResizedCrop((24, 30), scale=(0.5, 1)),
        T.RandomHorizontalFlip(0.3),
        T.RandomCrop((22, 28), padding=1),
        T.RandomApply([T.ColorJitter(0.4, 0, 0.2, 0.1), T.RandomHorizontalFlip()], 0.6),
        T.RandomChoice([T.RandAugment(), T.TrivialAugmentWide(), T.GaussianBlur(3)], [2, 2, 1]),
        T.Compose([T.RandomGrayscale(0.4), T.Normalize(), T.RandomErasing(value="random")]),
    ]
    feed = feed_of(files(), recipe, 90)
    images = next(feed.numpy(start_step=2))["image"]
    for position, row, image in zip(range(180, 270), feed.explain(2), images, strict=False):

        def u(step, n=0, position=position):
            return page.draws(3, step, n, position)

        top, left, *size = page.random_crop(u("RandomCrop"), 26, 32, 22, 28)
        right = {
            "crop": page.random_resized_crop(
                u("RandomResizedCrop"), *SIZES[row["index"]], (0.5, 1)
            ),
            "flip": page.happens(u("RandomHorizontalFlip"), 0.3),
            "crop_2": [top - 1, left - 1, *size],
            "apply": page.happens(u("RandomApply"), 0.6),
            "choice": page.random_choice(u("RandomChoice"), [2, 2, 1]),
            "grayscale": page.happens(u("RandomGrayscale"), 0.4),
        }
        if right["apply"]:
            ranges = {"brightness": (0.6, 1.4), "saturation": (0.8, 1.2), "hue": (-0.1, 0.1)}
            right["jitter"] = near(page.color_jitter(u("ColorJitter"), **ranges))
            right["flip_2"] = page.happens(u("RandomHorizontalFlip", 1), 0.5)
        right |= [
            {"ops": near(page.rand_augment(u("RandAugment"), 22, 28))},
            {"ops": near(page.trivial_augment_wide(u("TrivialAugmentWide")))},
            {"blur": pytest.approx(page.gaussian_blur(u("GaussianBlur")))},
        ][right["choice"]]
        if box := page.random_erasing(u("RandomErasing"), 22, 28):
            right["erase"] = top, left, height, width = box
            noise = page.erasing_noise(u("RandomErasing"), height, width, 3)
            assert np.array_equal(image[top : top + height, left : left + width], noise)
        assert row["draws"] == right


@pytest.mark.parametrize("lanes", [None, 3])
def test_the_page_gives_the_draws_of_mixing_and_of_map_rows(page, lanes):
    recipe = [
        T.MapRows(lambda row, rng: row),
        T.MapRows(lambda row, rng: row | {"drawn": rng.random()}),
        T.RandomChoice([T.MixUp(0.4, 6), T.CutMix(2, 6)]),
    ]
    feed = feed_of(pictures(), recipe, 24, {"label": np.arange(6)}, lanes=lanes)
    positions = np.arange(24).reshape(-1, lanes or 1).T.ravel().tolist()
    rows = dict(zip(positions, feed.explain(0), strict=False))
    for (position, row), drawn in zip(rows.items(), next(feed.numpy())["drawn"], strict=False):
        other = page.partner(position, lanes or 1)
        u = {
            n: page.draws(3, n, 0, min(position, other))
            for n in ("RandomChoice", "MixUp", "CutMix")
        }
        right = {"choice": page.random_choice(u["RandomChoice"], [1, 1])}
        if right["choice"]:
            right["cutmix"], right["box"] = page.cut_mix(u["CutMix"], 40, 52, 2)
        else:
            right["mixup"] = pytest.approx(page.mix_up(u["MixUp"], 0.4))
        assert row["draws"] == right | {"partner": rows[other]["index"]}
        assert drawn == page.map_rows_rng(3, 1, position).random()


def test_the_page_gives_the_seeds_of_map_batch_and_of_processes(page):
    import torch

    def draw(row, _):
        import torch

        return row | {"u": [random.random(), np.random.random(), torch.rand(()).item()]}

    def note(batch, seeds):
        return batch | {"seed": seeds}

    recipe = [T.MapBatch(note), T.MapRows(draw, 1), T.MapBatch(note)]
    step = next(feed_of(pictures(), recipe, 6).numpy())
    with torch.random.fork_rng([]):
        for position in range(6):
            assert step["seed"][position] == page.map_batch_seed(3, 1, position)
            page.seed_globals(page.map_rows_seed(3, 0, position))
            assert step["u"][position].tolist() == draw({}, None)["u"]


def drawn(step, name, size=(8, 8)):
    feed = feed_of(pictures(2, size, 1), step, COUNT, {"label": np.arange(2)})
    return [row["draws"][name] for row in feed.explain(0) if name in row["draws"]]


def assert_alike(ours, theirs):
    for one, two in zip(np.transpose(ours), np.transpose(theirs), strict=False):
        assert stats.ks_2samp(one, two).pvalue > 1e-3


def tried_box(rng, size, scale, ratio, turned, fits):
    """Rejection sampling, with NumPy's own generator."""
    for _ in range(10):
        area, aspect = np.prod(size) * rng.uniform(*scale), np.exp(rng.uniform(*np.log(ratio)))
        sides = np.sqrt([area / aspect, area * aspect]).round().astype(int)[:: -1 if turned else 1]
        if fits(sides, size).all():
            return [*rng.integers(0, size - sides + 1), *sides]
    return None


@pytest.mark.parametrize(
    ("size", "central"), [((45, 60), [0, 0, 45, 60]), ((12, 120), [0, 52, 12, 16])]
)
def test_crop_boxes_have_the_usual_distribution(size, central):
    rng, limits = RNG(1), ((0.08, 1), (3 / 4, 4 / 3), False, np.less_equal)
    theirs = [tried_box(rng, size, *limits) or central for _ in range(COUNT // 2)]
    assert_alike(drawn(T.RandomResizedCrop(2), "crop", size), theirs)


def test_erased_boxes_have_the_usual_distribution():
    rng, limits = RNG(2), ((0.02, 0.33), (0.5, 5), True, np.less)
    ours = drawn(T.RandomErasing(0.4, ratio=(0.5, 5)), "erase", (30, 50))
    assert_alike(ours, [tried_box(rng, (30, 50), *limits) for _ in range(COUNT // 2)])
    assert stats.binomtest(len(ours), COUNT, 0.4).pvalue > 1e-3


@pytest.mark.parametrize("alpha", [0.2, 0.5, 1, 8])
def test_mixup_keeps_a_beta_share(alpha):
    shares = drawn(T.MixUp(alpha, 2), "mixup")[::2]
    assert stats.kstest(shares, stats.beta(alpha, alpha).cdf).pvalue > 1e-3


def test_jitter_is_uniform_in_its_order_and_its_factors():
    rows = drawn(T.ColorJitter(1.5, (0.2, 0.4), 0.1, 0.25), "jitter")
    orders = collections.Counter(tuple(dict(row)) for row in rows)
    assert len(orders) == 24 and stats.chisquare(list(orders.values())).pvalue > 1e-3
    for name, low, span in (("brightness", 0, 2.5), ("contrast", 0.2, 0.2), ("hue", -0.25, 0.5)):
        factors = [dict(row)[name] for row in rows]
        assert stats.kstest(factors, stats.uniform(low, span).cdf).pvalue > 1e-3


def test_rand_augment_picks_evenly_among_the_published_amounts():
    ops = [op for row in drawn(T.RandAugment(), "ops", (34, 56)) for op in row]
    assert stats.chisquare(list(collections.Counter(n for n, _ in ops).values())).pvalue > 1e-3
    amounts = {"ShearX": 0.09, "ShearY": 0.09, "TranslateX": 7, "TranslateY": 4, "Rotate": 9}
    right = {(name, sign * amount) for name, amount in amounts.items() for sign in (-1, 1)}
    right |= {
        (n, f) for n in ("Brightness", "Color", "Contrast", "Sharpness") for f in (0.73, 1.27)
    }
    found = {(name, round(amount, 6)) for name, amount in ops if amount is not None}
    assert found == right | {("Posterize", 7), ("Solarize", 179)}
