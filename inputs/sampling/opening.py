"""Which stream a source and its options call for."""

import functools

from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.native.permutation import permute
from towerfeed.inputs.sampling.blocks import BlockStream
from towerfeed.inputs.sampling.evaluation import EvaluationStream
from towerfeed.inputs.sampling.lanes import LaneStream, stored_rows
from towerfeed.inputs.sampling.mixture import MixtureStream
from towerfeed.inputs.sampling.repeated import RepeatedStream
from towerfeed.inputs.sampling.stream import Order, RandomAccessStream, Stream
from towerfeed.inputs.sources.source import Source


def open_stream(source: Source, order: Order) -> Stream:
    """This loads whatever is to be held in memory, so that its errors come now."""
    stream = open_drawn(source, order)
    if not order.shuffle and order.span is None:
        stream.identity = stream.identity | {"shuffle": "off"}  # A state omits what is false.
    return RepeatedStream(stream, order) if order.repeats > 1 else stream


def open_drawn(source: Source, order: Order) -> Stream:
    """The rows as they are drawn, before repeats. Streams open those beneath them with this."""
    if order.sampler is not None:
        return order.sampler(source, order)
    if order.span is not None:
        return EvaluationStream(source, order)
    if source.access.mixed:
        return MixtureStream(source, order, open_drawn)
    return (_shuffled if order.shuffle else _stored)(source, order)


def _stored(source: Source, order: Order) -> Stream:
    access, length = source.access, order.epoch_length or len(source)
    if access.singly or source.loaded or access.loads_whole(order.shuffle_bytes, order.lanes):
        rows = functools.partial(stored_rows, length=length, lanes=order.lanes or 1)
        return RandomAccessStream(source, order, rows, {})
    return LaneStream(source, order)


def _shuffled(source: Source, order: Order) -> Stream:
    shuffle = source.access.shuffle(order.shuffle_bytes, order.lanes)
    if shuffle != "whole":
        return (LaneStream if shuffle == "lanes" else BlockStream)(source, order)
    key = derive_key(order.seed, "rows")
    rows = functools.partial(permute, size=len(source), key=key, epoch_length=order.epoch_length)
    identity = {"order": "rows"} if source.access.singly else {}
    return RandomAccessStream(source, order, rows, identity)
