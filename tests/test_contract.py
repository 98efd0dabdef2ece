"""What every source promises, whatever it is made from."""

import json
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import towerfeed
from tests import builders, reference
from tests.builders import save
from tests.support import assert_same, cut, real_rows
from tests.tensors import mirrored, take, take_replicas, take_towers
from towerfeed import Feed, Part, Recipe

N = 23
IMAGES, _ = builders.rows(N, (6, 5, 3))
LABELS = np.arange(N) * 3 // N
PICTURES = {"image": IMAGES, "label": LABELS}


def arrays(_):
    columns = PICTURES | {"name": np.array([b"x" * n for n in range(N)]), "odd": LABELS == 1}
    return towerfeed.from_arrays(columns), columns


def records(folder):
    towerfeed.write_records(towerfeed.from_arrays(PICTURES), folder, "gzip", max_shard=5)
    return towerfeed.from_records(folder), PICTURES


def nnef(folder):
    parts = [builders.nnef_file(folder / f"{len(x)}.dat", x) for x in np.split(IMAGES, [9])]
    labels = builders.nnef_file(folder / "labels.dat", LABELS)
    return towerfeed.from_nnef({"image": parts, "label": labels}), PICTURES


def lmdb(folder):
    planar = IMAGES.transpose(0, 3, 1, 2)
    builders.database(folder, map(builders.datum, planar, LABELS))
    return towerfeed.from_lmdb(folder), PICTURES | {"image": planar}


def images(folder):
    for row in range(N):
        save(folder / f"{LABELS[row]}/{row:02}.png", builders.png(IMAGES[row]))
    return towerfeed.from_images(folder, (6, 5)), PICTURES


def tfds(folder):
    rows = [cut_row(PICTURES, row) for row in range(N)]
    builders.tfds_folder(
        folder / "1.0.0",
        "pictures",
        lambda kinds: {"image": kinds.Image(shape=(6, 5, 3)), "label": np.int64},
        [rows[:9], rows[9:]],
    )
    return towerfeed.from_tfds(folder, "train"), PICTURES


def libsvm(folder, multilabel=False):
    x = np.where(IMAGES[:, 0, 0] > 150, IMAGES[:, 0, 0], 0)
    pairs = [" ".join(f"{i + 1}:{row[i]}" for i in np.flatnonzero(row)) for row in x]
    save(folder / "a", "\n".join(map("{} {}".format, LABELS, pairs)).encode())
    source = towerfeed.from_libsvm(folder / "a", 3, multilabel=multilabel)
    return source, {"features": x, "label": np.eye(3)[LABELS] if multilabel else LABELS}


def multilabel(folder):
    return libsvm(folder, True)


def tokens(folder):
    save(folder / "t", "\n".join(map("w{}\t{}".format, range(N), LABELS)).encode())
    vectors = {f"w{row}": [row + 1] for row in range(N)}
    features = (np.arange(N)[:, None] + [0, 1, 2]) % (N + 1)
    source = towerfeed.from_tokens(folder / "t", vectors, ["0", "1", "2"], 1)
    return source, {"features": features, "label": LABELS}


def generator(_):
    def fn(chunk):
        return (cut_row(PICTURES, row) for row in range(*chunk))

    return towerfeed.from_generator(fn, [(0, 9), (9, 10), (10, N)], [9, 1, N - 10]), PICTURES


def split(_):
    rows = np.sort(reference.order.permutation(reference.order.key("split"), 0, 2 * N)[:N])
    columns = {name: column.repeat(2, 0) for name, column in PICTURES.items()}
    return towerfeed.split(towerfeed.from_arrays(columns), 0.5)[1], cut_row(columns, rows)


def outside(_):
    class Mine:
        schema = {"image": ((6, 5, 3), np.uint8), "label": ((), np.int64)}  # noqa: RUF012

        def __len__(self):
            return N

        def read(self, rows):
            return cut_row(PICTURES, rows)

    return Mine(), PICTURES


def mixture(folder):
    """Equal parts at equal ratios, so that an epoch holds each row once."""
    parts = [Part(make(folder)[0], constants={"weight": 0.5}) for make in (nnef, generator)]
    columns = {name: np.concatenate([column] * 2) for name, column in PICTURES.items()}
    return towerfeed.mix(parts), columns | {"part": np.arange(2 * N) // N, "weight": [0.5] * 2 * N}


RAW = {"image": ((6, 5, 3), np.uint8)}


def tfrecords(folder):
    with tf.io.TFRecordWriter(str(folder / "shard")) as writer:
        for image, label in zip(IMAGES, LABELS, strict=True):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(image.tobytes())
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
    return towerfeed.from_tfrecords(folder / "shard", schema=RAW), PICTURES


def webdataset(folder):
    with tarfile.open(folder / "a.tar", "w") as tar:
        for row in range(N):
            tar.add(save(folder / "x", IMAGES[row].tobytes()), f"{row}.raw")
            tar.add(save(folder / "x", b"%d" % LABELS[row]), f"{row}.cls")
    keys = {"image": "raw", "label": "cls"}
    return towerfeed.from_webdataset(folder / "a.tar", keys, schema=RAW), PICTURES


TABLE = pa.table({"image": [image.tobytes() for image in IMAGES], "label": LABELS})


def parquet(folder):
    pq.write_table(TABLE, folder / "a.parquet", row_group_size=5)
    return towerfeed.from_parquet(folder / "a.parquet", schema=RAW), PICTURES


def arrow(_):
    return towerfeed.from_arrow(TABLE, schema=RAW), PICTURES


def csv(folder):
    path = save(
        folder / "a.csv", "\n".join(["name;label", *map("n{0};{0}".format, LABELS)]).encode()
    )
    return towerfeed.from_csv(path), {"name": [b"n%d" % label for label in LABELS], "label": LABELS}


def dataset(_):
    return towerfeed.from_dataset(list(zip(IMAGES, LABELS, strict=True)), list(PICTURES)), PICTURES


def lazy(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.update(PICTURES)
    return towerfeed.from_arrays(dict(h5py.File(folder / "a.h5")), lazy=True), PICTURES


def joined(folder):
    parts = (
        towerfeed.subset(parquet(folder)[0], range(9)),
        towerfeed.subset(dataset(0)[0], range(9, N)),
    )
    return towerfeed.concat(parts), PICTURES


def packed(folder):
    path = save(folder / "a.bin", np.arange(2 * N, dtype="u2").tobytes())
    source = towerfeed.pack(towerfeed.from_token_file(path, "u2"), 2)
    own = {"segment_ids": [[1, 1]] * N, "positions": [[0, 1]] * N}
    return source, own | {"tokens": np.arange(2 * N).reshape(N, 2)}


def cut_row(columns, rows):
    return {name: np.asarray(column)[rows] for name, column in columns.items()}


IMAGE_SOURCES = [arrays, records, nnef, lmdb, images, tfds, generator, split, outside, mixture]
IMAGE_SOURCES += [tfrecords, webdataset, parquet, arrow, dataset, lazy, joined]
SOURCES = [*IMAGE_SOURCES, libsvm, multilabel, tokens, csv, packed]


def row_numbers(batch):
    """Rows of the source, from `index`: a split keeps its base's numbers, a mixture its parts'."""
    return np.unique(batch["index"], return_inverse=True)[1] + N * batch.get("part", 0)


@pytest.mark.usefixtures("short_calls")
@pytest.mark.parametrize("shuffle_bytes", [None, 1000])
@pytest.mark.parametrize("make", SOURCES)
def test_one_stream_through_every_view(tmp_path, make, shuffle_bytes):
    source, right = make(tmp_path)

    def feed(batch_size, num_gpus=0, seed=5):
        return Feed(source, batch_size, num_gpus, seed, shuffle_bytes=shuffle_bytes)

    stream, size = take(feed(12), 8), len(source)
    rows = row_numbers(stream)
    assert_same({name: stream[name] for name in right}, cut_row(right, rows))
    assert stream.keys() == {*right, "index", "mask"}
    assert sorted(rows[:size]) == sorted(rows[size : 2 * size]) == list(range(size))
    assert list(rows[:size]) != list(rows[size : 2 * size])
    assert_same(take_towers(feed(24, 8), 4), stream)
    if shuffle_bytes:
        assert_same(take_replicas(feed(8), mirrored(2), 12), stream)
    state = json.dumps(feed(12).state(3))
    assert len(state) < 1024
    assert_same(take(feed(20, seed=None).restore(json.loads(state)), 3), cut(stream, 36))


@pytest.mark.parametrize("make", SOURCES)
def test_evaluation_counts_each_row_once_and_so_do_its_records(tmp_path, make):
    source, right = make(tmp_path)
    towerfeed.write_records(source, tmp_path / "copy", "gzip", max_shard=10)
    copy = towerfeed.from_records(tmp_path / "copy")
    for each, second in ((source, lambda feed: take_replicas(feed, mirrored(2))), (copy, take)):
        feeds = [Feed(each, 16, 2, evaluate=True, eval_shard=(k, 2)) for k in range(2)]
        one, two = real_rows(take_towers(feeds[0])), real_rows(second(feeds[1]))
        assert_same({name: np.concatenate([one[name], two[name]]) for name in right}, right)


@pytest.mark.parametrize("make", IMAGE_SOURCES)
def test_image_sources_take_a_recipe(tmp_path, make):
    source, right = make(tmp_path)
    recipe = Recipe(shift=1, flip=True, contrast=0.5, layout="HWC")
    batch = take(Feed(source, 2 * N, seed=5, recipe=recipe), 1)
    stored = right["image"].transpose(0, 2, 3, 1) if make is lmdb else right["image"]
    key = reference.order.key(5, "draws")
    made = [reference.augment(x, recipe, key, p) for p, x in enumerate(stored[row_numbers(batch)])]
    np.testing.assert_allclose(batch["image"], made, atol=1e-5)
