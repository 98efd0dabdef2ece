import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pycocotools import mask as coco

import towerfeed
from tests.inputs.transforms.pictures import encoded, pictures
from towerfeed import DataError, Ragged
from towerfeed import transforms as T
from towerfeed.inputs.transforms.images.compose import SanitizeBoundingBoxes as Sanitize

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FLIP = T.RandomHorizontalFlip(1.0)
SIZES = [(100, 140), (130, 104), (120, 120), (101, 133)]
COUNTS = 3, 0, 1, 10  # objects in each image
BOXES = [np.float32([[2, 4, 12, 20], [30, 10, 50, 38]]), np.zeros((0, 4), np.float32)]


def first(source, recipe, **options):
    """Step 0, in the source's order."""
    feed = towerfeed.Feed(source, len(source), recipe=recipe, **{"seed": 1} | options)
    batch = next(feed.numpy())
    order = [row for row in batch["index"].argsort().tolist() if batch["mask"][row]]
    return {name: values[np.array(order)] for name, values in batch.items()}


def arrays(**columns):
    """Beside images of 40 x 52."""
    count = len(next(iter(columns.values())))
    return towerfeed.from_arrays({"image": pictures(count)} | columns)


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """COCO's files. Object n < 3 is a rectangle in channel n, with its middle as point 0.

    Points 1 and 2, the eyes, are to its right and left. Each third object is a crowd.
    """
    folder, rng = tmp_path_factory.mktemp("coco"), np.random.default_rng(0)
    images, notes = [], []
    for row, (size, count) in enumerate(zip(SIZES, COUNTS, strict=True)):
        pixels = np.zeros((*size, 3), np.uint8)
        for n in range(count):
            x, y, w, h = rng.integers([0, 0, 28, 28], [56, 56, 45, 45]).tolist()
            mask = np.zeros(size, np.uint8, "F")
            mask[y : y + h, x : x + w], pixels[y : y + h, x : x + w, n : n + 1] = 1, 255
            runs = {"size": size, "counts": coco.encode(mask)["counts"].decode()}
            polygons = [[x, y, x + w, y, x + w, y + h, x, y + h]]
            points = [(x + w / 2 + dx, y + h / 2, 2) for dx in (0, 3, -3)] + [(0, 0, 0)] * 14
            notes.append(
                {"id": len(notes), "image_id": row, "category_id": n, "iscrowd": int(n % 3 == 2)}
                | {"bbox": [x, y, w, h], "keypoints": np.ravel(points).tolist()}
                | {"segmentation": runs if n % 3 == 2 else polygons}
            )
        (folder / f"{row}.png").write_bytes(encoded(pixels))
        images.append({"id": row, "file_name": f"{row}.png", "height": size[0], "width": size[1]})
    names = ["nose", *(f"{side}_{n}" for n in "abcdefgh" for side in ("left", "right"))]
    classes = [{"id": n, "name": str(n), "keypoints": names} for n in range(max(COUNTS))]
    whole = {"images": images, "annotations": notes, "categories": classes}
    (folder / "notes.json").write_text(json.dumps(whole))
    return towerfeed.from_coco(folder, folder / "notes.json", masks=True, keypoints=True)


def random_chain(rng):
    steps = [
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(),
        T.Resize((110, 90), "nearest"),
        T.RandomResizedCrop(112, (0.5, 1), interpolation="nearest"),
        T.RandomCrop(96, 6, pad_if_needed=True),
        T.CenterCrop((90, 130)),
        T.Pad((3, 9, 0, 14)),
        T.ScaleJitter((128, 128), (0.7, 1.3), "nearest"),
        T.RandomShortestSize([90, 120], 150, "nearest"),
        T.RandomZoomOut(side_range=(1, 1.4)),
        T.RandomIoUCrop(0.7),
        T.RandomRotation(180),
        T.RandomRotation(50, expand=True),
        T.RandomAffine(30, (0.2, 0.2), (0.8, 1.2), 15),
        T.RandAugment(3, 12),
        T.RandAugment.timm("rand-m5-n3-p0.9", interpolation="nearest", fill=0),
        T.TrivialAugmentWide(),
        T.ColorJitter(0.5),
        Sanitize(),
    ]
    chain = [steps[at] for at in rng.integers(len(steps), size=4)]
    wrapped = [*chain[:2], T.RandomApply(chain[2]), T.RandomChoice([chain[3], FLIP])]
    return chain, wrapped if rng.random() < 0.4 else chain


def copy_image(row, rng):
    return row | {"copy": row["image"]}


@pytest.mark.parametrize("seed", range(40))
def test_a_painted_rectangle_stays_under_its_box_mask_and_points(painted, seed):
    chain, steps = random_chain(np.random.default_rng(seed))
    kinds = " ".join(type(step).__name__ for step in chain)
    recipe = [T.MapRows(copy_image), T.Compose([*steps, T.CenterCrop(128)], images="copy")]
    batch = first(painted, recipe, seed=seed)
    coloured, turned = "Augment" in kinds or "Color" in kinds, "Rot" in kinds or "Aff" in kinds
    assert coloured or np.array_equal(batch["image"], batch["copy"])
    names = "copy", "labels", "boxes", "masks", "keypoints"
    for image, *objects in zip(*(batch[name] for name in names), strict=True):
        for label, box, mask, points in zip(*objects, strict=True):
            if label > 2:
                continue
            assert np.array_equal(mask, image[..., label] // 255)
            y, x = np.nonzero(mask)
            if len(x) and (box[2:] > box[:2]).all():
                slack = np.array([x.min(), y.min(), x.max() + 1, y.max() + 1]) - box
                assert (slack * [1, 1, -1, -1] > -2.5).all()
                assert turned or "Augment" in kinds or np.abs(slack).max() < 2.5
            else:
                assert len(x) < 200 or "IoU" in kinds
            for x, y, _ in points[points[:, 2] > 0]:
                assert mask[max(0, int(y) - 2) :, max(0, int(x) - 2) :][:5, :5].any()
            assert not points[3:].any()


def test_any_batch_size_gives_the_same_objects(painted):
    recipe = [T.RandomAffine(40), T.RandomIoUCrop(), T.RandomCrop(64, pad_if_needed=True)]
    found = []
    for size in 1, 8:
        steps = towerfeed.Feed(painted, size, seed=2, recipe=[*recipe, Sanitize()]).numpy()
        batches = [next(steps) for _ in range(8 // size)]
        names = "boxes", "keypoints", "masks", "labels"
        found.append([np.concatenate([b[name].values for b in batches]) for name in names])
    assert all(map(np.array_equal, *found))


# Steps with no draws, by a library's module, and what torchvision 0.29 makes of BOXES[0].
FIXED = [
    (lambda t: t.RandomHorizontalFlip(1), [40, 4, 50, 20, 2, 10, 22, 38]),
    (lambda t: t.RandomVerticalFlip(1), [2, 20, 12, 36, 30, 2, 50, 30]),
    (lambda t: t.Resize((20, 78)), [3, 2, 18, 10, 45, 5, 75, 19]),
    (lambda t: t.CenterCrop((50, 30)), [0, 9, 1, 25, 19, 15, 30, 43]),
    (lambda t: t.Pad([1, 2, 3, 4]), [3, 6, 13, 22, 31, 12, 51, 40]),
    (lambda t: t.RandomRotation((90, 90), expand=True), [4, 40, 20, 50, 10, 2, 38, 22]),
    (lambda t: t.RandomRotation((30, 30)), [0, 13.14, 13.88, 32, 24.46, 0, 52, 33.59]),
    (lambda t: t.RandomAffine(0, None, (0.5, 0.5), (20, 20)), None),
]


@pytest.mark.parametrize(("step", "recorded"), FIXED[:-1])
def test_boxes_are_torchvisions_recorded_ones(step, recorded):
    boxes = first(arrays(boxes=BOXES), T.Compose(step(T), boxes="boxes"))["boxes"]
    assert boxes.lengths.tolist() == [2, 0] and boxes.values.dtype == np.float32
    np.testing.assert_allclose(boxes[0].ravel(), recorded, atol=0.01)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("step", [step for step, _ in FIXED])
def test_boxes_and_masks_are_torchvisions(step, box_format):
    v2, torch = (pytest.importorskip(name) for name in ("torchvision.transforms.v2", "torch"))
    tensors = pytest.importorskip("torchvision.tv_tensors")
    boxes = tensors.BoundingBoxes(BOXES[0], format="XYXY", canvas_size=(40, 52))
    boxes = v2.ConvertBoundingBoxFormat(box_format.upper())(boxes)
    masks = np.zeros((2, 40, 52), np.uint8)
    masks[0, 4:20, 2:12] = masks[1, 10:38, 30:50] = 1
    steps = v2.Compose([step(v2), v2.ClampBoundingBoxes()])
    _, *right = steps(torch.zeros(3, 40, 52), boxes, tensors.Mask(masks))
    source = arrays(boxes=[boxes.numpy(), BOXES[1]], masks=[masks, masks[:0]])
    batch = first(source, T.Compose(step(T), "image", "masks", "boxes", boxes.format))
    np.testing.assert_allclose(batch["boxes"][0], right[0], atol=1e-4)
    assert (batch["masks"][0] != right[1].numpy()).mean() < 0.01


@pytest.mark.parametrize(
    ("box_format", "given", "flipped"),
    [("xywh", [2, 4, 10, 60], [40, 4, 10, 36]), ("cxcywh", [7, 12, 10, 16], [45, 12, 10, 16])],
)
@pytest.mark.parametrize("shape", [(1, 4), (1, 1, 4)])
@pytest.mark.parametrize(("dtype", "after"), [("int16", "float32"), ("float64", "float64")])
def test_boxes_keep_their_format_and_shape(box_format, given, flipped, shape, dtype, after):
    source = arrays(b=np.array(given, dtype).reshape(shape))
    boxes = first(source, T.Compose(FLIP, boxes="b", box_format=box_format))["b"]
    assert (boxes.ravel().tolist(), boxes.shape, boxes.dtype) == (flipped, shape, after)


def test_padding_stays_and_a_box_that_was_cut_off_does_not_return_by_turning():
    steps = [T.CenterCrop(20), T.RandomRotation((45, 45))]
    source = arrays(b=np.float32([[[-1] * 4, [2, 12, 12, 28]]]))
    padding, box = first(source, T.Compose(steps, boxes="b"))["b"][0]
    assert padding.tolist() == [-1] * 4 and box[:2].tolist() == box[2:].tolist()


def test_a_mirror_swaps_left_and_right_and_two_do_not(painted):
    def eyes(*steps):
        points = first(painted, [*steps, T.CenterCrop(150)])["keypoints"].values
        return np.unique(points[:, 1, 0] - points[:, 2, 0]).tolist()

    assert eyes() == eyes(FLIP) == [6]
    assert eyes(T.RandomVerticalFlip(1)) == eyes(FLIP, T.RandomVerticalFlip(1)) == [-6]


@pytest.mark.parametrize(
    ("count", "pairs", "order"),
    [(17, None, [0, 2, 1]), (17, [], [0, 1, 2]), (3, None, [0, 1, 2]), (3, [(0, 2)], [2, 1, 0])],
)
def test_named_points_swap_by_their_pairs_and_lose_their_visibility_outside(count, pairs, order):
    points = np.zeros((1, count, 3), np.float32)
    points[0, :3] = [1, 5, 2], [20, 6, 1], [30, 7, 2]
    steps = [FLIP, T.CenterCrop((40, 44)), T.Pad((4, 0))]
    moved = first(arrays(p=points), T.Compose(steps, keypoints="p", keypoint_pairs=pairs))["p"]
    assert moved[0, :3].tolist() == np.array([[51, 5, 0], [32, 6, 1], [22, 7, 2]])[order].tolist()


def test_sanitizing_drops_an_object_from_every_column(painted):
    whole, kept = (first(painted, [T.CenterCrop(40), *more]) for more in ([], [Sanitize(4, 200)]))
    sides = whole["boxes"].values[:, 2:] - whole["boxes"].values[:, :2]
    large = (sides >= 4).all(1) & (sides.prod(1) >= 200)
    assert 0 < large.sum() < len(large)
    for name in "boxes", "labels", "crowd", "masks", "keypoints":
        assert np.array_equal(kept[name].values, whole[name].values[large])
        assert kept[name].lengths.tolist() == list(map(sum, Ragged(large, whole[name].offsets)))
    padded = first(painted, [T.CenterCrop(40), Sanitize(4, 200), T.PadSequences(multiple=1)])
    assert padded["masks"].shape == (4, kept["boxes"].lengths.max(), 40, 40)
    assert np.array_equal(padded["labels"] >= 0, padded["boxes_mask"])


def test_equally_many_boxes_become_ragged_when_some_are_dropped():
    masks = np.ones((2, 2, 40, 52), bool)
    source = arrays(b=np.stack([BOXES[0]] * 2), c=np.array([[5, 6]] * 2), m=masks)
    steps = [T.CenterCrop((44, 20)), Sanitize(labels_getter="c")]
    batch = first(source, T.Compose(steps, masks="m", boxes="b", objects="m"))
    assert batch["c"].values.tolist() == [6, 6] and batch["b"][1].tolist() == [[14, 12, 20, 40]]
    assert batch["m"].values.dtype == bool and batch["m"].values.sum((1, 2)).tolist() == [800] * 2


def test_hugging_faces_parquet_works_as_it_is(tmp_path):
    objects = [
        {"bbox": [[2.0, 4, 10, 16], [30, 10, 20, 28]], "category": [7, 8], "area": [160, 560]},
        {"bbox": [], "category": [], "area": []},
    ]
    images = [{"bytes": encoded(image), "path": None} for image in pictures(2)]
    pq.write_table(pa.table({"image": images, "objects": objects}), tmp_path / "a.parquet")
    source, steps = towerfeed.from_parquet(tmp_path), [T.CenterCrop((40, 20)), Sanitize()]
    named = {"boxes": "objects/bbox", "objects": "objects/category"}
    with pytest.warns(UserWarning, match=r"objects=\['objects/category', 'objects/area'\]"):
        batch = first(source, T.Compose(steps, box_format="xywh", **named))
    assert batch["objects/bbox"].values.tolist() == [[14, 10, 6, 28]]
    assert batch["objects/category"].values.tolist() == [8]
    with pytest.warns(UserWarning, match="box_format='xywh'"):
        first(source, T.Compose(FLIP, **named))
    with pytest.warns(UserWarning, match="boxes='objects/bbox'"):
        first(source, FLIP)


def test_decoded_masks_are_pycocotools(painted):
    stored = first(painted, None)["masks"]
    for row, size in enumerate(SIZES):
        masks = first(towerfeed.subset(painted, [row]), T.Decode())["masks"][0]
        assert masks.shape == (COUNTS[row], *size) and masks.dtype == np.uint8
        for mask, value in zip(masks, map(json.loads, stored[row]), strict=True):
            runs = value if "size" in value else coco.merge(coco.frPyObjects(value, *size))
            assert np.array_equal(mask, coco.decode(runs))


def same(row, rng):
    return row


def without_first(row, rng):
    return row | {n: row[n][1:] for n in ("boxes", "labels", "crowd", "masks", "keypoints")}


@pytest.mark.parametrize("before", [[], [T.Decode()], [T.Resize((70, 70))]])
def test_roles_outlive_functions_and_branches(painted, before):
    steps = [FLIP, T.CenterCrop(64)]
    right = first(painted, [*before, *steps])
    branch = T.RandomApply([T.MapRows(same), FLIP], 1.0)
    recipes = [
        ([*before, T.MapRows(same), *steps], 0),
        ([*before, T.MapRows(without_first), *steps], 1),
        ([*(before or [T.Decode()]), branch, steps[1]], 0),
    ]
    for recipe, skipped in recipes:
        batch = first(painted, recipe)
        for name in "boxes", "keypoints", "masks":
            wanted = np.concatenate([row[skipped:] for row in right[name]])
            np.testing.assert_allclose(batch[name].values, wanted, atol=1e-4)


def test_each_view_has_its_own_objects(painted):
    def count(row, rng):
        assert not any(name.endswith("_boxes") for name in row)
        return row | {"count": len(row["boxes"])}

    a, b = [FLIP, T.CenterCrop(90)], [T.CenterCrop(30), Sanitize()]
    views = T.Views(a=[T.MapRows(count), *a], a_b=[*b, T.MapRows(count)])
    batch = first(painted, [views, T.Compose(FLIP, key="a_b")])
    assert "boxes" not in batch and batch["a_count"].tolist() == list(COUNTS)
    assert batch["a_b_count"].tolist() == batch["a_b_boxes"].lengths.tolist()
    for view, steps in ("a", a), ("a_b", [*b, FLIP]):
        right = first(painted, steps)
        for name in "boxes", "labels", "masks", "keypoints":
            assert np.array_equal(batch[f"{view}_{name}"].values, right[name].values)


def test_named_boxes_keep_their_format_after_their_compose_and_in_views():
    source = arrays(b=np.float32([[2, 4, 10, 16]]))
    views = T.Views(a=[T.MapRows(same), FLIP])
    recipe = [T.Compose(views, boxes="b", box_format="xywh"), T.Compose(T.Pad(1), key="a")]
    assert first(source, recipe)["a_b"].tolist() == [[41, 5, 10, 16]]


def test_steps_on_another_picture_leave_the_objects_alone(painted):
    recipe = [T.MapRows(copy_image), T.Compose([FLIP, T.CenterCrop(8)], key="copy")]
    boxes = first(painted, recipe)["boxes"]
    assert np.array_equal(boxes.values, first(painted, None)["boxes"].values)


def test_a_larger_picture_shares_the_moves_but_not_the_colours():
    low = pictures(6)
    high = [encoded(image.repeat(3, 0).repeat(3, 1)) for image in low]
    source = towerfeed.from_arrays({"image": low, "high": high, "grey": low[..., 0]})
    moves = [T.RandomCrop(24, 4, fill=(9, 9, 9)), T.RandomVerticalFlip(), T.RandomHorizontalFlip()]
    moves += [T.RandomAffine((90, 90), (0.2, 0.2)), T.Resize(48, "nearest")]
    right = first(source.select(["image"]), moves)["image"]
    steps = [T.ColorJitter(0.5), *moves, T.Normalize()]
    batch = first(source, T.Compose(steps, images=["high", "grey"]))
    assert np.array_equal(batch["high"], right.repeat(3, 1).repeat(3, 2))
    assert np.array_equal(batch["grey"], right[..., :1]) and batch["image"].dtype == np.float32
    with pytest.raises(ValueError, match="Make the smaller picture the `key`"):
        first(source, T.Compose(moves, key="high", images=["image", "grey"]))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("b", np.float32([[0, 0, np.inf, 1]]), "'b' of row 9 .*not finite"),
        ("labels", np.arange(3), "'labels' of row 9 .*has 3 entries"),
        ("m", [b"[[0, 0, 9]"], "'m' of row 9 .*not the JSON"),
        ("pair", encoded(pictures(1, (40, 51))[0]), r"'pair' of row 9 .*\(40, 51\)"),
        ("pair", encoded(pictures(1)[0])[:200], "'pair' of row 9"),
    ],
    ids=range(5),
)
def test_a_bad_row_is_named_or_masked(name, value, message):
    columns = {"b": BOXES[0], "labels": np.arange(2), "m": [b"[]"] * 2}
    columns = {n: [rows] * 9 + [rows[:1]] for n, rows in columns.items()}
    columns["pair"] = [encoded(pictures(1)[0])] * 10
    columns[name][9] = value
    recipe = T.Compose([FLIP, Sanitize()], masks="m", boxes="b", images="pair")
    with pytest.raises(DataError, match=message):
        first(arrays(**columns), recipe)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        batch = first(arrays(**columns), recipe, on_error="mask")
    assert batch["index"].tolist() == list(range(9)) and batch["m"].values.shape == (18, 40, 52)


@pytest.mark.parametrize("step", [T.MixUp(), T.CutMix(), towerfeed.Recipe(flip=True)])
def test_steps_that_cannot_move_boxes_refuse_them(painted, step):
    with pytest.raises(ValueError, match="cannot take 'boxes'"):
        first(painted, [T.CenterCrop(8), step])


def test_a_recipe_that_moves_nothing_takes_boxes(painted):
    batch = first(painted, [T.CenterCrop(8), towerfeed.Recipe()])
    assert batch["boxes"].lengths.tolist() == list(COUNTS)


@pytest.mark.parametrize(
    ("name", "values", "advice"),
    [
        ("targets", BOXES, "boxes='targets'"),
        ("bbox", np.ones((2, 4), int), "boxes='bbox'"),
        ("landmarks", np.ones((2, 5, 2)), "keypoints='landmarks'"),
        ("pose", [np.ones((n, 17, 3)) for n in (1, 2)], "keypoints='pose'"),
    ],
)
@pytest.mark.parametrize("step", [FLIP, towerfeed.Recipe(flip=True)])
def test_what_looks_like_boxes_or_points_and_stays_behind_is_warned_of(name, values, advice, step):
    source = arrays(**{name: values, "checkpoint": np.ones((2, 4))})
    with pytest.warns(UserWarning, match=advice) as seen:
        first(source, step)
    assert len(seen) == 1
    first(source, T.Normalize())


def test_boxes_in_fractions_are_warned_of():
    with pytest.warns(UserWarning, match="between 0 and 1"):
        first(arrays(b=[boxes / 52 for boxes in BOXES]), T.Compose(FLIP, boxes="b"))


@pytest.mark.parametrize(
    ("steps", "named", "message"),
    [
        (FLIP, {"boxes": "c"}, r"'c' has rows of .* must be \[objects, 4\]"),
        (FLIP, {"keypoints": "b"}, r"must be \[..., 2\]"),
        (FLIP, {"boxes": "none"}, "Compose names 'none'"),
        (FLIP, {"boxes": ["b"]}, "boxes must be the name of a column"),
        (FLIP, {"boxes": "b", "box_format": "yxyx"}, "box_format"),
        (FLIP, {"boxes": "b", "masks": "b"}, "names 'b' twice"),
        (FLIP, {"keypoints": "c", "keypoint_pairs": [(0, 1), (1, 2)]}, "pairs of different"),
        (FLIP, {"keypoints": "c", "keypoint_pairs": [(0, 5)]}, "keypoint_pairs has"),
        (Sanitize(), {}, "needs the boxes"),
        (T.RandomIoUCrop(), {}, "needs the boxes"),
        (Sanitize(labels_getter="none"), {"boxes": "b"}, "names 'none'"),
        ([T.PadSequences(), Sanitize()], {"boxes": "b"}, "before PadSequences"),
    ],
)
def test_wrong_names_and_shapes_are_refused(steps, named, message):
    with pytest.raises(ValueError, match=message):
        first(arrays(b=BOXES, c=np.ones((2, 5, 3))), T.Compose(steps, **named))
