"""The recorded cases that import a framework: {name: function of the files}."""

import jax
import numpy as np
import torch
from absl import flags

import towerfeed
from tests import table_files
from tests.release import observe
from tests.release.r09bda0f import feeds, sources
from tests.release.r4badb16 import views
from tests.release.r4badb16.sources import numbers, pictures
from tests.release.r4badb16.views import by_tower, first, for_keras
from towerfeed import Feed
from towerfeed import transforms as T

save_checkpoints = views.save_checkpoints


def _seeded(batch, seeds):
    return batch | {"seeds": seeds}


def _mapped(_):
    feed = Feed(numbers(21), 8, seed=1, lanes=2).map(_seeded, training_only=True)
    return [observe.stream(feed), observe.stream(feed.for_evaluation(numbers(9)))]


def _flags(_):
    towerfeed.register("added", lambda *_: pictures(9000, (2, 2, 1)))
    values = flags.FlagValues()
    towerfeed.flags.define_input_flags(values)
    values(["train", "--dataset=added", "--seed=4", "--lanes=2", "--shuffle_bytes=70000"])
    return observe.stream(towerfeed.flags.feed_from_flags("train", values))


def _loader(_):
    loader = Feed(numbers(21), 8, seed=1, lanes=2).torch(shard=(1, 2))
    seen = {"epoch": observe.columns(loader), "step": observe.columns(first(loader, 1))}
    seen["state"], sampler = loader.state_dict(), loader.sampler
    seen["sizes"] = [len(loader), loader.step, loader.epoch, loader.batch_size, len(loader.dataset)]
    seen["sampler"] = [len(sampler), sampler.rank, sampler.num_replicas]
    loader.set_epoch(5)
    seen["later"] = observe.columns(loader)
    loader.load_state_dict(seen["state"])
    seen["resumed"] = observe.columns(loader)
    loader.close()
    return seen


def _tensors(n):
    return {"x": torch.full((2,), n / 2), "ids": torch.arange(n % 4), "y": torch.tensor(n)}


def _hugging_face(change):
    def view(files):
        data = table_files.hugging_face(files.parent).load_from_disk(files / "saved")
        return observe.stream(Feed(towerfeed.from_arrow(change(data)), 4, seed=1))

    return view


def _dataset(feed):
    return observe.columns(first(feed.dataset(1)))


def _streamed(source, **options):
    return observe.stream(Feed(source, 8, seed=1, **options))


VIEWS = {
    "dataset of ragged rows": lambda f: _dataset(Feed(sources.parquet(f), 8, seed=1)),
    "dataset of bfloat16": lambda f: _dataset(feeds.PHOTOS["Normalize, bfloat16"](f)),
    "towers in lanes": lambda f: by_tower(first(Feed(sources.units(f), 8, 2, 1, lanes=4).towers())),
    "map in training": _mapped,
    "keras, with weights": lambda _: for_keras(
        Feed(sources.sentences(), 8, seed=1, recipe=T.PadSequences(16)),
        "tokens",
        "tags",
        weight="tags_mask",
    ),
    "keras, by default": lambda _: for_keras(
        Feed(pictures(shape=(3, 6, 8)), 8, seed=1), transpose=False
    ),
    "flags": _flags,
    "checkpoint of a loop": lambda f: views.resumed_loop(f / "checkpoints/loop"),
    "checkpoint of fit": lambda f: views.resumed_fit(f / "checkpoints/fit"),
    "checkpoint of fit, with seeds and EMA": lambda f: views.resumed_fit(
        f / "checkpoints/fit_with_seeds_and_ema"
    ),
    "numpy, a slice": lambda f: observe.columns(
        first(feeds.OPTIONS["padded and grouped"](f).numpy(2, (1, 4)))
    ),
    "torch": _loader,
    "torch, ragged and evaluated": lambda _: observe.columns(
        Feed(sources.sentences(), 8, evaluate=True).torch()
    ),
    "jax": lambda _: observe.columns(
        first(Feed(numbers(21, dtype=np.int64), 8, seed=1).jax(jax.devices()[0], 2))
    ),
    "dataset of tensors": lambda _: _streamed(towerfeed.from_dataset(sources.Items(21, _tensors))),
    "hugging face": _hugging_face(lambda data: data),
    "hugging face, selected": _hugging_face(
        lambda data: data.select([7, 1, 1, 11, 4, 0], keep_in_memory=True)
    ),
}
