"""TFRecord and tar sources in feeds."""

import gzip
import itertools

import numpy as np
import pytest

import towerfeed
from benchmarks.server import serving
from tests.contract import check_source
from tests.shard_files import as_lists, example, framed, tar
from towerfeed.datasets.shards.tfrecords import from_tfrecords
from towerfeed.datasets.shards.webdataset import from_webdataset
from towerfeed.inputs.files import bulk, retries
from towerfeed.inputs.files.files import File

BATCH = 32
KINDS = {  # The reader, a row's bytes, rows in a shard, shards, and lanes.
    "large records": (from_tfrecords, 17_000, 192, 3, None),
    "small records": (from_tfrecords, 3000, 1024, 4, 8),
    "gzip records": (from_tfrecords, 1000, 32, 96, 8),
    "large tars": (from_webdataset, 17_000, 192, 3, None),
    "small tars": (from_webdataset, 3000, 512, 3, 8),
}


@pytest.fixture(scope="module", params=KINDS)
def shards(request, tmp_path_factory):
    """A folder whose rows have their own number as `cls`, its reader, and a feed's options."""
    read, size, rows, count, lanes = KINDS[request.param]
    folder, rng = tmp_path_factory.mktemp("shards"), np.random.default_rng(0)
    for shard in range(count):
        numbers = range(shard * rows, (shard + 1) * rows)
        if read is from_tfrecords:
            content = framed(example({"bin": rng.bytes(size), "cls": n}) for n in numbers)
        else:
            pairs = [[(f"{n}.bin", rng.bytes(size)), (f"{n}.cls", b"%d" % n)] for n in numbers]
            content = tar(itertools.chain(*pairs), format=0)
        pack = gzip.compress if "gzip" in request.param else bytes
        (folder / f"{shard:03}").write_bytes(pack(content))
    return folder, read, {"lanes": lanes, "shuffle_bytes": 2**19} if lanes else {}


@pytest.fixture
def counted(monkeypatch):
    """The size of every read of a local file."""
    sizes, require = [], File._require

    def counting(file, offset, size):
        sizes.append(size)
        require(file, offset, size)

    def counting_runs(paths, rows, out, read_all=bulk.read_unchanged):
        sizes.append(out.nbytes * (done := read_all(paths, rows, out)))
        return done

    monkeypatch.setattr(File, "_require", counting)
    monkeypatch.setattr(bulk, "read_unchanged", counting_runs)
    return sizes


@pytest.mark.parametrize("training", [True, False])
def test_workers_join_to_the_same_steps_and_each_reads_its_share(shards, counted, training):
    folder, read, options = shards
    source, total = read(folder), sum(path.stat().st_size for path in folder.iterdir())
    feed = towerfeed.Feed(source, BATCH, seed=1, **options)
    feed, epochs = (feed, 2) if training else (feed.for_evaluation(source), 1)
    count, total = epochs * len(source) // BATCH, epochs * total
    joined = []
    for world in (1, 2, 4, 8):
        slices = []
        for rank in range(world):
            counted.clear()
            steps = list(itertools.islice(feed.numpy(shard=(rank, world)), count))
            assert 0.9 * total / world < sum(counted) <= 1.25 * total / world
            assert all(np.array_equal(step["cls"], step["index"]) for step in steps)
            slices.append([step["cls"] for step in steps])
        joined.append(np.concatenate(slices, axis=1))
    assert all(np.array_equal(joined[0], other) for other in joined)
    assert sorted(joined[0].ravel()) == sorted(list(range(len(source))) * epochs)


def test_an_unreliable_server_gives_the_local_stream_and_takes_its_state(shards, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 1e-4)
    folder, read, options = shards
    local = towerfeed.Feed(read(folder), BATCH, seed=1, **options)
    expected = list(map(as_lists, itertools.islice(local.numpy(10**6), 3)))
    with serving(folder, faults=0.15) as server:
        remote = towerfeed.Feed(read(server.url), BATCH, seed=1, **options)
        assert remote.state(5) == local.state(5)
        server.latency, server.most_at_once = 0.03, 0
        assert list(map(as_lists, itertools.islice(remote.numpy(10**6), 3))) == expected
        assert server.most_at_once > 1


@pytest.mark.parametrize(("size", "pack"), [(2000, bytes), (17_000, bytes), (20, gzip.compress)])
def test_the_contract(tmp_path, size, pack):
    rng = np.random.default_rng(0)
    right = {"bin": [rng.bytes(size) + b"\0" for _ in range(43)], "cls": list(range(43))}
    some = [[0.5] * (n % 3) for n in range(43)]
    for shard, rows in enumerate([range(40), [], range(40, 43)]):
        records = [example({"bin": right["bin"][n], "cls": n, "some": some[n]}) for n in rows]
        members = [(f"{n}.bin", right["bin"][n]) for n in rows]
        members += [(f"{n}.cls", b"%d" % n) for n in rows]
        (tmp_path / f"r{shard}").write_bytes(pack(framed(records)))
        (tmp_path / f"t{shard}").write_bytes(pack(tar(sorted(members) if shard else members)))
    check_source(from_tfrecords(tmp_path / "r*"), right | {"some": some})
    check_source(from_webdataset(tmp_path / "t*"), right)


def test_the_index_takes_at_most_8_bytes_a_row(shards):
    source = shards[1](shards[0])
    held = sum(array.nbytes for index in source._indexes for array in index.arrays.values())
    assert held <= 8 * len(source)


def test_packing_reads_the_lengths_once(tmp_path, counted):
    documents = [list(range(100 * n, 100 * n + n % 7 + 1)) for n in range(30)]
    for shard, some in enumerate([documents[:20], [], documents[20:]]):
        (tmp_path / str(shard)).write_bytes(framed(example({"tokens": d}) for d in some))
    towerfeed.pack(from_tfrecords(tmp_path), 8)
    source = from_tfrecords(tmp_path)
    counted.clear()
    packed = towerfeed.pack(source, 8)
    assert not counted
    rows = packed.read(range(len(packed)))
    assert sorted(rows["tokens"][rows["segment_ids"] > 0]) == list(itertools.chain(*documents))
