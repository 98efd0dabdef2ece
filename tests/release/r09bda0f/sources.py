"""Every kind of source that release 09bda0f added: {name: function of the files' folder}."""

import os
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import zarr
from PIL import Image

import towerfeed
from tests.release.r4badb16.sources import Own, counted, numbers, pictures
from tests.release.recordings import noise
from towerfeed import Part, Ragged, concat, mix, pack, split, subset


def blob(number, size):
    """Bytes that tell their number, and pack well."""
    return (b"%d " % number + b"abcdefg" * (size // 7 + 1))[:size]


def documents(count):
    """Up to 16 tokens each, none of them 0. Some are empty."""
    lengths = (noise("lengths", 211) % 17).tolist()
    return [[1 + (n % 211 + i) % 199 for i in range(lengths[n % 211])] for n in range(count)]


def table(count, first=0):
    rows = range(first, first + count)
    return pa.table(
        {
            "id": pa.array(rows, pa.int64()),
            "x": pa.array([n / 4 for n in rows], pa.float32()),
            "text": pa.array([f"\xe9{n}\0" * (n % 4) for n in rows], pa.string()),
            "tag": pa.array([f"tag{n // 5}" for n in rows], pa.string()).dictionary_encode(),
            "pair": pa.array([[n % 2 == 0, True] for n in rows], pa.list_(pa.bool_())),
            "tokens": pa.array([list(range(n % 5)) for n in rows], pa.list_(pa.int16())),
        }
    )


def sentences(count=90):
    rows = documents(count)
    tags = [[token % 3 for token in row] for row in rows]
    return towerfeed.from_arrays({"tokens": rows, "tags": tags, "label": np.arange(count) ** 2 % 7})


class OwnVarying:
    """A user's source whose rows have about `size` bytes, so that each sample has its own mean."""

    def __init__(self, count, size):
        self.count, self.size = count, size
        self.schema = {"data": ((), bytes), "tokens": ((None,), np.int32)}

    def __len__(self):
        return self.count

    def read(self, rows):
        return {
            "data": np.array([blob(n, self.size + n * n % 997) for n in rows.tolist()], object),
            "tokens": Ragged.from_rows([np.arange(n % 6, dtype=np.int32) for n in rows]),
        }


class Items:
    def __init__(self, count, item):
        self.count, self.item = count, item

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.item(row)


def item(n):
    return {"id": n, "x": [n / 2, 1], "text": "\xe9" * (n * n % 89), "tokens": [n] * (1 + n % 4)}


def picture(n, sizes=1):
    return Image.fromarray(noise(f"item {n}", 10 + n % sizes, 12, 3)), None, n % 3


def _lines(chunk):
    for n in range(6):
        yield {"tokens": np.arange(1, 2 + (chunk + n) % 5, dtype=np.int32)}


def _late(chunk):
    """Only the last of the rows that are sampled shows that lengths vary."""
    return ({"tokens": np.arange(2 + (n >= 15))} for n in range(20))


def lines():
    return towerfeed.from_generator(_lines, range(20), 6)


def opened(call, name, *arguments, **options):
    return lambda files: getattr(towerfeed, f"from_{call}")(files / name, *arguments, **options)


def _hdf5(name):
    return lambda files: towerfeed.from_arrays(h5py.File(files / "data.h5")[name], lazy=True)


def _zarr(name):
    return lambda files: towerfeed.from_arrays(zarr.open_group(files / name, mode="r"), lazy=True)


def _listed(files, **options):
    paths = [files / f"photos/{'abc'[n % 3]}/{n}.jpg" for n in (7, 2, 3, 0, 11, 4, 5, 9, 1)]
    return towerfeed.from_images(paths, **options)


def scenes(files, size=None):
    return towerfeed.from_images(files / "photos", size, masks=files / "masks")


photos = opened("images", "photos")
flat_tokens = opened("token_file", "tokens/flat.bin", "uint16", 0)
megatron = opened("token_file", "megatron/a")
parquet, corpus = opened("parquet", "parquet"), opened("parquet", "parquet_tokens")
units, rows = opened("tfrecords", "tfrecord_units"), opened("tfrecords", "tfrecord_rows")
_GAPS = {"age": -1, "tags": []}

# What the release wrote to the folder `records`: {table: (source, options)}.
STORED = {
    "photos": (scenes, {}),
    "table": (parquet, {"max_shard": 15}),
    "gzip": (parquet, {"compression": "gzip", "max_shard": 15}),
    "rows": (rows, {"max_shard": 5}),
    "gzip_rows": (rows, {"compression": "gzip"}),
    "units": (units, {"max_shard": 200}),
    "floats": (lambda _: towerfeed.from_arrays({"x": [np.ones(n, "f4") for n in range(9)]}), {}),
    "packed": (lambda _: pack(sentences(), 24, targets=True), {}),
    "classes": (opened("images", "photos", 6), {}),
}
# These are only read: a JPEG encoder's bytes may change with its version.
REENCODED = {"shrunk": (scenes, {"max_side": 40, "quality": 80})}

# The folders in which `towerfeed index` stored an index, and how each is opened.
_TFRECORDS = [f"tfrecord{k}" for k in ("", "_gzip", "_lists", "_units", "_spans", "_rows")]
_TFRECORDS += [f"arrayrecord{kind}" for kind in ("", "_units", "_rows", "_groups")]
_TABLES = ("", "_types", "_large", "_units", "_tokens")
INDEXED = {
    **{name: opened("tfrecords", name) for name in _TFRECORDS},
    "tfrecord_gaps": opened("tfrecords", "tfrecord_gaps", fill={"t": b"none"}),
    **{
        f"tar{k}": opened("webdataset", f"tar{k}")
        for k in ("", "_gzip", "_apart", "_units", "_rows")
    },
    "tar_gaps": opened("webdataset", "tar_gaps", fill={"cls": -1}),
    **{f + k: opened(f, f + k) for f in ("parquet", "arrow") for k in _TABLES},
    **{f"{f}_gaps": opened(f, f"{f}_gaps", fill=_GAPS) for f in ("parquet", "arrow")},
    "parquet_photos": opened("parquet", "parquet_photos"),
    "arrow_file": opened("arrow", "arrow_file"),
    "saved": opened("arrow", "saved"),
    **{f"csv{k}": opened("csv", f"csv{k}") for k in ("", "_semicolons", "_units")},
    "csv_wide": opened("csv", "csv_wide", ["c0", "c39"]),
}

SMALL = {
    **INDEXED,
    "tfrecord, keys and schema": opened(
        "tfrecords",
        "tfrecord/train-{2,0}",
        {"label": "image/label", "raw": "raw", "x": "x"},
        schema={"label": "int32", "raw": ((2, 3), "uint16"), "x": ((None, 1), "float64")},
    ),
    "tfrecord, labelled images": opened(
        "tfrecords",
        "tfrecord",
        {"image": "raw", "label": "image/label"},
        schema={"image": ((6, 2, 1), "uint8")},
    ),
    "tar, keys": opened("webdataset", "tar/train-{000..001}.tar", {"name": "__key__", "y": "cls"}),
    "parquet, keys and schema": opened("parquet", "parquet/*", ["x", "id"], schema={"id": "uint8"}),
    "parquet, joined lists": opened(
        "parquet", "parquet_types", ["grid"], schema={"grid": ((None,), "int64")}
    ),
    "parquet, a photo's path": opened("parquet", "parquet_photos", ["image/path", "label"]),
    "arrow, a table": lambda _: towerfeed.from_arrow(table(37)),
    "arrow, a table of large rows": lambda _: towerfeed.from_arrow(
        pa.table({"data": [blob(n, 2**14 + n) for n in range(300)]})
    ),
    "csv, fill and schema": opened(
        "csv", "csv", ["gap", "id"], schema={"id": "int16"}, fill={"gap": -1}
    ),
    "csv, a header's line": opened("csv", "csv_semicolons", header=3, decimal=","),
    "csv, no quotes": opened("csv", "csv_tabs", quotes=False),
    "csv, no header": opened("csv", "csv_bare", header=["a", "b"], delimiter="|", decimal="."),
    **{f"hdf5, {n}": _hdf5(n) for n in ("small", "units", "rows", "contiguous", "varying")},
    **{f"zarr, {name}": _zarr(f"{name}.zarr") for name in ("small", "units", "rows")},
    "hdf5, copied": lambda f: towerfeed.from_arrays(h5py.File(f / "data.h5")["small"]),
    "token file": flat_tokens,
    "token file, no eos": opened("token_file", "tokens/flat.npy"),
    "token file, npy": opened("token_file", "tokens/flat.npy", eos=0),
    "token files, llm.c and flat": lambda f: towerfeed.from_token_file(
        [f / "tokens/llm.bin", f / "tokens/flat.bin"], "uint16", 0
    ),
    "token file, megatron": megatron,
    "images": photos,
    "images, flat": opened("images", "kinds"),
    "images, many": opened("images", "many"),
    "images, with classes": opened("images", "photos", classes=["c", "absent", "a", "b"]),
    "images, with masks": scenes,
    "images, with masks and a size": lambda f: scenes(f, (6, 8)),
    "images, on a background": opened("images", "kinds", 6, background=(255, 0, 9)),
    "images, listed with names": lambda f: _listed(f, labels=list("zyxzyxzzz")),
    "images, listed with numbers": lambda f: _listed(f, labels=noise("y", 9, 2) / np.float32(4)),
    **{f"records, {name}": opened("records", "records", name) for name in STORED | REENCODED},
    "arrays, ragged": lambda _: sentences(),
    "arrays, ragged text and pairs": lambda _: towerfeed.from_arrays(
        {
            "words": [["a", "\xe9"] * n for n in range(9)],
            "xy": [noise("xy", n, 2) for n in range(9)],
        }
    ),
    "arrays, bytes that end in zeros": lambda _: towerfeed.from_arrays(
        {"data": [bytes(n) for n in range(11)]}
    ),
    "generator, ragged": lambda _: lines(),
    "own, in blocks": lambda _: OwnVarying(100, 10),
    "own, row by row": lambda _: OwnVarying(40, 2**14),
    "dataset": lambda _: towerfeed.from_dataset(Items(100, item)),
    "dataset, with a schema and threads": lambda _: towerfeed.from_dataset(
        Items(21, item), threads=2, schema={"x": ((None,), "float32")}
    ),
    "dataset of pictures": lambda _: towerfeed.from_dataset(
        Items(13, picture), ["image", None, "label"]
    ),
    **{
        f"path, {name}": opened("path", name)
        for name in ("tfrecord", "arrayrecord", "tar_gzip", "parquet", "arrow_file", "saved")
    },
    **{
        f"path, {name}": opened("path", name) for name in ("csv", "megatron", "photos", "masks/*/*")
    },
    "pack": lambda _: pack(sentences(), 24),
    "pack, whole, with targets": lambda _: pack(sentences(), 24, True, "tags", 5),
    "pack, in stored order": lambda _: pack(sentences(), 7, targets=True, seed=None),
    "pack of a token file": lambda f: pack(flat_tokens(f), 32, targets=True),
    "pack of units": lambda f: pack(corpus(f), 16, targets=True),
    "pack of units, whole": lambda f: pack(corpus(f), 16, whole=True, seed=3),
    "pack of tfrecords": lambda f: pack(units(f), 4),
    "pack of single rows": lambda f: pack(rows(f), 5),
    "pack of a generator": lambda _: pack(lines(), 8),
    "pack of a subset": lambda f: pack(subset(corpus(f), np.arange(0, 3000, 2)), 16),
    "pack of a concat": lambda f: pack(concat([megatron(f), flat_tokens(f)]), 32),
}


def _twice(make):
    return lambda files: concat([make(files), make(files)])


def _subset(make, choose):
    return lambda files: subset(source := make(files), choose(np.arange(len(source))))


def mixed(make):
    def mixture(files):
        large, small = split(make(files), 0.3)
        return mix([Part(large, 3, constants={"w": 1.0}), Part(small, 2, False, 0.8, {"w": 0.5})])

    return mixture


# One source for each way of being read, under each wrapper.
WAYS = {
    "memory": lambda _: pictures(shape=(2, 2, 3)),
    "computed": megatron,
    "blocks": lambda _: Own(29, 3),
    "chunks": lambda _: counted(),
    "rows": photos,
    "units": opened("parquet", "parquet", ["id", "tokens"]),
    "a pack": lambda _: pack(lines(), 8),
    "a mixture": lambda _: mix([Part(numbers(19, "a"), 1), Part(numbers(40, "b"), 3)]),
}
for _name, _make in WAYS.items():
    SMALL[f"subset of {_name}"] = _subset(_make, lambda n: n % 3 > 0)
    if _name != "a mixture":
        SMALL[f"split of {_name}"] = lambda f, make=_make: split(make(f), 0.3)[0]
        SMALL[f"subset of {_name}, in another order"] = _subset(_make, lambda n: n[::-2].repeat(2))
        SMALL[f"concat of {_name}"] = _twice(_make)
        SMALL[f"mixture of {_name}"] = mixed(_make)

SMALL |= {
    "concat, widened": lambda _: concat([numbers(9, "a", np.int8), numbers(12, "b", np.uint16)]),
    "concat of units and memory": lambda f: concat(
        [WAYS["units"](f), towerfeed.from_arrays({"id": [7, 8], "tokens": [[1], [2, 3]]})]
    ),
    "concat of rows and units": lambda f: concat([rows(f), units(f)]),
    "mixture of rows and units": lambda f: mix([Part(rows(f)), Part(units(f), 4)]),
    "mixture of packs": lambda f: mix(
        [Part(pack(flat_tokens(f), 16), 3), Part(pack(corpus(f), 16), 1, False)]
    ),
    "generator, ragged from its 16th row": lambda _: towerfeed.from_generator(_late, range(2), 20),
    "images, with 16-bit masks": lambda f: towerfeed.from_images(
        f / "photos", masks=f / "wide_masks"
    ),
    **{f"path, {name}": opened("path", name) for name in ("one_table", "lmdb", "csv_text")},
    "concat of units, widened": lambda f: concat(
        [towerfeed.from_parquet(f / "parquet", ["id"], schema={"id": t}) for t in ("i1", "i4")]
    ),
    "subset of packed units": _subset(SMALL["pack of tfrecords"], lambda n: n % 4 > 0),
    "pack of equal lengths": lambda _: pack(numbers(50), 5),
    "pack of equal lengths in units": lambda f: pack(
        towerfeed.from_tfrecords(f / "tfrecord", ["x"]), 5
    ),
    **{
        f"pack of {name}": lambda f, name=name: pack(SMALL[name](f), 9)
        for name in (
            "records, units",
            "records, rows",
            "arrow, a table",
            "dataset",
            "own, in blocks",
        )
    },
    "parquet, repeated text": opened("parquet", "parquet_repeats"),
    "dataset of uneven rows": lambda _: towerfeed.from_dataset(
        Items(100, lambda n: {"data": blob(n, n**3 % 9973)})
    ),
    # Item 19 is among the 32 that give the columns, and item 18 is not.
    "dataset, typed by a sample": lambda _: towerfeed.from_dataset(
        Items(100, lambda n: {"x": 0.5 if n == 19 else 1, "y": 1 if n == 18 else np.int8(1)})
    ),
    "concat of a dataset and units": lambda f: concat(
        [SMALL["dataset of uneven rows"](f), towerfeed.from_parquet(f / "parquet_large", ["data"])]
    ),
    # The most files of which all are sampled, and one more.
    **{
        f"images, {count} listed": lambda f, count=count: towerfeed.from_images(
            sorted((f / "many/0").iterdir())[:count]
        )
        for count in (64, 65)
    },
    "concat of mixtures": _twice(WAYS["a mixture"]),
}

# Several units or blocks each, so that `shuffle_bytes` and `lanes` make several windows.
_LONG = [name for name in SMALL if name.endswith("units") and "of" not in name]
_LONG += ["tfrecord_spans", "tfrecord_gzip", "csv_wide", "parquet_large", "hdf5, contiguous"]
_LONG += ["arrayrecord_groups", "subset of packed units"]
_LONG += ["hdf5, varying", "token file", "pack of units", "pack of a token file", "tar_rows"]
_LONG += ["mixture of packs", "mixture of rows and units", "concat of rows and units"]
WINDOWED = {
    **{name: SMALL[name] for name in _LONG},
    "arrow, a long table": lambda _: towerfeed.from_arrow(pa.table({"id": np.arange(13_000)})),
    "blocks of ragged arrays": lambda _: sentences(9000),
    "blocks of own": lambda _: OwnVarying(400, 8000),
    "chunks": lambda _: lines(),
    "subset of long units": _subset(units, lambda n: n % 5 > 1),
    "concat of long blocks": _twice(lambda _: numbers(6000)),
    "mixture of long units": mixed(units),
}


def _linked(call, name, count, *others):
    """`count` shards, which take the room of one."""

    def make(files):
        folder = Path(tempfile.mkdtemp(dir=files.parent))
        for number in range(count):
            os.link(files / "large" / name, folder / f"{number:03}{name}")
        return call([folder, *(files / other for other in others)])

    return make


def _long_csv(files):
    path = Path(tempfile.mkdtemp(dir=files.parent)) / "long.csv"
    path.write_bytes(b"id,text\n" + (b"1," + b"w" * 997 + b"\n") * 20_000)
    return towerfeed.from_csv(path)


def _large_hdf5(name):
    return lambda f: towerfeed.from_arrays(h5py.File(f / "large/a.h5")[name], lazy=True)


# So large that their units are no longer of the least size, or are cut.
LARGE = {
    "tfrecords of 90 MB": _linked(towerfeed.from_tfrecords, "a.tfrecord", 300),
    # With a gzip shard among them, large rows are not read singly.
    "tars of 1.2 GB": _linked(
        partial(towerfeed.from_webdataset, keys=["bin"]), "a.tar", 400, "tar_gzip"
    ),
    "csv of 20 MB": _long_csv,
    "a batch of over 32 MiB": opened("arrow", "large/a.arrow"),
    "a row group of over 512 MiB": opened("parquet", "large/a.parquet"),
    "hdf5 of 260 MB": _large_hdf5("some"),
    "hdf5 of 4 GB": _large_hdf5("most"),
    "a chunk of over 512 MiB": _large_hdf5("cut"),
}
