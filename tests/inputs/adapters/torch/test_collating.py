import collections
import dataclasses
import functools
import pickle
import threading
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from tests.inputs.adapters.feeds import ThreadWatch, numbers, of_every_kind
from towerfeed import Feed, GeneratorError

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str


def doubled(batch):
    return 2 * batch["x"]


def beside_mask(collate, batch):
    return batch["mask"], collate(batch)


def test_it_gets_this_ranks_tensors_off_the_main_thread():
    def collate(batch):
        return batch["x"], threading.current_thread(), batch["x"].device

    feed = numbers(37, evaluate=True)
    steps = feed.torch(shard=(1, 2), long=True, collate=collate)
    for (x, thread, device), right in zip(steps, feed.numpy(shard=(1, 2)), strict=True):
        assert x.tolist() == right["x"].tolist() and x.dtype == torch.int64
        assert thread is not threading.main_thread() and device.type == "cpu"


@pytest.mark.parametrize("result", [None, (), torch.zeros(3)])
def test_no_result_ends_a_pass_early(result):
    assert len(list(numbers(evaluate=True).torch(collate=lambda _: result))) == 5


def test_tensors_reach_the_device_inside_anything_and_classes_are_kept():
    def collate(batch):
        x = batch["dense"]
        return {
            "all": batch,
            "pair": Pair(x, [x + 1, "text", None, Record]),
            "user": collections.UserDict(x=x),
            "default": collections.defaultdict(list, x=x),
            "fixed": types.MappingProxyType({"x": x}),
            "record": Record(x, "name"),
            "packed": pack_sequence([x[0]]),
        }

    feed = Feed(of_every_kind(keys=["dense", "tokens", "name"]), 2, seed=1)
    step = next(iter(feed.torch("meta", collate=collate)))
    x = step["all"]["dense"]
    assert x.is_meta and step["pair"].x is x is step["record"].x and step["pair"].y[0].is_meta
    assert step["pair"].y[1:] == ["text", None, Record]
    kinds = collections.UserDict, collections.defaultdict, types.MappingProxyType
    for name, kind in zip(("user", "default", "fixed"), kinds, strict=True):
        assert type(step[name]) is kind and step[name]["x"] is x
    assert step["packed"].data.is_meta and step["packed"].batch_sizes.is_cpu
    assert step["all"]["tokens"].values.is_meta and step["all"]["tokens"].offsets.is_meta
    assert step["all"]["name"] == next(feed.numpy())["name"].tolist()


def test_a_batch_encoding_stays_one_with_the_mask_beside_it():
    base = pytest.importorskip("transformers.tokenization_utils_base")
    collate = functools.partial(beside_mask, lambda b: base.BatchEncoding({"input_ids": b["x"]}))
    mask, encoding = next(iter(numbers().torch("meta", collate=collate)))
    assert type(encoding) is base.BatchEncoding and encoding.input_ids.is_meta and mask.is_meta


@pytest.mark.parametrize("kind", [KeyError, StopIteration])
def test_an_error_names_its_step_and_is_final(kind):
    calls = []

    def fails_once(batch):
        calls.append(1)
        if len(calls) == 3:
            raise kind("boom")
        return batch

    feed = numbers()
    loader = feed.restore(feed.state(10)).torch(collate=fails_once)
    with ThreadWatch() as watch:
        for _ in range(2):
            with pytest.raises(GeneratorError, match=r"step 12, collate=fails_once .*boom") as info:
                list(loader)
            assert type(info.value.__cause__) is kind and loader.step == 12
        assert watch.ended() and len(calls) == 3


def test_a_used_loader_pickles_and_resumes_with_its_options():
    feed = numbers()
    loader = feed.torch(long=True, collate=doubled)
    next(iter(loader))
    resumed = feed.torch(long=True, collate=doubled)
    resumed.load_state_dict(loader.state_dict())
    for one in (pickle.loads(pickle.dumps(loader)), resumed, loader):
        x = next(iter(one))
        assert x.dtype == torch.int64 and x.tolist() == (2 * next(feed.numpy(1))["x"]).tolist()


@pytest.mark.parametrize("options", [{"collate": "x"}, {"long": "label"}])
def test_wrong_options_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        numbers().torch(**options)
