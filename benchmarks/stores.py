"""Object stores, against stand-ins on loopback: S3 with a delay, and Hugging Face's Hub."""

import functools
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import towerfeed
from benchmarks import shard_data
from benchmarks.measure import Figure, Rate, Settings, interleave, place
from benchmarks.server import Hub, Running, only_loopback, serving
from towerfeed import transforms as T

LATENCY = 0.03
_NO_CLOUD = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.devnull, "no_proxy": "*"}


def _settled(server: Running) -> int:
    """Its count of requests, once reading ahead has stopped."""
    before = -1
    while (count := server.requests()) != before:
        before = count
        time.sleep(10 * LATENCY)
    return count


def bucket(work: str, settings: Settings) -> Iterator[Figure]:
    """Photos in tars on S3, at 30 ms a request: images a second, as for shards, and ratios"""
    batch = max(2, round(128 * settings.scale))
    photos = shard_data.jpegs(settings.photos, max(4, round(250 * settings.scale)))
    recipe = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    with (
        place(work) as folder,
        Running(folder, LATENCY) as server,
        mock.patch.dict(os.environ, _NO_CLOUD),
    ):
        os.mkdir(f"{folder}/bucket")
        tars = shard_data.linked(shard_data.photo_tar(f"{folder}/bucket/tar", photos), 16)
        urls = [f"s3:/{path.removeprefix(folder)}" for path in tars]
        options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
        opened = functools.partial(towerfeed.from_webdataset, keys={"image": "jpg", "label": "cls"})
        sources = {
            "local": opened(tars),
            "warm": opened(urls, storage_options=options, download_dir=f"{folder}/kept"),
            "S3": opened(urls, storage_options=options),
        }
        for _ in towerfeed.Feed(sources["warm"], batch, evaluate=True):
            pass
        feeds = {n: towerfeed.Feed(s, batch, seed=1, recipe=recipe) for n, s in sources.items()}
        taken = itertools.count()
        steps: dict[str, Any] = {
            **feeds,
            "S3": (step for step, _ in zip(feeds["S3"], taken, strict=False)),
        }
        timed: dict[str, Any] = {name: Rate(each, batch, settings) for name, each in steps.items()}
        timed["S3"] = functools.partial(server.beside, timed["S3"])
        before = _settled(server), next(taken)
        rates = interleave(timed, settings.rounds)
        requests, count = _settled(server) - before[0], next(taken) - before[1] - 1
        del timed, steps
    rates["S3"], share = rates["S3"].T
    yield from (Figure(name, rate) for name, rate in rates.items())
    yield Figure("the server's share of the machine", share)
    yield Figure("S3 / local, allowing for that", rates["S3"] / (1 - share) / rates["local"], 0.8)
    yield Figure("requests a photo", requests / (count * batch), at_most=1.05)
    yield Figure("a warm download_dir / local", rates["warm"] / rates["local"], 0.9)


def hub(work: str, settings: Settings) -> Iterator[Figure]:
    """Tars of photos at hf://: calls and bytes"""
    count, photos = max(4, round(1000 * settings.scale)), shard_data.jpegs(settings.photos, 4)
    with (
        place(work) as folder,
        serving(folder) as front,
        serving(folder) as files,
        mock.patch("socket.getaddrinfo", only_loopback),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", False),
        mock.patch.dict(os.environ, _NO_CLOUD),
    ):
        front.hook = stand_in = Hub(files)
        content = Path(shard_data.photo_tar(f"{folder}/tar", photos)).read_bytes()
        for number in range(count):
            stand_in.publish(f"{number:04}.tar", content)
        options = {"endpoint": front.url, "token": "dummy"}
        for when in ("for the first time", "again"):
            calls = stand_in.calls
            source = towerfeed.from_webdataset(
                "hf://datasets/me/set/*.tar", storage_options=options
            )
            yield Figure(f"API calls to open {count:,} files {when}", stand_in.calls - calls)
        sent, rows = files.sent, np.random.default_rng(0).permutation(len(source))[:count]
        needed = sum(map(len, source.read(rows)["jpg"]))
        yield Figure("bytes fetched / needed", (files.sent - sent) / needed, at_most=1.2)
