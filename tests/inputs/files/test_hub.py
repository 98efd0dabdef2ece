"""hf://, against a stand-in for the Hub."""

import pickle
import socket

import numpy as np
import pytest

from benchmarks.server import Hub, only_loopback, serving
from tests.shard_files import tar
from towerfeed import from_webdataset
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.files import paths, storage
from towerfeed.inputs.files.files import File, read_ranges

CONTENT = np.random.default_rng(0).bytes(50_000)
SET = "hf://datasets/me/set"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with serving(tmp_path) as front, serving(tmp_path) as files:
        front.hook = hub = Hub(files)
        hub.front, hub.files = front, files
        hub.at = lambda path: storage.located(path, {"endpoint": front.url, "token": "dummy"})
        yield hub


@pytest.mark.parametrize("pattern", ["", "/*.bin", "/{000..199}.bin"])
def test_many_files_open_in_a_few_calls(hub, pattern):
    for number in range(200):
        hub.publish(f"{number:03}.bin", CONTENT[: 2000 + number])
    files = paths.expand(hub.at(SET + pattern))
    assert [file.size for file in files] == list(range(2000, 2200))
    assert read_ranges([(file, 1999, 1) for file in files[::20]]) == [CONTENT[1999:2000]] * 10
    assert hub.calls <= 4


def test_indexing_many_shards_takes_a_few_calls(hub):
    for number in range(40):
        hub.publish(f"{number}.tar", tar([(f"{number}.x", b"%d" % number)]))
    assert len(from_webdataset(hub.at(f"{SET}/*.tar"))) == 40 and hub.calls <= 8


def test_only_what_is_needed_is_fetched_and_only_the_hub_gets_the_token(hub):
    hub.publish("a", CONTENT)
    to_hub, to_files = [], []
    hub.front.hook = lambda handler: to_hub.append(handler.headers["Authorization"]) or hub(handler)
    hub.files.hook = lambda handler: to_files.append(handler.headers["Authorization"])
    file = File.at(hub.at(f"{SET}/a"))
    assert b"".join(file.read(at, 100) for at in range(0, 1000, 100)) == CONTENT[:1000]
    assert (hub.files.sent, hub.resolved) == (1000, 1)
    assert (set(to_hub), set(to_files)) == ({"Bearer dummy"}, {None})


def test_a_new_commit_never_gives_other_bytes(hub):
    hub.publish("a", CONTENT)
    file = File.at(hub.at(f"{SET}/a"))
    assert file.read(0, 9) == CONTENT[:9]
    hub.publish("a", CONTENT[::-1])
    assert file.read(9, 9) == CONTENT[9:18]
    with pytest.raises(DataError, match="/a has changed"):
        pickle.loads(pickle.dumps(file)).read(9, 9)
    assert File.at(hub.at(f"{SET}/a")).read() == CONTENT[::-1]


def test_an_expired_link_is_renewed(hub):
    hub.publish("a", CONTENT)
    file = File.at(hub.at(f"{SET}/a"))
    file.read(0, 9)
    hub.files.hook = lambda handler: hub.resolved == 1 and not handler.answer(403)
    assert file.read(9, 9) == CONTENT[9:18] and hub.resolved == 2


def test_what_is_missing_is_named(hub):
    with pytest.raises(MissingDataError, match="set/a does not exist"):
        File.at(hub.at(f"{SET}/a"))
    hub.front.hook = lambda handler: not handler.answer(404, X_Error_Code="RepoNotFound")
    with pytest.raises(MissingDataError, match=r"repository not found.*token"):
        File.at(hub.at(f"{SET}/a"))
