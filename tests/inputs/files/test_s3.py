import itertools
import os
import pickle
import threading

import pytest

from tests import s3
from tests.inputs.files.test_web import CONTENT, told
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.files import paths, retries, storage
from towerfeed.inputs.files.files import File, read_ranges

bucket = s3.bucket


def test_options_follow_paths_and_files(bucket):
    for name in ("b.bin", "a.bin", "c/d.bin"):
        bucket.put(f"data/{name}", name.encode())
    for pattern in ("data", "data/**/*.bin", "data/{a,b,c/d}.bin"):
        found = paths.expand(storage.located(f"{bucket.url}/{pattern}", bucket.options))
        copies = pickle.loads(pickle.dumps(found))
        assert [file.read() for file in copies] == [b"a.bin", b"b.bin", b"c/d.bin"]
    beside = os.path.join(os.path.dirname(copies[0].path), "new")
    with storage.write_atomically(beside) as stream:
        stream.write(b"new")
    assert File.at(beside).read() == b"new"


def opened(bucket, content=CONTENT, **options):
    return File.at(storage.located(bucket.put("a", content), bucket.options | options))


def refusal(respond, code, status="403 Forbidden", headers=()):
    respond(status, [("Content-Type", "application/xml"), *headers])
    return [f"<Error><Code>{code}</Code><Message>{code} dummy-secret</Message></Error>".encode()]


def by_link(environ):
    return "X-Amz-Signature=" in environ["QUERY_STRING"]


def test_a_folder_is_listed_as_a_local_one_with_no_request_for_each_file(bucket, tmp_path):
    names = ["z", "a b+%41", "a/é", "a/b/c", "a.b/c", "a-c", "B", "_x/y", "k/towerfeed-cache.json"]
    for name in [*names, "k/pieces/0"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(name.encode() * 1024)
    url = storage.located(bucket.upload(tmp_path), bucket.options)
    bucket.put("data/a/", b"")  # As a console makes a folder.
    local = [path[len(str(tmp_path)) :] for path in paths.walk(str(tmp_path))]
    assert [path[len(url) :] for path in paths.walk(url)] == local and len(local) == 7
    assert storage.names(url + "/a") == ["b", "é"]
    bucket.server.requests.clear()
    files = paths.expand(url)
    assert bucket.server.requests.total() <= 3
    assert [file.read() for file in files] == [file.read() for file in paths.expand(tmp_path)]


def test_each_read_is_one_get_and_many_are_in_flight(bucket):
    file, all_there = opened(bucket), threading.Barrier(40)

    def wait_for_all(environ, _):
        assert by_link(environ)
        all_there.wait(60)

    bucket.server.requests.clear()
    bucket.server.hook = wait_for_all
    assert b"".join(read_ranges([(file, at, 1) for at in range(40)])) == CONTENT[:40]
    assert bucket.server.requests == {"GET": 40}


@pytest.mark.parametrize("links", [True, False])
def test_a_changed_or_removed_file_is_an_error_at_the_very_next_read(bucket, links):
    if not links:
        bucket.server.hook = lambda e, respond: refusal(respond, "No") if by_link(e) else None
    file = opened(bucket)
    assert file.read(500, 9) == CONTENT[500:509]
    for content in (CONTENT[::-1], CONTENT[:10]):
        bucket.put("a", content)
        with pytest.raises(DataError, match="/a has changed"):
            file.read(500, 9)
    storage.discard(file.path)
    with pytest.raises(MissingDataError, match="/a was removed"):
        file.read(500, 9)


def test_links_that_are_always_refused_are_given_up(bucket):
    file = opened(bucket)
    bucket.server.hook = lambda e, respond: refusal(respond, "No") if by_link(e) else None
    bucket.server.requests.clear()
    assert b"".join(file.read(at, 1) for at in range(10)) == CONTENT[:10]
    assert bucket.server.requests == {"GET": 13}


def test_links_follow_a_bucket_to_its_region(bucket):
    file, linked = pickle.loads(pickle.dumps(opened(bucket))), []

    def elsewhere(environ, respond):
        if "eu-west-1" not in environ["QUERY_STRING"] + environ.get("HTTP_AUTHORIZATION", ""):
            moved = [("x-amz-bucket-region", "eu-west-1")]
            return refusal(respond, "PermanentRedirect", "301 Moved", moved)
        linked.append(by_link(environ))

    bucket.server.hook = elsewhere
    assert b"".join(file.read(at, 1) for at in range(4)) == CONTENT[:4]
    assert linked == [False, True, True, True]


def test_one_url_may_have_two_keys_and_a_wrong_one_is_named(bucket):
    right, wrong = opened(bucket), opened(bucket, key="other-key")

    def guard(environ, respond):
        if "dummy-key" not in environ["QUERY_STRING"] + environ.get("HTTP_AUTHORIZATION", ""):
            return refusal(respond, "InvalidAccessKeyId")

    bucket.server.hook = guard
    for request in (wrong.read, wrong.check, lambda: storage.names(wrong.path[:-2])):
        with pytest.raises(PermissionError, match="Check the key") as caught:
            request()
        assert bucket.url in str(caught.value) and "dummy-secret" not in told(caught.value)
        assert right.read() == CONTENT
    with pytest.raises(PermissionError, match=r"Unable to locate credentials.*storage_options"):
        File.at(storage.located(str(right.path), {"endpoint_url": bucket.server.endpoint}))
    with pytest.raises(MissingDataError, match="s3://no-bucket/a does not exist"):
        File.at(storage.located("s3://no-bucket/a", bucket.options))


def test_reads_listings_and_writes_ride_out_an_outage(bucket, monkeypatch):
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 1e-4)
    file, count = opened(bucket), itertools.count(1)

    def busy(environ, respond):
        if next(count) % 13:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            return refusal(respond, "ServiceUnavailable", "503 Busy")

    bucket.server.hook = busy
    with storage.write_atomically(file.path + "2") as stream:
        stream.write(b"new")
    assert file.read() == CONTENT and storage.names(file.path[:-2]) == ["a", "a2"]


def test_a_failed_write_leaves_nothing_and_makes_no_bucket(bucket):
    url = storage.located(f"{bucket.url}/a", bucket.options)
    with pytest.raises(KeyError), storage.write_atomically(url) as stream:
        stream.write(b"half")
        raise KeyError
    assert bucket.listed() == []
    wrong = storage.like(url, "s3://no-bucket/a")
    with pytest.raises(FileNotFoundError, match="no-bucket"), storage.write_atomically(wrong):
        pass
