import io

import numpy as np
import pytest
from PIL import Image

import towerfeed
from tests.annotated_files import write_coco
from tests.builders import png, rows, save
from towerfeed import Feed, Recipe, from_arrays
from towerfeed import transforms as T

IMAGES, LABELS = rows(4, (10, 12, 3))
MEAN, STD = (0.1, 0.5, 0.9), (0.2, 0.3, 0.1)


def drawn(figure):
    return [np.asarray(axes.images[0].get_array()) for axes in figure.axes if axes.images]


def titles(figure):
    return [axes.get_title() for axes in figure.axes]


@pytest.mark.parametrize(
    "recipe",
    [
        None,
        Recipe(layout="flat"),
        Recipe(layout="CHW", mean=MEAN, std=STD),
        Recipe(normalize=None),
        T.Normalize(MEAN, STD, "bfloat16", "CHW"),
        [T.Compose([T.Normalize(MEAN, STD, "float16")])],
    ],
)
def test_each_layout_and_normalisation_is_drawn_in_its_true_colours(recipe):
    feed = Feed(from_arrays({"image": IMAGES, "label": LABELS}), 4, 2, seed=3, recipe=recipe)
    figure, index = feed.show(5), next(feed.numpy(5))["index"]
    np.testing.assert_allclose(drawn(figure), IMAGES[index] / 255, atol=0.01)
    assert titles(figure) == [f"class {LABELS[row]}\nrow {row}" for row in index]
    assert [axes.get_ylabel() for axes in figure.axes] == ["tower 0", "", "tower 1", ""]
    assert figure.get_suptitle() == "step 5"


def test_grey_deep_and_stereo_images_are_drawn():
    grey = IMAGES[..., 0] / 255
    cases = [
        (IMAGES[..., 0], grey),
        (IMAGES[..., :1].astype(np.uint16) * 257, grey),
        (IMAGES[..., 0] > 99, IMAGES[..., 0] > 99),
        (np.stack([grey, 1 - grey], 1), np.concatenate([grey, 1 - grey], 2)),
    ]
    for stored, right in cases:
        figure = Feed(from_arrays({"x": stored}), 4, evaluate=True).show()
        np.testing.assert_allclose(drawn(figure), np.stack([right] * 3, 3), atol=0.01)


@pytest.fixture
def photos(tmp_path):
    for row, name in enumerate(["$\\bad{$/$x^$", "cat/b", "cat/c"]):
        save(tmp_path / f"photos/{name}.png", png(IMAGES[row, row:]))
        mask = np.zeros((10 - row, 12), np.uint8)
        mask[:, :4], mask[:, 4:8] = 255, 1 + row
        save(tmp_path / f"masks/{name}.png", png(mask))
    return towerfeed.from_images(tmp_path / "photos", masks=tmp_path / "masks")


def test_files_are_drawn_with_their_names_and_masks_and_names_stay_text(photos):
    figure = Feed(photos, 4, evaluate=True).show()
    names = ["$\\bad{$\nrow 0\n$x^$.png", "cat\nrow 1\nb.png", "cat\nrow 2\nc.png", "padding"]
    assert titles(figure)[:4] == names
    pictures = drawn(figure)
    for row, (image, mask) in enumerate(zip(pictures[:3], pictures[3:], strict=True)):
        np.testing.assert_allclose(image, IMAGES[row, row:] / 255, atol=1e-6)
        tint = ((mask - 0.4 * image) / 0.6).round(3)
        assert (tint[:, :4] == 1).all() and not tint[:, 8:].any()
        assert np.ptp(tint[:, 4:8], axis=(0, 1)).max() < 0.01 < np.ptp(tint[0, 4])
    figure.savefig(io.BytesIO(), format="png", dpi=20)


def test_a_bad_file_is_named_in_its_place(photos):
    Image.fromarray(IMAGES[0]).save(photos.paths[1], "JPEG")
    with open(photos.paths[1], "r+b") as file:
        file.truncate(300)
    source = towerfeed.from_images(photos.paths)
    assert Feed(source, 3, evaluate=True).show().axes[1].texts[0].get_text() == "unreadable"
    with pytest.warns(UserWarning, match="b.png"):
        figure = Feed(source, 3, evaluate=True, recipe=T.CenterCrop(4), on_error="mask").show()
    assert titles(figure)[1] == "masked\nrow 1\nb.png"


def test_a_large_step_is_cut_and_each_row_keeps_its_own_file(photos):
    feed = Feed(towerfeed.from_images(photos.paths), 60, 3, seed=1, lanes=4)
    figure, rows = feed.show(2), feed.explain(2)
    assert figure.get_suptitle() == "step 2: 12 of 20 rows a tower"
    shown = [row for start in (0, 20, 40) for row in rows[start : start + 12]]
    assert titles(figure) == [f"row {r['index']}\n{r['origin'].split('/')[-1]}" for r in shown]


def test_soft_labels_give_their_shares():
    labels = np.array([[0.25, 0, 0.75], [0, 1, 0]], np.float32)
    figure = Feed(from_arrays({"image": IMAGES[:2], "label": labels}), 2, evaluate=True).show()
    assert titles(figure) == ["2 75%\n0 25%\nrow 0", "class 1\nrow 1"]


def test_showing_leaves_the_feeds_stats_alone_and_says_when_there_is_nothing_to_draw():
    feed = Feed(from_arrays({"image": IMAGES}), 1, evaluate=True)
    list(feed)
    feed.show()
    assert feed.stats()["steps"] == 4
    with pytest.raises(ValueError, match="past this evaluation's 4 steps"):
        feed.show(4)
    table = from_arrays({"boxes": np.zeros((2, 9, 4)), "text": ["a", "b"]})
    with pytest.raises(ValueError, match=r"nothing to draw.*boxes: float64 \[9, 4\]"):
        Feed(table, 2, seed=0).show()


def test_each_view_gets_a_line_and_each_mask_lies_over_its_own_view(photos):
    views = T.Views(a=T.CenterCrop(8), b=[T.CenterCrop(8), T.RandomHorizontalFlip(1)])
    feed = Feed(photos, 1, seed=0, recipe=T.Compose(views, masks="segmentation"))
    figure = feed.show()
    names = [axes.get_ylabel().split("\n")[1][:3] for axes in figure.axes]
    assert names == ["a", "b", "a_s", "b_s"]
    a, b, mask_a, mask_b = drawn(figure)
    np.testing.assert_array_equal([a, mask_a], [b[:, ::-1], mask_b[:, ::-1]])


@pytest.mark.parametrize("recipe", [None, [T.RandomHorizontalFlip(1.0), T.PadSequences()]])
def test_boxes_points_and_instance_masks_are_drawn_where_they_are(tmp_path, recipe):
    source = towerfeed.from_coco(*write_coco(tmp_path), masks=True, keypoints=True)
    feed = Feed(towerfeed.subset(source, [0]), 1, seed=1, recipe=recipe)
    (axes,), width = feed.show().axes, source.read([0])["original_size"][0, 1]

    def mirrored(x):
        return width - np.array(x) if recipe else np.array(x)

    x, y = axes.lines[0].get_data()
    assert len(axes.lines) == 2 and (set(x), set(y)) == (set(mirrored([8, 24])), {4, 16})
    assert [text.get_text() for text in axes.texts] == ["cat", "zebra"]
    assert set(axes.collections[0].get_offsets()[:, 0]) == set(mirrored([9, 10]))
    painted = np.asarray(axes.images[1].get_array())[4:, :: -1 if recipe else 1, 3] > 0
    assert painted[:12, 8:24].all() and painted.sum() == 12 * 16
    feed.show().savefig(io.BytesIO())
