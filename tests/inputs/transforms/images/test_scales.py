"""The steps of detection recipes, held to their page, to Pillow and to torchvision."""

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from tests.inputs.transforms.images.test_geometry import cut
from tests.inputs.transforms.pictures import (
    SIZES,
    distance,
    explained,
    feed_of,
    files,
    opened,
    pages,
    pictures,
)
from towerfeed import transforms as T
from towerfeed.inputs.pictures import batch

pytestmark = pytest.mark.usefixtures("short_calls")
PAGE, FILES = pages(), files()
BOXES = [
    [[5, 5, 30, 40], [20, 10, 33, 25]],
    [[0, 0, 30, 41]],
    [],
    [[1, 1, 3, 3]],
    [[4, 4, 4, 9]],
    [],
]
BOXES = [np.array(boxes, np.float32).reshape(-1, 4) for boxes in BOXES]


def with_boxes(steps, count, images=FILES, boxes=BOXES, **options):
    recipe = T.Compose(steps, boxes="boxes")
    return feed_of(images, recipe, count, {"boxes": boxes}, **options)


def drawn(feed, step=0):
    return [row["draws"] for row in feed.explain(step)]


def test_the_page_gives_every_draw():
    steps = [
        T.RandomIoUCrop(),
        T.RandomZoomOut(p=0.7),
        T.ScaleJitter((90, 60)),
        T.RandomVerticalFlip(0.3),
        T.RandomShortestSize([10, 20, 30], 41),
        T.CenterCrop(8),
    ]
    rows = with_boxes(steps, 120).explain(1)
    for position, row in enumerate(rows, 120):
        u = [PAGE.draws(3, type(step).__name__, 0, position) for step in steps]
        size, boxes = SIZES[row["index"]], BOXES[row["index"]].tolist()
        crop = PAGE.random_iou_crop(u[0], *size, boxes)
        canvas = PAGE.random_zoom_out(u[1], *(size := crop[2:] if crop else size), p=0.7)
        size = PAGE.scale_jitter(u[2], *(canvas[2:] if canvas else size), (90, 60))
        right = {"crop": crop, "canvas": canvas, "size": size}
        right["vertical_flip"] = PAGE.happens(u[3], 0.3)
        right["size_2"] = PAGE.random_shortest_size(u[4], *size, [10, 20, 30], 41)
        assert row["draws"] == {name: value for name, value in right.items() if value is not None}
    assert 20 < sum("crop" in row["draws"] for row in rows) < 60


def test_the_stream_is_the_recorded_one():
    steps = [T.RandomZoomOut(), T.RandomIoUCrop(), T.ScaleJitter(64), T.RandomShortestSize([9, 30])]
    feed = with_boxes([*steps, T.RandomVerticalFlip(), T.CenterCrop(8)], 4, FILES[:2], BOXES[:2])
    assert [list(draws.values()) for draws in drawn(feed)] == [
        [[-13, -14, 106, 70], [2, 16, 77, 48], [97, 60], [14, 9], False],
        [[-23, -28, 95, 126], [0, 21, 91, 82], [14, 12], [10, 9], False],
        [[-142, -18, 297, 198], [127, 84], [45, 30], True],
        [[20, 27], [9, 12], True],
    ]


@pytest.mark.parametrize("flip_first", [False, True])
def test_large_scale_jitter_gives_pillows_pixels_in_one_pass(flip_first, monkeypatch):
    steps = [T.ScaleJitter(64, (0.3, 2)), T.RandomCrop(64, pad_if_needed=True)]
    steps.insert(0 if flip_first else 2, T.RandomHorizontalFlip())
    for index, out, draws in explained(feed_of(FILES, steps, 24)):
        way = -1 if draws["flip"] else 1
        image = opened(np.asarray(opened(FILES[index]))[:, :: way if flip_first else 1])
        right = cut(image.resize(draws["size"][::-1], Image.BILINEAR), draws["crop"])
        assert distance(out[:, :: 1 if flip_first else way], right) <= 2
    shapes, render = set(), batch.render

    def watched(images, geometry, out, **options):
        shapes.add((type(images[0]), *out.shape[1:]))
        return render(images, geometry, out, **options)

    monkeypatch.setattr(batch, "render", watched)
    drawn(feed_of(FILES, steps, 24))
    assert shapes == {(bytes, 64, 64, 3)}


def test_ssds_recipe_gives_pillows_pixels_and_keeps_the_boxes_whose_centres_it_holds():
    steps = [T.RandomZoomOut((1, 2, 3), (1, 2)), T.RandomIoUCrop(), T.Resize((30, 30))]
    feed, emptied = with_boxes(steps, 48), 0
    for (index, out, draws), boxes in zip(
        explained(feed), next(feed.numpy())["boxes"], strict=True
    ):
        top, left, height, width = draws.get("canvas", [0, 0, *SIZES[index]])
        canvas = Image.new("RGB", (width, height), (1, 2, 3))
        canvas.paste(opened(FILES[index]), (-left, -top))
        y, x, height, width = crop = draws.get("crop", [0, 0, height, width])
        assert distance(out, cut(canvas, crop).resize((30, 30), Image.BILINEAR)) <= 2
        right = (BOXES[index].reshape(-1, 2, 2) - (left + x, top + y)) * 30 / (width, height)
        held = (np.abs(right.mean(1) - 15) < 15).all(1)
        right = right.clip(0, 30).reshape(-1, 4) * held[:, None]
        np.testing.assert_allclose(boxes, right, atol=1e-4)
        emptied += (~held).sum()
    assert emptied


def test_a_crop_that_no_trial_can_give_leaves_the_image_whole():
    feed = with_boxes([T.RandomIoUCrop(sampler_options=[0.9], trials=2), T.Resize((8, 8))], 2,
                      FILES[2:4], BOXES[2:4])  # fmt: skip
    assert drawn(feed) == [{}, {}]
    with pytest.raises(ValueError, match=r"RandomIoUCrop.*boxes"):
        feed_of(FILES, [T.RandomIoUCrop(), T.Resize((8, 8))])


@pytest.mark.parametrize(
    ("step", "size"),
    [
        (T.ScaleJitter((104, 60)), (60, 78)),
        (T.RandomShortestSize([20, 60, 30]), (60, 78)),
        (T.RandomShortestSize([20, 60], 65), (50, 65)),
        (T.RandomZoomOut(p=1), (40, 52)),
        (T.RandomIoUCrop(), (40, 52)),
    ],
)
def test_evaluation_takes_the_scale_of_one_or_the_largest_size(step, size):
    for index, out, _ in explained(with_boxes(step, 6, pictures(), evaluate=True)):
        assert distance(out, opened(pictures()[index]).resize(size[::-1], Image.BILINEAR)) <= 2


FIXED = {
    "ScaleJitter": {"target_size": (100, 70), "scale_range": (1.1, 1.1)},
    "RandomShortestSize": {"min_size": 53, "max_size": 111},
    "RandomZoomOut": {"side_range": (1.3, 1.3), "p": 1},
}


def sizes_by(name, images):
    rows = feed_of(images, [getattr(T, name)(**FIXED[name]), T.CenterCrop(1)], len(images))
    rows = sorted(rows.explain(0), key=lambda row: row["index"])
    return [next(iter(row["draws"].values()))[-2:] for row in rows]


def test_fixed_parameters_give_the_sizes_that_torchvision_gave():
    assert {name: sizes_by(name, FILES) for name in FIXED} == {
        "ScaleJitter": [[77, 102], [77, 51], [77, 77], [46, 109], [77, 28], [77, 78]],
        "RandomShortestSize": [[53, 70], [79, 53], [53, 53], [46, 111], [111, 40], [53, 54]],
        "RandomZoomOut": [[78, 104], [97, 65], [83, 83], [53, 126], [116, 42], [62, 63]],
    }


@pytest.mark.parametrize("name", FIXED)
def test_torchvision_has_the_same_sizes(name):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    images = files(np.random.default_rng(0).integers(10, 120, (200, 2)).tolist())
    theirs = [getattr(v2, name)(**FIXED[name])(opened(image)).size for image in images]
    assert sizes_by(name, images) == [[height, width] for width, height in theirs]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ScaleJitter", [(90, 50)]),
        ("RandomShortestSize", [[20, 30, 70], 80]),
        ("RandomZoomOut", [0, (1, 4), 1]),
        ("RandomIoUCrop", []),
    ],
)
def test_torchvision_has_the_same_distribution(name, arguments):
    v2, torch = (pytest.importorskip(name) for name in ("torchvision.transforms.v2", "torch"))
    boxes = pytest.importorskip("torchvision.tv_tensors").BoundingBoxes
    inputs = [opened(FILES[0]), boxes(BOXES[0], format="XYXY", canvas_size=SIZES[0])]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        made = [getattr(v2, name)(*arguments).make_params(inputs) for _ in range(600)]

    def numbers(size=None, padding=None, **crop):
        if padding:
            left, top, right, bottom = padding
            return [-top, -left, 60 + top + bottom, 80 + left + right]
        return size or [crop.get(key, -1) for key in ("top", "left", "height", "width")]

    feed = with_boxes([getattr(T, name)(*arguments), T.CenterCrop(1)], 3000, FILES[:1], BOXES[:1])
    ours = [next(iter(draws.values()), [-1] * 4) for draws in drawn(feed)]
    assert stats.ks_2samp(ours, [numbers(**each) for each in made]).pvalue.min() > 1e-3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.ScaleJitter(8, (2, 1)), "scale_range"),
        (lambda: T.RandomShortestSize([]), "min_size"),
        (lambda: T.RandomShortestSize([8, 0.5]), "min_size"),
        (lambda: T.RandomZoomOut(side_range=(0.5, 2)), "side_range"),
        (lambda: T.RandomIoUCrop(max_scale=2), "max_scale"),
        (lambda: T.RandomIoUCrop(sampler_options=[]), "sampler_options"),
        (lambda: T.Pad(-1), "padding"),
        (lambda: T.RandomResizedCrop(8, crop_pct=95), "crop_pct"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
