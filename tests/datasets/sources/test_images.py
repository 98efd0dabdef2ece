import numpy as np
import pytest
from PIL import Image

import towerfeed
from tests.builders import png, rows, save
from tests.support import assert_same, everything
from towerfeed import DataError

IMAGES, _ = rows(3, (4, 6, 3))


def test_class_folders_are_read_in_order_without_what_desktops_leave(tmp_path):
    for name, image in zip(["cat/a.PNG", "cat/more/b.png", "dog/a.jpg"], IMAGES, strict=True):
        save(tmp_path / name, png(image))
    strays = [".DS_Store", "cat/._a.png", "cat/Thumbs.db", "__MACOSX/cat/a.png", "LICENSE.txt"]
    for name in [*strays, ".ipynb_checkpoints/a.png", "dog/desktop.ini", "dog/notes.txt"]:
        save(tmp_path / name, b"no picture")
    source = towerfeed.from_images(tmp_path, (4, 6))
    assert source.classes == ["cat", "dog"]
    assert_same(everything(source), {"image": IMAGES, "label": [0, 0, 1]})
    relabelled = towerfeed.from_images(tmp_path, 4, classes=["ant", "cat", "dog"])
    assert everything(relabelled)["label"].tolist() == [1, 1, 2]


def test_grey_deep_transparent_and_rotated_pictures_become_upright_rgb(tmp_path):
    grey = IMAGES[0, ..., :1]
    save(tmp_path / "c/0.png", png(grey[..., 0]))
    save(tmp_path / "c/1.png", png(grey[..., 0].astype(np.uint16) * 257))
    save(tmp_path / "c/2.png", png(np.dstack([grey, grey, grey, IMAGES[1, ..., 0]])))
    exif = Image.Exif()
    exif[0x0112] = 6  # "Turn it clockwise."
    Image.fromarray(np.rot90(grey[..., 0])).save(tmp_path / "c/3.png", exif=exif)
    found = everything(towerfeed.from_images(tmp_path, (4, 6)))["image"]
    np.testing.assert_array_equal(found, np.broadcast_to(grey, (4, 4, 6, 3)))


def test_a_broken_picture_or_a_folder_without_classes_is_named(tmp_path):
    save(tmp_path / "cat/a.png", png(IMAGES[0])[:-40])
    with pytest.raises(DataError, match=r"cat/a\.png is not a readable image"):
        towerfeed.Feed(towerfeed.from_images(tmp_path, 4), seed=0)
    with pytest.raises(DataError, match="cat has no images in sub-folders"):
        towerfeed.from_images(tmp_path / "cat", 4, classes=["cat"])
