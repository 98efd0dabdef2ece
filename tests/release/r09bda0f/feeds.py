"""The options and steps that release 09bda0f added: {name: function of the files' folder}."""

import numpy as np
from PIL import Image

import towerfeed
from tests.release.cases import feed_of
from tests.release.r09bda0f import sources
from tests.release.r09bda0f.sources import WAYS, opened, photos, scenes, sentences
from tests.release.r4badb16.sources import pictures
from tests.release.recordings import noise
from towerfeed import Recipe
from towerfeed import transforms as T


def _sentences(count=90):
    return lambda _: sentences(count)


def _noisy(row, rng):
    return row | {"draw": int(rng.bit_generator.random_raw() >> 1), "twice": [row["index"]] * 2}


def _cut(row, rng):
    return {"tokens": row["tokens"][: 1 + row["index"] % 5], "name": f"row {row['index']}"}


def _inverted(row, rng):
    return row | {"image": 255 - row["image"]}


def _late(row, rng):
    """The last of the rows that are sampled widens `x`, and the next one would widen `y`."""
    return {"x": 0.5 if row["index"] == 7 else 1, "y": 1 if row["index"] == 8 else np.int8(1)}


def _loaded(make, split, **options):
    def load(files):
        towerfeed.register("added", lambda *_: make(files))
        return towerfeed.load("added", split, batch_size=8, seed=3, **options)

    return load


def _odd(columns):
    return columns["label"] % 2 == 1


def _both(table):
    """Each in training, and in evaluation."""
    return {
        f"{name}{', evaluated' * evaluate}": feed_of(make, **{"evaluate": evaluate} | options)
        for name, (make, options) in table.items()
        for evaluate in (False, True)
    }


_LABELLED = sources.SMALL["tfrecord, labelled images"]
_BY_LENGTH = {"group_by_length": "tokens"}
OPTIONS = {
    **_both({f"lanes of {name}": (make, {"lanes": 4}) for name, make in WAYS.items()}),
    **{
        f"shard of {name}{', in lanes' * bool(lanes)}": feed_of(
            make, 4, evaluate=True, eval_shard=(1, 3), lanes=lanes
        )
        for name, make in WAYS.items()
        for lanes in (None, 2)
    },
    "weights": feed_of(_sentences(), weights=noise("weights", 90) % 4 / 3),
    "weights of rows": feed_of(photos, weights=range(12)),
    "weights of units": feed_of(WAYS["units"], weights=np.arange(37) ** 2),
    "balance": feed_of(_sentences(), balance="label"),
    "balance of rows": feed_of(photos, balance="label"),
    "balance of a subset": feed_of(lambda _: towerfeed.split(sentences(), 0.4)[0], balance="label"),
    "balance of records": feed_of(opened("records", "records", "rows"), balance="id"),
    "balance, grouped": feed_of(_sentences(), balance="label", **_BY_LENGTH),
    **_both(
        {
            "grouped": (_sentences(), _BY_LENGTH),
            "grouped, in full pools": (_sentences(1100), _BY_LENGTH),
            "grouped bytes": (sources.parquet, {"group_by_length": "text"}),
            "grouped units": (sources.units, _BY_LENGTH | {"shuffle_bytes": 150_000}),
            "grouped row groups": (sources.corpus, _BY_LENGTH),
            "grouped token file": (sources.flat_tokens, _BY_LENGTH),
            "grouped mixture": (sources.SMALL["mixture of units"], _BY_LENGTH),
            "padded": (_sentences(), {"recipe": T.PadSequences()}),
            "padded to a length": (_sentences(), {"recipe": T.PadSequences(20, value=-1)}),
            "padded and grouped": (
                _sentences(),
                _BY_LENGTH | {"recipe": T.PadSequences(multiple=1, value={"tags": -100})},
            ),
            "padded text": (
                sources.SMALL["arrays, ragged text and pairs"],
                {"recipe": T.PadSequences(value={"xy": -1})},
            ),
            "mapped rows": (_sentences(), {"recipe": T.MapRows(_noisy)}),
            "mapped in training": (
                _sentences(),
                {"recipe": T.MapRows(_cut, training_only=True)},
            ),
            "mapped and padded": (
                _sentences(),
                {
                    "recipe": [
                        T.MapRows(_cut, schema={"tokens": ((None,), "int16")}),
                        T.MapRows(_noisy),
                        T.PadSequences(6),
                    ]
                },
            ),
        }
    ),
    "mapped rows, typed by a sample": feed_of(_sentences(), recipe=T.MapRows(_late)),
    "loaded units, in lanes": _loaded(_LABELLED, "train", lanes=2),
    "loaded units, where": _loaded(_LABELLED, "train", where=_odd),
    "loaded rows, validate": _loaded(sources.SMALL["dataset of pictures"], "test", validate=True),
    "loaded mixture, where": _loaded(sources.mixed(_LABELLED), "train", where=_odd),
    "for_evaluation": lambda _: towerfeed.Feed(
        sentences(), 8, seed=1, recipe=T.PadSequences(), balance="label", **_BY_LENGTH
    ).for_evaluation(sentences(50), eval_shard="1/2"),
}

_CROP, _FLIP = T.CenterCrop((14, 16)), T.RandomHorizontalFlip()
_NORMALIZE = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_VIEW = [T.RandomResizedCrop(12), T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8)]
_MOVES = [T.RandomResizedCrop(16, (0.25, 1)), _FLIP, T.RandomCrop(14, 3), T.RandAugment(3)]
_AFTER_A_CROP = {
    "RandomHorizontalFlip": T.RandomHorizontalFlip(0.3),
    "RandomGrayscale": T.RandomGrayscale(0.5),
    "ColorJitter": T.ColorJitter(0.4, (0.5, 1.2), 0.3, 0.1),
    "GaussianBlur": T.GaussianBlur((3, 5)),
    "RandAugment": T.RandAugment(),
    "RandAugment, bilinear": T.RandAugment(3, 7, 11, T.InterpolationMode.BILINEAR, (1, 2, 3)),
    "TrivialAugmentWide": T.TrivialAugmentWide(),
    "RandomErasing": T.RandomErasing(0.8, value=(1, 2, 3)),
    "RandomApply": T.RandomApply([_FLIP, T.RandomGrayscale(0.7)]),
    "RandomChoice": T.RandomChoice([_FLIP, T.RandomGrayscale(1), T.RandomErasing()], [1, 2, 3]),
    "Normalize": _NORMALIZE,
    "Normalize, float16": T.Normalize(dtype="float16", layout="CHW"),
    "Normalize, bfloat16": T.Normalize(dtype="bfloat16"),
    "Recipe": Recipe(shift=2, flip=True, cutout=3),
}
_RECIPES = {
    **{name: [_CROP, step] for name, step in _AFTER_A_CROP.items()},
    "CenterCrop, padding": T.CenterCrop(42),
    "Resize": T.Resize((12, 15)),
    "Resize, the short side": [T.Resize(14, "bicubic", 20), T.CenterCrop(12)],
    "RandomResizedCrop": T.RandomResizedCrop(16),
    "RandomResizedCrop, oblong": T.RandomResizedCrop((12, 18), (0.5, 1), (1, 3), "bicubic"),
    "RandomCrop": T.RandomCrop(30, (1, 2), True, 9),
    **{
        f"RandomCrop, {mode}": T.RandomCrop(24, 8, padding_mode=mode)
        for mode in ("edge", "reflect", "symmetric")
    },
    "RandomErasing, noise": [_CROP, _NORMALIZE, T.RandomErasing(0.8, value="random")],
    "MixUp": [_CROP, _NORMALIZE, T.MixUp(0.4, 3)],
    "CutMix": [_CROP, T.CutMix(num_classes=3)],
    "MixUp or CutMix": [_CROP, _NORMALIZE, T.RandomChoice([T.MixUp(0.2, 3), T.CutMix(1.0, 3)])],
    "Views": T.Views(first=_VIEW, second=[*_VIEW, _NORMALIZE]),
    "MapRows": [T.Decode(), T.MapRows(_inverted), T.MapRows(_noisy), T.RandomCrop(12)],
}
_EVALUATED = ("RandomResizedCrop", "RandomCrop", "Mix", "Views", "RandAugment,", "Recipe")
_MASKS = ["segmentation"]
_OF_OTHERS = {
    "masks": (scenes, T.Compose(_MOVES, masks=_MASKS)),
    "masks, CutMix": (scenes, T.Compose([_CROP, T.CutMix(1.0, 3)], masks=_MASKS)),
    "masks, Views": (scenes, T.Compose(T.Views(first=_VIEW, second=_CROP), masks=_MASKS)),
    "masks, Recipe": (
        lambda files: scenes(files, (6, 8)),
        T.Compose(Recipe(pad=1, shift=2, flip=True), masks=_MASKS),
    ),
    "every kind of file": (opened("images", "kinds"), T.RandomResizedCrop(12)),
    "arrays": (lambda _: pictures(), [T.RandomCrop(6, 2), _FLIP, _NORMALIZE]),
    "planar arrays": (lambda _: pictures(shape=(3, 6, 8)), [T.Resize((5, 5)), _FLIP]),
    "grey arrays": (lambda _: pictures(shape=(6, 8)), [T.RandomCrop(5), T.ColorJitter(0.5, 0.5)]),
    "MixUp of rows of floats": (
        sources.SMALL["images, listed with numbers"],
        [_CROP, _NORMALIZE, T.MixUp(labels_getter="label")],
    ),
    "16-bit masks": (sources.SMALL["images, with 16-bit masks"], T.Compose(_MOVES, masks=_MASKS)),
    "every operation": (photos, [_CROP, T.RandAugment(12), T.TrivialAugmentWide(5, "bicubic")]),
    "Decode": (lambda files: towerfeed.subset(photos(files), [0, 2, 2]), T.Decode()),
    "tar": (opened("webdataset", "tar_photos"), T.Compose([T.RandomCrop(12)], key="jpg")),
    "tfrecord": (opened("tfrecords", "tfrecord_photos", {"image": "image/encoded"}), _CROP),
    "shrunken records": (opened("records", "records", "shrunk"), T.Compose(_MOVES, masks=_MASKS)),
    "dataset": (
        lambda _: towerfeed.from_dataset(
            sources.Items(13, lambda n: sources.picture(n, 3)), ["image", None, "label"]
        ),
        T.RandomCrop(8),
    ),
}
_BROKEN = {"recipe": [_CROP, T.CutMix(1.0, 1)], "on_error": "mask"}
PHOTOS = {
    **{name: feed_of(photos, recipe=recipe) for name, recipe in _RECIPES.items()},
    **{
        f"{name}, evaluated": feed_of(photos, recipe=recipe, evaluate=True)
        for name, recipe in _RECIPES.items()
        if name.startswith(_EVALUATED)
    },
    **{name: feed_of(make, recipe=recipe) for name, (make, recipe) in _OF_OTHERS.items()},
    "masks, evaluated": feed_of(scenes, recipe=_OF_OTHERS["masks"][1], evaluate=True),
    "MixUp, in lanes": feed_of(
        opened("parquet", "parquet_photos"), recipe=_RECIPES["MixUp"], lanes=2
    ),
    **_both({"on_error": (opened("images", "broken"), _BROKEN)}),
}

# A state holds each argument that is not at its default, by its name and in its normal form.
_ARGUMENTS = {
    "Resize": T.Resize([20], Image.BICUBIC, 40, None),
    "CenterCrop": T.CenterCrop([9]),
    "RandomResizedCrop": T.RandomResizedCrop(
        [9, 9], [0.2, 1], [1, 2], T.InterpolationMode.BICUBIC, None
    ),
    "RandomCrop": T.RandomCrop((9, 8), (1, 2, 3, 4), True, (1, 2, 3), "edge"),
    "ColorJitter": T.ColorJitter((0.5, 1), 0, (1, 2), (-0.1, 0.2)),
    "GaussianBlur": T.GaussianBlur(3, 1),
    "RandAugment": T.RandAugment(1, 2, 3, Image.BICUBIC, 7),
    "TrivialAugmentWide": T.TrivialAugmentWide(9, "bilinear", 7),
    "RandomErasing": T.RandomErasing(1, [0.1, 0.2], [1, 2], 5, True),
    "RandomChoice": T.RandomChoice((_FLIP, T.RandomApply((_FLIP,), 1)), np.array([0.5, 0.5])),
    "Compose": T.Compose([T.Compose([_FLIP]), Recipe(flip=True)]),
    "Normalize": T.Normalize(0.5, [0.25], np.float16, "CHW"),
    "MapRows": T.MapRows(_inverted, 2, True, {"label": "int64"}),
    "CutMix": T.CutMix(2, 5, "label"),
    "Views": T.Views(b=[], a=_FLIP),
}
DESCRIBED = {name: feed_of(photos, recipe=[_CROP, step]) for name, step in _ARGUMENTS.items()}
