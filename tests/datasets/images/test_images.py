import contextlib
import io
import os
import struct
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import towerfeed
from tests.builders import png, rows, save
from tests.contract import check_source
from tests.support import assert_same, everything
from towerfeed import DataError
from towerfeed import transforms as T
from towerfeed.inputs.pictures import picture
from towerfeed.inputs.sources.access import How

IMAGES, _ = rows(3, (4, 6, 3))
SUFFIXES = ["jp2", "jpe", "jpg", "mpo", "pnm"]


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


def fill(folder, *names):
    """A picture of its own under each name."""
    for number, name in enumerate(names):
        save(folder / name, png(np.full((4, 6, 3), number, np.uint8)))
    return folder


def names(source, folder):
    return [os.path.relpath(path, folder) for path in source.paths]


def ink():
    """Black on a transparent ground."""
    return np.dstack([np.zeros((4, 6, 3), np.uint8), IMAGES[0, ..., 0]])


def test_without_a_size_files_stay_encoded_and_keep_the_contract(tmp_path):
    files = [f"{kind}/{n}.{suffix}" for kind in "ab" for n in range(2) for suffix in SUFFIXES]
    source = towerfeed.from_images(fill(tmp_path, *files))
    assert (names(source, tmp_path), source.access.how) == (files, How.ROWS)
    assert source.origin(3) == str(tmp_path / files[3])
    right = {"image": [(tmp_path / f).read_bytes() for f in files], "label": [0] * 10 + [1] * 10}
    check_source(source, right)
    with pytest.warns(UserWarning, match=r"16 file\(s\) of type \.jp2, .*Leave out `size`"):
        assert names(towerfeed.from_images(tmp_path, 4), tmp_path) == files[2::5]


def test_a_real_folder_gives_its_files_bytes(shared):
    source = towerfeed.from_images(shared / "photos")
    assert (len(source), len(source.classes)) == (250, 148)
    assert source.row_bytes == pytest.approx(111_149, rel=0.2)
    assert everything(source)["image"].tolist() == [Path(p).read_bytes() for p in source.paths]


@pytest.mark.parametrize("size", [None, 4])
def test_labels_are_read_without_opening_an_image(tmp_path, size):
    source = towerfeed.from_images(fill(tmp_path, "a/0.png", "b/1.png"), size)
    os.remove(source.paths[1])
    assert source.read_columns(["label"])["label"].tolist() == [0, 1]
    with pytest.raises(FileNotFoundError, match=r"b/1\.png does not exist any more"):
        source.read([1])
    os.mkdir(source.paths[1])
    with pytest.raises(IsADirectoryError, match=r"b/1\.png"):
        source.read([1])


def test_the_fingerprint_follows_names_labels_and_sizes_but_not_the_folder(tmp_path):
    def of(name, *files, **options):
        return towerfeed.from_images(fill(tmp_path / name, *files), **options).fingerprint

    first = of("one", "a/\xe9.png", "b/1.png")
    assert first == of("two/more", "a/e\u0301.png", "b/1.png")
    others = {of("3", "a/x.png", "b/1.png"), of("one", classes=["a", "c", "b"])}
    save(tmp_path / "one/b/1.png", png(IMAGES[0]))
    assert len({first, *others, of("one"), of("one", background=(0, 0, 0))}) == 5


@pytest.mark.parametrize("size", [None, 4])
def test_a_flat_folder_has_no_label(tmp_path, size):
    save(tmp_path / "notes/a.txt", b"")
    source = towerfeed.from_images(fill(tmp_path, "b.png", "a.png"), size)
    assert (list(source.schema), source.classes) == (["image"], None)
    assert names(source, tmp_path) == ["a.png", "b.png"]
    with (
        pytest.warns(UserWarning, match=r"2 image\(s\), such as .*a\.png, lie beside"),
        pytest.warns(UserWarning, match="notes has no images"),
    ):
        assert len(towerfeed.from_images(fill(tmp_path, "cat/c.png"), size)) == 1


def test_a_list_keeps_its_order_whatever_holds_the_paths(tmp_path, monkeypatch):
    files = [f"{n}.any" for n in range(70, 0, -1)]
    monkeypatch.chdir(fill(tmp_path, *files))
    encoded = [name.encode() for name in files]
    for given in (files, map(Path, files), np.array(files), np.array(encoded, object), encoded):
        source = towerfeed.from_images(given)
        assert (names(source, tmp_path), list(source.schema)) == (files, ["image"])
    with pytest.raises(FileNotFoundError, match=r"x\.png does not exist, like 1 more of the 72"):
        towerfeed.from_images([*files, "x.png", "y.png"])


@pytest.mark.parametrize(
    ("labels", "classes", "right", "right_classes"),
    [
        (["dog", "cat", "dog"], None, [1, 0, 1], ["cat", "dog"]),
        (np.array([b"\xc3\xa9", b"e\xcc\x81", b"z"]), None, [1, 1, 0], ["z", "\xe9"]),
        (("b", "a", "b"), np.array(["b", "x", "a"]), [0, 2, 0], ["b", "x", "a"]),
        (np.array([7, 2**40, -1]), None, [7, 2**40, -1], None),
        ([1, 0, 1], ["no", "yes"], [1, 0, 1], ["no", "yes"]),
        ([0.5, 20240101.0, 1], None, [0.5, 20240101, 1], None),
        ([[0, 1], [1, 1], [0, 0]], None, [[0, 1], [1, 1], [0, 0]], None),
    ],
)
def test_names_are_numbered_and_numbers_are_kept(tmp_path, labels, classes, right, right_classes):
    paths = sorted(fill(tmp_path, "a", "b", "c").iterdir())
    source = towerfeed.from_images(paths, labels=labels, classes=classes)
    assert (everything(source)["label"].tolist(), source.classes) == (right, right_classes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [1]}, "2 files but 1 labels"),
        ({"labels": "ab"}, "must be a list"),
        ({"labels": ["a", ""]}, r"b\.png has the label ''"),
        ({"labels": ["a", 1]}, r"b\.png has the label 1"),
        ({"labels": [1, np.nan]}, r"b\.png has the label nan"),
        ({"labels": [1, 2], "classes": ["x", "y"]}, r"b\.png has the label 2.*count from 0"),
        ({"labels": ["a", "b"], "classes": ["a"]}, r"\['b'\], which `classes` lacks"),
        ({"labels": ["a", "a"], "classes": ["a", "a"]}, "'a' twice"),
        ({"labels": [[1], [1, 2]]}, "several lengths"),
        ({"labels": [[1], [None]]}, r"b\.png has \[None\]"),
        ({"masks": {"a.png", "b.png"}}, "A set has no order"),
        ({"classes": 2}, "list of names"),
        ({"classes": ["a"]}, "needs `labels`"),
        ({"channels": 1}, "needs `size`"),
        ({"background": "white"}, r"\(red, green, blue\)"),
        ({"background": (1.0, 1.0, 1.0)}, "integer from 0 to 255"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        towerfeed.from_images(sorted(fill(tmp_path, "a.png", "b.png").iterdir()), **options)


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("target", ["nothing", "b"])
def test_a_dangling_class_link_is_an_error(tmp_path, size, target):
    (fill(tmp_path, "a/0.png", "c/1.png") / "README.md").symlink_to("nothing")
    assert towerfeed.from_images(tmp_path, size).classes == ["a", "c"]
    (tmp_path / "b").symlink_to(target)
    for classes in (None, ["a", "b", "c"]):
        with pytest.raises(FileNotFoundError, match="/b is a link to nothing"):
            towerfeed.from_images(tmp_path, size, classes=classes)
    (tmp_path / "b").rename(tmp_path / "c/more")
    with pytest.warns(UserWarning, match="c/more is a link to nothing"):
        towerfeed.from_images(tmp_path, size)


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(
    ("link", "target"), [("a/up", "."), ("a/up", ".."), ("a/up", "../.."), ("self", ".")]
)
def test_a_link_loop_repeats_no_image(tmp_path, size, link, target):
    fill(tmp_path, "set/a/0.png", "elsewhere/1.png")
    (tmp_path / "set/b").symlink_to("../elsewhere")
    (tmp_path / "set" / link).symlink_to(target)
    with pytest.warns(UserWarning, match=f"{link} leads back"):
        source = towerfeed.from_images(tmp_path / "set", size)
    assert (names(source, tmp_path / "set"), source.classes) == (["a/0.png", "b/1.png"], ["a", "b"])


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("test train", "test, train in .* have become classes"),
        ("Training validation extra", "Training, validation in"),
        ("train2017 val2017", "have become classes"),
        ("0 1 2 10", r"'10' has the label 2.*classes=\['0', '1', '2', \.\.\.\]"),
        ("c9 c10", "'c10' has the label 0"),
        ("e\u0301 f", "the Unicode form that a Mac saves"),
        ("bus train", None),
        ("01 02 10", None),
        ("a e\u0301", None),
    ],
)
def test_classes_that_look_like_a_mistake_warn_unless_they_are_given(tmp_path, folders, message):
    fill(tmp_path, *(f"{name}/0.png" for name in folders.split()))
    with warnings.catch_warnings(action="error"):
        towerfeed.from_images(tmp_path, 4, classes=folders.split())
        with pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext():
            assert towerfeed.from_images(tmp_path, 4).classes == sorted(folders.split())


def test_names_from_a_mac_give_the_same_labels_and_order(tmp_path):
    files = ["f/f.png", "f/\xe9.png", "\xe9/a.png"]
    fill(tmp_path / "mac", *(unicodedata.normalize("NFD", name) for name in files))
    here, mac = map(towerfeed.from_images, (fill(tmp_path / "here", *files), tmp_path / "mac"))
    assert_same(everything(here), everything(mac))
    assert here.classes == mac.classes == ["f", "\xe9"]
    sized = towerfeed.from_images(tmp_path / "mac", 4, classes=here.classes)
    assert everything(sized)["label"].tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("a/0.HEIC", None, r"\.heic, such as .*Convert"), ("a/0.jp2", 4, "Leave out `size`")],
)
def test_pictures_of_another_type_are_named(tmp_path, name, size, message):
    with pytest.raises(DataError, match=message):
        towerfeed.from_images(fill(tmp_path, name), size)


def test_a_resolution_stored_as_text_and_a_deep_pgm_are_read(tmp_path):
    exif = Image.Exif()
    exif[0x0128], exif[0x011A] = 2, 72
    Image.fromarray(IMAGES[0]).save(file := io.BytesIO(), "JPEG", exif=exif)
    rational, text = (struct.pack(">HHI", 0x011A, kind, 1) for kind in (5, 2))
    assert rational in file.getvalue()
    save(tmp_path / "a.jpg", file.getvalue().replace(rational, text))
    save(tmp_path / "b.pgm", b"P5 6 4 65535\n" + IMAGES[1, ..., :2].tobytes())
    found = everything(towerfeed.from_images(tmp_path, (4, 6)))["image"]
    np.testing.assert_array_equal(found[0], Image.open(file))
    np.testing.assert_array_equal(found[1, ..., 2], IMAGES[1, ..., 0])


@pytest.mark.parametrize("size", [None, (4, 6)])
def test_ink_on_a_transparent_ground_warns_until_it_has_a_background(tmp_path, size):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(ink()[::-1, ::-1]).save(fill(tmp_path, "b.png") / "a.png", exif=exif)
    with pytest.warns(UserWarning, match=r"a\.png is blank.*background="):
        towerfeed.from_images(tmp_path, size)
    with warnings.catch_warnings(action="error"):
        source = towerfeed.from_images(tmp_path, size, background=(255, 255, 0))
        images = next(iter(towerfeed.Feed(source, 2, evaluate=True, recipe=T.Decode())))["image"]
    np.testing.assert_array_equal(images[0], (255 - ink()[..., 3:]) * [1, 1, 0])
    assert size or source.read([1])["image"][0] == (tmp_path / "b.png").read_bytes()


def test_with_a_size_a_blank_is_noticed_whichever_file_it_is(tmp_path):
    source = towerfeed.from_images(fill(tmp_path, "a.png"), 4)
    save(tmp_path / "a.png", png(ink()))
    with pytest.warns(UserWarning, match=r"a\.png is blank"):
        source.read([0])


@pytest.mark.parametrize("masks", [["a/0.png", "b/1.png"], ["0.png", "x/1.PNG", "unused.png"]])
def test_masks_are_paired_by_path_or_by_name(tmp_path, masks):
    fill(tmp_path, "b/1.jpeg", "a/0.jpg")
    folder = fill(tmp_path / "masks", *masks)
    source = towerfeed.from_images(tmp_path, masks=folder)
    right = [(folder / name).read_bytes() for name in masks[:2]]
    assert (source.classes, everything(source)["segmentation"].tolist()) == (["a", "b"], right)
    listed = towerfeed.from_images(source.paths[::-1], (2, 3), masks=source.mask_paths[::-1])
    assert everything(listed)["segmentation"].tolist() == [[[n] * 3] * 2 for n in (1, 0)]


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (["a/0.png"], r"a/0\.png could be the mask of .*a/0\.jpg or of .*b/0\.jpg"),
        (["0.png", "0.bmp"], r"a/0\.jpg could be .*0\.bmp or .*0\.png"),
        (["0_mask.png"], r"a/0\.jpg has no mask"),
    ],
)
def test_a_missing_or_ambiguous_mask_is_named(tmp_path, masks, message):
    images = fill(tmp_path / "images", "a/0.jpg", "b/0.jpg")
    with pytest.raises(DataError, match=message):
        towerfeed.from_images(images, masks=fill(tmp_path / "masks", *masks))


def test_what_is_no_list_of_paths_is_named(tmp_path):
    paths = sorted(fill(tmp_path, "a.png", "b.png").iterdir())
    for given, options, message in [
        (set(paths), {"labels": [0, 1]}, "A set has no order"),
        (dict.fromkeys(paths, 0), {}, "not a dict.*`labels`"),
        ([(path, 0) for path in paths], {}, "Item 0 .*`labels`"),
        ([paths[0], paths[1].read_bytes()], {}, "Item 1 .*from_arrays"),
        (tmp_path / "*.png", {}, "is a pattern"),
        (tmp_path, {"masks": tmp_path}, r"a\.png would be its own mask"),
    ]:
        with pytest.raises((ValueError, DataError), match=message):
            towerfeed.from_images(given, **options)
    listed = towerfeed.from_arrays({"image": list(map(str, paths))})
    with pytest.raises(DataError, match="a file's name, not its bytes"):
        towerfeed.Feed(listed, 2, seed=1, recipe=T.Resize((4, 4))).explain(0)


def test_a_table_of_labels_gives_its_rows(tmp_path):
    table = pytest.importorskip("pandas").DataFrame({"x": [1, 0], "y": [1, 1]})
    source = towerfeed.from_images(sorted(fill(tmp_path, "a.png", "b.png").iterdir()), labels=table)
    assert everything(source)["label"].tolist() == [[1, 1], [0, 1]]


def test_labels_and_masks_that_are_not_what_they_seem_warn(tmp_path):
    folder, masks = (
        fill(tmp_path / "i", "a/0.png", "c/1.png"),
        fill(tmp_path / "m", "0.png", "1.jpg"),
    )
    with pytest.warns(UserWarning, match="'a' has the label 0, not 1"):
        towerfeed.from_images(folder, classes={"a": 1, "c": 0})
    with pytest.warns(UserWarning, match=r"1\.jpg is a JPEG"):
        towerfeed.from_images(folder, masks=masks)
    save(folder / "b/notes.txt", b"")
    with pytest.warns(UserWarning, match="/b has no images, but counts as a class"):
        assert everything(towerfeed.from_images(folder))["label"].tolist() == [0, 2]
    with warnings.catch_warnings(action="error"):
        towerfeed.from_images(folder, classes={"a": 0, "b": 1, "c": 2})


def test_with_a_size_letters_are_classes_and_only_pillow_limits_a_file(tmp_path, monkeypatch):
    fill(tmp_path, "a/0.png", "b/1.png")
    monkeypatch.setattr("towerfeed.inputs.files.whole.MAX_ROW_BYTES", 20)
    monkeypatch.setattr(picture, "MAX_PIXELS", 20)
    for limit in (None, 24):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        found = everything(towerfeed.from_images(tmp_path, 1, channels=1, classes="ba"))
        assert (found["image"].ravel().tolist(), found["label"].tolist()) == ([1, 0], [0, 1])
        with pytest.raises(DataError, match="limit of 20 pixels"):
            picture.decode(png(IMAGES[0]))


@pytest.mark.parametrize("name", ["a.png~", "b.png.part", "a.PNG.bak", "b.png.crdownload"])
@pytest.mark.parametrize("folder", ["", "cat"])
def test_a_backup_or_partial_download_is_left_out_with_a_warning(tmp_path, folder, name):
    for file in "a.png", name:
        save(tmp_path / folder / file, png(IMAGES[0]))
    with pytest.warns(UserWarning, match=f"Skipped 1 backup.*{name}"):
        assert towerfeed.from_images(tmp_path).paths == [str(tmp_path / folder / "a.png")]


@pytest.mark.parametrize("name", ["cat.bak", "cat~", "cat/b.png.download"])
def test_a_folder_that_is_named_as_a_backup_gives_a_warning(tmp_path, name):
    for folder in "cat", name:
        save(tmp_path / folder / "a.png", png(IMAGES[0]))
    with pytest.warns(UserWarning, match=f"{name} is named as a backup"):
        assert len(towerfeed.from_images(tmp_path)) == 2


@pytest.mark.filterwarnings("error")
def test_classes_such_as_c_sharp_are_no_backups(tmp_path):
    for name in "C", "C#":
        save(tmp_path / name / "a.png", png(IMAGES[0]))
    assert towerfeed.from_images(tmp_path).classes == ["C", "C#"]
