"""Steps as users meet them: through every view, and in the examples."""

import numpy as np
import pytest

from tests import tensors, warm
from tests.builders import save
from tests.inputs.transforms.pictures import SIZES, encoded, feed_of, files, picture
from tests.warm import python
from towerfeed import transforms as T


@pytest.mark.parametrize("evaluate", [False, True])
def test_every_view_gives_the_same_rows_in_bfloat16(evaluate):
    images = [*files(), b"broken"]
    masks = [encoded(picture(0, size)[..., 0]) for size in [*SIZES, (1, 1)]]
    steps = [
        T.RandomResizedCrop(12),
        T.RandAugment(),
        T.Normalize(0.5, 0.25, "bfloat16", "CHW"),
        T.RandomErasing(),
        T.CutMix(1, 7),
    ]
    mixing = T.RandomApply([T.MixUp(1, 7)])
    recipe = [
        T.Compose(steps, masks="m"),
        mixing,
        T.MapRows(lambda r, rng: r | {"u": rng.random()}),
    ]
    columns, options = {"label": np.arange(7), "m": masks}, {"num_gpus": 2, "on_error": "mask"}
    with pytest.warns(UserWarning, match="row 6"):
        feed = feed_of(images, recipe, 6, columns, evaluate=evaluate, **options)
        right = tensors.joined(step for step, _ in zip(feed.numpy(), range(2), strict=False))
        views = [
            tensors.take(feed, 2),
            tensors.take_towers(feed, 2),
            tensors.take_replicas(feed, tensors.mirrored(2), 2),
        ]
        x, y, *_ = next(iter(feed.keras()))
    assert right["image"].dtype.name == "bfloat16" and 0 in right["mask"]
    for view in views:
        assert view.keys() == right.keys()
        for name, values in right.items():
            assert view[name].dtype == values.dtype and np.array_equal(view[name], values), name
    real = right["mask"][:6] > 0 if len(x) < 6 else slice(None)
    assert np.array_equal(x, np.moveaxis(right["image"][:6][real], 1, 3))
    assert np.array_equal(y, right["label"][:6][real])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for row in range(8):
        for name, tint in (("red", (1, 0.2, 0.2)), ("blue", (0.2, 0.2, 1))):
            pixels = ((picture(row, (30 + row, 40)) / 2 + 128) * tint).astype(np.uint8)
            for place in [f"train/{name}/", f"images/{name}", *[f"val/{name}/"] * (row < 3)]:
                save(root / f"{place}{row}.jpg", encoded(pixels, "JPEG"))
            save(root / f"masks/{name}{row}.png", encoded(pixels[..., 1] % 3))
    return root


def test_the_classifier_example_learns_on_two_towers_and_resumes(folder, tmp_path):
    def run(epochs):
        paths = f"--train={folder}/train", f"--test={folder}/val", f"--checkpoint_dir={tmp_path}"
        sizes = "--size=16", "--batch_size=2", "--num_gpus=2", f"--epochs={epochs}"
        return warm.python("examples/photo_classifier.py", *paths, *sizes)[0]

    assert "Epoch 3/3" in run(3)
    out = run(3)
    assert "Epoch" not in out and "test accuracy 1.0000 on 6 examples" in out


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("--recipe=modern --photos=D/train", "image bfloat16 (8, 3, 224, 224)"),
        ("--recipe=views --photos=D/images", "second float32 (8, 224, 224, 3)"),
        ("--recipe=dino --photos=D/images", "local_7 float32 (8, 96, 96, 3)"),
        (
            "--recipe=segmentation --photos=D/images --masks=D/masks",
            "segmentation uint8 (8, 480, 480)",
        ),
    ],
)
def test_the_recipes_example_prints_a_batch(folder, flags, line):
    arguments = [flag.replace("=D", f"={folder}") for flag in flags.split()]
    assert line in python("examples/photo_recipes.py", *arguments)[0].splitlines()
