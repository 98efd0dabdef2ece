import functools
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import pytest

import towerfeed
from tests import builders
from tests.support import assert_same, everything, python
from tests.tensors import take
from towerfeed import DataError
from towerfeed.datasets.conversion import download

pytestmark = pytest.mark.filterwarnings("ignore:.*the official CIFAR-10")


def convert(name, *flags, code=0):
    return python("-m", f"towerfeed.datasets.{name}", *flags, code=code)


@pytest.mark.parametrize("name", ["mnist", "norb", "cifar10", "affnist"])
def test_records_and_raw_files_give_the_same_stream(data, tmp_path, name):
    flags = [f"--data_dir={data.dir}", f"--output_dir={tmp_path}", "--max_shard=10"]
    out, bar = convert(name, *flags, f"--compression={'gzip' if name == 'norb' else 'none'}")
    assert f"Wrote {name}-test: {len(getattr(data, name)['test'][0])} rows" in out
    assert "100%" in bar
    for split in ("train", "test"):
        feeds = [
            towerfeed.load(name, split, d, batch_size=50, seed=3) for d in (data.dir, tmp_path)
        ]
        assert "the records" in feeds[1].source.name
        assert_same(*(take(feed, 2) for feed in feeds))
        assert feeds[0].state(1) == feeds[1].state(1)


def test_the_2017_flags_get_a_note_and_records_then_come_first(tmp_path):
    builders.mnist(tmp_path)
    _, err = convert(
        "mnist", f"--data_dir={tmp_path}", "--split=test", "--shift=6", "--multi_targets"
    )
    assert "--shift now applies when reading" in err and "num_targets=2" in err
    assert "the records" in towerfeed.load("mnist", "test", tmp_path).source.name
    assert "train-images" in towerfeed.load("mnist", "train", tmp_path).source.name


def test_a_bad_download_leaves_earlier_records_and_no_traceback(tmp_path):
    images, _ = builders.mnist(tmp_path)["train"]
    convert("mnist", f"--data_dir={tmp_path}")
    builders.mnist(tmp_path, seed=1)
    cut = tmp_path / "t10k-images-idx3-ubyte.gz"
    cut.write_bytes(cut.read_bytes()[:-4])
    _, err = convert("mnist", f"--data_dir={tmp_path}", code=1)
    assert f"error: {cut} is cut short" in err and "Traceback" not in err
    kept = everything(towerfeed.load("mnist", "train", tmp_path).source)
    assert kept["image"].tobytes() == images.tobytes()


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder, and its address on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Quiet, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield tmp_path / "served", f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".towerfeed.lock")


def test_a_broken_download_is_never_kept_and_the_next_mirror_is_tried(served, tmp_path):
    (root, url), folder = served, tmp_path / "data"
    builders.save(root / "page/a.gz", b"<html>Forbidden</html>")
    builders.save(root / "good/a.gz", b"content")
    wanted = [download.Download("test", "a.gz", hashlib.sha256(b"content").hexdigest())]
    mirrors = [f"{url}/{name}/" for name in ("gone", "page", "good")]
    with pytest.raises(DataError, match=r"(?s)Could not download a\.gz.*404.*checksum is wrong"):
        download.fetch(wanted, mirrors[:2], str(folder))
    assert visible(folder) == []
    download.fetch(wanted, mirrors, str(folder))
    assert visible(folder) == ["a.gz"] and (folder / "a.gz").read_bytes() == b"content"
    download.fetch(wanted, mirrors[:1], str(folder))  # It is there, so nothing is asked for.
    (folder / "a.gz").write_bytes(b"the user's own")
    with pytest.raises(DataError, match="is there but is not the official file"):
        download.fetch(wanted, mirrors, str(folder))


def test_affnist_downloads_are_checked_as_zips(data, served, tmp_path):
    root, url = served
    whole = shutil.make_archive(
        root / "good/test_batches", "zip", data.dir / "affnist", "test_batches"
    )
    builders.save(root / "cut/test_batches.zip", Path(whole).read_bytes()[:-100])
    flags = [f"--data_dir={tmp_path}/new", "--download", "--split=test"]
    convert("affnist", *flags, f"--mirrors={url}/cut", code=1)
    assert visible(tmp_path / "new") == []
    out, _ = convert("affnist", *flags, f"--mirrors={url}/cut,{url}/good")
    assert "Wrote affnist-test: 33 rows" in out


def test_the_real_mnist_files_pass_their_checksums(shared, served, tmp_path):
    root, url = served
    shutil.copytree(shared / "mnist", root)
    flags = [f"--data_dir={tmp_path}/new", "--download", "--split=test", f"--mirrors={url}"]
    out, bars = convert("mnist", *flags)
    assert "Wrote mnist-test: 10000 rows" in out and "1.65M/1.65M" in bars
