"""Runs what docs/tables.md shows."""

import re

import h5py
import numpy as np
import pyarrow as pa

from tests.support import ROOT
from tests.table_files import pictures, write_parquet


def test_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = pictures(4)[0]
    (tmp_path / "data").mkdir()
    images = [{"bytes": file, "path": "a.png"} for file in files]
    write_parquet("data/train-0.parquet", pa.table({"image": images, "label": range(4)}))
    for number, file in enumerate(files):
        (tmp_path / f"{number}.png").write_bytes(file)
    (tmp_path / "labels.csv").write_text("path,label\n1.png,dog\n0.png,cat\n3.png,dog\n")
    with h5py.File("data.h5", "w") as stored:
        stored["x"] = np.ones((8, 3))
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/tables.md").read_text(), re.S):
        exec(code, names)
    assert names["photos"].classes == ["cat", "dog"]
    assert names["photos"].read([0, 1])["image"].tolist() == [files[1], files[0]]
