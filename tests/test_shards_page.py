"""Runs what docs/shards.md shows."""

import io
import re
import shutil

import pytest
from PIL import Image

import towerfeed
from tests.shard_files import example, framed, tar
from tests.support import ROOT
from towerfeed.commands import index
from towerfeed.datasets.shards import tfrecords


@pytest.fixture
def folder(tmp_path, monkeypatch):
    Image.new("RGB", (40, 30), "red").save(photo := io.BytesIO(), "JPEG")
    record = example({"image/encoded": photo.getvalue(), "image/class/label": 3})
    for name, content in {
        "imagenet/train-{}": framed([record] * 5),
        "tars/train-00{}.tar": tar([("a.jpg", photo.getvalue()), ("a.cls", b"3")]),
    }.items():
        (tmp_path / name).parent.mkdir()
        for shard in range(2):
            (tmp_path / name.format(shard)).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_page_runs(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/shards.md").read_text(), re.S)
    exec(code, {})


def test_the_command_stores_indexes_that_a_copy_uses(folder, capsys, monkeypatch):
    index.run(None, "imagenet")
    assert f"2 file(s) in {folder}/imagenet/.towerfeed-index" in capsys.readouterr().out
    copy = shutil.copytree("imagenet", "copy", copy_function=shutil.copyfile)
    monkeypatch.setattr(tfrecords, "index_records", None)
    assert towerfeed.from_tfrecords(copy).read([9])["image/class/label"].tolist() == [3]
