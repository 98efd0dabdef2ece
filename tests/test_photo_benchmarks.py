"""The photo sections run. Their figures mean nothing at this size."""

import json
import os
import subprocess
import sys

from benchmarks import photos
from benchmarks.measure import PEER_FOLDER, Settings

# Its rate tells how many photos it was given.
MOCK = """
import glob, json, sys
print(json.dumps({"images_per_s": 100 * len(glob.glob(sys.argv[3] + "/*/*"))}))
"""


def test_the_sections_run_beside_a_peer_that_reads_the_same_photos(tmp_path, monkeypatch):
    (tmp_path / "peers").mkdir()
    (tmp_path / "peers" / "photos_peer.py").write_text(MOCK)
    settings = Settings(1, 0.01, 0.001, {}, peer_folder=str(tmp_path / "peers"))
    assert "1,280 files" in [*photos.photo_folder(str(tmp_path), settings)][-2].name
    monkeypatch.setattr(photos, "CONVERTED", {"mock": ("json", 2), "absent": ("absent", 2)})
    monkeypatch.setattr(photos, "_MANY_CORES", 3)
    figures = {each.name: each.median for each in photos.photo_records(str(tmp_path), settings)}
    assert figures["towerfeed / mock"] == figures["towerfeed"] / 400
    assert "absent" not in figures


def test_the_pytorch_peer_reads_the_folder_that_it_is_given(tmp_path):
    folder = photos.folder_of(str(tmp_path), Settings(1, 0.01, 0.001, {}))
    program = (
        "import common, runpy; common.WARMUP_SECONDS = 0.001;"
        "runpy.run_module('photos_peer', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "pytorch", "0.01", os.path.abspath(folder)]
    assert json.loads(subprocess.check_output(command, cwd=PEER_FOLDER))["images_per_s"] > 0
