"""timm's RandAugment, held to its page and to Pillow, and to timm itself where it is installed."""

import collections
import random
import types
import zlib

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from tests.inputs.transforms.pictures import (
    distance,
    explained,
    feed_of,
    files,
    near,
    opened,
    pages,
    pictures,
    pillow_op,
    ramps,
)
from towerfeed import transforms as T

PAGE, MEAN = pages("colour-draws"), (124, 116, 104)
CONFIGS = {
    "rand-m9-mstd0.5-inc1": {"m": 9, "mstd": 0.5, "inc": 1},
    "rand-n3-m4-mstd3-p0.9": {"n": 3, "m": 4, "mstd": 3, "p": 0.9},
    "rand-m30-mmax25-mstd101-inc1-p1": {"m": 30, "mmax": 25, "mstd": 101, "inc": 1, "p": 1},
    "rand-m28-mstd9-mmax30-inc0": {"m": 28, "mstd": 9, "mmax": 30},
}


def draws_at(position):
    return PAGE.draws(3, "TimmRandAugment", 0, position)


@pytest.mark.parametrize("config", CONFIGS)
def test_it_draws_as_the_page_says_and_gives_pillows_levels(config):
    images, seen = pictures(size=(37, 45)), set()
    feed = feed_of(images, T.RandAugment.timm(config, interpolation="nearest"), 120)
    for position, (index, out, draws) in enumerate(explained(feed)):
        ops = [
            op[:2] for op in PAGE.timm_rand_augment(draws_at(position), 37, 45, **CONFIGS[config])
        ]
        image = opened(images[index])
        for name, amount in ops:
            image = pillow_op(image, name, amount, Image.NEAREST, MEAN)
            seen.add(name)
        assert draws["ops"] == near(ops) and distance(out, image) == 0, draws
    assert len(seen) == 15


@pytest.mark.parametrize("kind", ["random", "bicubic"])
def test_each_warp_has_its_filter_on_files_of_any_size(kind):
    images, step = files(), T.RandAugment.timm("rand-n1-p1-mstd101", interpolation=kind)
    feed = feed_of(images, [step, T.RandomCrop(30)], 90)
    for position, (index, out, draws) in enumerate(explained(feed)):
        image, (top, left, _, _) = opened(images[index]), draws["crop"]
        [(*op, drawn)] = PAGE.timm_rand_augment(
            draws_at(position), *image.size[::-1], n=1, p=1, mstd=101
        )
        image = pillow_op(image, *op, getattr(Image, kind.replace("random", drawn).upper()), MEAN)
        assert distance(out, image.crop((left, top, left + 30, top + 30))) <= 1, op


def test_masks_follow_its_warps_and_evaluation_skips_it():
    images = pictures(channels=1)
    recipe = T.Compose(T.RandAugment.timm("rand-m7-n3-p1", fill=0), masks="parts")
    feed = feed_of(images, recipe, 30, {"parts": images[..., 0]})
    for index, out, draws in explained(feed, "parts"):
        right = opened(images[index])
        for name, amount in draws["ops"]:
            if name.startswith(("Rotate", "Shear", "Translate")):
                right = pillow_op(right, name, amount, Image.NEAREST, 255)
        assert distance(out, right) == 0
    assert np.array_equal(next(feed.for_evaluation(feed.source).numpy())["image"][:6], images)


def test_with_no_picks_it_changes_nothing():
    for _, out, draws in ramp_rows("rand-n0"):
        assert draws == {"ops": []} and np.array_equal(out, ramps())


def ramp_rows(config, **options):
    return explained(feed_of(ramps()[None], T.RandAugment.timm(config, **options), 80))


# The checksums of what timm gives with these draws, and nearest warps.
TIMMS = dict(zip(CONFIGS, [2331536905, 262150107, 3626662737, 1206650585], strict=True))


@pytest.mark.parametrize("config", CONFIGS)
def test_its_recorded_streams_are_timms_pixels(config):
    rows = ramp_rows(config, interpolation="nearest")
    assert zlib.crc32(np.stack([out for _, out, _ in rows])) == TIMMS[config]


def test_its_recorded_draws():
    assert [draws["ops"] for *_, draws in ramp_rows("rand-m9-mstd0.5-inc1")[:5]] == [
        [("Invert", None)],
        near([("Rotate", 28.232017)]),
        [("AutoContrast", None)],
        [],
        near([("TranslateY", 9.993077), ("Solarize", 15)]),
    ]


def timms_step(config, interpolation):
    """As timm's own training builds it."""
    options = {"is_training": True, "auto_augment": config, "interpolation": interpolation}
    return pytest.importorskip("timm.data").create_transform(224, **options).transforms[2]


def timm_with_our_draws(monkeypatch, step, position):
    image, u = opened(ramps()), draws_at(position)
    for turn in range(step.num_layers):
        pick, chance, side, smooth, radius, angle = (u(6 * turn + i) for i in range(6))
        op = step.ops[int(pick * len(step.ops))]
        # timm negates above a half, and its shifts go left and up.
        flips = [*[chance] * (op.prob < 1), side if "Translate" in op.name else 1 - side]
        normal = np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * np.pi * angle)
        given = types.SimpleNamespace(
            random=iter(flips).__next__,
            uniform=lambda low, high, share=radius: low + (high - low) * share,
            gauss=lambda mean, std, normal=normal: mean + std * normal,
            choice=lambda filters, share=smooth: filters[int(share * len(filters))],
        )
        monkeypatch.setattr("timm.data.auto_augment.random", given)
        image = op(image)
    return image


@pytest.mark.parametrize("config", CONFIGS)
def test_timm_gives_the_recorded_pixels_for_the_same_draws(config, monkeypatch):
    step = timms_step(config, "nearest")
    images = [timm_with_our_draws(monkeypatch, step, position) for position in range(80)]
    assert zlib.crc32(np.stack(images)) == TIMMS[config]


def test_the_defaults_are_within_a_level_of_timms(monkeypatch):
    step = timms_step(config := "rand-m9-mstd0.5-inc1-n1-p1", "random")
    for position, (_, out, draws) in enumerate(ramp_rows(config)):
        assert distance(out, timm_with_our_draws(monkeypatch, step, position)) <= 1, draws


@pytest.mark.parametrize("config", CONFIGS)
def test_operations_and_amounts_have_timms_distribution(config, monkeypatch):
    step, count = timms_step(config, "random"), 6000
    ours, theirs = collections.defaultdict(list), collections.defaultdict(list)
    for row in feed_of(pictures(2, (1, 1)), T.RandAugment.timm(config), count).explain(0):
        for name, amount in row["draws"]["ops"]:
            ours[name].append(amount or 0)
    for op in step.ops:
        noted = theirs[op.name.removesuffix("Increasing").removesuffix("Rel")]
        op.aug_fn = lambda _, amount=0, noted=noted, **__: noted.append(amount)
    monkeypatch.setattr("timm.data.auto_augment.random", random.Random(0))
    monkeypatch.setattr(np.random, "choice", np.random.RandomState(0).choice)
    for _ in range(count):
        step(None)
    theirs["Posterize"] = np.clip(theirs["Posterize"], 0, 8)
    assert ours.keys() == theirs.keys()
    for name, amounts in ours.items():
        assert stats.binomtest(len(amounts), len(amounts) + len(theirs[name])).pvalue > 1e-4
        both = np.round(amounts, 9), np.round(theirs[name], 9)
        assert stats.ks_2samp(*both, method="asymp").pvalue > 1e-4, name


def test_the_guides_erasing_and_mixing_have_timms_distributions(monkeypatch):
    data, torch = pytest.importorskip("timm.data"), pytest.importorskip("torch")
    erasing = T.RandomErasing(0.25, (0.02, 1 / 3), (0.3, 1 / 0.3), value="random")
    recipe = [T.Normalize(), erasing, T.RandomChoice([T.MixUp(0.8, 2), T.CutMix(1.0, 2)])]
    feed = feed_of(pictures(2, (96, 96), 1), recipe, 2000, {"label": np.arange(2)})
    ours = [row["draws"] for row in feed.explain(0)]
    monkeypatch.setattr("timm.data.random_erasing.random", random.Random(0))
    for name in ("rand", "beta", "randint"):
        monkeypatch.setattr(np.random, name, getattr(np.random.RandomState(len(name)), name))
    erase, boxes = data.random_erasing.RandomErasing(0.25, device="cpu"), []
    for _ in ours:
        y, x = np.nonzero(erase(torch.ones(1, 96, 96))[0].numpy() == 0)
        boxes.append([y[0], x[0], np.ptp(y) + 1, np.ptp(x) + 1] if len(y) else [-1] * 4)
    mix = data.Mixup(0.8, 1.0, mode="pair", label_smoothing=0, num_classes=2)
    labels = mix(torch.zeros(2000, 1, 96, 96), torch.arange(2000) // 1000)[1]
    pairs = [
        *zip(
            np.transpose([row.get("erase", [-1] * 4) for row in ours]),
            np.transpose(boxes),
            strict=True,
        ),
        ([row.get("mixup", row.get("cutmix")) for row in ours[::2]], labels[:1000, 0].numpy()),
    ]
    assert all(stats.ks_2samp(*pair, method="asymp").pvalue > 1e-3 for pair in pairs)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("original-mstd0.5", "cannot take 'original' .* MapRows"),
        ("augmix-m5", "cannot take 'augmix'"),
        ("rand-m9-tweights", "cannot take 'tweights'"),
        ("rand-m9-w0", "cannot take 'w0'"),
        ("rand-m9.5", "cannot take 'm9.5'"),
        ("rand-mstdinf", "cannot take 'mstdinf'"),  # timm skips it without a word.
        ("rand-m9-m7", "cannot take 'm7' .* once each"),
        ("rand-p1.5", "p must be .* from 0 to 1"),
        ("rand-n999", "n must be .* from 0 to 64"),
        (None, "cannot take 'None'"),
    ],
)
def test_other_strings_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        T.RandAugment.timm(config)


def test_a_state_knows_what_the_string_means_and_not_how_it_is_spelt():
    def feed(step):
        return feed_of(pictures(), step)

    saved = feed(T.RandAugment.timm("rand-m9-mstd0.5-inc1"))
    same = feed(T.RandAugment.timm("rand-inc1-n2-mstd0.50-m9-p0.5-mmax10")).restore(saved.state(2))
    assert np.array_equal(next(same.numpy())["image"], next(saved.numpy(2))["image"])
    for other in (T.RandAugment.timm("rand-m9-mstd0.5"), T.RandAugment()):
        with pytest.raises(ValueError, match="recipe differs"):
            feed(other).restore(saved.state(2))
