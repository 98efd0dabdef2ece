"""Writes tables with pyarrow and Hugging Face, and gives their rows as those libraries do."""

import io
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import towerfeed
from tests.contract import plain


def hugging_face(folder):
    """The `datasets` package, offline and with its cache in `folder`."""
    os.environ.update(HF_HOME=str(folder), HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import datasets

    datasets.disable_progress_bars()
    return datasets


def encoded(value):
    if isinstance(value, list):
        return list(map(encoded, value))
    return value.encode() if isinstance(value, str) else value


def right(table):
    """The columns of a table, or of a dict of lists, with text as bytes."""
    columns = table if isinstance(table, dict) else table.to_pydict()
    return {name: encoded(list(values)) for name, values in columns.items()}


def rows(source):
    return {name: plain(values) for name, values in source.read(np.arange(len(source))).items()}


def mixed(count, first=0):
    numbers = np.arange(first, first + count)
    return pa.table(
        {
            "id": numbers,
            "x": (numbers / 4).astype(np.float32),
            "even": numbers % 2 == 0,
            "text": pa.array([f"é{n}\0" * (n % 4) for n in numbers], pa.string()),
            "tag": pa.array([f"tag{n // 5}" for n in numbers], pa.string()).dictionary_encode(),
            "pair": pa.array([[n, -n] for n in numbers], pa.list_(pa.int32())),
            "tokens": pa.array([list(range(n % 5)) for n in numbers], pa.list_(pa.int16())),
            "words": pa.array([[str(n)] * (n % 3) for n in numbers], pa.list_(pa.string())),
        }
    )


def write_parquet(path, table, group=7, **options):
    pq.write_table(table, path, row_group_size=group, **options)
    return path


def write_arrow(path, table, group=7, new=pa.ipc.new_stream, **options):
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, group)
    return path


def open_as(form, folder, tables, *arguments, **options):
    """A source of these shards, as "parquet" files, "arrow" streams or one "table"."""
    if form == "table":
        return towerfeed.from_arrow(pa.concat_tables(tables), *arguments, **options)
    write = {"parquet": write_parquet, "arrow": write_arrow}[form]
    paths = [write(folder / f"{n}.{form}", table) for n, table in enumerate(tables)]
    return getattr(towerfeed, f"from_{form}")(paths, *arguments, **options)


def pictures(count):
    """PNG files of several sizes, and their pixels."""
    rng, files = np.random.default_rng(0), []
    pixels = [rng.integers(0, 256, (12 + n % 3, 12 + n % 5, 3), np.uint8) for n in range(count)]
    for image in pixels:
        Image.fromarray(image).save(stream := io.BytesIO(), "PNG")
        files.append(stream.getvalue())
    return files, pixels
