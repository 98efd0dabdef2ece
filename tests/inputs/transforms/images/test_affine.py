"""Turns and affine maps, held to Pillow, and to torchvision where it is installed."""

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from tests.inputs.transforms.pictures import explained, feed_of, opened, pages, pictures, ramps
from towerfeed import transforms as T

pytestmark = pytest.mark.usefixtures("short_calls")
PAGE, IMAGES, FILL = pages(), pictures(size=(37, 52)), (9, 80, 200)
AFFINE = {
    "degrees": (-20, 50),
    "translate": (0.1, 0.3),
    "scale": (0.6, 1.5),
    "shear": (5, 9, -8, 3),
}


def share_that_differs(ours, right):
    assert ours.shape == np.shape(right)
    return (np.abs(ours.astype(int) - right).max(2) > 1).mean()


def one(image, step):
    [(_, out, _)] = explained(feed_of(image[None], step, 1))
    return out


@pytest.mark.parametrize("kind", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("center", [None, (10, 30.5)])
def test_a_turn_is_pillows(kind, center):
    step, kind = (
        T.RandomRotation(180, kind, center=center, fill=FILL),
        Image.Resampling[kind.upper()],
    )
    for position, (index, out, draws) in enumerate(explained(feed_of(IMAGES, step))):
        angle = PAGE.random_rotation(PAGE.draws(3, "RandomRotation", 0, position), (-180, 180))
        right = opened(IMAGES[index]).rotate(angle, kind, center=center, fillcolor=FILL)
        assert draws == {"angle": angle} and share_that_differs(out, right) < 0.002


@pytest.mark.parametrize("angle", [0, 90, -90, 180, 450, 13.5, -100, 45])
@pytest.mark.parametrize("center", [None, (10.25, 30.25)])
def test_an_expanding_turn_has_pillows_size_and_pixels(angle, center):
    out = one(IMAGES[0], T.RandomRotation((angle, angle), expand=True, center=center, fill=FILL))
    right = opened(IMAGES[0]).rotate(angle, expand=True, center=center, fillcolor=FILL)
    assert share_that_differs(out, right) < 0.002


def forward(angle, right, down, scale, across, along, centre):
    """As a product: shear along x, then along y, scale, turn and shift."""
    turn, (x, y) = np.radians(angle), np.tan(np.radians([across, along]))
    linear = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]) * scale
    linear = linear @ [[1, 0], [-y, 1]] @ [[1, -x], [0, 1]]
    return np.vstack([np.c_[linear, centre - linear @ centre + (right, down)], [0, 0, 1]])


@pytest.mark.parametrize("center", [None, (3, 4)])
def test_an_affine_map_is_the_product_of_its_parts(center):
    step = T.RandomAffine(**AFFINE, interpolation="bilinear", fill=FILL, center=center)
    for position, (index, out, draws) in enumerate(explained(feed_of(IMAGES, step))):
        drawn = PAGE.random_affine(PAGE.draws(3, "RandomAffine", 0, position), 37, 52, **AFFINE)
        terms = np.linalg.inv(forward(*drawn, center or (26, 18.5))).ravel()[:6]
        right = opened(IMAGES[index]).transform((52, 37), 0, terms, Image.BILINEAR, fillcolor=FILL)
        assert draws == {"affine": drawn} and share_that_differs(out, right) < 0.002


def test_an_affine_map_gives_pixels_that_torchvision_gave():
    out = one(ramps(), T.RandomAffine((20, 20), scale=(1.3, 1.3), shear=(10, 10, -25, -25)))
    assert out[::6, ::8, 0].tolist() == [
        [199, 136, 96, 0],
        [118, 209, 139, 124],
        [69, 120, 221, 161],
        [0, 24, 124, 24],
    ]


def test_the_stream_is_the_recorded_one():
    rows = feed_of(IMAGES, [T.RandomRotation(30), T.RandomAffine(**AFFINE)], 2).explain(0)
    found = [np.round([r["draws"]["angle"], *r["draws"]["affine"]], 3).tolist() for r in rows]
    assert found == [
        [11.414, 15.673, -5, 7, 0.66, 7.685, -3.038],
        [-26.531, 2.611, -3, -1, 1.013, 8.147, 2.458],
    ]


def test_evaluation_skips_them():
    recipe = [T.RandomRotation(30, expand=True), T.RandomAffine(**AFFINE)]
    assert np.array_equal(next(feed_of(IMAGES, recipe, 6, evaluate=True).numpy())["image"], IMAGES)


@pytest.mark.parametrize("shear", [12, (3, 20), (5, 9, -8, 3)])
def test_torchvision_has_the_same_pixels_and_distribution(shear):
    v2, torch = (pytest.importorskip(name) for name in ("torchvision.transforms.v2", "torch"))
    options = AFFINE | {"shear": shear}
    rows = explained(feed_of(IMAGES, T.RandomAffine(**options), 600))
    for index, out, draws in rows[:20]:
        angle, right, down, scale, *shears = draws["affine"]
        theirs = v2.functional.affine(opened(IMAGES[index]), angle, [right, down], scale, shears)
        assert share_that_differs(out, theirs) < 0.002
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        made = [v2.RandomAffine(**options).make_params([opened(IMAGES[0])]) for _ in rows]
    theirs = [np.hstack(list(each.values())) for each in made]
    assert stats.ks_2samp([draws["affine"] for *_, draws in rows], theirs).pvalue.min() > 1e-3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.RandomRotation(-5), "degrees"),
        (lambda: T.RandomRotation(5, "lanczos"), "interpolation"),
        (lambda: T.RandomRotation(5, center=3), r"center must be \(x, y\)"),
        (lambda: T.RandomAffine(0, translate=(0.5, 2)), "translate"),
        (lambda: T.RandomAffine(0, scale=(0, 1)), "scale"),
        (lambda: T.RandomAffine(0, shear=90), "shear"),
        (lambda: T.RandomAffine(0, shear=(1, 2, 3)), "shear"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
