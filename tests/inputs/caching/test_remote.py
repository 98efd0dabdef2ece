"""Caches and records that are written to a URL."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest

import towerfeed as tw
from tests import s3, tokenizers_made
from tests.contract import plain, rows_of
from tests.test_remote_readers import assert_same_stream
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.caching import fetched, piece_file, pieces, running, unpacking
from towerfeed.inputs.files import claims, storage, stores

bucket = s3.bucket
pytestmark = pytest.mark.usefixtures("short_calls")


@pytest.fixture
def memory(tmp_path, monkeypatch):
    """A folder in fsspec's memory, for caches of few pieces that no process is started for."""
    monkeypatch.setattr(pieces, "_FEWEST_PIECES", 4)
    monkeypatch.setattr(running, "PATIENCE_SECONDS", 600)
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", 600)
    yield f"memory://{tmp_path}"
    if (system := fsspec.filesystem("memory")).exists(str(tmp_path)):
        system.rm(str(tmp_path), recursive=True)


def documents(count=36):
    rows = [np.arange(n % 7 * 3, dtype=np.int32) + n for n in range(count)]
    return tw.from_arrays({"ids": tw.Ragged.from_rows(rows), "n": np.arange(count)})


def large_rows():
    return tw.from_arrays({"x": np.random.default_rng(0).integers(9, size=(9, 5000))})


@pytest.mark.parametrize("make", [documents, large_rows])
def test_a_remote_cache_has_the_stream_of_a_local_one(tmp_path, memory, make):
    local, remote = make().cache(tmp_path), make().cache(memory, download_dir=tmp_path / "kept")
    assert_same_stream(local, remote)
    assert list(tmp_path.glob("kept/*/*/*.blocks"))


@pytest.mark.parametrize("options", [{}, {"lanes": 2, "shuffle_bytes": 400}])
@pytest.mark.filterwarnings("ignore:.*lanes")
def test_packing_has_the_local_order_and_holds_few_units(tmp_path, memory, monkeypatch, options):
    monkeypatch.setattr(piece_file, "_UNIT_BYTES", 128)
    monkeypatch.setattr(fetched, "MAX_HELD", 3)
    local, remote = (documents().cache(folder) for folder in (tmp_path, memory))
    assert_same_stream(*(tw.pack(each, 8, targets=True) for each in (local, remote)), **options)
    assert len(remote.access.units) > 9 and len(remote._fetched._held) <= 3


def test_tokens_are_cached_at_a_url_from_a_file_that_is_unpacked(tmp_path, memory, monkeypatch):
    monkeypatch.setattr(unpacking, "_REREAD_BYTES", 0)
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{"ab " * n}"}}\n' for n in range(30)))
    source, tokenizer = tw.from_json(tmp_path / "a.jsonl"), tokenizers_made.byte_level()
    options = {"eos": False, "max_length": 20, "too_long": "drop"}
    local, remote = (
        tw.tokenize(source, tokenizer, folder=f, **options) for f in (tmp_path, memory)
    )
    assert 0 < len(remote) < 30
    assert_same_stream(local, remote)


def test_a_failed_run_is_unfinished_and_the_next_computes_the_rest(memory, monkeypatch):
    create, done = stores.Fsspec.create, []

    def failing(store, path):
        if path.endswith(".piece") and len(done) == most:
            raise PermissionError("refused")
        done.extend([path] * path.endswith(".piece"))
        return create(store, path)

    monkeypatch.setattr(stores.Fsspec, "create", failing)
    most = 2
    with pytest.raises(OSError, match="Could not write the cache"):
        documents().cache(memory)
    assert not fsspec.filesystem("memory").glob(f"{memory}/*/summary")
    most = None
    assert documents().cache(memory).read(range(36))["n"].tolist() == list(range(36))
    assert len(done) == len(set(done)) == 6


def test_a_damaged_piece_is_named_and_made_anew(memory):
    cached, system = documents().cache(memory), fsspec.filesystem("memory")
    (path,) = system.glob(f"{memory}/*/pieces/00000001.piece")
    system.pipe_file(path, b"\xff" + system.cat_file(path)[1:])
    with pytest.raises(DataError, match=r"00000001\.piece is damaged"):
        tw.pack(cached, 8).read(range(20))
    assert plain(documents().cache(memory).read([6])["n"]) == [6]


def test_a_claim_keeps_others_off_until_it_is_released_or_expires(memory, monkeypatch):
    url = storage.located(f"{memory}/a.claim")
    with claims.claim(url) as first, claims.claim(url) as second:
        assert first and not second
    assert not storage.exists(url)
    fsspec.filesystem("memory").pipe_file(url, b"of a killed process")
    assert claims.is_held(url)
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", 0)
    with claims.wait_for(url, "working") as mine:
        assert mine


def test_an_executor_fills_a_cache_in_a_bucket_which_holds_no_key(bucket, monkeypatch):
    monkeypatch.setattr(pieces, "_FEWEST_PIECES", 2)
    monkeypatch.setattr(running, "_FIRST_TASKS", 2)
    source, options = documents(4), {"storage_options": bucket.options}
    with ThreadPoolExecutor(2) as executor:
        cached = source.cache(bucket.url, executor=executor, **options)
    bucket.server.requests.clear()
    for each in (pickle.loads(pickle.dumps(cached)), source.cache(bucket.url, **options)):
        assert plain(each.read(range(4))["ids"]) == plain(source.read(range(4))["ids"])
    assert "PUT" not in bucket.server.requests
    for key in bucket.listed():
        content = bucket.server.client.get_object(Bucket=bucket.name, Key=key)["Body"].read()
        assert b"dummy-secret" not in content


def test_records_in_a_bucket_appear_only_with_their_manifest(bucket, caplog):
    url, options = f"{bucket.url}/records", {"storage_options": bucket.options}
    refusing = threading.Event()

    def cut_off(environ, respond):
        """From the manifest on, nothing arrives, as after a kill."""
        if environ["REQUEST_METHOD"] == "PUT" and environ["PATH_INFO"].endswith("manifest.json"):
            refusing.set()
        if refusing.is_set():
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [])
            return [b"<Error><Code>AccessDenied</Code><Message>no</Message></Error>"]
        return None

    bucket.server.hook = cut_off
    with pytest.raises(OSError, match="Could not write records"):
        tw.write_records(documents(9), url, max_shard=5, **options)
    bucket.server.hook = None
    assert len(bucket.listed()) == 2
    with pytest.raises(MissingDataError, match="no finished records"):
        tw.from_records(url, **options)
    bucket.put("records/.towerfeed-0123456789abcdef.partial", b"")
    tw.write_records(documents(7), url, **options)
    found = rows_of(tw.Feed(tw.from_records(url, **options), 7, evaluate=True))
    assert found["n"] == list(range(7)) and len(bucket.listed()) == 3
    assert "1 file(s) named .towerfeed-*.partial" in caplog.text
