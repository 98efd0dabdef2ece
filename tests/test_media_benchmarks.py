"""The sections on detection, speech and video run. Their figures mean nothing at this size."""

from benchmarks import detection, media, photos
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


def test_the_sections_on_speech_and_video_run(tmp_path, monkeypatch):
    (tmp_path / "media_peer.py").write_text("""print('{"rows_per_s": 50}')""")
    monkeypatch.setattr(photos, "python_with", lambda *_: photos.sys.executable)
    monkeypatch.setattr(
        photos, "apart", lambda call, *more: call(*more) if call is media._one_clip else 1.0
    )
    settings = Settings(1, 0.01, 0.001, {}, peer_folder=str(tmp_path))
    for section, peer in (media.speech, "transformers"), (media.video, "torchcodec"):
        figures = {each.name: each.median for each in section(str(tmp_path), settings)}
        assert figures[f"towerfeed / {peer}"] == figures["towerfeed"] / 50 > 0
    assert len(list(media.long_files(str(tmp_path), settings))) == 14
