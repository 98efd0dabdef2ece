"""The photo sections run. Their figures mean nothing at this size."""

import shutil
import sys

from benchmarks import photos
from benchmarks.measure import Settings


def test_the_sections_run_beside_a_peer_that_reads_the_same_photos(tmp_path, monkeypatch):
    made_up = Settings(1, 0.01, 0.001, {})
    assert "1,280 files" in [*photos.photo_folder(str(tmp_path), made_up)][-2].name
    folder = shutil.copytree(tmp_path / "made-up-photos", tmp_path / "data" / "photos")
    (tmp_path / "peers").mkdir()
    (tmp_path / "peers" / "photos_peer.py").write_text("""print('{"images_per_s": 700}')""")
    monkeypatch.setattr(photos, "CONVERTED", {"mock": ("json", 2), "absent": ("absent", 2)})
    monkeypatch.setattr(photos, "_MANY_CORES", 3)
    settings = Settings(1, 0.01, 0.001, {}, str(folder), str(tmp_path / "peers"), [sys.executable])
    figures = {each.name: each.median for each in photos.photo_records(str(tmp_path), settings)}
    assert figures["towerfeed / mock"] == figures["towerfeed"] / 700
    assert "absent" not in figures
