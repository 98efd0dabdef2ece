"""Writes the synthetic inputs. Only the recorder runs this; tests read the stored files."""

import gzip
import io
import struct
import zlib

import h5py
import numpy as np
import pyarrow as pa
import zarr
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

from tests import builders, table_files
from tests.builders import save
from tests.release.r09bda0f.sources import blob, documents, table
from tests.release.recordings import noise
from tests.shard_files import example, framed, tar
from tests.table_files import write_arrow, write_parquet

SIZES = [(40, 56), (48, 32), (37, 37), (24, 64), (64, 45), (33, 50)]


def photo(number, kind="jpeg", mode="RGB", size=None, **options):
    height, width = size or SIZES[number % 6]
    image = Image.fromarray(noise(f"photo {number}", 4, 5, 3)).resize((width, height))
    image.convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def mask(number):
    height, width = SIZES[number % 6]
    image = Image.fromarray(noise(f"mask {number}", 4, 5) % 5).resize((width, height), 0)
    image.putpalette(noise("palette", 15).tobytes())
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def images(root):
    for n in range(12):
        save(root / f"photos/{'abc'[n % 3]}/{n}.jpg", photo(n))
        save(root / f"masks/{'abc'[n % 3]}/{n}.png", mask(n))
        classes = np.asarray(Image.open(io.BytesIO(mask(n))), np.uint16)
        save(root / f"wide_masks/{n}.png", builders.png(classes * 300))
    turned = Image.Exif()
    turned[0x112] = 6
    kinds = {
        "plain.JPG": photo(0, subsampling=0),
        "progressive.jpeg": photo(1, progressive=True),
        "grey.jpe": photo(2, mode="L"),
        "cmyk.jpg": photo(3, mode="CMYK"),
        "turned.jpg": photo(4, exif=turned),
        "restarts.jpg": photo(5, restart_marker_rows=1),
        "large.jpg": photo(6, size=(200, 260), quality=30),
        "cafe\u0301.png": photo(7, "png", "P"),
        "caff.webp": photo(8, "webp", lossless=True),
        "b.gif": photo(9, "gif"),
        "c.bmp": photo(10, "bmp", size=(12, 16)),
        "d.pnm": photo(11, "ppm", size=(16, 12)),
        "alpha.png": builders.png(noise("alpha", 12, 14, 4)),
        "notes.txt": b"no picture",
    }
    for name, content in kinds.items():
        save(root / "kinds" / name, content)
    for n in range(150):  # More than the files whose sizes are sampled.
        save(root / f"many/{n % 2}/{n:03}.pgm", b"P5 %d 1 255\n" % (n + 1) + bytes(n + 1))
    for n in range(9):
        save(root / f"broken/a/{n}.jpg", photo(n)[: 200 if n == 4 else None])


def _example(n):
    features = {"id": n, "x": [n / 4, 0.5], "text": blob(n, n % 7), "raw": blob(n, 12)}
    return example(features | {"tokens": list(range(n % 5)), "image/label": n % 3})


def _array_record(path, records, group, *options):
    path.parent.mkdir(exist_ok=True)
    writer = ArrayRecordWriter(str(path), ",".join([f"group_size:{group}", *options]))
    for record in records:
        writer.write(record)
    writer.close()


def tfrecords(root):
    small = [_example(n) for n in range(45)]
    for n, records in enumerate([small[:20], [], small[20:]]):
        save(root / f"tfrecord/train-{n}", framed(records))
    save(root / "tfrecord_gzip/a.tfrecord.gz", gzip.compress(framed(small[:20])))
    save(root / "tfrecord_gzip/b.tfrecord", zlib.compress(framed(small[20:])))
    lists = [
        {"id": [[n]] * 2, "pairs": [[n, s] for s in range(n % 4)], "any": [[0.5] * (n % 3), [1.5]]}
        for n in range(17)
    ]
    save(root / "tfrecord_lists/a", framed(example({"id": n}, x) for n, x in enumerate(lists)))
    save(
        root / "tfrecord_gaps/a",
        framed(example({"id": 1, "t": [b"x"] * (n % 2)}) for n in range(9)),
    )
    for name, count, size in (("units", 900, 400), ("spans", 60, 5000), ("rows", 12, 16_400)):
        rows = [
            example({"id": n, "data": blob(n, size + n % 9), "tokens": [n % 50] * (n % 9)})
            for n in range(count)
        ]
        save(root / f"tfrecord_{name}/0.tfrecord", framed(rows[: count // 3]))
        save(root / f"tfrecord_{name}/1.tfrecord", framed(rows[count // 3 :]))
        if name != "spans":
            _array_record(root / f"arrayrecord_{name}/a", rows, 1 if name == "rows" else 50)
        if name == "units":
            _array_record(root / "arrayrecord_groups/a", rows, 50, "uncompressed")
    _array_record(root / "arrayrecord/a.array_record", small, 8)
    rows = (example({"image/encoded": photo(n), "image/class/label": n % 3}) for n in range(12))
    save(root / "tfrecord_photos/a.tfrecord", framed(rows))


def tars(root):
    def samples(numbers, size):
        for n in numbers:
            yield f"d.0/{n:04}.bin", blob(n, size + n % 9)
            yield f"d.0/{n:04}.CLS", b"%d" % (n % 3)

    save(root / "tar/train-000.tar", tar(samples(range(11), 5)))
    save(root / "tar/train-001.tar", tar([(".hidden.bin", b""), *samples(range(11, 25), 5)]))
    save(root / "tar_gzip/a.tar.gz", gzip.compress(tar(samples(range(11), 5))))
    save(root / "tar_gzip/b.tgz", gzip.compress(tar(samples(range(11, 25), 5))))
    apart = sorted(samples(range(19), 5), key=lambda member: member[0][-3:])
    save(root / "tar_apart/a.tar", tar(apart))
    save(root / "tar_gaps/a.tar", tar(list(samples(range(10), 5))[:-1]))
    save(root / "tar_units/a.tar", tar(samples(range(200), 900)))
    save(root / "tar_rows/a.tar", tar(samples(range(12), 16_400)))
    save(root / "tar_photos/a.tar", tar((f"{n}.jpg", photo(n)) for n in range(12)))


def _types(count=13):
    n = np.arange(count)
    return pa.table(
        {
            "time": pa.array(n * 10**9, pa.timestamp("ms")),
            "date": pa.array(n.astype(np.int32), pa.date32()),
            "price": pa.array(n / 4).cast(pa.decimal128(9, 2)),
            "whole": pa.array(n * 1.0).cast(pa.decimal128(9, 0)),
            "box": [{"x": i, "inner": {"y": i / 2}} for i in range(count)],
            "objects": [[{"kind": j} for j in range(i % 3)] for i in range(count)],
            "map": pa.array([[("k", i)] * (i % 3) for i in n], pa.map_(pa.string(), pa.int8())),
            "grid": [[[i, j] for j in range(i % 4)] for i in range(count)],
            "fixed": pa.FixedSizeListArray.from_arrays(np.arange(3 * count, dtype=np.uint8), 3),
            "gap": [None if i % 4 else i / 2 for i in range(count)],
        }
    )


def tables(root):
    def path(name):
        (root / name).parent.mkdir(exist_ok=True)
        return root / name

    gaps = pa.table({"age": [1, None, 3] * 4, "tags": [[1], None, [2, 3]] * 4})
    large = pa.table({"data": [blob(n, 17_000 + n) for n in range(12)], "id": range(12)})
    texts = pa.table({"text": [blob(n, 10 + n * 7 % 300) for n in range(400)], "id": range(400)})
    corpus = pa.table({"tokens": pa.array(documents(20_000), pa.list_(pa.int32()))})
    for kind, write in (("parquet", write_parquet), ("arrow", write_arrow)):
        plain = {"compression": "none"} if kind == "parquet" else {}  # The archive packs better.
        write(path(f"{kind}/0.{kind}"), table(20))
        write(path(f"{kind}/1.{kind}"), table(17, 20), compression="zstd")
        write(path(f"{kind}_types/a.{kind}"), _types())
        write(path(f"{kind}_gaps/a.{kind}"), gaps)
        write(path(f"{kind}_large/a.{kind}"), large, 3, **plain)
        write(path(f"{kind}_units/a.{kind}"), texts, 90, **plain)
        write(path(f"{kind}_tokens/a.{kind}"), corpus, 270, **plain)
    # Values that repeat, so that a sample of them decides the size of a row, and not the footer.
    repeats = pa.table({"text": ["x" * (100 + 700 * (n // 8)) for n in range(160)]})
    write_parquet(path("parquet_repeats/a.parquet"), repeats, 160, compression="none")
    write_arrow(path("arrow_file/a.feather"), table(37), new=pa.ipc.new_file, compression="lz4")


def lmdb(root):
    builders.database(root / "lmdb", (builders.datum(noise(str(n), 1, 2, 2), n) for n in range(9)))
    (root / "lmdb/lock.mdb").unlink()


def hugging_face(root, scratch):
    datasets = table_files.hugging_face(scratch)
    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["ant", "bee", "cat"])}
    rows = {
        "image": [{"bytes": photo(n), "path": f"{n}.jpg"} for n in range(12)],
        "label": [n % 3 for n in range(12)],
    }
    data = datasets.Dataset.from_dict(rows, datasets.Features(kinds))
    data.save_to_disk(root / "saved", num_shards=2)
    (root / "parquet_photos").mkdir()
    data.to_parquet(root / "parquet_photos/a.parquet", batch_size=5)


def csvs(root):
    def write(name, lines, end="\n"):
        content = "".join(line + end for line in lines).encode()
        save(root / name, gzip.compress(content) if name.endswith(".gz") else content)

    def rows(numbers):
        yield "id,x,flag,text,code,gap"
        for n in numbers:
            gap = n + 0.5 if n % 3 else "NA"
            yield f'{n},{n / 4},{n % 2 == 0},"caf\xe9, ""{n}""",0{n},{gap}'

    write("csv/a.csv", rows(range(20)))
    write("csv/b.csv.gz", rows(range(20, 37)), "\r\n")
    prices = (f"{n}.200;{n},5;{n};{n}" for n in range(1, 14))
    write("csv_semicolons/a.csv", ["\ufeffPrices", "", "count;price;price;", *prices])
    write("csv_text/a.txt", rows(range(9)))
    write("csv_tabs/a.tsv", ["text\tlabel", *(f'a "{n}\t{n % 2}' for n in range(13))])
    write("csv_bare/a.csv", (f"w{n}|{n},{n:03}" for n in range(1, 14)))
    write("csv_units/a.csv", ["id,text", *(f"{n % 97},{'w' * (n % 200)}" for n in range(3000))])
    wide = (",".join(str((n + c) % 50) for c in range(40)) for n in range(2500))
    write("csv_wide/a.csv", [",".join(f"c{c}" for c in range(40)), *wide])


def stores(root):
    wide = np.frombuffer(b"".join(blob(n, 500) for n in range(700)), np.uint8).reshape(700, 500)
    large = np.frombuffer(b"".join(blob(n, 2**14) for n in range(12)), np.uint8).reshape(12, -1)
    arrays = {
        "small": ({"x": noise("x", 23, 3) / np.float32(4), "y": np.arange(23)}, 5),
        "units": ({"x": wide, "y": np.arange(700, dtype=np.int16)}, 30),
        "rows": ({"x": large}, 1),
    }
    with h5py.File(root / "data.h5", "w") as file:
        for name, (columns, chunk) in arrays.items():
            group = zarr.open_group(root / f"{name}.zarr", mode="w")
            for key, array in columns.items():
                chunks = (chunk, *array.shape[1:])
                file.create_dataset(f"{name}/{key}", data=array, chunks=chunks)
                group.create_array(key, data=array, chunks=chunks)
        file["contiguous/x"] = wide
        texts = ["\xe9" * (n * n % 401) for n in range(500)]
        file.create_dataset("varying/text", data=texts, dtype=h5py.string_dtype())
        for key, dtype in (("tokens", np.int32), ("bytes", np.uint8)):
            column = file.create_dataset(f"varying/{key}", (500,), h5py.vlen_dtype(dtype))
            for n, row in enumerate(documents(500)):
                column[n] = np.array(row, dtype)


def token_files(root):
    rows = documents(1500)
    flat = np.array([token for row in rows for token in [*row, 0]][:-1], "<u2")
    save(root / "tokens/flat.bin", flat.tobytes())
    np.save(root / "tokens/flat.npy", flat[:300].astype(np.int32))
    header = np.array([20240520, 1, 300, *[0] * 253], "<i4")
    save(root / "tokens/llm.bin", header.tobytes() + flat[:300].tobytes())
    sentences = [row for row in rows[:60] if row]
    sizes = np.array([len(row) for row in sentences], "<i4")
    firsts = np.array([*range(0, len(sizes), 2), len(sizes)], "<i8")
    starts = 2 * (np.cumsum(sizes, dtype="<i8") - sizes)
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sizes), len(firsts))
    save(root / "megatron/a.idx", head + sizes.tobytes() + starts.tobytes() + firsts.tobytes())
    save(root / "megatron/a.bin", np.concatenate(sentences).astype("<u2").tobytes())


def large(root):
    """Files for the sizes of units that only much data reaches."""
    save(root / "large/a.tar", tar((f"{n}.bin", bytes(100_000)) for n in range(30)))
    save(root / "large/a.tfrecord", framed([example({"data": bytes(5000)})] * 60))
    write_arrow(root / "large/a.arrow", pa.table({"x": np.zeros(2**22 + 9, np.int64)}), 2**23)
    column = pa.chunked_array([np.zeros(2**20, np.int64)] * 33)
    write_parquet(root / "large/a.parquet", pa.table({"x": column, "y": column}), 2**26)
    with h5py.File(root / "large/a.h5", "w") as file:  # Chunks that were never written are zeros.
        for name, count, chunk in (("some", 2**18, 3), ("most", 2**22, 3), ("cut", 2**24, 2**20)):
            file.create_dataset(f"{name}/x", (count, 1000), np.uint8, chunks=(chunk, 1000))


def write(root, scratch):
    for make in (images, lmdb, tfrecords, tars, tables, csvs, stores, token_files, large):
        make(root)
    hugging_face(root, scratch)
