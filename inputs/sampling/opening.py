"""Which stream a source and its options call for."""

from towerfeed.inputs.sampling.lanes import Lanes
from towerfeed.inputs.sampling.stored import Stored
from towerfeed.inputs.sampling.stream import Order, Stream
from towerfeed.inputs.sampling.turns import Turns
from towerfeed.inputs.sampling.whole import Whole
from towerfeed.inputs.sampling.windows import Windows
from towerfeed.inputs.sources.access import How
from towerfeed.inputs.sources.memory import fits_in_memory
from towerfeed.inputs.sources.source import Source


def open_stream(source: Source, order: Order) -> Stream:
    """This loads whatever is to be held in memory, so that its errors come now."""
    how = source.access.how
    if order.sampler is not None:
        return order.sampler(source, order)
    if order.span is not None:
        return Stored(source, order)
    if source.access.strands:
        return Turns(source, order, open_stream)
    if how is How.ROWS or (how is How.COMPUTED and order.lanes):
        return Whole(source, order)
    if how is How.UNITS or order.lanes:
        return Lanes(source, order)
    if how is not How.CHUNKS and fits_in_memory(source) and order.shuffle_bytes is None:
        return Whole(source, order)
    return Windows(source, order)
