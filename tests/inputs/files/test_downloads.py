"""download_dir: what is fetched, what is kept, and that nothing there can give wrong bytes."""

import errno
import fcntl
import os
import shutil
import types

import numpy as np
import pytest
import xxhash

from tests import keyed_store, support
from tests.keyed_store import OPTIONS, served_bytes
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files import block_folder, downloads, storage
from towerfeed.inputs.files.files import File, read_ranges

store = keyed_store.store
PHOTO = 100_003


def opened(path, folder, limit=None):
    return File.at(storage.located(keyed_store.url(path), OPTIONS, folder, limit))


def written(path, size, seed=0):
    path.write_bytes(content := np.random.default_rng(seed).bytes(size))
    return content


def kept(folder):
    return sorted(folder.rglob("*.blocks"))


def used(folder):
    """What `du` says on a disk with pages of 4 KiB."""
    return sum(-(-path.lstat().st_size // 4096) * 4096 for path in folder.rglob("*"))


def read_photos(file, content, seed):
    order = np.random.default_rng(seed).permutation(file.size // PHOTO).tolist()
    for at in range(0, len(order), 8):
        starts = [number * PHOTO for number in order[at : at + 8]]
        found = read_ranges([(file, start, PHOTO) for start in starts])
        assert found == [content[start : start + PHOTO] for start in starts]


def test_photos_cost_a_request_each_and_later_epochs_and_runs_none(tmp_path, store):
    content = written(tmp_path / "a", 100 * PHOTO)
    read_photos(file := opened(tmp_path / "a", tmp_path / "kept"), content, 0)
    assert served_bytes() == len(content) and len(store.served) <= 101
    store.served.clear()
    read_photos(file, content, 1)
    assert opened(tmp_path / "a", tmp_path / "kept").read() == content and not store.served
    assert used(tmp_path / "kept") < 1.02 * len(content)


@pytest.mark.parametrize("limit", [1, 300_000, 1_000_000, None])
def test_any_ranges_are_right_and_within_the_limit_whatever_befalls_the_folder(
    tmp_path, store, monkeypatch, limit
):
    monkeypatch.setattr(downloads, "SEGMENT", 2**17)
    rng, folder = np.random.default_rng(limit or 0), tmp_path / "kept"
    contents = [written(tmp_path / str(n), n) for n in (1, 8192, 8193, 2**17, 1_500_001)]
    files = [opened(tmp_path / str(len(content)), folder, limit) for content in contents]
    for _ in range(60):
        numbers = rng.choice([0, 1, 2, 3, 4, 4, 4, 4], 5).tolist()
        starts = [int(rng.integers(files[n].size)) for n in numbers]
        sizes = [int(2 ** rng.uniform(0, 18)) for _ in numbers]
        asked = [
            (n, a, min(b, files[n].size - a))
            for n, a, b in zip(numbers, starts, sizes, strict=True)
        ]
        found = read_ranges([(files[n], start, size) for n, start, size in asked])
        assert found == [contents[n][start : start + size] for n, start, size in asked]
        assert used(folder) <= max(limit or 2**40, 2**14)
        victims = [*kept(folder), folder / block_folder.FOLDER / "ledger"]
        victim, harm = victims[rng.integers(len(victims))], rng.integers(8)
        if size := victim.exists() and victim.stat().st_size:
            if harm == 0:
                support.flip_bit(victim, int(rng.integers(size)))
            elif harm == 1:
                os.truncate(victim, rng.integers(size))
            elif harm == 2:
                victim.write_bytes(rng.bytes(size))
            elif harm == 3:
                victim.write_bytes(victims[0].read_bytes()[:size])
            elif harm == 4:
                victim.unlink()


def test_only_a_damaged_block_is_fetched_again_and_only_once(tmp_path, store):
    content = written(tmp_path / "a", 10**6)
    (file := opened(tmp_path / "a", tmp_path / "kept")).read()
    support.flip_bit(kept(tmp_path / "kept")[0], 500_000)
    store.served.clear()
    assert file.read() == content and file.read() == content
    assert served_bytes() == downloads.BLOCK


def test_data_past_the_limit_are_hardly_fetched_more_than_without(tmp_path, store):
    content = written(tmp_path / "a", 100 * PHOTO)
    read_photos(opened(tmp_path / "a", tmp_path / "kept", 10**6), content, 0)
    assert served_bytes() < 1.09 * len(content)
    assert 0 < used(tmp_path / "kept") <= 10**6


def test_the_oldest_go_first_and_nothing_of_anothers(tmp_path, store):
    folder, own = tmp_path / "kept", tmp_path / "kept" / block_folder.FOLDER
    for bucket in range(256):
        (own / f"{bucket:02x}").mkdir(parents=True)
        (own / f"{bucket:02x}/notes.blocks").write_bytes(b"mine")
        (own / f"{bucket:02x}/{bucket:02x}{'0' * 30}.blocks").symlink_to(tmp_path / "0")
    files = []
    for number in range(30):
        written(tmp_path / str(number), PHOTO, number)
        before = set(kept(folder))
        files.append(opened(tmp_path / str(number), folder, 11 * PHOTO + 2**14))
        files[-1].read()
        (new,) = set(kept(folder)) - before
        os.utime(new, (number + 1, number + 1))  # A clock's tick is longer than a read.
    store.served.clear()
    read_ranges([(file, 0, PHOTO) for file in files[20:]])
    assert not store.served
    assert sum(not path.is_symlink() for path in kept(folder)) == 256 + 10
    assert sum(path.is_symlink() for path in kept(folder)) == 256 and (tmp_path / "0").exists()


def test_reading_and_adding_list_no_folder(tmp_path, store, monkeypatch):
    monkeypatch.setattr(downloads, "SEGMENT", 2**13)
    written(tmp_path / "a", 2**13 * 600)
    opened(tmp_path / "a", tmp_path / "kept").read(0, 2**13 * 599)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    file = opened(tmp_path / "a", tmp_path / "kept")
    assert file.read(0, 99) and file.read(2**13 * 599) and not listed


def test_the_default_limit_is_half_of_the_room(tmp_path, store, monkeypatch):
    folder = tmp_path / "kept"

    def usage(_):
        return types.SimpleNamespace(free=2_000_000 - used(folder))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for number in range(20):
        written(tmp_path / str(number), PHOTO)
        opened(tmp_path / str(number), folder).read()
    assert 800_000 < used(folder) < 1_050_000


def test_a_changed_file_never_gives_its_old_blocks_or_a_mixture(tmp_path, store):
    old = written(tmp_path / "a", PHOTO)
    file = opened(tmp_path / "a", tmp_path / "kept")
    assert file.read(0, 99) == old[:99]
    new = written(tmp_path / "b", PHOTO, 1)
    os.replace(tmp_path / "b", tmp_path / "a")
    assert opened(tmp_path / "a", tmp_path / "kept").read() == new
    opened_before = File(opened(tmp_path / "a", tmp_path / "kept").path, PHOTO, file.stamp)
    with pytest.raises(DataError, match="has changed"):
        opened_before.read()


def test_a_file_without_a_version_is_not_kept(tmp_path, store, monkeypatch, caplog):
    monkeypatch.setattr(store, "info", lambda *_: {"type": "file", "size": 9})
    for seed in range(2):
        content = written(tmp_path / "a", 9, seed)
        assert opened(tmp_path / "a", tmp_path / "kept").read() == content
    assert "no ETag or time" in caplog.text


@pytest.mark.parametrize("trouble", ["full", "unwritable", "locked"])
def test_a_folder_that_takes_nothing_costs_one_message(
    tmp_path, store, monkeypatch, caplog, trouble
):
    content, folder = written(tmp_path / "a", 16 * PHOTO), tmp_path / "kept"
    (file := opened(tmp_path / "a", folder)).read(0, PHOTO)

    def fail(*_):
        raise OSError(code := errno.ENOSPC if trouble == "full" else errno.EROFS, os.strerror(code))

    with open(folder / block_folder.FOLDER / "ledger", "rb") as ledger:
        if trouble == "locked":
            monkeypatch.setattr(block_folder, "LOCK_SECONDS", 0)
            fcntl.flock(ledger, fcntl.LOCK_EX)
        elif trouble == "full":
            monkeypatch.setattr(os, "pwrite", fail)
        else:
            monkeypatch.setattr(block_folder, "open_own", fail)
        read_photos(file := opened(tmp_path / "a", folder), content, 0)
    assert caplog.text.count("are not kept") == 1
    store.served.clear()
    assert file.read(0, PHOTO) == content[:PHOTO] and not store.served


RANKS = """
import os, signal, sys, fsspec, numpy as np
from tests.keyed_store import Keyed, OPTIONS, served_bytes, url
from towerfeed.inputs.files import downloads, storage
from towerfeed.inputs.files.files import File, read_ranges

fsspec.register_implementation("keyed", Keyed)
path, folder = sys.argv[1:]
content = open(path, "rb").read()
downloads.PATIENCE_SECONDS = downloads.block_folder.LOCK_SECONDS = 600

def rank(number):
    file = File.at(storage.located(url(path), OPTIONS, folder))
    for start in np.random.default_rng(number // 2).permutation(range(0, file.size, 100_000)):
        assert file.read(start, 100_000) == content[start : start + 100_000]
    os.write(1, b"%d\\n" % served_bytes())

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def forked(call):
    if not (child := os.fork()):
        call()
        os._exit(0)
    return child

def killed_fetching():
    Keyed.before_serving = die
    rank(0)

def killed_writing():
    write = os.pwrite
    os.pwrite = lambda fd, data, at: write(fd, data[:9999], at) if len(data) < 9999 else die()
    rank(0)

for call in (killed_fetching, killed_writing):
    assert os.waitpid(forked(call), 0)[1] == signal.SIGKILL
children = [forked(lambda: rank(number)) for number in range(4)]
assert not any(os.waitpid(child, 0)[1] for child in children)
"""


def test_four_ranks_fetch_each_byte_once_after_others_were_killed(tmp_path):
    written(tmp_path / "a", 6_000_000)
    output, _ = support.python("-c", RANKS, tmp_path / "a", tmp_path / "kept")
    fetched = [int(line) for line in output.split() if line.isdigit()]
    assert len(fetched) == 4 and sum(fetched) == 6_000_000


def test_the_stored_form_is_the_documented_one(tmp_path, store):
    content = written(tmp_path / "a", 20_000)
    file = opened(tmp_path / "a", tmp_path / "kept")
    file.read(19_000), file.read(0, 1)
    name = xxhash.xxh3_128_hexdigest(f"{file.path}\0{20_000}\0{file.stamp}\0{0}".encode())
    stored = (tmp_path / f"kept/towerfeed-blocks-1/{name[:2]}/{name}.blocks").read_bytes()
    first, last, seed = content[:8192], content[16384:], int(name[-15:], 16)
    header = [48 + len(last), xxhash.xxh3_64_intdigest(first, seed), 0, 0]
    header += [48, xxhash.xxh3_64_intdigest(last, seed + 16384)]
    assert stored == np.array(header, "<u8").tobytes() + last + first
