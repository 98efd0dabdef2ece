"""Every reader gives from a URL the stream of the local files, and downloads them once."""

import gzip
import json
import pickle
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from absl import flags

import towerfeed as tw
from tests import builders, keyed_store, media_files, s3, shard_files
from tests.builders import save
from tests.contract import plain, rows_of
from tests.datasets.tables import test_mds
from tests.datasets.text.test_token_file import write_megatron
from towerfeed import __main__ as command
from towerfeed.inputs.base.errors import MissingDataError

store, bucket = keyed_store.store, s3.bucket
pytestmark = pytest.mark.usefixtures("short_calls")
N = 21
IMAGES, LABELS = builders.rows(N, (6, 5, 3))
ROWS = [{"x": n, "y": int(label)} for n, label in enumerate(LABELS)]
DOCUMENTS = [[*range(1, n * n % 13 + 2), 0] for n in range(N)]
# Whole paths sort otherwise than folder by folder, and only "." hides a photo.
PHOTOS = ["a/1", "a/1/2", "a/1-3", "a/_4", "a-b/5", "_c/6", "d é/7 é", "d é/8", "a/.9", ".e/10"]
READERS = {}


def reader(write):
    """`write(folder)` makes files, and the function opens them, below a path or URL."""
    return lambda call: READERS.setdefault(call.__name__, (write, call))


def write_photos(at):
    for number, name in enumerate(PHOTOS):
        save(at / f"photos/{name}.png", builders.png(IMAGES[number, : 2 + number % 4]))
        save(at / f"masks/{name}.png", builders.png(IMAGES[number, : 2 + number % 4, :, 0]))


@reader(write_photos)
def photos(at, **options):
    return tw.from_images(f"{at}/photos/", masks=f"{at}/masks", **options)


@reader(write_photos)
def sized_photos(at, **options):
    return tw.from_images(f"{at}/photos", 4, masks=f"{at}/masks", **options)


@reader(write_photos)
def listed_photos(at, **options):
    files = [f"{at}/photos/{name}.png" for name in PHOTOS]
    return tw.from_images(files, labels=LABELS[: len(files)], **options)


@reader(write_photos)
def any_photos(at, **options):
    return tw.from_path(f"{at}/photos", **options)


def write_media(at):
    for number in range(5):
        save(
            at / f"sounds/{number % 2}/{number}.wav",
            media_files.sound(media_files.noise(number + 1)),
        )
        save(at / f"videos/{number % 2}/{number}.mp4", media_files.video(number + 1))


@reader(write_media)
def sounds(at, **options):
    return tw.from_audio(f"{at}/sounds", **options)


@reader(write_media)
def videos(at, **options):
    return tw.from_path(f"{at}/videos", **options)


def write_tokens(at):
    for number, name in enumerate("ab"):
        write_megatron(at / f"megatron/{name}", [[each] for each in DOCUMENTS[number::2]])
        save(at / f"flat/{name}.bin", np.concatenate(DOCUMENTS[number::2]).astype("u2").tobytes())


@reader(write_tokens)
def megatron(at, **options):
    return tw.from_token_file([f"{at}/megatron/b", f"{at}/megatron/a.idx"], **options)


@reader(write_tokens)
def flat_tokens(at, **options):
    return tw.from_token_file(f"{at}/flat", "u2", 0, **options)


@reader(write_tokens)
def packed(at, **options):
    return tw.pack(tw.from_path(f"{at}/megatron", **options), 5, targets=True)


@reader(lambda at: tw.write_records(tw.from_arrays({"x": IMAGES}), at, max_shard=8))
def records(at, **options):
    return tw.from_records(at, **options)


@reader(lambda at: save(at / "a", shard_files.framed(list(map(shard_files.example, ROWS)))))
def tfrecords(at, **options):
    return tw.from_tfrecords(at, **options)


@reader(
    lambda at: builders.tfds_folder(
        at / "rows/1.0.0",
        "rows",
        lambda kinds: {"x": np.int64, "y": kinds.ClassLabel(names=list("abcdefghij"))},
        [ROWS[:9], ROWS[9:]],
    )
)
def tfds(at, **options):
    return tw.from_tfds(at, "train", **options)


@reader(lambda at: save(at / "a.csv", b"x,y\n" + b"".join(b"%d,a\n" % n for n in range(N))))
def csv(at, **options):
    return tw.from_csv(f"{at}/*.csv", **options)


@reader(
    lambda at: save(at / "a.jsonl.gz", gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))
)
def json_lines(at, **options):
    return tw.from_json(at, **options)


@reader(lambda at: save(at / "a", b"".join(b"%d 1:%d\n" % (n % 2, n + 1) for n in range(N))))
def libsvm(at, **options):
    return tw.from_libsvm([f"{at}/a"], 2, **options)


@reader(lambda at: builders.nnef_file(at / "a.dat", IMAGES))
def nnef(at, **options):
    return tw.from_nnef({"x": f"{at}/a.dat"}, **options)


@reader(lambda at: builders.database(at, map(builders.datum, IMAGES, LABELS)))
def lmdb(at, **options):
    return tw.from_lmdb(at, **options)


@reader(lambda at: [save(at / "t", b"a\t0\nb\t1\n" * 9), save(at / "v", b"a 1 2\nb 3 4\n")])
def token_windows(at, **options):
    return tw.from_tokens(f"{at}/t", f"{at}/v", ["0", "1"], 1, **options)


@reader(lambda at: pq.write_table(pa.Table.from_pylist(ROWS), at / "a.parquet", 8))
def parquet(at, **options):
    return tw.from_parquet(at, **options)


@reader(lambda at: save(at / "a.tar", shard_files.tar([(f"{n}.x", b"%d" % n) for n in range(N)])))
def webdataset(at, **options):
    return tw.from_webdataset(at, **options)


@reader(lambda at: test_mds.write(at, {"x": "int"}, [[test_mds.number(n)] for n in range(N)]))
def mds(at, **options):
    return tw.from_mds(at, **options)


def written(name, tmp_path):
    (folder := tmp_path / "data").mkdir()
    READERS[name][0](folder)
    return folder, READERS[name][1]


def assert_same_stream(local, remote, **options):
    feeds = [tw.Feed(source, 4, seed=3, **options) for source in (local, remote)]
    stream = rows_of(feeds[0], 8)
    assert rows_of(feeds[1], 8) == stream and remote.classes == local.classes
    for saved, source in zip(feeds, (remote, local), strict=True):
        state = json.loads(json.dumps(saved.state(5)))
        resumed = tw.Feed(pickle.loads(pickle.dumps(source)), 4, seed=9, **options).restore(state)
        assert rows_of(resumed, 3) == {name: values[20:] for name, values in stream.items()}


@pytest.mark.parametrize("name", READERS)
def test_a_url_gives_the_local_stream_and_states_and_is_fetched_once(name, tmp_path, store):
    folder, call = written(name, tmp_path)
    local, url = call(str(folder)), keyed_store.url(folder)
    options = {"storage_options": keyed_store.OPTIONS, "download_dir": tmp_path / "kept"}
    assert_same_stream(local, remote := call(url, **options, download_limit=2**24))
    key = remote.content_key()
    assert store.served
    store.served.clear()
    again = call(url, **options)
    assert rows_of(tw.Feed(again, 4, evaluate=True)) == rows_of(tw.Feed(local, 4, evaluate=True))
    assert again.content_key() == key and not store.served


def test_photos_in_a_bucket_cost_one_request_each_and_group_as_local_ones(tmp_path, bucket):
    folder, call = written("photos", tmp_path)
    for place in ("photos", "masks"):
        (folder / place / "b").mkdir()
        bucket.put(f"data/{place}/b/", b"")  # An empty class takes a label.
    with pytest.warns(UserWarning, match="counts as a class"):
        local, remote = call(folder), call(bucket.upload(folder), storage_options=bucket.options)
    bucket.server.requests.clear()
    assert len(pickle.loads(pickle.dumps(remote)).read(range(8))["image"]) == 8
    assert bucket.server.requests == {"GET": 16}
    assert remote.classes == local.classes == ["_c", "a", "a-b", "b", "d é"]
    states = [tw.Feed(each, 4, seed=1, group_by="image").state(1) for each in (local, remote)]
    assert states[0] == states[1]
    with pytest.raises(MissingDataError, match="holds no files"):
        tw.from_images(f"{bucket.url}/none", storage_options=bucket.options)
    with pytest.raises(MissingDataError, match=r"none\.png does not exist"):
        tw.from_images([f"{bucket.url}/none.png"], storage_options=bucket.options)


def test_packing_fetches_spans_and_not_documents(tmp_path, store):
    lengths = np.random.default_rng(0).integers(1, 50_000, 30)
    write_megatron(tmp_path / "a", [[np.arange(length) % 999 + 1] for length in lengths])
    local = tw.pack(tw.from_token_file(tmp_path), 64)
    remote = tw.from_token_file(keyed_store.url(tmp_path), storage_options=keyed_store.OPTIONS)
    remote, rows = tw.pack(remote, 64), [5000, 17, 18, 17, len(local) - 1]
    store.served.clear()
    assert plain(remote.read(rows)["tokens"]) == plain(local.read(rows)["tokens"])
    assert keyed_store.served_bytes() <= 4 * 64 * 2


def run(capsys, *words):
    command.define_flags(values := flags.FlagValues())
    assert not command.run(values, values(["towerfeed", *words])[1:])
    return capsys.readouterr().out


def test_commands_take_urls(tmp_path, bucket, capsys):
    url = bucket.upload(written("webdataset", tmp_path)[0])
    options = f"--storage_options={json.dumps(bucket.options)}"
    assert f"{N} rows" in run(capsys, "info", url, options, f"--download_dir={tmp_path}/kept")
    assert list(tmp_path.glob("kept/*/*/*.blocks"))
    assert re.match(f"ok .* {N} rows", run(capsys, "verify", url, options))
    run(capsys, "index", url, options)
    assert any(key.startswith("data/.towerfeed-index/a.tar.") for key in bucket.listed())
    tw.from_arrays({"x": [1, 2]}).cache(f"{bucket.url}/cache", storage_options=bucket.options)
    assert re.search("finished +2 rows of", run(capsys, "cache", f"{bucket.url}/cache", options))
    bucket.put(notes := min(bucket.listed()).replace("00000000.piece", "notes"), b"")
    run(capsys, "cache", f"{bucket.url}/cache", options, "--remove=all")
    assert [key for key in bucket.listed() if key.startswith("cache")] == [notes]
    with pytest.raises(ValueError, match="must be JSON") as caught:
        run(capsys, "info", url, "--storage_options=secret=hush")
    assert "hush" not in str(caught.value)
