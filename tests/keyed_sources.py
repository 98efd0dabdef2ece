"""For each reader, a way to write files, and a way to open them as sources that all differ.

The files' values depend on `v`, and their sizes do not.
"""

import io
import os
import pathlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import towerfeed as tw
from tests import builders, shard_files
from tests.builders import save
from towerfeed.datasets import affnist, cifar10, mnist, norb
from towerfeed.inputs.catalog.pairs import Pairs

READERS = {}


def reader(write):
    def register(open_all):
        READERS[open_all.__name__] = write, open_all

    return register


def bitmap(level, channels=3):
    pixels = np.full((4, 4, channels), level, np.uint8).squeeze()
    Image.fromarray(pixels).save(file := io.BytesIO(), "bmp")
    return file.getvalue()


def write_images(at, v, mask=0):
    for n, name in enumerate(["a/0", "a/1", "b/2"]):
        save(at / f"images/{name}.bmp", bitmap(n + v * (n == 1)))
        save(at / f"masks/{name}.bmp", bitmap(n + mask * (n == 2), 1))


@reader(write_images)
def images(at):
    folder, files = at / "images", sorted(at.glob("images/*/*"))
    options = [{}, {"size": 2}, {"size": 3}, {"size": 2, "channels": 1}, {"classes": ["b", "a"]}]
    options += [{"masks": at / "masks"}, {"background": (0, 0, 0)}, {"background": (9, 9, 9)}]
    labels = [None, [0, 1, 1], [1, 0, 1], ["x", "y", "y"]]
    listed = [tw.from_images(files, labels=each) for each in labels] + [tw.from_images(files[::-1])]
    return [tw.from_images(folder, **each) for each in options] + listed


@reader(lambda at, v: write_images(at, 0, v))
def masks(at):
    return [tw.from_images(at / "images", masks=at / "masks")]


@reader(lambda at, v: save(at / "a.csv", b'x,y\n1,"a"\n%d,\n3,c\n' % v))
def csv(at):
    options = [{}, {"quotes": False}, {"header": ["x", "y"]}, {"delimiter": ";"}, {"keys": ["x"]}]
    options += [{"keys": {"x": "y", "y": "x"}}, {"fill": {"y": "z"}}, {"schema": {"x": np.int8}}]
    return [tw.from_csv(at / "a.csv", **each) for each in options]


CHOICES = [{"fill": {"y": 0}}, {"fill": {"y": 1}}, {"keys": ["x"]}]
CHOICES += [{"keys": ["x"], "schema": {"x": np.int8}}, {"keys": {"x": "z"}}]


def table(v):
    return pa.table({"x": [1, 5 + v, 9], "y": [1, None, 3], "z": [7, 8 + v, 19]})


@reader(lambda at, v: pq.write_table(table(v), at / "a.parquet", compression=None))
def parquet(at):
    return [tw.from_parquet(at / "a.parquet", **each) for each in CHOICES]


def write_arrow(at, v):
    with pa.ipc.new_stream(str(at / "a.arrow"), table(v).schema) as file:
        file.write(table(v))


@reader(write_arrow)
def arrow(at):
    held = pa.ipc.open_stream((at / "a.arrow").read_bytes()).read_all()
    kinds = at / "a.arrow", held, held.slice(1), held.slice(0, 2)
    return [tw.from_arrow(data, **each) for data in kinds for each in CHOICES]


@reader(write_arrow)
def hugging_face(at):
    from datasets import Dataset, concatenate_datasets

    data = Dataset.from_file(str(at / "a.arrow"))
    made = [data, data.select(range(2)), data.select(range(1, 3))]
    made += [data.select(rows, keep_in_memory=True) for rows in ([2, 0], [1, 0])]
    made += [data.rename_columns({"x": "z", "z": "x"}), concatenate_datasets([data, data])]
    made += [data.remove_columns("x").add_column("x", [n, 0, 0]) for n in range(2)]
    return [tw.from_arrow(each, ["x", "z"]) for each in made]


@reader(lambda at, v: save(at / "a.jsonl", b'{"x":%d,"y":2,"z":3}\n{"x":1,"z":%d}\n' % (v, v + 4)))
def json(at):
    return [tw.from_json(at / "a.jsonl", **each) for each in CHOICES]


def write_examples(at, v):
    rows = [{"x": 1 + v, "y": 2, "z": 3}, {"x": 4, "z": 5 + v}]
    save(at / "a", shard_files.framed([shard_files.example(row) for row in rows]))


@reader(write_examples)
def tfrecords(at):
    return [tw.from_tfrecords(at / "a", **each) for each in CHOICES]


@reader(lambda at, v: save(at / "a.tar", shard_files.tar([("a.x", b"%d" % v), ("a.y", b"7")])))
def webdataset(at):
    options = [{}, {"keys": ["x"]}, {"keys": {"x": "y"}}, {"schema": {"x": int}}]
    return [tw.from_webdataset(at / "a.tar", **each) for each in options]


@reader(lambda at, v: save(at / "a", b"1 1:%d 2:3\n0 2:1\n" % (v + 1)))
def libsvm(at):
    options = [
        {},
        {"zero_based": True},
        {"multilabel": True},
        {"multilabel": True, "num_labels": 5},
    ]
    return [tw.from_libsvm(at / "a", width, **each) for width in (3, 4) for each in options]


@reader(lambda at, v: builders.database(at / "db", [builders.datum(bitmap(v), 1)]))
def lmdb(at):
    return [tw.from_lmdb(at / "db", size=size) for size in (None, 2)]


def write_tensors(at, v):
    for n in range(2):
        builders.nnef_file(at / f"{n}.dat", np.full((2, 3, 3, 3), n + 2 * v, np.uint8))


@reader(write_tensors)
def nnef(at):
    one, two = at / "0.dat", at / "1.dat"
    tensors = [{"x": one}, {"y": one}, {"x": two}, {"x": [one, two]}, {"x": [two, one]}]
    return [*map(tw.from_nnef, tensors), tw.from_nnef({"x": one}, layout="CHW")]


@reader(lambda at, v: np.save(at / "a.npy", np.arange(6) + v))
def npy(at):
    array = np.load(at / "a.npy", "r")
    columns = [{"x": array}, {"y": array}, {"x": array[::-1]}, {"x": [array[:1], array[1:]]}]
    columns += [{"x": [array[:2], array[2:]]}, {"x": list(map(str, array))}]
    return list(map(tw.from_arrays, columns))


def write_tokens(at, v):
    save(at / "a.bin", np.array([1, 0, 2 + v, 0, 5, 1, 0, 0, 7, 0], "u2").tobytes())


@reader(write_tokens)
def token_file(at):
    options = [("u2", None), ("u2", 0), ("u2", 1), ("u4", None), ("i4", None)]
    return [tw.from_token_file(at / "a.bin", *each) for each in options]


@reader(write_tokens)
def packed(at):
    options = [
        (4,),
        (5,),
        (4, True),
        (4, False, True),
        (4, False, False, 1),
        (4, False, False, None),
    ]
    return [tw.pack(tw.from_token_file(at / "a.bin", "u2", 0), *each) for each in options]


@reader(lambda at, v: save(at / "t", b"a\t0\nb\t%d\n" % v))
def token_windows(at):
    vectors = {"a": [1.0], "b": [2.0]}
    options = [(vectors, "01", 1), (vectors, "01", 2), (vectors, "10", 1), (vectors, "012", 1)]
    options += [(vectors | {"b": [3.0]}, "01", 1)]
    return [tw.from_tokens(at / "t", each, list(names), n) for each, names, n in options]


def write_hdf5(at, v):
    import h5py

    with h5py.File(at / "part.h5", "w") as file:
        file["x"] = np.arange(4) + v
    with h5py.File(at / "a.h5", "w") as file:
        file.update(x=np.arange(4) + v, y=np.arange(4) - v)
    if not (at / "virtual.h5").exists():
        with h5py.File(at / "virtual.h5", "w") as file:
            layout = h5py.VirtualLayout((4,), np.int64)
            layout[:] = h5py.VirtualSource("part.h5", "x", (4,))
            file.create_virtual_dataset("x", layout)


def lazily(x, y):
    columns = [{"x": x}, {"x": y}, {"y": x}, {"x": x, "z": np.zeros(4)}, {"x": x, "z": np.ones(4)}]
    return [tw.from_arrays(each, lazy=True) for each in columns]


@reader(write_hdf5)
def hdf5(at):
    import h5py

    file, virtual = h5py.File(at / "a.h5"), h5py.File(at / "virtual.h5")
    return [*lazily(file["x"], file["y"]), tw.from_arrays(dict(virtual), lazy=True)]


def write_zarr(at, v):
    import zarr

    for name in "xy":
        array = zarr.create_array(
            at / name, shape=(4,), chunks=(2,), dtype="i8", compressors=None, overwrite=True
        )
        array[:] = [1, 2, 3, ord(name) + v]


@reader(write_zarr)
def zarr(at):
    import zarr

    return lazily(*(zarr.open_array(at / name, mode="r") for name in "xy"))


def lines(step):
    return lambda chunk: ({"x": n * step} for n in pathlib.Path(chunk[0]).read_bytes()[chunk[1] :])


@reader(lambda at, v: save(at / "a", bytes([1, 2, v])))
def generator(at):
    path = str(at / "a")
    options = [(1, [(path, 0)], 3), (2, [(path, 0)], 3), (1, [(path, 1)], 2)]
    sources = [tw.from_generator(lines(step), *rest) for step, *rest in options]
    return [*sources, tw.from_generator(lines(1), [(path, 0)], 3, schema={"x": np.int8})]


@reader(lambda at, v: builders.mnist(at, seed=v, zipped=False))
def digits(at):
    train, test = (mnist.open_split(str(at), split) for split in ("train", "test"))
    return [train, test, Pairs(train, 2), Pairs(train, 3), Pairs(test, 2)]


def write_npz(at, v):
    (x, y), (test_x, test_y) = (builders.rows(20, (28, 28), seed=v + n) for n in (0, 2))
    np.savez(at / "mnist.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)


@reader(write_npz)
def digits_in_an_archive(at):
    return [mnist.open_split(str(at), split) for split in ("train", "test")]


def change_a_byte(path, at, v):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([v]), at)


def write_others(at, v):
    builders.cifar10(at / "cifar10")
    builders.norb(at / "norb", 3, 2)
    for path in [*at.glob("cifar10/*"), *at.glob("norb/*-dat.mat")]:
        change_a_byte(path, 100, v)
    builders.affnist_file(at / "affnist/test.mat", *builders.rows(5, (40, 40), seed=v))


@reader(write_others)
def named(at):
    modules = {"cifar10": cifar10, "norb": norb, "affnist": affnist}
    sources = [module.open_split(str(at / name), "test") for name, module in modules.items()]
    return [*sources, cifar10.open_split(str(at / "cifar10"), "train")]


@reader(lambda at, v: tw.write_records(tw.from_arrays({"x": [1, v], "y": [3, 4]}), at / "r"))
def records(at):
    return [tw.from_records(at / "r")]


def keys_of(name, folder):
    return [source.content_key() for source in READERS[name][1](pathlib.Path(folder))]
