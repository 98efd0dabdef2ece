"""Trouble with a server: outages, stalls, caps, proxies, and secrets in what is said of them."""

import email.utils
import os
import pickle
import socket
import threading
import time
import traceback
from concurrent.futures import CancelledError

import numpy as np
import pytest

from benchmarks.server import serving
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.files import paths, retries, storage, stores, urls
from towerfeed.inputs.files.files import File, read_ranges

CONTENT = np.random.default_rng(0).bytes(100_000)
SIGNED = "X-Amz-Credential=SECRET&X-Amz-Date=1&X-Amz-Signature=SECRET"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 1e-5)
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 1e-3)
    monkeypatch.setattr(retries, "FIRST_SECONDS", 600)
    monkeypatch.delenv("TOWERFEED_RETRY_SECONDS", raising=False)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (tmp_path / "a").write_bytes(CONTENT)
    with serving(tmp_path) as running:
        yield running


def failing(count, status, **headers):
    """A hook that answers the next `count` requests so."""
    left = iter(range(count))

    def hook(handler):
        if fails := next(left, None) is not None:
            handler.answer(status, **headers)
        return fails

    return hook


def told(error):
    """All that a traceback or a debugger shows of an error, even of a suppressed context."""
    earlier = error.__cause__ or error.__context__
    own = "".join(traceback.format_exception_only(error)) + repr(error)
    return own + (told(earlier) if earlier else "")


def test_an_outage_is_ridden_out_once_a_file_has_been_read(server, monkeypatch, caplog):
    monkeypatch.setattr(retries, "QUIET_SECONDS", 0)
    file = pickle.loads(pickle.dumps(File.at(f"{server.url}/a?{SIGNED}")))
    server.hook = failing(40, 503)
    assert file.read(5, 10) == CONTENT[5:15]
    server.hook = failing(40, 503)
    file.check()
    assert f"{server.url}/a is failing (HTTP 503)" in caplog.text and "SECRET" not in caplog.text
    assert len(caplog.records) < 5


def test_the_time_to_try_can_be_set(server, monkeypatch):
    file = File.at(f"{server.url}/a")
    server.hook = failing(10**9, 503)
    monkeypatch.setenv("TOWERFEED_RETRY_SECONDS", "0.05")
    with pytest.raises(OSError, match=r"/a could not be reached.*503.*TOWERFEED_RETRY_SECONDS"):
        file.read()
    monkeypatch.setenv("TOWERFEED_RETRY_SECONDS", "ten")
    with pytest.raises(ValueError, match="must be a number of seconds, not 'ten'"):
        File.at(f"{server.url}/a")


def test_a_wrong_address_or_key_fails_soon_and_says_which(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        wrong = f"http://me:SECRET@127.0.0.1:{closed.getsockname()[1]}/a?{SIGNED}"
        with pytest.raises(OSError, match=r"in 10 tries.*Check the address") as unreachable:
            paths.expand([f"{server.url}/a", wrong])
    server.hook, server.requests = failing(9, 403), 0
    with pytest.raises(PermissionError, match=r"refused \(HTTP 403\). Check the key") as refused:
        File.at(f"{server.url}/a?{SIGNED}")
    assert server.requests == 1
    assert "SECRET" not in told(unreachable.value) + told(refused.value)


def test_errors_that_quote_the_address_lose_its_secrets(server):
    def garble(handler):
        handler.wfile.write(b"nonsense\r\n\r\n")
        return True

    circle = failing(10**9, 302, Location=f"/a?{SIGNED}")
    for server.hook in (garble, circle):
        with pytest.raises(OSError, match="/a could not be reached") as caught:
            File.at(f"{server.url}/a?{SIGNED}")
        assert "SECRET" not in told(caught.value)


def test_retry_after_is_honoured_as_seconds_or_a_date(server, monkeypatch):
    for text in ("100", email.utils.formatdate(time.time() + 200, usegmt=True)):
        tries = retries.Tries(server.url, False, retries.Notices())
        assert 90 < tries.pause_after(retries.HttpError(503, {"retry-after": text})) < 201
    server.hook = failing(20, 429, Retry_After="0")
    assert File.at(f"{server.url}/a").size == len(CONTENT)
    server.hook = failing(1, 429, Retry_After="9999")
    with pytest.raises(OSError, match="asks for a pause of 9999 s"):
        File.at(f"{server.url}/a")


@pytest.mark.parametrize("drips", [False, True])
def test_a_stall_or_a_drip_is_logged_and_tried_again(server, monkeypatch, caplog, drips):
    file, over = File.at(f"{server.url}/a"), threading.Event()

    def stall(handler):
        server.hook = failing(0, 0)
        monkeypatch.setattr(retries, "STALL_SECONDS", 15)
        if drips:
            handler.answer(206, 100_000, ETag=file.stamp, Content_Range="bytes 0-99999/100000")
        for at in range(100_000):
            if over.wait(0.02):
                break
            handler.wfile.write(CONTENT[at : at + drips])
        handler.close_connection = True
        return True

    server.hook = stall
    monkeypatch.setattr(retries, "STALL_SECONDS", 0.3)
    try:
        assert file.read() == CONTENT
    finally:
        over.set()
    assert f"{server.url}/a is failing (TimeoutError: it stalled)" in caplog.text


def test_a_server_may_cap_a_range_and_fail_too(server):
    server.cap, server.faults = 7000, 0.2
    file = File.at(f"{server.url}/a")
    assert read_ranges([(file, 0, 100_000), (file, 3, 20_000)]) == [CONTENT, CONTENT[3:20_003]]


def test_a_server_without_ranges_sends_a_whole_file_again(server):
    file = File.at(f"{server.url}/a")
    server.ranges, server.faults = False, 0.7
    assert [file.read() for _ in range(5)] == [CONTENT] * 5


def test_proxies_come_from_the_environment(server, tmp_path, monkeypatch):
    with serving(tmp_path) as proxy:  # It serves the same files, whatever the host.
        monkeypatch.setenv("http_proxy", proxy.url)
        assert paths.expand(f"{server.url}/a*")[0].read() == CONTENT
        assert (server.requests, proxy.requests > 1) == (0, True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        proxy.requests = 0
        assert File.at(f"{server.url}/a").read() == CONTENT
        assert (server.requests, proxy.requests) == (2, 0)


def test_closing_a_pool_ends_its_retries_even_in_a_pool_within(server):
    file, asked, ended = File.at(f"{server.url}/a"), threading.Event(), threading.Semaphore(0)
    busy = failing(10**9, 503, Retry_After="500")
    server.hook = lambda handler: (asked.set(), busy(handler))[1]
    both = threading.Barrier(2)

    def read(_):
        both.wait(60)
        with pytest.raises(CancelledError):
            file.read()
        ended.release()

    with Threads(1, "test") as threads:
        threads.submit(stores.concurrently, read, [0, 1])
        assert asked.wait(60)
    assert ended.acquire(timeout=60) and ended.acquire(timeout=60)


def test_secrets_and_headers_reach_the_server_and_nothing_else(server):
    seen = []
    server.hook = lambda handler: seen.append((handler.path, handler.headers))
    given = f"{server.url.replace('//', '//me:SECRET@')}/{{a,a}}?v=2&token=SECRET&{SIGNED}"
    files = paths.expand(storage.located(given, {"headers": {"X-Key": "SECRET"}}))
    assert pickle.loads(pickle.dumps(files))[1].read() == CONTENT
    assert {path for path, _ in seen} == {f"/a?v=2&token=SECRET&{SIGNED}"}
    assert all(headers["Authorization"] and headers["X-Key"] == "SECRET" for _, headers in seen)
    assert "SECRET" not in f"{files!r} {files[0].path.options!r} {urls.key(files[0].path)}"
    assert urls.address(urls.like(files[0].path, "http://other/a")) == "http://other/a"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (f"https://h/a?versionId=3&{SIGNED}", "https://h/a?versionId=3"),
        ("https://h/a?AWSAccessKeyId=k&Expires=1&Signature=s", "https://h/a"),
        ("https://h/a?Policy=p&Key-Pair-Id=k&Signature=s&part=2", "https://h/a?part=2"),
        ("https://h/a?X-Goog-Credential=c&X-Goog-Signature=s", "https://h/a"),
        ("https://h/a?sv=1&sr=b&sp=r&se=2&sig=s&snapshot=4", "https://h/a?snapshot=4"),
        ("https://h/a?st=2020&policy=x&key=a.tar", None),
        ("sftp://me:pass@h/a?.tar", "sftp://h/a?.tar"),
        ("zip://a::https://h/b.zip?sig=s", "zip://a::https://h/b.zip"),
        ("abfs://container@account/a", None),
        ("hf://datasets/me/set@v:1/a", None),
        ("http://[::1]:80/a@b", None),
    ],
)
def test_only_known_signatures_are_dropped(given, shown):
    url = storage.normalise(given)
    assert (url, urls.key(url), urls.address(url)) == (shown or given, shown or given, given)


def test_tokens_and_endpoints_tell_files_apart():
    assert storage.normalise("http://h/a?token=1") != storage.normalise("http://h/a?token=2")
    options = [{}, {"endpoint_url": "http://a"}, {"client_kwargs": {"endpoint_url": "http://b"}}]
    assert len({urls.key(storage.located("s3://b/a", each)) for each in options}) == 3
    assert urls.key(storage.located("s3://b/a", {"key": "k", "secret": "s"})) == "s3://b/a"


def test_bad_options_are_named(tmp_path):
    for arguments, message in [
        (["key"], "storage_options must be a dict"),
        ([None, "s3://b"], "download_dir must be a local folder"),
        ([None, tmp_path, 0], "download_limit must be"),
        ([None, None, 5], "pass that too"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            storage.located("a", *arguments)
