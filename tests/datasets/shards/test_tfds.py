import io
import os

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import towerfeed
from tests import tensors  # noqa: F401
from tests.builders import png, rows, tfds_folder
from tests.contract import check_source, rows_of
from tests.memory import peak_below
from tests.support import assert_same, everything, flip_bit
from towerfeed import DataError, MissingDataError


@pytest.fixture
def folder(tmp_path):
    def features(kinds):
        box = {"corner": kinds.Tensor(shape=(2,), dtype=np.float32)}
        return {"name": kinds.Text(), "box": box, "words": kinds.Sequence(np.int64)}

    made = [{"name": "é" * n, "box": {"corner": [n, 0.5]}, "words": [1] * n} for n in range(5)]
    return tfds_folder(tmp_path / "things/1.0.0", "things", features, [made[:2], made[2:]])


def test_nested_and_text_features_are_read_across_shards(folder, tmp_path):
    with pytest.raises(DataError, match=r"'words' .* varies in shape.*'box/corner', 'name'"):
        towerfeed.from_tfds(folder, "train")
    found = everything(towerfeed.from_tfds(tmp_path, "train", keys=["name", "box/corner"]))
    names = [("é" * n).encode() for n in range(5)]
    assert_same(found, {"name": names, "box/corner": [[n, 0.5] for n in range(5)]})


def test_a_shard_that_is_damaged_or_cut_between_records_is_named(folder):
    path = folder / "things-train.tfrecord-00001-of-00002"
    first = next(tf.data.TFRecordDataset(str(path)).as_numpy_iterator())
    flip_bit(path, -6)
    with pytest.raises(DataError, match=f"{path} is damaged at record 2"):
        everything(towerfeed.from_tfds(folder, "train", keys=["box/corner"]))
    path.write_bytes(path.read_bytes()[: len(first) + 16])
    with pytest.raises(DataError, match=f"{path} is cut short.*should have 3 records"):
        everything(towerfeed.from_tfds(folder, "train", keys=["box/corner"]))


def test_a_real_folder_equals_tensorflows_decoding(shared):
    path = str(shared / "tfds/mnist/3.0.1/mnist-test.tfrecord-00000-of-00001")
    records = tf.data.TFRecordDataset(path).take(8).as_numpy_iterator()
    pngs = [tf.train.Example.FromString(r).features.feature["image"] for r in records]
    images = [tf.io.decode_png(png.bytes_list.value[0]) for png in pngs]
    source = towerfeed.from_tfds(shared / "tfds", "test")
    assert len(source) == 10_000
    assert_same(source.read(np.arange(8)), {"image": images, "label": [2, 0, 4, 8, 7, 6, 0, 6]})
    with pytest.raises(MissingDataError, match=r"mnist-train\.tfrecord-00000-of-00001 is listed"):
        towerfeed.from_tfds(shared / "tfds", "train")
    with pytest.raises(MissingDataError, match="no split 'dev'"):
        towerfeed.from_tfds(shared / "tfds", "dev")


def prepared(tmp_path, features, examples, name="things"):
    return tfds_folder(tmp_path / name, name, features, [examples])


def saved(image, kind="png", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_each_stored_form_of_an_image_gives_the_pixels_that_its_feature_declares(tmp_path):
    rgba = rows(1, (6, 8, 4))[0][0]
    rgb, grey, deep = rgba[..., :3], rgba[..., :1], rgba.view("<u2")[..., :1]
    palette, bits = Image.fromarray(rgb).quantize(5), grey[..., 0] > 127
    colours, opaque = np.asarray(palette.convert("RGB")), np.full_like(grey, 255)
    deep_rgb = deep ^ np.uint16([1, 300, 7000])
    photo, inks = (saved(Image.fromarray(rgb).convert(mode), "jpeg") for mode in ("RGB", "CMYK"))
    forms = {  # name: (what is stored, the pixels, how far they may be off)
        "palette": (saved(palette), colours, 0),
        "palette_to_rgba": (saved(palette), np.dstack([colours, opaque]), 0),
        "one_bit": (png(bits), np.uint8(255) * bits[..., None], 0),
        "one_bit_to_rgb": (png(bits), np.uint8([255] * 3) * bits[..., None], 0),
        "deep": (png(deep[..., 0]), deep, 0),
        "deep_rgb": (deep_rgb, deep_rgb, 0),
        "deep_to_bytes": (png(deep[..., 0]), np.uint8(deep >> 8), 0),
        "rgba": (png(rgba), rgba, 0),
        "rgba_to_rgb": (png(rgba), rgb, 0),
        "grey_to_rgb": (png(grey[..., 0]), grey.repeat(3, 2), 0),
        "grey_to_rgba": (png(grey[..., 0]), np.dstack([grey] * 3 + [opaque]), 0),
        "grey_alpha_to_grey": (png(rgba[..., :2]), grey, 0),
        "rgb_to_grey": (png(rgb), np.uint8(rgb @ [0.299, 0.587, 0.114])[..., None], 1),
        "floats": (deep / np.float32(7), deep / np.float32(7), 0),
        "jpeg": (photo, np.asarray(Image.open(io.BytesIO(photo))), 0),
        "cmyk": (inks, np.asarray(Image.open(io.BytesIO(inks)).convert("RGB")), 3),
    }

    def features(kinds):
        images = {n: kinds.Image(shape=x.shape, dtype=x.dtype) for n, (_, x, _) in forms.items()}
        return images | {"frames": kinds.Sequence({"frame": images["palette"]}, length=2)}

    example = {name: form[0] for name, form in forms.items()}
    example["frames"] = {"frame": [saved(palette), png(rgba)]}
    found = everything(towerfeed.from_tfds(prepared(tmp_path, features, [example]), "train"))
    for name, (_, right, slack) in forms.items():
        assert found[name].dtype == right.dtype
        np.testing.assert_allclose(found[name][0] * 1.0, right, 0, slack, err_msg=name)
    np.testing.assert_array_equal(found["frames/frame"][0], [colours, rgb])


def labelled_images(kinds):
    return {"image": kinds.Image(shape=(2, 3, 1)), "label": np.int64}


def test_labels_are_read_without_decoding_images_and_a_wrong_size_is_named(tmp_path):
    examples = [{"image": png(np.zeros((1, 3), np.uint8)), "label": 4}, {"image": b"?", "label": 7}]
    source = towerfeed.from_tfds(prepared(tmp_path, labelled_images, examples), "train")
    with source.open(["label"]) as read:
        assert read(np.arange(2))["label"].tolist() == [4, 7]
    with pytest.raises(DataError, match=r"record 0: an image of \[2, 3, 1\] is 1 x 3"):
        source.read([0])


def test_emnist_is_served_as_stored_with_a_word_on_its_transposition(tmp_path):
    images = rows(1, (2, 3, 1))[0]
    folder = prepared(tmp_path, labelled_images, [{"image": images[0], "label": 1}], "emnist")
    with pytest.warns(UserWarning, match="EMNIST, whose images are stored transposed"):
        assert_same(
            everything(towerfeed.from_tfds(folder, "train")), {"image": images, "label": [1]}
        )


def test_features_named_mask_and_index_are_read_under_other_names(tmp_path):
    masks = rows(13, (2, 3, 1))[0]
    folder = prepared(
        tmp_path,
        lambda kinds: {"mask": kinds.Image(shape=(2, 3, 1)), "index": np.int64},
        [{"mask": mask, "index": 100 + n} for n, mask in enumerate(masks)],
    )
    with pytest.raises(DataError, match="'stored_index': 'index', 'stored_mask': 'mask'"):
        towerfeed.from_tfds(folder, "train")
    source = towerfeed.from_tfds(folder, "train", keys={"area": "mask", "id": "index"})
    check_source(source, {"area": masks, "id": range(100, 113)})


def test_bytes_keep_their_trailing_zeros(tmp_path):
    values = [b"plain", b"a\0", b"\0\0", b"", b"\0b"]

    def features(kinds):
        pair = kinds.Tensor(shape=(2,), dtype=np.str_)
        return {"one": kinds.Text(), "pair": pair, "run": kinds.Sequence(kinds.Text(), length=2)}

    pairs = [[value, b"x"] for value in values]
    examples = [{"one": pair[0], "pair": pair, "run": pair} for pair in pairs]
    source = towerfeed.from_tfds(prepared(tmp_path, features, examples), "train")
    check_source(source, {"one": values, "pair": pairs, "run": pairs})


def test_one_long_row_does_not_make_every_row_as_long_in_memory(tmp_path):
    values = [b"x" * 10**6] + [b"y"] * 299
    folder = prepared(tmp_path, lambda kinds: {"t": kinds.Text()}, [{"t": v} for v in values])
    with peak_below(30 * 10**6):
        source = towerfeed.from_tfds(folder, "train")
        found = rows_of(towerfeed.Feed(source, 300, evaluate=True))
    assert found["t"] == values and source.schema["t"].dtype == "S1000000"


def test_opening_asks_no_host_and_leaves_tfds_as_it_was(folder, monkeypatch):
    from tensorflow_datasets.core.utils import gcs_utils

    asked = []
    monkeypatch.setattr(gcs_utils, "exists", asked.append)  # Each look-up starts with this call.
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
    monkeypatch.delenv("NO_GCE_CHECK")
    environment = dict(os.environ)
    assert len(everything(towerfeed.from_tfds(folder, "train", keys=["name"]))["name"]) == 5
    (folder / "features.json").write_text("{")
    with pytest.raises(DataError, match="TFDS cannot open"):
        towerfeed.from_tfds(folder, "train")
    assert (asked, gcs_utils._is_gcs_disabled, dict(os.environ)) == ([], False, environment)
