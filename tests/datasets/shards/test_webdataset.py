import gzip
import io
import tarfile

import numpy as np
import pytest

from benchmarks.server import serving
from tests.shard_files import all_rows, as_lists, assert_a_copy_reads, framed, tar
from towerfeed.datasets.shards.webdataset import from_webdataset
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files import retries
from towerfeed.inputs.sources.access import How

PAIRS = [("a.jpg", b"A" * 600), ("a.cls", b"1"), ("b.jpg", b"B"), ("b.cls", b"2\n")]


def opened(folder, *shards, **choices):
    for number, content in enumerate(shards):
        (folder / f"{number}.tar").write_bytes(content)
    return from_webdataset(folder, **choices)


@pytest.mark.parametrize("size", [300, 20_000])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("scattered", [False, True])
def test_any_rows_come_back_in_any_order_from_disk_or_an_unreliable_server(
    tmp_path, monkeypatch, size, pack, scattered
):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 1e-4)
    rng, expected = np.random.default_rng(0), {"__key__": [], "bin": [], "cls": []}
    formats = [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT]
    for number, length in enumerate([40, 0, 40, 40]):
        members = []
        for row in range(length):  # Every shard has the same keys, and some are long.
            key, blob = "é" * (row % 3 * 30) + f"/{row:050}", rng.bytes(rng.integers(2 * size))
            members += [(f"{key}.bin", blob), (f"{key}.CLS", b"%d" % row), (f"{key}-note", b"x")]
            for name, value in zip(expected, [key.encode(), blob, row], strict=True):
                expected[name].append(value)
        members = members[::3] + members[:0:-3] + members[-2::-3] if scattered else members
        (tmp_path / str(number)).write_bytes(pack(tar(members, format=formats[number])))
    with serving(tmp_path, faults=0.15) as server:
        local, remote = from_webdataset(tmp_path), from_webdataset(server.url)
        assert local.access.how is (How.ROWS if size > 2**14 and pack is bytes else How.UNITS)
        assert local.fingerprint == remote.fingerprint
        for source in (local, remote):
            runs = rng.integers(120, size=30), [119], range(50, 60), [61, 45]
            assert_a_copy_reads(source, runs, expected)
    assert all_rows(local) == expected
    assert local.origin(40) == str(tmp_path / "2")
    with local.open(["cls"]) as read:
        assert as_lists(read(np.array([43]))) == {"cls": [3]}


def test_names_become_keys_and_fields(tmp_path):
    names = ["a/22.0/1.1.png", "a/22.0/._1.1.png", "a/.DS_Store", "LICENSE", "__meta__/x.json"]
    source = opened(tmp_path, tar([(name, name.encode()) for name in names]))
    assert all_rows(source) == {"__key__": [b"a/22.0/1"], "1.png": [b"a/22.0/1.1.png"]}


def test_a_sample_that_lacks_a_field_is_named_or_filled(tmp_path):
    for shards in ([tar(PAIRS), tar(PAIRS[:3])], [tar(PAIRS), tar(PAIRS[2:3])]):
        with pytest.raises(DataError, match=r"1\.tar, the sample 'b' has no 'cls'"):
            opened(tmp_path, *shards)
    assert all_rows(from_webdataset(tmp_path, {"image": "jpg"}))["image"][1:] == [b"B", b"B"]
    assert all_rows(from_webdataset(tmp_path, fill={"cls": -1}))["cls"] == [1, 2, -1]


def test_a_class_that_is_no_integer_is_named_and_can_be_read_as_bytes(tmp_path):
    with pytest.raises(DataError, match=r"0\.tar, sample 2 .* c\.cls holds b'cat'"):
        all_rows(opened(tmp_path, tar([*PAIRS, ("c.jpg", b""), ("c.cls", b"cat")])))
    assert all_rows(from_webdataset(tmp_path, schema={"cls": bytes}))["cls"][2] == b"cat"


def test_every_cut_before_the_end_mark_is_caught(tmp_path):
    content = tar(PAIRS)
    end = -(-len(content.rstrip(b"\0")) // 512) * 512
    for pack in (bytes, gzip.compress):
        for size in range(256, end + 512, 256):
            with pytest.raises(DataError, match=r"0\.tar .*cut"):
                opened(tmp_path, pack(content[:size]))
    with pytest.raises(DataError, match=r"0\.tar is cut short"):
        opened(tmp_path, gzip.compress(content)[:-4])


def test_damage_and_other_content_are_named(tmp_path):
    content, stream = tar(PAIRS, format=tarfile.USTAR_FORMAT), io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        link = tarfile.TarInfo("a.jpg")
        link.type, link.linkname = tarfile.LNKTYPE, "b.jpg"
        archive.addfile(link)
    for bad, message in [
        (content.replace(b"b.jpg", b"c.jpg"), "damaged header at byte 2560"),
        (content * 2, "joined archives"),
        (tar(PAIRS + PAIRS[:1]), r"holds a\.jpg twice"),
        (stream.getvalue(), "as a link"),
        (framed([b"abc"]), "from_tfrecords"),
        (tar([]), "no samples"),
    ]:
        with pytest.raises(DataError, match=message):
            opened(tmp_path, bad)
    with pytest.warns(UserWarning, match=r"0\.tar has no bytes"):
        source = opened(tmp_path, b"", content)
    (tmp_path / "1.tar").write_bytes(content + bytes(512))
    with pytest.raises(DataError, match=r"1\.tar has changed"):
        source.read([0])


def by_webdataset(path):
    module = pytest.importorskip("webdataset.tariterators")
    with open(path, "rb") as stream:
        samples = list(
            module.group_by_keys(module.tar_file_expander([{"url": "", "stream": stream}]))
        )
    convert = {"cls": int, "__key__": str.encode}
    names = [name for name in samples[0] if name not in ("__url__", "__local_path__")]
    return {name: [convert.get(name, bytes)(s[name]) for s in samples] for name in names}


def test_real_files_read_as_webdataset_reads_them(shared):
    paths = sorted(shared.glob("shards/webdataset-*/*"))
    assert [len(from_webdataset(path)) for path in paths] == [32, 3, 100, 90]
    for path in paths:
        assert all_rows(from_webdataset(path)) == by_webdataset(path)


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_what_webdataset_writes(tmp_path, name):
    with pytest.importorskip("webdataset").TarWriter(str(tmp_path / name)) as writer:
        for n in range(5):
            writer.write({"__key__": f"s/{n}", "cls": n, "json": [n], "x.npy": np.arange(n)})
    rows = all_rows(from_webdataset(tmp_path))
    assert rows == by_webdataset(tmp_path / name) and rows["cls"] == list(range(5))
