"""Every kind of source that release 4badb16 has: {name: function of Files}."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import towerfeed
from tests.release.r4badb16.files import WORDS
from tests.release.recordings import labelled, noise
from towerfeed import Column, Part, SparseRows


def pictures(count=21, shape=(6, 8, 3), name="pictures", **options):
    images, labels = labelled(name, count, shape, 4)
    return towerfeed.from_arrays({"image": images, "label": labels.astype(np.int32)}, **options)


def numbers(count, name="numbers", dtype=np.int32):
    return towerfeed.from_arrays({"x": noise(name, count, 2).astype(dtype)})


def every_type():
    kinds = ["bool", "i1", "u1", "i2", "u2", ">i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8"]
    return towerfeed.from_arrays({f"a {k}": (noise(k, 19, 2) // 9).astype(k) for k in kinds})


def texts():
    words = [WORDS[n % 8] * (n % 4) for n in range(27)]
    return towerfeed.from_arrays(
        {
            "list": words,
            "objects": np.array([b"\0" + word.encode() + b"!" for word in words], object),
            "wide": np.array([word.encode() for word in words], "S40"),
            "pairs": np.array([words, words[::-1]]).T,
            "empty": [""] * 27,
        }
    )


def long_text(count, longest):
    return towerfeed.from_arrays({"text": ["x" * longest, *map(str, range(1, count))]})


def simulate(chunk):
    images, labels = labelled(f"chunk {chunk}", 3 + int(chunk) % 4, (4, 4, 1), 3)
    for image, label in zip(images, labels.tolist(), strict=True):
        yield {"image": image, "label": label, "tag": f"{chunk:>3}"}


def generated(chunks=range(19), **options):
    return towerfeed.from_generator(simulate, chunks, [3 + int(c) % 4 for c in chunks], **options)


def count_up(chunk):
    for row in range(5):
        yield {"x": np.array([chunk, row], np.int32)}


def counted():
    return towerfeed.from_generator(count_up, range(12), 5)


class Own:
    """A user's source of any size: row r is `width` bytes, of which the first is r % 251."""

    def __init__(self, count, width):
        self.count, self.width = count, width
        self.schema = {"x": ((width,), np.uint8), "twice": ((), np.int64)}

    def __len__(self):
        return self.count

    def read(self, rows):
        x = np.zeros((len(rows), self.width), np.uint8)
        x[:, 0] = rows % 251
        return {"x": x, "twice": 2 * rows}


class OwnSparse:
    def __init__(self):
        self.schema = {"s": Column((50,), np.float32, sparse=True), "name": Column((), "S4")}

    def __len__(self):
        return 23

    def read(self, rows):
        ones = SparseRows(np.arange(len(rows) + 1), 2 * rows, (rows + 1).astype(np.float32))
        return {"s": ones, "name": rows.astype("S4")}


def libsvm(files, name="plain.svm", **options):
    return towerfeed.from_libsvm(files.text / name, 13, **options)


def multilabel(files, **options):
    return libsvm(files, "multi.svm", multilabel=True, **options)


def tokens(files, vectors=None, **options):
    vectors = vectors or files.text / "vectors.txt"
    return towerfeed.from_tokens(files.text / "tokens.tsv", vectors, ["O", "A", "B"], **options)


def nnef(files, **options):
    tensors = {name: files.nnef / f"{name}.dat" for name in ("label", "bits")}
    images = [files.nnef / "0.dat", files.nnef / "1.dat"]
    return towerfeed.from_nnef({"image": images, **tensors}, **options)


def records(files, name):
    return towerfeed.from_records(files.recording / "records", name)


def mapped(files):
    return towerfeed.from_arrays({"x": np.load(files.arrays / "x.npy", mmap_mode="r")})


def weighted_mixture():
    one = {"weight": 1.0, "origin": "clean", "pair": [1, 2]}
    two = {"weight": 0.2, "origin": "crawled", "pair": [3, 4]}
    return towerfeed.mix(
        [
            Part(numbers(11, "a", np.int16), 2, constants=one),
            Part(numbers(100, "b"), 6, main=False, usage=0.29, constants=two),
        ]
    )


# What release 4badb16 wrote to the recording's `records`: {table: (source, options)}.
STORED = {
    "plain": (lambda _: pictures(), {"max_shard": 8}),
    "gzip": (lambda _: pictures(shape=(3, 4, 4), layout="CHW"), {"compression": "gzip"}),
    "sparse": (lambda f: libsvm(f, "ranked.svm"), {}),
    "text": (lambda _: texts(), {"compression": "gzip", "max_shard": 10}),
    "types": (lambda _: every_type(), {}),
    "mixture": (lambda _: weighted_mixture(), {"compression": "gzip"}),
}

SMALL = {
    "arrays": lambda _: pictures(),
    "arrays, planar": lambda _: pictures(shape=(3, 4, 3), layout="CHW"),
    "arrays, every type": lambda _: every_type(),
    "arrays, text": lambda _: texts(),
    "arrays, one row": lambda _: numbers(1),
    "arrays, strided": lambda _: towerfeed.from_arrays(
        {
            "windows": sliding_window_view(noise("series", 40), 8),
            "reversed": noise("reversed", 66, 3)[::-2],
            "columns": noise("columns", 5, 33).T,
            "same": np.broadcast_to(np.float32(2), (33, 2)),
        }
    ),
    **{f"records, {name}": lambda f, name=name: records(f, name) for name in STORED},
    "nnef": nnef,
    "nnef, planar": lambda f: nnef(f, layout="CHW"),
    "lmdb, raw": lambda f: towerfeed.from_lmdb(f.lmdb / "raw"),
    "lmdb, float": lambda f: towerfeed.from_lmdb(f.lmdb / "float"),
    "lmdb, encoded": lambda f: towerfeed.from_lmdb(f.lmdb / "encoded", size=(5, 6)),
    "images": lambda f: towerfeed.from_images(f.images, (6, 8)),
    "images, grey, with classes": lambda f: towerfeed.from_images(
        f.images, 4, channels=1, classes=["ant", "absent", "Zebra", "2", "10"]
    ),
    "tfds": lambda f: towerfeed.from_tfds(f.tfds, "train"),
    "tfds, some keys": lambda f: towerfeed.from_tfds(f.tfds, "train", keys=["name", "box/odd"]),
    "libsvm": libsvm,
    "libsvm, from 0, with qid": lambda f: libsvm(f, "ranked.svm", zero_based=True),
    "libsvm, two files": lambda f: towerfeed.from_libsvm(
        [f.text / "plain.svm", f.text / "more.svm.gz"], 10**9
    ),
    "multilabel": multilabel,
    "multilabel, with num_labels": lambda f: multilabel(f, num_labels=9),
    "tokens": tokens,
    "tokens, from a dict": lambda f: tokens(f, {"cat": [1, 2], "caf\xe9": [3, 4]}, context=1),
    "generator": lambda _: generated(),
    "generator, named chunks and a schema": lambda _: generated(
        ["5", "6", "7"],
        schema={"image": ((4, 4, 1), np.int16), "label": ((), np.int8), "tag": ((), "S9")},
    ),
    "own": lambda _: Own(29, 3),
    "own, sparse and text": lambda _: OwnSparse(),
    "split, first": lambda _: towerfeed.split(pictures(50), 0.29)[0],
    "split, second": lambda _: towerfeed.split(pictures(50), 0.29)[1],
    "split of a split": lambda _: towerfeed.split(towerfeed.split(numbers(90), 0.5)[1], 0.2)[0],
    "split of text": lambda _: towerfeed.split(texts(), 0.3)[1],
    "split of a generator": lambda _: towerfeed.split(generated(), 0.2)[0],
    "split of tokens": lambda f: towerfeed.split(tokens(f), 0.2)[0],
    "split of libsvm": lambda f: towerfeed.split(libsvm(f), 0.2)[0],
    "split of multilabel": lambda f: towerfeed.split(multilabel(f), 0.2)[0],
    "split of records": lambda f: towerfeed.split(records(f, "plain"), 0.2)[0],
    "split of own": lambda _: towerfeed.split(Own(29, 3), 0.2)[0],
    "mixture": lambda _: towerfeed.mix(
        [Part(numbers(9, "a"), 1), Part(numbers(40, "b"), 9), Part(numbers(7, "c"), 3, False)]
    ),
    "mixture, with usage and constants": lambda _: weighted_mixture(),
    "mixture, with generators": lambda _: towerfeed.mix(
        [Part(counted(), 3), Part(numbers(10), 1, False), Part(counted(), 2, False, 0.3)]
    ),
    "mixture of splits": lambda _: towerfeed.mix(
        [Part(half, n) for n, half in enumerate(towerfeed.split(counted(), 0.3), 1)]
    ),
    "mixture of text": lambda _: towerfeed.mix([Part(long_text(9, 3)), Part(long_text(20, 7), 2)]),
    "mixture of libsvm": lambda f: towerfeed.mix([Part(libsvm(f)), Part(libsvm(f, "more.svm.gz"))]),
    "mixture of tokens": lambda f: towerfeed.mix([Part(tokens(f), usage=0.5), Part(tokens(f))]),
}

# Several blocks each, so that `shuffle_bytes` makes several windows.
BLOCKS = {
    "blocks of arrays": lambda _: numbers(13_000),
    "blocks of a memmap": mapped,
    "blocks of text": lambda _: long_text(50, 150_000),
    "blocks of own": lambda _: Own(40, 200_000),
    "blocks of lmdb": lambda f: towerfeed.from_lmdb(f.lmdb / "long"),
    "blocks of libsvm": lambda f: libsvm(f, "long.svm"),
    "blocks of multilabel": lambda f: multilabel(f, num_labels=50_000),
    "blocks of a split": lambda _: towerfeed.split(Own(60, 200_000), 0.25)[0],
    "blocks of a mixture": lambda _: towerfeed.mix(
        [Part(Own(40, 200_000), 3), Part(Own(30, 200_000), 1, False, 0.4)]
    ),
}

# Over 2 GiB when decoded, which makes windows unasked. They take little room on disk.
HUGE = {
    "huge, own with large rows": lambda _: Own(33_000, 2**16),
    "huge, own with small rows": lambda _: Own(2_200_000, 1000),
    "huge, text with one long row": lambda _: long_text(2100, 2**20),
    "huge, strided": lambda _: towerfeed.from_arrays(
        {"x": sliding_window_view(noise("series", 100_000), 2**16)}
    ),
    "huge, memmap": lambda f: towerfeed.from_arrays(
        {"x": np.memmap(f.arrays / "huge.bin", np.uint8, "r", shape=(2100, 2**20))}
    ),
    "huge, images": lambda f: towerfeed.from_images(f.many_images, 1024, channels=1),
    "huge, multilabel": lambda f: libsvm(f, "long.svm", multilabel=True, num_labels=2**16),
    "huge, split of multilabel": lambda f: towerfeed.split(HUGE["huge, multilabel"](f), 0.01)[0],
}
