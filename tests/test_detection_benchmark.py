"""The section on detection runs. Its figures mean nothing at this size."""

from benchmarks import detection, photos
from benchmarks.measure import Settings

# Its rate tells how many photos it was given.
MOCK = """
import glob, json, sys
print(json.dumps({"rows_per_s": 100 * len(glob.glob(sys.argv[3] + "/val2017/*/*"))}))
"""


def test_it_runs_beside_a_peer_that_reads_the_same_photos(tmp_path, monkeypatch, short_calls):
    (tmp_path / "media_peer.py").write_text(MOCK)
    monkeypatch.setattr(photos, "python_with", lambda *_: photos.sys.executable)
    settings = Settings(1, 0.01, 0.001, {}, peer_folder=str(tmp_path))
    figures = {each.name: each.median for each in detection.detection(str(tmp_path), settings)}
    assert figures["towerfeed / torchvision"] == figures["large-scale jitter, towerfeed"] / 400
    assert figures["SSD's recipe, towerfeed"] > 0
