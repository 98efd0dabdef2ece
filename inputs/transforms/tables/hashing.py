"""The hash of `Hash`, which docs/reference/tables.md restates. Trained models depend on it."""

import numpy as np

from towerfeed.inputs.base.seeds import hash64
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.packed_text import PackedText
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Take
from towerfeed.inputs.native.jit import I64, U8, Kernel, Value, Variable, compiled
from towerfeed.inputs.native.permutation import hashes

_AHEAD = 12  # Shuffled rows miss the cache twice: for their spans, and then for their bytes.


@compiled(8)
def _kernel(k: Kernel, *arguments: Value) -> None:
    out, pitch, slots, count, spans, span_count, rows, buckets = arguments

    def span(i: Value) -> Value:
        row = k.load(rows + i.at_most(count - 1) * 8)
        k.require_below(row, span_count)
        return spans + row * 16

    for i in k.range(count):
        k.prefetch(span(i + 2 * _AHEAD), 1)
        k.prefetch(k.load(span(i + _AHEAD)), 1)
        start, length = k.fields(span(i), 2)
        state, whole = Variable(length), length & -8
        for at in k.steps(whole, 8):
            state.set(hash64(state.get(), k.load(start + at)))
        with k.when(whole < length):
            word = k.variable()
            for at in k.range(length, whole):
                word.add(k.load(start + at, U8).to(I64) << (at - whole) * 8)
            state.set(hash64(state.get(), word.get()))
        k.store(out + k.load(slots + i * 8) * pitch, state.get() % buckets)


def write_buckets(out: np.ndarray, slots: np.ndarray, take: Take, buckets: int) -> None:
    """Fills `out[slots]`, int64 [rows, n], from rows of n integers or n strings."""
    table, rows = take
    if not isinstance(table, PackedText):
        values = take.values().reshape(len(slots), out.shape[1])
        if values.dtype.kind in "iu":
            out[slots] = (hashes(8, values.ravel()) % np.uint64(buckets)).reshape(values.shape)
            return
        table = PackedText.of(b"".join(values.ravel().tolist()), offsets_of(text.lengths(values)))
        rows = np.arange(values.size)
    slots, width = np.ascontiguousarray(slots, np.int64), out.shape[1]
    for j in range(width):
        own = np.ascontiguousarray(rows[j::width], np.int64)
        _kernel()(out[:, j], out.strides[0], slots, len(own), table.spans, len(table), own, buckets)
