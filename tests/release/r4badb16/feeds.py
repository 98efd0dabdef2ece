"""Every option of release 4badb16's feeds: {name: function of Files}."""

import numpy as np

import towerfeed
from tests.release.cases import feed_of
from tests.release.r4badb16 import sources
from tests.release.r4badb16.sources import pictures
from tests.release.recordings import noise
from towerfeed import Part, Recipe

RECIPES = {
    "default": {},
    "pad": {"pad": 2},
    "crop": {"crop": 4},
    "oblong crop": {"crop": (5, 3)},
    "shift": {"shift": 2},
    "flip": {"flip": True},
    "brightness": {"brightness": 40},
    "contrast": {"contrast": 0.5},
    "contrast about the image": {"contrast": (0.2, 1.8), "crop": 4, "contrast_about": "image"},
    "standardize": {"normalize": "standardize"},
    "no normalize": {"normalize": None},
    "mean and std": {"mean": (0.4, 0.5, 0.6), "std": 0.25},
    "cutout": {"cutout": 3},
    "planar": {"layout": "CHW"},
    "flat": {"layout": "flat"},
}
EVERY_STEP = Recipe(2, (7, 6), 1, True, 30, 0.4, "standardize", 0.1, (1, 2, 3), 2, "HWC")


def _float_images():
    return towerfeed.from_arrays({"scan": noise("scan", 21, 6, 8, 3) / np.float32(1.5)})


OPTIONS = {
    **{
        f"recipe, {name}": feed_of(lambda _: pictures(), recipe=Recipe(**fields))
        for name, fields in RECIPES.items()
    },
    **{
        f"recipe, every step, {name}{', evaluated' * evaluate}": feed_of(
            make, recipe=EVERY_STEP, evaluate=evaluate
        )
        for evaluate in (False, True)
        for name, make in {
            "arrays": lambda _: pictures(),
            "planar": lambda _: pictures(shape=(3, 6, 8)),
            "floats": lambda _: _float_images(),
            "mixture": lambda _: towerfeed.mix([Part(pictures(5, name="b")), Part(pictures(), 3)]),
        }.items()
    },
    "recipe, no channel axis": feed_of(lambda _: pictures(shape=(6, 8)), recipe=Recipe(shift=1)),
    "recipe, generator": feed_of(lambda _: sources.generated(), recipe=Recipe(flip=True)),
    "seed 0": feed_of(lambda _: pictures(), seed=0),
    "negative seed": feed_of(lambda _: pictures(), seed=-3),
    "long seed": feed_of(lambda _: pictures(), seed=2**80 + 1),
    "batch longer than an epoch": feed_of(lambda _: pictures(), 50),
    "four towers": feed_of(lambda _: pictures(), num_gpus=4),
    "one window": feed_of(lambda _: pictures(), shuffle_bytes=2**30),
    "generator, small windows": feed_of(lambda _: sources.generated(), shuffle_bytes=500),
    "tokens, in a window": feed_of(sources.tokens, shuffle_bytes=1),
    **{
        f"shard {shard} of {name}": feed_of(sources.SMALL[name], 4, evaluate=True, eval_shard=shard)
        for shard in ((0, 3), "2/3")
        for name in ("arrays", "generator", "mixture", "libsvm", "split, first")
    },
    "empty shard": feed_of(lambda _: pictures(2), evaluate=True, eval_shard=(0, 3)),
    **{
        f"{name}, {size} shuffle_bytes{', evaluated' * evaluate}": feed_of(
            make, 16 if "own" in name or "text" in name else 1000, shuffle_bytes=size, **options
        )
        for name, make in {n: sources.BLOCKS[f"blocks of {n}"] for n in ("arrays", "text")}.items()
        for size in (70_000, 3 * 2**20)
        for evaluate, options in ((False, {}), (True, {"evaluate": True, "eval_shard": "1/2"}))
    },
}


def _load(dataset, split, **options):
    def load(files):
        folder = getattr(files, dataset) if hasattr(files, dataset) else None
        register()
        return towerfeed.load(dataset, split, folder, **{"batch_size": 16, "seed": 3} | options)

    return load


def _renamed(source):
    """`source` with the other column names that `register` accepts."""

    def rows(chunk):
        for row in sources.simulate(chunk):
            yield {"picture": row["image"], "labels": row["label"]}

    if source == "generator":
        return towerfeed.from_generator(rows, range(19), [3 + c % 4 for c in range(19)])
    images, labels = noise(source, 30, 4, 4, 1), noise(source, 30) % 3
    return towerfeed.from_arrays({"picture": images, "labels": labels})


def _mixed(_, split):
    return towerfeed.mix([Part(pictures(30, name=split), 9), Part(pictures(30, name="rare"), 1)])


def register():
    everything = ("shift", "pad", "shuffled", "num_targets")
    towerfeed.register(
        "toys", lambda _, split: pictures(30, (6, 6, 1), split), Recipe(flip=True), takes=everything
    )
    towerfeed.register("made", lambda *_: sources.generated(), num_classes=5, takes=["shuffled"])
    towerfeed.register("renamed", lambda _, split: _renamed(split))
    towerfeed.register("renamed_made", lambda *_: _renamed("generator"))
    towerfeed.register("mixed", _mixed)


def _odd(columns):
    return columns["label"] % 2 == 1


_EVERYWHERE = {
    "train": ("train", {}),
    "test": ("test", {}),
    "train, validate": ("train", {"validate": True}),
    "test, validate": ("test", {"validate": True}),
    "train, where": ("train", {"where": _odd}),
    "train, shuffle_bytes": ("train", {"shuffle_bytes": 2**20}),
}
_BUILT_IN = {
    "train, evaluate": ("train", {"evaluate": True}),
    "test, a shard of where": ("test", {"eval_shard": "1/2", "where": _odd}),
    "train, recipe": ("train", {"recipe": Recipe(pad=1, crop=20, flip=True, cutout=4)}),
}
_SHUFFLED = {
    "train, shuffled": ("train", {"shuffled": True}),
    "test, shuffled": ("test", {"shuffled": True}),
    "train, shuffled, validate": ("train", {"shuffled": True, "validate": True}),
}
_PAIRS = {"num_targets": 2, "num_pairs": 2}
_DIGITS = {
    "train, shift and pad": ("train", {"shift": 3, "pad": 2}),
    "test, pad": ("test", {"pad": 6}),
    "train, pairs": ("train", _PAIRS),
    "test, pairs": ("test", _PAIRS),
}
_VARIANTS = {
    "mnist": _EVERYWHERE
    | _BUILT_IN
    | _SHUFFLED
    | _DIGITS
    | {
        "train, 1000 pairs": ("train", {"num_targets": 2}),
        "train, pairs, all options": (
            "train",
            _PAIRS | {"shift": 1, "pad": 1, "validate": True, "shuffled": True, "where": _odd},
        ),
    },
    "norb": _EVERYWHERE
    | _BUILT_IN
    | {"train, where meta": ("train", {"where": lambda c: c["meta"][:, 1] < c["index"] % 7})},
    "cifar10": _EVERYWHERE | _BUILT_IN | _SHUFFLED,
    "affnist": _EVERYWHERE
    | _BUILT_IN
    | {"train, shift": ("train", {"shift": 5}), "test, bare shard": ("test", {"eval_shard": 0})},
    "toys": _EVERYWHERE | _SHUFFLED | _DIGITS,
    "made": _EVERYWHERE | _SHUFFLED,
    "renamed": {name: _EVERYWHERE[name] for name in ("train", "test")},
    "renamed_made": {name: _EVERYWHERE[name] for name in ("train", "train, where")},
    "mixed": {name: _EVERYWHERE[name] for name in ("train", "test")},
}
LOADED = {
    f"{dataset}, {name}": _load(dataset, split, **options)
    for dataset, variants in _VARIANTS.items()
    for name, (split, options) in variants.items()
}

# The release lost these mixtures' ratios, so only their states are kept.
CORRECTED = {
    "mixed, where": _load("mixed", "train", where=_odd),
    "mixed, validate": _load("mixed", "train", validate=True),
}
